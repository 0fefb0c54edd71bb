"""The interface of a penalty."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, Self

import jax
import numpy as np

from jaxlogreg.backends.arrays import Array, PerMember, Scalar, dot, xp
from jaxlogreg.models.penalties.curvature import BlockCurvature

# By the size of a float: the root of its largest value.
_MAX_CURVATURES = {8: 2.0**512, 4: 2.0**64}


class Penalty(ABC):
    """Σ (curvature/2)·a², plus a convex term that need not be smooth, whose strength is `l1`.

    Every attribute is None or an array with the parameters along its last axis, after the batch
    axis if members differ in it. A subclass is a pytree of its attributes. It defines the
    non-smooth term, and its methods are called only if `l1` is not None.
    """

    # Whether the term is linear between its kinks. If not, it defines `compute_term_curvature`.
    is_piecewise_linear: ClassVar[bool] = True

    def __init__(self, curvature: Array, l1: Array | None = None) -> None:
        self.curvature, self.l1 = curvature, l1

    def __init_subclass__(cls) -> None:
        def unflatten(names: tuple[str, ...], values: Any) -> Penalty:
            penalty = object.__new__(cls)
            vars(penalty).update(zip(names, values, strict=True))
            return penalty

        jax.tree_util.register_pytree_node(
            cls, lambda penalty: (tuple(vars(penalty).values()), tuple(vars(penalty))), unflatten
        )

    @abstractmethod
    def compute_term(self, params: Array) -> PerMember:
        """Return the value of the non-smooth term."""

    @abstractmethod
    def apply_prox(self, params: Array, step_size: Scalar) -> Array:
        """Return the x that minimises ‖x − params‖² / (2·step_size) plus the non-smooth term."""

    @abstractmethod
    def compute_shortest_subgradient(self, params: Array, smooth: Array) -> Array:
        """Return the shortest sum of `smooth` and a subgradient of the non-smooth term.

        The penalty chooses the norm. The result must be 0 exactly where `params` is optimal.
        """

    @abstractmethod
    def get_smooth_interval(self, params: Array, grad: Array) -> tuple[Array, Array]:
        """Return the bounds between which the term stays smooth, for a step from `params`.

        At a kink it is the side towards which −`grad` points, or the kink alone if `grad` is 0.
        """

    @abstractmethod
    def compute_dual_ratios(self, smooth: Array) -> Array:
        """Return the multiple of the term that holds each penalised parameter at 0 against the
        gradient `smooth`; and 0 for the other parameters.
        """

    @abstractmethod
    def bound_linear_gain(self, params: Array, residual: Array, cost: PerMember) -> PerMember:
        """Return a bound on how far the term plus a linear function can fall from `params`, over
        all points whose term is at most `cost`. `residual` is their shortest subgradient.
        """

    def compute_term_curvature(self, params: Array) -> BlockCurvature:
        """Return the term's Hessian in the parameters that are not at a kink."""
        raise NotImplementedError

    def compute_term_change(self, params: Array, new_params: Array) -> PerMember:
        return self.compute_term(new_params) - self.compute_term(params)

    def project(self, params: Array) -> Array:
        """Return the nearest point at which the term is finite."""
        return params

    def get_kink_values(self, params: Array) -> Scalar:
        """Return the fixed parameters' values, as a differentiable function of the penalty."""
        return 0

    def clip_to_free_directions(self, directions: Array) -> Array:
        """Return the nearest directions along which the penalty is constant at any distance."""
        return directions * self.is_free

    def include_coupled(self, mask: Array) -> Array:
        """Return `mask` with every parameter that leaves a kink together with one in it."""
        return mask

    @property
    def is_smooth(self) -> bool:
        return self.l1 is None

    @property
    def is_free(self) -> Array:
        """The mask of the parameters that are unpenalised, which all members have in common."""
        is_free = self.curvature == 0 if self.l1 is None else (self.curvature == 0) & (self.l1 == 0)
        return is_free if is_free.ndim == 1 else is_free[0]

    def value(self, params: Array) -> PerMember:
        # Multiplying by the curvature first keeps 0 from meeting a square that overflows.
        ridge = dot(self.curvature * params, params) / 2
        return ridge if self.l1 is None else ridge + self.compute_term(params)

    def subgradient(self, params: Array, smooth: Array) -> Array:
        """Return the shortest one, given the gradient of the loss and the quadratic."""
        return smooth if self.l1 is None else self.compute_shortest_subgradient(params, smooth)

    def prox(self, params: Array, step_size: Scalar) -> Array:
        return params if self.l1 is None else self.apply_prox(params, step_size)

    def get_interval(self, params: Array, grad: Array) -> tuple[Array, Array]:
        if self.l1 is None:
            return xp.full_like(params, -np.inf), xp.full_like(params, np.inf)
        return self.get_smooth_interval(params, grad)

    def get_fixed_mask(self, params: Array, grad: Array) -> Array:
        """Return the mask of the parameters that a kink holds, given the shortest subgradient."""
        if self.l1 is None:
            return np.zeros(params.shape, bool)
        lower, upper = self.get_smooth_interval(params, grad)
        return lower == upper

    def bound_gap(self, params: Array, residual: Array, cost: PerMember) -> PerMember:
        """Return the duality gap of a subgradient `residual` that is 0 where it is unpenalised."""
        by_ridge = dot(residual, residual / xp.where(residual != 0, self.curvature, 1)) / 2
        if self.l1 is None:
            return by_ridge
        return xp.fmin(by_ridge, self.bound_linear_gain(params, residual, cost))

    def rescale(self, factor: Array) -> Self:
        """Return it for new parameters, which give the present ones when multiplied by `factor`."""
        scaled = object.__new__(type(self))
        vars(scaled).update(vars(self))
        # In extreme units it would overflow, long after it has forced the parameter to zero.
        largest = _MAX_CURVATURES[factor.dtype.itemsize]
        scaled.curvature = xp.minimum(self.curvature * factor * factor, largest)
        scaled.l1 = None if self.l1 is None else self.l1 * factor
        return scaled

    def take(self, indices: Array) -> Self:
        """Return it for the parameters at `indices`, which may repeat."""
        return jax.tree.map(lambda values: values[..., indices], self)  # type: ignore[no-any-return]


# Makes a penalty from each parameter's `l2` and `l1`. A subclass of `Penalty` is one.
type PenaltyType = Callable[[Array, Array | None], Penalty]
