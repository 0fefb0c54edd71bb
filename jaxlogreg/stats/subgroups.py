"""The subgroups of the fitted rows that `by=` defines."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaxlogreg.inputs.clustering import (
    RowLabels,
    drop_rows,
    get_weighted_mask,
    read_row_labels,
    renumber_codes,
)
from jaxlogreg.inputs.columns import Factor, Level, convert_to_factor
from jaxlogreg.inputs.levels import sort_levels
from jaxlogreg.stats.covariance import FittedData
from jaxlogreg.stats.variables import Variables, require_variables

# Each subgroup has a row and a column in the covariance matrix for each quantity.
_MAX_SUBGROUPS = 1000


class Subgroups(NamedTuple):
    """Those that have weight, in the order of their labels. The first variable varies slowest."""

    # Each fitted row's subgroup; or None if there is one, of all the rows.
    # NumPy sorts 16-bit integers in linear time.
    codes: NDArray[np.int16] | None
    # For each variable of `by`, its value in each subgroup.
    labels: dict[str, list[Level]]
    size: int


def read_subgroups(by: RowLabels | None, variables: Variables, data: FittedData) -> Subgroups:
    """`by` is a column's name, a list of names, or a label for each row."""
    if by is None:
        return Subgroups(None, {}, 1)
    source = variables.likelihood.source
    if isinstance(by, str):
        named = {by: by}
    elif _is_name_list(by, source.shape[0] + source.row_stats.n_dropped):
        named = {name: name for name in by}
    else:
        named = {"group": by}
    factors = {name: _read_factor(labels, variables, data) for name, labels in named.items()}
    is_weighted = get_weighted_mask(source)
    codes, labels = np.zeros(source.shape[0], np.intp), dict[str, list[Level]]()
    for name, factor in factors.items():
        codes = codes * len(factor.levels) + factor.codes
        codes, distinct = renumber_codes(np.where(is_weighted, codes, -1))
        if len(distinct) > _MAX_SUBGROUPS:
            raise ValueError(
                f"by= gives {len(distinct):,} subgroups, and the limit is {_MAX_SUBGROUPS:,}. "
                f"Bin {name} into categories."
            )
        previous, level_indices = np.divmod(distinct, len(factor.levels))
        labels = {key: [values[index] for index in previous] for key, values in labels.items()}
        labels[name] = [factor.levels[index] for index in level_indices]
    return Subgroups(codes.astype(np.int16), labels, len(distinct))


def _is_name_list(by: RowLabels, row_count: int) -> bool:
    is_short_list = isinstance(by, list | tuple) and 0 < len(by) < row_count
    return is_short_list and all(isinstance(name, str) for name in by)


def _read_factor(labels: RowLabels, variables: Variables, data: FittedData) -> Factor:
    """Return a label for each fitted row, with the levels in their declared or sorted order."""
    likelihood = variables.likelihood
    if isinstance(labels, str) and likelihood.columns is None:
        require_variables([labels], variables.names, "by=")
        if variables.get_levels(labels) is not None:
            raise TypeError(f"by={labels!r} needs the table in memory; pass a label for each row")
        return convert_to_factor(variables.read_numbers(labels))
    factor = read_row_labels("by", labels, data.X, data.y, likelihood.source)
    factor = factor._replace(codes=drop_rows(factor.codes, likelihood.source))
    if factor.is_ordered:
        return factor
    levels = sort_levels(factor.levels)
    ranks = {level: rank for rank, level in enumerate(levels)}
    return Factor(np.array([ranks[level] for level in factor.levels])[factor.codes], levels)
