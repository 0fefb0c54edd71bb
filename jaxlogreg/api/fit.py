"""`fit`, for scripts: it checks input, diagnoses, raises or warns, and returns NumPy values."""

from typing import Unpack

from jaxlogreg.api.assembly import as_fit, warn_of_faults
from jaxlogreg.api.options import Options, list_options, make_data, read_options, read_rows
from jaxlogreg.api.result import Fit
from jaxlogreg.backends.threads import host_compute_context
from jaxlogreg.diagnosis.multilabel import fit_model
from jaxlogreg.inputs.containers import Container
from jaxlogreg.inputs.validation import as_flag
from jaxlogreg.inputs.weights import infer_weight_type
from jaxlogreg.optimization.problem import Problem, build_problem
from jaxlogreg.optimization.status import Status
from jaxlogreg.solvers.auto import DEFAULT_OPTIONS
from jaxlogreg.solvers.runner import Outcome, RunOptions, solve_problem

# A likelihood-ratio statistic is the difference of two deviances, and is to be right to 0.001.
_DEVIANCE_ERROR = 4e-4


@list_options()
def fit(
    X: Container,
    y: Container = None,
    *,
    l2: float = 0.0,
    l1: float = 0.0,
    trace: bool = False,
    distributed: bool = False,
    progress: bool | None = None,
    **options: Unpack[Options],
) -> Fit:
    """Minimise J(a) = the mean negative log-likelihood + (l2/2)·‖coef‖² + l1·‖coef‖₁.

    Args:
        X: an array, sparse matrix or data frame of (rows, columns), with no column of ones; or a
            `Stream`, which holds y too; or a formula, with its table as y. It is never changed.
        y: labels of two or more classes, or proportions in [0, 1] with `weights` as the trials.
            With `family`, it may be a matrix, a table or a list of column names.
            Beside a data frame, a column's name stands for y, `weights` or `offset`.
        l2: the penalty, which spares the intercept. The textbook's λ is `l2 = λ / rows`.
        l1: the lasso penalty, which gives exact zeros. With `l2` it is the elastic net.
        family: "binomial" or "multinomial", by default according to y; or a `Family`.
            With a matrix y: "multinomial" for soft labels, or "multilabel" for 0/1 columns.
            "ordinal" is the proportional-odds model, and "conditional" is for matched `groups`.
        groups: for family="conditional", a label for each row, or a column's name.
        standardize: penalise each coefficient times its column's standard deviation.
        penalty_factors: multiply each column's penalty; 0 leaves it free. A dict names some.
        l1_groups: makes `l1` the group lasso, l1·Σ √(group size)·‖the group's coef‖₂. A label for
            each column, or "terms", or "classes" for each column across the classes.
        lower_bounds, upper_bounds: on the coefficients, never the intercept. One number, one for
            each column, or a dict that names some.
        penalty_type: a subclass of `Penalty`, whose non-smooth term `l1` then scales.
        weights: how much each row counts.
        weights_are: "counts" or "sampling". Errors and tests need it if weights are whole numbers.
        offset: added to each row's logit.
        intercept: False holds it at 0.
        class_weight: "balanced", or a dict of factors on the weights of each class's rows.
        label_smoothing: the fraction of each row's label that is spread over all the classes.
        positive: of two classes, the one to model; by default the later in order.
        baseline: of more classes, the one whose coefficients are 0; by default the first.
        missing: "drop" leaves out rows that lack a value that the model uses.
        unseen: for a new level at prediction: "error", "baseline" (coefficient 0) or "nan".
        firth: Firth's bias-reduced fit, which is finite even on separated data.
        loss: a convex jax.numpy function of one (logit, y), in place of the logistic loss.
        solver: a name such as "auto", "newton" or "lbfgs", a solver object, or an optax
            transformation. docs/solvers.md lists them.
        tol: `converged` means that (J − J*) / J* ≤ tol, where J* is the minimum.
        max_iter: by default, a number that suits the solver.
        init: the start, intercept first; or an earlier fit, matched by class and column names.
        precondition: centre and scale inside the solver. It never changes the answer.
        trace: record every iteration in `Fit.trace`.
        device: "cpu", "gpu", a JAX device or a list of them; by default where X is.
        distributed: every process of `jax.distributed` makes this call, with its own rows.
        progress: force the progress bar on or off.

    Raises:
        SeparationError: the best unpenalised coefficients are infinite.

    >>> import jaxlogreg as jlr
    >>> model = jlr.fit([[0], [0], [0], [1], [1], [1]], ["no", "no", "yes", "no", "yes", "yes"])
    >>> model.predict_proba([[1]]).round(3).tolist()
    [[0.333, 0.667]]
    """
    data = make_data(fit, X, y, options)
    source, schema = read_rows(data, options, distributed)
    model, solver_options = read_options(X, source, schema, l2=l2, l1=l1, **options)
    run_options = RunOptions(as_flag("trace", trace), progress)
    with host_compute_context():
        outcome, problem = fit_model(source, schema, model, solver_options, run_options)
        outcome = _refine_min_cost(outcome, problem)
        # Different processors may round differently, and all processes must have the same fit.
        result = as_fit(source.all_gather(lambda: outcome)[0], problem, schema, data)
    warn_of_faults(result, source)
    return result


def _refine_min_cost(outcome: Outcome, problem: Problem) -> Outcome:
    """`lr_test` needs J* to an absolute accuracy, which with much weight `tol` does not give."""
    source, model = problem.source, problem.model
    max_error = _DEVIANCE_ERROR / (2 * source.row_stats.total_weight)
    if not outcome.min_cost_error > max_error or outcome.status is not Status.CONVERGED:
        return outcome
    has_no_test = model.is_regularized or model.firth or not model.family.is_logistic
    has_no_test |= model.label_smoothing > 0 or bool(outcome.labels)
    if has_no_test or infer_weight_type(source.row_stats, model.weights_are) == "sampling":
        return outcome
    tol, run_stats = max(max_error / outcome.cost, 1e-14), outcome.run_stats
    options = DEFAULT_OPTIONS._replace(tol=tol, devices=problem.options.devices)
    refined = solve_problem(build_problem(source, model, options).with_start(outcome.params, True))
    passes = run_stats.check_passes + refined.run_stats.passes + refined.run_stats.check_passes
    outcome = outcome._replace(run_stats=run_stats._replace(check_passes=passes))
    is_better = refined.min_cost_error < outcome.min_cost_error
    return outcome._replace(least_cost=refined.least_cost) if is_better else outcome
