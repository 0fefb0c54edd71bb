"""Visiting the rows in a random order, with no sort, which would take longer than an epoch."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, cast

import jax
import jax.numpy as jnp

from jaxlogreg.backends.arrays import Array
from jaxlogreg.data.device import DeviceRows
from jaxlogreg.matrices.compressed import run_stages, set_item
from jaxlogreg.matrices.device import DeviceDense
from jaxlogreg.optimization.objective import Objective

_FEISTEL_ROUNDS = 3
# Rows are gathered this many values at a time, so that they are in the cache when they are used.
_GATHERED_ENTRIES = 2**14
_IN_BOUNDS: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


def _hash_to_range(values: jax.Array, key: jax.Array, size: int) -> jax.Array:
    """Hash `values` into range(size), where `size` is at most 2¹⁶."""
    mixed = (values ^ key) * jnp.uint32(0x9E3779B1)
    mixed = (mixed ^ (mixed >> 15)) * jnp.uint32(0x85EBCA6B)
    return jnp.right_shift((mixed >> 16) * jnp.uint32(size), 16)


def permutation(key: Array, count: int) -> Array:
    """Return a random permutation of range(count).

    A Feistel network permutes the cells of a nearly square grid. Applying it again to results
    that are not below `count` (cycle walking) permutes the rest.
    """
    n_bits = max((count.bit_length() + 1) // 2, 1)
    width, height = 1 << n_bits, max(-(-count >> n_bits), 2)
    keys = jax.random.bits(key, (_FEISTEL_ROUNDS, 2), jnp.uint32)

    def apply_network(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        values, is_out_of_range = state
        row, column = values >> n_bits, values & (width - 1)
        for row_key, column_key in keys:
            row += _hash_to_range(column, row_key, height)
            row = jnp.where(row < height, row, row - height)
            column ^= _hash_to_range(row, column_key, width)
        values = jnp.where(is_out_of_range, row << n_bits | column, values)
        return values, values >= count

    start = jnp.arange(count, dtype=jnp.uint32), jnp.ones(count, bool)
    return jax.lax.while_loop(lambda state: state[1].any(), apply_network, start)[0].astype(
        jnp.int32
    )


def _gather_items[T](table: T, rows: Array) -> T:
    return cast(T, jax.tree.map(lambda items: items.at[rows].get(**_IN_BOUNDS), table))


def _gather_dense_batch(objective: Objective, rows: Array) -> Objective:
    """The batch is dense, since updating every parameter takes as long as a dense row does."""
    batch = objective.batch(rows)
    block = batch.rows.get_all_rows()
    return replace(batch, rows=DeviceRows(block._replace(X=DeviceDense(block.X.to_dense()))))


def epoch[State, Table](
    objective: Objective,
    key: Array,
    update: Callable[[State, Objective, Table], tuple[State, Table]],
    state: State,
    table: Table = None,  # type: ignore[assignment]
) -> tuple[State, Table]:
    """Run `state, item = update(state, batch, item)` on a batch of each row, in a random order.

    `table` has an item for each row along its first axis. Return the last state and the table.
    """
    n_rows, order = objective.n_rows, permutation(key, objective.n_rows)
    chunk_size = min(max(_GATHERED_ENTRIES // (objective.plan.properties.n_columns + 4), 4), n_rows)

    def visit_chunk(chunk_index: Array, carry: tuple[State, Table]) -> tuple[State, Table]:
        # The last chunk overlaps the previous one to stay in bounds, and skips the shared rows.
        start = jnp.minimum(chunk_index * chunk_size, n_rows - chunk_size)
        (state, table), rows = carry, jax.lax.dynamic_slice_in_dim(order, start, chunk_size)
        chunk, old_items = _gather_dense_batch(objective, rows), _gather_items(table, rows)

        def visit_row(index: Array, carry: tuple[State, Table]) -> tuple[State, Table]:
            def update_row(arguments: tuple[State, Table]) -> tuple[State, Table]:
                return update(arguments[0], chunk.batch(index), arguments[1])

            arguments = carry[0], _gather_items(old_items, index)
            state, item = run_stages(start >= 0, [update_row], arguments)
            return state, jax.tree.map(
                lambda items, new: set_item(items, index, new), carry[1], item
            )

        first = chunk_index * chunk_size - start
        state, new_items = jax.lax.fori_loop(first, chunk_size, visit_row, (state, old_items))
        return state, jax.tree.map(
            lambda items, new: items.at[rows].set(new, **_IN_BOUNDS), table, new_items
        )

    state, table = jax.lax.fori_loop(0, -(-n_rows // chunk_size), visit_chunk, (state, table))
    return state, table
