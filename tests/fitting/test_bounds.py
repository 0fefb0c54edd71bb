"""`lower_bounds` and `upper_bounds`, against glmnet and SciPy's L-BFGS-B."""

import json

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import optimize, sparse, special

import jaxlogreg as jlr
from jaxlogreg.cli import main
from jaxlogreg.data import placement
from jaxlogreg.inputs.reading import Data, read_table
from jaxlogreg.inputs.schema import INTERCEPT
from jaxlogreg.model_selection.resampler import Resampler
from tests.support import shared_file


def make_data(row_count=300, column_count=6, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(row_count, column_count)) + 0.7 * rng.normal(size=(row_count, 1))
    logits = X[:, :6] @ np.array([1, -1, 0.5, -0.5, 0.05, 0])
    return X, 1.0 * (rng.random(row_count) < special.expit(logits))


X, Y = make_data()
LOWER, UPPER = np.array([0, -0.3, -np.inf, 0, 0.2, -1]), np.array([0.7, 1, np.inf, np.inf, 1, -0.1])
BOUNDS = {"lower_bounds": LOWER, "upper_bounds": UPPER}


def solve_reference(X, y, lower, upper, l1=0.0, l2=0.0, weights=None, offset=0.0):
    """Return the parameters and the cost. Each coefficient is a positive minus a negative part."""
    count = X.shape[1]
    lower, upper, l1 = (np.broadcast_to(values, count) for values in (lower, upper, l1))
    weights = np.full(len(y), 1 / len(y)) if weights is None else weights / weights.sum()

    def evaluate(parts):
        positive, negative = np.split(parts[1:], 2)
        coef = positive - negative
        logits = parts[0] + X @ coef + offset
        slopes = weights * (special.expit(logits) - y)
        gradient = slopes @ X + l2 * coef
        cost = weights @ (np.logaddexp(0, logits) - y * logits) + (l2 * coef) @ coef / 2
        gradients = np.concatenate([[slopes.sum()], l1 + gradient, l1 - gradient])
        return cost + l1 @ (positive + negative), gradients

    bounds = optimize.Bounds(
        *(
            np.r_[end, np.r_[a, -b].clip(0)]
            for end, a, b in ((-np.inf, lower, upper), (np.inf, upper, lower))
        )
    )
    options = {"ftol": 0, "gtol": 1e-12}
    result = optimize.minimize(
        evaluate, np.zeros(2 * count + 1), jac=True, bounds=bounds, options=options
    )
    return np.append(result.x[0], np.subtract(*np.split(result.x[1:], 2))), result.fun


def assert_matches(params, expected, lower=LOWER, upper=UPPER, atol=2e-5):
    np.testing.assert_allclose(params, expected, atol=atol)
    is_at_kink = (expected[1:] == lower) | (expected[1:] == upper) | (expected[1:] == 0)
    assert is_at_kink.any()
    np.testing.assert_array_equal(params[1:][is_at_kink], expected[1:][is_at_kink])


def test_matches_glmnet():
    case = json.loads(shared_file("models.json").read_text())["bounds"]
    table = pd.read_csv(shared_file(case["file"]))
    bounds = {"lower_bounds": case["lower"], "upper_bounds": case["upper"]}
    fit = jlr.fit(table[case["features"]], table[case["target"]], l1=case["l1"], **bounds)
    assert fit.converged
    assert_matches(fit.params, np.array(case["params"]), 0, 0.1, atol=1e-5)


@pytest.mark.parametrize("penalty", [{}, {"l2": 0.05}, {"l1": 0.02}, {"l1": 0.01, "l2": 0.02}])
@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
def test_matches_scipy_with_weights_and_offset(penalty, container):
    rng = np.random.default_rng(1)
    options = {"weights": rng.random(len(Y)), "offset": rng.normal(size=len(Y)), **penalty}
    fit = jlr.fit(container(X), Y, **BOUNDS, **options)
    assert fit.gap <= 1e-8
    assert_matches(fit.params, solve_reference(X, Y, LOWER, UPPER, **options)[0])


def test_bounds_are_in_the_units_of_the_columns():
    units, factors = np.array([1e-3, 7, 1e4, 0.3, 11, 1]), np.array([1, 0, 2, 1, 1, 0.5])
    lower, upper = LOWER / units, UPPER / units
    options = {"standardize": True, "penalty_factors": factors, "l1": 0.01}
    fit = jlr.fit(X * units, Y, lower_bounds=lower, upper_bounds=upper, **options)
    expected = solve_reference(X, Y, LOWER, UPPER, 0.01 * factors * X.std(0))[0]
    np.testing.assert_allclose(fit.params * np.append(1, units), expected, atol=1e-5)
    assert fit.coef[[1, 3, 4]].tolist() == [lower[1], 0, lower[4]]


@pytest.mark.parametrize(
    ("shape", "penalty", "route"),
    [
        ((60, 700), {"l1": 0.02}, "working set"),
        ((30, 4200), {"l2": 1.0}, "proximal Newton"),
        ((40_000, 8), {}, "sample"),
    ],
)
def test_each_route_bounds_its_true_gap(shape, penalty, route):
    X, y = make_data(*shape)
    fit = jlr.fit(X, y, lower_bounds=0, upper_bounds=0.3, **penalty)
    assert fit.converged
    assert route in str(fit.plan)
    assert (fit.coef.min(), fit.coef.max() <= 0.3) == (0, True)
    assert fit.cost <= solve_reference(X, y, 0, 0.3, **penalty)[1] * (1 + fit.gap + 1e-14)


@pytest.mark.parametrize("seed", range(8))
def test_a_loose_tol_is_still_a_bound(seed):
    X, y = make_data(80, 6, seed)
    fit = jlr.fit(X, y, solver="fista", tol=1e-2, l1=0.01 * (seed % 2), **BOUNDS)
    minimum = solve_reference(X, y, LOWER, UPPER, 0.01 * (seed % 2))[1]
    assert -1e-12 <= fit.cost / minimum - 1 <= fit.gap <= 1e-2


@pytest.mark.parametrize("name", ["l1", "l2"])
@pytest.mark.parametrize("backend", ["numpy", "jax"])
def test_path(name, backend, monkeypatch):
    monkeypatch.setattr(placement, "is_accelerator", lambda devices: backend == "jax")
    device = jax.devices("cpu")[0] if backend == "jax" else None
    penalties = np.geomspace(0.03, 0.01, 4)
    path = jlr.path(X, Y, **{name: penalties}, device=device, **BOUNDS)
    for fit, value in zip(path.fits, penalties, strict=True):
        assert (fit.converged, fit.plan.backend) == (True, backend)
        assert_matches(fit.params, solve_reference(X, Y, LOWER, UPPER, **{name: value})[0])


def test_screened_path():
    X, y = make_data(60, 900)
    path = jlr.path(X, y, l1=np.geomspace(0.2, 0.02, 12), lower_bounds=0, upper_bounds=0.3)
    assert path.converged.all()
    assert_matches(path.params[-1], solve_reference(X, y, 0, 0.3, 0.02)[0], 0, 0.3, 1e-4)


@pytest.mark.parametrize("factors", [None, [1, 0, 1, 1, 1, 1]])
def test_default_grid_starts_where_the_first_coefficient_moves(factors):
    top = jlr.path(X, Y, l1="auto", n_penalties=3, penalty_factors=factors, **BOUNDS).penalties[0]
    is_penalised, start = np.array(factors or [1] * 6) > 0, np.clip(0, LOWER, UPPER)
    for l1, expected in (top, False), (0.999 * top, True):
        fit = jlr.fit(X, Y, l1=l1, penalty_factors=factors, tol=1e-12, **BOUNDS)
        assert (fit.coef != start)[is_penalised].any() == expected


@pytest.mark.filterwarnings("ignore::jaxlogreg.TuningWarning")
def test_tune_and_bootstrap():
    best = jlr.tune(X, Y, "l1", penalties=[0.03, 0.01, 0.003], **BOUNDS).best
    assert_matches(best.params, solve_reference(X, Y, LOWER, UPPER, best.l1)[0])
    weights = next(Resampler(read_table(Data(X, Y))[0], "none").draw_weights(0, range(3)))
    for params, row in zip(jlr.bootstrap(X, Y, 3, **BOUNDS).params, weights, strict=True):
        assert_matches(params, solve_reference(X, Y, LOWER, UPPER, weights=row)[0], atol=3e-4)


def test_solvers_with_a_prox_converge():
    race = jlr.compare(X, Y, ["prox-newton", "fista", "cd"], l2=0.05, **BOUNDS)
    assert all(row["converged"] for row in race.rows())
    X_sparse = sparse.random_array((3000, 70), density=0.05, rng=0, format="csr")
    options = {"l2": 0.01, "lower_bounds": 0.01, "upper_bounds": 0.03}
    fit = jlr.fit(X_sparse, np.resize(Y, 3000), solver="saga", **options)
    assert (fit.converged, fit.coef.min(), fit.coef.max()) == (True, 0.01, 0.03)


def test_penalised_classes_each_have_the_bounds():
    y = Y + (X[:, 2] > 1)
    fit = jlr.fit(X, y, l1=0.005, lower_bounds=0, upper_bounds=0.9)
    gradient = (fit.predict_proba(X) - np.eye(3)[y.astype(int)]).T @ X / len(y)
    assert (fit.converged, fit.coef.min(), fit.coef.max()) == (True, 0, 0.9)
    np.testing.assert_allclose((fit.coef - gradient - 0.005).clip(0, 0.9), fit.coef, atol=1e-6)
    with pytest.raises(ValueError, match="common shift"):
        jlr.fit(X, y, lower_bounds=0)


def test_a_bound_that_blocks_the_separating_direction_gives_a_fit():
    X_separated = np.column_stack([X[:, :2], Y * (X[:, 2] > 1)])
    for upper in 2, 15:
        fit = jlr.fit(X_separated, Y, upper_bounds=[np.inf, np.inf, upper])
        assert (fit.converged, fit.coef[2]) == (True, upper)
    with pytest.raises(jlr.SeparationError, match="x2"):
        jlr.fit(X_separated, Y, lower_bounds=0)
    # Of two separating columns, the error names only the one that has no bound.
    both = np.column_stack([X_separated, (1 - Y) * (X[:, 3] > 1)])
    with pytest.raises(jlr.SeparationError) as caught:
        jlr.fit(both, Y, upper_bounds={"x2": 2})
    assert caught.value.columns == ["x3"]


def test_a_collinear_column_is_dropped_only_if_no_bound_is_affected():
    X_collinear = np.column_stack([X[:, :2], -X[:, 1]])
    with pytest.raises(ValueError, match=r"collinear in .*x1.*x2"):
        jlr.fit(X_collinear, Y, lower_bounds=0)
    with pytest.warns(jlr.CollinearityWarning):
        fit = jlr.fit(X_collinear, Y, upper_bounds={"x0": 0.5})
    assert (fit.converged, fit.aliased, fit.coef[0]) == (True, ["x2"], 0.5)


TABLE = pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "g": list("pqr") * 100, "y": Y})


def test_names_saving_summary_and_command_line(tmp_path, capsys):
    level = jlr.fit("y ~ a + b + g", TABLE).names[-1]
    fit = jlr.fit("y ~ a + b + g", TABLE, lower_bounds={"g": 3, level: 2}, upper_bounds={"a": 0.1})
    assert fit.coef[[0, 2, 3]].tolist() == [0.1, 3, 2]
    fit.save(tmp_path / "model.json")
    loaded = jlr.load(tmp_path / "model.json")
    assert loaded.model.lower_bounds.tolist() == [-np.inf, -np.inf, 3, 2]
    assert "No errors or p-values: the bounds" in str(jlr.summary(loaded, TABLE))
    for call in (
        lambda: jlr.summary(loaded, TABLE).std_errors,
        lambda: jlr.summary(loaded, TABLE, cov="HC0"),
        lambda: jlr.stats.lr_test(jlr.fit("y ~ a", TABLE), loaded),
    ):
        with pytest.raises(ValueError, match="bounds"):
            call()
    TABLE.to_csv(tmp_path / "table.csv", index=False)
    flags = ["--target", "y", "--json", "--lower-bounds", "-0.2", "--upper-bounds", "a=0.1"]
    assert main(["fit", str(tmp_path / "table.csv"), *flags]) == 0
    assert json.loads(capsys.readouterr().out)["params"][1:3] == [0.1, -0.2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lower_bounds": 1, "upper_bounds": 0}, "no coefficient of 'x0'"),
        ({"lower_bounds": np.nan}, "no coefficient"),
        ({"lower_bounds": [0, 0]}, "must have 6 values"),
        ({"upper_bounds": {"z": 1}}, "names 'z'"),
        ({"upper_bounds": {INTERCEPT: 1}}, "intercept takes no bound"),
        ({"lower_bounds": 0, "solver": "newton"}, "cannot take bounds"),
        ({"lower_bounds": 0, "firth": True}, "firth"),
        ({"lower_bounds": 0, "l1": 0.1, "l1_groups": "terms"}, "l1_groups"),
    ],
)
def test_invalid_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        jlr.fit(X, Y, **options)


def test_solve_has_derivatives_in_the_bounds_and_the_penalty():
    def solve(shift, l1):
        return jlr.solve(X, Y, l1=l1, lower_bounds=LOWER + shift, upper_bounds=UPPER).params

    def solve_expected(shift, l1):
        return solve_reference(X, Y, LOWER + shift, UPPER, l1)[0]

    with jax.enable_x64(True):
        params, tangent = jax.jvp(solve, (0.01, 0.02), (1.0, 0.5))
        assert jlr.cost(np.zeros(7), X, Y, **BOUNDS) == np.inf
    assert_matches(np.asarray(params), solve_expected(0.01, 0.02), LOWER + 0.01)
    expected = (solve_expected(0.0102, 0.0201) - solve_expected(0.0098, 0.0199)) / 4e-4
    np.testing.assert_allclose(tangent, expected, atol=2e-3)
