"""Estimates with standard errors, and the tests and intervals that follow from them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaxlogreg.backends.arrays import Mask, Vector
from jaxlogreg.formatting import Grid, Report, as_frame, format_number, format_p_value
from jaxlogreg.inputs.columns import Level, format_level
from jaxlogreg.stats.distributions import compute_critical_value, compute_two_sided_p_values
from jaxlogreg.stats.likelihood import make_penalty_error

if TYPE_CHECKING:
    import pandas

# A column of a result table: labels of any type, or numbers.
type Column = NDArray[Level]


class Errors(NamedTuple):
    std_errors: Vector
    # Of the flattened estimates. None if there is an estimate for each row of a table.
    cov: Vector | None
    df: float


class Layout(NamedTuple):
    """The labels and text around an array of estimates."""

    heading: str
    # Columns that identify the entries along the last axis.
    labels: Mapping[str, Sequence[Level] | Column]
    # The labels along the first axis, if there are two axes.
    classes: Column
    notes: Sequence[str] = ()
    # The entries that have a row in the table, if not all.
    is_listed: Mask | None = None


@dataclass(frozen=True, eq=False, repr=False)
class Estimates(Report):
    """With more than two classes, arrays have a row for each.

    An entry that was not estimated, or is not estimable, has NaN for its error, test and interval.
    """

    estimates: Vector
    # None for a penalised fit.
    _errors: Errors | None
    _layout: Layout

    _estimate_heading: ClassVar = "estimate"

    def _require_errors(self) -> Errors:
        if self._errors is None:
            raise make_penalty_error("Standard errors, intervals and p-values")
        return self._errors

    @property
    def classes(self) -> Column:
        return self._layout.classes

    @property
    def notes(self) -> list[str]:
        """The remarks that are printed under the table, such as why an estimate is NaN."""
        return list(self._layout.notes)

    @property
    def std_errors(self) -> Vector:
        return self._require_errors().std_errors

    @property
    def cov(self) -> Vector:
        """The covariance matrix of the flattened estimates."""
        if (cov := self._require_errors().cov) is None:
            raise ValueError("predictions keep no covariance between rows; margins do")
        return cov

    @property
    def df(self) -> float:
        """Of the t distribution for p-values and intervals; infinite without clusters or strata."""
        return self._require_errors().df

    @cached_property
    def z(self) -> Vector:
        with np.errstate(all="ignore"):
            return self.estimates / self.std_errors

    @cached_property
    def p_values(self) -> Vector:
        return compute_two_sided_p_values(self.z, self.df)

    def conf_int(self, level: float = 0.95) -> Vector:
        """Return the intervals, with (lower, upper) along the last axis."""
        half_widths = compute_critical_value(level, self.df) * self.std_errors
        return np.stack([self.estimates - half_widths, self.estimates + half_widths], axis=-1)

    def _get_numbers(self, level: float) -> dict[str, Vector]:
        if self._errors is None:
            return {"estimate": self.estimates}
        intervals = self.conf_int(level)
        return {
            "estimate": self.estimates,
            "std_error": self.std_errors,
            "statistic": self.z,
            "p_value": self.p_values,
            "conf_low": intervals[..., 0],
            "conf_high": intervals[..., 1],
        }

    def to_columns(self, level: float = 0.95) -> dict[str, Column]:
        is_listed, numbers = self._layout.is_listed, self._get_numbers(level)
        indices = np.nonzero(
            np.ones(self.estimates.shape, bool) if is_listed is None else is_listed
        )
        columns = {"class": self.classes[indices[0]]} if len(indices) == 2 else {}
        for name, labels in self._layout.labels.items():
            # A user's variable may have the name of a result column.
            unique_name = f"{name}_" if name in columns or name in numbers else name
            columns[unique_name] = _to_label_array(labels)[indices[-1]]
        return columns | {name: values[indices] for name, values in numbers.items()}

    def to_frame(self, level: float = 0.95) -> "pandas.DataFrame":
        return as_frame(self.to_columns(level))

    def _format_cells(self, columns: dict[str, Column]) -> dict[str, list[str]]:
        """Return the printed numbers, by heading."""
        letter = "z" if self.df == np.inf else "t"
        return {
            self._estimate_heading: format_numbers(columns["estimate"], ".6g"),
            "std err": format_numbers(columns["std_error"], ".5g"),
            letter: format_numbers(columns["statistic"], ".2f"),
            f"P>|{letter}|": list(map(format_p_value, columns["p_value"])),
            "[2.5%": format_numbers(columns["conf_low"], ".5g"),
            "97.5%]": format_numbers(columns["conf_high"], ".5g"),
        }

    def _build_grid(self, columns: dict[str, Column]) -> Grid:
        names = list(columns)[: list(columns).index("estimate")]
        labels = ([name, *map(_format_label, columns[name].tolist())] for name in names)
        numbers = ([name, *cells] for name, cells in self._format_cells(columns).items())
        return Grid(list(zip(*labels, *numbers, strict=True)), len(names))

    def _sections(self) -> list[str | Grid]:
        return [self._layout.heading, self._build_grid(self.to_columns()), "\n".join(self.notes)]


@dataclass(frozen=True, eq=False, repr=False)
class LogOdds(Estimates):
    """Coefficients, or a linear combination of them."""

    @property
    def odds_ratios(self) -> Vector:
        return _exponentiate(self.estimates)

    def odds_ratio_conf_int(self, level: float = 0.95) -> Vector:
        return _exponentiate(self.conf_int(level))

    def _get_numbers(self, level: float) -> dict[str, Vector]:
        numbers = super()._get_numbers(level) | {"odds_ratio": self.odds_ratios}
        if self._errors is not None:
            numbers["odds_ratio_low"] = _exponentiate(numbers["conf_low"])
            numbers["odds_ratio_high"] = _exponentiate(numbers["conf_high"])
        return numbers

    def _format_cells(self, columns: dict[str, Column]) -> dict[str, list[str]]:
        odds = {"odds ratio": format_numbers(columns["odds_ratio"], ".5g")}
        if self._errors is None:
            return {self._estimate_heading: format_numbers(columns["estimate"], ".6g")} | odds
        limits = {"conf_low": columns["odds_ratio_low"], "conf_high": columns["odds_ratio_high"]}
        *tests, lower, upper = super()._format_cells(columns | limits).items()
        return dict([*tests, *odds.items(), lower, upper])


def format_numbers(values: Vector, format_spec: str) -> list[str]:
    return [format_number(value, format_spec) for value in values.tolist()]


def _to_label_array(labels: Sequence[Level] | Column) -> Column:
    is_text = isinstance(labels, list) and any(isinstance(label, str) for label in labels)
    return np.asarray(labels, object if is_text else None)


def _format_label(label: Level) -> str:
    return format_level(float(f"{label:.8g}") if isinstance(label, float) else label)


def _exponentiate(values: Vector) -> Vector:
    with np.errstate(over="ignore"):
        return np.exp(values)
