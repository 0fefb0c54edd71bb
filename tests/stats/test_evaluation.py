import numpy as np
import pandas as pd
import pytest

import jaxlogreg as jlr
from jaxlogreg.stats.scores import compute_scores, read_evaluation_rows
from tests.support import chdage, in_batches, table_t

FIELDS = """n positives negatives accuracy sensitivity specificity false_positives false_negatives
    log_loss auc brier baseline_accuracy"""


def get_values(report):
    return [getattr(report, name) for name in FIELDS.split()]


def test_chdage():
    X, y = chdage()
    fit = jlr.fit(X, y)
    report, p = jlr.evaluate(fit, X, y), fit.predict_proba(X)[:, 1]
    pairs = np.sign(p[y == 1][:, None] - p[y == 0])
    expected = [100, 43, 57, 0.74, 29 / 43, 45 / 57, 12, 14, fit.cost, (pairs.mean() + 1) / 2]
    np.testing.assert_allclose(get_values(report), [*expected, np.mean((p - y) ** 2), 0.57])
    assert all(text in repr(report) for text in ("74.00%", "67.44%", "78.95%", "y = 1"))


def test_weights_and_proportions_are_repeated_rows():
    X, y = table_t()
    fit = jlr.fit(X, y, l2=0.1)
    expected = get_values(jlr.evaluate(fit, X, y))
    counts = jlr.evaluate(fit, [[0], [0], [1], [1]], [1, 0, 1, 0], weights=[10, 30, 30, 10])
    np.testing.assert_allclose(get_values(counts), expected)
    groups = jlr.evaluate(fit, [[0], [1]], [0.25, 0.75], weights=[40, 40])
    np.testing.assert_allclose(get_values(groups), expected)
    assert counts.log_loss < fit.cost


def test_cutoff_offset_and_labels():
    X, y = table_t()
    y = np.array(["ill", "well"])[y]
    fit = jlr.fit(X, y, positive="ill")
    assert jlr.evaluate(fit, X, y, cutoff=0.1).false_positives == 40
    assert jlr.evaluate(fit, X, y, offset=np.full(80, -9)).false_negatives == 40
    assert "y = 'ill'" in str(jlr.evaluate(fit, X, y))
    with pytest.raises(ValueError, match="y has 'Ill' at row 1"):
        jlr.evaluate(fit, X[:2], ["ill", "Ill"])


def test_a_rate_with_no_cases_is_undefined():
    X, y = table_t()
    report = jlr.evaluate(jlr.fit(X, y), X[y == 0], y[y == 0])
    assert np.isnan([report.sensitivity, report.auc]).all()
    assert report.specificity == 0.75
    assert str(report).count("undefined") == 4


def test_ties_rank_alike_with_and_without_weights():
    X, y = jlr.datasets.independent(300, 1)
    X = X.round()
    fit, rows = jlr.fit(X, y), np.repeat(np.arange(300), 2)
    repeated = jlr.evaluate(fit, X[rows], y[rows])
    logit = fit.decision_function(X)
    wins = np.sign(np.subtract.outer(logit[y == 1], logit[y == 0]))
    assert repeated.auc == pytest.approx((wins.mean() + 1) / 2)
    assert jlr.evaluate(fit, X, y, weights=np.full(300, 2)).auc == pytest.approx(repeated.auc)


@pytest.mark.parametrize("seed", range(4))
def test_equal_rows_tie_at_any_position(seed):
    rng = np.random.default_rng(seed)
    kind = rng.integers(0, 3, 103)
    X, y = rng.normal(size=(3, 13))[kind], rng.random(103) < 0.2 + 0.3 * kind
    fit = jlr.fit(X, y, l2=0.01)
    rank = fit.decision_function(X[np.unique(kind, return_index=True)[1]])[kind]
    expected = (np.sign(np.subtract.outer(rank[y], rank[~y])).mean() + 1) / 2
    for data in [(X, y), (np.asfortranarray(X), y), (in_batches(X, y, sizes=[7]), None)]:
        assert jlr.evaluate(fit, *data).auc == pytest.approx(expected, abs=1e-14)
        sizes = compute_scores(fit, read_evaluation_rows(fit, *data)).compute_bins(20).size
        assert sorted(sizes) == sorted(np.bincount(kind))


def test_close_rows_that_differ_do_not_tie():
    X, y = jlr.datasets.independent(20_000, 1)
    aucs = [jlr.evaluate(jlr.fit(variant, y), variant, y).auc for variant in (X, X + 1e10)]
    assert aucs[1] == pytest.approx(aucs[0], abs=1e-4)


def test_an_offset_is_required_and_named_columns_are_used():
    X, y = table_t()
    with pytest.raises(ValueError, match="offset=0"):
        jlr.evaluate(jlr.fit(X, y, offset=np.full(80, 3)), X, y)
    table = pd.DataFrame({"x": [0, 1], "k": [10, 30], "n": 40, "o": 3})
    fit = jlr.fit("I(k / n) ~ x", table, weights="n", offset="o")
    np.testing.assert_allclose(
        get_values(jlr.evaluate(fit, table)), get_values(jlr.evaluate(jlr.fit(X, y), X, y))
    )


def test_invalid_rows_are_refused():
    X, y = table_t()
    fit = jlr.fit(X, y)
    with pytest.raises(ValueError, match="NaN at row 1"):
        jlr.evaluate(fit, [[0], [np.nan]], [0, 1])
    with pytest.raises(ValueError, match="positive, finite sum"):
        jlr.evaluate(fit, X, y, weights=np.zeros(80))
