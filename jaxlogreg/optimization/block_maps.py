"""The functions of a block by which an objective derives other rows from its own."""

import numpy as np

from jaxlogreg.backends.arrays import Array
from jaxlogreg.backends.compilation import Static
from jaxlogreg.data.base import Block
from jaxlogreg.models import cost
from jaxlogreg.models.families.base import Family


def weight_members(block: Block, member_weights: Array, indices: Array | None) -> Block:
    weights = block.weights * block.select(member_weights)
    return block._replace(weights=weights if indices is None else weights[indices])


def set_targets(block: Block, member_targets: Array) -> Block:
    return block._replace(y=block.select(member_targets))


def scale_weights(block: Block, factor: float) -> Block:
    return block._replace(weights=block.weights * factor)


def thin_block(block: Block, stride: Static) -> Block:
    return scale_weights(block.take(np.arange(0, block.n_rows, stride.value)), stride.value)


def restrict_block(block: Block, family: Family, columns: Static, others: Array | None) -> Block:
    if others is not None:
        block = block._replace(offset=cost.compute_logits(block, family, others))
    return take_columns(block, np.array(columns.value))


def take_columns(block: Block, columns: Array) -> Block:
    return block._replace(X=block.X.columns(columns))
