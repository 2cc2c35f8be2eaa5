"""The repeat-purchase baseline: the user's history, ranked by time-decayed frequency."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from pydantic import Field
from scipy.sparse import eye_array

from hiersql.data.dataset import MICROSECONDS_PER_DAY, Data, LeaveOneOutBatch
from hiersql.kernels.sparse import with_values
from hiersql.models.base import Fitted, Model
from hiersql.models.sql_export import SqlExport
from hiersql.ranking.scores import LeaveOneOutProductScores, SparseProductScores


class Repeat(Model):
    """score(u, i) = Σ 0.5 ^ (age / half_life) over each of u's qualified interactions with i.

    Age is measured from `data.now`, or from u's own later interaction.
    """

    name = "repeat"
    uses_rating_values = False
    requires_seen_titles = True

    half_life: float = Field(60.0, gt=0, description="The half-life of an interaction's weight, in days.")
    recommend_seen: bool = Field(True, description="Whether titles in the user's history may be recommended.")

    def fit(self, data: Data, seed: int) -> RepeatScorer:
        _ = data.now  # Raises if times are missing, so that training fails instead of serving.
        return RepeatScorer(self.half_life)


class RepeatExport(SqlExport):
    scorer_type = "repeat"
    is_live = True
    relates_titles = False
    scores_added_titles = True


@dataclass(frozen=True)
class RepeatScorer(Fitted):
    sql_export: ClassVar = RepeatExport()

    half_life: float

    def scores(self, data: Data) -> SparseProductScores:
        weights = 0.5 ** ((data.now - data.events.times) / (self.half_life * MICROSECONDS_PER_DAY))
        sums = np.bincount(data.event_entries, weights, data.ratings.nnz)
        # A score of 0 would remove the title from the candidates, so the weights must not underflow.
        counts = with_values(data.ratings, np.maximum(sums, np.finfo(np.float32).tiny).astype(np.float32))
        return SparseProductScores(counts, eye_array(len(data.title_keys), dtype=np.float32, format="csr"))

    def score_leave_one_out(self, batch: LeaveOneOutBatch) -> LeaveOneOutProductScores:
        return LeaveOneOutProductScores(self.scores(batch.data), batch)
