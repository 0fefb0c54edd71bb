"""`compare`."""

import functools
import math
import numbers
from collections.abc import Iterable, Iterator, Mapping
from typing import Unpack

import numpy as np

from jaxlogreg.api.assembly import as_fit
from jaxlogreg.api.options import Options, list_options, make_data, read_options
from jaxlogreg.backends.threads import host_compute_context
from jaxlogreg.comparison.estimator_runs import check_estimator
from jaxlogreg.comparison.record import SolverResult
from jaxlogreg.comparison.results import Comparison, format_value
from jaxlogreg.comparison.signature import make_signature
from jaxlogreg.comparison.solver_entries import read_solver_entries
from jaxlogreg.comparison.trials import Race, get_engine_solver
from jaxlogreg.data.memory import Table
from jaxlogreg.diagnosis.fit_loop import fit_and_diagnose
from jaxlogreg.errors import SeparationError, TuningWarning, format_column_list, warn
from jaxlogreg.inputs.containers import Container
from jaxlogreg.inputs.reading import read_table
from jaxlogreg.inputs.schema import Schema
from jaxlogreg.inputs.validation import as_count, as_number
from jaxlogreg.inputs.validation_set import read_validation
from jaxlogreg.optimization.options import Model, SolverOptions, Workload
from jaxlogreg.optimization.problem import Problem, build_problem
from jaxlogreg.optimization.solver import Solver, get_traits
from jaxlogreg.optimization.status import Status
from jaxlogreg.progress import Progress
from jaxlogreg.solvers import runner
from jaxlogreg.solvers.auto import DEFAULT_OPTIONS
from jaxlogreg.solvers.estimator import Estimator
from jaxlogreg.solvers.registry import get_default_race
from jaxlogreg.solvers.runner import RunOptions

_OPTIMUM_TOL = 1e-14
_NO_ITERATION_LIMIT = 10**9
# From about this many entries, the way that rows are read takes more of a pass than the call does.
_READ_BOUND_ENTRIES = 2**20


@list_options("solver", "label_smoothing", precondition=False)
def compare(
    X: Container,
    y: Container = None,
    solvers: Iterable[object] | Mapping[str, object] | None = None,
    l2: float = 0.0,
    max_passes: float | None = None,
    max_seconds: float | None = None,
    *,
    validation: Container = None,
    seeds: int = 1,
    gaps: Iterable[float] = (1e-2, 1e-4, 1e-6, 1e-8),
    l1: float = 0.0,
    progress: bool | None = None,
    **options: Unpack[Options],
) -> Comparison:
    """Run each solver from `init`, or zero, and measure it against the true optimum.

    `solvers` is a list of what `fit` takes as `solver`, `Sweep`s and `Estimator`s, or a dict of
    them by label; by default the usual batch methods. A stochastic one runs with `seeds` seeds.
    `max_passes` and `max_seconds` are each run's budget, checked between iterations. A solver that
    diverges or exhausts its budget is a row of the result, not an error. Every iterate is scored on
    `validation`, which is (X, y) and may add weights and an offset. The other options are `fit`'s,
    but `precondition` is off, so that each method is the textbook's.

    >>> import jaxlogreg as jlr
    >>> X, y, _ = jlr.datasets.two_bands()
    >>> race = jlr.compare(X, y, ["newton", "gd"], max_passes=20)
    >>> [(row["solver"], row["status"]) for row in race.rows()]
    [('newton', 'converged'), ('gd', 'out_of_budget')]
    """
    data = make_data(compare, X, y, options)
    table, schema = read_table(data, "compare")
    has_bounds = any(options.get(name) is not None for name in ("lower_bounds", "upper_bounds"))
    needs_prox = as_number("l1", l1) > 0 or has_bounds
    entries = read_solver_entries(get_default_race(needs_prox) if solvers is None else solvers)
    variants = [variant for entry in entries.values() for variant in entry.variants]
    gaps = tuple(as_number("gaps", gap, positive=True) for gap in gaps)
    seeds = as_count("seeds", seeds)
    limits = _read_limit("max_passes", max_passes), _read_limit("max_seconds", max_seconds)
    given: dict[str, object] = {"precondition": False, **options}
    if options.get("max_iter") is None and min(limits) < math.inf:
        given["max_iter"] = _NO_ITERATION_LIMIT
    read_for_solver = functools.partial(read_options, X, table, schema, l2=l2, l1=l1, **given)
    # An entry that cannot take the problem is refused before any has run.
    engine_solvers = [get_engine_solver(variant.solver) for variant in variants]
    model, solver_options = [read_for_solver(solver=solver) for solver in engine_solvers][0]  # noqa: RUF015
    if solver_options.init is None:
        width, family = table.shape[1] + 1, model.family
        origin = np.zeros(len(family.get_param_columns(width))) + family.get_origin(width)
        origin = family.to_public(family.to_coefficients(origin))
        read_for_solver = functools.partial(read_for_solver, init=origin)
        solver_options = read_for_solver(solver=engine_solvers[0])[1]
    assert solver_options.init is not None
    held_out = None
    if validation is not None:
        held_out = read_validation(validation, table, schema, model.is_penalised)
    for variant in variants:
        if isinstance(variant.solver, Estimator):
            check_estimator(variant.solver, table, model, solver_options.init)
    signature = make_signature(
        table, held_out, model, solver_options.init, solver_options.precondition
    )
    # If one solver is compiled, all read the rows as it does, so that times compare methods alone.
    is_read_bound = table.shape[0] * table.row_cost.entry_count >= _READ_BOUND_ENTRIES
    has_compiled_solver = not all(get_traits(solver).runs_on_host for solver in engine_solvers)
    reads_on_device = is_read_bound and has_compiled_solver
    run_options = RunOptions(True, progress, *limits, is_race=True)

    def build_solver_problem(solver: Solver, **changes: object) -> Problem:
        own_options = read_for_solver(solver=solver, **changes)[1]
        return build_problem(
            table, model, own_options, Workload(is_for_compiled_solver=reads_on_device)
        )

    n_trials = sum(len(variant.get_seeds(seeds)) for variant in variants)
    with Progress(progress, "compare", " runs", n_trials) as progress_bar:
        with host_compute_context():
            optimum, model, notes = _find_optimum(table, schema, model, solver_options)
        race = Race(
            build_solver_problem,
            lambda problem, solver_spec: runner.solve_problem(problem, run_options, solver_spec),
            functools.partial(as_fit, schema=schema, data=data),
            table,
            held_out,
            solver_options.init,
            limits,
            optimum,
            solver_options.tol,
            seeds,
            progress_bar,
        )
        results = {label: race.run_entry(label, entry) for label, entry in entries.items()}
    for label, result in results.items():
        notes += _make_result_notes(label, result)
        for note in _make_boundary_notes(label, result):
            notes.append(note)
            warn(note, TuningWarning)
    notes = list(dict.fromkeys(notes))
    return Comparison(
        results, optimum, solver_options.precondition, gaps, notes, signature, reads_on_device
    )


def _read_limit(name: str, value: float | None) -> float:
    return math.inf if value is None else as_number(name, value, positive=True)


def _make_result_notes(label: str, result: SolverResult) -> Iterator[str]:
    if (n_seeds := len(result.best_value_trials)) > 1:
        yield f"A solver that draws random numbers shows the median of {n_seeds} seeds."
    if difference := result.best.objective_difference:
        yield f"{label} minimises a different objective: {difference}."


def _make_boundary_notes(label: str, result: SolverResult) -> Iterator[str]:
    """Yield a note for each numeric option whose best value is the smallest or the largest."""
    for name, best in result.get_options(result.best).items():
        values = [result.get_options(trials[0])[name] for trials in result.trials_by_value]
        if not all(isinstance(value, numbers.Real) for value in values):
            continue
        if min(values) < max(values) and best in (min(values), max(values)):
            yield (
                f"The best {name} for {label}, {format_value(best)}, is the "
                f"{'smallest' if best == min(values) else 'largest'} that was tried. "
                "A better one may lie beyond it, so widen the sweep."
            )


def _find_optimum(
    table: Table, schema: Schema, model: Model, race_options: SolverOptions
) -> tuple[float, Model, list[str]]:
    """Return J*, the model with the aliased columns that every solver omits, and any notes."""
    consequence = "so there is no gap to show, and the cost is shown instead."
    solver_options = DEFAULT_OPTIONS._replace(tol=_OPTIMUM_TOL, devices=race_options.devices)
    try:
        outcome, problem = fit_and_diagnose(table, schema, model, solver_options)
    except SeparationError as error:
        reason = f"The data has {error.kind} separation in {format_column_list(error.columns)}"
        return math.nan, model, [f"{reason}. The cost has no minimum, {consequence}"]
    model, names, notes = problem.model, schema.names, []
    if model.aliased:
        aliased_names = [names[1 + index] for index in model.aliased]
        notes.append(f"Fixed at 0 as collinear: {format_column_list(aliased_names)}.")
    if outcome.status not in (Status.CONVERGED, Status.TOL_UNREACHABLE):
        return math.nan, model, [*notes, f"No minimum of the cost was found, {consequence}"]
    return outcome.cost, model, notes
