"""Low-rank features: the overall and recent ratings of users with similar latent factors."""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array

from hiersql.data.dataset import Data
from hiersql.kernels import sparse
from hiersql.kernels.sparse_dense import apply_matrices
from hiersql.models.ensembles.features.base import (
    FeatureExtractor,
    Features,
    compute_candidate_scores,
    compute_decay_weights,
    compute_entry_ages,
    divide_or_zero,
    scale_rows_by_max,
)
from hiersql.models.ensembles.features.randomized_svd import estimate_svd
from hiersql.models.neighborhood.similarity import compute_row_norms
from hiersql.ranking.scores import DotProductScores

_MAX_FACTORS = 64
# λ is the squared singular value at this share of the descending spectrum, whose component is thus halved.
_RIDGE_SPECTRUM_SHARE = 0.3
_HALF_LIVES = {"lately": 1, "now": 0.25}


@dataclass(frozen=True)
class LowRankFeatures(FeatureExtractor):
    """A low-rank ridge regression from a user's full history to the time-decayed ratings.

    With the normalised ratings ≈ U S Vᵀ and the decayed ratings Y, a history z scores z V (S / (S² + λ)) Uᵀ Y.
    Its candidates are the top titles under the first of `_HALF_LIVES`.
    """

    name = "low_rank"

    inverse_popularity: np.ndarray
    projection: np.ndarray  # (title_count, factor_count)
    title_factors: dict[str, np.ndarray]  # (title_count, factor_count) by half-life
    title_totals: dict[str, np.ndarray]  # the column sums of Y by half-life

    @staticmethod
    def fit(data: Data, period_microseconds: int | None, seed: int) -> LowRankFeatures:
        inverse_popularity = ((data.popularity + 3) ** -0.25).astype(np.float32)
        max_rank = min(len(data), int(np.count_nonzero(data.popularity)))
        factor_count = int(np.clip(max_rank // 4, 1, _MAX_FACTORS))
        svd = estimate_svd(normalize_histories(data, inverse_popularity), factor_count, seed)
        ridge = svd.eigenvalues[int(_RIDGE_SPECTRUM_SHARE * factor_count)]
        targets = _compute_regression_targets(data, period_microseconds)
        return LowRankFeatures(
            inverse_popularity=inverse_popularity,
            projection=divide_or_zero(svd.scaled_right_vectors, svd.eigenvalues + ridge),
            title_factors={
                name: apply_matrices([target.T.tocsr()], svd.left_vectors) for name, target in targets.items()
            },
            title_totals={name: target.sum(axis=0) for name, target in targets.items()},
        )

    def scores(self, data: Data) -> DotProductScores:
        user_vectors = normalize_histories(data, self.inverse_popularity) @ self.projection
        return DotProductScores(user_vectors, next(iter(self.title_factors.values())))

    def compute_features(self, data: Data, title_indices: np.ndarray) -> Features:
        user_vectors = self.scores(data).user_vectors
        features: Features = {}
        for name, title_vectors in self.title_factors.items():
            scores = compute_candidate_scores(user_vectors, title_vectors, title_indices)
            lift = scores / (self.title_totals[name][title_indices] + 2)
            features |= {
                f"taste_{name}": scale_rows_by_max(scores),
                f"taste_{name}_plain": scores,
                f"taste_{name}_lift": divide_or_zero(lift, np.abs(lift).mean(axis=1, keepdims=True)),
            }
        return features


def _compute_regression_targets(data: Data, period_microseconds: int | None) -> dict[str, csr_array]:
    """Return Y for each of `_HALF_LIVES`, or the undecayed ratings if there are no timestamps."""
    if period_microseconds is None:
        return {"ever": data.ratings}
    _, last_ages = compute_entry_ages(data, period_microseconds)
    targets = {}
    for name, half_life in _HALF_LIVES.items():
        decayed_ratings = data.ratings.data * compute_decay_weights(last_ages, half_life)
        targets[name] = sparse.with_values(data.ratings, decayed_ratings.astype(np.float32))
    return targets


def normalize_histories(data: Data, title_weights: np.ndarray) -> csr_array:
    """Return the ratings with columns scaled by `title_weights`, and then rows scaled to unit L2 norm."""
    weighted = sparse.with_values(data.ratings, data.ratings.data * title_weights[data.ratings.indices])
    norms = compute_row_norms(weighted)[sparse.expand_indptr(weighted.indptr)]
    return sparse.with_values(weighted, divide_or_zero(weighted.data, norms).astype(np.float32))
