"""Rows that are read a batch at a time, while other threads compute on earlier ones."""

import array
import copy
import functools
import itertools
import zlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple, Protocol

import numpy as np

from jaxlogreg.backends.arrays import Indices, Vector, is_traced
from jaxlogreg.backends.threads import map_overlapped
from jaxlogreg.data.base import Block, Combine, RowStatistics, Sample, Source, add
from jaxlogreg.data.fingerprint import choose_fingerprint_rows
from jaxlogreg.data.memory import Table, concatenate_blocks
from jaxlogreg.data.partition import choose_block_size, count_logits
from jaxlogreg.data.sampling import compute_inclusion_probabilities
from jaxlogreg.matrices.base import HostDesign

# The size of the retained sample: in rows for each parameter, and its limits in entries.
_SAMPLE_ROWS_PER_PARAMETER, _MIN_SAMPLE_ENTRIES, _MAX_SAMPLE_ENTRIES = 500, 2**21, 2**25
# The rows that are retained when no sample is needed.
_MIN_RETAINED_ROWS = 256
_MAX_UNMERGED_BLOCKS = 256


class BatchReader(Protocol):
    # Whether the batches come from user code, which may reuse or alter its arrays.
    may_change: bool

    def map_batches[T](self, function: Callable[..., T], /) -> Iterator[T]:
        """Read the stream once, and yield `function(*batch)` for each batch that has rows."""


class _Summary(NamedTuple):
    row_stats: RowStatistics
    class_weights: Vector
    sample: Table
    multiplicity: float
    dropped: Indices | None
    fingerprint_blocks: list[Block]


class StreamedSource(Source):
    """One pass computes the totals, and retains a sample of bounded size.

    Args:
        read: converts a batch to a table.
        expected: the row statistics and the class weights. Without them no sample is drawn.
    """

    def __init__(
        self,
        reader: BatchReader,
        read: Callable[..., Table],
        n_classes: int,
        expected: tuple[RowStatistics, Vector] | None,
    ) -> None:
        self._reader, self._read, self._expected = reader, read, expected
        self._checksums = array.array("L") if reader.may_change else None
        self.n_classes, self._batch_size = n_classes, 1

    def _iter_tables(self) -> Iterator[Table]:
        """Yield the batches. The indices of their dropped rows count from the stream's start."""
        batch_indices, n_read = itertools.count(), 0

        def read_and_verify(*batch: object) -> Table:
            table, index, checksums = self._read(*batch), next(batch_indices), self._checksums
            if checksums is not None and index == len(checksums):
                checksums.append(_compute_checksum(table))
            elif checksums is not None and checksums[index] != _compute_checksum(table):
                raise ValueError("its values changed between passes")
            return table

        for table in self._reader.map_batches(read_and_verify):
            yield table if table.dropped is None else replace(table, dropped=n_read + table.dropped)
            n_read += table.shape[0] + (0 if table.dropped is None else len(table.dropped))

    def _iter_blocks(self) -> Iterator[Block]:
        """Yield blocks of the size for a pass. Arrays that user code may reuse are copied."""
        pending: list[Block] = []
        n_read = n_pending = 0
        logit_count = count_logits(self.n_classes, self._batch_size)
        for table in self._iter_tables():
            size, start = choose_block_size(table.shape[1], table.row_cost, logit_count), 0
            while start < table.shape[0]:
                part = table.block.take(slice(start, start + max(size - n_pending, 1)))
                part = part._replace(first_row=n_read)
                pending.append(concatenate_blocks([part]) if self._reader.may_change else part)
                start, n_read, n_pending = (n + part.n_rows for n in (start, n_read, n_pending))
                if 2 * n_pending >= size:
                    yield pending[0] if len(pending) == 1 else concatenate_blocks(pending)
                    pending, n_pending = [], 0
        if pending:
            yield concatenate_blocks(pending)

    def reduce[T](self, function: Callable[..., T], *args: object, combine: Combine = add) -> T:
        if is_traced(args):
            raise ValueError(
                'this solver calls the cost in a lax loop, so it needs X in memory. Use "lbfgs".'
            )
        terms = map_overlapped(lambda block: function(block, *args), self._iter_blocks())
        return functools.reduce(combine, terms)

    def for_batch(self, n_members: int) -> "StreamedSource":
        source = copy.copy(self)
        source._batch_size, source._summary = n_members, self._summary
        return source

    def require_finite(self) -> None:
        def check_batch(*batch: object) -> None:
            if (table := self._read(*batch)).shape[0]:
                table.require_finite()

        for _ in self._reader.map_batches(check_batch):
            pass

    def _draw_rows(
        self, table: Table, rng: np.random.Generator, n_retained: int
    ) -> tuple[Indices, Vector]:
        """Return the rows of a batch to retain, and their inclusion probabilities."""
        if self._expected is None or not self._expected[0].n_positive_weight:
            rows = np.flatnonzero(table.block.has_positive_weight)
            rows = rows[: max(_MIN_RETAINED_ROWS - n_retained, 0)]
            return rows, np.ones(len(rows))
        n_params = (table.shape[1] + 1) * (self.n_classes - 1)
        entry_count = table.row_cost.entry_count + 1
        size = max(_SAMPLE_ROWS_PER_PARAMETER * n_params, _MIN_SAMPLE_ENTRIES / entry_count)
        size = int(min(size, _MAX_SAMPLE_ENTRIES / entry_count))
        probabilities = compute_inclusion_probabilities(table.block, *self._expected, size)
        rows = np.flatnonzero(rng.random(table.shape[0]) < probabilities)
        return rows, probabilities[rows]

    @functools.cached_property
    def _summary(self) -> _Summary:
        row_stats, class_weights, multiplicity = None, np.zeros(self.n_classes), 1.0
        rng, retained, n_retained = np.random.default_rng(0), list[Block](), 0
        dropped, fingerprint_blocks = list[Indices](), list[Block]()
        pending = choose_fingerprint_rows(self._expected[0].n_rows if self._expected else 0)
        for table in self._iter_tables():
            if count := pending.searchsorted(table.shape[0]):
                fingerprint_blocks.append(table.block.take(pending[:count]))
            pending = pending[count:] - table.shape[0]
            row_stats = table.row_stats if row_stats is None else row_stats + table.row_stats
            dropped += [] if table.dropped is None else [table.dropped]
            if not table.shape[0]:
                continue
            class_weights += table.class_weights
            block, (rows, probabilities) = table.block, self._draw_rows(table, rng, n_retained)
            if len(rows):
                weights = block.weight_vector[rows] / probabilities
                retained.append(block.take(rows)._replace(weights=weights))
                multiplicity = max(multiplicity, 1 / probabilities.min())
                n_retained += len(rows)
            if len(retained) > _MAX_UNMERGED_BLOCKS:
                retained = [concatenate_blocks(retained)]
        if row_stats is None or not row_stats.n_rows:
            raise ValueError("every row has a missing value" if dropped else "X has no rows")
        # In a process whose rows all have weight 0, any row gives the shape of X.
        sample = Table(concatenate_blocks(retained or [block.take(np.arange(1))]), self.n_classes)
        all_dropped = np.concatenate(dropped) if dropped else None
        return _Summary(
            row_stats, class_weights, sample, multiplicity, all_dropped, fingerprint_blocks
        )

    @property
    def dropped(self) -> Indices | None:  # type: ignore[override]
        return self._summary.dropped

    @property
    def row_stats(self) -> RowStatistics:
        return self._summary.row_stats

    @property
    def class_weights(self) -> Vector:
        return self._summary.class_weights

    def get_fingerprint_rows(self) -> Block:
        return concatenate_blocks(self._summary.fingerprint_blocks)

    def sample_design(self, size: int) -> HostDesign:
        return self._summary.sample.sample_design(size)

    def sample(self, size: int) -> Sample:
        retained, multiplicity = self._summary.sample, self._summary.multiplicity
        if size >= 0.8 * retained.shape[0]:
            return Sample(retained, retained.shape[0], multiplicity)
        subsample = retained.sample(size)
        return subsample._replace(multiplicity=multiplicity * subsample.multiplicity)


def _compute_checksum(table: Table) -> int:
    """A CRC of X would take longer than the pass, so it covers a sum and every 64th row."""
    parts: list[object] = [table.block.y, table.block.weights, table.block.offset]
    for stored in table.X.stored():
        bits = np.asarray(stored).view(f"u{stored.dtype.itemsize}")
        parts += [bits[::64], bits.sum(dtype=np.uint64)]
    checksum = 0
    for part in parts:
        if part is not None:
            checksum = zlib.crc32(np.ascontiguousarray(part).data, checksum)
    return checksum
