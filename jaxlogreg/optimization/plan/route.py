"""The route of a fit."""

import enum
from typing import Literal, NamedTuple

from jaxlogreg.optimization.plan import thresholds
from jaxlogreg.optimization.plan.properties import ProblemProperties

type Placement = Literal["memory", "stream", "device"]
type Method = Literal["newton", "quasi-newton", "prox-newton"]
type Preconditioner = Literal["hessian", "shared Gram", "sketch", "diagonal"]
# By the Hessian that the solver holds; by the penalty's strong convexity; by a new Hessian.
type CertificateKind = Literal["solver", "penalty", "hessian"]


class Signal(enum.IntEnum):
    """Why a solver asks for another plan."""

    NONE = 0
    # A Hessian is singular to within its rounding error.
    SINGULAR = 1
    # The approximation to the full Hessian is no longer the quicker way.
    SLOW = 2
    # The sample is separated, or nearly so.
    SEPARATED = 3


class Plan(NamedTuple):
    """The route of a fit. It prints in plain words."""

    properties: ProblemProperties
    backend: Literal["numpy", "jax"]
    placement: Placement
    # What `auto` is.
    method: Method
    preconditioner: Preconditioner
    # Whether a Hessian of all rows and columns may be formed, and what it costs in passes.
    has_hessian: bool
    hessian_cost_in_passes: float
    # Whether every step forms a Hessian.
    renews_hessian: bool
    # The rows that give the start and the Hessian, or 0.
    sample_rows: int
    # Whether passes read a standardised copy of X.
    copies: bool
    # The precision of the search's products. The certificate's are always float64.
    search_precision: Literal["full", "float32", "tf32"]
    float32_hessians: bool
    working_set: bool
    # Whether the columns are scaled to unit variance, and not just to about unit size.
    unit_variance: bool
    removes_redundancy: bool
    # Whether to continue until the coefficients are right to a millionth of their errors.
    polish: bool

    @property
    def is_batch(self) -> bool:
        return self.properties.n_members > 1

    @property
    def has_low_precision_passes(self) -> bool:
        """A GPU's pass for one logit is bound by memory, so TF32 would not shorten it."""
        has_many_logits = self.is_batch or self.properties.n_classes > 2
        return self.search_precision == "float32" or (
            self.search_precision == "tf32" and has_many_logits
        )

    @property
    def has_fixed_gram(self) -> bool:
        """Whether the preconditioner is X'X times a mean curvature, which all steps, penalties and
        labels share. With many classes, weighting each row gains no steps and costs two passes.
        """
        properties = self.properties
        has_many_logits = (
            properties.has_member_targets
            or properties.n_classes >= thresholds.MIN_FIXED_GRAM_CLASSES
        )
        return has_many_logits and self.preconditioner == "shared Gram" and self.backend == "numpy"

    @property
    def thins_sample(self) -> bool:
        """Whether a smaller sample gives the sample's start. On a GPU it would only add code."""
        n_params = (self.properties.n_columns + 1) * (self.properties.n_classes - 1)
        min_rows = thresholds.SAMPLE_THINNING * max(thresholds.MIN_ROWS_PER_PARAM * n_params, 1000)
        return self.backend == "numpy" and self.sample_rows >= min_rows

    @property
    def can_switch_to_hessian(self) -> bool:
        """Whether `auto` starts on an approximate Hessian, which it may ask to replace."""
        properties = self.properties
        has_approximation = self.sample_rows > 0 or (
            self.method == "quasi-newton" and self.preconditioner != "hessian"
        )
        is_own = properties.solver in ("auto", "prox-newton") and not properties.is_traced
        return is_own and has_approximation and self.has_hessian and not self.is_batch

    @property
    def certificates(self) -> tuple[CertificateKind, ...]:
        """The kinds to try, cheapest first."""
        properties = self.properties
        is_penalised, is_host = properties.has_l1 or properties.has_l2, self.backend == "numpy"
        if not self.has_hessian:
            return ("solver", "penalty")
        if self.is_batch and self.method != "newton":
            if properties.has_member_targets and properties.is_smooth:
                return ("hessian",) if properties.has_free_columns else ("penalty",)
            if is_host and (properties.has_member_weights or properties.has_member_targets):
                # No other member's Hessian bounds a resample's curvature.
                return ("hessian",)
            if is_host and (self.preconditioner == "hessian" or not properties.is_smooth):
                return ("solver", "penalty") if is_penalised else ("solver",)
            # Members that lie far apart have too little curvature in common.
            return ("hessian",) if properties.has_free_columns else ("penalty",)
        # On the JAX backend each kind lengthens the compilation, so a rare one is left out.
        has_own_hessian = self.sample_rows or self.preconditioner == "hessian"
        tries_penalty = is_penalised and (is_host or properties.has_l1 or not has_own_hessian)
        kinds: tuple[CertificateKind, ...] = ("solver", "penalty") if tries_penalty else ("solver",)
        return kinds if self.can_switch_to_hessian else (*kinds, "hessian")

    def fall_back(self, signal: Signal) -> "Plan":
        """Return the plan to continue with after `signal`, which is this one if none can help."""
        if signal is Signal.SINGULAR and self.float32_hessians:
            return self._replace(float32_hessians=False)
        if not self.can_switch_to_hessian:
            return self
        return self._replace(sample_rows=0, preconditioner="hessian", search_precision="full")

    def __repr__(self) -> str:
        properties, parts = self.properties, [self.properties.solver]
        if properties.solver in ("auto", "prox-newton"):
            parts = [_METHOD_NAMES[self.method if properties.solver == "auto" else "prox-newton"]]
            if self.method == "quasi-newton" and properties.solver == "auto":
                name = _PRECONDITIONER_NAMES[self.preconditioner]
                is_shared = self.preconditioner == "shared Gram" and properties.n_classes > 2
                parts.append(f"preconditioned by {name}{' for all classes' * is_shared}")
            if self.sample_rows:
                parts.append(f"from a sample of {self.sample_rows:,} rows")
            if self.is_batch:
                parts.append("in a batch")
            if self.working_set:
                parts.append("on a working set of columns")
        if self.has_hessian and properties.hessian_dimension < properties.n_columns:
            parts.append(f"with {properties.row_cost.n_diagonal:,} levels eliminated")
        return f"{', '.join(parts)}; rows {self._describe_placement()}"

    def _describe_placement(self) -> str:
        properties = self.properties
        if properties.is_traced:
            return "in one compiled program"
        where = {"memory": "in memory", "stream": "streamed"}.get(self.placement, "on one device")
        if self.placement == "device" and properties.n_devices > 1:
            where = f"on {properties.n_devices} devices"
        elif self.placement == "device" and properties.on_accelerator:
            where = "on one accelerator"
        elif not properties.fits_device_memory:
            where += ", since they do not fit on the accelerator"
        return where + f" in {properties.n_processes} processes" * (properties.n_processes > 1)


_METHOD_NAMES = {"newton": "Newton", "quasi-newton": "L-BFGS", "prox-newton": "proximal Newton"}
_PRECONDITIONER_NAMES = {
    "hessian": "a Hessian",
    "shared Gram": "one Gram",
    "sketch": "a sketch of the Hessian",
    "diagonal": "the Hessian's diagonal",
}
