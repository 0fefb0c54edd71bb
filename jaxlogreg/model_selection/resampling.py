"""The bootstrap."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Unpack

import numpy as np
from numpy.typing import NDArray

from jaxlogreg.api.assembly import as_fit, warn_of_faults
from jaxlogreg.api.options import Options, list_options, make_data, read_options
from jaxlogreg.backends.arrays import Mask, Vector
from jaxlogreg.backends.threads import get_free_thread_count, host_compute_context, map_in_threads
from jaxlogreg.diagnosis.bounds import BoundedCollinearityError
from jaxlogreg.diagnosis.estimability import find_inestimable_indices
from jaxlogreg.diagnosis.fit_loop import fit_and_diagnose
from jaxlogreg.errors import ResamplingWarning, SeparationError, warn
from jaxlogreg.formatting import Grid, Report, format_number
from jaxlogreg.inputs.clustering import RowLabels
from jaxlogreg.inputs.containers import Container
from jaxlogreg.inputs.reading import read_table
from jaxlogreg.inputs.schema import Schema
from jaxlogreg.inputs.validation import as_count, as_level
from jaxlogreg.model_selection.resampler import RESAMPLES_PER_STREAM, Resampler, make_resampler
from jaxlogreg.optimization.options import Workload
from jaxlogreg.optimization.plan import choose_batch_size, thresholds
from jaxlogreg.optimization.problem import Problem, build_problem, describe_problem
from jaxlogreg.optimization.status import Status
from jaxlogreg.progress import Progress
from jaxlogreg.solvers.runner import RunOptions, solve_problem


@dataclass(frozen=True, eq=False, repr=False)
class Bootstrap(Report):
    """`params` has each resample's, in the shape of a fit's. One with no answer is NaN.

    `outcomes` says of each whether it was "converged", "separated", "collinear" or "failed".
    `estimate` is the fit to the data as given.
    """

    names: list[str]
    classes: NDArray[Any]
    estimate: Vector
    params: Vector
    outcomes: NDArray[np.str_]
    n_clusters: int | None = None
    # The rows that were left out for missing values.
    n_dropped: int = 0
    # The columns of `estimate` that depend on which collinear column was dropped.
    inestimable: tuple[int, ...] = ()

    @property
    def converged(self) -> Mask:
        return np.asarray(self.outcomes == "converged")

    @property
    def n_separated(self) -> int:
        return int(np.sum(self.outcomes == "separated"))

    @property
    def std_errors(self) -> Vector:
        return np.asarray(self._get_converged_params().std(axis=0, ddof=1))

    def interval(self, level: float = 0.95) -> Vector:
        """Percentile intervals over the resamples that converged: a row of (lower, upper) each."""
        tail = (1 - as_level(level)) / 2
        return np.moveaxis(
            np.quantile(self._get_converged_params(), [tail, 1 - tail], axis=0), 0, -1
        )

    def _get_converged_params(self) -> Vector:
        if self.converged.sum() < 2:
            raise ValueError(f"Too few resamples have an answer. {self.losses}")
        params = self.params[self.converged]
        params[..., list(self.inestimable)] = np.nan
        return params

    @property
    def losses(self) -> str:
        """A sentence on the resamples that were left out, if any were."""
        kinds, counts = np.unique(self.outcomes[~self.converged], return_counts=True)
        if len(kinds) == 0:
            return ""
        listed = ", ".join(f"{count:,} {kind}" for kind, count in zip(kinds, counts, strict=True))
        return (
            f"Of {len(self.params):,} resamples, {listed}: they are left out, so the intervals are "
            "too narrow. A penalty mends all but those that miss a class; for two classes, "
            "firth=True mends those too."
        )

    def to_columns(self) -> dict[str, Any]:
        labels: dict[str, Any] = {"term": self.names}
        if self.estimate.ndim == 2:
            classes = np.repeat(self.classes, len(self.names))
            labels = {"class": classes, "term": self.names * len(self.classes)}
        low, high = self.interval().reshape(-1, 2).T
        numbers = {"estimate": self.estimate.ravel(), "std_error": self.std_errors.ravel()}
        return labels | numbers | {"conf_low": low, "conf_high": high}

    def _sections(self) -> list[str | Grid]:
        if self.converged.sum() < 2:
            return [self.losses]
        title = f"Bootstrap of {len(self.params):,} resamples"
        if self.n_clusters:
            title += f" of {self.n_clusters:,} clusters"
        if self.n_dropped:
            title += f"; rows left out for missing values: {self.n_dropped:,}"
        rows = [["", "coef", "std err", "[2.5%", "97.5%]"]]
        for row in zip(*self.to_columns().values(), strict=True):
            rows.append(
                [": ".join(map(str, row[:-4])), *(format_number(v, ".5g") for v in row[-4:])]
            )
        return [title, Grid(rows), self.losses]


@list_options()
def bootstrap(
    X: Container,
    y: Container = None,
    n_resamples: int = 1000,
    seed: int = 0,
    *,
    clusters: RowLabels | None = None,
    strata: RowLabels | None = None,
    l2: float = 0.0,
    l1: float = 0.0,
    progress: bool | None = None,
    **options: Unpack[Options],
) -> Bootstrap:
    """Refit on resamples, drawn with replacement. The options are `fit`'s.

    It draws whole clusters if `clusters` has a label for each row, or names a column. Otherwise it
    draws observations where weights are counts, and else rows with their weights. With `strata`, it
    draws within each stratum.

    >>> import jaxlogreg as jlr
    >>> X, y, _ = jlr.datasets.two_bands()
    >>> jlr.bootstrap(X, y, 200).interval(0.9).shape
    (3, 2)
    """
    n_resamples, seed = as_count("n_resamples", n_resamples, 2), as_count("seed", seed, least=0)
    data = make_data(bootstrap, X, y, options, (clusters, strata))
    table, schema = read_table(data, "bootstrap")
    model, solver_options = read_options(X, table, schema, l2=l2, l1=l1, **options)
    resampler = make_resampler(table, model, clusters, strata, data.frame, y)
    with host_compute_context():
        run_options = RunOptions(progress=progress)
        outcome, problem = fit_and_diagnose(table, schema, model, solver_options, run_options)
        warn_of_faults(estimate := as_fit(outcome, problem, schema), table)
        fitter = _Fitter(resampler, seed, problem.with_start(outcome.params), schema)
        params, outcomes = fitter.fit_all(n_resamples, progress)
        columns = np.atleast_2d(model.family.get_public_columns(table.shape[1] + 1))[0]
        is_inestimable = np.isin(columns, find_inestimable_indices(table, problem.model))
    params, inestimable = (
        model.family.to_public(params),
        tuple(is_inestimable.nonzero()[0].tolist()),
    )
    counts = None if clusters is None else resampler.n_units, table.row_stats.n_dropped
    result = Bootstrap(
        estimate.names,
        schema.labels.classes,
        estimate.params,
        params,
        outcomes,
        *counts,
        inestimable,
    )
    if result.losses:
        warn(result.losses, ResamplingWarning)
    return result


class _Fitter:
    """Fits each resample from the optimum of all the rows, which is where `problem` starts."""

    def __init__(self, resampler: Resampler, seed: int, problem: Problem, schema: Schema) -> None:
        self._resampler, self._seed, self._problem, self._schema = resampler, seed, problem, schema

    def fit_all(self, count: int, progress: bool | None) -> tuple[Vector, NDArray[np.str_]]:
        params = np.full((count, *self._problem.coefficient_shape), np.nan)
        outcomes = np.full(count, "converged", "U16")
        with Progress(progress, "bootstrap", " resamples", count) as bar:
            for index, weights in self._fit_batches(params, bar):
                outcomes[index], params[index] = self._fit_alone(weights)
                bar.update(index + 1)
        return params, outcomes

    def _fit_batches(self, params: Vector, bar: Progress) -> Iterator[tuple[int, Vector]]:
        """Fill in `params` where a batch certifies them, and yield the other resamples' weights."""
        source, model, options = self._problem.source, self._problem.model, self._problem.options
        indices, unit = range(len(params)), RESAMPLES_PER_STREAM
        properties = describe_problem(source, model, options, Workload(len(params)))
        if (size := choose_batch_size(properties, True) // unit * unit) == 0:
            yield from enumerate(itertools.chain.from_iterable(self._draw_weights(indices)))
            return
        n_threads = 1 if properties.on_accelerator else get_free_thread_count()
        n_batches = -(-len(params) // (size * n_threads)) * n_threads
        size = -(-len(params) // (n_batches * unit)) * unit
        options = options._replace(max_iter=min(options.max_iter, thresholds.MAX_BATCH_ITERATIONS))
        problem = build_problem(source, model, options, Workload(len(params), size, True))

        def fit_batch(first: int) -> list[tuple[int, Vector]]:
            # A GPU takes one batch at a time, which leaves the cores to draw its weights.
            streams = [
                indices[start : start + unit] for start in indices[first : first + size : unit]
            ]
            drawn = map_in_threads(lambda stream: list(self._draw_weights(stream)), streams)
            weights = np.concatenate(list(itertools.chain.from_iterable(drawn)))
            # A compiled program serves one size of batch.
            is_padded = problem.plan.backend == "jax" and len(weights) < size
            padded = weights[np.arange(size) % len(weights)] if is_padded else weights
            outcome = solve_problem(self._reweight(problem, padded))
            coefficients = problem.identify(outcome.params, self._schema.labels.baseline_index)
            params[first : first + size] = coefficients[: len(weights)]
            failed = np.flatnonzero(outcome.status[: len(weights)] != Status.CONVERGED).tolist()
            # Copies let the batch's other weights be freed.
            return [(first + index, weights[index].copy()) for index in failed]

        # Between rounds the bar moves, and the weights of failed members are freed.
        for first in indices[:: (step := 8 * n_threads * size)]:
            yield from itertools.chain(
                *map_in_threads(fit_batch, indices[first : first + step : size])
            )
            bar.update(min(first + step, len(params)))

    def _reweight(self, problem: Problem, weights: Vector) -> Problem:
        table, totals = self._resampler.table, weights.sum(1)
        factors, n_observations = weights, totals
        if table.block.has_row_weights:
            factors = weights / np.where(table.block.has_positive_weight, table.block.weights, 1)
        if self._resampler.weight_type == "sampling":
            n_observations = (np.sign(factors) if self._resampler.is_stratified else factors).sum(1)
        factors = factors * (table.row_stats.total_weight / totals)[:, None]
        return problem.with_member_weights(factors, n_observations)

    def _draw_weights(self, resamples: range) -> Iterator[Vector]:
        return self._resampler.draw_weights(self._seed, resamples)

    def _fit_alone(self, weights: Vector) -> tuple[str, Vector | float]:
        """Use the ordinary fit, which diagnoses a resample that has no optimum."""
        resampler, model = self._resampler, self._problem.model
        # It shares X with the original table, on a device too.
        table = resampler.table.with_weights(weights)
        if model.firth and resampler.weight_type == "sampling" and not resampler.is_stratified:
            # The correction depends on the number of sampled rows, so each draw must be a row.
            draws = np.rint(weights / np.where(weights > 0, resampler.table.block.weights, 1))
            table = resampler.table.take(np.repeat(np.arange(len(draws)), draws.astype(int)))
        if not (model.firth or table.class_weights.all()):
            return "separated", np.nan
        if not model.is_penalised and table.row_stats.n_positive_weight < table.shape[1]:
            return "collinear", np.nan
        try:
            outcome, problem = fit_and_diagnose(table, self._schema, model, self._problem.options)
        except SeparationError:
            return "separated", np.nan
        except BoundedCollinearityError:
            return "collinear", np.nan
        if problem.model.aliased != model.aliased:
            return "collinear", np.nan
        if outcome.status is not Status.CONVERGED:
            return "failed", np.nan
        return "converged", problem.identify(outcome.params, self._schema.labels.baseline_index)
