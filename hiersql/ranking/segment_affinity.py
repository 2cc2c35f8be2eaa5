"""Relevance through shared segments, between titles of which one has no training rating. It needs no fit.

With share[u, s] the part of u's summed ratings that is on titles of the segment s:

    a new title i       BASE_RELEVANCE + scale · Σ share[u, s] / (titles in s), over the segments s of i
    a trained title i   scale · Σ share[u, s] · (i's part of the users of s), with only u's new titles in share

Dividing by the size gives a brand or a series more weight than a genre, without a weight per hierarchy. It is the
resource allocation index (Zhou, Lü and Zhang, 2009). `sql/queries/new_titles.sql` computes the same weights.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.sparse import csr_array, hstack, vstack

from hiersql.data.dataset import Data
from hiersql.kernels import sparse
from hiersql.ranking.scores import SparseProductScores
from hiersql.utils.csr_rows import MAX_SMALL_ROW_COUNT, create_csr

# A relevance is a fraction of the user's best model score. These values were chosen on validation data.
MAX_AFFINITY_SCALE = 4.0
# In a small catalog every segment is small, so the scale falls with the number of titles.
TITLES_PER_SCALE = 200
# The relevance of a new title without a shared segment. A boost above its inverse ranks any new title first.
BASE_RELEVANCE = 1e-3
# A new title is promoted if it is as relevant as a segment of this size that has the user's whole history.
MAX_PROMOTED_SEGMENT_SIZE = 80
# In a small catalog, that would also hold for titles that are no more relevant than the average one.
MIN_PROMOTION_THRESHOLD = 0.008
# A new title in a history raises only this many titles of each of its segments: those with the most users.
MAX_TRAINED_TITLES_PER_SEGMENT = 100

_MAX_BATCH_ENTRIES = 1_000_000
# A few rows take dense arrays by segment and by new title, up to this many elements.
_MAX_DENSE_ELEMENTS = 100_000


@dataclass(frozen=True, eq=False)
class SegmentAffinity:
    memberships: csr_array  # (title_count, segment_count), binary
    user_counts: np.ndarray  # by title; 0 for a new title

    @staticmethod
    def from_memberships(memberships: csr_array | None, user_counts: np.ndarray) -> SegmentAffinity:
        """Keep only the segments that relate a new title to another title."""
        if memberships is None:
            memberships = csr_array((len(user_counts), 0), dtype=np.float32)
        new_counts = memberships.T @ (user_counts == 0).astype(np.float32)
        is_relevant = (new_counts > 0) & (memberships.sum(axis=0) > 1)
        return SegmentAffinity(memberships[:, np.flatnonzero(is_relevant)], user_counts)

    @cached_property
    def is_new(self) -> np.ndarray:
        return self.user_counts == 0

    @property
    def scale(self) -> float:
        return min(MAX_AFFINITY_SCALE, len(self.user_counts) / TITLES_PER_SCALE)

    @property
    def threshold(self) -> float:
        """A new title competes with the model's titles if its relevance times its rule multiplier is at least this."""
        return max(MIN_PROMOTION_THRESHOLD, self.scale / MAX_PROMOTED_SEGMENT_SIZE)

    def score_new_titles(self, data: Data) -> SparseProductScores:
        """Return the relevance of every new title for each row of `data`."""
        return SparseProductScores(self._compute_shares(data.ratings), self._new_weights)

    def score_trained_titles(self, ratings: csr_array) -> csr_array:
        """Return the relevance that the new titles in each row of `ratings` give to trained titles."""
        is_new_entry = self.is_new[ratings.indices]
        if not is_new_entry.any():
            return csr_array(ratings.shape)
        shares = sparse.filter_entries(_normalize_rows(ratings), is_new_entry) @ self.memberships
        return shares.astype(np.float32).astype(np.float64) @ self._trained_weights

    def iter_promotable(
        self, ratings: csr_array, max_multipliers: np.ndarray | None
    ) -> Iterator[tuple[int, csr_array]]:
        """Yield the first row of each batch of `ratings`, and the relevance of the new titles that it may promote.

        Only small segments and boosted titles are visited, so the time does not grow with the other new titles.
        """
        if self._is_small_batch(ratings):
            yield 0, self._find_promotable_without_pruning(ratings, max_multipliers)
            return
        is_boosted = max_multipliers is not None and max_multipliers.max(where=self.is_new, initial=0) > 1
        bounds = self._compute_bounds(max_multipliers) if is_boosted else self._unboosted_bounds
        if not bounds.nnz:
            yield 0, csr_array(ratings.shape, dtype=np.float32)
            return
        shares = self._compute_shares(ratings)
        costs = shares.sign() @ np.diff(bounds.indptr)
        for start, stop in sparse.iter_batch_ranges(costs, _MAX_BATCH_ENTRIES):
            batch_shares = shares[start:stop]
            candidates = batch_shares @ bounds
            candidates = sparse.filter_entries(candidates, candidates.data >= self.threshold)
            yield start, sparse.with_values(candidates, self._gather_relevance(batch_shares, candidates))

    def _is_small_batch(self, ratings: csr_array) -> bool:
        row_count, column_count = ratings.shape[0], self.memberships.shape[1] + len(self._new_titles)
        return row_count == 1 or row_count <= min(
            MAX_SMALL_ROW_COUNT, _MAX_DENSE_ELEMENTS / (column_count + 1)
        )

    def _find_promotable_without_pruning(
        self, ratings: csr_array, max_multipliers: np.ndarray | None
    ) -> csr_array:
        """For a few users, scoring every new title takes less time than the sparse products that prune them."""
        scores = SparseProductScores(self._compute_shares(ratings), self._weights_by_new_title)
        relevance, titles = scores.to_dense(0, ratings.shape[0]).astype(np.float32), self._new_titles
        multipliers = np.float64(1) if max_multipliers is None else max_multipliers[titles]
        rows, columns = (relevance * multipliers >= self.threshold).nonzero()
        indptr = rows.searchsorted(np.arange(len(relevance) + 1))
        return create_csr(relevance[rows, columns], titles[columns], indptr, ratings.shape)

    @cached_property
    def _new_titles(self) -> np.ndarray:
        return np.flatnonzero(self.is_new).astype(np.int32)

    @cached_property
    def _weights_by_new_title(self) -> csr_array:
        """`_new_weights` with only the columns of `_new_titles`."""
        return self._new_weights[:, self._new_titles]

    def _compute_shares(self, ratings: csr_array) -> csr_array:
        """Return the shares by segment, and a last column of ones, whose weight is `BASE_RELEVANCE`."""
        if self._is_small_batch(ratings):
            shape = row_count, column_count = ratings.shape[0], self.memberships.shape[1] + 1
            offsets, indptr = sparse.get_entry_offsets(self.memberships.indptr, ratings.indices)
            entries = sparse.expand_indptr(indptr)
            flat_indices = (
                sparse.expand_indptr(ratings.indptr)[entries] * column_count
                + self.memberships.indices[offsets]
            )
            sums = np.bincount(
                flat_indices, _normalize_rows(ratings).data[entries], row_count * column_count
            ).reshape(shape)
            sums[:, -1] = 1
            rows, segments = sums.nonzero()
            indptr = rows.searchsorted(np.arange(row_count + 1))
            return create_csr(
                sums[rows, segments].astype(np.float32), segments.astype(np.int32), indptr, shape
            )
        ones = csr_array(np.ones((ratings.shape[0], 1)))
        shares = hstack([_normalize_rows(ratings) @ self.memberships, ones], format="csr", dtype=np.float32)
        shares.sort_indices()
        return shares

    @cached_property
    def _new_weights(self) -> csr_array:
        """(segment_count + 1, title_count), with entries for the new titles only."""
        members = self.memberships.T.tocsr()
        sizes = np.diff(members.indptr)
        weights = sparse.with_values(members, self.scale / np.repeat(sizes, sizes))
        base_weights = csr_array(BASE_RELEVANCE * self.is_new[None, :])
        new_weights = sparse.filter_entries(weights, self.is_new[weights.indices])
        return vstack([new_weights, base_weights], format="csr", dtype=np.float32)

    @cached_property
    def _new_weights_by_title(self) -> csr_array:
        return self._new_weights.T.tocsr()

    @cached_property
    def _trained_weights(self) -> csr_array:
        """(segment_count, title_count), with entries for each segment's top trained titles."""
        members = self.memberships.T.tocsr()
        segments = sparse.expand_indptr(members.indptr)
        titles = members.indices[np.lexsort((members.indices, -self.user_counts[members.indices], segments))]
        counts = self.user_counts[titles]
        weights = self.scale * counts / np.maximum(np.bincount(segments, counts), 1)[segments]
        ranks = np.arange(members.nnz) - members.indptr[segments]
        return sparse.filter_entries(
            csr_array((weights.astype(np.float32), titles, members.indptr), shape=members.shape),
            (counts > 0) & (ranks < MAX_TRAINED_TITLES_PER_SEGMENT),
        )

    @cached_property
    def _unboosted_bounds(self) -> csr_array:
        return self._compute_bounds(None)

    def _compute_bounds(self, max_multipliers: np.ndarray | None) -> csr_array:
        """Return weights whose product with the shares reaches the threshold for every promoted title.

        If a sum of m terms reaches it, so does m times one of them. No share exceeds 1, so lower weights are dropped.
        """
        # The factor 1.001 covers rounding in float32.
        factors = 1.001 * np.diff(self._new_weights_by_title.indptr)
        if max_multipliers is not None:
            factors = factors * max_multipliers
        weights = self._new_weights
        bounds = sparse.with_values(weights, weights.data * factors[weights.indices])
        return sparse.filter_entries(bounds, bounds.data >= self.threshold)

    def _gather_relevance(self, shares: csr_array, candidates: csr_array) -> np.ndarray:
        """Return the exact relevance for each entry of `candidates`, in float32."""
        weights = self._new_weights_by_title[candidates.indices]
        entries = sparse.expand_indptr(weights.indptr)
        rows = sparse.expand_indptr(candidates.indptr)[entries]
        offsets = sparse.find_entry_offsets(shares, rows, weights.indices)
        terms = np.where(offsets >= 0, shares.data[offsets], 0).astype(np.float64) * weights.data
        return np.bincount(entries, terms, candidates.nnz).astype(np.float32)


def _normalize_rows(ratings: csr_array) -> csr_array:
    rows = sparse.expand_indptr(ratings.indptr)
    shares = ratings.data / np.bincount(rows, ratings.data)[rows]
    return create_csr(shares, ratings.indices, ratings.indptr, ratings.shape)
