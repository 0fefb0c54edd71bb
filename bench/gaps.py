"""Functions from an answer to its largest gap by the referee, built from a row's variables."""

import functools
import itertools
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

import jaxlogreg as jlr
from bench.loops import draw_resamples
from bench.referee import GAP, GeneralReferee, Referee
from bench.timing import GapFunction
from bench.worker import Variables

# Past this many columns, the referee's Hessian would take longer than the benchmark.
_MAX_NEWTON_COLUMNS = 400


def _to_matrix(X: Any) -> Any:
    """Return X in float64, with sparse 0/1 columns for each level of a category but the first."""
    if not (isinstance(X, pd.DataFrame) and len(categories := X.select_dtypes("category").columns)):
        return X if sparse.issparse(X) else np.asarray(X, float)
    parts = [sparse.csr_array(X.drop(columns=categories).to_numpy())]
    for name in categories:
        entries = np.ones(len(X)), X[name].cat.codes.to_numpy(np.int32), np.arange(len(X) + 1)
        parts.append(sparse.csr_array(entries)[:, 1:])
    return sparse.hstack(parts, "csr")


def _make_gap_function(
    X: Any, y: Any, l2: float = 0, l1: float = 0, weights: Any = None, offset: Any = None
) -> GapFunction:
    """The referee starts from jaxlogreg's tightest fit, which affects only its run time."""
    start = jlr.fit(X, y, l2=l2, l1=l1, weights=weights, offset=offset, tol=1e-12).params
    X = _to_matrix(X)
    if start.ndim == 1 and not (l1 or sparse.issparse(X) or X.shape[1] > _MAX_NEWTON_COLUMNS):
        referee = Referee(X, y, l2, weights, offset, start)
    else:
        referee = GeneralReferee(X, y, l2, l1, weights, start, max_evaluations=10)

    def compute_gap(params: Any) -> float:
        if (gap := referee.gap(np.asarray(params, float))) < -GAP / 10:
            raise RuntimeError(f"an answer's cost is below the referee's optimum by {-gap:.1e}")
        return gap

    return compute_gap


def make_fit_gap(variables: Variables) -> GapFunction:
    """With `scales`, the penalty is on each coefficient times its scale."""
    options = {
        name: variables[name] for name in ("l2", "l1", "weights", "offset") if name in variables
    }
    if "scales" not in variables:
        return _make_gap_function(variables["X"], variables["y"], **options)
    compute_gap = _make_gap_function(
        variables["X"] / variables["scales"], variables["y"], **options
    )
    return lambda params: compute_gap(params * np.append(1, variables["scales"]))


def _compute_max_gap(functions: list[GapFunction], answers: Any) -> float:
    return max(compute_gap(params) for compute_gap, params in zip(functions, answers, strict=False))


def make_fit_list_gap(variables: Variables) -> GapFunction:
    """X and y are lists."""
    return functools.partial(
        _compute_max_gap, list(map(_make_gap_function, variables["X"], variables["y"]))
    )


def make_bootstrap_gap(variables: Variables) -> GapFunction:
    """The first four resamples, which are the same for every competitor."""
    X, y = variables["X"], variables["y"]
    resamples = itertools.islice(draw_resamples(len(y), 0), 4)
    return functools.partial(
        _compute_max_gap, [_make_gap_function(X[rows], y[rows]) for rows in resamples]
    )


def make_path_gap(variables: Variables) -> GapFunction:
    """An answer is the fold that was fitted or None, the penalties, and each one's fit."""

    @functools.cache
    def get_gap_function(fold: int | None, strength: float) -> GapFunction:
        rows = slice(None) if fold is None else variables["folds"][fold][0]
        return _make_gap_function(
            variables["X"][rows], variables["y"][rows], **{variables["penalty"]: strength}
        )

    def compute_gap(answer: tuple[int | None, Any, Any]) -> float:
        fold, penalties, params = answer
        # Every fourth penalty, starting from the smallest, which is the hardest to solve.
        return _compute_max_gap(
            [get_gap_function(fold, strength) for strength in penalties[::-4]], params[::-4]
        )

    return compute_gap
