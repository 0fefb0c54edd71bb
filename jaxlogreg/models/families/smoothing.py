"""Label smoothing: each row's target becomes (1 − amount)·y + amount / classes.

The target is formed inside the row's loss, so no array of (classes, rows) holds it.
"""

from dataclasses import dataclass

import jax.numpy as jnp

from jaxlogreg.backends.arrays import Array, xp
from jaxlogreg.models.families.base import Family, Loss
from jaxlogreg.models.families.binomial import Binomial, logistic_loss
from jaxlogreg.models.families.multinomial import Multinomial, softmax_loss


@dataclass(frozen=True)
class _SmoothedLoss:
    loss: Loss
    amount: float

    def __call__(self, logits: Array, y: Array) -> Array:
        n_classes = len(logits) if logits.ndim else 2
        if y.ndim < logits.ndim:
            y = (jnp.arange(n_classes, dtype=y.dtype) == y).astype(y.dtype)
        return self.loss(logits, (1 - self.amount) * y + self.amount / n_classes)


def _smooth_totals(class_weights: Array, amount: float) -> Array:
    return (1 - amount) * class_weights + amount * class_weights.mean()


@dataclass(frozen=True)
class _SmoothedBinomial(Binomial):
    amount: float = 0.0
    is_logistic = True

    def compute_margins(self, logit_deltas: Array, y: Array) -> Array:
        return xp.stack([logit_deltas, -logit_deltas])

    def compute_null_intercepts(self, class_weights: Array) -> Array:
        return super().compute_null_intercepts(_smooth_totals(class_weights, self.amount))


@dataclass(frozen=True)
class _SmoothedMultinomial(Multinomial):
    amount: float = 0.0

    @property
    def loss(self) -> Loss:  # type: ignore[override]
        return _SmoothedLoss(softmax_loss, self.amount)

    def compute_margins(self, logit_deltas: Array, y: Array) -> Array:
        return logit_deltas.min(0) - logit_deltas

    def compute_null_intercepts(self, class_weights: Array) -> Array:
        return super().compute_null_intercepts(_smooth_totals(class_weights, self.amount))


def smooth_labels(family: Family, amount: float) -> Family:
    if type(family) is Multinomial:
        return _SmoothedMultinomial(family.n_classes, amount=amount)
    if not (isinstance(family, Binomial) and family.is_logistic):
        raise ValueError(
            "label_smoothing is for the logistic loss of the binomial, multinomial and multilabel "
            "families"
        )
    return _SmoothedBinomial(_SmoothedLoss(logistic_loss, amount), amount)
