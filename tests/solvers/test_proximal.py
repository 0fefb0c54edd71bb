"""The lasso solver, on each of its routes."""

import json

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import jaxlogreg as jlr
from bench.referee import GeneralReferee
from jaxlogreg.models.penalties.elastic_net import ElasticNet
from jaxlogreg.optimization.plan import thresholds
from jaxlogreg.solvers import conjugate_gradients
from jaxlogreg.solvers.l1_subproblem import QuadraticModel, minimize_model
from tests.support import assert_optimal, in_batches, shared_file

X, y = jlr.datasets.correlated(400, 12)


def assert_zeros_are_exact(fit, X, y, weights=None):
    """By the optimality conditions: a coefficient is 0 exactly if its gradient is inside ±l1."""
    weights = np.ones(len(y)) if weights is None else weights
    residuals = fit.predict_proba(X) - np.equal.outer(y, fit.classes)
    slopes = (residuals.T * weights / weights.sum() @ X)[-1 if fit.is_binary else slice(None)]
    ratios = abs(slopes + fit.l2 * fit.coef) / fit.l1
    assert (ratios < 0.98).any()
    assert not fit.coef[ratios < 0.98].any()
    assert (ratios < 1.02).all()


@pytest.mark.parametrize("l2", [0, 0.01])
@pytest.mark.parametrize("l1", [1e-3, 0.02, 0.3])
def test_small_fit_is_optimal(l1, l2):
    fit = jlr.fit(X, y, l1=l1, l2=l2)
    assert (fit.plan.method, fit.plan.has_hessian) == ("prox-newton", True)
    assert_optimal(fit, X, y, l1=l1, l2=l2)
    assert_zeros_are_exact(fit, X, y)


@pytest.mark.parametrize("seed", range(8))
def test_the_gap_bounds_the_true_one_on_duplicate_columns(seed):
    X, y = jlr.datasets.correlated(60 + 40 * seed, 12, seed, correlation=0.99)
    X[:, 3], l1 = X[:, 2], 10.0 ** -(1 + seed % 4)
    weights = np.random.default_rng(seed).integers(0, 4, len(y)).astype(float)
    referee = GeneralReferee(X, y, l1=l1, weights=weights)
    for tol in (1e-2, 1e-5, 1e-8):
        fit = jlr.fit(X, y, l1=l1, weights=weights, tol=tol)
        assert fit.converged
        assert referee.gap(fit.params) - 1e-14 <= fit.gap <= tol


def test_max_iter_is_reported_in_the_status():
    with pytest.warns(jlr.ConvergenceWarning):
        fit = jlr.fit(X, y, l1=1e-3, max_iter=1)
    assert fit.status is jlr.Status.MAX_ITER
    assert GeneralReferee(X, y, l1=1e-3).gap(fit.params) > 1e-8


@pytest.mark.parametrize(("kind", "l1"), [("correlated", 2e-3), ("rare_events", 2e-5)])
def test_tall_fit_is_optimal(kind, l1):
    X, y = getattr(jlr.datasets, kind)(100_000, 12)
    fit = jlr.fit(X, y, l1=l1)
    assert fit.plan.sample_rows
    assert_optimal(fit, X, y, l1=l1)
    assert_zeros_are_exact(fit, X, y)
    assert fit.n_passes < 20


@pytest.mark.parametrize("n_classes", [3, 4])
def test_classes_are_centred_at_the_median(n_classes):
    X, y = jlr.datasets.correlated(300, 4, n_classes=n_classes)
    fit = jlr.fit(X, y, l1=0.003)
    assert_optimal(fit, X, y, l1=0.003)
    np.testing.assert_allclose(np.median(fit.coef, axis=0), 0, atol=1e-12)
    assert fit.intercept.sum() == pytest.approx(0, abs=1e-12)


def test_a_smooth_solver_refuses_l1_and_lists_alternatives():
    with pytest.raises(ValueError, match=r"cannot take l1\. These can: 'auto', 'prox-newton'"):
        jlr.fit(X, y, l1=0.1, solver="lbfgs")
    with pytest.raises(ValueError, match="l1 must be finite and not negative"):
        jlr.fit(X, y, l1=-1)


def test_the_elastic_net_matches_glmnet_with_factors_on_standardised_columns():
    case = json.loads(shared_file("analysis.json").read_text())["saheart_net"]
    table = pd.read_csv(shared_file(case["file"]))
    data = table[case["features"]], table[case["target"]]
    options = {name: case[name] for name in ("l2", "standardize", "penalty_factors")}
    along = jlr.path(*data, l1=[0.1, 0.05, case["l1"], 0.01], **options).fits[2]
    assert along.plan.is_batch
    for fit in (jlr.fit(*data, l1=case["l1"], **options), along):
        np.testing.assert_allclose(fit.params, case["coef"], rtol=2e-6)


def test_solve_has_a_derivative_in_l1():
    with jax.enable_x64(True):
        params, slope = jax.jvp(lambda l1: jlr.solve(X, y, l1=l1).params, (0.02,), (1.0,))
    fit = jlr.fit(X, y, l1=0.02)
    np.testing.assert_allclose(params, fit.params, rtol=1e-4)
    above, below = (jlr.fit(X, y, l1=0.02 + h, tol=1e-13).params for h in (1e-5, -1e-5))
    np.testing.assert_allclose(slope, (above - below) / 2e-5, rtol=1e-4)


@pytest.mark.parametrize(
    ("n_classes", "form", "l2"),
    [
        (2, np.asarray, 0),
        (2, np.asfortranarray, 0.01),
        (2, sparse.csr_array, 0),
        (3, np.asarray, 0),
        (3, sparse.csr_array, 0.01),
        (6, np.asarray, 0),
    ],
)
def test_wide_data_is_fitted_on_a_few_columns(n_classes, form, l2):
    X, y = jlr.datasets.independent(90, 700)
    X *= abs(X) > 1
    y[::2] = np.arange(45) % n_classes
    weights = np.random.default_rng(0).integers(0, 3, len(y)).astype(float)
    fit = jlr.fit(form(X), y, l1=0.04, l2=l2, weights=weights)
    assert fit.plan.working_set
    assert_optimal(fit, X, y, l1=0.04, l2=l2, weights=weights)
    assert_zeros_are_exact(fit, X, y, weights)
    assert fit.n_passes < 30


def test_wide_data_with_mostly_nonzero_coefficients():
    X, y = jlr.datasets.independent(80, 300)
    fit = jlr.fit(X, y, l1=1e-3, l2=0.1)
    assert_optimal(fit, X, y, l1=1e-3, l2=0.1)
    assert np.count_nonzero(fit.coef) > 200


@pytest.mark.parametrize(
    ("n_classes", "form"), [(2, np.asarray), (2, sparse.csr_array), (3, np.asarray)]
)
def test_too_many_nonzero_coefficients_for_a_hessian(n_classes, form, monkeypatch):
    monkeypatch.setattr(thresholds, "MAX_WORKING_SET_DIMENSION", 0)
    X, y = jlr.datasets.independent(400, 220)
    X *= abs(X) > 1
    y[::4] = n_classes - 1
    fit = jlr.fit(form(X), y, l1=0.005)
    assert fit.plan.working_set
    assert_optimal(fit, X, y, l1=0.005)
    assert_zeros_are_exact(fit, X, y)


@pytest.mark.parametrize(("n_levels", "n_classes"), [(80, 2), (400, 2), (400, 3)])
def test_categorical_columns(n_levels, n_classes):
    rng = np.random.default_rng(0)
    codes, x = rng.permutation(4000) % n_levels, rng.normal(size=4000)
    latent = x + 2 * rng.normal(size=n_levels)[codes] + rng.logistic(size=4000)
    y = np.digitize(latent, [0, 2][: n_classes - 1])
    l1 = 0.12 / n_levels
    fit = jlr.fit(pd.DataFrame({"x": x, "c": pd.Categorical(codes)}), y, l1=l1)
    assert not fit.plan.properties.is_dense
    assert fit.plan.working_set == (n_levels > 200)
    dummies = sparse.csr_array((np.ones(4000), codes, np.arange(4001)))[:, 1:]
    assert_optimal(fit, sparse.hstack([x[:, None], dummies], "csr"), y, l1=l1)
    assert 1 < np.count_nonzero(fit.coef) < fit.coef.size


@pytest.mark.parametrize("seed", range(10))
def test_the_quadratic_model_is_minimised(seed):
    """With fewer rows than columns, most sets of columns have no Newton step."""
    rng = np.random.default_rng(seed)
    inverse_cholesky = rng.normal(size=(20, 40)) + 2 * rng.normal(size=(20, 1))
    hessian, smooth = (
        inverse_cholesky.T @ inverse_cholesky + 1e-9 * np.eye(40),
        rng.normal(size=20) @ inverse_cholesky,
    )

    def solve(target, move):
        return np.linalg.solve(np.where(np.outer(move, move), hessian, np.eye(40)), target * move)

    def solve_inexactly(target, mask):
        return conjugate_gradients(hessian.dot, target, 0.1, mask, 30).solution

    penalty = ElasticNet(np.zeros(40), np.full(40, 0.3))
    problem = penalty, np.zeros(40), smooth
    with np.errstate(all="ignore"):
        end = minimize_model(QuadraticModel(hessian.__rmatmul__, solve), *problem, 1e-8)[0]
        near = minimize_model(
            QuadraticModel(hessian.dot, solve_inexactly, 0, 1000), *problem, 0.01
        )[0]
    left, nearly, first = (
        np.linalg.norm(penalty.subgradient(at, smooth + hessian @ at))
        for at in (end, near, 0 * end)
    )
    assert left < 1e-8 * first
    assert nearly < 0.01 * first


def test_many_classes_with_too_costly_a_hessian():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1500, 200)) + 0.5 * rng.normal(size=(1500, 1))
    y = (X[:, :20] / 3 + rng.gumbel(size=(1500, 20))).argmax(1)
    for given in (X, y), (in_batches(X, y),):
        fit = jlr.fit(*given, l1=0.01)
        assert (fit.converged, fit.plan.has_hessian) == (True, False)
        assert_zeros_are_exact(fit, X, y)
