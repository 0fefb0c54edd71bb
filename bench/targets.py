"""The rows that have individual floors and aims."""

from bench import gaps, peers
from bench.cases import SHARED_DATA, Case
from bench.harness import Row, Target
from bench.peers import (
    FORMULA_IMPORTS,
    GLUM,
    NEWTON_CG,
    SCIKIT_LEARN_IMPORTS,
    STATSMODELS_IMPORTS,
    make_fit_row,
)
from bench.worker import Competitor, make_subject

_TALL = Case("correlated", 1_000_000, 100)
_TINY = Case("independent", 1_000, 10)

HEADLINE = [
    make_fit_row(_TALL, target=Target("later", 15, 25)),
    make_fit_row(Case("correlated", 5_000_000, 20), target=Target("later", 9)),
    make_fit_row(Case("rare_events", 1_000_000, 100), target=Target("later", 7)),
    make_fit_row(Case("independent", 1_000_000, 100), target=Target("later", 4, 6)),
    make_fit_row(_TINY),
    make_fit_row(_TINY, has_l2=False),
]


def make_script_row(case: Case) -> Row:
    subject = make_subject("jlr.fit(X, y, l2=1 / len(y)).predict_proba(X)")
    call = "LogisticRegression().fit(X, y).predict_proba(X)"
    peer = Competitor("scikit-learn", "from sklearn.linear_model import LogisticRegression", call)
    return Row("script: fit and predict", case, subject, [peer], target=Target("process", 1.2, 1.7))


_SUBJECT_ANALYSIS = """
table = pd.read_csv(X)
y = table.pop("y")
small, large = jlr.fit(table[["x0", "x1"]], y), jlr.fit(table, y)
print(jlr.summary(large, table, y), jlr.stats.lr_test(small, large))
print(jlr.stats.marginal_effects(large, table, y), jlr.evaluate(large, table, y))
print(jlr.tune(table, y, penalties=np.geomspace(1, 1e-5, 10)).best.l2)
large.params"""

_PEER_ANALYSIS = """
table = pd.get_dummies(pd.read_csv(X), drop_first=True, dtype=float)
y = table.pop("y")
small, large = (Logit(y, add_intercept_column(part)).fit() for part in (table[["x0", "x1"]], table))
print(large.summary(), chi2.sf(2 * (large.llf - small.llf), large.df_model - small.df_model))
print(large.get_margeff(dummy=True).summary(), p := large.predict())
print(metrics.confusion_matrix(y, p >= 0.5), metrics.roc_auc_score(y, p), metrics.log_loss(y, p))
options = {"alphas": np.geomspace(1, 1e-5, 10) * len(y), "scoring": "neg_log_loss"}
print(LogisticRegressionCV(**options, solver="newton-cholesky").fit(table, y))
large.params.to_numpy()"""


def _make_analysis_row() -> Row:
    imports = "import pandas as pd; from scipy.stats import chi2; from sklearn import metrics"
    setup = f"{imports}\n{STATSMODELS_IMPORTS}\n{SCIKIT_LEARN_IMPORTS}"
    peer = Competitor("statsmodels and scikit-learn", setup, _PEER_ANALYSIS)
    case = Case("frame", 2_000, 5, container="csv", levels=(2, 4))
    subject = make_subject(_SUBJECT_ANALYSIS, "import pandas as pd")
    return Row("script: an analysis", case, subject, [peer], target=Target("process", 1.2, 2))


def _make_titanic_row() -> Row:
    table = f"pd.read_csv({str(SHARED_DATA / 'titanic.csv')!r})"
    formula = repr("Survived ~ Sex * C(Pclass) + Age + I(Age**2)")
    subject = f"""
fit = jlr.fit({formula}, table := {table}, missing="drop")
print(summary := jlr.summary(fit, table), jlr.stats.marginal_effects(fit, table))
np.sort(summary.std_errors)"""
    peer_call = f"""
fit = logit({formula}, {table}).fit()
print(fit.summary(), fit.get_margeff().summary())
np.sort(fit.bse)"""
    peer = Competitor("statsmodels", f"import pandas as pd\n{FORMULA_IMPORTS}", peer_call)
    subject = make_subject(subject, "import pandas as pd")
    return Row("script: a formula", Case("titanic"), subject, [peer], target=Target("process"))


def _make_widths_row() -> Row:
    def map_over_data_sets(competitor: Competitor) -> Competitor:
        return competitor._replace(call=f"[{competitor.call} for X, y in zip(X, y)]")

    competitors = [peers.LBFGS, peers.CHOLESKY, peers.STATSMODELS_NEWTON, peers.STATSMODELS_LBFGS]
    target, subject = (
        Target("later", 1, 2, max_bytes=500e6),
        map_over_data_sets(make_subject(peers.FIT_CALL)),
    )
    case, operation = Case("widths", 2_500, 150), "a fit at each of 50 widths"
    row = make_fit_row(
        case, False, target, list(map(map_over_data_sets, competitors)), operation, subject
    )
    return row._replace(make_gap_function=gaps.make_fit_list_gap)


def make_loop_row(case: Case, fit_count: int, competitors: list[Competitor], target: Target) -> Row:
    def repeat_call(competitor: Competitor) -> Competitor:
        return competitor._replace(call=f"[{competitor.call} for _ in range({fit_count})][-1]")

    subject, operation = repeat_call(make_subject(peers.FIT_CALL)), f"{fit_count:,} fits"
    return make_fit_row(
        case, False, target, list(map(repeat_call, competitors)), operation, subject
    )


def _make_csv_case(n_rows: int) -> Case:
    return Case("frame", n_rows, 10, container="csv", levels=(3, 5))


SCRIPTS = [
    make_script_row(_TINY),
    _make_analysis_row(),
    *[_make_titanic_row()] * SHARED_DATA.is_dir(),
]
FIRST = [
    *SCRIPTS,
    *(
        peers.make_command_row(_make_csv_case(count), Target("process", 1, 2))
        for count in (10_000, 1_000_000)
    ),
    make_fit_row(_TALL, target=Target("first", 6, 10)),
    _make_widths_row(),
    *(
        make_loop_row(case, 4000, [peers.STATSMODELS_NEWTON, peers.CHOLESKY], Target())
        for case in (_TINY, Case("correlated", 100, 2))
    ),
    peers.make_bootstrap_row(_TINY, 1000, Target("first", 1, 3)),
    peers.make_tune_row(Case("correlated", 100_000, 50), Target("first", 2, 5)),
]


def _make_multiclass_row(n_rows: int, n_classes: int, container: str, target: Target) -> Row:
    # In float32 the peer does not reach the gap.
    peer = peers.make_scikit_learn_peer("newton-cg", 1e-6, X="np.asarray(X, float)")
    return make_fit_row(Case("embeddings", n_rows, 384, n_classes, container), True, target, [peer])


def _make_categorical_row(levels: tuple[int, ...], target: Target) -> Row:
    case = Case("frame", 1_000_000, 8, levels=levels)
    return make_fit_row(case, True, target, [GLUM._replace(tol=1e-6)])


DATA = [
    _make_categorical_row((3, 7, 12, 50, 200, 600), Target("later", 4, 10, max_bytes="peer")),
    _make_categorical_row((3000,), Target("later", 3, 10)),
    _make_multiclass_row(30_000, 50, "float32", Target("later", 4, 10)),
    _make_multiclass_row(30_000, 50, "", Target("later", 4, 10)),
    _make_multiclass_row(20_000, 10, "", Target("later", 3, 8)),
    make_fit_row(
        Case("factors", 1_500, 2_600), True, Target("later", 3, 7), [NEWTON_CG, peers.LBFGS]
    ),
    *(make_fit_row(Case("correlated", 10_000, n), False, Target("later", 2, 4)) for n in (60, 300)),
    make_fit_row(Case("tfidf", 100_000, 50_000), target=Target("later", 3, 5)),
]

_SOLVER_CASE = Case("correlated", 200_000, 50)
_NEWTON = make_subject("jlr.fit(X, y, solver='newton', tol=tol).params")
_DOCUMENTS = Case("documents", 30_000, 60_000)
_SPARSE_TARGET = Target("later", 0.5, 1)
SOLVERS = [
    make_fit_row(
        _SOLVER_CASE, False, Target("later", 2), [peers.CHOLESKY], "solver newton", _NEWTON
    ),
    peers.make_solver_row(_SOLVER_CASE, "lbfgs", "L-BFGS-B"),
    peers.make_solver_row(_SOLVER_CASE, "bfgs", "BFGS"),
    peers.make_solver_row(_SOLVER_CASE, "newton-cg", "Newton-CG"),
    peers.make_saga_row(Case("correlated", 50_000, 100), Target("later", 1, 2)),
    peers.make_saga_row(_DOCUMENTS, _SPARSE_TARGET, precondition=False),
    make_fit_row(
        _DOCUMENTS,
        True,
        _SPARSE_TARGET,
        [peers.make_scikit_learn_peer("saga")],
        "solver saga",
        make_subject("jlr.fit(X, y, l2=l2, solver='saga', precondition=False, tol=tol).params"),
    ),
]

STATISTICS = [
    peers.make_formula_row(
        Case("frame", 1_000_000, 4, container="table", levels=(3, 5)), Target("later", 5, 20)
    ),
    *SCRIPTS[2:],
]

_DIAGNOSIS_CALL = """
try:
    columns = jlr.fit(X, y).aliased
except jlr.SeparationError as error:
    columns = error.columns
assert columns"""


def make_diagnosis_row(case: Case, competitors: list[Competitor]) -> Row:
    return Row("diagnosis", case, make_subject(_DIAGNOSIS_CALL), competitors)


DIAGNOSIS = [
    make_diagnosis_row(Case(kind, 1_000_000, 100), [])
    for kind in ("separated", "nearly_separated", "collinear")
]

MEMORY = [
    *(
        Row(
            "fit",
            Case("correlated", *shape, container=container),
            make_subject("jlr.fit(X, y).params"),
            [],
        )
        for shape in ((1_000_000, 100), (5_000_000, 20))
        for container in ("", "Fortran order")
    ),
    Row("5,000 fits", _TINY, make_subject("all(jlr.fit(X, y).converged for _ in range(5000))"), []),
]
