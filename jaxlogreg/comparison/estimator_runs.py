"""Running an `Estimator`: it reports no iterates, so it is refitted with a growing budget."""

import math
import time
import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxlogreg.backends.arrays import Vector
from jaxlogreg.data.memory import Table
from jaxlogreg.matrices.base import Design
from jaxlogreg.matrices.categorical import CategoricalDesign
from jaxlogreg.matrices.hstack import HStackDesign
from jaxlogreg.matrices.sparse import Sparse
from jaxlogreg.optimization.options import Model
from jaxlogreg.optimization.status import Status
from jaxlogreg.solvers.estimator import Estimator

_BUDGET_GROWTH_FACTOR = 1.4
# An estimator that stops by itself at a larger relative gap than this has another objective.
_MAX_STALLED_GAP = 1e-5


class Budget(NamedTuple):
    max_iter: int
    max_passes: float
    max_seconds: float


class Refit(NamedTuple):
    max_iter: int
    seconds: float
    params: Vector
    cost: float
    grad_norm: float


class EstimatorRun(NamedTuple):
    refits: list[Refit]
    # Why the refits ended. `CONVERGED` is not yet certified.
    status: Status
    # What the first call took beyond the same call repeated: imports and compilation.
    warm_up_seconds: float


def check_estimator(estimator: Estimator, table: Table, model: Model, init: Vector) -> None:
    """Refuse a problem that cannot be given to the estimator."""
    row_stats, is_glm = table.row_stats, estimator.accepts("family")
    is_unsupported = {
        f'family="{model.family.name}"': model.family.name is not None,
        "firth=True": model.firth,
        "loss=": model.loss is not None,
        "standardize=True": model.standardize and model.is_penalised,
        "penalty_factors": model.penalty_factors is not None and not estimator.accepts("P1"),
        "l1_groups": model.l1_groups is not None,
        "bounds": model.has_bounds,
        "intercept=False": not model.intercept and not estimator.accepts("fit_intercept"),
        "weights": row_stats.n_weighted and not estimator.accepts("sample_weight"),
        "an offset": row_stats.n_offsets and not estimator.accepts("offset"),
        "proportions in y": row_stats.n_proportions and not is_glm,
        "more than two classes": table.n_classes > 2 and not estimator.accepts("class_weight"),
        "an init that is not zero": init.any(),
    }
    for option in filter(is_unsupported.get, is_unsupported):
        raise ValueError(f"Estimator {estimator.name} cannot take {option}")


def run_estimator(
    estimator: Estimator,
    seed: int | None,
    table: Table,
    model: Model,
    budget: Budget,
    evaluate: Callable[[Vector], tuple[float, float]],
    target_cost: float,
) -> EstimatorRun:
    """`evaluate` returns the cost and gradient norm of parameters in the columns' own units."""
    fit_once = _prepare_fit(estimator, seed, table, model)
    # An iteration is at least one pass.
    max_iter = int(min(budget.max_iter, max(budget.max_passes, 1)))
    refits, iteration_budget, first_call_seconds = list[Refit](), 0, fit_once(1)[1]
    status = Status.MAX_ITER if max_iter == budget.max_iter else Status.OUT_OF_BUDGET
    while iteration_budget < max_iter:
        grown = max(int(iteration_budget * _BUDGET_GROWTH_FACTOR), iteration_budget + 1)
        params, seconds = fit_once(iteration_budget := min(grown, max_iter))
        if refits and np.array_equal(params, refits[-1].params):
            status = Status.STALLED
            break
        refit = Refit(iteration_budget, seconds, params, *evaluate(params))
        if not math.isfinite(refit.cost):
            status = Status.DIVERGED
            break
        refits.append(refit)
        if refit.cost <= target_cost or seconds >= budget.max_seconds:
            status = Status.CONVERGED if refit.cost <= target_cost else Status.OUT_OF_BUDGET
            break
    warm_up_seconds = max(first_call_seconds - refits[0].seconds, 0) if refits else 0
    return EstimatorRun(refits, status, warm_up_seconds)


def find_objective_difference(
    estimator: Estimator, model: Model, status: Status, gap: float
) -> str | None:
    """Return how the objective of an estimator that ended at `gap` differs from the race's."""
    if status is Status.CONVERGED:
        return None
    known = estimator.find_objective_difference(model.intercept, model.is_penalised)
    if known is None and status is Status.STALLED and gap > _MAX_STALLED_GAP:
        return f"it stopped by itself at a gap of {gap:.1e}"
    return known


def _prepare_fit(
    estimator: Estimator, seed: int | None, table: Table, model: Model
) -> Callable[[int], tuple[Vector, float]]:
    """Return a function from `max_iter` to the fitted parameters and the seconds of the fit."""
    block, total_weight = table.block, table.row_stats.total_weight
    columns = np.delete(np.arange(table.shape[1]), model.aliased)
    X = _to_matrix(block.X.columns(columns) if model.aliased else block.X)
    y = np.asarray(block.y, float if table.row_stats.n_proportions else int)
    factors = None if model.penalty_factors is None else model.penalty_factors[columns]
    params = estimator.convert_penalty(model.l2, model.l1, total_weight, factors)
    params |= {"fit_intercept": model.intercept} | ({} if seed is None else {"random_state": seed})
    fit_arguments = {"offset": np.asarray(block.offset)} if table.row_stats.n_offsets else {}
    if table.row_stats.n_weighted:
        fit_arguments["sample_weight"] = np.array(block.weight_vector)

    def fit_once(max_iter: int) -> tuple[Vector, float]:
        # Every refit but the last warns that it has not converged.
        with warnings.catch_warnings(action="ignore"):
            start_time = time.perf_counter()
            fitted = estimator.fit_params(X, y, params | {"max_iter": max_iter}, fit_arguments)
            seconds = time.perf_counter() - start_time
        all_params = np.zeros((len(fitted), table.shape[1] + 1))
        all_params[:, np.append(0, columns + 1)] = fitted
        return all_params[0] if table.n_classes == 2 else all_params, seconds

    return fit_once


def _to_matrix(X: Design) -> object:
    """Return a NumPy array, or a CSR array with the 32-bit indices that estimators require."""
    if not isinstance(X, Sparse | HStackDesign):
        return np.asarray(X.to_dense(), float)
    from scipy import sparse

    def convert_part(part: Design) -> sparse.csr_array:
        if not isinstance(part, CategoricalDesign):
            return sparse.csr_array(part.matrix if isinstance(part, Sparse) else part.to_dense())
        rows, values = np.flatnonzero(part.codes), part.matvec(np.ones(part.n_columns))
        return sparse.csr_array((values[rows], (rows, part.codes[rows] - 1)), part.shape)

    if isinstance(X, Sparse):
        matrix = convert_part(X)
    else:
        parts, columns = zip(*X.iter_parts(), strict=True)
        matrix = sparse.hstack(list(map(convert_part, parts)), "csr", float)
        matrix = matrix[:, np.argsort(np.concatenate(columns))].sorted_indices()
    if max(matrix.nnz, *matrix.shape) < 2**31:
        matrix.indices, matrix.indptr = sparse.safely_cast_index_arrays(matrix)
    return matrix
