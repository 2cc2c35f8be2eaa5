"""The training set of a recommender, partitioned over the cluster."""

from dataclasses import replace
from functools import cached_property

import polars as pl

from hiersql.backends.spark import als, estimators
from hiersql.backends.spark.driver import DriverSource
from hiersql.backends.spark.matrix import MatrixPartition, collect_column_statistics
from hiersql.backends.spark.partitions import PartitionSource
from hiersql.datasets import load_dataset
from hiersql.models.base import Diagnostics, Model, TrainedModel
from hiersql.models.factorization.als import ALSScorer
from hiersql.recommender import Recommender
from hiersql.serving.state_refresh import compute_candidates
from hiersql.serving.training import LocalTrainingSet


class SparkTrainingSet:
    def __init__(self, source: DriverSource, target: str, model: Model) -> None:
        self._source = source
        self._target = target
        self._model = model
        self._matrix = collect_column_statistics(
            source.interactions,
            target,
            model,
            lambda partition, title_keys: MatrixPartition(
                load_dataset(partition, target, model, title_keys=title_keys)
            ),
        )
        self.title_keys = self._matrix.title_keys
        self.rating_count = self._matrix.entry_count

    def warn_about_config(self) -> None:
        self._matrix.log_config_warnings()

    def fit(self, seed: int) -> tuple[Recommender, Diagnostics]:
        matrix, interactions = self._matrix, self._source.interactions
        if estimators.has_distributed_fit(self._model):
            trained = estimators.fit_on_cluster(matrix, self._model, seed)
        elif estimators.is_fitted_on_sample(self._model, matrix):
            trained = estimators.fit_on_sample(self._source, matrix, self._model, seed)
        else:
            estimators.announce_driver_fit(matrix, self._model)
            return self._driver_set.fit(seed)
        # User vectors serve only SQL calls for a user, which need the interactions in the warehouse.
        if isinstance(trained.scorer, ALSScorer) and not interactions.is_external:
            trained = replace(
                trained, scorer=als.add_user_vectors(interactions.cluster, matrix, trained.scorer)
            )
        return estimators.create_recommender(matrix, trained, lambda: self._driver_set.data), {}

    def fit_live_model(self, config: Model) -> TrainedModel:
        return estimators.fit_live_model_on_cluster(self._matrix, lambda: self._driver_set.data, config)

    @cached_property
    def _driver_set(self) -> LocalTrainingSet:
        return LocalTrainingSet(self._source, self._target, self._model)

    def compute_candidates(self, recommender: Recommender) -> pl.DataFrame | None:
        interactions, target = self._source.interactions, self._target
        if interactions.is_external:
            return None
        get_recommender = interactions.cluster.broadcast(replace(recommender, live_model=None))

        def compute_partition(partition: PartitionSource) -> pl.DataFrame:
            recommender = get_recommender()
            data = load_dataset(
                partition, target, recommender.trained.model, title_keys=recommender.title_keys
            )
            return compute_candidates(partition, target, recommender, data)

        return pl.concat(interactions.collect_partitions(compute_partition)).sort("user_key")
