"""The proportional-odds model, against R's answers and an independent likelihood."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import jaxlogreg as jlr
from tests.support import in_batches, shared_file


@pytest.fixture(scope="module")
def housing():
    answer = json.loads(shared_file("models.json").read_text())["ordinal"]
    table = pd.read_csv(shared_file(answer["file"]))
    table["Sat"] = pd.Categorical(table["Sat"], answer["levels"], ordered=True)
    table["Infl"] = pd.Categorical(table["Infl"], answer["levels"])
    table["Type"] = pd.Categorical(table["Type"], ["Tower", "Apartment", "Atrium", "Terrace"])
    table["Cont"] = pd.Categorical(table["Cont"], ["Low", "High"])
    fit = jlr.fit(answer["formula"], table, family="ordinal", weights="Freq", weights_are="counts")
    return answer, table, fit


def make_data(row_count=300, column_count=3, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(row_count, column_count))
    latent = X[:, :3] @ [1, -0.5, 0] + rng.logistic(size=row_count)
    return X, np.searchsorted([-1, 0.8], latent)


def fit_ordinal(*arguments, **options):
    return jlr.fit(*arguments, family="ordinal", **options)


def compute_probabilities(params, X, offset=0):
    """The textbook formula, for three classes."""
    at_most = jax.nn.sigmoid(params[None, :2] - (X @ params[2:] + offset)[:, None])
    return jnp.diff(at_most, prepend=0, append=1)


def compute_losses(params, X, y, offset=0):
    return -jnp.log(compute_probabilities(params, X, offset)[np.arange(len(y)), y])


def assert_stationary(fit, X, y, weights=1.0, offset=0, l2=0.0, l1=0.0, atol=1e-6):
    def compute_cost(params):
        mean = jnp.mean(weights * compute_losses(params, X, y, offset)) / np.mean(weights)
        return mean + l2 / 2 * params[2:] @ params[2:]

    with jax.enable_x64(True):
        cost, gradient = map(np.array, jax.jit(jax.value_and_grad(compute_cost))(fit.params))
    gradient[2:] += np.where(fit.coef == 0, np.clip(-gradient[2:], -l1, l1), l1 * np.sign(fit.coef))
    assert fit.converged
    assert fit.cost == pytest.approx(cost + l1 * abs(fit.coef).sum(), rel=1e-9)
    np.testing.assert_allclose(gradient, 0, atol=atol)


def test_matches_r(housing):
    answer, table, fit = housing
    summary = jlr.summary(fit, table)
    assert fit.names == summary.names == answer["names"]
    assert fit.gap <= 1e-8
    np.testing.assert_allclose(fit.params, answer["params"], atol=1e-6)
    np.testing.assert_array_equal(np.append(fit.thresholds, fit.coef), fit.params)
    np.testing.assert_allclose(summary.std_errors, answer["std_errors"], rtol=1e-5)
    assert summary.loglik == pytest.approx(answer["loglik"], rel=1e-11)
    assert summary.aic == pytest.approx(16 - 2 * answer["loglik"])
    assert np.isnan(summary.odds_ratios).tolist() == [True] * 2 + [False] * 6
    assert "Ordinal logistic regression for 'Low' < 'Medium' < 'High'" in str(summary)
    probabilities = fit.predict_proba(table)
    np.testing.assert_allclose(probabilities[:3], answer["first_probabilities"], atol=1e-6)
    np.testing.assert_array_equal(fit.predict(table), fit.classes[probabilities.argmax(1)])


def test_matches_statsmodels_in_five_levels():
    from statsmodels.miscmodels.ordinal_model import OrderedModel

    X, _ = make_data()
    y = np.searchsorted([-2, -1, 0, 2], X[:, 0] + np.random.default_rng(1).logistic(size=len(X)))
    expected = OrderedModel(y, X, distr="logit").fit(method="newton", disp=False)
    fit = fit_ordinal(X, y)
    np.testing.assert_allclose(fit.coef, expected.params[:3], atol=1e-5)
    np.testing.assert_allclose(fit.predict_proba(X), expected.predict(X), atol=1e-5)
    np.testing.assert_allclose(jlr.summary(fit, X, y).std_errors[4:], expected.bse[:3], rtol=1e-4)


def test_two_levels_are_the_binomial_model():
    X, y = make_data()
    fit, binomial = fit_ordinal(X, y > 0), jlr.fit(X, y > 0)
    np.testing.assert_allclose(fit.params, binomial.params * [-1, 1, 1, 1], atol=1e-6)
    np.testing.assert_allclose(fit.predict_proba(X), binomial.predict_proba(X), atol=1e-6)
    np.testing.assert_array_equal(fit.predict(X), binomial.predict(X))
    assert jlr.evaluate(fit, X, y > 0).accuracy == jlr.evaluate(binomial, X, y > 0).accuracy


@pytest.mark.parametrize("penalties", [{}, {"l2": 0.1}, {"l1": 0.03}, {"l1": 0.02, "l2": 0.1}])
def test_weights_offsets_and_penalties(penalties):
    X, y = make_data()
    weights, offset = np.random.default_rng(1).random((2, len(y)))
    weights[:3], X[:3] = 0, 5
    fit = fit_ordinal(X, y, weights=weights, offset=offset, **penalties)
    assert_stationary(fit, X, y, weights, offset, **penalties)
    np.testing.assert_allclose(fit.decision_function(X, offset=offset), X @ fit.coef + offset)


def test_row_of_weight_zero_may_be_extreme():
    X, y = make_data()
    weights = np.arange(len(y)) != y.tolist().index(1)
    X[~weights] = 1e30
    expected = fit_ordinal(X[weights], y[weights]).params
    np.testing.assert_allclose(fit_ordinal(X, y, weights=1.0 * weights).params, expected, atol=1e-6)


@pytest.mark.parametrize("solver", ["newton", "lbfgs", "bfgs", "newton-cg", "gd", "fista"])
def test_solvers_reach_the_optimum(solver):
    X, y = make_data()
    fit = fit_ordinal(X, y, solver=solver, trace=True)
    assert fit.converged
    assert fit.trace.params.shape[1:] == fit.params.shape
    assert fit.cost == pytest.approx(fit_ordinal(X, y).cost, rel=1e-8)


@pytest.mark.parametrize("tol", [1e-1, 1e-2, 1e-4])
def test_gap_bounds_the_true_gap_with_a_rare_middle_class(tol):
    X, y = make_data()
    y[np.flatnonzero(y == 1)[1:]] = 2
    best, fit = fit_ordinal(X, y), fit_ordinal(X, y, solver="gd", tol=tol)
    assert fit.converged
    assert fit.cost / best.cost - 1 <= fit.gap <= tol


@pytest.mark.parametrize("penalties", [{"l2": 0.05}, {"l1": 0.05}])
@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
def test_wide_data(penalties, container):
    X, y = make_data(80, 4200)
    X[:, 3:] *= np.random.default_rng(0).random((80, 4197)) < 0.1
    assert_stationary(fit_ordinal(container(X), y, **penalties), X, y, atol=1e-4, **penalties)


def test_stream_and_nearly_collinear_columns():
    X, y = make_data()
    expected = fit_ordinal(X, y)
    streamed = fit_ordinal(in_batches(X, y, sizes=(70,)))
    np.testing.assert_allclose(streamed.params, expected.params, atol=1e-5)
    X[:, 2] = X[:, 0] + 1e-7 * X[:, 2]
    fit = fit_ordinal(X, y)
    assert fit.converged
    assert fit.cost == pytest.approx(expected.cost, rel=1e-8)
    X[:, 2] = X[:, 0] + 1
    with pytest.warns(jlr.CollinearityWarning, match="x2"):
        fit = fit_ordinal(X, y)
    assert jlr.summary(fit, X, y).estimable.tolist() == [False, False, False, True, False]


def test_separation():
    x = np.arange(9.0)[:, None]
    with pytest.raises(jlr.SeparationError) as error:
        fit_ordinal(x, [0, 0, 0, 1, 1, 1, 2, 2, 2])
    assert (error.value.kind, error.value.columns) == ("complete", ["x0"])
    # One threshold alone separates, which makes a multinomial fit infinite, but not this one.
    assert fit_ordinal(x, [0, 0, 0, 1, 2, 1, 2, 1, 2]).converged
    X, y = make_data()
    X[:, 2] = (y == 2) & (np.arange(len(y)) < 30)
    for design in (X, sparse.csr_array(X)):
        with pytest.raises(jlr.SeparationError) as error:
            fit_ordinal(design, y)
        assert (error.value.kind, error.value.columns) == ("quasi-complete", ["x2"])
        np.testing.assert_array_equal(error.value.rows, np.flatnonzero(X[:, 2]))
    X[:, 2] = (y == 1) & (np.arange(len(y)) < 30)
    assert fit_ordinal(X, y).converged


def test_robust_errors_and_effects_match_autodiff():
    X, y = make_data()
    fit, clusters = fit_ordinal(X, y), np.arange(len(y)) // 3

    def compute_effects(params):
        def average(shift):
            return compute_probabilities(params, X + shift * np.eye(3)[:1]).mean(0)

        return jax.jacfwd(average)(0.0)

    @jax.jit
    def differentiate(params):
        hessian = jax.hessian(lambda params: compute_losses(params, X, y).sum())(params)
        effects = compute_effects(params), jax.jacfwd(compute_effects)(params)
        by_row = jax.jacfwd(compute_probabilities)(params, X[:1])[0]
        return jnp.linalg.inv(hessian), jax.jacfwd(compute_losses)(params, X, y), *effects, by_row

    with jax.enable_x64(True):
        cov, scores, effects, jacobian, by_row = map(np.array, differentiate(fit.params))
    for options, sums in ({}, scores), ({"clusters": clusters}, scores.reshape(-1, 3, 5).sum(1)):
        robust = jlr.summary(fit, X, y, cov="HC0", **options).cov
        np.testing.assert_allclose(robust, cov @ sums.T @ sums @ cov, rtol=1e-4)
    ratios = jlr.summary(fit, X, y, cov="HC3").std_errors / np.sqrt(
        np.diag(cov @ scores.T @ scores @ cov)
    )
    assert ((ratios > 1) & (ratios < 1.05)).all()
    result = jlr.stats.marginal_effects(fit, X, y, which="x0")
    np.testing.assert_allclose(result.estimates[:, 0], effects, atol=1e-6)
    np.testing.assert_allclose(result.cov, jacobian @ cov @ jacobian.T, rtol=1e-4)
    predictions = jlr.stats.predictions(fit, X, y)
    np.testing.assert_allclose(predictions.estimates.T, fit.predict_proba(X), atol=1e-6)
    expected = np.sqrt(np.diag(by_row @ cov @ by_row.T))
    np.testing.assert_allclose(predictions.std_errors[:, 0], expected, rtol=1e-4)


def test_hypothesis_tests_and_tables(housing):
    _, table, fit = housing
    options = {"weights": "Freq", "weights_are": "counts"}
    summary, reduced = jlr.summary(fit, table), fit_ordinal("Sat ~ Infl + Type", table, **options)
    test, terms = jlr.stats.lr_test(reduced, fit), jlr.stats.term_tests(fit, table)
    assert terms.df.tolist() == [2, 3, 1]
    assert terms.statistic[2] == pytest.approx(test.statistic, abs=1e-4)
    assert jlr.stats.wald_test(fit, table, "Cont").statistic == pytest.approx(summary.z[-1] ** 2)
    width = jlr.stats.contrast(fit, table, {"Medium|High": 1, "Low|Medium": -1})
    assert width.estimates == pytest.approx(np.diff(fit.thresholds), abs=1e-6)
    np.testing.assert_allclose(
        jlr.stats.profile_interval(fit, table), summary.conf_int(), atol=0.01
    )
    margins = jlr.stats.margins(fit, table, at={"Cont": ["Low", "High"]})
    expected = np.average(fit.predict_proba(table.assign(Cont="High")), 0, table["Freq"])
    np.testing.assert_allclose(margins.estimates[:, 1], expected, atol=1e-6)
    text = str(jlr.stats.tabulate_models({"Adjusted": fit}, table))
    assert "1.43 (1.19, 1.73)" in text
    assert "Events" not in text
    with pytest.raises(ValueError, match="same family"):
        jlr.stats.lr_test(reduced, jlr.fit("Sat ~ Infl + Type", table, **options))


def test_proportional_odds_test_is_the_score_test():
    X, y = make_data()
    fit = fit_ordinal(X, y)

    def compute_loss(params):
        deviations = jnp.stack([0 * X[:, 0], X @ params[5:]], 1)
        at_most = jax.nn.sigmoid(params[None, :2] - (X @ params[2:5])[:, None] - deviations)
        return -jnp.log(jnp.diff(at_most, prepend=0, append=1)[np.arange(len(y)), y]).sum()

    with jax.enable_x64(True):
        params = np.append(fit.params, np.zeros(3))
        gradient, hessian = (
            np.array(jax.jit(f(compute_loss))(params)) for f in (jax.grad, jax.hessian)
        )
    result = jlr.stats.proportional_odds_test(fit, X, y)
    assert result.names == ["(All terms)", "x0", "x1", "x2"]
    assert result.df.tolist() == [3, 1, 1, 1]
    expected = [
        gradient[:size] @ np.linalg.solve(hessian[:size, :size], gradient[:size]) for size in (8, 6)
    ]
    np.testing.assert_allclose(result.statistic[:2], expected, rtol=1e-4)
    y[(y == 1) & (X[:, 2] > 0)] = 2
    p_values = jlr.stats.proportional_odds_test(fit_ordinal(X, y), X, y).p_value
    assert p_values[[0, 3]].max() < 1e-4 < p_values[[1, 2]].min()


@pytest.mark.parametrize("penalty", ["l1", "l2"])
def test_path_and_tune(penalty):
    X, y = make_data()
    path = jlr.path(X, y, family="ordinal", n_penalties=8, **{penalty: "auto"})
    assert path.converged.all()
    assert path.names[:2] == ["0|1", "1|2"]
    assert penalty == "l2" or not path.fits[0].coef.any()
    expected = fit_ordinal(X, y, **{penalty: path.penalties[3]})
    np.testing.assert_allclose(path.params[3], expected.params, atol=1e-4)
    by_folds, by_rows = (
        jlr.tune(X, y, penalty, method, family="ordinal", n_penalties=8)
        for method in ("kfold", "loo")
    )
    assert by_folds.best.family.name == "ordinal"
    np.testing.assert_allclose(by_folds.losses[:8], by_rows.losses[:8], rtol=0.02)


def test_bootstrap_and_compare():
    X, y = make_data()
    fit, bootstrap = fit_ordinal(X, y), jlr.bootstrap(X, y, 128, family="ordinal")
    assert bootstrap.names == fit.names
    np.testing.assert_allclose(bootstrap.std_errors, jlr.summary(fit, X, y).std_errors, rtol=0.25)
    race = jlr.compare(X, y, ["newton", "lbfgs"], family="ordinal", validation=(X, y))
    assert race.curves()[-1]["validation_accuracy"] == jlr.evaluate(fit, X, y).accuracy
    y[np.flatnonzero(y == 1)[1:]] = 2
    with pytest.warns(jlr.ResamplingWarning):
        bootstrap = jlr.bootstrap(X, y, 32, family="ordinal")
    assert (np.diff(bootstrap.params[bootstrap.converged, :2]) > 0).all()


def test_saved_model_predicts_the_same(housing, tmp_path):
    _, table, fit = housing
    fit.save(tmp_path / "model.json")
    loaded = jlr.load(tmp_path / "model.json")
    assert loaded.names == fit.names
    np.testing.assert_array_equal(loaded.predict_proba(table), fit.predict_proba(table))
    assert jlr.summary(loaded, table).loglik == pytest.approx(jlr.summary(fit, table).loglik)


def test_order_of_y():
    X, y = make_data()
    labels = np.array(["low", "mid", "high"])[y]
    for unordered in (labels, pd.Series(labels, dtype="category"), y / 2):
        with pytest.raises(ValueError, match="ordered categorical"):
            fit_ordinal(X, unordered)
    table = pd.DataFrame({"x": X[:, 0], "y": labels})
    fit = fit_ordinal("C(y, levels=['low', 'mid', 'high']) ~ x", table)
    np.testing.assert_array_equal(fit.params, fit_ordinal(X[:, :1], 10 * y).params)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"intercept": False}, "thresholds"),
        ({"firth": True}, "firth"),
        ({"baseline": 1}, "baseline"),
        ({"solver": "saga"}, "thresholds in order"),
        ({"init": [1, 0, 0, 0, 0]}, "must increase"),
        ({"label_smoothing": 0.1}, "label_smoothing"),
        ({"groups": np.arange(300)}, "conditional"),
    ],
)
def test_options_without_meaning_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        fit_ordinal(*make_data(), **options)
