"""The options that are passed on to the library."""

import argparse
import json

import numpy as np
import pandas as pd
import pytest

import jaxlogreg as jlr
from jaxlogreg.cli.options import OPTIONS, Option, parse_assignments
from jaxlogreg.cli.training import load_training_data
from tests.cli.samples import CSV_TEXT, TABLE, T, assert_fit_of_t, parse_predictions
from tests.support import shared_file


@pytest.mark.parametrize("formula", ["y ~ . - id", "y ~ . - id - w", "y ~ x + id - id"])
def test_subtracted_column_is_not_read(formula, run_cli):
    text = T.assign(id=["A17", None, *range(78)], w=1).to_csv(index=False)
    arguments = ["fit", "data.csv", "--formula", formula, "--json", "--save", "model.json"]
    assert_fit_of_t(run_cli([*arguments, "--weights=w", "--weights-are=counts"], text), ["x"])
    assert parse_predictions(run_cli("predict model.json data.csv", "x\n1\n")).p_1[
        0
    ] == pytest.approx(0.75)


def test_formula_is_streamed_with_the_in_memory_result(run_cli, monkeypatch):
    table = TABLE.assign(id=range(120), grade=np.arange(120) // 50)
    table.loc[7, "dose"] = None
    formula = "ill ~ . - id - dose - grade + C(grade) + bs(dose, df=4)"
    arguments = ["fit", "data.csv", "--formula", formula, "--drop-missing", "--json"]
    expected = json.loads(run_cli(arguments, table.to_csv(index=False)))
    monkeypatch.setattr("jaxlogreg.cli.training.MAX_IN_MEMORY_ENTRIES", 0)
    monkeypatch.setattr("jaxlogreg.cli.batches._BATCH_ENTRIES", 100)
    monkeypatch.setattr("jaxlogreg.cli.readers.text_columns.TextColumnReader.read_all", None)
    result = json.loads(run_cli(arguments, table.to_csv(index=False)))
    assert result["names"] == expected["names"]
    for key in "params", "std_errors":
        np.testing.assert_allclose(result[key], expected[key], rtol=1e-5)
    assert result["report"] == pytest.approx(expected["report"])


def test_penalised_fit_evaluates_test_rows_with_an_unseen_level(run_cli):
    text = shared_file("adult.csv").read_text()
    arguments = "fit data.csv --target income --l2 1e-4 --test 0.2 --json"
    result = json.loads(run_cli(arguments, text))
    assert result["report"]["n"] == round(0.2 * (text.count("\n") - 1))
    assert result["report"]["auc"] > 0.89
    assert "--unseen" in run_cli(f"{arguments} --unseen error", text, 1)


def test_unseen_is_saved_and_can_be_overridden(run_cli):
    predict, text = "predict model.json data.csv", "dose,town\n1,Riga\n1,Bern\n"
    run_cli("fit data.csv --target ill --save model.json")
    assert "--unseen baseline" in run_cli(predict, text, 1)
    assert run_cli(f"{predict} --unseen nan", text).splitlines()[1] == ",,"
    assert run_cli(f"{predict} --unseen nan", "dose,town\n1,Riga\n").splitlines()[1:] == [",,"]
    run_cli("fit data.csv --target ill --unseen baseline --save model.json")
    _, unseen_line, baseline_line = run_cli(predict, text).splitlines()
    assert unseen_line == baseline_line


@pytest.mark.parametrize("max_entries", [10**6, 0], ids=["memory", "stream"])
def test_weights_and_offset_reach_the_summary_and_report(max_entries, run_cli, monkeypatch):
    monkeypatch.setattr("jaxlogreg.cli.training.MAX_IN_MEMORY_ENTRIES", max_entries)
    monkeypatch.setattr("jaxlogreg.cli.batches._BATCH_ENTRIES", 100)
    table = TABLE.assign(w=1 + np.arange(120) % 4, o=np.arange(120) % 5 / 5)
    fit = jlr.fit(table, "ill", weights="w", weights_are="counts", offset="o")
    for model in "--target ill", "--formula ill~dose+town":
        arguments = f"fit data.csv {model} --weights W --weights-are counts --offset o --json"
        result = json.loads(run_cli(arguments, table.to_csv(index=False)))
        np.testing.assert_allclose(result["std_errors"], jlr.summary(fit, table).std_errors, 1e-5)
        assert result["report"]["log_loss"] == pytest.approx(jlr.evaluate(fit, table).log_loss)


@pytest.mark.parametrize("max_entries", [10**6, 0], ids=["memory", "stream"])
@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("--cov HC3", {"cov": "HC3"}),
        ("--clusters site", {"clusters": "site"}),
        ("--clusters site,week", {"clusters": ["site", "week"]}),
        ("--clusters site --strata wave", {"clusters": "site", "strata": "wave"}),
    ],
    ids=["cov", "clusters", "two-way", "strata"],
)
def test_covariance_options(flags, options, max_entries, run_cli, monkeypatch):
    monkeypatch.setattr("jaxlogreg.cli.training.MAX_IN_MEMORY_ENTRIES", max_entries)
    rows = np.arange(120)
    design = pd.DataFrame({"site": rows % 17, "week": rows % 23, "wave": rows // 60})
    table = TABLE.join(design[[name for name in design if name in flags]])
    table.loc[5, "dose"] = None
    fit = jlr.fit("ill ~ dose + town", table, missing="drop")
    arguments = f"fit data.csv --target ill --drop-missing --json {flags}"
    result = json.loads(run_cli(arguments, table.to_csv(index=False)))
    assert result["names"] == fit.names
    expected = jlr.summary(fit, table, **options)
    np.testing.assert_allclose(result["std_errors"], expected.std_errors, rtol=1e-5)
    result = json.loads(run_cli(f"{arguments} --test 0.1", table.to_csv(index=False)))
    assert result["n"] + result["report"]["n"] == 119


def test_nhanes_survey_design_matches_r(run_cli):
    expected = json.loads(shared_file("models.json").read_text())["survey"]
    arguments = ["fit", str(shared_file("nhanes.csv")), "--formula", expected["formula"], "--json"]
    arguments += ["--weights=WTMEC2YR", "--drop-missing", "--clusters=SDMVPSU"]
    assert "--strata" in run_cli(arguments, exit_code=1)
    result = json.loads(run_cli([*arguments, "--strata=SDMVSTRA"]))
    np.testing.assert_allclose(result["std_errors"], expected["std_errors"], rtol=1e-6)
    np.testing.assert_allclose(result["p_values"], expected["p_values"], rtol=1e-5)


def test_invalid_covariance_option_is_an_error(run_cli):
    assert "HC3" in run_cli("fit data.csv --target ill --cov HC9", exit_code=1)
    assert "penal" in run_cli("fit data.csv --target ill --l2 1 --cov HC1", exit_code=1)
    assert "no column site" in run_cli("fit data.csv --target ill --clusters site", exit_code=1)
    message = run_cli("fit data.csv --format libsvm --clusters site", "0 1:1\n1 1:1\n", 1)
    assert "--clusters names a column" in message


def test_keys_of_a_class_option_are_parsed_as_classes(tmp_path, monkeypatch):
    option = Option("class_weight", "", parse_assignments, refers_to="class")
    monkeypatch.setattr("jaxlogreg.cli.options.OPTIONS", [option])
    (path := tmp_path / "t.svm").write_text("-1 1:1\n+1 1:2\n")
    args = argparse.Namespace(file=path, zero_based=False, class_weight={"-1": 2, "+1": 3})
    assert load_training_data(args, None).get_options("model") == {"class_weight": {-1: 2, 1: 3}}


def test_new_option_needs_only_a_table_entry(run_cli):
    OPTIONS.append(Option("max_iter", "the iteration limit", int))
    try:
        run_cli("fit data.csv --target ill --max-iter 1 --json", CSV_TEXT, 1)
    finally:
        OPTIONS.pop()
    assert json.loads(run_cli.stdout)["n_iter"] == 1
