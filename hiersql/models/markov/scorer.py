"""The scorer of `markov`. sql/templates/scorers/markov.sql.j2 computes the same scores."""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np
from scipy.sparse import csr_array

from hiersql.data.dataset import Data, LeaveOneOutBatch
from hiersql.models.base import Fitted
from hiersql.models.markov.export import MarkovExport
from hiersql.models.markov.features import compute_repeat_features
from hiersql.models.markov.graph import (
    ACTIVATION_COUNT,
    WALK,
    Edges,
    add_edge_features,
    compute_segment_activations,
    compute_title_activations,
)
from hiersql.models.markov.histories import MAX_HISTORY_LENGTH, EventSequences, Histories, build_histories
from hiersql.models.markov.scores import LogitInputs, LogitModel, MarkovScores
from hiersql.ranking.scores import Dense, Scores


@dataclass(frozen=True)
class MarkovScorer(Fitted):
    """score = exp(prior + evidence) for every title, unless the history is empty.

    The evidence for title i is `walk_weight` · log(1 + Σ activation[WALK, s] · weight[WALK, s, i]) plus the plain sums
    of the other two activations, over the sources s. A title of the history also gets the repeat terms.
    """

    sql_export: ClassVar = MarkovExport()

    priors: np.ndarray
    # The arrays of `Edges`. The sources are the titles and then the segments.
    edge_indptr: np.ndarray
    edge_titles: np.ndarray
    edge_weights: np.ndarray
    memberships: csr_array
    segment_keys: np.ndarray
    segment_shares: np.ndarray
    segment_count: int
    is_ordered: bool
    decay: float
    walk_weight: float
    repeat_weight: float
    repeat_count_weight: float
    repeat_age_weight: float

    def scores(self, data: Data) -> MarkovScores:
        return self._score_histories(self._build_histories(data).take_recent())

    @property
    def materializes_histories(self) -> bool:
        return False

    def score_leave_one_out(self, batch: LeaveOneOutBatch) -> MarkovScores:
        users, rows = np.unique(batch.row_indices, return_inverse=True)
        histories = self._build_histories(batch.data.take_rows(users))
        histories = histories.take_recent(rows, MAX_HISTORY_LENGTH + 1).remove_titles(batch.held_out_titles)
        return self._score_histories(histories.take_recent())

    def compute_title_similarities(self, title_indices: np.ndarray, top_n: int) -> Scores:
        """Return the scores after a history of each title alone, where the evidence is positive."""
        count = len(title_indices)
        histories = Histories(
            np.arange(count + 1),
            title_indices.astype(np.int32),
            np.zeros(count),
            np.ones(count),
            np.ones(count),
        )
        scores = self._score_histories(histories, min_evidence=0.0)
        return Dense(lambda start, stop: scores.to_dense(start, stop)[:, title_indices])

    def compute_features(self, data: Data, title_indices: np.ndarray) -> dict[str, np.ndarray]:
        """Return the terms of the logits of `title_indices`, whose rows are sets. Padding with -1 gives NaN."""
        inputs = self._compute_inputs(self._build_histories(data).take_recent())
        candidates = np.ascontiguousarray(title_indices, np.int32)
        activations = np.arange(ACTIVATION_COUNT)
        columns = np.tile(activations.astype(np.int32), (len(self.edge_indptr) - 1, 1))
        sums = np.zeros((2, *candidates.shape, ACTIVATION_COUNT), np.float32)
        for sources, out in zip((inputs.titles, inputs.segments), sums, strict=True):
            add_edge_features(out, sources, self._edges, candidates, len(self.priors), activations, columns)
        (transitions, last_transitions, title_walk), (shares, lifts, segment_walk) = np.moveaxis(sums, -1, 1)
        log_walk = np.log1p(title_walk + segment_walk)
        features = {
            "prior": self.priors[title_indices],
            "evidence": np.float32(self.walk_weight) * log_walk + sums[..., :WALK].sum(axis=(0, -1)),
            "title_walk": title_walk,
            "transitions": transitions,
            "last_transitions": last_transitions,
            "segment_walk": segment_walk,
            "segment_shares": shares,
            "segment_lifts": lifts,
        }
        return {
            f"markov_{name}": np.where(title_indices < 0, np.nan, values) for name, values in features.items()
        }

    @cached_property
    def _edges(self) -> Edges:
        return Edges(self.edge_indptr, self.edge_titles, self.edge_weights)

    def _build_histories(self, data: Data) -> Histories:
        return build_histories(EventSequences.from_dataset(data, self.is_ordered))

    def _compute_inputs(self, histories: Histories) -> LogitInputs:
        titles = compute_title_activations(histories, self.decay)
        segments = compute_segment_activations(titles, self._float64_memberships, self.segment_shares)
        repeat_weights = np.array(
            [[self.repeat_weight], [self.repeat_count_weight], [self.repeat_age_weight]]
        )
        return LogitInputs(
            titles,
            segments._replace(sources=segments.sources + np.int32(len(self.priors))),
            (repeat_weights * compute_repeat_features(histories)).sum(axis=0),
        )

    @cached_property
    def _float64_memberships(self) -> csr_array:
        """scipy would convert the whole matrix in every product."""
        return self.memberships.astype(np.float64)

    def _score_histories(self, histories: Histories, min_evidence: float = -np.inf) -> MarkovScores:
        model = LogitModel(self._edges, self.priors, self.walk_weight, min_evidence)
        return MarkovScores(model, self._compute_inputs(histories))
