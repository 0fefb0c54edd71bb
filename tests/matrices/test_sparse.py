import tracemalloc

import numpy as np
import optax
import pytest
from scipy import sparse

import jaxlogreg as jlr
from tests.support import assert_optimal, in_batches, reference

X, y = jlr.datasets.power_law(3000, 400, per_row=10)


def test_a9a():
    case, X, y, _ = reference("a9a_l2")
    X = sparse.csr_matrix(X)
    fit = jlr.fit(X, y, l2=case["l2"])
    np.testing.assert_allclose(fit.params, case["coef"], atol=1e-6)
    assert jlr.evaluate(fit, X, y).accuracy == pytest.approx(case["train_accuracy"])


@pytest.mark.parametrize(
    "form", ["csr_matrix", "csc_array", "coo_matrix", "lil_array", "dok_array"]
)
def test_every_format(form):
    fit = jlr.fit(getattr(sparse, form)(X), y, l2=1e-3)
    assert_optimal(fit, X, y, l2=1e-3)
    np.testing.assert_allclose(
        fit.predict_proba(getattr(sparse, form)(X)), fit.predict_proba(X.toarray())
    )


@pytest.mark.parametrize("solver", ["newton", "bfgs", "newton-cg"])
def test_other_solvers(solver):
    assert_optimal(jlr.fit(X, y, l2=1e-3, solver=solver), X, y, l2=1e-3)


def test_minibatches_match_the_dense_ones():
    solver = jlr.solvers.Optax(optax.sgd(0.01), batch_size=64)
    # Only dense columns are centred, so the two formats agree only without preconditioning.
    options = {"l2": 1e-3, "solver": solver, "max_iter": 1, "precondition": False}
    with pytest.warns(jlr.ConvergenceWarning):
        fits = [jlr.fit(form, y, **options) for form in (X, X.toarray())]
    np.testing.assert_allclose(fits[0].params, fits[1].params, atol=1e-9)


def test_lasso_classes_and_streams():
    assert_optimal(jlr.fit(X, y, l1=1e-3), X, y, l1=1e-3)
    three = y + (np.arange(len(y)) % 2) * y
    assert_optimal(jlr.fit(X, three, l2=1e-3), X, three, l2=1e-3)
    assert_optimal(jlr.fit(in_batches(X, y, sizes=[2000]), l2=1e-3), X, y, l2=1e-3)


def test_repeated_entries_add_up_and_the_callers_matrix_is_kept():
    halves = sparse.csr_array((np.repeat(X.data / 2, 2), np.repeat(X.indices, 2), 2 * X.indptr))
    assert_optimal(jlr.fit(halves, y, l2=1e-3), halves.toarray(), y, l2=1e-3)
    assert halves.nnz == 2 * X.nnz


def test_100_000_columns_take_memory_proportional_to_the_entries():
    X, y = jlr.datasets.power_law(20_000, 100_000, per_row=20)
    X = sparse.vstack([X[1:], np.ones((1, 100_000)) / 300], "csr")
    jlr.fit(X, y, l2=1e-3)
    tracemalloc.start()
    try:
        fit = jlr.fit(X, y, l2=1e-3)
        assert tracemalloc.get_traced_memory()[1] < 1e8
    finally:
        tracemalloc.stop()
    assert fit.converged
    gradient = (fit.predict_proba(X)[:, 1] - y) @ X / len(y) + 1e-3 * fit.coef
    assert gradient @ gradient / 2e-3 < 1e-6
    for call in (
        lambda: jlr.fit(X, y, l2=1, solver="newton"),
        lambda: jlr.tune(X, y, method="loo"),
    ):
        with pytest.raises(ValueError, match="forms an n × n matrix, so it takes at most"):
            call()


def test_statistics_and_errors_are_those_of_the_dense_matrix():
    narrow = X[:, :70]
    errors = [
        jlr.summary(jlr.fit(form, y), form, y, cov="HC1").std_errors
        for form in (narrow, narrow.toarray())
    ]
    np.testing.assert_allclose(*errors, rtol=1e-6)
    with pytest.raises(jlr.SeparationError, match="column x70"):
        jlr.fit(sparse.hstack([narrow, (y * (np.arange(len(y)) < 9))[:, None]]), y)
    with_nan = X.tolil()
    with_nan[7, 300] = np.nan
    with pytest.raises(ValueError, match="NaN at row 7, column 300"):
        jlr.fit(with_nan, y, l2=1)


@pytest.mark.parametrize("options", [{"l1": 0.004}, {"l2": 0.01, "precondition": False}])
@pytest.mark.parametrize("seed", range(3))
def test_wide_data_in_three_classes(seed, options):
    """Every class has its own intercept here, so their Hessian is singular."""
    X, y = jlr.datasets.power_law(200, 400, seed)
    y[::3] = 2
    penalty = {name: value for name, value in options.items() if name != "precondition"}
    assert_optimal(jlr.fit(X, y, tol=1e-11, **options), X, y, **penalty)
