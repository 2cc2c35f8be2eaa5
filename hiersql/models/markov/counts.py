"""Transition counts between titles, from a window around each entry of the histories."""

import math
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from hiersql.kernels import sparse
from hiersql.kernels.jit import jit_kernel, prefetch
from hiersql.kernels.top_k import allocate_sort_keys, select_top_k, unpack_index
from hiersql.models.markov.histories import Histories
from hiersql.models.neighborhood.similarity import MIN_POSITIVE
from hiersql.utils import parallel

# The channels of a pair of titles at the distance d in a history of the length n. If the second title follows the
# first, FORWARD sums 1 / √d and ADJACENT 1 / d². BACKWARD is FORWARD of the reversed pair. COOCCURRENCE sums
# 1 / √(d n) in either direction.
FORWARD, BACKWARD, ADJACENT, COOCCURRENCE = range(4)
_CHANNEL_COUNT = 4
# A title's neighbours are ranked by COOCCURRENCE over this power of their popularity.
_POPULARITY_EXPONENT = 0.25
_PREFETCH_DISTANCE = 4  # in entries of a title


class TransitionCounts(NamedTuple):
    """A CSR structure with each title's top neighbours, best first."""

    indptr: np.ndarray
    titles: np.ndarray
    counts: np.ndarray  # (entry_count, channel_count)
    totals: np.ndarray  # (title_count, channel_count), over all neighbours

    def to_matrix(self, values: np.ndarray) -> csr_array:
        # With a wider `indptr` scipy widens the indices too, and the kernels would convert them for every batch.
        indptr = self.indptr.astype(np.int32)
        return csr_array((values, self.titles, indptr), shape=(len(self.totals), len(self.totals)))


def count_transitions(
    histories: Histories, user_counts: np.ndarray, context: int, k: int
) -> TransitionCounts:
    """Count the pairs that are at most `context` entries apart, and keep `k` neighbours of each title.

    The distance between two baskets is that of their centres. Two titles of one basket are at the mean distance
    of a random order, and count half in each direction. The time is O(entry_count · context).
    """
    title_count = len(user_counts)
    basket_starts = np.flatnonzero(histories.find_basket_starts())
    sizes = np.diff(basket_starts, append=len(histories.titles))
    # Twice the offset of the centre, which is an integer.
    centres = np.repeat(2 * basket_starts + sizes - 1, sizes)
    basket_sizes = np.repeat(sizes.astype(np.int32), sizes)
    rows = sparse.expand_indptr(histories.indptr)
    by_title = csr_array(
        (np.ones(len(rows), np.int8), histories.titles, np.arange(len(rows) + 1)), (len(rows), title_count)
    ).tocsc()
    column_indptr, entries = by_title.indptr.astype(np.int64), by_title.indices.astype(np.int64)
    multipliers = (user_counts + 1.0) ** -_POPULARITY_EXPONENT
    max_distance = np.diff(histories.indptr).max(initial=1)
    distances = np.maximum(np.arange(2 * max_distance + 1) / 2, 1)
    kernels = np.stack([distances**-0.5, distances**-2], axis=1).astype(np.float32)

    def count_range(start: int, stop: int) -> tuple[np.ndarray, ...]:
        indptr = column_indptr[start : stop + 1]
        keys = allocate_sort_keys(k)
        return _count_rows(
            indptr, entries, rows, centres, basket_sizes, histories, kernels, multipliers, context, k, keys
        )

    lengths, titles, counts, totals = map(
        np.concatenate, zip(*parallel.parallel_for(count_range, title_count, 256), strict=True)
    )
    return TransitionCounts(np.concatenate([[0], np.cumsum(lengths)]), titles, counts, totals)


@jit_kernel
def _count_rows(
    indptr: np.ndarray,
    entries: np.ndarray,
    rows: np.ndarray,
    centres: np.ndarray,
    basket_sizes: np.ndarray,
    histories: Histories,
    kernels: np.ndarray,
    multipliers: np.ndarray,
    context: int,
    k: int,
    keys: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Return the arrays of `TransitionCounts`, with row lengths, for the titles whose `entries` `indptr` delimits."""
    source_count, title_count = len(indptr) - 1, len(multipliers)
    capacity = 0
    for source in range(source_count):
        capacity += min(2 * context * (indptr[source + 1] - indptr[source]), k)
    lengths = np.zeros(source_count, np.int64)
    titles = np.empty(capacity, np.int32)
    counts = np.empty((capacity, _CHANNEL_COUNT), np.float32)
    totals = np.zeros((source_count, _CHANNEL_COUNT), np.float32)
    sums = np.zeros((title_count, _CHANNEL_COUNT))
    touched = np.empty(title_count + 1, np.uint32)
    ranking_values = np.empty(title_count, np.float32)
    output_count = 0
    for source in range(source_count):
        touched_count = 0
        for position in range(indptr[source], indptr[source + 1]):
            # A title's entries are in different histories, and the cache misses cost more than the additions.
            later_entry = entries[min(position + _PREFETCH_DISTANCE, len(entries) - 1)]
            prefetch(rows, later_entry)
            for offset in range(later_entry - context, later_entry + context + 16, 16):
                prefetch(histories.titles, offset)
                prefetch(centres, offset)
                prefetch(centres, offset + 8)
            entry = entries[position]
            row_start, row_stop = histories.indptr[rows[entry]], histories.indptr[rows[entry] + 1]
            length_weight = 1 / math.sqrt(row_stop - row_start)
            for other in range(max(row_start, entry - context), min(row_stop, entry + context + 1)):
                if other == entry:
                    continue
                # A history is in descending time order.
                distance = centres[entry] - centres[np.uint64(other)]
                forward_share = 1.0 if distance > 0 else 0.0 if distance < 0 else 0.5
                if distance == 0:
                    distance = 2 * basket_sizes[entry] // 3
                weight, adjacent_weight = (
                    kernels[np.uint64(abs(distance)), 0],
                    kernels[np.uint64(abs(distance)), 1],
                )
                title = np.uint32(histories.titles[np.uint64(other)])
                touched[np.uint64(touched_count)] = title
                touched_count += sums[title, COOCCURRENCE] == 0
                sums[title, FORWARD] += forward_share * weight
                sums[title, BACKWARD] += (1 - forward_share) * weight
                sums[title, ADJACENT] += forward_share * adjacent_weight
                sums[title, COOCCURRENCE] += length_weight * weight
        for index in range(touched_count):
            ranking_values[index] = sums[touched[index], COOCCURRENCE] * multipliers[touched[index]]
        lengths[source] = select_top_k(ranking_values, touched[:touched_count], k, MIN_POSITIVE, keys)
        for key in keys[: lengths[source]]:
            titles[output_count] = unpack_index(key)
            for channel in range(_CHANNEL_COUNT):
                counts[output_count, channel] = sums[unpack_index(key), channel]
            output_count += 1
        for title in touched[:touched_count]:
            for channel in range(_CHANNEL_COUNT):
                totals[source, channel] += sums[title, channel]
                sums[title, channel] = 0
    return lengths, titles[:output_count], counts[:output_count], totals
