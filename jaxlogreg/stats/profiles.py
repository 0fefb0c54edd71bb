"""Intervals and tests from the profile likelihood."""

import functools
import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from jaxlogreg.api.result import Fit
from jaxlogreg.backends.arrays import Array, Indices, Scalar, Vector
from jaxlogreg.backends.threads import host_compute_context
from jaxlogreg.inputs.containers import Container
from jaxlogreg.optimization.objective import Objective
from jaxlogreg.optimization.point import Point
from jaxlogreg.progress import Progress
from jaxlogreg.solvers.constrained_newton import ConstrainedNewton, unwhiten, whiten
from jaxlogreg.stats.coefficients import CoefficientKeys, find_estimated_parameters
from jaxlogreg.stats.covariance import require_true_likelihood
from jaxlogreg.stats.distributions import compute_critical_value
from jaxlogreg.stats.estimability import Estimability
from jaxlogreg.stats.likelihood import Likelihood, make_unit_rows, rebuild_likelihood
from jaxlogreg.stats.parameters import get_free_mask

_MAX_TRIALS = 100


def profile_interval(
    fit: Fit,
    X: Container,
    y: ArrayLike | None = None,
    level: float = 0.95,
    *,
    which: CoefficientKeys | None = None,
    weights: ArrayLike | None = None,
    offset: ArrayLike | None = None,
) -> Vector:
    """The values of each coefficient that a likelihood-ratio test would not reject.

    They are better than Wald intervals on small or nearly separated data, and take about twenty
    Hessians each. A Firth fit gets those of its penalised likelihood.

    Returns (lower, upper) for each of `which` (as in `wald_test`), or for each of `fit.params`.
    """
    require_true_likelihood(fit, "profile_interval")
    indices = None if which is None else find_estimated_parameters(fit, which)
    profiles = Profiles(rebuild_likelihood(fit, X, y, weights, offset))
    is_estimable = Estimability(profiles.likelihood).parameter_mask
    if indices is None:
        return np.where(is_estimable[..., None], profiles.compute_all_intervals(level), np.nan)
    intervals = profiles.compute_intervals(level, indices)
    return np.where(is_estimable.ravel()[indices, None], intervals, np.nan)


class Profiles:
    """Each coefficient's profile, computed on first use. One that was not estimated gets NaN."""

    def __init__(self, likelihood: Likelihood) -> None:
        self._likelihood: Likelihood | None = likelihood
        self._intervals_by_level: dict[float, Vector] = {}

    def __getstate__(self) -> dict[str, object]:
        """A pickle holds the printed tests and intervals, but not the data."""
        self.compute_all_intervals(0.95)
        return vars(self) | {"signed_roots": self.signed_roots, "_likelihood": None}

    @property
    def likelihood(self) -> Likelihood:
        if self._likelihood is None:
            raise ValueError("a pickled summary has no data to profile at another level")
        return self._likelihood

    @property
    def _indices(self) -> Indices:
        likelihood = self.likelihood
        return np.flatnonzero(get_free_mask(likelihood.fit).ravel() & ~likelihood.is_fixed_effect)

    def _expand_to_params(self, estimated: Vector) -> Vector:
        params = self.likelihood.fit.params
        values = np.full((params.size, *estimated.shape[1:]), np.nan)
        values[self._indices] = estimated
        return values.reshape(*params.shape, *estimated.shape[1:])

    @functools.cached_property
    @host_compute_context()
    def signed_roots(self) -> Vector:
        """The signed root of the likelihood-ratio statistic for each coefficient being 0."""
        roots = [_Profile(self.likelihood, index).compute_signed_root() for index in self._indices]
        return self._expand_to_params(np.array(roots))

    def compute_all_intervals(self, level: float) -> Vector:
        if level not in self._intervals_by_level:
            self._intervals_by_level[level] = self._expand_to_params(
                self.compute_intervals(level, self._indices)
            )
        return self._intervals_by_level[level].copy()

    @host_compute_context()
    def compute_intervals(self, level: float, indices: Indices) -> Vector:
        target, intervals = compute_critical_value(level), np.empty((len(indices), 2))
        with Progress(None, "profile", " intervals", len(indices)) as progress:
            for row, index in enumerate(indices):
                intervals[row] = _Profile(self.likelihood, index).find_interval(target)
                progress.update(row + 1)
        return intervals


@dataclass(frozen=True)
class _InexactNewton(ConstrainedNewton):
    """It also stops once the remaining decrease is 1% of the cost's distance from `target_cost`."""

    target_cost: float

    def estimate_gap(self, objective: Objective, point: Point, step: Array) -> Scalar:
        return (
            super().estimate_gap(objective, point, step) - abs(point.cost - self.target_cost) / 100
        )


class _Profile:
    """The best fits with one coefficient held at a distance from its estimate."""

    def __init__(self, likelihood: Likelihood, index: int) -> None:
        self._likelihood, self._index = likelihood, index
        params = likelihood.fit.params
        self._estimate = float(params.flat[index])
        jacobian = make_unit_rows([index], params.size)
        self._solver = likelihood.make_constrained_solver(jacobian, self._estimate)

    def _compute_tangent(self, point: Point) -> tuple[Vector, float]:
        """Return the change in the best fit per unit of the coefficient, and its standard error."""
        assert point.factorization is not None
        [row] = whiten(point.factorization, self._solver.constraint)
        std_error = math.sqrt(row @ row / self._likelihood.objective.total_weight)
        return unwhiten(point.factorization, row) / (row @ row), std_error

    @functools.cached_property
    def _max_logit_slope(self) -> float:
        """The largest change in a logit per unit of the coefficient, at the estimate."""
        objective, point = self._likelihood.objective, self._likelihood.mle_point
        tangent = self._compute_tangent(point)[0]
        return float(objective.compute_max_logit_change(point.params, tangent[None])[0])

    def _is_near(self, distance: float) -> bool:
        """Return whether no logit moves by more than 1, so that Newton's method is safe."""
        return self._max_logit_slope * abs(distance) < 1

    def _compute_root(self, point: Point) -> float:
        return math.sqrt(self._likelihood.compute_deviance_difference(point))

    def compute_signed_root(self) -> float:
        near = self._likelihood.mle_point if self._is_near(self._estimate) else None
        point = self._likelihood.minimize_without(np.array([self._index]), near)
        return math.copysign(self._compute_root(point), self._estimate)

    def find_interval(self, target: float) -> tuple[float, float]:
        """Return the two coefficients at which the deviance's root is `target`."""
        std_error = self._compute_tangent(self._likelihood.mle_point)[1]
        is_near = self._is_near(std_error * target)
        below = self._find_distance(target, -std_error, target if is_near else target / 2)
        # A cubic term that lengthens one side of the interval shortens the other equally.
        start = max(2 * target - below, target / 2) if is_near else target / 2
        above = self._find_distance(target, std_error, start)
        return self._estimate - std_error * below, self._estimate + std_error * above

    def _find_distance(self, target: float, unit: float, distance: float) -> float:
        """Return a limit's distance in `unit`s, by Newton's method from `distance` in a bracket."""
        likelihood, point = self._likelihood, self._likelihood.mle_point
        target_cost = point.cost + target**2 / (2 * likelihood.objective.total_weight)
        inner, outer = 0.0, math.inf
        for _ in range(_MAX_TRIALS):
            solver = replace(self._solver, values=self._estimate + unit * distance)
            inexact = _InexactNewton(**vars(solver), target_cost=target_cost)
            point = likelihood.find_local_minimum(
                inexact, point.params + solver.compute_step(point)
            )
            root = self._compute_root(point)
            inner, outer = (distance, outer) if root < target else (inner, distance)
            # Half the deviance's slope. NumPy's division gives a flat profile an infinite step.
            slope = self._compute_tangent(point)[0] @ point.grad
            step = float(
                (target - root) * root / (unit * slope * likelihood.objective.total_weight)
            )
            # A step's error is its square, times the profile's deviation from a parabola.
            if step * step * min(abs(step) + abs(distance - root), 1) < 1e-7:
                point = likelihood.find_global_minimum(solver, point)
                if not self._compute_root(point) < root - 1e-3:
                    return distance + step
                inner, outer = 0.0, math.inf
            elif inner < distance + step < min(outer, 3 * distance):
                distance += step
            else:
                distance = min((inner + outer) / 2, 3 * distance)
        return distance if outer < math.inf else math.inf
