"""From what users pass as `family` to a family object."""

__lazy_modules__ = ["jaxlogreg.models.families.conditional", "jaxlogreg.models.families.ordinal"]

from jaxlogreg.models.families.base import Family, Loss
from jaxlogreg.models.families.binomial import Binomial
from jaxlogreg.models.families.conditional import Conditional
from jaxlogreg.models.families.multilabel import Multilabel
from jaxlogreg.models.families.multinomial import Multinomial
from jaxlogreg.models.families.ordinal import Ordinal

_LOGISTIC = Binomial()
_NAMES = "binomial", "multinomial", "multilabel", "ordinal", "conditional"


def make_family(n_classes: int, loss: Loss | None = None, family: object = None) -> Family:
    """By default it is binomial for two classes, and multinomial for more."""
    if family is not None and family not in _NAMES:
        if not isinstance(family, Family):
            raise ValueError(f"family must be one of {_NAMES}, not {family!r}")
        if loss is not None:
            raise ValueError("pass a Family as family=, or loss=, not both")
        if family.n_classes != n_classes:
            raise ValueError(f"family is for {family.n_classes} classes, and y has {n_classes}")
        return family
    if family in ("multilabel", "ordinal", "conditional") and loss is not None:
        raise ValueError(f'pass family="{family}" or loss=, not both')
    if family == "ordinal":
        return Ordinal(n_classes)
    if family == "conditional":
        if n_classes != 2:
            raise ValueError(f'family="conditional" is for two classes, and y has {n_classes}')
        return Conditional()
    if family == "multilabel":
        return Multilabel(n_labels=n_classes)
    if n_classes == 2:
        return _LOGISTIC if loss is None else Binomial(loss)
    if loss is not None or family == "binomial":
        option = 'family="binomial"' if loss is None else "loss="
        raise ValueError(f"{option} is for two classes, and y has {n_classes}")
    return Multinomial(n_classes)
