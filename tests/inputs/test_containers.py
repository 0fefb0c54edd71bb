"""The same values give the same answer from every container and dtype."""

import io
import subprocess
import sys
import tracemalloc
from decimal import Decimal

import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import jaxlogreg as jlr
from jaxlogreg.inputs.containers import read_column
from jaxlogreg.inputs.reading import Data, read_table
from tests.support import T_PARAMS, table_t

X, Y = table_t()
# Table T, whose first row is "yes".
T = pd.DataFrame({"x": X[:, 0], "y": np.array(["no", "yes"])[Y]})
T_PROBABILITIES = np.repeat([0.25, 0.75], 40)
CONVERTERS = {
    "pandas": lambda table: table,
    "arrow-backed pandas": lambda table: pa.table(table).to_pandas(types_mapper=pd.ArrowDtype),
    "polars": pl.from_pandas,
    "arrow": pa.table,
}


@pytest.fixture(params=CONVERTERS)
def convert(request):
    return CONVERTERS[request.param]


def assert_fits_table_t(fit, table):
    np.testing.assert_allclose(fit.predict_proba(table)[:, 1], T_PROBABILITIES, rtol=1e-6)


def test_order_of_first_appearance_is_no_order(tmp_path):
    table = pl.from_pandas(T).cast({"y": pl.Categorical})
    table.write_parquet(tmp_path / "t.parquet")
    encoded = pa.table({"x": T.x, "y": pa.array(T.y).dictionary_encode()})
    for form in (
        table,
        table.to_arrow(),
        pq.read_table(tmp_path / "t.parquet"),
        encoded,
        encoded.to_batches()[0],
        encoded.to_pandas(types_mapper=pd.ArrowDtype),
    ):
        np.testing.assert_allclose(jlr.fit(form, "y").params, T_PARAMS)
        np.testing.assert_allclose(jlr.fit(X, form["y"]).params, T_PARAMS)
        assert jlr.fit("x ~ y", form).names == ["(Intercept)", "yyes"]


def test_a_declared_order_survives_arrow_and_parquet(tmp_path):
    declared = T.assign(y=pd.Categorical(T.y, ["yes", "no"]))
    declared.to_parquet(tmp_path / "t.parquet")
    enum = pl.from_pandas(T).cast({"y": pl.Enum(["yes", "no"])})
    for form in (
        declared,
        pa.table(declared),
        pq.read_table(tmp_path / "t.parquet"),
        enum,
        enum.to_arrow(),
    ):
        np.testing.assert_allclose(jlr.fit(form, "y").params, -T_PARAMS)


def test_categories_that_each_chunk_infers_are_sorted():
    text = T.sort_values("y", ascending=False).to_csv(index=False)
    stream = jlr.Stream(
        lambda: pd.read_csv(io.StringIO(text), chunksize=20, dtype={"y": "category"})
    )
    np.testing.assert_allclose(jlr.fit(stream, "y").params, T_PARAMS, rtol=1e-6)
    assert jlr.fit("x ~ y", stream).names == ["(Intercept)", "yyes"]


def test_declared_orders_of_batches_must_agree():
    def make_stream(*orders):
        return jlr.Stream(lambda: [T.assign(y=pd.Categorical(T.y, order)) for order in orders])

    assert jlr.fit(make_stream(["yes", "no"], ["yes", "maybe", "no"]), "y").positive == "no"
    with pytest.raises(
        jlr.StreamError, match=r"batch 1.*column y has the categories.*no single order"
    ):
        jlr.fit(make_stream(["yes", "no"], ["no", "yes"]), "y")


@pytest.mark.parametrize("null", [np.nan, None])
def test_a_null_in_a_numpy_string_array_is_missing(null, tmp_path):
    y = np.array([*T.y, null], np.dtypes.StringDType(na_object=null))
    rows = np.append(X, [[1]], 0)
    with pytest.raises(ValueError, match="y has a missing value at row 80"):
        jlr.fit(rows, y)
    jlr.fit(rows, y, missing="drop").save(tmp_path / "model.json")
    loaded = jlr.load(tmp_path / "model.json")
    np.testing.assert_allclose(loaded.params, T_PARAMS)
    assert loaded.predict([[0], [1]]).tolist() == ["no", "yes"]


def test_a_masked_label_is_missing():
    y = np.ma.array(np.append(Y, 7), mask=np.arange(81) == 80)
    np.testing.assert_allclose(jlr.fit(np.append(X, [[1]], 0), y, missing="drop").params, T_PARAMS)


LARGE_ID_CONTAINERS = {
    "nullable": lambda ids: pd.array(ids, "Int64"),
    "arrow-backed": lambda ids: pd.array(ids, "int64[pyarrow]"),
    "object": lambda ids: pd.Series(ids, dtype=object),
    "list": list,
    "list with NaN": lambda ids: [np.nan if each is None else each for each in ids],
    "Decimal": lambda ids: [each and Decimal(each) for each in ids],
    "polars": pl.Series,
    "polars Int128": lambda ids: pl.Series(ids, dtype=pl.Int128),
    "polars Decimal": lambda ids: pl.Series(ids).cast(pl.Decimal(38, 0)),
    "arrow": pa.array,
    "arrow decimal": lambda ids: pa.array(ids, pa.decimal128(38, 0)),
}


@pytest.mark.parametrize("container", LARGE_ID_CONTAINERS)
def test_large_ids_beside_a_null_stay_distinct(container):
    def make_ids(count):
        return LARGE_ID_CONTAINERS[container]([*(2**60 + row % count for row in range(80)), None])

    table = {"x": np.append(X, np.nan), "y": np.append(Y, 0), "id": make_ids(4)}
    names = jlr.fit("y ~ C(id)", table, missing="drop").names
    assert names[1:] == [f"id{2**60 + index}" for index in (1, 2, 3)]
    is_second = jlr.fit(f"y ~ I(id == {2**60 + 1})", table, missing="drop").decision_function(table)
    assert np.flatnonzero(is_second[:80] == is_second[1]).tolist() == list(range(1, 80, 4))
    fit = jlr.fit("y ~ x", table, missing="drop")
    expected = jlr.summary(fit, table, clusters=np.arange(81) % 39).std_errors
    np.testing.assert_allclose(jlr.summary(fit, table, clusters=make_ids(39)).std_errors, expected)


def test_integers_beyond_64_bits():
    table = pl.DataFrame({"x": pl.Series([2**100 + int(x) for x in T.x], dtype=pl.Int128), "y": Y})
    assert_fits_table_t(jlr.fit("y ~ C(x)", table), table)
    scaled = table.with_columns(x=pl.Series([2**100 * int(x) for x in T.x], dtype=pl.Int128))
    assert_fits_table_t(jlr.fit(scaled, "y"), scaled)


@pytest.mark.parametrize(
    "term",
    [
        "I(dose > 0.3)",
        "I(dose != 0.3)",
        "I(2 * dose > 0.6)",
        "np.isin(dose, [0.7])",
        "C(dose)",
        "I(np.floor(10 * dose) // 7)",
    ],
)
def test_a_float32_column_is_compared_in_float32(term, convert):
    wide = T.assign(dose=np.where(T.x, 0.7, 0.3))
    narrow = convert(wide.astype({"dose": np.float32}))
    fit = jlr.fit(f"y ~ {term}", narrow)
    assert fit.names == jlr.fit(f"y ~ {term}", wide).names
    for table in (narrow, wide):
        assert_fits_table_t(fit, table)


def test_products_of_narrow_columns_are_float64():
    table = {"a": np.float16(300 * T.x), "b": np.float16(300 + 0 * T.x), "y": Y}
    assert_fits_table_t(jlr.fit("y ~ a:b", table), table)


def test_a_column_must_keep_its_type(convert, tmp_path):
    table = T.assign(icd=np.where(T.x, "250", "V58"))
    jlr.fit('y ~ I(icd == "250")', table).save(tmp_path / "model.json")
    fit = jlr.load(tmp_path / "model.json")
    assert fit.schema.encoding.column_types == {"icd": "text"}
    np.testing.assert_allclose(fit.predict_proba({"icd": ["250", "401"]})[:, 1], [0.75, 0.25])
    with pytest.raises(TypeError, match=r"column icd must hold text.*but holds numbers"):
        fit.predict(convert(pd.DataFrame({"icd": [250, 401]})))
    with pytest.raises(TypeError, match=r"column x must hold numbers.*but holds text"):
        jlr.fit("y ~ I(x == 1)", T).predict(convert(pd.DataFrame({"x": ["1", "0"]})))


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ('y ~ I((x == "1") | (x > 0))', "column x, which is not text, with '1'. Remove the quotes"),
        ("I(1 == y) ~ x", "column y, which is text, with 1. Put it in quotes"),
        ("x ~ np.isin(y, ['no', 2])", "column y, which is text, with 2"),
    ],
)
def test_text_is_not_compared_with_a_number(formula, message):
    with pytest.raises(TypeError, match=message):
        jlr.fit(formula, T)


def test_a_category_of_another_type_is_not_taken_for_an_unseen_level():
    fit = jlr.fit("y ~ C(code)", T.assign(code=np.where(T.x, "007", "001")), unseen="baseline")
    with pytest.raises(TypeError, match="column code must hold text"):
        fit.predict({"code": [7]})


@pytest.mark.parametrize("terms", ["np.log(dose)", "C(dose)", "dose:x"])
def test_an_array_cannot_skip_the_formula(terms):
    table = T.assign(dose=1 + 9 * T.x)
    fit = jlr.fit(f"y ~ {terms}", table)
    for call in (
        lambda: fit.predict_proba([[10.0]]),
        lambda: jlr.evaluate(fit, table[["dose"]].to_numpy(), T.y),
        lambda: jlr.stats.predictions(fit, table, at=np.array([[10.0]])),
    ):
        with pytest.raises(TypeError, match=r"X is an array.*Pass a table, or a dict, with dose"):
            call()


def test_an_array_serves_a_formula_of_plain_columns():
    assert_fits_table_t(jlr.fit("y ~ x", T), X)


@pytest.mark.parametrize(
    ("terms", "names"),
    [
        ("b / x", "b bFalse:x bTrue:x"),
        ("b:x", "bFalse:x bTrue:x"),
        ("0 + b + x", "bFalse bTrue x"),
        ("b * x", "b x b:x"),
    ],
)
def test_a_boolean_is_coded_as_a_factor(terms, names, convert):
    table = pd.concat([T.assign(b=False), T.assign(b=True)], ignore_index=True)
    fit = jlr.fit(f"y ~ {terms}", convert(table))
    assert fit.names[1:] == names.split()
    for rows in (convert(table[:80]), table[80:], table[80:].astype({"b": int})):
        assert_fits_table_t(fit, rows)


@pytest.mark.parametrize(
    "term",
    ["I(p & q)", "I(~r)", "I(p | ~q)", "I(p * q)", "I(-r)", "np.where(p & q, 2, 1)", "exp(p)"],
)
def test_logic_and_arithmetic_on_boolean_columns(term, convert):
    table = T.assign(p=T.x == 1, q=True, r=T.x == 0)
    fit = jlr.fit(f"y ~ {term}", convert(table))
    assert_fits_table_t(fit, table.astype({"p": int, "q": float, "r": "boolean"}))


def test_a_function_of_a_comparison_is_float64():
    fit = jlr.fit("y ~ exp(x > 0)", T)
    assert fit.coef[0] == pytest.approx(np.log(9) / (np.e - 1), rel=1e-8)


def test_a_boolean_category_is_predicted_with_nulls(convert):
    fit = jlr.fit("y ~ C(flag)", T.assign(flag=T.x == 1), missing="drop")
    rows = convert(pd.DataFrame({"flag": pd.array([True, None, False])}))
    np.testing.assert_allclose(fit.predict_proba(rows)[:, 1], [0.75, np.nan, 0.25])
    np.testing.assert_allclose(fit.predict_proba({"flag": [1, 0]})[:, 1], [0.75, 0.25])


def test_a_stream_is_evaluated_with_the_fits_weights_column(convert):
    table = T.assign(w=1.5 + np.arange(80) % 7)
    fit = jlr.fit(table, "y", weights="w")
    stream = jlr.Stream(lambda: [(convert(table[:30]),), convert(table[30:])])
    assert jlr.evaluate(fit, stream).log_loss == pytest.approx(fit.cost)
    assert vars(jlr.evaluate(fit, stream)) == pytest.approx(vars(jlr.evaluate(fit, table)))


def test_arrow_backed_floats():
    table = pd.DataFrame({"x": X[:, 0] + 0.5}).astype("double[pyarrow]")
    assert_fits_table_t(jlr.fit(table, Y), table)


def test_arrow_string_views_are_split():
    table = pa.table({"x": T.x, "y": pa.array(list(T.y), pa.string_view())})
    for data in ((table, "y"), (table.select(["x"]), table["y"])):
        train = jlr.split(*data).train
        assert train.X.schema == data[0].schema
        np.testing.assert_allclose(jlr.fit(*train).params, jlr.fit(*jlr.split(T, "y").train).params)


@pytest.mark.parametrize("timezone", [None, "UTC"])
def test_a_date_column_names_clusters_and_groups(timezone, convert):
    days = np.arange(80) % 40
    table = convert(
        T.assign(day=pd.Timestamp("2020-01-01", tz=timezone) + pd.to_timedelta(days, "D"))
    )
    fit = jlr.fit("y ~ x", table)
    errors = [jlr.summary(fit, table, clusters=clusters).std_errors for clusters in ("day", days)]
    np.testing.assert_allclose(*errors)
    tuned = [jlr.tune("y ~ x", table, groups=groups, n_penalties=2) for groups in ("day", days)]
    np.testing.assert_allclose(tuned[0].best.params, tuned[1].best.params)


def test_a_dict_is_a_table():
    table = {"x": list(T.x), "y": T.y.to_numpy(str)}
    np.testing.assert_allclose(jlr.fit(table, "y").params, T_PARAMS)
    assert len(jlr.split(table, "y").test.X["x"]) == 16
    with pytest.raises(ValueError, match="the columns x, y differ in length"):
        jlr.fit(table | {"x": [1, 2]}, "y")


def test_float_frames_and_arrays_are_not_copied():
    array = np.asfortranarray(np.random.default_rng(0).normal(size=(80, 3)))
    for form in (array, pd.DataFrame(array, copy=False), pl.DataFrame(array), {"embedding": array}):
        assert np.shares_memory(read_table(Data(form, Y))[0].block.X.values, array)


def test_arrays_import_no_table_library():
    code = (
        "import sys, jaxlogreg as jlr;"
        "jlr.fit([[0], [0], [1], [1], [1]], ['a', 'b', 'a', 'b', 'b']).predict([[0]]);"
        "print({'pandas', 'polars', 'pyarrow', 'formulaic', 'scipy.interpolate'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def make_list_table(library, matrix, **columns):
    table = pl.DataFrame({"embedding": matrix, **columns})
    return table if library == "polars" else table.to_arrow()


@pytest.mark.parametrize("library", ["polars", "arrow"])
def test_a_fixed_size_list_is_a_column_for_each_entry(library, tmp_path):
    matrix, y = jlr.datasets.independent(200, 3)
    matrix, site = matrix.astype(np.float32), np.array(["a", "b"] * 100)
    table = make_list_table(library, matrix, site=site, y=y)
    expected = jlr.fit(np.column_stack([matrix, site == "b"]), y)
    for fit in (jlr.fit(table, "y"), jlr.fit("y ~ embedding + site", table)):
        assert fit.names[1:] == ["embedding[1]", "embedding[2]", "embedding[3]", "siteb"]
        np.testing.assert_allclose(fit.params, expected.params, rtol=1e-6)
        fit.save(tmp_path / "model.json")
        loaded = jlr.load(tmp_path / "model.json")
        np.testing.assert_allclose(loaded.predict_proba(table[5:9]), fit.predict_proba(table)[5:9])
        with pytest.raises(ValueError, match="column embedding has 2 values a row, but had 3"):
            loaded.predict(make_list_table(library, matrix[:, :2], site=site))
    design = read_table(Data(make_list_table(library, matrix), y))[0].block.X.values
    assert np.shares_memory(design, matrix)


@pytest.mark.parametrize("library", ["polars", "arrow"])
def test_a_null_list_or_entry_is_missing(library):
    rows = [*([x, (index % 5) ** 2] for index, x in enumerate(T.x)), None, [1.0, None]]
    table = make_list_table(library, pl.Series(rows, dtype=pl.Array(pl.Float64, 2)), y=[*Y, 0, 1])
    with pytest.raises(ValueError, match=r"missing values in column embedding \(2\)"):
        jlr.fit(table, "y")
    expected = jlr.fit(np.array(rows[:80]), Y).params
    np.testing.assert_allclose(jlr.fit(table, "y", missing="drop").params, expected, atol=1e-9)


@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16])
def test_half_precision_is_never_copied_whole_to_float64(dtype):
    matrix, y = jlr.datasets.independent(300_000, 40)
    matrix = matrix.astype(dtype)
    expected = jlr.fit(matrix.astype(np.float64), y)
    tracemalloc.start()
    fit = jlr.fit(matrix, y)
    probabilities = fit.predict_proba(matrix)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 8 * matrix.size
    assert fit.cost == pytest.approx(expected.cost, rel=1e-8)
    np.testing.assert_allclose(probabilities[:50], fit.predict_proba(matrix[:50].astype(float)))
    assert jlr.fit(jnp.asarray(matrix[:500]), y[:500], l1=0.01).converged


def test_without_an_intercept_the_first_category_keeps_every_level(convert):
    table = convert(T.assign(x=np.where(T.x, "b", "a"), g=["u", "v"] * 40))
    plain, formula = (
        read_table(data)[1]
        for data in (Data(table, "y", intercept=False), Data("y ~ x + g - 1", table))
    )
    assert plain.names == formula.names == ["(Intercept)", "xa", "xb", "gv"]


@pytest.mark.parametrize("level_count", [2, 4, 5, 300])
def test_a_rare_string_that_the_sample_misses_is_a_level(level_count):
    strings = np.array([f"level {index}" for index in range(level_count)])[
        np.arange(5000) % level_count
    ]
    for rare in (strings[1], "a", "z"):
        strings[1] = rare
        assert read_column("g", strings).to_array().tolist() == strings.tolist()


def test_a_text_column_without_an_intercept_fits_and_is_saved(tmp_path):
    table = T.assign(x=np.where(T.x, "b", "a"))
    jlr.fit(table, "y", intercept=False).save(tmp_path / "model.json")
    assert_fits_table_t(jlr.load(tmp_path / "model.json"), table)
    assert_fits_table_t(jlr.fit(jlr.Stream(lambda: [table]), "y", intercept=False), table)
    assert jlr.tune(table, "y", intercept=False, n_penalties=2).best.names[1:] == ["xa", "xb"]
