"""Which of a fit's parameters, and functions of them, the data determines."""

from functools import cached_property
from typing import cast

import numpy as np

from jaxlogreg.backends.arrays import Indices, Mask, Vector
from jaxlogreg.diagnosis.estimability import NullSpace, find_null_space
from jaxlogreg.errors import format_names
from jaxlogreg.matrices.base import Design, HostDesign
from jaxlogreg.stats.likelihood import Likelihood, make_unit_rows
from jaxlogreg.stats.parameters import (
    get_free_mask,
    get_parameter_columns,
    get_reference_mask,
    to_column_gradients,
)


class Estimability:
    """Everything is estimable unless a column is aliased, and then nothing here reads the data."""

    def __init__(self, likelihood: Likelihood) -> None:
        self._fit, self._source = likelihood.fit, likelihood.source

    @cached_property
    def _null_space(self) -> NullSpace | None:
        model = self._fit.model
        return find_null_space(self._source, model) if model.aliased else None

    @cached_property
    def parameter_mask(self) -> Mask:
        """In the shape of `params`. Those that are 0 by convention count as estimable."""
        if self._null_space is None:
            return np.ones(self._fit.params.shape, bool)
        is_estimable = self._null_space.estimable_mask[get_parameter_columns(self._fit)]
        return np.asarray(is_estimable | get_reference_mask(self._fit))

    def check_gradients(self, gradients: Vector) -> Mask:
        """Return which functions are estimable, from their gradients in the flat parameters."""
        if self._null_space is None:
            return np.ones(gradients.shape[:-1], bool)
        return self._null_space.is_estimable(to_column_gradients(self._fit, gradients))

    def check_rows(self, X: Design) -> Mask:
        """Return which rows of X have estimable logits."""
        if self._null_space is None:
            return np.ones(X.shape[0], bool)
        return self._null_space.find_estimable_rows(cast(HostDesign, X))

    def find_testable_gradients(self, indices: Indices) -> Vector:
        """Return a basis of the estimable combinations of the parameters at flat `indices`.

        That all those parameters are 0 is testable exactly as far as these combinations are 0.
        """
        fit = self._fit
        indices = indices[~get_reference_mask(fit).ravel()[indices]]
        estimated = indices[get_free_mask(fit).ravel()[indices]]
        if self.parameter_mask.ravel()[estimated].all():
            return make_unit_rows(estimated, fit.params.size)
        gradients = make_unit_rows(indices, fit.params.size)
        null_space = find_null_space(self._source, fit.model, len(indices) + 2)
        combinations = null_space.find_estimable_combinations(to_column_gradients(fit, gradients))
        return combinations @ gradients

    def describe_aliased(self) -> list[str]:
        aliased = self._fit.aliased
        return [f"Dropped as collinear: {format_names(aliased)}."] if aliased else []

    def describe_inestimable(self, is_estimable: Mask) -> list[str]:
        """Return a note on the entries of a result that are NaN for not being estimable."""
        if not (count := np.count_nonzero(~is_estimable)):
            return []
        return [
            f"Not estimable: {count:,} of {is_estimable.size:,}, which are NaN. The data does not "
            "determine them, since they depend on which collinear columns were dropped "
            f"({format_names(self._fit.aliased, 6)}), as for an empty cell of an interaction."
        ]
