"""Fitting every fold at several penalties as one batch, whose members weight the rows."""

from collections.abc import Callable, Sequence

import numpy as np

from jaxlogreg.backends.arrays import Vector
from jaxlogreg.data.memory import Table
from jaxlogreg.model_selection.grids import Grid
from jaxlogreg.optimization.options import Model, SolverOptions, Workload
from jaxlogreg.optimization.plan import thresholds
from jaxlogreg.optimization.plan.planner import choose_fold_batch_size
from jaxlogreg.optimization.problem import Problem, build_problem, describe_problem
from jaxlogreg.optimization.status import Status
from jaxlogreg.solvers.runner import solve_problem


class FoldBatches:
    """Each of `get_factors` gives a fold's factor on the weight of each row of `table`."""

    def __init__(
        self,
        table: Table,
        get_factors: Sequence[Callable[[], Vector]],
        model: Model,
        options: SolverOptions,
    ) -> None:
        self._table, self._get_factors = table, get_factors
        self._model, self._options = model, options
        self._problem: Problem | None = None
        # Each fold's coefficients at the smallest penalty so far.
        self._starts: Vector | None = None

    def solve(self, grid: Grid) -> list[dict[int, Vector]]:
        """Return the coefficients that a batch certifies: for each fold, by index in `grid`."""
        solved: list[dict[int, Vector]] = [{} for _ in self._get_factors]
        # Those that have the same kinds of penalty share one problem.
        order = np.argsort(-grid.values, kind="stable")
        order = order[(grid.l1 if grid.l1.any() else grid.l2)[order] > 0]
        if not (len(order) and len(solved) > 1 and _can_share_ridge(grid)):
            return solved
        weakest = grid.make_model(self._model, order[0])._replace(l2=float(grid.l2[order].min()))
        if (problem := self._problem or self._build_problem(weakest, len(order))) is None:
            return solved
        self._problem, n_folds = problem, len(solved)
        size = problem.plan.properties.n_members // n_folds
        for first in range(0, len(order), size):
            # A compiled program serves one size of batch.
            indices = order[np.minimum(np.arange(first, first + size), len(order) - 1)]
            members, folds = indices.repeat(n_folds), np.tile(np.arange(n_folds), size)
            batch = problem.with_penalties(grid.l2[members], grid.l1[members])
            batch = batch.with_member_weights(self._factors, batch.objective.total_weight, folds)
            outcome = solve_problem(
                batch if self._starts is None else batch.with_start(self._starts[folds])
            )
            is_solved = outcome.status == Status.CONVERGED
            for member in np.flatnonzero(is_solved).tolist():
                solved[folds[member]][int(members[member])] = outcome.params[member]
            if not is_solved[-n_folds:].all():
                # Smaller penalties are harder still, and a fold's own path diagnoses a failure.
                break
            self._starts = outcome.params[-n_folds:]
        return solved

    def _build_problem(self, model: Model, n_penalties: int) -> Problem | None:
        table, options, n_folds = self._table, self._options, len(self._get_factors)
        workload = Workload(n_folds * n_penalties, has_member_weights=True)
        properties = describe_problem(table, model, options, workload)
        max_size = choose_fold_batch_size(properties, n_folds)
        if not (max_size and model.is_penalised and table.stored_block.groups is None):
            return None
        factors, weights = np.array([each() for each in self._get_factors]), table.block.weights
        self._factors = (
            factors * (table.row_stats.total_weight / (factors * weights).sum(1))[:, None]
        )
        size = -(-n_penalties // -(-n_penalties // max_size))
        options = options._replace(max_iter=min(options.max_iter, thresholds.MAX_FOLD_ITERATIONS))
        return build_problem(table, model, options, workload._replace(n_members=n_folds * size))


def _can_share_ridge(grid: Grid) -> bool:
    max_ratio = thresholds.MAX_ELASTIC_NET_RATIO if grid.l1.any() else thresholds.MAX_RIDGE_RATIO
    ridges = grid.l2 if grid.l1.any() else grid.l2[grid.l2 > 0]
    return bool(ridges.max() <= max_ratio * ridges.min())
