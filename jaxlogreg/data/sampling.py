"""Drawing rows whose inverse-probability-weighted sums estimate those of all rows."""

import jax.numpy as jnp
import numpy as np

from jaxlogreg.backends.arrays import Array, Indices, Vector, xp
from jaxlogreg.backends.compilation import Static
from jaxlogreg.backends.threads import map_in_threads
from jaxlogreg.data.base import Block, RowStatistics

# Rows are drawn from chunks of this fixed size, so a sample does not depend on the thread count.
_CHUNK_ROWS = 2**16
# Multiples of the golden ratio's fraction, in 32 bits, are evenly spread and have no period.
_GOLDEN_RATIO = np.uint32(0x9E3779B9)


def _compute_class_factors(class_weights: Vector) -> Vector:
    """Oversample a rare class up to an equal proportion: its rows carry the most information."""
    proportions = class_weights / class_weights.sum() * len(class_weights)
    factors = 1 / np.where((proportions < 0.5) & (proportions > 0), proportions, 1)
    return np.asarray(factors / (factors * proportions).mean())


def get_importance_factors(row_stats: RowStatistics, class_weights: Vector) -> Vector | None:
    """Return each class's factor on a row's chance, or None if all rows have the same chance."""
    factors = _compute_class_factors(class_weights)
    return factors if row_stats.n_weighted or np.ptp(factors) > 0 else None


def sample_each_interval(block: Block, stride: Static, class_factors: Array | None) -> Block:
    """Draw one row from each `stride` rows of a traced block, so the sample's shape is fixed.

    As on the host, half of a row's chance is uniform and half is by importance.
    """
    length = min(stride.value, block.n_rows)
    intervals = jnp.arange(block.n_rows // length)
    points = ((intervals + 1).astype(np.uint32) * _GOLDEN_RATIO) / 2.0**32
    if class_factors is None:
        offsets, factors = (points * length).astype(int), length
    else:
        classes = jnp.rint(block.y).astype(int) if block.y.ndim == 1 else block.y.argmax(0)
        importance = jnp.asarray(class_factors)[classes] * block.weights
        importance = importance[: len(intervals) * length].reshape(-1, length)
        totals = importance.sum(1, keepdims=True)
        chances = (1 / length + jnp.where(totals > 0, importance / totals, 1 / length)) / 2
        offsets = jnp.minimum((chances.cumsum(1) <= points[:, None]).sum(1), length - 1)
        factors = 1 / chances[intervals, offsets]
    sample = block.take(intervals * length + offsets)
    return sample._replace(weights=sample.weights * factors)


def compute_inclusion_probabilities(
    block: Block, row_stats: RowStatistics, class_weights: Vector, size: int
) -> Vector:
    """Return the probability that each row of `block` is in a sample of about `size` of all rows.

    Half of the sample is proportional to weight, so that it has the influential rows. Half is
    uniform, so that a few enormous weights do not exclude the other rows.
    """
    weighted = block.weights / row_stats.total_weight
    uniform = (block.weights > 0) / row_stats.n_positive_weight
    factors = (size / 2 * _compute_class_factors(class_weights)).take(block.strata)
    return np.asarray(np.minimum((weighted + uniform) * factors, 1))


def draw_rows(
    block: Block, row_stats: RowStatistics, class_weights: Vector, size: int
) -> tuple[Indices, Vector | float]:
    """Return about `size` distinct row indices, and their inverse inclusion probabilities.

    One row is drawn at random from each interval, since a fixed stride could alias with a period.
    """
    row_count = block.n_rows
    if get_importance_factors(row_stats, class_weights) is None:
        size = min(size, row_count)
        edges = np.arange(size + 1) * row_count // size
        offsets = np.random.default_rng(0).random(size) * np.diff(edges)
        return edges[:-1] + offsets.astype(np.intp), row_count / size

    def draw_from_chunk(start: int) -> tuple[Indices, Vector]:
        chunk = block.take(slice(start, start + _CHUNK_ROWS))
        probabilities = compute_inclusion_probabilities(chunk, row_stats, class_weights, size)
        is_drawn = probabilities == 1
        cumulative = np.cumsum(np.where(is_drawn, 0, probabilities))
        n_intervals = int(cumulative[-1]) + 1
        points = np.arange(n_intervals) + np.random.default_rng(start).random(n_intervals)
        is_drawn[np.searchsorted(cumulative, points[points < cumulative[-1]], "right")] = True
        rows = np.flatnonzero(is_drawn)
        return start + rows, 1 / probabilities[rows]

    rows, factors = zip(
        *map_in_threads(draw_from_chunk, range(0, row_count, _CHUNK_ROWS)), strict=True
    )
    return np.concatenate(rows), np.concatenate(factors)


def choose_typical_rows(
    row_count: int, cumulative_weights: Array | None, size: int
) -> slice | Array:
    """Return up to `size` rows at equal steps of cumulative weight. A heavy row may repeat."""
    if cumulative_weights is None:
        return slice(None, None, 1 + (row_count - 1) // size)
    points = (np.arange(size) + 0.5) * (cumulative_weights[-1] / size)
    return xp.searchsorted(cumulative_weights, points)
