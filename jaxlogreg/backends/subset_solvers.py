"""Solving H·x = target in a subset of the unknowns, with a subset for each member of a batch.

H has a unit diagonal plus a jitter, and all members share it. x is 0 outside the subset.
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import jax
import numpy as np

from jaxlogreg.backends.arrays import Array, Mask, PerMember, Vector, is_traced, xp
from jaxlogreg.backends.conjugate_gradient import conjugate_gradients
from jaxlogreg.backends.control_flow import cond
from jaxlogreg.backends.linalg import compute_inverse_cholesky, set_diagonal, solve_linear

# Up to these dimensions, one call on a stack of masked matrices is the quickest.
_MAX_STACKED_DIMENSION, _MAX_TRACED_STACKED_DIMENSION = 24, 128


class SubsetSolver(Protocol):
    def solve(self, target: Array, mask: Array) -> Array: ...


class _Masked(NamedTuple):
    """Shapes do not depend on the subset: the other rows and columns become the identity's."""

    matrix: Array

    def solve(self, target: Array, mask: Array) -> Array:
        mask = xp.broadcast_to(mask, target.shape)
        masked = self.matrix * mask[..., None] * mask[..., None, :]
        masked = set_diagonal(masked, xp.where(mask, self.matrix.diagonal(), 1))
        if not is_traced(masked):
            return solve_linear(masked, target * mask)
        inverse = compute_inverse_cholesky(masked, float(np.finfo(masked.dtype).eps))[0]
        return xp.vecmat(xp.matvec(inverse, target * mask), inverse)


class _Iterative(NamedTuple):
    """Each iteration is one matrix product for the whole batch."""

    matrix: Array

    def solve(self, target: Array, mask: Array) -> Array:
        return conjugate_gradients(
            lambda vectors: vectors @ self.matrix, target, 1e-6, mask
        ).solution


class _Gathered(NamedTuple):
    matrix: Vector

    def solve(self, target: Array, mask: Array) -> Array:
        indices, solution = np.flatnonzero(mask), np.zeros(len(target))
        submatrix = self.matrix.take(indices, 0).take(indices, 1)
        solution[indices] = np.linalg.solve(submatrix, target[indices])
        return solution


class SweptSolver:
    """H, swept once on a base subset. A subset that differs in k indices needs a solve of size k.

    With B the base and Z the rest, the swept matrix maps (H·x on B, x on Z) to (−x on B, H·x on Z).
    """

    def __init__(self, matrix: Vector, base_mask: Mask, jitter: float) -> None:
        self._order = order = np.argsort(~base_mask, kind="stable")
        self._inverse_order = np.argsort(order)
        size = max(int(base_mask.sum()), 1)
        self._in_base = np.arange(len(order)) < size
        dtype, self._jitter = matrix.dtype, jitter
        self._swept = swept = matrix.take(order, 0).take(order, 1)
        inverse = compute_inverse_cholesky(swept[:size, :size].astype(float), jitter / 2)[0]
        # A typical solution for a target of rounding errors.
        self.step_rounding_error = np.zeros(len(order))
        self.step_rounding_error[order[:size]] = (
            np.linalg.norm(inverse, axis=1) @ inverse * 2.0**-52
        )
        inverse = np.asarray(inverse, dtype)
        half = inverse @ swept[:size, size:]
        swept[:size, :size] = -(inverse.T @ inverse)
        swept[:size, size:] = inverse.T @ half
        swept[size:, :size] = swept[:size, size:].T
        swept[size:, size:] -= half.T @ half

    def estimate_errors(self, masks: Mask, max_error: float) -> Vector:
        """Return the relative error of each member's solves; one for all, if below `max_error`."""
        if (error := self._estimate_error(masks.any(0))) < max_error:
            return np.full(len(masks), error)
        return np.array(list(map(self._estimate_error, masks)))

    def _estimate_error(self, mask: Mask) -> float:
        """The trace of the inverse on the union of `mask` and the base bounds that on a subset."""
        swept, size = self._swept, int(self._in_base.sum())
        trace = -swept.diagonal()[:size].sum(dtype=float)
        if len(added := np.flatnonzero(mask[self._order] & ~self._in_base)):
            rows = swept.take(added, 0)
            inverse = compute_inverse_cholesky(rows.take(added, 1).astype(float), self._jitter / 2)[
                0
            ]
            trace += np.square(inverse).sum()
            trace += np.square(inverse.astype(swept.dtype) @ rows[:, :size]).sum()
        return float(2 * self._jitter * abs(trace))

    def solve(self, target: Array, mask: Array) -> Array:
        swept, signs = self._swept, np.where(self._in_base, -1.0, 1.0)
        solution, mask = np.zeros(target.shape), np.broadcast_to(mask, target.shape)
        members = np.flatnonzero((target * mask).any(1))
        mask = mask[members].take(self._order, 1)
        known, is_swapped = target[members].take(self._order, 1) * mask, mask != self._in_base
        mapped = (known * ~is_swapped).astype(swept.dtype) @ swept
        residuals, corrections = known * signs - mapped, np.zeros_like(mapped)
        for row in is_swapped.any(1).nonzero()[0].tolist():
            indices = is_swapped[row].nonzero()[0]
            rows = swept.take(indices, 0)
            try:
                correction = np.linalg.solve(rows.take(indices, 1), residuals[row].take(indices))
            except np.linalg.LinAlgError:
                # Duplicate columns can leave a pivot of exactly 0. NaN ends this member's run.
                correction = np.full(len(indices), np.nan)
            correction.astype(swept.dtype).dot(rows, corrections[row])
            residuals[row].put(indices, correction)
        solved = np.where(is_swapped, residuals, np.add(mapped, corrections, dtype=float) * signs)
        solution[members] = (solved * mask).take(self._inverse_order, 1)
        return solution


def make_subset_solver(
    matrix: Array, base_mask: Array, jitter: float, is_batch: bool
) -> SubsetSolver:
    """Return the backend's quickest solver. `base_mask` is close to the subsets that will come."""
    if is_traced(matrix):
        is_large = is_batch and len(matrix) > _MAX_TRACED_STACKED_DIMENSION
        return _Iterative(matrix) if is_large else _Masked(matrix)
    if not is_batch:
        return _Gathered(np.asarray(matrix))
    if len(matrix) <= _MAX_STACKED_DIMENSION:
        return _Masked(matrix)
    # A matrix that is only as accurate as float32 is swept in float32.
    return SweptSolver(
        np.asarray(matrix, np.float32 if jitter > 1e-8 else np.float64),
        np.asarray(base_mask),
        jitter,
    )


def update_members(
    function: Callable[..., Array], arguments: tuple[Array, ...], flags: PerMember, values: Array
) -> Array:
    """Return `values`, with `function(*arguments)` for each member whose flag is set.

    Members are computed one at a time, so memory does not grow with the batch.
    """

    def update_member(member: tuple[Array, ...]) -> Array:
        return cond(member[0], lambda: function(*member[2:]), lambda: member[1])

    def update_all() -> Array:
        if is_traced(values):
            return jax.lax.map(update_member, members)
        return np.array([update_member(member) for member in zip(*members, strict=True)])

    members = flags, values, *arguments
    return update_member(members) if values.ndim == 1 else cond(flags, update_all, lambda: values)
