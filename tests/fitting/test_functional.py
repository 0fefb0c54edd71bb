"""`cost`, `solve` and `covariance`. Each form of `solve` compiles, so a test checks much of one."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import sparse
from scipy.special import log_softmax

import jaxlogreg as jlr
from bench.referee import Referee
from jaxlogreg import Status
from jaxlogreg.solvers.registry import NAMED
from tests.support import T_PARAMS, table_t

X, Y = jlr.datasets.independent(60, 2)
WEIGHTS = np.arange(60) % 4 / 2
OFFSET = np.sin(np.arange(60))
CLASSES = np.arange(60) * 7 % 5 % 3


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


def assert_slopes(function, *args, order=1):
    """Reverse mode, and forward mode over it, against central differences along one direction."""
    rng = np.random.default_rng(0)
    along = [rng.normal(size=np.shape(arg)) * arg for arg in args]

    def on_line(t):
        actual = function(*(arg + t * step for arg, step in zip(args, along, strict=True)))
        return jnp.sin(3 * actual.params).sum() + actual.cost, actual

    first = jax.value_and_grad(on_line, has_aux=True)
    at = jax.jit(first if order == 1 else lambda t: jax.jvp(first, (t,), (1.0,)))
    results = [jax.device_get(at(t)) for t in (0.0, -1e-6, 1e-6)]
    ((_, actual), slope), below, above = results if order == 1 else (each[0] for each in results)
    assert slope == pytest.approx((above[0][0] - below[0][0]) / 2e-6, rel=1e-5)
    if order == 2:
        assert results[0][1][1] == pytest.approx((above[1] - below[1]) / 2e-6, rel=1e-5)
    return actual


def assert_as_fit(actual, *data, **options):
    expected = jlr.fit(*data, **options)
    np.testing.assert_allclose(actual.params, expected.params, atol=1e-6)
    assert float(actual.cost) == pytest.approx(expected.cost, rel=1e-9)


@pytest.mark.usefixtures("x64")
def test_cost_of_classes_and_soft_labels():
    a = np.arange(9.0).reshape(3, 3) % 4 - 1.5
    column_stds = np.sqrt(np.cov(X.T, aweights=WEIGHTS, ddof=0).diagonal())
    scaled = a[:, 1:] * column_stds
    penalty = np.sum([2, 0] * (0.3 / 2 * scaled**2 + 0.2 * abs(scaled)))
    log_p = log_softmax(X @ a[:, 1:].T + a[:, 0], axis=1)
    soft = 0.7 * np.eye(3)[CLASSES] + 0.1
    options = {"l1": 0.2, "standardize": True, "penalty_factors": [2, 0], "weights": WEIGHTS}
    for y, shares in (CLASSES, np.eye(3)[CLASSES]), (soft, soft):
        expected = np.average(-(shares * log_p).sum(1), weights=WEIGHTS) + penalty
        assert jlr.cost(a, X, y, 0.3, **options) == pytest.approx(expected, rel=1e-13)
    np.testing.assert_allclose(jax.grad(jlr.cost, 2)(a, X, soft), -log_p / 60)


@pytest.mark.parametrize(
    ("shape", "bad"),
    [
        ((3,), {"y": 2 * Y - 1}),
        ((3,), {"l2": -1.0}),
        ((3,), {"weights": -WEIGHTS}),
        ((3,), {"penalty_factors": [1, -1]}),
        ((3, 3), {"y": CLASSES + 1.0}),
        ((3, 3), {"y": CLASSES / 2}),
        ((3, 3), {"y": np.ones((60, 3))}),
    ],
)
def test_bad_values_make_the_cost_and_its_gradient_nan(shape, bad):
    value, slope = jax.value_and_grad(jlr.cost)(np.ones(shape), **{"X": X, "y": Y, **bad})
    assert np.isnan(value)
    assert np.isnan(slope).all()


@pytest.mark.parametrize("function", [partial(jlr.cost, np.zeros(3)), jlr.solve])
@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"l2": np.ones(2)}, r"l2 must be one number; for many, use jax\.vmap"),
        ({"l1": [0.1, 0.2]}, "l1 must be one number"),
        ({"penalty_factors": np.ones(3)}, r"penalty_factors must have shape \(2,\)"),
        ({"penalty_factors": 1.0}, r"penalty_factors must have shape \(2,\)"),
        ({"y": Y[:, None]}, r"y must have shape \(60,\)"),
        ({"X": X[:, 0]}, r"X must have shape \(rows, columns\)"),
        ({"X": sparse.csr_array(X)}, "X is a sparse matrix"),
    ],
)
def test_shapes_are_checked_while_tracing(function, bad, message):
    with pytest.raises((ValueError, TypeError), match=message):
        function(**{"X": X, "y": Y, **bad})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"init": np.ones(2)}, r"init must have shape \(3,\)"),
        ({"n_classes": 1}, "n_classes must be at least 2"),
        ({"firth": True, "l2": 0.1}, "a penalty of its own"),
        ({"firth": True, "n_classes": 3}, "two classes"),
        ({"firth": True, "solver": "saga"}, "sum over rows"),
        ({"l1": 0.1, "solver": "lbfgs"}, "cannot take l1"),
    ],
)
def test_options_that_do_not_go_together(options, message):
    with pytest.raises(ValueError, match=message):
        jlr.solve(X, Y, **options)


def test_fit_under_jit_points_to_solve():
    for traced in (lambda X: jlr.fit(X, Y), lambda X: jlr.fit(X=np.eye(2), y=[0, 1], l2=X[0, 0])):
        with pytest.raises(TypeError, match=r"jlr\.solve"):
            jax.jit(traced)(X)


@pytest.mark.parametrize(
    ("solver", "x64_on"),
    [
        ("auto", True),
        ("bfgs", True),
        ("lbfgs", False),
        (optax.adam(0.1), True),
    ],
)
def test_float32_stays_float32(solver, x64_on):
    X, y = jlr.datasets.correlated(4500, 4)
    X = X.astype(np.float32)
    with jax.enable_x64(x64_on):
        actual = jlr.solve(X, y, 1e-3, solver)
    assert (actual.params.dtype, actual.cost.dtype, actual.converged) == (X.dtype, X.dtype, True)
    assert Referee(X, y, 1e-3).gap(np.asarray(actual.params, float)) <= 1e-5


@pytest.mark.parametrize("solver", list(NAMED))
def test_no_solver_leaves_float32(solver):
    with jax.enable_x64(True):
        program = jax.make_jaxpr(partial(jlr.solve, solver=solver))(X.astype(np.float32), Y)
    assert [value.dtype for value in program.out_avals[:2]] == [np.float32] * 2


@pytest.mark.usefixtures("x64")
def test_vmap_is_a_loop():
    rng = np.random.default_rng(0)
    many = X + rng.normal(size=(4, 60, 2)), rng.random((4, 60)), rng.random(4), rng.random((4, 60))
    actual = jax.vmap(lambda X, y, l2, w: jlr.solve(X, y, l2, weights=w))(*many)
    assert actual.converged.all()
    for member, (own, y, l2, weights) in enumerate(zip(*many, strict=True)):
        assert_as_fit(
            actual._make(np.asarray(v)[member] for v in actual), own, y, l2=l2, weights=weights
        )


@pytest.mark.usefixtures("x64")
def test_two_derivatives_of_everything():
    def answer(X, y, l2, factors, weights, offset):
        options = {"penalty_factors": factors, "weights": weights, "offset": offset}
        return jlr.solve(X, y, l2, standardize=True, tol=1e-15, **options)

    y, factors = 0.1 + 0.8 * Y, np.array([0.5, 2])
    actual = assert_slopes(answer, X, y, 0.05, factors, WEIGHTS, OFFSET, order=2)
    options = {"penalty_factors": factors, "weights": WEIGHTS, "offset": OFFSET}
    assert_as_fit(actual, X, y, l2=0.05, standardize=True, **options)


@pytest.mark.usefixtures("x64")
def test_the_lasso_without_an_intercept():
    def answer(X, l1):
        return jlr.solve(X, Y, l1=l1, intercept=False, tol=1e-15)

    with_noise = np.column_stack([X, OFFSET])
    actual = assert_slopes(answer, with_noise, 0.08)
    assert_as_fit(actual, with_noise, Y, l1=0.08, intercept=False)
    assert (actual.params != 0).tolist() == [False, True, True, False]


@pytest.mark.usefixtures("x64")
def test_firth_on_separated_data():
    y = X[:, 0] > np.median(X[:, 0])
    actual = assert_slopes(lambda X: jlr.solve(X, y, firth=True, tol=1e-15), X)
    expected = jlr.fit(X, y, firth=True)
    np.testing.assert_allclose(actual.params, expected.params, rtol=1e-5)
    assert float(actual.cost) == pytest.approx(expected.cost, rel=1e-9)


@pytest.mark.usefixtures("x64")
def test_classes_in_the_row_space():
    wide = np.random.default_rng(0).normal(3, 1, (15, 400)) * np.geomspace(1e-2, 1e2, 400)
    wide[1] = wide[0]
    options = {"standardize": True, "penalty_factors": np.append(0, 1 + np.arange(399) % 2)}

    def answer(X, l2):
        return jlr.solve(X, CLASSES[:15], l2, n_classes=3, tol=1e-15, **options)

    # No Hessian of all the 2 × 401 parameters is formed.
    assert "802,802" not in str(jax.make_jaxpr(answer)(wide, 5.0))
    actual = assert_slopes(answer, wide, 5.0)
    assert_as_fit(actual, wide, CLASSES[:15], l2=5.0, tol=1e-15, **options)


@pytest.mark.usefixtures("x64")
def test_soft_labels_and_their_covariance():
    actual = jlr.solve(X, np.eye(3)[CLASSES])
    assert_as_fit(actual, X, CLASSES)
    errors = np.sqrt(jlr.covariance(actual.params, X, CLASSES).diagonal())
    expected = jlr.summary(jlr.fit(X, CLASSES), X, CLASSES).std_errors
    np.testing.assert_allclose(errors, np.ravel(expected)[-6:], rtol=1e-6)


@pytest.mark.usefixtures("x64")
def test_a_row_of_weight_zero_has_an_influence():
    at = jax.jit(jax.value_and_grad(lambda w: jlr.solve(X, Y, weights=w, tol=1e-15).params[1]))
    (value, slope), (nudged, _) = jax.device_get([at(WEIGHTS), at(WEIGHTS + 1e-6 * np.eye(60)[0])])
    assert slope[0] == pytest.approx((nudged - value) / 1e-6, rel=1e-4)


def test_float32_gradients_under_vmap():
    gradient = jax.vmap(jax.grad(lambda l2: jlr.solve(np.float32(X), Y > 0, l2).params[1]))
    for l2, actual in zip([0.1, 1.0], jax.jit(gradient)(jnp.array([0.1, 1.0])), strict=True):
        below, above = (jlr.fit(X, Y, l2=l2 + step, tol=1e-14).coef[0] for step in (-1e-4, 1e-4))
        assert float(actual) == pytest.approx((above - below) / 2e-4, rel=1e-3)


def test_the_gradient_keeps_nothing_from_the_iterations():
    def kept(max_iter):
        def pull_back(X):
            return jax.vjp(lambda X: jlr.solve(X, Y, 0.1, "gd", max_iter=max_iter).params, X)[1]

        return sum(leaf.size for leaf in jax.tree.leaves(jax.eval_shape(pull_back, X)))

    assert kept(100_000) == kept(10) < 20 * X.size


@pytest.mark.parametrize("x64_on", [False, True])
def test_each_member_of_a_batch_ends_in_its_own_way(x64_on):
    x, y = table_t()
    noise = np.random.default_rng(0).normal(size=(80, 1))
    plain = np.hstack([x, np.tile([[1.0], [-1.0]], (40, 1))])
    members = [
        (plain, y, Status.CONVERGED),
        (plain, 1 - y, Status.CONVERGED),
        (plain, 2 * y - 1, Status.INVALID_INPUT),
        (plain, np.where(y, np.nan, 0), Status.INVALID_INPUT),
        (plain, 0 * y, Status.SEPARATED),
        (np.hstack([x, noise]), noise[:, 0] > 0.3, Status.SEPARATED),
        (np.hstack([x, noise]), np.maximum(y, x[:, 0]), Status.SEPARATED),
        (np.hstack([x + 2000, noise]), np.minimum(y, x[:, 0]), Status.SEPARATED),
        (np.hstack([x, 1 - x]), y, Status.STALLED),
    ]
    # An outlier on its own side of the boundary is no separation.
    for size in np.array([1e5, 1e9]) if x64_on else [1e5]:
        members.append(
            (
                np.hstack([x * np.append(np.ones(40), [size] + [1] * 39)[:, None], noise]),
                y,
                Status.CONVERGED,
            )
        )
    designs, responses, statuses = zip(*members, strict=True)
    with jax.enable_x64(x64_on):
        actual = jax.device_get(jax.vmap(jlr.solve)(np.array(designs), np.array(responses, float)))
    assert list(map(Status, actual.status)) == list(statuses)
    assert (actual.converged == (actual.status == Status.CONVERGED)).all()
    np.testing.assert_allclose(actual.params[:2, :2], [T_PARAMS, -T_PARAMS], rtol=1e-4)
    assert np.isnan(actual.params[2:4]).all()
    assert actual.n_iter[4:8].max() <= 21


@pytest.mark.parametrize(("n_rows", "x64_on"), [(50, True), (2500, False)])
def test_no_optimum_never_reads_as_converged(n_rows, x64_on):
    rng = np.random.default_rng(0)
    y = rng.random((40, n_rows)) < 0.5
    X = rng.normal(size=(40, n_rows, 3))
    X[:, :, 0] = y * (rng.random(y.shape) < rng.uniform(0, 1, (40, 1)) ** 3)
    X[:20] += rng.normal(size=(20, 1, 3))
    with jax.enable_x64(x64_on):
        assert not jax.vmap(jlr.solve)(X, y).converged.any()


@pytest.mark.usefixtures("x64")
def test_covariance_takes_weights_as_counts():
    x, y, counts = (
        np.array([[0.0], [0], [1], [1]]),
        np.array([1, 0, 1, 0]),
        np.array([10, 30, 30, 10]),
    )
    errors = np.sqrt(jlr.covariance(T_PARAMS, x, y, counts).diagonal())
    np.testing.assert_allclose(errors, [0.365148, 0.516398], rtol=2e-6)
    assert np.isnan(jlr.covariance(T_PARAMS, 0 * x + 1, y, counts)).all()
    # With the intercept held, the slope has only the information of the rows at x = 1.
    held = jlr.covariance([0, T_PARAMS[1]], x, y, counts, np.full(4, T_PARAMS[0]), intercept=False)
    np.testing.assert_allclose(held, [[0, 0], [0, 1 / (40 * 0.75 * 0.25)]])


@pytest.mark.usefixtures("x64")
def test_covariance_is_the_inverse_hessian_in_its_derivatives_too():
    def by_autodiff(a, X, y, weights):
        return jnp.linalg.inv(jax.hessian(jlr.cost)(a, X, y, weights=weights) * weights.sum())

    def trace_and_slopes(function):
        return jax.jit(jax.value_and_grad(lambda *args: function(*args).trace(), (0, 1, 3)))

    args = np.array([0.1, -0.2, 0.3]), X, Y, WEIGHTS
    actual, expected = (trace_and_slopes(each)(*args) for each in (jlr.covariance, by_autodiff))
    jax.tree.map(partial(np.testing.assert_allclose, atol=1e-12), actual, expected)
