import hashlib
import json
import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import jaxlogreg as jlr
from tests.support import table_t

X, y = jlr.datasets.independent(90, 3)
FRAME = pd.DataFrame({"größe": X[:, 0], "town": ["Rome", "Oslo", "Bern"] * 30})
TABLE = FRAME.assign(x=X[:, 1], z=np.exp(X[:, 2]), y=y, w=1 + np.arange(90) % 4)
MODELS = Path(__file__).parent / "models"


@pytest.fixture
def path(tmp_path):
    jlr.fit(X, y).save(tmp_path / "model.json")
    return tmp_path / "model.json"


@pytest.mark.parametrize(
    "labels",
    [
        y.astype(np.int8),
        y == 1,
        y * 2.0 - 1,
        np.array(["né", "yes"])[y],
        np.array(["1", "2"], object)[y],
        y + np.arange(90) % 2,
    ],
)
def test_a_model_round_trips(labels, path):
    fit = jlr.fit(FRAME, labels, positive=labels.min() if labels.dtype == float else None)
    fit.save(path)
    loaded = jlr.load(path)
    np.testing.assert_array_equal(loaded.predict(FRAME), fit.predict(FRAME), strict=True)
    np.testing.assert_array_equal(loaded.predict_proba(FRAME), fit.predict_proba(FRAME))
    assert (loaded.names, repr(loaded)) == (fit.names, repr(fit))
    assert str(jlr.summary(loaded, FRAME, labels)) == str(jlr.summary(fit, FRAME, labels))
    assert os.listdir(path.parent) == [path.name]


def test_version_1_files_load():
    """These files must never change: they stand for what users have saved."""
    rows = pd.DataFrame({"dose": [0, 1], "site": ["b", "a"]})
    binary = jlr.load(MODELS / "version-1-binary.json")
    assert binary.names == ["(Intercept)", "dose", "sitea"]
    assert (binary.positive, binary.converged, binary.aliased) == ("ill", True, [])
    np.testing.assert_allclose(binary.predict_proba(rows), [[0.25, 0.75], [0.9, 0.1]], rtol=1e-6)
    assert binary.predict(rows).tolist() == ["well", "ill"]
    classes = jlr.load(MODELS / "version-1-classes.json")
    expected = [[1 / 2, 1 / 4, 1 / 4], [1 / 6, 2 / 6, 3 / 6]]
    np.testing.assert_allclose(classes.predict_proba([[0, 0], [1, 1]]), expected, rtol=1e-6)
    assert (classes.classes.tolist(), classes.aliased) == ([1, 2, 5], ["x1"])
    assert np.isnan(binary.gap)


def test_a_version_1_model_with_an_offset_predicts_without_one():
    fit = jlr.load(MODELS / "version-1-offset.json")
    np.testing.assert_allclose(fit.decision_function([[0]]), [-np.log(3) - 3], rtol=1e-6)
    errors = jlr.summary(fit, *table_t(), offset=3).std_errors
    np.testing.assert_allclose(errors, [0.365148, 0.516398], rtol=2e-6)


def test_version_2_files_load():
    """These files must never change either. Both fit proportions or counts exactly."""
    curve = jlr.load(MODELS / "version-2-formula.json")
    rows = pd.DataFrame({"dose": [0.5, 2.5], "age": [30, 55], "site": ["b", "a"], "lead": [0, 1]})
    rows = rows.assign(hour=[3, 20], mass=[1.5, 2.5])
    logits = (rows.dose**2 - rows.dose) / 4 + (rows.site == "a") * (rows.age / 40) ** 3
    logits += np.log(rows.mass) - rows.hour / 24 + rows.lead
    np.testing.assert_allclose(curve.decision_function(rows), logits, atol=1e-6)
    assert np.isnan(curve.decision_function(rows.assign(age=np.nan))).all()
    with pytest.raises(ValueError, match="lacks column lead, which offset= needs"):
        curve.predict(rows.drop(columns="lead"))
    classes = jlr.load(MODELS / "version-2-classes.json")
    expected = [[1 / 2, 1 / 4, 1 / 4], [1 / 6, 2 / 6, 3 / 6]]
    np.testing.assert_allclose(classes.predict_proba([[0], [1]]), expected, rtol=1e-6)
    assert (classes.classes.tolist(), classes.weights_are) == (["low", "mid", "high"], "counts")
    assert classes.params[1].tolist() == [0, 0]
    rows, labels = np.repeat([0, 1], 3)[:, None], ["low", "mid", "high"] * 2
    summary = jlr.summary(classes, rows, labels, weights=[2, 1, 1, 1, 2, 3])
    assert summary.loglik == pytest.approx(-10 * classes.cost)


@pytest.mark.parametrize(
    ("data", "options"),
    [
        ((X, y), {"l1": 0.01, "standardize": True, "penalty_factors": [0, 1, 2]}),
        ((X, y), {"firth": True, "intercept": False, "offset": 0.5}),
        ((X, np.arange(90) % 3), {"baseline": 2}),
        ((X, y), {"weights": TABLE.w, "weights_are": "sampling"}),
        ((TABLE.mask(TABLE == "Bern"), "y"), {"weights": "w", "offset": "z", "missing": "drop"}),
    ],
)
def test_every_field_of_a_fit_round_trips(data, options, path):
    (fit := jlr.fit(*data, **options)).save(path)
    loaded = jlr.load(path)

    def get_saved_fields(fit):
        schema = fit.schema._replace(encoding=None, labels=tuple(fit.labels))
        return tuple(fit.model), tuple(schema), fit.training[:3], fit.gap, str(fit.plan), fit.names

    np.testing.assert_equal(get_saved_fields(loaded), get_saved_fields(fit))


@pytest.mark.parametrize(
    "formula",
    [
        "y ~ 1",
        "y ~ 0 + town + town:x",
        "I(y > 0) ~ C(town, Treatment('Rome')) * poly(größe, 2) + C(w, contr.treatment)",
        "y ~ bs(x, knots=[0]) + scale(np.log(z)):center(x) + np.sin(2 * np.pi * größe)",
        "y ~ cr(z, df=3, constraints='center') + cc(x, df=3, constraints='center')",
        "y ~ scale(poly(x, 2)) + standardize(bs(z)) + poly(größe, 2, raw=True)",
        "y ~ I((x > 0) & (town != 'Oslo')) + np.where(np.isin(w, [1, 2]), 'few', 'many')",
    ],
)
def test_a_formula_round_trips_with_its_state(formula, path):
    (fit := jlr.fit(formula, TABLE, l2=0.1)).save(path)
    loaded, text = jlr.load(path), path.read_text()
    np.testing.assert_array_equal(loaded.predict_proba(TABLE[:2]), fit.predict_proba(TABLE[:2]))
    assert loaded.names == fit.names
    assert jlr.evaluate(loaded, TABLE).log_loss == jlr.evaluate(fit, TABLE).log_loss
    loaded.save(path)
    assert path.read_text() == text


def halve(values):
    return values / 2


@pytest.mark.parametrize(
    ("formula", "code"),
    [
        ("y ~ halve(x)", "halve"),
        ("np.sign(halve(y)) ~ x", "halve"),
        ("y ~ I(x * unit)", "unit"),
        ("y ~ x.clip(0)", "x.clip"),
        ("y ~ np.arctan(x)", "np.arctan"),
    ],
)
def test_a_formula_with_other_code_is_not_saved(formula, code, path):
    unit, before = 2, path.read_bytes()  # noqa: F841
    fit = jlr.fit(formula, TABLE)
    with pytest.raises(ValueError, match=f"cannot be saved, since its formula uses {code},"):
        fit.save(path)
    assert path.read_bytes() == before


def write_edited_model(path, change):
    """A formula's file, edited with its digest recomputed."""
    jlr.fit("y ~ center(x)", TABLE).save(path)
    saved = json.loads(path.read_text())
    change(saved["model"])
    text = json.dumps(saved["model"], sort_keys=True)
    path.write_text(json.dumps(saved | {"sha256": hashlib.sha256(text.encode()).hexdigest()}))
    return path


@pytest.mark.parametrize("side", ["response", "variable"])
@pytest.mark.parametrize(
    "source",
    [
        "print(x)",
        "I(x.__class__)",
        "I(np)",
        "np.load(x)",
        "np.exp.reduce(x)",
        "I(x)(x)",
        "I(x[0])",
        "I(lambda: x)",
        "I([v for v in x])",
        "I(f'{x}')",
        "I(*x)",
        "I(**x)",
        "center(x, _state=x)",
        "I((v := x))",
        "`np`.exp(x)",
    ],
)
def test_a_file_with_other_code_is_not_loaded(source, side, path):
    def change(model):
        formula = model["formula"]
        (formula["response"] if side == "response" else formula["variables"][0])["source"] = source

    with pytest.raises(ValueError, match="is refused, since its formula uses"):
        jlr.load(write_edited_model(path, change))


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.pop("needs_offset"),
        lambda model: model["params"].append(1.0),
        lambda model: model["classes"].append(2),
        lambda model: model["formula"]["terms"][0].update(variables=[7]),
        lambda model: model["formula"]["variables"][0].update(source="center(x"),
    ],
)
def test_an_inconsistent_file(change, path):
    with pytest.raises(ValueError, match="is damaged"):
        jlr.load(write_edited_model(path, change))


def test_a_missing_state_is_not_relearned_from_new_rows(path):
    fit = jlr.load(
        write_edited_model(path, lambda m: m["formula"]["variables"][0].update(states=[{}]))
    )
    with pytest.raises(ValueError, match=r"center\(x\).*lacks part of the state"):
        fit.predict(TABLE)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda text: text[:200], "is damaged"),
        (lambda text: text.replace('"n_iter": ', '"n_iter": 1'), "has changed since it was saved"),
        (lambda text: text.replace('"version": 3', '"version": 4'), "version 4.*Upgrade"),
        (lambda text: "[1]", "not a model that jaxlogreg saved"),
        (lambda text: "[" * 100_000, "is damaged"),
    ],
)
def test_bad_files(corrupt, message, path):
    path.write_text(corrupt(path.read_text()))
    with pytest.raises(ValueError, match=message):
        jlr.load(path)


def test_a_reformatted_file_loads(path):
    path.write_text(json.dumps(json.loads(path.read_text()), sort_keys=True), encoding="utf-8-sig")
    np.testing.assert_array_equal(jlr.load(path).params, jlr.fit(X, y).params)


def test_a_failed_save_keeps_the_old_file(path, monkeypatch):
    def fail(descriptor):
        raise OSError(28, "No space left on device")

    before = path.read_bytes()
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match=r"No space.*model\.json"):
        jlr.fit(X, y, l2=1).save(path)
    assert (path.read_bytes(), os.listdir(path.parent)) == (before, [path.name])


def rewrite_as_version_2(path, edit):
    saved = json.loads(path.read_text())
    model = {key: saved["model"][key] for key in saved["model"].keys() - {"unseen", "column_types"}}
    edit(model["formula"]["variables"][0]["states"])
    digest = hashlib.sha256(json.dumps(model, sort_keys=True).encode()).hexdigest()
    path.write_text(json.dumps(saved | {"version": 2, "model": model, "sha256": digest}))
    return jlr.load(path)


def test_a_version_2_model_reads_float32_as_float64(path):
    narrow = TABLE.assign(dose=np.float32([0.1, 0.3, 0.7] * 30))
    wide = narrow.astype({"dose": float})
    (fit := jlr.fit("y ~ C(dose) + I(dose > 0.3):x", wide)).save(path)
    loaded = rewrite_as_version_2(path, lambda states: None)
    np.testing.assert_array_equal(loaded.predict_proba(narrow), fit.predict_proba(wide))


def test_a_version_2_spline_with_a_state_for_each_scaled_column(path):
    def split_state(states):
        pairs = enumerate(zip(states[0]["center"], states[0]["scale"], strict=True), 1)
        states[0] = {str(key): {"ddof": 1, "center": c, "scale": s} for key, (c, s) in pairs}

    (fit := jlr.fit("y ~ scale(bs(x, df=4))", TABLE)).save(path)
    loaded = rewrite_as_version_2(path, split_state)
    np.testing.assert_allclose(loaded.predict_proba(TABLE), fit.predict_proba(TABLE), 1e-14)
