"""Separation by one column or level alone, found by counting in time linear in the rows."""

from collections.abc import Iterable

import numpy as np

from jaxlogreg.backends.arrays import Indices, Mask, Vector
from jaxlogreg.data.base import Block, Source
from jaxlogreg.diagnosis.separation import Separation, find_rows
from jaxlogreg.inputs.schema import Schema
from jaxlogreg.matrices.base import Design
from jaxlogreg.matrices.categorical import CategoricalDesign
from jaxlogreg.matrices.hstack import HStackDesign
from jaxlogreg.optimization.options import Model


def _get_categories(X: Design) -> list[tuple[CategoricalDesign, Indices]]:
    """Return the one-hot parts of X, each with its column indices."""
    parts: Iterable[tuple[object, Indices]] = X.iter_parts() if isinstance(X, HStackDesign) else ()
    return [
        (part, indices)
        for part, indices in parts
        if isinstance(part, CategoricalDesign) and part.values is None
    ]


def _get_baseline_masks(block: Block) -> Mask:
    """Return, for each category, which rows have its first level, which has no column."""
    masks = [part.codes == 0 for part, _ in _get_categories(block.X)]
    return np.array(masks, bool).reshape(-1, block.n_rows)


def _is_separated(block: Block, is_separating: Mask) -> Mask:
    """Return which rows are nonzero in a separating column, or have a separating baseline."""
    if not is_separating.any():
        return np.zeros(block.n_rows, bool)
    columns, baselines = np.split(is_separating, [block.X.shape[1]])
    has_entry = block.X.apply(lambda x: x != 0).matvec(1.0 * columns) > 0
    has_baseline = _get_baseline_masks(block)[baselines].any(axis=0)
    return np.asarray((has_entry | has_baseline) & block.has_positive_weight)


def _count_signs(block: Block, n_classes: int, is_ordered: bool, is_separating: Mask) -> Vector:
    """Count the rows not yet separated, as (signs, classes, columns and then baselines)."""
    y = np.asarray(block.y)
    if n_classes == 2 or is_ordered:
        # A row of a middle class is on the lower side of one threshold, and the upper of another.
        is_in_class = np.stack([y < n_classes - 1, y > 0])
    else:
        is_in_class = y > 0 if y.ndim == 2 else np.arange(n_classes)[:, None] == y
    indicators = 1.0 * (
        is_in_class & block.has_positive_weight & ~_is_separated(block, is_separating)
    )
    positive = block.X.apply(lambda x: x > 0).rmatvec(indicators)
    negative = block.X.apply(lambda x: x < 0).rmatvec(indicators)
    baselines = indicators @ _get_baseline_masks(block).T
    return np.array([np.hstack([positive, baselines]), np.hstack([negative, 0 * baselines])])


def find_univariate_separation(source: Source, model: Model, schema: Schema) -> Separation | None:
    """Find the columns and levels whose rows lack a class, removing the rows of each in turn."""
    is_free = np.array(model.make_penalty(source.shape[1]).is_free[1:])
    # Whether a bound blocks a direction is left to the linear program.
    is_free[model.find_bounded_free_columns()] = False
    categories = [indices for _, indices in _get_categories(source.sample_design(1))]
    has_free_baseline = [model.intercept and is_free[indices].all() for indices in categories]
    is_free = np.append(is_free, np.array(has_free_baseline, bool))
    is_separating = np.zeros(len(is_free), bool)
    while True:
        counts = source.reduce(
            _count_signs, source.n_classes, model.family.shares_slopes, is_separating
        )
        # Some class never has one sign, and no other class ever has the opposite sign.
        opposite_counts = (counts.sum(axis=1, keepdims=True) - counts)[::-1]
        is_one_sided = ((counts == 0) & (opposite_counts == 0)).any(axis=(0, 1))
        if not (is_new := is_one_sided & counts.any(axis=(0, 1)) & is_free).any():
            break
        is_separating = is_separating | is_new
    if not is_separating.any():
        return None
    encoding, rows = schema.encoding, find_rows(source, _is_separated, is_separating)
    names = schema.names[1:] + [
        encoding.get_baseline_name(indices[0]) if encoding else "" for indices in categories
    ]
    is_complete = (
        source.n_classes == 2
        and sum(source.all_gather(lambda: len(rows))) == source.row_stats.n_positive_weight
    )
    columns = [names[index] for index in np.flatnonzero(is_separating)]
    return Separation("complete" if is_complete else "quasi-complete", columns, rows)
