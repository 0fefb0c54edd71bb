"""The ordinal and conditional families in JAX programs, on devices and on the command line."""

import json

import jax
import numpy as np
import pandas as pd
import pytest

import jaxlogreg as jlr
from jaxlogreg.cli import main
from tests.families import test_conditional, test_ordinal


@pytest.fixture(params=["ordinal", "conditional"])
def problem(request):
    """X, y, the options of `fit`, and the further ones of `solve`."""
    if request.param == "ordinal":
        return *test_ordinal.make_data(), {"family": "ordinal"}, {"n_classes": 3}
    # Groups of three need few kernels, and so compile quickly.
    X, y, groups = test_conditional.make_data(size=3)
    return X, y, {"family": "conditional", "groups": groups}, {}


def test_cost_and_covariance_match_the_fit(problem):
    X, y, options, _ = problem
    fit = jlr.fit(X, y, **options)
    with jax.enable_x64(True):
        cost, gradient = jax.value_and_grad(jlr.cost)(fit.params, X, y, **options)
        cov = jlr.covariance(fit.params, X, y, **options)
        np.testing.assert_allclose(cost, fit.cost, rtol=1e-12)
        np.testing.assert_allclose(gradient, 0, atol=1e-7)
        np.testing.assert_allclose(cov, jlr.summary(fit, X, y).cov, rtol=1e-5)


def test_solve_has_the_derivatives_of_the_optimum(problem):
    X, y, options, more = problem
    low, middle, high = (jlr.fit(X, y, l2=l2, **options).params for l2 in (0.0499, 0.05, 0.0501))
    with jax.enable_x64(True):
        params, pull_back = jax.vjp(lambda l2: jlr.solve(X, y, l2, **options, **more).params, 0.05)
        np.testing.assert_allclose(params, middle, atol=1e-6)
        [derivative] = pull_back(middle)
        np.testing.assert_allclose(derivative, (high - low) @ middle / 2e-4, rtol=1e-3)


def test_solve_in_float32_reports_separation(problem):
    X, y, options, more = problem
    X, expected = X.astype(np.float32), jlr.fit(X, y, **options).params
    solution = jlr.solve(X, y, **options, **more)
    assert solution.converged
    np.testing.assert_allclose(solution.params, expected, atol=1e-3)
    X[:, 2] = y
    assert jlr.solve(X, y, **options, **more).status == jlr.Status.SEPARATED


def test_traced_cost_of_groups_with_several_cases():
    X, y, groups = test_conditional.make_data(2, 8)
    coef = np.array([1.0, -2, 0.5])
    _, sizes, losses, gradients, _ = test_conditional.enumerate_groups(coef, X, y, groups)
    with jax.enable_x64(True):
        cost, gradient = jax.value_and_grad(jlr.cost)(
            coef, X, y, family="conditional", groups=groups
        )
        np.testing.assert_allclose(cost, losses.sum() / sizes.sum(), rtol=1e-12)
        np.testing.assert_allclose(gradient, gradients.sum(0) / sizes.sum(), rtol=1e-10)


def test_pure_functions_refuse_what_they_cannot_trace():
    X, y, groups = test_conditional.make_data()
    with pytest.raises(TypeError, match="constants"):
        jax.jit(lambda y: jlr.solve(X, y, family="conditional", groups=groups))(y)
    with pytest.raises(ValueError, match="n_classes"):
        jlr.solve(X, y, family="ordinal")
    assert np.isnan(jlr.cost([0.0, 0, 0, 0], X, 2.0 * y, family="ordinal"))


def test_accelerator_route_gives_the_same_fit(problem, monkeypatch):
    X, y, options, _ = problem
    expected = jlr.fit(X, y, **options)
    monkeypatch.setattr("jaxlogreg.data.placement.is_accelerator", lambda devices: True)
    fit = jlr.fit(X, y, device="cpu", **options)
    assert fit.plan.backend == "jax"
    assert fit.converged
    np.testing.assert_allclose(fit.params, expected.params, atol=1e-5)


@pytest.mark.parametrize("terms", [{"lower_bounds": 0}, {"l1": 0.05, "l1_groups": [0, 1, 1]}])
def test_bounds_and_group_lasso(problem, terms):
    from scipy.optimize import minimize

    X, y, options, _ = problem
    fit = jlr.fit(X, y, **options, **terms)
    assert fit.converged
    with jax.enable_x64(True):

        def compute_cost(params):
            return float(jlr.cost(params, X, y, **options, **terms))

        assert compute_cost(fit.params) == pytest.approx(fit.cost, rel=1e-10)
        assert minimize(compute_cost, fit.params, method="Nelder-Mead").fun > fit.cost * (1 - 1e-8)
    assert "l1" in terms or fit.coef[1] == 0


def test_trace_has_the_norm_of_the_public_gradient(problem):
    X, y, options, _ = problem
    trace = jlr.fit(X + 3, y, trace=True, **options).trace
    with jax.enable_x64(True):
        gradient = jax.grad(jlr.cost)(trace.params[0], X + 3, y, **options)
        assert trace.grad_norm[0] == pytest.approx(np.linalg.norm(gradient))


def test_init_from_a_fit_and_plots(problem):
    X, y, options, _ = problem
    fit = jlr.fit(X, y, **options)
    assert jlr.fit(X, y, init=fit, **options).n_iter < fit.n_iter
    labels = jlr.plot.forest(jlr.summary(fit, X, y)).get_yticklabels()
    assert [label.get_text() for label in labels] == ["x0", "x1", "x2"]
    assert len(jlr.plot.path(jlr.path(X, y, l2=[1, 0.1], **options)).get_legend().texts) == 3


def test_command_line(problem, tmp_path, capsys):
    X, y, options, _ = problem
    table = pd.DataFrame(X).add_prefix("x").assign(y=y.astype(int))
    data, model = str(tmp_path / "table.csv"), str(tmp_path / "model.json")
    flags = ["--family", options["family"]]
    if "groups" in options:
        table["set"], flags = options["groups"], [*flags, "--groups", "set"]
    table.to_csv(data, index=False)
    fit = jlr.fit(X, y, **options)
    assert main(["fit", data, "--target", "y", *flags, "--save", model, "--json"]) == 0
    printed = json.loads(capsys.readouterr().out)
    np.testing.assert_allclose(printed["std_errors"], jlr.summary(fit, X, y).std_errors)
    assert main(["fit", data, "--target", "y", *flags, "--l2", "0.1"]) == 0
    assert options["family"] in capsys.readouterr().out.lower()
    assert main(["predict", model, data]) == 0
    actual = np.loadtxt(capsys.readouterr().out.splitlines(), delimiter=",", skiprows=1)
    expected = fit.predict_proba(X, groups=options.get("groups"))
    np.testing.assert_allclose(actual[:, 1:], expected, atol=1e-9)
