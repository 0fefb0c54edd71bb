"""`solve` in JAX programs: few rows, a separated member of a batch, and a simulation study."""

import argparse
import sys
import time
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxlogreg as jlr
from bench.referee import GAP, GeneralReferee
from jaxlogreg.formatting import format_seconds

_TRUE_PARAMS = np.array([-0.5, 1.0, -0.5, 0.25, 0.0])
_ROW_COUNT = 200


def _time_call(function: Callable[..., Any], *args: Any) -> tuple[float, Any]:
    start = time.perf_counter()
    result = jax.block_until_ready(function(*args))
    return time.perf_counter() - start, result


def _time_later_calls(function: Callable[..., Any], *args: Any) -> tuple[float, Any]:
    """Return the minimum time of nine later calls, and the result."""
    result = _time_call(function, *args)[1]
    return min(_time_call(function, *args)[0] for _ in range(9)), result


def _print_result(
    description: str, ratio: float, is_met: bool, target: str, is_correct: bool
) -> bool:
    verdict = "WRONG" if not is_correct else "ok" if is_met else "MISSED"
    print(f"{description}: {ratio:.1f}x ({target}) {verdict}", flush=True)
    return is_correct


def _simulate_data(data_set_count: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    X = rng.normal(size=(data_set_count, _ROW_COUNT, len(_TRUE_PARAMS) - 1))
    return X, 1.0 * (
        _TRUE_PARAMS[0] + X @ _TRUE_PARAMS[1:] + rng.logistic(size=(data_set_count, _ROW_COUNT)) > 0
    )


def time_wide_solve() -> bool:
    X, y = np.random.default_rng(0).normal(size=(30, 1500)), np.arange(30) % 2
    (square, _), (wide, result) = (
        _time_later_calls(jlr.solve, part, y, 0.1) for part in (X[:, :30].copy(), X)
    )
    is_correct = GeneralReferee(X, y, 0.1).gap(np.asarray(result.params)) <= GAP
    description = (
        f"30 x 1,500 in {format_seconds(wide)}, against 30 x 30 in {format_seconds(square)}"
    )
    return _print_result(description, wide / square, wide <= 30 * square, "at most 30x", is_correct)


def time_separated_batch() -> bool:
    X, y = _simulate_data(500)
    batch, all_correct = jax.jit(jax.vmap(jlr.solve)), True
    regular_seconds = _time_later_calls(batch, X, y)[0]
    level = y[0] * (np.arange(_ROW_COUNT) % 5 == 0)
    for kind, column in {"complete": y[0] + X[0, :, 0] / 10, "quasi-complete": level}.items():
        X[0, :, 0] = column
        seconds, result = _time_later_calls(batch, X.copy(), y)
        is_correct = result.status[0] == jlr.Status.SEPARATED and result.converged[1:].all()
        description = (
            f"500 fits in {format_seconds(regular_seconds)}; "
            f"with one {kind} separation {format_seconds(seconds)}"
        )
        all_correct &= _print_result(
            description,
            seconds / regular_seconds,
            seconds <= 4 * regular_seconds,
            "at most 4x",
            is_correct,
        )
    return all_correct


def time_coverage_study(data_set_count: int) -> bool:
    """Estimates and standard errors of the same data sets, whose generation is not timed."""
    import statsmodels.api as sm

    def estimate_with_jaxlogreg(data: tuple[jax.Array, jax.Array]) -> jax.Array:
        params = jlr.solve(*data).params
        return jnp.stack([params, jnp.sqrt(jlr.covariance(params, *data).diagonal())])

    def estimate_with_statsmodels(X: np.ndarray, y: np.ndarray) -> np.ndarray:
        design = np.insert(X, 0, 1, axis=2)
        with warnings.catch_warnings(action="ignore"):
            fits = (sm.Logit(*data).fit(disp=False) for data in zip(y, design, strict=True))
            return np.array([[fit.params, fit.bse] for fit in fits])

    data = _simulate_data(data_set_count)
    study = jax.jit(lambda X, y: jax.lax.map(estimate_with_jaxlogreg, (X, y), batch_size=100))
    (first, _), (later, result) = _time_call(study, *data), _time_call(study, *data)
    loop, expected = _time_call(estimate_with_statsmodels, *data)
    estimates, errors = np.moveaxis(result, 1, 0)
    covered = np.mean(abs(estimates - _TRUE_PARAMS) < 1.96 * errors)
    description = (
        f"{data_set_count:,} data sets of {_ROW_COUNT} x 4, with {covered:.1%} coverage, "
        f"in {format_seconds(later)}; statsmodels in {format_seconds(loop)}; "
        f"first call {format_seconds(first)} = {loop / first:.1f}x"
    )
    is_correct = np.allclose(result, expected, rtol=0, atol=1e-6)
    return _print_result(description, loop / later, loop >= 10 * later, "at least 10x", is_correct)


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench pure", description=__doc__)
    parser.add_argument("--data-sets", type=int, default=10_000, help="in the coverage study")
    data_set_count = parser.parse_args(arguments).data_sets
    with jax.enable_x64(True):
        if not all(
            [time_wide_solve(), time_separated_batch(), time_coverage_study(data_set_count)]
        ):
            sys.exit("An answer is wrong.")
