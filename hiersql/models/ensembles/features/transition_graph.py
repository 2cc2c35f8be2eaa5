"""Features from the whole transition graph, which relate two titles even if nobody went from one to the other."""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array, diags_array, eye_array, hstack, vstack
from scipy.sparse.linalg import cg

from hiersql.data.dataset import Data
from hiersql.kernels import sparse
from hiersql.kernels.sparse_dense import apply_matrices
from hiersql.models.ensembles.features.base import (
    FeatureExtractor,
    Features,
    compute_candidate_scores,
    compute_decay_weights,
    divide_or_zero,
    normalize_rows,
    sum_rows,
)
from hiersql.models.ensembles.features.transitions import count_later_events
from hiersql.models.markov.counts import FORWARD, TransitionCounts
from hiersql.utils import parallel

# In events before the user's last event.
_HALF_LIVES = {"last": 0.2, "recent": 1.6, "earlier": 15}
_MAX_DIMENSIONS = 192
_MIN_DIMENSIONS = 32
_MAX_EMBEDDING_ELEMENTS = 3_000_000
# Each embedding takes this many more diffusion steps than the previous one.
_STEP_COUNT = 3
_EMBEDDING_COUNT = 2
# The weights of a step that stays at a title, and of one through a segment, relative to a transition.
_SELF_WEIGHT = 0.3
_SEGMENT_WEIGHT = 0.5
# Pseudo-counts of a title's degree and of a segment's size.
_DEGREE_SMOOTHING = 3
_SIZE_SMOOTHING = 5
_POSITION_PENALTY = 2.0
_MAX_SOLVER_ITERATIONS = 50


@dataclass(frozen=True)
class TransitionGraphFeatures(FeatureExtractor):
    """Compares a candidate with the user's latest titles by embedding and by position.

    An embedding is a random projection of a diffusion along transitions and segments (FastRP; Chen and others, 2019).
    Positions order the titles as users go through them, as with the seasons of a series (HodgeRank; Jiang and
    others, 2011).
    """

    name = "transition_graph"

    embeddings: list[np.ndarray]  # (title_count, dimension_count), with unit rows
    positions: np.ndarray

    @staticmethod
    def fit(
        transitions: TransitionCounts, title_segment_matrices: list[csr_array], seed: int
    ) -> TransitionGraphFeatures:
        forward_counts = transitions.to_matrix(transitions.counts[:, FORWARD].copy())
        adjacency = (forward_counts + forward_counts.T).tocsr()
        return TransitionGraphFeatures(
            _compute_embeddings(adjacency, title_segment_matrices, seed),
            _compute_positions(forward_counts, adjacency),
        )

    def compute_features(self, data: Data, title_indices: np.ndarray) -> Features:
        later_event_counts = count_later_events(data)
        positions = self.positions[title_indices]
        features: Features = {"position": positions}
        for name, half_life in _HALF_LIVES.items():
            weights = compute_decay_weights(later_event_counts.data, half_life).astype(np.float32)
            histories = sparse.with_values(later_event_counts, weights)
            mean_positions = divide_or_zero(histories @ self.positions, sum_rows(histories))
            features[f"position_gap_{name}"] = positions - mean_positions[:, None]
            for index, title_vectors in enumerate(self.embeddings):
                user_vectors = normalize_rows(histories @ title_vectors)
                features[f"embedding_{index}_{name}"] = compute_candidate_scores(
                    user_vectors, title_vectors, title_indices
                )
        return features


def _compute_embeddings(
    adjacency: csr_array, title_segment_matrices: list[csr_array], seed: int
) -> list[np.ndarray]:
    title_count = adjacency.shape[0]
    identity = eye_array(title_count, dtype=np.float32, format="csr")
    degree_scales = diags_array((sum_rows(adjacency) + _DEGREE_SMOOTHING) ** -0.5)
    title_steps = degree_scales @ adjacency @ degree_scales + _SELF_WEIGHT * identity
    level_weight = _SEGMENT_WEIGHT / max(len(title_segment_matrices), 1)
    segment_steps = [
        matrix @ diags_array(level_weight / (matrix.sum(axis=0) + _SIZE_SMOOTHING))
        for matrix in title_segment_matrices
    ]
    # A step has two factors, since the title-by-title matrix of a large segment would be dense.
    step = [
        vstack([identity, *(matrix.T for matrix in title_segment_matrices)], "csr", np.float32),
        hstack([title_steps, *segment_steps], "csr", np.float32),
    ]
    dimension_count = np.clip(_MAX_EMBEDDING_ELEMENTS // title_count, _MIN_DIMENSIONS, _MAX_DIMENSIONS)
    vectors = np.random.default_rng(seed).standard_normal((title_count, dimension_count), np.float32)
    embeddings = []
    for _ in range(_EMBEDDING_COUNT):
        vectors = apply_matrices(step * _STEP_COUNT, vectors)
        embeddings.append(normalize_rows(vectors))
    return embeddings


def _compute_positions(forward_counts: csr_array, adjacency: csr_array) -> np.ndarray:
    """Return the p that minimises Σ forward_counts[a, b] · (p[b] - p[a] - 1)² + `_POSITION_PENALTY` · |p|²."""
    diagonal = sum_rows(adjacency) + _POSITION_PENALTY
    net_inflows = sum_rows(adjacency) - 2 * sum_rows(forward_counts)
    with parallel.limit_blas_to_one_thread():
        positions, _ = cg(
            diags_array(diagonal) - adjacency,
            net_inflows,
            maxiter=_MAX_SOLVER_ITERATIONS,
            M=diags_array(1 / diagonal),
        )
    return positions.astype(np.float32)
