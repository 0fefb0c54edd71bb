"""Rows that are distributed over processes, after `jax.distributed.initialize`."""

__lazy_modules__ = ["jaxlogreg.data.messages"]

import functools
from collections.abc import Callable
from dataclasses import dataclass

import jax
import numpy as np

from jaxlogreg.backends.arrays import Vector, is_traced
from jaxlogreg.backends.jax_private import wait_at_barrier
from jaxlogreg.data.base import Block, Combine, Rows, RowStatistics, Sample, Source, add
from jaxlogreg.data.memory import vstack_designs
from jaxlogreg.data.messages import decode_message, encode_message
from jaxlogreg.matrices.base import HostDesign

_FIRST_BARRIER_TIMEOUT_SECONDS = 24 * 60 * 60


def all_gather[T](function: Callable[[], T]) -> list[T]:
    """Return the result of `function` in each process. If it raises in one, this raises in all."""
    local_error = None
    try:
        message = encode_message([function(), None])
    except Exception as error:
        local_error, message = error, encode_message([None, f"{type(error).__name__}: {error}"])
    outcomes = [decode_message(received) for received in _exchange_messages(message)]
    if local_error is not None:
        raise local_error
    for process_index, (_, error_message) in enumerate(outcomes):
        if error_message is not None:
            raise ValueError(f"Process {process_index} failed with {error_message}")
    return [result for result, _ in outcomes]


@functools.cache
def _wait_for_all_processes() -> None:
    """Gloo's first collective times out after 30 s, and one process may read for far longer."""
    wait_at_barrier("jaxlogreg", _FIRST_BARRIER_TIMEOUT_SECONDS)


def _exchange_messages(message: bytes) -> list[bytes]:
    from jax.experimental.multihost_utils import process_allgather

    _wait_for_all_processes()
    with jax.default_device(None), jax.disable_jit(False):
        max_length = int(process_allgather(np.int32(len(message))).max())
        # Each length is compiled, so it is padded to a power of 4.
        padded = message.ljust(4 ** ((max_length.bit_length() + 1) // 2), b"\0")
        return [row.tobytes() for row in process_allgather(np.frombuffer(padded, np.uint8))]


def run_collectively[T](
    function: Callable[[], T], describe: Callable[[T], object] = lambda _: None
) -> T:
    """Return the local result of `function`, once all processes have equal descriptions of one."""
    results: list[T] = []

    def run_and_describe() -> object:
        results.append(function())
        return describe(results[0])

    first, *others = all_gather(run_and_describe)
    for process_index, other in enumerate(others, 1):
        if other != first:
            raise ValueError(f"Process 0 has {first}, but process {process_index} has {other}")
    return results[0]


@dataclass(frozen=True, eq=False)
class DistributedRows(Rows):
    """Only a pass's results leave a process. All must make the same calls, in the same order."""

    local: Rows

    def reduce[T](self, function: Callable[..., T], *args: object, combine: Combine = add) -> T:
        if is_traced(args):
            raise ValueError("this solver traces the cost, so it cannot run with distributed=True")
        terms = all_gather(lambda: self.local.reduce(function, *args, combine=combine))
        return functools.reduce(combine, terms)

    def map(self, function: Callable[..., Block], *args: object, cache: bool = False) -> Rows:
        return DistributedRows(self.local.map(function, *args, cache=cache))

    def for_batch(self, n_members: int) -> Rows:
        return DistributedRows(self.local.for_batch(n_members))


class DistributedSource(DistributedRows, Source):
    local: Source

    @property
    def n_classes(self) -> int:  # type: ignore[override]
        return self.local.n_classes

    @functools.cached_property
    def row_stats(self) -> RowStatistics:
        return functools.reduce(add, all_gather(lambda: self.local.row_stats))

    @functools.cached_property
    def class_weights(self) -> Vector:
        return np.sum(all_gather(lambda: self.local.class_weights), axis=0)

    def _get_local_size(self, size: int) -> int:
        """Return this process's part of a sample of `size` rows: 0 if its rows have no weight."""
        total_count = self.row_stats.n_positive_weight
        local_count = self.local.row_stats.n_positive_weight
        return local_count and 1 + int(size * local_count / total_count)

    def sample_design(self, size: int) -> HostDesign:
        local_size = self._get_local_size(size)
        parts = all_gather(lambda: [self.local.sample_design(local_size)] if local_size else [])
        return vstack_designs([X for part in parts for X in part])

    def sample(self, size: int) -> Sample:
        local_size = self._get_local_size(size)
        sample = run_collectively(
            lambda: self.local.sample(local_size) if local_size else Sample(self.local, 0, 1)
        )
        sizes, multiplicities = zip(*all_gather(lambda: sample[1:]), strict=True)
        return Sample(DistributedRows(sample.rows), sum(sizes), max(multiplicities))

    def all_gather[T](self, function: Callable[[], T]) -> list[T]:
        return all_gather(function)

    def get_fingerprint_rows(self) -> Block:
        return self.local.get_fingerprint_rows()

    def require_finite(self) -> None:
        all_gather(self.local.require_finite)
