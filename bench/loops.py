"""The loops that a peer's user would write. Each function imports only what it uses."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from bench.worker import get_params

Vector = np.ndarray


def add_intercept_column(X: Any) -> Vector:
    return np.column_stack([np.ones(len(X)), X])


def draw_resamples(n_rows: int, worker_index: int) -> Iterator[Vector]:
    """Worker 0 starts with `jaxlogreg.bootstrap`'s resamples, so one referee checks both."""
    rng = np.random.default_rng([0, worker_index])
    return (rng.integers(n_rows, size=n_rows) for _ in itertools.count())


def bootstrap_with_scikit_learn(
    X: Vector, y: Vector, tol: float, resample_count: int, worker_index: int
) -> list[Any]:
    from sklearn.linear_model import LogisticRegression

    model = LogisticRegression(alpha=0, solver="newton-cholesky", tol=tol, warm_start=True)
    resamples = itertools.islice(draw_resamples(len(y), worker_index), resample_count)
    return [get_params(model.fit(X, y, np.bincount(rows, None, len(y)))) for rows in resamples]


def bootstrap_with_statsmodels(
    X: Vector, y: Vector, tol: float, resample_count: int, worker_index: int
) -> list[Any]:
    from statsmodels.discrete.discrete_model import Logit

    X, resamples = (
        add_intercept_column(X),
        itertools.islice(draw_resamples(len(y), worker_index), resample_count),
    )
    options = {"tol": tol, "disp": 0, "skip_hessian": True}
    options["start_params"] = Logit(y, X).fit(**options).params
    return [Logit(y[rows], X[rows], check_rank=False).fit(**options).params for rows in resamples]


def run_on_all_cores(
    fit_resamples: Callable[..., list[Any]], X: Any, y: Any, tol: float, resample_count: int
) -> Any:
    from joblib import Parallel, cpu_count, delayed

    worker_count = cpu_count()
    tasks = (
        delayed(fit_resamples)(X, y, tol, resample_count // worker_count, worker_index)
        for worker_index in range(worker_count)
    )
    return list(itertools.chain(*Parallel(worker_count)(tasks)))


def minimize_with_scipy(X: Vector, y: Vector, method: str, tol: float) -> Vector:
    """Minimise a NumPy cost on standardised columns, as jaxlogreg standardises them."""
    from scipy.optimize import minimize
    from scipy.special import expit

    means, stds = X.mean(axis=0), X.std(axis=0)
    design, curvature = add_intercept_column((X - means) / stds), {}

    def compute_cost(a: Vector) -> tuple[float, Vector]:
        z = design @ a
        return np.mean(np.logaddexp(0, z) - y * z), (expit(z) - y) @ design / len(y)

    def compute_hessian_product(a: Vector, v: Vector) -> Vector:
        if curvature.get("params") != a.tobytes():
            p = expit(design @ a)
            curvature.update(params=a.tobytes(), row_weights=p * (1 - p) / len(y))
        return curvature["row_weights"] * (design @ v) @ design

    method_options = {
        "Newton-CG": {"hessp": compute_hessian_product},
        "L-BFGS-B": {"options": {"ftol": 0}},
    }
    start = np.zeros(design.shape[1])
    a = minimize(
        compute_cost, start, method=method, jac=True, tol=tol, **method_options.get(method, {})
    ).x
    return np.append(a[0] - a[1:] / stds @ means, a[1:] / stds)
