"""`init=` as an earlier fit, whose classes and columns may differ from the new one's."""

import numpy as np

from jaxlogreg.api.record import FitRecord
from jaxlogreg.backends.arrays import Indices, Vector
from jaxlogreg.inputs.schema import Schema
from jaxlogreg.models.families.base import Family


def match_params(earlier: FitRecord, schema: Schema, family: Family, intercept: bool) -> Vector:
    """Return its coefficients, matched by the names of the classes and of a table's columns.

    A new column starts at 0, and a new class at the mean of the earlier classes.
    """
    old_schema, old_family, params = earlier.schema, earlier.model.family, earlier.params
    if type(old_family) is not type(family):
        raise ValueError(
            f"init is a {type(old_family).__name__.lower()} fit, and this one is "
            f"{type(family).__name__.lower()}"
        )
    old_labels, labels = old_schema.labels, schema.labels
    class_indices = _find_indices(labels.classes.tolist(), old_labels.classes.tolist())
    is_by_class = params.ndim == 2
    if not ((class_indices >= 0).any() if is_by_class else (class_indices >= 0).all()):
        raise ValueError(
            f"init has the classes {old_labels.classes[:10].tolist()}, and y has "
            f"{labels.classes[:10].tolist()}"
        )
    if family.shares_slopes and labels.classes.tolist() != old_labels.classes.tolist():
        raise ValueError("init has other thresholds: its ordered classes are not those of y")
    if is_by_class:
        params = np.vstack([params, params.mean(0)])[class_indices]
    elif old_labels.positive != labels.positive:
        params = -params
    # Parameters before the columns' belong to no column: the intercept, or thresholds.
    split = params.shape[-1] - old_schema.n_columns
    padded = np.concatenate([params[..., split:], np.zeros_like(params[..., :1])], -1)
    slopes = padded[..., _match_columns(old_schema, schema)]
    return np.concatenate([params[..., :split] * intercept, slopes], -1)


def _match_columns(old: Schema, new: Schema) -> Indices:
    if old.encoding is not None and new.encoding is not None:
        indices = _find_indices(new.encoding.names, old.encoding.names)
        if len(indices) and indices.max() < 0 < old.n_columns:
            raise ValueError(f"init has none of the columns {new.encoding.names[:10]}")
        return indices
    if old.n_columns != new.n_columns:
        raise ValueError(f"init was fitted on {old.n_columns} columns, and X has {new.n_columns}")
    return np.arange(new.n_columns)


def _find_indices[T](items: list[T], known_items: list[T]) -> Indices:
    """Return each item's index in `known_items`, or -1."""
    index_of = {item: index for index, item in enumerate(known_items)}
    return np.array([index_of.get(item, -1) for item in items], np.intp)
