"""Truncated Newton."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from jaxlogreg.backends.arrays import Array, PerMember, dot, xp
from jaxlogreg.backends.conjugate_gradient import conjugate_gradients
from jaxlogreg.optimization.objective import Objective
from jaxlogreg.optimization.point import Point
from jaxlogreg.optimization.solver import Traits
from jaxlogreg.solvers.line_search import line_search


class _State(NamedTuple):
    first_squared_gradient: Array
    gap: Array


def compute_forcing_term(
    point: Point, first_squared_gradient: PerMember, minimum: float
) -> PerMember:
    """Return the accuracy of an inexact step. Falling with the gradient, it is superlinear."""
    return xp.clip((dot(point.grad, point.grad) / first_squared_gradient) ** 0.25, minimum, 0.3)


@dataclass(frozen=True)
class NewtonCG:
    """Newton steps by conjugate gradients on Hessian-vector products. It forms no matrix."""

    traits: ClassVar = Traits(500, max_stalled_iterations=1, runs_on_host=True)

    def init(self, objective: Objective, params: Array) -> tuple[Point, _State]:
        point = objective.evaluate(params)
        return point, _State(dot(point.grad, point.grad), xp.full_like(point.cost, np.inf))

    def step(self, objective: Objective, point: Point, state: _State) -> tuple[Point, _State]:
        accuracy = compute_forcing_term(point, state.first_squared_gradient, 1e-3)
        result = conjugate_gradients(objective.hessian_at(point.params), -point.grad, accuracy)
        new = line_search(objective.evaluate, point, result.solution)
        # Waiting for a step that gains nothing would add a third to the passes.
        ratio = xp.fmin(10 * dot(new.grad, new.grad) / dot(point.grad, point.grad), 1)
        return new, state._replace(gap=abs(point.cost - new.cost) * ratio)

    def estimate_gap(self, objective: Objective, point: Point, state: _State) -> Array:
        return state.gap
