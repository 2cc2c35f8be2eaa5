"""Co-occurrence between the titles of one segment, such as the flavours of a drink.

A title's overall neighbours are few, and mostly popular titles of other segments, so they miss these pairs.
"""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array

from hiersql.data.dataset import Data
from hiersql.kernels import sparse
from hiersql.models.ensembles.features.base import (
    FeatureExtractor,
    Features,
    compute_decayed_counts,
    scale_rows_by_max,
)
from hiersql.models.ensembles.features.cooccurrence import truncate_rows
from hiersql.models.neighborhood.similarity import CosineNorms, compute_row_norms, compute_top_k_product
from hiersql.ranking.scores import SparseProductScores

# These two bound the cost per title and per user.
_NEIGHBOR_COUNT = 60
_MAX_TITLES_PER_USER_AND_SEGMENT = 50
_SHRINKAGE = 3.0
_HALF_LIVES = {"long": 6, "short": 1}


@dataclass(frozen=True)
class SiblingFeatures(FeatureExtractor):
    """Its candidates are the siblings that are most similar to the titles of the history."""

    name = "siblings"

    similarities: csr_array  # (title_count, title_count)
    period_microseconds: int | None

    @staticmethod
    def fit(data: Data, title_segments: csr_array, period_microseconds: int | None) -> SiblingFeatures:
        """A title with several segments counts in its first."""
        title_count, segment_count = title_segments.shape
        has_segment = np.diff(title_segments.indptr) > 0
        segments = np.full(title_count, -1)
        segments[has_segment] = title_segments.indices[title_segments.indptr[:-1][has_segment]]
        ratings = sparse.filter_entries(data.ratings, has_segment[data.ratings.indices])
        rows = sparse.expand_indptr(ratings.indptr).astype(np.int64)
        # A co-occurrence in a long history is weaker evidence of similarity.
        weights = (data.history_lengths.mean() / data.history_lengths[rows]) ** 0.5
        # A group is the titles of one user in one segment.
        group_keys, groups = np.unique(rows * segment_count + segments[ratings.indices], return_inverse=True)
        by_group = csr_array(
            (weights.astype(np.float32), (groups, ratings.indices)), shape=(len(group_keys), title_count)
        )
        by_group = truncate_rows(by_group, _MAX_TITLES_PER_USER_AND_SEGMENT)
        by_title = by_group.T.tocsr()
        norms = compute_row_norms(by_title)
        neighbors = compute_top_k_product(
            by_title, by_group, _NEIGHBOR_COUNT, np.arange(title_count), CosineNorms(norms, norms, _SHRINKAGE)
        )
        return SiblingFeatures(neighbors.to_csr(title_count), period_microseconds)

    def scores(self, data: Data) -> SparseProductScores:
        return self._compute_scores(data, _HALF_LIVES["long"])

    def compute_features(self, data: Data, title_indices: np.ndarray) -> Features:
        features: Features = {}
        for name, half_life in _HALF_LIVES.items():
            scores = self._compute_scores(data, half_life).gather_scores(title_indices)
            features |= {f"siblings_{name}": scale_rows_by_max(scores), f"siblings_{name}_plain": scores}
        return features

    def _compute_scores(self, data: Data, half_life: float) -> SparseProductScores:
        counts = compute_decayed_counts(data, self.period_microseconds, half_life)
        return SparseProductScores(sparse.with_values(counts, np.log1p(counts.data)), self.similarities)
