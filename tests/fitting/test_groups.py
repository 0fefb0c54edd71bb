"""`l1_groups`, against the optimality conditions and a plain proximal gradient method."""

import json

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import sparse, special

import jaxlogreg as jlr
from jaxlogreg.cli import main
from jaxlogreg.data import placement
from jaxlogreg.inputs.reading import Data, read_table
from jaxlogreg.model_selection.resampler import Resampler


def make_data(row_count=300, column_count=9, seed=0, common=0.7):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(row_count, column_count)) + common * rng.normal(size=(row_count, 1))
    logits = X[:, :5] @ np.array([1, -1, 0.5, -0.5, 0.1])
    return X, 1.0 * (rng.random(row_count) < special.expit(logits))


X, Y = make_data()
GROUPS = np.array([0, 0, 1, 0, 1, 2, 3, 3, 2])


def compute_norms(values, groups):
    return np.sqrt(np.bincount(groups, values**2))


def solve_reference(X, y, groups, l1, l2=0.0, weights=None, offset=0.0):
    """Return the parameters and the cost."""
    weights = np.full(len(y), 1 / len(y)) if weights is None else weights / weights.sum()
    design, thresholds = np.column_stack([np.ones(len(y)), X]), l1 * np.sqrt(np.bincount(groups))
    step_size = 1 / (np.linalg.norm(design.T * np.sqrt(weights), 2) ** 2 / 4 + l2)
    params = np.zeros(design.shape[1])
    for _ in range(20_000):
        new = (
            params - step_size * (weights * (special.expit(design @ params + offset) - y)) @ design
        )
        new[1:] -= step_size * l2 * params[1:]
        norms = np.maximum(compute_norms(new[1:], groups), 1e-300)
        new[1:] *= (1 - step_size * thresholds / norms).clip(0)[groups]
        params, change = new, abs(new - params).max()
        if change < 1e-13:
            break
    logits, coef = design @ params + offset, params[1:]
    loss = weights @ (np.logaddexp(0, logits) - y * logits)
    return params, loss + l2 * coef @ coef / 2 + thresholds @ compute_norms(coef, groups)


def assert_matches(params, expected, atol=2e-5):
    np.testing.assert_allclose(params, expected, atol=atol)
    np.testing.assert_array_equal(params == 0, expected == 0)


def assert_optimal(fit, X, y, groups, rtol=2e-3):
    """Each group's gradient is its threshold times a subgradient of the norm."""
    residuals = fit.predict_proba(X) - np.eye(len(fit.classes))[y.astype(int)]
    gradient = (X.T @ residuals).T[int(fit.is_binary) :].ravel() / len(y)
    coef = fit.coef.ravel()
    groups = np.resize(groups, len(coef))
    ratios = (gradient + fit.l2 * coef) / (fit.l1 * np.sqrt(np.bincount(groups)))[groups]
    norms = compute_norms(coef, groups)[groups]
    assert fit.converged
    assert fit.gap <= 1e-8
    assert compute_norms(ratios, groups).max() <= 1 + rtol
    np.testing.assert_allclose(-ratios[norms > 0], coef[norms > 0] / norms[norms > 0], atol=rtol)


@pytest.mark.parametrize("l2", [0, 0.03])
def test_matches_reference_with_weights_and_offset(l2):
    rng = np.random.default_rng(1)
    options = {"weights": rng.random(len(Y)), "offset": rng.normal(size=len(Y)), "l2": l2}
    fit = jlr.fit(X, Y, l1=0.04, l1_groups=list("aababcddc"), **options)
    expected, cost = solve_reference(X, Y, GROUPS, 0.04, **options)
    assert 0 < np.count_nonzero(fit.coef) < 9
    assert_matches(fit.params, expected)
    assert fit.cost == pytest.approx(cost, rel=1e-9)


def test_groups_of_one_are_the_lasso():
    fit = jlr.fit(X, Y, l1=0.02, l1_groups=range(9))
    assert_matches(fit.params, jlr.fit(X, Y, l1=0.02).params)


@pytest.mark.parametrize("options", [{}, {"solver": "fista", "precondition": False, "tol": 1e-11}])
def test_standardize_removes_the_units(options):
    units = np.geomspace(*((0.5, 3) if options else (1e-5, 1e6)), 9)
    fit = jlr.fit(X * units, Y, l1=0.03, l1_groups=GROUPS, standardize=True, **options)
    expected = solve_reference(X / X.std(0), Y, GROUPS, 0.03)[0]
    assert fit.converged
    assert_matches(fit.params * np.append(1, units * X.std(0)), expected, 1e-4)


def test_penalty_factors_scale_a_group_or_free_a_column():
    factors = np.where(GROUPS == 0, 2.0, 1)
    fit = jlr.fit(X, Y, l1=0.02, l1_groups=GROUPS, penalty_factors=factors)
    expected = solve_reference(X / factors, Y, GROUPS, 0.02)[0]
    assert_matches(fit.params * np.append(1, factors), expected)
    fit = jlr.fit(X, Y, l1=1, l1_groups=GROUPS, penalty_factors={"x0": 0})
    assert_matches(fit.params, np.append(jlr.fit(X[:, :1], Y).params, np.zeros(8)))


@pytest.mark.filterwarnings("ignore::jaxlogreg.CollinearityWarning")
@pytest.mark.parametrize("seed", range(12))
def test_correlated_duplicated_and_unequal_columns(seed):
    rng = np.random.default_rng(seed)
    X, y = make_data(rng.choice([25, 200]), 40, seed, common=rng.choice([0, 3, 30]))
    X[:, 7], X[:, 8] = X[:, 0], 0
    X *= 10 ** rng.uniform(-1, 1, 40)
    groups = np.unique(rng.integers(0, 12, 40), return_inverse=True)[1]
    assert_optimal(jlr.fit(X, y, l1=10 ** rng.uniform(-3, -1), l1_groups=groups), X, y, groups)


@pytest.mark.parametrize("seed", range(6))
def test_a_loose_tol_is_still_a_bound(seed):
    X, y = make_data(80, 9, seed)
    fit = jlr.fit(X, y, l1=0.03, l1_groups=GROUPS, solver="fista", tol=1e-2)
    assert -1e-12 <= fit.cost / solve_reference(X, y, GROUPS, 0.03)[1] - 1 <= fit.gap <= 1e-2


@pytest.mark.parametrize(
    ("shape", "container", "route"),
    [
        ((60, 900), np.asarray, "working set"),
        ((200, 900), sparse.csr_array, "working set"),
        ((40_000, 9), np.asarray, "sample"),
    ],
)
def test_each_route_is_optimal(shape, container, route):
    X, y = make_data(*shape)
    groups = np.arange(shape[1]) // 3
    fit = jlr.fit(container(X), y, l1=0.02, l1_groups=groups)
    assert route in str(fit.plan)
    assert_optimal(fit, X, y, groups)


def test_stream_with_no_hessian():
    X, y = make_data(30, 4200)
    groups = np.arange(4200) // 6
    fit = jlr.fit(jlr.Stream(lambda: [(X, y)]), l1=0.1, l1_groups=groups)
    assert not fit.plan.has_hessian
    assert_optimal(fit, X, y, groups)


@pytest.mark.parametrize(("option", "groups"), [("classes", np.arange(9)), (GROUPS, GROUPS)])
def test_a_group_spans_the_classes(option, groups):
    y = Y + (X[:, 2] > 1)
    fit = jlr.fit(X, y, l1=0.025, l1_groups=option)
    assert_optimal(fit, X, y, groups)
    assert set(np.count_nonzero(fit.coef, axis=0)) == {0, 3}


@pytest.mark.parametrize(("shape", "l2"), [((300, 9), 0), ((300, 60), 0.01), ((60, 900), 0)])
def test_default_grid_starts_at_the_first_entry(shape, l2):
    X, y = make_data(*shape)
    groups = np.arange(shape[1]) // 3
    path = jlr.path(X, y, l1="auto", l2=l2, l1_groups=groups, n_penalties=15)
    top = compute_norms((y - y.mean()) @ X / len(y), groups).max() / np.sqrt(3)
    assert path.penalties[0] == pytest.approx(top, rel=1e-5)
    assert not path.fits[0].coef.any()
    for fit in path.fits[:10]:
        assert_optimal(fit, X, y, groups, 0.02)
    assert path.converged.all()


def test_compiled_path(monkeypatch):
    monkeypatch.setattr(placement, "is_accelerator", lambda devices: True)
    penalties = [0.05, 0.03, 0.02]
    path = jlr.path(X, Y, l1=penalties, l1_groups=GROUPS, device=jax.devices("cpu")[0])
    for fit in path.fits:
        assert (fit.converged, fit.plan.backend, fit.plan.is_batch) == (True, "jax", True)
        assert_matches(fit.params, solve_reference(X, Y, GROUPS, fit.l1)[0])


@pytest.mark.filterwarnings("ignore::jaxlogreg.TuningWarning")
def test_tune_and_bootstrap():
    best = jlr.tune(X, Y, "l1", penalties=[0.05, 0.02, 0.005], l1_groups=GROUPS).best
    assert_matches(best.params, solve_reference(X, Y, GROUPS, best.l1)[0])
    weights = next(Resampler(read_table(Data(X, Y))[0], "none").draw_weights(0, range(3)))
    resamples = jlr.bootstrap(X, Y, 3, l1=0.03, l1_groups=GROUPS).params
    for params, row in zip(resamples, weights, strict=True):
        assert_matches(params, solve_reference(X, Y, GROUPS, 0.03, weights=row)[0], 3e-4)


def test_solvers_with_a_prox_converge():
    race = jlr.compare(X, Y, ["prox-newton", "fista", "saga"], l1=0.03, l1_groups=GROUPS, seeds=1)
    assert all(row["converged"] for row in race.rows())


def test_terms_saving_and_command_line(tmp_path, capsys):
    table = pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "g": list("pqrs") * 75, "y": Y})
    fit = jlr.fit("y ~ poly(a, 2) + b + g", table, l1=0.005, l1_groups="terms")
    fit.save(tmp_path / "model.json")
    groups = jlr.load(tmp_path / "model.json").model.l1_groups
    assert groups.tolist() == [0, 0, 1, 2, 2, 2]
    table.to_csv(tmp_path / "table.csv", index=False)
    flags = ["--target", "y", "--json", "--l1", "0.05", "--l1-groups", "a=size,b=size"]
    assert main(["fit", str(tmp_path / "table.csv"), *flags]) == 0
    expected = np.append(solve_reference(X[:, :2], Y, np.zeros(2, int), 0.05)[0], np.zeros(3))
    assert_matches(np.array(json.loads(capsys.readouterr().out)["params"]), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"l1": 0}, "needs l1 above 0"),
        ({"l1_groups": [0, 1]}, "must have 9 values"),
        ({"l1_groups": "columns"}, '"terms", "classes"'),
        ({"l1_groups": [np.nan] * 9}, "missing label"),
        ({"l1_groups": {"z": 0}}, "names 'z'"),
        ({"solver": "cd"}, "cannot take l1_groups"),
        ({"solver": "saga"}, "sparse or categorical"),
    ],
)
def test_invalid_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        jlr.fit(sparse.csr_array(X), Y, **{"l1": 0.1, "l1_groups": GROUPS} | options)


def test_solve_has_derivatives():
    expected, cost = solve_reference(X, Y, GROUPS, 0.04)
    with jax.enable_x64(True):
        params, pull_back = jax.vjp(
            lambda l1: jlr.solve(X, Y, l1=l1, l1_groups=GROUPS).params, 0.04
        )
        (derivative,) = pull_back(np.arange(10.0))
        assert jlr.cost(expected, X, Y, l1=0.04, l1_groups=GROUPS) == pytest.approx(cost, rel=1e-12)
    assert_matches(np.asarray(params), expected)
    high, low = (solve_reference(X, Y, GROUPS, 0.04 + change)[0] for change in (1e-5, -1e-5))
    assert derivative == pytest.approx((high - low) @ np.arange(10) / 2e-5, rel=1e-3)
