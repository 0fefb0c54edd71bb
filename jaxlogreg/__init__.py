"""Fast logistic regression in JAX, with proved convergence."""

from typing import TYPE_CHECKING, Any

from jaxlogreg.errors import (
    CollinearityWarning,
    ConvergenceWarning,
    ResamplingWarning,
    SeparationError,
    StreamError,
    TuningWarning,
)
from jaxlogreg.imports import import_module

if TYPE_CHECKING:
    from jaxlogreg import datasets, plot, solvers, stats
    from jaxlogreg.api.fit import fit
    from jaxlogreg.api.functional import cost, covariance, solve
    from jaxlogreg.api.result import Fit
    from jaxlogreg.comparison import compare
    from jaxlogreg.inputs.streams import Stream
    from jaxlogreg.loading import load
    from jaxlogreg.model_selection.paths import path
    from jaxlogreg.model_selection.resampling import bootstrap
    from jaxlogreg.model_selection.splitting import split
    from jaxlogreg.model_selection.tuning import tune
    from jaxlogreg.optimization.status import Status
    from jaxlogreg.stats.evaluation import evaluate
    from jaxlogreg.stats.summaries import summary

__all__ = [
    "CollinearityWarning",
    "ConvergenceWarning",
    "Fit",
    "ResamplingWarning",
    "SeparationError",
    "Status",
    "Stream",
    "StreamError",
    "TuningWarning",
    "bootstrap",
    "compare",
    "cost",
    "covariance",
    "datasets",
    "evaluate",
    "fit",
    "load",
    "path",
    "plot",
    "solve",
    "solvers",
    "split",
    "stats",
    "summary",
    "tune",
]

# Names load on first use, so that `jaxlogreg --help` need not wait for JAX.
_MODULES_BY_NAME = {
    "Fit": "api.result",
    "Status": "optimization.status",
    "Stream": "inputs.streams",
    "bootstrap": "model_selection.resampling",
    "compare": "comparison",
    "cost": "api.functional",
    "covariance": "api.functional",
    "evaluate": "stats.evaluation",
    "fit": "api.fit",
    "load": "loading",
    "path": "model_selection.paths",
    "solve": "api.functional",
    "split": "model_selection.splitting",
    "summary": "stats.summaries",
    "tune": "model_selection.tuning",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = import_module(f"{__name__}.{_MODULES_BY_NAME.get(name, name)}")
    globals()[name] = getattr(module, name) if name in _MODULES_BY_NAME else module
    return globals()[name]


def __dir__() -> list[str]:
    return sorted(__all__)
