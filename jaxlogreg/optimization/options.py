"""What is minimised, and how."""

from typing import NamedTuple

import numpy as np

from jaxlogreg.backends.arrays import Array, Indices, PerMember, is_traced, xp
from jaxlogreg.data.placement import Devices
from jaxlogreg.models.families.base import Family, Loss
from jaxlogreg.models.families.binomial import Binomial, logistic_loss
from jaxlogreg.models.penalties.base import Penalty, PenaltyType
from jaxlogreg.models.penalties.bounds import BoundedElasticNet
from jaxlogreg.models.penalties.elastic_net import ElasticNet
from jaxlogreg.models.penalties.group_lasso import GroupLasso
from jaxlogreg.optimization.solver import Solver


def _may_be_positive(values: PerMember) -> bool:
    if type(values) is float:
        return values > 0
    return is_traced(values) or bool(np.any(values > 0))


class Model(NamedTuple):
    """What is minimised. `l2` and `l1` may be traced, or differ among a batch's members."""

    family: Family
    l2: PerMember = 0.0
    l1: PerMember = 0.0
    # One for each column of the design.
    penalty_factors: Array | None = None
    standardize: bool = False
    intercept: bool = True
    firth: bool = False
    weights_are: str | None = None
    # Columns that are held at zero, because earlier ones already span them.
    aliased: tuple[int, ...] = ()
    penalty_type: PenaltyType = ElasticNet
    # For each column of the design. Either both bounds are None or neither is.
    lower_bounds: Array | None = None
    upper_bounds: Array | None = None
    l1_groups: Indices | None = None
    label_smoothing: float = 0.0

    @property
    def loss(self) -> Loss | None:
        """The user's `loss=`, if there is one."""
        is_own = type(self.family) is Binomial and self.family.loss is not logistic_loss
        return self.family.loss if is_own else None

    @property
    def _has_factor(self) -> bool:
        return self.penalty_factors is None or _may_be_positive(self.penalty_factors)

    @property
    def has_l2(self) -> bool:
        return _may_be_positive(self.l2) and self._has_factor

    @property
    def has_l1(self) -> bool:
        return _may_be_positive(self.l1) and self._has_factor

    @property
    def is_penalised(self) -> bool:
        return self.has_l2 or self.has_l1

    @property
    def has_bounds(self) -> bool:
        return self.lower_bounds is not None

    @property
    def is_regularized(self) -> bool:
        """Whether a penalty or a bound may hold the fit away from the likelihood's maximum."""
        return self.is_penalised or self.has_bounds

    def find_bounded_free_columns(self) -> Indices:
        """Return the indices of the columns that have a finite bound and no penalty."""
        if self.lower_bounds is None or self.upper_bounds is None:
            return np.arange(0)
        is_free = self.make_penalty(len(self.lower_bounds)).is_free[1:]
        return np.flatnonzero(is_free & np.isfinite([self.lower_bounds, self.upper_bounds]).any(0))

    @property
    def is_traced(self) -> bool:
        return is_traced(self.l2, self.l1, self.penalty_factors)

    @property
    def has_free_columns(self) -> bool:
        if not self.is_penalised or self.is_traced:
            return True
        return self.penalty_factors is not None and not self.penalty_factors.all()

    def make_penalty(self, n_columns: int, column_stds: Array | None = None) -> Penalty:
        """Return it for the intercept and then each column, in the columns' own units."""
        factors = np.ones(n_columns) if self.penalty_factors is None else self.penalty_factors
        factors = xp.concatenate([np.zeros(1, factors.dtype), factors])
        l2, l1 = self.l2, self.l1
        if getattr(l2, "ndim", 0) or getattr(l1, "ndim", 0):
            l2, l1 = (values[:, None] for values in np.broadcast_arrays(l2, l1))
        penalty = self.penalty_type(l2 * factors, l1 * factors if self.has_l1 else None)
        if column_stds is not None:
            # A constant column keeps its penalty, which then sends its coefficient to 0.
            stds = xp.where(column_stds > 0, column_stds, 1)
            penalty = penalty.rescale(xp.concatenate([xp.ones_like(stds[..., :1]), stds], -1))
        if self.l1_groups is not None and penalty.l1 is not None:
            groups, n_outputs = np.append(-1, self.l1_groups), self.family.n_outputs
            return GroupLasso.weight_by_size(penalty.curvature, penalty.l1, groups, n_outputs)
        if self.lower_bounds is None or self.upper_bounds is None:
            return penalty
        infinity = np.full(1, np.inf, factors.dtype)
        lower = xp.concatenate([-infinity, self.lower_bounds])
        upper = xp.concatenate([infinity, self.upper_bounds])
        return BoundedElasticNet(penalty.curvature, penalty.l1, lower, upper)


class SolverOptions(NamedTuple):
    """How it is minimised."""

    solver: Solver
    solver_name: str
    tol: PerMember = 1e-8
    max_iter: PerMember = 500
    # In the shape of the coefficients, in the columns' own units.
    init: Array | None = None
    precondition: bool = True
    devices: Devices = ()


class Workload(NamedTuple):
    """The fits that one problem will serve."""

    # All of them, which decides whether a GPU repays its start; and the size of one batch.
    n_fits: int = 1
    n_members: int = 1
    has_member_weights: bool = False
    # Whether the rows go where a compiled solver needs them, whichever solver this is.
    is_for_compiled_solver: bool = False
    has_member_targets: bool = False
