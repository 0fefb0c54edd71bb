"""Each public function, on small and large data, beside peers that do the same."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from bench import peers, targets
from bench.cases import SHARED_DATA, Case
from bench.harness import Row, Target
from bench.peers import (
    CHOLESKY,
    FORMULA_IMPORTS,
    GLUM,
    SCIKIT_LEARN_IMPORTS,
    STATSMODELS_IMPORTS,
    make_fit_row,
)
from bench.worker import Competitor, make_subject

# With a seed and shapes that no other suite has.
_make_case = partial(Case, seed=2)
_SMALL, _MEDIUM = _make_case("correlated", 300, 6), _make_case("correlated", 100_000, 12)
_LARGE = _make_case("correlated", 1_000_000, 12)
_TABLES = [
    _make_case("frame", count, 4, container="table", levels=(3, 5)) for count in (500, 200_000)
]


def _make_shape_rows() -> Iterator[Row]:
    for shape in (100, 2), (10_000, 5), (8_000, 90), (100_000, 2), (2_000_000, 7):
        yield make_fit_row(_make_case("correlated", *shape), has_l2=False)
    yield make_fit_row(_make_case("correlated", 3_000, 900))
    yield make_fit_row(_make_case("independent", 10_000, 25), has_l2=False)
    yield make_fit_row(_make_case("independent", 400_000, 70))
    yield make_fit_row(_make_case("rare_events", 100_000, 30))
    yield make_fit_row(_make_case("factors", 200, 3_000), peers=[peers.NEWTON_CG, peers.LBFGS])
    yield make_fit_row(_make_case("correlated", 1_000, 8, n_classes=3))
    yield make_fit_row(_make_case("embeddings", 10_000, 128, n_classes=20), peers=[peers.NEWTON_CG])
    yield make_fit_row(_make_case("power_law", 5_000, 2_000))
    yield make_fit_row(_make_case("tfidf", 50_000, 20_000))
    yield make_fit_row(_make_case("frame", 2_000, 3, levels=(4, 30)), peers=[GLUM])
    yield make_fit_row(_make_case("frame", 300_000, 5, levels=(10, 40, 400)), peers=[GLUM])
    # In float32 the peer does not reach the gap.
    competitors = [peers.make_scikit_learn_peer("newton-cholesky", X="np.asarray(X, float)"), GLUM]
    for container in "float32", "integers", "Fortran order", "pandas", "polars":
        yield make_fit_row(
            _make_case("correlated", 150_000, 24, container=container), peers=competitors
        )
    for name in ["titanic", "spambase", "adult"] * SHARED_DATA.is_dir():
        yield make_fit_row(Case(name))


def _draw_row_values(X: Any) -> Any:
    return np.random.default_rng(0).gamma(2, 0.5, len(X))


def _make_option_rows() -> Iterator[Row]:
    yield make_fit_row(
        _MEDIUM, peers=[CHOLESKY, GLUM], operation="fit, weights", weights=_draw_row_values
    )
    competitors = [peers.STATSMODELS_NEWTON, GLUM]
    yield make_fit_row(
        _MEDIUM, False, peers=competitors, operation="fit, offset", offset=_draw_row_values
    )

    # A peer's user rescales the columns to the same effect.
    peer = peers.make_scikit_learn_peer("newton-cholesky", X="X / scales")
    peer = peer._replace(call=f"{peer.call} / np.append(1, scales)")
    for option, value, scales in (
        ("standardize", "True", lambda X: X.std(axis=0)),
        ("penalty_factors", "scales**2", lambda X: np.arange(1, 1 + X.shape[1])),
    ):
        subject = make_subject(f"jlr.fit(X, y, l2=l2, {option}={value}, tol=tol).params")
        yield make_fit_row(
            _MEDIUM, peers=[peer], operation=f"fit, {option}", subject=subject, scales=scales
        )

    for shape in (10_000, 40), (500, 2_000):
        competitors = [peers.SKGLM, peers.LIBLINEAR, *[GLUM] * (shape[1] < 100)]
        yield make_fit_row(
            _make_case("independent", *shape),
            False,
            peers=competitors,
            operation="fit, l1",
            l1=0.02,
        )
    yield Row("fit, firth", _SMALL, make_subject("jlr.fit(X, y, firth=True).params"), [])
    batches = "lambda: zip(np.array_split(X, 10), np.array_split(y, 10))"
    subject = make_subject(f"jlr.fit(jlr.Stream({batches}), l2=l2, tol=tol).params")
    yield make_fit_row(_LARGE, operation="fit of a Stream", subject=subject)

    call = "jlr.sklearn.LogisticRegression(tol=tol).fit(X, y)"
    subject = Competitor(
        "jaxlogreg", "import jaxlogreg as jlr, jaxlogreg.sklearn", f"get_params({call})"
    )
    for case in _SMALL, _LARGE:
        yield make_fit_row(case, operation="estimator", subject=subject._replace(tol=1e-8))
    subject = make_subject(
        "np.asarray(jlr.solve(X, y, l2, tol=tol).params)",
        "import jax\njax.config.update('jax_enable_x64', True)",
    )
    for case in _SMALL, _make_case("correlated", 10_000, 20):
        yield make_fit_row(case, operation="solve", subject=subject)

    for solver, method in ("lbfgs", "L-BFGS-B"), ("bfgs", "BFGS"), ("newton-cg", "Newton-CG"):
        yield peers.make_solver_row(_make_case("correlated", 50_000, 30), solver, method)
    yield peers.make_saga_row(_make_case("correlated", 30_000, 40), Target("later", 1, 2))
    # It stops at its limit of iterations, with a warning, and names no column.
    peer = Competitor(
        "statsmodels",
        STATSMODELS_IMPORTS,
        "Logit(y, add_intercept_column(X)).fit(skip_hessian=True).params[0]",
    )
    yield targets.make_diagnosis_row(_make_case("nearly_separated", 500_000, 10), [peer])


def _make_model_selection_rows() -> Iterator[Row]:
    for case in _SMALL, _MEDIUM:
        yield peers.make_path_row(case)
        yield peers.make_tune_row(case)
        yield peers.make_bootstrap_row(case, 200 if case is _SMALL else 64)
    yield peers.make_lasso_path_row(_make_case("factors", 3_000, 150))
    # No peer compares solvers in one call.
    yield Row(
        "compare",
        _make_case("factors", 3_000, 20),
        make_subject("print(jlr.compare(X, y, l2=1e-3))"),
        [],
    )


_METRICS = """
p = model.predict_proba(X)[:, 1]
measures = metrics.roc_auc_score, metrics.log_loss, metrics.brier_score_loss
print(metrics.confusion_matrix(y, p >= 0.5), [measure(y, p) for measure in measures])"""
_DRAWING = "figure, ax = plt.subplots()\n{}\nfigure.savefig(io.BytesIO())\nplt.close(figure)"
_PYPLOT = "import io, matplotlib\nmatplotlib.use('agg')\nimport matplotlib.pyplot as plt"


def _make_prediction_rows() -> Iterator[Row]:
    """The fit is part of the new process, and not of the calls."""

    def make_row(
        operation: str, case: Case, subject: str, peer_call: str, shared_setup: str = ""
    ) -> Row:
        fit_call = "model = LogisticRegression(solver='newton-cholesky', tol=1e-8).fit(X, y)"
        imports = f"{SCIKIT_LEARN_IMPORTS}\nfrom sklearn import calibration, metrics"
        setup = f"{shared_setup}\n{imports}\n{fit_call}"
        competitor = make_subject(subject, f"{shared_setup}\nfit = jlr.fit(X, y, l2=1 / len(y))")
        return Row(operation, case, competitor, [Competitor("scikit-learn", setup, peer_call)])

    for case in _SMALL, _LARGE:
        yield make_row("predict", case, "fit.predict(X)[:99]", "model.predict(X)[:99]")
        yield make_row("predict_proba", case, "fit.predict_proba(X)", "model.predict_proba(X)")
        yield make_row("evaluate", case, "print(jlr.evaluate(fit, X, y))", _METRICS)
    subject = "fit.save(path)\njlr.load(path).params"
    peer_call = "import joblib\njoblib.dump(model, path)\nget_params(joblib.load(path))"
    shared_setup = (
        "import tempfile\npath = (directory := tempfile.TemporaryDirectory()).name + '/m'"
    )
    yield make_row("save and load", _SMALL, subject, peer_call, shared_setup)
    for name, display, case in (
        ("roc", "metrics.RocCurveDisplay", _LARGE),
        ("calibration", "calibration.CalibrationDisplay", _LARGE),
        (
            "confusion",
            "metrics.ConfusionMatrixDisplay",
            _make_case("factors", 1_000, 6, n_classes=4),
        ),
    ):
        subject = _DRAWING.format(f"jlr.plot.{name}(fit, X, y, ax=ax)")
        peer_call = _DRAWING.format(f"{display}.from_estimator(model, X, y, ax=ax)")
        yield make_row(f"plot.{name}", case, subject, peer_call, _PYPLOT)


_FORMULA = repr("y ~ x0 + x1 + x2 + c0 * x3 + c1")
_TERM_TESTS = """
smaller = ["x1 + x2 + c0 * x3 + c1", "x0 + x2 + c0 * x3 + c1", "x0 + x1 + c0 * x3 + c1"]
smaller += ["x0 + x1 + x2 + " + rest for rest in ("c0 * x3", "c0 + x3 + c1", "x3 + c1", "c0 + c1")]
print([2 * (fit.llf - logit(f"y ~ {terms}", X).fit().llf) for terms in smaller])"""
_MARGINS = """
for level in X["c0"].cat.categories:
    rows = X.assign(c0=X["c0"].where(X["c0"] == level, level))
    print(fit.get_prediction(rows, average=True).summary_frame())"""

# The calls of jaxlogreg and statsmodels after a `fit` of `_FORMULA` to the table X.
_STATISTICS = {
    "predictions": (
        "jlr.stats.predictions(fit, X, at=X).to_frame()['estimate'].to_numpy()",
        "fit.get_prediction(X).summary_frame()['predicted'].to_numpy()",
    ),
    "margins": ("print(jlr.stats.margins(fit, X, at={'c0': X['c0'].cat.categories}))", _MARGINS),
    "contrast": (
        "print(jlr.stats.contrast(fit, X, {'x0': 1, 'x1': -1}))",
        "print(fit.t_test('x0 - x1'))",
    ),
    "term_tests": ("print(jlr.stats.term_tests(fit, X))", _TERM_TESTS),
    "diagnostics": (
        "jlr.stats.diagnostics(fit, X).leverage",
        "influence = fit.get_influence()\ninfluence.cooks_distance, fit.resid_dev\n"
        "influence.hat_matrix_diag",
    ),
}


def _make_statistics_rows() -> Iterator[Row]:
    def make_summary_row(operation: str, case: Case, subject: str, peer_call: str) -> Row:
        subject = (
            f"print(summary := jlr.summary(jlr.fit(X, y), X, y, {subject}))\nsummary.std_errors"
        )
        call = (
            f"print((fit := Logit(y, add_intercept_column(X)).fit({peer_call})).summary())\nfit.bse"
        )
        return Row(
            operation,
            case,
            make_subject(subject),
            [Competitor("statsmodels", STATSMODELS_IMPORTS, call)],
        )

    for case in _SMALL, _LARGE:
        yield make_summary_row("fit and summary", case, "", "")
    clusters = "np.arange(len(y)) // 20"
    peer_call = f"cov_type='cluster', cov_kwds={{'groups': {clusters}}}"
    yield make_summary_row(
        "fit and summary by clusters", _MEDIUM, f"clusters={clusters}", peer_call
    )
    subject = make_subject("print(jlr.stats.marginal_effects(jlr.fit(X, y), X, y))")
    call = "print(MNLogit(y, add_intercept_column(X)).fit().get_margeff().summary())"
    peer = Competitor(
        "statsmodels", f"{STATSMODELS_IMPORTS}\nfrom statsmodels.api import MNLogit", call
    )
    yield Row(
        "fit and marginal effects", _make_case("factors", 20_000, 6, n_classes=4), subject, [peer]
    )

    yield from map(peers.make_formula_row, _TABLES)
    for index, (operation, (subject, peer_call)) in enumerate(_STATISTICS.items()):
        subject = make_subject(f"fit = jlr.fit({_FORMULA}, X)\n{subject}", "import formulaic")
        peer = Competitor(
            "statsmodels", FORMULA_IMPORTS, f"fit = logit({_FORMULA}, X).fit()\n{peer_call}"
        )
        case = _make_case("frame", (2_000, 50_000)[index % 2], 4, container="table", levels=(3, 5))
        yield Row(f"formula and {operation}", case, subject, [peer])


def _make_command_rows() -> Iterator[Row]:
    small, large = (
        _make_case("frame", count, 8, container="csv", levels=(4,)) for count in (200, 300_000)
    )
    yield from map(peers.make_command_row, (small, large))

    subject = peers.make_command("'predict', X + '.json', X")
    fit_call = "main(['fit', X, '--target', 'y', '--save', X + '.json'])"
    subject = subject._replace(setup=f"{subject.setup}\n{fit_call}")
    read = "pd.get_dummies(pd.read_csv(X), drop_first=True).drop(columns='y')"
    setup = f"import sys, pandas as pd\n{SCIKIT_LEARN_IMPORTS}"
    setup += f"\nmodel = LogisticRegression().fit({read}, y)"
    call = f"""
p = model.predict_proba({read})[:, 1]
pd.DataFrame({{"probability": p, "predicted": p >= 0.5}}).to_csv(sys.stdout)"""
    peer = Competitor("pandas and scikit-learn", setup, call)
    yield Row("jaxlogreg predict", large, subject, [peer], is_command=True)

    case = _make_case("power_law", 20_000, 5_000, container="libsvm")
    setup = f"from sklearn.datasets import load_svmlight_file\n{SCIKIT_LEARN_IMPORTS}"
    call = "print(LogisticRegression(solver='newton-cg', tol=1e-6).fit(*load_svmlight_file(X)))"
    subject = peers.make_command("'fit', X, '--l2', str(1 / len(y))")
    yield Row(
        "jaxlogreg fit", case, subject, [Competitor("scikit-learn", setup, call)], is_command=True
    )


ROWS = [
    *_make_shape_rows(),
    *_make_option_rows(),
    *_make_model_selection_rows(),
    *_make_prediction_rows(),
    *_make_statistics_rows(),
    *_make_command_rows(),
]
