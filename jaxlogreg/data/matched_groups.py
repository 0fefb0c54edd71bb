"""Groups of rows that share one term of the loss, laid out so that a kernel takes a group."""

from typing import NamedTuple

import numpy as np

from jaxlogreg.backends.arrays import Array, Indices, Mask, make_zeros, xp
from jaxlogreg.backends.compilation import Static

# Groups of one case and up to this many controls are padded only to their bucket's largest.
_MAX_EXACT_SLOTS = 8


def _take_last(values: Array, indices: Array) -> Array:
    """The indices are in bounds, and with the mode "clip" neither backend checks them."""
    return xp.take(values, indices, -1, None, "clip")


class Bucket(NamedTuple):
    """Groups that are padded to one size. Arrays have the shape (slots, groups).

    The first `minority_slots` slots hold the rows of a group's smaller class, and the others those
    of its larger class. Padding repeats the first row of its part, and has the sign 0.
    """

    rows: Array
    # 1 if the group's smaller class is the cases, and −1 if it is the controls.
    signs: Array
    minority_slots: Static

    def gather(self, values: Array) -> Array:
        """Return `values`, whose last axis has the rows, with (slots, groups) in its place."""
        return _take_last(values, self.rows)


class MatchedGroups(NamedTuple):
    """Only groups that have both a case and a control are in a bucket."""

    # Each row's group.
    codes: Array
    buckets: tuple[Bucket, ...]
    # Each row's index among the flattened slots of all buckets; one past them if it has none.
    slots: Array
    # The groups that are in no bucket because their rows are of one class.
    n_left_out: int

    @property
    def n_groups(self) -> int:
        return sum(bucket.rows.shape[1] for bucket in self.buckets)

    @property
    def is_matched(self) -> Array:
        """The mask of the rows that are in a bucket."""
        return self.slots < sum(bucket.rows.size for bucket in self.buckets)

    def scatter(self, parts: list[Array]) -> Array:
        """Invert `gather`, given its result for each bucket. A row in no bucket gets 0."""
        # reshape cannot infer -1 for an X of no columns.
        flat = [part.reshape(*part.shape[:-2], part.shape[-2] * part.shape[-1]) for part in parts]
        zeros = make_zeros(flat[0], (*flat[0].shape[:-1], 1))
        return _take_last(xp.concatenate([*flat, zeros], -1), self.slots)

    def centre(self, values: Array) -> Array:
        """Subtract each group's mean. What is constant in a group becomes exactly 0."""
        parts = []
        for bucket in self.buckets:
            gathered, is_unpadded = bucket.gather(values), abs(bucket.signs).astype(values.dtype)
            gathered = gathered - gathered[..., :1, :]
            means = (gathered * is_unpadded).sum(-2) / is_unpadded.sum(0)
            parts.append(gathered - means[..., None, :])
        return self.scatter(parts)

    def find_rivals(self, logits: Array) -> Array:
        """Return, for a case, its group's control of the largest logit; and for a control, the
        case of the smallest. A row in no bucket gets row 0.
        """
        parts = []
        for bucket in self.buckets:
            split, oriented = bucket.minority_slots.value, bucket.gather(logits) * bucket.signs[0]
            min_minority = xp.take_along_axis(
                bucket.rows[:split], oriented[:split].argmin(0)[None], 0
            )
            max_majority = xp.take_along_axis(
                bucket.rows[split:], oriented[split:].argmax(0)[None], 0
            )
            parts.append(
                xp.where(np.arange(len(bucket.rows))[:, None] < split, max_majority, min_minority)
            )
        return self.scatter(parts)

    def require_comparisons(self) -> None:
        if not self.buckets:
            raise ValueError("no group has both classes of y, so there is nothing to compare")

    def require_whole(self, name: str, codes: Array) -> None:
        """Raise unless all the rows of each group have the same one of `codes`."""
        for bucket in self.buckets:
            if ((gathered := bucket.gather(codes)) != gathered[0]).any():
                raise ValueError(
                    f'{name} splits a group, and family="conditional" needs whole groups'
                )

    def take(self, rows: object, y: Array) -> "MatchedGroups | None":
        """Return the groups of these rows, whose labels are `y`; or None if that splits a group."""
        if not isinstance(rows, slice | np.ndarray) or not isinstance(self.codes, np.ndarray):
            return None
        codes, is_matched = self.codes[rows], self.is_matched
        sizes = np.bincount(self.codes, is_matched)
        if not (np.bincount(codes, is_matched[rows], len(sizes)) == sizes)[codes].all():
            return None
        return make_matched_groups(codes, np.asarray(y) > 0, is_matched[rows])


def _round_up(counts: Indices, bits: int) -> Indices:
    """Return the next power of 2 ** `bits`, so that few kernels serve all the sizes."""
    return np.asarray(1 << (-(-np.frexp(counts - 1)[1].astype(np.intp) // bits) * bits))


def make_matched_groups(codes: Indices, is_case: Mask, is_included: Mask) -> MatchedGroups:
    """Lay out the rows that are `is_included`, which may come in any order."""
    rows = np.flatnonzero(is_included)
    keys = 2 * codes[rows] + is_case[rows]
    counts = np.bincount(keys, minlength=2 * (int(codes.max(initial=0)) + 1)).reshape(-1, 2)
    sorted_rows = rows[np.argsort(keys.astype(np.min_scalar_type(counts.size)), kind="stable")]
    starts = (np.cumsum(counts) - counts.ravel()).reshape(-1, 2)
    groups = np.flatnonzero((counts[:, 0] > 0) & (counts[:, 1] > 0))
    # For each group, the index of its smaller class and then of its larger one.
    minority = (counts[groups, 1] <= counts[groups, 0]).astype(np.intp)
    classes = np.stack([minority, 1 - minority])
    starts, sizes = starts[groups, classes], counts[groups, classes]
    majority_slots = _round_up(sizes[1], 1)
    minority_slots = np.minimum(_round_up(sizes[0], 2), majority_slots)
    shapes = minority_slots + (majority_slots << 32)

    buckets, slots, n_slots = [], np.full(len(codes), -1), 0
    for shape in np.unique(shapes).tolist():
        members, part_sizes = np.flatnonzero(shapes == shape), (shape & (2**32 - 1), shape >> 32)
        if part_sizes[0] == 1 and part_sizes[1] <= _MAX_EXACT_SLOTS:
            part_sizes = 1, int(sizes[1, members].max())
        parts = np.repeat([0, 1], part_sizes)
        ranks = np.concatenate([np.arange(size) for size in part_sizes])[:, None]
        is_unpadded = ranks < sizes[:, members][parts]
        bucket_rows = sorted_rows[starts[:, members][parts] + ranks * is_unpadded]
        signs = is_unpadded * (2 * minority[members] - 1).astype(np.int8)
        buckets.append(Bucket(bucket_rows, signs, Static(part_sizes[0])))
        slots[bucket_rows[is_unpadded]] = n_slots + np.flatnonzero(is_unpadded)
        n_slots += is_unpadded.size
    slots[slots < 0] = n_slots
    n_left_out = int(np.count_nonzero(counts[:, 0] + counts[:, 1])) - len(groups)
    return MatchedGroups(codes, tuple(buckets), slots, n_left_out)
