"""Data and checks that several test files use."""

import csv
import functools
import itertools
import json
import os
from pathlib import Path

import numpy as np
import pytest

import jaxlogreg as jlr
from bench.referee import GeneralReferee, Referee

SHARED_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"
SOLVERS = ["auto", "newton", "bfgs", "lbfgs", "newton-cg", "gd"]
T_PARAMS = np.array([-np.log(3), np.log(9)])


def table_t():
    """80 rows: at x = 0, 10 ones and 30 zeros; at x = 1, 30 ones and 10 zeros."""
    return np.repeat([0.0, 1.0], 40)[:, None], np.repeat([1, 0, 1, 0], [10, 30, 30, 10])


def shared_file(name):
    if not SHARED_DATA.is_dir():
        reason = "the reference data, ../shared/data, is not beside this checkout"
        if os.environ.get("JAXLOGREG_REQUIRE_DATA"):
            pytest.fail(reason)
        pytest.skip(reason)
    return SHARED_DATA / name


@functools.cache
def reference(name):
    """A case of reference.json, with its X, y and weights."""
    case = json.loads(shared_file("reference.json").read_text())[name]
    path = shared_file(case["file"])
    X, y, weights = _read_libsvm(path, case) if "format" in case else _read_csv(path, case)
    assert X.shape == (case["n_rows_used"], len(case["names"]) - 1)
    return case, X, y, weights


def _read_csv(path, case):
    with path.open(newline="") as file:
        used = [*case["features"], case["target"]]
        rows = [row for row in csv.DictReader(file) if all(row[name] for name in used)]

    def column(name):
        return np.array([row[name] for row in rows])

    columns = []
    for name in case["features"]:
        values = column(name)
        levels = case["levels"].get(name)
        columns += [values == str(level) for level in levels[1:]] if levels else [values]
    X = np.column_stack([values.astype(float) for values in columns])
    y = column(case["target"])
    if case["kind"] != "multinomial":
        y = (
            y.astype(float)
            if case["kind"] == "grouped"
            else (y == str(case["positive"])).astype(int)
        )
    return X, y, column(case["weights"]).astype(float) if case["weights"] else None


def _read_libsvm(path, case):
    lines = [line.split() for line in path.read_text().splitlines()]
    X = np.zeros((len(lines), len(case["features"])))
    for row, (_, *entries) in enumerate(lines):
        for index, value in (entry.split(":") for entry in entries):
            X[row, int(index) - 1] = float(value)
    return X, np.array([float(line[0]) == case["positive"] for line in lines]).astype(int), None


def chdage():
    return reference("chdage")[1:3]


def assert_proved(fit, X, y, tol=1e-8, **problem):
    """The fit says that it converged, and the referee agrees with that and with its cost."""
    assert fit.converged
    # Its Newton steps are slow, and end at the same optimum from any start.
    referee = Referee(X, y, **{"start": fit.params} | problem)
    gap = referee.gap(fit.params)
    assert gap <= tol
    assert fit.cost == pytest.approx(referee.best_cost * (1 + gap), rel=max(1e-10, tol / 100))


def assert_optimal(fit, X, y, **problem):
    """`assert_proved`, for more than two classes, `l1` or a sparse X."""
    assert fit.converged
    referee = GeneralReferee(X, y, **problem)
    assert -1e-9 <= referee.gap(fit.params) <= 1e-8
    assert fit.cost == pytest.approx(referee.cost(fit.params), rel=1e-9)


def in_batches(*arrays, sizes=(1, 999, 0, 20_000)):
    def make_batches():
        start = 0
        for size in itertools.cycle(sizes):
            if start >= arrays[0].shape[0]:
                return
            yield tuple(array[start : start + size] for array in arrays)
            start += size

    return jlr.Stream(make_batches)
