"""The type of the weights, which determines the standard errors but not the coefficients."""

from typing import Literal

from jaxlogreg.data.base import RowStatistics
from jaxlogreg.errors import UndeclaredWeightsError

# What a row is: one observation, a count of identical ones, a group of trials, or a sampled unit.
type WeightType = Literal["rows", "counts", "trials", "sampling"]


def infer_weight_type(row_stats: RowStatistics, weights_are: str | None) -> WeightType | None:
    """Return None for integer weights that could be either frequencies or survey weights.

    Integer weights are binomial trials if y holds proportions and every y × weight is an integer.
    """
    if weights_are == "sampling" or row_stats.n_fractional_weights:
        return "sampling"
    if row_stats.total_weight == row_stats.n_positive_weight:
        return "rows"
    if row_stats.n_proportions and (weights_are == "counts" or not row_stats.n_fractional_events):
        return "trials"
    return "counts" if weights_are == "counts" else None


def require_weight_type(
    row_stats: RowStatistics, weights_are: str | None, needed_by: str
) -> WeightType:
    if (weight_type := infer_weight_type(row_stats, weights_are)) is None:
        raise UndeclaredWeightsError(needed_by)
    return weight_type


def has_true_likelihood(row_stats: RowStatistics, weight_type: WeightType) -> bool:
    """Return False for sampling weights, and for proportions without numbers of trials."""
    return weight_type != "sampling" and not (weight_type == "rows" and row_stats.n_proportions)


def count_observations(row_stats: RowStatistics, weight_type: WeightType) -> float:
    return float(row_stats.total_weight if weight_type == "counts" else row_stats.n_positive_weight)


def compute_effective_weight(row_stats: RowStatistics, weight_type: WeightType | None) -> float:
    """Return the total weight. Sampling weights have no scale, so they are normalised to mean 1."""
    return float(
        row_stats.n_positive_weight if weight_type == "sampling" else row_stats.total_weight
    )
