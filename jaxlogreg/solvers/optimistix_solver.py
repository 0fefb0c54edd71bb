"""Any Optimistix minimiser as a solver."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar

import jax
import numpy as np

from jaxlogreg.backends.arrays import Array
from jaxlogreg.imports import import_optional
from jaxlogreg.optimization.objective import Objective
from jaxlogreg.optimization.pass_counter import PassCounter
from jaxlogreg.optimization.point import Point
from jaxlogreg.optimization.solver import Traits

if TYPE_CHECKING:
    import optimistix


@dataclass(frozen=True)
class Optimistix:
    """An iteration is one of its steps, accepted or not, and counts as one pass.

    The certificate stops it, not its own tolerances.
    """

    solver: "optimistix.AbstractMinimiser[Array, None, Any]"
    traits: ClassVar = Traits(50_000, max_stalled_iterations=100, needs_memory=True)

    def __post_init__(self) -> None:
        optimistix = import_optional("optimistix", "optimistix", "This solver")
        if not isinstance(self.solver, optimistix.AbstractMinimiser):
            raise TypeError(
                f"solver must be a minimiser, such as optimistix.BFGS, not {self.solver!r}"
            )
        if isinstance(self.solver, optimistix.GoldenSearch):
            raise TypeError("GoldenSearch minimises over one variable, so it cannot fit a model")

    def init(self, objective: Objective, params: Array) -> tuple[Point, list[Array]]:
        return Point(params), _get_arrays(self._init_state(objective, params))

    def step(
        self, objective: Objective, point: Point, arrays: list[Array]
    ) -> tuple[Point, list[Array]]:
        # A state may contain jaxprs and functions, which no loop can carry. They do not change,
        # so they come from a new initial state, whose arrays the compiler discards.
        leaves, structure = jax.tree.flatten(self._init_state(objective, point.params))
        remaining = iter(arrays)
        state = jax.tree.unflatten(
            structure, [next(remaining) if _is_array(x) else x for x in leaves]
        )
        params, state, _ = self.solver.step(
            _make_cost_function(objective), point.params, None, {}, state, frozenset()
        )
        return Point(params).charged(objective.pass_size), _get_arrays(state)

    def _init_state(self, objective: Objective, params: Array) -> object:
        function = _make_cost_function(objective)
        cost_shape = jax.ShapeDtypeStruct((), params.dtype)
        return self.solver.init(function, params, None, {}, cost_shape, None, frozenset())


def _is_array(leaf: object) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.generic)


def _get_arrays(state: object) -> list[Array]:
    return list(filter(_is_array, jax.tree.leaves(state)))


def _make_cost_function(objective: Objective) -> Callable[..., Any]:
    # Optimistix traces it more often than it runs it, and cannot carry a counter.
    uncounted = replace(objective, counter=PassCounter())
    return lambda params, _: (uncounted.cost(params), None)
