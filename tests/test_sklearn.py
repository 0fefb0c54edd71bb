import inspect
import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn import linear_model
from sklearn.ensemble import BaggingClassifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import jaxlogreg as jlr
from jaxlogreg.sklearn import LogisticRegression, LogisticRegressionCV

X, y = jlr.datasets.independent(300, 4)
THREE_CLASSES = y + (X[:, 0] + np.arange(300) % 3 > 1)


@pytest.mark.filterwarnings("ignore")
def test_check_estimator():
    results = check_estimator(LogisticRegression(), on_fail=None)
    assert [(r["check_name"], r["exception"]) for r in results if r["status"] == "failed"] == []
    assert len(results) > 50


@pytest.mark.parametrize("labels", [y, THREE_CLASSES], ids=["2", "3"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"alpha": 0},
        {"alpha": 20, "l1_ratio": 0.5},
        {"fit_intercept": False, "class_weight": "balanced"},
        {"class_weight": {0: 3}},
    ],
)
def test_coefficients_match_scikit_learn(options, labels):
    weights = 1 + np.arange(300) % 2
    exact = {"solver": "saga", "tol": 1e-10, "max_iter": 10_000, "random_state": 0}
    expected = linear_model.LogisticRegression(**options, **exact).fit(X, labels, weights)
    actual = LogisticRegression(**options, solver="saga").fit(X, labels, weights)
    np.testing.assert_allclose(actual.coef_, expected.coef_, atol=1e-5)
    np.testing.assert_allclose(actual.intercept_, expected.intercept_, atol=1e-5)
    np.testing.assert_allclose(actual.predict_proba(X), expected.predict_proba(X), atol=1e-5)


def test_signature_matches_scikit_learn():
    def describe_parameters(estimator_type):
        parameters = inspect.signature(estimator_type).parameters.values()
        return [(parameter.name, parameter.kind, parameter.default) for parameter in parameters]

    expected = describe_parameters(linear_model.LogisticRegression)
    assert describe_parameters(LogisticRegression) == expected


@pytest.mark.parametrize("estimator_type", [LogisticRegression, linear_model.LogisticRegression])
def test_deprecated_and_invalid_parameters_match_scikit_learn(estimator_type):
    for name, value in {"C": 1.0, "dual": False, "intercept_scaling": 1}.items():
        with pytest.warns(FutureWarning, match=f"'{name}' was deprecated"):
            estimator_type(**{name: value}).fit(X, y)
    for C in (1.0, 2, np.inf):
        with pytest.raises(ValueError, match="not both"):
            estimator_type(alpha=2, C=C).fit(X, y)
    for name, value in ("l1_ratio", None), ("l1_ratio", 2), ("alpha", -1), ("alpha", np.inf):
        with pytest.raises((TypeError, ValueError), match=name):
            estimator_type(**{name: value}).fit(X, y)


def test_separation_ties_and_fractional_y_follow_scikit_learn():
    with pytest.warns(ConvergenceWarning, match="separation"):
        assert LogisticRegression(alpha=0).fit(X, X[:, 0] > 0).score(X, X[:, 0] > 0) == 1
    tied = LogisticRegression(fit_intercept=False).fit(X, np.array(["a", "b"])[y])
    assert tied.predict(np.zeros((1, 4))).tolist() == ["a"]
    with pytest.raises(ValueError, match="continuous"):
        LogisticRegression().fit(X, (y + 0.5) / 2)


def test_warm_start():
    model = LogisticRegression(warm_start=True)
    assert model.fit(X, y).n_iter_[0] > 1
    assert model.fit(X, y).n_iter_[0] == 0


def test_grid_search_in_processes_and_pickling():
    pipeline = make_pipeline(StandardScaler(), LogisticRegression())
    grid = {"logisticregression__alpha": [1e5, 1]}
    search = GridSearchCV(pipeline, grid, scoring="neg_log_loss", cv=2, n_jobs=2).fit(X, y)
    assert search.best_params_ == {"logisticregression__alpha": 1}
    copy = pickle.loads(pickle.dumps(search))
    np.testing.assert_array_equal(copy.predict_proba(X), search.predict_proba(X))


@pytest.mark.filterwarnings("ignore:'C' was deprecated")
def test_alpha_is_the_inverse_of_c():
    by_alpha, by_c = (
        LogisticRegression(**options).fit(X, y) for options in ({"alpha": 8}, {"C": 1 / 8})
    )
    np.testing.assert_allclose(by_alpha.coef_[0], jlr.fit(X, y, l2=8 / 300).coef)
    np.testing.assert_array_equal(by_alpha.coef_, by_c.coef_)
    for unpenalised in LogisticRegression(alpha=0), LogisticRegression(C=np.inf):
        np.testing.assert_allclose(unpenalised.fit(X, y).coef_[0], jlr.fit(X, y).coef)


@pytest.mark.parametrize(
    ("options", "rows", "name"),
    [
        ({}, 300, "lbfgs"),
        ({"l1_ratio": 1}, 300, "newton-cd-gram"),
        ({"l1_ratio": 1}, 3, "newton-cd"),
        ({"l1_ratio": 1, "solver": "newton-cd"}, 300, "newton-cd"),
    ],
)
def test_the_solver_has_scikit_learns_name(options, rows, name):
    assert LogisticRegression(**options).fit(X[:rows], np.arange(rows) % 2).solver_ == name


@pytest.mark.parametrize("labels", [y, THREE_CLASSES], ids=["2", "3"])
def test_sparse_coefficients_give_equal_predictions(labels):
    model = LogisticRegression(l1_ratio=1, alpha=20, warm_start=True).fit(X, labels)
    coef, expected = model.coef_, model.predict_proba(X)
    assert model.sparsify().coef_.nnz == np.count_nonzero(coef) < coef.size
    np.testing.assert_allclose(model.predict_proba(sparse.csr_array(X)), expected)
    np.testing.assert_array_equal(model.densify().coef_, coef)
    assert model.sparsify().fit(X, labels).n_iter_[0] == 0


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
def test_float32_stays_float32(container):
    X_float32 = container(X.astype(np.float32))
    model = LogisticRegression().fit(X_float32, y)
    assert {
        a.dtype.name for a in (model.coef_, model.intercept_, model.predict_proba(X_float32))
    } == {"float32"}
    np.testing.assert_allclose(model.coef_, LogisticRegression().fit(X, y).coef_, rtol=1e-5)


@pytest.mark.parametrize("labels", [y, THREE_CLASSES, np.arange(300) % 4], ids=["2", "3", "4"])
@pytest.mark.parametrize("options", [{}, {"l1_ratio": 0.5}, {"fit_intercept": False}])
def test_zero_class_weight_is_the_limit_of_a_small_weight(labels, options):
    def fit_probabilities(weight):
        model = LogisticRegression(alpha=10, **options)
        return model.fit(X, labels, np.where(labels == 1, weight, 1)).predict_proba(X)

    np.testing.assert_allclose(fit_probabilities(0), fit_probabilities(1e-6), atol=1e-4)


@pytest.mark.parametrize("class_weight", [None, "balanced"])
def test_bagging_with_a_class_of_one_row(class_weight):
    model = LogisticRegression(class_weight=class_weight)
    bag = BaggingClassifier(model, 6, random_state=0).fit(X, np.append(2, y[1:]))
    pairs = zip(bag.estimators_, bag.estimators_samples_, strict=True)
    absent_class_probabilities = [
        member.predict_proba(100 * X)[:, 2].max() for member, rows in pairs if 0 not in rows
    ]
    assert 0 <= max(absent_class_probabilities) < 1e-15


def test_rows_match_by_position_and_labels_are_not_validated():
    frame = pd.DataFrame(X, index=np.arange(300)[::-1])
    expected = LogisticRegression().fit(X, y).coef_
    np.testing.assert_allclose(LogisticRegression().fit(frame, pd.Series(y)).coef_, expected)
    text_labels = np.array(["Yes", "no", "yes"])[THREE_CLASSES]
    assert LogisticRegression().fit(X, text_labels).classes_.tolist() == ["Yes", "no", "yes"]
    ordered = pd.Categorical.from_codes(y, ["control", "case"])
    assert LogisticRegression().fit(X, ordered).classes_.tolist() == ["case", "control"]
    assert len(LogisticRegression().fit(X[:4], [1, 4, 9, 9]).classes_) == 3


def test_max_iter_zero_returns_zero_coefficients():
    with pytest.warns(ConvergenceWarning):
        model = LogisticRegression(max_iter=0).fit(X, X[:, 0] > 1)
    np.testing.assert_allclose(model.predict_proba(X), 0.5)


@pytest.mark.filterwarnings("ignore")
def test_check_estimator_of_cv():
    estimator = LogisticRegressionCV(alphas=[10, 1, 0.1], cv=3, scoring="neg_log_loss")
    results = check_estimator(estimator, on_fail=None)
    assert [(r["check_name"], r["exception"]) for r in results if r["status"] == "failed"] == []
    assert len(results) > 50


@pytest.mark.parametrize("labels", [y, THREE_CLASSES], ids=["2", "3"])
@pytest.mark.parametrize(
    "options", [{"l1_ratios": [0, 0.5]}, {"class_weight": "balanced", "refit": False}]
)
def test_cv_matches_scikit_learn(options, labels):
    options = options | {"alphas": [50, 5, 0.5], "cv": 3, "scoring": "neg_log_loss"}
    weights = 1 + np.arange(300) % 2
    exact = {"solver": "saga", "tol": 1e-9, "max_iter": 10_000, "random_state": 0}
    expected = linear_model.LogisticRegressionCV(**options, **exact).fit(X, labels, weights)
    actual = LogisticRegressionCV(**options).fit(X, labels, weights)
    for name in ("alpha_", "l1_ratio_", "scores_", "coefs_paths_", "coef_", "intercept_"):
        np.testing.assert_allclose(getattr(actual, name), getattr(expected, name), atol=2e-4)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("test_logistic_cv_mock_scorer", ()),
        ("test_multinomial_cv_iris", (True,)),
        ("test_multinomial_cv_iris", (False,)),
        ("test_logistic_cv_folds_with_classes_missing", (True, 2)),
        ("test_logistic_cv_folds_with_classes_missing", (False, 3)),
        ("test_LogisticRegressionCV_elasticnet_attribute_shapes", (3,)),
        ("test_lr_cv_scores_differ_when_sample_weight_is_requested", (0,)),
    ],
)
def test_cv_passes_installed_tests_of_scikit_learn(name, arguments, monkeypatch):
    from sklearn.linear_model.tests import test_logistic

    monkeypatch.setattr(test_logistic, "LogisticRegressionCV", LogisticRegressionCV)
    getattr(test_logistic, name)(*arguments)
