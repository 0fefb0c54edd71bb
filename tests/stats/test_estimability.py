"""Quantities that the data does not determine are NaN or refused, whatever the order of levels."""

import warnings

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxlogreg as jlr
from tests.support import in_batches


def fit_collinear(*arguments, **options):
    with pytest.warns(jlr.CollinearityWarning):
        return jlr.fit(*arguments, **options)


def make_panel(unit_count=40, unit_size=30):
    rng = np.random.default_rng(0)
    unit = np.repeat(np.arange(unit_count), unit_size)
    x, treated = rng.normal(size=len(unit)), unit % 2
    y = x / 2 + treated / 2 + rng.logistic(size=len(unit)) > 0
    y[::unit_size], y[1::unit_size] = True, False
    return pd.DataFrame({"x": x, "treated": treated, "unit": unit, "y": y})


def make_trial(arms="abc", doses="lmh", class_count=2):
    """Arm a never has dose h, and arm c never has dose l."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame({
        "arm": pd.Categorical(rng.choice(list("abc"), 1500), list(arms)),
        "dose": pd.Categorical(rng.choice(list("lmh"), 1500), list(doses)),
        "age": rng.normal(50, 10, 1500),
    })  # fmt: skip
    signal = (table.arm == "b") * 1.0 + (table.dose == "h") + (table.age - 50) / 20
    noise = rng.gumbel(size=(1500, class_count))
    table["y"] = (np.outer(signal, np.linspace(0, 1, class_count)) + noise).argmax(axis=1)
    return table.query("not (arm == 'a' and dose == 'h' or arm == 'c' and dose == 'l')")


@pytest.mark.parametrize(("unit_count", "unit_size"), [(40, 30), (300, 20), (40, 400)])
def test_a_unit_level_variable_has_no_error_beside_fixed_effects(unit_count, unit_size):
    table = make_panel(unit_count, unit_size)
    expected = jlr.summary(jlr.fit("y ~ x + C(unit)", table), table).std_errors[1]
    for renamed in (table, table.assign(unit=-table.unit)):
        with pytest.warns(jlr.CollinearityWarning, match="treated"):
            fit = jlr.fit("y ~ x + treated + C(unit)", renamed)
        summary = jlr.summary(fit, renamed)
        assert summary.std_errors[1] == pytest.approx(expected, rel=1e-6)
        assert np.isnan([summary.p_values[2], summary.odds_ratios[2], *summary.conf_int()[2]]).all()
        assert "Not estimable" in str(summary)
        effects = jlr.stats.marginal_effects(fit, renamed, which=["x", "treated"])
        assert np.isnan(effects.effects).tolist() == [False, True]
        with pytest.raises(ValueError, match=r"treated (is not estimable|was not estimated)"):
            jlr.stats.wald_test(fit, renamed, "treated")
        assert np.isnan(jlr.stats.diagnostics(fit, renamed).vif["treated"])


def test_contrasts_and_term_tests_beside_fixed_effects():
    table = make_panel()
    fit = fit_collinear("y ~ x + treated + C(unit)", table)
    plain = jlr.fit("y ~ x + C(unit)", table)
    same_arm, other_arm = {"unit39": 1, "unit1": -1}, {"unit2": 1, "unit1": -1}
    actual, expected = (jlr.stats.contrast(model, table, same_arm) for model in (fit, plain))
    assert_allclose([actual.estimates, actual.z], [expected.estimates, expected.z], rtol=1e-6)
    undetermined = jlr.stats.contrast(fit, table, other_arm)
    assert np.isnan([undetermined.estimates, undetermined.p_values]).all()
    assert "Not estimable" in str(undetermined)
    for cov in (None, "HC1"):
        tests = jlr.stats.term_tests(fit, table, cov=cov)
        assert tests.df.tolist() == [1, 0, 38]
        assert np.isnan(tests.p_value).tolist() == [False, True, False]
    assert jlr.stats.wald_test(fit, table, "unit").df == 38


@pytest.mark.parametrize("class_count", [2, 3])
def test_empty_cells_give_the_same_results_in_any_order_of_levels(class_count):
    results = []
    for arms, doses in [("abc", "lmh"), ("cab", "lhm"), ("acb", "hml")]:
        table = make_trial(arms, doses, class_count)
        fit, stats = fit_collinear("y ~ arm * dose + age", table), jlr.stats
        effects = stats.marginal_effects(fit, table)
        assert np.isfinite(effects.effects.reshape(-1, 5)).tolist()[0] == [False] * 4 + [True]
        assert "Not estimable" in str(effects)
        margins = stats.margins(fit, table, at={"arm": list("abc")})
        assert np.isfinite(margins.estimates.reshape(-1, 3)[0]).tolist() == [False, True, False]
        rows = {"arm": list("aacc"), "dose": list("lhlh"), "age": 50}
        predictions = stats.predictions(fit, table, at=rows)
        is_finite = np.isfinite(predictions.conf_int()[..., 0]).reshape(-1, 4)[0]
        assert is_finite.tolist() == [True, False, False, True]
        assert "Not estimable" in str(predictions)
        assert np.isfinite(stats.predictions(fit, table).std_errors).all()
        within_dose = stats.margins(fit, table, at={"arm": list("abc")}, by="dose").to_frame()
        assert within_dose.estimate.isna().mean() == pytest.approx(2 / 9)
        interaction = stats.wald_test(fit, table, "arm:dose")
        assert interaction.df == 2 * (class_count - 1)
        results.append([
            effects.z[..., -1],
            margins.z,
            predictions.z,
            interaction.statistic,
            stats.term_tests(fit, table).statistic,
            stats.term_tests(fit, table, cov="HC1").statistic,
        ])  # fmt: skip
    for result in results[1:]:
        for actual, expected in zip(result, results[0], strict=True):
            assert_allclose(actual, expected, rtol=1e-5)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("options", [{}, {"firth": True}])
def test_only_the_columns_of_a_dependency_are_inestimable(dtype, options):
    X, y = jlr.datasets.independent(300, 3)
    X = X.astype(dtype)
    design = np.column_stack([X, X[:, 0] + X[:, 1]])
    with pytest.warns(jlr.CollinearityWarning, match=r"not estimable: x0, x1\.$"):
        fit = jlr.fit(design, y, **options)
    summary, expected = jlr.summary(fit, design, y), jlr.summary(jlr.fit(X, y, **options), X, y)
    assert_array_equal(summary.estimable, [True, False, False, True, False])
    assert_array_equal(np.isfinite(summary.conf_int()[:, 0]), summary.estimable)
    assert_allclose(summary.z[summary.estimable], expected.z[[0, 3]], rtol=1e-5)
    total = jlr.stats.contrast(fit, in_batches(design, y), combination={"x0": 1, "x3": 1})
    assert total.std_errors[0] == pytest.approx(expected.std_errors[1], rel=1e-5)


def test_a_row_off_a_remote_dependency_is_not_estimable():
    X, y = jlr.datasets.independent(300, 1)
    design = np.hstack([X, X + 1.7e9])
    fit = fit_collinear(design, y)
    predictions = jlr.stats.predictions(fit, design, y, at=[[1, 1.7e9 + 1], [1, 1.7e9 + 2]])
    assert np.isnan(predictions.estimates).tolist() == [False, True]


def test_a_spline_that_spans_the_intercept_keeps_its_effect():
    rng = np.random.default_rng(3)
    v = np.where(rng.random(600) < 0.3, 0, rng.gamma(2, 2, 600))
    table = pd.DataFrame({"v": v, "y": rng.random(600) < 1 / (1 + np.exp(1 - 0.3 * v))})
    fit = fit_collinear("y ~ bs(v, df=6)", table)
    assert np.isfinite(jlr.stats.margins(fit, table, at={"v": [0, 1, 5]}).std_errors).all()
    assert jlr.stats.wald_test(fit, table, "bs(v, df=6)").df == 5


def test_the_forest_plot_and_the_table_name_what_is_not_estimable():
    table = make_panel(6)
    fit = fit_collinear("y ~ x + treated + C(unit)", table)
    ax = jlr.plot.forest(jlr.summary(fit, table))
    assert [label.get_text() for label in ax.get_yticklabels()] == ["x", "unit2", "unit4"]
    assert "Not estimable: treated" in ax.get_xlabel()
    frame = jlr.stats.tabulate_models({"m": fit}, table).to_frame().set_index("term")
    assert frame.m["treated"] == "not estimable"


@pytest.mark.parametrize("formula", ["y ~ x + g", "y ~ x * g", "y ~ x + I(x**2) + g"])
def test_a_named_offset_changes_with_its_column(formula):
    table = make_panel(4, 100).assign(g=lambda table: table.treated.map({0: "u", 1: "v"}))
    with warnings.catch_warnings(action="error"):
        fits = jlr.fit(formula, table, offset="x"), jlr.fit(formula, table)
    for compute in (
        lambda fit: jlr.stats.marginal_effects(fit, table),
        lambda fit: jlr.stats.marginal_effects(fit, table, scale="ratio", by="g"),
        lambda fit: jlr.stats.margins(fit, table, at={"x": [-1, 2]}),
        lambda fit: jlr.stats.predictions(fit, table, at={"x": [-1, 2], "g": "u"}),
    ):
        actual, expected = map(compute, fits)
        assert_allclose(actual.estimates, expected.estimates, rtol=1e-6)
        assert_allclose(actual.std_errors, expected.std_errors, rtol=1e-6)


def test_a_named_offset_changes_along_a_curve():
    table = make_panel(4, 100)
    actual, expected = (
        jlr.plot.probability_curve(jlr.fit("y ~ x", table, offset=offset), table).lines[0]
        for offset in ("x", None)
    )
    assert_allclose(actual.get_ydata(), expected.get_ydata(), rtol=1e-6)
