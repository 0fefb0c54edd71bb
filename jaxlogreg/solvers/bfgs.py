"""BFGS by `jax.scipy.optimize.minimize`, restarted when its line search fails."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import Buffer, buffer_callback

from jaxlogreg.backends.arrays import Array, Scalar, Vector, get_epsilon, is_traced, xp
from jaxlogreg.backends.compilation import CompilerOptions, compile_for_host
from jaxlogreg.backends.control_flow import cond, select
from jaxlogreg.optimization.objective import Objective
from jaxlogreg.optimization.point import Point
from jaxlogreg.optimization.solver import Traits
from jaxlogreg.solvers.coroutine import run_as_coroutine
from jaxlogreg.solvers.line_search import line_search

# The constants of the strong Wolfe conditions in `minimize`.
_SUFFICIENT_DECREASE, _CURVATURE_RATIO = 1e-4, 0.9
# A column of unit variance has a curvature of about 1/9. Starting from that halves the passes.
_INITIAL_SCALE = 3
# The compiled program does little arithmetic, so optimising it takes longer than it saves.
_COMPILER_OPTIONS: CompilerOptions = {"xla_backend_optimization_level": 0}

# For each running `minimize`, the function from its variables to the cost and then the gradient.
_evaluators: dict[int, Callable[[Vector], Vector | None]] = {}
_run_ids = itertools.count()


class _State(NamedTuple):
    """`minimize` starts from an identity Hessian, so it is given variables that have one."""

    # Times its transpose, this is the current estimate of the inverse Hessian.
    factor: Array
    needs_descent: Array | np.bool | bool
    gap: Scalar
    # On the host, the remaining iterates of the current call of `minimize`.
    iterates: Iterator[tuple[Point, "_State"]] | None = None


@dataclass(frozen=True)
class BFGS:
    """Dense BFGS. When the line search of `minimize` fails, it takes one iteration with the shared
    line search, and restarts `minimize` from the updated inverse Hessian.

    On the host, `minimize` calls back for each evaluation, so nothing is compiled for X's shape.
    """

    traits: ClassVar = Traits(
        10_000, max_stalled_iterations=3, runs_on_host=True, forms_matrix=True
    )

    def init(self, objective: Objective, params: Array) -> tuple[Point, _State]:
        point = objective.evaluate(params)
        return point, _State(_make_initial_factor(objective, point), np.False_, point.cost + np.inf)

    def step(self, objective: Objective, point: Point, state: _State) -> tuple[Point, _State]:
        if is_traced(point.cost):
            return self.run_iterations(objective, point, state, 1)[:2]
        if state.needs_descent:
            return _descend(objective, point, state.factor)
        iterates = state.iterates or _iterate_on_host(objective, point, state.factor)
        point, state = next(iterates)
        # The gap is estimated only at the end of a call.
        return point, state._replace(iterates=iterates if state.gap == np.inf else None)

    def run_iterations(
        self, objective: Objective, point: Point, state: _State, budget: Scalar
    ) -> tuple[Point, _State, Array]:
        """Under a trace, take up to `budget` iterations. Also return how many were taken."""
        return cond(
            state.needs_descent,
            lambda: (*_descend(objective, point, state.factor), np.ones((), np.int32)),
            lambda: _minimize_traced(objective, point, state.factor, budget),
        )

    def estimate_gap(self, objective: Objective, point: Point, state: _State) -> Scalar:
        return state.gap


def _make_initial_factor(objective: Objective, point: Point) -> Array:
    scale = _INITIAL_SCALE if objective.plan.properties.precondition else 1
    return xp.diag(xp.full_like(point.params, scale))


def _make_state(
    start: Point, end: Point, factor: Array, needs_descent: Array | np.bool | bool
) -> _State:
    gap = xp.fmin(abs(start.cost - end.cost), ((end.grad @ factor) ** 2).sum())
    return _State(factor, needs_descent, gap)


def _descend(objective: Objective, point: Point, factor: Array) -> tuple[Point, _State]:
    """Take one BFGS iteration with the shared line search, and update the factor."""
    direction = -point.grad @ factor
    end = line_search(objective.evaluate, point, factor @ direction)
    param_delta, grad_delta = end.params - point.params, end.grad - point.grad
    curvature = param_delta @ grad_delta
    correction = direction / xp.sqrt(curvature * (direction @ direction))
    updated = factor + xp.outer(param_delta, correction - grad_delta @ factor / curvature)
    # Rounding can leave `factor` without a descent direction. The gradient is one.
    factor = select(xp.isfinite(updated).all(), updated, _make_initial_factor(objective, point))
    return end, _make_state(point, end, factor, np.False_)


def _get_gradient_tolerance(objective: Objective, point: Point, factor: Array) -> Array:
    # BFGS underestimates its gap, so it aims past `tol`; far past it where passes are cheap.
    margin = 10 if objective.plan.polish else 3
    within_tol = xp.sqrt(objective.tol * xp.abs(point.cost)) / margin
    return xp.minimum(within_tol, xp.abs(point.grad @ factor).max() / 3)


def _call_minimize(
    evaluate: Callable[[Array], tuple[Array, Array]], zeros: Array, gtol: Array, maxiter: Scalar
) -> "jax.scipy.optimize.OptimizeResults":
    """Minimise from `zeros`. `evaluate` returns the cost and its gradient."""
    from jax.scipy.optimize import minimize

    @jax.jit  # `minimize` calls it at four sites, which then share one trace.
    def compute_cost(variables: jax.Array) -> Array:
        constant = jax.lax.stop_gradient(variables)
        cost, gradient = evaluate(constant)
        return cost + gradient @ (variables - constant)

    options = {"gtol": gtol, "maxiter": maxiter}
    return minimize(compute_cost, jnp.asarray(zeros), method="BFGS", options=options)


def _minimize_traced(
    objective: Objective, start: Point, factor: Array, budget: Scalar
) -> tuple[Point, _State, Array]:
    def evaluate_point(variables: Array) -> Point:
        params = start.params + factor @ variables
        is_start = (abs(params - start.params) <= 4 * get_epsilon(params) * abs(params)).all()
        return cond(is_start, lambda: start, lambda: objective.evaluate(params))

    def evaluate(variables: Array) -> tuple[Array, Array]:
        point = evaluate_point(variables)
        return point.cost, point.grad @ factor

    gtol = _get_gradient_tolerance(objective, start, factor)
    result = _call_minimize(evaluate, jnp.zeros_like(start.params), gtol, budget)
    # After a failed line search, `x` is arbitrary and `fun` can belong to another point.
    end = evaluate_point(result.x)
    is_rejected = ~(end.cost <= start.cost)
    updated = factor @ jnp.linalg.cholesky(result.hess_inv)
    updated = jnp.where(jnp.isfinite(updated).all() & ~is_rejected, updated, factor)
    n_iter = jnp.maximum(jnp.asarray(result.nit, jnp.int32) - is_rejected, 0)
    has_failed = is_rejected | (result.status > 1) | (n_iter == 0)
    end = select(is_rejected, start, end)
    return end, _make_state(start, end, updated, has_failed), n_iter


def _serve_evaluation(_context: object, output: Buffer, message: Buffer) -> None:
    """Answer a callback of a compiled `minimize`. `message` is the run's id, then the variables."""
    request = np.asarray(message).copy()
    response = _evaluators[int(request[0])](request[1:])
    # The lowest possible cost with a zero gradient ends a run that is no longer needed.
    final_response = np.append(-np.inf, np.zeros(len(request) - 1))
    np.asarray(output)[:] = final_response if response is None else response


@functools.lru_cache(16)
def _compile_minimize(n_params: int) -> Callable[[Vector], jax.Array]:
    """Return a function from a run's id and `gtol` to the status and then the inverse Hessian."""

    def run_minimize(arguments: jax.Array) -> jax.Array:
        def evaluate(variables: Array) -> tuple[Array, Array]:
            message = jnp.append(arguments[0], variables)
            response = buffer_callback(_serve_evaluation, jax.typeof(message))(message)
            return response[0], response[1:]

        result = _call_minimize(evaluate, np.zeros(n_params), arguments[1], 2**30)
        return jnp.append(result.status, cast(jax.Array, result.hess_inv))

    return compile_for_host(run_minimize, np.zeros(2), options=_COMPILER_OPTIONS)


def _start_minimize(n_params: int, gtol: Scalar) -> Generator[Vector, Vector, Vector]:
    run_minimize, run_id = _compile_minimize(n_params), next(_run_ids)

    def run_with(evaluator: Callable[[Vector], Vector | None]) -> Vector:
        _evaluators[run_id] = evaluator
        try:
            return np.asarray(run_minimize(np.array([run_id, gtol])))
        finally:
            del _evaluators[run_id]

    return run_as_coroutine(run_with)


def _is_next_iterate(previous: Point, trial: Point) -> bool:
    """The line search of `minimize` ends at the first point that meets both Wolfe conditions."""
    step = trial.params - previous.params
    slope = previous.grad @ step
    has_decreased = slope < 0 and trial.cost <= previous.cost + _SUFFICIENT_DECREASE * slope
    return bool(has_decreased and abs(trial.grad @ step) <= -_CURVATURE_RATIO * slope)


def _iterate_on_host(
    objective: Objective, start: Point, factor: Array
) -> Iterator[tuple[Point, _State]]:
    """Yield the iterates of one call of `minimize`. Only the last has a finite gap estimate."""
    n_params, iterate, best = len(start.params), start, start
    minimizer = _start_minimize(n_params, _get_gradient_tolerance(objective, start, factor))
    with contextlib.closing(minimizer):
        variables = next(minimizer)
        while True:
            params = start.params + factor @ variables
            trial = objective.evaluate(params) if variables.any() else start
            is_iterate = _is_next_iterate(iterate, trial)
            iterate = trial if is_iterate else iterate
            best = trial if is_iterate or trial.cost < best.cost else best
            try:
                variables = minimizer.send(np.append(trial.cost, trial.grad @ factor))
            except StopIteration as stop:
                status, inverse_hessian = stop.value[0], stop.value[1:].reshape(n_params, n_params)
                break
            if is_iterate:
                yield iterate, _State(factor, False, np.inf)
    with contextlib.suppress(np.linalg.LinAlgError):
        updated = factor @ np.linalg.cholesky(inverse_hessian)
        factor = updated if np.isfinite(updated).all() else factor
    yield best, _make_state(start, best, factor, status != 0 or best is start)
