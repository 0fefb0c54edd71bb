"""Metrics of a model's predictions on any labelled rows."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from jaxlogreg.api.prediction import compute_linear_predictor, find_most_probable
from jaxlogreg.api.result import Fit
from jaxlogreg.backends.arrays import Array, Scalar, Vector, is_traced, xp
from jaxlogreg.backends.compilation import Static, run_compiled, to_host
from jaxlogreg.data.base import Block, Source
from jaxlogreg.data.device import DeviceRows
from jaxlogreg.inputs.columns import Level
from jaxlogreg.inputs.containers import Container
from jaxlogreg.inputs.validation import as_count
from jaxlogreg.matrices.device import sum_by_index
from jaxlogreg.models.device_ranking import compute_ranking_areas
from jaxlogreg.models.families.base import Family
from jaxlogreg.models.families.binomial import compute_sigmoid
from jaxlogreg.models.metrics import (
    compute_squared_errors,
    compute_top_k_hits,
    compute_top_log_odds,
)
from jaxlogreg.models.ranking import (
    ScoreMatrix,
    compute_auc,
    compute_average_precision,
    compute_defined_mean,
)
from jaxlogreg.stats.device_scores import DeviceScores, compute_class_precisions, get_device_rows
from jaxlogreg.stats.evaluation_reports import ClassEvaluation, Evaluation, LabelEvaluation
from jaxlogreg.stats.scores import (
    ScoreAccumulator,
    compute_calibration_slope,
    make_scorer,
    make_top_class_scorer,
    read_evaluation_rows,
    reduce_logits,
    score_labels,
)

# Each block adds a confusion matrix, which at this many classes takes 32 MB.
MAX_CONFUSION_CLASSES = 2000
# Average precision ranks every probability of every class, which at this count take 512 MB.
_MAX_RANKED_PROBABILITIES = 2**26


class _DeviceResults(NamedTuple):
    """The part of a device program's results that is copied to the host."""

    metrics: tuple[Array, ...]
    # It is not finite if X has NaN.
    logit_sum: Array
    has_slope: Array


def evaluate(
    fit: Fit,
    X: Container,
    y: Container = None,
    cutoff: float = 0.5,
    *,
    top_k: int | None = None,
    weights: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    distributed: bool = False,
) -> Evaluation | ClassEvaluation | LabelEvaluation:
    """Score `fit` on any rows. A proportion counts as that fraction of a case of its class.

    `weights` and `offset` may name columns of a table, and by default those that the fit named.
    With `top_k`, `top_k_accuracy` is the fraction whose class is among that many most probable.

    Returns an `Evaluation`; with more than two classes a `ClassEvaluation`; and for a multilabel
    fit a `LabelEvaluation`.

    >>> import jaxlogreg as jlr
    >>> X, y = [[0], [0], [0], [1], [1], [1]], [0, 0, 1, 0, 1, 1]
    >>> jlr.evaluate(jlr.fit(X, y), X, y).false_positives
    1
    """
    fit.require_logistic("evaluate")
    fit.require_probabilities("evaluate")
    cutoff, is_multilabel = fit.validate_cutoff(cutoff), fit.schema.is_multilabel
    if top_k is not None and (fit.is_binary or is_multilabel):
        raise ValueError("top_k is for a y that has one of three or more classes in each row")
    if top_k is not None and (top_k := as_count("top_k", top_k)) > len(fit.classes):
        raise ValueError(f"top_k={top_k} is more than the model's {len(fit.classes)} classes")
    source = read_evaluation_rows(fit, X, y, weights, offset, distributed)
    if is_multilabel:
        return _evaluate_labels(fit, source, cutoff)
    device_rows = get_device_rows(fit, source)
    if not fit.is_binary:
        if device_rows is None:
            return _evaluate_classes(fit, source, top_k)
        return _evaluate_classes_on_device(fit, source, device_rows, top_k)
    if device_rows is not None:
        arguments = device_rows.block, fit.family, fit.params, cutoff
        results, scores = run_compiled(_measure_binary_on_device, *arguments)
        (sums, *areas), slope = _fetch_with_slope(source, results, scores)
        return _make_evaluation(sums, (*map(float, areas), slope), cutoff, fit.positive)
    score_block = make_scorer(fit.params, source)

    def evaluate_block(block: Block, logits: Vector) -> tuple[Vector, ScoreAccumulator]:
        return _sum_binary_metrics(fit.family, block, logits, cutoff), score_block(block, logits)

    sums, accumulator = reduce_logits(fit, source, evaluate_block)
    return _make_evaluation(sums, _rank_scores(accumulator), cutoff, fit.positive)


def _rank_scores(accumulator: ScoreAccumulator) -> tuple[float, ...]:
    """Return the AUC, the average precision and the calibration slope."""
    curve = (scores := accumulator.concatenate()).compute_roc()
    return compute_auc(*curve), compute_average_precision(*curve), compute_calibration_slope(scores)


def _measure_binary_on_device(
    block: Block, family: Family, params: Array, cutoff: Scalar
) -> tuple[_DeviceResults, DeviceScores]:
    logits = compute_linear_predictor(block, params)
    scores, has_slope = DeviceScores.from_logits(logits, block.y, block.weights)
    sums = _sum_binary_metrics(family, block, logits, cutoff)
    areas = compute_ranking_areas(logits, block.y, block.weights)
    return _DeviceResults((sums, *areas), logits.sum(), has_slope), scores


def _fetch_with_slope(
    source: Source, results: _DeviceResults, scores: DeviceScores
) -> tuple[tuple[Array, ...], float]:
    """Return a program's metrics, and the calibration slope. Raise if X has NaN."""
    metrics, logit_sum, has_slope = to_host(results)
    if not math.isfinite(logit_sum):
        source.require_finite()
    return metrics, scores.compute_calibration_slope() if has_slope else math.nan


def _sum_binary_metrics(family: Family, block: Block, logits: Array, cutoff: Scalar) -> Array:
    """Return the loss, the Brier score and the confusion matrix's entries, along the last axis."""
    positives = block.y * block.weights
    negatives, probabilities = block.weights - positives, compute_sigmoid(logits)
    is_predicted = (probabilities >= cutoff).astype(float)
    predictions = 1 - is_predicted, is_predicted
    sums = [
        family.compute_derivatives(logits, block).losses.sum(-1),
        xp.vecdot(positives, (1 - probabilities) ** 2) + xp.vecdot(negatives, probabilities**2),
        *(xp.vecdot(cases, each) for cases in (negatives, positives) for each in predictions),
    ]
    return xp.stack(sums, -1)


def _make_evaluation(
    sums: Vector, ranking: tuple[float, ...], cutoff: float, positive: Level
) -> Evaluation:
    loss, brier, true_negatives, false_positives, false_negatives, true_positives = sums.tolist()
    negatives, positives = true_negatives + false_positives, false_negatives + true_positives
    n, predicted_positives = _round_count(negatives + positives), true_positives + false_positives
    auc, average_precision, calibration_slope = ranking
    return Evaluation(
        n=n,
        positives=_round_count(positives),
        negatives=_round_count(negatives),
        accuracy=(true_negatives + true_positives) / n,
        sensitivity=_compute_rate(true_positives, positives),
        specificity=_compute_rate(true_negatives, negatives),
        false_positives=_round_count(false_positives),
        false_negatives=_round_count(false_negatives),
        log_loss=loss / n,
        auc=auc,
        brier=brier / n,
        baseline_accuracy=max(negatives, positives) / n,
        cutoff=cutoff,
        positive=positive,
        precision=_compute_rate(true_positives, predicted_positives),
        recall=_compute_rate(true_positives, positives),
        f1=_compute_rate(2 * true_positives, positives + predicted_positives),
        average_precision=average_precision,
        calibration_slope=calibration_slope,
    )


def _evaluate_labels(fit: Fit, source: Source, cutoff: float) -> LabelEvaluation:
    def evaluate_block(block: Block, logits: Vector) -> tuple[Array, Array, float]:
        is_correct = ((compute_sigmoid(logits) >= cutoff) == block.y).all(0)
        # An array of objects adds label by label.
        accumulators = np.array(score_labels(fit, source, block, logits), object)
        sums = _sum_binary_metrics(fit.family, block, logits, cutoff)
        return sums, accumulators, float(block.weight_vector[is_correct].sum())

    sums, accumulators, correct_weight = reduce_logits(fit, source, evaluate_block)
    reports = [
        _make_evaluation(label_sums, _rank_scores(accumulator), cutoff, 1)
        for label_sums, accumulator in zip(sums, accumulators, strict=True)
    ]
    names = "accuracy", "log_loss", "auc", "brier", "recall", "f1", "average_precision"
    means = {
        name: compute_defined_mean([getattr(report, name) for report in reports])
        for name in (*names, "calibration_slope")
    }
    precisions = [0 if report.recall == 0 else report.precision for report in reports]
    false_positives, false_negatives, true_positives = sums[:, 3:].sum(0).tolist()
    errors = false_positives + false_negatives
    return LabelEvaluation(
        n=reports[0].n,
        classes=fit.classes,
        by_label=reports,
        precision=compute_defined_mean(precisions),
        subset_accuracy=correct_weight / reports[0].n,
        micro_f1=_compute_rate(2 * true_positives, 2 * true_positives + errors),
        **means,
    )


@dataclass(frozen=True)
class _KeptProbabilities:
    """Those of several blocks, which are all discarded once they are too many."""

    parts: list[ScoreMatrix]
    count: int

    def __add__(self, other: "_KeptProbabilities") -> "_KeptProbabilities":
        count = self.count + other.count
        parts = self.parts + other.parts if count <= _MAX_RANKED_PROBABILITIES else []
        return _KeptProbabilities(parts, count)


def _sum_by_class(indices: Array, weights: Array, size: int) -> Array:
    if is_traced(indices):
        return sum_by_index(weights, indices.astype(np.int32), size)
    return np.bincount(indices, weights, size).astype(float, copy=False)


def _count_classes(block: Block, predicted: Array, class_count: int) -> tuple[Array, Array]:
    """Return each class's true, predicted and correct cases; and the confusion matrix, if any."""
    y, weights = block.y, xp.broadcast_to(block.weights, (block.n_rows,))
    if y.ndim == 2:
        y, rows = np.nonzero(y)
        weights, predicted = weights[rows] * block.y[y, rows], predicted[rows]
    pairs = (y, weights), (predicted, weights), (y, weights * (y == predicted))
    totals = xp.stack([_sum_by_class(*pair, class_count) for pair in pairs])
    if class_count > MAX_CONFUSION_CLASSES:
        return totals, np.zeros(0)
    cells = _sum_by_class(y.astype(np.intp) * class_count + predicted, weights, class_count**2)
    return totals, cells.reshape(class_count, class_count)


def compute_confusion(fit: Fit, source: Source) -> Vector:
    """Return the confusion matrix alone, for up to `MAX_CONFUSION_CLASSES` classes."""

    def count_block(block: Block, logits: Vector) -> Array:
        predicted = find_most_probable(fit.family.compute_probabilities(logits))
        return _count_classes(block, predicted, len(fit.classes))[1]

    return reduce_logits(fit, source, count_block)


def _evaluate_classes(fit: Fit, source: Source, top_k: int | None) -> ClassEvaluation:
    score_top_class = make_top_class_scorer(source)

    def evaluate_block(
        block: Block, logits: Vector
    ) -> tuple[Vector, Array, Array, ScoreAccumulator, _KeptProbabilities]:
        probabilities, weights = fit.family.compute_probabilities(logits), block.weight_vector
        sums = [
            fit.family.compute_derivatives(logits, block).losses.sum(),
            compute_squared_errors(probabilities, block.y) @ weights,
            compute_top_k_hits(probabilities, block.y, top_k) @ weights if top_k else 0,
        ]
        return (
            np.array(sums),
            *_count_classes(block, find_most_probable(probabilities), len(probabilities)),
            score_top_class(block, probabilities),
            _KeptProbabilities([ScoreMatrix.from_block(block, probabilities)], probabilities.size),
        )

    sums, class_totals, confusion, top_scores, kept = reduce_logits(fit, source, evaluate_block)
    matrix = ScoreMatrix.concatenate(kept.parts) if kept.parts else None
    precision = matrix.compute_macro_mean(is_auc=False) if matrix else math.nan
    slope = compute_calibration_slope(top_scores.concatenate())
    return _make_class_evaluation(fit, top_k, sums, class_totals, confusion, precision, slope)


def _evaluate_classes_on_device(
    fit: Fit, source: Source, rows: DeviceRows, top_k: int | None
) -> ClassEvaluation:
    results = run_compiled(
        _measure_classes_on_device, rows, fit.family, fit.coefficients, Static(top_k)
    )
    (sums, class_totals, confusion, precisions), slope = _fetch_with_slope(source, *results)
    precision = compute_defined_mean(precisions)
    return _make_class_evaluation(fit, top_k, sums, class_totals, confusion, precision, slope)


def _measure_classes_on_device(
    rows: DeviceRows, family: Family, params: Array, top_k: Static
) -> tuple[_DeviceResults, DeviceScores]:
    def measure_rows(block: Block) -> tuple[Array, ...]:
        logits = compute_linear_predictor(block, params)
        probabilities = family.compute_probabilities(logits)
        hits = (
            compute_top_k_hits(probabilities, block.y, top_k.value)
            if top_k.value
            else 0 * logits[0]
        )
        return (
            family.compute_derivatives(logits, block).losses,
            compute_squared_errors(probabilities, block.y) * block.weights,
            hits * block.weights,
            logits.sum(0),
            find_most_probable(probabilities),
            compute_top_log_odds(probabilities),
            probabilities[:ranked_count].T,
        )

    block = rows.block
    ranked_count = family.n_classes * (family.n_classes * block.n_rows <= _MAX_RANKED_PROBABILITIES)
    *terms, logit_sums, predicted, log_odds, probabilities = rows.compute_by_row(measure_rows)
    scores, has_slope = DeviceScores.from_logits(log_odds, block.y == predicted, block.weights)
    metrics = (
        xp.stack([term.sum() for term in terms]),
        *_count_classes(block, predicted, family.n_classes),
        compute_class_precisions(probabilities.T, block.y, block.weights)
        if ranked_count
        else np.zeros(0),
    )
    return _DeviceResults(metrics, logit_sums.sum(), has_slope), scores


def _make_class_evaluation(
    fit: Fit,
    top_k: int | None,
    sums: Vector,
    class_totals: Vector,
    confusion: Vector,
    average_precision: float,
    calibration_slope: float,
) -> ClassEvaluation:
    sizes, predicted, correct = class_totals
    n, occurs = _round_count(sizes.sum()), sizes + predicted > 0
    with np.errstate(invalid="ignore"):
        precision, recall, f1 = correct / [predicted, sizes, (sizes + predicted) / 2]
    loss, brier, top_k_accuracy = (sums / n).tolist()
    return ClassEvaluation(
        n=n,
        classes=fit.classes,
        confusion=_round_counts(confusion) if confusion.size else None,
        accuracy=float(correct.sum() / n),
        class_accuracy=recall,
        log_loss=loss,
        brier=brier,
        baseline_accuracy=float(sizes.max() / n),
        precision=float(np.nan_to_num(precision[occurs]).mean()),
        recall=float(np.nan_to_num(recall[occurs]).mean()),
        f1=float(f1[occurs].mean()),
        average_precision=average_precision,
        calibration_slope=calibration_slope,
        class_sizes=_round_counts(sizes),
        class_precision=precision,
        class_f1=f1,
        top_k=top_k,
        top_k_accuracy=top_k_accuracy if top_k else None,
    )


def _round_count(total: float) -> float:
    """Return an int if `total` is one to within rounding, as proportions times trials are."""
    return round(total) if math.isclose(total, round(total), rel_tol=1e-12) else float(total)


def _round_counts(totals: Vector) -> Vector:
    rounded = np.rint(totals)
    are_integers = (abs(totals - rounded) <= 1e-12 * totals).all() and totals.max() < 2**62
    return rounded.astype(np.int64) if are_integers else totals


def _compute_rate(numerator: float, denominator: float) -> float:
    return numerator / denominator if denominator else math.nan
