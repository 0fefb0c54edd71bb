"""Running every value and seed of one entry of a race."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import numpy as np

from jaxlogreg.api.result import Fit
from jaxlogreg.backends.arrays import Array, Vector
from jaxlogreg.backends.threads import host_compute_context
from jaxlogreg.comparison.estimator_runs import Budget, find_objective_difference, run_estimator
from jaxlogreg.comparison.record import SolverResult, Trial, select_median
from jaxlogreg.comparison.solver_entries import SolverEntry, Variant
from jaxlogreg.comparison.validation_scores import score_iterates
from jaxlogreg.data.memory import Table
from jaxlogreg.optimization.objective import Objective
from jaxlogreg.optimization.point import Point
from jaxlogreg.optimization.problem import Problem
from jaxlogreg.optimization.solver import Solver, Traits
from jaxlogreg.optimization.status import Status
from jaxlogreg.optimization.trace import Trace
from jaxlogreg.progress import Progress
from jaxlogreg.solvers.estimator import Estimator
from jaxlogreg.solvers.runner import Outcome, RunStatistics
from jaxlogreg.solvers.spec import SolverSpec


@dataclass(frozen=True)
class OutsideEstimator:
    """The solver of an `Estimator`'s `Fit`. It takes no step, so only the certificate runs."""

    traits: ClassVar = Traits(takes_l1=True, runs_on_host=True)

    def init(self, objective: Objective, params: Array) -> tuple[Point, None]:
        return objective.evaluate(params), None

    def step(self, objective: Objective, point: Point, state: None) -> tuple[Point, None]:
        return point, None


class _Run(NamedTuple):
    """One value and seed."""

    outcome: Outcome
    # The iteration count at each entry of the outcome's trace.
    iterations: Array
    objective_difference: str | None = None


@dataclass
class Race:
    """What all entries share. The three functions are its only access to the engine."""

    # From a solver, and options that replace those of `compare`.
    build_problem: Callable[..., Problem]
    run_solver: Callable[[Problem, SolverSpec | None], Outcome]
    make_fit: Callable[[Outcome, Problem], Fit]
    table: Table
    validation: Table | None
    init: Vector
    # `max_passes` and `max_seconds`.
    limits: tuple[float, float]
    optimum: float
    tol: float
    n_seeds: int
    progress: Progress
    n_finished_trials: int = 0

    @property
    def target_cost(self) -> float:
        """The cost at which a run has converged, or NaN."""
        return self.optimum + self.tol * abs(self.optimum)

    def run_entry(self, label: str, entry: SolverEntry) -> SolverResult:
        trials_by_value: list[list[Trial]] = []

        def compute_rank(pair: tuple[Trial, Fit]) -> tuple[float, float]:
            return pair[0].compute_rank(self.target_cost)

        def run_median_seed(variant: Variant) -> tuple[Trial, Fit]:
            pairs = self._run_seeds(label, variant)
            trials_by_value.append([trial for trial, _ in pairs])
            return select_median(pairs, compute_rank)

        # Only the best value so far keeps its iterates.
        best, fit = min(map(run_median_seed, entry.variants), key=compute_rank)
        return SolverResult(trials_by_value, best, fit, entry.option_names)

    def _run_seeds(self, label: str, variant: Variant) -> list[tuple[Trial, Fit]]:
        solver, solver_spec, pairs = variant.solver, variant.solver_spec, []
        with host_compute_context():
            problem = self.build_problem(get_engine_solver(solver))
        # Bounds may have moved the start from `init`.
        start_scores = _evaluate_params(
            problem, np.asarray(problem.to_original(problem.get_start()))
        )
        if not np.isfinite(start_scores[0]):
            raise ValueError(f"{Status.INVALID_INPUT.message} Check init and loss.")
        for seed in variant.get_seeds(self.n_seeds):
            self.progress.update(self.n_finished_trials, "{}", label)
            if isinstance(solver, Estimator):
                run = self._run_estimator(solver, seed, problem)
            else:
                with host_compute_context():
                    outcome = self.run_solver(problem, solver_spec and solver_spec.with_seed(seed))
                run = _Run(outcome, np.arange(1, len(outcome.trace or ()) + 1))
            with host_compute_context():
                fit = self.make_fit(run.outcome, problem)
                if math.isnan(fit.n_passes):
                    # A saved model needs a number, so an estimator's unknown passes count as 0.
                    fit = replace(fit, n_passes=run.outcome.run_stats.check_passes)
                pairs.append((self._make_trial(variant, seed, run, fit, start_scores), fit))
            self.n_finished_trials += 1
        return pairs

    def _run_estimator(self, estimator: Estimator, seed: int | None, problem: Problem) -> _Run:
        """This runs outside `host_compute_context`, which would limit the estimator's threads."""
        start_time, model = time.perf_counter(), problem.model
        refits, status, warm_up_seconds = run_estimator(
            estimator,
            seed,
            self.table,
            model,
            Budget(problem.options.max_iter, *self.limits),
            lambda params: _evaluate_params(problem, params),
            self.target_cost,
        )
        iterations, seconds, params, costs, grad_norms = (
            np.array([refit[index] for refit in refits], float) for index in range(5)
        )
        # Timing noise must not put a larger budget before a smaller one.
        seconds = np.maximum.accumulate(seconds)
        passes = iterations * estimator.passes_per_iteration
        last_params = params[-1] if refits else self.init
        with host_compute_context():
            last = self.build_problem(OutsideEstimator(), init=last_params, max_iter=0)
            outcome = self.run_solver(last, None)
        run_seconds, run_passes = (float(v[-1]) if refits else 0.0 for v in (seconds, passes))
        other_seconds = time.perf_counter() - start_time - run_seconds - warm_up_seconds
        outcome = outcome._replace(
            # Its gap to the optimum shows convergence even where the certificate is too loose.
            status=Status.CONVERGED if outcome.status is Status.CONVERGED else status,
            n_iter=int(iterations[-1]) if refits else 0,
            run_stats=RunStatistics(
                run_passes, run_seconds, warm_up_seconds, len(refits) + 1.0, other_seconds
            ),
            trace=Trace(costs, grad_norms, passes, seconds, params.reshape(-1, *self.init.shape)),
        )
        gap = (outcome.cost - self.optimum) / abs(self.optimum)
        return _Run(
            outcome, iterations, find_objective_difference(estimator, model, outcome.status, gap)
        )

    def _make_trial(
        self, variant: Variant, seed: int | None, run: _Run, fit: Fit, start: tuple[float, float]
    ) -> Trial:
        trace, run_stats = run.outcome.trace, run.outcome.run_stats
        assert trace is not None
        curves = {
            "iteration": np.append(0.0, run.iterations),
            "passes": np.append(0.0, trace.passes),
            "seconds": np.append(0.0, trace.seconds),
            "cost": np.append(start[0], trace.cost),
            "grad_norm": np.append(start[1], trace.grad_norm),
        }
        if self.validation is not None:
            start_time = time.perf_counter()
            first, others = (
                score_iterates(self.validation, fit.family, iterates)
                for iterates in (self.init[None], trace.params)
            )
            curves |= {name: np.append(first[name], others[name]) for name in first}
            check_seconds = run_stats.check_seconds + time.perf_counter() - start_time
            run_stats = run_stats._replace(check_seconds=check_seconds)
        return Trial(
            variant.value,
            seed or 0,
            run.outcome.status,
            run_stats,
            curves,
            run.objective_difference,
        )


def get_engine_solver(solver: Solver | Estimator) -> Solver:
    return OutsideEstimator() if isinstance(solver, Estimator) else solver


def _evaluate_params(problem: Problem, params: Vector) -> tuple[float, float]:
    """Return the cost and gradient norm, which like `params` are in the columns' own units."""
    objective = problem.objective
    with host_compute_context():
        point = objective.evaluate(problem.from_original(params))
        gradient = problem.to_original_gradient(point.grad)
        return float(objective.to_original_units(point.cost)), float(np.linalg.norm(gradient))
