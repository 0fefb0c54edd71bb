import csv
import io
import json
import os
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import jaxlogreg as jlr
from jaxlogreg.cli import main
from tests.cli.samples import (
    CSV_TEXT,
    T_PARAMS,
    TABLE,
    T,
    assert_fit_of_t,
    assert_fit_of_table,
    parse_predictions,
    y,
)
from tests.support import reference, shared_file


def test_chdage(run_cli):
    output = run_cli(
        ["fit", str(shared_file("CHDAGE.txt")), "--target", "CHD", "--features", "AGE"]
    )
    for expected in ("y = 1,", "-5.30945", "AGE", "0.110921", "74.00%"):
        assert expected in output


def test_titanic(run_cli):
    case, text = reference("titanic")[0], shared_file("titanic.csv").read_text()
    arguments = f"fit data.csv --target Survived --features {','.join(case['features'])} --json"
    assert "columns Age (177), Embarked (2). Pass --drop-missing" in run_cli(arguments, text, 1)
    result = json.loads(run_cli(f"{arguments} --categorical Pclass --drop-missing", text))
    assert "dropped 179 of 891 rows" in run_cli.stderr
    assert (result["names"], result["converged"]) == (case["names"], True)
    np.testing.assert_allclose(result["params"], case["coef"], rtol=1e-6)
    np.testing.assert_allclose(result["std_errors"], case["std_errors"], rtol=1e-6)


def test_saving_and_predicting_keeps_text_as_text(run_cli):
    table = TABLE.rename(columns={"dose": '"); DROP TABLE fields; --'}).replace({"yes": "=1+1"})
    run_cli("fit data.csv --target ill --save model.json --positive no", table.to_csv(index=False))
    expected = jlr.load("model.json").predict_proba(table)
    table.loc[1, "town"] = None
    text, arguments = table.iloc[:, [1, 0]].to_csv(index=False), "predict model.json data.csv"
    assert "--keep-missing" in run_cli(arguments, text, 1)
    header, *rows = csv.reader(io.StringIO(run_cli(f"{arguments} --keep-missing", text)))
    assert (header, rows.pop(1)) == (["prediction", "p_=1+1", "p_no"], [""] * 3)
    expected = np.delete(expected, 1, axis=0)
    assert [[float(field) for field in row[1:]] for row in rows] == pytest.approx(expected)
    assert [row[0] for row in rows] == ["no" if p >= 0.5 else "'=1+1" for p in expected[:, 1]]
    assert "level 'Riga'" in run_cli(f"{arguments} --keep-missing", text.replace("Oslo", "Riga"), 1)
    assert run_cli.stdout == ""


def test_predict_reads_booleans(run_cli):
    table = TABLE.assign(town=TABLE.town == "Rome")
    (fit := jlr.fit(table[["town"]], y)).save("model.json")
    output = pd.read_csv(io.StringIO(run_cli("predict model.json data.csv", table.to_csv())))
    np.testing.assert_allclose(output.p_1, fit.predict_proba(table)[:, 1])


def test_large_table_is_streamed(run_cli, monkeypatch):
    monkeypatch.setattr("jaxlogreg.cli.training.MAX_IN_MEMORY_ENTRIES", 0)
    monkeypatch.setattr("jaxlogreg.cli.batches._BATCH_ENTRIES", 100)
    assert_fit_of_table(run_cli("fit data.csv --target ill --json"))
    result = json.loads(run_cli("fit data.csv --target ill --json --test 0.3 --plot a.png"))
    assert result["n"] + result["report"]["n"] == 120


def test_options_are_passed_to_fit(run_cli, tmp_path):
    text = TABLE.assign(n=np.arange(120) % 3 + 1).to_csv(index=False)
    arguments = "fit data.csv --target ill --weights n --l2 0.1 --features dose --plot a.png --json"
    expected = jlr.fit(TABLE[["dose"]], y, weights=np.arange(120) % 3 + 1, l2=0.1)
    assert json.loads(run_cli(arguments, text))["cost"] == pytest.approx(expected.cost)
    assert "On the test rows:\n30 cases" in run_cli("fit data.csv --target ill --test 0.25")
    assert "3 classes" in run_cli("fit data.csv --target town --plot b.png")
    assert {"a.png", "b.png"} <= {path.name for path in tmp_path.iterdir()}
    assert "would overwrite" in run_cli("fit data.csv --target ill --save data.csv", exit_code=1)


def test_compare(run_cli):
    result = json.loads(
        run_cli("compare data.csv --target ill --solvers newton --json --plot a.png")
    )
    assert [(row["solver"], row["converged"]) for row in result["solvers"]] == [("newton", True)]


def test_seeds_are_passed_to_compare(run_cli):
    arguments = "compare data.csv --target ill --features dose --solvers saga --l2 0.1 --seeds"
    assert "3 seeds" in run_cli(f"{arguments} 3")
    assert "seeds must be at least 1" in run_cli(f"{arguments} 0", exit_code=1)


def test_new_process_with_ascii_stdout(tmp_path):
    """It loads no data frame library, and leaves no files."""
    (tmp_path / "data.csv").write_text(CSV_TEXT.replace("Rome", "Łódź"), encoding="utf-8")
    directories = dict.fromkeys(("HOME", "XDG_CACHE_HOME", "TMPDIR"), str(tmp_path))
    arguments = [
        sys.executable,
        "-X",
        "importtime",
        "-m",
        "jaxlogreg",
        "fit",
        tmp_path / "data.csv",
    ]
    process = subprocess.run(
        [*arguments, "--target=ill"],
        env=os.environ | directories | {"PYTHONIOENCODING": "ascii"},
        capture_output=True,
        text=True,
        check=True,
    )
    assert r"town\u0141\xf3d\u017a" in process.stdout
    imported_modules = {row.rpartition("|")[2].strip() for row in process.stderr.splitlines()}
    assert imported_modules & {
        "jax",
        "pandas",
        "pyarrow",
        "matplotlib",
        "optax",
        "scipy.stats",
    } == {"jax"}
    assert [path.name for path in tmp_path.iterdir()] == ["data.csv"]


def test_text_file_is_parsed_without_importing_jax(tmp_path):
    """Otherwise parsing could not overlap that import."""
    (tmp_path / "data.csv").write_text(CSV_TEXT)
    program = f"""
import sys
from jaxlogreg.cli.readers import FileOptions, open_table
with open_table(FileOptions({str(tmp_path / "data.csv")!r}, "text"), "ill") as wait_for_table:
    print(wait_for_table().names, "jax" in sys.modules)"""
    output = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert output == "['dose', 'town', 'ill'] False\n"


def test_integer_weights_need_weights_are(run_cli):
    text = T.value_counts().reset_index().to_csv(index=False)
    arguments = "fit data.csv --target y --weights count"
    assert "2.19722" in run_cli(arguments, text)
    assert "--weights-are counts" in run_cli.stderr
    assert "--weights-are sampling" in run_cli.stderr
    result = json.loads(run_cli(f"{arguments} --json", text))
    assert (result["params"], "std_errors" in result) == (pytest.approx(T_PARAMS), False)
    assert_fit_of_t(run_cli(f"{arguments} --json --weights-are counts", text))
    assert "--weights-are counts" in run_cli(f"{arguments} --firth", text, 1)


def test_predict_requires_the_offset(run_cli):
    text, arguments = T.assign(o=3).to_csv(index=False), "predict model.json data.csv"
    run_cli("fit data.csv --target y --offset o --save model.json", text)
    assert parse_predictions(run_cli(arguments, text)).p_1[0] == pytest.approx(0.25)
    assert "--offset" in run_cli(arguments, T.to_csv(index=False), 1)
    without_offset = parse_predictions(run_cli(f"{arguments} --offset 0", T.to_csv(index=False)))
    assert without_offset.p_1[0] == pytest.approx(1 / (1 + 3 * np.exp(3)))
    jlr.fit(T[["x"]], T.y, offset=np.full(80, 3)).save("model.json")
    assert "--offset 0" in run_cli(arguments, text, 1)
    assert parse_predictions(run_cli(f"{arguments} --offset o", text)).p_1[0] == pytest.approx(0.25)


def test_formula(run_cli):
    table = TABLE.assign(grade=np.arange(120) // 7 % 3, note=None)
    table.loc[3, "dose"] = None
    formula, text = "ill ~ town + C(grade) * dose + I(dose**2)", table.to_csv(index=False)
    arguments = ["fit", "data.csv", "--formula", formula, "--drop-missing", "--json"]
    result = json.loads(run_cli([*arguments, "--save", "model.json", "--plot", "a.png"], text))
    expected = jlr.fit(formula, table, missing="drop")
    assert (result["names"], result["n"]) == (expected.names, 119)
    np.testing.assert_allclose(result["params"], expected.params, rtol=1e-6)
    output = parse_predictions(run_cli("predict model.json data.csv --keep-missing", text))
    np.testing.assert_allclose(output.p_yes, expected.predict_proba(table)[:, 1], rtol=1e-6)
    assert json.loads(run_cli([*arguments, "--test", "0.25"], text))["report"]["n"] == 30
    assert_fit_of_table(run_cli(["fit", "data.csv", "--formula", "ill ~ .", "--json"]))
    assert "lacks column age" in run_cli("fit data.csv --formula ill~age", exit_code=1)
    assert "y ~ a + b" in run_cli("fit data.csv --formula ill", exit_code=1)


def test_counts_of_successes(run_cli):
    counts = pd.DataFrame({"x": range(8), "k": [1, 2, 4, 4, 7, 9, 9, 12], "n": 15})
    text = counts.to_csv(index=False)
    assert '--formula "I(k/n) ~' in run_cli("fit data.csv --target k --features x", text, 1)
    result = json.loads(run_cli("fit data.csv --formula I(k/n)~x --weights n --json", text))
    expected = jlr.fit(counts[["x"]], counts.k / 15, weights=counts.n)
    np.testing.assert_allclose(result["params"], expected.params, rtol=1e-6)


def test_penalty_and_baseline_are_passed_to_fit(run_cli):
    arguments = "fit data.csv --target ill --l1 0.02 --standardize --penalty-factors town=0,dose=2"
    options = {"l1": 0.02, "standardize": True, "penalty_factors": [2, 0]}
    expected = jlr.fit(TABLE[["dose", "town"]], y, **options)
    assert json.loads(run_cli(f"{arguments} --json"))["cost"] == pytest.approx(expected.cost)
    run_cli("fit data.csv --target town --baseline Oslo --save model.json")
    assert jlr.load("model.json").params.any(axis=1).tolist() == [True, False, True]


def test_many_levels_stay_codes(run_cli):
    rows = np.arange(15_000)
    table = pd.DataFrame({"shop": rows % 5000, "y": (rows % 7 < 3) * 1})
    arguments = "fit data.csv --target y --categorical shop --l2 1e-4 --json"
    result = json.loads(run_cli(arguments, table.to_csv(index=False)))
    expected = jlr.fit(table.astype({"shop": "category"}), "y", l2=1e-4)
    assert (result["names"], result["cost"]) == (expected.names, pytest.approx(expected.cost))


def test_levels_keep_leading_zeros(run_cli):
    table = T.assign(x=T.x.map({0: "007", 1: "12"}))
    run_cli("fit data.csv --target y --categorical x --save model.json", table.to_csv(index=False))
    output = run_cli("predict model.json data.csv --keep-missing", "x\n007\n12\n?\n")
    np.testing.assert_allclose(parse_predictions(output).p_1, [0.25, 0.75, np.nan], rtol=1e-6)


def test_error_in_last_batch_prints_no_predictions(run_cli, monkeypatch):
    run_cli("fit data.csv --target ill --save model.json")
    monkeypatch.setattr("jaxlogreg.cli.batches._BATCH_ENTRIES", 100)
    assert "'Riga'" in run_cli("predict model.json data.csv", f"{CSV_TEXT}1,Riga,no\n", 1)
    assert run_cli.stdout == ""
    assert "but has 'low'" in run_cli("predict model.json data.csv", f"{CSV_TEXT}low,Rome,no\n", 1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("fit a.csv", "either --target or --formula"),
        ("fit a.csv --target y --formula y~x", "either --target or --formula"),
        ("compare a.csv --formula y~x --features x", "no --features"),
        ("fit a.svm.gz --target y", "--target does not apply to the format libsvm"),
        ("fit a.parquet --target y --skip-last 0", "--skip-last does not apply to the format"),
        ("predict m.json a.csv --sheet a", "--sheet does not apply to the format text"),
        ("fit a.csv --target y --penalty-factors x", "like age=0"),
        ("fit a.csv --target y --skip-last -1", "not a count"),
    ],
)
def test_invalid_options_exit_with_code_2(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments.split())
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("name", ["fit", "predict", "compare", "demo"])
def test_help_has_examples(name, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([name, "--help"])
    assert f"  jaxlogreg {name} " in capsys.readouterr().out
