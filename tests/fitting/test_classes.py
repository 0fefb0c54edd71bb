"""More than two classes."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import log_softmax, softmax

import jaxlogreg as jlr
from jaxlogreg.models.families.multinomial import softmax_loss
from tests.support import SOLVERS, assert_optimal, reference

X, y = jlr.datasets.correlated(300, 4, n_classes=3)


@given(
    st.lists(st.sampled_from([0, 0, 1.5, -3, 40, -700]), min_size=3, max_size=3), st.integers(0, 2)
)
def test_the_loss_and_its_derivatives(logits, label):
    logits, p = np.array(logits, float), softmax(logits)
    others = (1 - np.eye(3)) @ p
    with jax.enable_x64(True):
        loss, grad, hessian = _derivatives(logits, label)
    np.testing.assert_allclose(loss, -log_softmax(logits)[label], atol=1e-15)
    np.testing.assert_allclose(grad, np.where(np.arange(3) == label, -others, p), atol=1e-300)
    expected = np.where(np.eye(3), p * others, -np.outer(p, p))
    np.testing.assert_allclose(hessian, expected, atol=1e-300)


@jax.jit
def _derivatives(logits, label):
    return [
        f(logits, label) for f in (softmax_loss, jax.grad(softmax_loss), jax.hessian(softmax_loss))
    ]


def test_hsb2():
    case, X, y, _ = reference("hsb2")
    fit = jlr.fit(X, y)
    assert fit.classes.tolist() == case["classes"]
    assert not fit.params[0].any()
    np.testing.assert_allclose(fit.params[1:], case["coef"], rtol=1e-6)
    table = jlr.summary(fit, X, y)
    np.testing.assert_allclose(table.std_errors[1:], case["std_errors"], rtol=1e-6)
    robust = jlr.summary(fit, X, y, cov="HC0")
    np.testing.assert_allclose(robust.std_errors[1:], case["hc0_std_errors"], rtol=1e-6)
    for name in ("loglik", "null_deviance", "aic"):
        assert getattr(table, name) == pytest.approx(case[name], rel=1e-9)
    assert "vocational: x2" in str(table)
    assert "academic: " not in str(table)
    empty = jlr.stats.lr_test(jlr.fit(X[:, :0], y), fit)
    assert (empty.df, empty.p_value) == (6, pytest.approx(table.lr_p_value))


def test_iris():
    case, X, y, _ = reference("iris_l2")
    fit = jlr.fit(X, y, l2=case["l2"])
    np.testing.assert_allclose(fit.params, case["coef"], rtol=1e-6)
    assert jlr.summary(fit, X, y).loglik == pytest.approx(case["loglik"], rel=1e-7)
    with pytest.raises(jlr.SeparationError, match="quasi-complete"):
        jlr.fit(X, y)


@pytest.mark.parametrize("solver", SOLVERS)
def test_every_solver(solver):
    for l2 in (0, 0.01):
        assert_optimal(jlr.fit(X, y, solver=solver, l2=l2), X, y, l2=l2)


def test_tall_data_with_a_rare_class():
    X, y = jlr.datasets.correlated(60_000, 6, n_classes=4)
    kept = (y != 2) | (np.arange(len(y)) % 100 == 0)
    order = np.flatnonzero(kept)[np.argsort(y[kept])]
    X, y, weights = X[order], y[order], 1.0 + order % 3
    fit = jlr.fit(X, y, weights=weights)
    assert_optimal(fit, X, y, weights=weights)
    assert fit.n_passes < 15


def test_faults_are_diagnosed():
    with pytest.raises(jlr.SeparationError, match="has complete separation: column x1 "):
        jlr.fit(X, np.digitize(X[:, 1], np.quantile(X[:, 1], [0.3, 0.6])))
    with pytest.warns(jlr.CollinearityWarning):
        fit = jlr.fit(np.column_stack([X[:, :3], X[:, 0] - X[:, 1]]), y)
    np.testing.assert_allclose(fit.params[:, :4], jlr.fit(X[:, :3], y).params, rtol=1e-6)


def test_an_outlier_does_not_fool_the_proof():
    wild = X.copy()
    wild[0, 0] = 1e8
    fit = jlr.fit(wild, y)
    assert fit.converged
    rest = jlr.fit(X[1:], y[1:])
    kept_at_zero = jlr.fit(X[:, 1:], y)
    assert 299 / 300 * rest.cost - 1e-9 <= fit.cost <= kept_at_zero.cost + 1e-9


def test_prediction_and_the_report():
    labels = np.array(["a", "b", "c"])[y]
    fit = jlr.fit(X, labels, l2=0.01)
    expected = softmax(X @ fit.coef.T + fit.intercept, axis=1)
    np.testing.assert_allclose(fit.predict_proba(X), expected)
    guessed = expected.argmax(axis=1)
    np.testing.assert_array_equal(fit.predict(X), fit.classes[guessed])
    report = jlr.evaluate(fit, X, labels)
    assert report.confusion[0, 2] == np.sum((y == 0) & (guessed == 2))
    assert report.class_accuracy[1] == np.mean(guessed[y == 1] == 1)
    assert report.log_loss == pytest.approx(-np.log(expected[np.arange(300), y]).mean())
    assert report.brier == pytest.approx(np.sum((expected - np.eye(3)[y]) ** 2) / 300)
    assert f"{np.mean(guessed == y):.2%}" in str(report)


def test_compare_uses_the_textbook_variables():
    race = jlr.compare(X, y, ["newton", jlr.solvers.GradientDescent(1e-5)], max_iter=20)
    assert race.runs["newton"].converged
    residuals = 1 / 3 - np.eye(3)[y]
    first = race.runs["GradientDescent(step_size=1e-05)"].trace.params[0]
    np.testing.assert_allclose(first[:, 1:], -1e-5 * residuals.T @ X / 300)


def test_leave_one_out_is_near_the_exact_one():
    rows = np.arange(100)
    losses = []
    for row in rows:
        fit = jlr.fit(X[rows[rows != row]], y[rows[rows != row]], l2=0.02 * 100 / 99)
        losses.append(-np.log(fit.predict_proba(X[[row]])[0, y[row]]))
    tuned = jlr.tune(X[rows], y[rows], method="loo", penalties=[0.02])
    assert tuned.losses[0] == pytest.approx(np.mean(losses), rel=5e-3)
    with pytest.warns(jlr.TuningWarning):
        assert jlr.tune(X, y, penalties=[1e4, 1e-3]).best.l2 == 1e-3


def test_bootstrap():
    resampled = jlr.bootstrap(X, y, 200)
    errors = jlr.summary(jlr.fit(X, y), X, y).std_errors
    np.testing.assert_allclose(resampled.std_errors[1:], errors[1:], rtol=0.3)
    assert resampled.interval().shape == (3, 5, 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"y": y + 0.5}, "continuous"),
        ({"offset": y}, "offset is for two classes"),
        ({"firth": True}, "firth=True is for two classes"),
        ({"loss": lambda z, y: z * z}, "loss= is for two classes"),
        ({"positive": 1}, "positive= is for two classes"),
        ({"weights": y != 1}, "class 1 has weight 0"),
        ({"init": np.zeros(5)}, "each of 3 classes"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(ValueError, match=message):
        jlr.fit(**{"X": X, "y": y, **options})
