"""From what users pass as `solver` to a solver object."""

__lazy_modules__ = ["jaxlogreg.solvers.estimator", "jaxlogreg.solvers.optax_solver"]

import functools
import pkgutil
from typing import TYPE_CHECKING, cast

from jaxlogreg.optimization.solver import Solver, get_traits
from jaxlogreg.solvers.estimator import Estimator
from jaxlogreg.solvers.optax_solver import Optax, is_transformation

if TYPE_CHECKING:
    import optax

# Each solver's module and class. A fit imports only the one that it uses.
NAMED = {
    "auto": "auto:Auto",
    "newton": "newton:Newton",
    "bfgs": "bfgs:BFGS",
    "lbfgs": "lbfgs:LBFGS",
    "newton-cg": "newton_cg:NewtonCG",
    "gd": "gradient_descent:GradientDescent",
    "prox-newton": "auto:ProximalNewton",
    "fista": "fista:FISTA",
    "svrg": "svrg:SVRG",
    "saga": "saga:SAGA",
    "cd": "coordinate_descent:CoordinateDescent",
    "subsampled-newton": "subsampled_newton:SubsampledNewton",
}
_NAMES_BY_PATH = {f"{__package__}.{path}": name for name, path in NAMED.items()}
_ALIASES = {"irls": "newton"}


def get_default_race(needs_prox: bool) -> list[str]:
    return (
        ["auto", "prox-newton"]
        if needs_prox
        else ["auto", "newton", "bfgs", "lbfgs", "newton-cg", "gd"]
    )


def get_solver_name(solver: Solver) -> str:
    kind = type(solver)
    return _NAMES_BY_PATH.get(f"{kind.__module__}:{kind.__name__}", kind.__name__)


@functools.cache
def _make_named_solver(name: str) -> Solver:
    return cast(Solver, pkgutil.resolve_name(f"{__package__}.{NAMED[name]}")())


def require_l1(solver: Solver, option: str = "l1") -> None:
    if not get_traits(solver).takes_l1:
        names = (name for name in NAMED if get_traits(_make_named_solver(name)).takes_l1)
        raise ValueError(
            f"solver {type(solver).__name__} needs a smooth cost, so it cannot take {option}. "
            f"These can: {', '.join(map(repr, names))}."
        )


def require_groups(solver: Solver, is_dense: bool) -> None:
    need = get_traits(solver).needs_separable_penalty
    if need == "always" or (need == "if sparse" and not is_dense):
        columns = " of a sparse or categorical X" * (need == "if sparse")
        raise ValueError(
            f"solver {type(solver).__name__} updates the coefficients{columns} one at a time, so "
            'it cannot take l1_groups. Use "auto", "prox-newton" or "fista".'
        )


def resolve_solver(solver: object) -> Solver:
    if isinstance(solver, str):
        if (name := _ALIASES.get(solver, solver)) in NAMED:
            return _make_named_solver(name)
        names = ", ".join(map(repr, [*NAMED, *_ALIASES]))
        raise ValueError(f"solver={solver!r} is unknown; the names are {names}")
    if isinstance(solver, type):
        raise TypeError(f"solver must be an instance: pass {solver.__name__}(), not the class")
    if isinstance(solver, Solver):
        return solver
    if is_transformation(solver):
        return Optax(cast("optax.GradientTransformation", solver))
    if hasattr(solver, "make_solver"):
        raise TypeError("a Sweep is for compare only; pass fit one of its solvers")
    if isinstance(solver, Estimator):
        raise TypeError("an Estimator is for compare only; call the estimator's own fit")
    if hasattr(solver, "get_params"):
        raise TypeError(
            f"to enter {type(solver).__name__} in compare, wrap it in solvers.Estimator"
        )
    raise TypeError(
        "solver must be a name, an object with init and step methods, or an optax transformation "
        f"such as optax.adam(0.01), not {solver!r}"
    )
