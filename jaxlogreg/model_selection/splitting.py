"""Splitting rows into training, validation and test parts."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaxlogreg.backends.arrays import Indices
from jaxlogreg.inputs.columns import Factor
from jaxlogreg.inputs.containers import Container, select_rows
from jaxlogreg.inputs.frames import Columns, as_columns, is_frame
from jaxlogreg.inputs.label_matrix import is_label_matrix, lists_column_names, read_label_matrix
from jaxlogreg.inputs.labels import is_proportion, read_finite_labels
from jaxlogreg.inputs.levels import collect_levels
from jaxlogreg.inputs.validation import as_array, as_count, as_number, require_aligned
from jaxlogreg.inputs.vectors import read_group_labels, read_vector


@dataclass(frozen=True, eq=False)
class Part:
    """Unpacks as (X, y). `indices` are its rows in the input, to select weights or an offset."""

    X: Container
    y: Container
    indices: Indices

    def __iter__(self) -> Iterator[Container]:
        return iter((self.X, self.y))


class Split(NamedTuple):
    train: Part
    validation: Part
    test: Part


def split(
    X: Container,
    y: Container,
    validation: float = 0.2,
    test: float = 0.2,
    seed: int = 0,
    *,
    groups: Container = None,
) -> Split:
    """Split the rows at random, giving each part the same class proportions.

    Rows keep their order within a part, and tables keep their type. If y is the name of a column,
    each part has all the table's columns and that name. `groups` is a label for each row, or a
    column's name: a group's rows stay in one part, so sizes and proportions are then approximate.
    A matrix y, of soft labels or a column for each label, is stratified by each row's first
    largest entry.

    >>> import jaxlogreg as jlr
    >>> X, y, _ = jlr.datasets.two_bands(100)
    >>> [int(part.y.sum()) for part in jlr.split(X, y)]
    [30, 10, 10]
    """
    table = as_columns(X) if is_frame(X) else None
    if table is None and len((X := X if hasattr(X, "shape") else as_array("X", X)).shape) != 2:
        raise ValueError(f"X must have shape (rows, columns), not {X.shape}")
    require_aligned(X=X, y=y, groups=groups)
    row_count, seed = X.shape[0] if table is None else len(table), as_count("seed", seed, least=0)
    validation_size = _compute_part_size("validation", validation, row_count)
    test_size = _compute_part_size("test", test, row_count)
    if validation_size + test_size >= row_count:
        raise ValueError(f"validation={validation} and test={test} leave no rows for training")
    if is_label_matrix(y, X):
        labels = read_label_matrix(y, row_count, X).argmax(1)
    else:
        column = read_finite_labels(read_vector("y", y, row_count, table), row_count)
        labels = _rank_levels(column) if isinstance(column, Factor) else column
    # Training takes the middle of the order, where the rows of the smallest classes fall.
    boundaries = [test_size, row_count - validation_size]
    if groups is None:
        order = make_stratified_order(labels, seed)
    else:
        group_codes = _rank_levels(read_group_labels("groups", groups, row_count, table))
        order, boundaries = _order_by_group(labels, group_codes, boundaries, seed)
    test_rows, train_rows, validation_rows = map(np.sort, np.split(order, boundaries))
    is_named = isinstance(y, str) or lists_column_names(y, X)
    y = as_array("y", y) if type(y) in (list, tuple, range) and not is_named else y
    return Split._make(
        Part(_select_part(X, rows), y if is_named else _select_part(y, rows), rows)
        for rows in (train_rows, validation_rows, test_rows)
    )


def _rank_levels(factor: Factor) -> Indices:
    """Return consecutive codes in the levels' order, which is the same from every container."""
    rank_of = {
        level: rank for rank, level in enumerate(collect_levels(factor).get_ordered_levels())
    }
    return np.array([rank_of.get(level, -1) for level in factor.levels], np.intp).take(factor.codes)


def _find_strata(labels: NDArray[Any]) -> tuple[NDArray[np.integer], Indices]:
    """Return each row's stratum, and the size of each. A proportion counts for the nearer class."""
    classes = labels > 0.5 if is_proportion(labels) else labels
    _, strata, sizes = np.unique(classes, return_inverse=True, return_counts=True)
    # NumPy sorts narrow integers by radix.
    return strata.astype(np.min_scalar_type(len(sizes))), sizes


def make_stratified_order(labels: NDArray[Any], seed: int) -> Indices:
    """Return a random row order in which every range has about the same class proportions."""
    strata, sizes = _find_strata(labels)
    shuffled = np.random.default_rng(seed).permutation(len(labels))
    by_stratum = shuffled[np.argsort(strata[shuffled], kind="stable")]
    ranks = np.arange(len(labels)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    return by_stratum.take(np.argsort((ranks + 0.5) / np.repeat(sizes, sizes), kind="stable"))


def _order_by_group(
    labels: NDArray[Any], group_codes: Indices, boundaries: list[int], seed: int
) -> tuple[Indices, list[int]]:
    """Return the rows ordered by group, and the two `boundaries` moved to the nearest group ends.

    Groups are stratified by the rarest class that each contains.
    """
    (strata, stratum_sizes), group_sizes = _find_strata(labels), np.bincount(group_codes)
    group_count = len(group_sizes)
    has_test, has_validation = int(boundaries[0] > 0), int(boundaries[1] < len(labels))
    if group_count < (part_count := 1 + has_test + has_validation):
        raise ValueError(
            f"groups has {group_count} distinct values, too few for {part_count} parts"
        )
    rarest_class = np.full(group_count, len(stratum_sizes))
    np.minimum.at(rarest_class, group_codes, np.argsort(np.argsort(stratum_sizes))[strata])
    group_order = make_stratified_order(rarest_class, seed)
    ends = np.append(0, np.cumsum(group_sizes[group_order]))
    first, second = (int(abs(ends - boundary).argmin()) for boundary in boundaries)
    # Each part that was asked for gets at least one group.
    first = min(max(first, has_test), group_count - 1 - has_validation)
    second = min(max(second, first + 1), group_count - has_validation)
    return np.argsort(np.argsort(group_order)[group_codes]), ends[[first, second]].tolist()


def _compute_part_size(name: str, fraction: float, row_count: int) -> int:
    size = round(as_number(name, fraction, at_most=1) * row_count)
    if fraction > 0 and size == 0:
        raise ValueError(
            f"{name}={fraction} of {row_count} rows is no rows; raise it, or set it to 0"
        )
    return size


def _select_part(container: Container, rows: Indices) -> Container:
    if isinstance(container, Columns):
        return container.take(rows)
    return select_rows(container, rows)
