"""Bounds on the coefficients, with or without the elastic net."""

from typing import Self

import numpy as np

from jaxlogreg.backends.arrays import Array, PerMember, Scalar, dot, xp
from jaxlogreg.models.penalties.base import Penalty
from jaxlogreg.models.penalties.elastic_net import ElasticNet


class BoundedElasticNet(Penalty):
    """The elastic net where lower ≤ a ≤ upper, and infinity elsewhere. A bound is one more kink.

    A parameter with no ridge and no lasso `is_free` even if it has bounds.
    """

    l1: Array

    def __init__(self, curvature: Array, l1: Array | None, lower: Array, upper: Array) -> None:
        super().__init__(curvature, xp.zeros_like(curvature) if l1 is None else l1)
        self.lower, self.upper = lower, upper

    @property
    def _unbounded(self) -> ElasticNet:
        return ElasticNet(self.curvature, self.l1)

    def compute_term(self, params: Array) -> PerMember:
        is_infeasible = ((params < self.lower) | (params > self.upper)).any(-1)
        term = self._unbounded.compute_term(params)
        return term + xp.where(is_infeasible, np.inf, xp.zeros_like(term))

    def project(self, params: Array) -> Array:
        return xp.minimum(xp.maximum(params, self.lower), self.upper)

    def apply_prox(self, params: Array, step_size: Scalar) -> Array:
        return self.project(self._unbounded.apply_prox(params, step_size))

    def compute_shortest_subgradient(self, params: Array, smooth: Array) -> Array:
        grad = self._unbounded.compute_shortest_subgradient(params, smooth)
        is_blocked = xp.where(grad > 0, params <= self.lower, params >= self.upper)
        return xp.where(is_blocked, 0, grad)

    def get_smooth_interval(self, params: Array, grad: Array) -> tuple[Array, Array]:
        lower, upper = self._unbounded.get_smooth_interval(params, grad)
        is_fixed = ((params <= self.lower) | (params >= self.upper)) & (grad == 0)
        return (
            xp.where(is_fixed, params, xp.maximum(lower, self.lower)),
            xp.where(is_fixed, params, xp.minimum(upper, self.upper)),
        )

    def get_kink_values(self, params: Array) -> Array:
        at_upper = xp.where(params >= self.upper, self.upper, 0)
        return xp.where(params <= self.lower, self.lower, at_upper)

    def compute_dual_ratios(self, smooth: Array) -> Array:
        """Where the bounds exclude 0, the lasso holds a parameter at the nearer bound."""
        can_move = xp.where(smooth > 0, self.lower < 0, self.upper > 0) & (self.lower < self.upper)
        return self._unbounded.compute_dual_ratios(smooth * can_move)

    def bound_linear_gain(self, params: Array, residual: Array, cost: PerMember) -> PerMember:
        """A parameter with no lasso can move only as far as its bound."""
        has_lasso = self.l1 > 0
        distances = xp.where(residual > 0, params - self.lower, self.upper - params)
        by_bounds = dot(abs(residual), xp.where(has_lasso | (residual == 0), 0, distances))
        return by_bounds + self._unbounded.bound_linear_gain(params, residual * has_lasso, cost)

    def clip_to_free_directions(self, directions: Array) -> Array:
        is_open = xp.where(directions > 0, self.upper == np.inf, self.lower == -np.inf)
        return directions * (self.is_free & is_open)

    def rescale(self, factor: Array) -> Self:
        """A bound stays exact if `factor` is a power of 2. A `factor` of 0 removes it."""
        scaled, is_absent = super().rescale(factor), factor == 0
        scaled.lower = xp.where(is_absent, -np.inf, self.lower / (factor + is_absent))
        scaled.upper = xp.where(is_absent, np.inf, self.upper / (factor + is_absent))
        return scaled
