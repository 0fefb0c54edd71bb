"""Many levels, as codes or as sparse one-hot columns."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import jaxlogreg as jlr
from tests.support import assert_optimal


def panel(n_rows, n_levels, seed=0):
    rng = np.random.default_rng(seed)
    codes, x = rng.permutation(np.arange(n_rows) % n_levels), rng.normal(size=n_rows)
    few = rng.integers(0, 4, n_rows)
    logit = x + rng.normal(size=n_levels)[codes] / 2 + few / 4 - 0.4
    table = pd.DataFrame({"x": x, "unit": pd.Categorical(codes), "few": pd.Categorical(few)})
    return table, 1 * (logit + rng.logistic(size=n_rows) > 0)


def one_hot(codes):
    return sparse.csr_array((np.ones(len(codes)), (np.arange(len(codes)), np.asarray(codes))))


def dummies(table):
    parts = table[["x"]].to_numpy(), one_hot(table.unit)[:, 1:], one_hot(table.few)[:, 1:]
    return sparse.hstack(parts, "csr")


@pytest.mark.parametrize("penalty", [{}, {"l2": 1e-4}, {"l1": 3e-4}], ids=str)
@pytest.mark.parametrize("n_levels", [80, 400])
def test_codes_give_the_answer_of_dummies(n_levels, penalty):
    table, y = panel(20_000, n_levels)
    fit = jlr.fit(table, y, **penalty)
    assert not fit.plan.properties.is_dense
    assert fit.gap <= 1e-8
    assert_optimal(fit, dummies(table), y, **penalty)


def test_levels_of_one_class_are_named_and_a_refit_works():
    table, y = panel(500_000, 100_000)
    rates = pd.Series(y).groupby(table.unit.cat.codes).transform("mean")
    with pytest.raises(jlr.SeparationError, match=r"columns unit.* more can predict") as caught:
        jlr.fit(table, y)
    np.testing.assert_array_equal(caught.value.rows, np.flatnonzero(rates % 1 == 0))
    table, y = table.drop(index=caught.value.rows), np.delete(y, caught.value.rows)
    tracemalloc.start()
    try:
        fit = jlr.fit(table, y)
        assert tracemalloc.get_traced_memory()[1] < 2e8
    finally:
        tracemalloc.stop()
    assert fit.gap <= 1e-8
    assert "levels eliminated" in str(fit.plan)
    residuals = pd.Series(fit.predict_proba(table)[:, 1] - y)
    assert abs(residuals.groupby(table.unit.cat.codes.to_numpy()).sum()).max() < 1e-4


def test_a_column_that_the_levels_span_is_dropped():
    table, y = panel(20_000, 400)
    table["size"] = np.sin(table.unit.cat.codes)
    with pytest.warns(jlr.CollinearityWarning, match="Dropped column size"):
        assert jlr.fit(table, y).gap <= 1e-8


def test_separation_by_a_number_beside_many_levels():
    table, y = panel(300_000, 6000)
    table["leak"] = y + table.x / 20
    with pytest.raises(jlr.SeparationError, match="leak"):
        jlr.fit(table, y)


def test_sparse_one_hot_columns_get_the_whole_diagnosis():
    table, y = panel(110_000, 1000)
    X = one_hot(table.unit)
    assert jlr.fit(X[:, 1:], y).gap <= 1e-8
    with pytest.warns(jlr.CollinearityWarning):
        assert jlr.fit(X, y).aliased == ["x999"]
    with pytest.raises(jlr.SeparationError, match="column x6 "):
        jlr.fit(X[:, 1:], np.where(table.unit == 7, 1, y))
    # The first level has no column: the intercept and all the others separate it together.
    with pytest.raises(jlr.SeparationError):
        jlr.fit(X[:, 1:], np.where(table.unit == 0, 1, y))


@pytest.mark.filterwarnings("ignore::jaxlogreg.ConvergenceWarning")
def test_an_estimate_never_passes_separated_data():
    table, y = panel(200_000, 4200)
    X = one_hot(table.unit)[:, 1:]
    fit = jlr.fit(X, y)
    assert fit.converged
    assert np.isnan(fit.gap)
    with pytest.raises(jlr.SeparationError, match="column x6 "):
        jlr.fit(X, np.where(table.unit == 7, 1, y))
    assert not jlr.fit(X, np.where(table.unit == 0, 1, y), max_iter=20).converged
