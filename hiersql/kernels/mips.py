"""Exact maximum inner product search with norm pruning.

Titles are visited in tiles, in descending order of norm. A dot product is at most the product of the norms, so a
user is finished once their N-th score exceeds that bound. A float32 matrix product filters each tile, and the
remaining titles are scored in float64, so float32 rounding does not affect the result.
"""

from typing import NamedTuple

import numpy as np

from hiersql.kernels.jit import int64, jit_no_refcount
from hiersql.kernels.sparse import NO_LIMIT, get_row_range
from hiersql.kernels.top_k import (
    MIN_SCORE,
    TopKBuffer,
    allocate_top_k_buffer,
    pack_sort_key,
    partition_keys,
    sort_top_keys,
    unpack_value,
)
from hiersql.kernels.top_n import (
    ExclusionMask,
    ScoreMultipliers,
    TopNResult,
    compute_dot_product,
    scale_score,
    write_result_row,
)
from hiersql.utils import parallel

_USERS_PER_TILE = 256
_TITLES_PER_TILE = 512
_STRIDE = 16
_EPSILON = float(np.finfo(np.float32).eps)


class Tile(NamedTuple):
    """Titles that are consecutive in descending order of norm."""

    titles: np.ndarray
    columns: np.ndarray  # (factor_count, len(titles)); the title vectors times their multipliers
    max_norm: float  # the largest norm of a column


def rank_dot_products(
    user_vectors: np.ndarray,
    title_vectors: np.ndarray,
    exclusions: ExclusionMask,
    multipliers: ScoreMultipliers,
    beta_index: int,
    out: TopNResult,
) -> None:
    top_n = out.title_indices.shape[2]
    positive = multipliers.positive[beta_index]
    tiles = _make_tiles(title_vectors, positive)

    def rank_range(start: int, stop: int) -> None:
        last_excluded_row = np.full(len(title_vectors), -1, np.int64)
        for first_row in range(start, stop, _USERS_PER_TILE):
            batch = user_vectors[first_row : min(first_row + _USERS_PER_TILE, stop)]
            buffer = allocate_top_k_buffer(len(batch), 2 * top_n + 64, MIN_SCORE)
            user_norms = _compute_norms(batch)
            active_users = np.flatnonzero(user_norms)
            for tile in tiles:
                upper_bounds = user_norms[active_users] * (tile.max_norm * (1 + 4 * _EPSILON))
                active_users = active_users[buffer.thresholds[active_users] <= upper_bounds]
                if not len(active_users):
                    break
                error_bounds = user_norms[active_users] * (
                    tile.max_norm * (user_vectors.shape[1] + 4) * _EPSILON
                )
                block = batch[active_users] @ tile.columns
                _filter_by_threshold(
                    block,
                    error_bounds,
                    active_users,
                    first_row,
                    batch,
                    title_vectors,
                    tile.titles,
                    positive,
                    multipliers.negative,
                    exclusions,
                    last_excluded_row,
                    top_n,
                    buffer,
                )
            _write_results(buffer, first_row, beta_index, out)

    with parallel.limit_blas_to_one_thread():
        parallel.parallel_for(rank_range, len(user_vectors), _USERS_PER_TILE)


def _compute_norms(vectors: np.ndarray) -> np.ndarray:
    return np.sqrt(np.einsum("ij,ij->i", vectors, vectors, dtype=np.float64))


def _make_tiles(title_vectors: np.ndarray, positive: np.ndarray) -> list[Tile]:
    norms = _compute_norms(title_vectors) * positive
    candidates = np.flatnonzero(norms > 0)
    order = candidates[np.argsort(-norms[candidates])].astype(np.uint32)
    tile_titles = (
        order[start : start + _TITLES_PER_TILE] for start in range(0, len(order), _TITLES_PER_TILE)
    )
    return [
        Tile(titles, (title_vectors[titles].T * positive[titles]).astype(np.float32, "C"), norms[titles[0]])
        for titles in tile_titles
    ]


@jit_no_refcount
def _filter_by_threshold(
    block: np.ndarray,
    error_bounds: np.ndarray,
    active_users: np.ndarray,
    first_row: int,
    user_vectors: np.ndarray,
    title_vectors: np.ndarray,
    tile_titles: np.ndarray,
    positive: np.ndarray,
    negative: np.ndarray,
    exclusions: ExclusionMask,
    last_excluded_row: np.ndarray,
    top_n: int,
    buffer: TopKBuffer,
) -> None:
    """Score exactly the titles whose float32 score in `block` may reach the user's threshold, and update `buffer`."""
    marked_row = int64(-1)
    for block_row, user in enumerate(active_users):
        row = first_row + user
        exclusion_row = int64(exclusions.row_indices[row])
        keys, key_count, threshold = buffer.keys[user], buffer.counts[user], buffer.thresholds[user]
        for start in range(0, len(tile_titles), _STRIDE):
            # `block` has the multipliers of positive scores, so it prunes only once `threshold` is positive.
            lower_bound = np.float32(threshold - error_bounds[block_row]) if threshold > 0 else MIN_SCORE
            if start + _STRIDE <= len(tile_titles):
                has_candidate = False
                for offset in range(np.uint64(_STRIDE)):
                    has_candidate |= not block[block_row, np.uint64(start) + offset] < lower_bound
                if not has_candidate:
                    continue
            if marked_row != exclusion_row:
                excluded_start, excluded_stop = get_row_range(exclusions.excluded, exclusion_row, NO_LIMIT)
                for entry in range(excluded_start, excluded_stop):
                    last_excluded_row[exclusions.excluded.indices[entry]] = exclusion_row
                marked_row = exclusion_row
            for block_column in range(np.uint64(start), np.uint64(min(start + _STRIDE, len(tile_titles)))):
                title = tile_titles[block_column]
                if block[block_row, block_column] < lower_bound or (
                    last_excluded_row[title] == exclusion_row and title != exclusions.held_out_indices[row]
                ):
                    continue
                value = scale_score(
                    compute_dot_product(user_vectors[user], title_vectors[title]),
                    positive[title],
                    negative[title],
                )
                keys[np.uint64(key_count)] = pack_sort_key(value, title)
                key_count += value >= threshold
            if key_count >= 2 * top_n:
                partition_keys(keys, key_count, top_n)
                key_count, threshold = top_n, unpack_value(keys[top_n - 1])
        if key_count > top_n:
            partition_keys(keys, key_count, top_n)
            key_count, threshold = top_n, unpack_value(keys[top_n - 1])
        buffer.counts[user], buffer.thresholds[user] = key_count, threshold


@jit_no_refcount
def _write_results(buffer: TopKBuffer, first_row: int, beta_index: int, out: TopNResult) -> None:
    for user in range(len(buffer.keys)):
        keys = buffer.keys[user]
        key_count = sort_top_keys(keys, buffer.counts[user], out.title_indices.shape[2])
        write_result_row(keys, key_count, out, beta_index, first_row + user)
