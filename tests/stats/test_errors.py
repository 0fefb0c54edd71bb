import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import statsmodels.api as sm
from numpy.testing import assert_allclose

import jaxlogreg as jlr
from jaxlogreg.data.device import DeviceRows
from jaxlogreg.errors import UndeclaredWeightsError
from jaxlogreg.stats import sandwich
from tests.stats.answers import load_analysis
from tests.support import in_batches, table_t

X, Y = jlr.datasets.correlated(400, 3)
DESIGN = sm.add_constant(X)


@pytest.fixture(scope="module")
def fit():
    return jlr.fit(X, Y)


def test_hc3_and_clusters_match_r():
    case, table = load_analysis("titanic")
    fit = jlr.fit(case["formula"], table, missing="drop")
    assert_allclose(jlr.summary(fit, table, cov="HC3").std_errors, case["hc3_std_errors"], 1e-7)
    for clusters in ("Fare", table.Fare, table[["Fare"]]):
        actual = jlr.summary(fit, table, clusters=clusters)
        assert_allclose(actual.std_errors, case["clustered"]["std_errors"], rtol=1e-7)
        assert_allclose(actual.p_values, case["clustered"]["p_values"], rtol=1e-6)
    assert "in 220 clusters" in str(actual)


def test_hc3_of_more_classes_sums_the_steps_without_each_row():
    y = np.random.default_rng(0).integers(0, 3, 60)
    fit, model = jlr.fit(X[:60, :1], y), sm.MNLogit(y, DESIGN[:60, :2])
    params, steps = fit.params[1:].ravel(), []
    for row in range(60):
        rest = sm.MNLogit(np.delete(y, row), np.delete(model.exog, row, 0))
        steps.append(np.linalg.solve(rest.hessian(params), rest.score(params)))
    actual = jlr.summary(fit, X[:60, :1], y, cov="HC3").cov[2:, 2:]
    assert_allclose(actual, np.transpose(steps) @ steps, rtol=1e-6)


def test_hc3_refuses_a_row_that_alone_determines_a_coefficient():
    X, y = [[0], [0], [0], [1]], [0.2, 0.3, 0.4, 0.7]
    with pytest.raises(ValueError, match="leverage of 1"):
        jlr.summary(jlr.fit(X, y, weights=[10] * 4), X, y, cov="HC3")


def test_clusters_take_t_and_f(fit):
    ids = np.arange(400) % 5
    expected = sm.Logit(Y, DESIGN).fit(
        disp=0, cov_type="cluster", cov_kwds={"groups": ids}, use_t=True
    )
    actual = jlr.summary(fit, X, Y, clusters=ids)
    assert_allclose(actual.p_values, expected.pvalues, rtol=1e-6)
    assert_allclose(actual.conf_int(0.9), expected.conf_int(0.1), rtol=1e-6)
    assert actual.df == 4
    assert np.isnan(actual.lr_p_value)
    assert "P>|t|" in str(actual)
    test, reference_result = (
        jlr.stats.wald_test(fit, X, Y, [2, 3], clusters=ids),
        expected.f_test(np.eye(4)[2:]),
    )
    assert_allclose(
        [test.statistic, test.p_value],
        [reference_result.fvalue, reference_result.pvalue],
        rtol=1e-6,
    )
    assert "on 2 and 4 degrees" in str(test)


def test_two_way_clusters():
    X, y = jlr.datasets.correlated(90_000, 3)
    ids = np.random.default_rng(0).integers(0, [40, 30_000], (90_000, 2))
    model = sm.Logit(y, sm.add_constant(X))
    expected = model.fit(disp=0, cov_type="cluster", cov_kwds={"groups": ids}).cov_params()
    table = pd.DataFrame(X, columns=list("abc")).assign(y=y, firm=ids[:, 0], day=ids[:, 1])
    by_name = jlr.summary(jlr.fit("y ~ a + b + c", table), table, clusters=["firm", "day"])
    fit = jlr.fit(X, y)
    streamed = jlr.summary(fit, in_batches(X, y), clusters=tuple(ids.T))
    for actual in (by_name, jlr.summary(fit, X, y, clusters=ids), streamed):
        assert_allclose(actual.cov, expected, rtol=1e-6)
        assert actual.df == 39


@pytest.mark.parametrize(
    ("clusters", "message"),
    [
        (["a", "b", np.nan, "c"] * 100, "missing value at row 2"),
        (np.array(["2020-01-01", "NaT"] * 200, "datetime64[D]"), "missing value at row 1"),
        (pd.Series(pd.to_datetime(["2020-01-01", None] * 200, utc=True)), "missing value at row 1"),
        (np.array([1, np.nan] * 200), "NaN at row 1"),
        (np.zeros(400), "at least two"),
        (np.zeros((400, 3)), "one or two columns"),
        (np.arange(399), "each of the 400 rows"),
    ],
)
def test_bad_clusters(fit, clusters, message):
    with pytest.raises(ValueError, match=message):
        jlr.summary(fit, X, Y, clusters=clusters)


def test_clusters_must_have_the_tables_index():
    table = pd.DataFrame({"x": X[:, 0], "y": Y, "g": np.arange(400) % 9})
    shuffled = table.sort_values("x")
    fit = jlr.fit("y ~ x", shuffled)
    for clusters in (table.g, [shuffled.g, table.g], table[["g"]]):
        with pytest.raises(ValueError, match="different indexes"):
            jlr.summary(fit, shuffled, clusters=clusters)
    with pytest.raises(ValueError, match="lacks column school"):
        jlr.summary(fit, shuffled, clusters="school")


def test_survey_weights_match_r_and_must_be_declared():
    case, table = load_analysis("adult_survey")
    declared = jlr.fit(case["formula"], table, weights="fnlwgt", weights_are="sampling")
    assert_allclose(jlr.summary(declared, table).std_errors, case["std_errors"], rtol=1e-6)
    with pytest.raises(ValueError, match='cov="model" reads weights as counts'):
        jlr.summary(declared, table, cov="model")

    fit = jlr.fit(case["formula"], table, weights="fnlwgt")
    assert_allclose(jlr.summary(fit, table, cov="sampling").std_errors, case["std_errors"], 1e-6)
    assert jlr.summary(fit, table, cov="model").std_errors[0] == pytest.approx(0.0005, abs=5e-5)


def test_statistics_require_the_weight_type():
    weights, stats = 1 + np.arange(400) % 3, jlr.stats
    fit = jlr.fit(X, Y, weights=weights)
    calls = [
        lambda: jlr.summary(fit, X, Y, cov="HC1"),
        lambda: jlr.summary(fit, X, Y, clusters=np.arange(400) % 9),
        lambda: stats.lr_test(jlr.fit(X[:, :1], Y, weights=weights), fit),
        lambda: stats.wald_test(fit, X, Y, "x0"),
        lambda: stats.contrast(fit, X, Y, {"x0": 1}),
    ]
    others = "diagnostics hosmer_lemeshow marginal_effects margins predictions profile_interval"
    for function in [jlr.summary, stats.term_tests, *(getattr(stats, f) for f in others.split())]:
        calls.append(lambda function=function: function(fit, X, Y))
    for call in calls:
        with pytest.raises(UndeclaredWeightsError, match=r'weights_are="counts".*"sampling"'):
            call()
    assert "face value" in str(jlr.summary(jlr.fit(X, Y, weights=weights, l2=0.1), X, Y))
    is_kept = np.arange(400) % 3 > 0
    assert jlr.summary(jlr.fit(X, Y, weights=is_kept), X, Y).n == is_kept.sum()


@pytest.mark.parametrize("options", [{}, {"cov": "HC3"}, {"clusters": np.arange(400) % 9}])
def test_nearly_collinear_columns_keep_their_digits(options):
    apart = X / X.std(0)
    close = np.column_stack([apart[:, :2], apart[:, 1] + 1e-6 * apart[:, 2]])
    expected, actual = (
        jlr.summary(jlr.fit(variant, Y), variant, Y, **options) for variant in (apart, close)
    )
    assert_allclose(actual.z[[0, 1, 3]], expected.z[[0, 1, 3]], rtol=1e-6)


def make_factor_table(level_count, level_size):
    rng = np.random.default_rng(0)
    g, x = np.repeat(np.arange(level_count), level_size), rng.normal(size=level_count * level_size)
    y = rng.random(len(x)) < 1 / (1 + np.exp(-x / 2))
    y[::level_size], y[1::level_size] = True, False
    h = rng.choice(["p", "q", "r"], len(x))
    return pd.DataFrame({"x": x, "g": pd.Categorical(g), "h": h, "y": y, "c": g // 3})


@pytest.mark.parametrize("options", [{}, {"cov": "HC1"}, {"cov": "HC3"}, {"clusters": True}])
def test_an_eliminated_factor_gives_what_its_dummies_do(options, monkeypatch):
    table = make_factor_table(300, 12)
    options = {"clusters": np.arange(3600) % 500} if "clusters" in options else options
    dummies = pd.get_dummies(table[["x", "g", "h"]], drop_first=True).to_numpy(float)
    variants = [
        (jlr.fit("y ~ x + g + h", table), table),
        (
            jlr.fit(scipy.sparse.csr_array(dummies), table.y),
            scipy.sparse.csr_array(dummies),
            table.y,
        ),
    ]
    assert "eliminated" in str(variants[0][0].plan)
    actual, expected = (jlr.summary(*variant, **options) for variant in variants)
    assert_allclose(actual.cov, expected.cov, rtol=1e-5, atol=1e-9)
    actual, expected = (
        jlr.stats.predictions(*variant, **options).std_errors for variant in variants
    )
    assert_allclose(actual, expected, rtol=1e-6)
    monkeypatch.setattr(sandwich, "MAX_HESSIAN_DIMENSION", 100)
    few = jlr.stats.predictions(*variants[0], at=table[::400], **options)
    assert_allclose(few.std_errors, expected[::400], rtol=1e-6)


def test_fixed_effects_leave_errors_for_the_rest():
    table = make_factor_table(30_000, 6)
    fit = jlr.fit("y ~ g + x", table)
    p, g, x = fit.predict_proba(table)[:, 1], table.g.cat.codes.to_numpy(), table.x.to_numpy()
    curvature = p * (1 - p)
    within = x - (np.bincount(g, curvature * x) / np.bincount(g, curvature))[g]
    information = curvature @ within**2
    sums = np.bincount(table.c, within * (table.y - p))

    summary = jlr.summary(fit, table)
    assert summary.std_errors[-1] == pytest.approx(information**-0.5, rel=1e-4)
    assert summary.cov.shape == (2, 2)
    assert "29,999 fixed effects of g" in str(summary)
    assert len(str(summary).splitlines()) < 20
    clustered = jlr.summary(fit, table, cov="HC0", clusters="c")
    assert clustered.std_errors[-1] == pytest.approx(np.linalg.norm(sums) / information, rel=1e-4)

    effects = jlr.stats.marginal_effects(fit, table)
    assert effects.effects == pytest.approx([curvature.mean() * fit.params[-1]], rel=1e-5)
    assert "30,000 levels of g" in str(effects)
    assert jlr.stats.contrast(fit, table, {"g7": 1}).std_errors[0] > 1
    vif = jlr.stats.diagnostics(fit, table).vif
    variance = curvature @ (x - curvature @ x / curvature.sum()) ** 2
    assert_allclose([vif["x"], vif["g"]], variance / information, rtol=1e-4)
    assert jlr.stats.term_tests(fit, table).df.tolist() == [29_999, 1]
    with pytest.raises(ValueError, match="use term_tests"):
        jlr.stats.wald_test(fit, table, "g")


def test_the_information_and_the_sandwich_are_summed_on_the_fits_device(
    as_accelerator, monkeypatch
):
    X, y = table_t()
    fit, passes, original = jlr.fit(X, y, device="cpu"), [], DeviceRows.reduce

    def counted(*args, **options):
        passes.append(args)
        return original(*args, **options)

    monkeypatch.setattr(DeviceRows, "reduce", counted)
    jlr.summary(fit, X, y)
    n_plain = len(passes)
    assert_allclose(jlr.summary(fit, X, y, cov="HC0").std_errors, np.sqrt([2 / 15, 4 / 15]))
    assert len(passes) - n_plain > n_plain > 0
