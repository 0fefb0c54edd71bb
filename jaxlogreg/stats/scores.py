"""Collecting a model's logits with the observed outcomes."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from jaxlogreg.api.prediction import find_most_probable
from jaxlogreg.api.result import Fit
from jaxlogreg.backends.arrays import Array, Vector
from jaxlogreg.backends.threads import host_compute_context
from jaxlogreg.data.base import Block, Source, add
from jaxlogreg.data.memory import Table
from jaxlogreg.data.placement import Devices, find_devices, get_local_table
from jaxlogreg.inputs.containers import Container
from jaxlogreg.inputs.reading import read_known
from jaxlogreg.matrices.dense import Dense
from jaxlogreg.models.families.registry import make_family
from jaxlogreg.models.metrics import compute_top_log_odds
from jaxlogreg.models.ranking import Scores
from jaxlogreg.optimization.driver import minimize
from jaxlogreg.optimization.options import Model, SolverOptions
from jaxlogreg.optimization.problem import build_problem
from jaxlogreg.solvers.newton import Newton

# Once a stream has given this many scores, neighbouring ones are merged into groups.
_MAX_EXACT_ROWS = 2**21
_MAX_SLOPE_ITERATIONS = 100


@dataclass(frozen=True)
class ScoreAccumulator:
    """The scores of several blocks. Past `max_rows` rows, the earlier ones are compressed."""

    parts: list[Scores]
    max_rows: float

    def __add__(self, other: "ScoreAccumulator") -> "ScoreAccumulator":
        is_full = sum(len(part.logit) for part in self.parts) > self.max_rows
        parts = [self.concatenate().compress()] if is_full else self.parts
        return ScoreAccumulator(parts + other.parts, self.max_rows)

    def concatenate(self) -> Scores:
        parts, weights = self.parts, None
        if any(part.weights is not None for part in parts):
            weights = np.concatenate(
                [np.ones(len(part.y)) if part.weights is None else part.weights for part in parts]
            )
        logit = np.concatenate([part.logit for part in parts])
        y = np.concatenate([part.y for part in parts])
        return Scores(logit, y, weights, max(parts, key=lambda part: len(part.y)).magnitude)


def make_scorer(params: Vector, source: Source) -> Callable[[Block, Vector], ScoreAccumulator]:
    """Return a function of a binary block and its logits. Rows in memory are never compressed."""
    max_rows = _MAX_EXACT_ROWS if get_local_table(source) is None else math.inf

    def score_block(block: Block, logit: Vector) -> ScoreAccumulator:
        sample = block.X.take(slice(None, None, 1 + block.n_rows // 32))
        magnitudes = np.sort(sample.apply(np.abs).matvec(abs(params[1:])))
        magnitude = float(abs(params[0]) + magnitudes[(len(magnitudes) - 1) // 2])
        if np.ndim(block.weights) == 0:
            return ScoreAccumulator([Scores(logit, block.y, None, magnitude)], max_rows)
        rows = block.has_positive_weight
        scores = Scores(logit[rows], block.y[rows], block.weight_vector[rows], magnitude)
        return ScoreAccumulator([scores], max_rows)

    return score_block


def reduce_logits[T](fit: Fit, source: Source, function: Callable[[Block, Vector], T]) -> T:
    """Return the sum of `function(block, logits)`. Raise if X has NaN, or no row has weight."""

    def apply(block: Block) -> tuple[T, float, float]:
        logits = fit.compute_block_logits(block)
        return function(block, logits), logits.sum(), block.weight_vector.sum()

    with host_compute_context():
        result, logit_sum, total_weight = source.reduce(
            apply, combine=lambda first, second: tuple(map(add, first, second))
        )
        if not math.isfinite(logit_sum):
            source.require_finite()
        if not 1e-290 < total_weight < 1e290:
            source.require_weight()
    return result


def make_top_class_scorer(source: Source) -> Callable[[Block, Vector], ScoreAccumulator]:
    """Return a function of a block and its class probabilities. It scores the event that the most
    probable class is the true one, by that event's predicted log-odds.
    """
    score_block = make_scorer(np.ones(1), source)

    def score_top_class(block: Block, probabilities: Vector) -> ScoreAccumulator:
        predicted = find_most_probable(probabilities)
        y = (
            block.y[predicted, np.arange(block.n_rows)]
            if block.y.ndim == 2
            else block.y == predicted
        )
        no_columns = Dense(np.empty((block.n_rows, 0)))
        return score_block(block._replace(X=no_columns, y=y), compute_top_log_odds(probabilities))

    return score_top_class


def compute_scores(fit: Fit, source: Source) -> Scores:
    """With many classes they are the top class's; for a multilabel fit, all labels' together."""
    if fit.is_binary:
        return reduce_logits(fit, source, make_scorer(fit.params, source)).concatenate()
    score_top_class = make_top_class_scorer(source)

    def score_block(block: Block, logits: Vector) -> ScoreAccumulator:
        if fit.schema.is_multilabel:
            return functools.reduce(add, score_labels(fit, source, block, logits))
        return score_top_class(block, fit.family.compute_probabilities(logits))

    return reduce_logits(fit, source, score_block).concatenate()


def score_labels(fit: Fit, source: Source, block: Block, logits: Vector) -> list[ScoreAccumulator]:
    """Return the scores of each label of a multilabel fit."""
    return [
        make_scorer(params, source)(block._replace(y=y), logit)
        for params, y, logit in zip(fit.params, block.y, logits, strict=True)
    ]


def _classes_overlap(logit: Vector, y: Array) -> bool:
    positives, negatives = logit[y > 0], logit[y < 1]
    if not (len(positives) and len(negatives)):
        return False
    return bool(positives.min() < negatives.max() and negatives.min() < positives.max())


def compute_calibration_slope(scores: Scores) -> float:
    """Return the slope of a logistic regression of the outcomes on the logits, if it has one."""
    logit, y = scores.logit, scores.y
    # The first rows nearly always decide it.
    if not (_classes_overlap(logit[:1000], y[:1000]) or _classes_overlap(logit, y)):
        return math.nan
    weights = 1.0 if scores.weights is None else scores.weights
    table = Table(Block(Dense(logit[:, None]), y, weights))
    return fit_calibration_slope(table, find_devices("cpu", None))


@host_compute_context()
def fit_calibration_slope(table: Table, devices: Devices) -> float:
    """The classes must overlap. The fit starts at perfect calibration, as on the training rows."""
    solver, init = Newton(), np.array([0.0, 1.0])
    options = SolverOptions(
        solver, "newton", init=init, max_iter=_MAX_SLOPE_ITERATIONS, devices=devices
    )
    problem = build_problem(table, Model(make_family(2)), options)
    run = minimize(solver, problem.objective, problem.get_start(), options.max_iter)
    if not run.point.decrement <= options.tol * run.point.cost:
        return math.nan
    return float(problem.to_original(run.point.params + run.point.step)[1])


def read_evaluation_rows(
    fit: Fit,
    X: Container,
    y: ArrayLike | None,
    weights: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    distributed: bool = False,
) -> Source:
    """If the fit's weights were a named column and X has it, `weights` defaults to that."""
    weights = fit.schema.get_weights_name(X) if weights is None else weights
    return read_known(fit.schema, X, y, weights, offset, distributed)
