"""Reading labels, weights and offsets on the accelerator that holds X, in one program.

It takes whole numbers, proportions and soft labels. It declines any other y, and any invalid value,
and leaves those to the host's reader, which names the row in its error.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from jaxlogreg.backends.arrays import Array, Scalar
from jaxlogreg.backends.compilation import Static, run_compiled, to_host
from jaxlogreg.backends.dlpack import import_array
from jaxlogreg.data.base import Block
from jaxlogreg.data.placement import is_device_resident
from jaxlogreg.data.resident import ResidentTable, RowSummary, map_resident_rows, summarize_rows
from jaxlogreg.inputs.columns import convert_to_factor
from jaxlogreg.inputs.containers import Container
from jaxlogreg.inputs.label_matrix import ROW_SUM_TOLERANCE
from jaxlogreg.inputs.labels import Labels, make_classes, make_labels
from jaxlogreg.inputs.levels import collect_levels
from jaxlogreg.matrices.device_resident import DeviceResidentDense

# The bins of the labels' histogram, which starts at the smallest label.
_MAX_LABEL_SPAN = 2**15


class _Summary(NamedTuple):
    is_valid: Array
    # Whether y holds proportions or soft labels, for which the histogram has no meaning.
    has_fractions: Array
    min_label: Array
    label_counts: Array
    label_weights: Array | None
    rows: RowSummary


class _Vectors(NamedTuple):
    # Each row's index among the distinct labels, and whether it has the largest.
    label_ranks: Array
    is_max_label: Array
    weights: Scalar
    offset: Array | None


def _check_labels(y: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Return each row's label, whether y has fractions, and whether it holds proportions."""
    values = y.astype(float)
    is_in_range = (values.min() >= 0) & (values.max() <= 1)
    if y.ndim == 1:
        return values, (values != jnp.floor(values)).any(), is_in_range
    is_normalized = (abs(values.sum(1) - 1) <= ROW_SUM_TOLERANCE).all()
    labels = jnp.where(is_in_range & is_normalized, y.argmax(1).astype(float), np.nan)
    return labels, jnp.count_nonzero(y) != len(y), is_in_range & is_normalized


def _summarize(
    X: Array, y: jax.Array, weights: Scalar | None, offset: Array | None
) -> tuple[_Summary, _Vectors]:
    labels, has_fractions, is_proportion = _check_labels(y)
    low, high = labels.min(), labels.max()
    # A larger integer may have been rounded.
    is_countable = (high - low < _MAX_LABEL_SPAN) & (abs(low) < 2**52)
    is_valid = jnp.where(has_fractions, is_proportion, is_countable)
    bins = jnp.clip(labels - low, 0, _MAX_LABEL_SPAN - 1).astype(np.int32)
    is_max = labels == high
    has_two_labels = has_fractions | (is_max | (labels == low)).all()

    def sum_by_label(values: jax.Array) -> jax.Array:
        zeros = jnp.zeros(_MAX_LABEL_SPAN, values.dtype)

        def sum_two_labels() -> jax.Array:
            # A scatter of all rows into two bins would be a queue of atomic additions.
            sums = jnp.stack(
                [jnp.where(is_max, 0, values).sum(), jnp.where(is_max, values, 0).sum()]
            )
            return zeros.at[jnp.stack([0, bins.max()])].add(sums)

        return jax.lax.cond(has_two_labels, sum_two_labels, lambda: zeros.at[bins].add(values))  # type: ignore[no-any-return]

    counts, label_weights = sum_by_label(jnp.ones(len(y), int)), None
    if weights is None:
        weights = 1.0
    else:
        weights = jnp.asarray(weights, float)
        is_valid &= ((weights >= 0) & (weights < np.inf)).all()
        label_weights = sum_by_label(weights)
    offset = None if offset is None else offset.astype(float)
    rows = summarize_rows(X, is_max, weights, offset)
    is_valid &= jnp.isfinite(rows.weighted_offset_sum)
    ranks = (jnp.cumsum(counts > 0) - 1).astype(np.int16)[bins]
    summary = _Summary(is_valid, has_fractions, low, counts, label_weights, rows)
    return summary, _Vectors(ranks, is_max, weights, offset)


def _look_up(values: jax.Array, indices: jax.Array) -> jax.Array:
    return values[indices.astype(np.int32)]


def _encode_proportions(block: Block, positive_index: Static) -> Block:
    """The block's y is the user's, and that of the result is the target."""
    y, positive = block.y.astype(float), positive_index.value
    if y.ndim == 1:
        return block._replace(y=y if positive else 1 - y)
    shares = (y / y.sum(1, keepdims=True)).T
    return block._replace(y=shares if positive is None else shares[positive])


class ResidentInputs(NamedTuple):
    X: DeviceResidentDense
    y: jax.Array
    # For one-hot rows, the indices of their columns. For proportions, 0 and 1.
    distinct_labels: NDArray[np.generic]
    summary: _Summary
    vectors: _Vectors

    def make_labels(self, positive: object, baseline: object, is_checked: bool = True) -> Labels:
        level_set = collect_levels(convert_to_factor(self.distinct_labels))
        classes = make_classes(level_set, self.X.shape[0], is_checked, self.distinct_labels.dtype)
        return make_labels(classes, positive, baseline)

    def matches_classes(self, labels: Labels) -> bool:
        classes = labels.classes.tolist()
        if self.y.ndim == 2:
            return self.y.shape[1] == len(classes)
        if self.summary.has_fractions:
            return bool(classes == [0, 1])
        return set(self.distinct_labels.tolist()) <= set(classes)

    def make_table(self, labels: Labels, is_ordinal: bool = False) -> ResidentTable:
        summary, vectors, n_classes = self.summary, self.vectors, len(labels.classes)
        weights = 1.0 if summary.label_weights is None else vectors.weights
        block = Block(self.X, self.y, weights, vectors.offset)
        if summary.has_fractions:
            positive_index = Static(labels.positive_index)
            return map_resident_rows(_encode_proportions, block, n_classes, positive_index)
        if self.y.ndim == 2:
            labels = labels._replace(classes=np.arange(n_classes))
        targets = labels.encode(self.distinct_labels, len(self.distinct_labels))
        targets = targets.astype(np.int16) if is_ordinal else targets
        if len(targets) < n_classes or (targets != np.arange(len(targets))).any():
            y: Array = run_compiled(_look_up, targets, vectors.label_ranks)
        else:
            y = vectors.is_max_label if targets.dtype == bool else vectors.label_ranks
        is_present = summary.label_counts > 0
        counts = summary.label_counts[is_present]
        totals = counts if summary.label_weights is None else summary.label_weights[is_present]
        class_weights = np.bincount(targets, totals, n_classes).astype(float)
        n_events = int(counts[targets != 0].sum())
        return ResidentTable(block._replace(y=y), n_events, class_weights, summary.rows)


def read_resident_inputs(
    X: Container,
    y: Container,
    weights: Container,
    offset: Container,
    *,
    allows_fractions: bool = False,
    is_y_matrix: bool = False,
    drops_missing: bool = False,
) -> ResidentInputs | None:
    """Return None unless X and y are on one accelerator, and all the values are valid."""
    if not is_device_resident(X := import_array("X", X)):
        return None
    y, weights, offset = map(import_array, ("y", "weights", "offset"), (y, weights, offset))
    if not is_device_resident(y) or X.ndim != 2 or not math.prod(X.shape):
        return None
    vectors = [vector for vector in (weights, offset) if vector is not None]
    for array in (X, y, *vectors):
        is_local = isinstance(array, jax.Array) and array.devices() == X.devices()
        if not (is_local or type(array) is np.ndarray) or len(X.devices()) > 1:
            return None
        if array.dtype.kind not in "biuf" and not jnp.issubdtype(array.dtype, jnp.floating):
            return None
    if y.dtype.kind not in "biuf" or y.ndim != 1 + is_y_matrix or len(y) != len(X):
        return None
    design = DeviceResidentDense(X)
    if any(vector.shape != (len(X),) for vector in vectors) or (
        drops_missing and not design.is_finite()
    ):
        return None
    summary, on_device = run_compiled(_summarize, X, y, weights, offset)
    if not (summary := to_host(summary)).is_valid or summary.has_fractions > allows_fractions:
        return None
    labels = np.arange(2)
    if not summary.has_fractions:
        bins = summary.min_label + np.flatnonzero(summary.label_counts)
        labels = bins.astype(np.intp if is_y_matrix else y.dtype)
    return ResidentInputs(design, y, labels, summary, on_device)
