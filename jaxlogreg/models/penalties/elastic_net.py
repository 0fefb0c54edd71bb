"""The ridge and the lasso, with a weight for each parameter. No penalty is the same with zeros."""

import numpy as np

from jaxlogreg.backends.arrays import Array, PerMember, Scalar, dot, xp
from jaxlogreg.models.penalties.base import Penalty


class ElasticNet(Penalty):
    """Σ (curvature/2)·a² + l1·|a|."""

    l1: Array

    def compute_term(self, params: Array) -> PerMember:
        # Under autodiff, the derivative of sign(a)·a at 0 is 0, the middle of the subgradients.
        return dot(xp.sign(params) * params, self.l1)

    def apply_prox(self, params: Array, step_size: Scalar) -> Array:
        return xp.sign(params) * xp.maximum(abs(params) - step_size * self.l1, 0)

    def compute_shortest_subgradient(self, params: Array, smooth: Array) -> Array:
        # Arithmetic on masks takes a fraction of the time of `where`, whose branches mispredict.
        at_zero = xp.minimum(xp.maximum(smooth, -self.l1), self.l1) * (params == 0)
        return smooth - at_zero + self.l1 * xp.sign(params)

    def get_smooth_interval(self, params: Array, grad: Array) -> tuple[Array, Array]:
        side, is_free, zero = (
            xp.where(params == 0, -grad, params),
            self.l1 == 0,
            params.dtype.type(0),
        )
        lower = xp.where(is_free | (side < 0), -np.inf, zero)
        return lower, xp.where(is_free | (side > 0), np.inf, zero)

    def compute_dual_ratios(self, smooth: Array) -> Array:
        return abs(smooth) / xp.where(self.l1 > 0, self.l1, np.inf)

    def bound_linear_gain(self, params: Array, residual: Array, cost: PerMember) -> PerMember:
        size = abs(residual)
        return dot(size, abs(params)) + cost * (size / xp.where(size > 0, self.l1, 1)).max(-1)
