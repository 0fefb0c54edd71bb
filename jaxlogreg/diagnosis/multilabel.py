"""Fitting each column of y as a member of one batch, and diagnosing those that fail alone."""

import math
from dataclasses import replace
from typing import cast

import numpy as np

from jaxlogreg.backends.arrays import Indices, Vector
from jaxlogreg.data.base import Source
from jaxlogreg.data.memory import Table
from jaxlogreg.diagnosis.collinearity import find_aliased_columns
from jaxlogreg.diagnosis.fit_loop import fit_and_diagnose
from jaxlogreg.errors import SeparationError
from jaxlogreg.inputs.class_weights import apply_class_factors
from jaxlogreg.inputs.schema import Schema
from jaxlogreg.models.families.binomial import Binomial
from jaxlogreg.models.families.multilabel import Multilabel
from jaxlogreg.optimization.options import Model, SolverOptions, Workload
from jaxlogreg.optimization.plan import thresholds
from jaxlogreg.optimization.plan.planner import choose_label_batch_size
from jaxlogreg.optimization.problem import Problem, build_problem, describe_problem
from jaxlogreg.optimization.status import Status
from jaxlogreg.progress import Progress
from jaxlogreg.solvers.runner import Outcome, RunOptions, RunStatistics, solve_problem

_NO_WORK = RunStatistics(0, 0, 0, 0, 0)


def fit_model(
    source: Source,
    schema: Schema,
    model: Model,
    options: SolverOptions,
    run_options: RunOptions = RunOptions(),
) -> tuple[Outcome, Problem]:
    """Like `fit_and_diagnose`, for any family. A multilabel outcome has each label's in it."""
    if not isinstance(model.family, Multilabel):
        return fit_and_diagnose(source, schema, model, options, run_options)
    if run_options.trace:
        raise ValueError('trace=True is for one model, so fit one column of y without "multilabel"')
    return _LabelFitter(cast(Table, source), schema, model, options).fit_all(run_options.progress)


def select_label(table: Table, index: int) -> Table:
    """Return the rows with one label's column as y. It shares X, on a device too."""
    return replace(table, block=table.block._replace(y=table.block.y[index]), n_classes=2)


def get_grid_rows(
    source: Source, model: Model, options: SolverOptions
) -> tuple[Source, Model, SolverOptions]:
    """Return the problem that sets a default grid. For several labels it is the most balanced."""
    if not isinstance(model.family, Multilabel):
        return source, model, options
    index = int(abs(source.class_weights - source.row_stats.total_weight / 2).argmin())
    table = select_label(cast(Table, source), index)
    return table, model._replace(family=Binomial()), options._replace(init=None)


class _LabelFitter:
    def __init__(self, table: Table, schema: Schema, model: Model, options: SolverOptions) -> None:
        self._table, self._schema, self._options = table, schema, options
        self._multilabel_family, self._model = model.family, model._replace(family=Binomial())
        self._shared_table = select_label(table, 0)
        self._outcomes: dict[int, Outcome] = {}
        y, weights = table.block.y, table.block.weight_vector
        totals = np.array([[weights[~labels].sum(), weights[labels].sum()] for labels in y])
        self._totals = totals * (1 if schema.class_factors is None else schema.class_factors)
        self._starts = np.zeros((len(y), table.shape[1] + 1))

    def fit_all(self, progress: bool | None) -> tuple[Outcome, Problem]:
        self._drop_collinear_columns()
        count, model = len(self._starts), self._model
        problem = build_problem(self._shared_table, model, self._options._replace(init=None))
        if model.intercept:
            get_intercept = problem.objective.family.compute_null_intercepts
            self._starts[:, 0] = list(map(get_intercept, self._totals))
        has_optimum = self._totals.all(1)
        has_optimum |= not model.intercept or model.firth or model.label_smoothing > 0
        for index in np.flatnonzero(~has_optimum).tolist():
            self._outcomes[index] = _make_separated(self._starts[index].copy(), cost=0.0)
        if self._options.init is not None:
            # A label that had no optimum in the earlier fit has only an extreme intercept.
            is_usable = self._options.init[:, 1:].any(1)
            self._starts[is_usable] = self._options.init[is_usable]
        with Progress(progress, "fit", " labels", count) as bar:
            problem = self._fit_batches(np.flatnonzero(has_optimum), bar) or problem
            for index in range(count):
                if index not in self._outcomes:
                    self._outcomes[index] = self._fit_alone(index)
                    bar.update(len(self._outcomes))
        outcome = _combine_outcomes([self._outcomes[index] for index in range(count)])
        model = model._replace(family=self._multilabel_family)
        return outcome, replace(problem, source=self._table, model=model)

    def _drop_collinear_columns(self) -> None:
        """They are the same for every label, and would make each member's Hessian singular."""
        model, table = self._model, self._shared_table
        table.require_finite()
        if model.has_free_columns and table.shape[1] <= table.row_stats.n_positive_weight:
            is_free = model.make_penalty(table.shape[1]).is_free[1:]
            aliased = find_aliased_columns(table, model, np.flatnonzero(is_free))
            self._model = model._replace(aliased=tuple(sorted({*aliased, *model.aliased})))

    def _fit_batches(self, indices: Indices, bar: Progress) -> Problem | None:
        """Record the labels that a batch certifies. Return the batches' problem, if any ran."""
        table, options, factors = self._shared_table, self._options, self._schema.class_factors
        workload = Workload(len(indices), max(len(indices), 2), factors is not None, False, True)
        size = choose_label_batch_size(describe_problem(table, self._model, options, workload))
        if min(size, len(indices)) < 2:
            return None
        batches = np.array_split(indices, -(-len(indices) // size))
        max_iter = min(options.max_iter, thresholds.MAX_BATCH_ITERATIONS)
        workload = workload._replace(n_members=len(batches[0]))
        problem = build_problem(table, self._model, options._replace(max_iter=max_iter), workload)
        for batch in batches:
            # A compiled program serves one size of batch.
            members = np.resize(batch, workload.n_members)
            outcome = solve_problem(self._make_batch(problem, members))
            for member, index in enumerate(batch.tolist()):
                if (result := outcome.get_member(member)).status is Status.CONVERGED:
                    self._outcomes[index] = result
                elif np.isfinite(result.params).all():
                    self._starts[index] = result.params
            bar.update(len(self._outcomes))
        return problem

    def _make_batch(self, problem: Problem, members: Indices) -> Problem:
        targets, factors = self._table.block.y[members], self._schema.class_factors
        if factors is not None:
            scales = self._table.row_stats.total_weight / self._totals[members].sum(1)
            negative, positive = (factors[members].T * scales)[..., None]
            n_observations = np.full(len(members), problem.objective.total_weight)
            weights = np.where(targets, positive, negative)
            problem = problem.with_member_weights(weights, n_observations)
        objective = replace(problem.objective, member_targets=targets)
        return replace(problem, objective=objective).with_start(self._starts[members])

    def _fit_alone(self, index: int) -> Outcome:
        table, schema = select_label(self._table, index), self._schema.select_label(index)
        if schema.class_factors is not None:
            table = apply_class_factors(table, schema.class_factors)
        options = self._options._replace(init=None)
        try:
            return fit_and_diagnose(table, schema, self._model, options)[0]
        except SeparationError:
            return _make_separated(self._starts[index], cost=math.nan)


def _make_separated(params: Vector, cost: float) -> Outcome:
    return Outcome(params, cost, Status.SEPARATED, 0, math.nan, cost, 0.0, _NO_WORK)


def _combine_outcomes(outcomes: list[Outcome]) -> Outcome:
    """The cost is the labels' sum, and the status is that of the first that did not converge."""
    failures = (each.status for each in outcomes if each.status is not Status.CONVERGED)
    return Outcome(
        np.array([each.params for each in outcomes]),
        float(np.nansum([each.cost for each in outcomes])),
        next(failures, Status.CONVERGED),
        max(each.n_iter for each in outcomes),
        float(np.max([each.gap for each in outcomes])),
        float(np.nansum([each.least_cost for each in outcomes])),
        sum(each.min_cost_error for each in outcomes),
        RunStatistics(*np.sum([each.run_stats for each in outcomes], 0).tolist()),
        labels=tuple(outcomes),
    )
