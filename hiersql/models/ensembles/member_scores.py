"""The scores of an ensemble's member."""

from dataclasses import dataclass

import numpy as np

from hiersql.data.dataset import Data, LeaveOneOutBatch
from hiersql.kernels.top_n import ExclusionMask, ScoreMultipliers, TopNResult
from hiersql.models.base import TrainedModel
from hiersql.ranking.ranker import Ranker
from hiersql.ranking.scores import Scores


@dataclass(frozen=True)
class MemberScores(Scores):
    """Scores with the member's popularity penalty applied. The ensemble's penalty multiplies it."""

    raw_scores: Scores
    penalty_multipliers: np.ndarray  # (title_count,), for positive scores

    def to_dense(self, start: int, stop: int) -> np.ndarray:
        block = self.raw_scores.to_dense(start, stop)
        return np.where(block > 0, block * self.penalty_multipliers, block)

    def select_top_n(self, excluded: ExclusionMask, multipliers: ScoreMultipliers, top_n: int) -> TopNResult:
        combined = multipliers._replace(positive=multipliers.positive * self.penalty_multipliers)
        return self.raw_scores.select_top_n(excluded, combined, top_n)


def compute_member_scores(member: TrainedModel, histories: Data | LeaveOneOutBatch) -> MemberScores:
    if isinstance(histories, LeaveOneOutBatch):
        raw_scores = member.scorer.score_leave_one_out(histories)
    else:
        raw_scores = member.scorer.scores(histories)
    ranker = Ranker(member.popularity, [member.model.beta], True)
    return MemberScores(raw_scores, ranker.multipliers.positive[0])


def take_mask_rows(excluded: ExclusionMask, rows: np.ndarray) -> ExclusionMask:
    """Return the mask of `rows`, so that a member can rank only those."""
    return excluded._replace(
        row_indices=excluded.row_indices[rows], held_out_indices=excluded.held_out_indices[rows]
    )
