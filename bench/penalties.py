"""Paths with bounds, beside glmnet; and group lasso paths, beside adelie and skglm."""

import functools

import numpy as np
from scipy.special import expit

import jaxlogreg as jlr
from bench.cases import Case
from bench.harness import Row, Target
from bench.referee import GAP, Vector
from bench.timing import GapFunction
from bench.worker import Competitor, Variables, make_subject
from jaxlogreg.backends.threads import N_THREADS

_N_PENALTIES, _GROUP_SIZE, _BOUNDS = 50, 5, (0.0, 0.2)
_REFEREE_STEPS = 10


def _compute_group_norms(values: Vector, group_size: int) -> Vector:
    return np.linalg.norm(values.reshape(-1, group_size), axis=1)


def _make_variables(
    group_size: int, bounds: tuple[float, float], X: Vector, y: Vector
) -> Variables:
    """The penalties are glmnet's default range."""
    descent = ((y - y.mean()) @ X / len(y)).clip(0 if bounds[0] == 0 else None)
    max_penalty = 1.000001 * _compute_group_norms(descent, group_size).max() / group_size**0.5
    min_ratio = 1e-4 if len(y) > X.shape[1] else 1e-2
    options = {"lower_bounds": bounds[0], "upper_bounds": bounds[1]}
    if group_size > 1:
        options = {"l1_groups": np.arange(X.shape[1]) // group_size}
    penalties = max_penalty * np.geomspace(1, min_ratio, _N_PENALTIES)
    return {"penalties": penalties, "group_size": group_size, "bounds": bounds, "options": options}


def _make_gap_function(variables: Variables) -> GapFunction:
    """The reference is jaxlogreg's tightest fit, after proximal gradient steps in NumPy."""
    X, y, group_size, bounds = (variables[name] for name in ("X", "y", "group_size", "bounds"))

    def compute_cost(params: Vector, threshold: float) -> float:
        coef = params[1:].clip(*bounds)
        losses = np.logaddexp(0, (1 - 2 * y) * (X @ coef + params[0]))
        return float(losses.mean() + threshold * _compute_group_norms(coef, group_size).sum())

    @functools.cache
    def compute_min_cost(l1: float) -> float:
        params = jlr.fit(X, y, l1=l1, tol=1e-12, **variables["options"]).params
        threshold, step_size = l1 * group_size**0.5, 4.0
        min_cost = compute_cost(params, threshold)
        for _ in range(_REFEREE_STEPS):
            residuals = (expit(X @ params[1:] + params[0]) - y) / len(y)
            new = params - step_size * np.append(residuals.sum(), residuals @ X)
            norms = _compute_group_norms(new[1:], group_size).clip(1e-300).repeat(group_size)
            new[1:] = (new[1:] * (1 - step_size * threshold / norms).clip(0)).clip(*bounds)
            if (cost := compute_cost(new, threshold)) < min_cost:
                params, min_cost = new, cost
            else:
                step_size /= 3
        return min_cost

    def compute_gap(answer: tuple[None, Vector, Vector]) -> float:
        # Every fourth penalty, starting from the smallest, which is the hardest to solve.
        gaps = [
            compute_cost(params, l1 * group_size**0.5) / compute_min_cost(l1) - 1
            for l1, params in zip(answer[1][::-4], answer[2][::-4], strict=True)
        ]
        if min(gaps) < -GAP / 10:
            raise RuntimeError(f"an answer's cost is below the reference by {-min(gaps):.1e}")
        return max(gaps)

    return compute_gap


def _make_peer(name: str, package: str, n_threads: int = 1) -> Competitor:
    call = f"fit_path({package!r}, X, y, penalties, tol, {n_threads}, group_size, bounds)"
    return Competitor(name, "from bench.lasso_peers import fit_path", call, 1e-9, False, package)


_SUBJECT = make_subject("None, penalties, jlr.path(X, y, l1=penalties, tol=tol, **options).params")
_SKGLM = Competitor(
    "skglm",
    "from bench.lasso_peers import fit_skglm_group_path\n"
    "fit_skglm_group_path(X := np.asfortranarray(X), y, penalties[:2], 1e-4, group_size)",
    "fit_skglm_group_path(X, y, penalties, tol, group_size)",
    has_slow_setup=True,
)
_ADELIE = [_make_peer("adelie", "adelie"), _make_peer("adelie on all cores", "adelie", N_THREADS)]

# Coordinate descent is fastest on independent columns.
ROWS = [
    Row(
        f"path of {_N_PENALTIES} with {name}",
        Case("independent", *shape),
        _SUBJECT,
        peers,
        functools.partial(_make_variables, group_size, bounds),
        _make_gap_function,
        Target("later", 2, 4),
    )
    for name, group_size, bounds, peers in (
        ("bounds", 1, _BOUNDS, [_make_peer("glmnet", "glmnet")]),
        ("groups", _GROUP_SIZE, (-np.inf, np.inf), [*_ADELIE, _SKGLM]),
    )
    for shape in ((200_000, 100), (5_000, 1_000), (500, 20_000))
]
