"""Centring a preconditioner that all classes share on each class's own rows.

A class has curvature mostly at the rows that it finds probable. Their mean lies several standard
deviations from that of all rows, which couples the class's intercept to its slopes, and takes
about half of L-BFGS's steps to learn. Eliminating the intercept at that mean removes the coupling.
The mean needs no pass: it is the class's gradient plus the sum of its own rows.
"""

from typing import NamedTuple

import numpy as np

from jaxlogreg.backends.arrays import Array, Solve, dot, is_traced, xp
from jaxlogreg.data.base import Block
from jaxlogreg.models.families.base import Family
from jaxlogreg.optimization.objective import Objective
from jaxlogreg.optimization.plan.thresholds import (
    CLASS_CENTRE_FRACTION,
    MAX_BALANCED_CLASS_RATIO,
    MAX_CLASS_CENTRE_DISTANCE,
)
from jaxlogreg.optimization.point import Point


class ClassSums(NamedTuple):
    """Weighted sums of the rows: of each class's, as (classes, columns + 1); and of all."""

    by_class: Array
    total: Array


def _sum_rows(block: Block, family: Family, like: Array) -> tuple[Array, Array]:
    """At logits of 0, a row's slope is its weight times 1 / classes − y."""
    # XLA would spend seconds on folding a constant of this size.
    zeros = xp.broadcast_to(0 * like[0], (family.n_classes, block.n_rows))
    weights = block.weights * block.ones.astype(like.dtype)
    sums = block.X.rmatvec(family.compute_slopes(zeros, block)[1]), block.X.rmatvec(weights)
    return sums[0].astype(np.float64), sums[1].astype(np.float64)[..., None, :]


def compute_class_sums(objective: Objective) -> ClassSums | None:
    """Return None unless each class has its own coefficients. It takes one pass."""
    family, plan, like = objective.family, objective.plan, objective.sensitivity
    if not family.logits_shape or family.shares_slopes or plan.properties.is_traced:
        return None
    objective.counter.add(objective.pass_size, 0, objective.has_float32_rows)
    like = like.astype(np.float32) if objective.has_float32_rows else like
    gradient, total = objective.member_rows.reduce(_sum_rows, family, like)
    return ClassSums(total / family.n_classes - gradient, total)


def compute_class_factors(sums: ClassSums | None) -> Array | None:
    """Return the relative curvature of each class and of their shift, if the classes' sizes differ.

    A factor for each takes an eigendecomposition, which on a GPU costs more than it saves.
    """
    if sums is None or is_traced(sums.by_class):
        return None
    sizes = sums.by_class[..., 0].reshape(-1, sums.by_class.shape[-2]).mean(0)
    if sizes.max() <= MAX_BALANCED_CLASS_RATIO * abs(sizes.min()):
        return None
    return np.append(np.maximum(sizes / sizes.mean(), 1e-4), 1)


def centre_on_classes(solve: Solve, objective: Objective, sums: ClassSums, point: Point) -> Solve:
    """Return `solve` for columns that are centred on each class's probable rows at `point`."""
    family = objective.family
    gradient = point.smooth - objective.penalty.curvature * point.params
    by_probability = family.to_coefficients(gradient) + sums.by_class
    mass, own_mass = by_probability[..., :1], sums.by_class[..., :1]
    # Without an intercept the masses are 0, and nothing is centred.
    divisor = xp.where(own_mass > 0, xp.maximum(mass, own_mass), np.inf)
    centres = (by_probability - mass * sums.total) * (CLASS_CENTRE_FRACTION / divisor)
    is_intercept = np.arange(objective.width) == 0
    centres *= ~is_intercept

    def solve_rows(by_class: Array, shift: Array) -> tuple[Array, Array]:
        rows = xp.concatenate([by_class, shift], -2)
        rows = solve(rows.reshape(*rows.shape[:-2], -1)).reshape(rows.shape)
        return rows[..., :-1, :], rows[..., -1:, :]

    # An outlier moves a mean without having any curvature, so a distant centre is discarded.
    distances = (
        own_mass * abs(dot(centres, solve_rows(centres, 0 * centres[..., :1, :])[0]))[..., None]
    )
    centres /= 1 + distances / MAX_CLASS_CENTRE_DISTANCE

    def solve_centred(vector: Array) -> Array:
        # The loss ignores a shift of all classes, so no class's own centre may excite one.
        rows = family.to_coefficients(vector)
        shift = rows.mean(-2, keepdims=True)
        rows = rows - shift
        rows, shift = solve_rows(rows - centres * rows[..., :1], shift)
        rows = rows - dot(rows, centres)[..., None] * is_intercept
        return family.from_coefficients(rows + (shift - rows.mean(-2, keepdims=True)))

    return solve_centred
