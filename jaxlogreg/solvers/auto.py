"""The solvers whose method the plan chooses."""

from dataclasses import dataclass, replace
from typing import ClassVar

from jaxlogreg.backends.arrays import Array
from jaxlogreg.optimization.objective import Objective
from jaxlogreg.optimization.options import SolverOptions
from jaxlogreg.optimization.point import Point
from jaxlogreg.optimization.solver import Solver, SolverState
from jaxlogreg.solvers.matrix_free import MatrixFreeLBFGS
from jaxlogreg.solvers.newton import StretchedNewton
from jaxlogreg.solvers.proximal import HessianProximalNewton, MatrixFreeProximalNewton
from jaxlogreg.solvers.quasi_newton import QuasiNewton
from jaxlogreg.solvers.working_set import WorkingSetNewton

_NEWTON, _QUASI_NEWTON, _MATRIX_FREE = StretchedNewton(), QuasiNewton(), MatrixFreeLBFGS()


@dataclass(frozen=True)
class ProximalNewton:
    """Each step minimises a quadratic model of the loss plus the exact `l1` term.

    On tall data the Hessian comes from a sample. On wide data it covers only a working set of
    columns; if those are too many, the model is minimised by Hessian-vector products.
    """

    traits: ClassVar = HessianProximalNewton.traits

    def choose_method(self, objective: Objective) -> Solver:
        if objective.plan.has_hessian:
            return HessianProximalNewton()
        return WorkingSetNewton() if objective.plan.working_set else MatrixFreeProximalNewton()

    def init(self, objective: Objective, params: Array) -> tuple[Point, SolverState]:
        return self.choose_method(objective).init(objective, params)

    def step(
        self, objective: Objective, point: Point, state: SolverState
    ) -> tuple[Point, SolverState]:
        return self.choose_method(objective).step(objective, point, state)


@dataclass(frozen=True)
class Auto(ProximalNewton):
    """The fastest method for the problem: Newton, preconditioned L-BFGS, or proximal Newton."""

    traits: ClassVar = replace(ProximalNewton.traits, starts_at_null_model=True)

    def choose_method(self, objective: Objective) -> Solver:
        plan = objective.plan
        if plan.method == "prox-newton":
            return super().choose_method(objective)
        # Only Newton's method refines the Hessian in every step.
        if plan.method == "newton" or (objective.refines_hessian and plan.has_hessian):
            return _NEWTON
        return _QUASI_NEWTON if plan.preconditioner == "hessian" else _MATRIX_FREE


DEFAULT_OPTIONS = SolverOptions(Auto(), "auto", max_iter=Auto.traits.max_iter)
