"""Incremental leave-one-out top N of a sparse product: each entry of the left matrix is held out in turn.

A user is scored once. Holding out title j changes only the titles in row j of the right matrix, so the new top N
consists of those titles, j itself, and the first unchanged titles of the user's full ranking.
"""

from typing import NamedTuple

import numpy as np

from hiersql.kernels.jit import int64, jit_inline, jit_no_refcount
from hiersql.kernels.sparse import (
    NO_LIMIT,
    SparseAccumulator,
    SparseProduct,
    accumulate_row,
    allocate_accumulator,
    clear_accumulator,
    get_row_range,
)
from hiersql.kernels.top_k import (
    MIN_SCORE,
    allocate_sort_keys,
    insert_key,
    pack_sort_key,
    unpack_index,
    unpack_value,
)
from hiersql.kernels.top_n import (
    ExclusionMask,
    ScoreMultipliers,
    TopNResult,
    find_run_stop,
    scale_score,
    select_top_scaled,
    write_result_row,
)

# Bit flags of a title.
_EXCLUDED = 1
_IN_TOP_N = 2
_CHANGED = 4


class Workspace(NamedTuple):
    """One thread's buffers."""

    accumulator: SparseAccumulator
    flags: np.ndarray  # by title
    excluded_sums: np.ndarray  # by title; the scores of excluded titles, which are 0 in the accumulator
    ranking_keys: np.ndarray  # the ranking of the user's full history
    top_keys: np.ndarray  # the top N of one leave-one-out history


def allocate_workspace(title_count: int, top_n: int) -> Workspace:
    return Workspace(
        allocate_accumulator(title_count),
        np.zeros(title_count, np.uint8),
        np.empty(title_count),
        allocate_sort_keys(top_n + title_count),
        np.empty(top_n, np.int64),
    )


@jit_no_refcount
def rank_leave_one_out(
    product: SparseProduct,
    entries: np.ndarray,
    start: int,
    stop: int,
    exclusions: ExclusionMask,
    multipliers: ScoreMultipliers,
    workspace: Workspace,
    out: TopNResult,
) -> None:
    """Rank the rows from `start` to `stop`. Row r holds out the entry `entries[r]` of `product.left`."""
    accumulator, flags, excluded_sums, ranking_keys, top_keys = workspace
    left = product.left
    top_n = len(top_keys)
    while start < stop:
        user = int64(exclusions.row_indices[start])
        user_stop = find_run_stop(exclusions.row_indices, start, stop)
        titles = accumulate_row(product, user, accumulator)
        excluded_start, excluded_stop = get_row_range(exclusions.excluded, user, NO_LIMIT)
        for offset in range(excluded_start, excluded_stop):
            title = exclusions.excluded.indices[offset]
            flags[title] = _EXCLUDED
            excluded_sums[title] = accumulator.sums[title]
            accumulator.sums[title] = 0
        max_changed_count = 0
        for row in range(start, user_stop):
            right_start, right_stop = get_row_range(
                product.right, left.indices[entries[row]], product.right_limit
            )
            max_changed_count = max(max_changed_count, int64(right_stop - right_start))
        for beta_index in range(len(multipliers.positive)):
            positive = multipliers.positive[beta_index]
            ranking_length = select_top_scaled(
                accumulator.sums,
                titles,
                positive,
                multipliers.negative,
                top_n + max_changed_count,
                MIN_SCORE,
                ranking_keys,
                np.inf,
            )
            for key in ranking_keys[: min(ranking_length, top_n)]:
                flags[unpack_index(key)] = _IN_TOP_N
            for row in range(start, user_stop):
                key_count = _rank_without_entry(
                    product,
                    np.uint64(entries[row]),
                    positive,
                    multipliers.negative,
                    ranking_length,
                    workspace,
                )
                write_result_row(top_keys, key_count, out, beta_index, row)
            for key in ranking_keys[: min(ranking_length, top_n)]:
                flags[unpack_index(key)] = 0
        for offset in range(excluded_start, excluded_stop):
            flags[exclusions.excluded.indices[offset]] = 0
        clear_accumulator(accumulator, titles)
        start = user_stop


@jit_inline
def _rank_without_entry(
    product: SparseProduct,
    entry: np.uint64,
    positive: np.ndarray,
    negative: np.ndarray,
    ranking_length: int,
    workspace: Workspace,
) -> int:
    """Fill `workspace.top_keys` from the first `ranking_length` keys of the full ranking, and return their count."""
    accumulator, flags, excluded_sums, ranking_keys, top_keys = workspace
    _, columns, weights = product.right
    top_n = len(top_keys)
    held_out = product.left.indices[entry]
    rating = np.float64(product.left.data[entry])
    right_start, right_stop = get_row_range(product.right, held_out, product.right_limit)
    # Usually the held-out entry contributes only to titles outside the top N, and removing it lowers them.
    needs_rerank = ranking_length < top_n or unpack_value(ranking_keys[top_n - 1]) < 0
    for offset in range(right_start, right_stop):
        needs_rerank |= (
            (flags[columns[offset]] == _IN_TOP_N)
            | (columns[offset] == held_out)
            | (rating * weights[offset] < 0)
        )
    key_count = int64(0)
    held_out_sum = excluded_sums[held_out] if flags[held_out] == _EXCLUDED else 0.0
    if needs_rerank:
        for offset in range(right_start, right_stop):
            flags[columns[offset]] |= _CHANGED
        for rank in range(ranking_length):
            top_keys[np.uint64(key_count)] = ranking_keys[rank]
            key_count += flags[np.uint64(unpack_index(ranking_keys[rank]))] < _CHANGED
            if key_count == top_n:
                break
        threshold = unpack_value(top_keys[top_n - 1]) if key_count == top_n else MIN_SCORE
        for offset in range(right_start, right_stop):
            title = columns[offset]
            flags[title] &= _CHANGED - 1
            if flags[title] != _EXCLUDED:
                value = scale_score(
                    accumulator.sums[title] - rating * weights[offset], positive[title], negative[title]
                )
                if value >= threshold:
                    key_count = insert_key(top_keys, key_count, top_n, pack_sort_key(value, title))
            elif title == held_out:
                held_out_sum -= rating * weights[offset]
    else:
        for rank in range(top_n):
            top_keys[rank] = ranking_keys[rank]
        key_count = top_n
    value = scale_score(held_out_sum, positive[held_out], negative[held_out])
    if not np.isnan(value):
        key_count = insert_key(top_keys, key_count, top_n, pack_sort_key(value, held_out))
    return key_count
