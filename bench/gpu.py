"""Time fits on a GPU beside scikit-learn on it, and beside the CPU. Each has its own process."""

import argparse
import importlib.util
import re
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxlogreg as jlr
from bench import h100
from bench.device_counts import count_device_work, simulate_accelerator
from bench.gpu_workloads import WORKLOADS, Workload
from bench.referee import GAP
from jaxlogreg.backends.compilation import compile_clock
from jaxlogreg.formatting import format_seconds

_TOTAL_TIMEOUT = 470
# A call that takes longer than this many seconds is repeated only once.
_SLOW_CALL = 0.7
_REFERENCE_BLOCK_ROWS = 2**15

_report = partial(print, " ", flush=True)


def _time_call(call: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = jax.block_until_ready(call())
    return time.perf_counter() - start, result


def _measure(name: str, call: Callable[[], Any], read_time: float = 0) -> tuple[float, Any]:
    """Print the times of a first and a later call. Return the latter, and the result."""
    compile_start = compile_clock.seconds
    first, result = _time_call(call)
    compile_time, later = compile_clock.seconds - compile_start, _time_call(call)[0]
    if later < _SLOW_CALL:
        later = float(np.median([later, _time_call(call)[0], _time_call(call)[0]]))
    reads = f" = {later / read_time:.1f} reads" if read_time else ""
    _report(
        f"{name}: first {format_seconds(first)} ({format_seconds(compile_time)} compiling), "
        f"later {format_seconds(later)}{reads}{_describe(result)}"
    )
    return later, result


def _describe(result: Any) -> str:
    if isinstance(result, jlr.Fit):
        return (
            f"; {result.status}, gap {result.gap:.1e}, {result.n_passes:.1f} passes; {result.plan}"
        )
    if hasattr(result, "converged"):
        return f"; {np.sum(result.converged)} of {len(result.converged)} converged"
    return ""


def _compute_reference_cost(params: Any, X: jax.Array, y: jax.Array) -> float:
    """Return the cost at l2 = 1 / rows in float64, with no code of the library."""

    def compute_mean_loss(params: jax.Array, X: jax.Array, y: jax.Array) -> jax.Array:
        def compute_loss(row: tuple[jax.Array, jax.Array]) -> jax.Array:
            logits = params[:, 0] + params[:, 1:] @ row[0].astype(float)
            logits = jnp.append(0, logits) if len(logits) == 1 else logits
            return jax.nn.logsumexp(logits) - logits[row[1]]

        return jax.lax.map(compute_loss, (X, y), batch_size=_REFERENCE_BLOCK_ROWS).mean()

    params = np.atleast_2d(params).astype(float)
    with jax.enable_x64(True):
        mean_loss = float(jax.jit(compute_mean_loss)(params, X, y))
    return mean_loss + float(np.sum(params[:, 1:] ** 2)) / (2 * len(y))


def _time_scikit_learn(
    workload: Workload, X: jax.Array, y: jax.Array, fit: jlr.Fit, own_time: float
) -> None:
    """Time its newton-cg through the array API, at the loosest tolerance that reaches `GAP`."""
    if not all(importlib.util.find_spec(name) for name in ("sklearn", "torch")):
        return _report("scikit-learn or PyTorch is not installed")
    import sklearn
    import torch
    from sklearn.linear_model import LogisticRegression

    X_torch, y_torch = torch.from_dlpack(X), torch.from_dlpack(y)
    seconds = _time_call(partial(workload.run, X_torch, y_torch))[0]
    _report(f"jaxlogreg from PyTorch tensors: {format_seconds(seconds)}")

    def fit_peer(tol: float, max_iter: int = 200) -> Any:
        model = LogisticRegression(solver="newton-cg", tol=tol, max_iter=max_iter)
        with (
            sklearn.config_context(array_api_dispatch=True),
            warnings.catch_warnings(action="ignore"),
        ):
            model.fit(X_torch, y_torch)
        return np.column_stack([model.intercept_.cpu().numpy(), model.coef_.cpu().numpy()])

    fit_peer(1e-2, 1)
    for tol in workload.peer_tolerances:
        seconds, params = _time_call(partial(fit_peer, tol))
        torch.cuda.empty_cache()
        gap = _compute_reference_cost(params, X, y) / fit.cost - 1
        _report(
            f"scikit-learn at tol {tol:g}: {format_seconds(seconds)} at a gap of {gap:.1e}; "
            f"jaxlogreg is {seconds / own_time:.2f}x"
        )
        if gap <= GAP:
            break
    return None


def _list_follow_ups(fit: jlr.Fit, X: jax.Array, y: jax.Array) -> dict[str, Callable[[], Any]]:
    unpenalised = jlr.fit(X, y)
    return {
        "predict_proba": lambda: fit.predict_proba(X),
        "evaluate": lambda: jlr.evaluate(fit, X, y),
        "summary": lambda: jlr.summary(unpenalised, X, y).std_errors,
    }


def time_workload(name: str) -> None:
    workload = WORKLOADS[name]
    X, y = jax.block_until_ready(workload.generate(workload.shape))
    run = partial(workload.run, X, y)
    if workload.location == "host":
        times = {
            device: _measure(f"device={device}", partial(run, device))[0]
            for device in ("cpu", "gpu", None)
        }
        return _report(f"a later call on the GPU is {times['cpu'] / times['gpu']:.1f}x the CPU")
    read_time = min(_time_call(X.sum)[0] for _ in range(4))
    own_time, result = _measure(name, run, read_time)
    if not isinstance(result, jlr.Fit):
        return None
    error = abs(_compute_reference_cost(result.params, X, y) / result.cost - 1)
    _report(f"one read {format_seconds(read_time)}; the cost is {error:.0e} from the reference")
    if not result.converged or error > GAP:
        sys.exit("The fit did not converge, or its cost is wrong.")
    if name == "tall":
        for label, call in _list_follow_ups(result, X, y).items():
            _measure(label, call, read_time)
    _time_scikit_learn(workload, X, y, result, own_time)
    if name == "tall":
        _measure("solve", lambda: jlr.solve(X, y, 1 / len(y)).params, read_time)
    return None


def _print_counts(name: str, call: Callable[[], Any]) -> Any:
    with count_device_work() as first:
        jax.block_until_ready(call())
    with count_device_work() as later:
        result = jax.block_until_ready(call())
    _report(
        f"{name}: {first.programs} programs, then {later.programs}; {later.synchronisations} "
        f"synchronisations; {later.host_bytes:,} bytes to the host; {later.passes:.1f} passes, "
        f"{later.float64_passes:.1f} in float64{_describe(result)}"
    )
    return result


def rehearse_workload(name: str) -> None:
    workload = WORKLOADS[name]
    X, y = workload.generate(workload.rehearsal_shape)
    is_host = workload.location == "host"
    with simulate_accelerator(None if is_host else workload.shape):
        arguments = (X, y, "cpu") if is_host else (X, y)
        result = _print_counts(name, partial(workload.run, *arguments))
        if name == "tall":
            for label, call in _list_follow_ups(result, X, y).items():
                _print_counts(label, call)


def _run_in_process(name: str, options: list[str], timeout: float) -> bool:
    command = [sys.executable, "-m", "bench", "gpu", "--worker", name, *options]
    try:
        return subprocess.run(command, timeout=timeout, check=False).returncode == 0
    except subprocess.TimeoutExpired:
        _report(f"timed out after {timeout:.0f} s")
        return False


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench gpu", description=__doc__)
    parser.add_argument("--only", default="", help=f"a regular expression: {', '.join(WORKLOADS)}")
    parser.add_argument("--worker", choices=WORKLOADS, help=argparse.SUPPRESS)
    mode = parser.add_mutually_exclusive_group().add_argument
    mode("--rehearse", action="store_true", help="with no GPU, the counts at a small size")
    mode("--compiled", action="store_true", help="with no GPU, what XLA builds for an H100")
    options = parser.parse_args(arguments)
    if options.worker:
        return (rehearse_workload if options.rehearse else time_workload)(options.worker)
    names = [name for name in WORKLOADS if re.search(options.only, name)]
    if options.compiled:
        return h100.print_programs({name: WORKLOADS[name] for name in names})
    if not options.rehearse and jax.default_backend() != "gpu":
        sys.exit("JAX finds no GPU here. --rehearse and --compiled need none.")
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}", flush=True)
    deadline, failed = time.monotonic() + _TOTAL_TIMEOUT, []
    for name in names:
        workload = WORKLOADS[name]
        n_rows, n_columns, n_classes = (
            workload.rehearsal_shape if options.rehearse else workload.shape
        )
        print(
            f"{name}: {n_rows:,} x {n_columns:,}, {n_classes} classes, on the {workload.location}",
            flush=True,
        )
        timeout = max(deadline - time.monotonic(), 0)
        timeout = timeout if options.rehearse else min(timeout, workload.timeout)
        if not _run_in_process(name, ["--rehearse"] * options.rehearse, timeout):
            failed.append(name)
    return sys.exit(f"Failed: {', '.join(failed)}") if failed else None
