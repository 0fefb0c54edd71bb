"""Control flow that is written once: Python's on the NumPy backend, and `lax`'s on JAX's."""

from collections.abc import Callable
from typing import cast

import jax
import numpy as np

from jaxlogreg.backends.arrays import Array, PerMember, is_traced, xp


def while_loop[T](condition: Callable[[T], PerMember], body: Callable[[T], T], state: T) -> T:
    """Repeat `body` while `condition` holds for any member. `body` must leave the others alone."""
    while type(flags := condition(state)) is np.bool_ or not is_traced(flags):
        if not (flags.any() if type(flags) is np.ndarray else flags):
            return state
        state = body(state)
    return jax.lax.while_loop(lambda state: condition(state).any(), body, state)


def cond[T](flags: PerMember, if_true: Callable[[], T], if_false: Callable[[], T]) -> T:
    """Call `if_true` if any member's flag is set, and otherwise `if_false`."""
    if type(flags) is not np.bool_ and is_traced(flags):
        return cast(T, jax.lax.cond(flags.any(), if_true, if_false))
    return if_true() if (flags.any() if type(flags) is np.ndarray else flags) else if_false()


def select[T](flags: PerMember, if_true: T, if_false: T) -> T:
    """Choose between two pytrees for each member. A leaf with no batch axis is `if_true`'s."""
    if type(flags) is np.bool_ or type(flags) is bool:
        return if_true if flags else if_false

    if type(flags) is np.ndarray and flags.ndim and isinstance(if_true, tuple) and flags.all():
        return if_true
    if flags.ndim == 0 and not is_traced(flags):
        return if_true if flags else if_false

    def select_leaf(first: Array, second: Array) -> Array:
        n_axes = max(getattr(first, "ndim", 0), getattr(second, "ndim", 0)) - flags.ndim
        return xp.where(flags[..., *(None,) * n_axes] if n_axes > 0 else flags, first, second)

    def select_field(first: Array, second: Array) -> Array:
        is_shared = first is second or getattr(first, "ndim", 0) < flags.ndim
        return first if is_shared else select_leaf(first, second)

    if isinstance(if_true, np.ndarray | np.generic):
        return cast(T, select_leaf(if_true, if_false))
    function = select_field if isinstance(if_true, tuple) else select_leaf
    return cast(T, jax.tree.map(function, if_true, if_false))
