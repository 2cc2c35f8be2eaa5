"""The rating matrix R, with its rows in the partitions. The driver holds only its columns and their totals."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from logging.handlers import BufferingHandler
from typing import Any, NamedTuple

import numpy as np

from hiersql.backends.spark.partitions import PartitionedInteractions, PartitionSource
from hiersql.data.dataset import Data
from hiersql.data.key_index import get_indices
from hiersql.datasets.source import DataSource
from hiersql.datasets.warnings import warn_about_config
from hiersql.models.base import Model
from hiersql.utils.logging import logger


class MatrixPartition(NamedTuple):
    """A partition's rows of R. For a fold, also its titles with a train or test rating, and its test user count."""

    train: Data
    rated_title_keys: np.ndarray = np.empty(0, np.int32)
    test_user_count: int = 0


# The second argument is the title keys of the columns. With None, the partition's own ratings determine them.
PartitionReader = Callable[[DataSource, np.ndarray | None], MatrixPartition]


@dataclass(frozen=True, eq=False)
class DistributedMatrix:
    interactions: PartitionedInteractions
    read_partition: PartitionReader
    title_keys: np.ndarray
    popularity: np.ndarray  # column sums
    capped_popularity: np.ndarray  # `Data.capped_popularity`
    user_counts: np.ndarray  # entries by column
    user_count: int  # users with a rating
    rated_title_keys: np.ndarray
    test_user_count: int
    reference_time: int | None  # `DatasetLoader.now`, which is the same in all partitions
    config_warnings: list[str]  # of `warn_about_config`, on the first partition

    def log_config_warnings(self) -> None:
        for message in self.config_warnings:
            logger.warning(message)

    @property
    def entry_count(self) -> int:
        return int(self.user_counts.sum())

    def map_partitions(self, function: Callable[[Data], Any]) -> Any:
        """Return an RDD of `function` applied to each partition's non-empty rows, with all columns of R."""
        # The closure must not capture `self`, which holds the SparkContext.
        read_partition, title_keys = self.read_partition, self.title_keys
        return self.interactions.map_partitions(
            lambda partition: function(read_partition(partition, title_keys).train.drop_empty_rows())
        )


class _PartitionStatistics(NamedTuple):
    title_keys: np.ndarray
    popularity: np.ndarray
    capped_popularity: np.ndarray
    user_counts: np.ndarray
    user_count: int
    rated_title_keys: np.ndarray
    test_user_count: int
    reference_time: int | None
    config_warnings: list[str]


def collect_column_statistics(
    interactions: PartitionedInteractions, target: str, model: Model, read_partition: PartitionReader
) -> DistributedMatrix:
    """Return the matrix whose columns are the union of the partitions' columns."""

    def compute_statistics(partition: PartitionSource) -> _PartitionStatistics:
        train, rated_title_keys, test_user_count = read_partition(partition, None)
        user_count = int(np.count_nonzero(train.history_lengths))
        return _PartitionStatistics(
            train.title_keys,
            train.popularity,
            train.capped_popularity,
            train.user_counts,
            user_count,
            rated_title_keys,
            test_user_count,
            train.loader.now,
            []
            if partition.rows.partition_index
            else _capture_config_warnings(partition, target, model, train),
        )

    with interactions.snapshot.read() as db:
        title_keys = db.fetch_frame("datasets/list_titles", target=target)["title_key"].to_numpy()
    is_column = np.zeros(len(title_keys), bool)
    popularity, capped_popularity = np.zeros((2, len(title_keys)), np.float64)
    user_counts = np.zeros(len(title_keys), np.int64)
    rated_title_keys = np.empty(0, np.int32)
    user_count = test_user_count = 0
    config_warnings = []
    for statistics in interactions.collect_partitions(compute_statistics):
        column_indices = get_indices(title_keys, statistics.title_keys)
        is_column[column_indices] = True
        popularity[column_indices] += statistics.popularity
        capped_popularity[column_indices] += statistics.capped_popularity
        user_counts[column_indices] += statistics.user_counts
        rated_title_keys = np.union1d(rated_title_keys, statistics.rated_title_keys)
        user_count += statistics.user_count
        test_user_count += statistics.test_user_count
        config_warnings += statistics.config_warnings
    return DistributedMatrix(
        interactions,
        read_partition,
        title_keys[is_column],
        popularity[is_column],
        capped_popularity[is_column],
        user_counts[is_column],
        user_count,
        rated_title_keys,
        test_user_count,
        statistics.reference_time,
        config_warnings,
    )


def _capture_config_warnings(source: PartitionSource, target: str, model: Model, data: Data) -> list[str]:
    """Return the messages of `warn_about_config`, since the user does not see an executor's log."""
    handler = BufferingHandler(capacity=100)
    logger.addHandler(handler)
    try:
        warn_about_config(source, target, model, data)
    finally:
        logger.removeHandler(handler)
    return [record.getMessage() for record in handler.buffer if record.levelno >= logging.WARNING]
