"""The interface of a design matrix, and the forms of its Gram matrix."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, Self

import jax
import numpy as np

from jaxlogreg.backends.arrays import STATIC, Array, Indices, Vector, xp


class Window(NamedTuple):
    """A slice whose start may be traced."""

    start: Array
    size: int


type Selection = slice | Window | Array


def select_rows(values: Array, rows: Selection, axis: int = 0) -> Array:
    if isinstance(rows, Window):
        return jax.lax.dynamic_slice_in_dim(values, *rows, axis, allow_negative_indices=False)
    return values[rows] if axis == 0 else values[..., rows]


class RowCost(NamedTuple):
    """The approximate nanoseconds that one row takes on one core."""

    product: float
    gram: float
    # The number of stored entries.
    entry_count: float
    # The number of columns of which no two share a row, so that their Gram matrix is diagonal.
    n_diagonal: int = 0


def estimate_dense_row_cost(n_columns: int) -> RowCost:
    return RowCost(n_columns / 6, n_columns + n_columns**2 / 100, n_columns)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Arrowhead:
    """A symmetric matrix with a diagonal block, whose first column has the index `diagonal_start`.

    `corner` is the matrix without that block's rows and columns, and `edge` has the block's columns
    in the other rows. All three arrays may have leading batch axes.
    """

    corner: Array
    edge: Array
    diagonal: Array
    diagonal_start: int = field(metadata=STATIC)

    def __add__(self, other: "Arrowhead") -> "Arrowhead":
        parts = self.corner + other.corner, self.edge + other.edge, self.diagonal + other.diagonal
        return Arrowhead(*parts, self.diagonal_start)

    def splice(self, outside: Array, inside: Array) -> Array:
        """Merge values for the other columns and for the diagonal block, in column order."""
        return xp.concatenate(
            [outside[..., : self.diagonal_start], inside, outside[..., self.diagonal_start :]], -1
        )


type Gram = Array | Arrowhead


def to_square(gram: Gram) -> Array:
    if not isinstance(gram, Arrowhead):
        return gram
    outside = gram.splice(gram.corner, gram.edge)
    identity = np.eye(gram.diagonal.shape[-1], dtype=bool)
    inside = gram.splice(gram.edge.mT, xp.where(identity, gram.diagonal[..., None], 0))
    return gram.splice(outside.mT, inside.mT)


class Design(Protocol):
    """Rows of X. Arguments have rows or columns along their last axis, after any batch axes."""

    @property
    def shape(self) -> tuple[int, int]: ...

    @property
    def row_cost(self) -> RowCost: ...

    def matvec(self, coef: Array) -> Array:
        """Return X · coef."""

    def rmatvec(self, values: Array) -> Array:
        """Return X' · values."""

    def gram(self, weights: Array, use_float32: bool = False) -> Gram:
        """Return X' · diag(weights) · X, with the leading axes of `weights`.

        One vector of weights must not be negative; a stack may be. If `use_float32`, the products
        may be in float32.
        """

    def take(self, rows: Selection) -> "Design": ...

    def columns(self, indices: Array) -> "Design":
        """Return the columns at `indices`, which are in ascending order."""

    def apply(self, function: Callable[[Array], Array]) -> "Design":
        """Return the design of `function` of each entry. It must map 0 to 0."""

    def to_dense(self) -> Array:
        """Return all entries. Call it only on a bounded number of rows."""


class HostDesign(Design, Protocol):
    """A design that was built from a user's input."""

    @property
    def dense_columns(self) -> Indices:
        """The columns to which centring adds no entries."""

    def take(self, rows: Selection) -> "HostDesign": ...

    def columns(self, indices: Array) -> "HostDesign": ...

    def standardized(self, centre: Array, factor: Array, use_float32: bool = False) -> Design:
        """Return a copy of [1, X − centre] · factor. Only `dense_columns` may have a centre."""

    def vstack(self, others: Sequence[Self]) -> "HostDesign":
        """Return a copy, with the rows of `others` appended."""

    def stored(self) -> list[Array]:
        """Return the arrays that store the entries."""

    def for_device(self) -> Design:
        """Return a pytree that jit can trace."""

    def find_nonfinite_entry(self) -> tuple[int, int, float] | None:
        """Return the row, column and value of a NaN or an infinity, if there is one."""


def is_sparse(X: object) -> bool:
    # A caller who has a sparse matrix has imported the module, which is slow to import.
    sparse = sys.modules.get("scipy.sparse")
    return sparse is not None and bool(sparse.issparse(X))


def take_dense_rows(X: Design, rows: Selection = slice(None)) -> Vector:
    return np.asarray(X.take(rows).to_dense(), np.float64)
