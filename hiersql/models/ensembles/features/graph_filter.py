"""A low-pass filter on the degree-normalised user-title graph, like that of GF-CF (Shen and others, 2021).

Its hundreds of factors resolve small communities, such as the venues of one town. The reranker combines it with the
members' random walks, which are the first-order term of a polynomial filter. Higher orders added nothing to that.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from hiersql.data.dataset import Data
from hiersql.models.ensembles.features.base import (
    FeatureExtractor,
    Features,
    compute_candidate_scores,
    divide_or_zero,
    scale_rows_by_max,
)
from hiersql.models.ensembles.features.low_rank import normalize_histories
from hiersql.models.ensembles.features.randomized_svd import estimate_svd

_MAX_FACTORS = 512
_MAX_ELEMENTS = 32_000_000
_MIN_ROWS_PER_FACTOR = 16
# λ, relative to the median squared singular value.
_RIDGE_SCALE = 0.3


@dataclass(frozen=True)
class GraphFilterFeatures(FeatureExtractor):
    """With D the titles' degrees and the normalised ratings ≈ U S Vᵀ, a history z scores z V (S² / (S² + λ)) Vᵀ √D."""

    name = "graph_filter"

    inverse_popularity: np.ndarray  # 1 / √D
    title_factors: np.ndarray  # (title_count, factor_count), in float16 to halve the stored size

    @staticmethod
    def fit(data: Data, max_factors: int, seed: int) -> GraphFilterFeatures:
        shape = data.ratings.shape
        factor_count = min(
            max_factors, _MAX_FACTORS, _MAX_ELEMENTS // max(shape), min(shape) // _MIN_ROWS_PER_FACTOR
        )
        inverse_popularity = ((data.popularity + 3) ** -0.5).astype(np.float32)
        histories = normalize_histories(data, inverse_popularity)
        svd = estimate_svd(histories, max(factor_count, 1), seed, products_per_round=2)
        scales = np.sqrt(svd.eigenvalues + _RIDGE_SCALE * np.median(svd.eigenvalues))
        title_factors = divide_or_zero(svd.scaled_right_vectors, scales)
        return GraphFilterFeatures(inverse_popularity, title_factors.astype(np.float16))

    @cached_property
    def _float32_title_factors(self) -> np.ndarray:
        return self.title_factors.astype(np.float32)

    def compute_features(self, data: Data, title_indices: np.ndarray) -> Features:
        title_vectors = self._float32_title_factors
        user_vectors = normalize_histories(data, self.inverse_popularity) @ title_vectors
        products = compute_candidate_scores(user_vectors, title_vectors, title_indices)
        scores = products / self.inverse_popularity[title_indices]
        norms = np.linalg.norm(user_vectors, axis=1, keepdims=True) * self._title_norms[title_indices]
        return {
            "filter": scale_rows_by_max(scores),
            "filter_plain": scores,
            "filter_normalized": scale_rows_by_max(products),
            "filter_cosine": divide_or_zero(products, norms),
        }

    @cached_property
    def _title_norms(self) -> np.ndarray:
        return np.linalg.norm(self._float32_title_factors, axis=1)
