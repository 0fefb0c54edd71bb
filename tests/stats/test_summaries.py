import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose

import jaxlogreg as jlr
from bench.referee import Referee
from tests.stats.answers import load_analysis
from tests.support import reference, table_t

CASES = """chdage titanic admissions mroz saheart exam_scores breast_cancer_means menarche
    menarche_counts microchip spambase adult"""
T_ERRORS = np.sqrt([2 / 15, 4 / 15])
X, Y = jlr.datasets.correlated(400, 3)
DESIGN = sm.add_constant(X)


def fit_and_summarize(X, y, cov=None, clusters=None, **options):
    return jlr.summary(jlr.fit(X, y, **options), X, y, cov=cov, clusters=clusters)


@pytest.mark.parametrize("name", CASES.split())
def test_summary_matches_r(name):
    case, X, y, weights = reference(name)
    given = {} if weights is None else {"weights": weights, "weights_are": "counts"}
    summary = fit_and_summarize(X, y, **given)
    assert_allclose(summary.params, case["coef"], rtol=1e-6)
    for field in ("std_errors", "loglik", "deviance", "null_deviance", "aic"):
        assert_allclose(getattr(summary, field), case[field], rtol=1e-6)
    robust = fit_and_summarize(X, y, "HC0", **given)
    assert_allclose(robust.std_errors, case["hc0_std_errors"], rtol=1e-6)


@pytest.mark.parametrize("options", [{}, {"solver": "gd", "tol": 1e-3}], ids=["auto", "loose"])
def test_summary_matches_statsmodels(options):
    actual, expected = fit_and_summarize(X, Y, **options), sm.Logit(Y, DESIGN).fit(disp=0)
    assert_allclose(actual.cov, expected.cov_params(), rtol=1e-6)
    assert_allclose(actual.z, expected.tvalues, rtol=1e-6)
    assert_allclose(actual.p_values, expected.pvalues, rtol=1e-6)
    assert_allclose(actual.conf_int(0.9), expected.conf_int(0.1), rtol=1e-6)
    assert_allclose(actual.odds_ratios, np.exp(expected.params), rtol=1e-6)
    assert_allclose(actual.odds_ratio_conf_int(), np.exp(expected.conf_int()), rtol=1e-6)
    assert_allclose(
        [actual.bic, actual.pseudo_r2, actual.lr_p_value],
        [expected.bic, expected.prsquared, expected.llr_pvalue],
        rtol=1e-6,
    )


def test_robust_and_clustered_errors():
    clusters = np.array(list("abcdefghijklmnopqrst"))[np.arange(400) % 20]
    model = sm.Logit(Y, DESIGN)
    hc0 = model.fit(disp=0, cov_type="HC0").cov_params()
    assert_allclose(fit_and_summarize(X, Y, "HC1").cov, hc0 * 400 / 396, rtol=1e-6)
    expected = model.fit(disp=0, cov_type="cluster", cov_kwds={"groups": np.arange(400) % 20})
    assert_allclose(
        fit_and_summarize(X, Y, clusters=clusters).cov, expected.cov_params(), rtol=1e-6
    )


def test_an_offset_and_no_intercept():
    offset = np.sin(np.arange(400))
    expected = sm.GLM(Y, DESIGN, sm.families.Binomial(), offset=offset).fit(tol=1e-13)
    actual = fit_and_summarize(X, Y, offset=offset)
    assert_allclose(actual.std_errors, expected.bse, rtol=1e-6)
    assert_allclose(actual.null_deviance, expected.null_deviance, rtol=1e-6)
    bare = fit_and_summarize(X, Y, intercept=False)
    assert_allclose(bare.std_errors, [np.nan, *sm.Logit(Y, X).fit(disp=0).bse], rtol=1e-6)
    assert bare.null_deviance == pytest.approx(800 * np.log(2))
    assert "Intercept" not in str(bare)


@pytest.mark.parametrize("cov", ["model", "HC1", "HC3", "clusters"])
def test_counts_are_repeated_rows(cov):
    weights, ids = np.arange(400) % 4, np.arange(400) % 23
    rows = np.repeat(np.arange(400), weights)

    def errors(rows):
        return {"clusters": ids[rows]} if cov == "clusters" else {"cov": cov}

    counted = fit_and_summarize(X, Y, weights=weights, weights_are="counts", **errors(slice(None)))
    repeated = fit_and_summarize(X[rows], Y[rows], **errors(rows))
    for field in ("cov", "n", "loglik", "bic", "lr_p_value"):
        assert_allclose(getattr(counted, field), getattr(repeated, field), rtol=1e-6)
    assert "Weights are counts" in str(counted)


def test_sampling_weights_have_no_scale():
    weights = np.random.default_rng(0).uniform(0.5, 3, 400)
    first, second = (fit_and_summarize(X, Y, weights=weights * scale) for scale in (1e-3, 1e4))
    glm = sm.GLM(Y, DESIGN, sm.families.Binomial(), var_weights=weights).fit(
        cov_type="HC0", tol=1e-13
    )
    assert_allclose(first.cov, glm.cov_params() * 400 / 399, rtol=1e-6)
    assert_allclose(first.cov, second.cov, rtol=1e-6)
    assert first.deviance == pytest.approx(second.deviance)
    assert np.isnan([first.aic, first.lr_p_value]).all()
    assert "sampling weights" in str(first)


def test_hard_inputs_keep_their_errors():
    X, y = table_t()
    assert_allclose(
        fit_and_summarize([[0], [1]], [0.25, 0.75], weights=[40, 40]).std_errors, T_ERRORS
    )
    for cov in ("model", "HC0"):
        assert fit_and_summarize(X + 1.7e9, y, cov).std_errors[1] == pytest.approx(T_ERRORS[1])
        for outlier in (1e8, 1e20):
            actual = fit_and_summarize(np.vstack([X, [outlier]]), np.append(y, 1), cov)
            assert_allclose(actual.std_errors, T_ERRORS, rtol=1e-6)
    with pytest.warns(jlr.CollinearityWarning):
        repeated = fit_and_summarize(np.hstack([X, X]), y)
    assert_allclose(repeated.std_errors, [T_ERRORS[0], np.nan, np.nan])
    assert repeated.aic == pytest.approx(fit_and_summarize(X, y).aic)
    assert "Dropped as collinear: x1" in str(repeated)


def test_coefficients_are_accurate_at_any_size():
    X, y = jlr.datasets.correlated(425_000, 20)
    summary = fit_and_summarize(X, y, weights=np.full(len(y), 1e6), weights_are="counts")
    assert (
        np.max(
            abs(summary.params - Referee(X, y, start=summary.params).optimum) / summary.std_errors
        )
        < 0.01
    )


def test_firth():
    case, X, y, _ = reference("endometrial")
    summary = fit_and_summarize(X, y, firth=True)
    assert_allclose(summary.std_errors, case["firth"]["std_errors"], rtol=1e-6)
    assert summary.loglik == pytest.approx(case["firth"]["loglik"], rel=1e-6)
    assert 0 < summary.lr_p_value < 1e-6


def test_firth_tests_and_intervals_are_from_the_profile():
    case, table = load_analysis("endometrial_firth")
    fit = jlr.fit(case["formula"], table, firth=True)
    summary = jlr.summary(fit, table)
    for actual in (pickle.loads(pickle.dumps(summary)), summary):
        assert_allclose(actual.p_values, case["p_values"], rtol=1e-6)
        assert_allclose(actual.conf_int().T, [case["conf_low"], case["conf_high"]], rtol=1e-6)
        assert "0.00912" in str(actual)
    assert_allclose(summary.conf_int(0.8), jlr.stats.profile_interval(fit, table, level=0.8))
    assert_allclose(jlr.stats.term_tests(fit, table).p_value, case["p_values"][1:], rtol=1e-6)


def test_a_formula_and_its_table_match_r():
    case, table = load_analysis("titanic")
    summary = jlr.summary(jlr.fit(case["formula"], table, missing="drop"), table)
    assert summary.names == [name.replace("^", "**") for name in case["names"]]
    assert_allclose(summary.params, case["coef"], rtol=1e-8)
    assert_allclose(summary.std_errors, case["std_errors"], rtol=1e-7)
    assert (summary.n, summary.n_dropped) == (714, 177)
    assert summary.deviance == pytest.approx(case["deviance"])
    assert "177 rows were dropped for missing values" in str(summary)


def test_the_baseline_may_be_any_class():
    _, table = load_analysis("hsb2_classes")
    fit = jlr.fit("prog ~ ses + write", table, baseline="vocational")
    actual = jlr.summary(fit, table, cov="HC0")
    design = np.column_stack([np.ones(200), table.ses == "low", table.ses == "middle", table.write])
    order = table.prog.map({"vocational": 0, "academic": 1, "general": 2}).to_numpy()
    expected = sm.MNLogit(order, design).fit(disp=0, cov_type="HC0")
    assert_allclose(actual.params[:2], expected.params.T, rtol=1e-6)
    assert_allclose(actual.std_errors, [*expected.bse.T, [np.nan] * 4], rtol=1e-6)
    assert "against y = 'vocational'" in str(actual)
    assert set(actual.to_frame()["class"]) == {"academic", "general"}


def test_weights_and_offset_may_be_named_even_after_loading(tmp_path):
    table = pd.DataFrame({"x": X[:, 0], "y": Y, "w": 1 + np.arange(400) % 3, "o": X[:, 1] / 50})
    fit = jlr.fit("y ~ x", table, weights="w", offset="o", weights_are="counts")
    fit.save(tmp_path / "model.json")
    expected = fit_and_summarize(X[:, :1], Y, weights=table.w, offset=table.o, weights_are="counts")
    for model in (fit, jlr.load(tmp_path / "model.json")):
        actual = jlr.summary(model, table[::-1])
        assert_allclose(actual.cov, expected.cov)
        assert actual.null_deviance == pytest.approx(expected.null_deviance)


def test_other_weights_are_noticed(tmp_path):
    X, y, counts = [[0], [0], [1], [1]], [1, 0, 1, 0], np.array([10.0, 30, 30, 10])
    fit = jlr.fit(X, y, weights=counts, weights_are="counts")
    fit.save(tmp_path / "model.json")
    loaded = jlr.load(tmp_path / "model.json")
    assert_allclose(jlr.summary(loaded, X, y, weights=counts).std_errors, T_ERRORS)
    with pytest.raises(ValueError, match="a saved model does not hold them"):
        jlr.summary(loaded, X, y)
    with pytest.raises(ValueError, match="weights are not the same"):
        jlr.summary(loaded, X, y, weights=4 * counts)
    counts *= 4
    with pytest.raises(ValueError, match="changed in place"):
        jlr.summary(fit, X, y)


def test_a_penalised_fit_with_an_offset_has_deviances():
    offset = np.sin(np.arange(400))
    fit = jlr.fit(X, Y, l1=0.01, l2=0.1, standardize=True, offset=offset)
    actual = jlr.summary(fit, X, Y)
    assert actual.deviance == pytest.approx(800 * jlr.evaluate(fit, X, Y, offset=offset).log_loss)
    assert actual.null_deviance == pytest.approx(
        fit_and_summarize(X, Y, offset=offset).null_deviance
    )
    assert list(actual.to_frame()) == ["term", "estimate", "odds_ratio"]


def test_other_data_and_invalid_fits_are_refused():
    fit = jlr.fit(X, Y)
    for other in [(X[1:], Y[1:]), (X[:, ::-1], Y), (X, np.append(1 - Y[0], Y[1:]))]:
        with pytest.raises(ValueError, match="not the data that was fitted"):
            jlr.summary(fit, *other)
    assert_allclose(jlr.summary(fit, X[::-1], Y[::-1]).cov, jlr.summary(fit, X, Y).cov)

    with pytest.warns(jlr.ConvergenceWarning), pytest.raises(ValueError, match="converged"):
        fit_and_summarize(X, Y, max_iter=1)

    penalised = fit_and_summarize(X, Y, l2=0.1)
    for field in ("p_values", "std_errors", "lr_p_value"):
        with pytest.raises(ValueError, match="mislead for a penalised fit"):
            getattr(penalised, field)
    assert "No errors or p-values" in str(penalised)
    with pytest.raises(ValueError, match="cov must be"):
        fit_and_summarize(X, Y, "HC2")
