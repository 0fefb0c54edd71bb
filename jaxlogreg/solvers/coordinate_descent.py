"""Cyclic proximal coordinate descent."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxlogreg.backends.arrays import Array
from jaxlogreg.matrices.base import Design, Window
from jaxlogreg.matrices.compressed import (
    CompressedMatrix,
    SplitDesign,
    get_item,
    run_stages,
    set_item,
)
from jaxlogreg.matrices.device import DeviceDense
from jaxlogreg.optimization.objective import Objective
from jaxlogreg.optimization.point import Point
from jaxlogreg.optimization.solver import Traits

# The parameters, and the logits.
type _Carry = tuple[Array, Array]


class _State(NamedTuple):
    logits: Array
    step_sizes: Array
    # The sparse columns, if there are any.
    csc: CompressedMatrix | None


@dataclass(frozen=True)
class CoordinateDescent:
    """An iteration updates each parameter once, with a step size of 1 over its own smoothness.

    The dense columns come first, then the sparse ones.
    """

    traits: ClassVar = Traits(
        10_000,
        max_stalled_iterations=1,
        takes_l1=True,
        needs_memory=True,
        needs_sum_over_rows=True,
        needs_separable_penalty="always",
    )

    def init(self, objective: Objective, params: Array) -> tuple[Point, _State]:
        linear = objective.linear
        design, smoothness = linear.split_design(), linear.compute_coordinate_smoothness()
        step_sizes = jnp.where(smoothness > 0, 1 / smoothness, 0)
        csc = design.to_csc() if design.sparse_blocks else None
        return Point(params), _State(linear.logits(params), step_sizes, csc)

    def step(self, objective: Objective, point: Point, state: _State) -> tuple[Point, _State]:
        design = objective.linear.split_design()
        carry = _update_dense_columns(objective, design, state, (point.params, state.logits))
        if state.csc is not None:
            carry = _update_sparse_columns(objective, design, state.csc, state.step_sizes, carry)
        objective.counter.add(objective.pass_size)
        return Point(carry[0]), state._replace(logits=carry[1])


def _locate_param(objective: Objective, columns: Array, position: Array) -> tuple[Array, ...]:
    """Return, for the `position`-th parameter of `columns`, its column's position in `columns`,
    its index, and the change in a row's logits per unit of the parameter times the entry.
    """
    output, column_position = jax.lax.div(position, len(columns)), position % len(columns)
    is_output = np.arange(objective.family.n_outputs) == output
    direction = objective.family.to_coefficients(is_output.astype(objective.linear.ridge.dtype))
    return column_position, output * objective.width + get_item(columns, column_position), direction


def _step_param(
    objective: Objective, step_sizes: Array, index: Array, value: Array, loss_gradient: Array
) -> Array:
    """Return the new value of the parameter at `index`."""
    penalty, step_size = objective.penalty.take(index[None]), get_item(step_sizes, index)
    gradient = loss_gradient + penalty.curvature * value
    return penalty.prox(value - step_size * gradient, step_size)[0]


def _get_column(X: Design, index: Array) -> Array:
    if isinstance(X, DeviceDense):
        return get_item(X.values, index, axis=1)
    return X.matvec(1.0 * (np.arange(X.shape[1]) == index))


def _update_dense_columns(
    objective: Objective, design: SplitDesign, state: _State, carry: _Carry
) -> _Carry:
    def update_param(position: Array, carry: _Carry) -> _Carry:
        params, logits = carry
        column, index, direction = _locate_param(objective, design.dense_columns, position)
        logit_deltas, value = _get_column(design.dense, column) * direction, get_item(params, index)
        gradient = jnp.sum(objective.linear.slopes(logits) * logit_deltas)
        new_value = _step_param(objective, state.step_sizes, index, value, gradient)
        return set_item(params, index, new_value), logits + (new_value - value) * logit_deltas

    count = objective.family.n_outputs * len(design.dense_columns)
    return jax.lax.fori_loop(0, count, update_param, carry)  # type: ignore[no-any-return]


def _update_sparse_columns(
    objective: Objective,
    design: SplitDesign,
    csc: CompressedMatrix,
    step_sizes: Array,
    carry: _Carry,
) -> _Carry:
    """Each row's logits and slopes are stored together, and change only if a parameter does."""
    linear, (params, logits) = objective.linear, carry
    block = objective.rows.get_all_rows()._replace(X=design.dense)

    def update_param(position: Array, carry: _Carry) -> _Carry:
        new_params, row_table = carry
        column, index, direction = _locate_param(objective, design.sparse_columns, position)

        def add_gradient(total: Array, row: Array, entry: Array) -> Array:
            return total + entry * jnp.sum(get_item(row_table, row)[1] * direction)

        def compute_new_value(zero: Array) -> Array:
            gradient = csc.fold_entries(column, add_gradient, zero)
            # A cycle visits each parameter once, so `params` still has its value.
            return _step_param(objective, step_sizes, index, get_item(params, index), gradient)

        def update_rows(row_table: Array) -> Array:
            return csc.fold_entries(column, update_row, row_table)

        def update_row(row_table: Array, row: Array, entry: Array) -> Array:
            def append_slopes(row_logits: Array) -> Array:
                derivatives = objective.family.compute_derivatives(
                    row_logits[0], block.take(Window(row, 1))
                )
                return jnp.stack([row_logits[0], derivatives.slopes])

            row_logits = get_item(row_table, row) + delta * entry * direction
            return set_item(row_table, row, run_stages(row >= 0, [append_slopes], row_logits))

        zero: Array = np.zeros((), params.dtype)
        new_value = run_stages(position >= 0, [compute_new_value], zero)
        delta = new_value - get_item(params, index)
        row_table = run_stages(delta != 0, [update_rows], row_table)
        return set_item(new_params, index, new_value), row_table

    row_table = jnp.moveaxis(jnp.stack([logits, linear.slopes(logits)]), -1, 0)[..., None]
    count = objective.family.n_outputs * len(design.sparse_columns)
    new_params, row_table = jax.lax.fori_loop(0, count, update_param, (params, row_table))
    return new_params, jnp.moveaxis(row_table[:, 0, ..., 0], 0, -1)
