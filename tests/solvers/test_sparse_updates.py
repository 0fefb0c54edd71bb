"""SAGA, SVRG and coordinate descent on sparse X, beside the same updates in NumPy."""

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from scipy.special import expit

import jaxlogreg as jlr
from jaxlogreg import solvers

N_ROWS, N_COLUMNS, L2, L1, STEP_SIZE = 50, 70, 0.05, 0.004, 0.1
RNG = np.random.default_rng(0)
# The rows have from no entry to almost all, and the last column has none.
DENSE = RNG.normal(size=(N_ROWS, N_COLUMNS))
DENSE *= RNG.random(DENSE.shape) < np.linspace(0, 1, N_ROWS)[:, None] ** 6
DENSE[:, -1] = 0
X, Y = sparse.csr_array(DENSE), RNG.integers(0, 2, N_ROWS)
WEIGHTS, OFFSET = RNG.random(N_ROWS) * (np.arange(N_ROWS) != 40), RNG.normal(size=N_ROWS)
DESIGN, IS_PENALISED = np.column_stack([np.ones(N_ROWS), DENSE]), np.arange(N_COLUMNS + 1) > 0
SCALES = N_ROWS / np.maximum(np.count_nonzero(DESIGN, axis=0), 1)
RIDGE, LASSO = L2 * IS_PENALISED, L1 * IS_PENALISED


def compute_slopes(params):
    return WEIGHTS / WEIGHTS.mean() * (expit(DESIGN @ params + OFFSET) - Y)


def soft_threshold(params, threshold):
    return np.sign(params) * np.maximum(abs(params) - threshold, 0)


def apply_sparse_step(params, row, slope_delta, mean_gradient):
    gradient = slope_delta * DESIGN[row] + SCALES * mean_gradient + RIDGE * params
    stepped = soft_threshold(params - STEP_SIZE * gradient, STEP_SIZE * SCALES * LASSO)
    return np.where(DESIGN[row] != 0, stepped / (1 + STEP_SIZE * (SCALES - 1) * RIDGE), params)


def make_orders():
    with jax.enable_x64(True):
        key, orders = jax.random.key(0), []
        for _ in range(3):
            key, order_key = jax.random.split(key)
            order = jax.jit(solvers.permutation, static_argnums=1)(order_key, N_ROWS)
            orders.append(np.asarray(order))
    return orders


def assert_matches_iterates(solver, iterates, passes):
    options = {"l2": L2, "l1": L1, "weights": WEIGHTS, "offset": OFFSET, "max_iter": 3}
    trace = jlr.compare(X, Y, {"solver": solver}, **options).runs["solver"].trace
    np.testing.assert_allclose(trace.params, iterates, rtol=1e-9, atol=1e-13)
    assert trace.passes.tolist() == passes


def test_saga():
    params, table, iterates = np.zeros(N_COLUMNS + 1), np.zeros(N_ROWS), []
    for order in make_orders():
        for row in order:
            slope = compute_slopes(params)[row]
            params = apply_sparse_step(params, row, slope - table[row], table @ DESIGN / N_ROWS)
            table[row] = slope
        iterates.append(params)
    assert_matches_iterates(solvers.SAGA(STEP_SIZE), iterates, [1, 2, 3])


def test_svrg():
    params, iterates = np.zeros(N_COLUMNS + 1), []
    for order in make_orders():
        snapshot_slopes = compute_slopes(params)
        for row in order:
            delta = (compute_slopes(params) - snapshot_slopes)[row]
            params = apply_sparse_step(params, row, delta, snapshot_slopes @ DESIGN / N_ROWS)
        iterates.append(params)
    assert_matches_iterates(solvers.SVRG(STEP_SIZE), iterates, [3, 6, 9])


def test_coordinate_descent():
    params, iterates = np.zeros(N_COLUMNS + 1), []
    step_sizes = 1 / (np.average(DESIGN**2, 0, WEIGHTS) / 4 + RIDGE)
    for _ in range(3):
        for index in range(len(params)):
            gradient = compute_slopes(params) @ DESIGN / N_ROWS + RIDGE * params
            params[index] = soft_threshold(params - step_sizes * gradient, step_sizes * LASSO)[
                index
            ]
        iterates.append(params.copy())
    assert_matches_iterates("cd", iterates, [2, 3, 4])


def make_table():
    rng = np.random.default_rng(1)
    categories = {name: pd.Categorical(rng.integers(0, 40, 400)) for name in "gh"}
    return pd.DataFrame({"x": rng.normal(size=400), **categories, "y": rng.integers(0, 3, 400)})


@pytest.mark.parametrize("solver", ["saga", "svrg", "cd"])
@pytest.mark.parametrize("case", ["start", "classes", "contrasts"])
def test_the_optimum_is_reached(solver, case):
    data, options = {
        # Only the penalty acts on the column without entries, and a rare column has a large scale.
        "start": ((X, Y), {"l2": 1.0, "l1": 0.01, "init": np.ones(N_COLUMNS + 1)}),
        "classes": (("y ~ g + x + h:x", make_table()), {"l2": 0.01, "l1": 0.005}),
        "contrasts": ((X, np.arange(N_ROWS) % 3), {"l2": 0.1}),
    }[case]
    fit, expected = jlr.fit(*data, solver=solver, **options), jlr.fit(*data, **options)
    assert fit.converged
    assert fit.cost == pytest.approx(expected.cost, rel=2e-8)


@pytest.mark.filterwarnings("ignore::jaxlogreg.ConvergenceWarning")
@pytest.mark.parametrize("solver", ["saga", "svrg", "cd"])
def test_no_loop_touches_every_column_or_row(solver):
    """A dense update would take 10¹¹ operations an iteration."""
    size, rng = 300_000, np.random.default_rng(0)
    X = sparse.csr_array((np.ones(size), rng.integers(0, size, size), np.arange(size + 1)))
    fit = jlr.fit(
        X, rng.integers(0, 2, size), l2=1e-5, l1=1e-7, solver=solver, max_iter=1, precondition=False
    )
    assert fit.n_iter == 1
    assert fit.cost < 0.8
