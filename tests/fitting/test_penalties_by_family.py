"""Bounds and groups in the ordinal, conditional and multilabel families, against SciPy."""

import numpy as np
import pytest
from scipy import optimize, special

import jaxlogreg as jlr

RNG = np.random.default_rng(0)
X = RNG.normal(size=(240, 4))
LATENT = X @ [1, -1, 0.05, 0] + RNG.logistic(size=240)
LEVELS, SETS = np.digitize(LATENT, [-1, 1]), np.arange(240) // 4
CASES = (LATENT.reshape(-1, 4).argmax(1)[:, None] == np.arange(4)).ravel()
GROUPS = [0, 0, 1, 1]


def compute_ordinal_loss(params):
    edges, logits = np.r_[-np.inf, params[:2], np.inf], X @ params[2:]
    upper, lower = special.expit([edges[LEVELS + 1] - logits, edges[LEVELS] - logits])
    return -np.log(upper - lower).mean()


def compute_conditional_loss(params):
    return -special.log_softmax((X @ params).reshape(-1, 4), 1).ravel()[CASES].sum() / len(X)


FAMILIES = {
    "ordinal": (LEVELS, {}, compute_ordinal_loss, [-1.0, 1.0]),
    "conditional": (CASES, {"groups": SETS}, compute_conditional_loss, []),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_bounds(family):
    y, options, compute_loss, thresholds = FAMILIES[family]
    fit = jlr.fit(X, y, family=family, lower_bounds=0, upper_bounds=0.3, **options)
    bounds = [(None, None)] * len(thresholds) + [(0, 0.3)] * 4
    start = np.append(thresholds, np.zeros(4))
    expected = optimize.minimize(compute_loss, start, jac="3-point", bounds=bounds, tol=1e-13).x
    assert (fit.converged, *fit.coef[:2]) == (True, 0.3, 0)
    np.testing.assert_allclose(fit.params, expected, atol=1e-5)


@pytest.mark.parametrize("family", FAMILIES)
def test_group_path(family):
    y, options, compute_loss, thresholds = FAMILIES[family]
    path = jlr.path(X, y, family=family, l1="auto", l1_groups=GROUPS, n_penalties=20, **options)
    fit = path.fits[2]

    def compute_cost(params):
        penalty = fit.l1 * np.sqrt(2) * np.linalg.norm(params[-2:])
        return compute_loss(np.append(params, [0, 0])) + penalty

    start = np.append(thresholds, [0.1, -0.1])
    expected = optimize.minimize(compute_cost, start, method="Nelder-Mead", tol=1e-9).x
    assert path.converged.all()
    assert [np.count_nonzero(path.fits[index].coef) for index in (0, 2, -1)] == [0, 2, 4]
    np.testing.assert_allclose(fit.params[:-2], expected, atol=1e-5)


def test_a_bound_blocks_an_ordinal_separation():
    X_separated = np.column_stack([X[:, 0], (LEVELS == 2) * (X[:, 2] > 1)])
    fit = jlr.fit(X_separated, LEVELS, family="ordinal", upper_bounds=3)
    assert (fit.converged, fit.coef[1]) == (True, 3)
    with pytest.raises(jlr.SeparationError):
        jlr.fit(X_separated, LEVELS, family="ordinal", lower_bounds=0)


@pytest.mark.parametrize(
    "options", [{"lower_bounds": 0, "upper_bounds": 0.3}, {"l1": 0.06, "l1_groups": GROUPS}]
)
def test_each_label_is_its_own_fit(options):
    labels = np.column_stack([LEVELS > 0, LEVELS < 2, CASES])
    fit = jlr.fit(X, labels, family="multilabel", **options)
    expected = np.array([jlr.fit(X, y, **options).params for y in labels.T])
    np.testing.assert_allclose(fit.params, expected, atol=1e-4)
    np.testing.assert_array_equal(fit.params == 0, expected == 0)


def test_labels_share_no_group():
    with pytest.raises(ValueError, match="each label"):
        jlr.fit(X, X[:, :2] > 0, family="multilabel", l1=0.1, l1_groups="classes")
