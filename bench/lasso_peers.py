"""glmnet and adelie, each in a subprocess that times only the fit; and skglm's group lasso.

The conversion of X to column-major order is not timed.
"""

import subprocess
import tempfile
from pathlib import Path

import numpy as np

from bench.interpreters import get_interpreter
from bench.worker import ExternalTiming

_GLMNET = """
suppressMessages(library(glmnet))
arguments <- as.numeric(commandArgs(TRUE))
read <- function(name) readBin(name, "double", file.size(name) / 8)
y <- read("y"); l1s <- read("l1s"); X <- matrix(read("X"), length(y))
limits <- list(thresh = arguments[1], maxit = 1e8)
if ("control" %in% names(formals(glmnet))) limits <- list(control = limits)
fit <- function(X) {
  call_glmnet <- function(...) glmnet(
    X, y, "binomial", lambda = l1s, standardize = FALSE,
    lower.limits = arguments[4], upper.limits = arguments[5], ...
  )
  do.call(call_glmnet, limits)
}
invisible(fit(X[, 1:2]))
seconds <- system.time(model <- fit(X))[["elapsed"]]
writeBin(c(seconds, as.matrix(coef(model, s = l1s))), "answer")
"""

_ADELIE = """
import sys, time
import adelie, numpy as np
tol, n_threads, group_size = float(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
y, l1s = np.fromfile("y"), np.fromfile("l1s")
X = np.fromfile("X").reshape(-1, len(y)).T
def fit(X):
    return adelie.grpnet(
        X, adelie.glm.binomial(y), lmda_path=l1s, tol=tol, irls_tol=tol, max_iters=10**8,
        early_exit=False, progress_bar=False, n_threads=n_threads,
        groups=np.arange(0, X.shape[1], group_size),
    )
fit(X[:, : 2 * group_size])
start = time.perf_counter()
model = fit(X)
seconds = time.perf_counter() - start
np.append(seconds, np.column_stack([model.intercepts, model.betas.toarray()])).tofile("answer")
"""

_SCRIPTS = {"glmnet": _GLMNET, "adelie": _ADELIE}


def fit_path(
    package: str,
    X: np.ndarray,
    y: np.ndarray,
    l1s: np.ndarray,
    tol: float,
    n_threads: int = 1,
    group_size: int = 1,
    bounds: tuple[float, float] = (-np.inf, np.inf),
) -> ExternalTiming:
    """The answer has the form that `gaps.make_path_gap` checks. Only adelie takes `group_size`,
    and only glmnet takes `bounds`.
    """
    with tempfile.TemporaryDirectory() as directory:
        for name, values in {"X": X.T, "y": y, "l1s": l1s}.items():
            np.ascontiguousarray(values, float).tofile(Path(directory, name))
        Path(directory, "script").write_text(_SCRIPTS[package])
        command = [
            get_interpreter(package),
            "script",
            *map(str, (tol, n_threads, group_size, *bounds)),
        ]
        subprocess.run(command, cwd=directory, check=True, stdout=subprocess.DEVNULL)
        answer = np.fromfile(Path(directory, "answer"))
    return ExternalTiming((None, l1s, answer[1:].reshape(len(l1s), -1)), float(answer[0]))


def fit_skglm_group_path(
    X: np.ndarray, y: np.ndarray, l1s: np.ndarray, tol: float, group_size: int
) -> tuple[None, np.ndarray, np.ndarray]:
    """skglm has no path for this model, so each fit starts from the last. X is column-major."""
    from skglm.datafits import LogisticGroup
    from skglm.penalties import WeightedGroupL2
    from skglm.solvers import GroupProxNewton

    indices = np.arange(X.shape[1], dtype=np.int32)
    pointers = np.arange(0, X.shape[1] + 1, group_size, dtype=np.int32)
    weights, signs = np.full(len(pointers) - 1, group_size**0.5), 2.0 * y - 1
    solver, datafit = GroupProxNewton(tol=tol, fit_intercept=True), LogisticGroup(pointers, indices)
    params, answers = np.zeros(X.shape[1] + 1), []
    for l1 in l1s:
        penalty = WeightedGroupL2(l1, weights, pointers, indices)
        params = solver.solve(X, signs, datafit, penalty, params, X @ params[:-1] + params[-1])[0]
        answers.append(np.roll(params, 1))
    return None, l1s, np.array(answers)
