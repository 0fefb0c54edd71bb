"""The group lasso, which sets whole groups of coefficients to zero."""

from typing import Self

import numpy as np

from jaxlogreg.backends.arrays import Array, PerMember, Scalar, dot, get_epsilon, xp
from jaxlogreg.backends.control_flow import while_loop
from jaxlogreg.backends.segments import renumber_groups, sum_within_groups
from jaxlogreg.models.penalties.base import Penalty
from jaxlogreg.models.penalties.curvature import BlockCurvature

# Newton's method needs one step for equal weights, and a few for each decade between them.
_MAX_PROX_ITERATIONS = 60


class GroupLasso(Penalty):
    """Σ (curvature/2)·a² + Σ ‖l1·a‖₂, with one norm for each label in `groups`.

    Each parameter has its own weight `l1`, so a change of units keeps this form. A parameter whose
    weight is 0 is in no norm.
    """

    l1: Array
    is_piecewise_linear = False

    def __init__(self, curvature: Array, l1: Array, groups: Array) -> None:
        super().__init__(curvature, l1)
        self.groups = renumber_groups(groups)

    @classmethod
    def weight_by_size(cls, curvature: Array, l1: Array, groups: Array, n_outputs: int) -> Self:
        """Return it with `l1` times √(group size). Each entry stands for `n_outputs` parameters."""
        sizes = n_outputs * cls(curvature, l1, groups)._count_members()
        return cls(curvature, l1 * xp.sqrt(sizes), groups)

    def _sum(self, values: Array) -> Array:
        return sum_within_groups(values, self.groups)

    def _count_members(self) -> Array:
        return self._sum((self.l1 > 0).astype(self.l1.dtype))

    def _divide_by_weights(self, values: Array) -> Array:
        return values / xp.where(self.l1 > 0, self.l1, np.inf)

    def _compute_norms(self, params: Array) -> tuple[Array, Array]:
        """Return each parameter's group norm, or 1 where that is 0; and the mask of the others."""
        squares = self._sum(xp.square(self.l1 * params))
        is_nonzero = squares > 0
        return xp.sqrt(xp.where(is_nonzero, squares, 1)), is_nonzero

    def compute_term(self, params: Array) -> PerMember:
        # Under autodiff, the derivative at a zero group is 0, the centre of the subgradients.
        weighted = self.l1 * params
        return dot(weighted, weighted / self._compute_norms(params)[0])

    def compute_term_change(self, params: Array, new_params: Array) -> PerMember:
        # As a difference of squares, it keeps its digits for a short step.
        old_norms, new_norms = (
            xp.sqrt(self._sum(xp.square(self.l1 * values))) for values in (params, new_params)
        )
        totals = old_norms + new_norms
        mean_slopes = self.l1 * (params + new_params) / xp.where(totals > 0, totals, 1)
        return dot(self.l1 * (new_params - params), mean_slopes)

    def apply_prox(self, params: Array, step_size: Scalar) -> Array:
        """The result is params·r / (r + step_size·l1²), where r is its own group norm.

        So r solves ‖l1·params / (r + step_size·l1²)‖ = 1. The reciprocal of that norm is concave
        in r, so Newton's method on it rises monotonically from 0.
        """
        weighted, is_penalised = self.l1 * params, self.l1 > 0
        poles = xp.where(is_penalised, step_size * self.l1 * self.l1, 1)
        tolerance = get_epsilon(params) ** 0.5 / 10

        def take_newton_step(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            norms, _, n_iterations = state
            terms = xp.square(weighted / (norms + poles))
            total, slope = self._sum(terms), self._sum(terms / (norms + poles))
            step = xp.maximum(xp.sqrt(total) - 1, 0) * total / xp.where(slope > 0, slope, 1)
            return norms + step, step, n_iterations + 1

        def should_continue(state: tuple[Array, Array, Array]) -> PerMember:
            norms, step, n_iterations = state
            return (step > tolerance * norms).any() & (n_iterations < _MAX_PROX_ITERATIONS)

        first = take_newton_step((0 * weighted, weighted, np.zeros((), np.int32)))
        norms = while_loop(should_continue, take_newton_step, first)[0]
        return xp.where(is_penalised, params * norms / (norms + poles), params)

    def compute_shortest_subgradient(self, params: Array, smooth: Array) -> Array:
        """At a zero group it is shortest in the norm ‖gradient / l1‖, which has a closed form."""
        norms, is_nonzero = self._compute_norms(params)
        squared_ratios = self._sum(xp.square(self._divide_by_weights(smooth)))
        at_zero = xp.where(self.l1 > 0, -smooth / xp.sqrt(xp.maximum(squared_ratios, 1)), 0)
        return smooth + xp.where(is_nonzero, self.l1 * (self.l1 * params / norms), at_zero)

    def get_smooth_interval(self, params: Array, grad: Array) -> tuple[Array, Array]:
        """Around a nonzero group it is a box that reaches at most halfway to the kink."""
        norms, is_nonzero = self._compute_norms(params)
        is_penalised = self.l1 > 0
        divisor = xp.where(is_penalised, 2 * self.l1 * xp.sqrt(self._count_members()), 1)
        radius = xp.where(is_nonzero, norms / divisor, 0)
        is_entering = ~is_nonzero & (self._sum(abs(grad) * is_penalised) > 0)
        radius = xp.where(is_entering | ~is_penalised, np.inf, radius)
        return params - radius, params + radius

    def compute_dual_ratios(self, smooth: Array) -> Array:
        return xp.sqrt(self._sum(xp.square(self._divide_by_weights(smooth)))) * (self.l1 > 0)

    def bound_linear_gain(self, params: Array, residual: Array, cost: PerMember) -> PerMember:
        """It is residual·params, plus `cost` times the largest excess of a dual ratio over 1.

        A residual that is tangent to its group's sphere adds to that only in the second order.
        """
        norms, is_nonzero = self._compute_norms(params)
        scaled, unit = self._divide_by_weights(residual), self.l1 * params / norms
        # For a nonzero group, this is the squared dual ratio minus 1.
        squares = self._sum(scaled * (scaled - 2 * unit))
        excess = xp.where(is_nonzero, xp.maximum(squares, 0) / 2, xp.sqrt(abs(squares)))
        excess = xp.where((self.l1 == 0) & (residual != 0), np.inf, excess)
        return abs(dot(residual, params)) + cost * excess.max(-1)

    def compute_term_curvature(self, params: Array) -> BlockCurvature:
        norms, is_nonzero = self._compute_norms(params)
        root = is_nonzero * self.l1 / xp.sqrt(norms)
        return BlockCurvature(root * root, root * (self.l1 * params / norms), self.groups)

    def include_coupled(self, mask: Array) -> Array:
        is_member = self.l1 > 0
        return mask | (is_member & (self._sum((mask & is_member).astype(self.l1.dtype)) > 0))

    def take(self, indices: Array) -> Self:
        taken = super().take(indices)
        taken.groups = renumber_groups(taken.groups)
        return taken
