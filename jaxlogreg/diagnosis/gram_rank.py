"""Linearly dependent columns, found by a Cholesky factorization of the Gram matrix."""

import numpy as np

from jaxlogreg.backends.arrays import Array, Indices, Mask, Vector
from jaxlogreg.backends.linalg import compute_inverse_cholesky
from jaxlogreg.data.base import Block, Rows
from jaxlogreg.matrices.base import Arrowhead, Gram, HostDesign
from jaxlogreg.optimization.factorization import eliminate_diagonal, factorize
from jaxlogreg.optimization.plan.thresholds import MAX_HESSIAN_DIMENSION

# A column is dependent if its residual on the earlier columns is below this fraction of its norm,
# as in R's glm.
_RESIDUAL_TOLERANCE = 1e-11
# A Gram matrix holds squares, so a pivot below this only makes a column a candidate.
_PIVOT_TOLERANCE = 1e-10
# A pivot's rounding error grows with the squared norm of the combination that it belongs to. A
# column is also a candidate if its pivot over that (a Rayleigh quotient) is below this.
_RAYLEIGH_TOLERANCE = 1e-13
_MAX_REFINEMENT_STEPS = 4


def is_gram_within_limit(design: HostDesign) -> bool:
    """Return whether the Gram matrix of `design` is small enough to form and factor."""
    column_count = design.shape[1]
    dimension = column_count - design.row_cost.n_diagonal
    return (
        dimension <= MAX_HESSIAN_DIMENSION
        and dimension * column_count <= 8 * MAX_HESSIAN_DIMENSION**2
    )


def compute_gram(rows: Rows) -> Gram:
    gram: Gram = rows.reduce(lambda block: block.X.gram(block.weights))
    return gram


def get_column_norms(gram: Gram) -> Vector:
    if isinstance(gram, Arrowhead):
        return np.sqrt(gram.splice(gram.corner.diagonal(), gram.diagonal))
    return np.sqrt(gram.diagonal())


def find_candidates(gram: Gram, fixed_mask: Mask) -> Mask:
    """Return the columns outside `fixed_mask` that earlier ones span, to the Gram's precision."""
    if not isinstance(gram, Arrowhead):
        return _find_small_pivots(gram, gram.diagonal(), fixed_mask)
    corner_mask = np.delete(
        fixed_mask, np.s_[gram.diagonal_start : gram.diagonal_start + len(gram.diagonal)]
    )
    complement = eliminate_diagonal(gram, np.zeros(len(fixed_mask)), ~fixed_mask)[0]
    is_candidate = _find_small_pivots(complement, gram.corner.diagonal(), corner_mask)
    if not is_candidate[0]:
        return np.asarray(gram.splice(is_candidate, gram.diagonal == 0) & ~fixed_mask)
    # The factor has a column for every level. Drop its last level instead of the intercept.
    is_last: Mask = (
        np.arange(len(fixed_mask)) == gram.diagonal_start + np.flatnonzero(gram.diagonal)[-1]
    )
    return find_candidates(gram, fixed_mask | is_last) | is_last


def _find_small_pivots(matrix: Array, squared_norms: Array, fixed_mask: Mask) -> Mask:
    is_excluded = fixed_mask.copy()
    while True:
        scale = ~is_excluded / np.sqrt(np.where(squared_norms > 0, squared_norms, 1))
        inverse_cholesky, is_small = compute_inverse_cholesky(
            matrix * np.outer(scale, scale) + np.diag(is_excluded), _PIVOT_TOLERANCE
        )
        # Row j of the inverse factor is column j's combination over the square root of its pivot.
        is_rounding = np.vecdot(inverse_cholesky, inverse_cholesky) * _RAYLEIGH_TOLERANCE > 1
        if not (is_rounding := is_rounding & ~is_small).any():
            return (is_small | is_excluded) & ~fixed_mask
        # The pivots after such a column are unreliable, so factor again without it.
        is_excluded[is_rounding.argmax()] = True


def _sum_residuals(block: Block, combinations: Vector) -> tuple[Array, Array]:
    residuals = block.X.matvec(combinations)
    weighted = residuals * block.weights
    return block.X.rmatvec(weighted), weighted @ residuals.T


def minimize_residuals(
    rows: Rows, gram: Gram, fixed_mask: Mask, combinations: Vector, rounding_errors: Vector
) -> tuple[Vector, Vector, Vector]:
    """Minimise ‖X·c‖ over the entries outside `fixed_mask`, for each row c of `combinations`.

    The residuals are computed on the rows, so they keep the digits that the Gram matrix loses.
    `rounding_errors` has the norm of each column's rounding error. Return the combinations, the
    Gram matrix of their residuals, and the norm below which each residual counts as zero.
    """
    factorization = factorize(gram, np.zeros(len(fixed_mask)), fixed_mask, 1e-16)
    min_tolerances = _RESIDUAL_TOLERANCE * abs(combinations) @ get_column_norms(gram)
    for _ in range(_MAX_REFINEMENT_STEPS):
        gradients, residual_gram = rows.reduce(_sum_residuals, combinations)
        tolerances = np.maximum(min_tolerances, abs(combinations) @ rounding_errors)
        if (residual_gram.diagonal() <= tolerances**2).all():
            break
        combinations = combinations - factorization.solve(gradients)
    return combinations, np.asarray(residual_gram), tolerances


def confirm_candidates(
    rows: Rows, gram: Gram, fixed_mask: Mask, candidates: Indices, rounding_errors: Vector
) -> Mask:
    """Return which `candidates` the earlier ones and the columns outside `fixed_mask` span."""
    unit_vectors = np.equal.outer(candidates, np.arange(len(fixed_mask))).astype(float)
    _, residual_gram, tolerances = minimize_residuals(
        rows, gram, fixed_mask, unit_vectors, rounding_errors
    )
    return compute_inverse_cholesky(residual_gram / np.outer(tolerances, tolerances), 1.0)[1]
