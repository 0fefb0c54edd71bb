"""The solvers. Each is a pure `init` and `step`; see `Solver`."""

__lazy_modules__ = [
    "jaxlogreg.solvers.bfgs",
    "jaxlogreg.solvers.coordinate_descent",
    "jaxlogreg.solvers.estimator",
    "jaxlogreg.solvers.fista",
    "jaxlogreg.solvers.gradient_descent",
    "jaxlogreg.solvers.newton_cg",
    "jaxlogreg.solvers.optax_solver",
    "jaxlogreg.solvers.optimistix_solver",
    "jaxlogreg.solvers.saga",
    "jaxlogreg.solvers.scipy_solver",
    "jaxlogreg.solvers.shuffling",
    "jaxlogreg.solvers.sparse_rows",
    "jaxlogreg.solvers.subsampled_newton",
    "jaxlogreg.solvers.svrg",
    "jaxlogreg.solvers.sweep",
]

from jaxlogreg.backends.conjugate_gradient import conjugate_gradients
from jaxlogreg.optimization.objective import Objective
from jaxlogreg.optimization.point import Point
from jaxlogreg.optimization.solver import Solver, Traits
from jaxlogreg.solvers.auto import Auto, ProximalNewton
from jaxlogreg.solvers.bfgs import BFGS
from jaxlogreg.solvers.coordinate_descent import CoordinateDescent
from jaxlogreg.solvers.estimator import Estimator
from jaxlogreg.solvers.fista import FISTA
from jaxlogreg.solvers.gradient_descent import GradientDescent
from jaxlogreg.solvers.lbfgs import LBFGS
from jaxlogreg.solvers.line_search import line_search
from jaxlogreg.solvers.newton import Newton
from jaxlogreg.solvers.newton_cg import NewtonCG
from jaxlogreg.solvers.optax_solver import Optax
from jaxlogreg.solvers.optimistix_solver import Optimistix
from jaxlogreg.solvers.saga import SAGA
from jaxlogreg.solvers.scipy_solver import SciPy
from jaxlogreg.solvers.shuffling import epoch, permutation
from jaxlogreg.solvers.sparse_rows import sparse_epoch
from jaxlogreg.solvers.subsampled_newton import SubsampledNewton
from jaxlogreg.solvers.svrg import SVRG
from jaxlogreg.solvers.sweep import Sweep

__all__ = [
    "BFGS",
    "FISTA",
    "LBFGS",
    "SAGA",
    "SVRG",
    "Auto",
    "CoordinateDescent",
    "Estimator",
    "GradientDescent",
    "Newton",
    "NewtonCG",
    "Objective",
    "Optax",
    "Optimistix",
    "Point",
    "ProximalNewton",
    "SciPy",
    "Solver",
    "SubsampledNewton",
    "Sweep",
    "Traits",
    "conjugate_gradients",
    "epoch",
    "line_search",
    "permutation",
    "sparse_epoch",
]
