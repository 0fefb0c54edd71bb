"""Batches of a file's rows, and their missing values."""

from collections import Counter

import numpy as np

from jaxlogreg.backends.arrays import Mask
from jaxlogreg.cli.readers.base import ColumnBatch
from jaxlogreg.errors import format_column_list
from jaxlogreg.inputs.columns import count_rows, get_missing_mask

_BATCH_ENTRIES = 2**20


def get_batch_size(entries_per_row: int) -> int:
    return 1 + _BATCH_ENTRIES // entries_per_row


def get_complete_mask(batch: ColumnBatch, missing_counts: Counter[str]) -> Mask:
    """Return whether each row has no null, and add each column's nulls to `missing_counts`."""
    is_missing = np.zeros(count_rows(next(iter(batch.values()))), bool)
    for name, values in batch.items():
        is_null = get_missing_mask(values)
        missing_counts[name] += int(np.count_nonzero(is_null))
        is_missing |= is_null
    return ~is_missing


def format_missing_counts(missing_counts: Counter[str]) -> str:
    return format_column_list([f"{name} ({count:,})" for name, count in (+missing_counts).items()])
