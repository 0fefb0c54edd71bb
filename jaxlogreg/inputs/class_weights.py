"""`class_weight`: a factor on the weight of each class's rows."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from jaxlogreg.backends.arrays import Array, Vector, xp
from jaxlogreg.data.base import Block, Source
from jaxlogreg.data.memory import Table
from jaxlogreg.data.resident import ResidentTable, map_resident_rows
from jaxlogreg.inputs.columns import Level
from jaxlogreg.inputs.labels import Labels
from jaxlogreg.inputs.validation import as_number

type ClassWeight = str | Mapping[Level, float]


def compute_class_factors(
    class_weight: ClassWeight, source: Source, labels: Labels, is_multilabel: bool
) -> Vector:
    """Return a factor for each value of the target; for multilabel, a pair for each label."""
    totals, classes = source.class_weights, labels.classes.tolist()
    if is_multilabel:
        totals, classes = np.stack([source.row_stats.total_weight - totals, totals], 1), [0, 1]
    if isinstance(class_weight, str) and class_weight == "balanced":
        means = totals.mean(-1, keepdims=True)
        return np.asarray(means / np.where(totals > 0, totals, means))
    if not isinstance(class_weight, Mapping):
        raise ValueError(
            f'class_weight must be "balanced" or a dict from class to weight, not {class_weight!r}'
        )
    known = set(classes)
    if unknown := [label for label in class_weight if label not in known]:
        raise ValueError(
            f"class_weight names {unknown[0]!r}, which is not among the classes {classes[:30]}"
        )
    factors = [
        as_number(f"class_weight[{label!r}]", class_weight.get(label, 1), positive=True)
        for label in (classes[::-1] if labels.positive_index == 0 else classes)
    ]
    return np.broadcast_to(factors, totals.shape).astype(np.float64)


def _weight_block(block: Block, factors: Array) -> Block:
    """A row of proportions stands for a row of each class, so its proportions change too."""
    y = block.y
    if y.dtype.kind != "f":
        row_factors = xp.take(factors, y.astype(np.intp))
    elif y.ndim == 1:
        row_factors = factors[0] * (1 - y) + factors[1] * y
        y = factors[1] * y / row_factors
    else:
        row_factors = factors @ y
        y = factors[:, None] * y / xp.where(row_factors > 0, row_factors, 1)[None]
    return block._replace(y=y, weights=block.weights * row_factors)


def apply_class_factors(table: Table, factors: Vector | None) -> Table:
    if factors is None:
        return table
    if isinstance(table, ResidentTable):
        return map_resident_rows(_weight_block, table.stored_block, table.n_classes, factors)
    return replace(table, block=_weight_block(table.block, factors))
