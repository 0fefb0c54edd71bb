"""Preparing the rows of `family="conditional"`: their groups, weights and centred columns."""

import numpy as np

from jaxlogreg.data.matched_groups import MatchedGroups, make_matched_groups
from jaxlogreg.data.memory import Table
from jaxlogreg.inputs.clustering import drop_rows, read_row_labels
from jaxlogreg.inputs.containers import Container
from jaxlogreg.inputs.schema import Schema
from jaxlogreg.matrices.base import HostDesign, take_dense_rows
from jaxlogreg.matrices.dense import Dense
from jaxlogreg.matrices.sparse import Sparse

# Centring fills in a sparse X, so one with no more entries than this becomes dense.
_MAX_DENSE_ENTRIES = 2**22


def match_rows(table: Table, groups: Container, X: Container, y: Container = None) -> Table:
    """Return the table with its groups, in the same order of rows.

    The likelihood ignores whatever is constant in a group, so each column is centred within each
    group. Rank, scaling and `standardize` then concern the variation that the model can see. The
    rows of a group of one class get weight 0.
    """
    block = table.block
    if block.y.dtype != np.bool_:
        found = f"has {table.n_classes} classes" if table.n_classes > 2 else "holds proportions"
        raise ValueError(f'family="conditional" needs two classes in y, and y {found}')
    codes = drop_rows(read_row_labels("groups", groups, X, y, table).codes.astype(np.intp), table)
    matched = make_matched_groups(codes, block.y, block.has_positive_weight)
    matched.require_comparisons()
    if block.has_row_weights:
        _require_equal_weights(table, matched)
    table.require_finite()
    is_matched = matched.is_matched
    weights = block.weights if is_matched.all() else block.weights * is_matched
    block = block._replace(X=_centre_design(table.X, matched), weights=weights, groups=matched)
    return Table(block, 2, table.names, table.dropped, uncentred=table.X)


def read_matched_table(
    schema: Schema,
    groups: Container,
    X: Container,
    y: Container,
    weights: Container = None,
    offset: Container = None,
) -> Table:
    """Read labelled rows, and their groups, for a conditional model that is already fitted."""
    return match_rows(schema.read_table(X, y, weights, offset, groups), groups, X, y)


def _require_equal_weights(table: Table, groups: MatchedGroups) -> None:
    for bucket in groups.buckets:
        weights = bucket.gather(table.block.weight_vector)
        if len(unequal := np.argwhere(weights != weights[0])):
            slot, group = unequal[0]
            first, second = table.to_input_indices(bucket.rows[[0, slot], group])
            raise ValueError(
                'family="conditional" weights whole groups, but rows '
                f"{first} and {second} are in one group and have different weights"
            )


def _centre_design(X: HostDesign, groups: MatchedGroups) -> HostDesign:
    row_count, n_columns = X.shape
    if len(X.dense_columns) == n_columns or row_count * n_columns <= _MAX_DENSE_ENTRIES:
        return Dense(np.asarray(groups.centre(take_dense_rows(X).T)).T)
    from scipy import sparse

    if isinstance(X, Sparse):
        matrix = X.matrix
    else:
        size = max(_MAX_DENSE_ENTRIES // n_columns, 1)
        starts = range(0, row_count, size)
        parts = [sparse.csr_array(take_dense_rows(X, slice(s, s + size))) for s in starts]
        matrix = sparse.vstack(parts, "csr")
    rows, codes = np.flatnonzero(groups.is_matched), np.asarray(groups.codes)
    members = sparse.csr_array(
        (np.ones(len(rows)), (rows, codes[rows])), (row_count, codes.max() + 1)
    )
    sizes = members.sum(0).clip(1)
    # Subtracting one row of the group first makes a constant exactly 0.
    references = np.zeros(len(sizes), np.intp)
    references[codes[rows]] = rows
    differences = (
        sparse.diags_array(1.0 * groups.is_matched) @ matrix - members @ matrix[references]
    )
    means = sparse.diags_array(1 / sizes) @ (members.T @ differences)
    return Sparse(sparse.csr_array(differences - members @ means))
