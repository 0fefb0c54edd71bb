import csv
import gzip
import json

import numpy as np
import pandas as pd
import pytest

import jaxlogreg as jlr
from tests.cli.samples import (
    CSV_TEXT,
    FIRST_ROW,
    HEADER,
    OTHER_ROWS,
    TABLE,
    T,
    X,
    assert_fit_of_t,
    assert_fit_of_table,
    format_t,
    y,
)

T_ARGUMENTS = "fit data.csv --target y --features x --json"

CSV_VARIANTS = {
    "semicolons and decimal commas": TABLE.to_csv(index=False, sep=";", decimal=","),
    "quoted decimal commas": TABLE.to_csv(index=False, decimal=","),
    "tabs": CSV_TEXT.replace(",", "\t"),
    "BOM and CRLF": "\ufeff" + CSV_TEXT.replace("\n", "\r\n"),
    "spaces": CSV_TEXT.replace(",", ", ").replace(", yes", ",yes ", 5),
    "tabs and no-break spaces around fields": CSV_TEXT.replace("Rome", "\xa0Rome", 3)
    .replace("Oslo", "Oslo\xa0", 3)
    .replace("Bern", "Bern\t", 3),
    "blank rows": f"{HEADER}\n\n{FIRST_ROW}\n,,\n{OTHER_ROWS}\n\n",
    "mixed newlines": f"{HEADER}\r\n{FIRST_ROW}\n  \n{OTHER_ROWS}",
    "upper case": f"{HEADER.upper()}\n{FIRST_ROW}\n{OTHER_ROWS}",
    "title": f"The study\n\n{CSV_TEXT}",
    "padded title": f"The study,,\n,,\n{CSV_TEXT}",
    "an index": TABLE.to_csv(),
    "a title that names the target": f"Who is ill\nill\n{CSV_TEXT}",
    "a separator after the rows only": f"{HEADER}\n"
    + f"{FIRST_ROW}\n{OTHER_ROWS}".replace("\n", ",\n"),
    "aligned with spaces": TABLE.to_string(index=False),
    "aligned with tabs": CSV_TEXT.replace(",", "\t\t").replace("dose\t", "dose"),
    "bars": CSV_TEXT.replace(",", " | "),
    "every field quoted": TABLE.to_csv(index=False, quoting=csv.QUOTE_ALL),
    "true minus signs": CSV_TEXT.replace("-", "−"),
    "no final newline": CSV_TEXT.rstrip(),
    "a separator at the end": CSV_TEXT.replace("\n", ",\n"),
}


@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_csv_variants_give_the_same_fit(variant, run_cli):
    assert_fit_of_table(run_cli("fit data.csv --target ill --json", CSV_VARIANTS[variant]))
    assert run_cli.stderr.count("\n") == (variant == "an index")


def test_paths_with_glob_and_quote_characters(run_cli, tmp_path):
    (tmp_path / "a*.csv.gz").write_bytes(gzip.compress(CSV_TEXT.encode()))
    (tmp_path / "ab.csv.gz").write_bytes(gzip.compress(f"{HEADER}\n{FIRST_ROW}".encode()))
    TABLE.set_axis(np.argsort(y)).to_parquet("it's.parquet")
    for name in ("a*.csv.gz", "it's.parquet"):
        assert_fit_of_table(run_cli(f"fit {name} --target ill --json"))


@pytest.mark.parametrize(
    ("text", "message", "fix_options"),
    [
        (CSV_TEXT + "3.5,Total,\n", "looks like totals", "--skip-last 1"),
        (CSV_TEXT + f"{TABLE.dose.sum():.2f},,\n", "the sum of the others", "--skip-last 1"),
        (CSV_TEXT + "NA,Rome,no\n", "missing values in column dose (1)", "--drop-missing"),
        (CSV_TEXT.replace("Rome", "Röme").encode("latin-1"), "--encoding", "--encoding latin-1"),
        (CSV_TEXT + "Source: a survey\n", "as wide as the header", "--skip-last 1"),
        (
            f"{HEADER}\nmg,,\n{FIRST_ROW}\n{OTHER_ROWS}",
            "first row under the header has 'mg'",
            "--skip-first 1",
        ),
        *(
            (f"{CSV_TEXT}{mark},Rome,no", "column dose (1)", "--drop-missing")
            for mark in ("?", ".", "NaN", "-nan")
        ),
        (CSV_TEXT.replace("Rome", "'Rome, IT'"), "as wide as the header", "--quote '"),
        (CSV_TEXT.replace(",", "::"), "--separator", "--separator ::"),
        (CSV_TEXT + '1,"Rome,no\n', "Close the quote", None),
        (CSV_TEXT + "inf,Rome,no\n", "not finite", None),
        (CSV_TEXT + CSV_TEXT, "holds numbers, but also 'dose'", None),
        (CSV_TEXT.replace(".", ","), "one field more than the header", None),
        (CSV_TEXT + "1.2.x,Rome,no\n", "column dose holds numbers, but also '1.2.x'", None),
        (CSV_TEXT + "1,Rome,Yes\n", "has both 'Yes' and 'yes'", None),
        (CSV_TEXT + "1,Rome,no,extra\n" + OTHER_ROWS, "as wide as the header", None),
        (CSV_TEXT.replace("town", "dose"), "2 columns named dose", None),
        (CSV_TEXT.replace("ill", "sick"), "no column ill; it has columns dose, town, sick", None),
        (
            TABLE.assign(town=[f"id{n}" for n in range(120)]).to_csv(),
            "town has 120 different",
            None,
        ),
        (TABLE.assign(ill=[*y[1:], "x"]).to_csv(), "ill holds numbers, but also 'x'", None),
        (TABLE.assign(ill=X[:, 0] > 0).to_csv(), "Pass --l2 or --firth", None),
        (HEADER, "no rows", None),
        ("", "empty", None),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_ambiguous_or_invalid_file_is_refused(text, message, fix_options, run_cli):
    assert message in run_cli("fit data.csv --target ill", text, 1)
    assert run_cli.stdout == ""
    if fix_options:
        assert_fit_of_table(run_cli(f"fit data.csv --target ill --json {fix_options}", text))


def test_ambiguous_comma_needs_decimal(run_cli):
    text = TABLE.assign(dose=[f"{1 + n % 5},{n:03}" for n in range(120)]).to_csv(index=False)
    assert "--decimal" in run_cli("fit data.csv --target ill", text, 1)
    grouped, decimal = (
        json.loads(run_cli(f"fit data.csv --target ill --json --decimal {mark}", text))["params"][1]
        for mark in ".,"
    )
    assert decimal == pytest.approx(1000 * grouped)


def test_apostrophes_do_not_quote(run_cli):
    notes = (["'tis", "plain", "plain", "the boys'", "plain"] * 16)[:80]
    assert_fit_of_t(run_cli(T_ARGUMENTS, T.assign(note=notes).to_csv(index=False)))
    assert "short" in run_cli(f"{T_ARGUMENTS} --skip-last 1", "x,y\n0\n1,0\n0,1\nThe end\n", 1)


def test_late_row_with_target_name_is_not_the_header(run_cli):
    assert_fit_of_t(run_cli(T_ARGUMENTS, T.assign(note=[*"a" * 79, "x;y;z"]).to_csv(index=False)))


def test_data_row_is_not_detected_as_header(run_cli):
    text = f"{HEADER}\n{FIRST_ROW}\n1,Riga,no\n{OTHER_ROWS}"
    for value in ("Riga", "yes"):
        assert f"no column {value}; it has" in run_cli(f"fit data.csv --target {value}", text, 1)


def test_quote_after_many_unquoted_rows(run_cli):
    rows = format_t("a", "b").removeprefix("x,y\n")
    text = "x,y\n" + rows * 499 + rows.replace("b", '"b"')
    result = json.loads(run_cli(T_ARGUMENTS, text))
    assert (result["names"][1:], result["n"]) == (["xb"], 40_000)
    assert result["params"][1] == pytest.approx(np.log(9))


def test_wide_file(run_cli):
    names = [f"g{index}" for index in range(1200)]
    values = np.random.default_rng(0).normal(size=(8, 1200)).round(2)
    text = pd.DataFrame(values, columns=names).assign(y=[0, 1] * 4).to_csv(index=False)
    result = json.loads(run_cli("fit data.csv --target y --l2 1 --json", text))
    assert result["cost"] == pytest.approx(jlr.fit(values, [0, 1] * 4, l2=1).cost)


def test_underscores_make_levels(run_cli):
    assert_fit_of_t(run_cli(T_ARGUMENTS, format_t("18_24", "25_34")), ["x25_34"])
    assert_fit_of_t(run_cli(T_ARGUMENTS, format_t("Ann", "Nan")), ["xNan"])


@pytest.mark.parametrize(
    ("zero", "one", "start"),
    [
        ("−0.5", "0.5", -0.5),
        ("–0,5", "0,5", -0.5),
        ("4.373,15", "4.374,15", 4373.15),
        ("4,373.15", "4,374.15", 4373.15),
        ("4 373,15", "4\u202f374,15", 4373.15),
        ("4'373.15", "4'374.15", 4373.15),
        ("999,5", "1.000,5", 999.5),
    ],
)
def test_number_formats(zero, one, start, run_cli):
    result = json.loads(run_cli(T_ARGUMENTS, format_t(zero, one, sep=";")))
    assert result["params"] == pytest.approx([-np.log(3) - start * np.log(9), np.log(9)])


@pytest.mark.parametrize(("zero", "one"), [("$5", "$6"), ("5%", "6%"), ("(0.5)", "0.5")])
def test_unsupported_number_formats_are_refused(zero, one, run_cli):
    assert f"an unsupported format, such as {zero!r}" in run_cli(
        T_ARGUMENTS, format_t(zero, one), 1
    )
    assert_fit_of_t(run_cli(f"{T_ARGUMENTS} --categorical x", format_t(zero, one)))


def test_question_mark_among_strings_is_a_level(run_cli):
    assert_fit_of_t(run_cli(T_ARGUMENTS, format_t("?", "known")), ["xknown"])


def test_one_level_written_as_two_numbers(run_cli):
    assert "both '1' and '1.0'" in run_cli(
        f"{T_ARGUMENTS} --categorical x", f"{format_t(0, 1)}1.0,1", 1
    )


def test_parquet_keeps_names_and_orders(run_cli):
    status = pd.Categorical.from_codes(T.y, ["control", "case"])
    dose = pd.Categorical.from_codes(T.x, ["low", "high"])
    table = pd.DataFrame({"a": np.arange(80) % 3, "A": T.x, "dose": dose, "y": status})
    table.assign(flag=T.y > 0, grade=T.x + 1.0).to_parquet("t.parquet", row_group_size=30)
    arguments = "fit t.parquet --json --target"
    assert_fit_of_t(run_cli(f"{arguments} y --features A"), ["A"])
    assert_fit_of_t(run_cli(f"{arguments} y --features dose"), ["dosehigh"])
    output = run_cli(f"{arguments} flag --features grade --categorical grade --positive true")
    assert_fit_of_t(output, ["grade2"])
    assert json.loads(output)["positive"] is True
    assert "arquet" in run_cli("fit data.csv --format parquet --target y", exit_code=1)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        (T.to_csv(index=False, header=False), "0"),
        (T.iloc[::-1].replace({"y": {0: "n", 1: "y"}}).to_csv(index=False, header=False), "n"),
        (T.replace({"x": {0: "a", 1: "b"}}).to_csv(index=False, header=False, sep=" "), "1"),
    ],
    ids=["numbers", "strings", "spaces"],
)
def test_file_with_no_header(text, value, run_cli):
    assert "--no-header" in run_cli(f"fit data.csv --target {value}", text, 1)
    assert_fit_of_t(run_cli("fit data.csv --no-header --target 2 --json --save m.json", text))
    assert run_cli("predict m.json data.csv --no-header", text).count("\n") == 81


def test_headers_that_look_like_rows(run_cli):
    strings = T.replace({"x": {0: "a", 1: "b"}, "y": {0: "n", 1: "y"}})
    assert_fit_of_t(run_cli(T_ARGUMENTS, strings.to_csv(index=False)))
    numbered = T.assign(z=0).iloc[:, [0, 2, 1]].set_axis(range(3), axis=1).to_csv(index=False)
    assert_fit_of_t(run_cli("fit data.csv --target 2 --features 0 --json", numbered))
    years = T.set_axis([2020, 2021], axis=1).to_csv(index=False)
    assert "--skip" in run_cli("fit data.csv --target 2021", years, 1)
    assert_fit_of_t(run_cli("fit data.csv --target 2021 --skip 0 --json", years))
    assert "like a header" in run_cli("fit data.csv --no-header --target 2", T.to_csv(), 1)


@pytest.mark.parametrize(
    "text",
    [
        '"x" "y"\n' + "".join(f'"{index}" "level  {x}" {y}\n' for index, x, y in T.itertuples()),
        "x,y\n" + T.to_csv(header=False),
        T.to_string(),
    ],
    ids=["R", "commas", "pandas"],
)
def test_header_that_is_one_name_short(text, run_cli):
    assert_fit_of_t(run_cli("fit data.csv --target y --json", text))
    assert "column number 1 has no name" in run_cli.stderr


def test_error_has_the_line_number_of_the_file(run_cli):
    assert "Line: 124" in run_cli("fit data.csv --target ill", f"A title\n\n{CSV_TEXT}1,Rome\n", 1)
