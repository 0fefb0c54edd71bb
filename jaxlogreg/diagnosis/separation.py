"""Deciding whether the classes are separated, by linear programming.

A margin is a row's logit for its class minus its logit for a competing class. The classes are
separated if some direction makes no margin negative and some margin positive. A linear program with
a constraint for every margin would take hours, so constraints are generated: the program is solved
on a working set of a few hundred, and those that its solution violates most are added.

With ordered classes, the competitors are the classes above and those below. In matched groups, a
margin is a case's logit minus that of a control in its group.
"""

import time
from collections.abc import Callable
from typing import NamedTuple, cast

import numpy as np

from jaxlogreg.backends.arrays import Indices, Mask, Vector
from jaxlogreg.data.base import Block, Rows, Source
from jaxlogreg.data.memory import concatenate_blocks
from jaxlogreg.diagnosis.collinearity import compute_robust_scaling, normalize_row_weights
from jaxlogreg.matrices.base import HostDesign
from jaxlogreg.matrices.dense import Dense
from jaxlogreg.matrices.sparse import Sparse
from jaxlogreg.matrices.standardized import Standardized
from jaxlogreg.models.families.base import Family
from jaxlogreg.models.families.registry import make_family
from jaxlogreg.optimization.options import Model
from jaxlogreg.optimization.scaling import copy_block, standardize_block

# These two are for rows and directions whose largest entry is about 1.
_ROUNDING_ERROR = 1e-13
_MIN_POSITIVE_MARGIN = 1e-9
_TIMEOUT_SECONDS = 120
# The most columns in a direction that counts as sparse.
_MAX_SPARSE_COLUMNS = 12
# A column whose centre is more standard deviations from 0 is centred before a product.
_MAX_UNCENTRED_OFFSET = 10


class Separation(NamedTuple):
    kind: str
    columns: list[str]
    # Indices among this process's rows.
    rows: Indices


def find_rows(source: Source, predicate: Callable[..., Mask], *args: object) -> Indices:
    """Return the indices of this process's rows for which `predicate(block, *args)` is true."""

    def find_in_block(block: Block) -> list[Indices]:
        return [block.first_row + np.flatnonzero(predicate(block, *args))]

    return np.concatenate(getattr(source, "local", source).reduce(find_in_block))


def find_separation(
    source: Source, model: Model, free: Indices, params: Vector, names: list[str]
) -> Separation | None:
    """Return a verified separation in the `free` columns, if there is one.

    `params`, from an unconverged fit, only order the search.
    """
    search = _Search(source, model, free, params)
    if (direction := search.find_complete_direction()) is not None:
        kind, rows = "complete", find_rows(source, lambda block: block.has_positive_weight)
    elif (direction := search.find_maximal_direction()) is not None:
        kind, rows = "quasi-complete", search.find_separated_rows(direction)
    else:
        return None
    return Separation(kind, [names[index - 1] for index in _get_support(direction)[1:]], rows)


def _get_support(direction: Vector) -> Indices:
    """Return the intercept's index, and those of the columns that `direction` uses."""
    return np.append(0, 1 + np.flatnonzero(direction[:, 1:].any(axis=0)))


class _Candidates(NamedTuple):
    """Margins, each with its row and its competing class."""

    sort_keys: Vector
    competitors: Indices
    block: Block


def _select_candidates(parts: list[_Candidates], count: int) -> _Candidates:
    """Return the `count` candidates with the smallest sort keys."""
    sort_keys = np.concatenate([part.sort_keys for part in parts])
    selected = np.argsort(sort_keys, kind="stable")[:count]
    competitors = np.concatenate([part.competitors for part in parts])
    block = concatenate_blocks([part.block for part in parts])
    return _Candidates(sort_keys[selected], competitors[selected], block.take(selected))


class _Search:
    """A direction has a row for each class after the first, whose logit is 0; or if the family
    shares its slopes, a row for each logit.
    """

    def __init__(self, source: Source, model: Model, free: Indices, params: Vector) -> None:
        family, intercept = model.family, model.intercept
        is_own = family.shares_slopes or family.has_groups
        self._family: Family = family if is_own else make_family(source.n_classes)
        self._source, self._has_baseline = source, params.ndim == 2 and not family.shares_slopes
        self._scaling = compute_robust_scaling(source, intercept)
        self._needs_centring = self._scaling.scaled_centres.max(initial=0) > _MAX_UNCENTRED_OFFSET
        self._deadline = time.monotonic() + _TIMEOUT_SECONDS
        self._is_free = np.append(intercept, np.isin(np.arange(source.shape[1]), free))
        guess = self._scaling.from_original(
            params[1:] - params[0] if self._has_baseline else np.atleast_2d(params)
        )
        # The limits on each entry of a direction: ∓1, or 0 on a side that has a bound.
        signs = np.outer([-1.0, 1.0], np.ones(len(self._is_free)))
        penalty = model.make_penalty(source.shape[1])
        self._limits = np.asarray(penalty.clip_to_free_directions(signs))
        self._guess: Vector = (
            np.nan_to_num(guess / max(np.abs(guess).max(), 1e-300)).clip(*self._limits)
            * self._is_free
        )
        n_variables = len(guess) * int(self._is_free.sum())
        self._constraints_per_scan = 3 * n_variables + 50
        self._working_set = np.empty((0, n_variables))
        sample = None if family.has_groups else source.sample(self._constraints_per_scan).rows
        self._add_constraints(self._scan(self._guess, np.inf, sample, is_random=True)[0])

    def _to_margins(self, block: Block, logits: Vector) -> Vector:
        """Return the margins as (competitors, rows), with infinity where there is no margin."""
        logits = np.vstack([0 * logits[0], logits]) if self._has_baseline else logits
        margins = self._family.compute_margins(
            logits.reshape(*self._family.logits_shape, -1), block.y
        )
        if block.has_row_weights:
            margins = np.where(block.has_positive_weight, margins, np.inf)
        return np.asarray(margins)

    def _subtract_rivals(self, block: Block, direction: Vector) -> Block:
        """In matched groups, replace each row by its difference from the row of the other class
        against which its margin is least. If any pair has a negative margin, one of these does.
        """
        if block.groups is None:
            return block
        X = cast(Dense | Sparse, block.X)
        rivals = block.groups.find_rivals(X.matvec(self._scaling.to_original(direction)[0, 1:]))
        if isinstance(X, Dense):
            return block._replace(X=Dense(X.values - X.values[rivals]), groups=None)
        return block._replace(X=Sparse(X.matrix - X.matrix[rivals]), groups=None)

    def _make_margin_function(self, direction: Vector) -> Callable[[Block], Vector]:
        support = _get_support(direction)
        is_sparse = len(support) <= _MAX_SPARSE_COLUMNS + 1

        def compute_margins(block: Block) -> Vector:
            X = Standardized(cast(HostDesign, block.X), *self._scaling)
            # On a centred copy, rows that tie do so to the last digit.
            if is_sparse or self._needs_centring:
                logits = X.columns(support).copied().matvec(direction[:, support])
            else:
                logits = X.matvec(direction)
            return self._to_margins(block, np.asarray(logits))

        return compute_margins

    def _compute_jacobian(self, block: Block) -> Vector:
        """Return each margin's derivative in each logit, as (logits, competitors, rows)."""
        units = np.eye(len(self._guess))[:, :, None] * np.ones(block.n_rows)
        jacobian = np.array([self._to_margins(block, unit) for unit in units])
        return np.where(jacobian < np.inf, jacobian, 0)

    def _build_constraints(self, candidates: _Candidates) -> Vector:
        """Return each margin's gradient in the free parameters, for a row scaled to at most 1."""
        block = standardize_block(candidates.block, self._scaling, 1.0)
        columns = np.flatnonzero(np.append(True, self._is_free[1:]))
        X = np.asarray(block.X.columns(columns).to_dense())[:, int(not self._is_free[0]) :]
        X = X / abs(X).max(axis=1, initial=1)[:, None]
        signs = self._compute_jacobian(block)[:, candidates.competitors, np.arange(len(X))].T
        products: Vector = signs[:, :, None] * X[:, None, :]
        return products.reshape(len(X), -1)

    def _scan(
        self, direction: Vector, threshold: float, rows: Rows | None = None, is_random: bool = False
    ) -> tuple[Vector, float]:
        """Return the constraints of the smallest margins below `threshold`, and the largest margin.

        A block only selects rows. The constraints are built once, for the rows that remain.
        """
        compute_margins, count = self._make_margin_function(direction), self._constraints_per_scan
        type Result = tuple[list[_Candidates], float]

        def scan_block(block: Block) -> Result:
            margins = compute_margins(block := self._subtract_rivals(block, direction)).ravel()
            largest = float(margins.max(where=margins < np.inf, initial=0))
            if not len(indices := np.flatnonzero(margins < threshold)):
                return [], largest
            keys = np.random.default_rng(0).random(len(indices)) if is_random else margins[indices]
            selected = np.argpartition(keys, min(count, len(keys)) - 1)[:count]
            competitors, row_indices = np.divmod(indices[selected], block.n_rows)
            return [_Candidates(keys[selected], competitors, block.take(row_indices))], largest

        def combine(first: Result, second: Result) -> Result:
            parts = first[0] + second[0]
            parts = [_select_candidates(parts, count)] if len(parts) > 8 else parts
            return parts, max(first[1], second[1])

        parts, largest = (rows or self._source).reduce(scan_block, combine=combine)
        if not parts:
            return self._working_set[:0], largest
        constraints = self._build_constraints(_select_candidates(parts, count))
        # In a row of huge values, the rounding error of an unscaled margin is huge too.
        return constraints[constraints @ direction[:, self._is_free].ravel() < threshold], largest

    def _sum_remaining_constraints(self, direction: Vector) -> Vector:
        """Return the sum of the constraints whose margins `direction` does not make positive."""
        compute_margins = self._make_margin_function(direction) if direction.any() else None

        def sum_block(block: Block) -> Vector:
            jacobian = self._compute_jacobian(block := self._subtract_rivals(block, direction))
            if compute_margins is not None:
                jacobian *= compute_margins(block) <= _MIN_POSITIVE_MARGIN
            unit = normalize_row_weights(copy_block(standardize_block(block, self._scaling, 1.0)))
            return np.asarray(unit.X.rmatvec(jacobian.sum(axis=1) * np.sqrt(unit.weights)))

        return self._source.reduce(sum_block)[:, self._is_free].ravel()

    def _add_constraints(self, constraints: Vector) -> bool:
        """Add to the working set, and return whether any constraint was new."""
        previous_count = len(self._working_set)
        distinct = {row.tobytes(): row for row in (*self._working_set, *constraints)}
        self._working_set = np.array([*distinct.values()]).reshape(-1, constraints.shape[1])
        return len(self._working_set) > previous_count

    def _make_tying_basis(self, width: int) -> Vector | None:
        """If the logits share their slopes, return each parameter's flattened direction."""
        if not self._family.shares_slopes:
            return None
        units = np.eye(len(self._family.get_param_columns(width)))
        return np.asarray(self._family.to_coefficients(units)).reshape(len(units), -1)

    def _solve(self, columns: Mask, objective: Vector | None) -> Vector | None:
        """Maximise `objective` · direction, or else the least margin, on the working set."""
        from scipy.optimize import linprog

        is_variable = np.tile(columns[self._is_free], len(self._guess))
        basis = self._make_tying_basis(int(columns.sum()))

        def to_variables(gradients: Vector) -> Vector:
            return (
                gradients[..., is_variable]
                if basis is None
                else gradients[..., is_variable] @ basis.T
            )

        constraints = to_variables(self._working_set)
        limits = np.tile(self._limits[:, columns], len(self._guess))
        limits = limits if basis is None else limits[:, abs(basis).argmax(axis=1)]
        # The last variable is the least margin.
        if objective is None:
            gains, max_margin = np.append(np.zeros(constraints.shape[1]), 1), 1
        else:
            gains, max_margin = np.append(to_variables(objective), 0), 0

        def solve_program() -> Vector | None:
            result = linprog(
                -gains,
                A_ub=np.column_stack([-constraints, np.ones(len(constraints))]),
                b_ub=np.zeros(len(constraints)),
                bounds=[*limits.T, (0, max_margin)],
                options={
                    "primal_feasibility_tolerance": 1e-10,
                    "time_limit": max(self._deadline - time.monotonic(), 0),
                },
            )
            if result.x is None or not result.success or gains @ result.x <= _MIN_POSITIVE_MARGIN:
                return None
            return result.x[:-1]

        if (solution := self._source.all_gather(solve_program)[0]) is None:
            return None
        direction = np.zeros_like(self._guess)
        solution = np.where(abs(solution) > _ROUNDING_ERROR, solution, 0)
        solution = solution if basis is None else solution @ basis
        direction[:, columns] = solution.reshape(len(direction), -1)
        return direction

    def _is_strictly_separating(self, direction: Vector) -> tuple[bool, bool]:
        """Return whether every margin is positive, and whether the working set has grown."""
        constraints, _ = self._scan(direction, _MIN_POSITIVE_MARGIN)
        margins = constraints @ direction[:, self._is_free].ravel()
        return bool(margins.min(initial=1) > _ROUNDING_ERROR), self._add_constraints(constraints)

    def _separate_strictly(self, columns: Mask) -> Vector | None:
        """Return a direction in `columns` under which every margin is positive."""
        while (direction := self._solve(columns, None)) is not None:
            is_separating, has_grown = self._is_strictly_separating(direction)
            if is_separating:
                return direction
            if not has_grown:
                break
        return None

    def _sparsify(self, direction: Vector) -> Vector | None:
        """Return a strictly separating direction in the fewest of the largest few columns."""
        magnitudes = abs(direction[:, 1:]).max(axis=0)
        ranking = 1 + np.argsort(-magnitudes)[: np.count_nonzero(magnitudes)]
        candidates = [
            np.isin(np.arange(len(self._is_free)), [0, *ranking[:count]]) & self._is_free
            for count in range(1, min(len(ranking), _MAX_SPARSE_COLUMNS + 1))
        ]
        # The sets are nested, so if the largest fails on the working set then all do.
        if candidates and self._solve(candidates[-1], None) is not None:
            for columns in candidates:
                if (sparse_direction := self._separate_strictly(columns)) is not None:
                    return sparse_direction
        return None

    def find_complete_direction(self) -> Vector | None:
        """Return a direction under which every margin is positive, in few columns if possible."""
        is_separating, _ = self._is_strictly_separating(self._guess)
        if (direction := self._sparsify(self._guess)) is None:
            if is_separating:
                return self._guess
            direction = self._separate_strictly(self._is_free)
        while direction is not None and (sparser := self._sparsify(direction)) is not None:
            direction = sparser
        return direction

    def _separate_weakly(self, objective: Vector) -> Vector | None:
        """Return a direction under which no margin is negative and some are positive."""
        while (direction := self._solve(self._is_free, objective)) is not None:
            violated, largest = self._scan(direction, -_ROUNDING_ERROR * abs(direction).sum())
            if not len(violated):
                return direction if largest > _MIN_POSITIVE_MARGIN else None
            if not self._add_constraints(violated):
                break
        return None

    def find_maximal_direction(self) -> Vector | None:
        """Return a weakly separating direction that makes positive every margin that any does."""
        total = np.zeros_like(self._guess)
        for _ in range(total.size):
            if (direction := self._separate_weakly(self._sum_remaining_constraints(total))) is None:
                break
            total += direction
        return total if total.any() else None

    def find_separated_rows(self, direction: Vector) -> Indices:
        """Return the rows whose margins are all positive; or if there are none, some positive."""
        compute_margins = self._make_margin_function(direction)
        threshold = 100 * _ROUNDING_ERROR * abs(direction).sum()

        def is_separated(block: Block, from_all_classes: bool) -> Mask:
            margins = compute_margins(self._subtract_rivals(block, direction))
            if from_all_classes:
                return np.asarray((margins > threshold).all(axis=0) & block.has_positive_weight)
            return np.asarray(((margins > threshold) & (margins < np.inf)).any(axis=0))

        rows = find_rows(self._source, is_separated, True)
        if any(self._source.all_gather(lambda: len(rows))):
            return rows
        return find_rows(self._source, is_separated, False)
