"""Each curve beside a textbook implementation in NumPy: its iterates, and its count of passes."""

import functools

import jax
import numpy as np
import optax
import optimistix
import pytest
from scipy import optimize, sparse
from scipy.special import expit

import jaxlogreg as jlr
from jaxlogreg import solvers
from jaxlogreg.solvers import permutation, shuffling

N_ROWS, L2, L1 = 61, 0.05, 0.03
X, Y = jlr.datasets.correlated(N_ROWS, 3)
X1, PENALISED = np.column_stack([np.ones(N_ROWS), X]), np.arange(4) > 0
RIDGE = L2 * PENALISED
ROW_SMOOTHNESS = (X1**2).sum(1).max() / 4 + L2


def compute_cost(a):
    return np.mean(np.logaddexp(0, X1 @ a) - Y * (X1 @ a)) + a @ (RIDGE * a) / 2


def compute_gradient(a, rows=slice(None)):
    return X1[rows].T @ (expit(X1[rows] @ a) - Y[rows]) / len(Y[rows]) + RIDGE * a


def compute_hessian(a, rows=slice(None)):
    p = expit(X1[rows] @ a)
    return X1[rows].T * (p * (1 - p)) @ X1[rows] / len(p) + np.diag(RIDGE)


def soft_threshold(a, step_size):
    return np.sign(a) * np.maximum(abs(a) - step_size * L1 * PENALISED, 0)


def generate_orders(seed=0):
    with jax.enable_x64(True):
        key, shuffle = jax.random.key(seed), jax.jit(permutation, static_argnums=1)
    while True:
        with jax.enable_x64(True):
            key, order_key = jax.random.split(key)
            order = np.asarray(shuffle(order_key, N_ROWS))
        yield order


def get_trace(solver, n_iter=3, **options):
    race = jlr.compare(X, Y, {"it": solver}, l2=L2, max_iter=n_iter, **options)
    return race.runs["it"].trace


def assert_matches_iterates(trace, iterates, passes):
    np.testing.assert_allclose(trace.params, iterates[: len(passes)], rtol=1e-9, atol=1e-13)
    np.testing.assert_allclose(trace.passes, passes, rtol=1e-9)


@pytest.fixture(autouse=True)
def use_several_chunks(monkeypatch):
    monkeypatch.setattr(shuffling, "_GATHERED_ENTRIES", 100)


@pytest.mark.parametrize("count", [1, 2, 3, 100, 1025, 70_001])
def test_a_shuffle_is_a_permutation(count):
    order = np.asarray(jax.jit(permutation, static_argnums=1)(jax.random.key(count), count))
    np.testing.assert_array_equal(np.sort(order), np.arange(count))
    if count > 1000:
        assert abs(np.corrcoef(order, np.arange(count))[0, 1]) < 3 / count**0.5
        assert abs(np.corrcoef(order[1:], order[:-1])[0, 1]) < 3 / count**0.5


def test_newton_gets_no_closing_step():
    iterates = [np.zeros(4)]
    for _ in range(8):
        iterates.append(
            iterates[-1]
            - np.linalg.solve(compute_hessian(iterates[-1]), compute_gradient(iterates[-1]))
        )
    trace = get_trace("newton", None, tol=1e-5)
    assert_matches_iterates(trace, iterates[1:], 2 + np.arange(len(trace)))
    # `fit` does take that step.
    assert jlr.fit(X, Y, l2=L2, solver="newton", tol=1e-5).cost < trace.cost[-1]


def test_gradient_descent():
    iterates = [np.zeros(4)]
    for _ in range(3):
        iterates.append(iterates[-1] - 0.3 * compute_gradient(iterates[-1]))
    assert_matches_iterates(get_trace(solvers.GradientDescent(0.3)), iterates[1:], [2, 3, 4])


def test_fista():
    step_size = 1 / (np.linalg.eigvalsh(X1.T @ X1 / N_ROWS)[-1] / 4 + L2)
    iterates, extrapolated, t = [np.zeros(4)], np.zeros(4), 1
    for _ in range(5):
        iterates.append(
            soft_threshold(extrapolated - step_size * compute_gradient(extrapolated), step_size)
        )
        t, before = (1 + np.sqrt(1 + 4 * t * t)) / 2, t
        extrapolated = iterates[-1] + (before - 1) / t * (iterates[-1] - iterates[-2])
    assert_matches_iterates(
        get_trace(solvers.FISTA(step_size), 5, l1=L1), iterates[1:], [1, 2, 3, 4, 5]
    )
    by_default = get_trace("fista", 1, l1=L1).params[0]
    np.testing.assert_allclose(by_default, iterates[1], rtol=0.03)


def test_saga():
    a, table, step_size, iterates = np.zeros(4), np.zeros((N_ROWS, 4)), 1 / (3 * ROW_SMOOTHNESS), []
    for _, order in zip(range(3), generate_orders(7), strict=False):
        for row in order:
            row_gradient = compute_gradient(a, [row]) - RIDGE * a
            a = soft_threshold(
                a - step_size * (row_gradient - table[row] + table.mean(0) + RIDGE * a), step_size
            )
            table[row] = row_gradient
        iterates.append(a)
    assert_matches_iterates(get_trace(solvers.SAGA(seed=7), l1=L1), iterates, [1, 2, 3])


def test_svrg():
    a, iterates = np.zeros(4), []
    for _, order in zip(range(3), generate_orders(), strict=False):
        snapshot, full = a, compute_gradient(a)
        for row in order:
            a = a - (compute_gradient(a, [row]) - compute_gradient(snapshot, [row]) + full) / (
                4 * ROW_SMOOTHNESS
            )
        iterates.append(a)
    assert_matches_iterates(get_trace("svrg"), iterates, [3, 6, 9])


def test_coordinate_descent():
    a, sizes, iterates = np.zeros(4), 1 / ((X1**2).mean(0) / 4 + RIDGE), []
    for _ in range(3):
        for index in range(4):
            a[index] = soft_threshold(a - sizes * compute_gradient(a), sizes)[index]
        iterates.append(a.copy())
    assert_matches_iterates(get_trace("cd", l1=L1), iterates, [2, 3, 4])


def test_subsampled_newton():
    a, pass_count, iterates, passes = np.zeros(4), 1, [], []
    for _, order in zip(range(2), generate_orders(), strict=False):
        products, sampled = [], compute_hessian(a, order[:40])
        step = sparse.linalg.cg(sampled, -compute_gradient(a), rtol=0.1, callback=products.append)[
            0
        ]
        a, pass_count = a + step, pass_count + len(products) * 40 / N_ROWS + 1
        iterates.append(a)
        passes.append(pass_count)
    assert_matches_iterates(get_trace(solvers.SubsampledNewton(40), 2), iterates, passes)


def test_minibatch_sgd():
    a, iterates = np.zeros(4), []
    for n_epochs in range(3):
        with jax.enable_x64(True):
            key = jax.random.fold_in(jax.random.key(0), n_epochs)
            order = np.asarray(jax.jit(permutation, static_argnums=1)(key, N_ROWS))
        for start in range(0, N_ROWS, 16):
            a = a - 0.1 * compute_gradient(a, order[start : start + 16])
        iterates.append(a)
    assert_matches_iterates(get_trace(solvers.Optax(optax.sgd(0.1), 16)), iterates, [1, 2, 3])


@pytest.mark.parametrize("method", ["L-BFGS-B", "BFGS", "trust-ncg"])
def test_scipy_takes_its_own_steps(method):
    calls, iterates, passes = [], [], []

    def evaluate(a):
        calls.append(a)
        return compute_cost(a), compute_gradient(a)

    def multiply_hessian(a, vector):
        calls.append(a)
        return compute_hessian(a) @ vector

    def record_iterate(a):
        iterates.append(a.copy())
        passes.append(len(calls))

    extra = {"hessp": multiply_hessian} if method == "trust-ncg" else {}
    optimize.minimize(
        evaluate, np.zeros(4), method=method, jac=True, callback=record_iterate, **extra
    )
    assert_matches_iterates(get_trace(solvers.SciPy(method)), iterates, passes[:3])


def test_bfgs_counts_the_evaluations_of_minimize():
    from jax.scipy.optimize import minimize

    calls = []

    def count_evaluation(a):
        jax.debug.callback(lambda: calls.append(None))
        return jlr.cost(a, X, Y, L2)

    with jax.enable_x64(True), jax.numpy_dtype_promotion("standard"):
        end = jax.jit(
            lambda a: minimize(count_evaluation, a, method="BFGS", options={"maxiter": 6}).x
        )
        params = np.asarray(end(np.zeros(4)))
    jax.effects_barrier()
    trace = get_trace("bfgs", 6)
    np.testing.assert_allclose(trace.params[-1], params, rtol=1e-9)
    assert trace.passes[-1] == len(calls)


def test_optimistix_takes_its_own_steps():
    descent = optimistix.GradientDescent(0.25, rtol=1e-3, atol=1e-3)
    trace, iterates = get_trace(solvers.Optimistix(descent), 4), [np.zeros(4)]
    for _ in range(3):
        iterates.append(iterates[-1] - 0.25 * compute_gradient(iterates[-1]))
    assert_matches_iterates(trace, iterates, [1, 2, 3, 4])


def test_schedule_free_is_scored_at_its_average():
    base, average, iterates = np.zeros(4), np.zeros(4), []
    for t in range(1, 4):
        base = base - 0.5 * compute_gradient(0.75 * average + 0.25 * base)
        average = average + (base - average) / t
        iterates.append(average)
    trace = get_trace(optax.contrib.schedule_free_sgd(0.5, b1=0.75))
    # optax keeps the average's weights in float32.
    np.testing.assert_allclose(trace.params, iterates, atol=1e-6)
    assert trace.passes.tolist() == [1, 2, 3]


LOOKAHEAD = optax.lookahead(optax.sgd(0.5), 2, 0.25)


@pytest.mark.parametrize(
    "transformation",
    [
        LOOKAHEAD,
        optax.chain(optax.clip(1e3), optax.trace(0.0), LOOKAHEAD),
        optax.inject_hyperparams(lambda rate: optax.lookahead(optax.sgd(rate), 2, 0.25))(0.5),
        optax.GradientTransformation(functools.partial(LOOKAHEAD.init), LOOKAHEAD.update),
    ],
    ids=["plain", "chain", "inject_hyperparams", "partial"],
)
def test_lookahead_is_scored_at_its_slow_weights(transformation, caplog):
    fast = -0.5 * compute_gradient(np.zeros(4))
    slow = (fast - 0.5 * compute_gradient(fast)) / 4
    trace = get_trace(transformation)
    assert "lookahead" not in caplog.text
    assert_matches_iterates(trace, [0 * slow, slow, slow], [1, 2, 3])


@pytest.mark.parametrize("is_chained", [False, True])
@pytest.mark.parametrize("opaque_mode", [False, True])
def test_sam_is_scored_at_its_unperturbed_parameters(opaque_mode, is_chained):
    iterates = [np.zeros(4)]
    for _ in range(2):
        perturbed = iterates[-1] + 0.125 * compute_gradient(iterates[-1])
        iterates.append(iterates[-1] - 0.5 * compute_gradient(perturbed))
    sam = optax.contrib.sam(optax.sgd(0.5), optax.sgd(0.125), opaque_mode=opaque_mode)
    solver = optax.chain(optax.clip(1e3), sam) if is_chained else sam
    if opaque_mode:
        assert_matches_iterates(get_trace(solver, 2), iterates[1:], [3, 5])
    else:
        expected = [iterates[index] for index in (0, 1, 1, 2)]
        assert_matches_iterates(get_trace(solver, 4), expected, [1, 2, 3, 4])


def test_a_partial_as_init():
    sgd = optax.sgd(0.5)
    trace = get_trace(optax.GradientTransformation(functools.partial(sgd.init), sgd.update), 1)
    assert_matches_iterates(trace, [-0.5 * compute_gradient(np.zeros(4))], [2])


def test_optimistix_lbfgs_takes_its_own_steps():
    lbfgs = optimistix.LBFGS(rtol=1e-12, atol=1e-12)
    with (
        jax.enable_x64(True),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
    ):
        expected = optimistix.minimise(
            lambda a, _: jlr.cost(a, X, Y, L2), lbfgs, jax.numpy.zeros(4), max_steps=12, throw=False
        )
    trace = get_trace(solvers.Optimistix(lbfgs), 12)
    np.testing.assert_allclose(trace.params[-1], expected.value, rtol=1e-7)
    assert jlr.fit(X, Y, l2=L2, solver=solvers.Optimistix(lbfgs)).converged


def test_a_line_search_in_optax_is_counted_once():
    trace = get_trace(optax.lbfgs(), 40)
    assert trace.passes[0] >= 2
    assert np.diff(trace.passes).min() == 1
    assert trace.cost[-1] == pytest.approx(
        optimize.minimize(compute_cost, np.zeros(4)).fun, rel=1e-3
    )
