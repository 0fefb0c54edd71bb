"""Array types, and an array namespace that serves both backends.

The NumPy backend computes on NumPy arrays and the JAX backend on tracers, so the type of an
argument selects the implementation. Code above this package never needs to ask which it has.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

type Vector = NDArray[np.float64]
type Indices = NDArray[np.intp]
type Mask = NDArray[np.bool_]
# A NumPy array on the host, or a tracer under jit. Its uses are checked against NumPy's interface,
# which a tracer shares; `Any` lets a tracer be passed for it.
type Array = NDArray[Any] | Any
type Scalar = float | Array
# One value for each member of a batch. For a single fit it is a scalar of NumPy's or JAX's.
type PerMember = Any
# Multiplies a vector, or each member's, by the inverse of a matrix.
type Solve = Callable[[Array], Array]

STATIC = {"static": True}
"""Metadata for a dataclass field that belongs to a pytree's structure, not its leaves."""

_Tracer = jax.core.Tracer
_CONCRETE = frozenset({np.ndarray, np.float64, np.int32, np.bool_, float, int, bool, type(None)})


def is_traced(*values: object) -> bool:
    """Return whether there is a tracer among `values`, or in the tuples and lists there."""
    for value in values:
        if type(value) in _CONCRETE:
            continue
        if isinstance(value, _Tracer) or (isinstance(value, (tuple, list)) and is_traced(*value)):
            return True
    return False


class _Namespace:
    """jax.numpy for traced arguments, and NumPy for others, which avoids compiling each op."""

    abs: Callable[..., Array] = staticmethod(abs)

    def __getattr__(self, name: str) -> Callable[..., Array]:
        traced, concrete = getattr(jnp, name), getattr(np, name)

        def dispatch(*args: Any) -> Any:
            for value in args:
                if type(value) not in _CONCRETE and is_traced(value):
                    return traced(*args)
            return concrete(*args)

        setattr(self, name, dispatch)
        return dispatch


xp = _Namespace()


def dot(left: Array, right: Array) -> PerMember:
    """Return the inner products along the last axis."""
    if right.ndim > 1:
        return xp.vecdot(left, right)
    # The method has half the overhead of the operator, but NumPy's takes no tracer.
    return left.dot(right) if type(right) is np.ndarray else left @ right


def multiply(left: Array, matrix: Array) -> Array:
    """Return `left @ matrix`."""
    if type(left) is type(matrix) is np.ndarray and left.ndim == 1:
        return left.dot(matrix)
    # NumPy would make one product for each matrix of a stack.
    return (left.reshape(-1, len(matrix)) @ matrix).reshape(*left.shape[:-1], matrix.shape[1])


def scale_members(factors: PerMember, vectors: Array) -> Array:
    """Multiply each member's vector by its factor."""
    return (factors[..., None] if factors.ndim else factors) * vectors


def negate(flags: PerMember) -> PerMember:
    """Return `~flags`, which for a NumPy scalar takes twenty times as long.

    So does any logical operator between a NumPy scalar and a Python `bool`.
    """
    return flags ^ np.True_


def take_larger(first: PerMember, second: PerMember) -> PerMember:
    """Return `maximum(first, second)`, which for NumPy scalars takes a microsecond."""
    if type(first) is np.float64 and isinstance(second, float):
        return np.float64(second) if first < second or second != second else first
    return xp.maximum(first, second)


def any_member(flags: PerMember) -> PerMember:
    """Return whether any member's flag is set. NumPy's `any` of a scalar takes microseconds."""
    return flags.any() if flags.ndim else flags


def make_zeros(like: Array, shape: tuple[int, ...]) -> Array:
    """Return zeros on the backend of `like`, in its dtype."""
    return (jnp if is_traced(like) else np).zeros(shape, like.dtype)


def make_range(like: Array, length: int) -> Array:
    """Return `arange(length)` on the backend of `like`, so that it is no constant of a program."""
    return (jnp if is_traced(like) else np).arange(length)


def set_entries(array: Array, index: Any, values: Scalar) -> Array:
    """Return `array` with `array[index] = values`. NumPy overwrites `array`, so do not reuse it."""
    if is_traced(array, index, values):
        return jnp.asarray(array).at[index].set(values)
    array[index] = values
    return array


def get_epsilon(values: Array) -> float:
    """Return the relative rounding error of the dtype of `values`."""
    return 2.0**-52 if values.dtype.itemsize == 8 else 2.0**-23
