"""The definition of a recommendation list. Evaluation, batch jobs and Python calls all get their lists here.

history -> scores -> new titles -> exclusions -> rules -> top N -> calibration -> fallbacks.
The SQL macros are an export of it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import polars as pl
from scipy.sparse import csr_array, hstack

from hiersql.data.anonymous import anonymize_histories
from hiersql.data.dataset import Data, LeaveOneOutBatch
from hiersql.kernels.top_n import TopNResult
from hiersql.models.base import TrainedModel, get_sql_export
from hiersql.models.baselines.popular import Popular, PopularityScorer
from hiersql.models.live import DEFAULT_LIVE_MODEL, LiveModel, fit_live_model, select_live_model
from hiersql.models.sql_export import STORED_LISTS
from hiersql.ranking.added_titles import ExpandedScores, TrainingColumns
from hiersql.ranking.calibration import PINNED_TIER
from hiersql.ranking.constraints import RankingConstraints
from hiersql.ranking.lists import append_titles, split_by_beta, to_frame, to_matrix, zero_rows
from hiersql.ranking.promotion import Promotion
from hiersql.ranking.ranker import Ranker
from hiersql.ranking.scores import Scores, to_sparse_scores
from hiersql.ranking.segment_affinity import SegmentAffinity

UNKNOWN_USER_KEY = 0
STORED_CANDIDATE_COUNT = 100
NEW_TITLE_SOURCE = "new"


class Tier(IntEnum):
    """The origin of a title in a list. A tier fills the ranks that the lower ones leave empty."""

    MODEL = 0
    LIVE_MODEL = 1
    POPULAR = 2
    NEW = 3
    PINNED = PINNED_TIER


class RankingVariant(NamedTuple):
    """Configurations that share one scoring pass and differ in beta: `config_ids[i]` has the ranker's beta i."""

    config_ids: list[int]
    k: int | None  # the neighbor count to truncate the scores to
    ranker: Ranker

    def truncate(self, scores: Scores) -> Scores:
        return scores if self.k is None else scores.truncate_neighbors(self.k)

    def rank(self, scores: Scores, histories: Data | LeaveOneOutBatch, top_n: int) -> TopNResult:
        return self.ranker.rank(self.truncate(scores), histories, top_n)


@dataclass(frozen=True)
class Recommender:
    """A trained model with its titles and its live model. It is immutable, so threads can share it.

    A list has the titles of the model, then those of the live model unless SQL computes the model itself, and then
    popular ones. A model that SQL serves from stored candidates gives only its top `STORED_CANDIDATE_COUNT` titles.
    A new title, which has no training rating, is among the model's titles if `Promotion` raises it, and else last.
    """

    trained: TrainedModel
    title_keys: np.ndarray  # all titles, including those that were added after training
    user_counts: np.ndarray  # by title; the scores of the tier POPULAR
    live_model: LiveModel | None = None  # None if `trained` is its own live model
    # The `data.now` of a model that is not live: that of its training data, so that one user's scores do not
    # depend on the later interactions of others.
    reference_time: int | None = None
    is_anonymous: bool = False
    training_columns: TrainingColumns | None = None  # None if no title was added
    # (title_count, segment_count), with at least the new titles' segments.
    title_segments: csr_array | None = None
    # In an evaluation, the keys of the users whom the warehouse would not know at the request.
    unknown_user_keys: np.ndarray | None = None
    # If `trained` reads stored state, the users who have it. The live model serves the others.
    state_user_keys: np.ndarray | None = None

    @staticmethod
    def from_dataset(trained: TrainedModel, data: Data) -> Recommender:
        """Return the recommender of a model that was trained on `data`. Its live model is fitted on first use."""
        live_model = select_live_model(trained, partial(fit_live_model, data))
        reference_time = None if get_sql_export(trained.scorer).is_live else data.loader.now
        return Recommender(trained, data.title_keys, data.user_counts, live_model, reference_time)

    def with_segments(self, data: Data) -> Recommender:
        """Return the recommender with the hierarchies of `data`, which are read only if there is a new title."""
        if not (self.is_new.any() and data.groups):
            return self
        return replace(self, title_segments=hstack(list(data.groups.values()), format="csr"))

    @cached_property
    def is_new(self) -> np.ndarray:
        """By title, whether it has no training rating."""
        return self.user_counts == 0

    @cached_property
    def affinity(self) -> SegmentAffinity | None:
        """None if there is no new title."""
        if not self.is_new.any():
            return None
        return SegmentAffinity.from_memberships(self.title_segments, self.user_counts)

    @property
    def is_live(self) -> bool:
        """Whether SQL computes the model from the current history, and not from stored per-user state."""
        return get_sql_export(self.trained.scorer).is_live

    @property
    def source_names(self) -> dict[Tier, str]:
        """The value of the column `source` for each tier."""
        live_config = self.trained.model if self.live_model is None else self.live_model.config
        names = (self.trained.model.name, live_config.name, Popular.name, NEW_TITLE_SOURCE, "pin")
        return dict(zip(Tier, names, strict=True))

    def for_visitors(self) -> Recommender:
        """Return the recommender of SQL's `recommend_for`: the live model, on histories without user keys or ages.

        `recommend_for` takes each item of a history as complete.
        """
        trained = self.trained if self.live_model is None else self.live_model.trained
        return replace(
            self,
            trained=trained,
            live_model=None,
            reference_time=None,
            is_anonymous=True,
            state_user_keys=None,
        )

    def recommend(
        self, data: Data, constraints: RankingConstraints, top_n: int, use_fallback: bool = True
    ) -> pl.DataFrame:
        """Return user_key, rank, title_key, score and tier for each row of `data`."""
        return pl.concat(
            self.iter_recommendations(data, [self.create_variant(constraints)], top_n, use_fallback)
        ).drop("config_id")

    def create_variant(self, constraints: RankingConstraints) -> RankingVariant:
        """Return the variant of the model's own configuration."""
        trained, columns = self.trained, self.training_columns
        if columns is not None:
            trained = replace(trained, popularity=columns.expand(trained.popularity))
        return RankingVariant([0], None, trained.create_ranker(constraints))

    def iter_recommendations(
        self, data: Data, variants: Sequence[RankingVariant], top_n: int, use_fallback: bool
    ) -> Iterator[pl.DataFrame]:
        """Yield the rows of `recommend` with a column config_id, for one batch of users and one configuration.

        With `use_fallback`, popular and then new titles fill a list that the models leave shorter than `top_n`.
        """
        for batch, scores in self._iter_scores(data, top_n):
            for variant in variants:
                lists = self._iter_lists(variant, scores, batch, top_n, use_fallback)
                for config_id, (result, tiers) in zip(variant.config_ids, lists, strict=True):
                    yield to_frame(result, tiers, batch).with_columns(config_id=pl.lit(config_id, pl.Int32))

    def rank_batch(self, data: Data, variant: RankingVariant, top_n: int) -> tuple[TopNResult, np.ndarray]:
        """Return the lists of `recommend` and their tiers, by row and rank, for a few rows and without polars."""
        scores = self.trained.scorer.scores(self.to_scoring_data(data))
        if columns := self._get_scorer_columns(self.trained):
            scores = ExpandedScores(scores, columns)
        (lists,) = self._iter_lists(variant, scores, data, top_n, use_fallback=True)
        return lists

    def compute_candidates(self, data: Data) -> pl.DataFrame:
        """Return user_key, title_key and score of each row's top titles before rules, which SQL stores."""
        variant = self.create_variant(RankingConstraints())
        frames = []
        for batch, scores in self._iter_scores(data, STORED_CANDIDATE_COUNT):
            is_by_repeat = self.trained.model.is_balanced_by_repeat
            (result,) = split_by_beta(
                _rank_candidates(variant, scores, batch, STORED_CANDIDATE_COUNT, is_by_repeat)
            )
            frames.append(to_frame(result, np.zeros(result.scores.shape, np.int8), batch))
        return pl.concat(frames, rechunk=False).select("user_key", "title_key", "score")

    def to_scoring_data(self, data: Data) -> Data:
        """Return `data` as the model's scorer receives it."""
        if columns := self._get_scorer_columns(self.trained):
            data = columns.select_data(data)
        if self.is_anonymous:
            return anonymize_histories(data)
        return data if self.reference_time is None else replace(data, reference_time=self.reference_time)

    def _get_scorer_columns(self, trained: TrainedModel) -> TrainingColumns | None:
        """Return the columns that the scorer of `trained` receives, or None for all titles."""
        if self.training_columns is None or get_sql_export(trained.scorer).scores_added_titles:
            return None
        return self.training_columns

    def _iter_scores(self, data: Data, top_n: int) -> Iterator[tuple[Data, Scores]]:
        start = 0
        columns = self._get_scorer_columns(self.trained)
        for batch, scores in self.trained.iter_scores(self.to_scoring_data(data), top_n):
            stop = start + len(batch)
            if columns is None:
                user_keys = data.user_keys[start:stop]
                batch = replace(
                    batch, user_keys=user_keys, loader=data.loader, reference_time=data.reference_time
                )
                yield batch, scores
            else:
                yield data.slice_rows(start, stop), ExpandedScores(scores, columns)
            start = stop

    def _score_with_live_model(self, trained: TrainedModel, data: Data) -> Scores:
        if columns := self._get_scorer_columns(trained):
            return ExpandedScores(trained.scorer.scores(columns.select_data(data)), columns)
        return trained.scorer.scores(data)

    def _iter_lists(
        self, variant: RankingVariant, scores: Scores, data: Data, top_n: int, use_fallback: bool
    ) -> Iterator[tuple[TopNResult, np.ndarray]]:
        """Yield the lists and the tier of each rank, for each beta of `variant`."""
        for result, tiers in self._iter_own_lists(variant, scores, data, top_n, use_fallback):
            if self.state_user_keys is not None and self.live_model is not None:
                rows = np.flatnonzero(
                    ~np.isin(data.user_keys, self.state_user_keys) & (data.history_lengths > 0)
                )
                if len(rows):
                    live = replace(self.for_visitors(), is_anonymous=False)
                    live_variant = live.create_variant(variant.ranker.constraints)
                    live_result, live_tiers = live.rank_batch(data.take_rows(rows), live_variant, top_n)
                    result.title_indices[rows], result.scores[rows] = live_result
                    tiers[rows] = np.where(live_tiers == Tier.MODEL, Tier.LIVE_MODEL, live_tiers)
            yield result, tiers

    def _iter_own_lists(
        self, variant: RankingVariant, scores: Scores, data: Data, top_n: int, use_fallback: bool
    ) -> Iterator[tuple[TopNResult, np.ndarray]]:
        ranker = variant.ranker
        if not ranker.constraints.spans_tiers:
            for result in self._rank_model_titles(variant, scores, data, top_n):
                yield result, self._fill_short_lists(result, data, ranker, use_fallback)
            return
        later_tiers: list[tuple[int, Scores, float]] = []
        if self.live_model is not None and not self.is_live:
            live = self.live_model.trained
            later_tiers.append((Tier.LIVE_MODEL, self._score_with_live_model(live, data), live.model.beta))
        if use_fallback:
            later_tiers.append((Tier.POPULAR, PopularityScorer(self.user_counts).scores(data), 0))
            if self.affinity is not None:
                later_tiers.append((Tier.NEW, self.affinity.score_new_titles(data), 0))
        for model_scores, beta in self._iter_model_scores(variant, scores, data):
            yield ranker.rank_tiers([(Tier.MODEL, model_scores, beta), *later_tiers], data, top_n)

    def _iter_model_scores(
        self, variant: RankingVariant, scores: Scores, data: Data
    ) -> Iterator[tuple[Scores, float]]:
        """Yield the scores of the tier MODEL, and the beta that remains to be applied, for each beta of `variant`."""
        if get_sql_export(self.trained.scorer) is STORED_LISTS:
            is_by_repeat = variant.ranker.constraints.is_balanced_by_repeat
            candidates = _rank_candidates(variant, scores, data, STORED_CANDIDATE_COUNT, is_by_repeat)
            ranker = variant.ranker.with_betas([0])
            all_scores: list[Scores] = [
                to_sparse_scores(to_matrix(result, data)) for result in split_by_beta(candidates)
            ]
        else:
            ranker, all_scores = variant.ranker, [variant.truncate(scores)]
        has_scores, relates_titles = (
            self._has_scores(data),
            get_sql_export(self.trained.scorer).relates_titles,
        )
        for model_scores in all_scores:
            if self.affinity is None:
                yield from ((zero_rows(model_scores, ~has_scores), beta) for beta in ranker.betas)
            else:
                promotion = Promotion(self.affinity, model_scores, ranker, data, has_scores, relates_titles)
                yield from ((raised_scores, 0) for raised_scores in promotion.iter_scores())

    def _has_scores(self, data: Data) -> np.ndarray:
        """Return by row whether the model scores that user."""
        is_known = data.user_keys != UNKNOWN_USER_KEY
        if self.unknown_user_keys is not None:
            is_known &= ~np.isin(data.user_keys, self.unknown_user_keys)
        return is_known | self.trained.scorer.scores_unknown_users | self.is_anonymous

    def _rank_model_titles(
        self, variant: RankingVariant, scores: Scores, data: Data, top_n: int
    ) -> list[TopNResult]:
        """Return the lists of the tier MODEL, for each beta of `variant`."""
        if get_sql_export(self.trained.scorer) is not STORED_LISTS:
            return self._rank_scores(variant.truncate(scores), variant.ranker, data, top_n)
        # Without rules, and without new titles in a history, a list has only a prefix of the candidates.
        is_prefix = (
            variant.ranker.constraints.is_only_mask(data.is_available)
            and not self.is_new[data.ratings.indices].any()
        )
        depth = min(top_n, STORED_CANDIDATE_COUNT) if is_prefix else STORED_CANDIDATE_COUNT
        ranker = variant.ranker.with_betas([0])
        return [
            self._rank_scores(to_sparse_scores(to_matrix(candidates, data)), ranker, data, top_n)[0]
            for candidates in split_by_beta(_rank_candidates(variant, scores, data, depth))
        ]

    def _rank_scores(self, scores: Scores, ranker: Ranker, data: Data, top_n: int) -> list[TopNResult]:
        """Return the lists of the model's `scores` and of the titles that `Promotion` raises, for each beta."""
        scorer = self.trained.scorer
        has_scores = self._has_scores(data)
        result = ranker.rank(scores, data, top_n)
        result.title_indices[:, ~has_scores] = -1
        results = split_by_beta(result)
        if self.affinity is not None:
            relates_titles = get_sql_export(scorer).relates_titles
            Promotion(self.affinity, scores, ranker, data, has_scores, relates_titles).update_lists(results)
        return results

    def _fill_short_lists(
        self, result: TopNResult, data: Data, ranker: Ranker, use_fallback: bool
    ) -> np.ndarray:
        """Fill the empty ranks of `result` in place, under the constraints of `ranker`. Return each rank's tier."""
        tiers = np.full(result.title_indices.shape, Tier.MODEL, np.int8)
        if self.live_model is not None and not self.is_live:
            tiers[result.title_indices < 0] = Tier.LIVE_MODEL
            is_short = result.title_indices[:, -1] < 0
            if self.live_model.config.name == DEFAULT_LIVE_MODEL:
                # It scores no title for an empty history, which therefore needs no fit.
                is_short &= data.history_lengths > 0
            if is_short.any():
                trained = self.live_model.trained
                score = partial(self._score_with_live_model, trained)
                append_titles(result, np.flatnonzero(is_short), data, score, ranker, trained.model.beta)
        tiers[result.title_indices < 0] = Tier.POPULAR
        if use_fallback and len(short_rows := np.flatnonzero(result.title_indices[:, -1] < 0)):
            append_titles(result, short_rows, data, PopularityScorer(self.user_counts).scores, ranker)
            tiers[result.title_indices < 0] = Tier.NEW
            if self.affinity and len(short_rows := np.flatnonzero(result.title_indices[:, -1] < 0)):
                append_titles(result, short_rows, data, self.affinity.score_new_titles, ranker)
        return tiers


def _rank_candidates(
    variant: RankingVariant, scores: Scores, data: Data, depth: int, is_by_repeat: bool = False
) -> TopNResult:
    """Return the top `depth` available titles, without the rules, caps and balance of `variant`.

    A balance of repeats also needs the top `depth` other titles. The result then has gaps, and is not sorted.
    """
    ranker = variant.ranker.without_constraints(data.is_available)
    variant = variant._replace(ranker=ranker)
    top = variant.rank(scores, data, depth)
    if not is_by_repeat:
        return top
    excluded = data.ratings if data.excluded is None else data.ratings + data.excluded
    others = variant.rank(scores, replace(data, excluded=excluded), depth)
    for titles, other_titles in zip(top.title_indices, others.title_indices, strict=True):
        offsets = (data.ratings.shape[1] + 1) * np.arange(len(data))[:, None]
        titles[np.isin(titles + offsets, other_titles + offsets)] = -1
    return TopNResult(*(np.concatenate(arrays, axis=2) for arrays in zip(top, others, strict=True)))
