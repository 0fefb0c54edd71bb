"""The objective in the plan's search precision. The certificate never uses it."""

from dataclasses import dataclass, fields, replace

import numpy as np

from jaxlogreg.backends.arrays import Array, PerMember, dot, xp
from jaxlogreg.data.base import Block
from jaxlogreg.models import cost
from jaxlogreg.models.families.base import Family
from jaxlogreg.optimization.objective import Objective
from jaxlogreg.optimization.point import Point


@dataclass(eq=False)
class AnchoredObjective(Objective):
    """It computes only the change from a float64 `anchor`.

    TF32 has three digits. Its error is then relative to that change, and shrinks with the steps.
    """

    anchor: Point | None = None

    def compute_point(self, params: Array) -> Point:
        anchor, penalty = self.anchor, self.penalty
        assert anchor is not None
        delta = params - anchor.params
        stacked = xp.stack([anchor.params, delta]).astype(np.float32)
        remainder, gradient_delta = self.member_rows.reduce(_compute_change, self.family, stacked)
        gradient = anchor.smooth - penalty.curvature * anchor.params
        mean_loss = anchor.cost - penalty.value(anchor.params) + dot(gradient, delta) + remainder
        return self.make_point(params, mean_loss, gradient + gradient_delta)


def _compute_change(block: Block, family: Family, stacked: Array) -> tuple[PerMember, Array]:
    """Return the loss's change beyond its linear term, and the gradient's change."""
    linear, deltas = cost.compute_logit_deltas(block, family, stacked)
    logits = linear if block.offset is None else linear + block.offset.astype(linear.dtype)
    before, after = (family.compute_derivatives(z, block) for z in (logits, logits + deltas))
    class_axes = tuple(range(-1 - len(family.logits_shape), -1))
    remainders = after.losses - before.losses - (before.slopes * deltas).sum(class_axes)
    gradient_delta = cost.backpropagate_logits(block, family, after.slopes - before.slopes)
    return remainders.sum(-1, dtype=np.float64), gradient_delta.astype(np.float64)


def lower_precision(objective: Objective, anchor: Point | None = None) -> Objective:
    """Return it in the search precision. Evaluations need the `anchor`, where the search starts."""
    if objective.plan.search_precision == "full" or objective.get_search_rows is None:
        return objective
    lowered = replace(objective, rows=objective.get_search_rows(), has_float32_rows=True)
    if anchor is None or objective.plan.search_precision == "float32":
        return lowered
    return AnchoredObjective(
        **{f.name: getattr(lowered, f.name) for f in fields(lowered)}, anchor=anchor
    )
