"""`evaluate`'s metrics against scikit-learn's, and calibration on held-out rows."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import chi2
from sklearn import metrics
from sklearn.linear_model import LogisticRegression

import jaxlogreg as jlr
from jaxlogreg.stats import evaluation

RNG = np.random.default_rng(0)
X = RNG.standard_normal((500, 3))
NOISY = X @ RNG.standard_normal((3, 5)) + RNG.gumbel(size=(500, 5))
y, Y = NOISY.argmax(1), NOISY > 1.5
WEIGHTS = pytest.mark.parametrize("weights", [None, RNG.integers(0, 4, 300) / 2])


def compute_slope(probabilities, outcomes, weights):
    logits = np.log(probabilities / (1 - probabilities))[:, None]
    model = LogisticRegression(alpha=0, solver="newton-cholesky", tol=1e-12)
    return model.fit(logits, outcomes, weights).coef_.item()


def evaluate_and_compare(labels, weights, average, top_k=None, **options):
    fit = jlr.fit(X[:200], labels[:200], l2=0.03, **options)
    report = jlr.evaluate(fit, X[200:], labels[200:], weights=weights, top_k=top_k)
    predicted, probabilities = fit.predict(X[200:]), fit.predict_proba(X[200:])
    scores = probabilities[:, 1] if fit.is_binary else probabilities
    expected = metrics.precision_recall_fscore_support(
        labels[200:], predicted, average=average, sample_weight=weights, zero_division=0
    )
    assert (report.precision, report.recall, report.f1) == pytest.approx(expected[:3])
    assert report.average_precision == pytest.approx(
        metrics.average_precision_score(labels[200:], scores, sample_weight=weights)
    )
    assert "Average precision" in str(report)
    return report, predicted, scores


@WEIGHTS
def test_two_classes(weights):
    report, _, scores = evaluate_and_compare(Y[:, 0], weights, "binary")
    assert report.calibration_slope == pytest.approx(compute_slope(scores, Y[200:, 0], weights))


@WEIGHTS
def test_many_classes(weights):
    report, predicted, scores = evaluate_and_compare(y, weights, "macro", top_k=2)
    expected = metrics.top_k_accuracy_score(y[200:], scores, k=2, sample_weight=weights)
    assert report.top_k_accuracy == pytest.approx(expected)
    expected = compute_slope(scores.max(1), predicted == y[200:], weights)
    assert report.calibration_slope == pytest.approx(expected)


@WEIGHTS
def test_many_labels(weights):
    report, predicted, scores = evaluate_and_compare(Y, weights, "macro", family="multilabel")
    options = {"sample_weight": weights}
    assert report.auc == pytest.approx(metrics.roc_auc_score(Y[200:], scores, **options))
    expected = metrics.f1_score(Y[200:], predicted, average="micro", **options)
    assert report.micro_f1 == pytest.approx(expected)
    expected = metrics.accuracy_score(Y[200:], predicted, **options)
    assert report.subset_accuracy == pytest.approx(expected)
    assert report.to_columns()["label"] == list(range(5))


def test_soft_labels_count_as_weighted_cases():
    soft = RNG.dirichlet(np.ones(5), 500) / 2 + np.eye(5)[y] / 2
    fit = jlr.fit(X, soft, family="multinomial")
    report = jlr.evaluate(fit, X, soft, top_k=3)
    labels = np.tile(np.arange(5), 500)
    expected = jlr.evaluate(fit, np.repeat(X, 5, 0), labels, weights=soft.ravel(), top_k=3)
    for name in ("brier", "f1", "average_precision", "top_k_accuracy", "confusion"):
        np.testing.assert_allclose(getattr(report, name), getattr(expected, name), err_msg=name)


def test_quadratic_results_are_omitted_for_very_many_classes(monkeypatch):
    fit = jlr.fit(X, y)
    expected = jlr.evaluate(fit, X, y)
    monkeypatch.setattr(evaluation, "MAX_CONFUSION_CLASSES", 4)
    report = jlr.evaluate(fit, X, y)
    assert (report.confusion, report.f1) == (None, expected.f1)
    assert "True" not in str(report)


@pytest.mark.parametrize(("factor", "shift"), [(1e-6, 0), (1e3, 0), (1, 1e3), (-5, 20)])
def test_slope_of_a_model_that_is_far_from_calibrated(factor, shift):
    X, y = jlr.datasets.independent(300, 3)
    fit = jlr.fit(X, y)
    distorted = replace(fit, params=factor * fit.params + [shift, 0, 0, 0])
    assert jlr.evaluate(distorted, X, y).calibration_slope == pytest.approx(1 / factor)


def test_slope_of_separated_rows_is_undefined():
    fit = jlr.fit(X, Y[:, 0])
    assert np.isnan(jlr.evaluate(fit, X, fit.predict(X)).calibration_slope)


def test_bad_top_k_is_refused():
    with pytest.raises(ValueError, match="top_k=6 is more than"):
        jlr.evaluate(jlr.fit(X, y), X, y, top_k=6)
    with pytest.raises(ValueError, match="top_k is for"):
        jlr.evaluate(jlr.fit(X, y == 0), X, y == 0, top_k=1)


def test_hosmer_lemeshow_on_held_out_rows():
    fit = jlr.fit(X[:200], Y[:200, 0], l2=0.01)
    test = jlr.stats.hosmer_lemeshow(fit, X[200:], Y[200:, 0])
    probabilities = fit.predict_proba(X[200:])[:, 1]
    bins = np.argsort(probabilities).reshape(10, 30)
    observed, expected = Y[200:, 0][bins].sum(1), probabilities[bins].sum(1)
    statistic = ((observed - expected) ** 2 / (expected * (1 - expected / 30))).sum()
    assert (test.statistic, test.p_value) == pytest.approx((statistic, chi2.sf(statistic, 10)))
    assert jlr.stats.hosmer_lemeshow(fit, X[300:], Y[300:, 0], held_out=True).df == 10


@pytest.mark.parametrize(("labels", "family"), [(y, None), (Y, "multilabel")])
def test_calibration_plot_of_many_classes(labels, family):
    from matplotlib.figure import Figure

    fit = jlr.fit(X, labels, family=family)
    ax = jlr.plot.calibration(fit, X, labels, bins=1, ax=Figure().subplots())
    probabilities = fit.predict_proba(X)
    expected = [probabilities, Y] if family else [probabilities.max(1), fit.predict(X) == y]
    np.testing.assert_allclose(ax.lines[0].get_xydata()[0], list(map(np.mean, expected)))
