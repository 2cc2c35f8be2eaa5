"""Blocked products of R with itself: the top-k neighbours, and the Gram matrix.

R is shuffled into blocks of whole columns. A task multiplies two blocks into a tile with the local kernel, so each
entry is summed by one task, and only a tile's top-k entries are shuffled again.
"""

from collections.abc import Callable, Iterator
from itertools import pairwise
from math import ceil, sqrt
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_array, eye_array, hstack, vstack

from hiersql.backends.spark.cluster import Cluster, shuffle_by_group, wrap_task
from hiersql.backends.spark.matrix import DistributedMatrix
from hiersql.data.dataset import Data
from hiersql.data.long_rows import cap_rows
from hiersql.kernels.sparse import expand_indptr
from hiersql.models.neighborhood.ease import compute_dense_product
from hiersql.models.neighborhood.similarity import Neighbors, compute_top_k_product
from hiersql.models.neighborhood.weights import CooccurrenceModel

# A block's entry is two numbers, while a partition's row has ids, a time and SQL's intermediate results.
_BLOCK_ENTRIES_PER_PARTITION_ROW = 10
_MAX_DENSE_TILE_WIDTH = 2048


class Block(NamedTuple):
    """A range of columns of R. Users are indexed by their keys."""

    block_index: int
    by_title: csr_array  # (titles, users)
    transitions: csr_array  # (users, titles)


def compute_neighbors(cluster: Cluster, matrix: DistributedMatrix, model: CooccurrenceModel) -> csr_array:
    """Return each title's top `model.k` neighbours, by descending weight."""
    title_count = len(matrix.title_keys)
    Neighbors.allocate(title_count, model.k, title_count)  # Raises if k is too large for memory.
    boundaries = _compute_tile_boundaries(cluster, matrix.user_counts, title_count)

    def compute_tile(pair: tuple[Block, Block]) -> tuple[int, tuple[int, csr_array]]:
        left, right = pair
        row_count = left.by_title.shape[0]
        is_diagonal = left.block_index == right.block_index
        self_indices = np.arange(row_count) if is_diagonal else np.full(row_count, -1)
        neighbors = model.find_neighbors(left.by_title, right.by_title, right.transitions, self_indices)
        return left.block_index, (right.block_index, neighbors.to_csr(right.by_title.shape[0]))

    def merge_tiles(_: int, tiles: list[tuple[int, csr_array]]) -> csr_array:
        tiles.sort(key=lambda indexed_tile: indexed_tile[0])
        candidates = hstack([tile for _, tile in tiles], format="csr")
        row_count = candidates.shape[0]
        identity = eye_array(row_count, dtype=np.float32, format="csr")
        return compute_top_k_product(identity, candidates, model.k, np.full(row_count, -1)).to_csr(
            title_count
        )

    blocks = _build_blocks(cluster, matrix, np.arange(title_count), boundaries, model.get_transition_matrix)
    tiles = blocks.cartesian(blocks).map(wrap_task(compute_tile))
    row_blocks = shuffle_by_group(tiles, len(boundaries) - 1, merge_tiles)
    return vstack(list(cluster.collect(row_blocks)), format="csr")


def compute_gram_matrix(cluster: Cluster, matrix: DistributedMatrix, title_indices: np.ndarray) -> np.ndarray:
    """Return RᵀR for the columns `title_indices`, in float32."""
    boundaries = _compute_tile_boundaries(cluster, matrix.user_counts[title_indices], _MAX_DENSE_TILE_WIDTH)

    def compute_upper_tile(pair: tuple[Block, Block]) -> list[tuple[int, int, np.ndarray]]:
        left, right = pair
        if left.block_index > right.block_index:
            return []
        tile = compute_dense_product(left.by_title, right.transitions)
        return [(left.block_index, right.block_index, tile)]

    blocks = _build_blocks(cluster, matrix, title_indices, boundaries, lambda ratings: ratings)
    tiles = blocks.cartesian(blocks).flatMap(wrap_task(compute_upper_tile))
    slices = [slice(start, stop) for start, stop in pairwise(boundaries)]
    gram = np.empty((len(title_indices), len(title_indices)), np.float32)
    for row_block, column_block, tile in cluster.collect(tiles):
        gram[slices[row_block], slices[column_block]] = tile
        gram[slices[column_block], slices[row_block]] = tile.T
    return gram


def compute_block_boundaries(
    user_counts: np.ndarray, max_block_entries: int, min_block_count: int
) -> np.ndarray:
    """Return the title indices, from 0 to the title count, that delimit blocks of about equally many entries."""
    entry_count = user_counts.sum()
    block_count = max(ceil(entry_count / max_block_entries), min_block_count)
    inner_boundaries = np.searchsorted(
        np.cumsum(user_counts), entry_count * np.arange(1, block_count) / block_count
    )
    return np.unique([0, *inner_boundaries, len(user_counts)])


def get_max_block_entries(cluster: Cluster) -> int:
    return _BLOCK_ENTRIES_PER_PARTITION_ROW * cluster.max_partition_rows


def _compute_tile_boundaries(cluster: Cluster, user_counts: np.ndarray, max_width: int) -> np.ndarray:
    # n blocks give n² tiles, and every core should get one.
    min_block_count = ceil(sqrt(cluster.context.defaultParallelism))
    boundaries = compute_block_boundaries(user_counts, get_max_block_entries(cluster), min_block_count)
    starts = [index for start, stop in pairwise(boundaries) for index in range(start, stop, max_width)]
    return np.array([*starts, len(user_counts)])


def _build_blocks(
    cluster: Cluster,
    matrix: DistributedMatrix,
    title_indices: np.ndarray,
    boundaries: np.ndarray,
    get_transitions: Callable[[csr_array], csr_array],
) -> Any:
    """Return a persisted RDD of `Block` for the columns `title_indices`, split at `boundaries`."""
    with matrix.interactions.snapshot.read() as db:
        user_key_count = db.fetch_value("spark_partitions/get_last_user_key") + 1

    def split_by_block(data: Data) -> Iterator[tuple[int, tuple[np.ndarray, ...]]]:
        rows = cap_rows(data.ratings)
        ratings = rows[:, title_indices].T.tocsr()
        transitions = get_transitions(rows)[:, title_indices].T.tocsr()
        for block_index, (start, stop) in enumerate(pairwise(boundaries)):
            entries = slice(ratings.indptr[start], ratings.indptr[stop])
            row_indices = expand_indptr(ratings.indptr[start : stop + 1])
            user_keys = data.user_keys[ratings.indices[entries]]
            yield block_index, (row_indices, user_keys, ratings.data[entries], transitions.data[entries])

    def assemble_block(block_index: int, fragments: list[tuple[np.ndarray, ...]]) -> Block:
        row_indices, user_keys, ratings, transitions = map(np.concatenate, zip(*fragments, strict=True))
        title_count = boundaries[block_index + 1] - boundaries[block_index]
        return Block(
            block_index,
            csr_array((ratings, (row_indices, user_keys)), shape=(title_count, user_key_count)),
            csr_array((transitions, (user_keys, row_indices)), shape=(user_key_count, title_count)),
        )

    fragments = matrix.map_partitions(split_by_block).flatMap(iter)
    return cluster.materialize(shuffle_by_group(fragments, len(boundaries) - 1, assemble_block))
