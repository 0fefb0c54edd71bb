"""scikit-learn's `LogisticRegressionCV`, with each fold's path fitted by jaxlogreg."""

__lazy_modules__ = [
    "jaxlogreg.model_selection.grids",
    "jaxlogreg.model_selection.paths",
    "sklearn.metrics",
    "sklearn.model_selection",
]

import copy
import inspect
import numbers
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import TYPE_CHECKING, Literal, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from jaxlogreg.api.assembly import as_fit
from jaxlogreg.backends.arrays import Indices, Vector
from jaxlogreg.backends.threads import host_compute_context
from jaxlogreg.data.memory import Table
from jaxlogreg.errors import warn
from jaxlogreg.imports import import_optional
from jaxlogreg.inputs.columns import Level
from jaxlogreg.inputs.labels import Labels
from jaxlogreg.inputs.schema import Schema
from jaxlogreg.inputs.validation import as_count, as_number, as_penalties
from jaxlogreg.model_selection.grids import Grid
from jaxlogreg.model_selection.paths import follow_path
from jaxlogreg.optimization.solver import Solver
from jaxlogreg.sklearn.estimator import (
    DEPRECATED,
    Deprecated,
    Features,
    LogisticRegression,
)

if TYPE_CHECKING or import_optional("sklearn", "sklearn", "jaxlogreg.sklearn"):
    from sklearn import get_config
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.metrics import get_scorer
    from sklearn.model_selection import check_cv
    from sklearn.utils.metadata_routing import (
        UNUSED,
        MetadataRouter,
        MethodMapping,
        process_routing,
    )

type Scorer = Callable[..., float]


class LogisticRegressionCV(LogisticRegression):
    """Chooses `alpha` and `l1_ratio` by cross-validation, with the parameters of scikit-learn 1.10.

    `n_jobs` has no effect, since each fit uses every core. The rest is as in `LogisticRegression`.

    >>> import jaxlogreg as jlr
    >>> from jaxlogreg.sklearn import LogisticRegressionCV
    >>> X, y = jlr.datasets.independent(150, 12)
    >>> LogisticRegressionCV(alphas=[1e4, 3], scoring="neg_log_loss").fit(X, y).alpha_
    3.0
    """

    warm_start = False
    # `score` only forwards it to the scorer.
    __metadata_request__score = {"sample_weight": UNUSED}  # noqa: RUF012

    def __init__(
        self,
        *,
        alphas: int | ArrayLike = 10,
        Cs: int | ArrayLike | Deprecated = DEPRECATED,
        l1_ratios: ArrayLike = (0.0,),
        fit_intercept: bool = True,
        cv: object = None,
        dual: bool | Deprecated = DEPRECATED,
        scoring: str | Scorer | None = "warn",
        solver: str | Solver = "auto",
        tol: float = 1e-4,
        max_iter: int = 100,
        class_weight: Mapping[Hashable, float] | Literal["balanced"] | None = None,
        n_jobs: int | None = None,
        verbose: int = 0,
        refit: bool = True,
        intercept_scaling: float | Deprecated = DEPRECATED,
        random_state: int | np.random.RandomState | None = None,
        use_legacy_attributes: bool | Deprecated = DEPRECATED,
    ) -> None:
        self.alphas = alphas
        self.Cs = Cs
        self.l1_ratios = l1_ratios
        self.fit_intercept = fit_intercept
        self.cv = cv
        self.dual = dual
        self.scoring = scoring
        self.solver = solver
        self.tol = tol
        self.max_iter = max_iter
        self.class_weight = class_weight
        self.n_jobs = n_jobs
        self.verbose = verbose
        self.refit = refit
        self.intercept_scaling = intercept_scaling
        self.random_state = random_state
        self.use_legacy_attributes = use_legacy_attributes

    def fit(
        self, X: Features, y: ArrayLike, sample_weight: ArrayLike | None = None, **params: object
    ) -> Self:
        """`params` go to the splitter and the scorer, if metadata routing is enabled."""
        self._check_deprecated_params()
        split_params, score_params = self._route_params("fit", sample_weight, params)
        self.alphas_ = self._get_alphas()
        self.l1_ratios_ = as_penalties("l1_ratios", self.l1_ratios)
        as_number("l1_ratios", self.l1_ratios_.max(), at_most=1)
        matrix, y = self._validate_training_data(X, y)
        y = np.asarray(y)
        table, labels = self._read_rows(matrix, y, sample_weight)
        table.require_finite()
        if self.class_weight is not None and not get_config()["enable_metadata_routing"]:
            score_params = {"sample_weight": table.block.weights}
        folds = list(check_cv(self.cv, y, classifier=True).split(matrix, y, **split_params))
        shape = len(folds), len(self.l1_ratios_), len(self.alphas_)
        scorer = _bind_classes(self._get_scorer(), self.classes_)
        paths = np.empty(
            (*shape, table.n_classes if table.n_classes > 2 else 1, table.shape[1] + 1)
        )
        self.scores_, self.n_iter_ = np.empty(shape), np.empty(shape, np.int32)
        for fold_index, pair in enumerate(folds):
            train, test = (np.arange(len(y))[rows] for rows in pair)
            training, test_rows = table.take(train), (matrix[test], y[test])
            test_params = {
                name: _take_rows(value, test, len(y)) for name, value in score_params.items()
            }
            for ratio_index, ratio in enumerate(self.l1_ratios_.tolist()):
                estimator = self._make_estimator(1.0, ratio)
                for alpha_index, fitted, n_iter in _fit_path(
                    estimator, training, labels, self.alphas_
                ):
                    index = fold_index, ratio_index, alpha_index
                    paths[index], self.n_iter_[index] = fitted, n_iter
                    estimator._set_coefficients(fitted, matrix.dtype)
                    self.scores_[index] = scorer(estimator, *test_rows, **test_params)
        self._set_coefficients(self._choose_params(table, labels, paths), matrix.dtype)
        # scikit-learn puts the intercept last.
        paths = np.roll(paths, -1, -1) if self.fit_intercept else paths[..., 1:]
        self.coefs_paths_: Vector | dict[Level, Vector] = (paths := paths.astype(self.coef_.dtype))
        if self.use_legacy_attributes is True:
            self._convert_to_legacy_attributes(paths)
        return self

    def _choose_params(self, table: Table, labels: Labels, paths: Vector) -> Vector:
        """Set `alpha_` and `l1_ratio_` by the first best score. Return the final params."""
        scores = np.nan_to_num(self.scores_, nan=-np.inf).reshape(len(paths), -1)
        best = scores.sum(0).argmax() if self.refit else scores.argmax(1)
        ratio_indices, alpha_indices = np.unravel_index(best, self.scores_.shape[1:])
        self.alpha_ = float(self.alphas_[alpha_indices].mean())
        l1_ratio = float(self.l1_ratios_[ratio_indices].mean())
        self.l1_ratio_: float | Vector = l1_ratio
        mean: Vector = paths[np.arange(len(paths)), ratio_indices, alpha_indices].mean(0)
        if not self.refit:
            return mean
        estimator = self._make_estimator(self.alpha_, l1_ratio)
        estimator._set_coefficients(mean, mean.dtype)
        estimator.warm_start = self.alpha_ > 0
        return estimator._estimate_params(table, labels)[0]

    def _convert_to_legacy_attributes(self, paths: Vector) -> None:
        classes = self.classes_[1:] if len(self.classes_) == 2 else self.classes_
        paths, scores = paths.swapaxes(1, 2), self.scores_.swapaxes(1, 2)
        self.coefs_paths_ = dict(zip(classes, np.moveaxis(paths, -2, 0), strict=True))
        self.scores_ = dict.fromkeys(classes, scores)  # type: ignore[assignment]
        self.n_iter_ = self.n_iter_.swapaxes(1, 2)[None]
        self.l1_ratio_ = np.full(len(classes), self.l1_ratio_)

    @property
    def C_(self) -> float | Vector:
        """1 / `alpha_`, which replaces it."""
        inverse = 1 / self.alpha_ if self.alpha_ else np.inf
        warn("'C_' was deprecated in scikit-learn 1.10. Use 1 / alpha_.", FutureWarning)
        return np.full_like(self.l1_ratio_, inverse) if np.ndim(self.l1_ratio_) else inverse

    @property
    def Cs_(self) -> Vector:
        """1 / `alphas_`, which replaces it."""
        with np.errstate(divide="ignore"):
            inverses = 1 / self.alphas_
        warn("'Cs_' was deprecated in scikit-learn 1.10. Use 1 / alphas_.", FutureWarning)
        return inverses

    def _make_estimator(self, alpha: float, l1_ratio: float) -> LogisticRegression:
        names = "fit_intercept", "solver", "tol", "max_iter", "verbose"
        options = {name: getattr(self, name) for name in names}
        estimator = LogisticRegression(alpha=alpha, l1_ratio=l1_ratio, **options)
        estimator.classes_ = self.classes_
        return estimator

    def _check_deprecated_params(self) -> None:
        if not _is_unset(self.Cs) and not (np.isscalar(self.alphas) and self.alphas == 10):
            raise ValueError("set either alphas or the deprecated Cs, but not both")
        for name in ("Cs", "dual", "intercept_scaling", "use_legacy_attributes"):
            if not _is_unset(getattr(self, name)):
                advice = "Pass alphas=1 / Cs" if name == "Cs" else "Remove it"
                warn(f"{name!r} was deprecated in scikit-learn 1.10. {advice}.", FutureWarning)
        if self.scoring == "warn":
            warn(
                "The default value of the parameter 'scoring' is accuracy, and scikit-learn 1.11 "
                "changes it to 'neg_log_loss'. Pass scoring= to choose one.",
                FutureWarning,
            )

    def _get_alphas(self) -> Vector:
        name, values = ("alphas", self.alphas) if _is_unset(self.Cs) else ("Cs", self.Cs)
        if isinstance(values, numbers.Integral):
            return np.logspace(4, -4, as_count(name, values))
        return as_penalties("alphas", values if name == "alphas" else 1 / np.asarray(values, float))

    def _get_alpha(self) -> float:
        return float(self.alphas_.max())

    def _get_l1_ratio(self) -> float:
        return float(self.l1_ratios_.max())

    def _get_scorer(self) -> Scorer:
        scorer: Scorer = get_scorer("accuracy" if self.scoring in (None, "warn") else self.scoring)
        return scorer

    def _route_params(
        self, method: str, sample_weight: ArrayLike | None, params: dict[str, object]
    ) -> tuple[dict[str, object], dict[str, object]]:
        """Return the keyword arguments of the splitter and of the scorer."""
        weights = {} if sample_weight is None else {"sample_weight": sample_weight}
        if get_config()["enable_metadata_routing"]:
            routed = process_routing(self, method, **weights, **params)
            return routed.splitter.get("split", {}), routed.scorer.score
        if params:
            raise ValueError(
                f"Passing {sorted(params)} to {method} is only supported if "
                "enable_metadata_routing=True, which sklearn.set_config sets"
            )
        return {}, {**weights}

    def score(
        self, X: Features, y: ArrayLike, sample_weight: ArrayLike | None = None, **params: object
    ) -> float:
        """Return the score by `scoring`."""
        return self._get_scorer()(
            self, X, y, **self._route_params("score", sample_weight, params)[1]
        )

    def get_metadata_routing(self) -> MetadataRouter:
        to_split = MethodMapping().add(caller="fit", callee="split")
        to_score = MethodMapping().add(caller="fit", callee="score")
        router = MetadataRouter(owner=self).add_self_request(self)
        router.add(splitter=self.cv, method_mapping=to_split)
        to_score.add(caller="score", callee="score")
        return router.add(scorer=self._get_scorer(), method_mapping=to_score)


def _is_unset(value: object) -> bool:
    return isinstance(value, str) and value == DEPRECATED


def _bind_classes(scorer: Scorer, classes: NDArray[Level]) -> Scorer:
    """Return a scorer that knows every class, since a fold's test rows may lack some."""
    if not (hasattr(scorer, "_score_func") and hasattr(scorer, "_kwargs")):
        return scorer
    parameters, known = inspect.signature(scorer._score_func).parameters, {"labels": classes}
    if len(classes) == 2 and "pos_label" in parameters and parameters["pos_label"].default is None:
        known["pos_label"] = classes[1]
    bound = copy.copy(scorer)
    bound._kwargs = {name: known[name] for name in known if name in parameters} | scorer._kwargs
    return bound


def _take_rows(value: object, rows: Indices, row_count: int) -> object:
    """Return a scorer's argument for `rows`, if it has an entry for each row."""
    array = np.asarray(value)
    return array[rows] if array.shape[:1] == (row_count,) else value


def _fit_path(
    estimator: LogisticRegression, table: Table, labels: Labels, alphas: Vector
) -> Iterator[tuple[int, Vector, int]]:
    """Yield each alpha's index, params and iteration count, and set it on `estimator`."""
    # The estimator alone handles an absent class, and no penalty on separated rows.
    is_shared = (alphas > 0) & table.class_weights.all() & (estimator.max_iter > 0)
    if is_shared.any():
        strengths, ratio = alphas[is_shared] / table.row_stats.total_weight, estimator.l1_ratio
        grid = Grid("l1" if ratio else "l2", ratio * strengths, (1 - ratio) * strengths)
        schema = Schema(labels, table.shape[1])
        options = estimator._read_options(table, schema, l1=grid.l1.max(), l2=grid.l2.max())
        with host_compute_context():
            results = follow_path(table, schema, *options, grid)
            fits = {index: as_fit(outcome, problem, schema) for index, outcome, problem in results}
        for grid_index, index in enumerate(np.flatnonzero(is_shared).tolist()):
            if not (fit := fits[grid_index]).converged:
                warn(f"The fit did not converge. {fit.status.message}", ConvergenceWarning)
            estimator.alpha = float(alphas[index])
            yield index, np.atleast_2d(fit.params), fit.n_iter
    for index in np.flatnonzero(~is_shared).tolist():
        estimator.alpha = float(alphas[index])
        yield index, *estimator._estimate_params(table, labels)
