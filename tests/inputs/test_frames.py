import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import jaxlogreg as jlr
from jaxlogreg.inputs import encoding, levels
from tests.support import reference, shared_file

LIBRARIES = {"pandas": pd.DataFrame, "polars": pl.DataFrame, "arrow": pa.table}
X, y = jlr.datasets.independent(90, 2)
TOWNS = ["Rome", "Oslo", "Bern"] * 30
COLUMNS = {"size": X[:, 0], "town": TOWNS, "flag": X[:, 1] > 0, "count": np.arange(90) % 4}


@pytest.fixture(params=LIBRARIES)
def frame(request):
    return lambda **changes: LIBRARIES[request.param](
        {name: values for name, values in (COLUMNS | changes).items() if values is not None}
    )


def test_titanic():
    case = reference("titanic")[0]
    table = pd.read_csv(shared_file("titanic.csv"), dtype={"Pclass": "category"})
    with pytest.raises(ValueError, match=r"missing values in columns Age \(177\), Embarked \(2\)"):
        jlr.fit(table[case["features"]], table.Survived)
    data = table.dropna()[case["features"]], table.dropna().Survived
    fit = jlr.fit(*data)
    assert fit.names == case["names"]
    np.testing.assert_allclose(jlr.summary(fit, *data).std_errors, case["std_errors"], rtol=1e-6)


def test_dummies_and_matching_by_name(frame):
    fit = jlr.fit(frame(), y)
    assert fit.names == ["(Intercept)", "size", "townOslo", "townRome", "flag", "count"]
    dummies = np.equal.outer(TOWNS, ["Oslo", "Rome"])
    matrix = np.column_stack([X[:, 0], dummies, COLUMNS["flag"], COLUMNS["count"]])
    np.testing.assert_allclose(fit.params, jlr.fit(matrix, y).params)
    shuffled = pl.DataFrame({"other": TOWNS, **dict(reversed(COLUMNS.items()))})
    np.testing.assert_allclose(fit.predict_proba(shuffled[:1]), fit.predict_proba(matrix[:1]))
    train, _, test = jlr.split(frame(), y)
    assert jlr.evaluate(jlr.tune(*train, n_penalties=2).best, *test).n == 18
    assert "townOslo" in str(jlr.summary(fit, frame(), y))


@pytest.mark.parametrize(
    "table",
    [
        pd.DataFrame({"town": pd.Categorical(TOWNS, ["Nowhere", "Oslo", "Rome", "Bern"])}),
        pl.DataFrame(
            {"town": pl.Series(TOWNS, dtype=pl.Enum(["Oslo", "Nowhere", "Rome", "Bern"]))}
        ),
        pa.table(
            {
                "town": pa.DictionaryArray.from_arrays(
                    [1, 0, 2] * 30, ["Oslo", "Rome", "Bern"], ordered=True
                )
            }
        ),
        pa.table(
            {
                "town": pa.DictionaryArray.from_arrays(
                    [1, 0, 2] * 30, ["Oslo", "Rome", "Bern"], ordered=True
                )
            }
        ).to_pandas(types_mapper=pd.ArrowDtype),
    ],
)
def test_the_declared_order_of_levels(table):
    fit, plain = jlr.fit(table, y), pd.DataFrame({"town": TOWNS})
    assert fit.names[1:] == ["townRome", "townBern"]
    np.testing.assert_allclose(fit.predict_proba(table), jlr.fit(plain, y).predict_proba(table))


def test_a_stream_of_frames_merges_its_levels():
    table = pd.DataFrame(COLUMNS | {"y": y}).sort_values("town", ascending=False)
    batches = [(part.drop(columns="y"), part.y) for _, part in table.groupby("town", sort=False)]
    fit, in_memory = jlr.fit(jlr.Stream(lambda: batches)), jlr.fit(pd.DataFrame(COLUMNS), y)
    assert fit.names == in_memory.names
    np.testing.assert_allclose(fit.params, in_memory.params, atol=1e-6)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"size": None}, "X lacks column size"),
        ({"town": ["Riga"] * 90}, "column town has the level 'Riga'"),
        ({"town": [None, *TOWNS[1:]]}, r"missing values in column town \(1\)"),
        ({"size": np.full(90, np.inf)}, "infinity at row 0, column size"),
        ({"size": TOWNS}, "column size must hold numbers"),
    ],
)
def test_prediction_errors(frame, changes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jlr.fit(frame(), y).predict(frame(**changes))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"size": ["?", *map(str, range(89))]}, "column size holds numbers, but also '\\?'"),
        ({"size": [f"${n % 30}.50" for n in range(90)]}, "holds numbers, written as text"),
        ({"town": [f"id{n}" for n in range(90)]}, "column town has 90 different values"),
        (
            {"size": np.arange(90).astype("datetime64[ms]")},
            "column size holds (?i:datetime|timestamp)",
        ),
        ({"size": [[1, 2]] * 90}, "column size holds .*; convert it to numbers or text"),
        ({"town": ["rome", *TOWNS[1:]]}, "column town has both 'Rome' and 'rome'"),
        ({"town": y.astype(float)}, "separation: column town"),
        (
            {"town": None, "flag": None, "count": np.where(np.arange(90) < 7, np.nan, 1)},
            r"missing values in column count \(7\)",
        ),
    ],
)
def test_fitting_errors(frame, changes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jlr.fit(frame(**changes), y)


def test_the_limit_on_levels(monkeypatch):
    for module in (levels, encoding):
        monkeypatch.setattr(module, "MAX_LEVELS", 20)
    table = pd.DataFrame({"a": np.arange(90) % 7, "b": np.arange(90) % 5, "y": y})
    with pytest.raises(ValueError, match="column a has more than 20 different values"):
        jlr.fit(pd.DataFrame({"a": pd.Categorical(np.arange(90) % 21)}), y)
    with pytest.raises(ValueError, match="a:b has more than 20 columns"):
        jlr.fit("y ~ C(a) * C(b)", table)


@pytest.mark.parametrize("interface", ["frame", "formula", "stream"])
def test_a_hundred_thousand_levels_stay_codes(interface):
    """Each level has three rows, of which one or two are ones. Its dummies would take 240 GB."""
    firm, repeat_index = np.tile(np.arange(100_000), 3), np.repeat(np.arange(3), 100_000)
    table = pd.DataFrame({"firm": pd.Categorical(firm), "y": repeat_index <= firm % 2})
    stream = jlr.Stream(lambda: [(table[:120_000], "y"), (table[120_000:], "y")])
    data = {"frame": (table, "y"), "formula": ("y ~ C(firm)", table.assign(firm=firm))}
    fit = jlr.fit(*data.get(interface, [stream]))
    assert fit.gap <= 1e-8
    assert fit.names[-1] == "firm99999"
    tracemalloc.start()
    predicted = fit.predict_proba(stream if interface == "stream" else table)[:, 1]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 200 * len(table)
    np.testing.assert_allclose(predicted, (1 + firm % 2) / 3, atol=1e-3)
    np.testing.assert_array_equal(fit.predict_proba(table[6:8])[:, 1], predicted[6:8])


def test_polars_categories_that_columns_share():
    shared = pl.DataFrame({"other": ["x", "y"] * 45, "town": TOWNS}).cast(pl.Categorical)
    fit, plain = jlr.fit(shared, y), jlr.fit(shared.cast(pl.String), y)
    assert fit.names == plain.names == ["(Intercept)", "othery", "townOslo", "townRome"]
    np.testing.assert_array_equal(fit.predict_proba(shared[5:7]), plain.predict_proba(shared[5:7]))
    assert fit.predict(shared[:0]).shape == (0,)


def test_arrow_chunks_with_their_own_dictionaries():
    chunks = [pa.array(part).dictionary_encode() for part in (TOWNS[:4], TOWNS[4:])]
    table, plain = pa.table({"town": pa.chunked_array(chunks)}), pa.table({"town": TOWNS})
    np.testing.assert_allclose(
        jlr.fit(table, y).predict_proba(plain), jlr.fit(plain, y).predict_proba(table), rtol=1e-6
    )


def test_names_that_differ_only_in_type():
    duplicated = pd.DataFrame(X, columns=[1, "1"])
    for call in (lambda: jlr.fit(duplicated, y), lambda: jlr.fit(X, y).predict(duplicated)):
        with pytest.raises(ValueError, match="columns named 1 and '1'"):
            call()
    with pytest.raises(ValueError, match="levels that differ only in type"):
        jlr.fit(pd.DataFrame({"a": [1, "1", "b"] * 30}), y)
    numbered = pd.DataFrame(X, columns=[1, 0])
    fit = jlr.fit(numbered, y)
    np.testing.assert_allclose(fit.predict_proba(numbered[[0, 1]]), fit.predict_proba(X))


def test_a_name_stands_for_a_column(frame):
    vectors = {"weights": 1.5 + np.arange(90) % 2, "offset": np.cos(np.arange(90))}
    table, expected = frame(y=y, **vectors), jlr.fit(frame(), y, **vectors)
    stream = jlr.Stream(lambda: [(part, "y", *vectors) for part in (table[:40], table[40:])])
    for fit in (jlr.fit(table, "y", weights="weights", offset="offset"), jlr.fit(stream)):
        assert fit.names == expected.names
        np.testing.assert_allclose(
            fit.predict_proba(table), expected.predict_proba(table, offset="offset"), rtol=1e-6
        )
    with pytest.raises(ValueError, match="X lacks column w, which weights= needs"):
        jlr.fit(table, "y", weights="w")
    with pytest.raises(TypeError, match="weights must hold numbers, but has 'Rome' at row 0"):
        jlr.fit(table, "y", weights="town")
    with pytest.raises(TypeError, match="y='y' names a column, but X is not a data frame"):
        jlr.fit(X, "y")


def test_pandas_indexes_sparse_dummies_and_constant_text():
    table = pd.DataFrame(COLUMNS, np.argsort(y))
    expected = jlr.fit(table, y)
    assert jlr.fit(pa.table(table), y).names == expected.names
    dummies = pd.get_dummies(table, sparse=True, drop_first=True)
    assert jlr.fit(dummies, y).cost == pytest.approx(expected.cost)
    with pytest.warns(jlr.CollinearityWarning, match="column townRome"):
        jlr.fit(table.assign(town="Rome"), y)
