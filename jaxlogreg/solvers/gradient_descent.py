"""Gradient descent."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from jaxlogreg.backends.arrays import Array, xp
from jaxlogreg.backends.control_flow import select
from jaxlogreg.optimization.objective import Objective
from jaxlogreg.optimization.point import Point
from jaxlogreg.optimization.solver import Traits
from jaxlogreg.solvers.base import check_step_size
from jaxlogreg.solvers.line_search import line_search


@dataclass(frozen=True)
class GradientDescent:
    """a ← a − step_size·g.

    By default each step size is Barzilai and Borwein's, the inverse of the curvature along the
    last step, safeguarded by a line search. A given `step_size` is used as it is.
    """

    step_size: float | None = None
    traits: ClassVar = Traits(50_000, max_stalled_iterations=1, runs_on_host=True)

    def __post_init__(self) -> None:
        check_step_size(self.step_size)

    def init(self, objective: Objective, params: Array) -> tuple[Point, Array]:
        point = objective.evaluate(params)
        return point, xp.full_like(point.cost, 1 if self.step_size is None else self.step_size)

    def step(self, objective: Objective, point: Point, step_size: Array) -> tuple[Point, Array]:
        step = -step_size * point.grad
        if self.step_size is not None:
            return objective.evaluate(point.params + step), step_size
        trial = line_search(objective.evaluate, point, step)
        param_delta, grad_delta = trial.params - point.params, trial.grad - point.grad
        curvature = param_delta @ grad_delta
        long_size, short_size = (
            (param_delta @ param_delta) / curvature,
            curvature / (grad_delta @ grad_delta),
        )
        # The long size is safe only when the step was nearly along an eigenvector.
        selected = select(short_size < 0.5 * long_size, short_size, long_size)
        return trial, select((selected < np.inf) & (selected > 0), selected, step_size)
