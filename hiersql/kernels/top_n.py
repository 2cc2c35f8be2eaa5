"""Top-N selection from scores, for several popularity penalty exponents (betas) at once."""

from typing import NamedTuple

import numpy as np

from hiersql.kernels.jit import int64, jit_inline, jit_internal, jit_no_refcount
from hiersql.kernels.simd import any_at_least, compare_at_least, load_vector
from hiersql.kernels.sparse import (
    NO_LIMIT,
    CSRView,
    SparseAccumulator,
    SparseProduct,
    accumulate_row,
    clear_accumulator,
    get_row_range,
)
from hiersql.kernels.top_k import (
    BLOCK_SIZE,
    BLOCK_VECTOR_COUNT,
    MIN_SCORE,
    make_low_bit_mask,
    pack_sort_key,
    partition_keys,
    pop_lowest_bit,
    sort_top_keys,
    unpack_index,
    unpack_value,
)


class TopNResult(NamedTuple):
    """Title indices and their scores, with the rank as the last axis. Short lists are padded with the index -1."""

    title_indices: np.ndarray
    scores: np.ndarray


class ScoreMultipliers(NamedTuple):
    """The multipliers of positive and of negative scores. NaN excludes a title."""

    positive: np.ndarray  # (beta_count, title_count)
    negative: np.ndarray  # (title_count,)


class ExclusionMask(NamedTuple):
    """Row r excludes the titles of `excluded[row_indices[r]]`, except `held_out_indices[r]` (-1 for none)."""

    excluded: CSRView
    row_indices: np.ndarray
    held_out_indices: np.ndarray


@jit_inline
def scale_score(score: float, positive: float, negative: float) -> np.float32:
    """Return the score that is ranked. A score of 0 becomes NaN, which is never a candidate."""
    return np.float32(score * (positive if score > 0 else negative if score < 0 else np.nan))


@jit_internal
def select_top_scaled(
    sums: np.ndarray,
    titles: np.ndarray,
    positive: np.ndarray,
    negative: np.ndarray,
    top_n: int,
    threshold: np.float32,
    keys: np.ndarray,
    max_positive: float,
) -> int:
    """Like `select_top_k`, for `scale_score` of the `sums` of `titles`. `max_positive` is a bound on `positive`."""
    count = len(titles)
    key_count = int64(0)
    lower_bound = _get_lower_bound(threshold)
    min_sum = lower_bound / max_positive
    start = int64(0)
    while start < count:
        if min_sum > 0 and count == len(sums):
            start = _skip_blocks_below(sums, start, min_sum)
        candidate_mask = np.uint64(0)
        if not lower_bound > 0:
            candidate_mask = make_low_bit_mask(min(BLOCK_SIZE, count - start))
        elif count == len(sums) and start + BLOCK_SIZE <= count:
            candidate_mask = compare_at_least(
                load_vector(sums, start // BLOCK_SIZE, BLOCK_VECTOR_COUNT)
                * load_vector(positive, start // BLOCK_SIZE, BLOCK_VECTOR_COUNT),
                lower_bound,
            )
        else:
            for lane in range(np.uint64(min(BLOCK_SIZE, count - start))):
                title = titles[np.uint64(start) + lane]
                candidate_mask |= np.uint64(sums[title] * positive[title] >= lower_bound) << lane
        while candidate_mask:
            position, candidate_mask = pop_lowest_bit(start, candidate_mask)
            title = titles[position]
            value = scale_score(sums[title], positive[title], negative[title])
            keys[np.uint64(key_count)] = pack_sort_key(value, title)
            key_count += value >= threshold
        if key_count >= 2 * top_n:
            partition_keys(keys, key_count, top_n)
            key_count, threshold = top_n, unpack_value(keys[top_n - 1])
            lower_bound = _get_lower_bound(threshold)
            min_sum = lower_bound / max_positive
        start += BLOCK_SIZE
    return sort_top_keys(keys, key_count, top_n)


@jit_inline
def _get_lower_bound(threshold: np.float32) -> float:
    """Return slightly less than `threshold`, since a smaller score may round up to it."""
    return min(np.float64(threshold), np.float64(1e38)) * (1 - 1e-6) - 1e-44


@jit_inline
def _skip_blocks_below(sums: np.ndarray, start: int, min_sum: float) -> int:
    """Return the start of the next block that reaches `min_sum` or is not full. This spares reading the multipliers."""
    block = np.uint64(start) // np.uint64(BLOCK_SIZE)
    block_count = np.uint64(len(sums)) // np.uint64(BLOCK_SIZE)
    while block < block_count and not any_at_least(load_vector(sums, block, BLOCK_VECTOR_COUNT), min_sum):
        block += np.uint64(1)
    return int64(block) * BLOCK_SIZE


@jit_inline
def write_result_row(keys: np.ndarray, key_count: int, out: TopNResult, beta_index: int, row: int) -> None:
    for rank in range(out.title_indices.shape[2]):
        out.title_indices[beta_index, row, rank] = unpack_index(keys[rank]) if rank < key_count else -1
        out.scores[beta_index, row, rank] = unpack_value(keys[rank]) if rank < key_count else 0


@jit_inline
def find_run_stop(row_indices: np.ndarray, start: int, stop: int) -> int:
    """Return the first row before `stop` whose element of `row_indices` differs from that of `start`, or `stop`."""
    row = start + 1
    while row < stop and row_indices[row] == row_indices[start]:
        row += 1
    return row


@jit_inline
def zero_excluded(sums: np.ndarray, row: int, exclusions: ExclusionMask) -> None:
    start, stop = get_row_range(exclusions.excluded, exclusions.row_indices[row], NO_LIMIT)
    for offset in range(start, stop):
        if exclusions.excluded.indices[offset] != exclusions.held_out_indices[row]:
            sums[exclusions.excluded.indices[offset]] = 0


@jit_internal
def _rank_row(
    sums: np.ndarray,
    titles: np.ndarray,
    row: int,
    has_previous_row: bool,
    exclusions: ExclusionMask,
    multipliers: ScoreMultipliers,
    max_positive: float,
    keys: np.ndarray,
    out: TopNResult,
) -> None:
    zero_excluded(sums, row, exclusions)
    for beta_index in range(len(multipliers.positive)):
        positive = multipliers.positive[beta_index]
        # Consecutive rows often belong to one user and have a similar top N, which gives a tight threshold.
        threshold = (
            _compute_min_score(out.title_indices[beta_index, row - 1], sums, positive, multipliers.negative)
            if has_previous_row
            else MIN_SCORE
        )
        key_count = select_top_scaled(
            sums,
            titles,
            positive,
            multipliers.negative,
            out.title_indices.shape[2],
            threshold,
            keys,
            max_positive,
        )
        write_result_row(keys, key_count, out, beta_index, row)


@jit_inline
def _compute_min_score(
    titles: np.ndarray, sums: np.ndarray, positive: np.ndarray, negative: np.ndarray
) -> np.float32:
    """Return the minimum score of `titles`, a lower bound on the N-th score; MIN_SCORE if one is no candidate."""
    min_score = np.float32(np.inf)
    for title in titles:
        value = scale_score(sums[title], positive[title], negative[title])
        if title < 0 or np.isnan(value):
            return MIN_SCORE
        min_score = min(min_score, value)
    return min_score


@jit_inline
def _get_max_positive(multipliers: ScoreMultipliers) -> float:
    max_positive = 0.0
    for beta_index in range(len(multipliers.positive)):
        for multiplier in multipliers.positive[beta_index]:
            max_positive = multiplier if multiplier > max_positive else max_positive
    return max_positive


@jit_no_refcount
def rank_product(
    product: SparseProduct,
    start: int,
    stop: int,
    exclusions: ExclusionMask,
    multipliers: ScoreMultipliers,
    accumulator: SparseAccumulator,
    keys: np.ndarray,
    out: TopNResult,
) -> None:
    max_positive = _get_max_positive(multipliers) if stop - start > 1 else np.inf
    for row in range(start, stop):
        titles = accumulate_row(product, row, accumulator)
        _rank_row(
            accumulator.sums, titles, row, row > start, exclusions, multipliers, max_positive, keys, out
        )
        clear_accumulator(accumulator, titles)


@jit_no_refcount
def rank_block(
    block: np.ndarray,
    start: int,
    exclusions: ExclusionMask,
    multipliers: ScoreMultipliers,
    all_titles: np.ndarray,
    keys: np.ndarray,
    out: TopNResult,
) -> None:
    """Rank a dense `block` whose first row is row `start`. Excluded scores in `block` are overwritten."""
    for row in range(len(block)):
        _rank_row(block[row], all_titles, start + row, row > 0, exclusions, multipliers, np.inf, keys, out)


@jit_no_refcount(fastmath={"reassoc"})
def compute_dot_product(left: np.ndarray, right: np.ndarray) -> float:
    total = 0.0
    for index in range(len(left)):
        total += np.float64(left[index]) * right[index]
    return total


def copy_non_excluded(
    group_rankings: TopNResult,
    group_indices: np.ndarray,
    exclusions: ExclusionMask,
    title_count: int,
    out: TopNResult,
) -> None:
    """Write to row r of `out` the first titles of the ranking `group_indices[r]` that the row does not exclude."""
    out.title_indices.fill(-1)
    out.scores.fill(0)
    for beta_index in range(len(out.title_indices)):
        _copy_ranked_titles(
            *(array[beta_index] for array in (*group_rankings, *out)),
            group_indices,
            exclusions,
            np.full(title_count, -1, np.int64),
        )


@jit_no_refcount
def _copy_ranked_titles(
    group_titles: np.ndarray,
    group_scores: np.ndarray,
    out_titles: np.ndarray,
    out_scores: np.ndarray,
    group_indices: np.ndarray,
    exclusions: ExclusionMask,
    last_excluded_row: np.ndarray,
) -> None:
    for row in range(len(group_indices)):
        start, stop = get_row_range(exclusions.excluded, exclusions.row_indices[row], NO_LIMIT)
        for offset in range(start, stop):
            last_excluded_row[exclusions.excluded.indices[offset]] = row
        rank = 0
        for group_rank in range(group_titles.shape[1]):
            title = group_titles[group_indices[row], group_rank]
            if title < 0 or rank == out_titles.shape[1]:
                break
            if last_excluded_row[title] != row or title == exclusions.held_out_indices[row]:
                out_titles[row, rank] = title
                out_scores[row, rank] = group_scores[group_indices[row], group_rank]
                rank += 1


@jit_no_refcount
def gather_scores(
    product: SparseProduct,
    titles: np.ndarray,
    start: int,
    stop: int,
    accumulator: SparseAccumulator,
    out: np.ndarray,
) -> None:
    for row in range(start, stop):
        touched = accumulate_row(product, row, accumulator)
        for position in range(titles.shape[1]):
            out[row, position] = accumulator.sums[titles[row, position]] if titles[row, position] >= 0 else 0
        clear_accumulator(accumulator, touched)


@jit_no_refcount
def materialize_rows(
    product: SparseProduct, start: int, accumulator: SparseAccumulator, block: np.ndarray
) -> None:
    """Write the rows of `product` from `start` on into `block`, which must be zero."""
    for row in range(len(block)):
        titles = accumulate_row(product, start + row, accumulator)
        for title in titles:
            block[row, title] = accumulator.sums[title]
        clear_accumulator(accumulator, titles)
