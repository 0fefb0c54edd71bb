"""Inferring a `Schema` from rows that come in batches, or from several processes."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from jaxlogreg.backends.arrays import Scalar, Vector
from jaxlogreg.data.base import RowStatistics
from jaxlogreg.inputs.columns import Factor, Level, convert_to_factor
from jaxlogreg.inputs.encoding_inference import PartialEncoding
from jaxlogreg.inputs.gathering import Inputs
from jaxlogreg.inputs.labels import (
    MAX_CLASSES,
    Labels,
    is_proportion,
    make_classes,
    make_labels,
    read_finite_labels,
)
from jaxlogreg.inputs.levels import LevelSet, collect_levels


class PartialLabels(NamedTuple):
    """The distinct labels of some rows, and the total weight of each.

    More than two fractions must be proportions, and count as 1/4 or 3/4, whichever is nearer. One
    or two may yet be the labels of classes, such as -0.5 and 0.5.
    """

    level_set: LevelSet
    weights: list[float]

    def merge(self, other: "PartialLabels") -> "PartialLabels":
        level_set = self.level_set.merge(other.level_set, "y")
        is_rounded = sum(map(_is_fraction, level_set.used)) > 2 and not level_set.is_declared
        totals: Counter[Level] = Counter()
        for part in (self, other):
            for label, weight in zip(part.level_set.used, part.weights, strict=True):
                key = _round_fraction(label) if is_rounded and _is_fraction(label) else label
                totals[key] += weight  # type: ignore[assignment]
        return PartialLabels(level_set._replace(used=list(totals)), list(totals.values()))

    def _get_proportions(self) -> Vector | None:
        """Return the labels if they are proportions."""
        used, is_declared = self.level_set.used, self.level_set.is_declared
        if is_declared or not all(isinstance(label, int | float) for label in used):
            return None
        return numbers if is_proportion(numbers := np.array(used, np.float64)) else None

    def make_labels(self, row_count: int, positive: object, baseline: object) -> Labels:
        if not self.weights:
            raise ValueError("y is missing in every row")
        has_classes = self._get_proportions() is None
        classes = make_classes(self.level_set, row_count) if has_classes else np.array([0, 1])
        return make_labels(classes, positive, baseline)

    def compute_class_weights(self, labels: Labels) -> Vector:
        """Return each class's weight. A proportion counts for the nearer class."""
        used, proportions = self.level_set.used, self._get_proportions()
        column = Factor(np.arange(len(used)), used) if proportions is None else proportions
        target = labels.encode(column, len(used))
        class_indices = np.rint(target).astype(np.intp) if target.dtype.kind == "f" else target
        return np.bincount(class_indices, self.weights, len(labels.classes)).astype(np.float64)


def _is_fraction(label: Level) -> bool:
    return isinstance(label, float) and 0 < label < 1


def _round_fraction(fraction: Scalar) -> Scalar:
    return 0.25 + (fraction > 0.5) / 2


def _collect_labels(inputs: Inputs) -> PartialLabels:
    column, weights = read_finite_labels(inputs.y, inputs.label_count), inputs.weights
    if isinstance(column, np.ndarray) and column.dtype.kind == "f":
        is_fraction = (column > 0) & (column < 1)
        if len(np.unique(column[is_fraction])) > 2:
            column = np.where(is_fraction, _round_fraction(column), column)
    if weights is not None and inputs.labelled_rows is not None:
        weights = weights[inputs.labelled_rows]
    factor = convert_to_factor(column)
    sizes = np.bincount(factor.codes)
    totals = sizes if weights is None else np.bincount(factor.codes, weights)
    return PartialLabels(collect_levels(factor), totals[sizes > 0].astype(np.float64).tolist())


class PartialSchema(NamedTuple):
    """What some rows show of a schema. Those of batches merge into that of all their rows."""

    labels: PartialLabels
    # The column count of an array.
    features: PartialEncoding | int
    n_rows: int
    n_positive_weight: int
    has_offset: bool
    named: tuple[tuple[str, str], ...]

    def merge(self, other: "PartialSchema") -> "PartialSchema":
        if not (self.n_rows and other.n_rows):
            return self if self.n_rows else other
        features, other_features = self.features, other.features
        if isinstance(features, PartialEncoding) and isinstance(other_features, PartialEncoding):
            features = features.merge(other_features)
        elif not (isinstance(features, int) and isinstance(other_features, int)):
            raise TypeError("X is a data frame in some parts and an array in others")
        elif features != other_features:
            raise ValueError(f"X has {other_features} columns here, and {features} in earlier rows")
        labels, row_count = self.labels.merge(other.labels), self.n_rows + other.n_rows
        if len(labels.weights) > MAX_CLASSES:
            # This refuses them, before their number grows with the rows.
            make_classes(labels.level_set, row_count)
        return PartialSchema(
            labels,
            features,
            row_count,
            self.n_positive_weight + other.n_positive_weight,
            self.has_offset or other.has_offset,
            self.named,
        )

    def estimate_totals(self, labels: Labels) -> tuple[RowStatistics, Vector]:
        """Return the row statistics that sampling needs, and the weight of each class."""
        class_weights = self.labels.compute_class_weights(labels)
        counts = self.n_rows, self.n_positive_weight
        return RowStatistics(*counts, 0, class_weights.sum(), 0, 0, 0, 0), class_weights


def infer_partial_schema(
    inputs: Inputs, features: PartialEncoding | int, named: tuple[tuple[str, str], ...]
) -> PartialSchema:
    weights, row_count = inputs.weights, inputs.n_rows
    positive_count = row_count if weights is None else int(np.count_nonzero(weights))
    has_offset = inputs.offset is not None
    return PartialSchema(
        _collect_labels(inputs), features, row_count, positive_count, has_offset, named
    )
