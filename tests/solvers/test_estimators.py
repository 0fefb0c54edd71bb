"""Outside estimators as entries of a race."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.linear_model import LogisticRegression, Ridge, SGDClassifier

import jaxlogreg as jlr
from bench.referee import Referee
from jaxlogreg.solvers import Estimator, Sweep

X, Y = jlr.datasets.independent(300, 4)
WEIGHTS = 1 + np.arange(300) % 3 / 2
TABLE = pd.DataFrame({"g": pd.Categorical(np.arange(300) % 70), "x": X[:, 0], "y": Y})


def enter(solver, **params):
    return Estimator(LogisticRegression(solver=solver, **params))


def assert_converged(race):
    for row in race.rows():
        assert (row["status"], row["gap"] <= 1e-8) == ("converged", True)


@pytest.mark.parametrize(
    ("solver", "data", "options"),
    [
        ("lbfgs", (X, Y), {}),
        ("lbfgs", (X, Y), {"l2": 0.1, "weights": WEIGHTS, "precondition": True}),
        ("lbfgs", (X, np.arange(300) % 3), {"l2": 0.1}),
        ("lbfgs", (np.column_stack([X[:, :1], X]), np.where(Y, "a", "b")), {"positive": "a"}),
        ("newton-cg", ("y ~ g + x + g:x", TABLE), {"l2": 0.01}),
        ("saga", (X, Y), {"l2": 0.02, "l1": 0.03}),
        ("liblinear", (sparse.csr_array(X), Y), {"l1": 0.03, "intercept": False}),
    ],
)
def test_the_penalty_is_converted(solver, data, options):
    assert_converged(jlr.compare(*data, enter(solver), **options))


def test_each_point_is_a_refit_scored_by_the_referee():
    original = LogisticRegression(solver="saga", alpha=123.0, random_state=4)
    race = jlr.compare(X, Y, Estimator(original), l2=0.01, max_passes=7, seeds=2, validation=(X, Y))
    curves, referee = pd.DataFrame(race.curves()).query("seed == 5"), Referee(X, Y, l2=0.01)
    assert curves.iteration.tolist() == curves.passes.tolist() == [0, 1, 2, 3, 4, 5, 7]
    assert curves.seconds.is_monotonic_increasing
    direct = LogisticRegression(solver="saga", alpha=3.0, max_iter=7, tol=0, random_state=5)
    with pytest.warns(UserWarning, match="max_iter"):
        direct.fit(X, Y)
    expected_gap = referee.gap(np.append(direct.intercept_, direct.coef_))
    assert curves.gap.iloc[-1] == pytest.approx(expected_gap, rel=1e-6)
    assert curves.validation_accuracy.iloc[-1] == pytest.approx(direct.score(X, Y))
    assert [(row["solver"], row["status"]) for row in race.rows()] == [
        ("LogisticRegression(saga)", "out_of_budget")
    ]
    assert (original.alpha, hasattr(original, "coef_")) == (123.0, False)


class ShiftedRegression(LogisticRegression):
    def fit(self, X, y):
        super().fit(X, y)
        self.intercept_ += 0.1


def test_a_different_objective_is_reported(tmp_path):
    solvers = {
        "liblinear": enter("liblinear"),
        "balanced": enter("lbfgs", class_weight={0: 2}),
        "shifted": Estimator(ShiftedRegression()),
        "ours": "newton",
    }
    jlr.compare(X + 1, Y, solvers, l2=0.1).save(tmp_path / "race.json")
    race = jlr.load(tmp_path / "race.json")
    assert [row["status"] for row in race.rows()] == ["different_objective"] * 3 + ["converged"]
    for note in ("penalises the intercept", "class_weight", "stopped by itself"):
        assert note in str(race)
    by_time, by_passes = (jlr.plot.convergence(race, x).lines for x in ("time", "passes"))
    plt.close("all")
    assert by_time[0].get_label() == "liblinear (different objective)"
    assert [line.get_label() for line in by_passes] == ["ours"]


def test_skglm(monkeypatch):
    # Compiling skglm takes half a minute.
    monkeypatch.setenv("NUMBA_DISABLE_JIT", "1")
    skglm = pytest.importorskip("skglm")
    assert_converged(
        jlr.compare(X, Y, Estimator(skglm.SparseLogisticRegression()), l1=0.03, l2=0.01)
    )


def test_glum():
    glum = pytest.importorskip("glum")
    options = {"weights": WEIGHTS, "offset": X[:, 0], "penalty_factors": [0, 1, 2, 3]}
    estimator = Estimator(glum.GeneralizedLinearRegressor())
    assert_converged(jlr.compare(X, Y, estimator, l1=0.03, l2=0.01, **options))


def test_a_sweep_of_estimators():
    sweep = Sweep(
        lambda rate: Estimator(SGDClassifier(learning_rate="constant", eta0=rate)),
        [1e-6, 3e-3, 1.0],
    )
    race = jlr.compare(X, Y, {"SGD": sweep}, l2=0.05, l1=0.01, max_passes=20)
    assert race.best_values == {"SGD": 3e-3}
    assert race.rows()[0]["gap"] < 1e-3


@pytest.mark.parametrize(
    "options",
    [{"firth": True}, {"offset": X[:, 0]}, {"l2": 1, "standardize": True}, {"init": np.ones(5)}],
)
def test_an_unsupported_problem_is_refused(options):
    with pytest.raises(ValueError, match=f"cannot take.*{list(options)[-1]}"):
        jlr.compare(X, Y, enter("lbfgs"), **options)


def test_misuse_is_refused():
    with pytest.raises(TypeError, match="must be an instance"):
        Estimator(LogisticRegression)
    with pytest.raises(TypeError, match="l1_ratio"):
        Estimator(Ridge())
    with pytest.raises(TypeError, match="compare only"):
        jlr.fit(X, Y, solver=enter("lbfgs"))
    with pytest.raises(TypeError, match=r"wrap it in solvers\.Estimator"):
        jlr.compare(X, Y, [LogisticRegression()])
