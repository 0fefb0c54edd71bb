"""Running a solver that is written in jax.numpy from the host, many steps in each call."""

import collections
import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxlogreg.backends.arrays import Array, Scalar, Vector
from jaxlogreg.backends.compilation import Static, compile_clock, run_compiled
from jaxlogreg.optimization.objective import Objective
from jaxlogreg.optimization.pass_counter import PassCounter, RefPassCounter, read_solver_clock
from jaxlogreg.optimization.point import Point
from jaxlogreg.optimization.solver import Solver, get_traits, require_point_and_state
from jaxlogreg.solvers.spec import SolverSpec

# A call logs at most this many steps, and this many values.
_MAX_STEPS, _MAX_LOG_ENTRIES = 1024, 2**18
# Calls grow until they take this long, which amortises their overhead and keeps Ctrl-C prompt.
_CALL_SECONDS, _GROWTH_FACTOR = 0.02, 4
# What JAX raises for NumPy code, Python branches and item assignment on a tracer.
_TRACER_ERRORS = (
    jax.errors.ConcretizationTypeError,
    jax.errors.NonConcreteBooleanIndexError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)
_TRACER_MESSAGES = "JAX arrays are immutable", "valid JAX array type", "valid JAX type"

# A point, and the solver's state, which is any pytree.
type _Carry = tuple[Point, Any]
# The carry, a log with a row for each step, and the number of steps.
type _CallResult = tuple[_Carry, jax.Array, Scalar]
type _Program = Callable[..., _CallResult]


class _CallbackPassCounter:
    """Counts passes through a host callback, which is slow, but works where JAX takes no `Ref`."""

    hessians, passes = 0, 0.0
    counts: ClassVar = collections.defaultdict[int, float](float)
    call_ids = itertools.count()

    def __init__(self, call_id: Array) -> None:
        self._call_id = call_id

    def add(self, passes: Scalar, hessians: int = 0, is_low_precision: bool = False) -> None:
        jax.debug.callback(self._receive_passes, self._call_id, passes)

    @classmethod
    def _receive_passes(cls, call_id: Array, passes: Array) -> None:
        cls.counts[int(call_id)] += float(passes)


type _CounterClass = type[RefPassCounter | _CallbackPassCounter]


class _LoggedStep(NamedTuple):
    # The passes so far in its call, the gap estimate, the cost, the parameters and both gradients.
    log_row: Vector
    passes: float
    seconds: float


def _normalize_carry(objective: Objective, point: Point, state: object) -> _Carry:
    """Give every step's carry one structure. What the solver has not evaluated is NaN."""
    objective.counter.add(point.extra_passes)
    point = point._replace(extra_passes=np.float32(0))
    if point.cost is None:
        unknown = jnp.full_like(point.params, np.nan)
        point = Point(point.params, unknown[0], unknown, unknown)
    # A weak type in the first state would recompile the next call.
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.asarray(leaf).dtype), (point, state))  # type: ignore[no-any-return]


def _make_log_row(solver: Solver, objective: Objective, point: Point, state: object) -> jax.Array:
    gap = getattr(solver, "estimate_gap", lambda *_: np.inf)(objective, point, state)
    scalars = jnp.stack([cast(RefPassCounter, objective.counter).passes, gap, point.cost])
    return jnp.concatenate([scalars, point.params, point.grad, point.smooth])


def _read_point(log_row: Vector) -> Point:
    params, grad, smooth = log_row[3:].reshape(3, -1)
    return Point(params) if np.isnan(log_row[2]) else Point(params, log_row[2], grad, smooth)


def _run_init(solver: Solver, objective: Objective, params: Array) -> _CallResult:
    point, state = require_point_and_state(solver.init(objective, params))
    carry = _normalize_carry(objective, point, state)
    if any(type(leaf) is int for leaf in jax.tree.leaves(state)):
        # A Python 0 takes the dtype that a step gives it, as it does in JAX's own loops.
        uncounted = replace(objective, counter=PassCounter())
        shapes = jax.eval_shape(lambda: solver.step(uncounted, *carry)[1])
        carry = carry[0], jax.tree.map(lambda leaf, like: leaf.astype(like.dtype), carry[1], shapes)
    return carry, _make_log_row(solver, objective, *carry)[None], 1


def _run_steps(solver: Solver, objective: Objective, carry: _Carry, n_steps: Array) -> _CallResult:
    width = 3 + 3 * len(carry[0].params)
    log_length = min(max(_MAX_LOG_ENTRIES // width, 1), _MAX_STEPS)

    def run_step(index: Array, loop_state: tuple[_Carry, jax.Array]) -> tuple[_Carry, jax.Array]:
        point, state = require_point_and_state(solver.step(objective, *loop_state[0]))
        carry = _normalize_carry(objective, point, state)
        return carry, loop_state[1].at[index].set(_make_log_row(solver, objective, *carry))

    n_steps = jnp.minimum(n_steps, log_length)
    carry, log = jax.lax.fori_loop(0, n_steps, run_step, (carry, jnp.zeros((log_length, width))))
    return carry, log, n_steps


def _trace_program(
    static: Static, call_id: Array, solver_spec: SolverSpec, objective: Objective, *args: object
) -> _CallResult:
    program, counter_class = static.value
    return program(  # type: ignore[no-any-return]
        solver_spec.build_solver(),
        replace(
            objective,
            counter=RefPassCounter() if counter_class is RefPassCounter else counter_class(call_id),
        ),
        *args,
    )


def _is_tracer_error(error: Exception) -> bool:
    has_message = isinstance(error, TypeError) and any(m in str(error) for m in _TRACER_MESSAGES)
    # NumPy wraps the error when it assigns a tracer to an element of an array.
    return has_message or any(isinstance(e, _TRACER_ERRORS) for e in (error, error.__cause__))


class CompiledSolver:
    """A solver's methods, for the host. `get_max_steps` bounds the rest of the run.

    The steps of one call are returned one by one, and share its time in proportion to their passes.
    The number of steps in a call depends on the clock, but without `max_seconds` no iterate does.
    """

    def __init__(self, solver_spec: SolverSpec, get_max_steps: Callable[[], float]) -> None:
        solver = solver_spec.build_solver()
        self.traits, self._get_max_steps = get_traits(solver), get_max_steps
        self._solver_spec = solver_spec
        self._counter_class: _CounterClass = RefPassCounter
        self._pending_steps = collections.deque[_LoggedStep]()
        self._steps_per_call, self._gap = 1, np.inf
        if hasattr(solver, "estimate_gap"):
            self.estimate_gap = lambda *_: self._gap

    def init(self, objective: Objective, params: Array) -> tuple[Point, _Carry]:
        with compile_clock:
            self._compile_programs(objective, params)
        carry = self._call_timed(_run_init, objective, params)
        return self._pop_step(objective), carry

    def step(self, objective: Objective, point: Point, carry: _Carry) -> tuple[Point, _Carry]:
        if not self._pending_steps:
            n_steps = int(max(min(self._get_max_steps(), self._steps_per_call), 1))
            carry = self._call_timed(_run_steps, objective, carry, n_steps)
        return self._pop_step(objective), carry

    def _compile_programs(self, objective: Objective, params: Array) -> None:
        """Compile, and make the first calls, which are slow, before the solver's clock starts."""
        # JAX refuses a tracer as a Python number, and a `Ref` under some transformations.
        specs, errors = (self._solver_spec, self._solver_spec.to_concrete()), list[Exception]()
        counter_classes: list[_CounterClass] = [RefPassCounter, _CallbackPassCounter]
        for counter_class, spec in itertools.product(counter_classes, specs):
            self._counter_class, self._solver_spec = counter_class, spec
            try:
                carry = self._call_program(_run_init, objective, params)[0]
                self._call_program(_run_steps, objective, carry, 0)
                return
            except Exception as error:  # JAX's refusals have no common base class.
                errors.append(error)
        if _is_tracer_error(errors[1]):
            name = type(specs[1].build_solver()).__name__
            raise TypeError(
                f"solver {name} cannot run under jit. If it is written in NumPy or plain Python, "
                "give its class `traits = jaxlogreg.solvers.Traits(runs_on_host=True)`. "
                f"JAX reported: {str(errors[1]).splitlines()[0]}"
            ) from errors[1]
        raise errors[1]

    def _call_program(
        self, program: _Program, objective: Objective, *args: object
    ) -> tuple[_Carry, Vector]:
        call_id = next(_CallbackPassCounter.call_ids)
        static = Static((program, self._counter_class))
        carry, padded_log, n_steps = run_compiled(
            _trace_program, static, call_id, self._solver_spec, objective, *args
        )
        log = np.array(np.asarray(padded_log)[: int(n_steps)])
        if self._counter_class is _CallbackPassCounter:
            jax.effects_barrier()
            log[:, 0] = _CallbackPassCounter.counts.pop(call_id, 0)
        return carry, log

    def _call_timed(self, program: _Program, objective: Objective, *args: object) -> _Carry:
        start_time = read_solver_clock()
        carry, log = self._call_program(program, objective, *args)
        seconds, passes = read_solver_clock() - start_time, np.diff(log[:, 0], prepend=0)
        step_seconds = seconds * (passes + 1e-9) / (passes + 1e-9).sum()
        self._pending_steps.extend(map(_LoggedStep, log, passes.tolist(), step_seconds.tolist()))
        cast(PassCounter, objective.counter).seconds -= seconds
        # The callback counter has one total for a call, so its calls stay at one step.
        if self._counter_class is RefPassCounter and seconds * _GROWTH_FACTOR < _CALL_SECONDS:
            self._steps_per_call = min(self._steps_per_call * _GROWTH_FACTOR, _MAX_STEPS)
        return carry

    def _pop_step(self, objective: Objective) -> Point:
        log_row, passes, seconds = self._pending_steps.popleft()
        objective.counter.add(passes)
        cast(PassCounter, objective.counter).seconds += seconds
        self._gap = log_row[1]
        return _read_point(log_row)
