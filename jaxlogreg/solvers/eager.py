"""Running a solver that is written in jax.numpy on rows that jit cannot trace, such as a stream."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp

from jaxlogreg.backends.arrays import Array
from jaxlogreg.backends.compilation import to_host, tracing_context
from jaxlogreg.data.base import Combine, Rows, add
from jaxlogreg.optimization.objective import Objective
from jaxlogreg.optimization.point import Point
from jaxlogreg.optimization.solver import Solver, get_traits, require_point_and_state


@dataclass(frozen=True)
class _CallerContextRows(Rows):
    """Rows read under the caller's JAX settings, which may affect a stream's random numbers."""

    rows: Rows
    has_x64: bool

    def reduce[T](self, function: Callable[..., T], *args: object, combine: Combine = add) -> T:
        with jax.disable_jit(False), jax.enable_x64(self.has_x64):
            return self.rows.reduce(function, *to_host(args), combine=combine)


class EagerSolver:
    """The same solver, one operation at a time. Its `lax` loops run as Python loops."""

    def __init__(self, solver: Solver) -> None:
        self._solver, self.traits = solver, get_traits(solver)

    def _call_method(
        self, method: Callable[..., tuple[Point, object]], objective: Objective, *args: object
    ) -> tuple[Point, object]:
        objective = replace(
            objective, rows=_CallerContextRows(objective.rows, jax.enable_x64.value)
        )
        with jax.enable_x64(True), jax.disable_jit(), tracing_context():
            result = method(objective, jax.tree.map(jnp.asarray, args[0]), *args[1:])
        point, state = require_point_and_state(result)
        return to_host(point), state

    def init(self, objective: Objective, params: Array) -> tuple[Point, object]:
        return self._call_method(self._solver.init, objective, params)

    def step(self, objective: Objective, point: Point, state: object) -> tuple[Point, object]:
        return self._call_method(self._solver.step, objective, point, state)
