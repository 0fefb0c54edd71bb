"""Solving a symmetric positive definite system from its matrix-vector products alone."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxlogreg.backends.arrays import Array, PerMember, Scalar, dot, scale_members, xp
from jaxlogreg.backends.control_flow import select, while_loop


class ConjugateGradientState(NamedTuple):
    solution: Array
    # H·solution, for every parameter.
    product: Array
    squared_residual: PerMember
    direction: Array
    n_products: PerMember
    # Whether it met a direction that has no curvature.
    is_flat: PerMember


def conjugate_gradients(
    matvec: Callable[[Array], Array],
    target: Array,
    accuracy: Scalar,
    mask: Array | bool = True,
    max_products: int = 1000,
) -> ConjugateGradientState:
    """Solve H·x = target to a relative residual of `accuracy`, where `matvec(v)` is H·v.

    The entries outside `mask` stay at zero.
    """
    target = target * mask
    squared_norm = dot(target, target)
    # Rounding spoils the exact-arithmetic bound of one product for each parameter.
    max_products, max_step_size = (
        min(10 * target.shape[-1], max_products),
        np.finfo(target.dtype).max ** 0.25,
    )

    def should_continue(state: ConjugateGradientState) -> PerMember:
        is_far = state.squared_residual > accuracy**2 * squared_norm
        return is_far & (state.n_products < max_products) & ~state.is_flat

    def iterate(state: ConjugateGradientState) -> ConjugateGradientState:
        product = matvec(state.direction)
        size = state.squared_residual / dot(state.direction, product)
        is_flat = ~((size > 0) & (size < max_step_size))
        # With no curvature, the first direction is still a descent direction.
        size = select(is_flat, (state.n_products == 0).astype(size.dtype), size)
        solution = state.solution + scale_members(size, state.direction)
        product = state.product + scale_members(size, product)
        residual = target - product * mask
        squared = dot(residual, residual)
        direction = residual + scale_members(squared / state.squared_residual, state.direction)
        new = ConjugateGradientState(
            solution, product, squared, direction, state.n_products + 1, is_flat
        )
        return select(should_continue(state), new, state) if size.ndim else new

    zeros, count = 0 * target, xp.zeros_like(squared_norm, np.int32)[()]
    start = ConjugateGradientState(zeros, zeros, squared_norm, target, count, count > 0)
    return while_loop(should_continue, iterate, start)
