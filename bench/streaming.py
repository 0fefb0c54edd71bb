"""Time and memory of fits to files with increasing row counts."""

import argparse
import re
import tempfile
from pathlib import Path

import numpy as np
from numpy.lib.format import open_memmap
from scipy.special import expit

import jaxlogreg as jlr
from bench.referee import Vector
from bench.timing import measure_competitor
from bench.worker import make_subject
from jaxlogreg.formatting import format_seconds

_BATCH_SIZE = 250_000


def _write_data(directory: Path, n_rows: int) -> None:
    """20 correlated float32 columns, with all the rows of one class first."""
    X, y = jlr.datasets.correlated(4 * _BATCH_SIZE, 20, seed=1)
    rng, stds = np.random.default_rng(0), X.std(axis=0)
    rows = open_memmap(directory / "X.npy", "w+", np.float32, (n_rows, 20))
    labels = open_memmap(directory / "y.npy", "w+", np.int8, (n_rows,))
    for start in range(0, n_rows, _BATCH_SIZE):
        label = 2 * start // n_rows
        sample = X[rng.choice(np.flatnonzero(y == label), _BATCH_SIZE)]
        noise = rng.random(sample.shape, np.float32) - 0.5
        rows[start : start + _BATCH_SIZE], labels[start : start + _BATCH_SIZE] = (
            sample + noise * stds / 5,
            label,
        )
    rows.flush()


_SETUP = """
X, y = (np.load(f"{directory}/{name}.npy", "r") for name in "Xy")

def read_batch(mapped, start):
    offset = mapped.offset + start * mapped[0].nbytes
    return np.fromfile(mapped.filename, mapped.dtype, batch * mapped[0].size, offset=offset)

def make_batches():
    return (
        (read_batch(X, start).reshape(-1, 20), read_batch(y, start))
        for start in range(0, len(y), batch)
    )
"""
_FIT_ARGUMENTS = {"memmap": "X, y", "Stream": "jlr.Stream(make_batches)"}


def _compute_gap(directory: Path, params: Vector) -> float:
    """Estimate the relative gap from the Newton decrement, a batch at a time."""
    X, y = (np.load(directory / name, "r") for name in ("X.npy", "y.npy"))
    cost, grad, hessian = 0.0, np.zeros(21), np.zeros((21, 21))
    for start in range(0, len(y), _BATCH_SIZE):
        design = np.insert(X[start : start + _BATCH_SIZE].astype(float), 0, 1, axis=1)
        z, outcome = design @ params, y[start : start + _BATCH_SIZE]
        cost += np.logaddexp(0, np.where(outcome, -z, z)).sum()
        grad += (expit(z) - outcome) @ design
        hessian += (design.T * (expit(z) * expit(-z))) @ design
    return float(grad @ np.linalg.solve(hessian, grad) / 2 / cost)


def _measure_container(container: str, directory: Path) -> str:
    call = f"fit = jlr.fit({_FIT_ARGUMENTS[container]})\nassert fit.converged"
    call += "\nfit.n_passes, fit.params"
    setup = f"directory, batch = {str(directory)!r}, {_BATCH_SIZE}{_SETUP}"
    result = measure_competitor(make_subject(call, setup), [])
    n_passes, params = result.answer
    times = " | ".join(map(format_seconds, (result.first, result.later)))
    memory = f"{result.added_bytes / 1e6:.0f} MB"
    return (
        f"{container} | {times} | {n_passes:.1f} | {memory} | {_compute_gap(directory, params):.0e}"
    )


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench streaming", description=__doc__)
    parser.add_argument("--millions", type=int, nargs="+", default=[1, 10, 100], help="of rows")
    parser.add_argument("--only", default="", help="a regular expression for memmap or Stream")
    args = parser.parse_args(arguments)
    print(
        "| Rows | File | Container | First call | Later call | Passes | Added by the first | Gap |"
    )
    print("|---|---|---|---|---|---|---|---|")
    for n_rows in (10**6 * count for count in args.millions):
        with tempfile.TemporaryDirectory() as name:
            _write_data(Path(name), n_rows)
            for container in (
                container for container in _FIT_ARGUMENTS if re.search(args.only, container)
            ):
                size = f"{n_rows:,} | {81 * n_rows / 1e9:.2g} GB"
                print(f"| {size} | {_measure_container(container, Path(name))} |", flush=True)
