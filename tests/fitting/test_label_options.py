"""Soft labels, label smoothing, class weights and `init=` an earlier fit."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.linear_model import LogisticRegression

import jaxlogreg as jlr

RNG = np.random.default_rng(0)
X = RNG.standard_normal((240, 4))
LOGITS = X @ RNG.standard_normal((4, 3))
y = (LOGITS + RNG.gumbel(size=LOGITS.shape) + [1, 0, -1]).argmax(1)
SOFT = RNG.dirichlet(np.ones(3), len(X)) / 2 + np.eye(3)[y] / 2


def fit_reference(labels, l2, rows=X, weights=None, **options):
    total = len(rows) if weights is None else weights.sum()
    model = LogisticRegression(alpha=l2 * total, solver="newton-cholesky", tol=1e-12, **options)
    return model.fit(rows, labels, weights).predict_proba(X)


def fit_soft_reference(proportions, l2):
    """A row of soft labels is a weighted row for each class."""
    count = proportions.shape[1]
    labels = np.tile(np.arange(count), len(X))
    return fit_reference(labels, l2, np.repeat(X, count, 0), proportions.ravel())


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize(("count", "l2"), [(3, 0.0), (3, 0.05), (2, 0.05)])
def test_soft_labels_match_scikit_learn(count, l2, convert):
    proportions = SOFT[:, :count] / SOFT[:, :count].sum(1, keepdims=True)
    fit = jlr.fit(convert(X), proportions, family="multinomial", l2=l2)
    assert fit.converged
    np.testing.assert_allclose(fit.predict_proba(X), fit_soft_reference(proportions, l2), atol=1e-6)


def test_one_hot_labels_are_classes():
    fit = jlr.fit(X, np.eye(3)[y], family="multinomial")
    np.testing.assert_array_equal(fit.params, jlr.fit(X, y).params)


def test_soft_labels_by_column_names_are_saved(tmp_path):
    table = pd.DataFrame(np.hstack([X, SOFT]), columns=[*"abcd", "dog", "cat", "owl"])
    table.loc[5, "cat"] = np.nan
    fit = jlr.fit(table, ["dog", "cat", "owl"], family="multinomial", missing="drop")
    fit.save(tmp_path / "model.json")
    loaded = jlr.load(tmp_path / "model.json")
    assert loaded.classes.tolist() == ["dog", "cat", "owl"]
    assert loaded.names[1:] == list("abcd")
    assert jlr.evaluate(loaded, table).log_loss == pytest.approx(fit.cost)
    reordered = table[["owl", "dog", "cat"]]
    assert jlr.evaluate(loaded, table, reordered).log_loss == pytest.approx(fit.cost)


@pytest.mark.parametrize("labels", [y, y == 0])
def test_label_smoothing_matches_soft_labels(labels, tmp_path):
    count = len(set(labels))
    proportions = 0.8 * np.eye(count)[labels.astype(int)] + 0.2 / count
    jlr.fit(X, labels, label_smoothing=0.2, l2=0.01).save(tmp_path / "model.json")
    fit = jlr.load(tmp_path / "model.json")
    assert fit.model.label_smoothing == 0.2
    expected = fit_soft_reference(proportions, 0.01)
    np.testing.assert_allclose(fit.predict_proba(X), expected, atol=1e-6)
    with pytest.raises(ValueError, match="label_smoothing"):
        jlr.summary(fit, X, labels)


def test_label_smoothing_gives_separated_data_an_optimum():
    assert jlr.fit(X, LOGITS.argmax(1), label_smoothing=0.1).converged


@pytest.mark.parametrize("labels", [y, np.minimum(y, 1)])
@pytest.mark.parametrize("class_weight", ["balanced", {0: 0.5, 1: 3}])
def test_class_weight_matches_scikit_learn(labels, class_weight):
    counts = np.bincount(labels)
    factors = len(X) / len(counts) / counts if class_weight == "balanced" else np.array([0.5, 3, 1])
    expected = fit_reference(labels, 0.02, weights=factors[labels])
    stream = jlr.Stream(lambda: ((X[i : i + 50], labels[i : i + 50]) for i in range(0, 240, 50)))
    choice = {"positive": 0} if len(counts) == 2 else {}
    for arguments in ((X, labels), (stream,)):
        fit = jlr.fit(*arguments, class_weight=class_weight, l2=0.02, **choice)
        np.testing.assert_allclose(fit.predict_proba(X), expected, atol=1e-5)
    assert jlr.evaluate(fit, X, labels).n == len(X)


def test_class_weight_of_soft_labels_weights_each_class():
    fit = jlr.fit(X, SOFT, family="multinomial", class_weight={2: 4}, l2=0.02)
    expected = fit_soft_reference(SOFT * [1, 1, 4], 0.02)
    np.testing.assert_allclose(fit.predict_proba(X), expected, atol=1e-6)


def test_init_matches_classes_and_columns_by_name():
    table, labels = pd.DataFrame(X, columns=list("abcd")), np.array(list("mpz"))[y]
    earlier = jlr.fit(table, labels, l2=0.1)
    labels[:9] = "k"
    with pytest.warns(jlr.ConvergenceWarning):
        start = jlr.fit(
            table[["c", "a"]].assign(e=X[:, 1]), labels, l2=0.1, init=earlier, max_iter=0
        )
    np.testing.assert_allclose(start.coef[1:, :2], earlier.coef[:, [2, 0]], atol=1e-12)
    np.testing.assert_allclose(start.coef[:, 2], 0, atol=1e-12)


def test_init_follows_the_positive_class():
    fit = jlr.fit(X, y == 0, positive=False, init=jlr.fit(X, y == 0))
    assert fit.converged
    assert fit.n_iter == 0


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        (SOFT, {}, 'family="multinomial".*family="multilabel"'),
        (SOFT * 0.9, {"family": "multinomial"}, "row 0 sums to 0.9"),
        (SOFT - 0.5, {"family": "multinomial"}, r"at row 0, column .*\[0, 1\]"),
        (np.eye(4)[y], {"family": "multinomial"}, "column 3 of y is 0 in every row"),
        (SOFT[:9], {"family": "multinomial"}, r"shape \(9, 3\)"),
        (y, {"label_smoothing": 1.5}, "label_smoothing"),
        (y, {"class_weight": "even"}, "class_weight must be"),
        (y, {"class_weight": {7: 1}}, "class_weight names 7"),
        (y, {"class_weight": {1: -1}}, r"class_weight\[1\]"),
    ],
)
def test_bad_input_is_refused(labels, options, message):
    with pytest.raises(ValueError, match=message):
        jlr.fit(X, labels, **options)


def test_init_of_another_model_is_refused():
    with pytest.raises(ValueError, match="init is a binomial fit"):
        jlr.fit(X, y, init=jlr.fit(X, y == 0))
    with pytest.raises(ValueError, match="init was fitted on 2 columns"):
        jlr.fit(X, y, init=jlr.fit(X[:, :2], y))


def test_race_scores_soft_validation_labels():
    race = jlr.compare(X, SOFT, ["newton"], family="multinomial", validation=(X, SOFT))
    expected = jlr.evaluate(jlr.fit(X, SOFT, family="multinomial"), X, SOFT).accuracy
    assert race.curves()[-1]["validation_accuracy"] == pytest.approx(expected)
