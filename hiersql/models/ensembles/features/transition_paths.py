"""Paths of one and two transitions between a candidate and the user's latest titles, in each direction."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.sparse import csr_array

from hiersql.data.dataset import Data
from hiersql.kernels import sparse
from hiersql.models.ensembles.features.base import FeatureExtractor, Features, sum_rows
from hiersql.models.ensembles.features.transitions import count_later_events, weight_recent_entries
from hiersql.models.markov.counts import BACKWARD, FORWARD, TransitionCounts
from hiersql.models.neighborhood.similarity import compute_top_k_product
from hiersql.ranking.scores import SparseProductScores

# In events before the user's last event.
_HALF_LIVES = {"last": 0.1, "recent": 1.6}
# A path of two steps passes through only this many of the most probable titles.
_MAX_INTERMEDIATE_TITLES = 60
_DEGREE_SMOOTHING = 3


@dataclass(frozen=True)
class TransitionPathFeatures(FeatureExtractor):
    """`markov` sums such terms with fixed weights. Apart, they let the reranker learn their interactions."""

    name = "transition_paths"

    forward_counts: csr_array  # from the row's title to the column's
    backward_counts: np.ndarray  # for each entry of `forward_counts`, the count of the reversed pair

    @staticmethod
    def fit(transitions: TransitionCounts) -> TransitionPathFeatures:
        counts = transitions.counts
        return TransitionPathFeatures(
            transitions.to_matrix(counts[:, FORWARD].copy()), counts[:, BACKWARD].copy()
        )

    @cached_property
    def _step_matrices(self) -> dict[str, tuple[csr_array, csr_array]]:
        """By direction, the weights of a path of one step, and of each step of a longer path."""
        forward = self.forward_counts
        rows = sparse.expand_indptr(forward.indptr)

        def to_matrix(values: np.ndarray) -> csr_array:
            return sparse.with_values(forward, values.astype(np.float32))

        matrices = {}
        for direction, counts in (("forward", forward.data), ("backward", self.backward_counts)):
            probabilities = counts / (sum_rows(to_matrix(counts)) + 1)[rows]
            matrices[direction] = (to_matrix(np.log1p(counts)), to_matrix(probabilities))
        counts = forward.data + self.backward_counts
        degrees = sum_rows(to_matrix(counts)) + _DEGREE_SMOOTHING
        normalized = to_matrix(counts / np.sqrt(degrees[rows] * degrees[forward.indices]))
        return matrices | {"undirected": (normalized, normalized)}

    def compute_features(self, data: Data, title_indices: np.ndarray) -> Features:
        later_event_counts = count_later_events(data)
        title_count = len(data.title_keys)
        features: Features = {}
        for name, half_life in _HALF_LIVES.items():
            weights = weight_recent_entries(later_event_counts, half_life)
            shares = weights.data / sum_rows(weights)[sparse.expand_indptr(weights.indptr)]
            histories = sparse.with_values(weights, shares.astype(np.float32))
            for direction, (direct_weights, steps) in self._step_matrices.items():
                intermediates = compute_top_k_product(
                    histories, steps, _MAX_INTERMEDIATE_TITLES, np.full(len(data), -1)
                ).to_csr(title_count)
                for length, product in enumerate([(histories, direct_weights), (intermediates, steps)], 1):
                    scores = SparseProductScores(*product).gather_scores(title_indices)
                    features[f"path_{length}_{direction}_{name}"] = scores
        return features
