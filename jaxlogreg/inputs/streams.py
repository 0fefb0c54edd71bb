"""Batches from a user's function or from a memory-mapped file."""

import array
import mmap
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np

from jaxlogreg.errors import StreamError
from jaxlogreg.inputs.columns import Values, take_rows
from jaxlogreg.inputs.containers import Container
from jaxlogreg.inputs.frames import as_columns, is_frame
from jaxlogreg.inputs.validation import require_aligned
from jaxlogreg.inputs.vectors import read_vector

# A memory-mapped file is streamed from this size on. A smaller one is used like any array.
_LARGE_MAP_BYTES = 2**26
_MAPPED_BATCH_ENTRIES = 2**20
_END_OF_STREAM = object()


class Batch(NamedTuple):
    """Rows as a user passed them. Beside a table, a column's name may stand for a vector."""

    X: Container
    y: Container = None
    weights: Container = None
    offset: Container = None


@dataclass(frozen=True)
class Stream:
    """Data that is read a batch at a time, in place of X and y.

    Each call of `make_batches` must yield the same batches, of any sizes, in the same order. A
    batch is a tuple `(X, y[, weights[, offset]])`, or a table whose columns a formula or arguments
    beside the stream name. The function may reuse its arrays from one batch to the next.

    >>> import jaxlogreg as jlr
    >>> X, y, _ = jlr.datasets.two_bands(1000)
    >>> stream = jlr.Stream(lambda: ((X[i : i + 300], y[i : i + 300]) for i in (0, 300, 600)))
    >>> jlr.evaluate(jlr.fit(stream), stream).n
    900
    """

    make_batches: Callable[[], Iterable[Container]]

    def __post_init__(self) -> None:
        if not callable(self.make_batches):
            raise TypeError(
                "make_batches must be a function that restarts the batches, since a fit reads them "
                f"several times, not {type(self.make_batches).__name__}"
            )


def is_large_map(X: object) -> bool:
    return isinstance(X, np.memmap) and X.ndim == 2 and X.nbytes >= _LARGE_MAP_BYTES


def is_streamed(X: object) -> bool:
    return type(X) is not np.ndarray and (isinstance(X, Stream) or is_large_map(X))


def _stream_memory_map(batch: Batch) -> Stream:
    X, row_count = batch.X, len(batch.X)
    require_aligned(y=batch.y, weights=batch.weights, offset=batch.offset)

    def read_argument(role: str, argument: Container) -> Values | None:
        if argument is None and role != "y":
            return None
        is_scalar = role == "offset" and np.isscalar(argument)
        return read_vector(
            role, np.broadcast_to(argument, row_count) if is_scalar else argument, row_count
        )

    vectors = list(map(read_argument, Batch._fields[1:], batch[1:]))
    batch_size = 1 + _MAPPED_BATCH_ENTRIES // max(X.shape[1], 1)

    def make_batches() -> Iterator[Container]:
        for start in range(0, row_count, batch_size):
            rows = slice(start, start + batch_size)
            yield tuple(None if each is None else take_rows(each, rows) for each in (X, *vectors))
            for argument in batch:
                _release_pages(argument)

    return Stream(make_batches)


def _release_pages(values: object) -> None:
    """Unmap the pages that were read, unless they are copy-on-write and may hold changes."""
    if isinstance(values, np.memmap) and values.mode != "c" and hasattr(mmap, "MADV_DONTNEED"):
        while isinstance(values, np.ndarray):
            values = values.base
        # An unpickled memmap has no file behind it.
        if isinstance(values, mmap.mmap):
            values.madvise(mmap.MADV_DONTNEED)


class Reader:
    """Iterates over a stream any number of times, and adds the batch's index to any error.

    `column_names` are the names of y, the weights and the offset in batches that have none.
    """

    def __init__(
        self,
        stream: Stream,
        column_names: tuple[str | None, ...] = (None, None, None),
        may_change: bool = True,
    ) -> None:
        self._stream, self._column_names, self.may_change = stream, column_names, may_change
        # The user's code must not run under the settings of a fit.
        self._is_x64_enabled, self._numpy_errors = jax.enable_x64.value, np.geterr()
        self._batch_sizes: array.array[int] | None = None

    def map_batches[T](self, function: Callable[..., T]) -> Iterator[T]:
        """Yield `function(X, y, weights, offset)` for each batch that has rows."""
        batch_sizes, row_count, items = array.array("q"), 0, self._generate_items()
        while True:
            try:
                with jax.enable_x64(self._is_x64_enabled), np.errstate(**self._numpy_errors):
                    item = next(items, _END_OF_STREAM)
                if item is _END_OF_STREAM:
                    break
                batch_size = _count_batch_rows(batch := self._make_batch(item))
                self._require_same_size(len(batch_sizes), batch_size)
                results = [function(*batch)] if batch_size else []
            except Exception as error:
                raise StreamError(len(batch_sizes), row_count, error) from error
            batch_sizes.append(batch_size)
            row_count += batch_size
            yield from results
        if self._batch_sizes is not None and len(batch_sizes) < len(self._batch_sizes):
            reason = "the stream ends here, but was longer before; make_batches must restart it"
            raise StreamError(len(batch_sizes), row_count, ValueError(reason))
        if row_count == 0:
            raise StreamError(len(batch_sizes), 0, ValueError("the stream is empty"))
        self._batch_sizes = batch_sizes

    def visit_batches(self, function: Callable[[Batch], object]) -> None:
        for _ in self.map_batches(lambda *batch: function(Batch(*batch))):
            pass

    def _generate_items(self) -> Iterator[object]:
        yield from self._stream.make_batches()

    def _make_batch(self, item: Container) -> Batch:
        if is_frame(item):
            return Batch(item, *self._column_names)
        if not (isinstance(item, tuple | list) and 1 <= len(item) <= 4):
            raise TypeError("a batch must be a tuple of (X, y[, weights[, offset]]), or a table")
        X, *vectors = Batch(*item)
        for index, name in enumerate(self._column_names):
            if name is not None:
                if not (isinstance(vectors[index], str | None) and vectors[index] in (None, name)):
                    role = Batch._fields[1 + index]
                    raise TypeError(f"{role}={name!r} was passed, but the batch has its own {role}")
                vectors[index] = name
        return Batch(X, *vectors)

    def _require_same_size(self, index: int, batch_size: int) -> None:
        if self._batch_sizes is not None:
            expected = self._batch_sizes[index] if index < len(self._batch_sizes) else 0
            if batch_size != expected:
                raise ValueError(
                    f"it changed between passes, from {expected:,} rows to {batch_size:,}"
                )


def _count_batch_rows(batch: Batch) -> int:
    if hasattr(batch.X, "shape"):
        return int(batch.X.shape[0])
    return len(as_columns(batch.X) if is_frame(batch.X) else batch.X)


def open_stream(stream: Stream, y: Container, weights: Container, offset: Container) -> Reader:
    if not all(isinstance(name, str | None) for name in (y, weights, offset)):
        raise TypeError(
            "a Stream's batches hold y, weights and offset, so pass none beside it but column names"
        )
    return Reader(stream, (y, weights, offset))


def open_reader(batch: Batch) -> Reader | None:
    """Return a reader if X is a `Stream` or a large memory-mapped file."""
    if isinstance(batch.X, Stream):
        return open_stream(*batch)
    return Reader(_stream_memory_map(batch), may_change=False) if is_large_map(batch.X) else None
