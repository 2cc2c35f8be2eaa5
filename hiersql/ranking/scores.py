"""The representations in which a model returns its scores: one row per history, one column per title.

None is materialized in full. A title with a score of exactly 0 is not a candidate.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np
from scipy.sparse import csr_array

from hiersql.data.dataset import LeaveOneOutBatch
from hiersql.kernels.leave_one_out import allocate_workspace, rank_leave_one_out
from hiersql.kernels.mips import rank_dot_products
from hiersql.kernels.pruned_top_n import MAX_PRUNED_TOP_N, rank_with_shared_bounds
from hiersql.kernels.sparse import NO_LIMIT, SparseProduct, allocate_accumulator, to_csr_view, to_unsigned
from hiersql.kernels.top_k import allocate_sort_keys
from hiersql.kernels.top_n import (
    ExclusionMask,
    ScoreMultipliers,
    TopNResult,
    copy_non_excluded,
    gather_scores,
    materialize_rows,
    rank_block,
    rank_product,
)
from hiersql.ranking.small_batches import MAX_UNPRUNED_USERS, rank_all_dot_products
from hiersql.utils import parallel
from hiersql.utils.csr_rows import MAX_SMALL_ROW_COUNT, create_csr, take_rows

_MAX_BLOCK_ELEMENTS = 2_000_000


class Scores(ABC):
    @abstractmethod
    def to_dense(self, start: int, stop: int) -> np.ndarray:
        """Return the rows from `start` to `stop` in float64, in an array that the caller may overwrite."""

    def select_top_n(
        self, exclusions: ExclusionMask, multipliers: ScoreMultipliers, top_n: int
    ) -> TopNResult:
        """Return the top titles, with the shape (beta_count, row_count, top_n)."""
        out = allocate_result(exclusions, multipliers, top_n)
        all_titles = np.arange(len(multipliers.negative), dtype=np.uint32)

        def rank_range(start: int, stop: int) -> None:
            block = np.ascontiguousarray(self.to_dense(start, stop))
            rank_block(block, start, exclusions, multipliers, all_titles, allocate_sort_keys(top_n), out)

        parallel_for_blocks(rank_range, len(exclusions.row_indices), len(all_titles))
        return out

    def truncate_neighbors(self, k: int) -> Scores:
        """Return the scores from only the top `k` neighbors, for a model with `supports_k_truncation`."""
        raise NotImplementedError

    def take_rows(self, rows: np.ndarray) -> Scores:
        """Return the scores of `rows`, which may repeat."""
        return RowSubsetScores(self, rows)


@dataclass(frozen=True)
class RowSubsetScores(Scores):
    all_scores: Scores
    rows: np.ndarray

    def truncate_neighbors(self, k: int) -> RowSubsetScores:
        return replace(self, all_scores=self.all_scores.truncate_neighbors(k))

    def to_dense(self, start: int, stop: int) -> np.ndarray:
        unique_rows, inverse = np.unique(self.rows[start:stop], return_inverse=True)
        return np.vstack([self.all_scores.to_dense(row, row + 1) for row in unique_rows])[inverse]


@dataclass(frozen=True)
class Dense(Scores):
    """Scores that `compute(start, stop)` returns as an array, one block of rows at a time."""

    compute: Callable[[int, int], np.ndarray]

    def to_dense(self, start: int, stop: int) -> np.ndarray:
        return np.array(self.compute(start, stop), np.float64, order="C")


@dataclass(frozen=True)
class SparseProductScores(Scores):
    """The sparse product `left @ right`. The matrix named by `neighbors` has rows in descending order, cut to `k`."""

    left: csr_array
    right: csr_array
    neighbors: Literal["left", "right"] = "right"
    k: int = NO_LIMIT

    @cached_property
    def product(self) -> SparseProduct:
        limits = (self.k, NO_LIMIT) if self.neighbors == "left" else (NO_LIMIT, self.k)
        return SparseProduct(to_csr_view(self.left), to_csr_view(self.right), *limits)

    def truncate_neighbors(self, k: int) -> SparseProductScores:
        return replace(self, k=min(k, NO_LIMIT))

    def take_rows(self, rows: np.ndarray) -> SparseProductScores:
        return replace(self, left=take_rows(self.left, rows))

    def to_dense(self, start: int, stop: int) -> np.ndarray:
        block = np.zeros((stop - start, self.right.shape[1]))
        materialize_rows(self.product, start, allocate_accumulator(block.shape[1]), block)
        return block

    def gather_scores(self, titles: np.ndarray) -> np.ndarray:
        """Return the scores of `titles`, which has a row of title indices per row. The index -1 scores 0."""
        out = np.empty(titles.shape, np.float32)
        product = self.product

        def gather_range(start: int, stop: int) -> None:
            gather_scores(product, titles, start, stop, allocate_accumulator(self.right.shape[1]), out)

        parallel.parallel_for(gather_range, len(titles), 256)
        return out

    def select_top_n(
        self, exclusions: ExclusionMask, multipliers: ScoreMultipliers, top_n: int
    ) -> TopNResult:
        out = allocate_result(exclusions, multipliers, top_n)
        product = self.product

        def rank_range(start: int, stop: int) -> None:
            accumulator = allocate_accumulator(len(multipliers.negative))
            keys = allocate_sort_keys(top_n)
            rank_product(product, start, stop, exclusions, multipliers, accumulator, keys, out)

        # Waking a thread takes longer than a batch of requests.
        parallel.parallel_for(rank_range, len(exclusions.row_indices), MAX_SMALL_ROW_COUNT)
        return out


@dataclass(frozen=True)
class BoundedProductScores(SparseProductScores):
    """A non-negative product in which one user's rows of `left` are similar, so that they can share an upper bound."""

    def select_top_n(
        self, exclusions: ExclusionMask, multipliers: ScoreMultipliers, top_n: int
    ) -> TopNResult:
        if top_n > MAX_PRUNED_TOP_N:
            return super().select_top_n(exclusions, multipliers, top_n)
        out = allocate_result(exclusions, multipliers, top_n)
        rank_with_shared_bounds(self.product, exclusions, multipliers, out)
        return out


def to_sparse_scores(scores: csr_array) -> SparseProductScores:
    """Wrap a sparse matrix of explicit scores."""
    row_count = scores.shape[0]
    indptr = np.arange(row_count + 1, dtype=np.int32)
    identity = create_csr(np.ones(row_count, np.float32), indptr[:-1], indptr, (row_count, row_count))
    return SparseProductScores(identity, scores)


@dataclass(frozen=True)
class LeaveOneOutProductScores(Scores):
    """A product whose left matrix has the entries of `batch.data.ratings`, each held out in turn."""

    product: SparseProductScores
    batch: LeaveOneOutBatch

    def truncate_neighbors(self, k: int) -> LeaveOneOutProductScores:
        return replace(self, product=self.product.truncate_neighbors(k))

    def to_dense(self, start: int, stop: int) -> np.ndarray:
        left = self.product.left[self.batch.row_indices[start:stop]]
        left.data[left.indices == np.repeat(self.batch.held_out_titles[start:stop], np.diff(left.indptr))] = 0
        return replace(self.product, left=left).to_dense(0, stop - start)

    def select_top_n(
        self, exclusions: ExclusionMask, multipliers: ScoreMultipliers, top_n: int
    ) -> TopNResult:
        out = allocate_result(exclusions, multipliers, top_n)
        product = self.product.product

        def rank_range(start: int, stop: int) -> None:
            workspace = allocate_workspace(len(multipliers.negative), top_n)
            rank_leave_one_out(
                product, self.batch.entries, start, stop, exclusions, multipliers, workspace, out
            )

        min_chunk_size = max(256, 40_000 // (top_n * len(multipliers.positive)))
        parallel.parallel_for(rank_range, len(self.batch), min_chunk_size)
        return out


@dataclass(frozen=True)
class DotProductScores(Scores):
    """The dot products of float32 user and title vectors."""

    user_vectors: np.ndarray
    title_vectors: np.ndarray

    def to_dense(self, start: int, stop: int) -> np.ndarray:
        return self.user_vectors[start:stop].astype(np.float64) @ self._float64_title_vectors.T

    @cached_property
    def _float64_title_vectors(self) -> np.ndarray:
        return self.title_vectors.astype(np.float64)

    def select_top_n(
        self, exclusions: ExclusionMask, multipliers: ScoreMultipliers, top_n: int
    ) -> TopNResult:
        user_vectors = np.ascontiguousarray(self.user_vectors, np.float32)
        title_vectors = np.ascontiguousarray(self.title_vectors, np.float32)
        out = allocate_result(exclusions, multipliers, top_n)
        if len(user_vectors) <= MAX_UNPRUNED_USERS:
            rank_all_dot_products(user_vectors, title_vectors, exclusions, multipliers, out)
            return out
        for beta_index in range(len(multipliers.positive)):
            rank_dot_products(user_vectors, title_vectors, exclusions, multipliers, beta_index, out)
        return out


@dataclass(frozen=True)
class GroupScores(Scores):
    """Row r has the scores `group_scores[group_indices[r]]`, for models with few distinct rows, such as popularity."""

    group_scores: csr_array
    group_indices: np.ndarray

    def to_dense(self, start: int, stop: int) -> np.ndarray:
        return self.group_scores[self.group_indices[start:stop]].toarray().astype(np.float64)

    def select_top_n(
        self, exclusions: ExclusionMask, multipliers: ScoreMultipliers, top_n: int
    ) -> TopNResult:
        max_excluded_count = int(np.diff(exclusions.excluded.indptr).max(initial=0))
        depth = min(top_n + max_excluded_count, len(multipliers.negative))
        group_rankings = to_sparse_scores(self.group_scores).select_top_n(
            make_exclusion_mask(csr_array(self.group_scores.shape)), multipliers, max(depth, 1)
        )
        out = allocate_result(exclusions, multipliers, top_n)
        copy_non_excluded(
            group_rankings, to_unsigned(self.group_indices), exclusions, len(multipliers.negative), out
        )
        return out


def make_exclusion_mask(
    excluded: csr_array, row_indices: np.ndarray | None = None, held_out_indices: np.ndarray | None = None
) -> ExclusionMask:
    row_indices = np.arange(excluded.shape[0]) if row_indices is None else row_indices
    held_out_indices = np.full(len(row_indices), -1) if held_out_indices is None else held_out_indices
    return ExclusionMask(
        to_csr_view(excluded), to_unsigned(row_indices), np.ascontiguousarray(held_out_indices, np.int32)
    )


def allocate_result(exclusions: ExclusionMask, multipliers: ScoreMultipliers, top_n: int) -> TopNResult:
    shape = (len(multipliers.positive), len(exclusions.row_indices), top_n)
    return TopNResult(np.empty(shape, np.int32), np.empty(shape, np.float32))


def parallel_for_blocks(process_block: Callable[[int, int], None], row_count: int, column_count: int) -> None:
    """Call `process_block(start, stop)` in parallel, on blocks of rows that are small enough to materialize."""
    block_size = max(32, _MAX_BLOCK_ELEMENTS // max(column_count, 1))

    def process_blocks(start: int, stop: int) -> None:
        for block_start in range(start, stop, block_size):
            process_block(block_start, min(block_start + block_size, stop))

    with parallel.limit_blas_to_one_thread():
        parallel.parallel_for(process_blocks, row_count, block_size)
