"""The data that `fit` and `compare` use, from a file and the options that name its columns."""

import argparse
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaxlogreg.backends.arrays import Mask
from jaxlogreg.cli.batches import format_missing_counts, get_batch_size, get_complete_mask
from jaxlogreg.cli.messages import print_message
from jaxlogreg.cli.options import Option, Scope, get_given_options
from jaxlogreg.cli.readers.base import ColumnBatch, FileTable, ReadType
from jaxlogreg.cli.readers.levels import NUMBER, parse_level
from jaxlogreg.cli.readers.libsvm import read_libsvm
from jaxlogreg.inputs.columns import Factor, Level, Values, count_rows, take_rows
from jaxlogreg.inputs.formulas import parse_formula
from jaxlogreg.inputs.frames import Columns, is_pandas_index_name
from jaxlogreg.inputs.gathering import gather_inputs
from jaxlogreg.inputs.streams import Stream
from jaxlogreg.model_selection.splitting import split

if TYPE_CHECKING:
    from scipy.sparse import csr_array

# `fit` streams a larger table. A categorical column has one entry a row, whatever its levels.
MAX_IN_MEMORY_ENTRIES = 2**26
# Stands for a column that is not read; `Columns` broadcasts it.
_PLACEHOLDER = np.zeros(1)


class Dataset(NamedTuple):
    """The first arguments of `summary` and `evaluate`. Beside a table, y is names or None."""

    X: "Columns | Stream | csr_array"
    y: NDArray[np.number] | str | list[str] | None = None


class TrainingData(ABC):
    train: Dataset
    # The held-out rows; without --test, the training rows.
    test: Dataset

    def __init__(self, args: argparse.Namespace) -> None:
        self._args = args
        self._has_missing_values = False

    def _parse_class(self, text: str) -> Level:
        level = parse_level(text)
        return float(text) if isinstance(level, str) and NUMBER.fullmatch(text) else level

    @abstractmethod
    def _resolve_columns(self, option: Option, names: list[str]) -> object:
        """Return the library's argument for an option that names columns."""

    def get_options(self, *scopes: Scope) -> dict[str, object]:
        """Return the library's keyword arguments in `scopes`."""
        options = {}
        for option, value in get_given_options(self._args, *scopes).items():
            if option.refers_to == "class" and isinstance(value, dict):
                value = {self._parse_class(label): item for label, item in value.items()}
            elif option.refers_to == "class":
                value = self._parse_class(str(value))
            elif option.refers_to is not None:
                value = self._resolve_columns(option, _as_names(value))
            options[option.name] = value
        return options

    def get_fit_arguments(self, *scopes: Scope) -> dict[str, object]:
        """Return all arguments of `jlr.fit` or `jlr.compare`."""
        X, y = (self._args.formula, self.train.X) if self._args.formula else self.train
        missing = "drop" if self._has_missing_values else "error"
        return {"X": X, "y": y, "missing": missing, **self.get_options(*scopes)}


def load_training_data(
    args: argparse.Namespace,
    wait_for_table: Callable[[], FileTable] | None,
    test_fraction: float = 0,
    can_stream: bool = False,
) -> TrainingData:
    """`wait_for_table` is None for a LIBSVM file."""
    if wait_for_table is None:
        return _LibsvmData(args, test_fraction)
    return _TableData(args, wait_for_table(), test_fraction, can_stream)


def _as_names(value: object) -> list[str]:
    return value if isinstance(value, list) else [str(value)]


def _draw_test_mask(y: Values, test_fraction: float) -> Mask:
    """Select a stratified sample of the rows."""
    is_test = np.zeros(count_rows(y), bool)
    labels = y.codes if isinstance(y, Factor) else y
    parts = split(np.empty((len(is_test), 0)), labels, validation=0, test=test_fraction)
    is_test[parts.test.indices] = True
    return is_test


class _LibsvmData(TrainingData):
    def __init__(self, args: argparse.Namespace, test_fraction: float) -> None:
        super().__init__(args)
        X, y = read_libsvm(args.file, args.zero_based)
        self.train = self.test = Dataset(X, y)
        if test_fraction:
            is_test = _draw_test_mask(y, test_fraction)
            self.train, self.test = (Dataset(X[rows], y[rows]) for rows in (~is_test, is_test))

    def _resolve_columns(self, option: Option, names: list[str]) -> object:
        raise ValueError(f"{option.flag} names a column, and a LIBSVM file has no column names")


class _TableData(TrainingData):
    """Rows with missing values stay in the training rows, since a survey design counts them."""

    def __init__(
        self, args: argparse.Namespace, table: FileTable, test_fraction: float, can_stream: bool
    ) -> None:
        super().__init__(args)
        self._table, self._is_y_matrix = table, len(args.target or ()) > 1
        self._select_columns()
        row_count = self._reader.row_count
        is_large = row_count * len(self._feature_names) > MAX_IN_MEMORY_ENTRIES
        is_streamed = is_large and can_stream and not (self._is_y_matrix or args.groups)
        columns = None if is_streamed else self._reader.read_all(self._model_names)
        is_complete = self._check_missing(self._read_batches() if columns is None else [columns])
        self._is_test = np.zeros(row_count, bool)
        if test_fraction and columns is None:
            self._is_test = is_complete & (
                np.random.default_rng(0).random(row_count) < test_fraction
            )
        elif test_fraction and columns is not None:
            complete_rows = self._make_table(columns, is_complete)
            response = self._formula.response if self._formula else self._y
            y = gather_inputs(complete_rows, response, None, None, is_y_matrix=self._is_y_matrix).y
            assert y is not None
            self._is_test[is_complete] = _draw_test_mask(y, test_fraction)
        self.train = self._make_dataset(columns, ~self._is_test)
        self.test = self._make_dataset(columns, self._is_test) if test_fraction else self.train

    @property
    def _y(self) -> str | list[str] | None:
        if self._formula:
            return None
        return self._target_names if self._is_y_matrix else self._target_names[0]

    def _get_name(self, name: str) -> str:
        """Return the file's spelling of a column name."""
        return self._table.names[self._table.find_column(name)]

    def _get_option_columns(self, *scopes: Scope) -> dict[str, ReadType]:
        return {
            self._get_name(name): "numeric" if option.refers_to == "numeric_column" else "category"
            for option, value in get_given_options(self._args, *scopes).items()
            if option.refers_to in ("numeric_column", "label_column")
            for name in _as_names(value)
        }

    def _select_columns(self) -> None:
        args, table = self._args, self._table
        model_columns = self._get_option_columns("model", "fit")
        summary_columns = self._get_option_columns("summary")
        header = [name for name in table.names if name and not is_pandas_index_name(name)]
        self._formula = None
        if args.formula:
            header_table = Columns(dict.fromkeys(header, _PLACEHOLDER))
            self._formula = parse_formula(args.formula, header_table, model_columns)
            self._target_names = list(self._formula.response.columns)
            self._feature_names = self._formula.columns
        else:
            self._target_names = list(map(self._get_name, args.target))
            if len(set(self._target_names)) < len(self._target_names):
                raise ValueError(f"--target names a column twice: {','.join(args.target)}")
            reserved_names = {*self._target_names, *model_columns}
            self._feature_names = self._select_features(header, reserved_names, summary_columns)
        variable_names = [*self._feature_names, *self._target_names]
        self._model_names = list(dict.fromkeys([*variable_names, *model_columns]))
        self._table_names = self._model_names
        if args.formula:
            # The library expands "." in this order, and needs a subtracted column to exist.
            used_names = set(self._model_names)
            self._table_names = [
                name for name in header if name in used_names or name in args.formula
            ]

        read_types = {
            name: read_type
            for name, read_type in (summary_columns | model_columns).items()
            if name not in variable_names or read_type == "numeric"
        }
        if self._is_y_matrix:
            read_types |= dict.fromkeys(self._target_names, "numeric")
        for name in map(self._get_name, args.categorical or ()):
            if name not in variable_names:
                raise ValueError(f"--categorical {name} is not among the features")
            read_types.setdefault(name, "category")
        indices = {name: table.find_column(name) for name in [*self._model_names, *summary_columns]}
        self._reader = table.select_columns(indices, read_types)
        self._reader.check_inferred_types()

    def _select_features(
        self, header: list[str], reserved_names: set[str], summary_columns: dict[str, ReadType]
    ) -> list[str]:
        table = self._table
        if self._args.features is not None:
            names = list(dict.fromkeys(map(self._get_name, self._args.features)))
            for name in reserved_names.intersection(names):
                raise ValueError(f"{name} is the target or another option's column, not a feature")
            return names
        for index, name in enumerate(table.names):
            if not name and not table.is_empty_column(index):
                print_message(f"column number {index + 1} has no name, and is omitted")
        excluded_names = {*reserved_names, *summary_columns}
        if not (names := [name for name in header if name not in excluded_names]):
            raise ValueError(f"{table.path} has no column to use as a feature")
        return names

    def _read_batches(self) -> Iterator[ColumnBatch]:
        return self._reader.read_batches(self._model_names, get_batch_size(len(self._model_names)))

    def _check_missing(self, batches: Iterator[ColumnBatch] | list[ColumnBatch]) -> Mask:
        """Return whether each row is complete. Incomplete rows need --drop-missing."""
        missing_counts = Counter[str]()
        is_complete = np.concatenate(
            [get_complete_mask(batch, missing_counts) for batch in batches]
        )
        if is_complete.all():
            return is_complete
        columns = format_missing_counts(missing_counts)
        dropped_count = np.count_nonzero(~is_complete)
        if not is_complete.any():
            raise ValueError(f"every row has a missing value, in {columns}")
        if not self._args.drop_missing:
            raise ValueError(
                f"there are missing values in {columns}. Pass --drop-missing to omit "
                f"{dropped_count:,} of the {len(is_complete):,} rows."
            )
        print_message(
            f"dropped {dropped_count:,} of {len(is_complete):,} rows, "
            f"for missing values in {columns}"
        )
        self._has_missing_values = True
        return is_complete

    def _make_table(self, columns: ColumnBatch, is_selected: Mask) -> Columns:
        table = Columns({name: columns.get(name, _PLACEHOLDER) for name in self._table_names})
        return table if is_selected.all() else table.take(np.flatnonzero(is_selected))

    def _make_dataset(self, columns: ColumnBatch | None, is_selected: Mask) -> Dataset:
        """`columns` is None for a table that is streamed."""
        if columns is not None:
            return Dataset(self._make_table(columns, is_selected), self._y)

        def make_batches() -> Iterator[Columns]:
            stop = 0
            for batch in self._read_batches():
                start, stop = stop, stop + count_rows(batch[self._model_names[0]])
                yield self._make_table(batch, is_selected[start:stop])

        return Dataset(Stream(make_batches), self._y)

    def _parse_class(self, text: str) -> Level:
        if self._is_y_matrix:
            # The classes of soft labels are column names, and those of each multilabel are 0 and 1.
            is_name = self._args.family == "multinomial"
            return text if is_name else super()._parse_class(text)
        if self._formula is None or self._formula.response.is_column:
            (target,) = next(self._reader.read_batches(self._target_names, 1)).values()
            if isinstance(target, Factor) and target.is_text:
                return text
        return super()._parse_class(text)

    def _resolve_columns(self, option: Option, names: list[str]) -> object:
        arguments: list[str] | list[Values] = list(map(self._get_name, names))
        if option.scope == "summary":
            # The table omits these columns, which `fit` would take as features.
            columns = self._reader.read_all(list(map(self._get_name, names)))
            arguments = [take_rows(values, ~self._is_test) for values in columns.values()]
        return arguments[0] if len(arguments) == 1 else arguments
