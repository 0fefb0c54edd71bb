"""Choosing the route. Each function here is pure."""

import functools
from collections.abc import Callable

from jaxlogreg.optimization.plan import thresholds
from jaxlogreg.optimization.plan.properties import (
    ACCELERATOR_STARTUP,
    TRANSFER_RATE,
    ProblemProperties,
)
from jaxlogreg.optimization.plan.route import Method, Placement, Plan, Preconditioner


@functools.lru_cache(64)
def make_plan(properties: ProblemProperties) -> Plan:
    placement = _choose_placement(properties)
    if placement != "device":
        properties = properties._replace(on_accelerator=False)
    is_compiled = placement == "device" and properties.is_off_host and properties.n_processes == 1
    # A working set changes its shape, so the host runs that solver.
    working_set = _uses_working_set(properties, placement)
    is_compiled &= not working_set
    is_jax = properties.is_traced or (
        is_compiled and properties.solver_is_traceable and not properties.solver_is_traced
    )
    cost, is_batch = properties.estimate_hessian_cost(), properties.n_members > 1
    is_copyable = properties.in_memory and properties.entry_count <= thresholds.MAX_COPIED_ENTRIES
    sample_rows = 0 if working_set else _choose_sample_size(properties, placement)

    needs_hessian = properties.solver_needs_hessian or properties.firth
    is_worthwhile = (
        properties.has_free_columns or cost <= thresholds.MAX_HESSIAN_COST or properties.is_traced
    )
    has_hessian = needs_hessian or (
        properties.is_hessian_within_limit() and is_worthwhile and not working_set
    )
    preconditioner: Preconditioner = "hessian"
    if not has_hessian or not (needs_hessian or _starts_with_hessian(properties, sample_rows)):
        preconditioner, sample_rows = _choose_approximation(properties), 0

    entry_count = properties.entry_count * (properties.n_classes - 1)
    is_small = entry_count <= thresholds.SMALL_ENTRIES
    newton_cost = thresholds.POLISHED_NEWTON_COST if is_small else thresholds.NEWTON_COST
    renews_hessian = properties.is_traced or (not (sample_rows or is_batch) and cost <= newton_cost)
    if (
        is_batch
        and has_hessian
        and properties.is_smooth
        and (is_small or properties.has_member_weights)
    ):
        renews_hessian = properties.hessian_dimension <= thresholds.MAX_MEMBER_NEWTON_DIMENSION
    if properties.has_member_targets:
        renews_hessian = preconditioner == "hessian" and properties.is_smooth
    method: Method = "quasi-newton"
    if not properties.is_smooth:
        method = "prox-newton"
    elif has_hessian and (properties.firth or renews_hessian):
        method = "newton"
    is_matrix_free = method == "quasi-newton" and preconditioner != "hessian"

    copies = properties.in_memory and not properties.is_dense
    if properties.is_dense and is_copyable:
        # A batch, or a solver that needs scaled columns, makes enough passes to repay a copy.
        is_brief = properties.solver_scales_itself and not is_batch
        max_entries = thresholds.SMALL_ENTRIES / (4 if is_brief else 1)
        copies = placement == "device" or properties.entry_count <= max_entries
    has_low_precision = is_matrix_free and properties.is_dense and not properties.is_traced
    uses_products = not has_hessian and (properties.has_free_columns or not properties.is_smooth)
    if is_batch:
        is_small = entry_count <= thresholds.POLISHED_BATCH_ENTRIES
        is_small &= not properties.has_member_weights
    return Plan(
        properties,
        "jax" if is_jax else "numpy",
        placement,
        method,
        preconditioner,
        has_hessian,
        cost,
        renews_hessian,
        sample_rows,
        copies=copies and not (placement == "device" and properties.is_off_host),
        search_precision=(
            "tf32"
            if has_low_precision and is_jax and properties.on_accelerator
            else "float32"
            if has_low_precision and placement == "memory" and is_copyable
            else "full"
        ),
        float32_hessians=placement != "device"
        and properties.is_dense
        and not properties.firth
        and properties.n_rows * properties.row_cost.gram > thresholds.FLOAT32_GRAM_NANOSECONDS,
        working_set=working_set,
        unit_variance=not properties.solver_scales_itself
        or (uses_products and not (properties.is_dense and working_set)),
        removes_redundancy=has_hessian and properties.precondition and properties.is_smooth,
        polish=is_small and ((has_hessian and not is_matrix_free) or working_set),
    )


def is_densified(n_rows: int, n_columns: int) -> bool:
    """Return whether sparse or categorical rows are so few that a dense copy is quicker."""
    return (
        n_columns <= thresholds.MAX_DENSIFIED_COLUMNS
        and n_rows * n_columns <= thresholds.MAX_DENSIFIED_ENTRIES
    )


def is_accelerator_faster(
    properties: ProblemProperties, n_fits: int, get_thread_count: Callable[[], int]
) -> bool:
    """Return whether `n_fits` on host data save more on a GPU than its start and the transfer cost.

    The properties are the host's, so the GPU need not be started to decide this.
    """
    plan = make_plan(properties)
    n_passes = 40.0
    if plan.sample_rows:
        n_passes = 6
    elif plan.preconditioner == "hessian":
        n_passes = 8 + 3 * plan.hessian_cost_in_passes
    # A member of a batch costs about a third of a fit alone, and threads scale less than linearly.
    time = n_passes * plan.properties.estimate_pass_time() * (2 + n_fits / properties.n_members) / 3
    overhead = ACCELERATOR_STARTUP + properties.entry_count / TRANSFER_RATE
    return bool(time > overhead and time / get_thread_count() ** 0.7 > overhead)


def choose_batch_size(properties: ProblemProperties, has_member_weights: bool) -> int:
    """Return the most members that one batch may have, which is 1 if they are best fitted alone."""
    as_batch = properties._replace(n_members=8, has_member_weights=has_member_weights)
    plan, dimension = make_plan(as_batch), properties.hessian_dimension + 1
    is_one_device = plan.placement != "stream" and properties.n_devices <= 1
    if properties.solver != "auto" or properties.n_processes > 1 or properties.row_cost.n_diagonal:
        return 1
    if has_member_weights:
        if not (is_one_device and (plan.has_hessian or not properties.has_free_columns)):
            return 1
        # Firth's correction needs each row's leverage in each member.
        by_row = properties.n_rows * (dimension if properties.firth else 1)
        by_member = max(by_row, dimension**2 if plan.has_hessian else dimension)
        size = plan.properties.costs.batch_entries // by_member
        return max(
            size, thresholds.MIN_RESAMPLE_BATCH * (by_member <= thresholds.MAX_MEMBER_ENTRIES), 1
        )
    if plan.backend == "jax":
        by_member = (
            dimension**2
            if plan.certificates == ("hessian",)
            else 4 * thresholds.LBFGS_MEMORY * dimension
        )
        # Once the logits fill a matrix product, warm starts gain more than shared passes do.
        by_logits = thresholds.MAX_DEVICE_BATCH_LOGITS // (properties.n_classes - 1)
        return max(min(4 * plan.properties.costs.batch_entries // by_member, by_logits), 1)
    if plan.preconditioner != "hessian" and properties.is_smooth:
        # Warm starts gain more than shared passes do, once a fit's logits fill a matrix product.
        is_shareable = properties.is_dense and not properties.has_free_columns
        max_logits = (
            thresholds.MAX_FIXED_GRAM_LOGITS if plan.has_fixed_gram else thresholds.MAX_BATCH_LOGITS
        )
        return max(max_logits // properties.n_classes, 1) if is_shareable else 1
    has_room = plan.has_hessian and dimension <= thresholds.MAX_SHARED_DIMENSION
    return thresholds.MAX_PATH_BATCH if has_room else 1


def choose_fold_batch_size(properties: ProblemProperties, n_folds: int) -> int:
    """Return the most penalties in a batch of all the folds, or 0 if a path on each is quicker."""
    as_batch = properties._replace(n_members=2 * n_folds, has_member_weights=True)
    plan, size = make_plan(as_batch), choose_batch_size(properties, True) // n_folds
    if make_plan(properties._replace(n_members=1)).working_set:
        return 0
    if plan.backend == "jax":
        by_logits = thresholds.MAX_DEVICE_BATCH_LOGITS // (n_folds * (properties.n_classes - 1))
        return min(size, by_logits)
    # On the host a batch saves only Python's overhead, and reads the held-out rows too.
    n_entries = properties.n_rows * (properties.n_classes - 1) ** 2
    return size if plan.method == "newton" and n_entries <= thresholds.MAX_FOLD_BATCH_ROWS else 0


def choose_label_batch_size(properties: ProblemProperties) -> int:
    """Return the most labels that one batch may have, which is 1 if they are best fitted alone."""
    plan, dimension = make_plan(properties), properties.hessian_dimension + 1
    if choose_batch_size(properties._replace(n_members=1, has_member_targets=False), True) == 1:
        is_long = properties.n_rows > thresholds.MAX_MEMBER_ENTRIES and properties.solver == "auto"
        is_plain = not (
            properties.firth or properties.row_cost.n_diagonal or not properties.is_smooth
        )
        if not (is_long and is_plain and properties.n_devices <= 1):
            return 1
    by_member = (
        dimension**2 if "hessian" in plan.certificates else thresholds.LBFGS_MEMORY * dimension
    )
    by_row = properties.n_rows * (dimension if properties.firth else 1)
    return max(thresholds.MAX_LABEL_BATCH_ENTRIES // max(4 * by_member, by_row), 1)


def _choose_placement(properties: ProblemProperties) -> Placement:
    if not properties.in_memory:
        # The host reads a batch about as fast as it could send it to a device.
        return "stream"
    is_compiled = properties.solver_is_traced and properties.n_processes == 1
    if properties.is_traced or properties.n_devices > 1 or is_compiled:
        return "device"
    return "device" if properties.on_accelerator and properties.fits_device_memory else "memory"


def _uses_working_set(properties: ProblemProperties, placement: Placement) -> bool:
    if not properties.has_l1 or properties.n_members > 1:
        return False
    if placement == "memory":
        is_costly = properties.estimate_hessian_cost() > thresholds.MAX_HESSIAN_COST
        return is_costly or properties.n_columns > thresholds.MAX_LASSO_COLUMNS
    # On a device, only dense columns are quicker to read once they are gathered.
    is_alone = properties.n_devices <= 1 and properties.n_processes == 1
    is_gatherable = properties.on_accelerator and properties.is_dense and is_alone
    is_traced = properties.is_traced or properties.solver_is_traced
    return (
        is_gatherable
        and not is_traced
        and properties.n_columns > thresholds.MAX_DEVICE_LASSO_COLUMNS
    )


def _choose_sample_size(properties: ProblemProperties, placement: Placement) -> int:
    """Each full pass then cuts the gap by a factor of about these rows over the parameters."""
    is_suited = properties.solver in ("auto", "prox-newton") and properties.n_members == 1
    is_suited &= properties.can_sample
    # A sample misses the rare levels of a category, whose Gram matrix is cheap anyway.
    if not is_suited or properties.firth or properties.is_traced or properties.row_cost.n_diagonal:
        return 0
    if placement == "device" and not properties.is_dense:
        return 0
    n_params = (properties.n_columns + 1) * (properties.n_classes - 1)
    size = min(max(600 * n_params, properties.n_rows // 24), properties.n_rows // 8)
    return size if size >= max(thresholds.MIN_ROWS_PER_PARAM * n_params, 4000) else 0


def _starts_with_hessian(properties: ProblemProperties, sample_rows: int) -> bool:
    if properties.has_member_targets and properties.is_smooth:
        # Labels differ too much in curvature to share a Hessian, so each forms its own or none.
        cost = properties.estimate_hessian_cost() * properties.n_members
        return cost <= thresholds.LABEL_NEWTON_COST
    max_cost = properties.costs.max_first_hessian_cost
    # With no more rows than columns, the penalty is all the curvature in most directions.
    is_wide = properties.has_l2 and properties.hessian_dimension > properties.n_rows / 2
    if is_wide and properties.estimate_hessian_cost() > max_cost / 6 and properties.n_members == 1:
        return False
    return properties.estimate_hessian_cost(sample_rows / properties.n_rows or 1) <= max_cost


def _choose_approximation(properties: ProblemProperties) -> Preconditioner:
    is_gram_cheap = properties.n_classes > 2 or (
        properties.is_dense and (properties.on_accelerator or properties.has_member_targets)
    )
    if properties.is_traced:
        return "diagonal"
    if is_gram_cheap and properties.n_columns <= properties.costs.max_gram_dimension:
        return "shared Gram"
    return "sketch" if properties.is_dense and properties.has_l2 else "diagonal"
