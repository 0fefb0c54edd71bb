"""Supervising `run_solver` from the host: its backend, budget, trace, and pauses for diagnosis."""

__lazy_modules__ = [
    "jaxlogreg.solvers.compiled",
    "jaxlogreg.solvers.eager",
    "jaxlogreg.solvers.multi_start",
]

import enum
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from jaxlogreg.backends.arrays import Array, PerMember, Vector, any_member
from jaxlogreg.backends.backend import BACKENDS, Call, compile_together
from jaxlogreg.backends.compilation import compile_clock
from jaxlogreg.data.base import Rows
from jaxlogreg.optimization import driver
from jaxlogreg.optimization.certificate import is_separating
from jaxlogreg.optimization.driver import Limits, Run, Supervisor
from jaxlogreg.optimization.objective import Objective
from jaxlogreg.optimization.pass_counter import PassCounter, RefPassCounter, read_solver_clock
from jaxlogreg.optimization.plan import Signal, thresholds
from jaxlogreg.optimization.point import NO_PASSES, Point
from jaxlogreg.optimization.problem import Problem
from jaxlogreg.optimization.solver import Solver, SolverState, get_traits, require_point_and_state
from jaxlogreg.optimization.status import Status
from jaxlogreg.optimization.trace import Recorder, Trace
from jaxlogreg.progress import Progress
from jaxlogreg.solvers.compiled import CompiledSolver
from jaxlogreg.solvers.eager import EagerSolver
from jaxlogreg.solvers.multi_start import Minimum, find_lowest_minimum
from jaxlogreg.solvers.newton import Newton
from jaxlogreg.solvers.spec import SolverSpec, make_solver_spec


class RunOptions(NamedTuple):
    trace: bool = False
    progress: bool | None = False
    max_passes: float = math.inf
    max_seconds: float = math.inf
    # In a race no solver gets the certificate's closing step, or further starts.
    is_race: bool = False


class RunStatistics(NamedTuple):
    """A solver's own work, and apart from it the compiler's and the convergence checks'."""

    passes: float
    seconds: float
    compile_seconds: float
    check_passes: float
    check_seconds: float
    low_precision_passes: float = 0.0


class Outcome(NamedTuple):
    """For a batch, each field before `run_stats` has a leading axis; `status` is then its codes."""

    params: Vector
    cost: PerMember
    status: PerMember
    n_iter: PerMember
    # The certified bound on the relative gap, or NaN; and an estimate of J*, with its error.
    gap: PerMember
    least_cost: PerMember
    min_cost_error: PerMember
    run_stats: RunStatistics
    trace: Trace | None = None
    # Of a multilabel fit, each label's own.
    labels: tuple["Outcome", ...] = ()

    def get_member(self, index: int) -> "Outcome":
        cost, status, n_iter, gap, min_cost, error = (values[index].item() for values in self[1:7])
        run_stats = RunStatistics(*(total / len(self.cost) for total in self.run_stats))
        return Outcome(
            self.params[index], cost, Status(status), n_iter, gap, min_cost, error, run_stats
        )


class PauseReason(enum.Enum):
    SINGULAR = enum.auto()
    SLOW = enum.auto()
    # The sample was of little use, which on tall data is an early sign of separation.
    SAMPLE_FAILED = enum.auto()


@dataclass(frozen=True)
class _Charged:
    """The same solver, with its work attributed to it. It reads `rows`, if those are given."""

    solver: Solver
    rows: Rows | None = None

    def __getattr__(self, name: str) -> Any:
        vars(self)[name] = value = getattr(self.solver, name)
        return value

    def init(self, objective: Objective, params: Array) -> tuple[Point, SolverState]:
        return self._call(self.solver.init, objective, params)

    def step(
        self, objective: Objective, point: Point, state: SolverState
    ) -> tuple[Point, SolverState]:
        return self._call(self.solver.step, objective, point, state)

    def _call(
        self, method: Callable[..., Any], objective: Objective, *args: Any
    ) -> tuple[Point, SolverState]:
        own = objective if self.rows is None else replace(objective, rows=self.rows)

        def call() -> tuple[Point, SolverState]:
            point, state = require_point_and_state(method(own, *args))
            if point.extra_passes is NO_PASSES:
                return point, state
            objective.counter.add(point.extra_passes + np.float64(0))
            return point._replace(extra_passes=NO_PASSES), state

        return objective.counter.charge_solver(call)


def _count_passes(
    constant: tuple[Callable[..., Any], Solver], objective: Objective, *args: Any
) -> Any:
    """Inside a compiled program, return the function's result and what it counted."""
    (function, solver), counter = constant, RefPassCounter()
    objective = replace(objective, counter=counter)
    # The sample is cached, so it must be drawn before any loop or branch that reads it.
    _ = objective.hessian_objective
    return function(solver, objective, *args), counter.totals


class Runner(Supervisor):
    """`run` is the latest state, and `view` its small part that the host has read."""

    def __init__(
        self, problem: Problem, options: RunOptions, spec: SolverSpec | None = None
    ) -> None:
        self.problem, self._options, self._counter = problem, options, PassCounter()
        self._start_time, self._compile_time = read_solver_clock(), compile_clock.seconds
        objective, solver = replace(problem.objective, counter=self._counter), self._adapt(spec)
        super().__init__(_Charged(solver, problem.solver_rows), objective, problem.options.max_iter)
        self._is_compiled, self._backend = (
            problem.plan.backend == "jax",
            BACKENDS[problem.plan.backend],
        )
        if objective.plan.is_batch and problem.plan.properties.n_devices <= 1:
            by_row = self._backend.upload((objective.member_weights, objective.member_targets))
            objective.member_weights, objective.member_targets = by_row
        self._recorder = Recorder(problem.coefficient_shape) if options.trace else None
        self._enabled_reasons: set[PauseReason] = set()
        self._pause_reason: PauseReason | None = None
        self._unread_totals: list[Array] = []
        self._last_step_passes = self._examined_hessians = 0.0
        self._view: Run | None = None
        self.run = self.start(problem.get_start())

    def _adapt(self, spec: SolverSpec | None) -> Solver:
        """A solver that is written in jax.numpy is compiled, unless its rows cannot be traced."""
        plan, solver = (
            self.problem.plan,
            self.problem.options.solver if spec is None else spec.build_solver(),
        )
        if get_traits(solver).runs_on_host:
            return solver
        if plan.placement == "device" and plan.properties.n_processes == 1:
            return CompiledSolver(spec or make_solver_spec(solver), self._estimate_remaining_steps)
        return EagerSolver(solver)

    def _make_call(self, function: Callable[..., object], solver: Solver, *args: Any) -> Call:
        return _count_passes, (function, solver), self.objective, *args

    def _execute[T](self, function: Callable[..., T], solver: Solver, *args: Any) -> T:
        if not self._is_compiled:
            return function(solver, self.objective, *args)
        start = read_solver_clock()
        result, totals = self._backend.execute(*self._make_call(function, solver, *args))
        self._unread_totals.append(totals)
        self._dispatch_time = start
        return result  # type: ignore[no-any-return]

    def _read[T](self, tree: T) -> T:
        """Fetch `tree` together with the counts. This is the only synchronisation of a run."""
        if not self._is_compiled:
            return tree
        tree, all_totals = self._backend.fetch((tree, self._unread_totals))
        self._unread_totals, solver_passes = [], self._counter.solver_passes
        for totals in all_totals:
            self._counter.add_totals(totals)
        if self._counter.solver_passes > solver_passes:
            self._counter.solver_seconds += read_solver_clock() - self._dispatch_time
        return tree

    @property
    def view(self) -> Run:
        if self._view is None:
            run = self.run
            self._view = self._read(
                run._replace(state=None, point=run.point._replace(factorization=None))
            )
        return self._view

    def _set_run(self, run: Run) -> Run:
        self.run, self._view = run, None if self._is_compiled else run
        return run

    def start(self, params: Array, n_iter: PerMember = 0) -> Run:
        arguments = driver.start_run, self.solver, params, np.asarray(n_iter, np.int32)[()]
        if self._is_compiled and self.problem.plan.properties.n_devices <= 1:
            limits = Limits(np.int32(0), np.int32(0))
            compile_together(
                self._make_call(*arguments),
                lambda result: self._make_call(driver.advance, self.solver, result[0], limits),
            )
        return self._set_run(self._execute(*arguments))

    def should_continue(self, run: Run) -> bool:
        # A compiled run that has just started is not read: the next program is queued behind it.
        return self._pause_reason is None and (
            self._view is None or any_member(self._view.is_running)
        )

    def advance(self, run: Run) -> Run:
        options, view, counter = self._options, self._view, self._counter
        if view is not None:
            if self.problem.plan.sample_rows and self._has_sample_failed(view):
                self._pause_reason = PauseReason.SAMPLE_FAILED
                return run
            if view.signal and (restarted := self.fall_back(view)):
                return restarted
            if self._enabled_reasons and (reason := self._find_pause_reason(view)):
                self._pause_reason = reason
                return run
        is_over_budget = counter.solver_seconds >= options.max_seconds or (
            counter.solver_passes + self._last_step_passes / 2 > options.max_passes
            or counter.solver_passes >= options.max_passes
        )
        max_iter = self.view.n_iter if is_over_budget else np.int32(self.max_iter)
        reads_each_iteration = options.trace or options.is_race or not self._is_compiled
        n_iterations = np.int32(1 if reads_each_iteration else thresholds.PAUSE_ITERATIONS)
        limits = Limits(
            max_iter, n_iterations, np.bool_(view is not None), np.bool_(not options.is_race)
        )
        passes = counter.solver_passes
        self._set_run(self._execute(driver.advance, self.solver, run, limits))
        new = self.view
        self._last_step_passes = counter.solver_passes - passes
        if is_over_budget and new.status == Status.MAX_ITER and new.n_iter < self.max_iter:
            self._view = new._replace(status=np.int32(Status.OUT_OF_BUDGET))
        if self._recorder is not None:
            self._record(new)
        self._progress.update(
            new.n_iter if new.n_iter.ndim == 0 else 0, "cost {:.8g}", new.point.cost
        )
        return self.run

    def resume(self, enabled_reasons: set[PauseReason] | None = None) -> PauseReason | None:
        """Run to the end, or until one of `enabled_reasons` arises."""
        self._enabled_reasons, self._pause_reason = enabled_reasons or set(), None
        with Progress(self._options.progress, "fit", " iterations") as self._progress:
            driver.run_solver(self, self.run)
        return self._pause_reason

    def restart_with_refinement(self) -> None:
        """Continue from the point reached, with Hessians that keep their digits."""
        if not self.objective.refines_hessian:
            view, objective = self.view, self.objective.with_hessian_refinement()
            self.objective = replace(objective, plan=objective.plan.fall_back(Signal.SLOW))
            self.start(view.point.params, view.n_iter)

    def _has_sample_failed(self, view: Run) -> bool:
        is_slow = self._counter.hessians >= thresholds.SUSPICIOUS_HESSIANS_AFTER_SAMPLE
        step = view.point.step
        has_long_step = (
            is_slow and step is not None and np.abs(step).max() > thresholds.SHORT_SAMPLE_STEP
        )
        has_failed = has_long_step or view.signal == driver.SEPARATED
        return bool(has_failed and PauseReason.SAMPLE_FAILED in self._enabled_reasons)

    def _find_pause_reason(self, view: Run) -> PauseReason | None:
        counter = self._counter
        if view.signal == driver.SINGULAR and PauseReason.SINGULAR in self._enabled_reasons:
            return PauseReason.SINGULAR
        if PauseReason.SLOW not in self._enabled_reasons or view.schedule.is_due:
            return None
        is_slow = (
            counter.solver_passes > thresholds.SUSPICIOUS_PASSES
            or counter.hessians >= thresholds.SUSPICIOUS_HESSIANS
        )
        has_new_step = counter.hessians > max(self._examined_hessians, thresholds.ORDINARY_HESSIANS)
        if not is_slow and has_new_step and view.point.step is not None:
            self._examined_hessians = counter.hessians
            is_slow = is_separating(self.objective, view.point, 1e-3)
        return PauseReason.SLOW if is_slow else None

    def _estimate_remaining_steps(self) -> float:
        """Return about the most that the budgets allow, if a step is one pass."""
        passes, seconds, options = (
            self._counter.solver_passes,
            self._counter.solver_seconds,
            self._options,
        )
        # The first evaluation's time includes the call, so it overstates a pass.
        rate = 10 * max(passes, 1) / max(seconds, 1e-6)
        remaining = min(options.max_passes - passes, (options.max_seconds - seconds) * rate)
        return float(min(self.max_iter - int(self.view.n_iter), remaining + 1))

    def _record(self, view: Run) -> None:
        """The closing Newton step belongs to the last iteration, so that entry is replaced."""
        recorder, point, objective = self._recorder, view.point, self.objective
        assert recorder is not None
        if not view.n_iter:
            return
        if (
            view.status == Status.CONVERGED
            and get_traits(self.solver).is_second_order
            and not self._options.is_race
        ):
            point = objective.evaluate(point.params)
        if recorder.n_entries == view.n_iter:
            recorder.drop_last()
        grad = self.problem.to_original_gradient(point.grad)
        counter, cost = self._counter, objective.to_original_units(point.cost)
        scalars = cost, float(np.linalg.norm(grad)), counter.solver_passes, counter.solver_seconds
        recorder.add(np.asarray(self.problem.to_original(point.params)), *scalars)

    @property
    def status(self) -> Status:
        return Status(self.view.status)

    @property
    def params(self) -> Vector:
        return np.asarray(self.problem.to_original(self.view.point.params))

    def _search_other_minima(self) -> None:
        view, is_converged = self.view, self.view.status == Status.CONVERGED
        if self._options.is_race or not any_member(is_converged):
            return
        first = Minimum(*view.point[:2])
        params, cost = self._read(self._execute(find_lowest_minimum, Newton(), first))
        bounds = view.bounds._replace(min_cost=np.minimum(view.bounds.min_cost, cost))
        self._view = view._replace(
            point=view.point._replace(params=params, cost=cost), bounds=bounds
        )
        if self._recorder is not None:
            self._record(self._view)

    def get_outcome(self) -> Outcome:
        if not self.objective.is_sum_over_rows:
            self._search_other_minima()
        view, counter = self.view, self._counter
        run_stats = RunStatistics(
            counter.solver_passes,
            counter.solver_seconds,
            compile_clock.seconds - self._compile_time,
            float(counter.passes - counter.solver_passes),
            read_solver_clock() - self._start_time - counter.solver_seconds,
            counter.low_precision_passes,
        )
        cost, (gap, min_cost, error) = (
            self.objective.to_original_units(view.point.cost),
            view.bounds,
        )
        if view.status.ndim:
            gap = np.where(gap < math.inf, gap, math.nan)
            return Outcome(
                self.params, cost, view.status, view.n_iter, gap, min_cost, error, run_stats
            )
        gap, trace = (
            float(gap) if gap < math.inf else math.nan,
            None if self._recorder is None else self._recorder.finish(),
        )
        return Outcome(
            self.params,
            float(cost),
            self.status,
            int(view.n_iter),
            gap,
            float(min_cost),
            float(error),
            run_stats,
            trace,
        )


def solve_problem(
    problem: Problem, options: RunOptions = RunOptions(), spec: SolverSpec | None = None
) -> Outcome:
    """Run to the end, with no diagnosis of a failure."""
    runner = Runner(problem, options, spec)
    runner.resume()
    return runner.get_outcome()
