"""Metrics on rows that a fit has not seen: another table's, or each one left out in turn."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from jaxlogreg.api.prediction import compute_linear_predictor
from jaxlogreg.backends.arrays import Array, Scalar, Vector, xp
from jaxlogreg.backends.compilation import Static
from jaxlogreg.data.base import Block
from jaxlogreg.data.memory import Table
from jaxlogreg.data.placement import colocate_with_upload, find_devices
from jaxlogreg.model_selection.metrics import Metric, RankMetric, compute_row_losses
from jaxlogreg.models import cost
from jaxlogreg.models.families.base import Family
from jaxlogreg.models.ranking import ScoreMatrix
from jaxlogreg.optimization.options import Model
from jaxlogreg.optimization.problem import Problem, build_problem, check_hessian_size
from jaxlogreg.solvers.auto import DEFAULT_OPTIONS

# The logits of several fits come from one product, of up to this many values.
_MAX_LOGITS = 2**21

# For one fit: the sums of the loss and of the metric, and the scores that a rank metric needs.
type _Sums = tuple[Array, list[ScoreMatrix]]


class Score(NamedTuple):
    """The loss and the metric, as (2, fits); their standard errors; and the rows' weight."""

    values: Vector
    errors: Vector
    weight: float


def _stack_score(summaries: list[Vector], weight: float) -> Score:
    values, errors = np.stack(summaries, -1)
    return Score(values, errors, weight)


def _sum_values(block: Block, weighted: Array, unit: Scalar | None) -> Array:
    """Return the sum of the rows' weighted values, and what its variance needs.

    An observation weighs `unit`; or with None, is a whole row.
    """
    weights = xp.broadcast_to(block.weights, (block.n_rows,))
    if block.groups is not None:
        # A matched group is one observation, whose weight is that of all its rows.
        weighted, weights = (np.bincount(block.groups.codes, each) for each in (weighted, weights))
        unit = None
    if unit is None:
        return xp.stack(
            [weighted.sum(), weighted @ weighted, weighted @ weights, weights @ weights]
        )
    values = weighted / xp.where(weights > 0, weights, 1)
    return xp.stack(
        [weighted.sum(), *(unit * xp.stack([weighted @ values, weighted.sum(), weights.sum()]))]
    )


def _score_block(
    block: Block, logits: Array, family: Family, metric: Metric, unit: Scalar | None
) -> _Sums:
    losses = _sum_values(block, compute_row_losses(block, family, logits), unit)
    if isinstance(metric, RankMetric):
        return xp.stack([losses, losses]), [metric.collect(block, family, logits)]
    if metric.compute_rows is compute_row_losses:
        return xp.stack([losses, losses]), []
    return xp.stack(
        [losses, _sum_values(block, metric.compute_rows(block, family, logits), unit)]
    ), []


def _summarize(sums: Vector, parts: list[ScoreMatrix], metric: Metric) -> Vector:
    """Return (values, errors) of the loss and the metric, from weights that add up to 1."""
    mean, squares, products, overlap = sums.T
    variance = np.maximum(squares - 2 * mean * products + mean * mean * overlap, 0)
    summary = np.array([mean, np.sqrt(variance / np.maximum(1 - overlap, 1e-16))])
    if isinstance(metric, RankMetric):
        summary[:, 1] = metric.summarize(ScoreMatrix.concatenate(parts))
    return summary


def _score_on_device(
    block: Block, family: Family, stack: Array, factor: Scalar, unit: Scalar | None, metric: Static
) -> Array:
    block = block._replace(weights=block.weights * factor)

    def score_rows(params: Array) -> Array:
        return _score_block(
            block, compute_linear_predictor(block, params), family, metric.value, unit
        )[0]

    return jax.lax.map(score_rows, stack)


def score_held_out(
    table: Table, family: Family, params: Vector, are_counts: bool, metric: Metric
) -> Score:
    """Score each of a stack of `params`."""
    total = table.row_stats.total_weight
    unit = 1 / total if are_counts else None
    if (rows := colocate_with_upload(table, family.n_classes)) is not None:
        if not isinstance(metric, RankMetric) and table.stored_block.groups is None:
            arguments = family, params, 1 / total, unit, Static(metric)
            fit_sums = rows.reduce(_score_on_device, *arguments)
            return _stack_score([_summarize(sums, [], metric) for sums in fit_sums], total)
        # The host ranks the scores, so it takes one copy of the rows that count.
        if table.block.groups is None:
            table = table.take(np.flatnonzero(table.block.has_positive_weight))

    def score_stack(block: Block, stack: Vector) -> _Sums:
        block = block._replace(weights=block.weights / total)
        step = max(_MAX_LOGITS // (block.n_rows * family.n_outputs), 1)
        results = [
            _score_block(block, logits, family, metric, unit)
            for first in range(0, len(stack), step)
            for logits in compute_linear_predictor(block, stack[first : first + step])
        ]
        return np.array([sums for sums, _ in results]), results[0][1]

    # A rank metric keeps all of a fit's scores, so its fits take a pass each.
    stacks = params[:, None] if isinstance(metric, RankMetric) else [params]
    summaries = [
        _summarize(sums, parts, metric)
        for stack_sums, parts in (table.reduce(score_stack, stack) for stack in stacks)
        for sums in stack_sums
    ]
    return _stack_score(summaries, total)


def build_left_out_problem(table: Table, model: Model) -> Problem:
    problem = build_problem(
        table, model, DEFAULT_OPTIONS._replace(devices=find_devices("cpu", None))
    )
    check_hessian_size(problem.plan.properties, 'method="loo"', 'Use method="kfold".')
    return problem


def score_left_out(
    problem: Problem, fits: list[tuple[Model, Vector]], are_counts: bool, metric: Metric
) -> Score:
    """Score each row after one Newton step on the data without it, or without one count of it."""
    total = problem.source.row_stats.total_weight
    unit = 1 / total if are_counts else None

    def score_rows(block: Block, logits: Array) -> _Sums:
        return _score_block(block, logits, problem.model.family, metric, unit)

    summaries = [
        _summarize(*_sum_left_out_scores(problem, *fit, unit, score_rows), metric) for fit in fits
    ]
    return _stack_score(summaries, total)


def _sum_left_out_scores(
    problem: Problem,
    model: Model,
    coefficients: Vector,
    unit: float | None,
    score_rows: Callable[[Block, Array], _Sums],
) -> _Sums:
    objective = problem.with_penalties(model.l2, model.l1).objective
    family, params = objective.family, problem.from_original(coefficients)
    # Leaving one row out is assumed to move no coefficient off zero.
    fixed_mask = objective.penalty.get_fixed_mask(params, 0 * params)
    fixed_mask = fixed_mask | np.isin(objective.param_columns - 1, model.aliased)
    columns = np.union1d(0, objective.param_columns[~fixed_mask])
    if len(columns) < objective.width:
        objective, indices = objective.restrict_to_columns(columns)
        params, fixed_mask = params[indices], fixed_mask[indices]
    factorization = objective.evaluate_with_hessian(params, fixed_mask).factorization
    assert factorization is not None

    def score_after_step(block: Block) -> _Sums:
        logits = cost.compute_logits(block, family, params)
        removed = block if unit is None else block._replace(weights=np.minimum(block.weights, unit))
        variances = factorization.compute_variances(
            block.X, family.to_coefficients(factorization.inverse_cholesky)
        )
        derivatives = family.compute_row_hessians(logits, removed)
        return score_rows(
            block, logits + family.compute_leave_one_out_deltas(derivatives, variances)
        )

    return objective.rows.reduce(score_after_step)
