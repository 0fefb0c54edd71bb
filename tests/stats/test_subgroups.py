"""Effects within subgroups, on ratio scales, and with many levels."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxlogreg as jlr
from jaxlogreg.stats import averages
from tests.stats.answers import load_analysis
from tests.stats.test_effects import estimate_by_differences, make_table


def test_subgroup_effects_and_the_risk_ratio_match_r():
    case, table = load_analysis("effects", "models.json")
    fit = jlr.fit(case["formula"], table, missing="drop")
    frame = jlr.stats.marginal_effects(fit, table, which="Sex", by="Pclass").to_frame()
    expected = pd.DataFrame(case["by_group"])
    assert frame.Pclass.tolist() == expected.Pclass.tolist()
    assert_allclose(frame.estimate, expected.estimate, rtol=1e-7)
    assert_allclose(frame.std_error, expected["std.error"], rtol=1e-4)
    ratio = jlr.stats.marginal_effects(fit, table, which="Sex", scale="ratio")
    assert_allclose([*ratio.effects, *ratio.conf_int()[0]], [*case["risk_ratio"][0].values()], 1e-5)
    assert "male / female" in str(ratio)


@pytest.mark.parametrize("scale", ["difference", "ratio", "odds_ratio"])
@pytest.mark.parametrize("class_count", [2, 3])
def test_each_scale_within_subgroups(scale, class_count):
    table = make_table(class_count=class_count).assign(site=["q", "p", "r"] * 200)
    fit = jlr.fit("y ~ a + g * np.log(b) + d", table, weights="w")
    link = {"difference": lambda p: p, "ratio": np.log, "odds_ratio": lambda p: np.log(p / (1 - p))}
    weights = (pd.get_dummies(table.site).T * table.w).to_numpy()

    def compute_effects(model):
        def average(**values):
            means = weights @ model.predict_proba(table.assign(**values)) / weights.sum(1)[:, None]
            return link[scale](means[:, 1] if class_count == 2 else means)

        slopes = [
            (average(**{name: table[name] + 1e-5}) - average(**{name: table[name] - 1e-5})) / 2e-5
            for name in "ab"
        ]
        levels = [average(g=level) - average(g="u") for level in "vw"]
        return np.concatenate([*slopes, average(d=1) - average(d=0), *levels]).T

    values, errors = estimate_by_differences(fit, compute_effects, jlr.summary(fit, table).cov)
    actual = jlr.stats.marginal_effects(fit, table, which=list("abdg"), by="site", scale=scale)
    to_scale = link["difference"] if scale == "difference" else np.exp
    assert_allclose(actual.effects, to_scale(values), rtol=1e-5)
    assert_allclose(actual.z, values / errors, rtol=1e-4)
    assert_allclose(actual.conf_int()[..., 1], to_scale(values + 1.959964 * errors), atol=1e-4)
    assert actual.to_frame().site.tolist()[:4] == ["p", "q", "r", "p"]


def test_the_odds_ratio_of_a_single_factor_is_its_coefficients():
    table = make_table()
    fit = jlr.fit("y ~ g", table)
    ratios = jlr.stats.marginal_effects(fit, table, scale="odds_ratio")
    assert_allclose(ratios.conf_int(), jlr.summary(fit, table).odds_ratio_conf_int()[1:])


def test_margins_by_columns_labels_or_an_arrays_variable():
    table = make_table(90_000)
    table["g"] = pd.Categorical(table.g, ["w", "u", "unused", "v"])
    fit = jlr.fit("y ~ a + d", table)
    predicted = pd.Series(fit.predict_proba(table)[:, 1])
    frame = jlr.stats.margins(fit, table, by=["g", "d"]).to_frame().set_index(["g", "d"])
    expected = predicted.groupby([table.g, table.d], observed=True).mean()
    assert frame.index.tolist() == expected.index.tolist()
    assert_allclose(frame.estimate, expected)
    X = table[["a", "d"]].to_numpy()
    for by in ("x1", table.d.to_numpy()):
        actual = jlr.stats.margins(jlr.fit(X, table.y), X, table.y, by=by).estimates
        assert_allclose(actual, predicted.groupby(table.d).mean(), rtol=1e-6)
    assigned = jlr.stats.margins(fit, table, at={"d": 1}, by="d").to_frame()
    assert assigned[["d", "d_observed"]].to_numpy().tolist() == [[1, 0], [1, 1]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"by": "site"}, "lacks column site"),
        ({"by": "a"}, "2,000 subgroups"),
        ({"by": np.arange(7)}, "each of the 2,?000 rows"),
        ({"scale": "risk"}, "scale must be"),
    ],
)
def test_invalid_arguments(options, message):
    table = make_table(2000)
    with pytest.raises(ValueError, match=message):
        jlr.stats.marginal_effects(jlr.fit("y ~ a", table), table, **options)


def test_hundreds_of_levels_take_a_fixed_number_of_evaluations(monkeypatch):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"x": rng.normal(size=24_000), "g": np.arange(24_000) % 400})
    table["y"] = table.x + rng.uniform(-1, 1, 400)[table.g] + rng.logistic(size=24_000) > 0
    fit = jlr.fit("y ~ x + C(g)", table)
    row_counts, original = [], averages.compute_probabilities

    def count_rows(fit, logits, weights):
        row_counts.append(logits.shape[-1])
        return original(fit, logits, weights)

    monkeypatch.setattr(averages, "compute_probabilities", count_rows)
    interpolated = jlr.stats.margins(fit, table, at={"g": range(400)})
    assert sum(row_counts) < 40 * len(table)
    levels = [0, 7, int(fit.coef[1:].argmin()) + 1, int(fit.coef[1:].argmax()) + 1]
    direct = jlr.stats.margins(fit, table, at={"g": levels})
    assert_allclose(interpolated.estimates[levels], direct.estimates, rtol=1e-10)
    assert_allclose(interpolated.cov[np.ix_(levels, levels)], direct.cov, rtol=1e-8, atol=1e-14)


def test_interpolation_keeps_the_digits_of_small_probabilities():
    table = make_table()
    fit, grid = jlr.fit("y ~ a + d", table), np.linspace(-30, 5, 400)
    expected = [fit.predict_proba(table.assign(a=a))[:, 1].mean() for a in grid[::57]]
    actual = jlr.stats.margins(fit, table, at={"a": grid}).estimates[::57]
    assert_allclose(actual, expected, rtol=1e-7)
