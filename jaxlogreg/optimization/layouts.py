"""What `build_problem` needs of its rows, and how it lays them out for passes."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, Protocol, cast

import jax
import numpy as np
from jax.tree_util import Partial

from jaxlogreg.backends.arrays import Array, Mask, Scalar
from jaxlogreg.backends.compilation import Static
from jaxlogreg.backends.threads import get_free_thread_count
from jaxlogreg.data import placement, sampling
from jaxlogreg.data.base import Block, Rows, Sample, Source
from jaxlogreg.data.distributed import DistributedSource
from jaxlogreg.data.memory import Table
from jaxlogreg.inputs.weights import compute_effective_weight, infer_weight_type
from jaxlogreg.matrices.base import HostDesign
from jaxlogreg.matrices.dense import Dense
from jaxlogreg.matrices.sparse import Sparse
from jaxlogreg.matrices.standardized import Standardized
from jaxlogreg.optimization import plan as plans
from jaxlogreg.optimization.plan import Plan, ProblemProperties, thresholds
from jaxlogreg.optimization.scaling import (
    Scaling,
    copy_block,
    estimate_scaling,
    standardize_block,
)


class ArrangedRows(NamedTuple):
    rows: Rows
    # The rows that the solver reads, if those are not the ones that the checks read.
    solver_rows: Rows | None = None
    draw_sample: Callable[[Static], Sample] | None = None
    get_search_rows: Callable[[], Rows] | None = None


class Layout(Protocol):
    """There is one kind for a `Source`, and one for arrays that are traced."""

    dtype: np.dtype[np.floating]

    def describe(self, options: dict[str, object], n_fits: int) -> ProblemProperties:
        """Return the properties of the rows and the hardware, together with `options`."""

    def estimate_scaling(self, centred: bool) -> Scaling: ...

    def get_moment_rows(self, plan: Plan) -> tuple[Rows, Scaling]:
        """Return the arguments of `compute_moments`."""

    def find_dense_columns(self) -> Mask:
        """Return the mask of the columns that can be centred."""

    def freeze[T](self, tree: T) -> T:
        """Return it as a constant for autodiff."""

    def compute_null_model_inputs(self) -> tuple[Array, Scalar]:
        """Return each class's weight, and the mean offset."""

    def count_observations(self, weights_are: str | None) -> Scalar: ...

    def arrange(self, scaling: Scaling, plan: Plan) -> ArrangedRows: ...


def densify(source: Source) -> Source:
    """Return it with a dense X, if it is so small that that is quicker."""
    if (
        isinstance(source, Table)
        and not isinstance(source.X, Dense)
        and plans.is_densified(*source.shape)
    ):
        return replace(source, block=source.block._replace(X=Dense(source.X.to_dense())))
    return source


class SourceLayout:
    dtype: np.dtype[np.floating] = np.dtype(np.float64)

    def __init__(self, source: Source, devices: placement.Devices) -> None:
        self._source, self._devices = densify(source), devices

    @functools.cached_property
    def _typical_rows(self) -> HostDesign:
        return self._source.sample_design(thresholds.TYPICAL_ROWS)

    def describe(self, options: dict[str, object], n_fits: int) -> ProblemProperties:
        source, devices = self._source, self._devices
        table = placement.get_local_table(source)
        properties = ProblemProperties(
            *source.shape,
            source.row_cost,
            is_dense=isinstance(table.X if source is table else self._typical_rows, Dense),
            has_row_weights=source.row_stats.n_weighted > 0,
            in_memory=table is not None,
            n_processes=jax.process_count() if isinstance(source, DistributedSource) else 1,
            n_devices=len(devices),
            **options,  # type: ignore[arg-type]
        )
        # Asking for JAX's default device starts it, so a small fit does not ask.
        is_candidate = (
            bool(devices)
            or properties.solver_is_traced
            or plans.is_accelerator_faster(properties, n_fits, get_free_thread_count)
        )
        on_accelerator = is_candidate and table is not None and placement.is_accelerator(devices)
        if not on_accelerator and properties.n_processes == 1:
            return properties
        fraction = (
            placement.estimate_memory_fraction(table, devices) if table and on_accelerator else 0
        )
        # All processes must take the same route.
        own = table is not None, on_accelerator, fraction <= thresholds.MAX_DEVICE_MEMORY_FRACTION
        in_memory, on_accelerator, fits = map(
            all, zip(*source.all_gather(lambda: own), strict=True)
        )
        return properties._replace(
            in_memory=in_memory, on_accelerator=on_accelerator, fits_device_memory=fits
        )

    def estimate_scaling(self, centred: bool) -> Scaling:
        return estimate_scaling(self._typical_rows, centred)

    def _standardize(self, rows: Rows, scaling: Scaling) -> Rows:
        return rows.map(
            standardize_block, scaling, np.float64(1 / self._source.row_stats.total_weight)
        )

    def get_moment_rows(self, plan: Plan) -> tuple[Rows, Scaling]:
        # A device's sparse rows are not centred, so their squares would lose digits.
        properties, scaling = plan.properties, self.estimate_scaling(True)
        is_placed = plan.placement == "device" and properties.is_off_host and properties.is_dense
        rows = self._place(self._source, plan) if is_placed else self._source
        return self._standardize(rows, scaling), scaling

    def find_dense_columns(self) -> Mask:
        return np.isin(np.arange(self._source.shape[1]), self._typical_rows.dense_columns)

    def freeze[T](self, tree: T) -> T:
        return tree

    def compute_null_model_inputs(self) -> tuple[Array, Scalar]:
        source = self._source
        return source.class_weights, source.weighted_offset_sum / source.row_stats.total_weight

    def count_observations(self, weights_are: str | None) -> Scalar:
        row_stats = self._source.row_stats
        return compute_effective_weight(row_stats, infer_weight_type(row_stats, weights_are))

    def _place(self, rows: Rows, plan: Plan) -> Rows:
        n_logits = (plan.properties.n_classes - 1) * plan.properties.n_members
        return placement.transfer_rows(rows, self._devices, n_logits + 1)

    def arrange(self, scaling: Scaling, plan: Plan) -> ArrangedRows:
        source = self._source

        def standardize(rows: Rows, copies: bool = False, use_float32: bool = False) -> Rows:
            rows = self._standardize(rows, scaling)
            if copies:
                return rows.map(copy_block, use_float32, cache=True)
            needs_centring = (
                scaling.scaled_centres.max(initial=0) > thresholds.MAX_UNCENTRED_DISTANCE
            )
            return rows.map(copy_block) if needs_centring else rows

        if plan.placement == "device":
            if len(self._devices) > 1 and isinstance(self._typical_rows, Sparse):
                raise ValueError("a sparse X runs on one device; use distributed=True to spread it")
            if plan.properties.is_off_host:
                return self._arrange_on_devices(standardize(self._place(source, plan)), plan)
            # On the CPU the checks stay on the host, where they need no compilation.
            if plan.copies:
                solver_rows = self._place(standardize(source).map(copy_block), plan)
            else:
                solver_rows = standardize(self._place(source, plan))
            arranged = self._arrange_on_devices(solver_rows, plan)
            return arranged._replace(rows=standardize(source), solver_rows=solver_rows)

        rows = standardize(
            source.for_batch(plan.properties.n_members) if plan.is_batch else source, plan.copies
        )

        def draw_sample(use_float32: Static) -> Sample:
            sample = source.sample(plan.sample_rows)
            return sample._replace(rows=standardize(sample.rows, True, use_float32.value))

        has_float32_copy = plan.search_precision == "float32"
        return ArrangedRows(
            rows,
            draw_sample=functools.cache(draw_sample) if plan.sample_rows else None,
            get_search_rows=functools.cache(lambda: rows.map(copy_block, True, cache=True))
            if has_float32_copy
            else None,
        )

    def _arrange_on_devices(self, rows: Rows, plan: Plan) -> ArrangedRows:
        """Whatever derives from the rows is a pytree, which a compiled fit computes for itself."""
        arranged = ArrangedRows(rows)
        if plan.search_precision == "tf32":
            arranged = arranged._replace(get_search_rows=Partial(_map_to_tf32, rows))
        if not plan.sample_rows:
            return arranged
        n_rows, source = plan.properties.n_rows, self._source
        factors = sampling.get_importance_factors(source.row_stats, source.class_weights)
        shape = Static((n_rows, n_rows // plan.sample_rows))
        return arranged._replace(draw_sample=Partial(_sample_on_device, rows, shape, factors))


def _sample_on_device(rows: Rows, shape: Static, class_factors: Array | None, _: Static) -> Sample:
    n_rows, stride = shape.value
    sampled = rows.gather(sampling.sample_each_interval, Static(stride), class_factors)
    return Sample(sampled, n_rows // stride, stride * (1 if class_factors is None else 2))


def _map_to_tf32(rows: Rows) -> Rows:
    return rows.map(_to_tf32)


def _to_tf32(block: Block) -> Block:
    X: Any = block.X
    if isinstance(X, Standardized):
        X = Standardized(
            cast(Any, X.X).to_tf32(), X.centre.astype(np.float32), X.factor.astype(np.float32)
        )
    else:
        X = X.to_tf32()
    return block._replace(X=X, weights=jax.numpy.asarray(block.weights, np.float32))
