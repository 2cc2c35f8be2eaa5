"""The interactions, partitioned by user. A task reads its partition through a `DataSource`."""

import atexit
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple
from uuid import uuid4

import polars as pl
from pyspark import SparkFiles

from hiersql.backends.spark import parquet
from hiersql.backends.spark.cluster import Cluster, wrap_task
from hiersql.datasets.source import DataSource
from hiersql.db import Session, Sql, Store
from hiersql.ingest import orders
from hiersql.utils.atomic_write import create_temporary_directory

# An executor that joins late fetches every file ever added to the session. A snapshot is therefore truncated when
# its command ends, and deleted only at process exit.
_snapshot_directories = ExitStack()
atexit.register(_snapshot_directories.close)


class PartitionRows(NamedTuple):
    """A partition's rows of the tables `user_keys` and `interactions`."""

    partition_index: int
    users: pl.DataFrame
    interactions: pl.DataFrame
    guests: pl.DataFrame | None = None  # for an external log of orders, its share of the guests' baskets

    def filter_users(self, predicate: pl.Expr) -> PartitionRows:
        return self._replace(
            users=self.users.filter(predicate), interactions=self.interactions.filter(predicate)
        )


class PartitionSource(DataSource):
    """The warehouse snapshot with the interactions of one partition of the users. A rule still reads all tables."""

    def __init__(self, snapshot_name: str, rows: PartitionRows) -> None:
        super().__init__(Store(SparkFiles.get(snapshot_name)))
        self.rows = rows
        self.has_unknown_users = rows.partition_index == 0

    def select_users(self, user_keys: Any) -> PartitionSource:
        is_selected = pl.col("user_key").is_in(pl.Series(user_keys).implode())
        return PartitionSource(self.store.path.name, self.rows.filter_users(is_selected))

    def get_interactions_params(self) -> dict[str, Any]:
        params = super().get_interactions_params() | {
            "interactions": Sql("partition_interactions"),
            "partition_interactions": self.rows.interactions,
        }
        if self.rows.guests is not None:
            params |= {"guests": Sql("partition_guests"), "partition_guests": self.rows.guests}
        return params

    def read_guests(self, db: Session, query: str, **params: Any) -> list[pl.DataFrame]:
        """The guests that are stored in the warehouse belong to the first partition."""
        if self.rows.guests is None and self.rows.partition_index:
            return []
        return super().read_guests(db, query, **params)

    def _filter_users(self, users: pl.DataFrame) -> pl.DataFrame:
        return users.join(self.rows.users, on="user_key", how="semi", maintain_order="left")

    def _get_mean_history_length(self, db: Session) -> float:
        return self.rows.interactions.height / (self.rows.users.height + 1)


class PartitionedInteractions:
    """A snapshot of the warehouse at the start of a command, with its interactions on the cluster."""

    def __init__(self, cluster: Cluster, store: Store) -> None:
        self.cluster = cluster
        self.store = store
        directory = _snapshot_directories.enter_context(create_temporary_directory())
        self.snapshot = Store(directory / f"hiersql-{uuid4().hex}", store.memory)
        cluster.cleanup.callback(self.snapshot.path.write_bytes, b"")
        with store.read() as db:
            self.row_count: int = db.fetch_value("external/count_interactions")
            self._external_loads = db.fetch_rows("external/list_sources")
            self._has_orders = bool(orders.list_stored_roles(db))
            shutil.copyfile(store.path, self.snapshot.path)
            # A crash may have left committed changes in the write-ahead log.
            wal_path = Path(f"{store.path.resolve()}.wal")
            if has_wal := wal_path.exists():
                shutil.copyfile(wal_path, f"{self.snapshot.path}.wal")
        if has_wal:
            with self.snapshot.open_connection(is_writable=True) as connection:
                self.snapshot.execute(connection, "CHECKPOINT warehouse")

    @property
    def is_external(self) -> bool:
        return bool(self._external_loads)

    @property
    def partition_count(self) -> int:
        return self._partitions.getNumPartitions()

    def map_partitions(self, function: Callable[[PartitionSource], Any]) -> Any:
        """Return an RDD with one element per partition: the result of `function` on it."""
        snapshot_name = self.snapshot.path.name
        return self._partitions.map(wrap_task(lambda rows: function(PartitionSource(snapshot_name, rows))))

    def collect_partitions(self, function: Callable[[PartitionSource], Any]) -> Iterator[Any]:
        return self.cluster.collect(self.map_partitions(function))

    @cached_property
    def _partitions(self) -> Any:
        """A persisted RDD of `PartitionRows`."""
        cluster = self.cluster
        cluster.context.addFile(str(self.snapshot.path))
        snapshot_name = self.snapshot.path.name
        partition_count = cluster.get_partition_count(self.row_count)
        has_orders = self._has_orders
        # A guest's duplicate row was counted as anonymous.
        has_duplicates = has_orders or any(load["duplicate"] for load in self._external_loads)

        def read_partition(
            index: int, external_batches: list[parquet.RowBatch] | None = None
        ) -> PartitionRows:
            with Store(SparkFiles.get(snapshot_name)).read() as db:
                users = db.fetch_frame("spark_partitions/list_users", shard=index, shards=partition_count)
                if external_batches is None:
                    interactions = db.fetch_frame("spark_partitions/read_interactions", chosen_users=users)
                    return PartitionRows(index, users, interactions)
                parquet.restage_partition(db, external_batches, has_duplicates, has_orders)
                db.execute("loads/key_interactions")
                if not has_orders:
                    return PartitionRows(
                        index, users, db.fetch_frame("spark_partitions/read_keyed_interactions")
                    )
                db.execute("orders/key_guests")
                return PartitionRows(
                    index,
                    users,
                    _read_order_rows(db, "keyed_interactions"),
                    _read_order_rows(db, "keyed_guests"),
                )

        if not self.is_external:
            indices = cluster.context.parallelize(range(partition_count), partition_count)
            return cluster.persist(indices.map(wrap_task(read_partition)))
        sources = [parquet.ParquetSource.from_json(load["source"]) for load in self._external_loads]
        frames = parquet.open_frames(cluster, sources)
        # The shuffle depends only on the files, so the session's next command can reuse its output.
        key = (partition_count, *(load["source"] for load in self._external_loads))
        if key not in cluster.engine.shuffled_logs:
            cluster.engine.shuffled_logs = {
                key: parquet.shuffle_by_user(cluster, sources, frames, partition_count)
            }
        return cluster.persist(parquet.map_row_batches(cluster.engine.shuffled_logs[key], read_partition))


def _read_order_rows(db: Session, keyed_rows: str) -> pl.DataFrame:
    """Return `keyed_rows` as a warehouse would store them. A user's returns are in the partition of their purchases."""
    db.execute("spark_partitions/create_order_rows")
    orders.insert_rows(db, Sql("order_rows"), Sql(keyed_rows))
    return db.fetch_frame("spark_partitions/read_order_rows")
