"""The data that a fit consists of, which `Fit` gives methods and `serialization` stores."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jaxlogreg.backends.arrays import Vector
from jaxlogreg.data.base import RowStatistics
from jaxlogreg.data.fingerprint import Fingerprint
from jaxlogreg.data.placement import Devices
from jaxlogreg.inputs.containers import Container
from jaxlogreg.inputs.schema import Schema
from jaxlogreg.optimization.options import Model
from jaxlogreg.optimization.plan import Plan
from jaxlogreg.optimization.status import Status
from jaxlogreg.optimization.trace import Trace


class Training(NamedTuple):
    """What statistics need, besides X and y, to rebuild the same problem."""

    row_stats: RowStatistics
    tol: float
    # The minimum J*, more accurately than `Fit.cost` gives it.
    least_cost: float
    weights: Container = None
    offset: Container = None
    # What `lr_test` checks nesting by. None if it refuses the fit, or the file predates format 3.
    fingerprint: Fingerprint | None = None
    groups: Container = None
    devices: Devices = ()

    def __reduce__(self) -> tuple[type["Training"], tuple[object, ...]]:
        # A device belongs to its process.
        return Training, self[:-1]


class LabelResult(NamedTuple):
    """How the fit of one label of a multilabel y ended."""

    status: Status
    cost: float
    gap: float
    n_iter: int
    n_events: int


@dataclass(frozen=True, eq=False, repr=False)
class FitRecord:
    params: Vector
    cost: float
    status: Status
    gap: float
    n_iter: int
    n_passes: float
    plan: Plan | str
    model: Model
    schema: Schema
    training: Training
    trace: Trace | None = None
    label_results: tuple[LabelResult, ...] = ()

    def __post_init__(self) -> None:
        if self.schema.encoding is not None and self.model.is_penalised:
            factors = self.model.penalty_factors
            schema = self.schema.apply_penalty(None if factors is None else np.asarray(factors))
            object.__setattr__(self, "schema", schema)
