"""Exact cosine neighbours of leave-one-out histories, with one sparse product per user.

Holding out title j lowers only the dot products with the users who rated j. The neighbours are therefore searched in
a shortlist of the users nearest to the full history. A full search is needed only if fewer than k of the shortlist
exceed the upper bound on the cosine of the users outside it.
"""

import math
from typing import NamedTuple

import numpy as np

from hiersql.kernels.jit import int64, jit_internal, jit_no_refcount
from hiersql.kernels.sparse import (
    NO_LIMIT,
    CSRView,
    SparseAccumulator,
    SparseProduct,
    accumulate_row,
    allocate_accumulator,
    clear_accumulator,
    get_row_range,
)
from hiersql.kernels.top_k import (
    allocate_sort_keys,
    insert_key,
    merge_keys,
    pack_sort_key,
    sort_top_keys,
    unpack_index,
    unpack_value,
)
from hiersql.kernels.top_n import find_run_stop
from hiersql.models.neighborhood.similarity import (
    MIN_POSITIVE,
    CosineNorms,
    Neighbors,
    compute_cosine,
    select_top_cosines,
    write_neighbors,
)


class Workspace(NamedTuple):
    """The preallocated buffers of one thread."""

    accumulator: SparseAccumulator
    shortlist: np.ndarray  # sort keys, with one more for the best user outside the shortlist
    shortlist_length: int
    is_shortlisted: np.ndarray  # 1 or 0 for each training user
    shortlisted_entries: np.ndarray  # the offsets of the shortlisted users' ratings of the held-out title
    saved_dot_products: np.ndarray
    unaffected_keys: np.ndarray  # the top k of the shortlisted users who did not rate the held-out title
    keys: np.ndarray  # the result for one history


def get_shortlist_length(k: int) -> int:
    """Results do not depend on the length. A longer shortlist costs more per user, and avoids more full searches."""
    return 2 * k + 100


def allocate_workspace(user_count: int, k: int) -> Workspace:
    shortlist_length = get_shortlist_length(k)
    return Workspace(
        accumulator=allocate_accumulator(user_count),
        shortlist=allocate_sort_keys(shortlist_length + 1),
        shortlist_length=shortlist_length,
        is_shortlisted=np.zeros(user_count, np.uint8),
        shortlisted_entries=np.empty(user_count + 1, np.uint32),
        saved_dot_products=np.empty(user_count),
        unaffected_keys=allocate_sort_keys(k),
        keys=allocate_sort_keys(shortlist_length),
    )


@jit_no_refcount
def find_leave_one_out_neighbors(
    product: SparseProduct,
    norms: CosineNorms,
    self_columns: np.ndarray,
    row_indices: np.ndarray,
    held_out_entries: np.ndarray,
    start: int,
    stop: int,
    workspace: Workspace,
    out: Neighbors,
) -> None:
    """Write the rows `start` to `stop` of `out`.

    History r is row `row_indices[r]` of `product.left` without the entry at offset `held_out_entries[r]`.
    `product.right` is the transposed training matrix.
    """
    histories = product.left
    ratings_by_title = product.right
    dot_products = workspace.accumulator.sums
    max_length = workspace.shortlist_length
    k = out.indices.shape[1]
    while start < stop:
        user = int64(row_indices[start])
        user_stop = find_run_stop(row_indices, start, stop)
        full_norm = norms.row_norms[user]
        columns = accumulate_row(product, user, workspace.accumulator)
        if self_columns[user] >= 0:
            dot_products[self_columns[user]] = 0
        length = select_top_cosines(
            dot_products, columns, full_norm, norms, max_length + 1, MIN_POSITIVE, workspace.shortlist
        )
        shortlist = workspace.shortlist[: min(length, max_length)]
        max_outside = unpack_value(workspace.shortlist[max_length]) if length > max_length else np.float32(0)
        for key in shortlist:
            workspace.is_shortlisted[unpack_index(key)] = 1
        sum_of_squares = 0.0
        for entry in range(histories.indptr[user], histories.indptr[user + 1]):
            sum_of_squares += np.float64(histories.data[entry]) * histories.data[entry]
        for row in range(start, user_stop):
            title = histories.indices[held_out_entries[row]]
            rating = np.float64(histories.data[held_out_entries[row]])
            row_norm = math.sqrt(sum_of_squares - rating * rating)
            if row_norm == 0:
                continue
            # Holding out a title raises a cosine by at most the ratio of the norms. 1e-6 is a margin for rounding.
            max_ratio = full_norm / row_norm * (1 + 1e-6)
            key_count = _search_shortlist(
                shortlist, ratings_by_title, title, rating, row_norm, max_ratio, norms, k, workspace
            )
            threshold = unpack_value(workspace.keys[k - 1]) if key_count == k else MIN_POSITIVE
            if threshold <= max_outside * max_ratio:
                key_count = _search_all_users(
                    columns, ratings_by_title, title, rating, row_norm, threshold, norms, k, workspace
                )
            write_neighbors(workspace.keys, key_count, out, row)
        for key in shortlist:
            workspace.is_shortlisted[unpack_index(key)] = 0
        clear_accumulator(workspace.accumulator, columns)
        start = user_stop


@jit_internal
def _search_shortlist(
    shortlist: np.ndarray,
    ratings_by_title: CSRView,
    held_out_title: int,
    held_out_rating: float,
    row_norm: float,
    max_ratio: float,
    norms: CosineNorms,
    k: int,
    workspace: Workspace,
) -> int:
    """Write the top `k` of `shortlist` to `workspace.keys`, and return their count.

    Users who did not rate `held_out_title` nearly keep their order, so they are sorted by insertion. The affected
    users are sorted separately and merged in.
    """
    dot_products = workspace.accumulator.sums
    is_shortlisted = workspace.is_shortlisted
    entries = workspace.shortlisted_entries
    unaffected_keys = workspace.unaffected_keys
    keys = workspace.keys
    start, stop = get_row_range(ratings_by_title, held_out_title, NO_LIMIT)
    entry_count = np.uint64(0)
    unaffected_count = int64(0)
    affected_count = int64(0)
    threshold = MIN_POSITIVE
    for entry in range(start, stop):
        entries[entry_count] = entry
        entry_count += np.uint64(is_shortlisted[ratings_by_title.indices[entry]])
    # Unmark the affected users, so that the next loop skips them.
    for entry in entries[:entry_count]:
        is_shortlisted[ratings_by_title.indices[entry]] = 0
    for key in shortlist:
        if unpack_value(key) * max_ratio < threshold:
            break
        user = np.uint64(unpack_index(key))
        if is_shortlisted[user]:
            cosine = compute_cosine(dot_products[user], row_norm, user, norms)
            unaffected_count = insert_key(unaffected_keys, unaffected_count, k, pack_sort_key(cosine, user))
            threshold = unpack_value(unaffected_keys[k - 1]) if unaffected_count == k else threshold
    for entry in entries[:entry_count]:
        user = ratings_by_title.indices[entry]
        is_shortlisted[user] = 1
        dot_product = dot_products[user] - held_out_rating * ratings_by_title.data[entry]
        cosine = compute_cosine(dot_product, row_norm, user, norms)
        keys[np.uint64(affected_count)] = pack_sort_key(cosine, user)
        affected_count += cosine >= threshold
    return merge_keys(keys, sort_top_keys(keys, affected_count, k), unaffected_keys, unaffected_count, k)


@jit_internal
def _search_all_users(
    columns: np.ndarray,
    ratings_by_title: CSRView,
    held_out_title: int,
    held_out_rating: float,
    row_norm: float,
    threshold: np.float32,
    norms: CosineNorms,
    k: int,
    workspace: Workspace,
) -> int:
    """Write the top `k` of `columns` to `workspace.keys`, and return their count. Restore the dot products."""
    dot_products = workspace.accumulator.sums
    users = ratings_by_title.indices
    start, stop = get_row_range(ratings_by_title, held_out_title, NO_LIMIT)
    for entry in range(start, stop):
        workspace.saved_dot_products[entry - start] = dot_products[users[entry]]
        dot_products[users[entry]] -= held_out_rating * ratings_by_title.data[entry]
    key_count = select_top_cosines(dot_products, columns, row_norm, norms, k, threshold, workspace.keys)
    for entry in range(start, stop):
        dot_products[users[entry]] = workspace.saved_dot_products[entry - start]
    return key_count
