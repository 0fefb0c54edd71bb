"""Resolving the `device` argument, and transferring rows to the devices."""

from typing import cast

import jax
import numpy as np

from jaxlogreg.backends.compilation import outside_mesh, translate_memory_errors
from jaxlogreg.backends.dlpack import import_array
from jaxlogreg.data.base import Block, Rows, Source
from jaxlogreg.data.device import DeviceRows, choose_device_block_size
from jaxlogreg.data.distributed import DistributedRows, run_collectively
from jaxlogreg.data.memory import Table
from jaxlogreg.data.sharded import shard_block, shard_design
from jaxlogreg.matrices.base import Design, HostDesign
from jaxlogreg.matrices.device_resident import DeviceResidentDense, get_row_shards

type Devices = tuple[jax.Device, ...]


def find_devices(device: object, X: object) -> Devices:
    """Return the devices that `device` names; else those that hold X; else (), for the default."""
    if device is None:
        X = import_array("X", X)
        if type(X) is not np.ndarray and isinstance(X, jax.Array) and X.is_fully_addressable:
            return tuple(shard.device for shard in get_row_shards(X))
        return ()
    if isinstance(device, jax.Device):
        return (device,)
    if isinstance(device, list | tuple):
        if not (device and all(isinstance(element, jax.Device) for element in device)):
            raise TypeError(f"a list for device must hold JAX devices, not {device!r}")
        local_devices = _get_local_devices(device[0].platform)
        if len(set(device)) < len(device) or not set(device) <= set(local_devices):
            raise ValueError(
                f"devices must be distinct, of one platform and in this process: {device!r}"
            )
        return tuple(device)
    if device not in ("cpu", "gpu"):
        error = ValueError if isinstance(device, str) else TypeError
        raise error(f'device must be "cpu", "gpu", a JAX device or a list of those, not {device!r}')
    return (_get_local_devices(str(device))[0],)


def _get_local_devices(platform: str) -> Devices:
    try:
        return tuple(jax.local_devices(backend=platform))
    except RuntimeError as error:
        raise ValueError(
            f'device="{platform}", but JAX finds no {platform.upper()} here. For an NVIDIA GPU, '
            'install the "cuda" extra; otherwise leave device unset.'
        ) from error


def is_accelerator(devices: Devices) -> bool:
    device = devices[0] if devices else jax.default_device.value or jax.default_backend()
    return bool(getattr(device, "platform", device) != "cpu")


def get_local_table(source: Source) -> Table | None:
    """Return this process's rows, if they are in memory."""
    local_source = getattr(source, "local", source)
    return local_source if isinstance(local_source, Table) else None


def is_device_resident(X: object) -> bool:
    """Return whether X is a JAX array that NumPy cannot read without a transfer."""
    if type(X) is np.ndarray or not isinstance(X, jax.Array):
        return False
    return len(X.devices()) > 1 or is_accelerator(tuple(X.devices()))


def estimate_memory_fraction(table: Table, devices: Devices) -> float:
    """Return the fraction of each device's free memory that transferring X would allocate."""
    if _get_uploaded_design(table, devices) is not None:
        return 0.0
    n_bytes = sum(array.nbytes for array in table.X.stored() if isinstance(array, np.ndarray))
    stats = (devices or jax.local_devices())[0].memory_stats() or {}
    free_bytes = stats.get("bytes_limit", np.inf) - stats.get("bytes_in_use", 0)
    return float(n_bytes / max(len(devices), 1) / free_bytes)


def transfer_rows(rows: Rows, devices: Devices, n_classes: int) -> Rows:
    """Transfer rows in memory to `devices`."""
    if isinstance(rows, DistributedRows):
        return DistributedRows(
            run_collectively(lambda: transfer_rows(rows.local, devices, n_classes))
        )
    with jax.enable_x64(True), outside_mesh(), translate_memory_errors():
        block = _upload_block_design(rows, devices)
        block_size = choose_device_block_size(block.X.row_cost, n_classes, is_accelerator(devices))
        if block.groups is not None:
            y, weights, offset, groups = jax.device_put((*block[1:4], block.groups), *devices)
            return DeviceRows(Block(block.X, y, weights, offset, 0, groups))
        if len(devices) > 1:
            return shard_block(block, devices, block_size)
        return DeviceRows(Block(block.X, *jax.device_put(block[1:4], *devices)), block_size)


def colocate_with_design(table: Table) -> Rows:
    """Return the rows for a traceable pass that moves no X: on the host, or where a user put it."""
    if not isinstance(table.X, DeviceResidentDense):
        return table
    return transfer_rows(table, find_devices(None, table.X.values), table.n_classes)


def colocate_with_upload(table: Table, n_logits: int) -> Rows | None:
    """Return the rows on the one accelerator that already holds X, or None if none does."""
    is_resident = isinstance(table.X, DeviceResidentDense)
    candidates = [find_devices(None, table.X.stored()[0])] if is_resident else list(table.uploads)
    for devices in candidates:
        has_design = is_resident or _get_uploaded_design(table, devices) is not None
        if has_design and len(devices) <= 1 and is_accelerator(devices):
            return transfer_rows(table, devices, n_logits)
    return None


def _upload_block_design(rows: Rows, devices: Devices) -> Block:
    """Return all rows as a block whose X is on `devices`."""
    if isinstance(rows, Table):
        if (X := _get_uploaded_design(rows, devices)) is None:
            X = _upload_design(rows.X, devices)
            rows.uploads[devices] = rows.X, X
        return (rows.block if len(devices) > 1 else rows.stored_block)._replace(X=X)
    block = rows.get_all_rows()
    return block._replace(X=_upload_design(cast(HostDesign, block.X), devices))


def _get_uploaded_design(table: Table, devices: Devices) -> Design | None:
    """Tables that differ only in their weights, as resamples do, share one copy of X."""
    original, copy = table.uploads.get(devices, (None, None))
    return copy if original is table.X else None


def _upload_design(X: HostDesign, devices: Devices) -> Design:
    if len(devices) > 1:
        return shard_design(X, devices)
    return cast(Design, jax.device_put(X.for_device(), *devices))
