import pickle
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxlogreg as jlr
from jaxlogreg.data.memory import Table
from jaxlogreg.diagnosis.separation import find_separation
from jaxlogreg.inputs.reading import Data, read_table
from jaxlogreg.models.families.binomial import Binomial
from jaxlogreg.optimization.options import Model
from tests.support import SOLVERS, T_PARAMS, reference, table_t

X, Y = table_t()
COMPLETE = np.arange(1.0, 7)[:, None], np.repeat([0, 1], 3)
QUASI = X[:45], Y[:45]


def get_separation(X, y, **options):
    with pytest.raises(jlr.SeparationError) as caught:
        jlr.fit(X, y, **options)
    return caught.value.kind, caught.value.columns


@pytest.mark.parametrize("solver", SOLVERS)
def test_separation_is_an_error_for_every_solver(solver):
    assert get_separation(*COMPLETE, solver=solver) == ("complete", ["x0"])
    assert get_separation(*QUASI, solver=solver) == ("quasi-complete", ["x0"])


def test_the_error_gives_the_remedies():
    with pytest.raises(
        ValueError, match=r"complete separation: column x0.*l2.*firth=True"
    ) as caught:
        jlr.fit(*COMPLETE, max_iter=2)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)
    assert jlr.fit(*COMPLETE, l2=1e-9).converged


def test_real_separated_data():
    assert get_separation(*reference("breast_cancer")[1:3])[0] == "complete"
    assert get_separation(*reference("endometrial")[1:3]) == ("quasi-complete", ["x0"])
    case, X, y, _ = reference("adult_full")
    kind, columns = get_separation(X, y)
    named = {case["names"][1 + int(column[1:])] for column in columns}
    assert kind == "quasi-complete"
    assert named >= {
        "workclassWithout-pay",
        "educationPreschool",
        "native_countryHoland-Netherlands",
    }


@pytest.mark.parametrize("name", ["adult", "microchip", "breast_cancer_means", "spambase"])
def test_extreme_probabilities_are_not_separation(name):
    case, X, y, _ = reference(name)
    table, schema = read_table(Data(X, y))
    free = np.arange(X.shape[1])
    assert (
        find_separation(table, Model(Binomial()), free, np.array(case["coef"]), schema.names[1:])
        is None
    )


@pytest.mark.parametrize("overlap", [1e-3, 1e-7, 1e-10])
def test_a_tiny_overlap_is_not_separation(overlap):
    X, y = np.append(COMPLETE[0], 4 + overlap)[:, None], np.append(COMPLETE[1], 0)
    assert jlr.fit(X, y).converged


def test_weights_proportions_and_the_intercept_affect_separation():
    X, y = np.append(COMPLETE[0], 6)[:, None], np.append(COMPLETE[1], 0)
    assert get_separation(X, y, weights=np.arange(7) < 6)[0] == "complete"
    assert get_separation([[1], [2], [3]], [0, 0.5, 1])[0] == "quasi-complete"
    assert jlr.fit([[1], [2], [3]], [0, 0.5, 0.9]).converged
    assert jlr.fit(*COMPLETE, intercept=False).converged
    assert get_separation(COMPLETE[0] - 3.5, COMPLETE[1], intercept=False)[0] == "complete"


@given(st.integers(0, 10**6), st.booleans())
def test_planted_separation_is_named(seed, is_complete):
    rng = np.random.default_rng(seed)
    X, y = jlr.datasets.independent(400, 4, seed)
    if is_complete:
        y = X[:, 1] - 2 * X[:, 3] > 0.3
    else:
        X[:, 1] = (rng.random(400) < 0.1) * y
    X = (X + rng.integers(-1000, 1000, 4)) * 10 ** rng.uniform(-6, 6, 4)
    expected = ("complete", ["x1", "x3"]) if is_complete else ("quasi-complete", ["x1"])
    assert get_separation(X, y) == expected


@pytest.mark.parametrize("solver", ["auto", "gd"])
def test_separation_in_large_data(solver):
    X, y = jlr.datasets.correlated(140_001, 6)
    assert get_separation(X, X[:, 2] > np.median(X[:, 2]), solver=solver) == ("complete", ["x2"])
    X[:, 4] = 0
    X[np.flatnonzero(y)[-3:], 4] = 1
    assert get_separation(X, y, solver=solver) == ("quasi-complete", ["x4"])


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("extra", [X, X**0, 0 * X, 0.1 + 0 * X, 3 - X / 7], ids=range(5))
def test_a_redundant_column_is_dropped(extra, solver):
    with pytest.warns(jlr.CollinearityWarning, match="Dropped column x1"):
        fit = jlr.fit(np.hstack([X, extra]), Y, solver=solver)
    assert (fit.converged, fit.aliased, fit.coef[1]) == (True, ["x1"], 0)
    np.testing.assert_allclose(fit.params[:2], T_PARAMS, atol=1e-3 if solver != "auto" else 1e-7)


@pytest.mark.parametrize("n_rows", [300, 140_001])
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_the_later_columns_are_dropped(n_rows, dtype):
    X, y = jlr.datasets.independent(n_rows, 2)
    X, levels = X.astype(dtype), np.eye(3, dtype=dtype)[np.arange(n_rows) % 3]
    with pytest.warns(jlr.CollinearityWarning):
        fit = jlr.fit(np.column_stack([X, X[:, 0] + X[:, 1], levels]), y)
    assert fit.aliased == ["x2", "x5"]
    assert fit.cost == pytest.approx(jlr.fit(np.column_stack([X, levels[:, :2]]), y).cost, rel=1e-8)


def test_a_shifted_copy_is_dropped_though_its_last_digits_differ():
    X, y = jlr.datasets.independent(300, 1)
    with pytest.warns(jlr.CollinearityWarning):
        assert jlr.fit(np.hstack([X, X + 1.7e9]), y).aliased == ["x1"]


def test_a_constant_column_is_warned_of_with_a_penalty():
    with pytest.warns(jlr.CollinearityWarning, match="constant in column x0") as caught:
        fit = jlr.fit(np.hstack([X**0, X]), Y, l2=0.1)
    assert caught[0].filename == __file__
    assert fit.coef[0] == pytest.approx(0, abs=1e-9)
    assert jlr.fit(np.hstack([X**0, X]), Y, l2=0.1, intercept=False).converged


def test_more_columns_than_rows():
    with pytest.raises(ValueError, match=r"more columns \(9\) than rows.*l2"):
        jlr.fit(*jlr.datasets.independent(8, 9))


@pytest.mark.parametrize("kind", ["complete", "quasi-complete", None])
def test_the_search_is_exact_from_any_start_and_reads_few_passes(kind):
    X, y = jlr.datasets.independent(200_000, 5)
    if kind == "complete":
        y = X[:, 1] - 2 * X[:, 3] > 0.3
    elif kind:
        X[:, 3] = X[:, 1] + np.isin(np.arange(len(y)), np.flatnonzero(y)[-3:])
    table, schema = read_table(Data(X, y))
    with mock.patch.object(Table, "reduce", autospec=True, side_effect=Table.reduce) as reduce:
        result = find_separation(
            table, Model(Binomial()), np.arange(5), np.zeros(6), schema.names[1:]
        )
    assert (result and result[:2]) == (kind and (kind, ["x1", "x3"]))
    assert reduce.call_count <= 12
