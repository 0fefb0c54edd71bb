"""The objective that fits use, on each design and kind of rows, against the textbook."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse
from scipy.special import expit, softmax

import jaxlogreg as jlr
from bench.referee import GeneralReferee, Referee
from jaxlogreg.inputs.reading import Data, read_source
from jaxlogreg.models.families.registry import make_family
from jaxlogreg.optimization.options import Model, Workload
from jaxlogreg.optimization.problem import build_problem
from jaxlogreg.solvers.auto import DEFAULT_OPTIONS
from tests.support import in_batches

seeds = st.integers(0, 10**6)


def numbers(rng, n_rows=60):
    return rng.normal(size=(n_rows, 4)) * [1, 100, 0.01, 1] + [0, 500, 0, 2000]


def categories(rng, n_levels):
    """Too many rows to be filled in."""
    n_rows, X = 5000, numbers(rng, 5000)[:, :2]
    codes = [rng.permutation(np.arange(n_rows) % count) for count in (n_levels, 3)]
    table = pd.DataFrame({"u": X[:, 0], "many": codes[0], "v": X[:, 1], "few": codes[1]})
    many, few = np.eye(n_levels)[codes[0], 1:], np.eye(3)[codes[1], 1:]
    coded = table.astype({"many": "category", "few": "category"})
    return coded, np.column_stack([X[:, 0], many, X[:, 1], few])


def mostly_zeros(rng):
    X = rng.normal(size=(300, 80)) * (rng.random((300, 80)) < 0.1)
    X[:, 7] = rng.integers(1990, 2020, 300)
    return sparse.csr_array(X), X


def twice(X):
    return X, X


DESIGNS = {
    "dense": lambda rng: twice(numbers(rng)),
    "float32": lambda rng: twice(numbers(rng).astype(np.float32)),
    "many blocks": lambda rng: twice(numbers(rng, 280_000)),
    "sparse": mostly_zeros,
    "coded": lambda rng: categories(rng, 70),
    "large category": lambda rng: categories(rng, 300),
}
CASES = [(design, "memory") for design in DESIGNS]
CASES += [
    (design, rows) for design in ("dense", "sparse", "coded") for rows in ("stream", "device")
]


def build_objective(given, y, weights, l2, rows):
    if rows == "stream":
        data = Data(in_batches(given, y, weights, sizes=(1, 20, 0, 2000)))
    else:
        data = Data(given, y, weights)
    problem = build_problem(
        read_source(data)[0],
        Model(make_family(y.max() + 1), l2),
        DEFAULT_OPTIONS,
        Workload(is_for_compiled_solver=rows == "device"),
    )
    assert problem.plan.placement == rows
    objective = problem.objective.with_hessian_refinement()
    objective.rows = problem.solver_rows or objective.rows
    return problem, objective


def textbook(a, X, y, weights, l2):
    """X'(h − y)/m + λLa, and a function for its change along a direction."""
    design, shares = np.column_stack([np.ones(len(X)), X]), weights / weights.sum()
    ridge, logits = l2 * (np.arange(design.shape[1]) > 0), a @ design.T
    h, own = (expit(logits), y) if a.ndim == 1 else (softmax(logits, 0), np.eye(len(a))[y].T)

    def change(along):
        moves = along @ design.T
        mean = h * moves if a.ndim == 1 else (h * moves).sum(axis=0)
        return (h * (moves - mean) * shares) @ design + ridge * along

    return ((h - own) * shares) @ design + ridge * a, change


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize(("design", "rows"), CASES)
@settings(max_examples=2)
@given(seeds, st.sampled_from([0.3, 0.0]))
def test_gradient_and_hessian(design, rows, n_classes, seed, l2):
    rng = np.random.default_rng(seed)
    given, X = DESIGNS[design](rng)
    y, weights = rng.permutation(np.arange(len(X)) % n_classes), rng.random(len(X))
    problem, objective = build_objective(given, y, weights, l2, rows)
    params, along = rng.normal(size=(2, objective.n_params))
    grad, change = textbook(problem.to_original(params), X, y, weights, l2)

    def assert_matches(actual, expected):
        expected = objective.family.from_coefficients(problem.scaling.grad_from_original(expected))
        np.testing.assert_allclose(actual, expected, rtol=1e-9, atol=1e-9 * abs(expected).max())

    assert_matches(objective.evaluate(params).grad, grad)
    product = change(problem.to_original(along))
    assert_matches(objective.hessian_product(params, along), product)
    assert_matches(objective.square_hessian(params) @ along, product)


def gap_case(kind, seed):
    if kind == "tall":
        return *jlr.datasets.correlated(40_000, 4, seed), {}
    if kind == "wide":
        return *jlr.datasets.independent(150, 400, seed), {"l2": 0.01}
    if kind == "sparse":
        return *jlr.datasets.power_law(300, 5000, seed, per_row=8), {"l2": 0.01}
    X, y = jlr.datasets.correlated(300, 4, seed, n_classes=3 if "classes" in kind else 2)
    return X, y, {"l1": 0.01} if "lasso" in kind else {}


@pytest.mark.filterwarnings("ignore::jaxlogreg.ConvergenceWarning")
@pytest.mark.parametrize(
    "kind", ["small", "tall", "wide", "sparse", "lasso", "classes", "lasso of classes"]
)
@settings(max_examples=6)
@given(seeds, st.sampled_from([1e-2, 1e-4, 1e-8]), st.sampled_from([None, None, 1, 3]))
def test_the_gap_is_at_least_the_true_one(kind, seed, tol, max_iter):
    X, y, penalty = gap_case(kind, seed)
    fit = jlr.fit(X, y, tol=tol, max_iter=max_iter, **penalty)
    referee = (Referee if kind in ("small", "tall") else GeneralReferee)(X, y, **penalty)
    assert fit.gap <= tol or not fit.converged
    assert fit.converged or max_iter
    assert not referee.gap(fit.params) > fit.gap + 1e-14


def test_an_estimate_is_no_gap():
    X, y = jlr.datasets.independent(300, 3)
    fit = jlr.fit(X, y, loss=lambda logit, y: (logit - y) ** 2)
    assert fit.converged
    assert np.isnan(fit.gap)
