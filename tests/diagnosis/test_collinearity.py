"""Dependent columns that one pivot does not reveal, and designs too wide for a Gram matrix."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import jaxlogreg as jlr
from jaxlogreg.diagnosis import gram_rank
from jaxlogreg.diagnosis.collinearity import find_aliased_columns
from jaxlogreg.diagnosis.estimability import find_null_space
from jaxlogreg.inputs.reading import Data, read_table
from jaxlogreg.models.families.binomial import Binomial
from jaxlogreg.optimization.options import Model


@pytest.mark.parametrize("seed", [0, 3, 8, 14, 17, 19])
def test_spline_columns_that_sum_to_one_lose_one_column(seed):
    rng = np.random.default_rng(seed)
    v = np.where(rng.random(600) < 0.3, 0, rng.gamma(2, 2, 600))
    table = pd.DataFrame({"v": v, "y": rng.random(600) < 1 / (1 + np.exp(1 - 0.3 * v))})
    with pytest.warns(jlr.CollinearityWarning):
        fit = jlr.fit("y ~ bs(v, df=6)", table)
    assert (fit.converged, len(fit.aliased)) == (True, 1)
    assert fit.predict_proba(table)[:, 1].mean() == pytest.approx(table.y.mean(), abs=1e-7)


def make_two_way_table(row_count, level_count, seed=0):
    rng = np.random.default_rng(seed)
    g, h = (rng.permutation(np.arange(row_count) % level_count) for _ in range(2))
    x = rng.normal(size=row_count)
    return pd.DataFrame({"x": x, "g": g, "h": h, "y": rng.logistic(size=row_count) + x / 2 > 0})


def test_a_duplicate_column_is_aliased_beside_two_large_factors():
    table = make_two_way_table(135_000, 4500).assign(z=lambda table: table.x)
    with pytest.warns(jlr.CollinearityWarning, match="Dropped column z"):
        fit = jlr.fit("y ~ x + z + C(g) + C(h)", table)
    assert (fit.converged, fit.aliased) == (True, ["z"])
    expected = jlr.fit("y ~ x + C(g) + C(h)", table).coef[0]
    assert fit.coef[0] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("is_sparse", [False, True])
@pytest.mark.parametrize("max_dimension", [8, 4096])
@pytest.mark.parametrize(
    "terms",
    [
        "x + C(g) + C(h)",
        "x + I(2 * x + 1) + C(g) + C(h)",
        "np.sin(g) + I(np.cos(g) + np.cos(h)) + C(g) + C(h)",
        "x + C(g) + C(h) + C(coarse)",
        "C(coarse) + C(g) + C(coarser) + C(h) + x",
        "C(g) + C(copy) - 1",
        "x:C(g) + x:C(coarse) + C(h)",
    ],
)
def test_rank_and_estimability_match_the_svd(terms, max_dimension, is_sparse, monkeypatch):
    monkeypatch.setattr(gram_rank, "MAX_HESSIAN_DIMENSION", max_dimension)
    table = make_two_way_table(900, 60)
    table = table.assign(coarse=table.g // 3, coarser=table.g // 6, copy=(table.g + 7) % 60)
    source = read_table(Data(f"y ~ {terms}", table))[0]
    X, has_intercept = source.block.X.to_dense(), "- 1" not in terms
    if is_sparse:
        source = read_table(Data(sparse.csr_array(X), table.y))[0]
    model = Model(Binomial(), intercept=has_intercept)
    aliased = find_aliased_columns(source, model, np.arange(X.shape[1]))
    design = np.column_stack([np.full(len(X), 1.0 * has_intercept), X])
    retained = np.delete(design, 1 + np.array(aliased, int), axis=1)
    rank = np.linalg.matrix_rank(design)
    assert np.linalg.matrix_rank(retained) == rank == retained.shape[1] - (not has_intercept)
    if aliased:
        null_space = find_null_space(source, model._replace(aliased=tuple(aliased)))
        expected = abs(np.linalg.svd(design, full_matrices=False)[2][rank:]).max(axis=0) < 1e-8
        first = int(not has_intercept)
        np.testing.assert_array_equal(null_space.estimable_mask[first:], expected[first:])
        assert null_space.find_estimable_rows(source.block.X).all()


def test_thousands_of_nested_levels_are_aliased():
    table = make_two_way_table(60_000, 15_000).assign(coarse=lambda table: table.g // 3)
    source, schema = read_table(Data("y ~ x + C(coarse) + C(g)", table))
    aliased = find_aliased_columns(source, Model(Binomial()), np.arange(source.shape[1]))
    assert [schema.names[1 + column] for column in aliased] == [
        f"coarse{level}" for level in range(1, 5000)
    ]
