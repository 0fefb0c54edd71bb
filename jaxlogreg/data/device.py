"""Rows on one device, where a pass is a compiled program or a part of a larger one."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import cast

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from jaxlogreg.backends.arrays import STATIC, Array, is_traced
from jaxlogreg.backends.compilation import Static, run_compiled, to_host
from jaxlogreg.data.base import Block, Combine, Rows, add
from jaxlogreg.matrices.base import RowCost, Window
from jaxlogreg.matrices.device import reduce_windows

# A block on an accelerator is large enough to amortise its kernel launches.
_ACCELERATOR_BLOCK_ENTRIES = 2**26


def choose_device_block_size(row_cost: RowCost, n_classes: int, on_accelerator: bool) -> int | None:
    """Return the row count of a block, or None for all rows.

    On the CPU a block stays in a core's cache between X·a and X'·r.
    """
    if not (entry_count := row_cost.entry_count):
        return None
    if on_accelerator:
        # A product with several vectors copies its block in float64.
        row_size = entry_count * (1 if n_classes <= 2 else 2) + n_classes
        return max(int(_ACCELERATOR_BLOCK_ENTRIES // row_size), 16)
    # Wide rows use the L2 cache, since a block must amortise the accumulation of its Gram matrix.
    return int(max(min(20_000 // entry_count, 4096), min(2**17 // entry_count, 512), 16))


class CompiledRows(Rows):
    """Rows whose passes are traced. Called from the host, a pass returns NumPy values."""

    @abstractmethod
    def traced_reduce[T](
        self, function: Callable[..., T], args: tuple[object, ...], combine: Combine
    ) -> T: ...

    def reduce[T](self, function: Callable[..., T], *args: object, combine: Combine = add) -> T:
        if is_traced(jax.tree.leaves((self, args))):
            return self.traced_reduce(function, args, combine)
        result = run_compiled(_run_pass, self, Partial(function), args, Static(combine))
        return cast(T, to_host(result))


def _run_pass[T](
    rows: CompiledRows, function: Callable[..., T], args: tuple[object, ...], combine: Static
) -> T:
    return rows.traced_reduce(function, args, combine.value)


def _apply(function: Callable[..., Block], *args: object) -> Block:
    return function(*args)


def call_compiled[T](function: Callable[..., T], *args: object) -> T:
    """Return `function(*args)` on the device: in the program being traced, or in its own."""
    return function(*args) if is_traced(jax.tree.leaves(args)) else run_compiled(function, *args)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class DeviceRows(CompiledRows):
    block: Block
    # None makes all the rows one block.
    block_rows: int | None = field(default=None, metadata=STATIC)
    # Whether they are few enough that what is computed from them can be kept too.
    is_gathered: bool = field(default=False, metadata=STATIC)

    def traced_reduce[T](
        self, function: Callable[..., T], args: tuple[object, ...], combine: Combine
    ) -> T:
        if self.block_rows is None or self.block.n_rows <= self.block_rows:
            return function(self.block, *args)

        def compute_term(rows: Window, is_new: Array) -> T:
            block = self.block.take(rows)
            return function(block._replace(weights=jnp.where(is_new, block.weights, 0)), *args)

        return cast(T, reduce_windows(self.block.n_rows, self.block_rows, compute_term, combine))

    def map(self, function: Callable[..., Block], *args: object, cache: bool = False) -> Rows:
        if cache and self.is_gathered and is_traced(jax.tree.leaves(args)):
            return DeviceRows(function(self.block, *args), is_gathered=True)
        return super().map(function, *args)

    def gather(self, function: Callable[..., Block], *args: object) -> "DeviceRows":
        block = call_compiled(_apply, Partial(function), self.block, *args)
        return replace(self, block=block, is_gathered=True)

    def compute_by_row[T](self, function: Callable[[Block], T]) -> T:
        """Trace `function` on each block, and join its results, which have the rows first."""
        n_rows, size = self.block.n_rows, self.block_rows
        if size is None or n_rows <= size:
            return function(self.block)

        def update_window(index: jax.Array, results: T) -> T:
            window = Window(jnp.minimum(index * size, n_rows - size), size)
            update = partial(jax.lax.dynamic_update_slice_in_dim, start_index=window.start, axis=0)
            return cast(T, jax.tree.map(update, results, function(self.block.take(window))))

        zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(function, self.block))
        return cast(T, jax.lax.fori_loop(0, -(-n_rows // size), update_window, zeros))

    def take(self, rows: Array) -> "DeviceRows":
        return replace(self, block=self.block.take(rows))

    def get_all_rows(self) -> Block:
        return self.block
