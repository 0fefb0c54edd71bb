"""From the properties of a problem to the route of its fit."""

from jaxlogreg.optimization.plan.planner import (
    choose_batch_size,
    is_accelerator_faster,
    is_densified,
    make_plan,
)
from jaxlogreg.optimization.plan.properties import ProblemProperties
from jaxlogreg.optimization.plan.route import Plan, Signal

__all__ = [
    "Plan",
    "ProblemProperties",
    "Signal",
    "choose_batch_size",
    "is_accelerator_faster",
    "is_densified",
    "make_plan",
]
