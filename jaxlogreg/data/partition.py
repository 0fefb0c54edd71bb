"""How many rows a block on the host has, and how many threads a pass uses.

A small block stays in the cache between X·a and X'·r. But each block also runs Python, which holds
the GIL, so the blocks grow with the number of threads that contend for it.
"""

import itertools
import math

from jaxlogreg.backends.threads import get_free_thread_count
from jaxlogreg.matrices.base import RowCost

# The entries of X and of the logits in a block: for each thread, at least, and at most.
_BLOCK_ENTRIES_PER_THREAD, _MIN_BLOCK_ENTRIES, _MAX_BLOCK_ENTRIES = 2**18, 2**20, 2**21
# The rows of one call of a binary kernel, for each four threads.
_MAX_BLOCK_ROWS = 2**15 + 2**13
# The most logits in a block, unless it would have fewer than `_MIN_BLOCK_ROWS`.
_MAX_BLOCK_LOGITS, _MIN_BLOCK_ROWS = 2**22, 64
# The serial time that each thread adds to a pass, in the units of `RowCost`.
_THREAD_OVERHEAD = 130_000


def count_logits(n_classes: int, batch_size: int) -> int:
    """Return the logits that a pass computes for each row."""
    return batch_size * (1 if n_classes == 2 else n_classes)


def choose_block_size(n_columns: int, row_cost: RowCost, logit_count: int) -> int:
    n_threads = get_free_thread_count()
    # Only a pass over dense rows of medium width is limited by memory bandwidth, and so gains from
    # a small block. Narrower rows are limited by the kernel, and wider ones by their Gram matrix.
    is_bandwidth_bound = max(32, 5 * row_cost.product) <= row_cost.entry_count <= 256
    entries = n_threads * _BLOCK_ENTRIES_PER_THREAD
    entries = min(max(entries, 0 if is_bandwidth_bound else _MIN_BLOCK_ENTRIES), _MAX_BLOCK_ENTRIES)
    max_rows = _MAX_BLOCK_ROWS * min(max(n_threads // 4, 1), 4)
    cached_rows = min(entries / (row_cost.entry_count + 2 * logit_count), max_rows)
    # The rows of a block must amortise its results: a gradient for each logit, and perhaps a Gram
    # matrix. With several logits, they must also amortise packing the coefficients for GEMM.
    min_rows = 32 * n_columns / (row_cost.entry_count + 1)
    if logit_count > 1:
        min_rows = max(min_rows, min(16 * n_columns, 2048))
    if (dimension := n_columns - row_cost.n_diagonal) <= 4096:
        gram_rows = 8 * dimension * n_columns / (row_cost.gram + 1)
        min_rows = max(min_rows, min(dimension, 1024), gram_rows)
    return int(
        max(min(max(cached_rows, min_rows), _MAX_BLOCK_LOGITS / logit_count), _MIN_BLOCK_ROWS)
    )


def choose_thread_count(row_count: int, row_cost: RowCost, logit_count: int) -> int:
    """Return about the count n that minimises work / n + n · overhead, however many are free."""
    # Where a Gram matrix is cheap, many of the passes compute one.
    gram = row_cost.gram / 3 * (row_cost.gram < 12 * row_cost.product)
    work = row_count * (2 * row_cost.product + gram + 3) * logit_count
    return max(int(math.sqrt(work / _THREAD_OVERHEAD)), 1)


def partition_rows(
    row_count: int, n_columns: int, row_cost: RowCost, logit_count: int, n_parts: int = 1
) -> list[slice]:
    """Return equal blocks, and equally many for each thread, of one of `n_parts` of a pass."""
    n_threads = choose_thread_count(row_count * n_parts, row_cost, logit_count)
    if n_threads == 1:
        return [slice(0, row_count)]
    n_threads = -(-min(n_threads, get_free_thread_count()) // n_parts)
    n_blocks = -(-row_count // choose_block_size(n_columns, row_cost, logit_count))
    n_blocks = min(n_threads * -(-n_blocks // n_threads), row_count)
    edges = (row_count * index // n_blocks for index in range(n_blocks + 1))
    return list(itertools.starmap(slice, itertools.pairwise(edges)))
