import pickle
import re
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest

import jaxlogreg as jlr
from jaxlogreg.stats import tabulate_models
from tests.stats.answers import load_analysis
from tests.support import table_t

LEVELS = ["=1+2", "R&D", "50%", "a_b", "<b>", "x|y", "[$*]", "\\input{x}"]


@pytest.fixture(scope="module")
def titanic():
    return load_analysis("titanic")[1]


@pytest.fixture(scope="module")
def special_table():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"=g": pd.Categorical(LEVELS * 40, LEVELS), "y": rng.random(320) < 0.5})
    return tabulate_models({"=A & B": jlr.fit(table, "y")}, table)


def get_rows(table):
    return table.to_frame().set_index("term").T.to_dict("list")


def test_table_t():
    X, y = table_t()
    table = pd.DataFrame({"x": np.where(X[:, 0], "high", "low"), "y": y})
    grouped = table.value_counts().reset_index()
    counted = jlr.fit("y ~ x", grouped, weights="count", weights_are="counts")
    for fit, data in [(jlr.fit("y ~ x", table), table), (counted, grouped)]:
        rows = get_rows(tabulate_models({"Crude": fit}, data))
        assert rows["x: high"] == ["40", "30", "1 (reference)"]
        assert rows["x: low"] == ["40", "10", "0.11 (0.04, 0.31)"]
        assert [rows[name][2] for name in ("Observations", "Events", "AIC")] == ["80", "40", "94.0"]


def test_crude_and_adjusted_models(titanic):
    crude = [jlr.fit(f"Survived ~ {term}", titanic) for term in ("Sex", "C(Pclass)", "SibSp")]
    adjusted = jlr.fit("Survived ~ Sex + C(Pclass, Treatment(3))", titanic)
    table = tabulate_models(
        {"Crude": crude, "Adjusted": adjusted}, titanic, labels={"Pclass": "Class"}, digits=1
    )
    rows = get_rows(table)
    assert rows["Class: 1"][:3] == ["216", "136", "1 (reference)"]
    assert rows["Class: 3"][3] == "1 (reference)"
    assert rows["SibSp"][3] == rows["AIC"][2] == ""
    low, high = table.summaries["Adjusted"].odds_ratio_conf_int()[2]
    assert rows["Class: 1"][3].endswith(f"({low:.1f}, {high:.1f})")
    assert "\nClass\n  1 " in str(pickle.loads(pickle.dumps(table)))


def test_models_on_different_rows_have_their_own_counts(titanic):
    models = {
        "A": jlr.fit("Survived ~ Sex", titanic),
        "B": jlr.fit("Survived ~ Sex + Age", titanic, missing="drop", l2=0.01),
    }
    table = tabulate_models(models, titanic)
    assert list(table.to_frame()) == ["term", "A N", "A events", "A", "B N", "B events", "B"]
    male = get_rows(table)["Sex: male"]
    assert male[:2] + male[3:5] == ["577", "109", "453", "93"]
    assert "(" not in male[5]
    assert "B: 177 rows were dropped" in str(table)


def test_more_classes():
    case, table = load_analysis("hsb2_classes")
    fit = jlr.fit(case["formula"], table)
    rows = get_rows(tabulate_models({"m": fit}, table))
    is_low = table.ses == "low"
    counts = [str(is_low.sum()), str((is_low & (table.prog == "general")).sum())]
    assert rows["y = general: ses: low"][:2] == counts
    assert rows["y = vocational: write"][2].startswith(f"{np.exp(fit.params[2, 3]):.2f} (")


def test_labels_stay_text_in_html_and_frames(special_table):
    cells = [cell.text for cell in ElementTree.fromstring(special_table.to_html()).iter("th")]
    assert {*LEVELS, "=g", "=A & B"} <= set(cells)
    frame = special_table.to_frame()
    assert frame.term[: len(LEVELS)].tolist() == [f"'=g: {level}" for level in LEVELS]
    assert frame.columns[-1] == "'=A & B"


def test_labels_stay_text_in_latex(special_table):
    latex = special_table.to_latex()
    rows = [line for line in latex.splitlines() if line.endswith(r"\\")]
    assert {len(re.findall(r"(?<!\\)&", row)) for row in rows} == {3}
    for text in (r"R\&D", r"50\%", r"a\_b", r"\textless{}b", r"\textbackslash{}input\{x\}", r"\$"):
        assert text in latex
    assert not re.search(r"(?<!\\)[%_$#]|[<>|]", latex)


def test_labels_stay_text_in_markdown(special_table):
    markdown = special_table.to_markdown()
    rows = [line for line in markdown.splitlines() if line.startswith("|")]
    assert {len(re.findall(r"(?<!\\)\|", row)) for row in rows} == {5}
    for text in ("R&amp;D", r"a\_b", "&lt;b&gt;", r"x\|y", r"\[\$\*\]", r"\\input"):
        assert text in markdown


def test_invalid_arguments(titanic):
    fit = jlr.fit("Survived ~ Sex", titanic)
    for models in ([fit], {}, {"m": jlr.summary(fit, titanic)}):
        with pytest.raises(TypeError, match="must be a"):
            tabulate_models(models, titanic)
    with pytest.raises(ValueError, match="two fits with the term Sex"):
        tabulate_models({"m": [fit, fit]}, titanic)
    with pytest.raises(ValueError, match="labels names 'sex'"):
        tabulate_models({"m": fit}, titanic, labels={"sex": "Sex"})


def test_the_caption_mentions_intervals_only_if_a_model_has_them():
    X, y = jlr.datasets.independent(100, 2)
    models = {"Ridge": jlr.fit(X, y, l2=0.1)}
    assert "confidence" not in str(jlr.stats.tabulate_models(models, X, y))
    models["Plain"] = jlr.fit(X, y)
    assert "95% confidence" in str(jlr.stats.tabulate_models(models, X, y))
