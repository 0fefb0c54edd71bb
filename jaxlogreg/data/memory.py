"""Rows in this process's memory, read in place a block at a time on every core."""

import functools
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, cast

import jax
import numpy as np

from jaxlogreg.backends.arrays import Array, Indices, Scalar, Vector, xp
from jaxlogreg.backends.threads import check_cancelled, map_in_threads, map_reduce
from jaxlogreg.data import sampling
from jaxlogreg.data.base import Block, Combine, Rows, RowStatistics, Sample, Source, add
from jaxlogreg.data.fingerprint import choose_fingerprint_rows
from jaxlogreg.data.partition import choose_thread_count, count_logits, partition_rows
from jaxlogreg.errors import make_missing_values_error, make_nonfinite_error
from jaxlogreg.matrices.base import Design, HostDesign, RowCost
from jaxlogreg.matrices.dense import Dense
from jaxlogreg.matrices.device_resident import DeviceResidentDense
from jaxlogreg.matrices.sparse import Sparse

# Statistics are summed over chunks of this fixed size, so they do not depend on the thread count.
_STATISTICS_CHUNK_ROWS = 2**17


class InMemoryRows(Rows):
    n_classes: int
    # The number of fits whose logits a pass computes.
    batch_size: int

    @property
    @abstractmethod
    def _block_count(self) -> int: ...

    @abstractmethod
    def _get_block(self, index: int) -> Block: ...

    @property
    def _logit_count(self) -> int:
        return count_logits(self.n_classes, self.batch_size)

    def reduce[T](self, function: Callable[..., T], *args: object, combine: Combine = add) -> T:
        if (block_count := self._block_count) == 1:
            check_cancelled()
            return function(self._get_block(0), *args)
        result: T = map_reduce(
            lambda index: function(self._get_block(index), *args), range(block_count), combine
        )
        return result

    def map(self, function: Callable[..., Block], *args: object, cache: bool = False) -> Rows:
        if not cache:
            return super().map(function, *args)
        blocks = self.reduce(lambda block: [function(block, *args)])
        # A subset of the rows or columns may be too little work for several blocks.
        if len(blocks) > 1:
            row_count = sum(block.n_rows for block in blocks)
            if choose_thread_count(row_count, blocks[0].X.row_cost, self._logit_count) == 1:
                blocks = [concatenate_blocks(blocks)]
        return CachedBlocks(blocks, self.n_classes, self.batch_size)


@dataclass(frozen=True)
class CachedBlocks(InMemoryRows):
    """Blocks that were computed once."""

    blocks: list[Block]
    n_classes: int = 2
    batch_size: int = 1

    @property
    def _block_count(self) -> int:
        return len(self.blocks)

    def _get_block(self, index: int) -> Block:
        return self.blocks[index]

    def for_batch(self, n_members: int) -> Rows:
        if n_members <= self.batch_size or self.blocks[0].groups is not None:
            return self
        logit_count, n_parts = count_logits(self.n_classes, n_members), len(self.blocks)
        blocks = [
            block.take(rows)
            for block in self.blocks
            for rows in partition_rows(*block.X.shape, block.X.row_cost, logit_count, n_parts)
        ]
        return CachedBlocks(blocks, self.n_classes, n_members)


@dataclass(frozen=True, eq=False)
class Table(InMemoryRows, Source):
    """A user's rows. Only the finiteness of X is unchecked, which a fit's first pass shows."""

    block: Block
    n_classes: int = 2
    # Returns the column names for error messages, if the columns have names.
    names: Callable[[], list[str]] | None = None
    dropped: Indices | None = None
    # X and its copy on each tuple of devices, which `with_weights` tables share.
    uploads: dict[tuple[jax.Device, ...], tuple[HostDesign, Design]] = field(
        default_factory=dict, repr=False
    )
    batch_size: int = 1
    # X as it was given, if the block's is centred within matched groups.
    uncentred: HostDesign | None = field(default=None, repr=False)

    @property
    def stored_block(self) -> Block:
        """All rows, with y, weights and offset wherever they are stored."""
        return self.block

    @property
    def X(self) -> HostDesign:
        return cast(HostDesign, self.stored_block.X)

    @functools.cached_property
    def shape(self) -> tuple[int, int]:
        return self.X.shape

    @functools.cached_property
    def row_cost(self) -> RowCost:
        return self.X.row_cost

    @functools.cached_property
    def _slices(self) -> list[slice]:
        if self.block.groups is not None:
            return [slice(0, self.shape[0])]
        return partition_rows(*self.shape, self.row_cost, self._logit_count)

    @functools.cached_property
    def _views(self) -> list[Block | None]:
        """Slicing holds the GIL, so it is done once. Slicing a device array is a transfer."""
        if not isinstance(self.X.stored()[0], np.ndarray):
            return [None] * len(self._slices)
        return [self.block] if len(self._slices) == 1 else list(map(self.block.take, self._slices))

    @property
    def _block_count(self) -> int:
        return len(self._views)

    def _get_block(self, index: int) -> Block:
        return self._views[index] or self.block.take(self._slices[index])

    def get_all_rows(self) -> Block:
        return self.block

    def take(self, rows: Array) -> "Table":
        return Table(self.block.take(rows), self.n_classes, self.names)

    def with_weights(self, weights: Scalar) -> "Table":
        return replace(self, block=self.block._replace(weights=weights))

    def for_batch(self, n_members: int) -> "Table":
        if n_members == self.batch_size:
            return self
        table = replace(self, batch_size=n_members)
        for name in vars(self).keys() & {"row_stats", "class_weights", "_cumulative_weights"}:
            vars(table)[name] = vars(self)[name]
        return table

    def _sum_chunks[T](self, function: Callable[[Array, Vector], T]) -> T:
        """Return the sum of `function(y, weights)` over chunks of rows."""
        y, weights = self.block.y, self.block.weights
        weights = weights if isinstance(weights, np.ndarray) else self.block.weight_vector
        if len(weights) <= _STATISTICS_CHUNK_ROWS:
            return function(y, weights)

        def compute_chunk(start: int) -> T:
            rows = slice(start, start + _STATISTICS_CHUNK_ROWS)
            return function(y[..., rows], weights[rows])

        starts = range(0, len(weights), _STATISTICS_CHUNK_ROWS)
        return functools.reduce(add, map_in_threads(compute_chunk, starts))

    @functools.cached_property
    def row_stats(self) -> RowStatistics:
        y, row_count = self.block.y, self.shape[0]
        row_stats = RowStatistics(
            n_rows=row_count,
            n_positive_weight=row_count,
            n_events=int(np.count_nonzero(y)),
            total_weight=float(row_count),
            n_weighted=0,
            n_fractional_weights=0,
            n_proportions=row_count * (y.dtype.kind == "f"),
            n_offsets=row_count * (self.block.offset is not None),
        )
        if self.dropped is not None:
            checksum = int(_compute_checksum(self.dropped + 1.0))
            row_stats = row_stats._replace(n_dropped=len(self.dropped), dropped_checksum=checksum)
        if not self.block.has_row_weights:
            return row_stats
        with np.errstate(over="ignore"):
            return row_stats.with_weights(*self._sum_chunks(summarize_weights))

    @functools.cached_property
    def class_weights(self) -> Vector:
        row_stats, is_weighted = self.row_stats, self.block.has_row_weights
        if self.block.y.ndim == 2:
            return np.asarray(self._sum_chunks(lambda y, weights: np.einsum("ki,i->k", y, weights)))
        if row_stats.n_proportions:
            return self._sum_chunks(lambda y, weights: np.array([weights @ (1 - y), weights @ y]))
        if self.n_classes == 2 and not is_weighted:
            return np.array([row_stats.n_rows - row_stats.n_events, row_stats.n_events], float)
        return self._sum_chunks(
            lambda y, weights: np.bincount(y, weights if is_weighted else None, self.n_classes)
        ).astype(float)

    @functools.cached_property
    def _cumulative_weights(self) -> Vector:
        return np.cumsum(self.block.weights)

    def sample_design(self, size: int) -> HostDesign:
        cumulative_weights = self._cumulative_weights if self.block.has_row_weights else None
        return self.X.take(sampling.choose_typical_rows(self.shape[0], cumulative_weights, size))

    def sample(self, size: int) -> Sample:
        rows, factors = sampling.draw_rows(self.block, self.row_stats, self.class_weights, size)
        weights = factors * (self.block.weight_vector[rows] if self.block.has_row_weights else 1)
        sample = SampledRows(self, rows, weights, self.n_classes, self.batch_size)
        return Sample(sample, len(rows), float(np.max(factors)))

    def get_fingerprint_rows(self) -> Block:
        rows = choose_fingerprint_rows(self.shape[0])
        is_complete = len(rows) == self.shape[0] and type(self.block.X) is Dense
        return self.block if is_complete else self.block.take(rows)

    def require_finite(self) -> None:
        def find_nonfinite_entries(block: Block) -> list[tuple[int, int, float]]:
            entry = cast(HostDesign, block.X).find_nonfinite_entry()
            return [(block.first_row + entry[0], *entry[1:])] if entry else []

        def count_missing_values(block: Block) -> Array:
            return block.X.apply(np.isnan).rmatvec(np.ones(block.n_rows))

        if isinstance(self.X, DeviceResidentDense) and self.X.is_finite():
            return
        if entries := self.reduce(find_nonfinite_entries):
            row, column, value = entries[0]
            names = self.names() if self.names else None
            if names and np.isnan(value):
                counts = map(int, self.reduce(count_missing_values))
                raise make_missing_values_error(dict(zip(names, counts, strict=True)))
            row = int(self.to_input_indices(np.array([row]))[0])
            raise make_nonfinite_error("X", value, row, names[column] if names else column)


@dataclass(frozen=True, eq=False)
class SampledRows(InMemoryRows):
    """Rows of a table with new weights, gathered when they are read."""

    table: Table
    rows: Indices
    weights: Vector | float
    n_classes: int
    batch_size: int = 1

    @functools.cached_property
    def _slices(self) -> list[slice]:
        table = self.table
        return partition_rows(len(self.rows), table.shape[1], table.row_cost, self._logit_count)

    @property
    def _block_count(self) -> int:
        return len(self._slices)

    def _gather(self, rows: slice) -> Block:
        weights = self.weights[..., rows] if isinstance(self.weights, np.ndarray) else self.weights
        return self.table.block.take(self.rows[rows])._replace(weights=weights)

    def _get_block(self, index: int) -> Block:
        return self._gather(self._slices[index])

    def for_batch(self, n_members: int) -> Rows:
        return replace(self, batch_size=n_members)

    def get_all_rows(self) -> Block:
        return self._gather(slice(None))


def summarize_weights(y: Array, weights: Array) -> tuple[Any, ...]:
    """Return the arguments of `RowStatistics.with_weights`, on either backend."""
    return (
        xp.count_nonzero(weights > 0),
        weights.sum(),
        xp.count_nonzero(weights != xp.rint(weights)),
        _compute_checksum(weights),
        _count_fractional_events(y, weights),
    )


def _count_fractional_events(y: Array, weights: Array) -> Array:
    """The tolerance allows for proportions that were rounded to float32 or to a few digits."""
    if y.dtype.kind != "f":
        return 0
    events = y.reshape(-1, len(weights)) * weights[None]
    tolerances = xp.clip(1e-6 * weights[None], 1e-3, 0.05)
    return xp.count_nonzero(abs(events - xp.rint(events)) > tolerances)


def _compute_checksum(values: Array) -> Array:
    """Return a checksum that is independent of the order, and additive over disjoint parts."""
    high_bits = values.view(np.uint64) >> np.uint64(32)
    squares, modulus = high_bits * high_bits, np.uint64(1_000_003)
    # NumPy vectorises division by a constant, but not the remainder.
    return (squares - squares // modulus * modulus).sum()


def vstack_designs(designs: Sequence[Design]) -> HostDesign:
    """Return a copy of the rows of all `designs`. Dense and sparse ones give a sparse one."""
    if len({type(X) for X in designs}) > 1:
        from scipy.sparse import csr_array

        designs = [
            X if isinstance(X, Sparse) else Sparse(csr_array(np.asarray(X.to_dense(), float)))
            for X in designs
        ]
    first, *others = cast(Sequence[HostDesign], designs)
    return first.vstack(others)


def concatenate_blocks(blocks: Sequence[Block]) -> Block:
    """Return a copy of the rows of all `blocks`."""
    weights, offset = blocks[0].weights, None
    if any(block.has_row_weights for block in blocks):
        parts = [
            block.weights if block.has_row_weights else block.weight_vector for block in blocks
        ]
        weights = np.concatenate(parts, -1)
    if any(block.offset is not None for block in blocks):
        parts = [
            np.zeros(block.n_rows) if block.offset is None else block.offset for block in blocks
        ]
        offset = np.concatenate(parts, -1)
    X = vstack_designs([block.X for block in blocks])
    y = np.concatenate([block.y for block in blocks], -1)
    return Block(X, y, weights, offset, blocks[0].first_row)
