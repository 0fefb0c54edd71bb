"""The delta method.

A class's log-probability is minus the loss of a row of that class, so the autodiff kernel that the
fit compiled gives its derivatives in each row's logits. The design carries them to the
coefficients, as it does for the cost's gradient. Logits have shape (logits, rows), even where a
row has only one.
"""

import numpy as np

from jaxlogreg.api.result import Fit
from jaxlogreg.backends.arrays import Array, Mask, Vector
from jaxlogreg.data.base import Block
from jaxlogreg.matrices.base import Design
from jaxlogreg.models.families.base import Derivatives
from jaxlogreg.stats.estimates import Errors
from jaxlogreg.stats.information import Covariance
from jaxlogreg.stats.parameters import get_reported_classes


def compute_errors(covariance: Covariance, jacobian: Vector, is_estimable: Mask) -> Errors:
    """`jacobian` has each quantity's gradient in the flat parameters along its last axis.

    A quantity that is constant or not estimable gets NaN.
    """
    rows = covariance.whiten(jacobian.reshape(-1, jacobian.shape[-1]))
    has_error = rows.any(axis=1) & is_estimable.ravel()
    matrix = np.full((len(rows), len(rows)), np.nan)
    if has_error.any():
        matrix[np.ix_(has_error, has_error)] = covariance.compute_matrix(rows[has_error])
    return Errors(np.sqrt(matrix.diagonal()).reshape(jacobian.shape[:-1]), matrix, covariance.df)


def apply_delta_method(
    covariance: Covariance, values: Vector, jacobian: Vector
) -> tuple[Vector, Errors, list[str]]:
    """Return `values` with NaN for those that are not estimable, their errors, and notes."""
    estimability = covariance.estimability
    is_estimable = estimability.check_gradients(jacobian)
    return (
        np.where(is_estimable, values, np.nan),
        compute_errors(covariance, jacobian, is_estimable),
        estimability.describe_inestimable(is_estimable) or estimability.describe_aliased(),
    )


def _differentiate_class_loss(
    fit: Fit, logits: Vector, class_index: int, tangents: Array | None = None
) -> Derivatives:
    """Return the loss and its derivatives as if every row were of this class."""
    shape = *fit.family.logits_shape, logits.shape[-1]
    if tangents is not None:
        tangents = np.broadcast_to(tangents, logits.shape).reshape(shape)
    block = Block(None, np.broadcast_to(float(class_index), shape[-1]))  # type: ignore[arg-type]
    losses, first, second = fit.family.compute_derivatives(logits.reshape(shape), block, tangents)
    return Derivatives(losses, first.reshape(logits.shape), second.reshape(logits.shape))


def compute_probabilities(
    fit: Fit, logits: Vector, weights: Array | float
) -> tuple[Vector, Vector]:
    """Return weighted probabilities (classes, rows) and their gradients (classes, logits, rows).

    The rows may have several axes, against which `weights` broadcasts.
    """
    classes = get_reported_classes(fit)
    values = np.empty((len(classes), *logits.shape[1:]))
    gradients, flat = np.empty((len(classes), *logits.shape)), logits.reshape(len(logits), -1)
    for index, class_index in enumerate(classes):
        losses, first, _ = _differentiate_class_loss(fit, flat, class_index)
        np.multiply(np.exp(-losses).reshape(logits.shape[1:]), weights, values[index])
        np.multiply(first.reshape(logits.shape), -values[index], gradients[index])
    return values, gradients


def compute_probability_derivatives(
    fit: Fit, logits: Vector, weights: Array | float, tangents: Array
) -> tuple[Vector, Vector]:
    """Return the gradients of `compute_probabilities`, and their derivatives along `tangents`."""
    classes = get_reported_classes(fit)
    gradients, products = np.empty((2, len(classes), *logits.shape))
    for index, class_index in enumerate(classes):
        losses, first, second = _differentiate_class_loss(fit, logits, class_index, tangents)
        values = np.exp(-losses) * weights
        gradients[index] = -values * first
        products[index] = values * (first * (first * tangents).sum(0) - second)
    return gradients, products


def compute_log_odds(fit: Fit, logits: Vector) -> tuple[Vector, Vector]:
    """Return the log-odds of each class against all the others, and their gradients."""
    by_class = [_differentiate_class_loss(fit, logits, index) for index in range(len(fit.classes))]
    losses = np.array([derivatives.losses for derivatives in by_class])
    first = np.array([derivatives.slopes for derivatives in by_class])
    classes = get_reported_classes(fit)
    values = np.empty((len(classes), logits.shape[-1]))
    gradients = np.empty((len(classes), *logits.shape))
    for index, class_index in enumerate(classes):
        other_losses = np.delete(losses, class_index, 0)
        complement_loss = -np.logaddexp.reduce(-other_losses)
        proportions = np.exp(complement_loss - other_losses)[:, None]
        values[index] = complement_loss - losses[class_index]
        gradients[index] = (proportions * np.delete(first, class_index, 0)).sum(0)
        gradients[index] -= first[class_index]
    return values, gradients


def backpropagate_logits(X: Design, gradients: Vector) -> Vector:
    """Apply the chain rule from the logits to the coefficients of [1, X]."""
    return np.concatenate([gradients.sum(-1, keepdims=True), X.rmatvec(gradients)], axis=-1)
