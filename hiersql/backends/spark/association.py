"""Distributed `association`. The baskets are shuffled into blocks of titles, and a task mines a pair of blocks.

A block holds whole segments, so a task sees every basket behind the weight of two of its titles. A title's k best
rules are therefore among the k best of the tasks that have its block.
"""

import operator
from collections.abc import Iterator
from math import ceil, sqrt
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from scipy.sparse import csr_array, vstack

from hiersql.backends.spark.block_multiply import compute_block_boundaries, get_max_block_entries
from hiersql.backends.spark.cluster import Cluster, shuffle_by_group, wrap_task
from hiersql.backends.spark.matrix import DistributedMatrix
from hiersql.kernels.sparse import expand_indptr, filter_entries
from hiersql.models.neighborhood.association import Association, AssociationScorer
from hiersql.models.neighborhood.pair_mining import MinedPairs, count_partners, mine_pairs


class _Totals(NamedTuple):
    basket_counts: np.ndarray  # by title
    partner_counts: np.ndarray  # by title
    total_count: int  # of non-empty baskets


def fit_association(
    cluster: Cluster, matrix: DistributedMatrix, model: Association, seed: int
) -> AssociationScorer:
    title_count = len(matrix.title_keys)
    baskets = cluster.persist(matrix.map_partitions(model.get_baskets))
    totals = baskets.map(wrap_task(_count_totals)).treeReduce(_add_totals)
    segments = cluster.collect_first(matrix.map_partitions(model.find_segments))
    block_indices = _assign_blocks(cluster, totals.basket_counts, segments)
    block_count = int(block_indices.max()) + 1
    get_arguments = cluster.broadcast((block_indices, segments, totals.partner_counts))

    def mine_tile(
        pair: tuple[tuple[int, csr_array], tuple[int, csr_array]],
    ) -> list[tuple[int, pl.DataFrame]]:
        (left_index, left), (right_index, right) = pair
        # The pairs within a block are mined with each other block.
        if left_index >= right_index and block_count > 1:
            return []
        block_indices, segments, partner_counts = get_arguments()
        pairs = mine_pairs(
            left.maximum(right), model.k, model.min_baskets, segments, model.segment_weight, partner_counts
        )
        rules = _to_rule_frame(pairs)
        source_blocks = block_indices[rules["source"].to_numpy()]
        return [(index, rules.filter(source_blocks == index)) for index in {left_index, right_index}]

    def merge_tiles(_: int, frames: list[pl.DataFrame]) -> pl.DataFrame:
        rules = pl.concat(frames).unique(["source", "title"]).sort("source", -pl.col("weight"), "title")
        return rules.filter(pl.int_range(pl.len()).over("source") < model.k)

    blocks = _build_blocks(cluster, baskets, block_indices, block_count)
    tiles = blocks.cartesian(blocks).flatMap(wrap_task(mine_tile))
    rules = pl.concat(cluster.collect(shuffle_by_group(tiles, block_count, merge_tiles)))
    sources, titles, weights, pair_counts = (
        column.to_numpy(writable=True) for column in rules.sort("source", maintain_order=True)
    )
    indptr = np.searchsorted(sources, np.arange(title_count + 1)).astype(np.int32)
    weight_matrix = csr_array((weights, titles, indptr), (title_count, title_count))
    return model.create_scorer(
        MinedPairs(weight_matrix, pair_counts, totals.basket_counts), totals.total_count
    )


def _count_totals(baskets: csr_array) -> _Totals:
    basket_counts = np.bincount(baskets.indices, minlength=baskets.shape[1]).astype(np.int32)
    return _Totals(basket_counts, count_partners(baskets), int(np.count_nonzero(np.diff(baskets.indptr))))


def _add_totals(left: _Totals, right: _Totals) -> _Totals:
    return _Totals(*map(operator.add, left, right, strict=True))


def _assign_blocks(cluster: Cluster, basket_counts: np.ndarray, segments: np.ndarray | None) -> np.ndarray:
    """Return each title's block index. The indices are consecutive, and equal within a segment."""
    groups = np.arange(len(basket_counts)) if segments is None else segments
    # n blocks give n (n - 1) / 2 tiles, and every core should get one.
    min_block_count = ceil(sqrt(2 * cluster.context.defaultParallelism)) + 1
    boundaries = compute_block_boundaries(
        np.bincount(groups, basket_counts), get_max_block_entries(cluster), min_block_count
    )
    return np.unique(np.searchsorted(boundaries, groups, side="right"), return_inverse=True)[1]


def _build_blocks(cluster: Cluster, baskets: Any, block_indices: np.ndarray, block_count: int) -> Any:
    """Return a persisted RDD of (block index, all baskets with only the titles of that block)."""

    def split_by_block(partition_index: int, partition: Iterator[csr_array]) -> Iterator[tuple[int, Any]]:
        for rows in partition:
            entry_blocks = block_indices[rows.indices]
            for block_index in range(block_count):
                yield block_index, (partition_index, filter_entries(rows, entry_blocks == block_index))

    def assemble_block(block_index: int, fragments: list[tuple[int, csr_array]]) -> tuple[int, csr_array]:
        fragments.sort(key=lambda fragment: fragment[0])
        return block_index, vstack([rows for _, rows in fragments], format="csr")

    fragments = baskets.mapPartitionsWithIndex(wrap_task(split_by_block))
    return cluster.materialize(shuffle_by_group(fragments, block_count, assemble_block))


def _to_rule_frame(pairs: MinedPairs) -> pl.DataFrame:
    weights = pairs.weights
    return pl.DataFrame(
        {
            "source": expand_indptr(weights.indptr),
            "title": weights.indices,
            "weight": weights.data,
            "pair_count": pairs.pair_counts,
        }
    )
