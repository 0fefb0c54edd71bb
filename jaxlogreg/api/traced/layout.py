"""Traced arrays as the rows of `build_problem`."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import stop_gradient

from jaxlogreg.api.traced.inputs import Inputs, find_mesh
from jaxlogreg.backends.arrays import Array, Mask, Scalar
from jaxlogreg.data.base import Rows
from jaxlogreg.data.device import DeviceRows, choose_device_block_size
from jaxlogreg.models.families.base import Family
from jaxlogreg.optimization.layouts import ArrangedRows
from jaxlogreg.optimization.options import Model
from jaxlogreg.optimization.plan import Plan, ProblemProperties
from jaxlogreg.optimization.scaling import Scaling, compute_moments, copy_block, standardize_block


class StaticOptions(NamedTuple):
    """The options that shape the program, and so cannot be traced."""

    family: Family
    standardize: bool = False
    intercept: bool = True
    firth: bool = False
    precondition: bool = True
    # The columns whose penalty factor is 0; None if the factors are traced.
    free_columns: tuple[int, ...] | None = None
    on_accelerator: bool = False
    l1_groups: tuple[int, ...] | None = None

    def make_model(self, inputs: Inputs) -> Model:
        l2, l1 = 0.0 if self.firth else inputs.l2, 0.0 if inputs.l1 is None else inputs.l1
        flags = self.standardize, self.intercept, self.firth
        return Model(
            self.family,
            l2,
            l1,
            inputs.factors,
            *flags,
            lower_bounds=inputs.lower_bounds,
            upper_bounds=inputs.upper_bounds,
            l1_groups=None if self.l1_groups is None else np.array(self.l1_groups, np.intp),
        )


def estimate_medians(X: jax.Array) -> jax.Array:
    """Return Tukey's ninther of each column. A true median needs a sort, which is slow in vmap."""

    def take_median_of_three(values: jax.Array) -> jax.Array:
        # It ends in a reduction, or XLA would compute it again for every row that it centres.
        return jnp.minimum(values, jnp.roll(values, 1, 0)).max(0)

    sampled_rows = stop_gradient(X)[(2 * np.arange(9) + 1) * len(X) // 18]
    return take_median_of_three(take_median_of_three(sampled_rows.reshape(3, 3, -1)))


def _scale_about(X: jax.Array, centre: jax.Array) -> Scaling:
    """Scale by the harmonic mean of the nonzero distances from `centre`, which ignores outliers."""
    distances, limits = abs(stop_gradient(X) - centre), np.finfo(X.dtype)
    is_nonzero = distances > limits.tiny**0.75
    terms = is_nonzero.astype(X.dtype), jnp.where(is_nonzero, 1 / distances, 0), distances
    count, reciprocal_sum, total = jax.lax.reduce(
        terms, (X.dtype.type(0),) * 3, lambda a, b: tuple(map(jnp.add, a, b)), [0]
    )
    # The largest value's square must not overflow.
    factor = jnp.minimum(reciprocal_sum / count, limits.max**0.25 / total)
    return Scaling(centre, jnp.append(1, jnp.where(count > 0, factor, 1)))


class TracedLayout:
    def __init__(self, inputs: Inputs, on_accelerator: bool) -> None:
        self._inputs, self._on_accelerator = inputs, on_accelerator
        self.dtype = inputs.X.dtype

    def describe(self, options: dict[str, object], n_fits: int) -> ProblemProperties:
        X = self._inputs.block.X
        properties = ProblemProperties(*X.shape, X.row_cost, **options)  # type: ignore[arg-type]
        return properties._replace(
            is_traced=True, on_accelerator=self._on_accelerator, solver_is_traced=True
        )

    def estimate_scaling(self, centred: bool) -> Scaling:
        """Only X determines it, so the members of a vmap over other inputs share one copy."""
        return _scale_about(self._inputs.X, estimate_medians(self._inputs.X) * centred)

    def _sum_rows(self, values: Scalar) -> jax.Array:
        block = self._inputs.block
        return jnp.sum(jnp.broadcast_to(block.weights, block.n_rows) * values, -1)

    def get_moment_rows(self, plan: Plan | None = None) -> tuple[Rows, Scaling]:
        X, medians = self._inputs.X, estimate_medians(self._inputs.X)
        # This mean is exact for a constant column, whose deviation must then be 0.
        scaling = _scale_about(X, stop_gradient(medians + self._sum_rows((X - medians).T)))
        block = standardize_block(self._inputs.block, scaling, 1 / self._sum_rows(1))
        return DeviceRows(block), scaling

    def compute_column_stds(self, model: Model) -> Array | None:
        return compute_moments(*self.get_moment_rows())[1] if model.standardize else None

    def find_dense_columns(self) -> Mask:
        return np.ones(self._inputs.X.shape[1], bool)

    def freeze[T](self, tree: T) -> T:
        return stop_gradient(tree)

    def compute_null_model_inputs(self) -> tuple[Array, Scalar]:
        y, offset = self._inputs.block.y, self._inputs.block.offset
        if (class_weights := self._inputs.class_weights) is None:
            class_weights = self._sum_rows(y if y.ndim == 2 else jnp.stack([1 - y, y]))
        return class_weights, 0 if offset is None else self._sum_rows(offset)

    def count_observations(self, weights_are: str | None) -> Scalar:
        return self._inputs.total_weight

    def arrange(self, scaling: Scaling, plan: Plan) -> ArrangedRows:
        """Derivatives take the least work on one block. The solver's blocks suit the device."""
        block = standardize_block(self._inputs.block, scaling, np.ones((), self.dtype))
        block, properties = copy_block(block) if plan.copies else block, plan.properties
        # A block of sharded rows would have to be gathered from the devices.
        mesh = find_mesh(block)
        is_sharded = mesh is not None and mesh.size > 1 and not mesh.are_all_axes_manual
        size = choose_device_block_size(
            properties.row_cost, properties.n_classes, self._on_accelerator
        )
        is_one_block = is_sharded or block.groups is not None
        return ArrangedRows(DeviceRows(block), DeviceRows(block, None if is_one_block else size))
