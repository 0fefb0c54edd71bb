"""Counting what is expensive on a GPU, on any device: programs, synchronisations and transfers."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp

from jaxlogreg.backends import compilation
from jaxlogreg.data import placement
from jaxlogreg.matrices.base import estimate_dense_row_cost
from jaxlogreg.optimization import problem
from jaxlogreg.optimization.plan import Plan, ProblemProperties, make_plan
from jaxlogreg.solvers.runner import Outcome, Runner, RunStatistics


@dataclass
class Counts:
    programs: int = 0
    # Reads by the host that follow the dispatch of a program.
    synchronisations: int = 0
    host_bytes: int = 0
    runs: list[RunStatistics] = field(default_factory=list)

    @property
    def passes(self) -> float:
        return sum(run.passes + run.check_passes for run in self.runs)

    @property
    def float64_passes(self) -> float:
        return self.passes - sum(run.low_precision_passes for run in self.runs)


@contextlib.contextmanager
def count_device_work() -> Iterator[Counts]:
    """Count every read of a JAX array by the host, whether or not it goes through `to_host`."""
    counts, is_pending = Counts(), True
    array_type: Any = type(jnp.asarray(jax.device_put(0)))
    read_value, get_slot = array_type._value.fget, compilation._get_program_slot
    get_outcome = Runner.get_outcome

    def count_program(event: str, *_: object, **__: object) -> None:
        counts.programs += "backend_compile" in event

    def count_dispatch(*cache_key: Any) -> Any:
        nonlocal is_pending
        is_pending = True
        return get_slot(*cache_key)

    def count_read(array: jax.Array) -> Any:
        nonlocal is_pending
        counts.synchronisations += is_pending
        counts.host_bytes += array.nbytes
        is_pending = False
        return read_value(array)

    def count_run(runner: Runner) -> Outcome:
        counts.runs.append((outcome := get_outcome(runner)).run_stats)
        return outcome

    def refuse_buffer(array: jax.Array, flags: int) -> memoryview:
        raise BufferError("as on a GPU, NumPy must ask for a copy")

    jax.monitoring.register_event_duration_secs_listener(count_program)
    try:
        with (
            mock.patch.object(array_type, "_value", property(count_read)),
            mock.patch.object(array_type, "__buffer__", refuse_buffer, create=True),
            mock.patch.object(compilation, "_get_program_slot", count_dispatch),
            mock.patch.object(Runner, "get_outcome", count_run),
        ):
            yield counts
    finally:
        jax.monitoring.unregister_event_duration_listener(count_program)


@contextlib.contextmanager
def simulate_accelerator(full_shape: tuple[int, int, int] | None = None) -> Iterator[None]:
    """Treat the CPU as a GPU. Data takes the route of `full_shape`: rows, columns, classes."""

    def make_full_size_plan(properties: ProblemProperties) -> Plan:
        if full_shape is None or not properties.on_accelerator:
            return make_plan(properties)
        n_rows, n_columns, n_classes = full_shape
        row_cost = estimate_dense_row_cost(n_columns)
        plan = make_plan(
            properties._replace(
                n_rows=n_rows, n_columns=n_columns, n_classes=n_classes, row_cost=row_cost
            )
        )
        sample_rows = plan.sample_rows * properties.n_rows // n_rows
        return plan._replace(properties=properties, sample_rows=sample_rows)

    with (
        mock.patch.object(placement, "is_accelerator", return_value=True),
        mock.patch.object(problem, "make_plan", make_full_size_plan),
    ):
        yield
