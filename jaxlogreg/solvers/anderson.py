"""Anderson acceleration of steps that come from a stale Hessian."""

from typing import NamedTuple

import numpy as np

from jaxlogreg.backends.arrays import Array, make_zeros, set_entries, xp
from jaxlogreg.backends.linalg import solve_linear
from jaxlogreg.optimization.plan.thresholds import ANDERSON_MEMORY


class AndersonHistory(NamedTuple):
    """A ring buffer of where each step led, the step, and the Hessian times the step."""

    entries: Array
    n_entries: Array

    @staticmethod
    def make_empty(params: Array) -> "AndersonHistory":
        *batch, size = params.shape
        return AndersonHistory(make_zeros(params, (3, *batch, ANDERSON_MEMORY, size)), np.int32(0))

    def add(self, end: Array, step: Array, hessian_step: Array) -> "AndersonHistory":
        index = ..., self.n_entries % ANDERSON_MEMORY, slice(None)
        entries = set_entries(self.entries, index, xp.array([end, step, hessian_step]))
        return AndersonHistory(entries, self.n_entries + 1)

    def get_latest(self) -> Array:
        return self.entries[..., (self.n_entries - 1) % ANDERSON_MEMORY, :]

    def extrapolate(self) -> Array:
        """Return the mean of the ends, weighted so that the steps themselves cancel most nearly."""
        ends, steps, hessian_steps = self.entries
        products = steps @ hessian_steps.mT
        diagonal = products.diagonal(0, -2, -1)
        scale = (diagonal > 0) / xp.sqrt(xp.where(diagonal > 0, diagonal, 1))
        products = (products + products.mT) / 2 * scale[..., None] * scale[..., None, :]
        weights = solve_linear(products + 1e-6 * np.eye(ANDERSON_MEMORY), scale) * scale
        return xp.vecmat(weights / weights.sum(-1, keepdims=True), ends)
