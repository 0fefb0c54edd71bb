"""Newton's method under linear equality constraints, for likelihood-ratio tests and profiles."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from jaxlogreg.backends.arrays import Array, Scalar, Vector
from jaxlogreg.optimization.factorization import HessianFactorization
from jaxlogreg.optimization.objective import Objective
from jaxlogreg.optimization.point import Point
from jaxlogreg.solvers.line_search import line_search
from jaxlogreg.solvers.newton import Newton


def whiten(factorization: HessianFactorization, jacobian: Vector) -> Vector:
    """Return W, where W·W' is jacobian·H⁻¹·jacobian'. It keeps digits that the product loses."""
    rows, diagonal = (
        np.asarray(jacobian @ factorization.inverse_cholesky.T),
        factorization.diagonal_inverse,
    )
    if diagonal is None:
        return rows
    levels = np.flatnonzero(diagonal)
    return np.concatenate([rows, jacobian[:, levels] * np.sqrt(diagonal[levels])], axis=1)


def unwhiten(factorization: HessianFactorization, rows: Vector) -> Vector:
    """Return jacobian·H⁻¹, from the result of `whiten`."""
    size, diagonal = len(factorization.inverse_cholesky), factorization.diagonal_inverse
    directions = np.asarray(rows[..., :size] @ factorization.inverse_cholesky)
    if diagonal is not None:
        levels = np.flatnonzero(diagonal)
        directions[..., levels] += rows[..., size:] * np.sqrt(diagonal[levels])
    return directions


@dataclass(frozen=True)
class ConstrainedNewton:
    """It keeps `constraint @ params` at `values`. Its state is the next step.

    It converges when the cost's excess over `unconstrained_cost` is right to seven digits.
    """

    constraint: Vector
    values: Scalar
    unconstrained_cost: float
    traits: ClassVar = Newton.traits

    def project(self, point: Point, step: Array) -> Array:
        """Return the step nearest to `step`, in the Hessian's norm, that ends on the constraint."""
        assert point.factorization is not None
        rows = whiten(point.factorization, self.constraint)
        norms = np.linalg.norm(rows, axis=1)
        violation = (self.values - self.constraint @ (point.params + step)) / norms
        return step + unwhiten(
            point.factorization, np.linalg.lstsq(rows / norms[:, None], violation)[0]
        )

    def compute_step(self, point: Point) -> Array:
        assert point.step is not None
        return self.project(point, point.step)

    def init(self, objective: Objective, params: Array) -> tuple[Point, Array]:
        point = objective.evaluate_with_hessian(params)
        rounding = 1e-6 * np.linalg.norm(self.constraint, axis=1) * (1 + abs(params).max())
        if (abs(self.values - self.constraint @ params) > rounding).any():
            point = objective.evaluate_with_hessian(params + self.project(point, 0 * params))
        return point, self.compute_step(point)

    def step(self, objective: Objective, point: Point, step: Array) -> tuple[Point, Array]:
        point = line_search(objective.evaluate_with_hessian, point, step)
        return point, self.compute_step(point)

    def estimate_gap(self, objective: Objective, point: Point, step: Array) -> Scalar:
        return -(step @ point.grad) / 2 - 1e-7 * max(point.cost - self.unconstrained_cost, 0)
