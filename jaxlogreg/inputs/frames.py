"""A table of typed columns, each converted from the user's container on first use."""

import copy
from collections.abc import Hashable, Iterable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from jaxlogreg.backends.arrays import Indices
from jaxlogreg.errors import format_column_list, make_missing_values_error
from jaxlogreg.inputs.columns import Values, count_missing, take_rows
from jaxlogreg.inputs.containers import Container, is_table, open_frame


class Columns:
    """A pandas, polars or Arrow table, or a dict of columns, as typed columns by name."""

    def __init__(self, table: Container) -> None:
        self._frame = open_frame(table)
        self._converted: dict[str, Values] = {}
        # The frame's rows that this table holds, or None for all.
        self._rows: Indices | None = None
        # The values of formula expressions on these rows, by expression.
        self.derived: dict[Hashable, Values] = {}
        # The columns that are known to have no nulls.
        self._complete_names = frozenset[str]()
        self._indices: dict[str, int] = {}
        keys = self._frame.keys
        for index, key in enumerate(keys):
            if not is_pandas_index_name(key) and self._indices.setdefault(str(key), index) != index:
                first_key = keys[self._indices[str(key)]]
                raise ValueError(f"X has columns named {first_key!r} and {key!r}; rename one")

    @property
    def names(self) -> list[str]:
        return list(self._indices)

    def __contains__(self, name: str) -> bool:
        return name in self._indices

    def __len__(self) -> int:
        return self._frame.row_count if self._rows is None else len(self._rows)

    def __getitem__(self, name: str) -> Values:
        if name not in self._converted:
            column = self._frame.read_column(name, self._indices[name])
            self._converted[name] = column if self._rows is None else take_rows(column, self._rows)
        return self._converted[name]

    def require(self, names: Iterable[str], needed_by: str = "the model") -> None:
        if absent := [name for name in dict.fromkeys(names) if name not in self._indices]:
            available = format_column_list(self.names, 30) if self._indices else "no columns"
            raise ValueError(
                f"X lacks {format_column_list(absent)}, which {needed_by} needs; it has {available}"
            )

    def require_complete(self, names: Iterable[str]) -> None:
        """Refuse nulls in these columns, with the count in each."""
        counts = {n: count_missing(self[n]) for n in names if n not in self._complete_names}
        if any(counts.values()):
            raise make_missing_values_error(counts)
        self._complete_names = self._complete_names.union(counts)

    def get_original_row(self, row: int) -> int:
        """Return the index that `row` has in the user's table."""
        return row if self._rows is None else int(self._rows[row])

    def take(self, rows: Indices) -> "Columns":
        subset = self.replace_columns(
            {name: take_rows(column, rows) for name, column in self._converted.items()}
        )
        subset._complete_names = self._complete_names
        subset._rows = rows if self._rows is None else self._rows[rows]
        return subset

    def replace_columns(self, columns: Mapping[str, Values]) -> "Columns":
        """Return a table in which `columns` replace those of the same names."""
        table = copy.copy(self)
        table._converted, table.derived = {**self._converted, **columns}, {}
        table._complete_names = self._complete_names.difference(columns)
        return table

    def is_float_matrix(self, names: Sequence[str]) -> bool:
        """Return whether these columns have one float dtype and none has been converted yet."""
        if not names or self._rows is not None or not self._converted.keys().isdisjoint(names):
            return False
        return self._frame.has_one_float_dtype([self._indices[name] for name in names])

    def read_matrix(self, names: Sequence[str]) -> NDArray[np.floating]:
        """Read columns for which `is_float_matrix` holds. The result may share their memory."""
        return self._frame.read_matrix([self._indices[name] for name in names])


def is_frame(X: object) -> bool:
    if X is None or isinstance(X, np.ndarray):
        return False
    return isinstance(X, Columns) or is_table(X)


def as_columns(X: Container) -> Columns:
    return X if isinstance(X, Columns) else Columns(X)


def is_pandas_index_name(name: Hashable) -> bool:
    """Return whether `name` is that of an unnamed pandas index written to Arrow or Parquet."""
    return str(name).startswith("__index_level_")
