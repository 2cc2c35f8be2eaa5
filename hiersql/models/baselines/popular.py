"""The popularity baseline."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from pydantic import Field
from scipy.sparse import csr_array

from hiersql.data.dataset import MICROSECONDS_PER_DAY, Data, LeaveOneOutBatch
from hiersql.kernels.sparse import compute_column_totals
from hiersql.models.base import Fitted, Model, SearchSpace
from hiersql.models.sql_export import SqlExport
from hiersql.ranking.scores import GroupScores

# Keeps the start of the window within int64 microseconds.
_MAX_WINDOW_DAYS = 100_000


class Popular(Model):
    """score(u, i) = the number of users with a rating of i."""

    name = "popular"
    family = "popularity"
    uses_rating_values = False

    window: float | None = Field(
        None, gt=0, description="The length of the time window in days. By default all ratings count."
    )

    def fit(self, data: Data, seed: int) -> Fitted:
        _, user_counts = compute_column_totals(self.get_counted_ratings(data))
        return PopularityScorer(user_counts)

    def get_search_space(self, data: Data) -> SearchSpace:
        return {}

    def get_counted_ratings(self, data: Data) -> csr_array:
        """Return the ratings of the last `window` days, or all ratings if `window` is None."""
        if self.window is None:
            return data.ratings
        window_microseconds = int(min(self.window, _MAX_WINDOW_DAYS) * MICROSECONDS_PER_DAY)
        return data.load_ratings_since(data.now - window_microseconds)


class PopularityExport(SqlExport):
    scorer_type = "counts"
    is_live = True
    relates_titles = False

    def get_shared_scores(self, scorer: PopularityScorer) -> np.ndarray:
        return scorer.user_counts


@dataclass(frozen=True)
class PopularityScorer(Fitted):
    sql_export: ClassVar = PopularityExport()
    scores_unknown_users = True

    user_counts: np.ndarray

    def scores(self, data: Data | LeaveOneOutBatch) -> GroupScores:
        shared_scores = csr_array(self.user_counts[None, :].astype(np.float32))
        return GroupScores(shared_scores, np.zeros(len(data), np.int32))

    def score_leave_one_out(self, batch: LeaveOneOutBatch) -> GroupScores:
        return self.scores(batch)
