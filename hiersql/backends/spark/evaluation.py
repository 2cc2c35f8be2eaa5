"""Evaluation on Spark: each partition scores its own test users, and the driver computes the means."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import polars as pl

from hiersql.backends.spark import estimators
from hiersql.backends.spark.costs import ClusterCosts
from hiersql.backends.spark.driver import DriverSource
from hiersql.backends.spark.holdout import PartitionedRandomSplitter, check_holdout_rules
from hiersql.backends.spark.matrix import DistributedMatrix, MatrixPartition, collect_column_statistics
from hiersql.backends.spark.partitions import PartitionSource
from hiersql.datasets.source import DataSource
from hiersql.evaluation import grid
from hiersql.evaluation.backend_costs import BackendCapacity, BackendFit
from hiersql.evaluation.folds import Evaluator, Fold, MetricResults, open_evaluator
from hiersql.evaluation.request import EvaluationRequest
from hiersql.evaluation.runs import Evaluation
from hiersql.evaluation.splitters import HoldoutSplitter, RandomSplitter, Splitter
from hiersql.models.base import Diagnostics, Model, TrainedModel
from hiersql.recommender import Recommender
from hiersql.utils.interface import format_option
from hiersql.utils.memory import check_available_memory

# The memory of one row of `user_metrics`, including the copies made while it is stored.
_BYTES_PER_RESULT = 400


@dataclass(frozen=True, eq=False)
class DistributedFold:
    source: DriverSource
    splitter: Splitter
    get_splitter: Callable[[], Splitter]  # the broadcast `splitter`
    model: Model
    number: int
    matrix: DistributedMatrix

    @cached_property
    def driver_fold(self) -> Fold:
        return self.splitter.create_fold(self.source, self.model, self.number)


class SparkEvaluation(Evaluation):
    is_distributed = True

    def __init__(self, source: DriverSource, request: EvaluationRequest) -> None:
        super().__init__(source, request)
        self._driver_source, self.interactions = source, source.interactions
        self._checked_model_names: set[str] = set()
        self._costs = ClusterCosts(source.interactions)

    def get_capacity(self) -> BackendCapacity:
        return self._costs.get_capacity()

    def estimate_fit(self, model: Model) -> BackendFit:
        return self._costs.estimate_fit(model)

    def create_folds(self, model: Model, should_warn: bool) -> list[DistributedFold]:
        splitter = self.splitter.prepare_folds(self.source, model)
        if isinstance(splitter, RandomSplitter):
            splitter = PartitionedRandomSplitter.from_splitter(splitter, self.interactions, model)
        get_splitter = self.interactions.cluster.broadcast(splitter)
        folds = [self._create_fold(splitter, get_splitter, model, number) for number in splitter.fold_numbers]
        if should_warn:
            folds[0].matrix.log_config_warnings()
        return folds

    def _create_fold(
        self, splitter: Splitter, get_splitter: Callable[[], Splitter], model: Model, number: int
    ) -> DistributedFold:
        def read_partition(partition: DataSource, title_keys: np.ndarray | None) -> MatrixPartition:
            fold = get_splitter().create_fold(partition, model, number, title_keys)
            return MatrixPartition(fold.train, fold.rated_title_keys, len(fold.test))

        matrix = collect_column_statistics(self.interactions, self.splitter.target, model, read_partition)
        self.splitter.check_fold(model, matrix.entry_count, matrix.test_user_count)
        return DistributedFold(self._driver_source, splitter, get_splitter, model, number, matrix)

    def fit_and_evaluate(
        self, fold: DistributedFold, evaluator: Evaluator, configs: grid.ConfigsById
    ) -> tuple[MetricResults, Diagnostics]:
        if isinstance(fold.splitter, RandomSplitter):
            check_holdout_rules(self.source, configs.values())
        result_count = fold.matrix.test_user_count * len(configs) * len(self.top_ns)
        check_available_memory(
            _BYTES_PER_RESULT * result_count,
            f"{result_count:,} per-user results",
            f"Reduce {format_option('test_users')}.",
        )
        model = grid.get_max_k_config(configs)
        if estimators.has_distributed_fit(model):
            trained = estimators.fit_on_cluster(fold.matrix, model, self.seed)
            return self._evaluate_partitions(fold, evaluator, configs, trained), {}
        if estimators.is_fitted_on_sample(model, fold.matrix):
            trained = estimators.fit_on_sample(fold.source, fold.matrix, model, self.seed)
            return self._evaluate_partitions(fold, evaluator, configs, trained), {}
        if model.name not in self._checked_model_names:
            estimators.announce_driver_fit(fold.matrix, model)
            self._checked_model_names.add(model.name)
        driver_fold = fold.driver_fold
        trained = model.train(driver_fold.train, self.seed)
        diagnostics = model.compute_diagnostics(
            trained.scorer, driver_fold.test, driver_fold.ground_truth_matrix, max(self.top_ns)
        )
        return self._evaluate_partitions(fold, evaluator, configs, trained), diagnostics

    def _evaluate_partitions(
        self, fold: DistributedFold, evaluator: Evaluator, configs: grid.ConfigsById, trained: TrainedModel
    ) -> MetricResults:
        # The task must not capture `self` or `fold`, which cannot be serialized.
        get_splitter, number = fold.get_splitter, fold.number
        evaluator_args = (self.top_ns, self.subsets, self.is_mixed_target)
        if isinstance(fold.splitter, HoldoutSplitter):
            recommender = estimators.create_recommender(fold.matrix, trained, lambda: fold.driver_fold.train)
        else:
            # Leave-one-out has no fallback, and broadcasting a live model would fit it.
            recommender = Recommender(trained, fold.matrix.title_keys, fold.matrix.user_counts)
        with self.interactions.cluster.open_scope() as cluster:
            get_task_args = cluster.broadcast(
                (configs, recommender, fold.matrix.rated_title_keys, evaluator_args)
            )
            user_frames, fold_titles = [], None
            covered_frames: list[pl.DataFrame] = []
            for result in self.interactions.collect_partitions(
                lambda partition: _evaluate_partition(partition, get_splitter(), number, *get_task_args())
            ):
                if result is not None:
                    user_scores, covered_titles, fold_titles = result
                    user_frames.append(user_scores)
                    # Merge incrementally, so that memory does not grow with the partition count.
                    ranks = pl.concat([*covered_frames, covered_titles])
                    covered_frames = [
                        evaluator.db.fetch_frame("spark_partitions/merge_first_ranks", ranks=ranks)
                    ]
        evaluator.db.execute(
            "spark_partitions/merge_results",
            partition_scores=pl.concat(user_frames),
            ranks=covered_frames[0],
            titles=fold_titles,
        )
        return evaluator.summarize(number, list(configs))


@dataclass(eq=False)
class _PartitionEvaluator(Evaluator):
    """Returns each title's best rank instead of the means, which the driver computes."""

    def summarize(self, fold_number: int, config_ids: Sequence[int]) -> MetricResults:
        return MetricResults(
            self.db.fetch_frame("spark_partitions/read_covered_titles"),
            self.db.fetch_frame("evaluator/read_user_metrics"),
        )


def _evaluate_partition(
    partition: PartitionSource,
    splitter: Splitter,
    fold_number: int,
    configs: grid.ConfigsById,
    recommender: Recommender,
    rated_title_keys: np.ndarray,
    evaluator_args: tuple[list[int], pl.DataFrame, bool],
) -> tuple[pl.DataFrame, pl.DataFrame, pl.DataFrame] | None:
    """Return the evaluator's tables `user_scores`, `covered_titles` and `fold_titles`, or None without test users."""
    source = partition if splitter.test_users is None else partition.select_users(splitter.test_users.keys)
    fold = replace(
        splitter.create_fold(source, recommender.trained.model, fold_number, recommender.title_keys),
        rated_title_keys=rated_title_keys,
        trained_title_keys=recommender.title_keys[~recommender.is_new],
    )
    if not len(fold.test):
        return None
    with open_evaluator(*evaluator_args) as base_evaluator:
        evaluator = _PartitionEvaluator(base_evaluator.db, *evaluator_args)
        covered_titles, user_scores = grid.evaluate_configs(
            source, splitter.target, fold, evaluator, configs, recommender
        )
        return user_scores, covered_titles, evaluator.db.fetch_frame("spark_partitions/read_fold_titles")
