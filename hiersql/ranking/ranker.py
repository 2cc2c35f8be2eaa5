"""The ranker: applies the popularity penalty, exclusions and constraints to any representation of scores."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from scipy.sparse import csr_array

from hiersql.data.dataset import Data, LeaveOneOutBatch
from hiersql.data.key_index import get_indices
from hiersql.kernels.top_n import ExclusionMask, ScoreMultipliers, TopNResult
from hiersql.ranking.constraints import RankingConstraints
from hiersql.ranking.reranking import Reranker, TierScores
from hiersql.ranking.scores import Scores, make_exclusion_mask
from hiersql.ranking.small_batches import make_single_exclusion_mask
from hiersql.ranking.user_rules import RuleAdjustedScores


class Ranker:
    """Ranks for several values of beta at once, since they share the scores."""

    def __init__(
        self,
        popularity: np.ndarray,
        betas: Sequence[float],
        recommend_seen: bool,
        constraints: RankingConstraints | None = None,
    ) -> None:
        self._popularity = popularity
        self.betas = betas
        self.recommend_seen = recommend_seen
        self.constraints = constraints or RankingConstraints()
        boosts = (
            np.ones(len(popularity)) if self.constraints.multipliers is None else self.constraints.multipliers
        )
        boosts = np.where(boosts > 0, boosts, np.nan)
        # A title without training ratings gets no penalty.
        penalties = np.where(popularity > 0, popularity, 1.0) ** np.array(betas, float)[:, None]
        self.multipliers = ScoreMultipliers(boosts / penalties, 1 / boosts)
        # A ranker in memory serves many requests, so it keeps those that are derived from it.
        self._rankers_by_betas: dict[tuple[float, ...], Ranker] = {}
        self._unconstrained_rankers: dict[bool, tuple[np.ndarray | None, Ranker]] = {}

    def with_betas(self, betas: Sequence[float]) -> Ranker:
        if (key := tuple(betas)) == tuple(self.betas):
            return self
        if key not in self._rankers_by_betas:
            self._rankers_by_betas[key] = Ranker(
                self._popularity, betas, self.recommend_seen, self.constraints
            )
        return self._rankers_by_betas[key]

    def without_constraints(self, is_available: np.ndarray | None = None) -> Ranker:
        """Return the ranker that excludes only the titles that are False in `is_available`."""
        entry = self._unconstrained_rankers.get(is_available is None)
        if entry is None or entry[0] is not is_available:
            entry = is_available, self.with_constraints(RankingConstraints().restrict_to(is_available))
            self._unconstrained_rankers[is_available is None] = entry
        return entry[1]

    def with_constraints(self, constraints: RankingConstraints) -> Ranker:
        return Ranker(self._popularity, self.betas, self.recommend_seen, constraints)

    def rank(
        self,
        scores: Scores,
        histories: Data | LeaveOneOutBatch,
        top_n: int,
        prefixes: np.ndarray | None = None,
    ) -> TopNResult:
        """Return arrays of shape (beta_count, history_count, min(top_n, title_count)).

        `prefixes` has the titles that are already in each list, which count towards caps and calibration.
        """
        data = histories.data if isinstance(histories, LeaveOneOutBatch) else histories
        exclusions = self.make_exclusion_mask(histories)
        scores = self._apply_user_rules(scores, data, exclusions)
        top_n = self._limit_length(top_n)
        if self.constraints.needs_reranking:
            tiers = [TierScores(0, scores, self.multipliers)]
            return self._reranker.rerank(tiers, exclusions, data, top_n, prefixes)[0]
        return scores.select_top_n(exclusions, self.multipliers, top_n)

    def rank_tiers(
        self, tiers: Sequence[tuple[int, Scores, float]], data: Data, top_n: int
    ) -> tuple[TopNResult, np.ndarray]:
        """Rank the titles of all (tier, scores, beta) at once. Return the lists and their tiers, by row and rank."""
        exclusions = self.make_exclusion_mask(data)
        tier_scores = [
            TierScores(
                tier, self._apply_user_rules(scores, data, exclusions), self.with_betas([beta]).multipliers
            )
            for tier, scores, beta in tiers
        ]
        result, result_tiers = self._reranker.rerank(tier_scores, exclusions, data, self._limit_length(top_n))
        return TopNResult(result.title_indices[0], result.scores[0]), result_tiers[0]

    @cached_property
    def _reranker(self) -> Reranker:
        return Reranker(self.constraints, self._popularity == 0)

    def _limit_length(self, top_n: int) -> int:
        return max(1, min(top_n, len(self._popularity)))

    def _apply_user_rules(self, scores: Scores, data: Data, exclusions: ExclusionMask) -> Scores:
        if (multipliers := self.constraints.user_multipliers) is None:
            return scores
        user_indices = get_indices(multipliers.user_keys, data.user_keys)
        return RuleAdjustedScores(scores, multipliers, user_indices[exclusions.row_indices])

    def make_exclusion_mask(self, histories: Data | LeaveOneOutBatch) -> ExclusionMask:
        data = histories.data if isinstance(histories, LeaveOneOutBatch) else histories
        if len(data) == 1 and histories is data:
            return make_single_exclusion_mask(None if self.recommend_seen else data.seen, data.excluded)
        excluded = csr_array(data.ratings.shape, dtype=np.float32) if self.recommend_seen else data.seen
        excluded = excluded if data.excluded is None else excluded + data.excluded
        if isinstance(histories, LeaveOneOutBatch):
            return make_exclusion_mask(excluded, histories.row_indices, histories.held_out_titles)
        return make_exclusion_mask(excluded)
