"""Running a fit to its optimum, or to the reason why it has none.

The certificate also rules out collinearity and separation, so an ordinary fit pays nothing for
this. Only a fit that fails or is slow is diagnosed.
"""

__lazy_modules__ = ["jaxlogreg.diagnosis.separation", "jaxlogreg.diagnosis.univariate_separation"]

import numpy as np

from jaxlogreg.backends.arrays import Indices, Vector
from jaxlogreg.data.base import Source
from jaxlogreg.diagnosis.bounds import require_droppable_columns, require_identified_bounds
from jaxlogreg.diagnosis.collinearity import find_aliased_columns
from jaxlogreg.diagnosis.separation import Separation, find_separation
from jaxlogreg.diagnosis.univariate_separation import find_univariate_separation
from jaxlogreg.errors import SeparationError
from jaxlogreg.inputs.schema import Schema
from jaxlogreg.optimization.options import Model, SolverOptions
from jaxlogreg.optimization.plan.thresholds import MAX_HESSIAN_DIMENSION
from jaxlogreg.optimization.problem import Problem, build_problem
from jaxlogreg.optimization.solver import get_traits
from jaxlogreg.optimization.status import Status
from jaxlogreg.solvers.auto import DEFAULT_OPTIONS
from jaxlogreg.solvers.runner import Outcome, PauseReason, Runner, RunOptions

_PROBE_ITERATIONS = 100
_MANY_LEVELS = 256


def fit_and_diagnose(
    source: Source,
    schema: Schema,
    model: Model,
    options: SolverOptions,
    run_options: RunOptions = RunOptions(),
) -> tuple[Outcome, Problem]:
    """Fit. The problem that comes back lists the columns that had to be dropped."""
    if not model.is_penalised and source.shape[1] > source.row_stats.n_positive_weight:
        raise ValueError(
            f"X has more columns ({source.shape[1]:,}) than rows that count "
            f"({source.row_stats.n_positive_weight:,}), so without a penalty no one answer is "
            "best. Set l2 above 0."
        )
    require_identified_bounds(model, schema)
    problem = build_problem(source, model, options)
    if _may_separate(model) and not problem.plan.properties.is_dense:
        # A level of one class is common, and far quicker to find than to fit.
        _raise_if_found(find_univariate_separation(source, model, schema), problem, schema)
    # A certificate leaves out the columns that are at a bound, so it does not prove their rank.
    if model.has_free_columns and (model.has_bounds or not _is_rank_certified(problem)):
        columns = find_aliased_columns(source, model, _get_free_columns(problem))
        if columns:
            model = model._replace(aliased=tuple(sorted({*columns, *model.aliased})))
            problem = build_problem(source, model, options)
    if model.aliased:
        require_droppable_columns(source, model, schema)
    runner = Runner(problem, run_options)
    enabled = set(PauseReason) if model.has_free_columns else {PauseReason.SINGULAR}
    while (reason := runner.resume(enabled)) or (enabled and runner.status is not Status.CONVERGED):
        if runner.status is Status.INVALID_INPUT:
            source.require_finite()
            raise ValueError(
                f"{runner.status.message} Check init, loss, and the size of X's values."
            )
        if reason is PauseReason.SAMPLE_FAILED:
            enabled.remove(reason)
            if _may_separate(model):
                _raise_if_found(_find_separation(problem, schema, runner.params), problem, schema)
            continue
        enabled = enabled - {reason} if reason is PauseReason.SINGULAR else set()
        if aliased := _diagnose(runner, schema, reason):
            return fit_and_diagnose(
                source, schema, model._replace(aliased=aliased), options, run_options
            )
        can_continue = runner.status in (Status.RUNNING, Status.STALLED)
        if can_continue and get_traits(options.solver).is_second_order and problem.plan.has_hessian:
            runner.restart_with_refinement()
    return runner.get_outcome(), problem


def _may_separate(model: Model) -> bool:
    is_bounded = model.firth or model.label_smoothing > 0
    return model.has_free_columns and model.family.is_logistic and not is_bounded


def _get_free_columns(problem: Problem) -> Indices:
    return np.flatnonzero(problem.penalty.is_free[1:])


def _is_rank_certified(problem: Problem) -> bool:
    """Return whether the certificate factors the Hessian of the unpenalised coefficients.

    If not, a fit converges on collinear columns, so the rank must be checked beforehand.
    """
    return problem.plan.properties.is_hessian_within_limit() or (
        len(_get_free_columns(problem)) * (problem.plan.properties.n_classes - 1)
        <= MAX_HESSIAN_DIMENSION
    )


def _diagnose(runner: Runner, schema: Schema, reason: PauseReason | None) -> tuple[int, ...]:
    """Return the columns to drop, if there are new ones. Raise if the classes are separated."""
    source, model, options = runner.problem.source, runner.problem.model, runner.problem.options
    if (
        not (model.has_free_columns and _is_rank_certified(runner.problem))
        or runner.status is Status.TOL_UNREACHABLE
    ):
        return ()
    is_cut_short = runner.status is Status.MAX_ITER and options.max_iter < _PROBE_ITERATIONS
    if is_cut_short or not get_traits(options.solver).is_second_order:
        probe = DEFAULT_OPTIONS._replace(max_iter=_PROBE_ITERATIONS, devices=options.devices)
        probed = fit_and_diagnose(source, schema, model, probe)[1].model.aliased
        return probed if probed != model.aliased else ()
    if aliased := find_aliased_columns(source, model, _get_free_columns(runner.problem)):
        return tuple(sorted({*aliased, *model.aliased}))
    if _may_separate(model) and reason is not PauseReason.SINGULAR:
        _raise_if_found(
            _find_separation(runner.problem, schema, runner.params), runner.problem, schema
        )
    return ()


def _find_separation(problem: Problem, schema: Schema, params: Vector) -> Separation | None:
    source, model = problem.source, problem.model
    free = np.setdiff1d(_get_free_columns(problem), model.aliased)
    numbers, separation = np.intersect1d(free, source.sample_design(1).dense_columns), None
    # A linear program over many levels is slow, and the other columns may suffice to separate.
    for columns in ([numbers] if len(free) - len(numbers) > _MANY_LEVELS else []) + [free]:
        if (
            separation is None
            and 0 < len(columns) * (problem.plan.properties.n_classes - 1) <= MAX_HESSIAN_DIMENSION
        ):
            separation = find_separation(source, model, columns, params, schema.names[1:])
    if separation is not None and schema.encoding is not None:
        # The linear program has no column, and so no name, for a category's first level.
        levels = find_univariate_separation(source, model, schema)
        if levels is not None and len(levels.rows) == len(separation.rows):
            return separation._replace(columns=levels.columns)
    return separation


def _raise_if_found(separation: Separation | None, problem: Problem, schema: Schema) -> None:
    if separation is not None:
        rows = problem.source.to_input_indices(separation.rows)
        raise SeparationError(
            separation.kind, separation.columns, rows, schema.labels.classes.tolist()
        )
