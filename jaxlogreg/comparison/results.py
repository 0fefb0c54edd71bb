"""The result of a race."""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from jaxlogreg.api.model_file import FilePath
from jaxlogreg.api.result import Fit
from jaxlogreg.backends.arrays import Vector
from jaxlogreg.comparison.race_file import save_race
from jaxlogreg.comparison.record import RUN_STATS_KEYS, Curves, RaceRecord, SolverResult, Trial
from jaxlogreg.formatting import Grid, Report, format_number, format_seconds
from jaxlogreg.optimization.status import Status
from jaxlogreg.solvers.sweep import SweepValue

# A grid's options become columns of `rows` and `curves`, so they cannot have these names.
RESERVED_COLUMNS = frozenset(
    ("solver", "value", "seed", "converged", "status", "iteration", "iterations", "precondition")
).union(("cost", "gap", "grad_norm", "validation_loss", "validation_accuracy"), RUN_STATS_KEYS)
_UNEQUAL_READS_NOTE = (
    "The merged races read the rows differently: one on a single core, since it had a compiled "
    "solver. Compare their solvers by passes, not by time."
)

# Text, numbers, and swept values, which may be of any type.
type Row = dict[str, SweepValue]


def format_value(value: SweepValue) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{name}={format_value(option)}" for name, option in value.items())
    return format_number(value, ".3g") if isinstance(value, float) else str(value)


@dataclass(frozen=True, eq=False, repr=False)
class Comparison(RaceRecord, Report):
    """`runs` maps each label to its `Fit`, with a trace. `optimum` is NaN if none was found.

    Of an entry's several runs, `runs` and the table have the best value's median seed.
    """

    @property
    def runs(self) -> dict[str, Fit]:
        fits = ((label, result.fit) for label, result in self.solver_results.items())
        return {label: fit for label, fit in fits if fit is not None}

    @property
    def best_values(self) -> dict[str, SweepValue]:
        """Of the entries that are sweeps. A grid's is a dict of its options."""
        results = self.solver_results.items()
        return {label: result.best.value for label, result in results if result.is_sweep}

    @property
    def has_optimum(self) -> bool:
        return not math.isnan(self.optimum)

    @property
    def heading(self) -> str:
        columns = "centred and scaled" if self.precondition else "as given"
        return f"Columns {columns} (precondition={self.precondition})"

    def gap(self, cost: Vector | float) -> Vector:
        """Return (J − J*) / J*, for a cost or an array of them."""
        with np.errstate(over="ignore"):
            return np.maximum(cost - self.optimum, 0) / abs(self.optimum)

    def get_curves(self, trial: Trial) -> Curves:
        """Return the numeric columns of `curves` for one run."""
        leading = {name: trial.curves[name] for name in ("iteration", "passes", "seconds", "cost")}
        return leading | {"gap": self.gap(trial.curves["cost"])} | trial.curves

    def rows(self) -> list[Row]:
        """Return a dict for each entry, for `pandas.DataFrame` or `polars.DataFrame`.

        NaN means never, or not applicable. A race with a sweep adds its `value` or the options of
        its grid, one with several seeds the median `seed`, and one with `validation` its scores.
        """
        return [self._make_row(label, result) for label, result in self.solver_results.items()]

    def curves(self) -> list[Row]:
        """Return a dict for each point of every value and seed. Iteration 0 is the common start.

        `value` is NaN outside a sweep of one list, and `seed` is 0 for a deterministic solver.
        """
        points = []
        for label, result in self.solver_results.items():
            for trial in result.trials:
                keys = {
                    "solver": label,
                    **self._get_option_columns(result, trial),
                    "seed": trial.seed,
                }
                curves = self.get_curves(trial)
                curves["iteration"] = curves["iteration"].astype(int)
                values = zip(*(curve.tolist() for curve in curves.values()), strict=True)
                points += [keys | dict(zip(curves, point, strict=True)) for point in values]
        return points

    def save(self, path: FilePath) -> None:
        """Write the race as JSON, for `jaxlogreg.load`. The fits' traces are left out."""
        save_race(self, path)

    def merge(self, other: Self) -> Self:
        """Return a race with the solvers of both, which must have had one problem and one start."""
        if not isinstance(other, Comparison):
            raise TypeError(
                f"other must be a race from compare or load, not {type(other).__name__}"
            )
        names = self.signature | other.signature
        different = [key for key in names if self.signature.get(key) != other.signature.get(key)]
        if different:
            raise ValueError(
                f"the races cannot be merged, since they differ in {', '.join(different)}"
            )
        if shared := [label for label in other.solver_results if label in self.solver_results]:
            raise ValueError(
                f"both races have a solver labelled {shared[0]!r}; pass solvers as a dict to give "
                "it another label"
            )
        notes = [*self.notes, *other.notes]
        notes += [_UNEQUAL_READS_NOTE] * (self.reads_on_device != other.reads_on_device)
        return replace(
            self,
            solver_results=self.solver_results | other.solver_results,
            gaps=tuple(dict.fromkeys(self.gaps + other.gaps)),
            notes=list(dict.fromkeys(notes)),
        )

    def to_columns(self) -> dict[str, list[SweepValue]]:
        rows = self.rows()
        return {name: [row[name] for row in rows] for name in rows[0]}

    def _get_option_columns(self, result: SolverResult, trial: Trial) -> Row:
        """Every row has the options of all the race's grids."""
        names = (name for other in self.solver_results.values() for name in other.option_names)
        return dict.fromkeys(["value", *names], math.nan) | result.get_options(trial)

    def _make_row(self, label: str, result: SolverResult) -> Row:
        best, curves = result.best, self.get_curves(result.best)
        has_seeds = any(len(r.best_value_trials) > 1 for r in self.solver_results.values())
        return {
            "solver": label,
            **(self._get_option_columns(result, best) if self.best_values else {}),
            **({"seed": best.seed} if has_seeds else {}),
            "converged": best.status is Status.CONVERGED,
            "status": best.status_name,
            "iterations": int(curves["iteration"][-1]),
            **{
                name: float(curves[name][-1])
                for name in ("cost", "gap", "validation_loss", "validation_accuracy")
                if name in curves
            },
            **{key: getattr(best.run_stats, key) for key in RUN_STATS_KEYS},
            # The first trial compiles for all.
            "compile_seconds": sum(trial.run_stats.compile_seconds for trial in result.trials),
            **{
                f"seconds_to_{gap:g}": float(
                    next(iter(curves["seconds"][curves["gap"] <= gap]), math.nan)
                )
                for gap in self.gaps
            },
            "precondition": self.precondition,
        }

    def _format_table(self) -> list[list[str]]:
        rows, best_values = self.rows(), self.best_values
        scores = {"gap": ("gap", ".1e")} if self.has_optimum else {"cost": ("cost", ".6g")}
        if "validation_loss" in rows[0]:
            scores["val. loss"] = "validation_loss", ".5g"
            scores["val. accuracy"] = "validation_accuracy", ".2%"
        times = {"compile": "compile_seconds", "run": "seconds", "checks": "check_seconds"}
        times |= {f"to {gap:.0e}": f"seconds_to_{gap:g}" for gap in self.gaps if self.has_optimum}
        value_header = ["best value"] if best_values else []
        return [["solver", "status", *value_header, "iterations", "passes", *scores, *times]] + [
            [
                row["solver"],
                row["status"],
                *(format_value(best_values.get(row["solver"], math.nan)) for _ in value_header),
                f"{row['iterations']:,}",
                format_number(row["passes"], ",.1f").removesuffix(".0"),
                *(format_number(row[name], format_spec) for name, format_spec in scores.values()),
                *(format_seconds(row[name]) for name in times.values()),
            ]
            for row in rows
        ]

    def _sections(self) -> list[str | Grid]:
        heading = self.heading
        if self.has_optimum:
            heading += f"; gap = (J - J*) / J*, with J* = {self.optimum:.12g}"
        return [heading, Grid(self._format_table(), n_left=2), *self.notes]
