"""Linear probes on embeddings: a sweep of penalties, many labels, and many classes."""

import numpy as np

from bench import gaps, peers
from bench.cases import Case
from bench.harness import Row, Target
from bench.timing import GapFunction
from bench.worker import Competitor, Variables, make_subject

_LABEL_COUNT = 60


def _make_loop_peer(solver: str, options: str, loop: str, tol: float) -> Competitor:
    model = f"model = LogisticRegression(solver={solver!r}, tol=tol, max_iter=2000, {options})"
    return Competitor(f"scikit-learn {solver}", peers.SCIKIT_LEARN_IMPORTS, f"{model}\n{loop}", tol)


def _make_sweep_row(case: Case) -> Row:
    def make_variables(X: np.ndarray, y: np.ndarray) -> Variables:
        return {"penalties": np.geomspace(1e-1, 1e-5, 9), "penalty": "l2"}

    subject = make_subject("None, penalties, jlr.path(X, y, l2=penalties, tol=tol).params")
    loop = """
fits = (model.set_params(alpha=l2 * len(y)).fit(X, y) for l2 in penalties)
None, penalties, [get_params(fit) for fit in fits]"""
    loops = [
        _make_loop_peer(name, "warm_start=True", loop, 1e-6) for name in ("newton-cg", "lbfgs")
    ]
    target = Target("later", 8, 20)
    return Row(
        "sweep of 9 ridges", case, subject, loops, make_variables, gaps.make_path_gap, target
    )


def _make_labels(X: np.ndarray, y: np.ndarray) -> Variables:
    """The labels' frequencies run from a half down to a few percent."""
    rng = np.random.default_rng(0)
    logits = X @ rng.standard_normal((X.shape[1], _LABEL_COUNT))
    logits = 1.5 * (logits - logits.mean(0)) / logits.std(0)
    thresholds = np.linspace(0, 4, _LABEL_COUNT)
    return {"Y": logits + rng.logistic(size=logits.shape) > thresholds, "l2": 1 / len(X)}


def _make_label_gap(variables: Variables) -> GapFunction:
    """The referee checks every tenth label, starting from the rarest."""
    functions = [gaps.make_fit_gap(variables | {"y": y}) for y in variables["Y"].T[::-10]]
    return lambda params: max(
        compute_gap(each) for compute_gap, each in zip(functions, params[::-10], strict=True)
    )


def _make_label_row(case: Case) -> Row:
    subject = make_subject("jlr.fit(X, Y, family='multilabel', l2=l2, tol=tol).params")
    loop = "[get_params(model.fit(X, column)) for column in Y.T]"
    solvers = ("newton-cholesky", 3e-5), ("lbfgs", 1e-6), ("newton-cg", 1e-6)
    loops = [_make_loop_peer(name, "alpha=l2 * len(y)", loop, tol) for name, tol in solvers]
    operation, target = f"{_LABEL_COUNT} labels", Target("later", 5, 15)
    return Row(operation, case, subject, loops, _make_labels, _make_label_gap, target)


ROWS = [
    _make_sweep_row(Case("embeddings", 12_000, 300, n_classes=40)),
    _make_label_row(Case("embeddings", 20_000, 200, n_classes=10)),
    peers.make_fit_row(
        Case("embeddings", 30_000, 256, n_classes=500),
        target=Target("later", 10, 20),
        peers=[peers.NEWTON_CG, peers.LBFGS],
    ),
]
