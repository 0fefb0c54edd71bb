"""The `family` and `groups` arguments of the pure functions, which shape the program."""

import numpy as np

from jaxlogreg.api.traced.inputs import Arguments
from jaxlogreg.backends.arrays import Array, is_traced
from jaxlogreg.data.matched_groups import make_matched_groups
from jaxlogreg.inputs.containers import Container
from jaxlogreg.inputs.training_checks import require_family_options
from jaxlogreg.inputs.validation import as_choice, as_count, as_loss, require_aligned
from jaxlogreg.inputs.vectors import read_group_labels
from jaxlogreg.models.families.base import Family, Loss
from jaxlogreg.models.families.multinomial import Multinomial
from jaxlogreg.models.families.registry import make_family


def count_classes(a: Array, X: Container, family: str | None) -> int | None:
    """Return the number of classes that the shape of `a` implies, or None for one logit a row."""
    if family == "ordinal" and np.ndim(a) == 1 and np.ndim(X) == 2:
        return max(len(a) - int(np.shape(X)[1]) + 1, 2)
    return len(a) if np.ndim(a) == 2 and len(a) > 1 else None


def read_family(name: str | None, n_classes: int | None, loss: Loss | None) -> Family:
    name = as_choice("family", name, ("ordinal", "conditional", None))
    n_classes = None if n_classes is None else as_count("n_classes", n_classes, least=2)
    if name == "ordinal" and n_classes is None:
        raise ValueError('family="ordinal" needs n_classes, since y may be traced')
    if name is not None or n_classes is None:
        return make_family(n_classes or 2, as_loss(loss), name)
    if loss is not None:
        raise ValueError("loss= is for one logit a row, not for softmax")
    return Multinomial(n_classes)


def attach_groups(
    given: Arguments, family: Family, groups: Container, X: Container, y: Container
) -> Arguments:
    """Return `given` with the layout of its matched groups. X and y are as they were passed."""
    require_family_options(family, groups, None, None, None)
    if groups is None:
        return given
    if is_traced(groups, y):
        raise TypeError(
            'family="conditional" lays out the groups by their numbers of cases, so y and groups '
            "must be known when the function is traced; make them constants"
        )
    require_aligned(X=X, y=y, groups=groups)
    if (labels := np.asarray(y)).ndim != 1 or not np.isin(labels, (0, 1)).all():
        raise ValueError('family="conditional" needs a vector y of 0 and 1')
    codes = read_group_labels("groups", groups, len(labels), None).codes.astype(np.intp)
    matched = make_matched_groups(codes, labels == 1, np.ones(len(labels), bool))
    matched.require_comparisons()
    return given._replace(groups=matched)
