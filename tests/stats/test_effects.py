from dataclasses import replace

import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
import statsmodels.api as sm
from numpy.testing import assert_allclose

import jaxlogreg as jlr
from tests.stats.answers import load_analysis
from tests.support import in_batches, table_t


@pytest.fixture(scope="module")
def titanic():
    case, table = load_analysis("titanic")
    return case, jlr.fit(case["formula"], table, missing="drop"), table


def assert_matches(actual, answers, keys, rtol):
    expected = pd.DataFrame(answers).rename(columns={"std.error": "std_error", "group": "class"})
    both = actual.to_frame().merge(expected, on=keys, suffixes=("", " in R"))
    assert len(both) == len(expected) == actual.estimates.size
    for name in expected.columns.difference(keys):
        assert_allclose(both[name], both[f"{name} in R"], rtol=rtol)


def make_table(row_count=600, class_count=2):
    rng = np.random.default_rng(1)
    table = pd.DataFrame({
        "a": rng.normal(size=row_count),
        "b": rng.lognormal(size=row_count),
        "d": rng.integers(0, 2, row_count),
        "g": rng.choice(["u", "v", "w"], row_count),
        "w": rng.uniform(0.5, 2, row_count),
    })  # fmt: skip
    signal = np.outer(table.a + table.d - np.log(table.b) / 2, range(class_count)) / 2
    return table.assign(y=(signal + rng.gumbel(size=signal.shape)).argmax(1))


def estimate_by_differences(fit, quantity, cov):
    """A quantity of a fit, and its errors from differences in each coefficient."""
    jacobian, free = [], np.flatnonzero(np.isfinite(cov.diagonal()))
    for step in 1e-4 * np.eye(fit.params.size)[free].reshape(-1, *fit.params.shape):
        ends = [quantity(replace(fit, params=fit.params + side * step)) for side in (1, -1)]
        jacobian.append((ends[0] - ends[1]) / 2e-4)
    variances = np.einsum("i...,ij,j...->...", jacobian, cov[np.ix_(free, free)], jacobian)
    return quantity(fit), np.sqrt(variances)


def test_titanic_matches_r(titanic):
    case, fit, table = titanic
    effects = jlr.stats.marginal_effects(fit, table)
    assert_matches(effects, case["marginal_effects"], ["term", "contrast"], 1e-4)
    assert effects.names == ["Sexmale", "Pclass2", "Pclass3", "Age", "SibSp"]
    margins = jlr.stats.margins(fit, table, at={"Sex": ["female", "male"], "Age": [20.0, 40.0]})
    assert_allclose(margins.estimates, [row["estimate"] for row in case["margins"]], rtol=1e-8)
    assert_allclose(margins.std_errors, [row["std.error"] for row in case["margins"]], rtol=1e-4)
    keys = ["Sex", "Pclass", "Age", "SibSp"]
    rows = pd.DataFrame(case["predictions"])[keys]
    for at in (rows, rows.to_dict("list"), pl.DataFrame(rows.to_dict("list"))):
        assert_matches(jlr.stats.predictions(fit, table, at=at), case["predictions"], keys, 1e-6)


def test_more_classes_match_r():
    case, table = load_analysis("hsb2_classes")
    for baseline in ("academic", "general"):
        actual = jlr.stats.marginal_effects(
            jlr.fit(case["formula"], table, baseline=baseline), table
        )
        assert_matches(actual, case["marginal_effects"], ["class", "term", "contrast"], 1e-3)


@pytest.mark.parametrize("row_count", [400, 140_001])
@pytest.mark.parametrize("cov", ["model", "HC0"])
def test_an_array_matches_statsmodels(cov, row_count):
    X, y = jlr.datasets.correlated(row_count, 4)
    X[:, 1] = X[:, 1] > np.median(X[:, 1])
    model = sm.Logit(y, sm.add_constant(X))
    reference_result = model.fit(disp=0, cov_type="nonrobust" if cov == "model" else cov)
    reference_result, fit = reference_result.get_margeff(dummy=True), jlr.fit(X, y)
    for data in [(X, y), (scipy.sparse.csr_array(X), y), (in_batches(X, y),)]:
        actual = jlr.stats.marginal_effects(fit, *data, cov=cov)
        assert_allclose(actual.effects, reference_result.margeff, rtol=1e-6)
        assert_allclose(actual.std_errors, reference_result.margeff_se, rtol=1e-6)
    assert "x3" in str(actual)


@pytest.mark.parametrize("x", [["a", "b"], [0, 1], [0.0, 1.0], [False, True]])
def test_a_level_or_a_0_1_column_changes_from_its_baseline(x):
    X, y = table_t()
    table = pd.DataFrame({"x": np.array(x)[X[:, 0].astype(int)], "y": y})
    for model in [(table, "y"), ("y ~ x", table), ("y ~ C(x) - 1", table)]:
        actual = jlr.stats.marginal_effects(jlr.fit(*model), table)
        assert_allclose([actual.effects, actual.std_errors], [[0.5], [np.sqrt(0.75 / 80)]])


@pytest.mark.parametrize(
    ("formula", "class_count"),
    [
        ("y ~ bs(a, df=4) + g * np.log(b) + d", 2),
        ("y ~ poly(a, 2):g + I(a * b) + b * d - 1", 2),
        ("y ~ a * d + np.sqrt(b) + I(g == 'v')", 3),
    ],
)
def test_effects_go_through_transforms_and_interactions(formula, class_count):
    table = make_table(class_count=class_count)
    options = {"clusters": np.arange(600) % 40}
    fit = jlr.fit(formula, table, weights="w")

    def effects(model):
        def mean(**values):
            actual = table.w @ model.predict_proba(table.assign(**values)) / table.w.sum()
            return actual[1] if class_count == 2 else actual

        slopes = [
            (mean(**{v: table[v] + 1e-5}) - mean(**{v: table[v] - 1e-5})) / 2e-5 for v in "ab"
        ]
        levels = [mean(g=level) - mean(g="u") for level in "vw"]
        return np.transpose([*slopes, mean(d=1) - mean(d=0), *levels])

    values, errors = estimate_by_differences(fit, effects, jlr.summary(fit, table, **options).cov)
    actual = jlr.stats.marginal_effects(fit, table, which=list("abdg"), **options)
    assert_allclose(actual.effects, values, rtol=1e-5, atol=1e-12)
    assert_allclose(np.nan_to_num(actual.std_errors), errors, rtol=1e-4, atol=1e-9)
    assert actual.df == 39


@pytest.mark.parametrize("class_count", [2, 4])
@pytest.mark.parametrize("cov", ["model", "HC3"])
def test_predictions_and_margins(class_count, cov):
    table = make_table(class_count=class_count)
    fit = jlr.fit(table[["a", "g"]], table.y)
    data, matrix = (table, table.y), jlr.summary(fit, table, table.y, cov=cov).cov

    def predicted(model, rows=table):
        return model.predict_proba(rows).T[1 if class_count == 2 else slice(None)]

    actual = jlr.stats.predictions(fit, *data, cov=cov)
    assert_allclose(
        [actual.estimates, actual.std_errors], estimate_by_differences(fit, predicted, matrix), 1e-6
    )
    p = actual.estimates
    odds_factor = np.exp(1.959963985 * actual.std_errors / (p * (1 - p)))
    assert_allclose(
        actual.conf_int()[..., 1],
        p * odds_factor / (1 - p + p * odds_factor),
    )

    def averages(model):
        return np.transpose([predicted(model, table.assign(g=g, a=2)).mean(-1) for g in "wu"])

    actual = jlr.stats.margins(fit, *data, at={"g": ["w", "u"], "a": 2}, cov=cov)
    assert_allclose(
        [actual.estimates, actual.std_errors], estimate_by_differences(fit, averages, matrix), 1e-6
    )


def test_a_far_prediction_keeps_its_interval():
    X, y = table_t()
    actual = jlr.stats.predictions(jlr.fit(X, y), X, y, at=[[-500], [500]])
    assert_allclose(actual.conf_int(1 - 1e-9), [[0, 1], [0, 1]], atol=1e-100)


def test_new_rows_need_their_own_offset():
    X, y = table_t()
    fit = jlr.fit(X, y, offset=np.full(80, 3))
    with pytest.raises(ValueError, match="at_offset=0"):
        jlr.stats.predictions(fit, X, y, at={"x0": 0})
    assert_allclose(jlr.stats.predictions(fit, X, y, at={"x0": 0}, at_offset=3).estimates, 0.25)
    assert_allclose(jlr.stats.margins(fit, X, y).estimates, 0.5)


def test_dropped_rows_are_left_out_or_keep_their_position(titanic):
    _, fit, table = titanic
    expected = fit.predict_proba(table)[:, 1]
    assert_allclose(jlr.stats.predictions(fit, table, at=table).estimates, expected)
    fitted = jlr.stats.predictions(fit, table).to_frame()
    assert len(fitted) == 714
    assert_allclose(fitted.estimate, expected[fitted.row])


@pytest.mark.parametrize("step", ["I(b > 1)", "np.floor(b)", "np.where(b > 1, b, 0)"])
def test_a_step_has_no_slope(step):
    table = make_table().round(1)
    actual = jlr.stats.marginal_effects(jlr.fit(f"y ~ np.maximum(a, 0) + {step}", table), table)
    assert actual.names == ["a"]
    assert "b, which has a step" in str(actual)


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        ("margins", {"at": {"Fare": [1]}}, "'Fare', which is not among the model's variables: Sex"),
        ("margins", {"at": {"Pclass": [4]}}, "Pclass has no level 4"),
        ("margins", {"at": {"Age": [np.nan]}}, "finite"),
        ("margins", {"at": {"Age": []}}, "no values"),
        ("marginal_effects", {"which": "Sexmale"}, "'Sexmale', which is not among"),
        ("predictions", {"at": {"age": 3}}, "'age', which is not among"),
        ("predictions", {"at": {"Age": 3}}, "lacks columns Sex, Pclass, SibSp"),
        ("predictions", {"at": {"Sex": "x", "Pclass": 1, "Age": 3, "SibSp": 0}}, "level 'x'"),
    ],
)
def test_invalid_arguments_are_named(titanic, function, options, message):
    with pytest.raises(ValueError, match=message):
        getattr(jlr.stats, function)(*titanic[1:], **options)
