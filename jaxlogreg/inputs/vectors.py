"""Arguments with a value for each row: y, weights, offset, clusters and groups."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxlogreg.backends.arrays import Indices
from jaxlogreg.errors import COUNTS_ADVICE
from jaxlogreg.inputs.columns import (
    Factor,
    NullableArray,
    Values,
    convert_to_factor,
    decode_column,
    get_missing_mask,
    get_row_array,
    has_missing,
)
from jaxlogreg.inputs.containers import Container, read_column
from jaxlogreg.inputs.frames import Columns, as_columns, is_frame
from jaxlogreg.inputs.validation import as_numbers, make_row_count_error, require_dense

_MATRIX_ADVICE = (
    'A matrix y in memory needs family="multinomial" if its rows are class proportions, or '
    'family="multilabel" if each column is a 0/1 label.'
)


def read_vector(role: str, argument: Container, row_count: int, X: object = None) -> Values:
    """Return the typed column of an array, a series, a one-column table, or a column name in X."""
    if type(argument) is np.ndarray and argument.shape == (row_count,):
        return argument if argument.dtype.kind in "biuf" else read_column(role, argument)
    column: Values
    if isinstance(argument, Factor):
        column = argument
    elif isinstance(argument, str):
        if not isinstance(X, Columns):
            raise TypeError(f"{role}={argument!r} names a column, but X is not a data frame")
        X.require([argument], f"{role}=")
        column = X[argument]
    elif is_frame(argument):
        table = as_columns(argument)
        if len(table.names) != 1:
            raise _make_shape_error(role, (len(table), len(table.names)), row_count)
        column = table[table.names[0]]
    else:
        require_dense(role, argument)
        column = read_column(role, argument)
    if (shape := get_row_array(column).shape) != (row_count,):
        raise _make_shape_error(role, shape, row_count)
    return column


def _make_shape_error(role: str, shape: tuple[int, ...], row_count: int) -> ValueError:
    if role == "y" and shape == (row_count, 2):
        return ValueError(f"y has two columns, and must have one. {COUNTS_ADVICE} {_MATRIX_ADVICE}")
    if role == "y" and len(shape) == 2 and shape[0] == row_count and shape[1] > 2:
        return ValueError(f"y has shape {shape}, and must have one column. {_MATRIX_ADVICE}")
    return make_row_count_error(role, shape, row_count)


def read_numbers(role: str, argument: Container, row_count: int, X: object = None) -> NDArray[Any]:
    """Return a vector as numbers, with NaN for a null."""
    column = read_vector(role, argument, row_count, X)
    if isinstance(column, np.ndarray) and column.dtype == np.float64:
        return column
    return as_numbers(role, decode_column(column, np.nan))


def require_no_nulls(role: str, column: NullableArray | Factor) -> Factor:
    if isinstance(column, NullableArray) or has_missing(column):
        raise ValueError(f"{role} has a missing value at row {get_missing_mask(column).argmax()}")
    return column


def read_group_labels(
    role: str, argument: Container, row_count: int, X: Container, dropped: Indices | None = None
) -> Factor:
    """Return cluster or group labels of any type as codes. Only `dropped` rows may lack one."""
    column = read_vector(role, argument, row_count, as_columns(X) if is_frame(X) else None)
    is_null = get_missing_mask(column)
    if dropped is not None:
        is_null[dropped] = False
    if is_null.any():
        null_name = "NaN" if get_row_array(column).dtype.kind == "f" else "a missing value"
        raise ValueError(f"{role} has {null_name} at row {is_null.argmax()}")
    return convert_to_factor(column)
