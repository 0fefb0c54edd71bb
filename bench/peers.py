"""The peers, and the row builders that several suites share."""

from typing import Any

import numpy as np

from bench import gaps
from bench.cases import Case
from bench.harness import Row, Target
from bench.worker import Competitor, Variables, make_subject

SCIKIT_LEARN_IMPORTS = "from sklearn.linear_model import LogisticRegression, LogisticRegressionCV"
STATSMODELS_IMPORTS = (
    "from statsmodels.api import Logit\nfrom bench.loops import add_intercept_column"
)


def make_scikit_learn_peer(
    solver: str, tol: float = 1e-4, options: str = "", X: str = "X"
) -> Competitor:
    total = "(len(y) if weights is None else weights.sum())"
    model = (
        f"LogisticRegression(alpha=(l1 + l2) * {total}, "
        f"l1_ratio=float(l1 > 0), solver={solver!r}, tol=tol, max_iter=2000, {options})"
    )
    call = f"get_params({model}.fit({X}, y, weights))"
    return Competitor(f"scikit-learn {solver}", SCIKIT_LEARN_IMPORTS, call, tol)


def _make_statsmodels_peer(method: str, stop_options: str, tol: float) -> Competitor:
    # No rank check and no covariance, since no other competitor computes them.
    model = "Logit(y, add_intercept_column(X), offset=offset, check_rank=False)"
    options = f"method={method!r}, disp=0, maxiter=2000, skip_hessian=True, {stop_options}"
    call = f"{model}.fit({options}).params"
    return Competitor(f"statsmodels {method}", STATSMODELS_IMPORTS, call, tol)


CHOLESKY = make_scikit_learn_peer("newton-cholesky", 3e-4)
LBFGS, NEWTON_CG = make_scikit_learn_peer("lbfgs", 1e-5), make_scikit_learn_peer("newton-cg", 3e-6)
# It penalises the intercept; a large constant column makes that penalty negligible.
LIBLINEAR = make_scikit_learn_peer("liblinear", options="intercept_scaling=1e4 if l1 else 100")
# Its scikit-learn has no alpha. With C = inf, it falls back to scikit-learn.
INTELEX = Competitor(
    "intelex lbfgs",
    "from sklearnex.linear_model import LogisticRegression",
    "get_params(LogisticRegression(C=1 / (l2 * len(y)) if l2 else 1e30, tol=tol, max_iter=2000)"
    ".fit(X, y))",
    external_package="intelex",
    executable=None,
)
STATSMODELS_NEWTON = _make_statsmodels_peer("newton", "tol=tol", 0.1)
STATSMODELS_LBFGS = _make_statsmodels_peer("lbfgs", "pgtol=tol, factr=10", 1e-4)
GLUM = Competitor(
    "glum",
    "from glum import GeneralizedLinearRegressor",
    "get_params(GeneralizedLinearRegressor(family='binomial', alpha=l1 + l2, "
    "l1_ratio=float(l1 > 0), gradient_tol=tol, drop_first=True)"
    ".fit(X, y, weights, offset=offset))",
    external_package="glum",
    executable=None,
)
SKGLM = Competitor(
    "skglm",
    "from skglm import SparseLogisticRegression\nSparseLogisticRegression(l1).fit(X, y)",
    "get_params(SparseLogisticRegression(l1, tol=tol).fit(X, y))",
    has_slow_setup=True,
)

FIT_CALL = "jlr.fit(X, y, l2=l2, l1=l1, weights=weights, offset=offset, tol=tol).params"


def select_peers(case: Case, has_l2: bool) -> list[Competitor]:
    """The probably fastest peer is first, since each trial sets the timeout of the next."""
    if case.kind in ("power_law", "tfidf"):
        return [NEWTON_CG, LBFGS, LIBLINEAR]
    if case.n_classes > 2:
        return [CHOLESKY, NEWTON_CG, LBFGS]
    # Methods without a Hessian take hundreds of passes on columns in mixed units.
    first_order = [INTELEX, LBFGS, *[STATSMODELS_LBFGS] * (not has_l2)]
    first_order *= case.kind in ("independent", "factors")
    wide = [NEWTON_CG] * (case.n_columns > 200)
    return [CHOLESKY, *[STATSMODELS_NEWTON] * (not has_l2), GLUM, *first_order, *wide]


def make_fit_row(
    case: Case,
    has_l2: bool = True,
    target: Target = Target(),  # noqa: B008
    peers: list[Competitor] | None = None,
    operation: str = "fit",
    subject: Competitor = make_subject(FIT_CALL),  # noqa: B008
    **extra_variables: Any,
) -> Row:
    """One fit, with `l2` = 1/m or none. `extra_variables` are values or functions of X."""

    def make_variables(X: Any, y: Any) -> Variables:
        defaults = {"l2": has_l2 / len(y), "l1": 0.0, "weights": None, "offset": None}
        return defaults | {
            name: value(X) if callable(value) else value for name, value in extra_variables.items()
        }

    peers = select_peers(case, has_l2) if peers is None else peers
    operation += ", l2 = 1/m" * has_l2
    return Row(operation, case, subject, peers, make_variables, gaps.make_fit_gap, target)


def make_solver_row(case: Case, solver: str, method: str) -> Row:
    """Compare `solver` with SciPy's implementation of the same method."""
    setup = "import scipy.optimize, scipy.special\nfrom bench.loops import minimize_with_scipy"
    peer = Competitor(f"SciPy {method}", setup, f"minimize_with_scipy(X, y, {method!r}, tol)", 1e-5)
    subject = make_subject(f"jlr.fit(X, y, solver={solver!r}, tol=tol).params")
    return make_fit_row(case, False, Target("later", 2), [peer], f"solver {solver}", subject)


def make_saga_row(case: Case, target: Target, precondition: bool = True) -> Row:
    options = f"solver='saga', precondition={precondition}, max_iter=15, tol=1e-14"
    subject = make_subject(f"np.array([jlr.fit(X, y, l2=1 / len(y), {options}).n_iter])")
    call = "LogisticRegression(solver='saga', max_iter=15, tol=0).fit(X, y).n_iter_"
    peers = [Competitor("scikit-learn saga", SCIKIT_LEARN_IMPORTS, call)]
    return Row("15 epochs of saga", case, subject, peers, target=target)


def make_bootstrap_row(case: Case, resample_count: int, target: Target = Target()) -> Row:  # noqa: B008
    """The peers start each fit from an earlier answer. Starting their workers counts as imports."""
    peers = []
    for name, imports, tol in (
        ("statsmodels", STATSMODELS_IMPORTS, 0.1),
        ("scikit-learn", SCIKIT_LEARN_IMPORTS, 1e-4),
    ):
        if name == "statsmodels" and case.n_classes > 2:
            continue
        loop = f"bootstrap_with_{name.replace('-', '_')}"
        setup = f"{imports}\nfrom bench.loops import run_on_all_cores, {loop}"
        peers.append(
            Competitor(f"{name} loop", setup, f"{loop}(X, y, tol, {resample_count}, 0)", tol)
        )
        if resample_count * case.n_rows >= 10**6 and (name == "statsmodels") == (
            case.n_rows < 10_000
        ):
            setup += f"\nrun_on_all_cores({loop}, X, y, 0.1, 200_000 // len(y) + 2)"
            call = f"run_on_all_cores({loop}, X, y, tol, {resample_count})"
            peers.insert(0, Competitor(f"{name} loop on all cores", setup, call, tol))
    subject = make_subject(f"jlr.bootstrap(X, y, {resample_count}, tol=tol).params")
    return Row(
        f"bootstrap of {resample_count:,}",
        case,
        subject,
        peers,
        None,
        gaps.make_bootstrap_gap,
        target,
    )


def _make_ridge_grid(X: Any, y: Any) -> Variables:
    rows = np.arange(len(y))
    folds = [(rows[rows % 5 != fold], rows[fold::5]) for fold in range(5)]
    return {"penalties": np.geomspace(1, 1e-7, 20), "folds": folds, "penalty": "l2"}


def make_path_row(case: Case) -> Row:
    subject = make_subject("None, penalties, jlr.path(X, y, l2=penalties, tol=tol).params")
    call = """
model = LogisticRegression(solver="newton-cholesky", tol=tol, warm_start=True)
fits = (model.set_params(alpha=l2 * len(y)).fit(X, y) for l2 in penalties)
None, penalties, [get_params(fit) for fit in fits]"""
    peers = [Competitor("scikit-learn loop", SCIKIT_LEARN_IMPORTS, call, 1e-5)]
    return Row("path of 20 ridges", case, subject, peers, _make_ridge_grid, gaps.make_path_gap)


def make_lasso_path_row(case: Case) -> Row:
    def make_variables(X: Any, y: Any) -> Variables:
        max_penalty = abs((y - y.mean()) @ X).max() / len(y)
        return {"penalties": max_penalty * np.geomspace(1, 0.01, 20), "penalty": "l1"}

    subject = make_subject("None, penalties, jlr.path(X, y, l1=penalties, tol=tol).params")
    call = """
options = {"alpha": list(penalties), "alpha_search": True, "l1_ratio": 1, "gradient_tol": tol}
model = GeneralizedLinearRegressor(family="binomial", **options).fit(X, y)
None, penalties, np.column_stack([model.intercept_path_, model.coef_path_])"""
    peers = [GLUM._replace(call=call)]
    return Row("path of 20 lassos", case, subject, peers, make_variables, gaps.make_path_gap)


def make_tune_row(case: Case, target: Target = Target()) -> Row:  # noqa: B008
    subject = make_subject("""
best = jlr.tune(X, y, penalties=penalties, folds=folds, tol=tol).best
None, [best.l2], [best.params]""")
    is_large = case.n_rows * case.n_columns > 10**6
    call = f"""
model = LogisticRegressionCV(
    alphas=penalties * len(folds[0][0]), cv=folds, scoring="neg_log_loss",
    solver="newton-cholesky", tol=tol, n_jobs={-1 if is_large else 1},
).fit(X, y)
0, penalties, np.roll(model.coefs_paths_[0].reshape(len(penalties), -1), 1, axis=1)"""
    setup = SCIKIT_LEARN_IMPORTS
    if is_large:
        setup += "\nLogisticRegressionCV(alphas=2, n_jobs=-1, max_iter=2).fit(X[:200], y[:200])"
    peers = [Competitor("LogisticRegressionCV", setup, call, 1e-5)]
    operation = "tune, 5 folds × 20 ridges"
    return Row(operation, case, subject, peers, _make_ridge_grid, gaps.make_path_gap, target)


def make_command(*arguments: str) -> Competitor:
    """Return the `jaxlogreg` command with `arguments`, which are source text."""
    call = f"assert main([{', '.join(arguments)}]) == 0"
    return Competitor("jaxlogreg", "from jaxlogreg.cli import main", call)


def make_command_row(case: Case, target: Target = Target()) -> Row:  # noqa: B008
    call = """
table = pd.get_dummies(pd.read_csv(X), drop_first=True, dtype=float).assign(const=1.0)
print(Logit(table.pop("y"), table).fit().summary())"""
    peers = [
        Competitor("pandas and statsmodels", f"import pandas as pd\n{STATSMODELS_IMPORTS}", call)
    ]
    subject = make_command("'fit', X, '--target', 'y'")
    return Row("jaxlogreg fit", case, subject, peers, target=target, is_command=True)


FORMULA_IMPORTS = "from statsmodels.formula.api import logit"


def make_formula_row(case: Case, target: Target = Target()) -> Row:  # noqa: B008
    """The two libraries order the columns differently, so the standard errors are sorted."""
    formula = repr("y ~ x0 + x1 + x2 + I(x2**2) + c0 * x3 + c1")
    subject = make_subject(
        f"""
fit = jlr.fit({formula}, X)
print(summary := jlr.summary(fit, X), jlr.stats.marginal_effects(fit, X))
np.sort(summary.std_errors)""",
        "import formulaic",
    )
    call = f"""
fit = logit({formula}, X).fit(disp=0)
print(fit.summary(), fit.get_margeff().summary())
np.sort(fit.bse)"""
    peers = [Competitor("statsmodels", FORMULA_IMPORTS, call)]
    return Row("formula, summary and marginal effects", case, subject, peers, target=target)
