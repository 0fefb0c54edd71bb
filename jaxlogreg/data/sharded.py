"""Rows that are sharded over the devices of one process."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import cast

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxlogreg.backends.arrays import STATIC, Array
from jaxlogreg.data.base import Block, Combine, add
from jaxlogreg.data.device import CompiledRows, DeviceRows
from jaxlogreg.matrices.base import Design, HostDesign
from jaxlogreg.matrices.device import DeviceDense
from jaxlogreg.matrices.device_resident import DeviceResidentDense

_AXIS = "rows"


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ShardedRows(CompiledRows):
    """Each device reduces its shard, and only the results are exchanged.

    Every array in `rows` is the concatenation of the devices' shards.
    """

    rows: DeviceRows
    mesh: Mesh = field(metadata=STATIC)

    def traced_reduce[T](
        self, function: Callable[..., T], args: tuple[object, ...], combine: Combine
    ) -> T:
        def reduce_shard(rows: DeviceRows, args: tuple[object, ...]) -> T:
            all_reduce = jax.lax.psum if combine is add else jax.lax.pmax
            return cast(T, all_reduce(rows.traced_reduce(function, args, combine), _AXIS))  # type: ignore[no-untyped-call]

        replicated = PartitionSpec()
        row_specs = jax.tree.map(
            lambda leaf: PartitionSpec(_AXIS) if np.ndim(leaf) else replicated, self.rows
        )
        return jax.shard_map(
            reduce_shard,
            mesh=self.mesh,
            in_specs=(row_specs, replicated),
            out_specs=replicated,
            check_vma=False,
        )(self.rows, args)


def _get_shard_slices(row_count: int, n_devices: int) -> list[slice]:
    """Return slices of equal length. The last ones overlap earlier ones to stay in bounds."""
    size = -(-row_count // n_devices)
    starts = (min(index * size, row_count - size) for index in range(n_devices))
    return [slice(start, start + size) for start in starts]


def _assemble_shards[T](shards: Sequence[T], devices: Sequence[jax.Device]) -> T:
    """Return one sharded pytree from a pytree for each device. A resident leaf is not copied."""
    sharding = NamedSharding(Mesh(np.array(devices), (_AXIS,)), PartitionSpec(_AXIS))

    def assemble_leaf(*leaves: Array) -> jax.Array:
        shape = len(leaves) * len(leaves[0]), *leaves[0].shape[1:]
        arrays = list(map(jax.device_put, leaves, devices))
        return jax.make_array_from_single_device_arrays(shape, sharding, arrays)

    return cast(T, jax.tree.map(assemble_leaf, *shards))


def shard_design(X: HostDesign, devices: Sequence[jax.Device]) -> Design:
    """Transfer a slice of the rows of X to each device."""
    if isinstance(X, DeviceResidentDense) and len(X.shards) == len(devices):
        return _assemble_shards([DeviceDense(shard) for shard in X.shards], devices)
    slices = _get_shard_slices(X.shape[0], len(devices))
    return _assemble_shards([X.take(rows).for_device() for rows in slices], devices)


def shard_block(block: Block, devices: Sequence[jax.Device], block_rows: int | None) -> ShardedRows:
    """Shard the vectors of a block, which are on the host. Its X is from `shard_design`."""
    slices = _get_shard_slices(block.n_rows, len(devices))

    def shard_vector(vector: Array) -> jax.Array:
        return cast(jax.Array, _assemble_shards([vector[rows] for rows in slices], devices))

    y, weights = shard_vector(block.y), block.weights
    if block.has_row_weights or block.n_rows % len(devices):
        # A row that is also in an earlier shard gets weight 0.
        previous_stops = [0, *(rows.stop for rows in slices[:-1])]
        weight_shards = [
            block.weight_vector[rows] * (np.arange(rows.start, rows.stop) >= previous_stop)
            for rows, previous_stop in zip(slices, previous_stops, strict=True)
        ]
        weights = _assemble_shards(weight_shards, devices)
    offset = None if block.offset is None else shard_vector(block.offset)
    mesh = cast(Mesh, cast(NamedSharding, y.sharding).mesh)
    return ShardedRows(DeviceRows(Block(block.X, y, weights, offset), block_rows), mesh)
