"""The result of a fit."""

__lazy_modules__ = [
    "jaxlogreg.api.group_prediction",
    "jaxlogreg.api.model_file",
    "jaxlogreg.api.serialization",
]

from dataclasses import dataclass, replace
from functools import cached_property
from os import PathLike
from typing import Any

import numpy as np
from jax.tree_util import Partial
from numpy.typing import ArrayLike, NDArray

from jaxlogreg.api.group_prediction import (
    compute_group_probabilities,
    find_group_maxima,
    read_grouped_logits,
)
from jaxlogreg.api.model_file import MODEL_FORMAT, write_document
from jaxlogreg.api.prediction import (
    Predict,
    compute_linear_predictor,
    get_logits,
    is_device_input,
    predict_labels,
    predict_on_device,
    predict_probabilities,
    predict_table,
    predict_targets,
    remove_threshold,
)
from jaxlogreg.api.record import FitRecord
from jaxlogreg.api.record import Training as Training
from jaxlogreg.api.serialization import serialize_record
from jaxlogreg.backends.arrays import Array, Indices, Vector
from jaxlogreg.backends.compilation import Static
from jaxlogreg.data.base import Block
from jaxlogreg.inputs.columns import Level
from jaxlogreg.inputs.containers import Container
from jaxlogreg.inputs.labels import Labels, make_labels
from jaxlogreg.inputs.streams import Stream, open_stream
from jaxlogreg.inputs.validation import as_array, as_number, require_aligned
from jaxlogreg.models.families.base import Family, Loss
from jaxlogreg.optimization.status import Status


@dataclass(frozen=True, eq=False, repr=False)
class Fit(FitRecord):
    """A fitted model, in NumPy values.

    `converged` is True only if `cost` was shown to be within `tol` of its minimum, relatively.
    `gap` is the bound that was proved, or NaN where there is only an estimate. `n_passes` counts
    every read of X, a sample as its fraction. `plan` prints the method that was chosen.
    """

    @cached_property
    def names(self) -> list[str]:
        """The intercept or the thresholds, and then the columns, in the order of `params`."""
        return self.family.get_public_names(self.column_names, self.classes.tolist())

    @cached_property
    def column_names(self) -> list[str]:
        """The intercept and then the columns, in the order of `coefficients`."""
        return self.schema.names

    @cached_property
    def coefficients(self) -> Vector:
        """Each logit's intercept and slopes, whose product with [1, X] is the logits."""
        return np.asarray(self.family.from_public(self.params))

    @property
    def thresholds(self) -> Vector:
        if not self.family.shares_slopes:
            raise AttributeError('only a fit with family="ordinal" has thresholds')
        return self.params[: len(self.classes) - 1]

    @property
    def aliased(self) -> list[str]:
        """The names of the columns that were dropped because earlier ones already span them."""
        return [self.column_names[1 + index] for index in self.model.aliased]

    @property
    def l2(self) -> float:
        return float(self.model.l2)

    @property
    def l1(self) -> float:
        return float(self.model.l1)

    @property
    def firth(self) -> bool:
        return self.model.firth

    @property
    def loss(self) -> Loss | None:
        return self.model.loss

    @property
    def weights_are(self) -> str | None:
        return self.model.weights_are

    @property
    def has_intercept(self) -> bool:
        return self.model.intercept

    @property
    def is_penalised(self) -> bool:
        return self.model.is_penalised

    @property
    def is_regularized(self) -> bool:
        """Whether it has a penalty or bounds, and so no standard errors."""
        return self.model.is_regularized

    @property
    def family(self) -> Family:
        return self.model.family

    @property
    def labels(self) -> Labels:
        return self.schema.labels

    @property
    def intercept(self) -> Any:
        """A float; or with more than two classes, an array with one for each."""
        if self.family.shares_slopes:
            raise AttributeError('a fit with family="ordinal" has thresholds, and no intercept')
        return float(self.coefficients[0]) if self.is_binary else self.params[:, 0]

    @property
    def coef(self) -> Vector:
        return self.params[..., self.params.shape[-1] - self.schema.n_columns :]

    @property
    def is_binary(self) -> bool:
        return not self.family.logits_shape

    @property
    def converged(self) -> bool:
        return self.status is Status.CONVERGED

    @property
    def classes(self) -> NDArray[Any]:
        """The labels, in the order of `predict_proba`'s columns."""
        return self.labels.classes

    @property
    def positive(self) -> Level:
        """The class whose log-odds the model gives; None with more than two."""
        return self.labels.positive

    def against(self, baseline: Level) -> "Fit":
        """The same model, with another of more than two classes as the baseline."""
        if self.params.ndim == 1 or self.is_penalised:
            raise ValueError(
                "only an unpenalised multinomial fit of more than two classes has a baseline to "
                "change"
            )
        labels = make_labels(self.classes, None, baseline)
        params = self.params - self.params[labels.baseline_index]
        return replace(self, params=params, schema=self.schema._replace(labels=labels))

    def compute_block_logits(self, block: Block) -> Vector:
        """Return the logits, with the rows along the last axis."""
        return compute_linear_predictor(block, self.coefficients)

    def _predict(
        self, X: Container, offset: Container, predict: Predict, fill_value: float | None = np.nan
    ) -> Array:
        if is_device_input(X, offset):
            self.schema.require_compatible(X.shape, offset is not None)
            if (on_device := predict_on_device(X, offset, self.coefficients, predict)) is not None:
                return on_device

        def predict_batch(
            X: Container, _y: object, _weights: object, offset: Container
        ) -> NDArray[Any]:
            table = self.schema.build_table(self.schema.gather_rows(X, None, None, offset))
            predictions = predict_table(table, self.coefficients, predict)
            if table.dropped is None:
                return predictions
            return _insert_dropped_rows(predictions, table.dropped, fill_value)

        if not isinstance(X, Stream):
            return predict_batch(X, None, None, offset)
        return np.concatenate(list(open_stream(X, None, None, offset).map_batches(predict_batch)))

    def decision_function(self, X: Container, *, offset: ArrayLike | None = None) -> Vector:
        """The log-odds of the positive class; or with more than two, a column of logits each.

        For an ordinal or a conditional fit it is x·coef plus the offset.
        """
        if self.family.shares_slopes:
            return self._predict(X, offset, Partial(remove_threshold, self.params[0]))
        return self._predict(X, offset, Partial(get_logits))

    def predict_proba(
        self, X: Container, *, offset: ArrayLike | None = None, groups: Container = None
    ) -> Vector:
        """Probabilities of shape (rows, classes), with columns in the order of `classes`.

        A conditional fit gives each row's probability of being its group's case, given that the
        group has one case. `groups` is by default the column that the fit named.
        """
        self.require_logistic("predict_proba")
        if self.family.has_groups or groups is not None:
            logits, codes = self._read_grouped_logits(X, offset, groups)
            probabilities = compute_group_probabilities(logits, codes)
            return probabilities[:, :: 1 if self.labels.positive_index else -1]
        is_flipped = Static(self.labels.positive_index == 0)
        return self._predict(X, offset, Partial(predict_probabilities, self.family, is_flipped))

    def predict(
        self,
        X: Container,
        cutoff: float = 0.5,
        *,
        offset: ArrayLike | None = None,
        groups: Container = None,
    ) -> NDArray[Any]:
        """Labels as they were given. A probability at the cut-off counts as positive.

        With more than two classes there is no cut-off: it is the first most probable class. For a
        conditional fit, the first most probable row of each group is positive.
        """
        cutoff = self.validate_cutoff(cutoff)
        self.require_logistic("predict")
        labels = self.labels.decode(np.arange(len(self.classes)))
        if self.family.has_groups or groups is not None:
            logits, codes = self._read_grouped_logits(X, offset, groups)
            labels, is_dropped = labels.take(find_group_maxima(logits, codes)), np.isnan(logits)
            return np.where(is_dropped, np.array(None), labels) if is_dropped.any() else labels
        predict = Partial(predict_targets, self.family, Static(cutoff))
        if labels.dtype.kind not in "biuf" and is_device_input(X, offset):
            # A device holds no text, so the host decodes the targets. A dropped row's is last.
            indices = Partial(predict_labels, np.arange(len(labels)), predict)
            targets = as_array("X", self._predict(X, offset, indices, len(labels)))
            return (
                np.append(labels, np.array(None)) if self.schema.drops_missing else labels
            ).take(targets)
        return self._predict(X, offset, Partial(predict_labels, labels, predict), None)

    def _read_grouped_logits(
        self, X: Container, offset: Container, groups: Container
    ) -> tuple[Vector, Indices]:
        if not self.family.has_groups:
            raise ValueError('groups= is for a fit with family="conditional"')
        groups = dict(self.schema.named).get("groups") if groups is None else groups
        if groups is None or isinstance(X, Stream):
            raise ValueError(
                "A conditional fit predicts within groups, so it needs X in memory and groups=. "
                "decision_function(X) gives log odds ratios without them."
            )
        require_aligned(X=X, groups=groups)
        logits = as_array("X", self.decision_function(X, offset=offset))
        return read_grouped_logits(logits, groups, X, self.schema.drops_missing)

    def save(self, path: str | PathLike[str]) -> None:
        """Write the model as JSON, for `jaxlogreg.load`. The trace and the weights are left out."""
        write_document(MODEL_FORMAT, serialize_record(self), path)

    def validate_cutoff(self, cutoff: float) -> float:
        if (cutoff := as_number("cutoff", cutoff, at_most=1)) != 0.5:
            self.require_binary("A cut-off")
        return cutoff

    def require_binary(self, what: str) -> None:
        self.require_probabilities(what)
        if self.family.shares_slopes:
            raise ValueError(f'{what} is for a binomial fit, and this one has family="ordinal"')
        if not self.is_binary:
            raise ValueError(f"{what} is for two classes, and this model has {len(self.classes)}")

    def require_probabilities(self, what: str) -> None:
        if self.family.has_groups:
            raise ValueError(
                f'{what} needs each row\'s probability, and family="conditional" does not estimate '
                "the groups' intercepts. Use summary or contrast for odds ratios, or "
                "predict_proba for probabilities within groups."
            )

    def require_logistic(self, what: str) -> None:
        if self.loss is not None:
            raise ValueError(
                f"{what} holds for the logistic loss only, and this model was fitted with loss=. "
                "Apply your own link function to decision_function(X)."
            )

    def require_likelihood(self, what: str) -> None:
        """Refuse a fit whose cost is not the likelihood of the rows as they are given."""
        if self.model.label_smoothing:
            raise ValueError(f"{what} has no meaning for a fit with label_smoothing")
        if self.schema.class_factors is not None:
            raise ValueError(
                f"{what} is not available with class_weight. If the classes were sampled at "
                'different rates, pass each row\'s factor in weights=, with weights_are="sampling".'
            )

    def __repr__(self) -> str:
        suffix = f"cost={self.cost:.8g}, status={self.status}, n_iter={self.n_iter})"
        if self.family.name is not None:
            return f"Fit(family={self.family.name!r}, params={_format_array(self.params)}, {suffix}"
        if not self.is_binary:
            return (
                f"Fit(classes={_format_array(self.classes)}, columns={self.coef.shape[1]}, {suffix}"
            )
        return (
            f"Fit(intercept={self.intercept:.6g}, coef={_format_array(self.coef)}, "
            f"positive={self.positive!r}, {suffix}"
        )


def _insert_dropped_rows(
    predictions: NDArray[Any], dropped: Indices, fill_value: float | None
) -> NDArray[Any]:
    """Return a prediction for every input row, with `fill_value` for those that were dropped."""
    predictions = predictions.astype(object) if fill_value is None else predictions
    return np.insert(predictions, dropped - np.arange(len(dropped)), np.array(fill_value), axis=0)


def _format_array(values: NDArray[Any]) -> str:
    return np.array2string(values, precision=5, threshold=8, separator=", ")
