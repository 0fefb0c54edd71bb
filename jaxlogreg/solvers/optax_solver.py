"""Any optax transformation as a solver."""

import contextlib
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxlogreg.backends.arrays import Array
from jaxlogreg.backends.control_flow import cond
from jaxlogreg.inputs.validation import as_count
from jaxlogreg.optimization.objective import Objective
from jaxlogreg.optimization.point import Point
from jaxlogreg.optimization.solver import Traits
from jaxlogreg.solvers.base import check_seed
from jaxlogreg.solvers.shuffling import permutation

if TYPE_CHECKING:
    import optax


class _State(NamedTuple):
    # What optax updates: a vector, or `LookaheadParams`. Some methods are scored at another point.
    params: "optax.Params"
    optax_state: "optax.OptState"
    n_epochs: Array


def is_transformation(candidate: object) -> bool:
    return all(callable(getattr(candidate, name, None)) for name in ("init", "update"))


def _find_substate(optax_state: object, class_name: str) -> Any:
    """Return the node of `optax_state` whose class has that name, or None."""
    nodes = jax.tree.leaves(optax_state, lambda node: type(node).__name__ == class_name)
    return next((node for node in nodes if type(node).__name__ == class_name), None)


def _ends_in_line_search(optax_state: object) -> bool:
    last = optax_state[-1] if type(optax_state) is tuple and optax_state else None
    return type(last).__name__ == "ScaleByZoomLinesearchState"


def _get_line_search_point(objective: Objective, state: _State) -> Point:
    """Return the point at which the last line search ended, which needs no second pass."""
    cost, grad = state.optax_state[-1].value, state.optax_state[-1].grad
    cached = Point(state.params, cost, grad, grad)
    return cond(jnp.isfinite(cost), lambda: cached, lambda: objective.evaluate(state.params))


def _get_scored_params(state: _State) -> Array | None:
    """Return the method's solution, or None if that is where it takes its next gradient."""
    import optax

    if (schedule_free := _find_substate(state.optax_state, "ScheduleFreeState")) is not None:
        return optax.contrib.schedule_free_eval_params(schedule_free, state.params)
    if isinstance(state.params, optax.LookaheadParams):
        return state.params.slow
    sam = _find_substate(state.optax_state, "SAMState")
    if sam is not None and sam.cache is not None:
        return jnp.where(sam.steps_since_sync == 0, state.params, sam.cache)
    return None


def _make_extra_args(objective: Objective, state: _State, point: Point) -> dict[str, object]:
    """SAM refuses the usual arguments, and a line search refuses those that it does not know."""
    if _find_substate(state.optax_state, "SAMState") is not None:
        return {"grad_fn": lambda params, _: objective.evaluate(params).grad}
    extra_args: dict[str, object]
    extra_args = {"value": point.cost, "grad": point.grad, "value_fn": objective.cost}
    if _find_substate(state.optax_state, "HutchinsonState") is not None:
        extra_args["obj_fn"] = objective.cost
    return extra_args


@contextlib.contextmanager
def _suppress_lookahead_warning() -> Iterator[None]:
    """`lookahead` logs a warning when `init` gets a plain vector, which it then uses correctly."""

    def is_other_record(record: logging.LogRecord) -> bool:
        return "lookahead init" not in str(record.msg)

    (logger := logging.getLogger("absl")).addFilter(is_other_record)
    try:
        yield
    finally:
        logger.removeFilter(is_other_record)


@dataclass(frozen=True)
class Optax:
    """Runs an optax transformation.

    An iteration is one update on the full gradient or, with `batch_size`, a whole epoch of
    minibatches in a new order drawn from `seed`. Schedules count updates, as they do in optax.
    Schedule-free methods are scored at their average, `lookahead` at its slow weights, and `sam`
    at its unperturbed parameters.
    """

    transformation: "optax.GradientTransformation"
    batch_size: int | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        if not is_transformation(self.transformation):
            raise TypeError(
                "transformation must be an optax transformation, such as optax.adam(0.01), "
                f"not {self.transformation!r}"
            )
        if self.batch_size is not None:
            as_count("batch_size", self.batch_size)
        check_seed(self.seed)

    @property
    def is_random(self) -> bool:
        return self.batch_size is not None

    @property
    def traits(self) -> Traits:
        if not self.is_random:
            return Traits()
        return Traits(100, max_stalled_iterations=100, needs_memory=True, needs_sum_over_rows=True)

    def init(self, objective: Objective, params: Array) -> tuple[Point, _State]:
        import optax

        # The states before a `lookahead` in a chain must have the gradient's structure.
        with _suppress_lookahead_warning():
            state = _State(params, self.transformation.init(params), jnp.uint32(0))
        if _find_substate(state.optax_state, "LookaheadState") is not None:
            state = state._replace(params=optax.LookaheadParams.init_synced(params))
        return self._make_point(objective, state), state

    def step(self, objective: Objective, point: Point, state: _State) -> tuple[Point, _State]:
        if self.batch_size is not None:
            state = self._run_epoch(objective, state, min(self.batch_size, objective.n_rows))
        elif _ends_in_line_search(state.optax_state):
            state = self._apply_update(objective, state, _get_line_search_point(objective, state))
        else:
            is_evaluated = _get_scored_params(state) is None
            state = self._apply_update(objective, state, point if is_evaluated else None)
        return self._make_point(objective, state), state

    def _make_point(self, objective: Objective, state: _State) -> Point:
        """The point is evaluated only if the next update can use its gradient."""
        if (params := _get_scored_params(state)) is not None:
            return Point(params)
        is_unused = self.is_random or _ends_in_line_search(state.optax_state)
        return Point(state.params) if is_unused else objective.evaluate(state.params)

    def _apply_update(
        self, objective: Objective, state: _State, point: Point | None = None
    ) -> _State:
        import optax

        point = point or objective.evaluate(getattr(state.params, "fast", state.params))
        extra_args = _make_extra_args(objective, state, point)
        try:
            update, optax_state = optax.with_extra_args_support(self.transformation).update(
                point.grad, state.optax_state, state.params, **extra_args
            )
        except TypeError as error:
            if "required keyword" not in str(error):
                raise
            raise TypeError(
                f"This transformation needs more than {', '.join(extra_args)}, which is all that a "
                f"solver can give it: {error}"
            ) from None
        if (shapes := {jnp.shape(leaf) for leaf in jax.tree.leaves(update)}) != {point.grad.shape}:
            raise ValueError(
                f"This transformation returns an update of shape {shapes.pop()} for a gradient of "
                f"shape {point.grad.shape}. A solver cannot give it per-example gradients."
            )
        params = optax.apply_updates(state.params, update)
        return _State(params, optax.tree.cast_like(optax_state, state.optax_state), state.n_epochs)

    def _run_epoch(self, objective: Objective, state: _State, batch_size: int) -> _State:
        key = jax.random.fold_in(jax.random.key(self.seed), state.n_epochs)
        order = permutation(key, objective.n_rows)
        remainder_start = objective.n_rows // batch_size * batch_size

        def apply_batch(state: _State, rows: Array) -> tuple[_State, None]:
            return self._apply_update(objective.batch(rows), state), None

        state = jax.lax.scan(apply_batch, state, order[:remainder_start].reshape(-1, batch_size))[0]
        if remainder_start < objective.n_rows:
            state = apply_batch(state, order[remainder_start:])[0]
        return state._replace(n_epochs=state.n_epochs + 1)
