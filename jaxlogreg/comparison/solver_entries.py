"""From what users pass as `solvers` to labelled entries, each at one value or several."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import Field, fields, is_dataclass
from typing import NamedTuple

from jaxlogreg.comparison.results import RESERVED_COLUMNS
from jaxlogreg.optimization.solver import Solver
from jaxlogreg.solvers.estimator import Estimator
from jaxlogreg.solvers.spec import SolverSpec, make_solver_spec
from jaxlogreg.solvers.sweep import Sweep, SweepValue, resolve_entry


class Variant(NamedTuple):
    """An entry at one value of its sweep, which is NaN if it is no sweep."""

    value: SweepValue
    solver: Solver | Estimator
    # None for an `Estimator`.
    solver_spec: SolverSpec | None

    def get_seeds(self, n_seeds: int) -> list[int | None]:
        """Return seeds that count up from its own. A deterministic solver runs once, with None."""
        first = getattr(self.solver_spec or self.solver, "seed", None)
        return [None] if first is None else list(range(first, first + n_seeds))


class SolverEntry(NamedTuple):
    variants: list[Variant]
    # Of a sweep over a grid.
    option_names: tuple[str, ...] = ()


def read_solver_entries(solvers: Iterable[object] | Mapping[str, object]) -> dict[str, SolverEntry]:
    if not isinstance(solvers, Mapping):
        is_single = isinstance(solvers, str | Sweep | Estimator) or hasattr(solvers, "init")
        solvers = _assign_labels([solvers] if is_single else solvers)
    if not solvers:
        raise ValueError("solvers is empty")
    return {str(label): _read_entry(entry) for label, entry in solvers.items()}


def _read_entry(entry: object) -> SolverEntry:
    if not isinstance(entry, Sweep):
        solver = resolve_entry(entry)
        solver_spec = None if isinstance(solver, Estimator) else make_solver_spec(solver)
        return SolverEntry([Variant(math.nan, solver, solver_spec)])
    if reserved := [name for name in entry.option_names if name in RESERVED_COLUMNS]:
        raise ValueError(
            f"a Sweep's option {reserved[0]!r} has the name of a column of the results; rename it"
        )
    variants, factories = [], dict[str, Callable[..., Solver]]()
    for value in entry.values:
        solver = entry.build_solver(value)
        if isinstance(solver, Estimator):
            variants.append(Variant(value, solver, None))
        else:
            variants.append(Variant(value, solver, entry.build_spec(value, solver, factories)))
    return SolverEntry(variants, entry.option_names)


def _assign_labels(entries: Iterable[object]) -> dict[str, object]:
    labelled: dict[str, object] = {}
    for entry in entries:
        label = name = _describe_entry(entry)
        while label in labelled:
            label = f"{name} #{len(labelled) + 1}" if label == name else f"{label}'"
        labelled[label] = entry
    return labelled


def _describe_entry(entry: object) -> str:
    """Return its class name, with its numeric and string options that are not the defaults."""
    if isinstance(entry, str):
        return entry
    if isinstance(entry, Sweep):
        return f"Sweep({type(entry.build_solver(entry.values[0])).__name__})"
    if isinstance(solver := resolve_entry(entry), Estimator):
        return solver.name
    solver_fields = list(fields(solver)) if is_dataclass(solver) else list[Field[object]]()
    options = [
        f"{field.name}={value if isinstance(value, str) else format(value, 'g')}"
        for field in solver_fields
        if isinstance(value := getattr(solver, field.name), int | float | str)
        and value != field.default
    ]
    return type(solver).__name__ + (f"({', '.join(options)})" if options else "")
