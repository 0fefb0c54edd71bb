"""Every solver on every problem."""

import os

import numpy as np
import optax
import optimistix
import pandas as pd
import pytest
from scipy import sparse

import jaxlogreg as jlr
from bench.referee import Referee
from jaxlogreg.data import placement
from jaxlogreg.optimization import plan
from jaxlogreg.solvers import Optimistix, SciPy
from jaxlogreg.solvers.registry import NAMED
from tests.support import SOLVERS, assert_proved, chdage, in_batches, reference

ADAM, OPTAX_LBFGS = optax.adam(0.05), optax.lbfgs()
EVERY_SOLVER = [
    *SOLVERS,
    "irls",
    pytest.param(ADAM, id="adam"),
    pytest.param(OPTAX_LBFGS, id="optax.lbfgs"),
]
FINITE_CASES = """chdage chdage_l2 titanic titanic_l2 admissions admissions_l2 mroz saheart
    exam_scores breast_cancer_l2 breast_cancer_means endometrial_l2 menarche menarche_counts
    microchip microchip_l2 microchip_l2_100 spambase spambase_l2 adult adult_full_l2 a9a_l2"""


@pytest.mark.parametrize("init", [None, [0.1, 2.0], [-300.0, -20.0]], ids=str)
@pytest.mark.parametrize("solver", EVERY_SOLVER)
def test_chdage_gives_the_published_answer(solver, init):
    X, y = chdage()
    # Adam only just gets within `tol`, and the default leaves the intercept's last digit open.
    patient = {"max_iter": 100_000, "tol": 1e-10} if solver is ADAM else {}
    fit = jlr.fit(X, y, solver=solver, init=init, **patient)
    assert_proved(fit, X, y)
    # To the last published digit. The optimum, -5.30945, lies at the very edge of its rounding.
    assert (abs(fit.params - [-5.309, 0.1109]) < [1e-3, 1e-4]).all()


@pytest.mark.parametrize("solver", ["auto", "newton"])
@pytest.mark.parametrize("name", FINITE_CASES.split())
def test_reference_coefficients(name, solver):
    case, X, y, weights = reference(name)
    fit = jlr.fit(X, y, l2=case["l2"], weights=weights, solver=solver)
    assert fit.converged
    yardstick = np.maximum(np.abs(case["coef"]), case.get("std_errors", 0))
    assert np.max(np.abs(fit.params - case["coef"]) / yardstick) < 1e-6


@pytest.mark.parametrize("l2", [0.0, 0.05])
@pytest.mark.parametrize("solver", SOLVERS)
def test_weights_offset_and_penalty(solver, l2):
    X, y = jlr.datasets.correlated(1500, 4, seed=3)
    rng = np.random.default_rng(0)
    problem = {"l2": l2, "weights": rng.integers(0, 4, 1500) / 3, "offset": rng.normal(size=1500)}
    assert_proved(jlr.fit(X, y, solver=solver, **problem), X, y, **problem)


@pytest.mark.parametrize("solver", SOLVERS)
def test_large_data(solver):
    X, y = jlr.datasets.correlated(140_001, 6, seed=4)
    assert_proved(jlr.fit(X, y, solver=solver, l2=1e-4), X, y, l2=1e-4)


@pytest.mark.parametrize("solver", ["auto", "lbfgs"])
def test_wide_data(solver):
    X, y = jlr.datasets.correlated(150, 300)
    fit = jlr.fit(X, y, solver=solver, l2=0.01)
    assert_proved(fit, X, y, l2=0.01, start=fit.params)


@pytest.mark.parametrize("solver", SOLVERS)
def test_without_an_intercept(solver):
    X, y = jlr.datasets.correlated(400, 3)
    fit = jlr.fit(np.column_stack([np.ones(400), X]), y, solver=solver, intercept=False)
    assert fit.converged
    assert fit.intercept == 0
    assert Referee(X, y).gap(fit.coef) <= 1e-8


@pytest.mark.parametrize("solver", ["newton", "bfgs", "gd"])
def test_preconditioning_does_not_move_the_optimum(solver):
    X, y = chdage()
    assert_proved(jlr.fit(X, y, l2=0.5, solver=solver, precondition=False), X, y, l2=0.5)


def test_bfgs_restarts_when_its_line_search_gives_up():
    X, y = chdage()
    assert_proved(jlr.fit(X * 1e5, y, solver="bfgs", precondition=False), X * 1e5, y)


def test_bfgs_keeps_its_hessian_between_calls():
    X, y = jlr.datasets.correlated(500, 4)
    whole = jlr.fit(X, y, solver="bfgs", trace=True).trace
    # A failed line search ends a call early. Here each call only halves the gradient.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            "jaxlogreg.solvers.bfgs._get_gradient_tolerance",
            lambda _, point, factor: abs(point.grad @ factor).max() / 2,
        )
        in_steps = jlr.fit(X, y, solver="bfgs")
    assert in_steps.converged
    assert in_steps.n_iter <= 1.5 * len(whole)


@pytest.mark.parametrize("solver", SOLVERS)
def test_out_of_iterations(solver):
    X, y = jlr.datasets.correlated(500, 4)
    with pytest.warns(jlr.ConvergenceWarning, match="max_iter"):
        fit = jlr.fit(X, y, solver=solver, max_iter=1)
    assert (fit.converged, fit.status, fit.n_iter) == (False, jlr.Status.MAX_ITER, 1)


@pytest.mark.parametrize("tol", [1e-2, 1e-5, 1e-12])
@pytest.mark.parametrize("solver", SOLVERS)
def test_tol_bounds_the_gap(solver, tol):
    X, y = jlr.datasets.correlated(500, 4)
    assert_proved(jlr.fit(X, y, solver=solver, tol=tol), X, y, tol)


@pytest.mark.parametrize("solver", SOLVERS)
def test_a_tol_beyond_the_arithmetic_has_its_own_status(solver):
    X, y = jlr.datasets.correlated(500, 4)
    with pytest.warns(jlr.ConvergenceWarning, match="Raise tol"):
        fit = jlr.fit(X, y, solver=solver, tol=1e-30)
    assert fit.status is jlr.Status.TOL_UNREACHABLE
    assert Referee(X, y).gap(fit.params) < 1e-14


def test_a_fixed_step_is_the_textbook_one():
    X, y = jlr.datasets.independent(200, 2)
    design, a = np.column_stack([np.ones(200), X]), np.zeros(3)
    for _ in range(5):
        a -= 0.3 * design.T @ (1 / (1 + np.exp(-design @ a)) - y) / 200
    solver = jlr.solvers.GradientDescent(0.3)
    with pytest.warns(jlr.ConvergenceWarning):
        fit = jlr.fit(X, y, solver=solver, precondition=False, max_iter=5)
    np.testing.assert_allclose(fit.params, a, rtol=1e-12)


def test_divergence_keeps_the_last_finite_point():
    X, y = jlr.datasets.independent(200, 2)
    with pytest.warns(jlr.ConvergenceWarning, match="step size"):
        fit = jlr.fit(X, y, l2=1.0, solver=jlr.solvers.GradientDescent(1e3))
    assert fit.status is jlr.Status.DIVERGED
    assert np.isfinite(fit.params).all()


@pytest.mark.parametrize("solver", SOLVERS)
def test_a_start_at_the_optimum_converges(solver):
    X, y = jlr.datasets.correlated(500, 4)
    fit = jlr.fit(X, y, solver=solver, init=jlr.fit(X, y).params)
    assert fit.converged
    assert fit.n_iter <= 2


def test_auto_finishes_badly_conditioned_wide_data_by_newtons_method():
    X, y = jlr.datasets.correlated(300, 300, correlation=0.99)
    fit = jlr.fit(X, y, l2=1e-6)
    assert_proved(fit, X, y, l2=1e-6, start=fit.params)
    assert fit.n_passes < 250


def _kinds():
    X, y = jlr.datasets.correlated(120, 3, correlation=0.3)
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": X[:, 0], "group": rng.choice(list("abc"), 120)})
    weighted = {"weights": rng.integers(0, 4, 120) / 3, "offset": rng.normal(size=120)}
    return {
        "dense": ((X + 3, y), weighted | {"l2": 0.01, "penalty_factors": [1, 0, 2]}),
        "sparse": ((sparse.csr_array(X * (X > 0)), y), {"l2": 0.01, "intercept": False}),
        "categories": ((frame, y), {}),
        "classes": ((X, rng.integers(0, 3, 120)), {"l2": 0.01}),
        "stream": ((in_batches(X, y, sizes=(70,)),), {"l2": 0.1}),
        "lasso": ((X, y), {"l1": 0.04, "standardize": True}),
        "firth": ((X, y), {"firth": True}),
        "ordinal": ((X, rng.integers(0, 3, 120)), {"family": "ordinal", "l2": 0.01}),
        "conditional": ((X, y), {"family": "conditional", "groups": np.arange(120) // 4}),
        "soft labels": ((X, rng.dirichlet([1, 1, 1], 120)), {"family": "multinomial", "l2": 0.01}),
        "multilabel": ((X, np.column_stack([y, y[::-1]])), {"family": "multilabel", "l2": 0.01}),
    }


KINDS = _kinds()
OUTSIDERS = {
    "optax": optax.sgd(3.0, momentum=0.3),
    "scipy": SciPy(),
    "optimistix": Optimistix(optimistix.BFGS(rtol=1e-3, atol=1e-3)),
}
BY_PARTS = {"svrg", "saga", "cd", "subsampled-newton"}
REFUSALS = {
    "stream": ("needs all the rows", BY_PARTS | {"optimistix"}),
    "lasso": (
        "cannot take l1",
        {*NAMED, *OUTSIDERS} - {"auto", "prox-newton", "fista", "saga", "svrg", "cd"},
    ),
    "firth": ("Firth", BY_PARTS),
    "ordinal": ("thresholds in order", BY_PARTS),
    "conditional": ("splits groups", BY_PARTS),
}


def list_cases():
    """A device compiles for each case, so by default each solver takes one kind of data there."""
    for index, name in enumerate([*NAMED, *OUTSIDERS]):
        yield from ((name, kind, "host") for kind in KINDS)
        kinds = [kind for kind in KINDS if kind != "stream"]
        if not os.environ.get("JAXLOGREG_ALL_DEVICE_CASES"):
            kinds = [kind for kind in kinds if name not in REFUSALS.get(kind, ("", ()))[1]]
            kinds = [kinds[index % len(kinds)]]
        yield from ((name, kind, "device") for kind in kinds)


@pytest.mark.parametrize(("name", "kind", "hardware"), list(list_cases()))
def test_every_solver_is_right_or_refuses_at_once(name, kind, hardware, monkeypatch, compilations):
    monkeypatch.setattr(plan, "is_densified", lambda *_: False)
    (data, options), solver = KINDS[kind], OUTSIDERS.get(name, name)
    reason, refusers = REFUSALS.get(kind, ("", ()))
    if name in refusers:
        with pytest.raises(ValueError, match=reason):
            jlr.fit(*data, solver=solver, **options)
        assert not compilations
        return
    best = jlr.fit(*data, **options)
    if hardware == "device":
        monkeypatch.setattr(placement, "is_accelerator", lambda devices: True)
        options = options | {"device": "cpu"}
    fit = jlr.fit(*data, solver=solver, **options)
    assert (fit.converged, fit.plan.properties.on_accelerator) == (True, hardware == "device")
    assert fit.cost == pytest.approx(best.cost, rel=2e-8)
    np.testing.assert_allclose(fit.params, best.params, atol=5e-3)
    assert ((fit.coef == 0) == (best.coef == 0)).all()


@pytest.mark.parametrize("method", ["CG", "TNC", "SLSQP", "Newton-CG", "trust-exact", "dogleg"])
def test_scipys_methods(method):
    X, y = chdage()
    assert_proved(jlr.fit(X, y, solver=SciPy(method)), X, y)


def test_what_is_no_solver_is_refused():
    with pytest.raises(ValueError, match="method must be one of"):
        SciPy("Nelder-Mead")
    with pytest.raises(TypeError, match="minimiser"):
        Optimistix(optimistix.Newton(rtol=1, atol=1))
    with pytest.raises(ValueError, match="step_size"):
        jlr.solvers.SAGA(step_size=0)
    with pytest.raises(TypeError, match="compare"):
        jlr.fit(*chdage(), solver=jlr.solvers.Sweep(optax.adam, [0.1, 1.0]))
