"""`--class-weight`, `--label-smoothing`, `--top-k` and several target columns."""

import json

import numpy as np
import pandas as pd
import pytest

import jaxlogreg as jlr
from jaxlogreg.cli import main
from tests.cli.samples import parse_predictions

X = np.random.default_rng(0).standard_normal(90).round(3)
TABLE = pd.DataFrame({"x": X, "y": np.array([1, 2, 2, 3, 3, 3] * 15)})


@pytest.mark.parametrize(("flag", "class_weight"), [("balanced", "balanced"), ("1=4", {1: 4})])
def test_flags_are_passed_to_the_library(flag, class_weight, run_cli):
    command = (
        f"fit data.csv --target y --json --class-weight {flag} --label-smoothing 0.1 --top-k 2"
    )
    printed = json.loads(run_cli(command, TABLE.to_csv(index=False)))
    fit = jlr.fit(TABLE, "y", class_weight=class_weight, label_smoothing=0.1)
    np.testing.assert_allclose(printed["params"], fit.params, atol=1e-9)
    assert printed["report"]["top_k_accuracy"] == jlr.evaluate(fit, TABLE, top_k=2).top_k_accuracy


def test_predict_lists_the_labels_of_a_multilabel_model(run_cli):
    table = TABLE[["x"]].assign(high=X > 0.5, positive=X > 0)
    jlr.fit(table, ["high", "positive"], family="multilabel", l2=1e-3).save("model.json")
    lines = run_cli("predict model.json data.csv", "x\n2\n0.25\n-2\n").splitlines()
    assert lines[0] == "prediction,p_high,p_positive"
    assert [line.split(",")[0] for line in lines[1:]] == ["high;positive", "positive", ""]


SHARES = np.random.default_rng(1).multinomial(8, [0.5, 0.3, 0.2], 90) / 8
MATRICES = {
    "multinomial": pd.DataFrame(SHARES, columns=["a", "b", "c"]).assign(x=X),
    "multilabel": pd.DataFrame(SHARES > 0.3, columns=["a", "b", "c"])
    .astype({"b": int})
    .assign(x=X),
}


@pytest.mark.parametrize(
    ("family", "flags", "options"),
    [
        ("multinomial", "--baseline b", {"baseline": "b"}),
        ("multinomial", "--class-weight c=2", {"class_weight": {"c": 2}}),
        ("multilabel", "--class-weight 1=3", {"class_weight": {1: 3}}),
        ("multilabel", "--class-weight balanced", {"class_weight": "balanced"}),
    ],
)
def test_several_targets_are_a_matrix_y(family, flags, options, run_cli, monkeypatch):
    monkeypatch.setattr("jaxlogreg.cli.training.MAX_IN_MEMORY_ENTRIES", 0)
    table = MATRICES[family].copy()
    table.loc[5, "x"] = None
    command = f"fit data.csv --target A,b,c --family {family} --drop-missing {flags}"
    printed = json.loads(run_cli(f"{command} --json --save model.json", table.to_csv(index=False)))
    fit = jlr.fit(table, ["a", "b", "c"], family=family, missing="drop", **options)
    np.testing.assert_allclose(printed["params"], fit.params, atol=1e-9)
    assert printed["report"]["log_loss"] == pytest.approx(jlr.evaluate(fit, table).log_loss)
    assert printed.get("statuses") == (["converged"] * 3 if family == "multilabel" else None)
    predictions = parse_predictions(run_cli("predict model.json data.csv", "x\n0.5\n"))
    np.testing.assert_allclose(predictions[["p_a", "p_b", "p_c"]], fit.predict_proba({"x": [0.5]}))
    assert "On the test rows" in run_cli(f"{command} --test 0.3", table.to_csv(index=False))


def test_soft_labels_are_plotted(run_cli, tmp_path):
    text = MATRICES["multinomial"].to_csv(index=False)
    run_cli("fit data.csv --target a,b,c --family multinomial --plot figure.png", text)
    assert (tmp_path / "figure.png").stat().st_size


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--target a,b", "need --family multilabel or multinomial"),
        ("--target a,a --family multilabel", "names a column twice"),
        ("--target a,b --family multinomial", "each row of y must sum to 1"),
        ("--target a,x --family multilabel", "takes only 0 and 1"),
        ("--target a,b --family multilabel --cov HC0", "are for one label"),
    ],
)
def test_invalid_targets_are_refused(flags, message, run_cli):
    assert message in run_cli(
        f"fit data.csv {flags}", MATRICES["multilabel"].to_csv(index=False), 1
    )


def test_multilabel_needs_several_targets(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["fit", "data.csv", "--target", "a", "--family", "multilabel"])
    assert "--target A,B,C" in capsys.readouterr().err
