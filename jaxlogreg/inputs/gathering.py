"""Gathering X, y, weights and offset as typed values of the same rows, and handling nulls."""

from collections.abc import Sequence
from numbers import Number
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaxlogreg.backends.arrays import Array, Indices, Mask, Vector
from jaxlogreg.data.base import Block
from jaxlogreg.data.memory import Table
from jaxlogreg.errors import make_missing_values_error, make_nonfinite_error
from jaxlogreg.inputs.columns import (
    Values,
    count_missing,
    get_missing_mask,
    get_row_array,
    has_missing,
    take_rows,
)
from jaxlogreg.inputs.containers import Container
from jaxlogreg.inputs.expressions import Expression
from jaxlogreg.inputs.frames import Columns, as_columns, is_frame
from jaxlogreg.inputs.label_matrix import read_label_matrix
from jaxlogreg.inputs.validation import as_design, as_vector, as_weights, require_aligned
from jaxlogreg.inputs.vectors import read_numbers, read_vector
from jaxlogreg.matrices.base import HostDesign


class Inputs(NamedTuple):
    """Typed and checked values of the same rows."""

    X: Columns | HostDesign
    n_rows: int
    # For the rows at `labelled_rows` only.
    y: Values | None
    weights: Vector | None
    offset: Vector | None
    # The indices, among the user's rows, of those that were dropped.
    dropped: Indices | None = None
    # The rows that have a y, or None for all. A row of weight 0 needs none.
    labelled_rows: Indices | None = None

    @property
    def label_count(self) -> int:
        return self.n_rows if self.labelled_rows is None else len(self.labelled_rows)

    def expand_target(self, target: NDArray[Any]) -> NDArray[Any]:
        """Return the target of the labelled rows with 0 for each other row."""
        if self.labelled_rows is None:
            return target
        expanded = np.zeros((*target.shape[:-1], self.n_rows), target.dtype)
        expanded[..., self.labelled_rows] = target
        return expanded


def get_named_columns(y: object, weights: object, offset: object) -> tuple[tuple[str, str], ...]:
    """Return (role, column name) for each of the arguments that is a column's name."""
    arguments = ("y", y), ("weights", weights), ("offset", offset)
    return tuple([(role, name) for role, name in arguments if isinstance(name, str)])


def gather_inputs(
    X: Container,
    y: Container,
    weights: Container,
    offset: Container,
    features: Sequence[str] = (),
    drops_missing: bool = False,
    groups: Container = None,
    is_y_matrix: bool = False,
    classes: NDArray[Any] | None = None,
) -> Inputs:
    """Convert and check the arguments. y may be a formula's response, or None.

    A row with a null in y, `weights`, `offset` or the columns `features` is dropped if
    `drops_missing`, and otherwise refused. NaN in a float matrix is left to a fit's first pass.
    `groups` is read only to drop the rows in which it is null.
    If `is_y_matrix`, y has a column for each class, in the order of `classes` if those are given.
    """
    require_aligned(X=X, y=y, weights=weights, offset=offset)
    table = as_columns(X) if is_frame(X) else as_design(X)
    row_count = len(table) if isinstance(table, Columns) else int(table.shape[0])
    vectors: dict[str, Values] = {}
    if is_y_matrix:
        vectors["y"] = read_label_matrix(y, row_count, table, classes)
    elif y is not None and not isinstance(y, Expression):
        vectors["y"] = read_vector("y", y, row_count, table)
    if weights is not None:
        vectors["weights"] = read_numbers("weights", weights, row_count, table)
    if offset is not None:
        is_scalar = isinstance(offset, Number) or getattr(offset, "ndim", 1) == 0
        argument = np.full(row_count, offset) if is_scalar else offset
        vectors["offset"] = read_numbers("offset", argument, row_count, table)
    response_columns = y.columns if isinstance(y, Expression) else ()
    if isinstance(table, Columns):
        table.require(features)
        table.require(response_columns, "the formula")
    is_dropped = None
    if drops_missing:
        is_dropped = _find_incomplete_rows(
            table, row_count, vectors, [*features, *response_columns]
        )
        if groups is not None:
            is_dropped |= get_missing_mask(read_vector("groups", groups, row_count, table))
    elif response_columns or any(map(has_missing, vectors.values())):
        names = dict(get_named_columns(y, weights, offset))
        _require_complete(table, row_count, vectors, names, features, response_columns)
    if is_dropped is not None:
        # Checked before rows are dropped, so that a message has the user's row index.
        for role in vectors.keys() - {"y"}:
            vectors[role] = np.where(is_dropped, 0, get_row_array(vectors[role]))
    inputs = Inputs(
        table,
        row_count,
        vectors.get("y"),
        None if weights is None else as_weights(vectors["weights"], row_count),
        None if offset is None else as_vector("offset", vectors["offset"], row_count),
    )
    if is_dropped is not None:
        inputs = drop_rows(inputs, is_dropped)
    if isinstance(y, Expression):
        return _evaluate_response(inputs, y)
    if inputs.y is not None and weights is not None and has_missing(inputs.y):
        labelled_rows = np.flatnonzero(~get_missing_mask(inputs.y))
        return inputs._replace(y=take_rows(inputs.y, labelled_rows), labelled_rows=labelled_rows)
    return inputs


def drop_rows(inputs: Inputs, is_dropped: Mask) -> Inputs:
    if not is_dropped.any():
        return inputs
    kept_rows, earlier = np.flatnonzero(~is_dropped), inputs.dropped
    dropped = np.flatnonzero(is_dropped)
    if earlier is not None:
        original_rows = np.delete(np.arange(inputs.n_rows + len(earlier)), earlier)
        dropped = np.union1d(earlier, original_rows[dropped])
    kept_labels, labelled_rows = kept_rows, inputs.labelled_rows
    if labelled_rows is not None:
        kept_labels = np.flatnonzero(~is_dropped[labelled_rows])
        labelled_rows = np.searchsorted(kept_rows, labelled_rows[kept_labels])
    return Inputs(
        inputs.X.take(kept_rows),
        len(kept_rows),
        None if inputs.y is None else take_rows(inputs.y, kept_labels),
        None if inputs.weights is None else inputs.weights[kept_rows],
        None if inputs.offset is None else inputs.offset[kept_rows],
        dropped,
        labelled_rows,
    )


def _find_incomplete_rows(
    X: Columns | HostDesign, row_count: int, vectors: dict[str, Values], names: Sequence[str]
) -> Mask:
    is_incomplete, columns = np.zeros(row_count, bool), list(vectors.values())
    if isinstance(X, Columns):
        columns += [X[name] for name in names]
    elif row_count:
        is_incomplete = Table(Block(X, is_incomplete)).reduce(_find_nan_rows, combine=np.append)
    for column in columns:
        is_incomplete |= get_missing_mask(column)
    return is_incomplete


def _find_nan_rows(block: Block) -> Array:
    return block.X.apply(np.isnan).matvec(np.ones(block.X.shape[1])) > 0


def _count_column_nans(block: Block) -> Array:
    return block.X.apply(np.isnan).rmatvec(np.ones(block.n_rows))


def _require_complete(
    X: Columns | HostDesign,
    row_count: int,
    vectors: dict[str, Values],
    vector_names: dict[str, str],
    features: Sequence[str],
    response_columns: Sequence[str],
) -> None:
    """Refuse a null in a vector or the response, with the null count of every column."""
    needs_label = vectors["weights"] != 0 if "weights" in vectors else True
    masks = {role: get_missing_mask(column) for role, column in vectors.items()}
    if "y" in masks:
        masks["y"] &= needs_label
    counts = {vector_names.get(role, role): int(mask.sum()) for role, mask in masks.items()}
    if isinstance(X, Columns):
        counts = {
            name: int((get_missing_mask(X[name]) & needs_label).sum()) for name in response_columns
        } | counts
    if not any(counts.values()):
        return
    if isinstance(X, Columns):
        feature_counts = {name: count_missing(X[name]) for name in features}
    else:
        nan_counts = Table(Block(X, np.zeros(row_count, bool))).reduce(_count_column_nans)
        feature_counts = {f"x{index}": int(nan_counts[index]) for index in nan_counts.nonzero()[0]}
    counts = feature_counts | {name: count for name, count in counts.items() if count}
    role, *others = (name for name, count in counts.items() if count)
    if others or role not in masks or role in vector_names:
        raise make_missing_values_error(counts)
    row = int(masks[role].argmax())
    if isinstance(vectors[role], np.ndarray):
        raise make_nonfinite_error(role, np.nan, row)
    raise ValueError(f"{role} has a missing value at row {row}")


def _evaluate_response(inputs: Inputs, response: Expression) -> Inputs:
    """Set y to a formula's response, which may be null or NaN (0 / 0) where the weight is 0."""
    table, weights = inputs.X, inputs.weights
    assert isinstance(table, Columns)
    rows = None
    if weights is not None and not weights.all():
        rows = np.flatnonzero(~_find_incomplete_rows(table, inputs.n_rows, {}, response.columns))
        table = table.take(rows)
    if not len(table):
        return inputs._replace(y=np.empty(0, bool), labelled_rows=rows)
    y = response.evaluate_unchecked(table)
    if weights is not None and rows is not None:
        labelled = np.flatnonzero(~get_missing_mask(y) | (weights[rows] > 0))
        y, table, rows = take_rows(y, labelled), table.take(labelled), rows[labelled]
    if not response.is_column:
        response.require_finite(y, table)
    return inputs._replace(y=y, labelled_rows=rows)


def require_rows(row_count: int, has_dropped: bool) -> None:
    if row_count == 0:
        raise ValueError("every row has a missing value" if has_dropped else "X has no rows")
