"""`standardize=` and `penalty_factors=`."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import jaxlogreg as jlr
from tests.support import assert_optimal, in_batches, shared_file

X, y = jlr.datasets.correlated(400, 5)


def test_glmnet_s_answer():
    case = json.loads(shared_file("analysis.json").read_text())["saheart_net"]
    table = pd.read_csv(shared_file(case["file"]))
    options = {name: case[name] for name in ("l1", "l2", "standardize", "penalty_factors")}
    fit = jlr.fit(table[case["features"]], table[case["target"]], **options)
    assert fit.gap <= 1e-8
    np.testing.assert_allclose(fit.params, case["coef"], rtol=1e-6)


@pytest.mark.parametrize("penalty", [{"l2": 0.1}, {"l1": 0.02}, {"l1": 0.02, "l2": 0.1}], ids=str)
@pytest.mark.parametrize("form", ["dense", "sparse", "stream"])
@pytest.mark.parametrize("n_classes", [2, 3])
def test_standardizing_is_rescaling_the_columns(n_classes, form, penalty):
    X, y = jlr.datasets.correlated(400, 5, n_classes=n_classes)
    weights = np.linspace(0.1, 2, len(y))
    column_stds = np.sqrt(np.cov(X.T, aweights=weights, ddof=0).diagonal())
    if form == "stream":
        fit = jlr.fit(in_batches(X, y, weights, sizes=[150]), standardize=True, **penalty)
    else:
        given = sparse.csr_array(X) if form == "sparse" else X
        fit = jlr.fit(given, y, weights=weights, standardize=True, **penalty)
    scaled = jlr.fit(X / column_stds, y, weights=weights, **penalty)
    assert_optimal(scaled, X / column_stds, y, weights=weights, **penalty)
    np.testing.assert_allclose(fit.coef * column_stds, scaled.coef, atol=1e-6)
    assert fit.cost == pytest.approx(scaled.cost, rel=1e-9)


@pytest.mark.parametrize("shape", [(400, 5), (200, 900)])
@pytest.mark.parametrize("kind", ["l1", "l2"])
def test_a_factor_of_zero_frees_a_column(kind, shape):
    X, y = jlr.datasets.independent(*shape)
    fit = jlr.fit(X, y, penalty_factors=np.arange(shape[1]) > 1, **{kind: 1e7})
    assert fit.gap <= 1e-8
    np.testing.assert_allclose(fit.params[:3], jlr.fit(X[:, :2], y).params, atol=1e-4)


def test_factors_by_name_cover_a_category_s_levels():
    table = pd.DataFrame({"u": X[:, 0], "g": np.array(list("abc"))[np.arange(400) % 3]})
    fit = jlr.fit(table, y, l1=1e3, penalty_factors={"g": 0})
    np.testing.assert_allclose(np.delete(fit.params, 1), jlr.fit(table[["g"]], y).params, atol=1e-7)
    assert fit.coef[0] == 0


@pytest.mark.parametrize("kind", ["l1", "l2"])
def test_faults_in_the_free_columns_are_found(kind):
    flagged = np.column_stack([X, y * (np.arange(400) < 30)])
    assert jlr.fit(flagged, y, penalty_factors=[0, 1, 1, 1, 1, 1], **{kind: 0.01}).converged
    with pytest.raises(jlr.SeparationError, match="column x5 "):
        jlr.fit(flagged, y, penalty_factors=[0, 1, 1, 1, 1, 0], **{kind: 0.01})
    with pytest.warns(jlr.CollinearityWarning, match="Dropped column x5"):
        fit = jlr.fit(X[:, [0, 1, 2, 3, 4, 0]], y, penalty_factors=[0, 1, 1, 1, 1, 0], **{kind: 1})
    assert fit.converged


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"penalty_factors": [1, 1]}, "must have 5 values"),
        ({"penalty_factors": [1, 1, 1, 1, -1]}, "not negative"),
        ({"penalty_factors": {"x9": 1}}, "names 'x9'"),
        ({"l2": np.ones(5)}, "l2 must be"),
    ],
)
def test_refusals(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jlr.fit(X, y, **{"l2": 1.0, **options})
