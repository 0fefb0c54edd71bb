"""scikit-learn's `LogisticRegression`, fitted by jaxlogreg."""

__lazy_modules__ = ["sklearn.metrics"]

from collections.abc import Hashable, Mapping
from typing import TYPE_CHECKING, Literal, Self, cast

import jax
import numpy as np
from jax.tree_util import Partial
from numpy.typing import ArrayLike, NDArray

from jaxlogreg.api.assembly import as_fit
from jaxlogreg.api.options import params_shape, read_options
from jaxlogreg.api.prediction import (
    Predict,
    get_logits,
    is_label_predictor,
    predict_labels,
    predict_on_device,
    predict_table,
)
from jaxlogreg.api.result import Fit
from jaxlogreg.backends.arrays import Array, Indices, Vector, xp
from jaxlogreg.backends.dlpack import import_array
from jaxlogreg.backends.threads import host_compute_context
from jaxlogreg.data.base import Block
from jaxlogreg.data.memory import Table
from jaxlogreg.data.placement import is_device_resident
from jaxlogreg.diagnosis.fit_loop import fit_and_diagnose
from jaxlogreg.errors import SeparationError, warn
from jaxlogreg.imports import import_optional
from jaxlogreg.inputs.columns import Level
from jaxlogreg.inputs.gathering import require_rows
from jaxlogreg.inputs.labels import Labels, read_labels
from jaxlogreg.inputs.resident_inputs import read_resident_inputs
from jaxlogreg.inputs.schema import Schema
from jaxlogreg.inputs.validation import (
    as_array,
    as_design,
    as_number,
    as_weights,
    make_row_count_error,
)
from jaxlogreg.matrices.base import is_sparse
from jaxlogreg.models.families.registry import make_family
from jaxlogreg.optimization.options import Model, SolverOptions
from jaxlogreg.optimization.solver import Solver
from jaxlogreg.solvers.runner import RunOptions

if TYPE_CHECKING or import_optional("sklearn", "sklearn", "jaxlogreg.sklearn"):
    from scipy.sparse import csr_array, sparray, spmatrix
    from sklearn.base import BaseEstimator, ClassifierMixin
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.metrics import accuracy_score
    from sklearn.utils import Tags
    from sklearn.utils.class_weight import compute_class_weight
    from sklearn.utils.multiclass import check_classification_targets
    from sklearn.utils.validation import check_is_fitted, validate_data

type Features = ArrayLike | sparray | spmatrix
type Deprecated = Literal["deprecated"]

DEPRECATED: Deprecated = "deprecated"
_SKLEARN_SOLVERS = (
    "lbfgs",
    "liblinear",
    "newton-cd",
    "newton-cd-gram",
    "newton-cg",
    "newton-cholesky",
    "sag",
    "saga",
)
# Replaces alpha=0 where no unique finite optimum exists, since scikit-learn returns a fit there.
_FALLBACK_ALPHA = 1e-6
# The optimal intercept of a class with zero weight is −∞. This far below the others' mean, it
# changes their probabilities by less than float64's rounding error.
_ABSENT_CLASS_LOGIT_MARGIN = 40.0
_VALIDATION_OPTIONS = {"accept_sparse": "csr", "ensure_all_finite": False}


class LogisticRegression(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """Takes the parameters of scikit-learn 1.10. `alpha` is 1 / `C`, which is deprecated.

    Any of its solvers' names means `auto`, and `tol` means a relative gap in the cost of
    min(tol², 1e-8). The intercept is never penalised. `dual`, `intercept_scaling` and
    `random_state` have no effect. Rows are matched by position, whatever their index.

    >>> from jaxlogreg.sklearn import LogisticRegression
    >>> model = LogisticRegression(alpha=0.1).fit([[0], [1], [2], [3]], list("aabb"))
    >>> model.predict([[3]]).tolist()
    ['b']
    """

    def __init__(
        self,
        *,
        alpha: float = 1.0,
        C: float | Deprecated = DEPRECATED,
        l1_ratio: float = 0.0,
        dual: bool | Deprecated = DEPRECATED,
        tol: float = 1e-4,
        fit_intercept: bool = True,
        intercept_scaling: float | Deprecated = DEPRECATED,
        class_weight: Mapping[Hashable, float] | Literal["balanced"] | None = None,
        random_state: int | np.random.RandomState | None = None,
        solver: str | Solver = "auto",
        max_iter: int = 100,
        verbose: int = 0,
        warm_start: bool = False,
    ) -> None:
        self.alpha = alpha
        self.C = C
        self.l1_ratio = l1_ratio
        self.dual = dual
        self.tol = tol
        self.fit_intercept = fit_intercept
        self.intercept_scaling = intercept_scaling
        self.class_weight = class_weight
        self.random_state = random_state
        self.solver = solver
        self.max_iter = max_iter
        self.verbose = verbose
        self.warm_start = warm_start

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def fit(self, X: Features, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        self._check_deprecated_params()
        matrix, labels = self._validate_training_data(X, y)
        params, n_iter = self._estimate_params(*self._read_rows(matrix, labels, sample_weight))
        self._set_coefficients(params, matrix.dtype)
        self.n_iter_ = np.array([n_iter], np.int32)
        return self

    def _validate_training_data(self, X: Features, y: ArrayLike) -> tuple[Array, Array]:
        """scikit-learn's checks would copy an array on a device to the host, so it skips them."""
        X, y = import_array("X", X), import_array("y", y)
        if not is_device_resident(X):
            return validate_data(self, X, y, **_VALIDATION_OPTIONS)  # type: ignore[no-any-return]
        require_rows(row_count := as_design(X).shape[0], False)
        validate_data(self, X, y, skip_check_array=True)
        if np.shape(y) != (row_count,):
            raise make_row_count_error("y", np.shape(y), row_count)
        return X, y if is_device_resident(y) else np.asarray(y)

    def _set_coefficients(self, params: Vector, X_dtype: np.dtype) -> None:
        params = params.astype(np.float32 if X_dtype == np.float32 else np.float64)
        self.intercept_: Vector = params[:, 0].copy()
        self.coef_: Vector | csr_array = params[:, 1:].copy()

    def _read_rows(
        self, X: Array, y: Array, sample_weight: ArrayLike | None
    ) -> tuple[Table, Labels]:
        """Return the weighted rows and their labels, and set `classes_` and `solver_`."""
        is_unweighted = sample_weight is None and self.class_weight is None
        if is_unweighted and (resident := read_resident_inputs(X, y, None, None)):
            labels = resident.make_labels(None, None, is_checked=False)
            self.classes_, self.solver_ = labels.classes, self._get_solver_name(*X.shape)
            return resident.make_table(labels), labels
        if (y := np.asarray(y)).dtype.kind not in "biu":
            check_classification_targets(y)
        target, labels = read_labels(y, len(y), is_checked=False)
        classes = labels.classes.astype(y.dtype)
        weights = self._compute_row_weights(y, target, classes, sample_weight)
        table = Table(Block(as_design(X), target, weights), len(classes))
        self.classes_, self.solver_ = classes, self._get_solver_name(*table.shape)
        return table, labels

    def _compute_row_weights(
        self,
        y: NDArray[Level],
        target: Indices,
        classes: NDArray[Level],
        sample_weight: ArrayLike | None,
    ) -> Vector | float:
        if np.isscalar(sample_weight):
            sample_weight = np.full(len(y), sample_weight)
        weights = as_weights(sample_weight, len(y))
        if weights is not None and not weights.any():
            raise ValueError("sample_weight must have at least one weight that is not zero")
        if self.class_weight is None:
            return 1.0 if weights is None else weights
        # "balanced" divides by each class's weight.
        with np.errstate(divide="ignore"):
            class_weights = compute_class_weight(
                self.class_weight, classes=classes, y=y, sample_weight=weights
            )
        row_weights = np.asarray(class_weights).take(target)
        if weights is not None:
            row_weights = np.where(weights > 0, row_weights, 0) * weights
        if not row_weights.any():
            raise ValueError("class_weight leaves no row with a weight that is not zero")
        return as_weights(row_weights, len(y))  # type: ignore[return-value]

    def _check_deprecated_params(self) -> None:
        if self.C != DEPRECATED:
            if self.alpha != 1:
                raise ValueError(
                    f"set either alpha or the deprecated C, but not both: alpha={self.alpha!r}, "
                    f"C={self.C!r}"
                )
            warn("'C' was deprecated in scikit-learn 1.10. Pass alpha=1 / C.", FutureWarning)
        for name in ("dual", "intercept_scaling"):
            if getattr(self, name) != DEPRECATED:
                warn(f"{name!r} was deprecated in scikit-learn 1.10. Remove it.", FutureWarning)

    def _get_alpha(self) -> float:
        if self.C == DEPRECATED:
            return as_number("alpha", self.alpha)
        return 0.0 if np.inf == self.C else 1 / as_number("C", self.C, positive=True)

    def _get_l1_ratio(self) -> float:
        return as_number("l1_ratio", self.l1_ratio, at_most=1)

    def _get_solver_name(self, n_rows: int, n_columns: int) -> str | Solver:
        """Return the solver that scikit-learn would select, which is valid in both libraries."""
        if self.solver != "auto":
            return self.solver
        if not (self._get_alpha() and self._get_l1_ratio()):
            return "lbfgs"
        return "newton-cd" if n_columns > n_rows else "newton-cd-gram"

    def _estimate_params(self, table: Table, labels: Labels) -> tuple[Vector, int]:
        """Return params (a row a class, or one row for two classes) and the iteration count."""
        init, is_present = self._get_warm_start(table), table.class_weights > 0
        if is_present.all() or not self.fit_intercept:
            return self._minimize_cost(table, labels, init)
        params, n_iter = np.zeros((table.n_classes, 1 + table.shape[1])), 0
        if is_present.sum() > 1:
            rows = np.flatnonzero(is_present.take(table.block.y))
            block = table.block.take(rows)
            target, labels = read_labels(block.y, len(rows), is_checked=False)
            present_table = Table(block._replace(y=target), len(labels.classes))
            present_params, n_iter = self._minimize_cost(
                present_table, labels, None, is_multinomial_pair=present_table.n_classes == 2
            )
            params[is_present] = (
                present_params * [[-0.5], [0.5]] if len(present_params) == 1 else present_params
            )
        else:
            table.require_finite()
        # For any row, the largest logit is at least the mean logit.
        params[~is_present] = params[is_present].mean(axis=0)
        params[~is_present, 0] -= _ABSENT_CLASS_LOGIT_MARGIN
        return np.diff(params, axis=0) if table.n_classes == 2 else params, n_iter

    def _minimize_cost(
        self, table: Table, labels: Labels, init: Vector | None, is_multinomial_pair: bool = False
    ) -> tuple[Vector, int]:
        def fit_with_alpha(alpha: float) -> Fit:
            strength, ratio = alpha / table.row_stats.total_weight, self._get_l1_ratio()
            # In a multinomial model each of two classes has ±coef / 2, which halves the L2 penalty.
            l2 = (1 - ratio) * strength / (1 + is_multinomial_pair)
            schema = Schema(labels, table.shape[1])
            options = self._read_options(table, schema, ratio * strength, l2, init)
            run_options = RunOptions(progress=bool(self.verbose))
            with host_compute_context():
                return as_fit(*fit_and_diagnose(table, schema, *options, run_options), schema)

        if init is None and self.max_iter == 0:
            # With max_iter=0 the result is the initial value, which in scikit-learn is zero.
            init = np.zeros(params_shape(table))
        alpha = self._get_alpha()
        if not alpha and table.shape[1] > table.row_stats.n_positive_weight:
            alpha = _warn_and_get_fallback_alpha("X has more columns than rows")
        try:
            fit = fit_with_alpha(alpha)
        except SeparationError as error:
            fit = fit_with_alpha(
                _warn_and_get_fallback_alpha(f"The data has {error.kind} separation")
            )
        if not fit.converged:
            warn(f"The fit did not converge. {fit.status.message}", ConvergenceWarning)
        params = np.atleast_2d(fit.params)
        if not (fit.is_binary or fit.is_penalised):
            params = params - params.mean(axis=0)
        return params, fit.n_iter

    def _read_options(
        self, table: Table, schema: Schema, l1: float, l2: float, init: Vector | None = None
    ) -> tuple[Model, SolverOptions]:
        return read_options(
            table.X.stored()[0],
            table,
            schema,
            intercept=self.fit_intercept,
            solver="auto" if self.solver in _SKLEARN_SOLVERS else self.solver,
            tol=min(max(as_number("tol", self.tol) ** 2, 1e-14), 1e-8),
            max_iter=self.max_iter,
            l1=l1,
            l2=l2,
            init=init,
        )

    def _get_warm_start(self, table: Table) -> Vector | None:
        if not (self.warm_start and hasattr(self, "coef_")):
            return None
        params = self._stack_params()
        params[..., 0] *= self.fit_intercept
        return params if params.shape == params_shape(table) else None

    def _stack_params(self) -> Vector:
        """Build params from `coef_` and `intercept_`, which users may have set or sparsified."""
        coef = np.atleast_2d(_to_dense(self.coef_))
        params = np.empty((len(coef), 1 + coef.shape[1]))
        params[:, 0], params[:, 1:] = self.intercept_, coef
        return params[0] if len(params) == 1 else params

    def sparsify(self) -> Self:
        """Convert `coef_` to a sparse array."""
        check_is_fitted(self)
        self.coef_ = csr_array(self.coef_)
        return self

    def densify(self) -> Self:
        """Convert `coef_` to a NumPy array."""
        check_is_fitted(self)
        self.coef_ = _to_dense(self.coef_)
        return self

    def _predict_blocks(self, raw_X: Features, predict: Predict) -> Array:
        check_is_fitted(self)
        X, params = import_array("X", raw_X), self._stack_params()
        if is_on_device := is_device_resident(X):
            as_design(X)
        X = validate_data(
            self, X, reset=False, skip_check_array=is_on_device, **_VALIDATION_OPTIONS
        )
        if X.shape[1] != params.shape[-1] - 1:
            raise ValueError(f"X has {X.shape[1]} features, but coef_ has {params.shape[-1] - 1}")
        if is_on_device and (result := predict_on_device(raw_X, None, params, predict)) is not None:
            return result
        is_float32 = X.dtype == np.float32 == getattr(self.coef_, "dtype", None)

        def predict_in_dtype(logits: Vector) -> Array:
            predictions = predict(logits)
            return (
                predictions.astype(np.float32)
                if is_float32 and predictions.dtype.kind == "f" and not is_label_predictor(predict)
                else predictions
            )

        rows = Block(as_design(X), np.empty(X.shape[0], bool))
        return predict_table(
            Table(rows, max(np.size(self.intercept_), 2)), params, predict_in_dtype
        )

    def decision_function(self, X: Features) -> Vector:
        return self._predict_blocks(X, Partial(get_logits))

    def predict(self, X: Features) -> NDArray[Level]:
        check_is_fitted(self)
        classes, predict = np.asarray(self.classes_), Partial(_choose_class_indices)
        if classes.dtype.kind in "biuf":
            return self._predict_blocks(X, Partial(predict_labels, classes, predict))
        return classes.take(as_array("X", self._predict_blocks(X, predict)))

    def score(self, X: Features, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Return the mean accuracy. scikit-learn computes it, on the host."""
        vectors = map(
            import_array, ("y", "X", "sample_weight"), (y, self.predict(X), sample_weight)
        )
        y, predicted, weights = (np.asarray(v) if isinstance(v, jax.Array) else v for v in vectors)
        return float(accuracy_score(y, predicted, sample_weight=weights))

    def predict_proba(self, X: Features) -> Vector:
        return self._predict_blocks(X, Partial(_compute_probabilities))

    def predict_log_proba(self, X: Features) -> Vector:
        return self._predict_blocks(X, Partial(_compute_log_probabilities))


def _to_dense(coef: Vector | csr_array) -> Vector:
    return np.asarray(cast(csr_array, coef).toarray() if is_sparse(coef) else coef)


def _choose_class_indices(logits: Array) -> Array:
    return logits > 0 if logits.ndim == 1 else logits.argmax(axis=0)


def _compute_log_probabilities(logits: Array) -> Array:
    return xp.log(_compute_probabilities(logits))


def _compute_probabilities(logits: Array) -> Array:
    return make_family(2 if logits.ndim == 1 else len(logits)).compute_probabilities(logits)


def _warn_and_get_fallback_alpha(reason: str) -> float:
    message = f"{reason}, so alpha=0 has no unique optimum. Using alpha={_FALLBACK_ALPHA:g}."
    warn(message, ConvergenceWarning)
    return _FALLBACK_ALPHA
