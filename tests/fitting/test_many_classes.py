"""The routes that only a fit of many classes takes."""

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

import jaxlogreg as jlr
from bench.cases import make_embeddings
from jaxlogreg.optimization import objective
from tests.support import assert_optimal

RNG = np.random.default_rng(0)
y = np.arange(2400) % 30
X = RNG.normal(0, 0.4, (30, 40))[y] + RNG.standard_normal((2400, 40))


def compute_optimal_cost(l2):
    model = LogisticRegression(alpha=l2 * len(y), solver="newton-cg", tol=1e-9).fit(X, y)
    loss = -model.predict_log_proba(X)[np.arange(len(y)), y].mean()
    return loss + l2 / 2 * (model.coef_**2).sum()


def test_a_sweep_is_one_batch_on_one_gram_matrix():
    path = jlr.path(X, y, l2=[0.1, 0.01, 0.001])
    for fit in path.fits:
        assert fit.converged
        assert fit.plan.is_batch
        assert fit.plan.has_fixed_gram
        assert fit.cost == pytest.approx(compute_optimal_cost(fit.l2), rel=1e-8)


def test_logits_that_are_too_many_to_store_are_recomputed(monkeypatch):
    monkeypatch.setattr(objective, "MAX_KEPT_LOGITS", 0)
    fit = jlr.fit(X, y, l2=0.01)
    assert fit.converged
    assert fit.cost == pytest.approx(compute_optimal_cost(0.01), rel=1e-8)


@pytest.mark.parametrize("exponent", [0, 0.7])
def test_balanced_and_imbalanced_classes_take_few_passes(exponent):
    X, y = make_embeddings(6000, 96, 0, 30)
    is_kept = np.random.default_rng(0).random(len(y)) < (y + 1.0) ** -exponent
    X, y, l2 = X[is_kept], y[is_kept], 1 / is_kept.sum()
    fit = jlr.fit(X, y, l2=l2)
    assert fit.plan.preconditioner == "shared Gram"
    assert_optimal(fit, X, y, l2=l2)
    # One centre and one curvature for all the classes takes twice as many.
    assert fit.n_passes <= 16


def test_weight_on_rows_that_the_certificate_does_not_sample():
    X, y = make_embeddings(6000, 96, 0, 30)
    weights = np.arange(len(y)) % 5 * 0.3 * (np.arange(len(y)) % 11 > 0)
    fit = jlr.fit(X, y, l2=1e-3, weights=weights)
    assert fit.converged
    assert_optimal(fit, X, y, l2=1e-3, weights=weights)


@pytest.mark.parametrize("outlier", [1e3, 1e6])
def test_an_outlier_does_not_spoil_the_class_centres(outlier):
    X, y = make_embeddings(700, 1100, 0, 5)
    X[3, 0] = outlier
    fit = jlr.fit(X, y, l2=1e-3)
    assert not fit.plan.has_hessian
    assert fit.converged
    assert fit.n_passes < 300


def test_classes_of_very_unequal_weight_take_few_products_to_certify():
    X, y = make_embeddings(1200, 10, 0, 120)
    fit = jlr.fit(X, y, l2=1e-3, weights=np.geomspace(1, 1e-6, 120)[y])
    assert fit.converged
    assert fit.n_passes < 100
