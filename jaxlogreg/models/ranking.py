"""Scores with the observed outcomes, and the ROC curve and calibration bins of those."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxlogreg.backends.arrays import Array, Indices, Vector
from jaxlogreg.backends.threads import map_in_threads
from jaxlogreg.data.base import Block
from jaxlogreg.models.families.binomial import compute_sigmoid

# The number of groups into which `compress` merges neighbouring scores.
_GROUP_COUNT = 2**19
# BLAS sums a row's terms in an order that depends on the row's position in memory. Equal rows'
# logits differ by less than this fraction of the terms' magnitudes.
_TIE_TOLERANCE = 2.0**-45
# With fewer rows, sorting one class holds the GIL for most of its time.
_MIN_THREADED_ROWS = 2**14


class Bins(NamedTuple):
    """For each bin of predicted probability: its weight, and its observed and expected events."""

    size: Vector
    observed: Vector
    expected: Vector


class Scores(NamedTuple):
    """Of the rows that have weight. `y` is the proportion of each that is positive."""

    logit: Vector
    y: Array
    # None if all are 1.
    weights: Vector | None
    # The sum of the absolute values of a typical logit's terms.
    magnitude: float

    def _sort(self) -> "Scores":
        if self.weights is not None or self.y.dtype != bool:
            order = np.argsort(self.logit)
            weights = np.ones(len(order)) if self.weights is None else self.weights[order]
            return Scores(self.logit[order], self.y[order], weights, self.magnitude)
        # A sort is several times as fast as an argsort, so y is packed into each logit's last bit.
        bits = self.logit.view(np.int64) & ~1
        bits |= self.y
        bits.view(np.float64).sort()
        y = bits.astype(np.uint8) & 1
        bits &= ~1
        return Scores(bits.view(np.float64), y, None, self.magnitude)

    def _find_tie_starts(self) -> Indices:
        """Return the first index of each run of sorted logits that differ only by rounding."""
        logit, gaps = self.logit, np.diff(self.logit, prepend=-np.inf)
        tolerances = _TIE_TOLERANCE * (self.magnitude + abs(logit))
        is_first = gaps > tolerances
        starts = np.flatnonzero(is_first)
        if len(starts) == np.count_nonzero(gaps):
            return starts
        # A run of small gaps whose total exceeds the tolerance is not a tie.
        lengths = np.diff(starts, append=len(logit))
        is_too_wide = logit[starts + lengths - 1] - logit[starts] > tolerances[starts]
        return np.flatnonzero(is_first | (np.repeat(is_too_wide, lengths) & (gaps > 0)))

    def _sum_runs(self, values: Array, starts: Indices) -> Vector:
        """Return the weighted sum of `values` over each run that begins at one of `starts`."""
        values = values if self.weights is None else values * self.weights
        if len(starts) == len(values):
            return np.asarray(values, np.float64)
        return np.add.reduceat(values, starts, dtype=np.float64)

    def _merge_runs(self, starts: Indices) -> "Scores":
        weights = self._sum_runs(np.ones(len(self.y)), starts)
        proportions = self._sum_runs(self.y, starts) / weights
        return Scores(self.logit[starts], proportions, weights, self.magnitude)

    def compress(self) -> "Scores":
        """Merge neighbouring scores. A tie is never split, and a heavy one is its own group."""
        ordered = self._sort()
        ties = ordered._merge_runs(ordered._find_tie_starts())
        assert ties.weights is not None
        if len(ties.logit) <= _GROUP_COUNT:
            return ties
        cumulative = np.cumsum(ties.weights)
        is_boundary = np.diff(cumulative * _GROUP_COUNT // cumulative[-1], prepend=-1) > 0
        return ties._merge_runs(np.flatnonzero(is_boundary | np.roll(is_boundary, 1)))

    def compute_roc(self) -> tuple[Vector, Vector]:
        """Return the weight of false and true positives at each distinct cut-off, highest first."""
        ordered = self._sort()
        starts = ordered._find_tie_starts()
        false_positives, true_positives = (
            np.append(0, np.cumsum(ordered._sum_runs(cases, starts)[::-1]))
            for cases in (1 - ordered.y, ordered.y)
        )
        return false_positives, true_positives

    def compute_bins(self, bin_count: int) -> Bins:
        """Bin by quantiles of the probability. Ties are not split, so there may be fewer bins."""
        ordered, count = self._sort(), len(self.logit)
        last_indices = np.arange(1, bin_count) * (count - 1) // bin_count
        if (weights := ordered.weights) is not None:
            # For counts, this is the usual quantile of the data with its rows repeated.
            cumulative = np.cumsum(weights / (weights.mean() if (weights % 1).any() else 1))
            quantiles = np.arange(1, bin_count) * (cumulative[-1] - 1) // bin_count
            last_indices = np.searchsorted(cumulative, quantiles, side="right")
        ties = ordered._find_tie_starts()
        next_ties = np.searchsorted(ties, last_indices, "right") % len(ties)
        starts = ties[np.unique(np.append(0, next_ties))]
        summands = np.ones(count), ordered.y, compute_sigmoid(ordered.logit)
        return Bins(*(ordered._sum_runs(values, starts) for values in summands))


def compute_auc(false_positives: Vector, true_positives: Vector) -> float:
    """Return the area under a curve from `Scores.compute_roc`, or NaN if a class is absent."""
    negatives, positives = false_positives[-1], true_positives[-1]
    if negatives == 0 or positives == 0:
        return np.nan
    return float(np.trapezoid(true_positives / positives, false_positives / negatives))


def compute_average_precision(false_positives: Vector, true_positives: Vector) -> float:
    """Return the mean precision at the positives of that curve, or NaN if there are none."""
    if true_positives[-1] == 0:
        return np.nan
    precisions = true_positives[1:] / (true_positives[1:] + false_positives[1:])
    return float(np.diff(true_positives) @ precisions / true_positives[-1])


def compute_defined_mean(values: Sequence[float] | Vector) -> float:
    """Return the mean of the values that are not NaN, or NaN if all are."""
    defined = np.compress(~np.isnan(values), values)
    return float(defined.mean()) if len(defined) else np.nan


class ScoreMatrix(NamedTuple):
    """A score for each class or label of the rows that have weight, as (classes, rows)."""

    scores: Array
    # Class indices, or an array in the shape of `scores`.
    y: Array
    # None if all are equal.
    weights: Vector | None

    @staticmethod
    def from_block(block: Block, scores: Array) -> "ScoreMatrix":
        scores = np.atleast_2d(scores)
        y = block.y[None] if len(scores) == block.y.ndim == 1 else block.y
        if not block.has_row_weights:
            return ScoreMatrix(scores, y, None)
        return ScoreMatrix(scores, y, block.weight_vector).take(block.has_positive_weight)

    @staticmethod
    def concatenate(parts: Sequence["ScoreMatrix"]) -> "ScoreMatrix":
        scores, y, weights = zip(*parts, strict=True)
        if len({part.ndim for part in y}) > 1:
            classes = np.arange(len(scores[0]))[:, None]
            y = tuple(part if part.ndim == 2 else part == classes for part in y)
        joined = None
        if any(part is not None for part in weights):
            joined = np.concatenate(
                [np.ones(p.y.shape[-1]) if p.weights is None else p.weights for p in parts]
            )
        return ScoreMatrix(np.concatenate(scores, 1), np.concatenate(y, -1), joined)

    def take(self, rows: Array | slice) -> "ScoreMatrix":
        weights = None if self.weights is None else self.weights[rows]
        return ScoreMatrix(self.scores[:, rows], self.y[..., rows], weights)

    def compute_macro_mean(self, is_auc: bool) -> float:
        """Return the mean AUC or average precision of the classes that have it, one against all."""

        def compute_area(index: int) -> float:
            scores, weights = self.scores[index], self.weights
            y = self.y[index] if self.y.ndim == 2 else self.y == index
            if not y.any():
                return np.nan
            if not is_auc:
                # A row that scores below every positive affects no precision.
                rows = np.flatnonzero(scores >= np.nextafter(scores[y > 0].min(), -np.inf))
                scores, y = scores[rows], y[rows]
                weights = None if weights is None else weights[rows]
            curve = Scores(np.ascontiguousarray(scores, np.float64), y, weights, 0.0).compute_roc()
            return (compute_auc if is_auc else compute_average_precision)(*curve)

        indices = range(len(self.scores))
        is_large = self.scores.shape[1] >= _MIN_THREADED_ROWS
        return compute_defined_mean(
            list((map_in_threads if is_large else map)(compute_area, indices))
        )
