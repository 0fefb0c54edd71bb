"""J, from a family and a penalty. `cost`, `fit` and `solve` all compute it here.

Each function of a block returns that block's term of a pass. The block's X has a leading column
for the intercept, and its weights are normalized by the total. The loss's derivatives come from
autodiff, and X only carries them from the logits to the parameters.
"""

from jaxlogreg.backends.arrays import Array, PerMember, negate, xp
from jaxlogreg.backends.control_flow import cond
from jaxlogreg.data.base import Block
from jaxlogreg.matrices.base import Gram, to_square
from jaxlogreg.models.families.base import Family
from jaxlogreg.models.penalties.base import Penalty

# Excluding the rows that have no curvature needs the derivatives, and matters only past this.
_NEGLIGIBLE_LOGIT_CHANGE = 0.01


def compute_logit_deltas(block: Block, family: Family, step: Array) -> Array:
    return family.multiply(block.X, step)


def compute_logits(block: Block, family: Family, params: Array | None) -> Array:
    """With no `params`, the block's offset already holds them."""
    if params is None:
        assert block.offset is not None
        return block.offset
    linear = family.multiply(block.X, params)
    return linear if block.offset is None else linear + block.offset


def backpropagate_logits(block: Block, family: Family, logit_gradients: Array) -> Array:
    return family.multiply_transposed(block.X, logit_gradients)


def compute_loss(block: Block, family: Family, params: Array) -> PerMember:
    return family.compute_derivatives(compute_logits(block, family, params), block).losses.sum(-1)


def compute_first_order(block: Block, family: Family, params: Array) -> tuple[PerMember, Array]:
    losses, slopes = family.compute_slopes(compute_logits(block, family, params), block)
    return losses.sum(-1), family.multiply_transposed(block.X, slopes)


def compute_second_order(
    block: Block, family: Family, params: Array | None, use_float32: bool = False
) -> tuple[PerMember, Array, Gram]:
    logits = compute_logits(block, family, params)
    losses, slopes, hessians = family.compute_row_hessians(logits, block)
    gradient = family.multiply_transposed(block.X, slopes)
    return losses.sum(-1), gradient, family.compute_gram(block.X, hessians, use_float32)


def compute_float32_second_order(
    block: Block, family: Family, params: Array
) -> tuple[PerMember, Array, Gram]:
    return compute_second_order(block, family, params, use_float32=True)


def compute_weighted_gram(block: Block) -> Array:
    return to_square(block.X.gram(block.weights if block.has_row_weights else block.weight_vector))


def cache_curvature(block: Block, family: Family, params: Array | None) -> Block:
    return family.cache_curvature(compute_logits(block, family, params), block)


def compute_hessian_product(
    block: Block, family: Family, params: Array | None, vector: Array
) -> Array:
    """With no `params`, the block is a result of `cache_curvature`."""
    block = block if params is None else cache_curvature(block, family, params)
    deltas = compute_logit_deltas(block, family, vector)
    return backpropagate_logits(block, family, family.apply_logit_hessian(block, deltas))


def compute_max_logit_change(block: Block, family: Family, params: Array, steps: Array) -> Array:
    """Return a bound on how far each of a stack of `steps` moves a row that has curvature."""
    changes = family.measure_steps(block, params, steps)
    largest = changes.max(-1)

    def exclude_flat_rows() -> Array:
        is_flat = family.find_flat_rows(compute_logits(block, family, params), block)
        return xp.where(is_flat, 0, changes).max(-1)

    return cond(
        negate(largest.max() < _NEGLIGIBLE_LOGIT_CHANGE), exclude_flat_rows, lambda: largest
    )


def compute_cost(mean_loss: PerMember, penalty: Penalty, params: Array) -> PerMember:
    """Return J."""
    return mean_loss + penalty.value(params)
