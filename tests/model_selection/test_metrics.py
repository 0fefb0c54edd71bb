"""`tune(metric=, l1_ratio=)`."""

import numpy as np
import pytest
from sklearn import metrics

import jaxlogreg as jlr

pytestmark = pytest.mark.filterwarnings("ignore::jaxlogreg.TuningWarning")

RNG = np.random.default_rng(0)
X = RNG.standard_normal((240, 6))
NOISY = X @ RNG.standard_normal((6, 4)) / 2 + RNG.gumbel(size=(240, 4))
LABELS = {"binomial": NOISY[:, 0] > 1, "multinomial": NOISY.argmax(1), "multilabel": NOISY > 1}
PENALTIES, ROWS = [1.0, 0.1, 0.001], np.arange(240)


def compute_score(metric, fit, X, y, weights):
    if metric == "auc" and not fit.is_binary:
        probabilities = fit.predict_proba(X)
        return metrics.roc_auc_score(y, probabilities, multi_class="ovr", sample_weight=weights)
    return getattr(jlr.evaluate(fit, X, y, weights=weights), metric)


@pytest.mark.parametrize("family", LABELS)
@pytest.mark.parametrize("metric", ["log_loss", "accuracy", "auc", "average_precision", "brier"])
def test_scores_are_those_of_refits(metric, family):
    y, weights = LABELS[family], 0.5 + ROWS % 3
    folds = [(index != ROWS % 2, index == ROWS % 2) for index in range(2)]
    options = {"family": family, "tol": 1e-13}
    tuned = jlr.tune(
        X, y, metric=metric, penalties=PENALTIES, folds=folds, weights=weights, **options
    )

    def score(l2, train, test):
        fit = jlr.fit(X[train], y[train], l2=l2, weights=weights[train], **options)
        return compute_score(metric, fit, X[test], y[test], weights[test])

    expected = np.mean([[score(l2, *fold) for fold in folds] for l2 in PENALTIES], 1)
    np.testing.assert_allclose(tuned.scores, expected, rtol=1e-5)
    sign = 1 if metric in ("log_loss", "brier") else -1
    assert tuned.best.l2 == PENALTIES[(sign * expected).argmin()]
    assert "best" in str(tuned)


@pytest.mark.parametrize("metric", ["accuracy", "auc"])
def test_leave_one_out_agrees_with_many_folds(metric):
    y = LABELS["binomial"]
    tuned = jlr.tune(X, y, method="loo", metric=metric, penalties=[0.1], rule="1se")
    logits = np.array(
        [jlr.fit(X[i != ROWS], y[i != ROWS], l2=0.1).decision_function(X[[i]])[0] for i in ROWS]
    )
    expected = metrics.roc_auc_score(y, logits) if metric == "auc" else np.mean((logits > 0) == y)
    assert tuned.scores[0] == pytest.approx(expected, abs=1e-3)
    assert 0.01 < tuned.score_errors[0] < 0.06


def test_l1_ratio_divides_each_penalty():
    y = LABELS["multinomial"]
    validation, ratios = (X[150:], y[150:]), [0, 0.25, 1]
    tuned = jlr.tune(X[:150], y[:150], l1_ratio=ratios, penalties=PENALTIES, validation=validation)
    fits = [
        jlr.fit(X[:150], y[:150], l1=ratio * value, l2=(1 - ratio) * value)
        for ratio in ratios
        for value in PENALTIES
    ]
    expected = [jlr.evaluate(fit, *validation).log_loss for fit in fits]
    np.testing.assert_allclose(tuned.scores, expected, rtol=1e-4)
    best = fits[np.argmin(expected)]
    assert (tuned.best.l1, tuned.best.l2) == pytest.approx((best.l1, best.l2))
    assert tuned.to_columns()["l1_ratio"].tolist() == np.repeat(ratios, 3).tolist()


def test_default_grid_with_l1_ratio_starts_where_every_coefficient_is_zero():
    y = LABELS["binomial"]
    tuned = jlr.tune(X, y, l1_ratio=0.5, n_penalties=5, folds=2)
    assert tuned.best.l1 == tuned.best.l2 > 0
    assert tuned.penalties[0] / 2 == pytest.approx(jlr.path(X, y, l1="auto").penalties[0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metric": "f2"}, "metric must be .*'f2'"),
        ({"l1_ratio": 1.5}, "l1_ratio"),
        ({"l1_ratio": 0.5, "l1": 0.1}, "omit l1 and l2"),
        ({"metric": "auc", "validation": (X[:1], [True])}, "undefined"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        jlr.tune(X, LABELS["binomial"], penalties=[0.1], **options)
