"""Fitting and scoring configurations on the validation fold."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from hiersql.datasets.source import DataSource
from hiersql.evaluation import grid
from hiersql.evaluation.folds import Evaluator, Fold
from hiersql.evaluation.runs import Evaluation
from hiersql.evaluation.splitters import Splitter
from hiersql.models.base import Model, get_sql_export
from hiersql.models.ensembles.boosting import import_lightgbm
from hiersql.models.neighborhood.weights import WeightMatrix
from hiersql.models.sql_export import STORED_LISTS
from hiersql.recommender import Recommender
from hiersql.tuning.costs import TrialCost
from hiersql.utils import timeout
from hiersql.utils.logging import suppress_logging

_MAX_CACHED_FOLDS = 4
_MAX_CACHED_RATINGS = 20_000_000
_MAX_TIMED_LISTS = 10_000
# Enough to compare the possible members of an ensemble.
_MAX_TIMED_MEMBER_LISTS = 1000


class ValidationResult(NamedTuple):
    """The result of one fit."""

    metrics: list[dict[str, float]]  # for each configuration, by metric name
    cost: TrialCost
    live_member: Model | None = None  # the member of an ensemble that serves its visitors
    combines_models: bool = False


class Validator:
    """Evaluates configurations, and caches the latest folds. `splitter` is nested in that of `evaluation`.

    It reads `sample` if that is given, and otherwise the source of `evaluation`.
    """

    def __init__(
        self,
        evaluation: Evaluation,
        splitter: Splitter,
        evaluator: Evaluator,
        sample: DataSource | None = None,
    ) -> None:
        self.evaluation = evaluation
        self.sample = sample
        self.source = sample or evaluation.source
        self.splitter = splitter
        self.evaluator = evaluator
        self._fold_cache: dict[str, Fold] = {}  # least recently used first
        self._load_seconds = 0.0  # of the latest fold

    def get_fold(self, config: Model) -> Fold:
        cache_key = grid.get_dataset_key(config)
        if cache_key in self._fold_cache:
            fold = self._fold_cache.pop(cache_key)
        else:
            while self._is_fold_cache_full():
                del self._fold_cache[next(iter(self._fold_cache))]
            start_time = timeout.get_time()
            with suppress_logging():
                fold = self.splitter.create_folds(self.source, config)[0]
            self._load_seconds = timeout.get_time() - start_time
        self._fold_cache[cache_key] = fold
        return fold

    def estimate_load_seconds(self, config: Model) -> float:
        return 0 if grid.get_dataset_key(config) in self._fold_cache else self._load_seconds

    def evaluate(self, configs: Sequence[Model]) -> ValidationResult:
        """Evaluate `configs`, which share one fit."""
        fold = self.get_fold(configs[0])
        configs_by_id = dict(enumerate(map(self.evaluation.apply_rule_overrides, configs)))
        if configs[0].size_schedule:
            # The import takes seconds, which the test and the refit do not pay again.
            import_lightgbm()
        start_time = timeout.get_time()
        trained = grid.get_max_k_config(configs_by_id).train(fold.train, self.evaluation.seed)
        recommender = Recommender.from_dataset(trained, fold.train)
        fit_end_time = timeout.get_time()
        results = grid.evaluate_configs(
            self.source, self.splitter.target, fold, self.evaluator, configs_by_id, recommender
        )
        rank_seconds = timeout.get_time() - fit_end_time
        scorer = trained.scorer
        ranks_all_users = get_sql_export(scorer) is STORED_LISTS
        cost = TrialCost(
            load_seconds=self._load_seconds,
            fit_seconds=fit_end_time - start_time,
            # Configurations share part of the scoring, so n of them take between 1 and n times as long as one.
            rank_seconds=rank_seconds / math.sqrt(len(configs)),
            weight_count=scorer.weights.nnz if isinstance(scorer, WeightMatrix) else 0,
            ranks_all_users=ranks_all_users,
            is_live=recommender.is_live,
            reuses_test_folds=grid.get_dataset_key(configs[0]) in (self.evaluation.fold_cache or ()),
            backend_fit=self.evaluation.estimate_fit(configs[0]),
            has_bounded_fit=has_bounded_fit(configs[0]),
            seconds_per_list=_time_lists(recommender, fold, ranks_all_users) if self.sample else None,
        )
        overall_metrics = results.metrics.filter(subset="all")
        metrics = [
            dict(overall_metrics.filter(config_id=config_id).select("metric", "value").rows())
            for config_id in configs_by_id
        ]
        live_member = scorer.get_live_member()
        live_config = None if live_member is None else live_member.model
        return ValidationResult(metrics, cost, live_config, scorer.combines_models)

    def _is_fold_cache_full(self) -> bool:
        rating_count = sum(fold.train.ratings.nnz for fold in self._fold_cache.values())
        return len(self._fold_cache) >= _MAX_CACHED_FOLDS or rating_count > _MAX_CACHED_RATINGS


def has_bounded_fit(config: Model) -> bool:
    return getattr(config, "max_ratings", None) is not None


def _time_lists(recommender: Recommender, fold: Fold, ranks_all_users: bool) -> float:
    """Return the seconds per stored list. Scaled from a sample to all users, a trial's fixed costs would dominate."""
    histories = fold.train.drop_empty_rows()
    histories = histories.slice_rows(
        0, min(len(histories), _MAX_TIMED_LISTS if ranks_all_users else _MAX_TIMED_MEMBER_LISTS)
    )
    start_time = timeout.get_time()
    recommender.compute_candidates(histories)
    return (timeout.get_time() - start_time) / len(histories)
