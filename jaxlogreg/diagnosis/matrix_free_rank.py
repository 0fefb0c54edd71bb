"""Linearly dependent columns of a design whose Gram matrix is too large to form."""

import itertools
from typing import cast

import numpy as np

from jaxlogreg.backends.arrays import Array, Indices, Mask, Vector
from jaxlogreg.data.base import Block, Rows
from jaxlogreg.matrices.categorical import CategoricalDesign
from jaxlogreg.matrices.hstack import HStackDesign

# With columns of unit norm, v is a null vector if ‖XᵀX·v‖ is below this times ‖v‖.
_GRADIENT_TOLERANCE = 1e-12
# A standard normal vector that shrinks below this norm has no component in the null space, except
# with about this probability.
_ZERO_NORM = 1e-5
# An entry of a null vector is zero if it is below this fraction of the largest.
SUPPORT_TOLERANCE = 1e-6
_MAX_ITERATIONS = 5000


def compute_column_norms(rows: Rows) -> Vector:
    squares = rows.reduce(lambda block: block.X.apply(np.square).rmatvec(block.weights))
    return np.sqrt(np.asarray(squares, np.float64))


def _multiply_gram(block: Block, vectors: Vector) -> Array:
    return block.X.rmatvec(block.X.matvec(vectors) * block.weights)


def project_on_null_space(rows: Rows, norms: Vector, vectors: Vector, free_mask: Mask) -> Vector:
    """Minimise ‖X·v‖ over the entries in `free_mask` by conjugate gradients, from each row of
    `vectors`, which is in units of the columns' `norms`. A vector that vanishes is returned as 0.
    """
    scale = 1 / np.where(norms > 0, norms, 1)

    def multiply_gram(operands: Vector) -> Vector:
        return np.asarray(rows.reduce(_multiply_gram, operands * scale) * scale * free_mask)

    vectors = vectors.copy()
    residuals = -multiply_gram(vectors)
    directions, squared_residuals = residuals.copy(), np.vecdot(residuals, residuals)
    for _ in range(_MAX_ITERATIONS):
        squared_norms = np.vecdot(vectors, vectors)
        vectors[is_zero := squared_norms < _ZERO_NORM**2] = 0
        is_converged = is_zero | (squared_residuals <= _GRADIENT_TOLERANCE**2 * squared_norms)
        if not len(active := np.flatnonzero(~is_converged)):
            break
        products = multiply_gram(directions[active])
        step_sizes = squared_residuals[active] / np.vecdot(directions[active], products)
        vectors[active] += step_sizes[:, None] * directions[active]
        residuals[active] -= step_sizes[:, None] * products
        previous, squared_residuals = squared_residuals, np.vecdot(residuals, residuals)
        directions[active] *= (squared_residuals[active] / previous[active])[:, None]
        directions[active] += residuals[active]
    return vectors


def find_last_pivots(null_vectors: Vector) -> list[int]:
    """Return one column for each independent null vector, by elimination from the last column.

    Each is the last column in the support of some null vector, so earlier columns span it.
    """
    pivots = []
    basis, singular_values, _ = np.linalg.svd(null_vectors.T, full_matrices=False)
    basis = basis[:, singular_values > SUPPORT_TOLERANCE * singular_values[0]]
    for _ in range(basis.shape[1]):
        row_norms = np.linalg.norm(basis, axis=1)
        pivots.append(int(np.flatnonzero(row_norms > SUPPORT_TOLERANCE * row_norms.max())[-1]))
        direction = basis[pivots[-1]] / row_norms[pivots[-1]]
        basis -= np.outer(basis @ direction, direction)
    return pivots


def _get_indicator_parts(block: Block) -> list[tuple[CategoricalDesign, Indices]]:
    parts = block.X.iter_parts() if isinstance(block.X, HStackDesign) else ()
    return [
        (cast(CategoricalDesign, part), indices)
        for part, indices in parts
        if isinstance(part, CategoricalDesign) and part.values is None
    ]


def find_disconnected_levels(rows: Rows, sample: Block) -> list[int]:
    """Return the levels that are redundant within one pair of factors; the widest that has any.

    The levels of two factors form a bipartite graph with an edge for each row. Every connected
    component without a reference level has one null vector, so nested factors have thousands.
    `sample` is any block of `rows`.
    """
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    column_indices = [indices for _, indices in _get_indicator_parts(sample)]
    # Each column is a node, and one more node stands for all the reference levels.
    reference_node = sample.X.shape[1]

    def list_edges(block: Block, pair: tuple[int, int]) -> list[Indices]:
        parts = _get_indicator_parts(block)
        nodes = [np.append(reference_node, parts[i][1])[parts[i][0].codes] for i in pair]
        return [np.unique((nodes[0] * (reference_node + 1) + nodes[1])[block.has_positive_weight])]

    for pair in itertools.combinations(reversed(range(len(column_indices))), 2):
        edges = np.divmod(np.concatenate(rows.reduce(list_edges, pair)), reference_node + 1)
        graph = coo_array((np.ones(len(edges[0])), edges), (reference_node + 1,) * 2)
        components = connected_components(graph, directed=False)[1]
        last_first = column_indices[pair[1]][::-1]
        labels, first_indices = np.unique(components[last_first], return_index=True)
        if levels := last_first[first_indices[labels != components[reference_node]]].tolist():
            return list(levels)
    return []
