"""Transforms that learn a state: in memory, from counts and from streams."""

import json
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxlogreg as jlr
from jaxlogreg.inputs import accumulators
from jaxlogreg.inputs.expressions import learn_states
from jaxlogreg.inputs.formulas import parse_formula
from jaxlogreg.inputs.frames import Columns
from jaxlogreg.inputs.reading import Data, read_source, read_table
from tests.support import shared_file

RNG = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {
        "x": RNG.gamma(2, size=400),
        "g": RNG.choice(["p", "q", "r"], 400),
        "k": RNG.choice([2, 10, 30], 400),
        "n": RNG.integers(0, 5, 400),
        "y": RNG.integers(0, 2, 400),
    }
)
TERMS = [
    "center(x) * g",
    "scale(x) + standardize(k) + scale(np.log(x), center=False)",
    "poly(x, 3)",
    "bs(x, df=5) + C(k)",
    "ns(x, df=4) + C(k, Treatment(10))",
    "cr(x, df=3, constraints='center')",
    "cc(x, df=3, constraints='center')",
    "scale(bs(center(x), df=4)) + I(center(x) * center(k))",
]


def build_design(schema):
    return schema.read_table(TABLE).block.X.to_dense()


@pytest.mark.parametrize("terms", TERMS)
def test_counts_give_the_state_of_the_expanded_rows(terms):
    counted = read_table(Data(f"y ~ {terms}", TABLE, weights="n", weights_are="counts"))[1]
    expanded = read_table(Data(f"y ~ {terms}", TABLE.loc[TABLE.index.repeat(TABLE.n)]))[1]
    np.testing.assert_allclose(build_design(counted), build_design(expanded), atol=1e-10)


@pytest.mark.parametrize("weights_are", ["counts", "sampling"])
@pytest.mark.parametrize("terms", TERMS)
def test_a_sorted_stream_gives_the_state_of_the_rows_in_memory(terms, weights_are, monkeypatch):
    monkeypatch.setattr(accumulators, "CAPACITY", 50)
    rows = TABLE.sort_values(["k", "x"])
    stream = jlr.Stream(lambda: (rows[start : start + 37] for start in range(0, 400, 37)))
    streamed, in_memory = (
        read_source(Data(f"y ~ {terms}", table, weights="n", weights_are=weights_are))[1]
        for table in (stream, TABLE)
    )
    assert streamed.names == in_memory.names
    np.testing.assert_allclose(build_design(streamed), build_design(in_memory), atol=1e-10)


@pytest.mark.parametrize(
    "term",
    [
        "scale(x)",
        "standardize(x)",
        "poly(x, 4)",
        "bs(x, df=6)",
        "cr(x, df=4, constraints='center')",
    ],
)
def test_states_equal_formulaics(term):
    from formulaic import model_matrix

    table = pd.DataFrame({"x": np.random.default_rng(1).gamma(2, size=5000), "y": [0, 1] * 2500})
    design = read_table(Data(f"y ~ {term}", table))[0].block.X.to_dense()
    np.testing.assert_allclose(design, model_matrix(term, table).iloc[:, 1:], atol=1e-10)


@given(
    st.integers(0, 1000),
    st.sampled_from([0, 1, 12]),
    st.sampled_from([0, -3, 1e9]),
    st.integers(1, 90),
)
def test_quantiles_are_exact_in_bounded_memory(seed, decimals, shift, batch_size):
    rng, probabilities = np.random.default_rng(seed), np.linspace(0, 1, 6)
    values, counts = shift + (10 * rng.normal(size=300)).round(decimals), rng.integers(1, 4, 300)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(accumulators, "CAPACITY", 24)
        passes = accumulators.compute_quantiles(probabilities, (-np.inf, np.inf))
        try:
            while True:
                histogram = next(passes)
                for start in range(0, 300, batch_size):
                    rows = slice(start, start + batch_size)
                    histogram.update(values[rows], counts[rows].astype(float))
                assert len(histogram.get_bins()[0]) <= 2 * 24 + batch_size
        except StopIteration as stop:
            quantiles = stop.value
    np.testing.assert_allclose(
        quantiles, np.quantile(values.repeat(counts), probabilities), 1e-14, 1e-14
    )


def test_a_formula_fits_from_a_stream_with_one_more_pass():
    pass_counts = []

    def make_batches():
        yield from (TABLE[start : start + 150] for start in range(0, 400, 150))
        pass_counts[-1] += 1

    stream = jlr.Stream(make_batches)
    for terms in ("x + k", "ns(x, df=3) + scale(k)"):
        pass_counts.append(0)
        read_source(Data(f"y ~ {terms}", stream))
    assert pass_counts[1] == pass_counts[0] + 1
    fit, expected = (jlr.fit("y ~ g * ns(x, df=2)", rows, offset="n") for rows in (stream, TABLE))
    np.testing.assert_allclose(fit.predict_proba(stream), expected.predict_proba(TABLE), atol=1e-6)
    errors = jlr.summary(expected, TABLE).std_errors
    np.testing.assert_allclose(jlr.summary(fit, stream).std_errors, errors, rtol=1e-6)


def test_learning_from_a_stream_takes_bounded_memory(monkeypatch):
    monkeypatch.setattr(accumulators, "CAPACITY", 2000)

    def measure_peak_bytes(batch_count):
        def run_pass(update):
            for seed in range(batch_count):
                update(Columns({"x": np.random.default_rng(seed).normal(size=5000)}), None)

        formula = parse_formula("y ~ bs(x, df=5) + poly(x, 2) + scale(x)", Columns(TABLE), ())
        tracemalloc.start()
        learn_states(formula.expressions, run_pass)
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak_bytes

    measure_peak_bytes(1)
    assert measure_peak_bytes(40) < 1.2 * measure_peak_bytes(5)


def test_errors_of_a_formula_on_a_stream(monkeypatch):
    monkeypatch.setattr(accumulators, "CAPACITY", 10)
    stream = jlr.Stream(lambda: [TABLE[:200], TABLE[200:]])
    with pytest.raises(ValueError, match=r"cr\(\) needs every distinct value in memory.*Use ns"):
        jlr.fit("y ~ cr(x, df=3)", stream)
    with pytest.raises(jlr.StreamError, match="more than a row's own values"):
        jlr.fit("y ~ I(x - x.mean())", stream)
    with pytest.raises(jlr.StreamError, match="the formula gives y"):
        jlr.fit("y ~ x", jlr.Stream(lambda: [(TABLE, TABLE.y)]))
    with pytest.raises(jlr.StreamError, match="weights='n' was passed, but the batch has its own"):
        jlr.fit("y ~ x", jlr.Stream(lambda: [(TABLE, None, TABLE.k)]), weights="n")


def test_the_natural_spline_equals_rs(tmp_path):
    case = json.loads(shared_file("models.json").read_text())["natural_spline"]
    table = pd.read_csv(shared_file(case["file"]))
    jlr.fit(case["formula"], table, missing="drop").save(tmp_path / "model.json")
    fit = jlr.load(tmp_path / "model.json")
    assert fit.names[1:] == [f"ns(Age, df=4)[{index}]" for index in (1, 2, 3, 4)]
    assert jlr.summary(fit, table).loglik == pytest.approx(case["loglik"], rel=1e-10)
    probabilities = fit.predict_proba({"Age": case["ages"]})[:, 1]
    np.testing.assert_allclose(probabilities, case["probabilities"], rtol=1e-6)


def test_the_natural_spline_spans_the_truncated_power_basis():
    knots, x = np.array([0.5, 1, 2, 4, 6]), TABLE.x.to_numpy()
    cubes = np.maximum(x[:, None] - knots, 0) ** 3
    differences = (cubes[:, :-1] - cubes[:, -1:]) / (knots[-1] - knots[:-1])
    basis = np.column_stack([x, differences[:, :-1] - differences[:, -1:]])
    fit = jlr.fit("y ~ ns(x, knots=[2, 1, 4], lower_bound=0.5, upper_bound=6)", TABLE)
    np.testing.assert_allclose(
        fit.predict_proba(TABLE), jlr.fit(basis, TABLE.y).predict_proba(basis), 1e-6
    )
    assert jlr.fit("y ~ ns(x)", TABLE).cost == pytest.approx(jlr.fit("y ~ x", TABLE).cost)


def test_a_natural_spline_of_values_that_tie_at_a_bound_has_full_rank():
    fit = jlr.fit("y ~ ns(np.maximum(x, 1.2), df=4)", TABLE)
    assert (fit.converged, len(fit.coef), fit.aliased) == (True, 4, [])


@pytest.mark.parametrize(
    ("term", "message"),
    [
        ("ns(x, df=0)", "df must be at least 1, but is 0"),
        ("bs(x, df=2)", "df must be at least 3, but is 2"),
        ("ns(x, df=3, knots=[1])", "pass df or knots, not both"),
        ("ns(x, knots=[99])", r"the knots \[99.0\] must lie strictly between"),
        ("ns(0 * x, df=2)", "must lie strictly between 0.0 and 0.0"),
        ("ns(x, df=2, lower_bound=99)", "no value lies between lower_bound=99"),
        ("ns(x, degree=2)", "unexpected keyword argument 'degree'"),
        ("poly(k, 3)", "degree=3 needs more than 3 distinct values"),
        ("center(g)", r"center\(g\) cannot be evaluated"),
        ("center(np.log(-x))", "has no finite value"),
        ("scale(np.log(x - 0.5))", f"has NaN at row {(TABLE.x < 0.5).argmax()}"),
    ],
)
def test_bad_arguments(term, message):
    with pytest.raises(ValueError, match=message):
        jlr.fit(f"y ~ {term}", TABLE)
