"""Dense factorizations of symmetric matrices, for both backends."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlogreg.backends.arrays import Array, Indices, Mask, Scalar, Vector, is_traced

# NumPy's general inverse is quicker than recursion up to this dimension.
_DIRECT_INVERSE_DIMENSION = 33
# Up to this dimension, one factorization of twice the size is quicker than a factor and an inverse.
_BORDERED_DIMENSION = 32
_PANEL_WIDTH = 64


def set_diagonal(matrix: Array, values: Scalar) -> Array:
    """Return `matrix` with a new diagonal. NumPy overwrites `matrix`."""
    if is_traced(matrix, values):
        return jnp.where(jnp.eye(matrix.shape[-1], dtype=bool), jnp.expand_dims(values, -1), matrix)
    if matrix.ndim == 2:
        matrix.flat[:: len(matrix) + 1] = values
    else:
        np.einsum("...ii->...i", matrix)[...] = values
    return matrix


def compress_indices(mask: Array) -> Indices:
    """Return indices that cover `mask`. A compiled program's fixed shapes need them all."""
    return np.arange(len(mask)) if is_traced(mask) else np.flatnonzero(mask)


def compute_eigenpairs(matrix: Array) -> tuple[Array, Array]:
    """Return the eigenvalues in ascending order, and the eigenvectors as columns."""
    values, vectors = (jnp if is_traced(matrix) else np).linalg.eigh(matrix)
    return values, vectors


def solve_linear(matrices: Array, vectors: Array) -> Array:
    """Solve a stack of small systems."""
    linalg = (jnp if is_traced(matrices, vectors) else np).linalg
    return linalg.solve(matrices, vectors[..., None])[..., 0]


def compute_inverse_cholesky(
    matrix: Array, floor: float, magnitudes: Scalar = 1.0, diagonal: Array | None = None
) -> tuple[Array, Mask]:
    """Return the inverse of the lower Cholesky factor, and a mask of the dependent columns.

    `diagonal` replaces the matrix's own. A column is dependent if its pivot is at most `floor`
    times its entry of `magnitudes`. NumPy then leaves it out of later pivots. JAX cannot: it adds
    the least jitter that gives a factor, and reports no column. Either way the inverse is too
    large to count as reliable.
    """
    no_columns = np.zeros(matrix.shape[:-1], bool)
    if is_traced(matrix, diagonal):
        matrix = matrix if diagonal is None else set_diagonal(matrix, diagonal)
        return _invert_with_jitter(jnp.asarray(matrix), floor, magnitudes), no_columns
    try:
        return _invert_regular_factor(matrix, floor * magnitudes, diagonal), no_columns
    except np.linalg.LinAlgError:
        matrix = matrix if diagonal is None else set_diagonal(matrix.copy(), diagonal)
    magnitudes = np.broadcast_to(magnitudes, matrix.shape[:-1])
    if matrix.ndim == 3:
        results = map(compute_inverse_cholesky, matrix, itertools.repeat(floor), magnitudes)
        inverses, masks = zip(*results, strict=True)
        return np.array(inverses), np.array(masks)
    if not np.isfinite(matrix).all():
        return np.full_like(matrix, np.nan), no_columns
    lower, is_dependent = _factor_skipping_dependent(np.asarray(matrix), floor * magnitudes)
    return _invert_triangle(lower), is_dependent


def _invert_regular_factor(matrix: Array, floors: Scalar, diagonal: Array | None) -> Vector:
    """Raise a LinAlgError if a pivot may be at most its entry of `floors`."""
    size = matrix.shape[-1]
    if size > _BORDERED_DIMENSION:
        lower = np.linalg.cholesky(
            matrix if diagonal is None else set_diagonal(matrix.copy(), diagonal)
        )
        if not (np.square(lower.diagonal(0, -2, -1)) > floors).all():
            raise np.linalg.LinAlgError
        return _invert_triangle(lower)
    # The factor of [[H, I], [I, 1 / floors]] has the transposed inverse below its first block. It
    # exists only if H exceeds diag(floors), so one call gives the inverse and checks the pivots.
    bordered = np.zeros((*matrix.shape[:-2], 2 * size, 2 * size))
    bordered[..., :size, :size] = matrix
    entries, stride = bordered.reshape(*matrix.shape[:-2], -1), 2 * size + 1
    if diagonal is not None:
        entries[..., : size * stride : stride] = diagonal
    entries[..., 2 * size * size :: stride] = 1
    entries[..., size * stride :: stride] = 1 / floors
    return np.linalg.cholesky(bordered)[..., size:, :size].mT.copy()


def _factor_skipping_dependent(matrix: Vector, floors: Vector) -> tuple[Vector, Mask]:
    lower, is_dependent = np.zeros_like(matrix), np.zeros(len(matrix), bool)
    for first in range(0, len(matrix), _PANEL_WIDTH):
        columns = slice(first, first + _PANEL_WIDTH)
        panel = matrix[first:, columns] - lower[first:, :first] @ lower[columns, :first].T
        for index in range(first, first + panel.shape[1]):
            update = lower[index:, first:index] @ lower[index, first:index]
            column = panel[index - first :, index - first] - update
            is_dependent[index] = column[0] <= floors[index]
            if is_dependent[index]:
                lower[index, index] = np.sqrt(10 * floors[index])
            else:
                lower[index:, index] = column / np.sqrt(column[0])
    return lower, is_dependent


def _invert_triangle(lower: Array) -> Vector:
    """NumPy has no triangular solver, and SciPy's takes longer to import than a fit to run."""
    if lower.shape[-1] <= _DIRECT_INVERSE_DIMENSION:
        # As an upper triangle it needs no pivoting, which would fill in the zeros.
        return np.linalg.inv(lower.mT).mT
    half, inverse = lower.shape[-1] // 2, np.zeros_like(lower)
    top = inverse[..., :half, :half] = _invert_triangle(lower[..., :half, :half])
    bottom = inverse[..., half:, half:] = _invert_triangle(lower[..., half:, half:])
    inverse[..., half:, :half] = -bottom @ (lower[..., half:, :half] @ top)
    return inverse


def _invert_with_jitter(matrix: jax.Array, floor: float, magnitudes: Scalar) -> jax.Array:
    unit = jnp.eye(matrix.shape[-1], dtype=matrix.dtype) * jnp.expand_dims(magnitudes, -1)
    unit, constant = jax.lax.stop_gradient((unit, matrix))

    def has_failed(state: tuple[jax.Array, jax.Array]) -> jax.Array:
        jitter, lower = state
        return ~(lower[..., -1:, -1:] > 0) & (jitter < 1)

    def factor(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        larger = jnp.where(state[0] < 0, 0, jnp.maximum(100 * state[0], 10 * floor))
        jitter = jnp.where(has_failed(state), larger, state[0])
        return jitter, jax.lax.linalg.cholesky(constant + jitter * unit, symmetrize_input=False)

    untried = jnp.full((*matrix.shape[:-2], 1, 1), -1, matrix.dtype), jnp.zeros_like(constant)
    jitter, lower = jax.lax.while_loop(lambda state: has_failed(state).any(), factor, untried)
    return _invert_factor(matrix + jitter * unit, lower)


@jax.custom_jvp
def _invert_factor(matrix: jax.Array, lower: jax.Array) -> jax.Array:
    """Return the inverse of `lower`, with the derivatives that it has as a function of `matrix`."""
    identity = jnp.broadcast_to(jnp.eye(lower.shape[-1], dtype=lower.dtype), lower.shape)
    return jax.lax.linalg.triangular_solve(lower, identity, left_side=True, lower=True)


@_invert_factor.defjvp
def _differentiate_inverse(primals: tuple[jax.Array, ...], tangents: tuple[jax.Array, ...]) -> Any:
    def invert(matrix: jax.Array) -> jax.Array:
        return _invert_factor.fun(matrix, jnp.linalg.cholesky(matrix))

    return jax.jvp(invert, primals[:1], tangents[:1])
