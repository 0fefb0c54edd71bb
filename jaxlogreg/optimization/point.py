"""A point in the solver's variables, with what has been computed there."""

from typing import NamedTuple

import numpy as np

from jaxlogreg.backends.arrays import Array, PerMember, Scalar, dot, xp
from jaxlogreg.optimization.factorization import HessianFactorization

NO_PASSES = np.float32(0)


class Point(NamedTuple):
    """Parameters with their cost and gradient. `Point(params)` is one that is not evaluated yet.

    With `l1`, `grad` is the shortest subgradient. `smooth` is the gradient of all but that term.
    """

    params: Array
    cost: PerMember = None
    grad: Array = None
    smooth: Array = None
    # The factored Hessian of all the rows at this point, and the step −H⁻¹·grad, if it has them.
    factorization: HessianFactorization | None = None
    step: Array | None = None
    extra_passes: Scalar = NO_PASSES

    def charged(self, passes: Scalar) -> "Point":
        """Return it with work that the objective did not count, in passes over the data."""
        return self._replace(extra_passes=xp.asarray(self.extra_passes + passes, np.float32))

    def without_factorization(self) -> "Point":
        return Point(*self[:4])

    def with_factorization(self, factorization: HessianFactorization) -> "Point":
        return Point(*self[:4], factorization, -factorization.solve(self.grad))

    @property
    def decrement(self) -> PerMember:
        """g'H⁻¹g, which is about twice the gap."""
        assert self.step is not None
        return abs(dot(self.grad, self.step))
