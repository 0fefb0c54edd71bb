"""Time four kinds of fit on 1, 2, 4, ... cores, and estimate the serial fraction of each."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import sparse

import jaxlogreg as jlr
from jaxlogreg.backends.threads import N_THREADS, host_compute_context
from jaxlogreg.formatting import Grid, format_seconds

_LEVEL_COUNTS = 4, 40, 600
_CLASS_COUNT = 50
# Each measurement is the fastest of at least two calls, repeated for this long.
_MIN_SECONDS = 0.5


def _write_data(directory: Path, scale: float) -> None:
    rng, row_count = np.random.default_rng(0), int(1_000_000 * scale)

    def write_tall() -> None:
        X, y = jlr.datasets.correlated(row_count, 100)
        np.save(directory / "tall_X.npy", X)
        np.save(directory / "tall_y.npy", y)

    with ThreadPoolExecutor() as pool:
        tall = pool.submit(write_tall)
        X, y = jlr.datasets.correlated(row_count // 50, 100, n_classes=_CLASS_COUNT)
        np.savez(directory / "classes.npz", X=X, y=y)
        X, y = jlr.datasets.power_law(row_count // 4, 50_000)
        sparse.save_npz(directory / "sparse_X.npz", X, compressed=False)
        np.save(directory / "sparse_y.npy", y)
        numbers = rng.standard_normal((8, row_count))
        codes = [rng.integers(count, size=row_count) for count in _LEVEL_COUNTS]
        logits = numbers.sum(0) / 4 + np.sin(codes).sum(0) / 2
        y = logits + rng.logistic(size=row_count) > 0
        np.savez(directory / "table.npz", numbers=numbers, codes=codes, y=y)
        tall.result()


def _read_matrix(X: np.ndarray, pool: ThreadPoolExecutor) -> None:
    with host_compute_context():
        list(pool.map(lambda rows: rows @ X[0], np.array_split(X, N_THREADS)))


def _load_workloads(directory: Path) -> dict[str, Callable[[], object]]:
    tall = np.load(directory / "tall_X.npy"), np.load(directory / "tall_y.npy")
    classes, table = np.load(directory / "classes.npz"), np.load(directory / "table.npz")
    frame = pd.DataFrame(
        {f"x{index}": values for index, values in enumerate(table["numbers"])}
        | {f"g{index}": pd.Categorical(codes) for index, codes in enumerate(table["codes"])}
    )
    words = sparse.load_npz(directory / "sparse_X.npz"), np.load(directory / "sparse_y.npy")
    fit = partial(jlr.fit, device="cpu")
    return {
        "read of tall X": partial(_read_matrix, tall[0], ThreadPoolExecutor(N_THREADS)),
        "tall": partial(fit, *tall),
        f"{_CLASS_COUNT} classes": partial(fit, classes["X"], classes["y"], l2=1e-2),
        "sparse": partial(fit, *words, l2=1e-4),
        "table": partial(fit, frame, table["y"], l2=1e-6),
    }


def _time_later_call(workload: Callable[[], object]) -> float:
    if not getattr(workload(), "converged", True):
        sys.exit("A fit did not converge.")
    seconds: list[float] = []
    while len(seconds) < 2 or sum(seconds) < _MIN_SECONDS:
        start = time.perf_counter()
        workload()
        seconds.append(time.perf_counter() - start)
    return min(seconds)


def _time_in_new_process(directory: Path, core_count: int) -> dict[str, float]:
    command = [sys.executable, "-m", "bench.cores", str(directory)]
    environment = os.environ | {"OMP_NUM_THREADS": str(core_count), "JAX_PLATFORMS": "cpu"}
    return dict(json.loads(subprocess.check_output(command, env=environment)))


def compute_serial_fraction(speedup: float, core_count: int) -> float:
    """Solve Amdahl's law for the serial fraction: the Karp–Flatt metric."""
    return (core_count / speedup - 1) / (core_count - 1)


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench cores", description=__doc__)
    parser.add_argument("--scale", type=float, default=1.0, help="multiply the row counts")
    scale = parser.parse_args(arguments).scale
    core_counts = sorted({N_THREADS, *(2**power for power in range(N_THREADS.bit_length()))})
    with tempfile.TemporaryDirectory() as directory:
        _write_data(Path(directory), scale)
        timings = [_time_in_new_process(Path(directory), count) for count in core_counts]
    rows = [["Cores", *map(str, core_counts), "Serial fraction"]]
    for name, serial_seconds in timings[0].items():
        speedups = [serial_seconds / timing[name] for timing in timings]
        cells = [
            f"{format_seconds(timing[name])}, {speedup:.2f}×"
            for timing, speedup in zip(timings, speedups, strict=True)
        ]
        fraction = f"{compute_serial_fraction(speedups[-1], N_THREADS):.1%}" if timings[1:] else "-"
        rows.append([name, *cells, fraction])
    print(Grid(rows))


if __name__ == "__main__":
    workloads = _load_workloads(Path(sys.argv[1]))
    print(json.dumps({name: _time_later_call(workload) for name, workload in workloads.items()}))
