"""Top N of a non-negative sparse product whose rows form groups of similar rows.

The column-wise maximum of a group's rows gives an upper bound on all of its scores. Only titles whose bound can
reach a top N are scored, for all rows of the group at once, in vector registers.
"""

from typing import NamedTuple

import numpy as np

from hiersql.kernels.jit import int64, jit_internal, jit_no_refcount
from hiersql.kernels.simd import load_vector, make_vector_count_type, store_vector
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
from hiersql.kernels.top_k import MIN_SCORE, allocate_sort_keys, pack_sort_key, unpack_index, unpack_value
from hiersql.kernels.top_n import (
    ExclusionMask,
    ScoreMultipliers,
    TopNResult,
    select_top_scaled,
    write_result_row,
)
from hiersql.utils import parallel

MAX_PRUNED_TOP_N = 200  # sorting a group's lists is quadratic in top_n
_GROUP_SIZE = 32
_GROUP_VECTOR_COUNT = make_vector_count_type(_GROUP_SIZE)
_NO_KEY = np.iinfo(np.int64).min
# Bit flags of a title.
_EXCLUDED = 1
_HELD_OUT = 2


class Workspace(NamedTuple):
    """One thread's buffers. A slot is a row index, from 1, in a group's dense matrix; 0 means no slot."""

    accumulator: SparseAccumulator
    column_slots: np.ndarray  # by column of the left matrix
    weights: np.ndarray  # (column slot, row of the group)
    title_slots: np.ndarray
    slot_titles: np.ndarray  # the inverse of `title_slots`
    scores: np.ndarray  # (title slot, row of the group)
    hit_offsets: np.ndarray  # the entries of one row of the right matrix whose titles have a slot
    flags: np.ndarray  # by title
    keys: np.ndarray  # by beta; the titles in descending order of their bounds
    key_ranges: np.ndarray  # by beta; the start and stop of the `keys` that are yet to be scored
    top_keys: np.ndarray  # (beta_count, top_n + 1, _GROUP_SIZE); sorted keys, with one spare rank


def rank_with_shared_bounds(
    product: SparseProduct, exclusions: ExclusionMask, multipliers: ScoreMultipliers, out: TopNResult
) -> None:
    """Group rows by `exclusions.row_indices`. Groups, and thus summation order, do not depend on the thread count."""
    beta_count, row_count, top_n = out.title_indices.shape
    title_count, column_count = len(multipliers.negative), len(product.right.indptr) - 1
    positions = np.arange(row_count) - np.searchsorted(exclusions.row_indices, exclusions.row_indices)
    group_starts = np.append(np.flatnonzero(positions % _GROUP_SIZE == 0), row_count)
    max_slot = min(int(np.diff(product.left.indptr[group_starts]).max(initial=0)), column_count)

    def rank_range(start: int, stop: int) -> None:
        workspace = Workspace(
            accumulator=allocate_accumulator(title_count),
            column_slots=np.zeros(column_count + 1, np.uint32),
            weights=np.empty((max_slot + 1, _GROUP_SIZE)),
            title_slots=np.zeros(title_count, np.uint32),
            slot_titles=np.empty(title_count + 1, np.uint32),
            scores=np.empty((title_count + 1, _GROUP_SIZE)),
            hit_offsets=np.empty(title_count + 1, np.uint32),
            flags=np.zeros(title_count, np.uint8),
            keys=np.empty((beta_count, len(allocate_sort_keys(title_count))), np.int64),
            key_ranges=np.empty((beta_count, 2), np.int64),
            top_keys=np.empty((beta_count, top_n + 1, _GROUP_SIZE), np.int64),
        )
        max_row = CSRView(
            np.zeros(2, np.uint32), np.zeros(max_slot + 1, np.uint32), np.zeros(max_slot + 1, np.float32)
        )
        bounds = product._replace(left=max_row, left_limit=NO_LIMIT)
        _rank_groups(product, bounds, group_starts[start : stop + 1], exclusions, multipliers, workspace, out)

    parallel.parallel_for(rank_range, len(group_starts) - 1, 4)


@jit_no_refcount
def _rank_groups(
    product: SparseProduct,
    bounds: SparseProduct,
    group_starts: np.ndarray,
    exclusions: ExclusionMask,
    multipliers: ScoreMultipliers,
    workspace: Workspace,
    out: TopNResult,
) -> None:
    """`bounds` is `product` with a left matrix of one row, which receives each group's column-wise maximum."""
    flags, excluded_titles = workspace.flags, exclusions.excluded.indices
    for group in range(len(group_starts) - 1):
        start, stop = group_starts[group], group_starts[group + 1]
        _merge_rows(
            product.left,
            product.left_limit,
            start,
            stop,
            bounds.left,
            workspace.column_slots,
            workspace.weights,
        )
        titles = accumulate_row(bounds, int64(0), workspace.accumulator)
        held_out_titles = exclusions.held_out_indices[start:stop]
        # A title that one of the rows holds out keeps its bound.
        for title in held_out_titles:
            if title >= 0:
                flags[title] = _HELD_OUT
        excluded_start, excluded_stop = get_row_range(
            exclusions.excluded, exclusions.row_indices[start], NO_LIMIT
        )
        for offset in range(excluded_start, excluded_stop):
            flags[excluded_titles[offset]] |= _EXCLUDED
            if flags[excluded_titles[offset]] == _EXCLUDED:
                workspace.accumulator.sums[excluded_titles[offset]] = 0
        _rank_group(bounds.left, product.right, titles, held_out_titles, multipliers, workspace)
        _write_results(workspace.top_keys, start, stop - start, out)
        for offset in range(excluded_start, excluded_stop):
            flags[excluded_titles[offset]] = 0
        for title in held_out_titles:
            flags[title] = 0
        clear_accumulator(workspace.accumulator, titles)


@jit_internal
def _rank_group(
    max_row: CSRView,
    right: CSRView,
    titles: np.ndarray,
    held_out_titles: np.ndarray,
    multipliers: ScoreMultipliers,
    workspace: Workspace,
) -> None:
    """Score the titles with the highest bounds to get thresholds, then all others whose bound reaches one."""
    beta_count, title_count = len(multipliers.positive), len(multipliers.negative)
    top_keys, key_ranges = workspace.top_keys, workspace.key_ranges
    top_n = top_keys.shape[1] - 1
    depth = len(held_out_titles) + 3 * top_n
    for beta_index in range(beta_count):
        key_ranges[beta_index, 1] = 0
        for rank in range(top_n + 1):
            for row in range(_GROUP_SIZE):
                top_keys[beta_index, rank, row] = _NO_KEY
    for pass_index in range(2):
        slot_count = int64(0)
        for beta_index in range(beta_count):
            keys = workspace.keys[beta_index]
            min_key = top_keys[beta_index, top_n - 1, 0]
            for row in range(len(held_out_titles)):
                min_key = min(min_key, top_keys[beta_index, top_n - 1, row])
            key_start = key_ranges[beta_index, 0] = key_ranges[beta_index, 1]
            if pass_index == 0 or (key_start == depth and keys[depth - 1] > min_key):
                key_ranges[beta_index, 1] = select_top_scaled(
                    workspace.accumulator.sums,
                    titles,
                    multipliers.positive[beta_index],
                    multipliers.negative,
                    title_count if pass_index else min(depth, title_count),
                    MIN_SCORE if min_key == _NO_KEY else unpack_value(min_key),
                    keys,
                    np.inf,
                )
            for position in range(key_start, key_ranges[beta_index, 1]):
                title = unpack_index(keys[position])
                if not workspace.title_slots[title]:
                    slot_count += 1
                    workspace.title_slots[title] = slot_count
                    workspace.slot_titles[slot_count] = title
        if slot_count:
            _compute_slot_scores(max_row, right, slot_count, workspace)
            for beta_index in range(beta_count):
                _insert_titles(multipliers.positive[beta_index], held_out_titles, beta_index, workspace)
            for slot in range(1, slot_count + 1):
                workspace.title_slots[workspace.slot_titles[slot]] = 0


@jit_internal
def _merge_rows(
    left: CSRView, limit: int, start: int, stop: int, max_row: CSRView, slots: np.ndarray, weights: np.ndarray
) -> None:
    """Write the column-wise maximum of the rows to `max_row`, and to `weights[i + 1]` their weights of its entry i."""
    slot_count = 0
    for row in range(start, stop):
        row_start, row_stop = get_row_range(left, row, limit)
        for offset in range(row_start, row_stop):
            column, weight = left.indices[offset], left.data[offset]
            if weight > 0:
                if not slots[column]:
                    max_row.indices[slot_count] = column
                    max_row.data[slot_count] = 0
                    slot_count += 1
                    slots[column] = slot_count
                    for lane in range(_GROUP_SIZE):
                        weights[slot_count, lane] = 0
                slot = slots[column]
                weights[slot, row - start] += weight
                max_row.data[slot - 1] = max(max_row.data[slot - 1], weight)
    for entry in range(slot_count):
        slots[max_row.indices[entry]] = 0
    max_row.indptr[1] = slot_count


@jit_internal(fastmath={"contract"})
def _compute_slot_scores(max_row: CSRView, right: CSRView, slot_count: int, workspace: Workspace) -> None:
    """Write the scores of the `slot_count` titles that have a slot to `workspace.scores`."""
    slots, scores, hit_offsets = workspace.title_slots, workspace.scores, workspace.hit_offsets
    for slot in range(slot_count + 1):
        for row in range(_GROUP_SIZE):
            scores[slot, row] = 0
    for entry in range(int64(max_row.indptr[1])):
        row_start, row_stop = get_row_range(right, max_row.indices[entry], NO_LIMIT)
        hit_count = np.uint64(0)
        for offset in range(row_start, row_stop):
            hit_offsets[hit_count] = offset
            hit_count += np.uint64(slots[right.indices[offset]] != 0)
        weight = load_vector(workspace.weights, entry + 1, _GROUP_VECTOR_COUNT)
        for hit in range(hit_count):
            hit_slot = slots[right.indices[hit_offsets[hit]]]
            store_vector(
                scores,
                hit_slot,
                load_vector(scores, hit_slot, _GROUP_VECTOR_COUNT) + weight * right.data[hit_offsets[hit]],
            )


@jit_internal
def _insert_titles(
    positive: np.ndarray,
    held_out_titles: np.ndarray,
    beta_index: int,
    workspace: Workspace,
) -> None:
    """Insertion-sort titles into all of the group's lists at once. They are nearly sorted, so few move far."""
    top_keys, scores = workspace.top_keys[beta_index], workspace.scores
    top_n = workspace.top_keys.shape[1] - 1
    for position in range(workspace.key_ranges[beta_index, 0], workspace.key_ranges[beta_index, 1]):
        title = unpack_index(workspace.keys[beta_index, position])
        slot = workspace.title_slots[title]
        is_excluded = (workspace.flags[title] & _EXCLUDED) != 0
        multiplier = positive[title]
        rank = min(position, top_n)
        for row in range(len(held_out_titles)):
            is_candidate = (scores[slot, row] > 0) & ((held_out_titles[row] == title) | (not is_excluded))
            top_keys[rank, row] = (
                pack_sort_key(scores[slot, row] * multiplier, title) if is_candidate else _NO_KEY
            )
        has_moved = True
        while has_moved and rank > 0:
            upper, lower = top_keys[rank - 1], top_keys[rank]
            has_moved = False
            for row in range(_GROUP_SIZE):
                has_moved |= lower[row] > upper[row]
                upper[row], lower[row] = max(upper[row], lower[row]), min(upper[row], lower[row])
            rank -= 1


@jit_internal
def _write_results(top_keys: np.ndarray, start: int, row_count: int, out: TopNResult) -> None:
    for beta_index in range(len(top_keys)):
        for row in range(row_count):
            key_count = int64(out.title_indices.shape[2])
            while key_count and top_keys[beta_index, key_count - 1, row] == _NO_KEY:
                key_count -= 1
            write_result_row(top_keys[beta_index, :, row], key_count, out, beta_index, start + row)
