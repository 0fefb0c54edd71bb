"""The metrics by which `tune` chooses. Each is what `evaluate` reports under the same name."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxlogreg.api.prediction import find_most_probable
from jaxlogreg.backends.arrays import Array, xp
from jaxlogreg.data.base import Block
from jaxlogreg.inputs.validation import as_choice
from jaxlogreg.models.families.base import Family
from jaxlogreg.models.families.binomial import Binomial, compute_sigmoid
from jaxlogreg.models.metrics import compute_squared_errors
from jaxlogreg.models.ranking import ScoreMatrix

# The standard error of a rank metric comes from its spread over this many subsets of the rows.
_SUBSET_COUNT = 8


class RowMetric(NamedTuple):
    """A mean over the rows. `compute_rows` returns each row's value times its weight."""

    compute_rows: Callable[[Block, Family, Array], Array]
    is_maximized: bool


class RankMetric(NamedTuple):
    """The AUC or the average precision, averaged over the classes or labels."""

    is_auc: bool
    # Whether the standard error is needed, which with several folds it is not.
    has_error: bool = True
    is_maximized: bool = True

    def collect(self, block: Block, family: Family, logits: Array) -> ScoreMatrix:
        scores = logits if isinstance(family, Binomial) else family.compute_probabilities(logits)
        return ScoreMatrix.from_block(block, scores)

    def summarize(self, matrix: ScoreMatrix) -> tuple[float, float]:
        """Return the metric and its standard error, either of which may be NaN."""
        value = matrix.compute_macro_mean(self.is_auc)
        if not self.has_error:
            return value, np.nan
        order = np.random.default_rng(0).permutation(matrix.scores.shape[1])
        subsets = map(matrix.take, np.array_split(order, _SUBSET_COUNT))
        values = np.array([subset.compute_macro_mean(self.is_auc) for subset in subsets])
        values = values[~np.isnan(values)]
        return value, float(values.std(ddof=1) / _SUBSET_COUNT**0.5) if len(values) > 1 else np.nan


type Metric = RowMetric | RankMetric


def _average_labels(values: Array) -> Array:
    return values if values.ndim == 1 else values.mean(0)


def compute_row_losses(block: Block, family: Family, logits: Array) -> Array:
    return _average_labels(family.compute_derivatives(logits, block).losses)


def _compute_row_hits(block: Block, family: Family, logits: Array) -> Array:
    y = block.y
    if isinstance(family, Binomial):
        return block.weights * _average_labels(xp.where(logits >= 0, y, 1.0 - y))
    return block.weights * compute_hits(family.score_classes(logits), y)


def compute_hits(scores: Array, y: Array) -> Array:
    """Return how much of each row's y is on the class with the first largest of its `scores`."""
    predicted = find_most_probable(scores)
    return y[predicted, np.arange(len(predicted))] if y.ndim == 2 else y == predicted


def _compute_row_squared_errors(block: Block, family: Family, logits: Array) -> Array:
    y = block.y
    if not isinstance(family, Binomial):
        return block.weights * compute_squared_errors(family.compute_probabilities(logits), y)
    errors = y * compute_sigmoid(-logits) ** 2 + (1.0 - y) * compute_sigmoid(logits) ** 2
    return block.weights * _average_labels(errors)


_METRICS: dict[str, Metric] = {
    "log_loss": RowMetric(compute_row_losses, is_maximized=False),
    "accuracy": RowMetric(_compute_row_hits, is_maximized=True),
    "auc": RankMetric(is_auc=True),
    "average_precision": RankMetric(is_auc=False),
    "brier": RowMetric(_compute_row_squared_errors, is_maximized=False),
}


def get_metric(name: str, has_folds: bool) -> Metric:
    metric = _METRICS[as_choice("metric", name, tuple(_METRICS))]
    return metric._replace(has_error=not has_folds) if isinstance(metric, RankMetric) else metric
