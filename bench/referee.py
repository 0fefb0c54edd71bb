"""Reference optima for checking accuracy, in NumPy, sharing no code with any competitor."""

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import Bounds, minimize
from scipy.special import expit, log_softmax

Vector = NDArray[np.float64]

GAP = 1e-8


class Referee:
    """Finds the optimum of one problem by Newton's method, then computes the gap of any answer.

    A `start` only saves time.
    """

    def __init__(
        self,
        X: Vector,
        y: Vector,
        l2: float = 0.0,
        weights: Vector | None = None,
        offset: Vector | None = None,
        start: Vector | None = None,
    ) -> None:
        self.X, self.y, self.l2 = X, np.asarray(y, float), l2
        self.weights = np.full(len(y), 1 / len(y)) if weights is None else weights / weights.sum()
        self.offset = np.zeros(len(y)) if offset is None else offset
        # Unlike a mean, a median preserves the precision of typical rows beside outliers.
        self.centre = np.median(X[:: 1 + len(X) // 5000], axis=0).astype(float)
        step = max(2**16 // X.shape[1], 4 * X.shape[1])
        self.row_slices = [slice(start, start + step) for start in range(0, len(y), step)]
        self.optimum, self.best_cost = self._find_optimum(
            np.zeros(X.shape[1] + 1) if start is None else start
        )

    def gap(self, params: Vector) -> float:
        """(J(params) − J*) / J*."""
        centred = np.append(params[0] + self.centre @ params[1:], params[1:])
        return (self._compute_cost(centred) - self.best_cost) / self.best_cost

    def _compute_logits(self, a: Vector) -> Vector:
        products = [(self.X[rows] - self.centre) @ a[1:] for rows in self.row_slices]
        return np.concatenate(products) + a[0] + self.offset

    def _compute_cost(self, a: Vector) -> float:
        z = self._compute_logits(a)
        losses = self.y * np.logaddexp(0, -z) + (1 - self.y) * np.logaddexp(0, z)
        return float(self.weights @ losses + self.l2 / 2 * a[1:] @ a[1:])

    def _compute_newton_step(self, a: Vector) -> tuple[Vector, float]:
        """Return the step, and its largest logit change in a row with positive curvature."""
        z = self._compute_logits(a)
        p, complement = expit(z), expit(-z)
        residual = self.weights * ((1 - self.y) * p - self.y * complement)
        curvature = self.weights * p * complement
        penalised = self.l2 * (np.arange(len(a)) > 0)
        grad, hessian = penalised * a, np.diag(penalised)
        for rows in self.row_slices:
            design = np.insert(self.X[rows] - self.centre, 0, 1, axis=1)
            grad = grad + residual[rows] @ design
            design *= np.sqrt(curvature[rows])[:, None]
            hessian = hessian + design.T @ design
        scale = 1 / np.sqrt(np.diag(hessian))
        values, vectors = np.linalg.eigh(hessian * np.outer(scale, scale))
        # Rounding can make an eigenvalue negative, which would make the step an ascent direction.
        step = -scale * (vectors @ (scale * grad @ vectors / values.clip(2e-16 * values[-1])))
        return step, float(np.abs(self._compute_logits(a + step) - z)[curvature > 0].max())

    def _find_optimum(self, start: Vector) -> tuple[Vector, float]:
        a = np.append(start[0] + self.centre @ start[1:], start[1:])
        cost = self._compute_cost(a)
        for _ in range(500):
            step, max_logit_change = self._compute_newton_step(a)
            while not (trial := self._compute_cost(a + step)) <= cost * (1 + 1e-13):
                step = step / 2
            a, cost = a + step, trial
            if max_logit_change < 1e-5:
                return np.append(a[0] - self.centre @ a[1:], a[1:]), cost
        raise RuntimeError("the referee found no optimum")


class GeneralReferee:
    """The same for any number of classes, `l1` and sparse X, by L-BFGS-B until it stalls.

    Each coefficient is the difference of two that are not negative, which makes `l1` smooth.
    `max_evaluations` limits the work, for large data and a `start` that is nearly optimal.
    """

    def __init__(
        self,
        X: Vector,
        y: Vector,
        l2: float = 0.0,
        l1: float = 0.0,
        weights: Vector | None = None,
        start: Vector | None = None,
        max_evaluations: int = 40_000,
    ) -> None:
        self.X, self.l2, self.l1, self.max_evaluations = X, l2, l1, max_evaluations
        self.weights = np.full(len(y), 1 / len(y)) if weights is None else weights / weights.sum()
        self.outcomes = np.equal.outer(np.unique(y), y)
        shape = (len(self.outcomes) if len(self.outcomes) > 2 else 1), X.shape[1] + 1
        self.optimum = self._find_optimum(
            np.zeros(shape) if start is None else start.reshape(shape)
        )
        self.best_cost = self.cost(self.optimum)

    def gap(self, params: Vector) -> float:
        return (self.cost(params) - self.best_cost) / self.best_cost

    def cost(self, params: Vector) -> float:
        a = np.atleast_2d(params)
        return self._compute_smooth_part(a)[0] + self.l1 * abs(a[:, 1:]).sum()

    def _compute_smooth_part(self, a: Vector) -> tuple[float, Vector]:
        z = (self.X @ a[:, 1:].T).T + a[:, :1]
        log_p = log_softmax(np.vstack([0 * z, z]) if len(a) == 1 else z, axis=0)
        residuals = ((np.exp(log_p) - self.outcomes) * self.weights)[-len(a) :]
        grad = np.column_stack([residuals.sum(axis=1), residuals @ self.X + self.l2 * a[:, 1:]])
        loss = -np.sum(log_p * self.outcomes * self.weights)
        return float(loss + self.l2 / 2 * np.sum(a[:, 1:] ** 2)), grad

    def _find_optimum(self, a: Vector) -> Vector:
        centre = self.weights @ self.X
        column_scales = np.sqrt(
            abs(self.weights @ (self.X * self.X) - centre**2) + 4 * self.l2 + 1e-30
        )

        def unpack_params(v: Vector) -> Vector:
            positive, negative = v[len(a) :].reshape(2, len(a), -1)
            coef = (positive - negative) / column_scales
            return np.column_stack([v[: len(a)] - coef @ centre, coef])

        def compute_cost_and_gradient(v: Vector) -> tuple[float, Vector]:
            cost, grad = self._compute_smooth_part(unpack_params(v))
            scaled_gradient = (grad[:, 1:] - grad[:, :1] * centre) / column_scales
            l1_weights = np.tile(self.l1 / column_scales, 2 * len(a))
            split_gradient = np.append(scaled_gradient, -scaled_gradient) + l1_weights
            return cost + l1_weights @ v[len(a) :], np.append(grad[:, 0], split_gradient)

        scaled = a[:, 1:] * column_scales
        v = np.append(a[:, 0] + a[:, 1:] @ centre, [scaled.clip(0), (-scaled).clip(0)])
        bounds = Bounds(np.where((np.arange(len(v)) < len(a)) | (self.l1 == 0), -np.inf, 0), np.inf)
        options = {"ftol": 1e-16, "gtol": 0, "maxiter": 20_000, "maxcor": 30}
        # One poor line search ends L-BFGS-B, so restart it until the cost stops decreasing.
        min_cost, options["maxfun"] = np.inf, self.max_evaluations
        while True:
            result = minimize(
                compute_cost_and_gradient, v, (), "L-BFGS-B", True, bounds=bounds, options=options
            )
            options["maxfun"] -= result.nfev
            if options["maxfun"] <= 0 or not result.fun < min_cost * (1 - 1e-13):
                return unpack_params(result.x)
            v, min_cost = result.x, result.fun
