"""Item-based and user-based co-occurrence features.

A neighbourhood model sums the similarities between a history and a candidate into one score. These features also
give the reranker their maximum, their count, and their sums under other weights.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from scipy.sparse import csr_array

from hiersql.data.dataset import Data
from hiersql.data.key_index import get_indices
from hiersql.kernels import sparse
from hiersql.kernels.sparse import CSRView, to_csr_view
from hiersql.models.base import USER_KEYS, USER_ROWS
from hiersql.models.ensembles.features.base import (
    FeatureExtractor,
    Features,
    compute_decay_weights,
    compute_entry_ages,
    divide_or_zero,
    scale_rows_by_max,
    sum_rows,
)
from hiersql.models.ensembles.features.cooccurrence_kernels import (
    TITLE_AGGREGATES,
    USER_AGGREGATES,
    aggregate_title_similarities,
    aggregate_user_similarities,
)
from hiersql.models.neighborhood.similarity import CosineNorms, compute_row_norms, compute_top_k_product
from hiersql.ranking.scores import SparseProductScores
from hiersql.utils import parallel

# The user-based features, which take most of the time and can be skipped on their own.
SIMILAR_USERS_GROUP = "similar_users"
SIMILAR_USERS_PREFIX = "near_users_"
# These three bound the cost per title and per user, however popular or active.
_NEIGHBOR_COUNT = 60
_MAX_TITLES_PER_USER = 150
_MAX_USERS_PER_TITLE = 400
_SHRINKAGE = 3.0
_RECENCY_HALF_LIFE = 0.7


@dataclass(frozen=True)
class CooccurrenceFeatures(FeatureExtractor):
    """Its candidates are the neighbours of the user's recent titles."""

    name = "cooccurrence"

    title_similarities: csr_array  # (title_count, title_count)
    title_user_counts: np.ndarray
    recency_weights: csr_array = field(metadata=USER_ROWS)  # (user_count, title_count)
    history_lengths: np.ndarray = field(metadata=USER_ROWS)
    user_keys: np.ndarray = field(metadata=USER_KEYS)
    period_microseconds: int | None

    @staticmethod
    def fit(data: Data, period_microseconds: int | None) -> CooccurrenceFeatures:
        title_count = len(data.title_keys)
        recency_weights = _compute_recency_weights(data, period_microseconds)
        has_other_users = data.user_counts[recency_weights.indices] > 1
        recent_titles = truncate_rows(
            sparse.filter_entries(recency_weights, has_other_users), _MAX_TITLES_PER_USER
        )
        # A co-occurrence in a long history is weaker evidence of similarity.
        weights = np.diff(recent_titles.indptr)[sparse.expand_indptr(recent_titles.indptr)] ** -0.25
        by_user = sparse.with_values(recent_titles, weights / weights.mean() if len(weights) else weights)
        by_title = by_user.T.tocsr()
        norms = compute_row_norms(by_title)
        neighbors = compute_top_k_product(
            by_title, by_user, _NEIGHBOR_COUNT, np.arange(title_count), CosineNorms(norms, norms, _SHRINKAGE)
        )
        recent_users = truncate_rows(recency_weights.T.tocsr(), _MAX_USERS_PER_TITLE)
        return CooccurrenceFeatures(
            title_similarities=neighbors.to_csr(title_count),
            title_user_counts=data.user_counts,
            recency_weights=recent_users.T.tocsr(),
            history_lengths=data.history_lengths,
            user_keys=data.user_keys,
            period_microseconds=period_microseconds,
        )

    def without_users(self) -> CooccurrenceFeatures:
        """Return the extractor without training users, and so without the user-based features."""
        return replace(
            self,
            recency_weights=self.recency_weights[:0],
            history_lengths=self.history_lengths[:0],
            user_keys=self.user_keys[:0],
        )

    @cached_property
    def _similarity_sums(self) -> np.ndarray:
        return sum_rows(self.title_similarities)

    @cached_property
    def recent_users_by_title(self) -> csr_array:
        # `recency_weights` is stored by user, so that `erase` can clear a user's row.
        return self.recency_weights.T.tocsr()

    def scores(self, data: Data) -> SparseProductScores:
        histories = _compute_recency_weights(data, self.period_microseconds)
        return SparseProductScores(histories, self.title_similarities)

    def compute_features(self, data: Data, title_indices: np.ndarray) -> Features:
        histories = to_csr_view(_compute_recency_weights(data, self.period_microseconds))
        aggregates = self._aggregate_titles(histories, title_indices)
        if has_users := bool(len(self.user_keys)):
            aggregates |= self._aggregate_users(histories, data.user_keys, title_indices)
        features = {
            name: scale_rows_by_max(values)
            for name, values in aggregates.items()
            if self.period_microseconds or "lately" not in name
        }
        for name in ("sum", "count", "strongest", "back"):
            features[f"near_titles_{name}_plain"] = aggregates[f"near_titles_{name}"]
        if has_users:
            features["near_users_strongest_plain"] = aggregates["near_users_strongest"]
            recent_user_counts = np.diff(self.recent_users_by_title.indptr)[title_indices]
            for name in ("walk", "squares", "count"):
                means = divide_or_zero(aggregates[f"near_users_{name}"], recent_user_counts + 2)
                features[f"near_users_{name}_mean"] = scale_rows_by_max(means)
            features["near_users_share"] = divide_or_zero(aggregates["near_users_count"], recent_user_counts)
        log_popularity = np.log1p(self.title_user_counts.astype(float))
        history_popularity = sparse.with_values(data.ratings, log_popularity[data.ratings.indices])
        mean_popularity = divide_or_zero(sum_rows(history_popularity), data.history_lengths)
        features["above_usual_popularity"] = log_popularity[title_indices] - mean_popularity[:, None]
        return features

    def _aggregate_titles(self, histories: CSRView, title_indices: np.ndarray) -> Features:
        inputs = (histories, to_csr_view(self.title_similarities), self._similarity_sums, title_indices)
        out = np.zeros((len(TITLE_AGGREGATES), *title_indices.shape), np.float32)
        parallel.parallel_for(
            lambda start, stop: aggregate_title_similarities(*inputs, start, stop, out), len(title_indices)
        )
        return {f"near_titles_{name}": values for name, values in zip(TITLE_AGGREGATES, out, strict=True)}

    def _aggregate_users(
        self, histories: CSRView, user_keys: np.ndarray, title_indices: np.ndarray
    ) -> Features:
        inputs = (
            histories,
            to_csr_view(self.recent_users_by_title),
            self.title_user_counts.astype(float),
            np.maximum(self.history_lengths, 1, dtype=np.float32) ** np.float32(-0.5),
            get_indices(self.user_keys, user_keys),
            title_indices,
        )
        out = np.zeros((len(USER_AGGREGATES), *title_indices.shape), np.float32)
        parallel.parallel_for(
            lambda start, stop: aggregate_user_similarities(*inputs, start, stop, out), len(title_indices)
        )
        return {
            SIMILAR_USERS_PREFIX + name: values for name, values in zip(USER_AGGREGATES, out, strict=True)
        }


def _compute_recency_weights(data: Data, period_microseconds: int | None) -> csr_array:
    """Return a weight per entry that decays with the age of its last event, or 1 without timestamps."""
    if period_microseconds is None:
        weights = np.ones(data.ratings.nnz)
    else:
        _, last_ages = compute_entry_ages(data, period_microseconds)
        weights = compute_decay_weights(last_ages, _RECENCY_HALF_LIFE)
    return sparse.with_values(data.ratings, weights.astype(np.float32))


def truncate_rows(matrix: csr_array, max_length: int) -> csr_array:
    """Return the `max_length` largest entries of each row. A multiplicative hash of the column breaks ties."""
    # Positive floats are ordered like their bit patterns.
    sort_keys = matrix.data.view(np.uint32).astype(np.uint64) << np.uint64(32)
    sort_keys |= ~(sparse.to_unsigned(matrix.indices) * np.uint32(2654435761))
    mask = np.ones(matrix.nnz, bool)
    for row in np.flatnonzero(np.diff(matrix.indptr) > max_length):
        entries = slice(matrix.indptr[row], matrix.indptr[row + 1])
        mask[entries] = sort_keys[entries] >= np.partition(sort_keys[entries], -max_length)[-max_length]
    return sparse.filter_entries(matrix, mask)
