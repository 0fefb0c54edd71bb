"""The data that a race consists of, which `Comparison` gives methods and `race_file` stores."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jaxlogreg.api.result import Fit
from jaxlogreg.backends.arrays import Vector
from jaxlogreg.optimization.status import Status
from jaxlogreg.solvers.runner import RunStatistics
from jaxlogreg.solvers.sweep import SweepValue

# The fields of `RunStatistics` that a race reports, in their order.
RUN_STATS_KEYS = "passes", "seconds", "compile_seconds", "check_passes", "check_seconds"

# The columns of `Comparison.curves` but `gap`, each with a value for each point of a run.
type Curves = dict[str, Vector]


class Trial(NamedTuple):
    """One run. Its curves begin at the common start, with 0 passes."""

    value: SweepValue
    seed: int
    status: Status
    run_stats: RunStatistics
    curves: Curves
    # For an `Estimator` whose objective is not the race's, how it differs.
    objective_difference: str | None = None

    @property
    def status_name(self) -> str:
        return "different_objective" if self.objective_difference else str(self.status)

    def compute_rank(self, target_cost: float) -> tuple[float, float]:
        """Lower is better: its passes to `target_cost`, or its seconds if those are unknown;
        and then its last cost.
        """
        cost, passes = self.curves["cost"], self.curves["passes"]
        work = self.curves["seconds"] if np.isnan(passes).any() else passes
        last_cost = math.inf if self.status is Status.DIVERGED else float(cost[-1])
        return float(work[cost <= target_cost].min(initial=math.inf)), last_cost


def select_median[T](items: Sequence[T], key: Callable[[T], tuple[float, float]]) -> T:
    """Return the median item; of an even number, the later of the middle two."""
    return sorted(items, key=key)[len(items) // 2]


class SolverResult(NamedTuple):
    """An entry's trials by value and then seed, and the best value's median trial."""

    trials_by_value: list[list[Trial]]
    best: Trial
    # None in a loaded race, if the model could not be saved.
    fit: Fit | None
    # Of a sweep over a grid, whose values are dicts with these keys.
    option_names: tuple[str, ...] = ()

    @property
    def is_sweep(self) -> bool:
        return not (isinstance(self.best.value, float) and math.isnan(self.best.value))

    @property
    def trials(self) -> list[Trial]:
        return [trial for trials in self.trials_by_value for trial in trials]

    @property
    def best_value_trials(self) -> list[Trial]:
        return next(group for group in self.trials_by_value if any(t is self.best for t in group))

    def get_options(self, trial: Trial) -> dict[str, SweepValue]:
        """Return the swept options of `trial` by column name."""
        return trial.value if self.option_names else {"value": trial.value}


@dataclass(frozen=True, eq=False, repr=False)
class RaceRecord:
    solver_results: dict[str, SolverResult]
    optimum: float
    precondition: bool
    gaps: tuple[float, ...]
    notes: list[str]
    # By argument of `compare`: a digest or a description of what must be equal in merged races.
    signature: dict[str, str]
    # Whether every solver read the rows as the compiled ones do.
    reads_on_device: bool
