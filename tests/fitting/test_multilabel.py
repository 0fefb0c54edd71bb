"""`family="multilabel"`."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.linear_model import LogisticRegression

import jaxlogreg as jlr


def make_data(row_count=300, column_count=4, label_count=5):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((row_count, column_count))
    logits = X @ rng.standard_normal((column_count, label_count)) / column_count**0.5
    return X, logits + rng.logistic(size=logits.shape) > np.linspace(0, 3, label_count)


X, Y = make_data()


@pytest.mark.parametrize("shape", [(300, 4, 5), (1500, 90, 12)])
@pytest.mark.parametrize("l2", [0, 0.01])
def test_one_batch_matches_scikit_learn(shape, l2):
    X, Y = make_data(*shape)
    fit = jlr.fit(X, Y, family="multilabel", l2=l2)
    assert fit.statuses == [jlr.Status.CONVERGED] * shape[2]
    assert fit.params.shape == (shape[2], shape[1] + 1)
    assert fit.plan.is_batch
    reference = LogisticRegression(alpha=l2 * len(X), solver="newton-cholesky", tol=1e-12)
    expected = np.array([reference.fit(X, y).predict_proba(X)[:, 1] for y in Y.T]).T
    np.testing.assert_allclose(fit.predict_proba(X), expected, atol=3e-4)
    np.testing.assert_array_equal(fit.predict(X, 0.3), fit.predict_proba(X) >= 0.3)


@pytest.mark.parametrize(
    "options",
    [
        {"l1": 0.02},
        {"l2": 0.1, "class_weight": "balanced"},
        {"l2": 0.1, "standardize": True, "weights": np.linspace(0, 2, 300), "offset": X[:, 0]},
        {"label_smoothing": 0.1, "intercept": False},
        {"firth": True},
        {"solver": "lbfgs"},
    ],
)
def test_options_hold_for_each_label(options):
    fit = jlr.fit(X, sparse.csr_array(Y), family="multilabel", **options)
    assert fit.converged
    expected = [jlr.fit(X, y, **options).params for y in Y.T]
    np.testing.assert_allclose(fit.params, expected, atol=1e-3)


def test_labels_without_an_optimum_are_reported_and_saved(tmp_path):
    labels = pd.DataFrame({"a": Y[:, 0], "never": False, "split": X[:, 0] > 0, "b": Y[:, 1]})
    with pytest.warns(jlr.ConvergenceWarning) as caught:
        jlr.fit(X, labels, family="multilabel").save(tmp_path / "model.json")
    assert "'never'. Such a label never occurs" in str(caught[0].message)
    assert "'split'. The classes are separated" in str(caught[1].message)
    fit = jlr.load(tmp_path / "model.json")
    assert list(map(str, fit.statuses)) == ["converged", "separated", "separated", "converged"]
    assert not fit.converged
    assert fit.predict_proba(X)[:, 1].max() < 1e-15
    summary, expected = (
        jlr.summary(model, X, Y[:, 1]) for model in (fit.select_label("b"), jlr.fit(X, Y[:, 1]))
    )
    np.testing.assert_allclose(summary.std_errors, expected.std_errors, rtol=1e-6)


def test_collinear_column_is_dropped_once():
    with pytest.warns(jlr.CollinearityWarning):
        fit = jlr.fit(np.hstack([X, X[:, :1]]), Y, family="multilabel")
    assert fit.converged
    assert fit.aliased == ["x4"]


def test_path_has_a_multilabel_fit_for_each_penalty():
    path = jlr.path(X, Y, family="multilabel", n_penalties=3)
    expected = jlr.fit(X, Y, family="multilabel", l2=path.penalties[1])
    np.testing.assert_allclose(path.params[1], expected.params, atol=1e-4)


def test_bad_input_is_refused():
    with pytest.raises(ValueError, match=r"y has 2 at row .* takes only 0 and 1"):
        jlr.fit(X, 2 * Y, family="multilabel")
    with pytest.raises(ValueError, match=r"matrix of shape \(300, labels\)"):
        jlr.fit(X, Y[:, 0], family="multilabel")
    for function in (jlr.bootstrap, jlr.compare):
        with pytest.raises(ValueError, match="one column of y at a time"):
            function(X, Y, family="multilabel")
    with pytest.raises(ValueError, match="select_label"):
        jlr.summary(jlr.fit(X, Y, family="multilabel"), X, Y)
