"""The blend's first stage: candidate generation by rank fusion, and the candidates' features."""

from dataclasses import dataclass, field, replace
from functools import partial
from itertools import compress
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array, eye_array

from hiersql.data.dataset import Data
from hiersql.kernels.top_n import ExclusionMask, ScoreMultipliers, TopNResult
from hiersql.models.base import Fitted, TrainedModel
from hiersql.models.ensembles.features.base import FeatureExtractor, Features, scale_rows_by_max
from hiersql.models.ensembles.features.cooccurrence import (
    SIMILAR_USERS_GROUP,
    SIMILAR_USERS_PREFIX,
    CooccurrenceFeatures,
)
from hiersql.models.ensembles.member_scores import compute_member_scores
from hiersql.models.ensembles.padded_lists import find_ranks, padded_to_csr
from hiersql.models.ensembles.validation_set import ValidationSet
from hiersql.models.markov.scorer import MarkovScorer
from hiersql.models.neighborhood.similarity import compute_top_k_product
from hiersql.ranking.constraints import RankingConstraints
from hiersql.ranking.ranker import Ranker
from hiersql.ranking.scores import Scores, SparseProductScores, to_sparse_scores
from hiersql.utils import parallel

MARKOV_GROUP = "markov"
_SOURCES_GROUP = "sources"
_RRF_RANK_OFFSET = 10
_MAX_BATCH_CANDIDATES = 100_000


# By source index, arrays of shape (user_count, depth).
type Rankings = dict[int, TopNResult]


class Candidates(NamedTuple):
    title_indices: np.ndarray  # (user_count, candidate_count), padded with -1
    features: np.ndarray  # (feature_count, user_count, candidate_count)


class Retrieval(NamedTuple):
    """Candidates without their features, which cost more."""

    title_indices: np.ndarray  # (user_count, candidate_count), padded with -1
    fused_scores: np.ndarray
    source_rankings: Rankings

    def take_rows(self, rows: np.ndarray) -> Retrieval:
        rankings = {
            index: TopNResult(titles[rows], scores[rows])
            for index, (titles, scores) in self.source_rankings.items()
        }
        return Retrieval(self.title_indices[rows], self.fused_scores[rows], rankings)


@dataclass(frozen=True)
class CandidateGenerator(Fitted):
    """Weighted reciprocal rank fusion (RRF) of its sources: the members, then the feature extractors."""

    members: list[TrainedModel]
    feature_extractors: list[FeatureExtractor]
    recommend_seen: bool
    candidate_count: int
    source_weights: np.ndarray  # a source of weight 0 is not ranked
    # Availability at training time, so that scores still equal those stored for SQL after the catalogue changes.
    is_available: np.ndarray | None
    skipped_groups: list[str] = field(default_factory=list)  # the feature groups that are not computed

    @property
    def source_depth(self) -> int:
        """The number of titles that each source retrieves."""
        return 2 * self.candidate_count

    def compute_source_weights(self, validation: ValidationSet) -> np.ndarray:
        """Return each source's hit count on `validation` relative to the largest, with add-one smoothing."""
        rankings = self.rank_sources(validation.histories, self.candidate_count).values()
        hit_counts = np.array([validation.find_hits(ranking.title_indices).sum() for ranking in rankings])
        return (hit_counts + 1) / (hit_counts.max() + 1)

    def skip_groups(self, groups: list[str]) -> CandidateGenerator:
        """Return the generator that skips these feature groups too."""
        skipped_groups = [*self.skipped_groups, *groups]
        extractors = [
            extractor.without_users()
            if isinstance(extractor, CooccurrenceFeatures) and SIMILAR_USERS_GROUP in skipped_groups
            else extractor
            for extractor in self.feature_extractors
        ]
        return replace(self, feature_extractors=extractors, skipped_groups=skipped_groups)

    def drop_unused_sources(self) -> CandidateGenerator:
        """Return the generator without the sources of weight 0, except for extractors that still give features."""
        is_used, member_count = self.source_weights > 0, len(self.members)
        is_used[member_count:] |= [
            extractor.name not in self.skipped_groups for extractor in self.feature_extractors
        ]
        return replace(
            self,
            members=list(compress(self.members, is_used)),
            feature_extractors=list(compress(self.feature_extractors, is_used[member_count:])),
            source_weights=self.source_weights[is_used],
        )

    def scores(self, data: Data) -> SparseProductScores:
        rankings = self.rank_sources(data, self.candidate_count)
        return to_sparse_scores(self._compute_rrf_terms(rankings, len(data.title_keys)))

    def get_batch_ranges(
        self, user_count: int, max_candidates: int = _MAX_BATCH_CANDIDATES
    ) -> list[tuple[int, int]]:
        batch_size = max(1, min(max_candidates, _MAX_BATCH_CANDIDATES) // self.candidate_count)
        return [(start, min(start + batch_size, user_count)) for start in range(0, user_count, batch_size)]

    def generate_candidates(self, data: Data) -> Candidates:
        retrieval = self.retrieve_candidates(data)
        return Candidates(retrieval.title_indices, self.compute_features(data, retrieval))

    def retrieve_candidates(self, data: Data) -> Retrieval:
        return self.fuse_rankings(self.rank_sources(data, self.source_depth), len(data.title_keys))

    def fuse_rankings(self, rankings: Rankings, title_count: int) -> Retrieval:
        terms = self._compute_rrf_terms(rankings, title_count)
        # The product with the identity sums each title's RRF terms.
        identity = eye_array(terms.shape[0], dtype=np.float32, format="csr")
        fused = compute_top_k_product(identity, terms, self.candidate_count, np.full(terms.shape[0], -1))
        return Retrieval(np.where(fused.weights > 0, fused.indices, -1), fused.weights, rankings)

    def compute_features(self, data: Data, retrieval: Retrieval) -> np.ndarray:
        """Return an array of shape (feature_count, user_count, candidate_count)."""
        features = self.compute_named_features(data, retrieval)
        feature_array = np.empty((len(features), *retrieval.title_indices.shape), np.float32)
        for feature_index, values in enumerate(features.values()):
            feature_array[feature_index] = values
        return feature_array

    def compute_named_features(self, data: Data, retrieval: Retrieval) -> Features:
        groups = self._compute_feature_groups(data, retrieval).values()
        return {name: values for features in groups for name, values in features.items()}

    def list_column_groups(self, data: Data) -> np.ndarray:
        """Return the group of each feature of `compute_features`. One row of `data` is enough."""
        groups = self._compute_feature_groups(data, self.retrieve_candidates(data))
        group_by_name = {
            name: SIMILAR_USERS_GROUP if name.startswith(SIMILAR_USERS_PREFIX) else group
            for group, features in groups.items()
            for name in features
        }
        return np.array(list(group_by_name.values()))

    def rank_sources(self, data: Data, top_n: int) -> Rankings:
        exclusions, multipliers = self.create_source_filters(data)
        rankings = {}
        for index in np.flatnonzero(self.source_weights).tolist():
            scores = self._compute_source_scores(index, data)
            result = scores.select_top_n(exclusions, multipliers, min(top_n, len(data.title_keys)))
            # The first axis has an element per beta.
            rankings[index] = TopNResult(result.title_indices[0], result.scores[0])
        return rankings

    def create_source_filters(self, data: Data) -> tuple[ExclusionMask, ScoreMultipliers]:
        """Return the arguments of `select_top_n` with which all sources are ranked."""
        constraints = RankingConstraints().restrict_to(self.is_available)
        ranker = Ranker(np.ones(len(data.title_keys)), [0], self.recommend_seen, constraints)
        return ranker.make_exclusion_mask(data), ranker.multipliers

    def _compute_source_scores(self, source_index: int, data: Data) -> Scores:
        if source_index < len(self.members):
            return compute_member_scores(self.members[source_index], data)
        return self.feature_extractors[source_index - len(self.members)].scores(data)

    def _compute_feature_groups(self, data: Data, retrieval: Retrieval) -> dict[str, Features]:
        title_indices, fused_scores, rankings = retrieval
        features: Features = {"votes": fused_scores}
        for source_index, ranking in rankings.items():
            ranks = find_ranks(ranking.title_indices, title_indices, len(data.title_keys))
            features[f"source_{source_index}_rank"] = np.where(ranks < 0, self.source_depth, ranks)
            if source_index < len(self.members):
                scores = np.take_along_axis(scale_rows_by_max(ranking.scores), ranks, axis=1)
                features[f"source_{source_index}_score"] = np.where(ranks < 0, -1, scores)
        functions = {extractor.name: extractor.compute_features for extractor in self.feature_extractors}
        for member in self.members:
            if isinstance(member.scorer, MarkovScorer):
                functions.setdefault(MARKOV_GROUP, member.scorer.compute_features)
        groups = [group for group in functions if group not in self.skipped_groups]
        results = parallel.run_parallel(*(partial(functions[group], data, title_indices) for group in groups))
        return {_SOURCES_GROUP: features} | dict(zip(groups, results, strict=True))

    def _compute_rrf_terms(self, rankings: Rankings, title_count: int) -> csr_array:
        """Return source_weight / (rank + `_RRF_RANK_OFFSET`), with a duplicate entry per source of a title."""
        title_indices = np.hstack([ranking.title_indices for ranking in rankings.values()])
        ranks = np.arange(title_indices.shape[1] // len(rankings))
        terms = np.outer(self.source_weights[list(rankings)], 1 / (ranks + _RRF_RANK_OFFSET))
        values = np.broadcast_to(terms.ravel().astype(np.float32), title_indices.shape)
        return padded_to_csr(title_indices, values, title_count)
