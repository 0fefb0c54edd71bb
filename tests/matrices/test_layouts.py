"""Each row is read exactly once, in any memory layout."""

import tracemalloc

import numpy as np
import pytest

import jaxlogreg as jlr
from jaxlogreg.data.base import Block
from jaxlogreg.data.memory import Table
from jaxlogreg.inputs.reading import Data, read_table
from jaxlogreg.matrices.dense import Dense
from tests.support import assert_proved


def compute_weighted_sums(block):
    return block.X.rmatvec(block.weights * (1 + block.y + block.offset))


def copy_misaligned(X):
    buffer = np.empty(X.nbytes + 3, np.uint8)[3:].view(X.dtype).reshape(X.shape)
    buffer[:] = X
    return buffer


LAYOUTS = {
    "aligned": lambda X: X,
    "misaligned": copy_misaligned,
    "fortran": np.asfortranarray,
    "every other row": lambda X: np.repeat(X, 2, axis=0)[::2],
    "some columns": lambda X: np.column_stack([X, X])[:, :5],
    "reversed": lambda X: X[::-1].copy()[::-1],
    "float32": lambda X: X.astype(np.float32),
    "int8": lambda X: X.astype(np.int8),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("row_count", [1025, 40_001, 131_072 + 3])
def test_every_row_counts_once(row_count, layout):
    rng = np.random.default_rng(0)
    X = rng.integers(-9, 9, (row_count, 5)).astype(float)
    y, weights, offset = (
        rng.random(row_count) < 0.5,
        *rng.integers(0, 5, (2, row_count)).astype(float),
    )
    table = read_table(Data(LAYOUTS[layout](X), y, weights, offset))[0]
    np.testing.assert_array_equal(
        table.reduce(compute_weighted_sums), weights * (1 + y + offset) @ X
    )


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("row_count", [500, 300_001])
def test_every_layout_is_fitted_in_float64(row_count, layout):
    X, y = jlr.datasets.independent(row_count, 5)
    X = np.round(8 * X)
    assert_proved(jlr.fit(LAYOUTS[layout](X), y), X, y)


@pytest.mark.parametrize("order", ["C", "F"])
def test_a_large_fit_does_not_copy_x(order):
    X, y = jlr.datasets.independent(2_000_000, 20)
    X = np.asarray(X, order=order)
    jlr.fit(X, y, device="cpu")
    tracemalloc.start()
    try:
        assert jlr.fit(X, y, device="cpu").converged
        assert tracemalloc.get_traced_memory()[1] < X.nbytes / 4
    finally:
        tracemalloc.stop()


def test_a_change_to_x_between_calls_is_seen():
    X = np.ones((5, 2), np.float32)
    for value in (1, 2):
        X[:] = value
        table = Table(Block(Dense(X), np.zeros(5)))
        assert table.reduce(lambda block: block.X.rmatvec(np.ones(5))).tolist() == [5 * value] * 2
