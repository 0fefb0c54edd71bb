"""The interface of a family: the loss of one row, and the parameters that it takes."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxlogreg.backends.arrays import Array, Indices
from jaxlogreg.data.base import Block
from jaxlogreg.inputs.columns import Level
from jaxlogreg.matrices.base import Design, Gram
from jaxlogreg.models.penalties.base import Penalty

# A jax.numpy function of one row's logits and y.
type Loss = Callable[[Array, Array], Array]
# The logits of a row of weight 0 are clipped to this size.
MAX_PADDING_LOGIT = 50


class Derivatives(NamedTuple):
    """Each row's weighted loss, and its first and second derivatives in the row's logits."""

    losses: Array
    slopes: Array
    second: Array


def make_first_order(
    loss: Loss, logit: Array, y: Array, weight: Array
) -> tuple[Array, Callable[[Array], tuple[Array, Array]]]:
    """Return a logit, and the function of it that gives one row's weighted loss and its slope."""
    # Padding can have any logit, and an infinite loss times a weight of 0 is NaN. Rows of weight 0
    # otherwise keep their logit, for derivatives with respect to that weight.
    logit = jnp.where(weight == 0, jnp.clip(logit, -MAX_PADDING_LOGIT, MAX_PADDING_LOGIT), logit)
    y, weight = jnp.asarray(y, logit.dtype), jnp.asarray(weight, logit.dtype)
    return logit, jax.value_and_grad(lambda logit: weight * loss(logit, y))


def differentiate(
    loss: Loss, logit: Array, y: Array, weight: Array, tangent: Array | None = None
) -> Derivatives:
    """Differentiate one row's loss. The second derivative is along `tangent`, by default 1."""
    logit, first_order = make_first_order(loss, logit, y, weight)
    tangent = jnp.ones_like(logit) if tangent is None else tangent
    (value, slope), (_, second) = jax.jvp(first_order, (logit,), (tangent,))
    return Derivatives(value, slope, second)


class Family(ABC):
    """A solver's parameters are a flat vector. `to_coefficients` maps it linearly to an intercept
    and slopes for each logit, so a parameter may be shared by logits, or be a threshold of one.

    Logits have the rows along their last axis. Any array may have a batch axis first. An instance
    is a key of the compilation caches, so a subclass should be a frozen dataclass.
    """

    loss: Loss
    n_classes: int
    # The shape of one row's logits: () or (count,).
    logits_shape: tuple[int, ...]
    # The number of parameters that multiply each column of X.
    n_outputs: int
    # Whether the loss is a negative log-likelihood for which the certificate's argument holds.
    is_logistic: bool
    # What `family=` calls it, if y alone does not select it.
    name: str | None = None
    # Whether the logits differ only in their intercepts, so that a column has one parameter.
    shares_slopes = False
    # Whether a term of the loss belongs to a group of rows, as `Block.groups` gives them.
    has_groups = False

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_static(cls)

    @property
    @abstractmethod
    def max_curvature(self) -> float:
        """The largest curvature of a row of weight 1, along a unit change of its logits."""

    @abstractmethod
    def to_coefficients(self, params: Array) -> Array:
        """Return the array of (*logits_shape, columns + 1) whose product with X is the logits."""

    @abstractmethod
    def from_coefficients(self, coefficients: Array) -> Array:
        """Invert `to_coefficients`."""

    @abstractmethod
    def compute_derivatives(
        self, logits: Array, block: Block, logit_deltas: Array | None = None
    ) -> Derivatives:
        """`second` is the change in the slopes along `logit_deltas`."""

    @abstractmethod
    def compute_row_hessians(self, logits: Array, block: Block) -> Derivatives:
        """`second` is each row's whole Hessian, in the form that `compute_gram` takes."""

    @abstractmethod
    def compute_outer_products(self, slopes: Array) -> Array:
        """Return each row's slopes times their transpose, in that form."""

    @abstractmethod
    def compute_gram(self, X: Design, row_matrices: Array, use_float32: bool = False) -> Gram:
        """Apply the chain rule from each row's matrix to one matrix in the parameters."""

    @abstractmethod
    def measure_logit_change(self, logit_deltas: Array) -> Array:
        """Return each row's logit change; its curvature falls by at most the exponential of it."""

    @abstractmethod
    def find_flat_rows(self, logits: Array, block: Block) -> Array:
        """Return the mask of the rows that have no curvature."""

    @abstractmethod
    def compute_margins(self, logit_deltas: Array, y: Array) -> Array:
        """Return the gain of each row's own class over each rival class, as (rivals, rows)."""

    @abstractmethod
    def compute_probabilities(self, logits: Array) -> Array:
        """Return them as (classes, rows)."""

    @abstractmethod
    def compute_null_intercepts(self, class_weights: Array) -> Array:
        """Return the intercepts of the best model that has no columns."""

    @abstractmethod
    def compute_leave_one_out_deltas(self, derivatives: Derivatives, variances: Array) -> Array:
        """Return each row's logit change in one Newton step without it, given their covariance."""

    def compute_slopes(self, logits: Array, block: Block) -> tuple[Array, Array]:
        """Return the losses and the slopes of `compute_derivatives`."""
        return self.compute_derivatives(logits, block)[:2]

    def get_param_columns(self, width: int) -> Indices:
        """Return the column that each parameter multiplies, of `width`. Column 0 is all ones."""
        return np.tile(np.arange(width), self.n_outputs) if self.n_outputs > 1 else np.arange(width)

    def get_column_params(self, width: int) -> slice:
        """Return consecutive parameters, one for each of `width` columns."""
        return slice(width)

    def get_origin(self, width: int) -> Array | int:
        """Return the parameters at which all classes are equally likely, or 0 for zeros."""
        return 0

    def multiply(self, X: Design, params: Array) -> Array:
        """Return the logits, without an offset. The first column of X is the intercept's."""
        return X.matvec(self.to_coefficients(params))

    def multiply_transposed(self, X: Design, logit_gradients: Array) -> Array:
        return self.backpropagate(X.rmatvec(logit_gradients))

    def measure_steps(self, block: Block, params: Array, steps: Array) -> Array:
        """Return the logit change of each term of the loss, for a stack of steps from `params`."""
        return self.measure_logit_change(self.multiply(block.X, steps))

    def compute_block_margins(self, logit_deltas: Array, block: Block) -> Array:
        return self.compute_margins(logit_deltas, block.y)

    def score_classes(self, logits: Array) -> Array:
        """Return values of shape (classes, rows) that are in the order of the probabilities."""
        return logits

    def to_public(self, coefficients: Array) -> Array:
        """Return `Fit.params`. It is a linear function of the coefficients."""
        return coefficients

    def from_public(self, params: Array) -> Array:
        return params

    def backpropagate_public(self, coefficient_gradients: Array) -> Array:
        """Apply the transpose of `from_public`."""
        return coefficient_gradients

    def spread_public_gradients(self, gradients: Array) -> Array:
        """Return coefficient gradients that `backpropagate_public` maps to these."""
        return gradients

    def get_public_columns(self, width: int) -> Indices:
        """Return, in the shape of `Fit.params`, the column that each multiplies, of `width`."""
        return np.broadcast_to(np.arange(width), (*self.logits_shape, width))

    def get_public_names(self, names: list[str], classes: list[Level]) -> list[str]:
        """Return `Fit.names`, given the names of the intercept and the columns."""
        return names

    def backpropagate(self, coefficient_gradients: Array) -> Array:
        """Apply the transpose of `to_coefficients`, which for an orthonormal map is its inverse."""
        return self.from_coefficients(coefficient_gradients)

    def remove_redundancy(self) -> Self:
        """Return the same family with no direction in its parameters that the loss ignores."""
        return self

    def get_redundant_mask(self, width: int) -> Array:
        """Return a mask of parameters that can be held still without restricting the loss."""
        return np.zeros(len(self.get_param_columns(width)), bool)

    def estimate_param_curvatures(self, logits: Array, block: Block) -> Array:
        """Return about the relative curvature in each parameter of a model with no columns."""
        return np.ones(1)

    def cache_curvature(self, logits: Array, block: Block) -> Block:
        """Return the block with what `apply_logit_hessian` needs at these logits."""
        return block._replace(offset=logits)

    def apply_logit_hessian(self, cached: Block, logit_deltas: Array) -> Array:
        assert cached.offset is not None
        return self.compute_derivatives(cached.offset, cached, logit_deltas).second

    def regularize_hessian(self, hessian: Gram, penalty: Penalty) -> Gram:
        """Add curvature along any direction that the cost does not depend on."""
        return hessian

    def identify(self, coefficients: Array, penalty: Penalty, baseline: int = 0) -> Array:
        """Fix any such direction by convention. `penalty` has one entry for each column."""
        return coefficients
