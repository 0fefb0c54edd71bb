import json
import pickle
import warnings

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxlogreg as jlr
from tests.support import shared_file

RNG = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {
        "x": RNG.normal(size=600),
        "z": RNG.uniform(1, 9, 600),
        "a": RNG.choice(["p", "q", "r"], 600),
        "b": RNG.choice(["s", "t"], 600),
        "k": RNG.choice([2, 10, 30], 600),
        "y": RNG.integers(0, 2, 600),
    }
)
LIBRARIES = {"pandas": lambda table: table, "polars": pl.from_pandas, "arrow": pa.table}


@pytest.fixture(params=LIBRARIES)
def frame(request):
    return LIBRARIES[request.param]


def fit_statsmodels(formula, table=TABLE):
    import statsmodels.api as sm

    with warnings.catch_warnings(action="ignore"):
        return sm.GLM.from_formula(formula, table, family=sm.families.Binomial()).fit(tol=1e-12)


def test_titanic_matches_r(frame):
    case = json.loads(shared_file("analysis.json").read_text())["titanic"]
    fit = jlr.fit(case["formula"], frame(pd.read_csv(shared_file(case["file"]))), missing="drop")
    assert fit.names == [name.replace("^", "**") for name in case["names"]]
    np.testing.assert_allclose(fit.params, case["coef"], rtol=1e-6)
    assert 2 * case["n"] * fit.cost == pytest.approx(case["deviance"], rel=1e-9)
    new_rows = pd.DataFrame(case["predictions"])
    np.testing.assert_allclose(fit.predict_proba(frame(new_rows))[:, 1], new_rows.estimate, 1e-6)


@pytest.mark.parametrize(
    "right_side",
    [
        "1",
        "a * b * x",
        "a / x + C(k) - 1",
        "(a + b + z) ** 2 - a:b",
        "np.log(z) * C(k, Treatment(10)) + I(x**2) + I(x > 0)",
        "bs(z, df=5) + a:center(x)",
        "b * bs(z, df=3, degree=2) + standardize(x)",
        "cr(z, df=4, constraints='center')",
        "cc(z, df=4, constraints='center') + C(x > 1)",
    ],
)
def test_predictions_match_statsmodels(right_side):
    fit, expected = jlr.fit(f"y ~ {right_side}", TABLE), fit_statsmodels(f"y ~ {right_side}")
    assert len(fit.coef) + fit.has_intercept == len(expected.params)
    # Few rows would give other knots, means and levels, if those were not kept.
    for rows in (TABLE[7:12], pl.from_pandas(TABLE)[7:12]):
        np.testing.assert_allclose(fit.predict_proba(rows)[:, 1], expected.mu[7:12], rtol=1e-5)
    assert fit.predict_proba(TABLE[:0]).shape == (0, 2)


@given(
    st.lists(st.sets(st.sampled_from("abxz"), min_size=1, max_size=3), min_size=1, max_size=4),
    st.booleans(),
)
def test_any_terms_span_the_same_space_as_formulaic(terms, has_intercept):
    from formulaic import model_matrix

    right_side = " + ".join([*(":".join(sorted(term)) for term in terms), str(int(has_intercept))])
    with warnings.catch_warnings(action="ignore", category=jlr.CollinearityWarning):
        fit = jlr.fit(f"y ~ {right_side}", TABLE)
    matrix = np.asarray(model_matrix(right_side, TABLE))
    assert fit.cost == pytest.approx(jlr.fit(matrix, TABLE.y, intercept=False).cost, rel=1e-8)
    assert len(fit.params) - len(fit.aliased) - (not has_intercept) == matrix.shape[1]


@pytest.mark.parametrize(
    ("right_side", "names"),
    [
        ("C(k) + a", "k10 k30 aq ar"),
        ("C(k, Treatment(30)) + C(a, levels=['r', 'q', 'p'])", "k2 k10 aq ap"),
        ("C(a, contr.treatment('q'))", "ap ar"),
        ("a * b", "aq ar bt aq:bt ar:bt"),
        ("b + x:b", "bt x:bs x:bt"),
        ("0 + b + a", "bs bt aq ar"),
        ("np.log(z) + I(x ** 2)", "np.log(z) I(x**2)"),
        ("bs(x,degree=2)", "bs(x,degree=2)[1] bs(x,degree=2)[2]"),
        (". - z - k", "x aq ar bt"),
    ],
)
def test_names(frame, right_side, names):
    fit = jlr.fit(f"y ~ {right_side}", frame(TABLE))
    assert [name.replace(" ", "") for name in fit.names[1:]] == names.split()


def test_a_formula_of_plain_columns_equals_the_frame_fit():
    table = TABLE.assign(a=pd.Categorical(TABLE.a, ["r", "none", "p", "q"]))
    fit, expected_fit = jlr.fit("y ~ x + C(a) + b", table), jlr.fit(table[["x", "a", "b"]], table.y)
    assert fit.names == expected_fit.names == ["(Intercept)", "x", "ap", "aq", "bt"]
    np.testing.assert_array_equal(fit.params, expected_fit.params)


def test_a_polynomial_keeps_its_state_and_a_spline_extrapolates():
    raw_fit, extrapolated_rows = (
        jlr.fit("y ~ z + I(z**2) + I(z**3)", TABLE),
        pd.DataFrame({"z": [0.0, 4, 10]}),
    )
    for right_side in ("poly(z, 3)", "bs(z)"):
        fit = pickle.loads(pickle.dumps(jlr.fit(f"y ~ {right_side}", TABLE)))
        np.testing.assert_allclose(
            fit.predict_proba(extrapolated_rows), raw_fit.predict_proba(extrapolated_rows), 1e-5
        )


@pytest.mark.parametrize("dtype", ["int8", "category"])
def test_integers_do_not_overflow(dtype):
    table = TABLE.assign(k=TABLE.k.astype(dtype))
    np.testing.assert_allclose(*(jlr.fit("y ~ I(k**15)", t).params for t in (table, TABLE)))


def test_comparisons_are_summed_as_numbers():
    fit = jlr.fit("y ~ I((x > 0) + (z > 4)) + I((x > 1) - (b == 's'))", TABLE)
    table = TABLE.assign(
        u=1 * (TABLE.x > 0) + (TABLE.z > 4), v=1 * (TABLE.x > 1) - (TABLE.b == "s")
    )
    np.testing.assert_allclose(fit.params, jlr.fit("y ~ u + v", table).params)


def test_ordered_categories_are_not_compared_alphabetically():
    with pytest.raises(ValueError, match="by the alphabet or by the order of a's categories"):
        jlr.fit("y ~ I(a > 'p')", TABLE.assign(a=pd.Categorical(TABLE.a, ["q", "p", "r"])))


@pytest.mark.parametrize("formula", ["y~.", "y ~ .", "I(y / 1) ~.", "I(the.y / 1) ~ . - y"])
def test_a_dot_excludes_the_response_and_the_named_columns(frame, formula):
    table = TABLE[["x", "y", "k", "z"]].assign(**{"the.y": TABLE.y} if "the" in formula else {})
    assert jlr.fit(formula, frame(table), weights="k", offset="z").names[1:] == ["x"]


def test_responses(frame):
    expected = jlr.fit(TABLE[["x"]], TABLE.a == "q").params
    np.testing.assert_allclose(jlr.fit("I(a == 'q') ~ x", frame(TABLE)).params, expected)
    assert jlr.fit("a ~ x", frame(TABLE), baseline="q").classes.tolist() == ["p", "q", "r"]
    grouped = frame(pd.DataFrame({"x": [0, 1], "ones": [10, 30], "n": [40, 40]}))
    fit = jlr.fit("I(ones / n) ~ x", grouped, weights="n")
    np.testing.assert_allclose(fit.params, np.log([1 / 3, 9]))


def test_c_around_a_response_keeps_its_labels():
    fit = jlr.fit("C(k) ~ x", TABLE)
    assert fit.classes.tolist() == [2, 10, 30]
    assert jlr.fit("C(y, levels=[1, 0]) ~ x", TABLE).positive == 0


def test_names_that_are_not_identifiers(frame):
    names = {"x": "Sepal.Length", "z": "net pay (€)", "a": "class", "b": "scale", "k": "np"}
    formula = "y ~ Sepal.Length + exp(Sepal.Length) + np.log(`net pay (€)`) + C(`class`) + scale"
    fit = jlr.fit(f"{formula} + scale(np)", frame(TABLE.rename(columns=names)))
    assert fit.names[2:5] == ["exp(Sepal.Length)", "np.log(net pay (€))", "classq"]
    expected_fit = jlr.fit("y ~ x + exp(x) + np.log(z) + a + b + scale(k)", TABLE)
    np.testing.assert_allclose(fit.params, expected_fit.params)


def test_names_that_differ_only_in_punctuation():
    table = TABLE[["x", "z", "k", "y"]].set_axis(["a b", "a-b", 1, "y"], axis=1)
    fit, expected_fit = (
        jlr.fit("y ~ . + I(`a b` / `a-b`)", table),
        jlr.fit("y ~ x+z+k+I(x / z)", TABLE),
    )
    assert fit.names[1:] == ["a b", "a-b", "1", "I(a b / a-b)"]
    np.testing.assert_allclose(fit.params, expected_fit.params)


def test_the_users_own_functions_and_constants():
    def hinge(values):
        return np.maximum(values - knot, 0)

    knot, edges = 4, [0, 3, 10]
    fit = jlr.fit("y ~ hinge(z) + I(x / knot) + pd.cut(z, edges)", TABLE)
    columns = np.column_stack([hinge(TABLE.z), TABLE.x / knot, edges[1] < TABLE.z])
    np.testing.assert_allclose(
        fit.predict_proba(TABLE), jlr.fit(columns, TABLE.y).predict_proba(columns)
    )
    with pytest.raises(ValueError, match=r"pd.cut\(z, edges\) has NaN at row 1"):
        fit.predict(TABLE[:2].assign(z=[1, 11]))


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ x +", "ill-formed"),
        ("y ~ (x", "ill-formed"),
        ("y ~ x z", "ill-formed"),
        ("y ~ C(class)", "ill-formed.*backticks"),
        ("", 'has the form "y ~ a'),
        ("x + z", 'has the form "y ~ a'),
        ("y ~ x | a", 'has the form "y ~ a'),
        ("y + k ~ x", "one response"),
        ("y ~ 2:x", "has 2 as a variable"),
        ("Y ~ x", "lacks column Y, which the formula needs; it has columns x, z"),
        ("y ~ x + w:a + np.log(v)", "lacks columns w, v"),
        ("y ~ . - X", "lacks column X"),
        ("y ~ nonsense(x)", "calls nonsense, which is not known"),
        ("y ~ x + offset(z)", "pass it as offset="),
        ("y ~ factor(k)", r"write C\(x\)"),
        ("cbind(y, k) ~ x", 'weights="trials"'),
        ("y ~ I(x^2)", r"a power in R.*Write \*\*"),
        ("y ~ np.log(x)", r"np.log\(x\) has NaN at row 1"),
        ("y ~ C(np.log(x))", r"has NaN at row 1"),
        ("y ~ np.log(a)", r"np.log\(a\) cannot be evaluated"),
        ("y ~ I(3)", "must give a number or a level for each of the 600 rows"),
        ("y ~ C(a, Treatment('P'))", "names the level 'P', which no row has"),
        ("y ~ C(a, levels=['p', 'q'])", "has the level 'r', which is not among"),
        ("y ~ C(a, Sum)", "only treatment contrasts"),
        ("y ~ I(x - x.mean())", "more than a row's own values"),
        ("y ~ I(x / (x @ x))", "more than a row's own values"),
        ("y ~ I(k / k.max())", "more than a row's own values"),
        ("y ~ C(x > np.median(x))", "more than a row's own values"),
        ("y ~ np.where(k == 10, np.median(z), z)", "more than a row's own values"),
        ("y ~ np.where(k == 10, np.mean(k), k)", "more than a row's own values"),
        ("y ~ np.clip(x, np.quantile(x, 0.05), np.quantile(x, 0.95))", "more than a row's own"),
        ("y ~ pd.qcut(x, 3, labels=False)", "more than a row's own values"),
        ("y ~ np.isin(k, np.round(z))", "more than a row's own values"),
        ("I(x > np.median(x)) ~ z", "more than a row's own values"),
        ("y ~ np.cumsum(x)", "more than a row's own values"),
    ],
)
def test_errors_name_the_cause(formula, message):
    with pytest.raises(ValueError, match=message):
        jlr.fit(formula, TABLE)


def test_other_errors(frame):
    fit = jlr.fit("y ~ np.log(z) + C(k)", TABLE)
    with pytest.raises(ValueError, match="column k has the level '3', which the model has not"):
        fit.predict(frame(TABLE.assign(k=3)))
    with pytest.raises(ValueError, match="X lacks column z"):
        fit.predict(frame(TABLE[["k"]]))
    with pytest.raises(TypeError, match="a formula needs a data frame beside it, not ndarray"):
        jlr.fit("y ~ x", TABLE.to_numpy())


def test_a_fitted_formula_reads_a_stream_of_tables(frame):
    fit = jlr.fit("y ~ a * bs(z)", TABLE)
    stream = jlr.Stream(lambda: [(frame(TABLE[:2]),), (frame(TABLE[2:]),)])
    np.testing.assert_allclose(fit.predict_proba(stream), fit.predict_proba(TABLE))
    assert jlr.evaluate(fit, stream).log_loss == pytest.approx(fit.cost)


def test_one_imputed_row_among_many_is_noticed():
    table = {"age": 20 + np.arange(30_000) % 50.0, "y": np.arange(30_000) % 3 == 0}
    table["age"][12_345] = 33.3
    with pytest.raises(ValueError, match="more than a row's own values"):
        jlr.fit("y ~ np.where(age == 33.3, np.median(age), age)", table)
