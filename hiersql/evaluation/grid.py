"""Grid evaluation with shared work: one dataset, one fit at the largest k, one scoring pass for all betas."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from hiersql.datasets.constraints import load_constraints
from hiersql.datasets.source import DataSource
from hiersql.evaluation.folds import Evaluator, Fold, MetricResults
from hiersql.models.base import Model, RatingParameters, TrainedModel
from hiersql.ranking.parameters import RankingParameters
from hiersql.ranking.ranker import Ranker
from hiersql.recommender import RankingVariant, Recommender

ConfigsById = Mapping[int, Model]


class FitResult(NamedTuple):
    """One fit on one fold, with the metrics of all configurations that share it."""

    trained: TrainedModel
    results: MetricResults


def group_by_dataset(configs: ConfigsById) -> list[ConfigsById]:
    """Group `configs` by the parameters that determine their folds."""
    return _group_by(configs, get_dataset_key)


def get_dataset_key(model: Model) -> str:
    return repr((model.get_params(RatingParameters), model.recommend_seen))


def group_by_fit(configs: ConfigsById) -> list[ConfigsById]:
    """Group `configs`, which have the same folds, by the parameters that determine their fit."""

    def get_fit_key(model: Model) -> Any:
        ignored_params: set[str] = set()
        if not model.fit_uses_ranking_params:
            ignored_params.update(RankingParameters.model_fields)
            if model.supports_k_truncation:
                ignored_params.add("k")
        return model.name, model.model_dump(exclude=ignored_params)

    return _group_by(configs, get_fit_key)


def fit_and_evaluate(
    source: DataSource, target: str, fold: Fold, evaluator: Evaluator, configs: ConfigsById, seed: int
) -> FitResult:
    """Fit once for a group from `group_by_fit`, and evaluate each of its configurations."""
    trained = get_max_k_config(configs).train(fold.train, seed)
    recommender = Recommender.from_dataset(trained, fold.train)
    return FitResult(trained, evaluate_configs(source, target, fold, evaluator, configs, recommender))


def evaluate_configs(
    source: DataSource,
    target: str,
    fold: Fold,
    evaluator: Evaluator,
    configs: ConfigsById,
    recommender: Recommender,
) -> MetricResults:
    variants = list(iter_ranking_variants(source, target, fold, configs, recommender.trained))
    return fold.evaluate(evaluator, recommender, variants)


def get_max_k_config(configs: ConfigsById) -> Model:
    """Return the configuration whose fit serves a whole group from `group_by_fit`."""
    return max(configs.values(), key=lambda model: _get_truncation_k(model) or 0)


def iter_ranking_variants(
    source: DataSource, target: str, fold: Fold, configs: ConfigsById, trained: TrainedModel
) -> Iterator[RankingVariant]:
    """Yield one variant for each group of `configs` that differ only in beta."""
    for same_constraints in _group_by(
        configs, lambda model: model.get_params(RankingParameters) | {"beta": None}
    ):
        first_config = next(iter(same_constraints.values()))
        constraints = load_constraints(
            source,
            target,
            first_config,
            fold.all_users,
            fold.as_of,
            fold.requests,
            hidden_titles=fold.hidden_titles,
            unknown_user_ids=dict(fold.unknown_users.rows()),
        )
        for same_k in _group_by(same_constraints, _get_truncation_k):
            models: Sequence[Model] = list(same_k.values())
            ranker = Ranker(
                trained.popularity, [model.beta for model in models], first_config.recommend_seen, constraints
            )
            yield RankingVariant(list(same_k), _get_truncation_k(models[0]), ranker)


class Stopwatch:
    def __init__(self) -> None:
        self._start_time = time.perf_counter()

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._start_time


def _get_truncation_k(model: Model) -> int | None:
    return model.model_dump(include={"k"})["k"] if model.supports_k_truncation else None


def _group_by(configs: ConfigsById, key: Callable[[Model], Any]) -> list[ConfigsById]:
    groups: dict[str, dict[int, Model]] = defaultdict(dict)
    for config_id, model in configs.items():
        groups[repr(key(model))][config_id] = model
    return list(groups.values())
