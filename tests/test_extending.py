"""A family and a penalty from outside the package work in every function, on both backends."""

from dataclasses import dataclass

import jax
import numpy as np
import pytest
from jax.scipy.special import log_ndtr
from scipy import optimize, special

import jaxlogreg as jlr
from jaxlogreg.backends.arrays import dot, xp
from jaxlogreg.data import placement
from jaxlogreg.inputs.reading import Data, read_table
from jaxlogreg.model_selection.resampler import Resampler
from jaxlogreg.models.families.binomial import Binomial
from jaxlogreg.models.penalties.base import Penalty

X, Y = jlr.datasets.independent(160, 4)
X = X * [1, -1, 1, -1]
PENALTIES = [0.05, 0.02, 0.005]
NEGATIVE_FACTOR = 3


def compute_probit_loss(logit, y):
    return -y * log_ndtr(logit) - (1 - y) * log_ndtr(-logit)


@dataclass(frozen=True)
class Probit(Binomial):
    loss: object = compute_probit_loss

    def compute_probabilities(self, logits):
        return special.ndtr(np.array([[-1], [1]]) * logits)


class SkewedLasso(Penalty):
    """l1·a where a is positive, and `NEGATIVE_FACTOR` times l1·|a| where it is negative."""

    def get_slopes(self, sides):
        return xp.where(sides < 0, -NEGATIVE_FACTOR * self.l1, self.l1)

    def compute_term(self, params):
        return dot(self.get_slopes(params), params)

    def apply_prox(self, params, step_size):
        shrunk = params - step_size * self.get_slopes(params)
        return xp.where(shrunk * params > 0, shrunk, 0)

    def compute_shortest_subgradient(self, params, smooth):
        at_zero = xp.minimum(xp.maximum(-smooth, -NEGATIVE_FACTOR * self.l1), self.l1)
        return smooth + xp.where(params == 0, at_zero, self.get_slopes(params))

    def get_smooth_interval(self, params, grad):
        sides, is_free = xp.where(params == 0, -grad, params), self.l1 == 0
        return xp.where(is_free | (sides < 0), -np.inf, 0.0), xp.where(
            is_free | (sides > 0), np.inf, 0.0
        )

    def compute_dual_ratios(self, smooth):
        return abs(smooth) / xp.where(self.l1 > 0, abs(self.get_slopes(-smooth)), np.inf)

    def bound_linear_gain(self, params, residual, cost):
        sizes = abs(residual)
        return dot(sizes, abs(params)) + cost * (sizes / xp.where(sizes > 0, self.l1, 1)).max(-1)


def compute_mean_loss(params, weights):
    margins = (2 * Y - 1) * (params[0] + X @ params[1:])
    return -np.average(special.log_ndtr(margins), weights=weights)


def minimize_with_scipy(l1, weights=None):
    """The coefficients are the difference of two non-negative vectors."""

    def to_params(parts):
        return np.append(parts[0], parts[1:5] - parts[5:])

    def compute_cost(parts):
        penalty = l1 * (parts[1:5].sum() + NEGATIVE_FACTOR * parts[5:].sum())
        return compute_mean_loss(to_params(parts), weights) + penalty

    bounds, options = [(None, None)] + [(0, None)] * 8, {"ftol": 1e-15, "gtol": 1e-10}
    result = optimize.minimize(
        compute_cost, np.zeros(9), jac="3-point", bounds=bounds, options=options
    )
    return to_params(result.x)


@pytest.fixture(params=["numpy", "jax"])
def backend(request, monkeypatch):
    monkeypatch.setattr(placement, "is_accelerator", lambda devices: request.param == "jax")
    return request.param


@pytest.fixture
def options(backend):
    device = jax.devices("cpu")[0] if backend == "jax" else None
    return {"family": Probit(), "penalty_type": SkewedLasso, "device": device}


def test_fit(options, backend):
    fit = jlr.fit(X, Y, l1=0.02, **options)
    assert (fit.converged, fit.plan.backend) == (True, backend)
    np.testing.assert_allclose(fit.params, minimize_with_scipy(0.02), atol=1e-5)
    assert fit.coef.min() <= 0 < fit.coef.max()
    np.testing.assert_allclose(fit.predict_proba(X)[:, 1], special.ndtr(fit.decision_function(X)))


def test_path(options, backend):
    path = jlr.path(X, Y, l1=PENALTIES, **options)
    assert all(fit.plan.is_batch and fit.plan.backend == backend for fit in path.fits)
    np.testing.assert_allclose(path.params, list(map(minimize_with_scipy, PENALTIES)), atol=1e-5)


@pytest.mark.filterwarnings("ignore::jaxlogreg.TuningWarning")
def test_tune(options):
    is_training = np.arange(len(Y)) % 4 > 0
    folds = [(is_training, ~is_training)]
    tuned = jlr.tune(X, Y, "l1", penalties=PENALTIES, folds=folds, **options)
    fits = (minimize_with_scipy(l1, is_training) for l1 in PENALTIES)
    expected = [compute_mean_loss(params, ~is_training) for params in fits]
    np.testing.assert_allclose(tuned.losses, expected, atol=1e-5)


def test_bootstrap(options):
    result = jlr.bootstrap(X, Y, 3, l1=0.02, **options)
    weights = next(Resampler(read_table(Data(X, Y))[0], "none").draw_weights(0, range(3)))
    expected = [minimize_with_scipy(0.02, row) for row in weights]
    np.testing.assert_allclose(result.params, expected, atol=1e-5)


def test_such_a_model_is_not_saved_as_another(tmp_path):
    for options in {"family": Probit()}, {"penalty_type": SkewedLasso, "l1": 0.02}:
        with pytest.raises(ValueError, match="holds no code"):
            jlr.fit(X, Y, **options).save(tmp_path / "model.json")
