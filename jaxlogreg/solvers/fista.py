"""FISTA: Beck and Teboulle's accelerated proximal gradient."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from jaxlogreg.backends.arrays import Array, Scalar
from jaxlogreg.optimization.objective import Objective
from jaxlogreg.optimization.point import Point
from jaxlogreg.optimization.solver import Traits
from jaxlogreg.solvers.base import check_step_size


class _State(NamedTuple):
    extrapolated: Array
    momentum: Array
    step_size: Scalar


@dataclass(frozen=True)
class FISTA:
    """By default `step_size` is 1/L, where L is the smoothness of the whole cost."""

    step_size: float | None = None
    traits: ClassVar = Traits(50_000, takes_l1=True, runs_on_host=True)

    def __post_init__(self) -> None:
        check_step_size(self.step_size)

    def init(self, objective: Objective, params: Array) -> tuple[Point, _State]:
        step_size = 1 / objective.whole_smoothness if self.step_size is None else self.step_size
        return Point(params), _State(params, 0 * params[0] + 1, step_size)

    def step(self, objective: Objective, point: Point, state: _State) -> tuple[Point, _State]:
        extrapolated, momentum, step_size = state
        params = objective.prox(
            extrapolated - step_size * objective.evaluate(extrapolated).smooth, step_size
        )
        next_momentum = (1 + (1 + 4 * momentum**2) ** 0.5) / 2
        extrapolated = params + (momentum - 1) / next_momentum * (params - point.params)
        return Point(params), _State(extrapolated, next_momentum, step_size)
