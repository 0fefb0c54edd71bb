"""A user's X, y, weights and offset that are all on one device, and stay there."""

import functools
from collections.abc import Callable
from typing import NamedTuple, cast

import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from jaxlogreg.backends.arrays import Array, Scalar, Vector
from jaxlogreg.backends.compilation import Static, run_compiled, to_host
from jaxlogreg.data.base import Block, RowStatistics
from jaxlogreg.data.fingerprint import choose_fingerprint_rows
from jaxlogreg.data.memory import Table, summarize_weights
from jaxlogreg.data.sampling import choose_typical_rows
from jaxlogreg.matrices.dense import Dense
from jaxlogreg.matrices.device import DeviceDense
from jaxlogreg.matrices.device_resident import DeviceResidentDense, widen_short_floats

# The rows that come to the host with the summary. They serve the scaling and the checks of a fit.
SUMMARY_ROWS = 31

# The result of `summarize_weights`.
type _WeightStats = tuple[int, float, int, int, int]


class RowSummary(NamedTuple):
    """What a fit needs of the weights, the offset and X. Its size is independent of the rows."""

    # None if the rows have no weights.
    weight_stats: _WeightStats | None
    weighted_offset_sum: Scalar
    typical_rows: Array


def summarize_rows(X: Array, y: Array, weights: Scalar, offset: Array | None) -> RowSummary:
    """Return the summary of traced arrays."""
    return RowSummary(
        cast(_WeightStats, summarize_weights(y, weights)) if np.ndim(weights) else None,
        0.0 if offset is None else (weights * offset).sum(),
        take_typical_rows(X, weights, Static(SUMMARY_ROWS)),
    )


def take_typical_rows(X: Array, weights: Scalar, size: Static) -> Array:
    """Return `Table.sample_design` of traced arrays."""
    cumulative_weights = jnp.cumsum(weights) if np.ndim(weights) else None
    return widen_short_floats(X[choose_typical_rows(len(X), cumulative_weights, size.value)])


def _take_rows(block: Block, rows: Array) -> Block:
    block = block.take(rows)
    return block._replace(X=block.X.apply(widen_short_floats))


class ResidentTable(Table):
    """`block`, for a pass on the host, fetches y, weights and offset when it is first read."""

    _stored_block: Block
    _typical_rows: Dense

    def __init__(
        self, block: Block, n_events: int, class_weights: Vector, summary: RowSummary
    ) -> None:
        n_rows = block.n_rows
        n_proportions = n_rows * (block.y.dtype.kind == "f")
        n_offsets = n_rows * (block.offset is not None)
        row_stats = RowStatistics(
            n_rows, n_rows, n_events, float(n_rows), 0, 0, n_proportions, n_offsets
        )
        if summary.weight_stats is not None:
            row_stats = row_stats.with_weights(*summary.weight_stats)
        # The fields are frozen, and the statistics replace cached properties.
        vars(self).update(
            n_classes=len(class_weights),
            uploads={},
            row_stats=row_stats,
            class_weights=class_weights,
            weighted_offset_sum=float(summary.weighted_offset_sum),
            _stored_block=block,
            _typical_rows=Dense(np.asarray(summary.typical_rows)),
        )

    @property
    def stored_block(self) -> Block:
        return self._stored_block

    @functools.cached_property
    def block(self) -> Block:
        return Block(self.X, *to_host(self._stored_block[1:4]))

    def _get_host_table(self) -> Table:
        return Table(self.block, self.n_classes, uploads=self.uploads)

    def with_weights(self, weights: Scalar) -> Table:
        return self._get_host_table().with_weights(weights)

    def for_batch(self, n_members: int) -> Table:
        return self._get_host_table().for_batch(n_members)

    def sample_design(self, size: int) -> Dense:
        if size <= SUMMARY_ROWS:
            return self._typical_rows.take(
                choose_typical_rows(self._typical_rows.shape[0], None, size)
            )
        X, weights = cast(DeviceResidentDense, self.X).values, self._stored_block.weights
        return Dense(np.asarray(to_host(run_compiled(take_typical_rows, X, weights, Static(size)))))

    def get_fingerprint_rows(self) -> Block:
        block = self._stored_block._replace(X=self.X.for_device())
        block = to_host(run_compiled(_take_rows, block, choose_fingerprint_rows(self.shape[0])))
        return block._replace(X=Dense(np.asarray(cast(DeviceDense, block.X).array)), first_row=0)


def _map_and_summarize(
    function: Callable[..., Block], block: Block, n_classes: Static, *args: object
) -> tuple[tuple[Array, Scalar], tuple[Array, Array, RowSummary]]:
    X, y, weights, offset, *_ = function(block, *args)
    class_weights: Array
    if y.ndim == 1 and n_classes.value > 2:
        class_weights = jnp.zeros(n_classes.value).at[y.astype(np.int32)].add(weights)
    else:
        shares = y if y.ndim == 2 else jnp.stack([1 - y.astype(float), y.astype(float)])
        class_weights = (shares * jnp.reshape(weights, (1, -1))).sum(1)
    summary = summarize_rows(cast(DeviceDense, X).values, y, weights, offset)
    return (y, weights), (jnp.count_nonzero(y), class_weights, summary)


def map_resident_rows(
    function: Callable[..., Block], block: Block, n_classes: int, *args: object
) -> ResidentTable:
    """Return the table of `function(block, *args)`, which may change y and the weights."""
    traceable = block._replace(X=cast(DeviceResidentDense, block.X).for_device())
    (y, weights), totals = run_compiled(
        _map_and_summarize, Partial(function), traceable, Static(n_classes), *args
    )
    n_events, class_weights, summary = to_host(totals)
    block = block._replace(y=y, weights=weights if np.ndim(weights) else 1.0)
    return ResidentTable(block, int(n_events), class_weights, summary)
