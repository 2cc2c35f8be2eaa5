"""A two-stage recommender: candidate generation from several members, then reranking by LightGBM and an MLP."""

from dataclasses import replace
from itertools import islice
from typing import Literal

import numpy as np
from pydantic import Field

from hiersql.data.dataset import Data
from hiersql.models.base import Fitted, Model, TrainedModel
from hiersql.models.ensembles.blend_scorer import BlendScorer, SingleMemberScorer
from hiersql.models.ensembles.candidates import CandidateGenerator
from hiersql.models.ensembles.ensemble import Ensemble, is_significant_improvement
from hiersql.models.ensembles.features.extractors import ExtractorFactory
from hiersql.models.ensembles.members import Members, get_member_names
from hiersql.models.ensembles.pruning import SLOW_GROUPS, select_skipped_groups, select_sources
from hiersql.models.ensembles.reranker import Reranker, RerankerTrainingSet
from hiersql.models.ensembles.scorer import find_live_member_index, get_training_end
from hiersql.models.ensembles.validation_set import ValidationSet
from hiersql.models.markov.model import Markov
from hiersql.utils.logging import logger, show_progress

_VALIDATION_USER_SHARE = 0.15
# A small reranker needs fewer training users, and more validation users to detect its smaller gain.
_MAX_SMALL_EXAMPLE_COUNT = 100_000
_SMALL_VALIDATION_USER_SHARE = 0.35
# A replay has fewer relevant titles per list, so its noise hides gains that the next period confirms.
_REPLAY_NON_INFERIORITY_MARGIN = 0.05
_MAX_SOURCE_WEIGHT_USERS = 500
_MAX_SOURCE_SELECTION_USERS = 3000
# By default, a blend for more users than this selects its sources and features.
MAX_USERS_WITH_ALL_FEATURES = 50_000
# The default for candidate_count * user_count, to which the cost of ranking all users is proportional.
_TOTAL_CANDIDATE_BUDGET = 2_400_000
# Above this, only the final members are trained on all users, and everything else on a sample.
_MAX_SAMPLED_RATINGS = 5_000_000


class Blend(Ensemble):
    """score(u, i) = the odds that u interacts with the candidate i, given that u interacts with any candidate.

    For each validation period, the members are trained on the data before it, and its interactions label the
    candidates on which the reranker is trained. The members and the features are then refitted on all data.
    """

    name = "blend"
    # Each size takes about three times as long as the previous one, and gains 1% to 4% of NDCG.
    size_schedule = (
        {"examples": 40_000, "candidates": 50, "periods": 2},
        {"examples": 150_000, "candidates": 80},
        {},
        {"examples": 1_800_000, "periods": 8},
    )

    members: Members = Field(
        "rp3beta(k=200)+als+repeat+popular",
        validate_default=True,
        description="The models that give candidates and scores, as `rp3beta(k=500 beta=0.25)+als`.",
    )
    hierarchy: bool = Field(True, description="Whether the hierarchies give features and candidates.")
    candidates: int | None = Field(
        None, ge=1, le=5000, description="Candidates per user. By default 80 to 300, fewer for more users."
    )
    periods: int = Field(
        3, ge=1, le=50, description="The maximum number of periods, or random hold-outs, to train on."
    )
    examples: int = Field(
        600_000, ge=100, description="The approximate maximum number of labelled candidates to train on."
    )
    features: Literal["all", "selected", "fast"] | None = Field(
        None,
        exclude_if=lambda value: value is None,
        description="The sources and features to compute: all, those that validation data selects, or only fast "
        "ones. By default `selected` for more than 50,000 users, else `all`.",
    )
    max_ratings: int | None = Field(
        None,
        ge=1000,
        exclude_if=lambda value: value is None,
        description="Of more ratings, the members too are trained on a sample of users of about this size.",
    )

    def get_optional_inputs(self) -> set[str]:
        return super().get_optional_inputs() | ({"hierarchy"} if self.hierarchy else set())

    def get_member_configs(self) -> list[Model]:
        """`hierarchy=false` applies to the members too, so that it is a complete ablation."""
        return [
            config
            if self.hierarchy or "hierarchy" not in type(config).model_fields
            else config.with_params(hierarchy=False)
            for config in super().get_member_configs()
        ]

    def fit(self, data: Data, seed: int) -> Fitted:
        rng = np.random.default_rng(seed)
        sample = data if self.max_ratings is None else data.sample_users(self.max_ratings, rng)
        return self.fit_sample(sample, len(data), rng, seed)

    def fit_sample(self, data: Data, user_count: int, rng: np.random.Generator, seed: int) -> Fitted:
        """Fit on `data`, which `rng` has sampled from `user_count` users according to `max_ratings`."""
        candidate_count = self.candidates or int(
            np.clip(_TOTAL_CANDIDATE_BUDGET // max(user_count, 1), 80, 300)
        )
        feature_set = self.features or ("selected" if user_count > MAX_USERS_WITH_ALL_FEATURES else "all")
        sample = data.sample_users(_MAX_SAMPLED_RATINGS, rng)
        period_microseconds = self.compute_period_microseconds(sample)
        configs = self._get_applicable_members(data)
        factory = ExtractorFactory(sample, period_microseconds, self.hierarchy, self.examples, seed)
        training_set = RerankerTrainingSet(self.ndcg_at, self.examples, rng)
        is_small = self.examples <= _MAX_SMALL_EXAMPLE_COUNT
        validation_share = _SMALL_VALIDATION_USER_SHARE if is_small else _VALIDATION_USER_SHARE
        validation_user_keys = sample.user_keys[rng.random(len(sample)) < validation_share]
        generator = None
        with show_progress("Training the blend", self.periods + 1) as advance:
            splits = islice(self.iter_validation_splits(sample, seed), self.periods)
            for split_index, (train, users) in enumerate(splits):
                train = train.drop_empty_rows()
                members = self.train_members(configs, train, seed)
                rows = rng.permutation(users.get_rows_with_labels())
                is_validation = np.isin(users.histories.user_keys[rows], validation_user_keys)
                train_rows, validation_rows = rows[~is_validation], rows[is_validation]
                if generator is None:
                    generator = self._fit_candidate_generator(members, train, candidate_count, factory)
                    generator = self._weigh_sources(generator, users, train_rows, feature_set)
                else:
                    generator = _refit_generator(generator, members, train, factory)
                configs = [member.model for member in generator.members]
                # On one period alone the reranker overfits that period's popular titles, so all share the budget.
                split_count = self.periods - split_index
                sharing_count = split_count if self.splits_by_time(period_microseconds) else 1
                training_set.add_training_examples(generator, users, train_rows, sharing_count, split_count)
                if feature_set == "selected" and split_index == 0 and training_set.example_count:
                    generator = _select_features(generator, training_set, train.slice_rows(0, 1), seed)
                training_set.add_validation_batches(generator, users, validation_rows, sharing_count)
                advance(1)
                if training_set.example_count >= self.examples:
                    break
            if generator is None:
                members = self.train_members(configs, data, seed)
                _log_insufficient_data(get_member_names([member.model for member in members])[0])
                indices = _select_fallback_indices(0, find_live_member_index(members))
                return SingleMemberScorer.create([members[index] for index in indices], data)
            mean_ndcgs = training_set.compute_mean_member_ndcgs()
            best_index, live_index = (
                int(mean_ndcgs.argmax()),
                find_live_member_index(generator.members, mean_ndcgs),
            )
            best_name = get_member_names(configs)[best_index]
            margin = _REPLAY_NON_INFERIORITY_MARGIN if self.splits_by_replay(period_microseconds) else 0
            reranker = self._fit_validated_reranker(training_set, best_index, best_name, margin, seed)
        if reranker is None:
            indices = _select_fallback_indices(best_index, live_index)
            return SingleMemberScorer.create(
                self.train_members([configs[index] for index in indices], data, seed), data
            )
        members = [self.train_member(config, data, seed) for config in configs]
        return BlendScorer(
            _refit_generator(generator, members, sample, factory),
            reranker,
            best_index,
            training_end=get_training_end(data),
            live_member_index=live_index,
        )

    def _get_applicable_members(self, data: Data) -> list[Model]:
        """Return the member configs. The default ones are adapted to `data`: with times, they include `markov`."""
        if not self.has_default_members():
            return self.get_member_configs()
        members = (*self.members, Markov()) if data.has_times else self.members
        configs = self.with_params(members=members).get_member_configs()
        allows_repeats = self.recommend_seen and data.has_times
        return [config for config in configs if allows_repeats or not config.requires_seen_titles]

    def _fit_candidate_generator(
        self, members: list[TrainedModel], data: Data, candidate_count: int, factory: ExtractorFactory
    ) -> CandidateGenerator:
        """Fit the feature extractors on `data`, and return a generator with uniform source weights."""
        skipped_groups = []
        if self.features == "fast":
            # Most features of the history describe its own titles.
            skipped_groups = [*SLOW_GROUPS, *(() if self.recommend_seen else ("history",))]
        extractors = factory.fit_extractors(data, lambda name: name not in skipped_groups)
        return CandidateGenerator(
            members=members,
            feature_extractors=extractors,
            recommend_seen=self.recommend_seen,
            candidate_count=candidate_count,
            source_weights=np.ones(len(members) + len(extractors)),
            is_available=data.is_available,
        ).skip_groups(skipped_groups)

    def _weigh_sources(
        self, generator: CandidateGenerator, users: ValidationSet, rows: np.ndarray, feature_set: str
    ) -> CandidateGenerator:
        weights = generator.compute_source_weights(users.take_rows(rows[:_MAX_SOURCE_WEIGHT_USERS]))
        generator = replace(generator, source_weights=weights)
        if feature_set == "all" or not len(rows):
            return generator
        return select_sources(generator, users.take_rows(rows[:_MAX_SOURCE_SELECTION_USERS]), self.ndcg_at)

    def _fit_validated_reranker(
        self,
        training_set: RerankerTrainingSet,
        baseline_index: int,
        baseline_name: str,
        margin: float,
        seed: int,
    ) -> Reranker | None:
        """Return None unless the reranker significantly improves on the member `baseline_index`, less `margin`."""
        reranker = training_set.fit_reranker(self.lightgbm, seed)
        if reranker is None:
            _log_insufficient_data(baseline_name)
            return None
        reranker_ndcg, baseline_ndcg = training_set.compute_validation_ndcg(reranker, baseline_index)
        is_improvement = is_significant_improvement(reranker_ndcg, baseline_ndcg, margin)
        logger.info(
            "blend has an NDCG@%d of %.4f on %d validation lists, and its best member %s has %.4f.%s",
            self.ndcg_at,
            reranker_ndcg.mean(),
            len(reranker_ndcg),
            baseline_name,
            baseline_ndcg.mean(),
            "" if is_improvement else " That is no significant improvement, so it falls back to that member.",
        )
        return reranker if is_improvement else None


def _refit_generator(
    generator: CandidateGenerator, members: list[TrainedModel], data: Data, factory: ExtractorFactory
) -> CandidateGenerator:
    """Return `generator` with `members`, and with its extractors fitted on `data`."""
    names = {extractor.name for extractor in generator.feature_extractors}
    extractors = factory.fit_extractors(data, names.__contains__)
    refitted = replace(
        generator,
        members=members,
        feature_extractors=extractors,
        is_available=data.is_available,
        skipped_groups=[],
    )
    return refitted.skip_groups(generator.skipped_groups)


def _select_features(
    generator: CandidateGenerator, training_set: RerankerTrainingSet, history: Data, seed: int
) -> CandidateGenerator:
    """Return `generator` without the feature groups that add nothing, and drop them from `training_set`."""
    column_groups = generator.list_column_groups(history)
    skipped_groups = select_skipped_groups(training_set.concatenate_examples(), column_groups, seed)
    training_set.keep_columns(~np.isin(column_groups, skipped_groups))
    generator = generator.skip_groups(skipped_groups).drop_unused_sources()
    member_names = get_member_names([member.model for member in generator.members])
    logger.info(
        "blend keeps the members %s, and skips %s.",
        ", ".join(member_names),
        f"the features of {', '.join(skipped_groups)}" if skipped_groups else "no features",
    )
    return generator


def _log_insufficient_data(member_name: str) -> None:
    logger.info("blend has too little training data, and falls back to its member %s.", member_name)


def _select_fallback_indices(best_index: int, live_index: int | None) -> list[int]:
    """Return the indices of the members that `SingleMemberScorer` keeps."""
    return [best_index] if live_index is None or live_index == best_index else [best_index, live_index]
