"""Parquet, Stata, Excel, ARFF and compressed files give the fit of the same table in memory."""

import datetime
import json
from pathlib import Path

import numpy as np
import openpyxl
import polars as pl
import pytest
from compression import zstd

import jaxlogreg as jlr
from tests.cli.samples import CSV_TEXT, TABLE, T, assert_fit_of_t, parse_predictions

ARFF_HEADER = """% A comment
@relation study
@attribute dose numeric
@attribute town {Rome,Oslo,Bern}
@attribute ill {yes,no}
@data
"""


def write_arff(table, path):
    Path(path).write_text(ARFF_HEADER + table.to_csv(index=False, header=False, na_rep="?"))


def write_workbook(path, **sheets):
    workbook = openpyxl.Workbook(write_only=True)
    for name, rows in sheets.items():
        sheet = workbook.create_sheet(name)
        for row in rows:
            sheet.append(row)
    workbook.save(path)


def list_rows(table):
    return [list(table.columns), *table.astype(object).to_numpy().tolist()]


WRITERS = {
    "t.parquet": lambda table, path: table.to_parquet(path, row_group_size=50),
    "t.dta": lambda table, path: table.fillna({"town": ""}).to_stata(path, write_index=False),
    "t.xlsx": lambda table, path: table.to_excel(path, index=False),
    "t.arff": write_arff,
    "t.csv.zst": lambda table, path: Path(path).write_bytes(
        zstd.compress(table.to_csv(index=False).encode())
    ),
}


@pytest.mark.parametrize("path", WRITERS)
def test_fit_and_predict_match_the_library(path, run_cli, monkeypatch):
    table = TABLE.copy()
    table.loc[3, "dose"] = table.loc[4, "town"] = table.loc[3, "town"] = None
    WRITERS[path](table, path)
    expected = jlr.fit(table, "ill", missing="drop")
    arguments = f"fit {path} --target ill --json --save model.json"
    assert "columns dose (1), town (2)" in run_cli(arguments, exit_code=1)
    monkeypatch.setattr("jaxlogreg.cli.batches._BATCH_ENTRIES", 100)
    for max_entries in (10**6, 0):
        monkeypatch.setattr("jaxlogreg.cli.training.MAX_IN_MEMORY_ENTRIES", max_entries)
        result = json.loads(run_cli(f"{arguments} --drop-missing"))
        assert (result["names"], result["n"]) == (expected.names, 118)
        np.testing.assert_allclose(result["params"], expected.params, rtol=1e-5)
    predictions = parse_predictions(run_cli(f"predict model.json {path} --keep-missing"))
    np.testing.assert_allclose(predictions.p_yes, expected.predict_proba(table)[:, 1], rtol=1e-5)


@pytest.mark.parametrize("path", WRITERS)
@pytest.mark.parametrize("content", [b"", CSV_TEXT.encode(), b"\x72\x02\x01\xff" * 40], ids=len)
def test_invalid_file_gets_a_message(path, content, run_cli):
    Path(path).write_bytes(content)
    assert path in run_cli(f"fit {path} --target ill", exit_code=1)


def test_parquet_from_a_polars_categorical_has_sorted_levels(run_cli):
    table = pl.DataFrame({"x": T.x.tolist(), "y": T.y.map({0: "no", 1: "yes"}).tolist()})
    assert table["y"][0] == "yes"
    table.cast({"y": pl.Categorical}).write_parquet("t.parquet")
    assert_fit_of_t(run_cli("fit t.parquet --target y --json"))
    table.cast({"y": pl.Enum(["yes", "no"])}).write_parquet("t.parquet")
    assert json.loads(run_cli("fit t.parquet --target y --json"))["positive"] == "no"


def test_streamed_parquet_levels_are_in_numeric_order(run_cli, monkeypatch):
    monkeypatch.setattr("jaxlogreg.cli.batches._BATCH_ENTRIES", 20)
    monkeypatch.setattr("jaxlogreg.cli.training.MAX_IN_MEMORY_ENTRIES", 0)
    T.assign(x=T.x.map({0: 9, 1: 10})).iloc[::-1].to_parquet("t.parquet")
    assert_fit_of_t(run_cli("fit t.parquet --target y --categorical x --json"), ["x10"])


def test_stata_value_labels_keep_the_order_of_their_codes(run_cli):
    labels = {
        "y": {0: "healthy", 1: "diseased"},
        "x": {0: "low", 1: "high"},
        "age": {99: "refused"},
    }
    table = T.assign(age=np.where(T.index % 9, 20 + T.index % 2, 99))
    table.to_stata("t.dta", write_index=False, value_labels=labels)
    assert_fit_of_t(run_cli("fit t.dta --target y --features x --json"), ["xhigh"])
    assert "age holds numbers, but also the value label" in run_cli("fit t.dta --target y", "", 1)
    result = json.loads(run_cli("fit t.dta --target y --categorical age --json"))
    assert result["names"][2:] == ["age21", "agerefused"]


def test_arff_nominal_numbers_are_categories_in_numeric_order(run_cli):
    header = "@relation t\n@attribute 'lot no' {10,9}\n@attribute y {1,0}\n@data\n"
    Path("t.arff").write_text(header + T.assign(x=T.x + 9).to_csv(index=False, header=False))
    output = run_cli("fit t.arff --target y --json")
    assert_fit_of_t(output, ["lot no10"])
    assert json.loads(output)["classes"] == [0, 1]


def test_arff_with_quotes_strings_and_sparse_rows(run_cli):
    header = (
        "@relation t\n@attribute x {a,'é, b'}\n@attribute note string\n@attribute y real\n@data\n"
    )
    rows = [
        f"{{0 'é, b', 1 text, 2 {y}}}\n" if x else f"a,'it\\'s',{y}\n" for _, x, y in T.itertuples()
    ]
    Path("t.arff").write_text(header + "".join(rows), encoding="utf-8")
    assert_fit_of_t(run_cli("fit t.arff --target y --features x --json"), ["xé, b"])


def test_xls(run_cli):
    path = Path(__file__).with_name("table_t.xls")
    assert_fit_of_t(run_cli(["fit", str(path), "--target", "y", "--json"]))


def test_excel_sheet_must_be_named_if_several_have_the_target(run_cli):
    write_workbook("t.xlsx", Empty=[], Notes=[["Read me"]], Data=list_rows(T))
    assert_fit_of_t(run_cli("fit t.xlsx --target y --json"))
    write_workbook("t.xlsx", Pilot=list_rows(T[::2]), Data=list_rows(T))
    assert "'Pilot', 'Data'. Pass --sheet" in run_cli("fit t.xlsx --target y", exit_code=1)
    assert "no sheet 'A'" in run_cli("fit t.xlsx --target y --sheet A", exit_code=1)
    assert_fit_of_t(run_cli("fit t.xlsx --target y --sheet Data --json"))


def test_excel_title_totals_and_cell_types(run_cli):
    table = T.assign(x=T.x > 0, note='a, "b"\nc', day=datetime.date(2020, 1, 2))
    rows = [["The study"], [], *list_rows(table), [None, 40, "Total"]]
    write_workbook("t.xlsx", Data=[[None, *row] for row in rows])
    arguments = "fit t.xlsx --target y --features x --json"
    assert "looks like totals" in run_cli(arguments, exit_code=1)
    assert_fit_of_t(run_cli(f"{arguments} --skip-last 1"), ["x"])


def test_excel_numbers_keep_their_precision_and_decimal_point(run_cli):
    for zero, one in (2.637, 422), (1e-12, 1.23456789012e-12):
        write_workbook("t.xlsx", Data=list_rows(T.assign(x=T.x.map({0: zero, 1: one}))))
        slope = json.loads(run_cli("fit t.xlsx --target y --json"))["params"][1]
        assert slope == pytest.approx(np.log(9) / (one - zero))


@pytest.mark.parametrize(
    ("zero", "one", "flags"),
    [
        ("4,373.15", "4,374.15", ""),
        ("7,25", 8.25, ""),
        ("4.373,15", "4.374,15", ""),
        ("1,234", 2.234, "--decimal ,"),
    ],
)
def test_excel_text_cells_may_have_commas_beside_numeric_cells(zero, one, flags, run_cli):
    table = T.assign(x=T.x.map({0: zero, 1: one}), z=np.resize([2.637, 1.5e-7, -1.25], len(T)))
    write_workbook("t.xlsx", Data=list_rows(table))
    params = json.loads(run_cli(f"fit t.xlsx --target y --features x --json {flags}"))["params"]
    assert params[1] == pytest.approx(np.log(9), rel=1e-6)
    result = json.loads(run_cli(f"fit t.xlsx --target y --features x,z --json {flags}"))
    numbers = table.assign(x=T.x)
    np.testing.assert_allclose(result["params"][1:], jlr.fit(numbers, "y").coef, rtol=1e-5)
