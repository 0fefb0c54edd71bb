import numpy as np
import pandas as pd
import pytest
import scipy.stats
import statsmodels.api as sm
from numpy.testing import assert_allclose

import jaxlogreg as jlr
from jaxlogreg.stats.distributions import (
    compute_critical_value,
    compute_two_sided_p_values,
    compute_upper_tail,
)
from tests.stats.answers import load_analysis
from tests.support import reference

X, Y = jlr.datasets.correlated(400, 4)
DESIGN = sm.add_constant(X)


@pytest.fixture(scope="module")
def fit():
    return jlr.fit(X, Y)


@pytest.fixture(scope="module")
def expected():
    return sm.Logit(Y, DESIGN).fit(disp=0)


def test_likelihood_ratio(fit, expected):
    reduced = jlr.fit(X[:, :2], Y)
    statistic = 2 * (expected.llf - sm.Logit(Y, DESIGN[:, :3]).fit(disp=0).llf)
    test = jlr.stats.lr_test(reduced, fit)
    assert_allclose(
        [test.statistic, test.df, test.p_value], [statistic, 2, scipy.stats.chi2.sf(statistic, 2)]
    )
    assert jlr.stats.lr_test(fit, reduced) == test
    for other, message in [
        (jlr.fit(X[1:, :2], Y[1:]), "same rows"),
        (fit, "same number of parameters"),
        (jlr.fit(X[:, :2], Y, l2=1), "penalised"),
        (jlr.fit(X[:, :2], Y, weights=np.full(400, 0.5)), "counts"),
    ]:
        with pytest.raises(ValueError, match=message):
            jlr.stats.lr_test(other, fit)


def test_wald(fit, expected):
    reference_result = expected.wald_test((np.eye(5)[[2, 4]], [0.1, 0]), scalar=True)
    for which in (["x1", "x3"], [2, 4]):
        test = jlr.stats.wald_test(fit, X, Y, which, [0.1, 0])
        assert_allclose(
            [test.statistic, test.p_value],
            [reference_result.statistic, reference_result.pvalue],
            rtol=1e-6,
        )
    robust = jlr.stats.wald_test(fit, X, Y, "x0", cov="HC0")
    assert robust.statistic == pytest.approx(jlr.summary(fit, X, Y, cov="HC0").z[1] ** 2)
    with pytest.raises(ValueError, match="'age' is neither"):
        jlr.stats.wald_test(fit, X, Y, ["age"])
    with pytest.raises(ValueError, match="too few clusters"):
        jlr.stats.wald_test(fit, X, Y, [1, 2, 3], clusters=np.arange(400) % 3)


def test_hosmer_lemeshow(fit, expected):
    from statsmodels.stats.diagnostic_gen import test_chisquare_binning

    p = expected.predict()
    reference_result = test_chisquare_binning(
        np.column_stack([Y, 1 - Y]), np.column_stack([p, 1 - p]), p, 10, 8
    )
    test = jlr.stats.hosmer_lemeshow(fit, X, Y)
    assert_allclose(
        [test.statistic, test.df, test.p_value],
        [reference_result.statistic, 8, reference_result.pvalue],
    )

    weights = np.arange(400) % 4
    rows = np.repeat(np.arange(400), weights)
    counted = jlr.stats.hosmer_lemeshow(jlr.fit(X, Y, weights=weights, weights_are="counts"), X, Y)
    repeated = jlr.stats.hosmer_lemeshow(jlr.fit(X[rows], Y[rows]), X[rows], Y[rows])
    assert counted.statistic == pytest.approx(repeated.statistic)


def test_profile_intervals_end_where_the_test_rejects(fit, expected):
    intervals = jlr.stats.profile_interval(fit, X, Y, 0.9)
    for index, ends in enumerate(intervals):
        assert ends[0] < fit.params[index] < ends[1]
        for end in ends:
            rest, fixed = np.delete(DESIGN, index, axis=1), end * DESIGN[:, index]
            constrained = sm.Logit(Y, rest, offset=fixed).fit(np.delete(fit.params, index), disp=0)
            assert 2 * (expected.llf - constrained.llf) == pytest.approx(
                scipy.stats.chi2.ppf(0.9, 1)
            )
    assert_allclose(jlr.stats.profile_interval(fit, X, Y, 0.9, which="x1"), intervals[[2]])


def test_firth_profile_intervals():
    case, X, y, _ = reference("endometrial")
    intervals = jlr.stats.profile_interval(jlr.fit(X, y, firth=True), X, y)
    reference_result = case["firth"]["profile_ci95_lower"], case["firth"]["profile_ci95_upper"]
    assert_allclose(intervals.T, reference_result, rtol=1e-6)


def test_profiles_of_nearly_separated_data_and_more_classes():
    x = np.arange(20.0)[:, None]
    y = (x[:, 0] > 9) ^ np.isin(x[:, 0], [9, 10])
    fit = jlr.fit(x, y)
    for end in jlr.stats.profile_interval(fit, x, y, 0.999)[1]:
        constrained = jlr.fit(x[:, :0], y, offset=end * x[:, 0])
        assert 40 * (constrained.cost - fit.cost) == pytest.approx(scipy.stats.chi2.ppf(0.999, 1))

    # With a single 0/1 column, a class's odds ratio rests on its indices rows and the baseline's.
    x, y = np.arange(90)[:, None] % 2, np.random.default_rng(0).integers(0, 3, 90)
    pair = x[y != 1], y[y != 1]
    assert_allclose(
        jlr.stats.profile_interval(jlr.fit(x, y), x, y)[2],
        jlr.stats.profile_interval(jlr.fit(*pair), *pair),
        rtol=1e-6,
    )


def test_likelihood_ratio_is_right_whatever_the_weight():
    X, _ = jlr.datasets.independent(300_000, 20)
    rng, trials = np.random.default_rng(0), np.full(300_000, 10_000)
    y = rng.binomial(trials, 1 / (1 + np.exp(-X[:, :19] @ np.full(19, 0.2)))) / trials
    full, reduced = (jlr.fit(columns, y, weights=trials) for columns in (X, X[:, :19]))
    # With so much data, the likelihood is a parabola to many digits.
    wald = jlr.stats.wald_test(full, X, y, "x19").statistic
    assert jlr.stats.lr_test(reduced, full).statistic == pytest.approx(wald, abs=1e-3)


def test_likelihood_ratio_needs_the_same_rows_dropped():
    table = pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "c": X[:, 2], "y": Y})
    first, second = np.flatnonzero(Y)[:2]
    table.loc[first, "a"] = table.loc[second, "b"] = np.nan
    full = jlr.fit("y ~ a + c", table, missing="drop")
    with pytest.raises(ValueError, match="dropped different rows"):
        jlr.stats.lr_test(jlr.fit("y ~ b", table, missing="drop"), full)
    assert jlr.stats.lr_test(jlr.fit("y ~ c", table.drop(first)), full).df == 1


def test_wald_keeps_its_digits_far_from_zero(fit):
    remote = X + 1e7 * X.std(0)
    tests = [
        jlr.stats.wald_test(jlr.fit(variant, Y), variant, Y, range(5), cov="HC1")
        for variant in (X, remote)
    ]
    assert tests[1].statistic == pytest.approx(tests[0].statistic, rel=1e-5)


def test_term_tests_match_r():
    case, table = load_analysis("titanic")
    actual = jlr.stats.term_tests(jlr.fit(case["formula"], table, missing="drop"), table).to_frame()
    expected = pd.DataFrame(case["term_tests"]).replace("I(Age^2)", "I(Age**2)")
    pd.testing.assert_frame_equal(actual, expected, rtol=1e-6, atol=0)


def test_term_tests_of_an_array_leave_out_one_column(fit):
    with pytest.warns(jlr.CollinearityWarning):
        repeated = jlr.fit(np.hstack([X, X[:, :1]]), Y)
    actual = jlr.stats.term_tests(repeated, np.hstack([X, X[:, :1]]), Y)
    expected = [jlr.stats.lr_test(jlr.fit(np.delete(X, column, 1), Y), fit) for column in (1, 2, 3)]
    # Without either copy of the first column, the model is the same.
    assert_allclose(
        actual.p_value, [np.nan, *(test.p_value for test in expected), np.nan], rtol=1e-5
    )
    assert actual.df.tolist() == [0, 1, 1, 1, 0]


def test_a_contrast_is_a_change_of_baseline():
    _, table = load_analysis("titanic")
    fit = jlr.fit("Survived ~ Sex + C(Pclass)", table)
    actual = jlr.stats.contrast(fit, table, {"Pclass3": 1, "Pclass2": -1}, clusters="Fare")
    other = jlr.fit("Survived ~ Sex + C(Pclass, Treatment(2))", table)
    expected = jlr.summary(other, table, clusters="Fare").to_frame().iloc[-1]
    frame = actual.to_frame()
    assert frame.pop("contrast").tolist() == ["Pclass3 - Pclass2"]
    assert_allclose(frame.iloc[0], expected[1:].astype(float), rtol=1e-6)
    by_name = jlr.stats.wald_test(fit, table, ["Pclass2", "Pclass3"])
    assert jlr.stats.wald_test(fit, table, "Pclass") == by_name
    for combination, message in [({"Pclass": 1}, "'Pclass' is neither"), ({"Sexmale": 0}, "all 0")]:
        with pytest.raises(ValueError, match=message):
            jlr.stats.contrast(fit, table, combination)


def test_more_classes_have_wald_tests_and_contrasts():
    case, table = load_analysis("hsb2_classes")
    fit = jlr.fit(case["formula"], table)
    summary, indices = jlr.summary(fit, table), [5, 6, 9, 10]
    values = summary.params.ravel()[indices]
    statistic = values @ np.linalg.solve(summary.cov[np.ix_(indices, indices)], values)
    for model in (fit, fit.against("general")):
        test = jlr.stats.wald_test(model, table, "ses")
        assert (test.statistic, test.df) == (pytest.approx(statistic), 4)
    one = jlr.stats.wald_test(fit, table, ("general", "write"))
    assert one.statistic == pytest.approx(summary.z[1, 3] ** 2)

    each = jlr.stats.contrast(fit, table, {"write": 10})
    assert_allclose(each.std_errors[:, 0], 10 * summary.std_errors[:, 3])
    between = {("vocational", "write"): 1, ("general", "write"): -1}
    expected = jlr.summary(fit.against("general"), table).z[2, 3]
    assert_allclose(jlr.stats.contrast(fit, table, between).z, [expected])
    with pytest.raises(ValueError, match="held at 0"):
        jlr.stats.wald_test(fit, table, ("academic", "write"))


@pytest.mark.parametrize("df", [1, 2, 7, 50, 99_999])
def test_distributions(df):
    tails = np.array([0.999, 0.5, 0.01, 1e-40])
    actual = [compute_upper_tail(statistic, df) for statistic in scipy.stats.chi2.isf(tails, df)]
    assert_allclose(actual, tails, rtol=1e-8)
    assert_allclose(compute_two_sided_p_values(scipy.stats.norm.ppf(tails / 2)), tails, rtol=1e-10)
    assert compute_critical_value(0.9, df) == pytest.approx(scipy.stats.t.ppf(0.95, df))
