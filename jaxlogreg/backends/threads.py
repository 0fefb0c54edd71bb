"""Worker threads that each process whole blocks of rows, with BLAS limited to one thread."""

import collections
import contextlib
import functools
import itertools
import operator
import os
import queue
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, cast

import numpy as np
import threadpoolctl


def _count_usable_cores() -> int:
    """Return the size of the CPU affinity mask, at most `OMP_NUM_THREADS`."""
    n_cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limit = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(n_cores or 1, int(limit)) if limit.isdecimal() and int(limit) else n_cores or 1


N_THREADS = _count_usable_cores()


class _BlasLimit:
    """Limits `libraries` to one thread from the first entry to the last exit.

    BLAS threads would compete with the workers for the cores, and spin for 25 ms after each call.
    """

    def __init__(self, libraries: list[threadpoolctl.LibController]) -> None:
        self._libraries = libraries
        self._lock, self._depth = threading.Lock(), 0
        self._user_limits: list[int] = []
        # The first thread that sets an OpenBLAS limit becomes the only one that can, until it exits
        # its outermost limiter. This limiter changes no limit, and so only releases that control.
        self._ownership = _get_blas_controller().select(user_api=[]).limit()

    def get_user_limit(self) -> int:
        """Return the smallest thread count that the libraries have outside this context."""
        with self._lock:
            limits = self._user_limits if self._depth else self._read_limits()
        return min(limits, default=N_THREADS)

    def _read_limits(self) -> list[int]:
        return [library.get_num_threads() or 1 for library in self._libraries]

    def _write_limits(self, is_serial: bool) -> None:
        with self._ownership:
            for library, limit in zip(self._libraries, self._user_limits, strict=True):
                if limit > 1:
                    library.set_num_threads(1 if is_serial else limit)

    def __enter__(self) -> None:
        with self._lock:
            if not self._depth and self._libraries:
                self._user_limits = self._read_limits()
                self._write_limits(is_serial=True)
            self._depth += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._depth -= 1
            if not self._depth and self._libraries:
                self._write_limits(is_serial=False)


@functools.cache
def _get_blas_controller() -> threadpoolctl.ThreadpoolController:
    return threadpoolctl.ThreadpoolController().select(user_api="blas")


class _BlasLimits(threading.local):
    """A limit for the libraries whose thread count is per process, and one for the others."""

    _lock = threading.Lock()
    _process_limit: _BlasLimit | None = None

    def __init__(self) -> None:
        per_thread: list[threadpoolctl.LibController] = []
        per_process: list[threadpoolctl.LibController] = []
        for library in _get_blas_controller().lib_controllers:
            layer = getattr(library, "threading_layer", None)
            if library.internal_api == "mkl" or layer == "openmp":
                per_thread.append(library)
            elif layer != "disabled":
                per_process.append(library)
        with self._lock:
            self.per_process = self._process_limit or _BlasLimit(per_process)
            _BlasLimits._process_limit = self.per_process
        self.per_thread = _BlasLimit(per_thread)


# Finding the libraries takes milliseconds, which a program that fits nothing does not spend.
_get_blas_limits = functools.cache(_BlasLimits)


@functools.cache
def _raise_mmap_threshold() -> None:
    """Keep glibc from unmapping a block's temporaries, which would page-fault in every block.

    Its threshold rises to the largest freed allocation, up to 32 MB. No page of this is touched.
    """
    np.empty(2**25 - 2**13, np.uint8)


@contextlib.contextmanager
def host_compute_context() -> Iterator[None]:
    """Limit BLAS to one thread, and treat infinities and NaNs as values, as jit does."""
    _raise_mmap_threshold()
    limits = _get_blas_limits()
    with limits.per_process, limits.per_thread, np.errstate(all="ignore"):
        yield


class _Cancelled(BaseException):
    """Unwinds a worker whose result the caller no longer needs."""


class _Region:
    """One parallel call. As a context, it cancels and joins the tasks that are still pending."""

    def __init__(self) -> None:
        self.is_cancelled = False
        self.pending: set[_Task[Any]] = set()

    def __enter__(self) -> "_Region":
        return self

    def __exit__(self, *_: object) -> None:
        self.is_cancelled = True
        while self.pending:
            for task in self.pending.copy():
                task.run()

    def run[T](self, function: Callable[[], T]) -> T:
        token = _current_region.set(self)
        try:
            check_cancelled()
            with host_compute_context():
                return function()
        finally:
            _current_region.reset(token)


_current_region = ContextVar[_Region | None]("region", default=None)


def check_cancelled() -> None:
    """Stop this worker if its caller has raised, as it does on Ctrl-C."""
    if (region := _current_region.get()) is not None and region.is_cancelled:
        raise _Cancelled


class _Task[T]:
    """A call for the worker pool, which holds the GIL for less time than a Future does."""

    def __init__(self, region: _Region, function: Callable[[], T]) -> None:
        self._region, self._unclaimed = region, [function]
        self._error: BaseException | None = None
        self._running = threading.Lock()
        region.pending.add(self)
        _get_pool().submit(self.run)

    def run(self) -> None:
        """Run the function, or wait for the thread that is running it."""
        with self._running:
            try:
                if self._unclaimed:
                    self._result = self._region.run(self._unclaimed.pop())
            except BaseException as error:
                self._error = error
            finally:
                self._region.pending.discard(self)

    def get_result(self) -> T:
        """Return the result. A task that no worker has started runs here, so none can deadlock."""
        self.run()
        if self._error is not None:
            raise self._error
        return self._result


class _Pool:
    def __init__(self) -> None:
        self._tasks = queue.SimpleQueue[Callable[[], None]]()
        self._n_workers = 0

    def submit(self, task: Callable[[], None]) -> None:
        self._tasks.put(task)
        if self._n_workers < N_THREADS:
            self._n_workers += 1
            threading.Thread(target=self._run_tasks, name="jaxlogreg", daemon=True).start()

    def _run_tasks(self) -> None:
        while True:
            self._tasks.get()()


_get_pool = functools.cache(_Pool)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_get_pool.cache_clear)


def get_free_thread_count() -> int:
    """Return the threads that a parallel call may use: 1 in a worker, at most the BLAS limit."""
    if _current_region.get() is not None:
        return 1
    limits = _get_blas_limits()
    return min(N_THREADS, limits.per_process.get_user_limit(), limits.per_thread.get_user_limit())


def _iterate_until_cancelled[Item](items: Iterable[Item]) -> Iterator[Item]:
    for item in items:
        check_cancelled()
        yield item


def map_overlapped[Item, T](function: Callable[[Item], T], items: Iterable[Item]) -> Iterator[T]:
    """Like `map`, but this thread produces the next item while workers process earlier ones."""
    if (n_threads := get_free_thread_count()) == 1:
        yield from map(function, _iterate_until_cancelled(items))
        return
    tasks = collections.deque[_Task[T]]()
    with _Region() as region:
        for item in items:
            tasks.append(_Task(region, functools.partial(function, item)))
            if len(tasks) >= n_threads + (n_threads == N_THREADS):
                yield tasks.popleft().get_result()
        yield from (task.get_result() for task in tasks)


def map_reduce[Item, T](
    function: Callable[[Item], T], items: Sequence[Item], combine: Callable[[T, T], T]
) -> T:
    """Return `function` of all `items`, combined in order, with a chunk of items in each thread.

    The chunks and the tree of combinations depend only on the counts, so sums are reproducible.
    Tasks are also started along that tree, so neither starting nor combining is serial.
    """
    n_chunks = min(get_free_thread_count(), len(items))
    if n_chunks == 1:
        return _reduce_chunks(function, combine, [items])
    edges = itertools.pairwise(len(items) * index // n_chunks for index in range(n_chunks + 1))
    chunks = [items[start:stop] for start, stop in edges]
    with _Region() as region:
        return region.run(functools.partial(_reduce_chunks, function, combine, chunks))


def _reduce_chunks[Item, T](
    function: Callable[[Item], T], combine: Callable[[T, T], T], chunks: list[Sequence[Item]]
) -> T:
    if len(chunks) == 1:
        return functools.reduce(combine, map(function, _iterate_until_cancelled(chunks[0])))
    region, middle = cast(_Region, _current_region.get()), len(chunks) // 2
    upper = _Task(region, functools.partial(_reduce_chunks, function, combine, chunks[middle:]))
    return combine(_reduce_chunks(function, combine, chunks[:middle]), upper.get_result())


def map_in_threads[Item, T](function: Callable[[Item], T], items: Sequence[Item]) -> list[T]:
    """Return `list(map(function, items))`, computed on all cores."""
    return map_reduce(lambda item: [function(item)], items, operator.iadd) if len(items) else []
