"""Inputs on which well-known libraries return a wrong answer, and the kinds that they stand for."""

import warnings

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxlogreg as jlr
from bench.referee import Referee
from tests.support import SOLVERS, T_PARAMS, assert_proved, reference, table_t

X, Y = table_t()
SLOPE = T_PARAMS[1]
FOUR = np.array([[0.0], [0.0], [1.0], [1.0]])


def counted(*groups):
    x, y, counts = np.transpose(groups)
    return np.repeat(x, counts.astype(int))[:, None], np.repeat(y, counts.astype(int))


def with_outlier(size):
    return np.vstack([X, [size]]), np.append(Y, 1)


# Each is (X, y, weights, intercept or None, slope, relative tolerance).
HARD = {
    "year": (X + 2020, Y, None, None, SLOPE, 1e-6),
    "timestamp": (X + 1.7e9, Y, None, None, SLOPE, 1e-6),
    "tiny units": (X * 1e-6, Y, None, T_PARAMS[0], SLOPE * 1e6, 1e-6),
    "huge units": (X * 1e6, Y, None, T_PARAMS[0], SLOPE / 1e6, 1e-6),
    "absurd units": (X * 1e-200, Y, None, T_PARAMS[0], SLOPE * 1e200, 1e-6),
    "outlier": (*with_outlier(1e8), None, *T_PARAMS, 1e-6),
    "far outlier": (*with_outlier(1e15), None, *T_PARAMS, 1e-6),
    "sentinel": (*with_outlier(1e30), None, *T_PARAMS, 1e-6),
    "float32 year": ((X + 2020).astype(np.float32), Y, None, None, SLOPE, 1e-6),
    "rare events": (FOUR, [1, 0, 1, 0], [10, 1e6, 30, 1e6], -11.512925, 1.098612, 1e-6),
    "needs damping": (
        *counted((0, 0, 50), (0, 1, 1), (0.001, 0, 50), (100, 0, 1), (-1, 0, 5), (-1, 1, 10)),
        *(None, -4.603050, -5.296345, 1e-6),
    ),
    "counts": (FOUR, [1, 0, 1, 0], [10, 30, 30, 10], *T_PARAMS, 1e-6),
    "tiny weights": (FOUR, [1, 0, 1, 0], np.array([1, 3, 3, 1]) * 1e-200, *T_PARAMS, 1e-6),
    "enormous weight": (FOUR, [1, 0, 1, 0], [1, 3, 3e15, 1e15], *T_PARAMS, 1e-6),
    "proportions": (FOUR[1:3], [0.25, 0.75], [40, 40], *T_PARAMS, 1e-6),
    "weightless outlier": (*with_outlier(-1e200), np.arange(81) < 80, *T_PARAMS, 1e-6),
}


@pytest.mark.parametrize("solver", ["auto", "newton"])
@pytest.mark.parametrize("name", HARD)
def test_hard_cases(name, solver):
    X, y, weights, intercept, slope, tolerance = HARD[name]
    fit = jlr.fit(X, y, weights=weights, solver=solver)
    assert fit.converged
    assert fit.coef[0] == pytest.approx(slope, rel=tolerance)
    assert intercept is None or fit.intercept == pytest.approx(intercept, rel=tolerance)
    assert not jax.config.jax_enable_x64


# Without a Hessian, a solver cannot get past these, and must say so.
BEYOND_GRADIENTS = {"outlier", "far outlier", "sentinel"}


@pytest.mark.parametrize("solver", SOLVERS[2:])
@pytest.mark.parametrize("name", HARD)
def test_other_solvers_are_right_or_say_so(name, solver):
    X, y, weights, _, slope, _ = HARD[name]
    with warnings.catch_warnings(record=True, action="always") as caught:
        fit = jlr.fit(X, y, weights=weights, solver=solver, max_iter=2000)
    if fit.converged:
        assert fit.coef[0] == pytest.approx(slope, rel=1e-3)
        assert fit.cost <= jlr.fit(X, y, weights=weights).cost * (1 + 1e-8)
    else:
        assert name in BEYOND_GRADIENTS
        assert [warning.category for warning in caught] == [jlr.ConvergenceWarning]


def test_raw_breast_cancer():
    _, X, y, _ = reference("breast_cancer_l2")
    assert jlr.fit(X, y, l2=1 / 569).cost == pytest.approx(0.0945423747, abs=1e-10)


@pytest.mark.parametrize("residue", [1e-5, 1e-7, 1e-9])
def test_nearly_collinear_columns_are_kept(residue):
    X, y = jlr.datasets.independent(300, 3)
    mixed = np.column_stack([X[:, :2], X[:, 0] - X[:, 1] + residue * X[:, 2]])
    fit = jlr.fit(mixed, y)
    assert fit.converged
    np.testing.assert_allclose(fit.predict_proba(mixed), jlr.fit(X, y).predict_proba(X), atol=1e-5)


def test_a_tiny_penalty_on_repeated_columns():
    fit = jlr.fit(np.hstack([X, X]), Y, l2=1e-16)
    assert fit.converged
    assert fit.coef.sum() == pytest.approx(SLOPE)


seeds = st.integers(0, 10**6)


def ordinary(seed, n_rows=None):
    rng = np.random.default_rng(seed)
    return *jlr.datasets.correlated(n_rows or int(rng.integers(150, 400)), 3, seed), rng


@given(seeds, st.floats(-9, 9), st.floats(0, 7), st.sampled_from(["auto", "newton"]))
def test_shifting_and_rescaling_columns(seed, log_scale, log_shift, solver):
    X, y, rng = ordinary(seed)
    moved = (X + 10**log_shift * X.std(axis=0) * rng.normal(size=3)) * 10 ** (
        log_scale * rng.random(3)
    )
    actual = jlr.fit(moved, y, solver=solver).predict_proba(moved)
    np.testing.assert_allclose(actual, jlr.fit(X, y).predict_proba(X), atol=1e-6)


@given(seeds, st.sampled_from([0.0, 0.01]))
def test_permuting_rows_and_swapping_weights_for_repeats(seed, l2):
    X, y, rng = ordinary(seed)
    weights = rng.integers(0, 4, len(y))
    rows = rng.permutation(np.repeat(np.arange(len(y)), weights))
    weighted = jlr.fit(X, y, weights=weights, l2=l2).predict_proba(X)
    np.testing.assert_allclose(
        jlr.fit(X[rows], y[rows], l2=l2).predict_proba(X), weighted, atol=1e-7
    )


@pytest.mark.parametrize("solver", SOLVERS)
@given(seeds, st.sampled_from([1e-3, 1e-8]), st.sampled_from([0.0, 1e-6, 1.0]))
def test_converged_is_never_a_lie(solver, seed, tol, l2):
    # bfgs compiles for each shape.
    X, y, rng = ordinary(seed, 250 if solver == "bfgs" else None)
    weights = np.exp(rng.choice([0, 3]) * rng.normal(size=len(y)))
    X[rng.integers(len(y), size=2), rng.integers(3, size=2)] *= 10 ** rng.uniform(0, 8, 2)
    if rng.random() < 0.3:
        X[:, 2] = X[:, 1] + 1e-4 * np.median(abs(X[:, 1])) * rng.normal(size=len(y))
    problem = {"l2": l2, "weights": weights, "offset": rng.choice([0, 3]) * rng.normal(size=len(y))}
    with warnings.catch_warnings(action="ignore", category=jlr.ConvergenceWarning):
        fit = jlr.fit(X, y, solver=solver, tol=tol, max_iter=500, **problem)
    if solver in ("auto", "newton"):
        assert_proved(fit, X, y, tol, **problem)
    assert not fit.converged or Referee(X, y, **problem).gap(fit.params) <= tol


@pytest.mark.parametrize("kind", ["every 1,001st", "narrow kernel"])
def test_weight_on_few_rows_of_many(kind):
    X, y = jlr.datasets.independent(270_001, 20)
    weights = {
        "every 1,001st": 1.0 * (np.arange(len(y)) % 1001 == 0),
        "narrow kernel": np.exp(-((X[:, 0] / 0.003) ** 2)),
    }[kind]
    kept = weights > 0
    assert_proved(jlr.fit(X, y, weights=weights), X[kept], y[kept], weights=weights[kept])
