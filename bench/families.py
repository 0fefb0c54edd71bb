"""Ordinal and conditional fits with their standard errors, beside statsmodels and R.

Each answer is the coefficients and then their errors. R times only its fit and its covariance.
"""

import subprocess
import tempfile
from pathlib import Path

import numpy as np

from bench.cases import Case
from bench.harness import Row, Target
from bench.interpreters import get_interpreter
from bench.worker import Competitor, ExternalTiming, Variables, make_subject

_GROUP_SIZE = 6
_R_SCRIPT = """
suppressMessages(library({package}))
read <- function(name) readBin(name, "double", file.size(name) / 8)
y <- read("y"); X <- matrix(read("X"), length(y)); {setup}
fit <- function() {{
  model <- {call}
  c(tail(coef(model), ncol(X)), tail(sqrt(diag(vcov(model))), ncol(X)))
}}
answer <- fit()
writeBin(c(median(replicate(3, system.time(fit())[["elapsed"]])), answer), "answer")
"""
_R_FITS = {
    "ordinal": {"setup": "y <- ordered(y)", "call": "clm(y ~ X)"},
    "survival": {"setup": 'groups <- read("groups")', "call": "clogit(y ~ X + strata(groups))"},
}


def fit_in_r(package: str, **arrays: np.ndarray) -> ExternalTiming:
    with tempfile.TemporaryDirectory() as directory:
        for name, values in arrays.items():
            np.ascontiguousarray(values.T, float).tofile(Path(directory, name))
        Path(directory, "script").write_text(_R_SCRIPT.format(package=package, **_R_FITS[package]))
        subprocess.run([get_interpreter(package), "script"], cwd=directory, check=True)
        answer = np.fromfile(Path(directory, "answer"))
    return ExternalTiming(answer[1:], float(answer[0]))


def _draw_logits(X: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    logits = X @ (rng.standard_normal(X.shape[1]) / X.std(axis=0))
    return 1.5 * (logits - logits.mean()) / logits.std()


def _make_levels(X: np.ndarray, y: np.ndarray) -> Variables:
    rng = np.random.default_rng(0)
    latent = _draw_logits(X, rng) + rng.logistic(size=len(X))
    return {"levels": np.searchsorted([-2.5, -0.7, 0.5, 2], latent)}


def _make_groups(X: np.ndarray, y: np.ndarray) -> Variables:
    """One case in each group, whose rows are scattered."""
    rng = np.random.default_rng(0)
    groups = rng.permutation(len(X)) // _GROUP_SIZE
    utilities = _draw_logits(X, rng) + rng.gumbel(size=len(X))
    maxima = np.full(groups.max() + 1, -np.inf)
    np.maximum.at(maxima, groups, utilities)
    return {"groups": groups, "cases": (utilities == maxima[groups]).astype(np.int64)}


def _make_subject(y: str, options: str) -> Competitor:
    return make_subject(f"""
fit = jlr.fit(X, {y}, {options})
np.append(fit.coef, jlr.summary(fit, X, {y}).std_errors[-X.shape[1]:])""")


def _make_statsmodels_peer(module: str, name: str, arguments: str) -> Competitor:
    call = f"""
result = {name}({arguments}).fit(method="bfgs", maxiter=1000, disp=False)
np.append(result.params[:X.shape[1]], result.bse[:X.shape[1]])"""
    return Competitor("statsmodels", f"from statsmodels.{module} import {name}", call)


def _make_r_peer(name: str, package: str, arguments: str) -> Competitor:
    call = f"fit_in_r({package!r}, X=X, {arguments})"
    setup = "from bench.families import fit_in_r"
    return Competitor(name, setup, call, has_slow_setup=True, external_package=package)


_ORDINAL = Row(
    "ordinal in 5 levels, with errors",
    Case("factors", 40_000, 15),
    _make_subject("levels", 'family="ordinal"'),
    [],
    _make_levels,
)
_CONDITIONAL = Row(
    f"conditional in groups of {_GROUP_SIZE}, with errors",
    Case("factors", 2_000 * _GROUP_SIZE, 8),
    _make_subject("cases", 'family="conditional", groups=groups'),
    [],
    _make_groups,
)
_COMPARISONS = [
    (
        _ORDINAL,
        _make_statsmodels_peer(
            "miscmodels.ordinal_model", "OrderedModel", 'levels, X, distr="logit"'
        ),
        Target("later", 30, 100),
    ),
    (_ORDINAL, _make_r_peer("clm", "ordinal", "y=levels"), Target("later", 6, 20)),
    (
        _CONDITIONAL,
        _make_statsmodels_peer(
            "discrete.conditional_models", "ConditionalLogit", "cases, X, groups=groups"
        ),
        Target("later", 30, 100),
    ),
    (
        _CONDITIONAL,
        _make_r_peer("clogit", "survival", "y=cases, groups=groups"),
        Target("later", 2, 5),
    ),
]
ROWS = [
    row._replace(operation=f"{row.operation}, beside {peer.name}", peers=[peer], target=target)
    for row, peer, target in _COMPARISONS
]
