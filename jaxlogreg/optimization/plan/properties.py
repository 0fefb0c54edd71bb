"""The properties of a problem that decide its route, and the cost model of each backend."""

from typing import NamedTuple

from jaxlogreg.matrices.base import RowCost
from jaxlogreg.optimization.plan import thresholds


class CostModel(NamedTuple):
    """What the hardware takes, in nanoseconds, or as a multiple of `RowCost`'s single CPU core."""

    pass_overhead: float
    hessian_overhead: float
    # The speed-ups of a pass for one logit, of each further logit, of a Gram and a factorization.
    pass_speed: float
    logit_speed: float
    gram_speed: float
    factor_speed: float
    # Past this cost in passes, a start without a Hessian is quicker.
    max_first_hessian_cost: float
    # The largest Gram matrix that serves as a preconditioner.
    max_gram_dimension: int
    # The entries of a batch's weights or Hessians.
    batch_entries: int
    # Without a Hessian an iteration is this many steps, so that `max_iter` goes about as far.
    steps_per_iteration: int
    # The step at which a preconditioner is first formed again, and the factor to each later one.
    first_refresh: int
    refresh_factor: int


_HOST = CostModel(40_000, 40_000, 1, 1, 1, 1, 60, 1024, 2**18, 20, 2, 3)
# An H100: matrix products are cheap, and each kernel launch or synchronisation is expensive.
_ACCELERATOR = CostModel(100_000, 500_000, 100, 300, 200, 150, 10, 8192, 2**26, 40, 3, 4)
# Starting a GPU and compiling a fit for it, in nanoseconds; and its link, in entries a nanosecond.
ACCELERATOR_STARTUP, TRANSFER_RATE = 5e9, 1.2


class ProblemProperties(NamedTuple):
    n_rows: int
    n_columns: int
    row_cost: RowCost
    n_classes: int = 2
    is_dense: bool = True
    has_l2: bool = False
    has_l1: bool = False
    has_bounds: bool = False
    # Whether some column has no penalty.
    has_free_columns: bool = True
    firth: bool = False
    has_row_weights: bool = False
    # Whether the loss on a sample of the rows is like the loss on all of them.
    can_sample: bool = True
    in_memory: bool = True
    # Whether the whole fit is traced, as it is by `solve`.
    is_traced: bool = False
    n_processes: int = 1
    # Those that the user named, or that hold X.
    n_devices: int = 0
    on_accelerator: bool = False
    fits_device_memory: bool = True
    # The size of the batch, and whether its members weight the rows differently.
    n_members: int = 1
    has_member_weights: bool = False
    # Whether each member has its own y.
    has_member_targets: bool = False
    solver: str = "auto"
    # Whether it is written in jax.numpy, and whether it can run on the JAX backend.
    solver_is_traced: bool = False
    solver_is_traceable: bool = True
    solver_needs_hessian: bool = False
    # Whether it is indifferent to the columns' scales.
    solver_scales_itself: bool = True
    precondition: bool = True

    @property
    def is_smooth(self) -> bool:
        return not (self.has_l1 or self.has_bounds)

    @property
    def entry_count(self) -> float:
        return self.n_rows * self.row_cost.entry_count

    @property
    def hessian_dimension(self) -> int:
        """Of the square part of a Hessian, without the intercepts."""
        if self.n_classes == 2 and not self.firth:
            return self.n_columns - self.row_cost.n_diagonal
        return self.n_columns * (self.n_classes - 1)

    @property
    def is_off_host(self) -> bool:
        """Whether rows on a device are anywhere but in one piece in the host's memory."""
        return self.on_accelerator or self.n_devices > 1

    @property
    def costs(self) -> CostModel:
        return _ACCELERATOR if self.on_accelerator else _HOST

    def is_hessian_within_limit(self, limit: int = thresholds.MAX_HESSIAN_DIMENSION) -> bool:
        dimension = self.hessian_dimension
        return (
            dimension <= limit
            and self.n_classes <= thresholds.MAX_HESSIAN_CLASSES
            and dimension * self.row_cost.n_diagonal <= thresholds.MAX_EDGE_ENTRIES
        )

    def estimate_pass_time(self) -> float:
        """Return it in nanoseconds, for the whole batch."""
        costs, n_logits = self.costs, (self.n_classes - 1) * self.n_members
        # Several logits share one read of X.
        read = 2 * self.row_cost.product * (1 if n_logits == 1 else 2) / costs.pass_speed
        by_logit = (self.row_cost.product / 4 * (n_logits > 1) + 3) * n_logits / costs.logit_speed
        return self.n_rows * (read + by_logit) + costs.pass_overhead

    def estimate_hessian_cost(self, row_fraction: float = 1.0) -> float:
        """Return it in passes over all the rows, for a Hessian of `row_fraction` of them."""
        costs, n_logits, dimension = self.costs, self.n_classes - 1, self.hessian_dimension
        by_row = self.row_cost.gram * n_logits * (n_logits + 1) / 2 + 4 * (n_logits**2 - 1)
        factoring = dimension**2 * (dimension + 4 * self.row_cost.n_diagonal) / 30
        if self.n_members > 1 and self.has_l2 and self.is_smooth:
            # Ridges that share a Hessian need its eigenvectors.
            factoring *= 5
        time = (
            row_fraction * self.n_rows * by_row / costs.gram_speed + factoring / costs.factor_speed
        )
        return (time + costs.hessian_overhead) / self.estimate_pass_time()
