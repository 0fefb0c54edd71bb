"""Features that work alone, taken together."""

import numpy as np
import pandas as pd
import pytest

import jaxlogreg as jlr
from jaxlogreg.cli import main
from tests.support import table_t


@pytest.fixture
def table():
    X, y = jlr.datasets.independent(300, 2)
    levels = np.array(list("pqr"))[np.arange(300) % 3]
    return pd.DataFrame({"y": y, "a": X[:, 0], "c": X[:, 1], "b": levels})


def test_a_compiled_solver_on_codes_beside_a_timestamp():
    X, y = jlr.datasets.independent(7000, 1)
    frame = pd.DataFrame({"t": 1.7e9 + 1e5 * X[:, 0], "g": pd.Categorical(np.arange(7000) % 70)})
    fit = jlr.fit(frame, y, solver="bfgs")
    assert fit.cost == pytest.approx(jlr.fit(frame, y).cost, rel=1e-8)


def test_the_command_draws_a_confusion_matrix(table, tmp_path):
    table.to_csv(file := tmp_path / "table.csv", index=False)
    assert main(["fit", str(file), "--target", "b", "--plot", str(tmp_path / "f.png")]) == 0
    assert (tmp_path / "f.png").stat().st_size > 0


def test_a_plot_names_a_bad_cell():
    X, y, _ = jlr.datasets.two_bands(100)
    fit = jlr.fit(X, y)
    X[-1, 1] = np.nan
    with pytest.raises(ValueError, match="NaN at row 99, column 1"):
        jlr.plot.decision_boundary(fit, X, y)


def test_tune_names_the_separated_rows_of_the_table_and_not_of_a_fold(table):
    table.loc[table.b == "r", "y"] = 1
    with pytest.raises(jlr.SeparationError) as caught:
        jlr.tune("y ~ a + b", table, penalty_factors={"b": 0})
    np.testing.assert_array_equal(caught.value.rows, np.flatnonzero(table.b == "r"))
    table.loc[2, "y"] = 0
    with pytest.raises(ValueError, match="rows of a fold are separated by column br"):
        jlr.tune("y ~ a + b", table, penalty_factors={"b": 0})


def test_the_pure_functions_refuse_labels_that_disagree(table):
    x, y = table_t()
    X, y = pd.DataFrame({"x": x[:, 0]}).sort_values("x", ascending=False), pd.Series(y)
    with pytest.raises(ValueError, match="index"):
        jlr.solve(X, y)
    with pytest.raises(ValueError, match="index"):
        jlr.cost([0.0, 0.0], X, y)
    with pytest.raises(ValueError, match="penalty_factors has labels"):
        jlr.solve(table[["a", "c"]], table.y, 1.0, penalty_factors=pd.Series({"c": 0, "a": 1}))


@pytest.mark.parametrize("term", ["I((n > 1) * (b == 'q'))", "I((n > 1.5) * m)", "np.sqrt(n)"])
def test_a_variable_with_no_slope_has_no_marginal_effect(table, term):
    table = table.assign(n=np.arange(300) % 4, m=np.arange(300) % 5 // 3)
    effects = jlr.stats.marginal_effects(jlr.fit(f"y ~ a + n + {term}", table), table)
    assert "n" not in effects.names
    assert "Left out: n" in str(effects)


def test_the_slope_of_a_logarithm_over_many_decades(table):
    table["x"] = np.exp(5 * table.a)
    fit = jlr.fit("y ~ np.log(x)", table)
    exact = np.mean(fit.predict_proba(table).prod(axis=1) * fit.coef[0] / table.x)
    assert jlr.stats.marginal_effects(fit, table).effects[0] == pytest.approx(exact, rel=1e-5)


@pytest.mark.parametrize("formula", ["y ~ upper + b", "y ~ b + upper"])
def test_a_term_that_another_spans_has_no_test(table, formula):
    table["upper"] = 1.0 * (table.b == "p")
    with pytest.warns(jlr.CollinearityWarning):
        fit = jlr.fit(formula, table)
    tests = jlr.stats.term_tests(fit, table).to_frame().set_index("term")
    expected = jlr.stats.lr_test(jlr.fit("y ~ upper", table), jlr.fit("y ~ b", table))
    assert tests.df.to_dict() == {"upper": 0, "b": 1}
    assert tests.statistic["b"] == pytest.approx(expected.statistic, abs=1e-5)
    assert np.isnan(tests.p_value["upper"])


def test_tests_refuse_other_columns_and_labelled_values(table):
    table["shuffled"] = table.y.to_numpy()[::-1]
    with pytest.raises(ValueError, match="same rows, y and weights"):
        jlr.stats.lr_test(jlr.fit("shuffled ~ c", table), fit := jlr.fit("y ~ c + a", table))
    with pytest.raises(ValueError, match="values has labels"):
        jlr.stats.wald_test(fit, table, ["a", "c"], values=pd.Series({"c": 0, "a": 1}))


@pytest.mark.filterwarnings("ignore::jaxlogreg.CollinearityWarning")
@pytest.mark.parametrize("has_formula", [True, False])
def test_a_level_of_no_weight_has_no_effects(table, has_formula):
    def effects(rows, **options):
        if has_formula:
            return jlr.stats.marginal_effects(jlr.fit("y ~ a + b", rows, **options), rows)
        X = rows[["a", "b"]]
        return jlr.stats.marginal_effects(jlr.fit(X, rows.y, **options), X, rows.y)

    kept = table.b != "p"
    pd.testing.assert_frame_equal(
        effects(table, weights=1 * kept).to_frame(), effects(table[kept]).to_frame()
    )


@pytest.mark.parametrize(
    ("features", "text"),
    [("a,c", "a,c\n0,1\n,\n1,1\n,\n\n"), ("a", 'a\n0\n""\n1\n'), ("a", "a\n0\n\n1\n\n")],
)
def test_an_empty_row_keeps_its_place_among_predictions(table, tmp_path, capsys, features, text):
    (model := jlr.fit(table[features.split(",")], table.y)).save(saved := tmp_path / "model.json")
    (rows := tmp_path / "rows.csv").write_text(text)
    assert main(["predict", str(saved), str(rows), "--keep-missing"]) == 0
    _, first, hole, last = capsys.readouterr().out.splitlines()
    expected = model.predict_proba(pd.DataFrame({"a": [0.0, 1.0], "c": 1.0}))[:, 1]
    assert hole == ",,"
    np.testing.assert_allclose([float(line.split(",")[2]) for line in (first, last)], expected)
