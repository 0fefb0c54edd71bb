import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from matplotlib.figure import Figure
from scipy import sparse

import jaxlogreg as jlr
from jaxlogreg.inputs import streams

RNG = np.random.default_rng(0)
COMPLETE = pd.DataFrame(
    {
        "x": RNG.normal(size=200),
        "town": RNG.choice(["Rome", "Oslo", "Bern"], 200),
        "flag": pd.array(RNG.random(200) < 0.5, "boolean"),
        "y": RNG.choice(["no", "yes"], 200),
        "w": RNG.uniform(1, 2, 200),
        "o": RNG.normal(size=200),
    }
)
MISSING_ROWS = {"x": [0, 1, 50], "town": [1, 2], "flag": [70], "y": [90], "w": [110], "o": [199]}
TABLE = COMPLETE.mask(
    pd.DataFrame({name: COMPLETE.index.isin(rows) for name, rows in MISSING_ROWS.items()})
)
KEPT, NAMED = TABLE.dropna(), {"weights": "w", "offset": "o"}
FORMULA = "y ~ x + town + flag"
LIBRARIES = {"pandas": lambda table: table, "polars": pl.from_pandas, "arrow": pa.table}


@pytest.fixture(params=LIBRARIES)
def frame(request):
    return LIBRARIES[request.param]


def make_stream(frame, *named, table=TABLE):
    """No row of the first is complete."""
    parts = table[:3], table[3:100], table[100:]
    return jlr.Stream(lambda: [(frame(part), *named) for part in parts])


def test_the_default_is_an_error(frame):
    with pytest.raises(ValueError, match=r"columns x \(3\), town \(2\), flag \(1\).*\"drop\""):
        jlr.fit(FORMULA, frame(TABLE.assign(y=COMPLETE.y)))
    with pytest.raises(ValueError, match=r"missing values in column y \(1\)"):
        jlr.fit("y ~ 1", frame(TABLE))
    with pytest.raises(ValueError, match='missing must be "error" or "drop", not \'omit\''):
        jlr.fit(FORMULA, frame(TABLE), missing="omit")


def test_every_interface_drops_the_same_rows(frame):
    table, expected = frame(TABLE), jlr.fit(KEPT, "y", **NAMED)
    features = frame(TABLE[["x", "town", "flag"]])
    fits = [
        jlr.fit(table, "y", missing="drop", **NAMED),
        jlr.fit(FORMULA, frame(TABLE.assign(unused=np.nan)), missing="drop", **NAMED),
        jlr.fit(features, table["y"], weights=table["w"], offset=table["o"], missing="drop"),
        jlr.fit(make_stream(frame, "y", "w", "o"), missing="drop"),
    ]
    for fit in fits:
        assert fit.names == expected.names == ["(Intercept)", "x", "townOslo", "townRome", "flag"]
        np.testing.assert_allclose(fit.params, expected.params, atol=1e-6)
        assert (fit.training.row_stats.n_rows, fit.training.row_stats.n_dropped) == (192, 8)
    assert len({fit.training.row_stats.dropped_checksum for fit in fits}) == 1


def test_later_calls_drop_the_same_rows(frame, tmp_path):
    fit = jlr.fit(FORMULA, frame(TABLE), missing="drop", **NAMED)
    fit.save(tmp_path / "model.json")
    expected = jlr.summary(jlr.fit(FORMULA, KEPT, **NAMED), KEPT).std_errors
    for model in (fit, jlr.load(tmp_path / "model.json")):
        np.testing.assert_allclose(jlr.summary(model, frame(TABLE)).std_errors, expected, 1e-6)


def test_a_loaded_model_of_a_stream_reads_that_stream(tmp_path):
    stream = make_stream(pl.from_pandas, "y", "w", "o")
    (fit := jlr.fit(stream, missing="drop")).save(tmp_path / "model.json")
    errors = [jlr.summary(m, stream).std_errors for m in (fit, jlr.load(tmp_path / "model.json"))]
    np.testing.assert_allclose(*errors)


@pytest.mark.parametrize("form", ["array", "sparse", "mapped"])
def test_arrays(form, tmp_path, monkeypatch):
    X = TABLE[["x", "w"]].to_numpy()
    if form == "mapped":
        monkeypatch.setattr(streams, "_LARGE_MAP_BYTES", 0)
        monkeypatch.setattr(streams, "_MAPPED_BATCH_ENTRIES", 100)
        np.save(tmp_path / "X.npy", X)
        X = np.load(tmp_path / "X.npy", "r")
    X, kept = sparse.csr_array(X) if form == "sparse" else X, TABLE.dropna(subset=["x", "w", "y"])
    fit = jlr.fit(X, TABLE.y.tolist(), missing="drop")
    np.testing.assert_allclose(fit.params, jlr.fit(kept[["x", "w"]], kept.y).params, atol=1e-6)
    assert np.flatnonzero(np.isnan(fit.decision_function(X))).tolist() == [0, 1, 50, 110]
    assert fit.predict(X[:0]).shape == (0,)


def test_predictions_keep_their_row_indices(frame):
    fit, incomplete_rows = jlr.fit(FORMULA, TABLE, missing="drop", **NAMED), [0, 1, 2, 50, 70, 199]
    expected = fit.predict_proba(COMPLETE)
    expected[incomplete_rows] = np.nan
    for rows in (frame(TABLE), make_stream(frame)):
        np.testing.assert_allclose(fit.predict_proba(rows), expected)
        assert np.flatnonzero(pd.isna(fit.predict(rows))).tolist() == incomplete_rows


def test_levels_and_transforms_learn_from_the_rows_that_are_kept():
    table = TABLE.assign(town=TABLE.town.mask(TABLE.x.isna(), "Riga"))
    kept = table.dropna(subset=["x", "town", "y"])
    fits = [jlr.fit("y ~ town + scale(x)", rows, missing="drop") for rows in (table, kept)]
    np.testing.assert_array_equal(fits[0].params, fits[1].params)


@pytest.mark.parametrize(
    ("column", "value", "message"),
    [
        ("x", np.inf, "X has infinity at row 150, column x"),
        ("x", -9, r"np.log\(x \+ 5\) has NaN at row 150"),
        ("w", -1, "weights must not be negative, but row 150"),
        ("o", np.inf, "offset has infinity at row 150"),
    ],
)
def test_errors_count_the_dropped_rows_too(column, value, message):
    table = TABLE.copy()
    table.loc[150, column] = value
    with pytest.raises(ValueError, match=message):
        jlr.fit("y ~ x" if value == np.inf else "y ~ np.log(x + 5)", table, missing="drop", **NAMED)


@pytest.mark.parametrize("is_stream", [False, True])
def test_separated_rows_are_indices_in_the_input_table(is_stream):
    table = TABLE[["x", "town", "y"]].copy()
    table.loc[[60, 180], ["town", "y"]] = "Riga", "yes"
    data = (make_stream(pl.from_pandas, "y", table=table),) if is_stream else (table, "y")
    with pytest.raises(jlr.SeparationError, match="townRiga") as raised:
        jlr.fit(*data, missing="drop")
    assert raised.value.rows.tolist() == [60, 180]


def test_dropping_every_row_is_an_error():
    table = TABLE.assign(x=np.nan)
    for data in [(FORMULA, table), (make_stream(pl.from_pandas, "y", table=table),)]:
        with pytest.raises(ValueError, match="every row has a missing value"):
            jlr.fit(*data, missing="drop")


def test_a_null_among_an_arrow_dictionarys_values_is_missing():
    town = pa.array(["Rome", None, "Oslo", "Oslo"] * 50).dictionary_encode(null_encoding="encode")
    with pytest.raises(ValueError, match=r"missing values in column town \(50\)"):
        jlr.fit(pa.table({"town": town}), COMPLETE.y)


def test_the_error_counts_every_column(frame):
    expected = r"columns x \(3\), town \(2\), flag \(1\), y \(1\), w \(1\), o \(1\)"
    for data in ((FORMULA, frame(TABLE)), (frame(TABLE), "y")):
        with pytest.raises(ValueError, match=expected):
            jlr.fit(*data, **NAMED)
    with pytest.raises(ValueError, match=r"columns x \(3\), y \(1\)"):
        jlr.fit(frame(TABLE[["x"]]), frame(TABLE)["y"])
    with pytest.raises(ValueError, match=r"columns x1 \(3\), y \(1\), weights \(1\)"):
        jlr.fit(np.column_stack([COMPLETE.o, TABLE.x]), TABLE.y, weights=TABLE.w)


GROUPED = pd.DataFrame({"x": np.arange(5), "k": [1, 3, 0, 6, 8], "n": [10, 10, 0, 10, 10]})


@pytest.mark.parametrize("missing", ["error", "drop"])
def test_a_row_of_weight_zero_needs_no_y(frame, missing):
    proportions, null_count = (
        GROUPED.k / GROUPED.n,
        GROUPED.assign(k=GROUPED.k.mask(GROUPED.n == 0)),
    )
    stream = jlr.Stream(lambda: [frame(GROUPED[row : row + 1]) for row in range(5)])
    for data, weights in [
        (("I(k / n) ~ x", frame(GROUPED)), "n"),
        (("I(k / n) ~ x", frame(null_count)), "n"),
        (("I(k / n) ~ x", stream), "n"),
        ((GROUPED[["x"]].to_numpy(), proportions), GROUPED.n),
    ]:
        fit = jlr.fit(*data, weights=weights, missing=missing)
        np.testing.assert_allclose(fit.params, [-1.902577, 0.808774], atol=1e-6)
        rows = data[1:] if isinstance(data[0], str) else data
        expected = jlr.summary(
            jlr.fit("I(k / n) ~ x", GROUPED.drop(2), weights="n"), GROUPED.drop(2)
        )
        np.testing.assert_allclose(jlr.summary(fit, *rows).std_errors, expected.std_errors, 1e-6)


def test_a_null_label_is_excused_only_by_weight_zero():
    weights = COMPLETE.w.mask(TABLE.y.isna(), 0)
    fit, expected = (jlr.fit(COMPLETE[["x"]], y, weights=weights) for y in (TABLE.y, COMPLETE.y))
    np.testing.assert_allclose(fit.params, expected.params)
    with pytest.raises(ValueError, match="y has a missing value at row 90"):
        jlr.fit(COMPLETE[["x"]], TABLE.y, weights=weights.shift(1, fill_value=1))
    with pytest.raises(ValueError, match=r"I\(k / n\) has infinity at row 2"):
        jlr.fit("I(k / n) ~ x", GROUPED.assign(k=1), weights="n")
    with pytest.raises(ValueError, match=r"I\(k / n\) has NaN at row 2"):
        jlr.fit("I(k / n) ~ x", GROUPED, weights=[0, 1, 1, 1, 1])


def test_a_plot_omits_a_row_without_y():
    fit = jlr.fit("I(k / n) ~ x", GROUPED, weights="n")
    axes = jlr.plot.probability_curve(fit, GROUPED, ax=Figure().subplots(), band=False)
    assert axes.collections[0].get_offsets()[:, 0].tolist() == [0, 1, 3, 4]
