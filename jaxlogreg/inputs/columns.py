"""Typed columns: the only representation of a table's values behind `containers.read_column`.

| Column | Representation | Null |
|---|---|---|
| Floating point | An array; of shape (rows, width) for a fixed-size list | NaN |
| Integer, boolean | An array; of Python ints beyond 64 bits | `NullableArray` |
| Text, categorical, other objects | `Factor` | Code -1 |
| Date, duration | A `datetime64` or `timedelta64` array | NaT |
"""

import itertools
from collections.abc import Hashable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaxlogreg.backends.arrays import Indices, Mask

# A distinct value of a column: str, int, float or bool, or for cluster labels any hashable object.
type Level = Any
# The type of a column's values. A categorical column has the type of its levels.
type ColumnType = Literal["numeric", "boolean", "text"]
type RowSelection = Indices | Mask | slice

# Up to this many distinct NumPy strings, one comparison for each is faster than hashing.
_MAX_COMPARED_LEVELS = 4
# A strided sample of this many rows usually shows all levels, which saves a pass.
_SAMPLE_SIZE = 1024
_STRING_SAMPLE_SIZE = 64


class Factor(NamedTuple):
    """Each row's index in `levels`, or -1 for a null. Some levels may be unused."""

    codes: NDArray[np.signedinteger]
    levels: list[Level]
    # Whether the column has a categorical dtype, and whether that dtype declares a level order.
    is_declared: bool = False
    is_ordered: bool = False
    # The dtype of the NumPy string array that was factorized, in which labels are returned.
    level_dtype: np.dtype[Any] | None = None
    # Whether that order is only for coding, as in a pandas categorical with `ordered=False`.
    is_nominal: bool = False

    @property
    def is_text(self) -> bool:
        return any(isinstance(level, str) for level in self.levels)

    def _get_used_mask(self) -> Mask:
        # Code -1 indexes the extra last entry.
        is_used = np.zeros(len(self.levels) + 1, bool)
        is_used[self.codes[:: 1 + len(self.codes) // _SAMPLE_SIZE]] = True
        if not is_used[:-1].all():
            is_used[self.codes] = True
        return is_used[:-1]

    def get_used_levels(self) -> list[Level]:
        return list(itertools.compress(self.levels, self._get_used_mask().tolist()))

    def drop_unused_levels(self) -> "Factor":
        used_indices = np.flatnonzero(self._get_used_mask())
        new_codes = np.full(len(self.levels) + 1, -1)
        new_codes[used_indices] = np.arange(len(used_indices))
        levels = [self.levels[index] for index in used_indices.tolist()]
        return self._replace(codes=new_codes.take(self.codes), levels=levels)

    def to_array(self) -> NDArray[Any]:
        """Return each row's level. The column must have no nulls."""
        return np.array(self.levels, object if self.is_text else None).take(self.codes)


class NullableArray(NamedTuple):
    """Integers or booleans with at least one null. `values` is arbitrary where `is_null`."""

    values: NDArray[Any]
    is_null: Mask


type Values = NDArray[Any] | NullableArray | Factor


def attach_nulls(values: NDArray[Any], is_null: Mask) -> NDArray[Any] | NullableArray:
    """Return a numeric or boolean column that is null where `is_null`."""
    if not is_null.any():
        return values
    if values.dtype.kind == "f":
        return np.where(is_null, np.nan, values.T).T
    return NullableArray(values, is_null)


def get_row_array(column: Values) -> NDArray[Any]:
    """Return the array that has an entry for each row: the values, or a factor's codes."""
    return column[0] if isinstance(column, tuple) else column


def count_rows(column: Values) -> int:
    return len(get_row_array(column))


def take_rows(column: Values, rows: RowSelection) -> Values:
    """Select rows. A `NullableArray` whose selected rows have no null becomes a plain array."""
    if isinstance(column, Factor):
        return column._replace(codes=column.codes[rows])
    if isinstance(column, NullableArray):
        return attach_nulls(column.values[rows], column.is_null[rows])
    return column[rows]


def get_missing_mask(column: Values) -> Mask:
    """Return whether each row is null."""
    if isinstance(column, Factor):
        return column.codes < 0
    if isinstance(column, NullableArray):
        return column.is_null.copy()
    if column.dtype.kind not in "fmM":
        return np.zeros(len(column), bool)
    is_nan: Mask = np.isnan(column)
    return is_nan if is_nan.ndim == 1 else np.asarray(is_nan.any(axis=1))


def has_missing(column: Values) -> bool:
    if isinstance(column, Factor):
        return bool(np.minimum.reduce(column.codes, initial=0) < 0)
    if isinstance(column, NullableArray):
        return True
    return column.dtype.kind in "fmM" and bool(np.logical_or.reduce(np.isnan(column), None))


def count_missing(column: Values) -> int:
    return int(np.count_nonzero(get_missing_mask(column))) if has_missing(column) else 0


def decode_column(column: Values, fill_value: object) -> NDArray[Any]:
    """Return a `Factor` or `NullableArray` as an object array with `fill_value` for each null."""
    if isinstance(column, Factor):
        return np.array([*column.levels, fill_value], object).take(column.codes)
    if isinstance(column, NullableArray):
        return np.where(column.is_null, np.array(fill_value, object), column.values.astype(object))
    return column


def get_column_type(name: str, column: Values) -> ColumnType:
    """Return the type of a column's values, or raise if a model cannot use them as a feature."""
    if isinstance(column, Factor):
        level_types = set(map(type, column.levels))
        if level_types == {bool}:
            return "boolean"
        if level_types and level_types <= {int, float}:
            return "numeric"
        if column.is_declared or column.is_text or not level_types:
            return "text"
        dtype_name = " and ".join(sorted(level_type.__name__ for level_type in level_types))
    else:
        dtype = get_row_array(column).dtype
        if dtype.kind in "biufO":
            return "boolean" if dtype.kind == "b" else "numeric"
        dtype_name = str(dtype)
    raise make_dtype_error(name, dtype_name)


def make_dtype_error(name: str, dtype: object) -> TypeError:
    return TypeError(f"column {name} holds {dtype}; convert it to numbers or text, or remove it")


def is_null_value(value: object) -> bool:
    # pandas.NA == pandas.NA is neither True nor False.
    is_equal = value == value
    return value is None or not (isinstance(is_equal, bool | np.bool_) and is_equal)


def format_level(level: Level) -> str:
    """Format a level as the text by which levels are named and matched: 1.0 is "1"."""
    return str(int(level) if isinstance(level, float) and level.is_integer() else level)


def format_levels(levels: Sequence[Level]) -> list[str]:
    level_types = set(map(type, levels))
    if level_types == {str}:
        return list(levels)
    return list(map(str if level_types == {int} else format_level, levels))


def make_factor(
    codes: NDArray[np.signedinteger],
    levels: list[Level],
    is_declared: bool = False,
    is_ordered: bool = False,
) -> Factor:
    """Build a `Factor` from levels that may include nulls and NumPy scalars."""
    if not set(map(type, levels)) <= {str, int, bool}:
        levels = [level.item() if isinstance(level, np.generic) else level for level in levels]
        is_valid = [not is_null_value(level) for level in levels]
        if not all(is_valid):
            new_codes = np.where([*is_valid, False], np.cumsum([*is_valid, False]) - 1, -1)
            codes, levels = new_codes.take(codes), list(itertools.compress(levels, is_valid))
    return Factor(codes, levels, is_declared, is_ordered)


def convert_to_factor(column: Values) -> Factor:
    """Return any one-dimensional column as codes and levels."""
    if isinstance(column, Factor):
        return column
    if isinstance(column, NullableArray):
        factor = convert_to_factor(column.values)
        return factor._replace(codes=np.where(column.is_null, -1, factor.codes))
    kind = column.dtype.kind
    if kind in "OT":
        index_of: dict[Hashable, int] = {}
        codes = [index_of.setdefault(value, len(index_of)) for value in column.tolist()]
        return make_factor(np.array(codes, np.intp), list(index_of))
    if kind in "US":
        return _factorize_strings(column)
    if kind == "b":
        return Factor(column.astype(np.intp), [False, True])
    if kind in "iu" and len(column):
        minimum, maximum = column.min(), column.max()
        if int(maximum) - int(minimum) < len(column):
            offsets = column.astype(np.intp, copy=False)
            if minimum:
                offsets = np.subtract(offsets, minimum, dtype=np.intp, casting="unsafe")
            return Factor(offsets, list(range(int(minimum), int(maximum) + 1)))
    levels, inverse = np.unique(column, return_inverse=True)
    return make_factor(inverse, list_levels(levels))


def list_levels(levels: NDArray[Any]) -> list[Level]:
    """Convert to Python values. A float32 0.3 becomes 0.3, so that it matches a float64 0.3."""
    if levels.dtype.kind == "f" and levels.itemsize < 8:
        is_integer = levels == np.rint(levels)
        levels = np.where(is_integer, levels, levels.astype(str).astype(np.float64))
    return list(levels.tolist())


def _factorize_strings(strings: NDArray[Any]) -> Factor:
    levels = sorted(set(strings[:: 1 + len(strings) // _STRING_SAMPLE_SIZE].tolist()))
    if len(levels) <= _MAX_COMPARED_LEVELS:
        codes, matched_count = np.zeros(len(strings), np.int8), 0
        for index, level in enumerate(levels):
            matched_count += int(np.count_nonzero(is_level := strings == level))
            if index:
                codes += is_level.view(np.int8) * index
        if matched_count == len(strings):
            return Factor(codes, levels, level_dtype=strings.dtype)
    distinct = np.unique(strings)
    return Factor(distinct.searchsorted(strings), distinct.tolist(), level_dtype=strings.dtype)
