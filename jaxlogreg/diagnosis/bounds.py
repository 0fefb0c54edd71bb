"""Bounds on coefficients that the data does not determine."""

import numpy as np

from jaxlogreg.data.base import Source
from jaxlogreg.diagnosis.estimability import find_inestimable_indices
from jaxlogreg.errors import format_column_list
from jaxlogreg.inputs.schema import Schema
from jaxlogreg.optimization.options import Model


class BoundedCollinearityError(ValueError):
    """Dropping a collinear column would change which models the bounds allow."""


def require_identified_bounds(model: Model, schema: Schema) -> None:
    """Raise if a column has bounds, and only a convention fixes its coefficients' common shift."""
    if not model.has_bounds or not model.family.get_redundant_mask(2).any():
        return
    if len(indices := model.find_bounded_free_columns()):
        columns = format_column_list([schema.names[1 + index] for index in indices])
        raise ValueError(
            f"With more than two classes and no penalty on {columns}, a bound could apply to each "
            "class's coefficient, which any common shift would satisfy, or to its difference from "
            "the baseline's. Set l2 or l1 above 0, which bounds each class's own coefficient."
        )


def require_droppable_columns(source: Source, model: Model, schema: Schema) -> None:
    """Raise unless the columns that remain can stand in for `model.aliased` at any value."""
    if model.lower_bounds is None or model.upper_bounds is None:
        return
    aliased = np.array(model.aliased)
    dependent = np.setdiff1d(find_inestimable_indices(source, model) - 1, aliased)
    is_zero_excluded = (model.lower_bounds[aliased] > 0) | (model.upper_bounds[aliased] < 0)
    if is_zero_excluded.any() or np.isin(dependent, model.find_bounded_free_columns()).any():
        names = [schema.names[1 + index] for index in np.union1d(aliased, dependent) if index >= 0]
        raise BoundedCollinearityError(
            f"X is collinear in {format_column_list(names)}, and dropping a column would change "
            "what lower_bounds and upper_bounds allow. Remove a column, or set l2 above 0."
        )
