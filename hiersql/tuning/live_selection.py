"""The choice of the winner's live model, so that no visitor's list is worse than that of the default live model."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from hiersql.models import BASELINE_MODELS, LIVE_MODELS
from hiersql.models.base import Model, RatingParameters
from hiersql.models.ensembles.ensemble import Ensemble
from hiersql.models.ensembles.members import serialize_member
from hiersql.models.live import get_default_config, inherit_parameters, parse_live_model
from hiersql.tuning.trials import Objective, Trial, TrialHistory
from hiersql.tuning.visitors import VisitorScorer
from hiersql.utils.errors import HiersqlError
from hiersql.utils.logging import logger, suppress_logging

_MAX_LIVE_TRIALS = 3
_MIN_STANDARD_ERRORS = 2


class _ScoredModel(NamedTuple):
    config: Model
    scores: np.ndarray  # by visitor


class LiveModelSelector:
    """`start_config` has the rating parameters of the default live model, with which the winner is compared."""

    def __init__(
        self, scorer: VisitorScorer, history: TrialHistory, objective: Objective, start_config: Model
    ) -> None:
        self._scorer = scorer
        self._history = history
        self._objective = objective
        self._default_config = get_default_config(start_config)
        self._scores: dict[str, np.ndarray] = {}

    def select(self, winner: Trial) -> Trial:
        """Set `live_model` on the model of `winner`, or of the trial that must replace it. Return that trial."""
        default_scores = self._score_visitors(self._default_config)
        if not len(default_scores):
            return winner
        best = self._find_best(winner)
        # A live model inherits the winner's rating parameters, so the default one may not be among the candidates.
        if _is_significantly_higher(default_scores, best.scores) and (substitute := self._find_substitute()):
            winner.note = "No live model with its rating parameters matches the default one for visitors."
            winner, best = substitute, self._find_best(substitute)
        # An ensemble's refit may prefer another member, so its live model is always explicit.
        if isinstance(winner.model, Ensemble) or not _is_same_config(
            best.config, _get_own_live_config(winner)
        ):
            winner.model = winner.model.with_params(live_model=serialize_member(best.config))
        logger.info(
            f"For visitors, {best.config.name} is the best live model, with {self._objective.metric} "
            f"{best.scores.mean():.4f}. Default {self._default_config.name} has {default_scores.mean():.4f}."
        )
        return winner

    def _find_best(self, winner: Trial) -> _ScoredModel:
        scored_models = [
            _ScoredModel(config, scores)
            for config in self._iter_candidates(winner)
            if len(scores := self._score_visitors(config))
        ]
        scored_models.sort(key=lambda scored: -scored.scores.mean())
        # A baseline ignores the visitor's titles and gives no explanations, so it must win by more than noise.
        personalized = next(scored for scored in scored_models if scored.config.name not in BASELINE_MODELS)
        best = scored_models[0]
        return best if _is_significantly_higher(best.scores, personalized.scores) else personalized

    def _iter_candidates(self, winner: Trial) -> Iterator[Model]:
        """Yield the winner's own live model, the default one, and the best trials of live models that have time."""
        if self._has_time_for_member(winner):
            yield _get_own_live_config(winner)
        yield get_default_config(winner.model)
        best_by_model: dict[str, Trial] = {}
        for trial in self._history.ranked_trials:
            if trial.cost.is_live and trial.model.name in LIVE_MODELS:
                best_by_model.setdefault(trial.model.name, trial)
        for trial in list(best_by_model.values())[:_MAX_LIVE_TRIALS]:
            if self._has_time_for(trial, winner):
                yield _to_live_config(trial.model, winner.model)

    def _has_time_for(self, live_trial: Trial, winner: Trial) -> bool:
        workload = self._history.workload
        spare_seconds = self._history.budget.max_remaining_seconds - workload.estimate_final_seconds(
            winner.cost
        )
        return workload.estimate_live_model_seconds(live_trial.cost) < spare_seconds

    def _has_time_for_member(self, winner: Trial) -> bool:
        """A winner with a bounded fit has paid for its live member on a sample, but a live model needs all data."""
        if winner.live_member is None or not winner.cost.has_bounded_fit:
            return True
        trials = (
            trial for trial in self._history.ranked_trials if trial.model.name == winner.live_member.name
        )
        return (trial := next(trials, None)) is None or self._has_time_for(trial, winner)

    def _find_substitute(self) -> Trial | None:
        """Return the best feasible trial that has the rating parameters of the default live model."""
        rating_params = self._default_config.get_params(RatingParameters)
        return next(
            (
                trial
                for trial in self._history.ranked_trials
                if trial.model.get_params(RatingParameters) == rating_params
                and (trial.coverage or 0) >= self._objective.min_coverage
                and self._history.is_affordable(trial)
            ),
            None,
        )

    def _score_visitors(self, config: Model) -> np.ndarray:
        """Return no scores if `config` cannot be fitted, or if the validation data has no visitor request."""
        key = config.name + config.model_dump_json()
        if key not in self._scores:
            try:
                with suppress_logging():
                    self._scores[key] = self._scorer.score(config)
            except HiersqlError as error:
                logger.warning(f"{config.name} could not be scored for visitors: {error}")
                self._scores[key] = np.empty(0)
        return self._scores[key]


def _get_own_live_config(trial: Trial) -> Model:
    """Return the live model of the trial's recommender without the parameter `live_model`."""
    if trial.live_member is not None:
        return _to_live_config(trial.live_member, trial.model)
    return trial.model if trial.cost.is_live else get_default_config(trial.model)


def _to_live_config(config: Model, winner_config: Model) -> Model:
    return inherit_parameters(parse_live_model(serialize_member(config)), winner_config)


def _is_same_config(config: Model, other_config: Model) -> bool:
    return serialize_member(config) == serialize_member(other_config)


def _is_significantly_higher(scores: np.ndarray, other_scores: np.ndarray) -> bool:
    differences = scores - other_scores
    return bool(differences.mean() > _MIN_STANDARD_ERRORS * differences.std() / np.sqrt(len(differences)))
