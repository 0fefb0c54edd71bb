"""The parts of `evaluate` that need every row's score, on the accelerator that holds X."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxlogreg.api.result import Fit
from jaxlogreg.backends.arrays import Array, Scalar
from jaxlogreg.data.base import Source
from jaxlogreg.data.device import DeviceRows
from jaxlogreg.data.memory import Table
from jaxlogreg.data.placement import colocate_with_design, find_devices
from jaxlogreg.inputs.labels import Labels
from jaxlogreg.inputs.resident_inputs import read_resident_inputs
from jaxlogreg.matrices.device_resident import DeviceResidentDense
from jaxlogreg.models.device_ranking import compute_ranking_areas
from jaxlogreg.models.families.binomial import Binomial
from jaxlogreg.models.families.multinomial import Multinomial
from jaxlogreg.stats.scores import fit_calibration_slope


def get_device_rows(fit: Fit, source: Source) -> DeviceRows | None:
    """Return the rows if X is on one accelerator and each row has one class, and otherwise None."""
    if not (isinstance(source, Table) and isinstance(source.X, DeviceResidentDense)):
        return None
    y = source.stored_block.y
    has_one_class = y.ndim == 1 and y.dtype.kind != "f"
    if not (has_one_class and isinstance(fit.family, Binomial | Multinomial)):
        return None
    source.require_weight()
    rows = colocate_with_design(source) if len(source.X.values.devices()) == 1 else None  # type: ignore[attr-defined]
    return rows if isinstance(rows, DeviceRows) else None


class DeviceScores(NamedTuple):
    """The arguments of a logistic regression of outcomes on their logits."""

    X: Array
    y: Array
    weights: Array | None

    @staticmethod
    def from_logits(logits: Array, y: Array, weights: Scalar) -> tuple["DeviceScores", Array]:
        """Return them, and whether the classes overlap, without which there is no slope."""
        is_positive, is_negative = y & (weights > 0), ~y & (weights > 0)

        def is_above(first: Array, second: Array) -> Array:
            return (
                jnp.where(first, logits, np.inf).min() >= jnp.where(second, logits, -np.inf).max()
            )

        overlaps = ~(is_above(is_positive, is_negative) | is_above(is_negative, is_positive))
        row_weights = jnp.asarray(weights) if np.ndim(weights) else None
        return DeviceScores(logits[:, None], y, row_weights), overlaps

    def compute_calibration_slope(self) -> float:
        if (inputs := read_resident_inputs(*self, None)) is None:
            return math.nan
        table = inputs.make_table(Labels(np.array([False, True]), 1))
        return fit_calibration_slope(table, find_devices(None, self.X))


def compute_class_precisions(probabilities: Array, y: Array, weights: Scalar) -> Array:
    """Return each class's average precision against the rest, from (classes, rows) scores."""

    def compute_precision(scores: Array, class_index: Array) -> Array:
        return compute_ranking_areas(scores, y == class_index, weights)[1]

    return jax.vmap(compute_precision)(probabilities, jnp.arange(len(probabilities)))
