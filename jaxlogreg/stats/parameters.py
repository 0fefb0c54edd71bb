"""The layout of a fit's parameters, for any family.

Statistics see a model as a coefficient matrix of shape (logits, columns + 1), whose product with
[1, X] gives each row's logits. That matrix is a linear function of the flattened `fit.params`.
"""

import numpy as np

from jaxlogreg.api.result import Fit
from jaxlogreg.backends.arrays import Indices, Mask, Vector


def get_coefficient_matrix(fit: Fit) -> Vector:
    return np.atleast_2d(fit.coefficients)


def to_parameter_gradients(fit: Fit, gradients: Vector) -> Vector:
    """Convert gradients in the coefficient matrix (the last two axes) to the flat parameters."""
    leading = gradients.shape[:-2]
    gradients = gradients.reshape(*leading, *fit.coefficients.shape)
    return np.asarray(fit.family.backpropagate_public(gradients)).reshape(*leading, fit.params.size)


def to_column_gradients(fit: Fit, gradients: Vector) -> Vector:
    """Return gradients in the coefficient matrix that `to_parameter_gradients` maps to these.

    Logits that share their slopes get one row.
    """
    leading = gradients.shape[:-1]
    by_logit = fit.family.spread_public_gradients(gradients.reshape(*leading, *fit.params.shape))
    spread = np.asarray(by_logit).reshape(*leading, *get_coefficient_matrix(fit).shape)
    return spread.sum(-2, keepdims=True) if fit.family.shares_slopes else spread


def get_parameter_columns(fit: Fit) -> Indices:
    """Return, in the shape of `params`, the index in [1, X] of the column that each multiplies."""
    return fit.family.get_public_columns(len(fit.column_names))


def get_column_mask(fit: Fit, columns: Indices) -> Mask:
    """Return which entries of `params` multiply these columns of [1, X]."""
    is_selected = np.zeros(len(fit.column_names), bool)
    is_selected[columns] = True
    return is_selected[get_parameter_columns(fit)]


def get_parameter_classes(fit: Fit) -> Indices | None:
    """Return, in the shape of `params`, each one's class index; or None if classes share them."""
    if fit.params.ndim == 1:
        return None
    return np.broadcast_to(np.arange(len(fit.classes))[:, None], fit.params.shape)


def get_reference_mask(fit: Fit) -> Mask:
    """Return which entries of `params` are 0 by convention: an absent intercept, a baseline."""
    is_reference = (get_parameter_columns(fit) == 0) & (not fit.has_intercept)
    if (classes := get_parameter_classes(fit)) is not None and not fit.is_penalised:
        is_reference |= classes == fit.labels.baseline_index
    return np.asarray(is_reference)


def get_free_mask(fit: Fit) -> Mask:
    """Return which entries of `params` were estimated."""
    is_fixed = get_reference_mask(fit)
    if fit.model.aliased:
        is_fixed |= get_column_mask(fit, 1 + np.array(fit.model.aliased))
    return ~is_fixed


def get_reported_classes(fit: Fit) -> range:
    """Return the encoded classes whose probabilities are reported: of two, the positive one."""
    return range(1, 2) if fit.is_binary else range(len(fit.classes))


def get_class_shape(fit: Fit) -> tuple[int, ...]:
    """Return the leading axes of a result that has a value for each reported class."""
    return () if fit.is_binary else (len(fit.classes),)


def describe_probability(fit: Fit) -> str:
    return f"P(y = {fit.positive!r})" if fit.is_binary else "each class's probability"


def describe_model(fit: Fit) -> str:
    if fit.family.shares_slopes:
        return f"Ordinal logistic regression for {' < '.join(map(repr, fit.classes.tolist()))}"
    if fit.family.has_groups:
        return f"Conditional logistic regression for y = {fit.positive!r}"
    if fit.is_binary:
        method = "Firth's logistic regression" if fit.firth else "Logistic regression"
        return f"{method} for y = {fit.positive!r}"
    baseline = fit.classes.tolist()[fit.labels.baseline_index]
    return "Multinomial logistic regression" + f" against y = {baseline!r}" * (not fit.is_penalised)
