"""The driver's data source, which runs queries over external interactions on the cluster."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from datetime import datetime
from math import floor
from typing import Any

import numpy as np
import polars as pl

from hiersql.backends.spark.partitions import PartitionedInteractions, PartitionSource
from hiersql.datasets.loader import to_datetime, to_microseconds
from hiersql.datasets.source import DataSource
from hiersql.datasets.user_sample import UserSample
from hiersql.db import Session
from hiersql.utils.memory import check_available_memory

# Covers a row in a frame, in a matrix, and in the copies that a fit makes of the matrix.
BYTES_PER_ROW = 64
_BIN_COUNT = 1 << 16


def check_driver_memory(row_count: int, description: str) -> None:
    check_available_memory(
        BYTES_PER_ROW * row_count,
        f"{description} on the driver",
        "Choose item_knn, rp3beta, ease, als or association, which are fitted on the cluster.",
    )


class DriverSource(DataSource):
    """Reads the snapshot, so that the warehouse is not locked during a job, and writes the warehouse."""

    def __init__(self, interactions: PartitionedInteractions) -> None:
        super().__init__(interactions.snapshot)
        self.interactions = interactions
        self._cached_source: UserSample | None = None

    def write(self) -> AbstractContextManager[Session]:
        return self.interactions.store.write()

    def cache_interactions(self) -> None:
        if self.interactions.is_external:
            with self.read() as db:
                self._cached_source = UserSample(DriverSource(self.interactions), self.read_user_keys(db))

    def read_guests(self, db: Session, query: str, **params: Any) -> list[pl.DataFrame]:
        if self._cached_source:
            return self._cached_source.read_guests(db, query, **params)
        return super().read_guests(db, query, **params)

    def read_by_user(
        self, db: Session, query: str, user_keys: np.ndarray, **params: Any
    ) -> list[pl.DataFrame]:
        if not self.interactions.is_external:
            return super().read_by_user(db, query, user_keys, **params)
        if self._cached_source:
            return self._cached_source.read_by_user(db, query, user_keys, **params)
        with self.interactions.cluster.open_scope() as cluster:
            get_arguments = cluster.broadcast((user_keys, params))

            def read_partition(partition: PartitionSource) -> pl.DataFrame:
                all_keys, params = get_arguments()
                is_in_partition = np.isin(all_keys, partition.rows.users["user_key"].to_numpy())
                is_in_partition |= (all_keys <= 0) & partition.has_unknown_users
                with partition.read() as db:
                    return pl.concat(partition.read_by_user(db, query, all_keys[is_in_partition], **params))

            return self._collect_frames(read_partition, "the users' histories")

    def _collect_frames(
        self, read_partition: Callable[[PartitionSource], pl.DataFrame], description: str
    ) -> list[pl.DataFrame]:
        """Return each partition's frame. The first one estimates the size of all, since users are hashed."""
        frames = self.interactions.collect_partitions(read_partition)
        first_frame = next(frames)
        row_count = first_frame.height * self.interactions.partition_count
        check_driver_memory(row_count, f"About {row_count:,} rows of {description}")
        return [first_frame, *frames]

    def compute_time_quantile(self, db: Session, quantile: float, before: datetime | None = None) -> datetime:
        """Return exactly SQL's `quantile_disc`, by refining a histogram of the times down to one microsecond."""
        if not self.interactions.is_external:
            return super().compute_time_quantile(db, quantile, before)
        span = db.fetch_rows("datasets/get_time_span")[0]
        start = to_microseconds(span["earliest"])
        stop = to_microseconds(span["latest"]) + 1 if before is None else to_microseconds(before)
        rank = None  # of the quantile among the times in [start, stop), from 1
        while stop - start > 1:
            bin_width = (stop - start + _BIN_COUNT - 1) // _BIN_COUNT
            cumulative_counts = np.cumsum(_compute_time_histogram(self.interactions, start, stop, bin_width))
            if rank is None:
                time_count = cumulative_counts[-1]
                rank = max(1, time_count - floor(time_count - time_count * quantile))
            bin_index = int(np.searchsorted(cumulative_counts, rank))
            if bin_index:
                rank -= cumulative_counts[bin_index - 1]
            start += bin_index * bin_width
            stop = min(stop, start + bin_width)
        return to_datetime(start)


def _compute_time_histogram(
    interactions: PartitionedInteractions, start: int, stop: int, bin_width: int
) -> np.ndarray:
    """Count the interaction times in [start, stop) by bin. All arguments are in microseconds."""

    def count_times(partition: PartitionSource) -> np.ndarray:
        times = partition.rows.interactions["time"].drop_nulls().dt.epoch("us").to_numpy()
        times = times[(times >= start) & (times < stop)]
        return np.bincount((times - start) // bin_width, minlength=_BIN_COUNT)

    return sum(interactions.collect_partitions(count_times), np.zeros(_BIN_COUNT, np.int64))
