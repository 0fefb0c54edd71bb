"""What two races must share in order to be merged."""

import hashlib
from collections.abc import Iterable
from typing import cast

import jax
import numpy as np

from jaxlogreg.backends.arrays import Array, Vector
from jaxlogreg.data.memory import Table
from jaxlogreg.matrices.base import HostDesign
from jaxlogreg.models.families.base import Loss
from jaxlogreg.optimization.options import Model

# Arrays are converted to float64 this many entries at a time.
_CHUNK_ENTRIES = 2**18


def make_signature(
    table: Table, validation: Table | None, model: Model, init: Vector, precondition: bool
) -> dict[str, str]:
    """Return, by argument of `compare`, a digest of its arrays or the text of its value."""
    arrays = _get_arrays(table) | {"init": [init]}
    if validation is not None:
        arrays["validation"] = [a for group in _get_arrays(validation).values() for a in group]
    signature = {name: _compute_digest(group) for name, group in arrays.items()}
    if (groups := table.block.groups) is not None:
        signature["groups"] = _compute_digest(map(np.atleast_1d, jax.tree.leaves(groups)))
    # The text of a function has its address, which differs between processes.
    fields = model._asdict() | {"family": type(model.family).__name__}
    if model.loss is not None:
        signature["loss"] = _describe_loss(model.loss)
    for name, value in fields.items():
        if isinstance(value, np.ndarray):
            signature[name] = _compute_digest([value])
        elif value is not None:
            signature[name] = repr(value)
    return signature | {"precondition": repr(precondition)}


def _get_arrays(table: Table) -> dict[str, list[Array]]:
    block = table.block
    return {
        "X": [np.array(table.shape), *cast(HostDesign, block.X).stored()],
        "y": [block.y],
        "weights": [block.weight_vector],
        "offset": [] if block.offset is None else [block.offset],
    }


def _compute_digest(arrays: Iterable[Array]) -> str:
    """The digest does not depend on dtype or memory order."""
    digest = hashlib.sha256()
    for array in arrays:
        chunk_rows = max(_CHUNK_ENTRIES * len(array) // max(array.size, 1), 1)
        for start in range(0, len(array), chunk_rows):
            digest.update(np.ascontiguousarray(array[start : start + chunk_rows], "<f8").tobytes())
    return digest.hexdigest()


def _describe_loss(loss: Loss) -> str:
    """Return its values at fixed points, to fewer digits than machines can differ in."""
    logits, targets = np.tile([-7.3, -1.9, -0.4, 0.6, 2.3, 8.1], 2), np.repeat([0.0, 1.0], 6)
    with jax.enable_x64(True):
        values = jax.jit(jax.vmap(loss))(logits, targets)
    return " ".join(f"{value:.8g}" for value in np.asarray(values))
