"""A scikit-learn-style estimator as an entry of a race."""

import inspect
import numbers
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from jaxlogreg.backends.arrays import Vector

# With a tolerance this small, only its iteration budget stops an estimator.
_TOLERANCE = 1e-15
_STOCHASTIC_SOLVERS = "sag", "saga", "sgd"


class SupportsFit(Protocol):
    """After `fit`, it has `coef_` and `intercept_`."""

    def fit(self, X: Any, y: Any) -> object: ...

    def get_params(self, deep: bool = True) -> dict[str, Any]: ...


@dataclass(frozen=True)
class Estimator:
    """Enters an outside solver in `compare`, which refits it with a growing `max_iter`.

    Its penalty, intercept and tolerance are set from the race's; its other parameters are kept.
    It must have `max_iter`, `l1_ratio` and `alpha` or `C`, as scikit-learn's `LogisticRegression`
    and `SGDClassifier`, glum's `GeneralizedLinearRegressor` and skglm's `SparseLogisticRegression`
    do. The object that is passed is never changed.
    """

    estimator: SupportsFit

    def __post_init__(self) -> None:
        methods = (getattr(self.estimator, name, None) for name in ("fit", "get_params"))
        if isinstance(self.estimator, type) or not all(map(callable, methods)):
            raise TypeError(
                "estimator must be an instance with fit and get_params, such as "
                f"sklearn.linear_model.LogisticRegression(), not {self.estimator!r}"
            )
        params = self._get_params()
        if not ({"max_iter", "l1_ratio"} <= params.keys() and params.keys() & {"alpha", "C"}):
            raise TypeError(
                f"{self.name} must have the parameters max_iter, l1_ratio and alpha or C, "
                "through which compare sets its budget and its penalty"
            )

    @property
    def name(self) -> str:
        solver = self._get_params().get("solver", "auto")
        return type(self.estimator).__name__ + ("" if solver == "auto" else f"({solver})")

    @property
    def seed(self) -> int | None:
        """Its `random_state`, or 0; None if it is deterministic."""
        params = self._get_params()
        if "random_state" not in params or self._solver not in (*_STOCHASTIC_SOLVERS, "liblinear"):
            return None
        is_integer = isinstance(params["random_state"], numbers.Integral)
        return int(params["random_state"]) if is_integer else 0

    @property
    def passes_per_iteration(self) -> float:
        """NaN unless an iteration is an epoch."""
        return 1 if self._solver in _STOCHASTIC_SOLVERS else np.nan

    @property
    def _solver(self) -> str:
        params = self._get_params()
        return str(params.get("solver", "sgd" if "shuffle" in params else "auto"))

    def _get_params(self) -> dict[str, Any]:
        return self.estimator.get_params(deep=False)

    def accepts(self, name: str) -> bool:
        """Return whether `name` is a parameter of the estimator or of its `fit`."""
        return (
            name in self._get_params() or name in inspect.signature(self.estimator.fit).parameters
        )

    def convert_penalty(
        self, l2: float, l1: float, total_weight: float, factors: Vector | None
    ) -> dict[str, object]:
        """Return the parameters that give it the mean logistic loss plus this penalty."""
        params, strength = self._get_params(), l1 + l2
        converted: dict[str, object] = {"l1_ratio": l1 / strength if strength else 0.0}
        class_names = [base.__name__ for base in type(self.estimator).__mro__]
        # scikit-learn's `LogisticRegression` penalises the sum of the losses, not their mean.
        if "C" in params or "LogisticRegression" in class_names:
            strength *= total_weight
        if "alpha" in params:
            converted["alpha"] = strength
            if "C" in params:
                converted["C"] = inspect.signature(type(self.estimator)).parameters["C"].default
        else:
            converted["C"] = 1 / strength if strength else np.inf
        optional = {
            "family": "binomial",
            "loss": "log_loss",
            "penalty": "elasticnet" if self._solver == "sgd" else params.get("penalty"),
            **dict.fromkeys(["P1", "P2"], "identity" if factors is None else factors),
        }
        return converted | {name: value for name, value in optional.items() if name in params}

    def find_objective_difference(self, has_intercept: bool, is_penalised: bool) -> str | None:
        """Return how its objective is known to differ from the race's, if it does."""
        params = self._get_params()
        if self._solver == "liblinear" and has_intercept and is_penalised:
            return "liblinear penalises the intercept"
        if params.get("class_weight") is not None:
            return "class_weight changes the rows' weights"
        if params.get("scale_predictors") and is_penalised:
            return "scale_predictors changes the penalty"
        return None

    def fit_params(
        self, X: object, y: Vector, params: dict[str, object], fit_arguments: dict[str, Vector]
    ) -> Vector:
        """Fit a copy that has those of `params` that it knows. Return its intercept and `coef_`."""
        current = self._get_params()
        tol = None if self._solver == "sgd" else _TOLERANCE
        defaults = {"tol": tol, "gradient_tol": _TOLERANCE, "warm_start": False}
        changes = {name: value for name, value in (defaults | params).items() if name in current}
        fitted: Any = type(self.estimator)(**(current | changes))
        fitted.fit(X, y, **fit_arguments)
        coef = np.atleast_2d(fitted.coef_)
        intercept = np.broadcast_to(np.ravel(fitted.intercept_), len(coef))
        return np.column_stack([intercept, coef]).astype(float)
