"""Held-out interactions of an ensemble's training data, and NDCG on them.

Models cannot import DuckDB, so this is the array counterpart of the SQL macro `score_lists`.
tests/models/ensembles/test_splits.py checks that they agree.
"""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from hiersql.data.dataset import Data
from hiersql.models.base import TrainedModel
from hiersql.models.baselines.popular import PopularityScorer
from hiersql.models.ensembles.padded_lists import append_distinct_titles, find_title_offsets
from hiersql.ranking.constraints import RankingConstraints
from hiersql.ranking.ranker import Ranker


class ValidationSet(NamedTuple):
    """Histories at a request and, row for row, the titles that are relevant after it."""

    histories: Data
    ground_truth: csr_array
    user_counts: np.ndarray  # by title, in the training data; the order of the popularity fallback
    recommend_seen: bool

    def get_rows_with_labels(self) -> np.ndarray:
        return np.flatnonzero(np.diff(self.ground_truth.indptr))

    def take_rows(self, rows: np.ndarray) -> ValidationSet:
        return self._replace(histories=self.histories.take_rows(rows), ground_truth=self.ground_truth[rows])

    def find_hits(self, title_indices: np.ndarray) -> np.ndarray:
        """Return a mask of the relevant elements of `title_indices`, which has a row per user."""
        return find_title_offsets(self.ground_truth, title_indices) >= 0

    def compute_ndcg(self, title_indices: np.ndarray, top_n: int) -> np.ndarray:
        """Return NDCG@top_n for each row of the ranked `title_indices`, filled with popular titles as in serving."""
        hits = self.find_hits(self._fill_with_popular(title_indices[:, :top_n], top_n))
        return (hits * _compute_discounts(hits.shape[1])).sum(axis=1) / self.compute_ideal_dcg(top_n)

    def compute_ideal_dcg(self, top_n: int) -> np.ndarray:
        relevant_counts = np.clip(np.diff(self.ground_truth.indptr), 1, top_n)
        return np.cumsum(_compute_discounts(top_n))[relevant_counts - 1]

    def compute_model_ndcg(self, trained: TrainedModel, top_n: int) -> np.ndarray:
        return self.compute_ndcg(trained.rank_titles(self.histories, top_n).title_indices, top_n)

    def _fill_with_popular(self, title_indices: np.ndarray, top_n: int) -> np.ndarray:
        if title_indices.shape[1] == top_n and (title_indices >= 0).all():
            return title_indices
        title_count = len(self.user_counts)
        constraints = RankingConstraints().restrict_to(self.histories.is_available)
        # A score of 0 would exclude a title without ratings.
        scores = PopularityScorer(self.user_counts + 1).scores(self.histories)
        popular = Ranker(np.ones(title_count), [0], self.recommend_seen, constraints).rank(
            scores, self.histories, top_n
        )
        return append_distinct_titles(title_indices, popular.title_indices[0], title_count, top_n)[0]


def _compute_discounts(top_n: int) -> np.ndarray:
    return 1 / np.log2(np.arange(top_n) + 2)
