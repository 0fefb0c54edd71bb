"""The loss and accuracy of a run's iterates on held-out rows."""

import numpy as np

from jaxlogreg.api.prediction import compute_linear_predictor
from jaxlogreg.backends.arrays import Vector
from jaxlogreg.comparison.record import Curves
from jaxlogreg.data.base import Block
from jaxlogreg.data.memory import Table
from jaxlogreg.model_selection.metrics import compute_hits
from jaxlogreg.models.families.base import Family

# The logits of several iterates come from one product, of up to this many values.
_MAX_LOGITS = 2**21


def score_iterates(table: Table, family: Family, iterates: Vector) -> Curves:
    """Return each iterate's weighted mean loss, without the penalty, and its accuracy."""

    def sum_scores(block: Block) -> Vector:
        batch_size = max(_MAX_LOGITS // (block.n_rows * family.n_outputs), 1)
        scores = [
            (
                family.compute_derivatives(logits, block).losses.sum(),
                _sum_correct_weight(block, family.score_classes(logits)),
            )
            for start in range(0, len(iterates), batch_size)
            for logits in compute_linear_predictor(
                block, np.asarray(iterates[start : start + batch_size])
            )
        ]
        return np.array(scores, float).reshape(-1, 2)

    losses, accuracies = table.reduce(sum_scores).T / table.row_stats.total_weight
    # With `loss=` the link function is unknown, and in matched groups the intercepts are.
    has_classes = family.is_logistic and not family.has_groups
    accuracies = accuracies if has_classes else np.full_like(accuracies, np.nan)
    return {"validation_loss": losses, "validation_accuracy": accuracies}


def _sum_correct_weight(block: Block, logits: Vector) -> float:
    """A proportion counts as that fraction of a positive case."""
    if logits.ndim == 1:
        return float(np.where(logits >= 0, block.y, 1.0 - block.y) @ block.weight_vector)
    return float(compute_hits(logits, block.y) @ block.weight_vector)
