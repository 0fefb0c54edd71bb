import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxlogreg as jlr
from tests.support import SOLVERS, reference, table_t


@pytest.mark.parametrize("solver", SOLVERS)
def test_endometrial(solver):
    case, X, y, _ = reference("endometrial")
    fit = jlr.fit(X, y, firth=True, solver=solver)
    assert fit.converged
    assert -79 * fit.cost == pytest.approx(case["firth"]["penalized_loglik"], rel=2e-8)
    if solver in ("auto", "newton"):
        np.testing.assert_allclose(fit.params, case["firth"]["coef"], rtol=1e-6)


def test_it_adds_a_half_to_each_cell_of_a_table():
    X, y = table_t()
    expected = [-1.066351, 3.464247]
    np.testing.assert_allclose(jlr.fit(X[:45], y[:45], firth=True).params, expected, atol=1e-6)
    grouped = jlr.fit([[0], [1]], [0.25, 1], weights=[40, 5], firth=True)
    np.testing.assert_allclose(grouped.params, expected, atol=1e-6)
    with pytest.warns(jlr.CollinearityWarning):
        repeated = jlr.fit(np.hstack([X, X])[:45], y[:45], firth=True)
    np.testing.assert_allclose(repeated.params, [*expected, 0], atol=1e-6)


@pytest.mark.parametrize("n_rows", [30, 140_001])
def test_it_is_a_stationary_point_under_complete_separation(n_rows):
    X, _ = jlr.datasets.independent(n_rows, 3)
    y, offset = X[:, 0] + X[:, 1] > 0, X[:, 2] ** 2 / 10
    fit = jlr.fit(X, y, firth=True, offset=offset)

    def penalised(a):
        information = n_rows * jax.hessian(jlr.cost)(a, X, y, offset=offset)
        return jlr.cost(a, X, y, offset=offset) - jnp.linalg.slogdet(information)[1] / (2 * n_rows)

    with jax.enable_x64(True):
        value, grad = jax.jit(jax.value_and_grad(penalised))(fit.params)
    assert fit.converged
    assert fit.cost == pytest.approx(float(value), rel=1e-8)
    assert np.abs(np.asarray(grad)).max() < 1e-8


@pytest.mark.parametrize("clash", [{"l2": 0.1}, {"loss": lambda z, y: z**2}], ids=["l2", "loss"])
def test_what_it_cannot_be_combined_with(clash):
    with pytest.raises(ValueError, match=f"firth=True.*{next(iter(clash))}"):
        jlr.fit(*table_t(), firth=True, **clash)


def make_table_with_remote_row():
    X, y = table_t()
    return np.append(X, 50.0)[:, None], np.append(y, 1)


def compute_firth_costs(X, y, intercepts, slopes):
    """For one column, on a grid. It is minus the penalised log-likelihood."""
    x = X[:, 0]
    logits = np.asarray(intercepts)[..., None] + np.asarray(slopes)[..., None] * x
    curvatures = np.exp(-np.logaddexp(0, logits) - np.logaddexp(0, -logits))
    determinants = curvatures.sum(-1) * (curvatures @ x**2) - (curvatures @ x) ** 2
    return (np.logaddexp(0, logits) - y * logits).sum(-1) - np.log(determinants) / 2


def test_a_remote_row_does_not_trap_the_fit_in_a_worse_minimum():
    X, y = make_table_with_remote_row()
    assert jlr.fit(X, y, firth=True).coef[0] == pytest.approx(2.132703, abs=1e-6)
    with jax.enable_x64(True):
        assert jlr.solve(X, y, firth=True).params[1] == pytest.approx(2.132703, abs=1e-6)


def test_a_constrained_refit_finds_the_lowest_minimum():
    X, y = make_table_with_remote_row()
    fit = jlr.fit(X, y, firth=True)
    slopes, lowest = np.linspace(-1, 5, 6001), compute_firth_costs(X, y, *fit.params)
    for intercept in jlr.stats.profile_interval(fit, X, y)[0]:
        deviance = 2 * (compute_firth_costs(X, y, intercept, slopes).min() - lowest)
        assert deviance == pytest.approx(3.841459, abs=1e-3)


@pytest.mark.parametrize("seed", range(30))
def test_skewed_columns_reach_the_lowest_minimum_on_a_grid(seed):
    rng = np.random.default_rng(seed)
    X = np.exp(2 * rng.normal(size=(25, 1)))
    y = np.append(X[2:, 0] + rng.logistic(size=23) > 1, [0, 1]).astype(int)
    slopes = np.geomspace(1e-3, 10, 120)
    with np.errstate(all="ignore"):
        costs = compute_firth_costs(
            X, y, np.linspace(-4, 3, 70)[:, None], np.append(slopes, -slopes)
        )
    assert (
        compute_firth_costs(X, y, *jlr.fit(X, y, firth=True).params)
        <= costs[np.isfinite(costs)].min() + 1e-6
    )
