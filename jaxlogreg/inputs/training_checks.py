"""Checks that the training rows, and the options by which they are read, suit the family."""

from jaxlogreg.data.base import Source
from jaxlogreg.inputs.schema import Schema


def require_family_options(
    family: object, groups: object, positive: object, baseline: object, class_weight: object
) -> None:
    name = getattr(family, "name", family)
    if name == "conditional" and groups is None:
        raise ValueError('family="conditional" needs groups=, a label for each row or a column')
    if name != "conditional" and groups is not None:
        raise ValueError(
            'groups= is for family="conditional". For correlated rows, use clusters= in summary.'
        )
    if name == "conditional" and class_weight is not None:
        raise ValueError('family="conditional" weights whole groups, so it takes no class_weight')
    if name == "ordinal" and not (positive is None and baseline is None):
        raise ValueError(
            'family="ordinal" takes its direction from the order of y, so it has no positive= or '
            "baseline="
        )


def require_every_class(source: Source, schema: Schema) -> None:
    if not (source.row_stats.n_weighted or schema.matrix_family):
        return
    source.require_weight()
    if schema.is_multilabel:
        return
    if schema.matrix_family and not source.class_weights.all():
        index = source.class_weights.argmin(keepdims=True)
        label = schema.labels.decode(index).tolist()[0]
        raise ValueError(f"column {label!r} of y is 0 in every row that counts; remove that class")
    if not (weights := source.class_weights).all():
        if len(weights) == 2:
            raise ValueError("y has one class only among the rows whose weights are above 0")
        label = schema.labels.classes.tolist()[weights.argmin()]
        raise ValueError(f"every row of class {label!r} has weight 0; remove those rows")
