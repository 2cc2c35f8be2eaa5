"""The backend that runs on a Spark cluster."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import polars as pl

from hiersql.backends.base import Backend
from hiersql.backends.load_job import LoadRequest, run_load
from hiersql.backends.spark import recommendations
from hiersql.backends.spark.cluster import open_cluster
from hiersql.backends.spark.driver import DriverSource
from hiersql.backends.spark.evaluation import SparkEvaluation
from hiersql.backends.spark.ingest import SparkLoader
from hiersql.backends.spark.partitions import PartitionedInteractions
from hiersql.backends.spark.session import SparkEngine
from hiersql.backends.spark.training import SparkTrainingSet
from hiersql.db import Session, Store
from hiersql.evaluation.request import EvaluationRequest
from hiersql.evaluation.runs import Evaluation
from hiersql.models.base import Model
from hiersql.serving.recommendations import ListRequest, Recommendations
from hiersql.serving.training import train_recommender


class SparkBackend(Backend):
    def __init__(self, store: Store, engine: SparkEngine) -> None:
        super().__init__(store)
        self.engine = engine

    def load(self, request: LoadRequest) -> pl.DataFrame:
        with open_cluster(self.engine) as cluster:
            return run_load(self.store, request, partial(SparkLoader, cluster))

    @contextmanager
    def open_evaluation(self, request: EvaluationRequest) -> Iterator[Evaluation]:
        with self.open_source() as source:
            yield SparkEvaluation(source, request)

    def train(
        self,
        name: str,
        model: Model,
        target: str,
        seed: int,
        before_commit: Callable[[Session], None] | None = None,
    ) -> None:
        with self.open_source() as source:
            train_recommender(source, SparkTrainingSet, name, model, target, seed, before_commit)

    def compute_recommendations(self, request: ListRequest) -> Recommendations:
        with self.open_source() as source:
            return recommendations.collect_recommendations(source, request)

    def write_recommendations(
        self, request: ListRequest, output_directory: str | os.PathLike[str]
    ) -> pl.DataFrame:
        with self.open_source() as source:
            return recommendations.write_recommendations(source, request, output_directory)

    @contextmanager
    def open_source(self) -> Iterator[DriverSource]:
        with open_cluster(self.engine) as cluster:
            yield DriverSource(PartitionedInteractions(cluster, self.store))
