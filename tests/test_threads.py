"""Thread limits, cancellation, and worker processes."""

import gc
import operator
import os
import signal
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import joblib
import numpy as np
import pytest
import threadpoolctl

import jaxlogreg as jlr
from jaxlogreg.backends import threads
from jaxlogreg.data.base import Block
from jaxlogreg.data.memory import Table
from jaxlogreg.matrices.dense import Dense
from tests.support import assert_proved

TIMEOUT_SECONDS = 60


def get_blas_limits():
    return {
        info["num_threads"]
        for info in threadpoolctl.threadpool_info()
        if "blas" in info["user_api"]
    }


@pytest.fixture
def five_threads(monkeypatch):
    monkeypatch.setattr(threads, "N_THREADS", 5)
    with threadpoolctl.threadpool_limits(5):
        yield


@pytest.mark.usefixtures("five_threads")
@pytest.mark.parametrize("item_count", [1, 2, 5, 23])
def test_results_are_combined_in_order(item_count):
    items = range(item_count)
    assert threads.map_reduce(lambda item: [item], items, operator.add) == list(items)
    assert threads.map_in_threads(str, items) == list(map(str, items))
    assert list(threads.map_overlapped(str, iter(items))) == list(map(str, items))


@pytest.mark.usefixtures("five_threads")
def test_all_threads_run_at_once():
    barrier = threading.Barrier(5, timeout=TIMEOUT_SECONDS)
    assert sorted(threads.map_in_threads(lambda _: barrier.wait(), range(5))) == list(range(5))


@pytest.mark.usefixtures("five_threads")
def test_the_first_error_in_item_order_is_raised():
    def fail_from_seven(item):
        if item >= 7:
            raise ValueError(item)

    with pytest.raises(ValueError, match=r"^7$"):
        threads.map_in_threads(fail_from_seven, range(20))


@pytest.mark.usefixtures("five_threads")
def test_a_weighted_fit_on_five_threads():
    X, y = jlr.datasets.correlated(300_001, 12)
    weights = np.arange(len(y)) % 3 / 2
    assert_proved(jlr.fit(X, y, weights=weights), X, y, weights=weights)


def test_a_pass_leaves_no_reference_cycle():
    values = np.ones(3)
    reference = weakref.ref(values)
    gc.disable()
    try:
        with threadpoolctl.threadpool_limits(1):
            assert threads.map_reduce(values.take, range(3), operator.add) == 3
        del values
        assert reference() is None
    finally:
        gc.enable()


def test_overlapping_fits_restore_blas_and_release_its_control():
    """The thread that enters first, and so sets the limit, is not the one that exits last."""
    first_context, second_context = threads.host_compute_context(), threads.host_compute_context()

    def get_limits_under_user_limit():
        with threadpoolctl.threadpool_limits(2):
            return get_blas_limits()

    original = threadpoolctl.threadpool_limits(3)
    threadpoolctl.OpenBLASController.clear_controlling_thread()
    with original, ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        first.submit(first_context.__enter__).result()
        second.submit(second_context.__enter__).result()
        first.submit(first_context.__exit__, None, None, None).result()
        assert 1 in get_blas_limits()
        second.submit(second_context.__exit__, None, None, None).result()
        assert get_blas_limits() == {3}
        for pool in (first, second):
            assert pool.submit(get_limits_under_user_limit).result() == {2}


def count_threads_of_pass():
    table = Table(Block(Dense(np.zeros((1_000_000, 4))), np.zeros(1_000_000, np.int8)))
    return len(table.reduce(lambda _: {threading.get_ident()}, combine=operator.or_))


@pytest.mark.usefixtures("five_threads")
def test_threadpool_limits_is_kept():
    with threadpoolctl.threadpool_limits(1), threads.host_compute_context():
        assert threads.get_free_thread_count() == count_threads_of_pass() == 1
    with threadpoolctl.threadpool_limits(3), threads.host_compute_context():
        assert threads.get_free_thread_count() == 3


@pytest.mark.parametrize(
    ("value", "expected"), [("1", 1), ("3,2", 3), ("99", 8), ("", 8), ("0", 8)]
)
def test_omp_num_threads_is_kept(value, expected, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8), raising=False)
    monkeypatch.setenv("OMP_NUM_THREADS", value)
    assert threads._count_usable_cores() == expected


def test_a_joblib_worker_keeps_its_limit():
    with joblib.parallel_config("loky", inner_max_num_threads=1):
        counts = joblib.Parallel(2)([joblib.delayed(threads.get_free_thread_count)()])
    assert counts == [1]


@pytest.mark.usefixtures("five_threads")
@pytest.mark.parametrize("row_count", [10, 1_000_000], ids=["one block", "many blocks"])
def test_ctrl_c_stops_workers_at_their_next_block(row_count, request):
    # A process that a shell starts in the background ignores SIGINT.
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous_handler))
    table = Table(Block(Dense(np.zeros((row_count, 4))), np.zeros(row_count, np.int8)))
    barrier, finished_items = threading.Barrier(5, timeout=TIMEOUT_SECONDS), []

    def run_passes(item):
        if item % 2 == 0:
            barrier.wait()
        if item == 0:
            signal.raise_signal(signal.SIGINT)
        for _ in range(20_000_000 if row_count == 10 else 1_000_000):
            table.reduce(lambda block: block.n_rows)
        finished_items.append(item)

    with pytest.raises(KeyboardInterrupt):
        threads.map_in_threads(run_passes, range(10))
    assert not finished_items
    assert threads.map_in_threads(str, range(5)) == list("01234")


FORKSERVER_SCRIPT = """
import multiprocessing, sys
import jax.numpy as jnp

if sys.argv[1] == "module":
    jnp.ones(3).sum()

def fit_in_worker():
    import jaxlogreg as jlr
    jnp.ones(3).sum() if sys.argv[1] == "worker" else None
    return jlr.fit([[0], [0], [1], [1]], [0, 1, 0, 1]).converged

if __name__ == "__main__":
    with multiprocessing.get_context("forkserver").Pool(1) as pool:
        try:
            print(pool.apply_async(fit_in_worker).get(60))
        except RuntimeError as error:
            print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="forkserver is the default only on Linux")
@pytest.mark.parametrize(("jax_call", "expected"), [("module", '"spawn"'), ("worker", "True")])
def test_a_forkserver_worker_does_not_deadlock(jax_call, expected, tmp_path):
    (script := tmp_path / "script.py").write_text(FORKSERVER_SCRIPT)
    assert expected in subprocess.check_output([sys.executable, script, jax_call], text=True)
