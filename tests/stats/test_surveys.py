"""Strata, clusters and the types of weights."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxlogreg as jlr
from jaxlogreg.errors import UndeclaredWeightsError
from jaxlogreg.stats import sandwich
from tests.stats.answers import load_analysis

DESIGN = {"clusters": "SDMVPSU", "strata": "SDMVSTRA"}


@pytest.fixture(scope="module")
def nhanes():
    case, table = load_analysis("survey", "models.json")
    return case, jlr.fit(case["formula"], table, weights="WTMEC2YR", missing="drop"), table


def make_survey(row_count=600):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({
        "x": rng.normal(size=row_count),
        "stratum": np.arange(row_count) % 6,
        "w": rng.uniform(1, 5, row_count),
    })  # fmt: skip
    table["psu"] = rng.integers(0, 2 + table.stratum)
    return table.assign(y=table.x + table.psu / 2 + rng.logistic(size=row_count) > 1)


def compute_survey_covariance(fit, table, units):
    """Linearisation as in a textbook. A row outside the subpopulation has a score of 0."""
    X = np.column_stack([np.ones(len(table)), table.x.fillna(0)])
    p, w = 1 / (1 + np.exp(-X @ fit.params)), (table.w * table.x.notna()).to_numpy()
    scores = pd.DataFrame(X * (w * (table.y.to_numpy() - p))[:, None])
    totals = scores.groupby([table.stratum, units]).sum()
    meat = sum(len(part) * np.cov(part.T) for _, part in totals.groupby(level=0))
    bread = np.linalg.inv((X.T * (w * p * (1 - p))) @ X)
    return bread @ meat @ bread


def test_nhanes_matches_r(nhanes):
    case, fit, table = nhanes
    summary = jlr.summary(fit, table, **DESIGN)
    assert_allclose(summary.std_errors, case["std_errors"], rtol=1e-6)
    assert_allclose(summary.p_values, case["p_values"], rtol=1e-5)
    assert summary.df == case["df"]
    assert "31 clusters within 15 strata" in str(summary)
    tests = jlr.stats.term_tests(fit, table, **DESIGN)
    race = jlr.stats.wald_test(fit, table, "race", **DESIGN)
    for actual in ([tests.statistic[0], tests.p_value[0]], [race.statistic, race.p_value]):
        assert_allclose(actual, [case["term_f"], case["term_p_value"]], rtol=1e-5)
    assert tests.to_frame().df_denominator.tolist() == [16] * 3


def test_every_statistic_takes_strata(nhanes):
    _, fit, table = nhanes
    stats = jlr.stats
    for function in (stats.margins, stats.marginal_effects, stats.predictions):
        assert function(fit, table, **DESIGN).df == 16
    assert stats.contrast(fit, table, {"race2": 1}, **DESIGN).df == 16
    assert stats.tabulate_models({"m": fit}, table, **DESIGN).summaries["m"].df == 16


def test_too_few_clusters_are_refused(nhanes):
    _, fit, table = nhanes
    with pytest.raises(ValueError, match=r"2 degrees of freedom for 8 coefficients.*strata="):
        jlr.summary(fit, table, clusters="SDMVPSU")


def test_fixed_effects_of_the_clusters_do_not_count_as_coefficients():
    table = make_survey()
    assert jlr.summary(jlr.fit("y ~ x + C(stratum)", table), table, clusters="stratum").df == 5


@pytest.mark.parametrize("has_clusters", [True, False])
@pytest.mark.parametrize("max_entries", [2**22, 16])
def test_rows_outside_the_subpopulation_count_in_the_design(has_clusters, max_entries, monkeypatch):
    monkeypatch.setattr(sandwich, "_MAX_SUM_ENTRIES", max_entries)
    table = make_survey()
    is_outside = (table.psu == 1) & (table.stratum < 3)
    units = table.psu if has_clusters else pd.Series(table.index)
    design = {"strata": "stratum", "clusters": "psu" if has_clusters else None}
    for subset in (table.assign(x=table.x.mask(is_outside)), table.assign(w=table.w * ~is_outside)):
        fit = jlr.fit("y ~ x", subset, weights="w", missing="drop")
        summary = jlr.summary(fit, subset, **design)
        assert_allclose(summary.cov, compute_survey_covariance(fit, subset, units), rtol=1e-6)
        assert summary.df == (27 if has_clusters else 600) - 6


def test_one_stratum_is_no_strata():
    table = make_survey().assign(one="all", unit=lambda table: 10 * table.stratum + table.psu)
    table.loc[table.unit == 11, "x"] = np.nan
    fit = jlr.fit("y ~ x", table, weights="w", missing="drop")
    stratified = jlr.summary(fit, table, clusters="unit", strata="one")
    assert_allclose(stratified.cov, jlr.summary(fit, table, clusters="unit").cov, rtol=1e-8)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"clusters": "merged", "strata": "name"}, "stratum 'f' has only one cluster"),
        ({"clusters": ["psu", "name"], "strata": "name"}, "one column of clusters"),
        ({"strata": "name", "cov": "HC3"}, "with strata leave cov unset"),
        ({"strata": "region"}, "lacks column region"),
        ({"strata": ["a", None] * 300}, "strata has a missing value at row 1"),
    ],
)
def test_invalid_designs(options, message):
    table = make_survey()
    table["name"], table["merged"] = table.stratum.map("abcdef".__getitem__), table.psu
    table.loc[table.name == "f", "merged"] = 0
    with pytest.raises(ValueError, match=message):
        jlr.summary(jlr.fit("y ~ x", table, weights="w"), table, **options)


def test_wald_term_tests_condition_on_the_containing_interactions():
    _, table = load_analysis("titanic")
    fit = jlr.fit("Survived ~ Sex * C(Pclass) + Fare", table)
    summary, tests = jlr.summary(fit, table, cov="HC1"), jlr.stats.term_tests(fit, table, cov="HC1")
    main, interaction = summary.term_columns["Pclass"], summary.term_columns["Sex:Pclass"]
    cov, params = summary.cov, summary.params
    slopes = cov[np.ix_(main, interaction)] @ np.linalg.inv(cov[np.ix_(interaction, interaction)])
    residuals = params[main] - slopes @ params[interaction]
    residual_cov = cov[np.ix_(main, main)] - slopes @ cov[np.ix_(interaction, main)]
    expected = residuals @ np.linalg.solve(residual_cov, residuals) / 2
    assert tests.statistic[tests.names.index("Pclass")] == pytest.approx(expected)
    wald = jlr.stats.wald_test(fit, table, "Sex:Pclass", cov="HC1")
    assert tests.p_value[-1] == pytest.approx(wald.p_value)
    assert "Wald F tests" in str(tests)


def test_memory_does_not_grow_with_clusters_times_coefficients(monkeypatch):
    monkeypatch.setattr(sandwich, "_MAX_SUM_ENTRIES", 2**18)
    rng, peaks = np.random.default_rng(0), []
    for row_count in (60_000, 120_000):
        table = pd.DataFrame({"x": rng.normal(size=row_count), "g": np.arange(row_count) % 300})
        table["y"], table["pair"] = rng.random(row_count) < 0.5, np.arange(row_count) // 2
        fit = jlr.fit("y ~ x + C(g)", table)
        tracemalloc.start()
        try:
            jlr.summary(fit, table, clusters="pair")
            peaks.append(tracemalloc.get_traced_memory()[1])
        finally:
            tracemalloc.stop()
    # The sums of the 30,000 further clusters would take 72 MB.
    assert peaks[1] - peaks[0] < 2e7


def test_proportions_with_weights_that_are_not_trials_need_a_declaration():
    rng = np.random.default_rng(0)
    X, y, weights = rng.normal(size=(200, 1)), rng.random(200), rng.integers(1000, 9000, 200)
    with pytest.raises(UndeclaredWeightsError, match="weights_are"):
        jlr.summary(jlr.fit(X, y, weights=weights), X, y)
    declared = jlr.summary(jlr.fit(X, y, weights=weights, weights_are="sampling"), X, y)
    rescaled = jlr.summary(jlr.fit(X, y, weights=weights / 7.3), X, y)
    assert_allclose(declared.std_errors, rescaled.std_errors, rtol=1e-6)
    rounded = (np.rint(y * weights) / weights).astype(np.float32)
    assert "trials" in str(jlr.summary(jlr.fit(X, rounded, weights=weights), X, rounded))


def test_proportions_without_trials_have_only_robust_errors():
    table = pd.DataFrame({"x": np.arange(8) % 2, "k": [10, 30, 8, 33, 12, 27, 10, 30], "n": 40})
    fit, stats = jlr.fit("I(k / n) ~ x", table), jlr.stats
    for call in (
        lambda: jlr.summary(fit, table),
        lambda: jlr.summary(fit, table, cov="model"),
        lambda: stats.marginal_effects(fit, table),
        lambda: stats.term_tests(fit, table),
        lambda: stats.profile_interval(fit, table),
        lambda: stats.lr_test(jlr.fit("I(k / n) ~ 1", table), fit),
    ):
        with pytest.raises(ValueError, match=r'weights=.*cov="HC1"'):
            call()
    robust = jlr.summary(fit, table, cov="HC1")
    # The residuals at x = 0 are 0, 0 and ±0.05, and each row's curvature is 3 / 16.
    assert robust.std_errors[0] == pytest.approx(np.sqrt(8 / 6 * 2 * 0.05**2) / 0.75)
    assert np.isnan([robust.aic, robust.lr_p_value]).all()
