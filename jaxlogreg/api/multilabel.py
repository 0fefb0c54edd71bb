"""The result of a multilabel fit."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from jaxlogreg.api.result import Fit
from jaxlogreg.inputs.columns import Level
from jaxlogreg.inputs.containers import Container
from jaxlogreg.inputs.validation import as_number
from jaxlogreg.models.families.binomial import Binomial
from jaxlogreg.optimization.status import Status

_SUPPORTED_CALLS = "predict", "predict_proba", "evaluate", "calibration"


@dataclass(frozen=True, eq=False, repr=False)
class MultilabelFit(Fit):
    """A binary model for each of `classes`, which are the columns of y.

    `cost` is the sum of the labels' costs, and `converged` is True if every label's fit did.
    """

    @property
    def statuses(self) -> list[Status]:
        """One for each label. That of a label that never occurs, or always does, is separated."""
        return [result.status for result in self.label_results]

    def select_label(self, label: Level) -> Fit:
        """Return one label's binary model, for statistics and plots."""
        if label not in (labels := self.classes.tolist()):
            raise ValueError(f"{label!r} is not among the model's labels, {labels[:30]}")
        status, cost, gap, n_iter, n_events = self.label_results[index := labels.index(label)]
        row_stats = self.training.row_stats._replace(n_events=n_events)
        fields: dict[str, Any] = vars(replace(self, label_results=())) | {
            "params": self.params[index],
            "model": self.model._replace(family=Binomial()),
            "schema": self.schema.select_label(index),
            "training": self.training._replace(row_stats=row_stats, least_cost=cost),
        }
        return replace(Fit(**fields), status=status, cost=cost, gap=gap, n_iter=n_iter)

    def predict(
        self,
        X: Container,
        cutoff: float = 0.5,
        *,
        offset: ArrayLike | None = None,
        groups: Container = None,
    ) -> NDArray[Any]:
        """Booleans of shape (rows, labels). A probability at the cut-off counts as positive."""
        cutoff = self.validate_cutoff(cutoff)
        probabilities = self.predict_proba(X, offset=offset, groups=groups)
        is_positive = probabilities >= cutoff
        if not isinstance(probabilities, np.ndarray):
            return is_positive
        is_missing = np.isnan(probabilities[:, :1])
        return (
            np.where(is_missing, np.array(None), is_positive) if is_missing.any() else is_positive
        )

    def validate_cutoff(self, cutoff: float) -> float:
        return as_number("cutoff", cutoff, at_most=1)

    def against(self, baseline: Level) -> Fit:
        raise ValueError("a multilabel fit has no baseline")

    def require_binary(self, what: str) -> None:
        raise ValueError(
            f"{what} is for one label of a multilabel fit. Pass fit.select_label(label), with that "
            "column of y."
        )

    def require_logistic(self, what: str) -> None:
        if what not in _SUPPORTED_CALLS:
            self.require_binary(what)

    def require_likelihood(self, what: str) -> None:
        self.require_binary(what)

    def __repr__(self) -> str:
        return super().__repr__().replace("Fit(classes=", "MultilabelFit(labels=", 1)
