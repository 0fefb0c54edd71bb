"""Labels and row order mean the same through every interface."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import jaxlogreg as jlr
from jaxlogreg.api.prediction import find_most_probable
from jaxlogreg.inputs import streams
from jaxlogreg.inputs.labels import read_labels
from jaxlogreg.inputs.reading import Data, read_source
from tests.support import T_PARAMS, in_batches, table_t

X, Y = table_t()
FRAME = pd.DataFrame({"x": X[:, 0]})
ORDER = ["control", "case"]
TEXT = np.array(ORDER)[Y].tolist()
ORDERED = {
    "pandas": pd.Series(pd.Categorical(TEXT, ["unused", *ORDER])),
    "categorical": pd.Categorical(TEXT, ORDER),
    "frame": pd.DataFrame({"y": pd.Categorical(TEXT, ORDER)}),
    "polars": pl.Series(TEXT, dtype=pl.Enum(ORDER)),
    "arrow": pa.chunked_array([pa.DictionaryArray.from_arrays(Y, ORDER, ordered=True)]),
}


@pytest.fixture
def memory_map(tmp_path, monkeypatch):
    monkeypatch.setattr(streams, "_LARGE_MAP_BYTES", 0)
    monkeypatch.setattr(streams, "_MAPPED_BATCH_ENTRIES", 6)
    np.save(tmp_path / "X.npy", X)
    return np.load(tmp_path / "X.npy", "r")


@pytest.fixture(params=["memory", "stream", "mapped", "pickled map"])
def fit_labels(request, memory_map):
    """Fits the first rows of table T's X to some labels. Most batches hold one class."""

    def fit(y, **options):
        if request.param == "stream":
            batches = [
                (X[: len(y)][start : start + 7], y[start : start + 7])
                for start in range(0, len(y), 7)
            ]
            return jlr.fit(jlr.Stream(lambda: batches), **options)
        forms = {
            "memory": X,
            "mapped": memory_map,
            "pickled map": pickle.loads(pickle.dumps(memory_map)),
        }
        return jlr.fit(forms[request.param][: len(y)], y, **options)

    return fit


@pytest.mark.parametrize("kind", ORDERED)
def test_a_categorical_y_keeps_its_order(fit_labels, kind):
    fit = fit_labels(ORDERED[kind])
    assert (fit.classes.tolist(), fit.positive) == (ORDER, "case")
    np.testing.assert_allclose(fit.params, T_PARAMS, rtol=1e-6)


@pytest.mark.parametrize("kind", ORDERED)
def test_the_order_survives_a_split(kind):
    assert jlr.fit(*jlr.split(X, ORDERED[kind]).train).positive == "case"


def test_the_order_holds_in_a_formula_and_by_name():
    table = FRAME.assign(y=ORDERED["pandas"])
    for fit in (jlr.fit("y ~ x", table), jlr.fit("C(y) ~ x", table), jlr.fit(table, "y")):
        np.testing.assert_allclose(fit.params, T_PARAMS)
    assert jlr.evaluate(fit, FRAME, TEXT).accuracy == 0.75


def test_the_first_category_is_the_baseline_of_more_classes(fit_labels):
    y = pd.Categorical.from_codes(np.arange(80) % 3, ["low", "mid", "high"])
    fit = fit_labels(y)
    assert fit.classes.tolist() == ["low", "mid", "high"]
    np.testing.assert_allclose(fit.intercept, np.log([1, 13 / 14, 13 / 14]), atol=1e-6)
    np.testing.assert_allclose(
        fit_labels(y, baseline="mid").params, fit.against("mid").params, 0, 1e-6
    )


@pytest.mark.parametrize("labels", [(-0.5, 0.5), (0.25, 2.0), (-100, 100), ("no", "yes")])
def test_two_labels_are_classes(fit_labels, labels):
    fit = fit_labels(np.array(labels, np.int8 if labels[1] == 100 else None)[Y])
    assert fit.classes.tolist() == list(labels)
    np.testing.assert_allclose(fit.params, T_PARAMS, rtol=1e-6)


def test_labels_that_span_their_dtype():
    y = np.array([-100, 0, 100], np.int8)[np.arange(300) % 4 % 3]
    fit = jlr.fit(np.empty((300, 0)), y)
    np.testing.assert_allclose(fit.predict_proba(np.empty((1, 0))), [[0.5, 0.25, 0.25]])


@pytest.mark.parametrize("misspelling", ["Yes", "yes ", "YES.", "ｙｅｓ"])
def test_two_spellings_are_refused(fit_labels, misspelling):
    y = np.array(["no", "yes"], object)[Y]
    y[[3, 45]] = misspelling
    with pytest.raises(ValueError, match="y has both") as raised:
        fit_labels(y)
    assert repr(misspelling) in str(raised.value)
    assert "'yes'" in str(raised.value)
    assert len(fit_labels(pd.Categorical(y), l2=1).classes) == 3


def test_the_error_for_counts_suggests_proportions(fit_labels):
    counts = np.array([1, 2, 4, 4, 7, 9, 9, 12])
    for y in (counts, counts * 1.0, np.column_stack([counts, 12 - counts])):
        with pytest.raises(ValueError, match=r"successes / trials, weights=trials"):
            fit_labels(y)


@pytest.mark.parametrize("name", ["y", "weights", "offset"])
def test_an_index_that_disagrees_is_refused(name):
    descending = FRAME.sort_values("x", ascending=False)
    arguments = {"y": Y[descending.index], name: pd.Series(Y if name == "y" else np.ones(80))}
    batch = descending, arguments["y"], arguments.get("weights"), arguments.get("offset")
    fit = jlr.fit(X, Y)
    calls = [
        lambda: jlr.fit(descending, **arguments),
        lambda: jlr.fit(jlr.Stream(lambda: [batch])),
        lambda: jlr.evaluate(fit, descending, **arguments),
        lambda: jlr.summary(fit, descending, **arguments),
        lambda: jlr.path(descending, **arguments),
        lambda: jlr.tune(descending, **arguments),
        lambda: jlr.bootstrap(descending, **arguments),
    ]
    if name == "y":
        calls.append(lambda: jlr.split(descending, arguments["y"]))
    else:
        table = descending.assign(y=arguments["y"])
        calls.append(lambda: jlr.fit("y ~ x", table, **{name: arguments[name]}))
    if name == "offset":
        calls.append(lambda: fit.predict(descending, offset=arguments[name]))
    for call in calls:
        with pytest.raises(ValueError, match=f"X and {name} have different indexes"):
            call()


def test_vectors_must_agree_with_each_other(memory_map):
    y, reversed_weights = pd.Series(Y), pd.Series(np.arange(80) % 5 + 1.0, np.arange(80)[::-1])
    for form in (X, memory_map):
        with pytest.raises(ValueError, match="y and weights have different indexes"):
            jlr.fit(form, y, weights=reversed_weights)
    for form, first in ((X, "y"), (FRAME, "X")):
        with pytest.raises(ValueError, match=f"{first} and clusters have different indexes"):
            jlr.summary(jlr.fit(form, y), form, y, clusters=reversed_weights)


@pytest.mark.parametrize("index", [np.arange(80) * 2, [f"id{n}" for n in range(80)], [0] * 80])
def test_a_default_index_beside_an_unrelated_one_matches_by_position(index):
    for frame, y in [(FRAME.set_axis(index), pd.Series(Y)), (FRAME, pd.Series(Y, index))]:
        np.testing.assert_allclose(jlr.fit(frame, y).params, T_PARAMS)
    with pytest.raises(ValueError, match="different indexes"):
        jlr.fit(FRAME.set_axis(index), pd.Series(Y, np.arange(80) + 500))


@pytest.mark.parametrize(
    "clusters",
    [
        pd.Series(pd.to_datetime(["2020-01-01", "2020-01-02", "2020-01-03", None] * 20)),
        pd.Series(pd.to_datetime(["2020-01-01", "2020-01-02", "2020-01-03", None] * 20, utc=True)),
        ["a", "b", "c", np.nan] * 20,
        pl.Series(["a", "b", "c", None] * 20),
        pd.array([1, 2, 3, None] * 20),
    ],
)
def test_a_missing_cluster_is_refused(clusters):
    with pytest.raises(ValueError, match=r"clusters has (a missing value|NaN) at row 3"):
        jlr.summary(jlr.fit(X, Y), X, Y, clusters=clusters)


def test_changed_weights_are_detected(tmp_path):
    rows, y, counts = [[0], [0], [1], [1]], [1, 0, 1, 0], np.array([10.0, 30, 30, 10])
    fit = jlr.fit(rows, y, weights=counts, weights_are="counts")
    fit.save(tmp_path / "model.json")
    loaded = jlr.load(tmp_path / "model.json")
    errors = jlr.summary(loaded, rows, y, weights=counts).std_errors
    np.testing.assert_allclose(errors, [0.365148, 0.516398], rtol=2e-6)
    with pytest.raises(ValueError, match="weights"):
        jlr.summary(loaded, rows, y, weights=4 * counts)
    counts *= 4
    with pytest.raises(ValueError, match="weights"):
        jlr.summary(fit, rows, y)


def test_tens_of_thousands_of_classes():
    y = np.tile(np.arange(40_000) + 7, 3)
    target, labels = read_labels(y, len(y))
    for indices in (target, labels.encode(y.astype(float), len(y))):
        np.testing.assert_array_equal(labels.decode(indices), y)
    streamed = read_source(Data(in_batches(np.empty((len(y), 0)), y)))[1].labels
    np.testing.assert_array_equal(streamed.classes, labels.classes)
    logits = np.zeros((33_000, 512), np.float16)
    logits[64 * np.arange(512), np.arange(512)] = 1
    np.testing.assert_array_equal(find_most_probable(logits), 64 * np.arange(512))


@pytest.mark.parametrize(
    ("y", "message"),
    [
        (np.arange(300_003) // 3, "more than 100,000 classes"),
        (np.arange(2000).astype(str), "2,000 different values in 2,000 rows, like an ID"),
        (np.arange(6000) // 3 * 10, "2,000 different numbers in 6,000 rows"),
    ],
)
def test_ids_and_measurements_are_not_classes(y, message):
    with pytest.raises(ValueError, match=message):
        jlr.fit(np.empty((len(y), 0)), y)
