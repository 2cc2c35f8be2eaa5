"""A switching hybrid: a classifier selects one member per user."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from pydantic import Field
from scipy.sparse import csr_array

from hiersql.data.dataset import Data, LeaveOneOutBatch
from hiersql.kernels.top_n import ExclusionMask, ScoreMultipliers, TopNResult
from hiersql.models.base import USER_KEYS, USER_ROWS, Diagnostics, Fitted, Model, TrainedModel
from hiersql.models.ensembles import boosting, classifier
from hiersql.models.ensembles.ensemble import Ensemble, is_significant_improvement
from hiersql.models.ensembles.features.user_encoder import UserFeatureEncoder
from hiersql.models.ensembles.member_scores import compute_member_scores, take_mask_rows
from hiersql.models.ensembles.members import Members, get_member_names
from hiersql.models.ensembles.scorer import EnsembleScorer, find_live_member_index, get_training_end
from hiersql.models.ensembles.selector_diagnostics import compute_selector_diagnostics
from hiersql.ranking.scores import Scores
from hiersql.utils.logging import logger

_VALIDATION_USER_SHARE = 0.3


class Selector(Ensemble):
    """Each user gets the list of their most probable member under a LightGBM softmax (Khristenko, 2020).

    The last period of the training data is held out. The members are trained on the data before it and
    evaluated on it, which labels the classifier's examples. They are then refitted on all data.
    """

    name = "selector"

    members: Members = Field(
        "popular+demographic+als+next_item",
        validate_default=True,
        description="The models to choose from, as `popular+als(factors=32)`. By default the command's others.",
    )
    user_factors: int = Field(16, ge=1, le=256, description="The length of the classifier's factor vector.")
    labelled_users: int = Field(20_000, ge=1, description="The maximum number of users to train on.")

    def with_default_members(self, others: Sequence[Model]) -> Self:
        members = [other for other in others if not isinstance(other, Selector)]
        return (
            self if "members" in self.model_fields_set or not members else self.with_params(members=members)
        )

    def get_optional_inputs(self) -> set[str]:
        return super().get_optional_inputs() | {"users"}

    def fit(self, data: Data, seed: int) -> SelectorScorer:
        split = next(self.iter_validation_splits(data, seed), None)
        if split is None:
            members = self.train_members(self.get_member_configs(), data, seed)
            logger.info(
                "selector has too little training data, and falls back to its member %s.",
                members[0].model.name,
            )
            return SelectorScorer(
                members,
                best_member_index=0,
                title_user_counts=data.user_counts,
                training_end=get_training_end(data),
                live_member_index=find_live_member_index(members),
            )
        rng = np.random.default_rng(seed)
        train = split.train.drop_empty_rows()
        members = self.train_members(self.get_member_configs(), train, seed)
        labelled_rows = rng.permutation(split.validation.get_rows_with_labels())[: self.labelled_users]
        labelled = split.validation.take_rows(np.sort(labelled_rows))
        member_ndcgs = np.stack(
            [labelled.compute_model_ndcg(member, self.ndcg_at) for member in members], axis=1
        )
        scorer = SelectorScorer(
            members=[member.model.train(data, seed) for member in members],
            best_member_index=int(member_ndcgs.mean(axis=0).argmax()),
            title_user_counts=data.user_counts,
            user_keys=labelled.histories.user_keys,
            user_ndcgs=member_ndcgs,
            is_validation_user=rng.random(len(member_ndcgs)) < _VALIDATION_USER_SHARE,
            training_end=get_training_end(data),
            live_member_index=find_live_member_index(members, member_ndcgs.mean(axis=0)),
        )
        encoder = UserFeatureEncoder.fit(
            train, self.user_factors, self.compute_period_microseconds(data), seed
        )
        return self._add_classifier(scorer, encoder, labelled.histories, seed)

    def compute_diagnostics(
        self, scorer: Fitted, data: Data, ground_truth: csr_array | None = None, top_n: int = 0
    ) -> Diagnostics:
        assert isinstance(scorer, SelectorScorer)
        return compute_selector_diagnostics(
            scorer, self, scorer.apply_reference_time(data), ground_truth, top_n
        )

    def _add_classifier(
        self, scorer: SelectorScorer, encoder: UserFeatureEncoder, labelled_data: Data, seed: int
    ) -> SelectorScorer:
        """Return `scorer` with a classifier, enabled if it significantly improves on the best member."""
        features, feature_names = encoder.compute_features(labelled_data)
        member_ndcgs, is_validation = scorer.user_ndcgs, scorer.is_validation_user
        train_features, train_ndcgs = features[~is_validation], member_ndcgs[~is_validation]
        baseline_name = scorer.member_names[scorer.best_member_index]
        params = classifier.cross_validate(train_features, train_ndcgs, self.lightgbm, seed)
        if params is None or not is_validation.any():
            logger.info(
                "selector has too few users on whom its members differ, and falls back to its member %s.",
                baseline_name,
            )
            return scorer
        validation_classifier = classifier.fit_classifier(train_features, train_ndcgs, params)
        selected_members = boosting.predict_booster(validation_classifier, features[is_validation]).argmax(
            axis=1
        )
        selector_ndcg = member_ndcgs[is_validation, selected_members]
        baseline_ndcg = member_ndcgs[is_validation, scorer.best_member_index]
        is_improvement = is_significant_improvement(selector_ndcg, baseline_ndcg)
        logger.info(
            "selector has an NDCG@%d of %.4f on %d validation users, and its best member %s has %.4f.%s",
            self.ndcg_at,
            selector_ndcg.mean(),
            len(selector_ndcg),
            baseline_name,
            baseline_ndcg.mean(),
            "" if is_improvement else " That is no significant improvement, so it falls back to that member.",
        )
        return replace(
            scorer,
            feature_encoder=encoder,
            classifier_text=classifier.fit_classifier(features, member_ndcgs, params),
            feature_names=feature_names,
            validation_ndcg=selector_ndcg.mean(),
            is_classifier_enabled=is_improvement,
        )


@dataclass(frozen=True)
class SelectorScorer(EnsembleScorer):
    """The refitted members, the classifier, and each labelled user's NDCG by member in the held-out period."""

    members: list[TrainedModel]
    best_member_index: int
    title_user_counts: np.ndarray | None  # for the fallback in the diagnostics; None if trained in format 1
    user_keys: np.ndarray = field(default_factory=lambda: np.empty(0, np.int32), metadata=USER_KEYS)
    user_ndcgs: np.ndarray = field(default_factory=lambda: np.empty((0, 1)), metadata=USER_ROWS)
    is_validation_user: np.ndarray = field(default_factory=lambda: np.empty(0, bool), metadata=USER_ROWS)
    feature_encoder: UserFeatureEncoder | None = None
    classifier_text: str = ""
    feature_names: list[str] = field(default_factory=list)
    validation_ndcg: float | None = None
    is_classifier_enabled: bool = False

    @property
    def member_names(self) -> list[str]:
        return get_member_names([member.model for member in self.members])

    def get_members(self) -> list[TrainedModel]:
        return self.members

    def predict_probabilities(self, data: Data) -> np.ndarray:
        """Return the classifier's probabilities, of shape (user_count, member_count), even if it is disabled."""
        if self.feature_encoder is None or not len(data):
            return np.eye(len(self.members))[np.full(len(data), self.best_member_index)]
        features, _ = self.feature_encoder.compute_features(self.apply_reference_time(data))
        return boosting.predict_booster(self.classifier_text, features)

    def select_members(self, data: Data) -> np.ndarray:
        """Return a member index per user."""
        if self.is_classifier_enabled:
            return self.predict_probabilities(data).argmax(axis=1)
        return np.full(len(data), self.best_member_index)

    def scores(self, data: Data) -> Scores:
        data = self.apply_reference_time(data)
        return SelectorScores(self.members, self.select_members(data), data)

    def score_leave_one_out(self, batch: LeaveOneOutBatch) -> Scores:
        if self.is_classifier_enabled:
            return self.scores(batch.materialized)
        return self.score_member_leave_one_out(self.best_member_index, batch)


@dataclass(frozen=True)
class SelectorScores(Scores):
    """Row r has the scores of `members[member_indices[r]]`."""

    members: list[TrainedModel]
    member_indices: np.ndarray
    data: Data

    def to_dense(self, start: int, stop: int) -> np.ndarray:
        block = np.zeros((stop - start, len(self.data.title_keys)))
        for rows, scores in self._iter_member_scores(start, stop):
            block[rows - start] = scores.to_dense(0, len(rows))
        return block

    def select_top_n(self, excluded: ExclusionMask, multipliers: ScoreMultipliers, top_n: int) -> TopNResult:
        shape = (len(multipliers.positive), len(self.data), top_n)
        result = TopNResult(np.empty(shape, np.int32), np.empty(shape, np.float32))
        for rows, scores in self._iter_member_scores(0, len(self.data)):
            member_result = scores.select_top_n(take_mask_rows(excluded, rows), multipliers, top_n)
            result.title_indices[:, rows] = member_result.title_indices
            result.scores[:, rows] = member_result.scores
        return result

    def _iter_member_scores(self, start: int, stop: int) -> Iterator[tuple[np.ndarray, Scores]]:
        """Yield each member's rows between `start` and `stop`, with its scores for them."""
        for member_index in np.unique(self.member_indices[start:stop]):
            rows = start + np.flatnonzero(self.member_indices[start:stop] == member_index)
            yield rows, compute_member_scores(self.members[member_index], self.data.take_rows(rows))
