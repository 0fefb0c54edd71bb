"""A y with several columns: class proportions (soft labels), or a 0/1 column for each label."""

from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from jaxlogreg.inputs.containers import Container
from jaxlogreg.inputs.frames import Columns, as_columns, is_frame
from jaxlogreg.inputs.labels import Labels, Target, make_labels
from jaxlogreg.inputs.validation import as_numbers
from jaxlogreg.inputs.vectors import read_numbers
from jaxlogreg.matrices.base import is_sparse

type MatrixFamily = Literal["multinomial", "multilabel"]

# It allows for proportions that were rounded to three digits, or stored as float16.
ROW_SUM_TOLERANCE = 2e-3


def lists_column_names(y: Container, X: Container) -> bool:
    """Return whether y is a list of two or more names of columns of the table X."""
    if not (isinstance(y, list | tuple) and len(y) > 1 and isinstance(y[0], str) and is_frame(X)):
        return False
    table = as_columns(X)
    return all(isinstance(name, str) and name in table for name in y) and len(set(y)) == len(y)


def is_label_matrix(y: Container, X: Container) -> bool:
    if is_frame(y):
        return len(as_columns(y).names) > 1
    is_nested = isinstance(y, list | tuple) and len(y) > 0
    shape = (len(y), *np.shape(y[0])) if is_nested else getattr(y, "shape", ())
    return (len(shape) == 2 and shape[1] > 1) or lists_column_names(y, X)


def get_matrix_family(family: object, y: Container, X: Container) -> MatrixFamily | None:
    """Return the family by which y is read as a matrix, or None if y is a vector."""
    if family == "multilabel":
        return "multilabel"
    return "multinomial" if family == "multinomial" and is_label_matrix(y, X) else None


def _get_column_names(y: Container, X: Container) -> list[str] | None:
    if lists_column_names(y, X):
        return list(y)
    return as_columns(y).names if is_frame(y) else None


def read_label_matrix(
    y: Container, row_count: int, X: Container, classes: NDArray[Any] | None = None
) -> NDArray[Any]:
    """Return y as numbers of shape (rows, columns), with NaN for a null.

    If both y's columns and the model's `classes` have names, they are matched by name.
    """
    if (names := _get_column_names(y, X)) is None:
        matrix = as_numbers("y", y.toarray() if is_sparse(y) else y) if _is_array(y) else None
    else:
        table: Columns = as_columns(y if is_frame(y) else X)
        if classes is not None and classes.dtype.kind in "OU":
            table.require(names := classes.tolist(), "y")
        matrix = np.array([read_numbers("y", name, len(table), table) for name in names]).T
    if matrix is None or matrix.ndim != 2 or len(matrix) != row_count or not matrix.shape[1]:
        found = f"a {type(y).__name__}" if matrix is None else f"of shape {matrix.shape}"
        raise ValueError(
            f"y must be a matrix of shape ({row_count}, labels), or a list of names of columns of "
            f"X, but is {found}"
        )
    if classes is not None and matrix.shape[1] != len(classes):
        raise ValueError(f"y has {matrix.shape[1]} columns, and the model has {len(classes)}")
    return matrix


def _is_array(y: Container) -> bool:
    first = y[0] if isinstance(y, list | tuple) and y else y
    return not isinstance(first, str)


def make_matrix_labels(
    family: MatrixFamily, y: Container, X: Container, count: int, positive: object, baseline: object
) -> Labels:
    """The classes are the names of y's `count` columns, or else their indices."""
    names = _get_column_names(y, X)
    classes = np.arange(count) if names is None else np.array(names, object)
    if family == "multinomial":
        return make_labels(classes, positive, baseline)
    if positive is not None or baseline is not None:
        raise ValueError('family="multilabel" models the 1s of y, so omit positive= and baseline=')
    return Labels(classes, None)


def encode_label_matrix(family: MatrixFamily, matrix: NDArray[Any], labels: Labels) -> Target:
    """Return the target, of shape (columns, rows). One-hot rows or two classes give a vector."""
    if family == "multilabel":
        is_valid = (matrix == 0) | (matrix == 1)
        _require_entries(matrix, is_valid, labels, 'family="multilabel" takes only 0 and 1')
        return np.array(matrix.T, bool, order="C")
    _require_entries(matrix, (matrix >= 0) & (matrix <= 1), labels, "a soft label is in [0, 1]")
    sums = matrix.sum(1, dtype=np.float64)
    if (is_unnormalized := abs(sums - 1) > ROW_SUM_TOLERANCE).any():
        row = is_unnormalized.argmax()
        raise ValueError(
            f'each row of y must sum to 1 for family="multinomial", but row {row} sums to '
            f"{sums[row]:.6g}. For counts, divide each row by its sum and pass the sums as "
            'weights=. For several labels in a row, use family="multilabel".'
        )
    is_one_hot, positive = np.count_nonzero(matrix) == len(matrix), labels.positive_index
    if positive is not None:
        return matrix[:, positive] > 0 if is_one_hot else matrix[:, positive] / sums
    return matrix.argmax(1).astype(np.int32) if is_one_hot else np.divide(matrix.T, sums, order="C")


def _require_entries(
    matrix: NDArray[Any], is_valid: NDArray[Any], labels: Labels, rule: str
) -> None:
    if not is_valid.all():
        row, column = np.unravel_index(is_valid.argmin(), is_valid.shape)
        raise ValueError(
            f"y has {matrix[row, column]:g} at row {row}, column "
            f"{labels.classes.tolist()[column]!r}, but {rule}"
        )
