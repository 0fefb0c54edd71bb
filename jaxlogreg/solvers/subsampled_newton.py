"""Subsampled Newton-CG, after Byrd, Chin, Neveitt and Nocedal."""

from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import jax

from jaxlogreg.backends.arrays import Array
from jaxlogreg.backends.conjugate_gradient import conjugate_gradients
from jaxlogreg.inputs.validation import as_count
from jaxlogreg.optimization.objective import Objective
from jaxlogreg.optimization.point import Point
from jaxlogreg.optimization.solver import Traits
from jaxlogreg.solvers.base import check_seed
from jaxlogreg.solvers.line_search import line_search
from jaxlogreg.solvers.shuffling import permutation


@dataclass(frozen=True)
class SubsampledNewton:
    """The full gradient, with the Hessian of a new sample in each iteration, and a line search.

    By default the sample is a twentieth of the rows, and at least twenty for each parameter.
    """

    batch_size: int | None = None
    seed: int = 0
    traits: ClassVar = Traits(
        500, max_stalled_iterations=10, needs_memory=True, needs_sum_over_rows=True
    )

    def __post_init__(self) -> None:
        if self.batch_size is not None:
            as_count("batch_size", self.batch_size)
        check_seed(self.seed)

    def init(self, objective: Objective, params: Array) -> tuple[Point, Array]:
        return objective.evaluate(params), jax.random.key(self.seed)

    def step(self, objective: Objective, point: Point, key: Array) -> tuple[Point, Array]:
        key, sample_key = jax.random.split(key)
        sample_size = self.batch_size or max(objective.n_rows // 20, 20 * len(point.params))
        sample = objective.batch(permutation(sample_key, objective.n_rows)[:sample_size])
        step = conjugate_gradients(partial(sample.hessian_product, point.params), -point.grad, 0.1)
        return line_search(objective.evaluate, point, step.solution), key
