"""The conditional likelihood, against R's answers and an enumeration of subsets."""

import itertools
import json

import numpy as np
import pandas as pd
import pytest
from scipy import sparse, special

import jaxlogreg as jlr
from jaxlogreg.inputs import matching
from tests.support import in_batches, shared_file


def read_infert(name="conditional"):
    answer = json.loads(shared_file("models.json").read_text())[name]
    return answer, pd.read_csv(shared_file(answer["file"]))


def make_data(group_count=60, size=4, column_count=3, seed=0):
    """Groups have any number of cases, and their rows are shuffled."""
    rng = np.random.default_rng(seed)
    groups = rng.permutation(np.repeat(np.arange(group_count), size))
    effects = rng.normal(size=group_count)[groups]
    X = rng.normal(size=(len(groups), column_count)) + effects[:, None]
    return X, X[:, :3] @ [1, -0.5, 0] + effects > rng.logistic(size=len(groups)), groups


def fit_conditional(X, y, groups, **options):
    return jlr.fit(X, y, family="conditional", groups=groups, **options)


def enumerate_groups(coef, X, y, groups, offset=None):
    """Return each informative group's first row, size, loss, gradient and Hessian."""
    results, logits = [], X @ coef + (0 if offset is None else offset)
    for group in np.unique(groups):
        rows = np.flatnonzero(groups == group)
        if 0 < y[rows].sum() < len(rows):
            subsets = np.array(list(itertools.combinations(rows, y[rows].sum())))
            scores, sums = logits[subsets].sum(1), X[subsets].sum(1)
            mean = (probabilities := special.softmax(scores)) @ sums
            loss = special.logsumexp(scores) - logits[rows] @ y[rows]
            hessian = ((sums - mean).T * probabilities) @ (sums - mean)
            results.append((rows[0], len(rows), loss, mean - y[rows] @ X[rows], hessian))
    return map(np.array, zip(*results, strict=True))


@pytest.mark.parametrize("name", ["conditional", "conditional_many_cases"])
def test_matches_r(name):
    answer, table = read_infert(name)
    fit = fit_conditional(answer["formula"], table, answer["groups"])
    summary = jlr.summary(fit, table)
    assert fit.names == summary.names == answer["names"]
    assert fit.gap <= 1e-8
    np.testing.assert_allclose(fit.params, answer["params"], atol=1e-6)
    np.testing.assert_allclose(summary.std_errors, answer["std_errors"], rtol=1e-6)
    assert summary.loglik == pytest.approx(answer["loglik"], rel=1e-11)


@pytest.mark.parametrize("penalties", [{}, {"l2": 0.1}, {"l1": 0.03}])
def test_weights_offsets_and_penalties(penalties):
    X, y, groups = make_data()
    rng = np.random.default_rng(1)
    weights, offset = rng.random(60)[groups], rng.normal(size=len(y))
    fit = fit_conditional(X, y, groups, weights=weights, offset=offset, **penalties)
    rows, sizes, losses, gradients, _ = enumerate_groups(fit.coef, X, y, groups, offset)
    factors, l2, l1 = weights[rows] / (weights[rows] @ sizes), fit.l2, fit.l1
    penalty = l2 / 2 * fit.coef @ fit.coef + l1 * abs(fit.coef).sum()
    assert fit.converged
    assert fit.cost == pytest.approx(factors @ losses + penalty, rel=1e-9)
    smooth = factors @ gradients + l2 * fit.coef
    subgradient = np.where(fit.coef == 0, np.clip(-smooth, -l1, l1), l1 * np.sign(fit.coef))
    np.testing.assert_allclose(smooth + subgradient, 0, atol=1e-6)


def test_summary_counts_groups_and_sums_their_scores():
    X, y, groups = make_data()
    fit = fit_conditional(X, y, groups)
    _, sizes, _, gradients, hessians = enumerate_groups(fit.coef, X, y, groups)
    summary, cov = jlr.summary(fit, X, y), np.linalg.inv(hessians.sum(0))
    assert summary.n == sizes.sum() < len(y)
    assert f"Groups: {len(sizes)}, after leaving out {60 - len(sizes)} " in str(summary)
    np.testing.assert_allclose(summary.cov, cov, rtol=1e-5)
    null_losses = list(enumerate_groups(0 * fit.coef, X, y, groups))[2]
    assert summary.null_deviance == pytest.approx(2 * null_losses.sum())
    for options in ({}, {"clusters": groups}):
        robust = jlr.summary(fit, X, y, cov="HC0", **options).cov
        np.testing.assert_allclose(robust, cov @ gradients.T @ gradients @ cov, rtol=1e-5)
    assert jlr.summary(fit, X, y, strata=groups % 2).df == 58
    with pytest.raises(ValueError, match="clusters splits a group"):
        jlr.summary(fit, X, y, clusters=np.arange(len(y)) // 2)


def test_counts_are_repeated_groups():
    X, y, groups = make_data()
    is_repeated = groups % 3 == 0
    weighted = fit_conditional(X, y, groups, weights=1 + is_repeated, weights_are="counts")
    more = [np.concatenate([values, values[is_repeated]]) for values in (X, y)]
    repeated = fit_conditional(*more, np.append(groups, 100 + groups[is_repeated]))
    for cov in ("model", "HC1"):
        actual, expected = (
            jlr.summary(weighted, X, y, cov=cov),
            jlr.summary(repeated, *more, cov=cov),
        )
        np.testing.assert_allclose(actual.conf_int(), expected.conf_int(), atol=1e-7)


def test_large_groups_with_many_cases():
    """With one binary column, a group's likelihood is the noncentral hypergeometric one."""
    from scipy.stats.contingency import odds_ratio

    counts = [[230, 20], [30, 220]]
    x, y = (np.repeat(values, np.ravel(counts)) for values in ([1, 0, 1, 0], [1, 1, 0, 0]))
    fit = fit_conditional(x[:, None], y, np.zeros(500, int))
    assert fit.converged
    assert fit.coef[0] == pytest.approx(np.log(odds_ratio(counts).statistic), rel=1e-7)


def test_columns_that_are_constant_in_groups_are_aliased():
    X, y, groups = make_data()
    constant = 0.1 * groups + 1e3
    wide = np.column_stack([constant, X, X[:, 0] + constant])
    with pytest.warns(jlr.CollinearityWarning, match="a constant in each group"):
        fit = fit_conditional(wide, y, groups)
    assert fit.aliased == ["x0", "x4"]
    np.testing.assert_allclose(fit.coef[1:4], fit_conditional(X, y, groups).coef, atol=1e-6)
    assert jlr.summary(fit, wide, y).estimable.tolist() == [False, False, True, True, False]


@pytest.mark.parametrize("options", [{}, {"l2": 0.1, "standardize": True}])
def test_sparse_columns_and_row_order(options, monkeypatch):
    monkeypatch.setattr(matching, "_MAX_DENSE_ENTRIES", 0)
    X, y, groups = make_data()
    X *= X > 0
    expected = fit_conditional(X, y, groups, **options).params
    actual = fit_conditional(sparse.csr_array(X[::-1]), y[::-1], groups[::-1], **options).params
    np.testing.assert_allclose(actual, expected, atol=1e-6)


@pytest.mark.parametrize("penalties", [{"l2": 0.05}, {"l1": 0.05}])
def test_wide_data(penalties):
    X, y, groups = make_data(20, 3, 600)
    fit = fit_conditional(X, y, groups, **penalties)
    _, sizes, _, gradients, _ = enumerate_groups(fit.coef, X, y, groups)
    smooth = gradients.sum(0) / sizes.sum() + fit.l2 * fit.coef
    subgradient = np.where(fit.coef == 0, smooth.clip(-fit.l1, fit.l1), -fit.l1 * np.sign(fit.coef))
    assert fit.converged
    np.testing.assert_allclose(smooth, subgradient, atol=1e-4)


def test_separation_is_within_groups():
    X, y, groups = make_data()
    is_matched = np.isin(np.bincount(groups, y)[groups], [1, 2, 3])
    separating = X.copy()
    separating[:, 2] = y + 10.0 * groups
    with pytest.raises(jlr.SeparationError) as error:
        fit_conditional(separating, y, groups)
    assert (error.value.kind, error.value.columns) == ("complete", ["x2"])
    separating[:, 2] = y * (groups < 10) + 10.0 * groups
    with pytest.raises(jlr.SeparationError) as error:
        fit_conditional(separating, y, groups)
    assert (error.value.kind, error.value.columns) == ("quasi-complete", ["x2"])
    np.testing.assert_array_equal(error.value.rows, np.flatnonzero(is_matched & (groups < 10)))
    assert fit_conditional(separating, y, groups, l2=1e-3).converged


def test_predictions_are_within_groups(tmp_path):
    answer, table = read_infert()
    fit = fit_conditional(answer["formula"], table, "stratum")
    fit.save(tmp_path / "model.json")
    fit = jlr.load(tmp_path / "model.json")
    logits = table[answer["names"]] @ fit.coef
    np.testing.assert_allclose(fit.decision_function(table), logits)
    expected = logits.groupby(table["stratum"]).transform(special.softmax)
    np.testing.assert_allclose(fit.predict_proba(table), np.column_stack([1 - expected, expected]))
    assert fit.predict(table).nonzero()[0].tolist() == sorted(
        logits.groupby(table["stratum"]).idxmax()
    )
    assert fit.predict(table, groups="education").sum() == 3
    assert jlr.summary(fit, table).loglik == pytest.approx(answer["loglik"])
    for function in (jlr.evaluate, jlr.stats.margins, jlr.stats.predictions, jlr.stats.diagnostics):
        with pytest.raises(ValueError, match="groups' intercepts"):
            function(fit, table)


def test_hypothesis_tests_and_tables():
    _, table = read_infert()
    formula = "case ~ C(spontaneous) + induced"
    fit, reduced = (fit_conditional(each, table, "stratum") for each in (formula, "case ~ induced"))
    summary, terms = jlr.summary(fit, table), jlr.stats.term_tests(fit, table)
    assert terms.df.tolist() == [2, 1]
    assert terms.statistic[0] == pytest.approx(jlr.stats.lr_test(reduced, fit).statistic, abs=1e-4)
    assert jlr.stats.wald_test(fit, table, "induced").statistic == pytest.approx(summary.z[2] ** 2)
    np.testing.assert_allclose(
        jlr.stats.profile_interval(fit, table), summary.conf_int(), rtol=0.15
    )
    rows = jlr.stats.tabulate_models({"Matched": fit}, table).to_frame().astype(str)
    assert (rows == str((table["spontaneous"] == 2).sum())).any(axis=None)


def test_small_fixed_effects_point_to_this_family():
    _, table = read_infert()
    for name, has_note in (("stratum", True), ("education", False)):
        fit = jlr.fit(f"case ~ spontaneous + induced + C({name})", table)
        assert ('family="conditional"' in str(jlr.summary(fit, table))) == has_note


@pytest.mark.parametrize("penalty", ["l1", "l2"])
def test_path_and_tune_keep_groups_whole(penalty):
    X, y, groups = make_data()
    options = {"family": "conditional", "groups": groups}
    path = jlr.path(X, y, n_penalties=8, **options, **{penalty: "auto"})
    expected = fit_conditional(X, y, groups, **{penalty: path.penalties[3]})
    assert path.converged.all()
    np.testing.assert_allclose(path.params[3], expected.params, atol=1e-4)
    assert jlr.tune(X, y, penalty, n_penalties=5, **options).best.family.name == "conditional"
    train, test = groups < 40, groups >= 40
    tuned = jlr.tune(X, y, penalty, penalties=[0.01], folds=[(train, test)], **options)
    coef = fit_conditional(X[train], y[train], groups[train], **{penalty: 0.01}).coef
    _, sizes, losses, *_ = enumerate_groups(coef, X[test], y[test], groups[test])
    assert tuned.losses[0] == pytest.approx(losses.sum() / sizes.sum(), rel=1e-5)
    residuals = (losses - tuned.losses[0] * sizes) / sizes.sum()
    assert tuned.std_errors[0] == pytest.approx(np.linalg.norm(residuals), rel=0.05)
    with pytest.raises(ValueError, match="whole groups"):
        jlr.tune(X, y, penalty, folds=[(range(100), range(100, 240))], **options)
    with pytest.raises(ValueError, match="loo"):
        jlr.tune(X, y, penalty, "loo", **options)


def test_bootstrap_and_compare():
    X, y, groups = make_data(150)
    options = {"family": "conditional", "groups": groups}
    fit, bootstrap = jlr.fit(X, y, **options), jlr.bootstrap(X, y, 128, **options)
    assert bootstrap.names == fit.names
    expected = jlr.summary(fit, X, y, cov="HC1").std_errors
    np.testing.assert_allclose(bootstrap.std_errors, expected, rtol=0.25)
    race = jlr.compare(X, y, ["newton", "lbfgs"], **options)
    assert race.curves()[-1]["cost"] == pytest.approx(fit.cost, rel=1e-8)


def test_input_without_meaning_is_refused():
    X, y, groups = make_data()
    for options, message in [
        ({"groups": None}, "needs groups="),
        ({"groups": np.arange(len(y))}, "no group has both classes"),
        ({"y": np.arange(len(y)) % 3}, "two classes"),
        ({"weights": np.arange(len(y)) + 1}, "different weights"),
        ({"class_weight": "balanced"}, "class_weight"),
        ({"firth": True}, "firth"),
        ({"solver": "saga"}, "splits groups"),
        ({"X": in_batches(X, y), "y": None}, "Stream"),
    ]:
        with pytest.raises(ValueError, match=message):
            fit_conditional(**({"X": X, "y": y, "groups": groups} | options))


def test_a_model_of_no_columns_is_refused():
    table = pd.DataFrame({"case": [1, 0, 0, 1], "set": [0, 0, 1, 1]})
    for arguments in ("case ~ 1", table), (np.empty((4, 0)), table["case"]):
        with pytest.raises(ValueError, match=r"no columns.*nothing to fit"):
            jlr.fit(*arguments, family="conditional", groups=table["set"])


@pytest.mark.parametrize("is_named", [False, True])
def test_a_row_with_no_group_is_dropped_like_any_incomplete_row(is_named):
    X, y, groups = make_data()
    has_group = np.arange(len(y)) % 11 != 3
    table = pd.DataFrame(X, columns=["a", "b", "c"]).assign(
        y=y, set=np.where(has_group, groups, np.nan)
    )
    formula, labels = "y ~ scale(a) + b + c", "set" if is_named else table["set"].to_numpy()
    fit = fit_conditional(formula, table, labels, missing="drop")
    expected = fit_conditional(formula, table[has_group], "set")
    np.testing.assert_allclose(fit.params, expected.params, rtol=1e-9)
    np.testing.assert_allclose(
        jlr.summary(fit, table).std_errors,
        jlr.summary(expected, table[has_group]).std_errors,
        rtol=1e-9,
    )
    probabilities = fit.predict_proba(table, groups=labels)
    np.testing.assert_allclose(probabilities[has_group], expected.predict_proba(table[has_group]))
    assert np.isnan(probabilities[~has_group]).all()
    assert fit.predict(table, groups=labels)[3] is None
    with pytest.raises(ValueError, match="groups has NaN at row 3"):
        fit_conditional(formula, table, labels)
