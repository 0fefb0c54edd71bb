"""Choosing a penalty by a metric on rows that a fit has not seen."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Unpack

import numpy as np
from numpy.typing import ArrayLike

from jaxlogreg import formatting
from jaxlogreg.api.assembly import as_fit, warn_of_faults
from jaxlogreg.api.options import Options, list_options, make_data, read_options
from jaxlogreg.api.result import Fit
from jaxlogreg.backends.arrays import Vector
from jaxlogreg.backends.threads import host_compute_context
from jaxlogreg.data.memory import Table
from jaxlogreg.diagnosis.multilabel import fit_model, get_grid_rows
from jaxlogreg.errors import SeparationError, TuningWarning, format_column_list, warn
from jaxlogreg.inputs.class_weights import apply_class_factors
from jaxlogreg.inputs.containers import Container
from jaxlogreg.inputs.reading import read_table
from jaxlogreg.inputs.schema import Schema
from jaxlogreg.inputs.validation import as_choice, as_count, as_number, as_penalties
from jaxlogreg.inputs.validation_set import read_validation
from jaxlogreg.inputs.weights import infer_weight_type, require_weight_type
from jaxlogreg.model_selection.fold_batches import FoldBatches
from jaxlogreg.model_selection.folds import Fold, FoldSpec, build_folds, read_fold_groups
from jaxlogreg.model_selection.grids import Grid, Request, make_grid, read_request
from jaxlogreg.model_selection.metrics import Metric, get_metric
from jaxlogreg.model_selection.paths import follow_path, warn_of_failures
from jaxlogreg.model_selection.validation_loss import (
    Score,
    build_left_out_problem,
    score_held_out,
    score_left_out,
)
from jaxlogreg.optimization.options import Model, SolverOptions, Workload
from jaxlogreg.optimization.plan import make_plan, thresholds
from jaxlogreg.optimization.problem import describe_problem
from jaxlogreg.optimization.status import Status
from jaxlogreg.progress import Progress
from jaxlogreg.solvers.runner import RunOptions

# Makes the rows to fit, and those to score on; None there means each row left out in turn.
Trial = Callable[[], tuple[Table, Table | None]]


@dataclass(frozen=True, eq=False, repr=False)
class Tuning(formatting.Report):
    """The held-out `metric` at each of `penalties`, and the fit to all of X at the chosen one.

    `scores` are the metric's values, and `losses` the log loss's. `score_errors` and `std_errors`
    are their standard errors: over the folds, or with a single one over its rows. With `l1_ratio`,
    `penalty` is "l1 + l2", and `l1_ratios` has a value for each of `penalties`.
    """

    best: Fit
    penalty: str
    penalties: Vector
    losses: Vector
    std_errors: Vector
    metric: str
    scores: Vector
    score_errors: Vector
    best_index: int
    l1_ratios: Vector | None = None

    def _sections(self) -> list[str | formatting.Grid]:
        columns = {"": ["best" * (index == self.best_index) for index in range(len(self.scores))]}
        for name, values in self.to_columns().items():
            heading = {"loss": "held-out loss", "std_error": "std error"}.get(name, name)
            spec = ".4g" if name in (self.penalty, "l1_ratio") else ".6f"
            if name != "best":
                columns[heading] = [format(value, spec) for value in values]
        return [formatting.Grid([list(columns), *map(list, zip(*columns.values(), strict=True))])]

    def to_columns(self) -> dict[str, Any]:
        columns = {} if self.l1_ratios is None else {"l1_ratio": self.l1_ratios}
        columns |= {self.penalty: self.penalties, "loss": self.losses, "std_error": self.std_errors}
        if self.metric != "log_loss":
            columns |= {self.metric: self.scores, f"{self.metric}_error": self.score_errors}
        return columns | {"best": np.arange(len(self.scores)) == self.best_index}


@list_options()
def tune(
    X: Container,
    y: Container = None,
    penalty: str = "l2",
    method: str = "kfold",
    *,
    metric: str = "log_loss",
    l1_ratio: ArrayLike | None = None,
    validation: Container = None,
    penalties: ArrayLike | None = None,
    n_penalties: int = 20,
    l1: float = 0.0,
    l2: float = 0.0,
    folds: FoldSpec = 5,
    rule: str = "min",
    seed: int = 0,
    progress: bool | None = None,
    **options: Unpack[Options],
) -> Tuning:
    """Pick the penalty with the best held-out `metric`, and fit X with it.

    Args:
        penalty: "l2" or "l1". The other stays at the value of its own argument.
        method: "kfold", over `folds`; or "loo", approximate leave-one-out, which needs one fit a
            penalty.
        metric: "log_loss" (or `loss`), "accuracy", "auc", "average_precision" or "brier".
        l1_ratio: tune the sum l1 + l2, of which l1 is this fraction; or each of several fractions.
        validation: (X, y[, weights[, offset]]) to score on, in place of either method. A table
            alone will do if y is one of its columns.
        penalties: by default `n_penalties` of them as in `path`, and more while the loss falls.
        folds: the number of stratified folds, or pairs of (train, test) row positions.
        groups: a label for each row, or a column's name. A group's rows stay in one fold.
            With family="conditional" these are the matched groups.
        rule: "min"; or "1se", the largest penalty within a standard error of the best score.

    The other options are `fit`'s.

    >>> import jaxlogreg as jlr
    >>> X, y = jlr.datasets.independent(150, 12)
    >>> jlr.tune(X, y, method="loo", penalties=[1, 0.03, 1e-3]).best.l2
    0.03
    """
    given: dict[str, Any] = {"l1": l1, "l2": l2}
    penalty = as_choice("penalty", penalty, ("l2", "l1"))
    if any(np.ndim(value) or isinstance(value, str) for value in (l1, l2)) or given[penalty]:
        raise ValueError("name the one to tune as penalty=, and pass its values as penalties=")
    given = {name: as_number(name, value) for name, value in given.items()}
    given[penalty] = "auto" if penalties is None else as_penalties("penalties", penalties)
    ratios = _read_ratios(l1_ratio, l1, l2)
    requests = [_make_request(given, penalty, ratio, n_penalties) for ratio in ratios]
    rule = as_choice("rule", rule, ("min", "1se"))
    is_left_out = as_choice("method", method, ("kfold", "loo")) == "loo"
    if validation is not None and is_left_out:
        raise ValueError('pass validation or method="loo", not both')
    # `groups` belong to the model only in a conditional fit.
    groups = options.pop("groups", None)
    data = make_data(tune, X, y, options, (groups,))
    if data.has_family("conditional"):
        if is_left_out:
            raise ValueError('method="loo" leaves out single rows; for matched groups use "kfold"')
        if metric != "log_loss":
            raise ValueError(f'family="conditional" is tuned by "log_loss", not metric={metric!r}')
        data, groups = data._replace(groups=groups), None
    if (is_left_out or validation is not None) and (groups is not None or not np.isscalar(folds)):
        other = 'method="loo"' if is_left_out else "validation"
        raise ValueError(f"groups and folds of your own are for K-fold, so leave out {other}")
    scorer = get_metric(metric, has_folds=validation is None and not is_left_out)
    table, schema = read_table(data, "tune")
    models = [read_options(X, table, schema, **each.kinds, **options) for each in requests]
    model = models[0][0]
    if is_left_out and schema.is_multilabel:
        raise ValueError('method="loo" takes one label; for family="multilabel" use "kfold"')
    if metric == "brier" and model.loss is not None:
        raise ValueError('metric="brier" needs probabilities, which a fit with loss= does not give')
    with host_compute_context():
        # Folds renumber the rows, so a bad value must be found before they are cut.
        table.require_finite()
        trials: list[Trial]
        splits: list[Fold] = []
        if validation is not None:
            validation_rows = read_validation(validation, table, schema)
            if schema.class_factors is not None and not schema.is_multilabel:
                validation_rows = apply_class_factors(validation_rows, schema.class_factors)
            trials = [lambda: (table, validation_rows)]
        elif is_left_out:
            require_weight_type(table.row_stats, model.weights_are, "Leave-one-out")
            trials = [lambda: (table, None)]
        else:
            codes = (
                None if groups is None else read_fold_groups("groups", groups, data.frame, table, y)
            )
            if table.block.groups is not None and np.isscalar(folds):
                codes = np.asarray(table.block.groups.codes)
            seed = as_count("seed", seed, 0)
            plan = make_plan(describe_problem(table, *models[0], Workload(n_penalties)))
            is_on_device = plan.placement == "device" and plan.properties.on_accelerator
            splits = build_folds(table, schema, folds, codes, model.weights_are, seed, is_on_device)
            trials = [fold.split for fold in splits]
        search = _Search(table, trials, splits, schema, scorer, progress)
        sweeps = [
            search.run_sweep(request, ratio, *problem_options)
            for request, ratio, problem_options in zip(requests, ratios, models, strict=True)
        ]
        values, l1s, l2s, results = (
            np.concatenate(parts, -1) for parts in zip(*sweeps, strict=True)
        )
        (losses, scores), (loss_errors, score_errors) = results
        costs = -scores if scorer.is_maximized else scores
        if np.isnan(costs).all():
            raise ValueError(f'metric="{metric}" is undefined, as held-out rows lack a class')
        best_index = _choose_index(values, costs, score_errors, rule)
        chosen = model._replace(l1=float(l1s[best_index]), l2=float(l2s[best_index]))
        outcome, problem = fit_model(
            table, schema, chosen, search.get_refit_options(chosen), RunOptions(progress=progress)
        )
        best = as_fit(outcome, problem, schema, data)
        warn_of_failures(search.statuses)
        warn_of_faults(best, table)
    name, sizes = penalty if l1_ratio is None else "l1 + l2", [len(each.values) for each in sweeps]
    if penalties is not None:
        _warn_of_edge(name, metric, values, costs)
    all_ratios = None if l1_ratio is None else np.repeat(np.array(ratios), sizes)
    return Tuning(
        best,
        name,
        values,
        losses,
        loss_errors,
        metric,
        scores,
        score_errors,
        best_index,
        all_ratios,
    )


def _read_ratios(l1_ratio: ArrayLike | None, l1: float, l2: float) -> list[float | None]:
    if l1_ratio is None:
        return [None]
    if l1 or l2:
        raise ValueError("l1_ratio divides each of penalties= between l1 and l2, so omit l1 and l2")
    ratios = as_penalties("l1_ratio", l1_ratio).tolist()
    return [as_number("l1_ratio", ratio, at_most=1) for ratio in ratios]


def _make_request(given: dict[str, Any], penalty: str, ratio: float | None, count: int) -> Request:
    if ratio is None:
        return read_request(given["l1"], given["l2"], count)
    if not isinstance(values := given[penalty], str):
        request = read_request(ratio * values, (1 - ratio) * values, count)
        return request._replace(penalty="l1" if ratio else "l2")
    return read_request("auto", 1 - ratio, count) if ratio else read_request(0, "auto", count)


class _Sweep(NamedTuple):
    values: Vector
    l1: Vector
    l2: Vector
    # The values and then the errors, of the loss and then the metric: (2, 2, penalties).
    results: Vector


class _Search:
    """A path on each trial's rows, which a later grid takes up where the last left off."""

    def __init__(
        self,
        table: Table,
        trials: list[Trial],
        folds: list[Fold],
        schema: Schema,
        metric: Metric,
        progress: bool | None,
    ) -> None:
        self._table, self._trials, self._schema = table, trials, schema
        self._metric, self._progress = metric, progress
        # The labels of a multilabel fit already fill a batch.
        self._get_factors = [fold.get_factors for fold in folds if not schema.is_multilabel]
        self.statuses: list[Status] = []
        # The last trial's coefficients, by (l1, l2).
        self._solutions: dict[tuple[float, float], Vector] = {}

    def run_sweep(
        self, request: Request, ratio: float | None, model: Model, options: SolverOptions
    ) -> _Sweep:
        """Score the request's penalties; and if those are the default, more while they gain."""
        self._model, self._options = model, options
        self._solver_options = [options] * len(self._trials)
        self._batches = FoldBatches(self._table, self._get_factors, model, options)
        grid = make_grid(request, *get_grid_rows(self._table, model, options))
        is_default = request.l1 is None or request.l2 is None

        def make_subgrid(values: Vector) -> Grid:
            if ratio is None:
                return grid.with_values(values)
            return Grid(grid.penalty, ratio * values, (1 - ratio) * values)

        values = grid.values / (ratio or 1) if is_default or ratio is None else grid.l1 + grid.l2
        results = self._score_grid(make_subgrid(values))
        signs = np.array([[1], [-1 if self._metric.is_maximized else 1]])
        while is_default and len(more := _extend_grid(values, signs * results[0])):
            results = np.concatenate([results, self._score_grid(make_subgrid(more))], -1)
            values = np.append(values, more)
        return _Sweep(values, *make_subgrid(values)[1:], results)

    def get_refit_options(self, model: Model) -> SolverOptions:
        """Return options that start from the search's solution at this model's penalties."""
        return self._options._replace(init=self._solutions[model.l1, model.l2])

    def _score_grid(self, grid: Grid) -> Vector:
        n_trials, starts = len(self._trials), dict[int, Vector]()
        total = len(self.statuses) + n_trials * len(grid.values)
        try:
            with Progress(self._progress, "tune", " fits", total) as bar:
                solved = self._batches.solve(grid) or [{}] * n_trials
                scores = [
                    self._score_trial(index, grid, bar, starts, solved[index])
                    for index in range(n_trials)
                ]
        except SeparationError as error:
            # Its rows are a fold's. If the whole is separated too, this raises with the table's.
            fit_model(self._table, self._schema, grid.make_model(self._model, 0), self._options)
            raise ValueError(
                f"The training rows of a fold are separated by {format_column_list(error.columns)}"
                ", though all the rows together are not. Give those a penalty, or use other folds."
            ) from None
        if n_trials == 1:
            return np.array(scores[0][:2])
        # A rank metric is undefined on a fold that lacks a class.
        each = np.array([score.values for score in scores])
        weights = np.array([score.weight for score in scores])[:, None, None] * ~np.isnan(each)
        weights = weights / weights.sum(0)
        means = (np.nan_to_num(each, posinf=np.inf) * weights).sum(0)
        variances = np.nansum((each - means) ** 2 * weights, 0) / ((weights > 0).sum(0) - 1)
        return np.array([means, np.sqrt(variances)])

    def _score_trial(
        self,
        trial_index: int,
        grid: Grid,
        bar: Progress,
        starts: dict[int, Vector],
        solved: dict[int, Vector],
    ) -> Score:
        """`solved` has the coefficients that a batch of all the folds has certified."""
        (training, validation_rows), model = self._trials[trial_index](), self._model
        solver_options = self._solver_options[trial_index]
        fitted_by_index = {
            index: (grid.make_model(model, index), params) for index, params in solved.items()
        }
        self.statuses += [Status.CONVERGED] * len(fitted_by_index)
        if validation_rows is None:
            widest = model._replace(l1=float(grid.l1.max()), l2=float(grid.l2.min()))
            problem = build_left_out_problem(training, widest)
        for index, outcome, used in follow_path(
            training, self._schema, model, solver_options, grid, starts | solved, set(solved)
        ):
            fitted_by_index[index] = used.model, outcome.params
            self.statuses.append(outcome.status)
            bar.update(len(self.statuses), "{} {:.3g}", grid.penalty, grid.values[index])
        self._solver_options[trial_index] = solver_options._replace(
            init=fitted_by_index[int(grid.values.argmin())][1]
        )
        fits = [fitted_by_index[index] for index in range(len(fitted_by_index))]
        self._solutions.update(((fitted.l1, fitted.l2), params) for fitted, params in fits)
        if training.shape[0] > thresholds.MIN_ROWS_FOR_SHARED_STARTS * training.shape[1]:
            starts.update((index, params) for index, (_, params) in fitted_by_index.items())
        are_counts = (
            infer_weight_type((validation_rows or training).row_stats, model.weights_are)
            == "counts"
        )
        if validation_rows is None:
            return score_left_out(problem, fits, are_counts, self._metric)
        stack = np.array([params for _, params in fits])
        return score_held_out(validation_rows, model.family, stack, are_counts, self._metric)


def _extend_grid(values: Vector, costs: Vector) -> Vector:
    """Return values at the same spacing for another factor of 100, if the loss or the metric is
    still improving. `costs` has a row for each, with the sign that makes less better.
    """
    if len(values) < 2:
        return values[:0]
    stride = np.log10(values[-2] / values[-1])
    gains = costs[:, :-1].min(1) - costs[:, -1]
    if not (gains > thresholds.MIN_LOSS_DECREASE * stride * abs(costs[:, 0])).any():
        return values[:0]
    return np.asarray(values[-1] * 10 ** (-stride * np.arange(1, 1 + np.ceil(2 / stride))))


def _choose_index(values: Vector, costs: Vector, errors: Vector, rule: str) -> int:
    """Of penalties that are equally good, it is the largest."""
    best = int(np.nanargmin(costs))
    slack = np.nan_to_num(errors[best]) * (rule == "1se")
    return int(np.where(costs <= costs[best] + slack, values, -1).argmax())


def _warn_of_edge(penalty: str, metric: str, values: Vector, costs: Vector) -> None:
    best = values[costs == np.nanmin(costs)]
    # Nothing lies beyond 0.
    is_at_edge = (best > 0) & ((best == values.min()) | (best == values.max()))
    if values.min() < values.max() and is_at_edge.all():
        end, beyond = ("smallest", "smaller") if best[0] == values.min() else ("largest", "larger")
        outcome = "loss is least" if metric == "log_loss" else f"{metric} is best"
        warn(
            f"The held-out {outcome} at {penalty} = {best[0]:.4g}, the {end} value tried, so a "
            f"{beyond} one may be better. Widen penalties=, or leave it out.",
            TuningWarning,
        )
