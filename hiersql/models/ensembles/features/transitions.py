"""Sequential features: title-to-title transition probabilities from a user's most recent titles."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.sparse import csr_array

from hiersql.data.dataset import Data
from hiersql.kernels import sparse
from hiersql.models.ensembles.features.base import (
    FeatureExtractor,
    Features,
    compute_decay_weights,
    divide_or_zero,
    scale_rows_by_max,
)
from hiersql.models.markov.counts import ADJACENT, TransitionCounts, count_transitions
from hiersql.models.markov.histories import EventSequences, build_histories
from hiersql.models.sequential.sequences import find_basket_starts
from hiersql.ranking.scores import SparseProductScores

_CONTEXT_SIZE = 10
_MAX_NEIGHBORS = 100
_SHRINKAGE = 2.0
_MIN_HISTORY_WEIGHT = 0.02
# In events before the user's last event, not in periods.
_HALF_LIVES = {"recent": 4, "last": 0.7, "earlier": 20}


@dataclass(frozen=True)
class TransitionFeatures(FeatureExtractor):
    """Its candidates are the successors of the user's recent titles."""

    name = "transitions"

    transition_probabilities: csr_array  # from the row's title to the column's

    @staticmethod
    def fit(transitions: TransitionCounts) -> TransitionFeatures:
        totals = np.repeat(transitions.totals[:, ADJACENT], np.diff(transitions.indptr))
        probabilities = transitions.to_matrix(transitions.counts[:, ADJACENT] / (totals + _SHRINKAGE))
        return TransitionFeatures(sparse.filter_entries(probabilities, probabilities.data > 0))

    @cached_property
    def _column_sums(self) -> np.ndarray:
        return self.transition_probabilities.sum(axis=0)

    def scores(self, data: Data) -> SparseProductScores:
        return self._compute_scores(count_later_events(data), _HALF_LIVES["recent"])

    def compute_features(self, data: Data, title_indices: np.ndarray) -> Features:
        column_sums = self._column_sums[title_indices]
        later_event_counts = count_later_events(data)
        features: Features = {}
        for name, half_life in _HALF_LIVES.items():
            scores = self._compute_scores(later_event_counts, half_life).gather_scores(title_indices)
            features |= {
                f"follows_{name}": scale_rows_by_max(scores),
                f"follows_{name}_plain": scores,
                f"follows_{name}_share": divide_or_zero(scores, column_sums),
            }
        return features

    def _compute_scores(self, later_event_counts: csr_array, half_life: float) -> SparseProductScores:
        histories = weight_recent_entries(later_event_counts, half_life)
        return SparseProductScores(histories, self.transition_probabilities)


def weight_recent_entries(later_event_counts: csr_array, half_life: float) -> csr_array:
    """Return weights that decay with `later_event_counts`, without those below `_MIN_HISTORY_WEIGHT`."""
    weights = compute_decay_weights(later_event_counts.data, half_life)
    histories = sparse.with_values(later_event_counts, weights.astype(np.float32))
    return sparse.filter_entries(histories, weights > _MIN_HISTORY_WEIGHT)


def count_title_transitions(data: Data, seed: int) -> TransitionCounts:
    """Return the counts that `markov` is built on."""
    events = EventSequences.from_dataset(data, True).shuffle_baskets(np.random.default_rng(seed))
    neighbor_count = min(_MAX_NEIGHBORS, len(data.title_keys))
    return count_transitions(build_histories(events), data.user_counts, _CONTEXT_SIZE, neighbor_count)


def _find_next_basket_starts(data: Data) -> np.ndarray:
    """Return, per event, the offset of the first event after its basket. Events within a basket are unordered."""
    _, is_basket_start = find_basket_starts(data)
    return np.append(np.flatnonzero(is_basket_start), len(is_basket_start))[np.cumsum(is_basket_start)]


def count_later_events(data: Data) -> csr_array:
    """Return, per entry, the number of the user's events after the entry's last basket."""
    indptr = data.events.starts
    counts_by_event = indptr[sparse.expand_indptr(indptr) + 1] - _find_next_basket_starts(data)
    counts_by_entry = np.full(data.ratings.nnz, np.iinfo(np.int64).max)
    np.minimum.at(counts_by_entry, data.event_entries, counts_by_event)
    return sparse.with_values(data.ratings, counts_by_entry)
