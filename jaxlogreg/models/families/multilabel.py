"""Several labels that a row may have in any combination: a binomial model for each."""

from dataclasses import dataclass

from jaxlogreg.backends.arrays import Array
from jaxlogreg.models.families.binomial import Binomial, compute_sigmoid


@dataclass(frozen=True)
class Multilabel(Binomial):
    """It predicts and scores. To fit it, each label is a member of a batch of `Binomial` fits.

    y and the logits have the shape (labels, rows), and so has each of the `Derivatives`.
    """

    n_labels: int = 1

    @property
    def logits_shape(self) -> tuple[int, ...]:  # type: ignore[override]
        return (self.n_labels,)

    @property
    def n_outputs(self) -> int:  # type: ignore[override]
        return self.n_labels

    def compute_probabilities(self, logits: Array) -> Array:
        return compute_sigmoid(logits)
