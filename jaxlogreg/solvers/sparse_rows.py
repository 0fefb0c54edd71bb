"""A shuffled epoch whose time is proportional to the stored entries of X, dense or sparse."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxlogreg.backends.arrays import Array, Indices, Scalar
from jaxlogreg.data.base import Block
from jaxlogreg.matrices.base import Window
from jaxlogreg.matrices.compressed import SparseBlock, SplitDesign, get_item, run_stages, set_item
from jaxlogreg.models.families.base import Family
from jaxlogreg.models.penalties.base import Penalty
from jaxlogreg.optimization.objective import Objective
from jaxlogreg.optimization.solver import Traits
from jaxlogreg.solvers.base import check_seed, check_step_size
from jaxlogreg.solvers.shuffling import permutation


@dataclass(frozen=True)
class IncrementalSolver:
    """The options and traits of a method whose iteration is a `sparse_epoch`."""

    step_size: float | None = None
    seed: int = 0
    traits: ClassVar = Traits(
        1000,
        max_stalled_iterations=3,
        takes_l1=True,
        needs_memory=True,
        needs_sum_over_rows=True,
        needs_separable_penalty="if sparse",
    )

    def __post_init__(self) -> None:
        check_step_size(self.step_size)
        check_seed(self.seed)


class Entry(NamedTuple):
    """One stored entry of a row, or all of its dense entries together.

    Its methods and fields broadcast against the elements of the vectors that belong to it.
    """

    value: Array
    # The row count divided by the column's entry count. Times this, a term that is applied only
    # where the column has an entry is unbiased. It is the integer 1 for dense entries.
    scale: Scalar
    ridge: Array
    penalty: Penalty
    family: Family

    def pull_back(self, slopes: Array) -> Array:
        """Return the gradient in this entry's parameters, given that in the row's logits."""
        return self.family.from_coefficients(slopes)[:, None] * self.value

    def apply_step(self, params: Array, gradient: Array, step_size: Scalar) -> Array:
        """Return `params` after a step along the loss's `gradient` and the scaled penalty.

        The ridge beyond a `scale` of 1 is an implicit step, which is stable for a rare column.
        """
        stepped = params - step_size * (gradient + self.ridge * params)
        prox_size = step_size * self.scale
        if not isinstance(self.scale, int):
            shrinkage = 1 + step_size * (self.scale - 1) * self.ridge
            stepped, prox_size = stepped / shrinkage, (prox_size / shrinkage).ravel()
        return self.penalty.prox(stepped.ravel(), prox_size).reshape(params.shape)


class Vectors(NamedTuple):
    """The vectors of an epoch, laid out so that one sparse entry reads one cache line."""

    # Each has shape (outputs, dense columns).
    dense: tuple[Array, ...]
    # (sparse columns, fields, outputs). The fields are the vectors, the scale and the ridge.
    sparse: Array


@dataclass(frozen=True)
class SparseRow:
    """One row of an epoch, with the current values of the vectors."""

    _objective: Objective
    _design: SplitDesign
    # All the rows' dense entries, targets and offsets, and their weights times the row count.
    _block: Block
    _index: Array
    _vectors: Vectors
    _multiplied_vectors: set[int]

    def logits(self, vector_index: int = 0) -> Array:
        """Return the row's logits at one of the vectors. Over an epoch, that is one pass."""
        self._multiplied_vectors.add(vector_index)
        family, dense = self._objective.family, self._vectors.dense[vector_index]

        def multiply_dense(_: Array) -> Array:
            return jnp.sum(dense * self._take_row().X.to_dense(), 1, keepdims=True)

        def compute_logits(_: Array) -> Array:
            multiply = partial(self._multiply_block, vector_index)
            stages: list[Callable[[Array], Array]] = [multiply_dense]
            stages += [partial(multiply, block) for block in self._design.sparse_blocks]
            zeros: Array = np.zeros((family.n_outputs, 1), dense.dtype)
            products = self._run_stages(stages, zeros)
            logits, offset = family.to_coefficients(products[:, 0]), self._take_row().offset
            return logits if offset is None else logits + offset

        zeros: Array = np.zeros((*self._objective.linear.logits_shape, 1), dense.dtype)
        return self._run_stages([compute_logits], zeros)

    def slopes(self, logits: Array) -> Array:
        """Return the gradient of the row's weighted loss in its logits."""

        def differentiate(logits: Array) -> Array:
            return self._objective.family.compute_derivatives(logits, self._take_row()).slopes

        return self._run_stages([differentiate], logits)

    def update(self, function: Callable[..., Sequence[Array]]) -> Vectors:
        """Apply the elementwise `vectors = function(entry, *vectors)` at each stored entry."""
        objective, design = self._objective, self._design
        family, penalty = objective.family, objective.penalty
        if design.sparse_blocks:
            penalty = penalty.take(_get_param_indices(objective, design.dense_columns).ravel())

        def update_vectors(vectors: Vectors) -> Vectors:
            ridge = penalty.curvature.reshape(family.n_outputs, -1)
            entry = Entry(self._take_row().X.to_dense(), 1, ridge, penalty, family)
            stages = [partial(self._update_block, function, b) for b in design.sparse_blocks]
            sparse = self._run_stages(stages, vectors.sparse)
            return Vectors(tuple(function(entry, *vectors.dense)), sparse)

        return self._run_stages([update_vectors], self._vectors)

    def _take_row(self) -> Block:
        return self._block.take(Window(self._index, 1))

    def _run_stages[T](self, stages: Sequence[Callable[[T], T]], carry: T) -> T:
        return run_stages(self._index >= 0, stages, carry)

    def _multiply_block(self, vector_index: int, block: SparseBlock, total: Array) -> Array:
        def add_product(total: Array, column: Array, value: Array) -> Array:
            fields = get_item(self._vectors.sparse, block.first_column + column)
            return total + value * fields[vector_index, :, None]

        return block.csr.fold_entries(self._index, add_product, total)

    def _update_block(
        self, function: Callable[..., Sequence[Array]], block: SparseBlock, sparse: Array
    ) -> Array:
        objective = self._objective

        def update_entry(sparse: Array, column: Array, value: Array) -> Array:
            position = block.first_column + column
            *vectors, scale, ridge = get_item(sparse, position)[..., None]
            design_column = get_item(self._design.sparse_columns, position)
            penalty = objective.penalty.take(_get_param_indices(objective, design_column)[:, 0])
            entry = Entry(value, scale[0, 0], ridge, penalty, objective.family)
            fields = jnp.stack([*function(entry, *vectors), scale, ridge])
            return set_item(sparse, position, fields[..., 0])

        return block.csr.fold_entries(self._index, update_entry, sparse)


def _get_param_indices(objective: Objective, columns: Array) -> Array:
    """Return the indices of the parameters of `columns`, with shape (outputs, columns)."""
    return objective.width * np.arange(objective.family.n_outputs)[:, None] + columns


def sparse_epoch[T](
    objective: Objective,
    key: Array,
    update: Callable[[SparseRow, T], tuple[Vectors, T]],
    vectors: Sequence[Array],
    table: T = None,  # type: ignore[assignment]
) -> tuple[list[Array], T]:
    """Run `vectors, item = update(row, item)` on each row in a random order; return both results.

    `vectors` are the parameters, then any others of that shape. `update` returns the result of
    `row.update`. `table` is a pytree that has an item for each row along its first axis.
    """
    linear, n_rows = objective.linear, objective.n_rows
    design, multiplied_vectors = linear.split_design(), set[int]()
    block = objective.rows.get_all_rows()
    block = block._replace(X=design.dense, weights=block.weights * n_rows)
    counts = jnp.concatenate(
        [jnp.zeros(0), *(sparse.count_entries() for sparse in design.sparse_blocks)]
    )
    order = permutation(key, n_rows)

    def update_row(index: Array, carry: tuple[Vectors, T]) -> tuple[Vectors, T]:
        row = SparseRow(objective, design, block, index, carry[0], multiplied_vectors)
        updated, item = update(row, jax.tree.map(lambda items: get_item(items, index), carry[1]))
        return updated, jax.tree.map(lambda items, new: set_item(items, index, new), carry[1], item)

    def visit_row(position: Array, carry: tuple[Vectors, T]) -> tuple[Vectors, T]:
        index = get_item(order, position)
        return run_stages(index >= 0, [partial(update_row, index)], carry)

    packed = _pack_vectors(objective, design, vectors, counts)
    packed, table = jax.lax.fori_loop(0, n_rows, visit_row, (packed, table))
    objective.counter.add(len(multiplied_vectors) * objective.pass_size)
    return _unpack_vectors(design, packed), table


def _pack_vectors(
    objective: Objective, design: SplitDesign, vectors: Sequence[Array], counts: Array
) -> Vectors:
    def select_columns(vector: Array, columns: Indices) -> Array:
        by_output = jnp.reshape(vector, (objective.family.n_outputs, -1))
        return by_output if len(columns) == objective.width else by_output[:, columns]

    params, *others, ridge, is_free = (
        select_columns(vector, design.sparse_columns)
        for vector in (*vectors, objective.penalty.curvature, objective.penalty.is_free)
    )
    # No row updates a column without entries. Its optimum is that of the penalty alone.
    params = jnp.where((counts > 0) | is_free, params, 0)
    scale = jnp.broadcast_to(objective.n_rows / jnp.maximum(counts, 1), params.shape)
    sparse = jnp.stack([params, *others, scale, ridge], dtype=params.dtype).transpose(2, 0, 1)
    return Vectors(tuple(select_columns(v, design.dense_columns) for v in vectors), sparse)


def _unpack_vectors(design: SplitDesign, packed: Vectors) -> list[Array]:
    if not design.sparse_blocks:
        return [dense.ravel() for dense in packed.dense]
    order = np.argsort(np.append(design.dense_columns, design.sparse_columns))
    return [
        jnp.concatenate([dense, packed.sparse[:, index].T], 1)[:, order].ravel()
        for index, dense in enumerate(packed.dense)
    ]
