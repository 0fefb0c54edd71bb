"""A text file's columns get the types that the library would see, and `predict` reuses them."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import jaxlogreg as jlr
from tests.cli.samples import T, assert_fit_of_t, format_t, parse_predictions

PREDICT = "predict model.json data.csv"


def predict_probabilities(run_cli, text, options=""):
    return parse_predictions(run_cli(f"{PREDICT} {options}", text)).iloc[:, -1]


def test_predict_reads_a_text_column_of_digits_as_text(run_cli):
    formula = 'y ~ I(icd == "250")'
    text = T.assign(icd=T.x.map({0: "V58", 1: "250"})).to_csv(index=False)
    run_cli(["fit", "data.csv", "--formula", formula, "--save", "model.json"], text)
    np.testing.assert_allclose(predict_probabilities(run_cli, "icd\n250\n401\n"), [0.75, 0.25])
    pd.DataFrame({"icd": [250, 401]}).to_parquet("t.parquet")
    assert "icd" in run_cli("predict model.json t.parquet", exit_code=1)


def test_categorical_numbers_are_compared_as_numbers(run_cli):
    arguments = "fit data.csv --json --formula y~I(x==250) --categorical x"
    assert_fit_of_t(run_cli(arguments, format_t(401, 250)))
    assert "text" in run_cli(arguments.replace("250", "'250'"), format_t(401, 250), 1)


def test_predict_refuses_text_in_a_numeric_column(run_cli):
    jlr.fit("y ~ I(x == 1)", T).save("model.json")
    assert "column x must hold numbers, but has 'one'" in run_cli(PREDICT, "x\none\nzero\n", 1)


@pytest.mark.parametrize(
    ("levels", "fields"),
    [
        ((9, 10), "9.0\n10"),
        ((0.5, 1.5), "0.50\n1.5"),
        ((False, True), "FALSE\ntrue"),
        (("007", "12"), "007\n12"),
        (("1.1", "1.10"), "1.1\n1.10"),
        (("?", "TRUE"), "?\nTRUE"),
    ],
    ids=str,
)
def test_predict_matches_levels_by_their_saved_type(levels, fields, run_cli):
    table = T.assign(x=pd.Categorical.from_codes(T.x, levels))
    jlr.fit(table, "y").save("model.json")
    np.testing.assert_allclose(predict_probabilities(run_cli, f"x\n{fields}\n"), [0.25, 0.75])


@pytest.mark.parametrize("name", ["version-1-binary", "version-2-formula"])
def test_predict_with_a_model_that_has_no_column_types(name, run_cli):
    path = Path(__file__).parents[1] / "fitting" / "models" / f"{name}.json"
    fit = jlr.load(path)
    variables = fit.schema.encoding.variables
    levels = {variable.name: variable.levels for variable in variables if variable.levels}
    table = pd.DataFrame(
        {name: list(levels.get(name, (1.0, 2.0))[:2]) for name in fit.schema.encoding.columns}
    )
    offset = {"offset": 0} if fit.schema.needs_offset else {}
    arguments = ["predict", str(path), "data.csv", *["--offset=0"] * len(offset)]
    predictions = parse_predictions(run_cli(arguments, table.to_csv(index=False)))
    np.testing.assert_allclose(predictions.iloc[:, 1:], fit.predict_proba(table, **offset))


def test_booleans_have_the_names_and_classes_of_the_library(run_cli):
    table = T.astype(bool)
    output = run_cli("fit data.csv --target y --json", table.to_csv(index=False).upper())
    assert_fit_of_t(output, ["X"])
    assert json.loads(output)["classes"] == [False, True]
    result = json.loads(run_cli("fit data.csv --target y --json --positive false", table.to_csv()))
    assert result["positive"] is False
    assert_fit_of_t(run_cli("fit data.csv --formula y~I(~~x) --json", table.to_csv()))


@pytest.mark.parametrize("first_id", [2**60, 10**25])
def test_large_integers_are_exact(first_id, run_cli):
    text = format_t(str(first_id), str(first_id + 1)) + ",1\n"
    for options in "--formula y~C(x)", "--target y --categorical x":
        output = run_cli(f"fit data.csv {options} --drop-missing --json --save model.json", text)
        assert_fit_of_t(output, [f"x{first_id + 1}"])
        np.testing.assert_allclose(predict_probabilities(run_cli, f"x\n{first_id + 1}\n"), 0.75)


@pytest.mark.parametrize("separator", [";", "\t", "|", " "])
def test_point_that_may_separate_thousands_needs_decimal(separator, run_cli):
    text, arguments = format_t("422", "2.637", sep=separator), "fit data.csv --target y --json"
    message = run_cli(arguments, text, 1)
    assert "column x has '2.637'. Pass --decimal , if that point separates thousands" in message
    for mark, value in (",", 2637), (".", 2.637):
        slope = json.loads(run_cli(f"{arguments} --decimal {mark}", text))["params"][1]
        assert slope == pytest.approx(np.log(9) / (value - 422))


@pytest.mark.parametrize(
    ("zero", "one", "separator", "is_ambiguous"),
    [
        ("1.637", "2.637", ";", True),
        ("1.637", "2.637", "\t", False),
        ("422", "2.637", ",", False),
        ("0.637", "2.637", ";", False),
        ("1234.637", "2.637", ";", False),
    ],
)
def test_which_points_are_ambiguous(zero, one, separator, is_ambiguous, run_cli):
    text = format_t(zero, one, sep=separator)
    output = run_cli("fit data.csv --target y --json", text, int(is_ambiguous))
    if is_ambiguous:
        assert "--decimal" in output
    else:
        slope = json.loads(output)["params"][1]
        assert slope == pytest.approx(np.log(9) / (float(one) - float(zero)))


def test_grouped_points_beside_decimal_commas_need_decimal(run_cli):
    text = T.assign(x=T.x.map({0: "1.140", 1: "1.141"}), w="0,5").to_csv(index=False, sep="\t")
    arguments = "fit data.csv --target y --weights w --json"
    assert "Pass --decimal , if that point" in run_cli(arguments, text, 1)
    slope = json.loads(run_cli(f"{arguments} --decimal ,", text))["params"][1]
    assert slope == pytest.approx(np.log(9))


def test_missing_values_are_counted_in_every_column(run_cli):
    text = T.to_csv(index=False) + "0,\n1,\n,1\n"
    for options in "--target y", "--formula y~x":
        message = run_cli(f"fit data.csv {options}", text, 1)
        assert "x (1)" in message
        assert "y (2)" in message
        assert_fit_of_t(run_cli(f"fit data.csv {options} --drop-missing --json", text))
