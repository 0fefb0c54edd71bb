"""A user's JAX array, which stays on the devices that hold it."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxlogreg.backends.arrays import Array, Indices
from jaxlogreg.backends.compilation import run_compiled, to_host
from jaxlogreg.matrices.base import Selection
from jaxlogreg.matrices.dense import Dense


def get_row_shards(X: jax.Array) -> list[jax.Array]:
    """Return the distinct shards of X in row order, each on its device."""
    by_start = {shard.index[0].start or 0: shard.data for shard in reversed(X.addressable_shards)}
    return [by_start[start] for start in sorted(by_start)]


def pad_indices(rows: Indices, significant_bits: int) -> Indices:
    """Repeat `rows` to a length with few `significant_bits`, so that few shapes are compiled."""
    unit = 1 << max(len(rows).bit_length() - significant_bits, 0)
    return np.resize(rows, -(-len(rows) // unit) * unit)


def widen_short_floats(values: Array) -> Array:
    """NumPy has no bfloat16 or float8."""
    return values if values.dtype.kind in "biuf" else values.astype(np.float32)


def _gather_rows(values: jax.Array, rows: Array) -> Array:
    return widen_short_floats(jnp.take(values, rows, 0, mode="clip"))


def _is_finite(values: jax.Array) -> jax.Array:
    return jnp.isfinite(values).all()


class DeviceResidentDense(Dense):
    """Only the rows that `take` selects are transferred to the host."""

    def __init__(self, X: jax.Array) -> None:
        if not X.is_fully_addressable:
            raise ValueError(
                "X spans processes; pass each process's own rows, and distributed=True"
            )
        if X.sharding.shard_shape(X.shape)[1] < X.shape[1]:
            raise ValueError("X is sharded by columns; shard it by rows only")
        super().__init__(X)  # type: ignore[arg-type]
        self.shards = get_row_shards(X)

    def is_finite(self) -> bool:
        return all(to_host([run_compiled(_is_finite, shard) for shard in self.shards]))

    def take(self, rows: Selection) -> Dense:
        row_count, shard_length = self.shape[0], len(self.shards[0])
        indices = np.arange(*rows.indices(row_count)) if type(rows) is slice else np.asarray(rows)
        indices = np.flatnonzero(indices) if indices.dtype == bool else indices % max(row_count, 1)
        dtype = widen_short_floats(np.empty(0, self.values.dtype)).dtype
        result = np.empty((len(indices), self.shape[1]), dtype)
        for shard_index, shard in enumerate(self.shards):
            if len(matches := np.flatnonzero(indices // shard_length == shard_index)):
                shard_rows = pad_indices(indices[matches] % shard_length, 1)
                gathered = run_compiled(_gather_rows, shard, shard_rows)
                result[matches] = to_host(gathered)[: len(matches)]
        return Dense(result)

    def columns(self, indices: Array) -> Dense:
        return self.take(slice(None)).columns(indices)

    def standardized(self, centre: Array, factor: Array, use_float32: bool = False) -> Dense:
        return self.take(slice(None)).standardized(centre, factor, use_float32)
