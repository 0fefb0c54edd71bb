"""SVRG: Johnson and Zhang's stochastic variance-reduced gradient, with a proximal step for `l1`."""

from dataclasses import dataclass
from typing import NamedTuple

import jax

from jaxlogreg.backends.arrays import Array, Scalar
from jaxlogreg.optimization.objective import Objective
from jaxlogreg.optimization.point import Point
from jaxlogreg.solvers.sparse_rows import Entry, IncrementalSolver, SparseRow, Vectors, sparse_epoch


class _State(NamedTuple):
    key: Array
    step_size: Scalar


@dataclass(frozen=True)
class SVRG(IncrementalSolver):
    """An iteration is a full gradient, then a shuffled epoch of single rows: three passes in all.

    By default `step_size` is 1/(4L), where L is the smoothness of one row.
    """

    def init(self, objective: Objective, params: Array) -> tuple[Point, _State]:
        step_size = 1 / (4 * objective.smoothness) if self.step_size is None else self.step_size
        return Point(params), _State(jax.random.key(self.seed), step_size)

    def step(self, objective: Objective, point: Point, state: _State) -> tuple[Point, _State]:
        key, order_key = jax.random.split(state.key)
        loss_gradient = objective.evaluate(point.params).smooth
        loss_gradient -= objective.linear.ridge * point.params

        def update_row(row: SparseRow, _: None) -> tuple[Vectors, None]:
            slope_delta = row.slopes(row.logits(0)) - row.slopes(row.logits(1))

            def update_entry(
                entry: Entry, params: Array, snapshot: Array, mean: Array
            ) -> tuple[Array, Array, Array]:
                gradient = entry.pull_back(slope_delta) + entry.scale * mean
                return entry.apply_step(params, gradient, state.step_size), snapshot, mean

            return row.update(update_entry), None

        vectors = [point.params, point.params, loss_gradient]
        params = sparse_epoch(objective, order_key, update_row, vectors)[0][0]
        return Point(params), _State(key, state.step_size)
