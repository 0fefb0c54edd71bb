"""Fits along a sequence of penalties."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any, Unpack

import numpy as np
from numpy.typing import ArrayLike

from jaxlogreg import formatting
from jaxlogreg.api.assembly import as_fit
from jaxlogreg.api.options import Options, list_options, make_data, read_options, read_rows
from jaxlogreg.api.result import Fit
from jaxlogreg.backends.arrays import Mask, Vector
from jaxlogreg.backends.threads import host_compute_context
from jaxlogreg.data.base import Source
from jaxlogreg.diagnosis.fit_loop import fit_and_diagnose
from jaxlogreg.diagnosis.multilabel import fit_model, get_grid_rows
from jaxlogreg.errors import CollinearityWarning, ConvergenceWarning, format_column_list, warn
from jaxlogreg.inputs.containers import Container
from jaxlogreg.inputs.schema import Schema
from jaxlogreg.model_selection.continuation import solve_in_batches
from jaxlogreg.model_selection.grids import Grid, make_grid, read_request
from jaxlogreg.optimization.options import Model, SolverOptions, Workload
from jaxlogreg.optimization.problem import Problem, build_problem
from jaxlogreg.optimization.status import Status
from jaxlogreg.progress import Progress
from jaxlogreg.solvers.runner import Outcome, solve_problem


@dataclass(frozen=True, eq=False, repr=False)
class Path(formatting.Report):
    """A `Fit` for each of `penalties`, in the same order. `penalty` is "l1" or "l2"."""

    penalty: str
    penalties: Vector
    fits: list[Fit]

    @property
    def params(self) -> Vector:
        """Each penalty's, intercept first."""
        return np.array([fit.params for fit in self.fits])

    @property
    def names(self) -> list[str]:
        return self.fits[0].names

    @property
    def converged(self) -> Mask:
        return np.array([fit.converged for fit in self.fits])

    def _sections(self) -> list[str | formatting.Grid]:
        rows = [["status", self.penalty, "cost", "non-zero", "norm of coef"]]
        for value, fit in zip(self.penalties, self.fits, strict=True):
            sizes = f"{np.count_nonzero(fit.coef):,}", f"{np.linalg.norm(fit.coef):.5g}"
            rows.append([str(fit.status), f"{value:.4g}", f"{fit.cost:.6f}", *sizes])
        return [formatting.Grid(rows)]

    def to_columns(self) -> dict[str, Any]:
        """A row for each coefficient at each penalty."""
        params, first = self.params, self.fits[0]
        fit, *by_class, term = np.indices(params.shape).reshape(params.ndim, -1)
        columns = {self.penalty: self.penalties[fit]}
        if by_class:
            columns["class"] = first.classes[by_class[0]]
        return columns | {"term": np.array(self.names, object)[term], "estimate": params.ravel()}


@list_options()
def path(
    X: Container,
    y: Container = None,
    *,
    l1: ArrayLike | str | None = None,
    l2: ArrayLike | str | None = None,
    n_penalties: int = 30,
    progress: bool | None = None,
    **options: Unpack[Options],
) -> Path:
    """Fit along a sequence of penalties, each from near the last solution. The options are `fit`'s.

    Each of `l1` and `l2` is a sequence or one number; two sequences go in pairs. "auto" is
    `n_penalties` values, from one that shrinks every coefficient to about zero down to one that
    hardly touches any; more follow at the same spacing if a column needs them. With neither, it is
    `l2="auto"`.

    >>> import jaxlogreg as jlr
    >>> X, y, _ = jlr.datasets.two_bands()
    >>> jlr.path(X, y, l2=[1, 0.1, 0.01]).params.shape
    (3, 3)
    """
    request = read_request(l1, "auto" if l1 is None and l2 is None else l2, n_penalties)
    data = make_data(path, X, y, options)
    source, schema = read_rows(data, options)
    model, solver_options = read_options(X, source, schema, **request.kinds, **options)
    by_index = {}
    with host_compute_context():
        grid = make_grid(request, *get_grid_rows(source, model, solver_options))
        with Progress(progress, "path", " fits", len(grid.values)) as bar:
            for index, outcome, problem in follow_path(source, schema, model, solver_options, grid):
                by_index[index] = as_fit(outcome, problem, schema, data)
                bar.update(len(by_index), "{} {:.3g}", grid.penalty, grid.values[index])
    fits = [by_index[index] for index in range(len(by_index))]
    if aliased := list(dict.fromkeys(name for fit in fits for name in fit.aliased)):
        warn(
            f"Dropped {format_column_list(aliased)} where no penalty applies: the intercept and "
            "earlier columns already span what is there. Each fit's .aliased lists its own.",
            CollinearityWarning,
        )
    warn_of_failures([fit.status for fit in fits])
    return Path(grid.penalty, grid.values, fits)


def follow_path(
    source: Source,
    schema: Schema,
    model: Model,
    options: SolverOptions,
    grid: Grid,
    starts: dict[int, Vector] | None = None,
    skipped: Collection[int] = (),
) -> Iterator[tuple[int, Outcome, Problem]]:
    """Yield each penalty's index, fit and problem, in any order.

    `options.init` is the start of the largest penalty, and `starts` may have others by index. It
    has the solutions of the `skipped` indices.
    """
    order, starts = np.argsort(-grid.values, kind="stable").tolist(), dict(starts or {})
    if schema.is_multilabel:
        # The labels already fill a batch.
        for index in order:
            outcome, problem = fit_model(source, schema, grid.make_model(model, index), options)
            options = options._replace(init=outcome.params)
            yield index, outcome, problem
        return
    # Those that have the same kinds of penalty share one problem.
    is_shared = ((grid.l1 if grid.l1.any() else grid.l2) > 0) & model.is_penalised
    solved = set(skipped)
    shared = [index for index in order if is_shared[index] and index not in solved]
    if shared and model.has_free_columns:
        # Separation or collinearity among the free columns is the same at every penalty.
        first = shared.pop(0)
        outcome, problem = fit_and_diagnose(source, schema, grid.make_model(model, first), options)
        model, options = problem.model, options._replace(init=outcome.params)
        starts[first] = outcome.params
        solved.add(first)
        yield first, outcome, problem
    if shared:
        weakest = grid.make_model(model, shared[0])._replace(l2=float(grid.l2[shared].min()))
        for index, outcome, problem in solve_in_batches(
            source, weakest, options, grid, shared, starts
        ):
            solved.add(index)
            yield index, outcome, problem
        if n_unsolved := len(set(shared) - solved):
            shared_problem = build_problem(source, weakest, options, Workload(n_unsolved))

    known: list[tuple[float, Vector]] = []
    for index in order:
        if index not in solved:
            member, start = grid.make_model(model, index), starts.get(index, options.init)
            if known and index not in starts:
                start = _predict_start(known, grid.values[index])
            if is_shared[index]:
                problem = shared_problem.with_penalties(member.l2, member.l1)
                outcome = solve_problem(
                    problem if start is None else problem.with_start(start, True)
                )
            if not is_shared[index] or outcome.status is not Status.CONVERGED:
                start = known[-1][1] if known else options.init
                outcome, problem = fit_and_diagnose(
                    source, schema, member, options._replace(init=start)
                )
            starts[index] = outcome.params
            yield index, outcome, problem
        known.append((grid.values[index], starts[index]))


def _predict_start(known: list[tuple[float, Vector]], penalty: float) -> Vector:
    """Return the polynomial through the last three solutions, in the root of the penalty.

    Extrapolation is safe only on a fine grid, so after a long stride it is the last solution.
    """
    nodes, last = np.sqrt([value for value, _ in known[-3:]]), known[-1][1]
    strides = -np.diff(np.append(nodes, np.sqrt(penalty)))
    if not ((strides > 0) & (strides < 0.7 * nodes)).all() or (np.diff(strides) > 0).any():
        return last
    lagrange = np.linalg.solve(
        np.vander(nodes / nodes[0]).T, np.vander([np.sqrt(penalty) / nodes[0]], len(nodes))[0]
    )
    solutions = np.array([params for _, params in known[-3:]])
    # The path has a corner where a coefficient leaves zero.
    return np.where((solutions != 0).all(axis=0), np.einsum("i,i...", lagrange, solutions), last)


def warn_of_failures(statuses: list[Status]) -> None:
    if failed := [status for status in statuses if status is not Status.CONVERGED]:
        message = f"{len(failed)} of {len(statuses)} fits did not converge. {failed[0].message}"
        warn(message, ConvergenceWarning)
