"""The base class of the ensembles' scorers: their reference time and their live member."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from hiersql.data.dataset import Data, LeaveOneOutBatch
from hiersql.models.base import Fitted, TrainedModel, get_sql_export
from hiersql.models.ensembles.member_scores import MemberScores, compute_member_scores

# The scorer types that SQL computes exactly from any history, and that personalise from a few items.
_LIVE_SCORER_TYPES = ("weights", "user_knn", "markov")


@dataclass(frozen=True, kw_only=True)
class EnsembleScorer(Fitted):
    """A user's scores depend only on the scorer and on that user's history and attributes.

    Ages are measured from `training_end` or, if it is later, from the user's own latest event.
    """

    training_end: int | None  # None if the training data has no times
    live_member_index: int | None
    # An empty history gets what is popular now, which the fallback does not know. False if trained in format 1.
    scores_unknown_users: bool = True

    @abstractmethod
    def get_members(self) -> list[TrainedModel]: ...

    def get_live_member(self) -> TrainedModel | None:
        """Return the best member by validation NDCG that SQL can score from any history, or None."""
        if self.live_member_index is None:
            return None
        return _resolve_live_model(self.get_members()[self.live_member_index])

    def apply_reference_time(self, data: Data) -> Data:
        return data if self.training_end is None else data.with_reference_time(self.training_end)

    def score_member_leave_one_out(self, member_index: int, batch: LeaveOneOutBatch) -> MemberScores:
        data = self.apply_reference_time(batch.data)
        histories = batch if data is batch.data else replace(batch, data=data)
        return compute_member_scores(self.get_members()[member_index], histories)


def get_training_end(data: Data) -> int | None:
    return data.now if data.has_times else None


def find_live_member_index(
    members: Sequence[TrainedModel], mean_ndcgs: np.ndarray | None = None
) -> int | None:
    """Return the index of the live member with the highest of `mean_ndcgs`. The lower index wins a tie."""
    indices = [index for index, member in enumerate(members) if _resolve_live_model(member) is not None]
    return max(indices, key=lambda index: 0 if mean_ndcgs is None else mean_ndcgs[index], default=None)


def _resolve_live_model(member: TrainedModel) -> TrainedModel | None:
    if isinstance(member.scorer, EnsembleScorer):
        return member.scorer.get_live_member()
    return member if get_sql_export(member.scorer).scorer_type in _LIVE_SCORER_TYPES else None
