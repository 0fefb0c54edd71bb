"""The same data gives the same names, predictions and statistics, however it is presented.

JAXLOGREG_EQUIVALENCE_EXAMPLES sets the number of examples for each presentation.
"""

import contextlib
import io
import json
import os
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import jaxlogreg as jlr
from jaxlogreg.cli import main

EXAMPLE_COUNT = int(os.environ.get("JAXLOGREG_EQUIVALENCE_EXAMPLES", "4"))
TOLERANCE = {"rtol": 2e-5, "atol": 2e-6}
pytestmark = pytest.mark.filterwarnings("ignore::jaxlogreg.CollinearityWarning")
FEATURES = ["x", "dose", "k", "g", "b"]
# A formula takes at most one term from each list, so that only an empty cell lowers its rank.
TERM_CHOICES = [
    ["x", "center(x)", "scale(x)", "poly(x, 2)", "bs(x, df=4)", "ns(x, df=3)", "b:x", "x + g:x"],
    ["dose", "np.log(dose)", "I(dose > 0.5)", "I(dose**2)", "I(b & (dose >= 0.5))"],
    ["k", "C(k)", "C(k, Treatment(10))", "I(k**3 / 1000)", "np.isin(k, [2, 30])"],
    ["g", "g * b", "b", "b / g", "C(g)", "I(g == 'Rome')", "I(~b)", "C(b)"],
]
LABEL_CHOICES = [["no", "yes"], [0, 1], [False, True], [-1, 1], ["high", "low", "mid"], [1, 2, 10]]


class Case(NamedTuple):
    """A NumPy-backed pandas table, and a model of it. Without a formula, each feature is a term."""

    table: pd.DataFrame
    formula: str | None
    options: dict
    seed: int


@st.composite
def draw_cases(draw, weight_types=(None, "counts", "sampling")):
    seed, row_count = draw(st.integers(0, 10**6)), draw(st.integers(150, 240))
    rng, labels = np.random.default_rng(seed), draw(st.sampled_from(LABEL_CHOICES))
    # Every number is exact in float32, so that narrow dtypes hold the same data.
    table = pd.DataFrame(
        {
            "x": np.rint(64 * rng.normal(size=row_count)) / 64,
            "dose": rng.integers(1, 9, row_count) / 8,
            "k": rng.choice([30, 2, 10], row_count),
            "g": rng.choice(["Rome", "Århus", "bern"], row_count),
            "b": rng.random(row_count) < 0.5,
            "y": rng.choice(labels, row_count),
        }
    )
    if draw(st.sampled_from([False, False, True])):
        # An empty cell aliases a column of an interaction, and makes some effects inestimable.
        table["b"] &= table.g != "bern"
    options = draw(st.sampled_from([{}, {}, {"l2": 0.03}])).copy()
    if weights_are := draw(st.sampled_from(weight_types)):
        table["w"] = rng.integers(0, 5, row_count)
        options |= {"weights": "w", "weights_are": weights_are}
    if len(labels) == 2 and draw(st.booleans()):
        table["o"], options["offset"] = rng.integers(-4, 5, row_count) / 8, "o"
    if incomplete_columns := draw(st.sets(st.sampled_from(list(table)), max_size=3)):
        options["missing"] = "drop"
        for name in sorted(incomplete_columns):
            column = table[name] if table[name].dtype.kind in "fO" else table[name].astype(object)
            table[name] = column.mask(rng.random(row_count) < 0.04)
    terms = [draw(st.sampled_from([*choices, None])) for choices in TERM_CHOICES]
    right_side = " + ".join([draw(st.sampled_from("1110")), *filter(None, terms)])
    has_formula = any(terms) and draw(st.sampled_from([True, True, True, False]))
    return Case(table, f"y ~ {right_side}" if has_formula else None, options, seed)


def fit_case(case, table, **changes):
    data = (case.formula, table) if case.formula else (table, "y")
    return jlr.fit(*data, tol=1e-13, **case.options | changes)


def fit_reference(case):
    """Discard the few cases that have no finite answer."""
    try:
        return fit_case(case, case.table)
    except jlr.SeparationError:
        return assume(False)


def compute_statistics(fit, table):
    report = jlr.evaluate(fit, table)
    statistics = {"params": fit.params, "log_loss": report.log_loss, "accuracy": report.accuracy}
    if not fit.is_penalised:
        summary = jlr.summary(fit, table)
        statistics |= {"std_errors": summary.std_errors, "p_values": summary.p_values}
    return statistics


def compute_effects(fit, table):
    """Return the statistics that need the table in memory, and do not depend on the coding."""
    if fit.is_penalised:
        return {}
    columns, statistics = fit.schema.encoding.columns, {}
    if "g" in columns:
        margins = jlr.stats.margins(fit, table, at={"g": ["bern", "Rome"]}).to_frame()
        statistics["margins"] = margins.sort_values("estimate")[["estimate", "std_error"]]
    if numeric_columns := [name for name in ("x", "b") if name in columns]:
        effects = jlr.stats.marginal_effects(fit, table, which=numeric_columns).to_frame()
        statistics["effects"] = effects.sort_values("estimate")[["estimate", "std_error"]]
    if fit.weights_are != "sampling" and fit.has_intercept:
        statistics["term_tests"] = jlr.stats.term_tests(fit, table).statistic
    return statistics


def assert_all_close(actual, expected):
    assert actual.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(actual[name], expected[name], err_msg=name, **TOLERANCE)


def assert_same_model(fit, expected, table):
    assert (fit.names, fit.classes.tolist()) == (expected.names, expected.classes.tolist())
    np.testing.assert_allclose(fit.predict_proba(table), expected.predict_proba(table), **TOLERANCE)


def to_arrow(table):
    return pa.Table.from_pandas(table, preserve_index=False).replace_schema_metadata()


def to_polars(table):
    return pl.from_arrow(to_arrow(table))


def to_numpy_strings(table, dtype):
    """A dict of NumPy arrays. Fixed-width strings have no null, so a column with one is objects."""
    columns = {name: column.to_numpy() for name, column in table.items()}
    for name, column in table.items():
        if column.dtype == "str" and (dtype is not str or column.notna().all()):
            columns[name] = columns[name].astype(dtype)
    return columns


def to_narrow(table):
    selectors = {pl.Float64: pl.Float32, pl.Int64: pl.Int8}
    return to_polars(table).cast(selectors)


def to_string_views(table):
    arrow = to_arrow(table)
    fields = [
        (f.name, pa.string_view() if "string" in str(f.type) else f.type) for f in arrow.schema
    ]
    return arrow.cast(pa.schema(fields))


def to_chunked_dictionaries(table):
    """Each chunk has its own dictionary, in order of first appearance."""
    arrow = to_arrow(table)
    columns = {
        name: pa.chunked_array(
            [part.combine_chunks().dictionary_encode() for part in (c[:2], c[2:])]
        )
        if "string" in str(c.type)
        else pa.chunked_array([*c[:7].chunks, *c[7:].chunks])
        for name, c in zip(arrow.column_names, arrow.columns, strict=True)
    }
    return pa.table(columns)


def to_categories(table):
    return table.astype({name: "category" for name in table if table[name].dtype == "str"})


CONTAINERS = {
    "pandas nullable": lambda table: table.convert_dtypes(),
    "pandas arrow": lambda table: to_arrow(table).to_pandas(types_mapper=pd.ArrowDtype),
    "pandas object": lambda table: table.astype(object),
    "pandas category": to_categories,
    "pandas narrow": lambda table: to_narrow(table).to_pandas(),
    "polars": to_polars,
    "polars categorical": lambda table: to_polars(table).cast({pl.String: pl.Categorical}),
    "polars narrow": to_narrow,
    "polars wide": lambda table: to_polars(table).cast({pl.Int64: pl.Int128}),
    "arrow": to_arrow,
    "arrow record batch": lambda table: to_arrow(table).combine_chunks().to_batches()[0],
    "arrow string view": to_string_views,
    "arrow dictionary": to_chunked_dictionaries,
    "numpy fixed-width strings": lambda table: to_numpy_strings(table, str),
    "numpy StringDType": lambda table: to_numpy_strings(
        table, np.dtypes.StringDType(na_object=np.nan)
    ),
    "dict of lists": lambda table: to_arrow(table).to_pydict(),
}


@pytest.mark.parametrize("container", CONTAINERS)
@settings(max_examples=EXAMPLE_COUNT)
@given(case=draw_cases())
def test_containers_and_dtypes(container, case):
    expected, table = fit_reference(case), CONTAINERS[container](case.table)
    fit = fit_case(case, table)
    assert_same_model(fit, expected, case.table)
    assert_same_model(expected, fit, table)
    for compute in (compute_statistics, compute_effects):
        assert_all_close(compute(fit, table), compute(expected, case.table))


@settings(max_examples=EXAMPLE_COUNT)
@given(draw_cases())
def test_every_container_reports_the_same_missing_values(case):
    outcomes = set()
    for convert in CONTAINERS.values():
        try:
            outcomes.add(tuple(fit_case(case, convert(case.table), missing="error", l2=1).names))
        except ValueError as error:
            outcomes.add(str(error))
    (outcome,) = outcomes
    assert isinstance(outcome, tuple) or "missing values in column" in outcome


@pytest.mark.parametrize("container", ["pandas nullable", "polars narrow", "arrow dictionary"])
@settings(max_examples=EXAMPLE_COUNT)
@given(case=draw_cases())
def test_series_in_place_of_column_names(container, case):
    case = case._replace(formula=None)
    expected, table = fit_reference(case), CONTAINERS[container](case.table)
    series = {role: table[name] for role, name in expected.schema.named}
    fit = jlr.fit(case.table[FEATURES], tol=1e-13, **case.options | series)
    assert (fit.names, fit.classes.tolist()) == (expected.names, expected.classes.tolist())
    np.testing.assert_allclose(fit.params, expected.params, **TOLERANCE)


@settings(max_examples=EXAMPLE_COUNT)
@given(draw_cases())
def test_shuffled_rows(case):
    expected, table = fit_reference(case), case.table.sample(frac=1, random_state=case.seed)
    fit = fit_case(case, table)
    assert_same_model(fit, expected, case.table)
    for compute in (compute_statistics, compute_effects):
        assert_all_close(compute(fit, table), compute(expected, case.table))


@pytest.mark.parametrize("container", ["pandas category", "polars categorical", "dict of lists"])
@settings(max_examples=EXAMPLE_COUNT)
@given(
    case=draw_cases(),
    boundaries=st.lists(st.integers(0, 150), max_size=5),
    sort_key=st.sampled_from([*FEATURES, "y"]),
)
def test_any_chunking_as_a_stream(container, case, boundaries, sort_key):
    expected = fit_reference(case)
    rows = case.table.sort_values(sort_key, ascending=False, na_position="first")
    chunks = np.split(np.arange(len(rows)), sorted(boundaries))
    batches = [CONTAINERS[container](rows.iloc[chunk]) for chunk in chunks]
    fit = fit_case(case, stream := jlr.Stream(lambda: batches))
    assert_same_model(fit, expected, case.table)
    assert_same_model(expected, fit, stream)
    assert_all_close(compute_statistics(fit, stream), compute_statistics(expected, case.table))


@settings(max_examples=EXAMPLE_COUNT)
@given(draw_cases())
def test_saved_and_loaded(case):
    expected = fit_reference(case)
    with tempfile.TemporaryDirectory() as directory:
        expected.save(path := Path(directory, "model.json"))
        loaded = jlr.load(path)
    assert_same_model(loaded, expected, case.table)
    for compute in (compute_statistics, compute_effects):
        assert_all_close(compute(loaded, case.table), compute(expected, case.table))


@settings(max_examples=EXAMPLE_COUNT)
@given(draw_cases(), st.permutations(["Rome", "Århus", "bern", "unused"]))
def test_the_order_of_levels_changes_no_prediction_effect_or_test(case, order):
    # A penalty shrinks each level towards the baseline, so a penalised model does depend on it.
    case = case._replace(options=case.options | {"l2": 0})
    expected = fit_reference(case)
    table = case.table.assign(g=pd.Categorical(case.table.g, order))
    fit = fit_case(case, table)
    np.testing.assert_allclose(fit.predict_proba(table), expected.predict_proba(table), **TOLERANCE)
    assert_all_close(compute_effects(fit, table), compute_effects(expected, case.table))


def run_command(*arguments):
    with contextlib.redirect_stdout(output := io.StringIO()):
        assert main(list(map(str, arguments))) == 0
    return output.getvalue()


FILE_WRITERS = {
    "pandas.csv": lambda table, path: table.to_csv(path, index=False),
    "polars.csv": lambda table, path: to_polars(table).write_csv(path),
    "pandas.parquet": lambda table, path: to_categories(table).to_parquet(path),
    "polars.parquet": lambda table, path: (
        to_narrow(table).cast({pl.String: pl.Categorical}).write_parquet(path)
    ),
}


@pytest.mark.parametrize("file_name", FILE_WRITERS)
@settings(max_examples=EXAMPLE_COUNT)
@given(case=draw_cases())
def test_files_through_the_command_line(file_name, case):
    expected, options = fit_reference(case), dict(case.options)
    flags = ["--formula", case.formula] if case.formula else ["--target", "y"]
    flags += ["--drop-missing"] if options.pop("missing", None) else []
    for name, value in options.items():
        flags += [f"--{name.replace('_', '-')}", value]
    with tempfile.TemporaryDirectory() as directory:
        path, model_path = Path(directory, file_name), Path(directory, "model.json")
        FILE_WRITERS[file_name](case.table, path)
        printed = json.loads(run_command("fit", path, *flags, "--json", "--save", model_path))
        predictions = run_command("predict", model_path, path, "--keep-missing")
        loaded = jlr.load(model_path)
    assert (printed["names"], printed["classes"]) == (expected.names, expected.classes.tolist())
    # The command line fits to the default tolerance, which bounds the cost and not each value.
    probabilities = expected.predict_proba(case.table)
    np.testing.assert_allclose(loaded.predict_proba(case.table), probabilities, atol=1e-3)
    np.testing.assert_allclose(
        pd.read_csv(io.StringIO(predictions)).iloc[:, 1:], loaded.predict_proba(case.table), 1e-12
    )
    statistics = compute_statistics(expected, case.table)
    assert printed["report"]["log_loss"] == pytest.approx(statistics["log_loss"], rel=1e-4)
    if "std_errors" in statistics:
        errors = np.array(printed["std_errors"], float)
        np.testing.assert_allclose(errors, statistics["std_errors"], **TOLERANCE)


@settings(max_examples=EXAMPLE_COUNT)
@given(draw_cases(weight_types=["counts"]))
def test_counts_against_expanded_rows(case):
    expected, counts = fit_reference(case), case.table.w.fillna(0).astype(int)
    expanded = case.table.loc[case.table.index.repeat(counts)].drop(columns="w")
    fit = fit_case(case, expanded, weights=None, weights_are=None)
    assert_same_model(fit, expected, case.table)
    for compute in (compute_statistics, compute_effects):
        assert_all_close(compute(fit, expanded), compute(expected, case.table))


MODEL_OPTIONS = {
    "ordinal": {"family": "ordinal"},
    "conditional": {"family": "conditional", "groups": "matched_set"},
    "bounds": {"lower_bounds": 0, "upper_bounds": {"x": 0.05}},
    "groups": {"l1": 0.01, "l1_groups": "terms"},
    "class weights": {"class_weight": "balanced", "label_smoothing": 0.1},
}


@pytest.mark.parametrize("model", MODEL_OPTIONS)
@settings(max_examples=EXAMPLE_COUNT)
@given(case=draw_cases(weight_types=[None]), container=st.sampled_from(list(CONTAINERS)))
def test_other_families_and_penalties(model, case, container):
    rng, features = np.random.default_rng(case.seed), case.table[FEATURES].dropna().iloc[:120]
    table = features.reset_index(drop=True).assign(
        y=rng.integers(3 if model == "ordinal" else 2, size=len(features)),
        matched_set=np.arange(len(features)) // 4,
    )
    presented = CONTAINERS[container](table.sample(frac=1, random_state=case.seed))
    expected, fit = (
        jlr.fit("y ~ x + dose + g + b", rows, tol=1e-12, **MODEL_OPTIONS[model])
        for rows in (table, presented)
    )
    with tempfile.TemporaryDirectory() as directory:
        fit.save(path := Path(directory, "model.json"))
        loaded = jlr.load(path)
    for actual in (fit, loaded):
        assert_same_model(actual, expected, table)
        np.testing.assert_allclose(actual.params, expected.params, **TOLERANCE)
