"""What XLA builds for an H100, on a machine that has none. Nothing is run or timed.

It needs Python 3.12 or later, the packages jax-cuda13-plugin and jax-cuda13-pjrt, and `ptxas`.
"""

import importlib.util
import math
import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest import mock

import jax
import numpy as np
from jax.experimental import topologies

from bench.device_counts import simulate_accelerator
from bench.gpu_workloads import Shape, Workload
from jaxlogreg.backends import backend, compilation
from jaxlogreg.data.base import Block
from jaxlogreg.data.memory import Table
from jaxlogreg.matrices.dense import Dense
from jaxlogreg.models.families.registry import make_family
from jaxlogreg.optimization import driver
from jaxlogreg.optimization.low_precision import lower_precision
from jaxlogreg.optimization.objective import Objective
from jaxlogreg.optimization.options import Model
from jaxlogreg.optimization.problem import Problem, build_problem
from jaxlogreg.solvers.auto import DEFAULT_OPTIONS
from jaxlogreg.solvers.runner import Runner, RunOptions

_VERSIONS = dict.fromkeys(("driver", "runtime", "compile_time_toolkit"), "13.0.0")
_VERSIONS |= {"dnn": "9.10.0", "cub": "3.1.2"}
_LIMITS = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "device_address_bits": 64,
    "device_memory_size": 84_942_979_072,
    "memory_bandwidth": 3_352_320_000_000,
    "l2_cache_size": 50 * 2**20,
    "shared_memory_per_block": 48 * 1024,
    "shared_memory_per_block_optin": 227 * 1024,
    "shared_memory_per_core": 228 * 1024,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "thread_dim_limit_x": 1024,
    "thread_dim_limit_y": 1024,
    "thread_dim_limit_z": 64,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
}
_NAME = '"NVIDIA H100 80GB HBM3"'
# XLA's GpuTargetConfigProto, as text.
_TARGET = f"""
platform_name: "CUDA" device_description_str: {_NAME} dnn_version_info {{ major: 9 minor: 10 }}
gpu_device_info {{
  name: {_NAME} device_vendor: "NVIDIA Corporation"
  cuda_compute_capability {{ major: 9 feature_extension: ACCELERATED_FEATURES }}
  {" ".join(f"{name}: {value}" for name, value in _LIMITS.items())}
  {" ".join(f'{name}_version: "{value}"' for name, value in _VERSIONS.items())}
}}"""


def compile_for_h100(function: Callable[..., Any], *args: Any) -> Any:
    """`args` are pytrees of arrays, or of anything else with a shape and a dtype."""
    topology = topologies.get_topology_desc("h100", "cuda", target_config=_TARGET, topology="1x1x1")
    sharding = jax.sharding.make_single_device_sharding(topology.devices[0])
    shapes = jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding),
        jax.eval_shape(lambda *given: given, *args),
    )
    return jax.jit(function, compiler_options=compilation.OPTIONS).lower(*shapes).compile()


def count_reading_kernels(hlo: str, n_values: int) -> int:
    """Return how many of a compiled program's kernels take an array of `n_values`."""
    fused = set(re.findall(r"(?:calls|to_apply)=(%[\w.-]+)", hlo))
    count = 0
    for name, body in re.findall(r"^(?:ENTRY )?(%[\w.-]+) [^\n]*\{\n(.*?)^\}", hlo, re.M | re.S):
        arrays = re.findall(r"(%[\w.-]+) = \w+\[([\d,]+)\]", body)
        large = {
            array for array, shape in arrays if math.prod(map(int, shape.split(","))) == n_values
        }
        kernels = re.findall(r" (?:fusion|custom-call|copy|dot)\((.*?)\)", body)
        if name not in fused:
            count += sum(
                bool(large & set(re.findall(r"%[\w.-]+", operands))) for operands in kernels
            )
    return count


def _build_abstract_problem(shape: Shape) -> Problem:
    """Return a fit of float32 data with l2 = 1 / rows, whose arrays on the device are shapes."""
    n_rows, n_columns, n_classes = shape
    X = np.broadcast_to(np.ones(n_columns, np.float32), (n_rows, n_columns))
    y = (np.arange(n_rows) % n_classes).astype(bool if n_classes == 2 else np.int16)
    table, model = Table(Block(Dense(X), y), n_classes), Model(make_family(n_classes), 1 / n_rows)
    options = DEFAULT_OPTIONS._replace(devices=(jax.devices("cpu")[0],))

    def get_shapes(tree: Any, *_: object) -> Any:
        return jax.tree.map(
            lambda leaf: jax.ShapeDtypeStruct(np.shape(leaf), np.result_type(leaf)), tree
        )

    with simulate_accelerator(), mock.patch.object(jax, "device_put", get_shapes):
        return build_problem(table, model, options)


def _evaluate_in_tf32(objective: Objective, anchor: Any, params: Any) -> Any:
    return lower_precision(objective, anchor).evaluate(params)


def list_programs(shape: Shape) -> Iterator[tuple[str, Callable[..., Any], tuple[Any, ...]]]:
    """Yield the name, function and arguments of a fit's passes, and then of its programs."""
    problem = _build_abstract_problem(shape)
    objective, params = problem.objective, problem.get_start()
    yield "a pass", Objective.evaluate, (objective, params)
    if problem.plan.has_low_precision_passes:
        anchor = jax.eval_shape(Objective.evaluate, objective, params)
        yield "a TF32 pass", _evaluate_in_tf32, (objective, anchor, params)
    calls = []

    def record_call(function: Callable[..., Any], *args: Any) -> Any:
        calls.append((function, args))
        return jax.eval_shape(function, *args)

    with (
        mock.patch.object(backend, "run_compiled", record_call),
        mock.patch.object(backend, "is_compiled"),
    ):
        runner = Runner(problem, RunOptions())
        limits = driver.Limits(np.int32(1), np.int32(1))
        runner._execute(driver.advance, runner.solver, runner.run, limits)
    for name, (function, args) in zip(("the start", "the iterations"), calls, strict=True):
        yield name, function, args


def print_programs(workloads: dict[str, Workload]) -> None:
    if not importlib.util.find_spec("jax_cuda13_plugin"):
        sys.exit(__doc__)
    os.environ.setdefault("JAX_SKIP_CUDA_CONSTRAINTS_CHECK", "1")
    report = partial(print, sep=" | ", flush=True)
    print(f"Compiled for an H100 by JAX {jax.__version__}, and not run.")
    report(
        "Workload", "Program", "Kernels that read X", "Temporaries", "Of X", "CPU time to compile"
    )
    for workload_name, workload in workloads.items():
        if not workload.peer_tolerances:
            continue
        n_values = math.prod(workload.shape[:2])
        with jax.enable_x64(True), compilation.tracing_context():
            for name, function, args in list_programs(workload.shape):
                start = time.process_time()
                program = compile_for_h100(function, *args)
                seconds = time.process_time() - start
                size = program.memory_analysis().temp_size_in_bytes
                report(
                    workload_name,
                    name,
                    count_reading_kernels(program.as_text(), n_values),
                    f"{size / 1e6:,.0f} MB",
                    f"{size / (4 * n_values):.0%}",
                    f"{seconds:.1f} s",
                )
