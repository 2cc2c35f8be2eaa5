"""Top-k selection with deterministic ties, for neighbors and titles.

A value and its index are packed into one int64 sort key. A larger key has a larger float32 value or, among equal
values, a smaller index. Titles are indexed by kind and id, and users by id, so that order breaks ties.
"""

from typing import NamedTuple

import numpy as np

from hiersql.kernels.jit import (
    count_trailing_zeros,
    int64,
    jit_inline,
    jit_internal,
)
from hiersql.kernels.simd import compare_at_least, load_vector, make_vector_count_type

MIN_SCORE = np.float32(-np.inf)
BLOCK_SIZE = 32
BLOCK_VECTOR_COUNT = make_vector_count_type(BLOCK_SIZE)
_MAX_INSERTION_SORT_LENGTH = 12


class TopKBuffer(NamedTuple):
    """Per row: unsorted candidate keys, their count, and a lower bound on the k-th largest value."""

    keys: np.ndarray
    counts: np.ndarray
    thresholds: np.ndarray


def allocate_top_k_buffer(row_count: int, capacity: int, threshold: np.float32) -> TopKBuffer:
    return TopKBuffer(
        np.empty((row_count, capacity), np.int64),
        np.zeros(row_count, np.int64),
        np.full(row_count, threshold),
    )


def allocate_sort_keys(k: int) -> np.ndarray:
    """Return a buffer in which `select_top_k` can select `k` keys."""
    return np.empty(2 * k + 2 * BLOCK_SIZE, np.int64)


@jit_inline
def pack_sort_key(value: np.float32, index: int) -> np.int64:
    bits = int64(np.float32(value).view(np.int32))
    return ((bits ^ ((bits >> 31) & 0x7FFFFFFF)) << 32) | (0xFFFFFFFF - int64(index))


@jit_inline
def unpack_value(key: np.int64) -> np.float32:
    bits = key >> 32
    return np.int32(bits ^ ((bits >> 31) & 0x7FFFFFFF)).view(np.float32)


@jit_inline
def unpack_index(key: np.int64) -> np.int64:
    return 0xFFFFFFFF - (key & 0xFFFFFFFF)


@jit_inline
def make_low_bit_mask(count: int) -> np.uint64:
    return np.uint64((1 << count) - 1)


@jit_inline
def pop_lowest_bit(start: int, bits: np.uint64) -> tuple[np.uint64, np.uint64]:
    """Return `start` plus the index of the lowest set bit, and `bits` without that bit."""
    return np.uint64(start) + count_trailing_zeros(bits), bits & (bits - np.uint64(1))


@jit_internal
def select_top_k(
    values: np.ndarray, indices: np.ndarray, k: int, threshold: np.float32, keys: np.ndarray
) -> int:
    """Write the keys of the top `k` values >= `threshold` to `keys` in descending order, and return their count.

    `values[i]` belongs to `indices[i]`. NaN values are skipped.
    """
    count = len(indices)
    key_count = int64(0)
    for start in range(0, count, BLOCK_SIZE):
        is_full_block = start + BLOCK_SIZE <= count
        candidate_mask = (
            compare_at_least(load_vector(values, start // BLOCK_SIZE, BLOCK_VECTOR_COUNT), threshold)
            if is_full_block
            else make_low_bit_mask(count - start)
        )
        while candidate_mask:
            position, candidate_mask = pop_lowest_bit(start, candidate_mask)
            keys[np.uint64(key_count)] = pack_sort_key(values[position], indices[position])
            key_count += values[position] >= threshold
        if key_count >= 2 * k:
            partition_keys(keys, key_count, k)
            key_count, threshold = k, unpack_value(keys[k - 1])
    return sort_top_keys(keys, key_count, k)


@jit_internal
def sort_top_keys(keys: np.ndarray, count: int, k: int) -> int:
    """Sort the `k` largest of `keys[:count]` to the front in descending order, and return their count."""
    if count > k:
        partition_keys(keys, count, k)
    _sort_descending(keys, min(count, k))
    return min(count, k)


@jit_inline
def insert_key(keys: np.ndarray, key_count: int, k: int, key: np.int64) -> int:
    """Insert `key` into the sorted `keys[:key_count]` if it is in the top `k`, and return the new count."""
    if key_count == k and key < keys[np.uint64(k - 1)]:
        return key_count
    position = min(key_count, k - 1)
    while position > 0 and keys[np.uint64(position - 1)] < key:
        keys[np.uint64(position)] = keys[np.uint64(position - 1)]
        position -= 1
    keys[np.uint64(position)] = key
    return min(key_count + 1, k)


@jit_internal
def merge_keys(keys: np.ndarray, count: int, other_keys: np.ndarray, other_count: int, k: int) -> int:
    """Merge the sorted `other_keys` into the sorted `keys`, which must fit both. Return the count, at most `k`."""
    merged_count = min(count + other_count, k)
    while count and other_count:
        key, other_key = keys[np.uint64(count - 1)], other_keys[np.uint64(other_count - 1)]
        keys[np.uint64(count + other_count - 1)] = min(key, other_key)
        count, other_count = count - (key < other_key), other_count - (key >= other_key)
    for position in range(other_count):
        keys[position] = other_keys[position]
    return merged_count


@jit_internal
def _partition_range(keys: np.ndarray, low: int, high: int) -> int:
    """Move keys larger than a pivot before it, without branching on the comparison. Return the pivot's position."""
    last = np.uint64(high - 1)
    middle = np.uint64((low + high) // 2)
    low_key, middle_key, last_key = keys[np.uint64(low)], keys[middle], keys[last]
    pivot = max(min(low_key, middle_key), min(max(low_key, middle_key), last_key))  # the median
    keys[np.uint64(low) if pivot == low_key else middle if pivot == middle_key else last] = last_key
    pivot_position = np.uint64(low)
    for position in range(np.uint64(low), last):
        key = keys[position]
        keys[position] = keys[pivot_position]
        keys[pivot_position] = key
        pivot_position += np.uint64(key > pivot)
    keys[last] = keys[pivot_position]
    keys[pivot_position] = pivot
    return int64(pivot_position)


@jit_internal
def partition_keys(keys: np.ndarray, count: int, k: int) -> None:
    """Move the `k` largest of `keys[:count]` to the front, with the smallest of them at `k - 1`."""
    low, high = int64(0), count
    while high - low > 1:
        pivot_position = _partition_range(keys, low, high)
        if pivot_position == k - 1:
            return
        low, high = (pivot_position + 1, high) if pivot_position < k - 1 else (low, pivot_position)


@jit_internal
def _sort_descending(keys: np.ndarray, count: int) -> None:
    """Quicksort down to short ranges, then insertion sort. The stack of pending ranges is `keys[count:]`."""
    low, high = int64(0), count
    stack_end = count
    while high - low > _MAX_INSERTION_SORT_LENGTH or stack_end > count:
        if high - low > _MAX_INSERTION_SORT_LENGTH:
            keys[stack_end] = high
            stack_end += 1
            high = _partition_range(keys, low, high)
        else:
            stack_end -= 1
            low, high = high + 1, keys[stack_end]
    for position in range(1, count):
        insert_key(keys, position, count, keys[position])
