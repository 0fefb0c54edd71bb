"""Saving, loading and merging races."""

import hashlib
import json

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import jaxlogreg as jlr
from jaxlogreg.cli import main
from jaxlogreg.solvers import GradientDescent, SciPy, Sweep

X, Y, _ = jlr.datasets.two_bands(200)
OPTIONS = {"l2": 1.0, "max_passes": 200, "validation": (X[:50], Y[:50])}


@pytest.fixture(scope="module")
def race():
    grid = Sweep(SciPy, {"method": ["CG", "BFGS"], "options": [{}]})
    solvers = {"newton": "newton", "diverging": GradientDescent(1e3), "grid": grid}
    return jlr.compare(X, Y, solvers | {"sweep": Sweep(str, ["gd", "lbfgs"])}, **OPTIONS)


def assert_equal_races(actual, expected):
    assert (str(actual), actual.best_values) == (str(expected), expected.best_values)
    pd.testing.assert_frame_equal(actual.to_frame(), expected.to_frame(), check_exact=True)
    curves = [pd.DataFrame(race.curves()) for race in (actual, expected)]
    pd.testing.assert_frame_equal(*curves, check_exact=True)


def test_a_loaded_race_equals_the_saved_one(race, tmp_path):
    race.save(tmp_path / "race.json")
    loaded = jlr.load(tmp_path / "race.json")
    assert_equal_races(loaded, race)
    for label, fit in race.runs.items():
        np.testing.assert_array_equal(loaded.runs[label].params, fit.params)
    np.testing.assert_array_equal(loaded.runs["newton"].predict(X), race.runs["newton"].predict(X))
    loaded.save(tmp_path / "again.json")
    assert_equal_races(jlr.load(tmp_path / "again.json"), race)


def test_a_race_without_an_optimum_or_with_a_loss_is_saved(tmp_path):
    separated = jlr.compare(X, X[:, 0] > 5, ["gd"], max_passes=5)
    squared = jlr.compare(X, Y, ["newton"], loss=lambda logit, y: (logit - y) ** 2)
    for race in (separated, squared):
        race.save(tmp_path / "race.json")
        assert_equal_races(loaded := jlr.load(tmp_path / "race.json"), race)
    assert loaded.runs == {}
    assert loaded.merge(
        jlr.compare(X, Y, ["gd"], loss=lambda logit, y: (y - logit) ** 2)
    ).has_optimum
    with pytest.raises(ValueError, match="differ in loss"):
        loaded.merge(jlr.compare(X, Y, ["gd"], loss=lambda logit, y: 2 * (logit - y) ** 2))


def test_a_merged_race_has_the_curves_of_both(race, tmp_path):
    race.save(tmp_path / "race.json")
    other = jlr.compare(np.asfortranarray(X), Y.astype(float), ["fista"], **OPTIONS)
    merged = jlr.load(tmp_path / "race.json").merge(other)
    assert list(merged.runs) == [*race.runs, "fista"]
    costs = [[point["cost"] for point in each.curves()] for each in (merged, race, other)]
    assert costs[0] == costs[1] + costs[2]
    assert len(race.rows()) == 4
    with pytest.raises(ValueError, match="both races have a solver labelled 'fista'"):
        merged.merge(other)
    with pytest.raises(TypeError, match="must be a race"):
        merged.merge(race.runs["newton"])


CHANGED_X = X + 1e-9 * (np.arange(X.size) == 77).reshape(X.shape)
CHANGES = {
    "X": CHANGED_X,
    "y": Y ^ (np.arange(200) == 199),
    "weights": 1 + np.arange(200) % 2,
    "l2": 0.5,
    "l1": 0.01,
    "penalty_factors": [1, 2],
    "standardize": True,
    "intercept": False,
    "init": [0, 0.1, 0],
    "precondition": True,
    "validation": (X[:51], Y[:51]),
}


@pytest.mark.parametrize("name", CHANGES)
def test_races_of_different_problems_are_not_merged(race, name):
    arguments = {"X": X, "y": Y, "solvers": ["auto"]} | OPTIONS | {name: CHANGES[name]}
    with pytest.raises(ValueError, match=f"differ in {name}$"):
        race.merge(jlr.compare(**arguments))


def test_sparse_races_are_merged_only_if_their_entries_are_equal():
    def run_race(X, solver):
        return jlr.compare(X, Y, [solver], l2=0.1)

    first = run_race(sparse.csr_array(X), "newton")
    assert len(first.merge(run_race(sparse.csc_matrix(X), "lbfgs")).runs) == 2
    with pytest.raises(ValueError, match="differ in X"):
        first.merge(run_race(sparse.csr_array(CHANGED_X), "lbfgs"))


def test_a_damaged_race_is_refused(race, tmp_path):
    race.save(path := tmp_path / "race.json")
    text = path.read_text()
    envelope = json.loads(text)
    envelope["race"]["solvers"][0]["groups"][0]["trials"][0]["curves"][1]["values"].pop()
    content = json.dumps(envelope["race"], sort_keys=True)
    for damaged, message in [
        (text[: len(text) // 2], "is damaged"),
        (json.dumps(envelope), "has changed since it was saved"),
        (
            json.dumps(envelope | {"sha256": hashlib.sha256(content.encode()).hexdigest()}),
            "unequal length",
        ),
        (json.dumps(envelope | {"version": 2}), "Upgrade jaxlogreg"),
    ]:
        path.write_text(damaged)
        with pytest.raises(ValueError, match=message):
            jlr.load(path)


def test_the_command_line_saves_and_merges(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "y": Y}).to_csv("data.csv", index=False)

    def run_command(line, expected_code=0):
        assert main(line.split()) == expected_code
        return capsys.readouterr()

    compare = "compare data.csv --target y --solvers"
    run_command(f"{compare} newton --save first.json")
    run_command(f"{compare} lbfgs --merge first.json --save first.json")
    run_command(f"{compare} gd --max-passes 4 --save second.json")
    output = run_command("merge first.json second.json --json --plot race.png --save all.json")
    rows = json.loads(output.out)["solvers"]
    assert (
        [row["solver"] for row in rows]
        == list(jlr.load("all.json").runs)
        == ["newton", "lbfgs", "gd"]
    )
    assert rows[2]["status"] == "out_of_budget"
    assert (tmp_path / "race.png").stat().st_size > 0
    assert "differ in l2" in run_command(f"{compare} gd --l2 1 --merge first.json", 1).err
    assert "overwrite the input" in run_command(f"{compare} gd --save data.csv", 1).err
    assert "saved race, not a model" in run_command("predict all.json data.csv", 1).err
    run_command("fit data.csv --target y --save model.json")
    assert "saved model, not a race" in run_command("merge model.json", 1).err


def test_a_signature_holds_no_address_and_tells_groups_apart():
    assert "0x" not in str(jlr.compare(X, Y, ["newton"]).signature)
    first, second = (
        jlr.compare(X, Y, [solver], family="conditional", groups=np.arange(len(Y)) // size)
        for solver, size in [("newton", 4), ("lbfgs", 5)]
    )
    with pytest.raises(ValueError, match=r"differ in .*groups"):
        first.merge(second)
