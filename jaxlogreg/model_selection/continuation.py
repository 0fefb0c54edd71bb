"""Following a path a batch of penalties at a time, on a working set of columns."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from jaxlogreg.backends.arrays import Indices, Vector
from jaxlogreg.data.base import Source
from jaxlogreg.model_selection.grids import Grid
from jaxlogreg.model_selection.screening import Screen, extrapolate
from jaxlogreg.optimization.options import Model, SolverOptions, Workload
from jaxlogreg.optimization.plan import choose_batch_size, make_plan, thresholds
from jaxlogreg.optimization.problem import Problem, build_problem, describe_problem
from jaxlogreg.optimization.scaling import Scaling
from jaxlogreg.optimization.status import Status
from jaxlogreg.solvers.runner import Outcome, Runner, RunOptions

# The batches that one penalty may lead, and the consecutive penalties that may fail in them all.
_MAX_ATTEMPTS, _MAX_FAILURES = 3, 3


def solve_in_batches(
    source: Source,
    model: Model,
    options: SolverOptions,
    grid: Grid,
    order: list[int],
    starts: dict[int, Vector],
) -> Iterator[tuple[int, Outcome, Problem]]:
    """Yield the fits that a batch certifies, of the indices in `order`, whose penalties fall.

    `starts` has coefficients by index in the grid, and receives the best that are reached.
    """
    if len(order) < 3 or options.max_iter < _MAX_ATTEMPTS * thresholds.MAX_BATCH_ITERATIONS:
        return
    workload = Workload(len(order))
    properties = describe_problem(source, model, options, workload)
    is_screened = make_plan(properties).working_set and properties.solver == "auto"
    max_size = thresholds.MAX_PATH_BATCH if is_screened else choose_batch_size(properties, False)
    if max_size == 1 or properties.n_processes > 1:
        return
    if is_screened and make_plan(properties).placement == "device":
        # Each size of batch and of working set would compile its own programs.
        return
    if not is_screened:
        is_compiled = make_plan(properties).backend == "jax"
        # A compiled program pads its last batch, so the batches are made equal.
        equal_size = max(math.ceil(len(order) / math.ceil(len(order) / max_size)), 2)
        size = equal_size if is_compiled else min(max_size, thresholds.FIRST_PATH_BATCH)
        workload = workload._replace(n_members=min(size, len(order)))
    problem = build_problem(source, model, options, workload)
    yield from _Continuation(problem, grid, starts, max_size).run(order)


def _can_share_hessian(problem: Problem) -> bool:
    """With several logits or with groups, more coefficients can be nonzero than there are rows.

    The subproblems are then too degenerate, and a Hessian is larger than X.
    """
    objective = problem.objective
    is_unlimited = objective.family.n_outputs > 1 or not objective.penalty.is_piecewise_linear
    max_params = (
        thresholds.MAX_SHARED_PARAMS_PER_ROW * objective.n_rows if is_unlimited else math.inf
    )
    return (
        objective.n_params <= max_params and choose_batch_size(problem.plan.properties, False) > 1
    )


class _Continuation:
    def __init__(
        self, problem: Problem, grid: Grid, starts: dict[int, Vector], max_size: int
    ) -> None:
        self._problem, self._grid, self._starts, self._max_size = problem, grid, starts, max_size
        self._screen = Screen(problem) if problem.plan.working_set else None
        self._size = (
            thresholds.FIRST_PATH_BATCH if self._screen else problem.plan.properties.n_members
        )
        self._is_compiled, self._last_cost = problem.plan.backend == "jax", math.inf
        # The last two penalties that have been solved, with their coefficients.
        self._history = [(math.inf, np.asarray(problem.to_original(problem.get_start())))]

    def run(self, order: list[int]) -> Iterator[tuple[int, Outcome, Problem]]:
        values, pending, n_attempts, n_failures = self._grid.values, list(order), 0, 0
        while pending and n_failures < _MAX_FAILURES:
            batch, columns = self._choose_batch(pending)
            problem = self._build_batch_problem(batch, columns)
            if self._screen and not _can_share_hessian(problem):
                return
            ended = self._solve(problem, batch, columns)
            if not (ended or self._screen or problem.plan.has_hessian):
                # A fit on its own can turn to a Hessian.
                return
            if batch[0] in ended:
                n_attempts = n_failures = 0
            elif (n_attempts := n_attempts + 1) == _MAX_ATTEMPTS:
                ended[batch[0]], n_attempts, n_failures = None, 0, n_failures + 1
            plan = self._problem.plan
            plan = plan._replace(properties=plan.properties._replace(n_members=max(len(batch), 2)))
            shared = replace(self._problem, objective=replace(self._problem.objective, plan=plan))
            for index, outcome in ended.items():
                if outcome is not None:
                    yield (
                        index,
                        outcome,
                        replace(shared, model=self._grid.make_model(shared.model, index)),
                    )
            solved = [(values[index], self._starts[index]) for index in batch if index in ended]
            self._history = [*self._history, *solved][-2:]
            pending = [index for index in pending if index not in ended]

    def _choose_batch(self, pending: list[int]) -> tuple[list[int], Indices]:
        grid, width = self._grid, self._problem.objective.width
        # A few that would be left over are not worth a Hessian of their own.
        takes_all = len(pending) <= (1 if self._is_compiled else 1.4) * self._size
        batch = pending if takes_all else pending[: self._size]
        ridges, has_l1 = grid.l2[batch], self._problem.model.has_l1
        max_ratio = thresholds.MAX_ELASTIC_NET_RATIO if has_l1 else thresholds.MAX_RIDGE_RATIO
        is_close = np.maximum.accumulate(ridges) <= max_ratio * np.minimum.accumulate(ridges)
        batch = batch[: is_close.sum()]
        if self._screen is None:
            return batch, np.arange(width)
        known = [
            self._history[-1][1],
            *(self._starts[index] for index in batch if index in self._starts),
        ]
        count, columns = self._screen.choose(grid.l1[batch], np.reshape(known, (-1, width)).any(0))
        return batch[:count], columns

    def _pad(self, batch: list[int]) -> list[int]:
        """A compiled program serves one size of batch."""
        return batch + batch[-1:] * (self._size - len(batch) if self._is_compiled else 0)

    def _build_batch_problem(self, batch: list[int], columns: Indices) -> Problem:
        members = self._pad(batch)
        problem = self._problem.with_penalties(self._grid.l2[members], self._grid.l1[members])
        options = problem.options._replace(
            max_iter=thresholds.MAX_BATCH_ITERATIONS * (1 + 2 * self._is_compiled)
        )
        if self._screen is None:
            return replace(problem, options=options)
        plan = make_plan(problem.plan.properties._replace(n_members=max(len(batch), 2)))
        objective, (centre, factor) = replace(problem.objective, plan=plan), problem.scaling
        if len(columns) < objective.width:
            objective = objective.restrict_to_columns(columns)[0]
            # Whether polishing is cheap depends on the whole problem, not on its working set.
            is_small = plan.properties.entry_count <= thresholds.POLISHED_BATCH_ENTRIES
            objective = replace(
                objective, plan=objective.plan._replace(polish=is_small and objective.plan.polish)
            )
        scaling = Scaling(centre[columns[1:] - 1], factor[columns])
        return replace(problem, options=options, scaling=scaling, objective=objective)

    def _predict_starts(self, batch: list[int]) -> Vector:
        """Return one for each member, or one for them all."""
        if all(index in self._starts for index in batch):
            return np.array([self._starts[index] for index in self._pad(batch)])
        if (middle := batch[len(batch) // 2]) in self._starts:
            return self._starts[middle]
        # Coefficients follow the penalty on tall data, and its logarithm on wide data.
        points = [(math.sqrt(value), params) for value, params in self._history]
        start = extrapolate(points, math.sqrt(self._grid.values[middle]))
        if not self._problem.model.has_l1:
            return start
        return np.asarray(start * ((start * points[-1][1] > 0) | (np.arange(start.shape[-1]) == 0)))

    def _solve(
        self, problem: Problem, batch: list[int], columns: Indices
    ) -> dict[int, Outcome | None]:
        """Return the members that have ended: with a certificate, or as None."""
        runner = Runner(problem.with_start(self._predict_starts(batch)[..., columns]), RunOptions())
        if not self._is_compiled and runner.view.point.cost.min() > 2 * self._last_cost:
            # The path bends too sharply here for a line to predict it.
            runner = Runner(problem.with_start(self._history[-1][1][..., columns]), RunOptions())
        runner.resume()
        outcome, width = runner.get_outcome(), self._problem.objective.width
        is_ended, is_screened = outcome.status != Status.MAX_ITER, len(columns) < width
        if self._screen is not None and is_screened:
            gaps = np.where(np.isnan(outcome.gap), problem.options.tol, outcome.gap)
            bounds = np.where(outcome.status == Status.CONVERGED, gaps * abs(outcome.cost), 0)
            arguments = problem.objective, runner.view.point.params, bounds
            is_ended &= self._screen.verify(self._grid.l1[batch], columns, *arguments)
            params = np.zeros((*outcome.params.shape[:-1], width))
            params[..., columns] = outcome.params
            run_stats = outcome.run_stats._replace(check_passes=outcome.run_stats.check_passes + 1)
            outcome = outcome._replace(params=params, run_stats=run_stats)
        self._starts.update(zip(batch, outcome.params, strict=False))
        self._adapt_size(len(batch), int(outcome.n_iter.max()), is_screened)
        ended: dict[int, Outcome | None] = {}
        for member in np.flatnonzero(is_ended[: len(batch)]).tolist():
            result = outcome.get_member(member)
            ended[batch[member]] = result if result.status is Status.CONVERGED else None
            self._last_cost = result.cost if math.isfinite(result.cost) else math.inf
        return ended

    def _adapt_size(self, count: int, n_iter: int, is_screened: bool) -> None:
        if self._is_compiled:
            return
        max_size = thresholds.MAX_SCREENED_BATCH if is_screened else self._max_size
        if n_iter <= thresholds.FAST_BATCH_STEPS:
            self._size = min(max(self._size, 2 * count), max_size)
        elif n_iter > thresholds.SLOW_BATCH_STEPS:
            self._size = max(2 * count // 3, 1)
