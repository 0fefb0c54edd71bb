"""Users' own solvers and losses, and minibatches."""

import gc
import threading
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import optax
import optimistix
import pytest
import statsmodels.api as sm
from jax.scipy.special import log_ndtr

import jaxlogreg as jlr
from jaxlogreg.solvers import Optax, Point, Traits
from tests.support import SOLVERS, assert_proved, in_batches

X, Y = jlr.datasets.correlated(500, 4)
allow_unconverged = pytest.mark.filterwarnings("ignore::jaxlogreg.ConvergenceWarning")


class Backtracking:
    """Not a dataclass, not hashable by value, and with a lax loop around the objective."""

    def __init__(self, initial_step_size):
        self.initial_step_size = initial_step_size

    def init(self, objective, params):
        return objective.evaluate(params), jax.random.key(0)

    def step(self, objective, point, key):
        def evaluate_step(size):
            return objective.evaluate(point.params - size * point.grad)

        increases_cost = lambda size: evaluate_step(size).cost > point.cost  # noqa: E731
        return evaluate_step(
            jax.lax.while_loop(increases_cost, lambda size: size / 2, self.initial_step_size)
        ), key


@pytest.mark.parametrize("n_rows", [500, 140_001])
def test_a_users_solver_needs_no_registration(n_rows):
    X, y = jlr.datasets.independent(n_rows, 4)
    assert_proved(jlr.fit(X, y, solver=Backtracking(4.0), trace=True), X, y)


@allow_unconverged
def test_a_solver_that_was_changed_is_compiled_again():
    solver = Backtracking(0.5)
    before = jlr.fit(X, Y, solver=solver, max_iter=1).coef
    solver.initial_step_size = 0.25
    np.testing.assert_allclose(jlr.fit(X, Y, solver=solver, max_iter=1).coef, before / 2)


def test_a_users_solver_on_a_stream_keeps_the_jax_settings():
    seen = set()

    def make_batches():
        seen.add((jax.config.jax_enable_x64, jax.config.jax_disable_jit))
        yield X, Y

    assert_proved(jlr.fit(jlr.Stream(make_batches), solver=Backtracking(4.0), l2=0.3), X, Y, l2=0.3)
    assert seen == {(False, False)}
    assert jlr.fit(in_batches(X, Y), solver=optax.lbfgs(), l2=0.3, tol=1e-3).converged


@dataclass(frozen=True)
class WithExtraWork:
    """Gradient descent, which also runs `extra_work` and discards the result."""

    extra_work: object

    def init(self, objective, params):
        return objective.evaluate(params), 0

    def step(self, objective, point, total):
        new = objective.evaluate(point.params - point.grad)
        return self.extra_work(objective, new) or new, total + new.cost


def evaluate_in_loop(objective, point):
    jax.lax.fori_loop(0, 3, lambda _, params: objective.evaluate(params).grad, point.params)


def evaluate_in_branch(objective, point):
    jax.lax.cond(point.cost < 0, lambda: objective.evaluate(point.params), lambda: point)


def differentiate_cost(objective, point):
    jax.grad(objective.cost)(point.params)


def evaluate_batch(objective, point):
    objective.batch(jnp.arange(125)).evaluate(point.params)


def multiply_hessian(objective, point):
    objective.hessian_product(point.params, point.grad)


def evaluate_under_vmap(objective, point):
    jax.vmap(lambda size: objective.evaluate(size * point.params).cost)(jnp.arange(3.0))


def charge_passes(objective, point):
    return point.charged(2.5)


EXPECTED_PASSES = {
    evaluate_in_loop: 3,
    evaluate_in_branch: 0,
    differentiate_cost: 1,
    evaluate_batch: 0.25,
    multiply_hessian: 1,
}
EXPECTED_PASSES |= {evaluate_under_vmap: 1, charge_passes: 2.5}


@allow_unconverged
@pytest.mark.parametrize("extra_work", EXPECTED_PASSES, ids=lambda extra_work: extra_work.__name__)
def test_evaluations_count_themselves(extra_work):
    passes = jlr.fit(X, Y, solver=WithExtraWork(extra_work), max_iter=8, trace=True).trace.passes
    np.testing.assert_array_equal(passes, 1 + (1 + EXPECTED_PASSES[extra_work]) * np.arange(1, 9))


@dataclass(frozen=True)
class ProximalSGD:
    """It needs its seed as a Python number."""

    seed: int = 0
    traits = Traits(takes_l1=True)

    def init(self, objective, params):
        return objective.evaluate(params), objective.smoothness

    def step(self, objective, point, smoothness):
        halves = np.random.default_rng(self.seed).permutation(objective.n_rows).reshape(2, -1)
        grad = sum(objective.batch(half).evaluate(point.params).smooth for half in halves) / 2
        size = 8 / smoothness
        return Point(objective.prox(point.params - size * grad, size)), smoothness


@pytest.mark.parametrize("precondition", [False, True])
def test_batches_and_prox_are_in_the_solvers_variables(precondition):
    X, Y = jlr.datasets.independent(500, 4)
    problem = {"l1": 0.05, "l2": 0.05, "weights": 1 + np.arange(500) % 2 / 2}
    fit = jlr.fit(X, Y, solver=ProximalSGD(3), precondition=precondition, trace=True, **problem)
    assert fit.converged
    np.testing.assert_allclose(fit.params, jlr.fit(X, Y, **problem).params, atol=1e-3)
    np.testing.assert_array_equal(np.diff(fit.trace.passes), 1)


class NumPyDescent:
    def __init__(self, compute_step):
        self.compute_step = compute_step

    def init(self, objective, params):
        return objective.evaluate(params), None

    def step(self, objective, point, state):
        return objective.evaluate(point.params - self.compute_step(point.grad)), state


def copy_by_element(gradient):
    step = np.zeros(len(gradient))
    for index in range(len(step)):
        step[index] = gradient[index]
    return step


def assign_in_place(gradient):
    step = gradient.copy()
    step[0] = gradient[0]
    return step


@pytest.mark.parametrize(
    "compute_step",
    [np.asarray, lambda g: g if g[0] > 0 else +g, copy_by_element, assign_in_place],
    ids=["array", "branch", "element", "assignment"],
)
def test_a_numpy_solver_is_told_which_trait_it_needs(compute_step):
    solver = NumPyDescent(compute_step)
    with pytest.raises(TypeError, match=r"NumPyDescent.*Traits\(runs_on_host=True\)"):
        jlr.fit(X, Y, solver=solver, l2=0.3)
    solver.traits = Traits(runs_on_host=True)
    assert jlr.fit(X, Y, solver=solver, l2=0.3).converged


def test_a_transformation_of_per_example_gradients_is_refused():
    with pytest.raises(ValueError, match="per-example gradients"):
        jlr.fit(X, Y, solver=optax.contrib.dpsgd(0.1, 1.0, 0.1, 0))


def test_a_scalar_minimiser_is_refused():
    with pytest.raises(TypeError, match="one variable"):
        jlr.solvers.Optimistix(optimistix.GoldenSearch(1e-3, 1e-3))


def test_an_interrupted_minimiser_leaves_no_thread():
    threads_before = set(threading.enumerate())
    for solver in ("bfgs", jlr.solvers.SciPy()):
        with pytest.warns(jlr.ConvergenceWarning):
            assert jlr.fit(X, Y, solver=solver, max_iter=2).n_iter == 2
    gc.collect()
    assert set(threading.enumerate()) <= threads_before


def test_bfgs_compiles_nothing_for_a_new_row_count(compilations):
    jlr.fit(X, Y, solver="bfgs")
    compilations.clear()
    assert jlr.fit(X[:321], Y[:321], solver="bfgs").converged
    assert not compilations


def test_a_solver_that_does_not_declare_l1_is_refused():
    with pytest.raises(ValueError, match="cannot take l1"):
        jlr.fit(X, Y, solver=Backtracking(1.0), l1=0.1)


def test_a_solvers_exception_propagates():
    with pytest.raises(ZeroDivisionError):
        jlr.fit(X, Y, solver=WithExtraWork(lambda *_: 1 / 0))


@allow_unconverged
@pytest.mark.parametrize("batch_size", [None, 100])
def test_sophia_counts_its_hessian_products(batch_size):
    sophia = Optax(optax.contrib.sophia(0.02, update_interval=2), batch_size)
    fit = jlr.fit(X, Y, solver=sophia, max_iter=60, trace=True)
    assert fit.cost < 1.05 * jlr.fit(X, Y).cost
    assert fit.trace.passes[-1] >= 90


def test_a_transformation_that_needs_other_arguments_is_refused():
    transformation = optax.GradientTransformationExtraArgs(
        lambda _: (), lambda update, state, params, *, data, **_: (update, state)
    )
    with pytest.raises(TypeError, match=r"needs more than value.*'data'"):
        jlr.fit(X, Y, solver=transformation)


@allow_unconverged
@pytest.mark.parametrize("layout", ["small", "C", "F"])
def test_an_epoch_sees_every_row_once(layout):
    n_rows = 512 if layout == "small" else 140_032
    X, y = jlr.datasets.independent(n_rows, 4)
    weights = np.arange(n_rows) % 3
    options = {"weights": weights, "precondition": False, "max_iter": 1}
    # Steps so small that the epoch is one step down the sum of its batches' gradients.
    solver = Optax(optax.sgd(1e-9 / (n_rows // 64)), batch_size=64)
    epoch = jlr.fit(np.asfortranarray(X) if layout == "F" else X, y, solver=solver, **options)
    slopes = weights * (y - 0.5) / weights.sum()
    np.testing.assert_allclose(epoch.coef, 1e-9 * slopes @ X, rtol=1e-6)


@allow_unconverged
def test_minibatches_are_seeded_and_take_schedules():
    adam = optax.adam(optax.cosine_decay_schedule(0.1, 60 * 16))

    def fit_with_seed(seed):
        return jlr.fit(X, Y, solver=Optax(adam, 32, seed), max_iter=60, trace=True)

    first = fit_with_seed(0)
    np.testing.assert_array_equal(fit_with_seed(0).params, first.params)
    assert (fit_with_seed(1).params != first.params).all()
    np.testing.assert_array_equal(np.diff(first.trace.passes), 1)
    assert first.cost == pytest.approx(jlr.fit(X, Y).cost, rel=1e-4)


def probit(logit, y):
    return -y * log_ndtr(logit) - (1 - y) * log_ndtr(-logit)


@pytest.mark.parametrize("solver", SOLVERS)
def test_probit_matches_statsmodels(solver):
    expected = sm.Probit(Y, sm.add_constant(X)).fit(disp=0)
    fit = jlr.fit(X, Y, loss=probit, solver=solver)
    assert fit.converged
    assert fit.cost == pytest.approx(-expected.llf / 500, rel=1e-8)
    assert np.max(abs(fit.params - expected.params) / expected.bse) < 0.01


def test_another_loss_on_large_data():
    X, y = jlr.datasets.correlated(140_001, 6)
    fit = jlr.fit(X, y, loss=lambda logit, y: (logit - y) ** 2)
    np.testing.assert_allclose(fit.params, np.linalg.lstsq(sm.add_constant(X), y)[0], rtol=1e-6)


def test_what_is_only_logistic_is_refused():
    fit = jlr.fit(X, Y, loss=probit)
    assert fit.decision_function(X).shape == (500,)
    for function in (jlr.evaluate, jlr.summary, jlr.stats.marginal_effects, jlr.plot.calibration):
        with pytest.raises(ValueError, match="logistic loss only"):
            function(fit, X, Y)
    for predict in (fit.predict, fit.predict_proba):
        with pytest.raises(ValueError, match="logistic loss only"):
            predict(X)


@pytest.mark.parametrize("runs_on_host", [True, False])
@pytest.mark.parametrize("make_result", [lambda point: point, lambda point: (point.params, None)])
def test_a_step_that_returns_no_point_and_state_is_refused(make_result, runs_on_host):
    class MalformedSolver:
        traits = Traits(runs_on_host=runs_on_host)

        def init(self, objective, params):
            return objective.evaluate(params), None

        def step(self, objective, point, state):
            return make_result(point)

    with pytest.raises(TypeError, match=r"must return \(point, state\)"):
        jlr.fit(X, Y, solver=MalformedSolver())
