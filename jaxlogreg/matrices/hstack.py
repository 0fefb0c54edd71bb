"""A horizontal block matrix: designs of several kinds, whose columns together are X."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Protocol, cast

import jax
import numpy as np

from jaxlogreg.backends.arrays import STATIC, Array, Indices, xp
from jaxlogreg.matrices.base import Arrowhead, Design, Gram, HostDesign, RowCost, Selection
from jaxlogreg.matrices.categorical import CategoricalDesign

# A category with more columns than this is the diagonal block of an arrowhead Gram matrix.
_MAX_SQUARE_LEVELS = 256


class _Part(HostDesign, Protocol):
    def gram(self, weights: Array, use_float32: bool = False) -> Array: ...

    def cross(self, other: Design, weights: Array) -> Array:
        """Return X' · diag(weights) · `other`, for a later part."""


@jax.tree_util.register_static
@dataclass(frozen=True, eq=False)
class _Layout:
    # The column index in X of each column of the concatenated parts.
    indices: Indices

    @functools.cached_property
    def inverse(self) -> Indices:
        inverse = np.empty_like(self.indices)
        inverse[self.indices] = np.arange(len(self.indices))
        return inverse

    @functools.cached_property
    def is_identity(self) -> bool:
        return bool((np.diff(self.indices) > 0).all())

    @functools.cached_property
    def with_intercept(self) -> "_Layout":
        return _Layout(np.append(0, self.indices + 1))

    def __hash__(self) -> int:
        return len(self.indices)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Layout) and np.array_equal(self.indices, other.indices)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class HStackDesign:
    """The first part is dense, possibly with no columns. The others are in order of width."""

    parts: tuple[_Part, ...]
    layout: _Layout = field(metadata=STATIC)

    @property
    def shape(self) -> tuple[int, int]:
        return self.parts[0].shape[0], len(self.layout.indices)

    @property
    def row_cost(self) -> RowCost:
        costs = [part.row_cost for part in self.parts]
        product = sum(cost.product for cost in costs)
        # Each later part is crossed with every dense column, and with every other later part.
        crosses = (self.parts[0].shape[1] + len(costs) / 2) * (product - costs[0].product)
        entry_count = sum(cost.entry_count for cost in costs) if costs[-1].entry_count else 0
        n_diagonal = costs[-1].n_diagonal * (costs[-1].n_diagonal > _MAX_SQUARE_LEVELS)
        return RowCost(product, sum(cost.gram for cost in costs) + crosses, entry_count, n_diagonal)

    @property
    def dense_columns(self) -> Indices:
        return self.layout.indices[: self.parts[0].shape[1]]

    def iter_parts(self) -> Iterator[tuple[HostDesign, Indices]]:
        """Yield each part with its column indices in X."""
        start = 0
        for part in self.parts:
            yield part, self.layout.indices[start : (start := start + part.shape[1])]

    def _split(self, values: Array) -> Iterator[tuple[_Part, Array]]:
        """Yield each part with its entries of `values`, whose last axis is the columns of X."""
        start, layout = 0, self.layout
        ordered = values if layout.is_identity else values[..., layout.indices]
        for part in self.parts:
            yield part, ordered[..., start : (start := start + part.shape[1])]

    def _concatenate(self, part_values: Iterable[Array]) -> Array:
        values = xp.concatenate(list(part_values), -1)
        return values if self.layout.is_identity else values[..., self.layout.inverse]

    def _with_parts(self, parts: Iterable[Design]) -> "HStackDesign":
        return HStackDesign(cast(tuple[_Part, ...], tuple(parts)), self.layout)

    def matvec(self, coef: Array) -> Array:
        products = (part.matvec(part_coef) for part, part_coef in self._split(coef))
        total = next(products)
        for product in products:
            total += product
        return total

    def rmatvec(self, values: Array) -> Array:
        return self._concatenate(part.rmatvec(values) for part in self.parts)

    def gram(self, weights: Array, use_float32: bool = False) -> Gram:
        """Ignores `use_float32`, which would save little beside the segment sums."""
        is_arrowhead = self.row_cost.n_diagonal > 0
        parts = self.parts[: len(self.parts) - is_arrowhead]
        blocks = {(index, index): part.gram(weights) for index, part in enumerate(parts)}
        part_indices = range(len(parts))
        for first, second in itertools.combinations(part_indices, 2):
            blocks[first, second] = parts[first].cross(parts[second], weights)
            blocks[second, first] = blocks[first, second].swapaxes(-1, -2)
        square = xp.block(
            [[blocks[row, column] for column in part_indices] for row in part_indices]
        )
        order = np.argsort(self.layout.indices[: square.shape[-1]])
        if not self.layout.is_identity:
            square = square[..., order, :][..., order]
        if not is_arrowhead:
            return square
        category = cast(CategoricalDesign, self.parts[-1])
        edge = xp.concatenate([part.cross(category, weights) for part in parts], -2)[..., order, :]
        diagonal_start = int(self.layout.indices[len(order)])
        return Arrowhead(square, edge, category.compute_gram_diagonal(weights), diagonal_start)

    def take(self, rows: Selection) -> "HStackDesign":
        return self._with_parts(part.take(rows) for part in self.parts)

    def columns(self, indices: Array) -> "HStackDesign":
        parts: list[Design] = []
        new_indices = []
        for part, part_indices in self.iter_parts():
            kept = np.flatnonzero(np.isin(part_indices, indices))
            if len(kept) or not parts:
                parts.append(part if len(kept) == len(part_indices) else part.columns(kept))
                new_indices.append(np.searchsorted(indices, part_indices[kept]))
        return hstack_designs(parts, new_indices)

    def apply(self, function: Callable[[Array], Array]) -> "HStackDesign":
        return self._with_parts(part.apply(function) for part in self.parts)

    def standardized(
        self, centre: Array, factor: Array, use_float32: bool = False
    ) -> "HStackDesign":
        (dense, dense_factor), *others = self._split(factor[1:])
        parts = (
            dense.standardized(centre[self.dense_columns], xp.append(factor[0], dense_factor)),
            *(cast(CategoricalDesign, part).scale_columns(scale) for part, scale in others),
        )
        return HStackDesign(cast(tuple[_Part, ...], parts), self.layout.with_intercept)

    def to_dense(self) -> Array:
        return self._concatenate(part.to_dense() for part in self.parts)

    def vstack(self, others: Sequence["HStackDesign"]) -> "HStackDesign":
        stacks = zip(self.parts, *(other.parts for other in others), strict=True)
        return self._with_parts(first.vstack(rest) for first, *rest in stacks)

    def stored(self) -> list[Array]:
        return [array for part in self.parts for array in part.stored()]

    def for_device(self) -> "HStackDesign":
        return self._with_parts(part.for_device() for part in self.parts)

    def find_nonfinite_entry(self) -> tuple[int, int, float] | None:
        for part, indices in self.iter_parts():
            if entry := part.find_nonfinite_entry():
                row, column, value = entry
                return row, int(indices[column]), value
        return None


def hstack_designs(parts: Sequence[Design], column_indices: Sequence[Indices]) -> HStackDesign:
    """The first part is dense. `column_indices` has the columns of X that each part holds."""
    order = [0, *sorted(range(1, len(parts)), key=lambda index: len(column_indices[index]))]
    layout = _Layout(np.concatenate([column_indices[index] for index in order]).astype(np.intp))
    return HStackDesign(tuple(cast(_Part, parts[index]) for index in order), layout)
