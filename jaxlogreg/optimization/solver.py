"""The interface of a solver."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, Protocol, runtime_checkable

from jaxlogreg.backends.arrays import Array
from jaxlogreg.optimization.objective import Objective
from jaxlogreg.optimization.point import Point

# Any pytree.
type SolverState = Any


@runtime_checkable
class Solver(Protocol):
    """Two pure functions. Counting, stopping and the status belong to `run_solver`.

    A solver may also have `traits`, and these methods of `(objective, point, state)`:

    - `estimate_gap` tells the driver when to try the certificate.
    - `certify` gives a `Certificate` from what the state holds, such as a factored Hessian.
    - `get_signal` asks for another plan.

    One that has `choose_method(objective)` gets those methods from the solver that it returns.
    """

    def init(self, objective: Objective, params: Array) -> tuple[Point, SolverState]:
        """Return the first point, usually `objective.evaluate(params)`, and the first state."""

    def step(
        self, objective: Objective, point: Point, state: SolverState
    ) -> tuple[Point, SolverState]:
        """Take one iteration. With no use for the new point's gradient, return `Point(params)`."""


@dataclass(frozen=True)
class Traits:
    """What a solver needs. The defaults assume nothing about how it is written."""

    max_iter: int = 10_000
    # Iterations with unchanged parameters before it has stalled; a schedule may pause on purpose.
    max_stalled_iterations: int = 1000
    # It can minimise a cost with an `l1` term, or with bounds.
    takes_l1: bool = False
    # Its prox acts on one coefficient at a time: always, or in the sparse columns.
    needs_separable_penalty: Literal["never", "if sparse", "always"] = "never"
    # It runs as Python on NumPy values, and so needs no compilation.
    runs_on_host: bool = False
    # It can also run on the JAX backend.
    is_traceable: bool = True
    # It takes no stream, and no rows that several processes hold.
    needs_memory: bool = False
    # It keeps an n × n matrix, and whether that is the Hessian.
    forms_matrix: bool = False
    needs_hessian: bool = False
    # It finds the columns' scales by itself, and may end on the certificate's Newton step.
    is_second_order: bool = False
    # It splits the cost by rows or by columns, which Firth's penalty does not allow.
    needs_sum_over_rows: bool = False
    # By default it starts from the intercept-only fit, and not from zero.
    starts_at_null_model: bool = False


_DEFAULT_TRAITS = Traits()


def get_hook(solver: Solver, objective: Objective, name: str) -> Callable[..., Any] | None:
    """Return the solver's optional method `name`, if it has it."""
    choose_method = getattr(solver, "choose_method", None)
    return getattr(solver if choose_method is None else choose_method(objective), name, None)


def get_traits(solver: Solver) -> Traits:
    return getattr(solver, "traits", _DEFAULT_TRAITS)


def require_point_and_state(result: object) -> tuple[Point, SolverState]:
    """Return what a solver's `init` or `step` returned, or raise if it is no (point, state)."""
    if isinstance(result, tuple) and len(result) == 2 and isinstance(result[0], Point):
        return result
    items = result if type(result) is tuple else (result,)
    found = ", ".join(type(item).__name__ for item in items)
    raise TypeError(
        f"a solver's init and step must return (point, state), not ({found}). "
        "The point is objective.evaluate(params) or Point(params), and the state may be None."
    )
