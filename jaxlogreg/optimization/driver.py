"""`run_solver`: the one loop that counts iterations, tries the certificate and sets the status.

It runs as Python on the NumPy backend and is traced on the JAX backend, for one fit or a batch.
"""

import functools
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from jaxlogreg.backends.arrays import (
    Array,
    PerMember,
    any_member,
    dot,
    get_epsilon,
    negate,
    scale_members,
    take_larger,
    xp,
)
from jaxlogreg.backends.control_flow import cond, select, while_loop
from jaxlogreg.optimization.certificate import (
    Certificate,
    certify_convergence,
    compute_min_tol,
    is_within,
)
from jaxlogreg.optimization.objective import Objective
from jaxlogreg.optimization.plan import Signal, thresholds
from jaxlogreg.optimization.point import Point
from jaxlogreg.optimization.solver import Solver, SolverState, get_hook, get_traits
from jaxlogreg.optimization.status import Status

_CODES = {status: np.int32(status) for status in Status}
_RUNNING = _CODES[Status.RUNNING]
NO_SIGNAL, SINGULAR, SLOW, SEPARATED = map(np.int32, Signal)


class CheckSchedule(NamedTuple):
    """A certificate costs passes, so it is tried only when it may succeed."""

    is_due: PerMember
    n_stalled_iterations: PerMember
    # After a failure, it waits for this squared gradient norm, or for twice the iterations.
    target_gradient: PerMember
    last_attempt: PerMember
    n_successes: PerMember
    n_failures: PerMember


class Bounds(NamedTuple):
    """From the last certificate: a bound on the relative gap, or NaN; and an estimate of J*."""

    gap: PerMember
    min_cost: PerMember
    min_cost_error: PerMember


class Run(NamedTuple):
    point: Point
    state: SolverState
    status: PerMember
    n_iter: PerMember
    schedule: CheckSchedule
    bounds: Bounds
    # One `Signal` for the whole batch. The run pauses until it is cleared.
    signal: Array

    @property
    def is_running(self) -> PerMember:
        return self.status == _RUNNING


class Limits(NamedTuple):
    max_iter: PerMember
    # The iterations that one call of `advance` may take.
    n_iterations: PerMember
    clears_signal: PerMember = np.True_
    # Whether a second-order solver ends on the certificate's own Newton step.
    takes_closing_step: PerMember = np.True_


@dataclass
class Supervisor:
    """What happens between calls of `advance`. This one follows the plan's fallbacks."""

    solver: Solver
    objective: Objective
    max_iter: PerMember

    def start(self, params: Array, n_iter: PerMember = 0) -> Run:
        return start_run(self.solver, self.objective, params, n_iter)

    def should_continue(self, run: Run) -> PerMember:
        return run.is_running

    def advance(self, run: Run) -> Run:
        return self.fall_back(run) or advance(
            self.solver, self.objective, run, Limits(self.max_iter, self.max_iter)
        )

    def fall_back(self, run: Run) -> Run | None:
        """If the run's signal leads to another plan, return a run on that from the same point."""
        plan = self.objective.plan
        if run.signal == NO_SIGNAL or (fallback := plan.fall_back(Signal(int(run.signal)))) is plan:
            return None
        self.objective = replace(self.objective, plan=fallback)
        return self.start(run.point.params, run.n_iter)


def run_solver(supervisor: Supervisor, run: Run) -> Run:
    """Continue a run from `supervisor.start` until every member has ended, or it is paused."""
    return while_loop(supervisor.should_continue, supervisor.advance, run)


def minimize(solver: Solver, objective: Objective, params: Array, max_iter: int) -> Run:
    """Step until the solver estimates that it has converged, with no certificate and no signals."""
    run = start_run(solver, objective, params, checks_signals=False)
    return _take_steps(solver, objective, run, max_iter, checks_signals=False)


def start_run(
    solver: Solver,
    objective: Objective,
    params: Array,
    n_iter: PerMember = 0,
    checks_signals: bool = True,
) -> Run:
    point, state = solver.init(objective, params)
    point = point if point.cost is not None else objective.evaluate(point.params)
    status = select(_is_finite(point), _RUNNING, _CODES[Status.INVALID_INPUT])
    unknown, zero = point.cost * np.nan, status * 0
    infinity = xp.fmin(unknown, np.inf)
    schedule = CheckSchedule(zero > 0, zero, infinity, zero - 1, zero, zero)
    run = Run(point, state, status, zero + n_iter, schedule, Bounds(*[unknown] * 3), NO_SIGNAL)
    return _update_schedule(solver, objective, run, schedule.target_gradient, checks_signals)


def advance(solver: Solver, objective: Objective, run: Run, limits: Limits) -> Run:
    """Take steps; and once no member can take another, try the certificate."""
    run = Run(*run[:-1], run.signal * negate(limits.clears_signal))
    pause = run.n_iter + limits.n_iterations
    run = _take_steps(
        solver, objective, run, select(pause < limits.max_iter, pause, limits.max_iter)
    )
    is_checked = negate(any_member(_can_step(run, limits.max_iter))) & (run.signal == NO_SIGNAL)
    return cond(
        is_checked & run.is_running, lambda: _check(solver, objective, run, limits), lambda: run
    )


def _is_finite(point: Point) -> PerMember:
    return abs(point.cost + 0 * point.grad.sum(-1)) < np.inf


def _can_step(run: Run, max_iter: PerMember) -> PerMember:
    is_free = negate(run.schedule.is_due) & (run.signal == NO_SIGNAL)
    return (run.status == _RUNNING) & (run.n_iter < max_iter) & is_free


def _take_steps(
    solver: Solver, objective: Objective, run: Run, max_iter: PerMember, checks_signals: bool = True
) -> Run:
    takes_many = objective.plan.backend == "jax" and hasattr(solver, "run_iterations")

    def take_step(run: Run) -> Run:
        old, n_taken, is_active = run.point, 1, _can_step(run, max_iter)
        # A member that waits gets no gradient, so no line search moves it or is held up by it.
        point = old._replace(grad=scale_members(is_active, old.grad)) if is_active.ndim else old
        if takes_many:
            new, state, n_taken = solver.run_iterations(  # type: ignore[attr-defined]
                objective, point, run.state, max_iter - run.n_iter
            )
        else:
            new, state = solver.step(objective, point, run.state)
        new = new if new.cost is not None else objective.evaluate(new.params)
        is_finite, schedule = _is_finite(new), run.schedule
        is_unchanged, is_idle = (new.params == old.params).all(-1), negate(is_active)
        n_stalled = select(is_active, (schedule[1] + 1) * is_unchanged, schedule[1])
        stepped = Run(
            select(is_finite & is_active, new, old),
            state,
            select(is_finite | is_idle, run.status, _CODES[Status.DIVERGED]),
            select(is_active, run.n_iter + n_taken, run.n_iter),
            CheckSchedule(schedule.is_due & is_idle, n_stalled, *schedule[2:]),
            run.bounds,
            run.signal,
        )
        decrease = select(is_active, abs(old.cost - new.cost), np.inf + 0 * old.cost)
        return _update_schedule(solver, objective, stepped, decrease, checks_signals)

    return while_loop(lambda run: _can_step(run, max_iter), take_step, run)


def _update_schedule(
    solver: Solver, objective: Objective, run: Run, decrease: PerMember, checks_signals: bool
) -> Run:
    point, schedule = run.point, run.schedule
    estimate_gap = get_hook(solver, objective, "estimate_gap")
    gap = decrease if estimate_gap is None else estimate_gap(objective, point, run.state)
    is_near = gap <= (objective.tol + compute_min_tol(objective, point)) * abs(point.cost)
    has_waited = (run.n_iter > 2 * schedule.last_attempt) | (
        dot(point.grad, point.grad) <= schedule.target_gradient
    )
    is_stalled = schedule.n_stalled_iterations >= get_traits(solver).max_stalled_iterations
    schedule = CheckSchedule(schedule.is_due | (is_near & has_waited) | is_stalled, *schedule[1:])
    signal = run.signal
    if checks_signals and not objective.plan.properties.is_traced:
        signal = _get_signal(solver, objective, run)
    return Run(*run[:4], schedule, run.bounds, signal)


def _get_signal(solver: Solver, objective: Objective, run: Run) -> Array:
    if (factorization := run.point.factorization) is not None:
        return SINGULAR * any_member(negate(factorization.is_reliable) & run.is_running)
    get_signal = get_hook(solver, objective, "get_signal")
    if get_signal is None:
        return run.signal
    return get_signal(objective, run.point, run.state) * any_member(run.is_running)


def _check(solver: Solver, objective: Objective, run: Run, limits: Limits) -> Run:
    """Try the certificate, and end each member for which it holds or that cannot continue."""
    point, schedule, traits, plan = run.point, run.schedule, get_traits(solver), objective.plan
    is_out_of_iterations = run.n_iter >= limits.max_iter
    is_stalled = schedule.n_stalled_iterations >= traits.max_stalled_iterations
    is_last = is_out_of_iterations | is_stalled
    min_tol = compute_min_tol(objective, point)
    tol = select(min_tol > objective.tol, min_tol, objective.tol + 0 * point.cost)
    tol_factor = 1 + (0 * tol + thresholds.RETRY_TOL_FACTOR) * (
        (schedule.last_attempt < 0) & negate(is_last)
    )
    certify = get_hook(solver, objective, "certify")
    from_solver = certify and functools.partial(certify, objective, point, run.state)
    certificate = certify_convergence(objective, point, from_solver, tol, tol_factor)

    is_done = is_certified = is_within(certificate.bound, point, tol)
    # The cost after the closing step is not evaluated, so it must be known well enough without.
    is_cost_known = certificate.gain * certificate.error <= tol / 100 * abs(point.cost)
    has_step = np.bool_(traits.is_second_order) & limits.takes_closing_step & is_cost_known
    has_step &= certificate.step.any(-1)
    if traits.is_second_order and plan.polish and plan.has_hessian:
        is_polished = _estimate_remaining_error(objective, certificate, has_step) <= 100 * tol
        is_polished |= (schedule.n_successes >= thresholds.MAX_POLISH_ATTEMPTS) | is_last
        is_done = is_done & (is_polished | negate(limits.takes_closing_step))
    squared_gradient = dot(point.grad, point.grad)
    n_failures = schedule.n_failures + negate(is_certified)
    # Along a direction with no curvature, more iterations will certify nothing more.
    is_stalled |= certificate.is_singular & (squared_gradient <= get_epsilon(tol) * abs(point.cost))
    if plan.is_batch:
        is_stalled |= n_failures >= thresholds.MAX_BATCH_FAILURES

    status = select(is_out_of_iterations, _CODES[Status.MAX_ITER], run.status)
    status = select(is_stalled, _CODES[Status.STALLED], status)
    success = select(tol > objective.tol, _CODES[Status.TOL_UNREACHABLE], _CODES[Status.CONVERGED])
    min_cost = point.cost - certificate.gain
    gap = take_larger(certificate.bound / take_larger(point.cost - certificate.bound, 0.0), min_tol)
    gap = select(certificate.is_estimate, gap * np.nan, gap)
    shortfall = certificate.bound / (tol * abs(point.cost))
    shortfall = select(
        shortfall < np.inf, shortfall, 0 * tol + thresholds.RETRY_TOL_FACTOR * plan.is_batch
    )
    checked = Run(
        select(
            is_done & has_step,
            Point(point.params + certificate.step, min_cost, *point[2:]),
            point,
        ),
        None,
        select(is_done, success, status),
        run.n_iter,
        CheckSchedule(
            is_done & np.False_,
            schedule.n_stalled_iterations,
            squared_gradient / take_larger(shortfall, 2.0),
            run.n_iter,
            schedule.n_successes + is_certified,
            n_failures,
        ),
        Bounds(gap, min_cost, certificate.gain * certificate.error),
        None,
    )
    checked = select(run.is_running, checked, Run(point, None, *run[2:-1], None))
    has_failed = negate(is_within(certificate.bound, point, tol_factor * tol))
    return _request_fallback(objective, run, checked, certificate, has_failed)


def _request_fallback(
    objective: Objective, run: Run, checked: Run, certificate: Certificate, has_failed: PerMember
) -> Run:
    """A failure ends nothing while the plan has a more accurate Hessian to turn to."""
    plan, signal = objective.plan, run.signal
    if plan.can_switch_to_hessian:
        signal = select(has_failed, SLOW, signal)
    if plan.float32_hessians:
        signal = select(
            any_member(certificate.is_singular & run.is_running & has_failed), SINGULAR, signal
        )
    status = select((signal != NO_SIGNAL) & has_failed, run.status, checked.status)
    return Run(checked.point, run.state, status, *checked[3:-1], signal)


def _estimate_remaining_error(
    objective: Objective, certificate: Certificate, has_step: PerMember
) -> PerMember:
    """`tol` bounds the cost, but users read coefficients. The closing step leaves its relative
    error times its length, whether in logits or in standard errors.
    """
    length, error = (2 * certificate.gain * objective.n_rows) ** 0.5, certificate.error
    return select(has_step, error * take_larger(length, xp.minimum(error, 1e3 * length)), length)
