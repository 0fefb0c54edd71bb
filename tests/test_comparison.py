from dataclasses import replace

import matplotlib.pyplot as plt
import numpy as np
import optax
import pandas as pd
import polars as pl
import pytest

import jaxlogreg as jlr
from bench.referee import Referee
from jaxlogreg.solvers import SAGA, GradientDescent, Optax, Sweep
from tests.support import SOLVERS

X, Y, _ = jlr.datasets.two_bands(300)
ADAM = optax.adam(0.1)


@pytest.fixture(scope="module")
def race():
    return jlr.compare(X, Y)


def test_the_gaps_match_the_referee(race):
    referee = Referee(X, Y)
    assert list(race.runs) == SOLVERS
    assert race.optimum == pytest.approx(referee.best_cost, rel=1e-14)
    for row in race.rows():
        assert row["converged"]
        assert row["gap"] == pytest.approx(referee.gap(race.runs[row["solver"]].params), abs=1e-14)
        assert 0 < row["seconds_to_0.01"] <= row["seconds_to_1e-08"] <= row["seconds"]
        assert row["passes"] >= row["iterations"]
        assert row["check_passes"] > 0


def test_it_prints_and_exports(race):
    assert "precondition=False" in repr(race)
    assert pd.DataFrame(race.rows()).shape == pl.DataFrame(race.rows()).shape == (6, 16)
    pd.testing.assert_frame_equal(race.to_frame(), pd.DataFrame(race.rows()))
    assert "&lt;b&gt;" in jlr.compare(X, Y, {"<b>": "newton"})._repr_html_()


def test_curves_begin_at_the_common_start(race):
    curves = pd.DataFrame(race.curves())
    assert " ".join(curves) == "solver value seed iteration passes seconds cost gap grad_norm"
    assert pl.DataFrame(race.curves()).shape == curves.shape
    for label, curve in curves.groupby("solver"):
        trace = race.runs[label].trace
        assert curve.iteration.tolist() == list(range(len(trace) + 1))
        assert curve.passes.tolist() == [0, *trace.passes]
        assert curve.seconds.tolist() == [0, *trace.seconds]
        np.testing.assert_allclose(curve.cost, [np.log(2), *trace.cost], rtol=1e-14)
        start_gradient = (0.5 - Y) @ np.column_stack([np.ones(300), X]) / 300
        expected_norms = [np.linalg.norm(start_gradient), *trace.grad_norm]
        np.testing.assert_allclose(curve.grad_norm, expected_norms)
        np.testing.assert_allclose(curve.gap, curve.cost / race.optimum - 1, atol=1e-14)


def make_minibatch_adam(rate, seed=0):
    return Optax(optax.adam(rate), 50, seed)


def test_seeds_and_values_are_data(compilations):
    def run_and_count(values, seeds):
        compilations.clear()
        race = jlr.compare(X, Y, [Sweep(make_minibatch_adam, values)], max_passes=20, seeds=seeds)
        return race, len(compilations)

    jlr.fit(X, Y)
    race, n_compiled = run_and_count(np.geomspace(1e-3, 30, 10), 5)
    assert n_compiled == run_and_count([0.1], 1)[1] == 2  # init, and step
    [(label, best)], [row] = race.best_values.items(), race.rows()
    last_costs = pd.DataFrame(race.curves()).groupby(["value", "seed"]).cost.last()
    assert len(last_costs) == last_costs.nunique() == 50
    medians = last_costs.groupby("value").median()
    assert best == row["value"] == medians.idxmin()
    assert race.runs[label].cost == medians.min() == last_costs[best, row["seed"]]
    assert f"{best:.3g}" in str(race)
    alone = jlr.compare(X, Y, [make_minibatch_adam(best, row["seed"])], max_passes=20)
    assert alone.rows()[0]["cost"] == pytest.approx(row["cost"], rel=1e-9)


def test_only_random_solvers_repeat():
    entries = {"saga": SAGA(seed=10), "adam": ADAM, "newton": "newton"}
    curves = pd.DataFrame(jlr.compare(X, Y, entries, max_iter=2, seeds=3).curves())
    seeds = {label: sorted(set(curve.seed)) for label, curve in curves.groupby("solver")}
    assert seeds == {"saga": [10, 11, 12], "adam": [0], "newton": [0]}


@pytest.mark.parametrize(
    ("values", "end"), [([1e-3, 1e-2], "largest"), ([1e3, 0.1, 9], "smallest")]
)
def test_a_best_value_at_a_boundary_warns(values, end):
    with pytest.warns(jlr.TuningWarning, match=end):
        race = jlr.compare(X, Y, Sweep(GradientDescent, values), l2=1, max_passes=30)
    assert end in str(race)


def test_of_the_values_that_converge_the_fastest_is_best():
    sweep = Sweep(GradientDescent, [0.5, 6.5, 1.0, 8.0])
    race = jlr.compare(X, Y, {"gd": sweep}, l2=0.1, precondition=True, max_iter=400)
    curves = pd.DataFrame(race.curves())
    passes = curves[curves.gap <= 1e-8].groupby("value").passes.min()
    assert (len(passes), race.best_values) == (3, {"gd": passes.idxmin()})


@pytest.mark.filterwarnings("ignore::jaxlogreg.TuningWarning")
def test_a_sweep_of_what_cannot_be_traced():
    entries = {
        "names": Sweep(str, ["gd", "newton"]),
        "floats": Sweep(lambda rate: optax.sgd(float(rate)), [1e-9, 0.01]),
    }
    assert jlr.compare(X, Y, entries, max_iter=5).best_values == {
        "names": "newton",
        "floats": 0.01,
    }


def test_an_unsupported_entry_is_refused_before_any_runs(compilations):
    with pytest.raises(ValueError, match="cannot take l1"):
        jlr.compare(X, Y, [SAGA(0.123), "newton"], l1=0.1)
    assert not compilations


def test_all_read_large_data_in_the_same_way(monkeypatch):
    monkeypatch.setattr("jaxlogreg.comparison.benchmark._READ_BOUND_ENTRIES", 0)
    for entries, placement in (
        (["auto", "lbfgs"], "memory"),
        (["auto", "newton-cg", ADAM], "device"),
    ):
        runs = jlr.compare(X, Y, entries).runs.values()
        assert {(fit.plan.placement, fit.converged) for fit in runs} == {(placement, True)}


def test_a_formula_with_standardized_penalties():
    table = pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "y": Y})
    options = {"l1": 0.01, "standardize": True, "penalty_factors": {"a": 0}}
    race = jlr.compare("y ~ a * b", table, **options)
    assert race.optimum == pytest.approx(jlr.fit("y ~ a * b", table, **options).cost, rel=1e-8)
    assert [fit.converged for fit in race.runs.values()] == [True, True]


def test_adam_is_the_textbook_adam():
    design, a, state = np.column_stack([X[:, 0] ** 0, X]), np.zeros(3), [0, 0]
    for t in range(1, 6):
        grad = design.T @ (1 / (1 + np.exp(-design @ a)) - Y) / len(Y)
        state = [0.9 * state[0] + 0.1 * grad, 0.999 * state[1] + 0.001 * grad**2]
        a = a - 0.1 * state[0] / (1 - 0.9**t) / (np.sqrt(state[1] / (1 - 0.999**t)) + 1e-8)
    params = jlr.compare(X, Y, {"Adam": ADAM}, max_iter=5).runs["Adam"].params
    np.testing.assert_allclose(params, a, rtol=1e-6)


def test_failures_are_rows():
    race = jlr.compare(
        X, Y, [GradientDescent(1e3), GradientDescent(1e-3), ADAM, ADAM], l2=1, max_passes=200
    )
    assert [(row["solver"], row["status"]) for row in race.rows()][:2] == [
        ("GradientDescent(step_size=1000)", "diverged"),
        ("GradientDescent(step_size=0.001)", "out_of_budget"),
    ]
    assert len(race.runs) == 4
    assert np.isnan(race.rows()[1]["seconds_to_1e-08"])
    assert "diverged" in str(race)


def test_a_budget_of_passes_is_common():
    race = jlr.compare(X, Y, ["gd", "bfgs", "lbfgs", Optax(ADAM, 32)], max_passes=10)
    for row in race.rows():
        assert row["status"] == "out_of_budget"
        assert race.runs[row["solver"]].trace.passes[-2] < 10 <= row["passes"]


def test_a_budget_of_seconds_stops_a_slow_run():
    [row] = jlr.compare(X, Y, [GradientDescent(1e-9)], max_seconds=0.05).rows()
    assert row["status"] == "out_of_budget"


def test_separable_data_reports_cost():
    race = jlr.compare(X, X[:, 0] > 5, ["newton", "gd", "bfgs"], max_passes=50)
    assert "complete separation in column x0" in str(race)
    for row in race.rows():
        assert not row["converged"]
        assert np.isnan(row["gap"])
        assert 0 <= row["cost"] < np.log(2)


def test_it_takes_the_options_of_fit():
    options = {"weights": 1 + np.arange(300) % 3, "offset": X[:, 0] / 5, "precondition": True}
    race = jlr.compare(np.hstack([X, X[:, :1]]), Y, ["lbfgs"], **options)
    assert race.runs["lbfgs"].converged
    assert race.optimum == pytest.approx(jlr.fit(X, Y, **options).cost, rel=1e-12)
    assert "precondition=True" in str(race)
    assert "collinear: column x2" in str(race)


@pytest.mark.parametrize("n_classes", [2, 3])
def test_validation_scores_match_evaluate(n_classes):
    X, y = jlr.datasets.correlated(300, 3, n_classes=n_classes)
    train, held_out, weights = (X[:200], y[:200]), (X[200:], y[200:]), np.arange(100) % 3
    race = jlr.compare(*train, ["lbfgs"], l2=0.1, validation=(*held_out, weights))
    curves, [row] = pd.DataFrame(race.curves()), race.rows()
    assert curves.validation_loss[0] == pytest.approx(np.log(n_classes))
    for iteration in (2, row["iterations"]):
        fit = replace(race.runs["lbfgs"], params=race.runs["lbfgs"].trace.params[iteration - 1])
        expected = jlr.evaluate(fit, *held_out, weights=weights)
        assert curves.validation_loss[iteration] == pytest.approx(expected.log_loss, rel=1e-12)
        assert curves.validation_accuracy[iteration] == pytest.approx(expected.accuracy, rel=1e-12)
    assert row["validation_loss"] == pytest.approx(expected.log_loss, rel=1e-12)
    assert "val. accuracy" in str(race)
    unscored = jlr.compare(*train, ["lbfgs"], l2=0.1)
    assert curves.passes.tolist() == [point["passes"] for point in unscored.curves()]
    for column in ("grad_norm", "validation_loss", "validation_accuracy", "cost"):
        ax = jlr.plot.convergence(race, "passes", y=column)
        np.testing.assert_allclose(ax.lines[0].get_ydata(), curves[column])
    plt.close("all")
    with pytest.raises(ValueError, match="validation="):
        jlr.plot.convergence(unscored, y="validation_loss")
    with pytest.raises(ValueError, match="In validation"):
        jlr.compare(*train, validation=(X[:, :2], y))


def test_a_fixed_budget_labels_no_curve():
    race = jlr.compare(X, Y, ["gd", "lbfgs"], max_passes=3)
    assert {row["status"] for row in race.rows()} == {"out_of_budget"}
    labels = [line.get_label() for line in jlr.plot.convergence(race, "passes").lines]
    plt.close("all")
    assert labels == ["gd", "lbfgs"]


def test_a_grid_compiles_once_for_each_static_value(compilations):
    def make_sgd(step_size, batch_size):
        return Optax(optax.sgd(step_size), batch_size)

    jlr.fit(X, Y)
    compilations.clear()
    grid = Sweep(make_sgd, {"step_size": [1e-4, 0.03, 30.0], "batch_size": [30, 100]})
    with pytest.warns(jlr.TuningWarning, match="best batch_size for SGD") as caught:
        race = jlr.compare(X, Y, {"SGD": grid, "Newton": "newton"}, max_passes=5)
    assert (len(compilations), len(caught)) == (4, 1)
    last_costs = (
        pl.DataFrame(race.curves()).to_pandas().groupby(["step_size", "batch_size"]).cost.last()
    )
    best = dict(zip(["step_size", "batch_size"], last_costs.idxmin(), strict=True))
    assert (last_costs.nunique(), race.best_values) == (6, {"SGD": best})
    assert race.rows()[0].items() >= best.items()
    assert "step_size=0.03, batch_size=" in str(race)
    lines = jlr.plot.convergence(race, "value", y="cost").lines
    plt.close("all")
    assert [line.get_label() for line in lines] == ["SGD, batch_size=30", "SGD, batch_size=100"]
    np.testing.assert_allclose(lines[1].get_ydata(), last_costs[:, 100])


def test_a_malformed_grid_is_refused():
    with pytest.raises(TypeError, match=r"values\['step_size'\] must be a list"):
        Sweep(SAGA, {"step_size": 0.1})
    with pytest.raises(ValueError, match="must map option names"):
        Sweep(SAGA, {})
    with pytest.raises(ValueError, match="'seed' has the name of a column"):
        jlr.compare(X, Y, Sweep(SAGA, {"seed": [1, 2]}))


def test_epochs_that_drop_a_remainder_get_the_same_budget():
    class PartialEpochs:
        traits = jlr.solvers.Traits(runs_on_host=True)

        def init(self, objective, params):
            return jlr.solvers.Point(params), None

        def step(self, objective, point, state):
            return jlr.solvers.Point(0.99 * point.params + 0.01).charged(0.998), None

    X, y = jlr.datasets.independent(100, 2)
    assert jlr.compare(X, y, [PartialEpochs()], max_passes=2).rows()[0]["iterations"] == 2
