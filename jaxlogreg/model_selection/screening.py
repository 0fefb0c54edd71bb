"""Predicting which columns enter further down a lasso path, and checking that no other does."""

import math

import numpy as np

from jaxlogreg.backends.arrays import Array, Indices, Mask, Vector
from jaxlogreg.data.base import Block
from jaxlogreg.models import cost
from jaxlogreg.models.families.base import Family
from jaxlogreg.optimization.objective import Objective
from jaxlogreg.optimization.plan import thresholds
from jaxlogreg.optimization.problem import Problem
from jaxlogreg.solvers.working_set import compute_ratio_margins, find_coupled_columns


def extrapolate(points: list[tuple[float, Vector]], position: float) -> Vector:
    """Extrapolate linearly from two points of decreasing position; or else return the last."""
    (far, before), (near, last) = points[0], points[-1]
    if not near < far < math.inf:
        return last
    return last + (last - before) * min(
        (near - position) / (far - near), thresholds.MAX_EXTRAPOLATION
    )


class Screen:
    """A parameter enters when the loss's gradient in it exceeds what `l1` can balance."""

    def __init__(self, problem: Problem) -> None:
        self._objective = objective = problem.with_penalties(0.0, 1.0).objective
        self._batch_rows = objective.rows.for_batch(thresholds.MAX_SCREENED_BATCH)
        self._is_free = self._take_column_maxima(objective.penalty.is_free) > 0
        self._margins = compute_ratio_margins(objective)
        # The latest gradients, each with its `l1`; and the `l1` below which each column may enter.
        self._gradients = [(math.inf, np.asarray(objective.evaluate(problem.get_start()).smooth))]
        self._entry_points: list[tuple[float, Vector]] = []

    def _take_column_maxima(self, values: Array) -> Vector:
        if len(values) == self._objective.width:
            return np.asarray(values)
        maxima = np.zeros(self._objective.width)
        np.maximum.at(maxima, self._objective.param_columns, values)
        return maxima

    def choose(self, l1s: Vector, is_used: Mask) -> tuple[int, Indices]:
        """Return how many of the falling `l1s` need few more columns than `is_used`; and those."""
        is_chosen, count = is_used | self._is_free, len(l1s)
        max_added = max(thresholds.MIN_CANDIDATES, int(is_chosen.sum()) // 2)
        if 3 * (is_chosen.sum() + max_added) > 2 * len(is_chosen):
            return count, np.arange(len(is_chosen))
        measured = np.zeros(len(is_chosen))
        for l1, entry_points in self._entry_points:
            measured = np.maximum(measured, entry_points / l1) if l1 <= l1s[0] else measured
        while True:
            gradient = extrapolate(self._gradients, l1s[count - 1])
            predicted = self._take_column_maxima(
                self._objective.penalty.compute_dual_ratios(gradient)
            )
            ratios = np.maximum(predicted / l1s[count - 1], measured) * ~is_chosen
            if count == 1 or np.count_nonzero(ratios > 1) <= max_added:
                break
            count = 2 * count // 3
        candidates = np.append(np.flatnonzero(ratios > thresholds.CANDIDATE_RATIO), ratios.argmax())
        is_chosen[candidates[np.argsort(-ratios[candidates])[:max_added]]] = True
        return count, find_coupled_columns(self._objective, is_chosen)

    def verify(
        self, l1s: Vector, columns: Indices, restricted: Objective, params: Array, bounds: Vector
    ) -> Mask:
        """Return whether each member's optimum on `columns` is the optimum on all of them.

        Each row of `params` is within its bound of the minimum of `restricted`.
        """
        objective, family = self._objective, restricted.family
        slopes = np.concatenate(restricted.rows.reduce(_list_slopes, family, params), -1)
        gradients = np.asarray(self._batch_rows.reduce(_backpropagate, family, slopes))
        entry_points = np.empty((len(l1s), objective.width))
        # One member at a time, the temporaries stay in the cache.
        for index, (gradient, bound) in enumerate(zip(gradients, bounds, strict=True)):
            ratios = objective.penalty.compute_dual_ratios(gradient) + bound**0.5 * self._margins
            entry_points[index] = self._take_column_maxima(ratios)
        entry_points[:, columns] = 0
        self._gradients = [*self._gradients, *zip(l1s, gradients, strict=True)][-2:]
        self._entry_points = list(zip(l1s, entry_points, strict=True))
        return np.asarray(entry_points.max(1) <= l1s)


def _list_slopes(block: Block, family: Family, params: Array) -> list[Array]:
    return [family.compute_derivatives(cost.compute_logits(block, family, params), block).slopes]


def _backpropagate(block: Block, family: Family, slopes: Array) -> Array:
    return cost.backpropagate_logits(block, family, block.select(slopes))
