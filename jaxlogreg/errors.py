"""The warnings and errors that are particular to fitting."""

import contextlib
import math
import os
import sys
import warnings
from types import FrameType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from jaxlogreg.backends.arrays import Indices

# A context manager that decorates a function of the library adds a frame in contextlib.
_INTERNAL_FILE_PREFIXES = (
    os.path.dirname(__file__) + os.sep,
    os.path.splitext(contextlib.__file__)[0],
)


class ConvergenceWarning(UserWarning):
    """A fit ended without a certificate that its cost is within `tol` of the minimum."""


class CollinearityWarning(UserWarning):
    """A column is a linear combination of the intercept and the columns before it."""


class ResamplingWarning(UserWarning):
    """Some bootstrap resamples have no finite optimum, and are excluded."""


class TuningWarning(UserWarning):
    """The best value is at an end of the grid, so the optimum may be outside it."""


class SeparationError(ValueError):
    """Some columns separate the classes, so the cost has no finite minimiser.

    `kind` is "complete" or "quasi-complete", `columns` has their names, and `rows` the indices of
    the rows that they predict perfectly.
    """

    def __init__(
        self, kind: str, columns: list[str], rows: "Indices", classes: list[object]
    ) -> None:
        super().__init__(kind, columns, rows, classes)
        self.kind, self.columns, self.rows, self._classes = kind, columns, rows, classes

    @property
    def is_binary(self) -> bool:
        return len(self._classes) == 2

    @property
    def description(self) -> str:
        rows = "every row" if self.kind == "complete" else f"{len(self.rows):,} of the rows"
        return (
            f"The data has {self.kind} separation: {format_column_list(self.columns)} can predict "
            f"{rows} perfectly, so the best coefficients are infinite."
        )

    def __str__(self) -> str:
        firth = " fit with firth=True," if self.is_binary else ""
        rows = "" if self.kind == "complete" else " drop the rows at this error's .rows,"
        advice = f"{self.description} Penalise them by l2,{firth}{rows} or remove the cause from X."
        are_counts = all(
            type(label) is not bool and isinstance(label, int | float) and label >= 0
            for label in self._classes
        )
        return f"{advice} {COUNTS_ADVICE}" if are_counts and not self.is_binary else advice


COUNTS_ADVICE = (
    "If y counts successes, pass proportions: fit(X, successes / trials, weights=trials)."
)


class StreamError(ValueError):
    """A batch of a stream is invalid, or producing it raised `cause`. `batch` counts from 0."""

    def __init__(self, batch: int, first_row: int, cause: Exception) -> None:
        super().__init__(batch, first_row, cause)
        self.batch, self.first_row, self.cause = batch, first_row, cause

    def __str__(self) -> str:
        kind = "" if isinstance(self.cause, ValueError) else f"{type(self.cause).__name__}: "
        return f"In batch {self.batch}, which starts at row {self.first_row}: {kind}{self.cause}"


class UndeclaredWeightsError(ValueError):
    """Integer weights may be counts or sampling weights, and the result depends on which."""

    def __str__(self) -> str:
        return self.format_advice('fit with weights_are="{}"')

    def format_advice(self, option: str) -> str:
        return (
            f"{self.args[0]} depends on the type of the weights, and integers could be counts or "
            f"sampling weights. If a weight of 3 is three observations, "
            f"{option.format('counts')}. If they are survey weights, {option.format('sampling')}."
        )


class LevelsError(ValueError):
    """A text column does not look like a set of categories."""

    def __init__(self, column: str, description: str) -> None:
        super().__init__(column, description)
        self.column, self.description = column, description

    def __str__(self) -> str:
        return (
            f"column {self.column} {self.description}. Correct its values or remove it; or if they "
            "are categories, convert it to a categorical dtype."
        )


def format_names(names: list[str], max_count: int = 20) -> str:
    return ", ".join(names[:max_count]) + f" and {len(names) - max_count:,} more" * (
        len(names) > max_count
    )


def format_column_list(names: list[str], max_count: int = 12) -> str:
    return f"column{'s' * (len(names) != 1)} {format_names(names, max_count)}"


def make_nonfinite_error(name: str, value: float, row: int, column: object = None) -> ValueError:
    location = f"row {row}" if column is None else f"row {row}, column {column}"
    return ValueError(f"{name} has {'NaN' if math.isnan(value) else 'infinity'} at {location}")


def make_missing_values_error(counts: dict[str, int]) -> ValueError:
    descriptions = [f"{name} ({count:,})" for name, count in counts.items() if count]
    return ValueError(
        f"X has missing values in {format_column_list(descriptions)}. Impute them, or fit with "
        'missing="drop".'
    )


def warn(message: str, category: type[Warning]) -> None:
    """Issue a warning that is attributed to the line that called the library."""
    warnings.warn(message, category, skip_file_prefixes=_INTERNAL_FILE_PREFIXES)


def find_caller_frame() -> FrameType:
    """Return the nearest frame outside the library."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_INTERNAL_FILE_PREFIXES):
        frame = frame.f_back
    return frame
