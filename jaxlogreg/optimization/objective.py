"""The objective as solvers see it: a function of one flat vector, or of one for each member."""

__lazy_modules__ = ["jaxlogreg.optimization.refinement"]

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Self

import jax
import numpy as np

from jaxlogreg.backends.arrays import (
    STATIC,
    Array,
    Indices,
    PerMember,
    Scalar,
    get_epsilon,
    is_traced,
    xp,
)
from jaxlogreg.backends.batches import BatchResult, MemberCache
from jaxlogreg.backends.compilation import Static
from jaxlogreg.data.base import Rows, Sample, maximum
from jaxlogreg.matrices.base import Gram, to_square
from jaxlogreg.models import cost
from jaxlogreg.models.families.base import Family
from jaxlogreg.models.penalties.base import Penalty
from jaxlogreg.optimization import block_maps
from jaxlogreg.optimization.factorization import HessianFactorization, factorize
from jaxlogreg.optimization.linear import LinearModel, compute_row_smoothness, whole_smoothness
from jaxlogreg.optimization.pass_counter import Counter, NullCounter
from jaxlogreg.optimization.plan import Plan, make_plan
from jaxlogreg.optimization.plan.thresholds import MAX_INVERSE_ERROR, MAX_KEPT_LOGITS
from jaxlogreg.optimization.point import Point
from jaxlogreg.optimization.refinement import refine_newton_step

_UNCOUNTED = NullCounter()


@dataclass(eq=False)
class Objective:
    """J in the solver's own variables. docs/solvers.md describes what a solver may use.

    For a batch, `params` has a row for each member, and so has each array of a `Point`.
    """

    # Standardised, with weights that sum to 1 over all the data.
    rows: Rows
    family: Family
    penalty: Penalty
    # The parameters that are held at zero, if any are.
    absent_mask: Array | None
    tol: Scalar
    total_weight: Scalar
    # For each parameter, how far rounding it moves the logits, in units of its last digit.
    sensitivity: Array
    plan: Plan = field(metadata=STATIC)
    n_rows: int = field(metadata=STATIC)
    # The unpenalised columns, the intercept's among them, or None for all. Unknown if traced.
    unpenalised_columns: Static | None = None
    # For each member, a factor on each row's weight. The products sum to 1.
    member_weights: Array | None = None
    # Each member's index in `member_weights`, if members share them.
    weight_indices: Array | None = None
    # For each member, its own y.
    member_targets: Array | None = None
    # Give the plan's sample, in float32 or not; and the rows in the plan's search precision.
    draw_sample: Callable[[Static], Sample] | None = None
    get_search_rows: Callable[[], Rows] | None = None
    # Gives X'X, which it computes once, if the plan has a fixed Gram matrix.
    get_gram: Callable[[], Array] | None = None
    # The fraction of the data that one pass reads, and the largest factor on a row's weight.
    pass_size: float = field(default=1.0, metadata=STATIC)
    multiplicity: float = field(default=1.0, metadata=STATIC)
    has_float32_rows: bool = field(default=False, metadata=STATIC)
    # A Hessian with a larger relative error than this is formed again, on whitened columns.
    refine_above: float = field(default=math.inf, metadata=STATIC)
    # Whether the start is known to be nearer the optimum than a sample's optimum is.
    starts_near: bool = field(default=False, metadata=STATIC)
    counter: Counter = _UNCOUNTED

    is_sum_over_rows = True

    @property
    def n_params(self) -> int:
        return len(self.sensitivity)

    @property
    def width(self) -> int:
        """The number of columns, with the intercept's."""
        return self.plan.properties.n_columns + 1

    @property
    def param_columns(self) -> Indices:
        return self.family.get_param_columns(self.width)

    @property
    def free_columns(self) -> Indices | None:
        if self.unpenalised_columns is None:
            return None
        columns = self.unpenalised_columns.value
        return np.arange(self.width) if columns is None else np.array(columns)

    @property
    def batch_shape(self) -> tuple[int, ...]:
        for by_member in (self.weight_indices, self.member_weights, self.member_targets):
            if by_member is not None:
                return by_member.shape[:1]
        return self.penalty.curvature.shape[:-1]

    @property
    def refines_hessian(self) -> bool:
        return self.refine_above < math.inf

    @property
    def member_rows(self) -> Rows:
        """The rows with each member's weights and y."""
        return self._get_member_rows(None)

    def _get_member_rows(self, members: Indices | None) -> Rows:
        rows, weights, targets = self.rows, self.member_weights, self.member_targets
        if weights is not None:
            indices = self.weight_indices
            if members is not None:
                weights, indices = (
                    (weights[members], None) if indices is None else (weights, indices[members])
                )
            rows = rows.map(block_maps.weight_members, weights, indices)
        if targets is not None:
            rows = rows.map(
                block_maps.set_targets, targets if members is None else targets[members]
            )
        return rows

    def without_members(self) -> Self:
        """Return it with the rows' own weights and y for every member."""
        return replace(self, member_weights=None, weight_indices=None, member_targets=None)

    def exclude_absent(self, mask: Array) -> Array:
        return mask if self.absent_mask is None else mask & ~self.absent_mask

    @functools.cached_property
    def _caches(self) -> dict[Callable[..., BatchResult], MemberCache]:
        return {}

    def reduce_members(self, function: Callable[..., BatchResult], params: Array) -> BatchResult:
        """Return the sum of `function(block, family, params)`, which is a tuple of arrays."""
        if params.ndim == 1:
            return self.member_rows.reduce(function, self.family, params)

        def compute(params: Array, members: Indices | None) -> BatchResult:
            return self._get_member_rows(members).reduce(function, self.family, params)

        return self._caches.setdefault(function, MemberCache()).evaluate(compute, params)

    def evaluate(self, params: Array) -> Point:
        """Return the cost and gradient, in one pass."""
        self.counter.add(self.pass_size, 0, self.has_float32_rows)
        return self.compute_point(params)

    def compute_point(self, params: Array) -> Point:
        """Return what `evaluate` does, without counting it."""
        params = params if is_traced(params) else np.asarray(params)
        return self.make_point(params, *self.reduce_members(cost.compute_first_order, params))

    def make_point(self, params: Array, mean_loss: PerMember, loss_gradient: Array) -> Point:
        penalty = self.penalty
        smooth = loss_gradient + penalty.curvature * params
        if smooth.ndim > params.ndim:
            params = xp.broadcast_to(params, smooth.shape)
        total = cost.compute_cost(mean_loss, penalty, params)
        return Point(params, total, penalty.subgradient(params, smooth), smooth)

    def cost(self, params: Array) -> Array:
        """Return the cost, for code that takes its own derivatives. Each call counts as a pass."""

        @jax.custom_jvp
        def compute_cost(params: Array) -> PerMember:
            return self.compute_point(params).cost

        @compute_cost.defjvp
        def differentiate(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
            point = self.compute_point(primals[0])
            return point.cost, point.grad @ tangents[0]

        self.counter.add(self.pass_size)
        return compute_cost(params)

    def hessian(self, params: Array) -> tuple[Point, Gram]:
        """Return the point, and the Hessian of the loss alone, in one pass."""
        self.counter.add(self.pass_size, self.multiplicity == 1, self.has_float32_rows)
        is_float32 = self.plan.float32_hessians
        function = cost.compute_float32_second_order if is_float32 else cost.compute_second_order
        mean_loss, gradient, gram = self.reduce_members(function, params)
        point = self.make_point(params, mean_loss, gradient)
        return point, self.family.regularize_hessian(gram, self.penalty)

    def compute_shared_hessian(
        self, params: Array, member: PerMember = None
    ) -> tuple[Point, Gram, Array]:
        """Return every member's point, one Hessian for all, and the parameters at which it is.

        Those are `member`'s, by default the middle one's. For a single fit, this is `hessian`.
        """
        if params.ndim == 1 and self.member_weights is None:
            return *self.hessian(params), params
        centre = (
            params if params.ndim == 1 else params[len(params) // 2 if member is None else member]
        )
        gram = self.without_members().hessian(centre)[1]
        return self.evaluate(params), gram, centre

    def square_hessian(self, params: Array) -> Array:
        """Return the Hessian of all but the `l1` term, in one pass."""
        return to_square(self.hessian(params)[1]) + xp.diag(self.penalty.curvature)

    @property
    def rounding(self) -> float:
        """The relative error of a Hessian's entries, which grows with the number of rows."""
        if self.plan.float32_hessians or self.has_float32_rows:
            return 4 * 2.0**-23
        return get_epsilon(self.sensitivity) * max(math.sqrt(self.n_rows) / 100, 1)

    def factorize(self, gram: Gram, fixed_mask: Array | None = None) -> HessianFactorization:
        if self.absent_mask is not None:
            fixed_mask = self.absent_mask if fixed_mask is None else fixed_mask | self.absent_mask
        return factorize(gram, self.penalty.curvature, fixed_mask, self.rounding)

    def evaluate_with_hessian(self, params: Array, fixed_mask: Array | None = None) -> Point:
        """Return the point with its factored Hessian, and a Newton step outside `fixed_mask`.

        With a `fixed_mask`, which must cover the kinks, the Hessian includes the non-smooth term's.
        """
        point, gram = self.hessian(params)
        if fixed_mask is not None and not self.penalty.is_piecewise_linear:
            gram = to_square(gram) + self.penalty.compute_term_curvature(params).to_matrix()
        point = point.with_factorization(self.factorize(gram, fixed_mask))
        if self.refines_hessian and self.penalty.is_smooth and self.is_sum_over_rows:
            return refine_newton_step(self, point)
        return point

    def with_hessian_refinement(self, max_error: float = MAX_INVERSE_ERROR) -> Self:
        """For outliers, enormous weights and nearly collinear columns, at three times the cost."""
        return replace(
            self, plan=self.plan._replace(float32_hessians=False), refine_above=max_error
        )

    def hessian_product(self, params: Array, vector: Array) -> Array:
        """Return H·vector without forming H, in one pass."""
        return self._multiply_by_hessian(self.member_rows, params, vector)

    def _multiply_by_hessian(self, rows: Rows, params: Array | None, vector: Array) -> Array:
        self.counter.add(self.pass_size)
        product = rows.reduce(cost.compute_hessian_product, self.family, params, vector)
        return product + self.penalty.curvature * vector

    @property
    def _can_keep_logits(self) -> bool:
        """Whether all rows' logits are few enough to store. If not, each pass computes them."""
        count = self.n_rows * self.family.n_outputs
        return self.family.n_outputs == 1 or count <= MAX_KEPT_LOGITS

    def hessian_at(self, params: Array) -> Callable[[Array], Array]:
        """Return a function for many products at one point: rows in memory keep their curvature."""
        rows = self.member_rows.map(
            cost.cache_curvature, self.family, params, cache=self._can_keep_logits
        )
        return functools.partial(self._multiply_by_hessian, rows, None)

    def compute_max_logit_change(self, params: Array, steps: Array) -> Array:
        """Return how far each of a stack of `steps` moves a row that has curvature. One pass."""
        self.counter.add(self.pass_size)
        arguments = self.family, params, steps
        return self.member_rows.reduce(cost.compute_max_logit_change, *arguments, combine=maximum)

    def prox(self, params: Array, step_size: Scalar) -> Array:
        """Return the x with the least ‖x − params‖² / (2·step_size) plus the `l1` term."""
        return self.penalty.prox(params, step_size)

    @property
    def smoothness(self) -> Array:
        """A Lipschitz constant of the smooth part's gradient, for a batch of any one row."""
        return compute_row_smoothness(self)

    @property
    def whole_smoothness(self) -> Array:
        """The same for all the rows together, which is far smaller."""
        return whole_smoothness(self)

    @property
    def linear(self) -> LinearModel:
        if not self.is_sum_over_rows:
            raise ValueError(
                "Firth's penalty is not a sum over rows, so this solver cannot take it"
            )
        return LinearModel(self)

    def batch(self, indices: Array) -> Self:
        """Return it on the rows at `indices`. For random ones, its gradient is unbiased."""
        if not self.is_sum_over_rows:
            raise ValueError("Firth's penalty is not a sum over rows, so it has no minibatches")
        indices = xp.atleast_1d(indices)
        rows = self.rows.take(indices).map(block_maps.scale_weights, self.n_rows / len(indices))
        return self._restrict_to_rows(rows, len(indices), self.n_rows / len(indices))

    def _restrict_to_rows(self, rows: Rows, n_rows: int, multiplicity: float) -> Self:
        return replace(
            self,
            rows=rows,
            n_rows=n_rows,
            pass_size=self.pass_size * n_rows / self.n_rows,
            multiplicity=self.multiplicity * multiplicity,
        )

    @functools.cached_property
    def hessian_objective(self) -> Self:
        """The objective whose Hessians `auto` forms: that of the plan's sample, or this one."""
        if not self.plan.sample_rows or self.draw_sample is None:
            return self
        is_float32 = self.plan.float32_hessians
        return replace(
            self._restrict_to_rows(*self.draw_sample(Static(is_float32))),
            plan=self.plan._replace(sample_rows=0, float32_hessians=False, renews_hessian=True),
            has_float32_rows=is_float32,
            draw_sample=None,
        )

    def thin(self, stride: int) -> Self:
        """Return it on one row in every `stride`."""
        rows = self.member_rows.gather(block_maps.thin_block, Static(stride))
        thinned = self._restrict_to_rows(rows, self.n_rows // stride, stride)
        return thinned.without_members()

    def restrict_to_columns(
        self, columns: Indices, params: Array | None = None
    ) -> tuple["Objective", Indices]:
        """Return it on `columns`, the intercept's among them; and the indices of its parameters.

        The other parameters stay at `params`, or at zero. Their penalty is left out of the cost.
        """
        is_kept = np.isin(self.param_columns, columns)
        indices, fraction = np.flatnonzero(is_kept), len(columns) / self.width
        others, properties = None if params is None else params * ~is_kept, self.plan.properties
        row_cost = properties.row_cost._replace(
            product=properties.row_cost.product * fraction,
            gram=properties.row_cost.gram * fraction**2,
            n_diagonal=0,
        )
        plan = make_plan(properties._replace(n_columns=len(columns) - 1, row_cost=row_cost))
        arguments, free = (self.family, Static(tuple(columns.tolist())), others), self.free_columns
        # Only rows in memory, and a sample or a working set on a device, keep those columns.
        is_sample = self.multiplicity > 1 and plan.backend == "jax" and properties.n_devices <= 1
        if is_sample and params is not None:
            self.counter.add(self.pass_size / 2)
        is_gathered = self.plan.working_set and plan.placement == "device" and params is None
        cache = params is None or is_sample or self._can_keep_logits
        restricted = replace(
            self,
            rows=self.rows.gather(block_maps.take_columns, columns)
            if is_gathered
            else self.rows.map(block_maps.restrict_block, *arguments, cache=cache),
            penalty=self.penalty.take(indices),
            absent_mask=None if self.absent_mask is None else self.absent_mask[indices],
            sensitivity=self.sensitivity[indices],
            unpenalised_columns=None
            if free is None
            else Static(tuple(np.flatnonzero(np.isin(columns, free)).tolist())),
            plan=plan._replace(
                sample_rows=0, float32_hessians=plan.float32_hessians and self.plan.float32_hessians
            ),
            pass_size=self.pass_size
            * (fraction if plan.placement == "memory" or is_sample or is_gathered else 1),
            draw_sample=None,
            get_search_rows=None,
            get_gram=None,
        )
        return restricted, indices

    def to_original_units(self, value: PerMember) -> PerMember:
        """Return the cost as the docs define it."""
        return value


def register_objective[T: type[Objective]](kind: T) -> T:
    """Make it a pytree. The counter stays on the host."""
    fields = [f for f in kind.__dataclass_fields__.values() if f.name != "counter"]
    data, static = ([f.name for f in fields if bool(f.metadata) == kept] for kept in (False, True))
    return jax.tree_util.register_dataclass(kind, data, static, drop_fields=["counter"])


register_objective(Objective)
