"""SAGA: Defazio, Bach and Lacoste-Julien's incremental gradient method."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxlogreg.backends.arrays import Array, Scalar
from jaxlogreg.optimization.objective import Objective
from jaxlogreg.optimization.point import Point
from jaxlogreg.solvers.sparse_rows import Entry, IncrementalSolver, SparseRow, Vectors, sparse_epoch


class _State(NamedTuple):
    # Each row's logit gradient at its last visit, and the mean of the rows' parameter gradients.
    slope_table: Array
    mean_gradient: Array
    key: Array
    step_size: Scalar


@dataclass(frozen=True)
class SAGA(IncrementalSolver):
    """An iteration is a shuffled epoch of single rows. The gradient table starts at zero.

    By default `step_size` is 1/(3L), where L is the smoothness of one row.
    """

    def init(self, objective: Objective, params: Array) -> tuple[Point, _State]:
        step_size = 1 / (3 * objective.smoothness) if self.step_size is None else self.step_size
        table = jnp.zeros((objective.n_rows, *objective.linear.logits_shape, 1), params.dtype)
        return Point(params), _State(table, 0 * params, jax.random.key(self.seed), step_size)

    def step(self, objective: Objective, point: Point, state: _State) -> tuple[Point, _State]:
        key, order_key = jax.random.split(state.key)
        n_rows = objective.n_rows

        def update_row(row: SparseRow, previous_slopes: Array) -> tuple[Vectors, Array]:
            slopes = row.slopes(row.logits())

            def update_entry(entry: Entry, params: Array, mean: Array) -> tuple[Array, Array]:
                delta = entry.pull_back(slopes - previous_slopes)
                # Using only the new mean lets XLA update both vectors in place.
                mean += delta / n_rows
                gradient = delta * (1 - entry.scale / n_rows) + entry.scale * mean
                return entry.apply_step(params, gradient, state.step_size), mean

            return row.update(update_entry), slopes

        (params, mean), table = sparse_epoch(
            objective, order_key, update_row, [point.params, state.mean_gradient], state.slope_table
        )
        return Point(params), _State(table, mean, key, state.step_size)
