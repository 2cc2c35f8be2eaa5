"""The scorers of `blend`: the reranked candidates, or the best member alone."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from scipy.sparse import csr_array, vstack

from hiersql.data.dataset import Data, LeaveOneOutBatch
from hiersql.kernels.top_n import ExclusionMask, ScoreMultipliers, TopNResult
from hiersql.models.base import TrainedModel
from hiersql.models.ensembles.candidates import CandidateGenerator, Candidates
from hiersql.models.ensembles.member_scores import compute_member_scores, take_mask_rows
from hiersql.models.ensembles.padded_lists import append_distinct_titles, padded_to_csr
from hiersql.models.ensembles.reranker import Reranker, predict_scores
from hiersql.models.ensembles.scorer import EnsembleScorer, find_live_member_index, get_training_end
from hiersql.ranking.scores import Scores, to_sparse_scores
from hiersql.utils import parallel

# Scales the best member's scores below those of all candidates.
_FALLBACK_SCORE_SCALE = 1e-20
# Bounds the memory for features. Further threads work within the batches.
_MAX_CONCURRENT_BATCHES = 8


@dataclass(frozen=True)
class SingleMemberScorer(EnsembleScorer):
    """The blend's fallback: the scores of its best member."""

    members: list[TrainedModel]  # the best member, and the live member if that is another

    @staticmethod
    def create(members: list[TrainedModel], data: Data) -> SingleMemberScorer:
        return SingleMemberScorer(
            members, training_end=get_training_end(data), live_member_index=find_live_member_index(members)
        )

    def get_members(self) -> list[TrainedModel]:
        return self.members

    def scores(self, data: Data) -> Scores:
        return compute_member_scores(self.members[0], self.apply_reference_time(data))

    def score_leave_one_out(self, batch: LeaveOneOutBatch) -> Scores:
        return self.score_member_leave_one_out(0, batch)


@dataclass(frozen=True)
class BlendScorer(EnsembleScorer):
    combines_models: ClassVar[bool] = True

    candidate_generator: CandidateGenerator
    reranker: Reranker
    best_member_index: int

    def get_members(self) -> list[TrainedModel]:
        return self.candidate_generator.members

    def scores(self, data: Data) -> Scores:
        data = self.apply_reference_time(data)
        generator, title_count = self.candidate_generator, len(data.title_keys)

        def score_batch(start: int, stop: int) -> tuple[csr_array, TopNResult]:
            batch = data.slice_rows(start, stop)
            retrieval = generator.retrieve_candidates(batch)
            candidates = Candidates(retrieval.title_indices, generator.compute_features(batch, retrieval))
            scores = padded_to_csr(
                candidates.title_indices, predict_scores(self.reranker, candidates), title_count
            )
            return scores, retrieval.source_rankings[self.best_member_index]

        if not (ranges := generator.get_batch_ranges(len(data))):
            return to_sparse_scores(csr_array((0, title_count), dtype=np.float32))
        # The first batch runs alone, since it makes the loader read what it has not read yet.
        batches = [score_batch(*ranges.pop(0))]
        if ranges:
            # Whole batches in parallel keep the threads busy during each other's serial steps.
            with parallel.limit_blas_to_one_thread():
                for chunk in parallel.parallel_for(
                    lambda start, stop: [score_batch(*batch_range) for batch_range in ranges[start:stop]],
                    len(ranges),
                    max(1, len(ranges) // _MAX_CONCURRENT_BATCHES),
                ):
                    batches += chunk
        scores, rankings = zip(*batches, strict=True)
        ranking = TopNResult(*map(np.concatenate, zip(*rankings, strict=True)))
        best_member = generator.members[self.best_member_index]
        return RerankedScores(vstack(scores, format="csr"), best_member, ranking, generator, data)


@dataclass(frozen=True)
class RerankedScores(Scores):
    """The candidates' scores. A list with too few eligible candidates is completed by `fallback_member`."""

    candidate_scores: csr_array
    fallback_member: TrainedModel
    fallback_ranking: TopNResult  # what `fallback_member` retrieved as a source of `generator`
    generator: CandidateGenerator
    data: Data

    def to_dense(self, start: int, stop: int) -> np.ndarray:
        reranked = self.candidate_scores[start:stop].toarray().astype(np.float64)
        fallback = compute_member_scores(self.fallback_member, self.data.slice_rows(start, stop))
        return np.where(reranked > 0, reranked, fallback.to_dense(0, stop - start) * _FALLBACK_SCORE_SCALE)

    def select_top_n(self, excluded: ExclusionMask, multipliers: ScoreMultipliers, top_n: int) -> TopNResult:
        result = to_sparse_scores(self.candidate_scores).select_top_n(excluded, multipliers, top_n)
        short_rows = np.flatnonzero((result.title_indices[:, :, -1] < 0).any(axis=0))
        if not len(short_rows):
            return result
        fallback = self._rank_fallback(short_rows, excluded, multipliers, top_n)
        for beta_index, (fallback_titles, fallback_scores) in enumerate(zip(*fallback, strict=True)):
            rows = (beta_index, short_rows)
            titles, columns = append_distinct_titles(
                result.title_indices[rows], fallback_titles, len(multipliers.negative), top_n
            )
            scores = np.hstack([result.scores[rows], fallback_scores * np.float32(_FALLBACK_SCORE_SCALE)])
            result.title_indices[rows] = titles
            result.scores[rows] = np.take_along_axis(scores, columns, axis=1) * (titles >= 0)
        return result

    def _rank_fallback(
        self, rows: np.ndarray, excluded: ExclusionMask, multipliers: ScoreMultipliers, top_n: int
    ) -> TopNResult:
        """Return the lists of `fallback_member`: those that it has retrieved, if they were ranked the same way."""
        if top_n <= self.fallback_ranking.scores.shape[1] and _are_arrays_equal(
            (excluded, multipliers), self.generator.create_source_filters(self.data)
        ):
            return TopNResult(*(array[None, rows, :top_n] for array in self.fallback_ranking))
        member_scores = compute_member_scores(self.fallback_member, self.data.take_rows(rows))
        return member_scores.select_top_n(take_mask_rows(excluded, rows), multipliers, top_n)


def _are_arrays_equal(left: Any, right: Any) -> bool:
    """Compare two arrays, or two nested tuples of arrays."""
    if isinstance(left, tuple):
        return all(map(_are_arrays_equal, left, right, strict=True))
    return np.array_equal(left, right, equal_nan=True)
