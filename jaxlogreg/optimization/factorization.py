"""Factoring a Hessian, with a bound on the error of its inverse."""

from typing import NamedTuple

import numpy as np

from jaxlogreg.backends.arrays import (
    Array,
    Indices,
    PerMember,
    get_epsilon,
    is_traced,
    make_zeros,
    multiply,
    set_entries,
    xp,
)
from jaxlogreg.backends.linalg import (
    compress_indices,
    compute_eigenpairs,
    compute_inverse_cholesky,
)
from jaxlogreg.matrices.base import Arrowhead, Design, Gram
from jaxlogreg.optimization.plan.thresholds import DUPLICATE_PIVOT, MAX_INVERSE_ERROR

_TINY_ROOTS = {8: 2.0**-511, 4: 2.0**-63}


class HessianFactorization(NamedTuple):
    """H⁻¹ = R'·diag(shrinkage)·R + diag(diagonal_inverse) on `free_mask`, for R = inverse_cholesky.

    `error` bounds its relative rounding error. Unless it `is_reliable`, H is singular to within
    rounding: a step still descends, but certifies nothing. `step_rounding_error` estimates how far
    the gradient's rounding can move a step. In a batch, either all fields have the batch axis, or
    `shrinkage` alone does.
    """

    inverse_cholesky: Array
    free_mask: Array
    error: PerMember
    step_rounding_error: Array
    # For the levels of a large category, which a Schur complement has eliminated.
    diagonal_inverse: Array | None = None
    # For members that share the Hessian of the loss and differ in `l2`.
    shrinkage: Array | None = None

    @property
    def is_reliable(self) -> PerMember:
        return self.error < MAX_INVERSE_ERROR

    def solve(self, vector: Array) -> Array:
        """Return H⁻¹·vector."""
        inverse = self.inverse_cholesky
        if inverse.ndim == 3:
            return xp.vecmat(xp.matvec(inverse, vector), inverse)
        whitened = multiply(vector, inverse.T)
        solution = multiply(
            whitened if self.shrinkage is None else whitened * self.shrinkage, inverse
        )
        return (
            solution if self.diagonal_inverse is None else solution + self.diagonal_inverse * vector
        )

    def compute_variances(self, X: Design, coefficients: Array) -> Array:
        """Return the covariance of each row's logits, as (logits, logits, rows).

        `coefficients` is `family.to_coefficients(inverse_cholesky)`.
        """
        deltas = X.matvec(coefficients).reshape(len(coefficients), -1, X.shape[0])
        variances = xp.einsum("kar,kbr->abr", deltas, deltas)
        if self.diagonal_inverse is None:
            return variances
        return variances + X.apply(xp.square).matvec(self.diagonal_inverse)


def factorize(
    hessian: Gram, ridge: Array, fixed_mask: Array | None, rounding: float
) -> HessianFactorization:
    """Factor `hessian` + diag(`ridge`), whose entries have the relative error `rounding`."""
    if isinstance(hessian, Arrowhead):
        free_mask = np.ones(ridge.shape[-1], bool) if fixed_mask is None else ~fixed_mask
        return _factorize_arrowhead(hessian, ridge, free_mask, rounding)
    if hessian.ndim == 2 and ridge.ndim == 2:
        return _factorize_for_ridges(hessian, ridge, fixed_mask, rounding)
    diagonal = hessian.diagonal(0, -2, -1) + ridge
    return _factorize_square(hessian, diagonal, diagonal, fixed_mask, rounding)


def factorize_independent(
    hessian: Array, mask: Array, is_required: Array, rounding: float
) -> HessianFactorization:
    """Factor the submatrix on `mask`, without the columns that duplicate those before them.

    The columns that are `is_required` always stay.
    """
    indices = compress_indices(mask)
    if not len(indices):
        return factorize(hessian, 0 * hessian[0], ~mask, rounding)
    submatrix, mask, is_required = hessian[indices][:, indices], mask[indices], is_required[indices]
    zeros = 0 * submatrix[0]
    first = factorize(submatrix, zeros, ~mask, rounding)

    def drop_duplicates() -> HessianFactorization:
        order = xp.argsort(2 * len(indices) * ~is_required + np.arange(len(indices)))
        scale = (mask / xp.sqrt(submatrix.diagonal() + _TINY_ROOTS[zeros.dtype.itemsize]))[order]
        balanced = submatrix[order][:, order] * scale * scale[:, None]
        is_duplicate = compute_inverse_cholesky(balanced, DUPLICATE_PIVOT * rounding)[1]
        is_dropped = xp.take(is_duplicate, xp.argsort(order)) & ~is_required
        return factorize(submatrix, zeros, ~mask | is_dropped, rounding)

    # In float32 a duplicate cannot be told from a correlated column. JAX reports no duplicates.
    can_drop = DUPLICATE_PIVOT * rounding < 1e-6 and not is_traced(hessian)
    result = drop_duplicates() if can_drop and not first.is_reliable else first

    def expand(values: Array) -> Array:
        return set_entries(
            make_zeros(values, (*values.shape[:-1], len(hessian))), (..., indices), values
        )

    inverse, free_mask, error, step_error = result[:4]
    return HessianFactorization(expand(inverse), expand(free_mask), error, expand(step_error))


def _factorize_square(
    matrix: Array, diagonal: Array, magnitudes: Array, fixed_mask: Array | None, rounding: float
) -> HessianFactorization:
    """`diagonal` replaces the matrix's own. Rounding is relative to `magnitudes`, so that the
    columns' units cannot pass for ill-conditioning.
    """
    magnitudes = magnitudes + _TINY_ROOTS[magnitudes.dtype.itemsize]
    if fixed_mask is None:
        inverse, is_dependent = compute_inverse_cholesky(matrix, rounding, magnitudes, diagonal)
        free_mask = is_dependent | True
    else:
        free_mask = xp.broadcast_to(~fixed_mask, diagonal.shape)
        is_kept = free_mask[..., None] & free_mask[..., None, :]
        diagonal, magnitudes = (xp.where(free_mask, each, 1) for each in (diagonal, magnitudes))
        inverse = compute_inverse_cholesky(matrix * is_kept, rounding, magnitudes, diagonal)[0]
        inverse = inverse * is_kept
    # These sum to the trace of H⁻¹ on a unit diagonal, which bounds its largest eigenvalue.
    squares = xp.matvec(inverse * inverse, magnitudes)
    step_error = xp.vecmat(xp.sqrt(squares), inverse) * get_epsilon(inverse)
    return HessianFactorization(inverse, free_mask, rounding * squares.sum(-1), step_error)


def _factorize_for_ridges(
    hessian: Array, ridges: Array, fixed_mask: Array | None, rounding: float
) -> HessianFactorization:
    """In a basis that diagonalizes both the Hessian and the ridge, each `l2` is a division.

    It is exact if the members' ridges are proportional, and otherwise understates some of them.
    """
    weakest, ratios = split_ridges(ridges)
    factorization = factorize(hessian, weakest, fixed_mask, rounding)
    half = factorization.inverse_cholesky * xp.sqrt(weakest)
    values, vectors = compute_eigenpairs(half @ half.T)
    return factorization._replace(
        inverse_cholesky=vectors.T @ factorization.inverse_cholesky,
        shrinkage=1 / (1 + (ratios[:, None] - 1) * xp.maximum(values, 0)),
    )


def split_ridges(ridges: Array) -> tuple[Array, Array]:
    """Return the members' weakest ridge, and the largest multiple of it that each member has."""
    weakest = ridges.min(0)
    ratios = xp.where(weakest > 0, ridges / xp.where(weakest > 0, weakest, 1), np.inf).min(-1)
    return weakest, xp.where(ratios < np.inf, ratios, 1)


def eliminate_diagonal(
    hessian: Arrowhead, ridge: Array, free_mask: Array
) -> tuple[Array, Array, Array]:
    """Return the Schur complement of the diagonal block, the multipliers that eliminate that block
    from the other columns, and its inverse. `ridge` counts in that block only.
    """
    levels = slice(hessian.diagonal_start, hessian.diagonal_start + len(hessian.diagonal))
    diagonal = hessian.diagonal + ridge[levels]
    inverse = (free_mask[levels] & (diagonal > 0)) / xp.where(diagonal > 0, diagonal, 1)
    half = hessian.edge * xp.sqrt(inverse)
    return hessian.corner - half @ half.T, hessian.edge * inverse, inverse


def _factorize_arrowhead(
    hessian: Arrowhead, ridge: Array, free_mask: Array, rounding: float
) -> HessianFactorization:
    complement, multipliers, inverse = eliminate_diagonal(hessian, ridge, free_mask)
    levels = slice(hessian.diagonal_start, hessian.diagonal_start + len(inverse))
    others: Indices = np.r_[: levels.start, levels.stop : len(ridge)]
    diagonal, magnitudes = (
        matrix.diagonal() + ridge[others] for matrix in (complement, hessian.corner)
    )
    inner = _factorize_square(complement, diagonal, magnitudes, ~free_mask[others], rounding)
    inverse_cholesky, step_error = (
        hessian.splice(part, -part @ multipliers)
        for part in (inner.inverse_cholesky, inner.step_rounding_error)
    )
    error = inner.error + (free_mask[levels] & (inverse == 0)).any()
    diagonal_inverse = hessian.splice(np.zeros(len(others)), inverse)
    return HessianFactorization(inverse_cholesky, free_mask, error, step_error, diagonal_inverse)
