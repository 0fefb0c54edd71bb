"""Splitting rows into training and validation sets for cross-validation."""

import numbers
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from jaxlogreg.backends.arrays import Indices, Vector
from jaxlogreg.data.base import Source
from jaxlogreg.data.memory import Table
from jaxlogreg.inputs.containers import Container
from jaxlogreg.inputs.schema import Schema
from jaxlogreg.inputs.validation import as_count, require_aligned
from jaxlogreg.inputs.vectors import read_group_labels
from jaxlogreg.inputs.weights import require_weight_type
from jaxlogreg.model_selection.splitting import make_stratified_order

# The number of folds, or pairs of (train, test) row indices or masks.
type FoldSpec = int | Iterable[Sequence[ArrayLike]]

# NumPy's multivariate hypergeometric distribution takes a population below this.
_MAX_POPULATION = 10**9


class Fold(NamedTuple):
    # Returns the training and the validation rows. They may be copies, so only one pair exists.
    split: Callable[[], tuple[Table, Table]]
    # Returns the factor on each row's weight that gives the training rows.
    get_factors: Callable[[], Vector]


def build_folds(
    table: Table,
    schema: Schema,
    folds: FoldSpec,
    groups: Indices | None,
    weights_are: str | None,
    seed: int,
    is_on_device: bool = False,
) -> list[Fold]:
    """Return folds whose training rows each have every class, or raise when one is built.

    If `is_on_device` they reweight the table, so that all share its copy of X and one program.
    """
    is_supplied = not isinstance(folds, numbers.Number)
    # Only a split of individual observations depends on the type of the weights.
    are_counts = (
        not is_supplied
        and groups is None
        and require_weight_type(table.row_stats, weights_are, "K-fold cross-validation") == "counts"
    )

    def build_checked(fold_index: int, fold: Fold) -> tuple[Table, Table]:
        training, validation = fold.split()
        if not (schema.is_multilabel or training.class_weights.all()):
            label = schema.labels.decode(training.class_weights.argmin(keepdims=True)).tolist()[0]
            raise ValueError(
                f"fold {fold_index} has no training row of class {label!r}. Supply folds whose "
                "train rows have every class."
                if is_supplied
                else f"class {label!r} has too few rows for K-fold: fold {fold_index} leaves none "
                'to fit. Use other folds, or method="loo".'
            )
        return training, validation

    unchecked = make_folds(table, folds, groups, are_counts, seed, is_on_device)
    return [
        fold._replace(split=partial(build_checked, index, fold))
        for index, fold in enumerate(unchecked)
    ]


def make_folds(
    table: Table,
    folds: FoldSpec,
    groups: Indices | None,
    are_counts: bool,
    seed: int,
    is_on_device: bool = False,
) -> list[Fold]:
    split_rows = _weight_rows if is_on_device and table.block.groups is None else _split_rows

    def make_fold(get_pair: Callable[[], tuple[Indices, Indices]]) -> Fold:
        return Fold(
            lambda: split_rows(table, *get_pair()),
            lambda: np.bincount(get_pair()[0], minlength=table.shape[0]).astype(float),
        )

    if not isinstance(folds, numbers.Number):
        if groups is not None:
            raise ValueError("pass groups= or folds of your own, not both")
        pairs = _read_pairs(table, folds)
        return [make_fold(partial(pairs.__getitem__, index)) for index in range(len(pairs))]
    fold_count = as_count("folds", folds, least=2)
    rows = np.flatnonzero(table.block.has_positive_weight)
    strata = table.block.strata[rows]
    if groups is not None:
        row_folds = _assign_groups(groups[rows], strata, fold_count, seed)
    elif are_counts:
        counts = np.zeros((fold_count, table.shape[0]))
        counts[:, rows] = _assign_observations(
            table.block.weight_vector[rows], strata, fold_count, seed
        )
        return [_split_counts(table, validation_counts) for validation_counts in counts]
    else:
        _require_fold_count(fold_count, len(rows), "rows")
        row_folds = np.empty(len(rows), np.intp)
        for index, fold in enumerate(
            np.array_split(make_stratified_order(strata, seed), fold_count)
        ):
            row_folds[fold] = index

    def get_pair(index: int) -> tuple[Indices, Indices]:
        return rows[row_folds != index], rows[row_folds == index]

    return [make_fold(partial(get_pair, index)) for index in range(fold_count)]


def _require_fold_count(fold_count: int, unit_count: float, unit_name: str) -> None:
    if fold_count > unit_count:
        raise ValueError(f"folds={fold_count} is more than the {unit_count:.0f} {unit_name}")


def _split_rows(table: Table, train: Indices, test: Indices) -> tuple[Table, Table]:
    return table.take(train), table.take(test)


def _weight_rows(table: Table, train: Indices, test: Indices) -> tuple[Table, Table]:
    training, validation = (
        table.with_weights(table.block.weights * np.bincount(rows, minlength=table.shape[0]))
        for rows in (train, test)
    )
    return training, validation


def _split_counts(table: Table, validation_counts: Vector) -> Fold:
    counts = table.block.weight_vector
    return Fold(
        lambda: (
            table.with_weights(counts - validation_counts),
            table.with_weights(validation_counts),
        ),
        lambda: 1 - validation_counts / np.maximum(counts, 1),
    )


def _assign_groups(
    groups: Indices, strata: NDArray[np.integer], fold_count: int, seed: int
) -> Indices:
    """Return each row's fold. Groups are assigned round-robin, by rarest class and then by size."""
    _, groups, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    _require_fold_count(fold_count, len(sizes), "groups")
    rarest_class_sizes = np.full(len(sizes), len(strata))
    np.minimum.at(rarest_class_sizes, groups, np.bincount(strata)[strata])
    order = np.lexsort((np.random.default_rng(seed).random(len(sizes)), -sizes, rarest_class_sizes))
    return (np.argsort(order) % fold_count)[groups]


def _assign_observations(
    counts: Vector, strata: NDArray[np.integer], fold_count: int, seed: int
) -> Vector:
    """Return how many of each row's observations each fold validates on, as (folds, rows)."""
    _require_fold_count(fold_count, counts.sum(), "observations")
    rng, assigned_count = np.random.default_rng(seed), 0
    validation_counts = np.zeros((fold_count, len(counts)))
    for stratum in np.unique(strata):
        remaining = counts[in_stratum := strata == stratum].astype(np.int64)
        for fold in range(fold_count):
            total, remaining_folds = int(remaining.sum()), fold_count - fold
            if total < _MAX_POPULATION:
                drawn = rng.multivariate_hypergeometric(remaining, -(-total // remaining_folds))
            else:
                drawn = rng.binomial(remaining, 1 / remaining_folds)
            # Each class's remainder starts at the fold where the previous class's ended.
            validation_counts[(assigned_count + fold) % fold_count, in_stratum] = drawn
            remaining = remaining - drawn
        assigned_count += int(counts[in_stratum].sum())
    return validation_counts


def _read_pairs(table: Table, folds: FoldSpec) -> list[tuple[Indices, Indices]]:
    """The user's indices refer to the rows of X, including those dropped for missing values."""
    message = "folds must be a number, or pairs of (train, test) row positions"
    if hasattr(folds, "get_n_splits"):
        raise TypeError(f"{message}; for a scikit-learn splitter, pass splitter.split(X, y)")
    pairs = list(folds) if isinstance(folds, Iterable) else []
    if not pairs or not all(hasattr(pair, "__len__") and len(pair) == 2 for pair in pairs):
        raise TypeError(message)
    row_count = table.shape[0] + table.row_stats.n_dropped
    table_rows = np.full(row_count, -1)
    weighted_rows = np.flatnonzero(table.block.has_positive_weight)
    table_rows[table.to_input_indices(weighted_rows)] = weighted_rows
    splits = []
    for index, pair in enumerate(pairs):
        train, test = (_read_indices(f"fold {index}", part, row_count) for part in pair)
        if (is_shared := np.isin(test, train)).any():
            raise ValueError(f"fold {index} has row {test[is_shared][0]} in both train and test")
        train, test = (table_rows[part][table_rows[part] >= 0] for part in (train, test))
        if not (len(train) and len(test)):
            raise ValueError(f"fold {index} has no rows that count in its train or its test")
        splits.append((train, test))
    return splits


def _read_indices(name: str, argument: ArrayLike, row_count: int) -> Indices:
    indices = np.asarray(argument)
    if indices.dtype.kind == "b" and indices.shape == (row_count,):
        return np.flatnonzero(indices)
    if indices.ndim != 1 or (len(indices) and indices.dtype.kind not in "iu"):
        raise TypeError(f"{name} must hold two vectors of row positions, or two masks of the rows")
    if (is_outside := (indices < 0) | (indices >= row_count)).any():
        raise ValueError(
            f"{name} has position {indices[is_outside][0]}, but X has {row_count} rows"
        )
    return np.asarray(indices, np.intp)


def read_fold_groups(
    name: str, groups: Container, X: Container, source: Source, y: Container = None
) -> Indices:
    """Return a code for each row of `source`, from a label for each row of X or a column's name."""
    require_aligned(**{"X": X, "y": y, name: groups})
    row_count = source.shape[0] + source.row_stats.n_dropped
    factor = read_group_labels(name, groups, row_count, X, source.dropped)
    codes = factor.codes.astype(np.intp)
    return codes if source.dropped is None else np.delete(codes, source.dropped)
