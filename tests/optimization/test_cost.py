import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from scipy.special import expit

import jaxlogreg as jlr

M, N = 12, 3
gradient, hessian = jax.jit(jax.grad(jlr.cost)), jax.jit(jax.hessian(jlr.cost))

seeds = st.integers(0, 2**32 - 1)
sizes = st.sampled_from([0.0, 1e-3, 1.0, 40.0, 800.0])
penalties = st.floats(0, 10)
dtypes = st.sampled_from([np.float32, np.float64])


def problem(seed, size, dtype):
    """Values on a grid of sixteenths, so that logits are exact even in float32."""
    rng = np.random.default_rng(seed)
    X = np.round(16 * rng.normal(size=(M, N))) / 16
    a = size * np.round(16 * rng.normal(size=N + 1)) / 16
    return a.astype(dtype), X.astype(dtype), rng.integers(0, 2, M).astype(dtype)


def analytic(a, X, y, l2, weights=1.0, offset=0.0):
    a, X, y = (np.asarray(values, float) for values in (a, X, y))
    design, L = np.column_stack([np.ones(len(X)), X]), np.diag([0.0] + [1.0] * X.shape[1])
    share = np.broadcast_to(weights, y.shape) / np.broadcast_to(weights, y.shape).sum()
    z = design @ a + offset
    h = expit(z)
    curvature = share * h * expit(-z)
    return design.T @ (share * (h - y)) + l2 * L @ a, design.T * curvature @ design + l2 * L


def assert_close(actual, expected, dtype):
    assert actual.dtype == dtype
    rounding = 20 * np.finfo(dtype).eps
    np.testing.assert_allclose(actual, expected, rtol=rounding, atol=rounding)


@given(seeds, sizes, penalties, dtypes)
@example(0, 0.0, 0.0, np.float32)
@example(0, 800.0, 0.0, np.float32)
def test_gradient_is_the_analytic_one(seed, size, l2, dtype):
    a, X, y = problem(seed, size, dtype)
    with jax.enable_x64(dtype is np.float64):
        assert_close(gradient(a, X, y, l2), analytic(a, X, y, l2)[0], dtype)


@given(seeds, sizes, penalties, dtypes)
def test_gradient_is_the_textbook_one_when_l2_is_lambda_over_m(seed, size, strength, dtype):
    a, X, y = problem(seed, size, dtype)
    design = np.column_stack([np.ones(M), X])
    textbook = design.T @ (expit(design @ a) - y) / M + strength / M * np.append(0, a[1:])
    with jax.enable_x64(dtype is np.float64):
        assert_close(gradient(a, X, y, strength / M), textbook, dtype)


@given(seeds, sizes, penalties, dtypes)
@example(0, 0.0, 0.0, np.float32)
@example(0, 800.0, 0.0, np.float32)
def test_hessian_is_the_analytic_one(seed, size, l2, dtype):
    a, X, y = problem(seed, size, dtype)
    with jax.enable_x64(dtype is np.float64):
        assert_close(hessian(a, X, y, l2), analytic(a, X, y, l2)[1], dtype)


@given(seeds, sizes)
def test_weights_offsets_and_proportions(seed, size):
    a, X, _ = problem(seed, size, np.float64)
    rng = np.random.default_rng(seed)
    y, extra = rng.random(M), {"weights": rng.integers(0, 4, M) + np.eye(M)[0], "offset": X[:, 0]}
    expected = analytic(a, X, y, 0.1, **extra)
    with jax.enable_x64(True):
        assert_close(gradient(a, X, y, 0.1, **extra), expected[0], np.float64)
        assert_close(hessian(a, X, y, 0.1, **extra), expected[1], np.float64)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("y", [0, 1])
@pytest.mark.parametrize("logit", [0, 18, -18, 40, -40, 800, -800])
def test_tails_keep_their_digits(logit, y, dtype):
    args = np.array([logit, 0], dtype), np.zeros((1, 1), dtype), np.array([y])
    sign, close = 1 - 2 * y, {"rel": 1e-5, "abs": 0}
    with jax.enable_x64(dtype is np.float64):
        assert float(jlr.cost(*args)) == pytest.approx(np.logaddexp(0, sign * logit), **close)
        assert float(gradient(*args)[0]) == pytest.approx(sign * expit(sign * logit), **close)
        assert float(hessian(*args)[0, 0]) == pytest.approx(expit(logit) * expit(-logit), **close)


@pytest.mark.parametrize(
    "bad", [{"y": [-1, 1]}, {"y": [0, 2]}, {"weights": [-1, 3]}, {"l2": -1.0}], ids=str
)
def test_values_out_of_range_give_nan(bad):
    arguments = {"X": jnp.ones((2, 1)), "y": [0, 1]} | bad
    value, grad = jax.value_and_grad(lambda a: jlr.cost(a, **arguments))(jnp.zeros(2))
    assert np.isnan(value)
    assert np.isnan(grad).all()


def test_wrong_shapes_are_named():
    with pytest.raises(ValueError, match=r"a has shape \(1,\)"):
        jlr.cost([0.0], [[1.0], [2.0]], [0, 1])
    with pytest.raises(ValueError, match=r"y must have shape \(2,\), not \(2, 1\)"):
        jlr.cost([0.0, 0.0], [[1.0], [2.0]], [[0], [1]])
