"""One command's use of Spark: its tasks, broadcasts, persisted RDDs and collected results."""

import gc
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, lru_cache
from importlib.metadata import version
from io import BytesIO
from math import ceil
from typing import Any

import polars as pl
import pyarrow as pa
from py4j.protocol import Py4JError
from pyspark import StorageLevel, TaskContext, cloudpickle
from pyspark.errors import PySparkException

from hiersql.backends.spark.errors import translate_error
from hiersql.backends.spark.session import SparkEngine
from hiersql.db.format import get_definitions_digest
from hiersql.utils import interface, parallel
from hiersql.utils.device import set_device
from hiersql.utils.errors import HiersqlError
from hiersql.version import VERSION

DEFAULT_PARTITION_ROWS = 2_000_000
_MIN_PARTITION_ROWS = 1000
_MAX_PARTITIONS_PER_FETCH = 8
_MAX_SERIALIZED_FRAME_ROWS = 500_000


class Cluster:
    """A Spark session with a scope: `cleanup` releases what was broadcast or persisted through this object."""

    def __init__(self, engine: SparkEngine, cleanup: ExitStack) -> None:
        self.engine = engine
        self.cleanup = cleanup

    @property
    def spark(self) -> Any:
        return self.engine.session

    @property
    def context(self) -> Any:
        return self.spark.sparkContext

    @property
    def max_partition_rows(self) -> int:
        """The number of interactions that a task holds in memory."""
        return int(self.spark.conf.get("spark.hiersql.shardRows", str(DEFAULT_PARTITION_ROWS)))

    def get_partition_count(self, row_count: int) -> int:
        count_for_parallelism = min(self.context.defaultParallelism, row_count // _MIN_PARTITION_ROWS)
        return max(1, count_for_parallelism, ceil(row_count / self.max_partition_rows))

    @contextmanager
    def open_scope(self) -> Iterator[Cluster]:
        """Yield the same cluster with a nested scope, which is released when the block ends."""
        with ExitStack() as cleanup:
            yield Cluster(self.engine, cleanup)

    def broadcast(self, value: Any) -> Callable[[], Any]:
        """Broadcast `value`, which may hold user-defined classes. Return a function that gives a task a copy."""
        broadcast = self.context.broadcast(cloudpickle.dumps(value))
        self.cleanup.callback(release_resource, broadcast.destroy)
        return lambda: cloudpickle.loads(broadcast.value)

    def persist(self, rdd: Any) -> Any:
        """Return `rdd`, cached on the executors' disks. Spark recomputes lost partitions."""
        self.cleanup.callback(release_resource, rdd.unpersist)
        return rdd.persist(StorageLevel.DISK_ONLY)

    def materialize(self, rdd: Any) -> Any:
        """Persist and compute `rdd`, so that concurrent tasks do not each compute the same partition."""
        self.persist(rdd).count()
        return rdd

    def collect(self, rdd: Any) -> Iterator[Any]:
        """Yield the elements in order. All partitions are computed in parallel, but fetched a few at a time."""
        partition_indices = range(rdd.getNumPartitions())
        with self.open_scope() as scope:
            if len(partition_indices) > _MAX_PARTITIONS_PER_FETCH:
                scope.materialize(rdd)
            for start in partition_indices[::_MAX_PARTITIONS_PER_FETCH]:
                batch = partition_indices[start : start + _MAX_PARTITIONS_PER_FETCH]
                yield from self.context.runJob(rdd, iter, list(batch))

    def collect_first(self, rdd: Any) -> Any:
        """Return the only element of the first partition. `RDD.first` stops reading, so Spark discards its worker."""
        return self.context.runJob(rdd, iter, [0])[0]


@contextmanager
def open_cluster(engine: SparkEngine) -> Iterator[Cluster]:
    """Yield the outermost scope of a command, and raise Spark's errors as `HiersqlError`."""
    try:
        with ExitStack() as cleanup:
            yield Cluster(engine, cleanup)
    except (Py4JError, PySparkException) as error:
        raise translate_error(error) from error


def release_resource(release: Callable[[], Any]) -> None:
    # If Spark has died, a failure here must not replace the exception that is already propagating.
    with suppress(Py4JError, OSError):
        release()


def wrap_task(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `function` for an executor: check its versions, limit its threads, and use the driver's interface."""
    driver_versions = _format_versions()
    is_command_line = interface.is_command_line()

    def run_task(*arguments: Any) -> Any:
        if _format_versions() != driver_versions:
            raise HiersqlError(
                f"An executor has {_format_versions()}, but the driver has {driver_versions}. "
                "Install the same versions on both."
            )
        if context := TaskContext.get():
            _prepare_worker(max(1, int(context.cpus())), len(sys.modules))
        with interface.set_interface(is_command_line=is_command_line):
            return function(*arguments)

    return run_task


@lru_cache(maxsize=1)
def _prepare_worker(thread_count: int, module_count: int) -> None:
    """Only an import adds a thread pool or long-lived objects, so `module_count` is part of the cache key."""
    parallel.set_thread_limit(thread_count)
    # Spark allots no GPU to these tasks.
    set_device("cpu")
    # PySpark runs a full garbage collection after each task, which would traverse all imported modules.
    gc.freeze()


@cache
def _format_versions() -> str:
    return f"hiersql {VERSION} (SQL {get_definitions_digest()[:8]}) with DuckDB {version('duckdb')}"


def shuffle_by_group(pairs: Any, group_count: int, reduce_group: Callable[[int, list[Any]], Any]) -> Any:
    """Shuffle an RDD of (group index, value). Partition g of the result holds `reduce_group(g, values)`."""
    return reduce_groups(pairs.partitionBy(group_count, int), reduce_group)


def reduce_groups(pairs: Any, reduce_group: Callable[[int, list[Any]], Any]) -> Any:
    """Like `shuffle_by_group`, for `pairs` that are partitioned by their group index already."""

    def reduce_partition(group_index: int, group_pairs: Iterator[tuple[int, Any]]) -> list[Any]:
        return [reduce_group(group_index, [value for _, value in group_pairs])]

    return pairs.mapPartitionsWithIndex(wrap_task(reduce_partition))


def serialize_frame(frame: pl.DataFrame) -> bytes:
    """Return `frame` as one binary value, which Spark moves without decoding its rows."""
    buffer = BytesIO()
    frame.write_parquet(buffer, compression="lz4", statistics=False)
    return buffer.getvalue()


def deserialize_frame(payload: bytes) -> pl.DataFrame:
    return pl.read_parquet(BytesIO(payload))


def to_spark_frame(cluster: Cluster, frames: Any, schema: str) -> Any:
    """Convert an RDD of polars frames to a Spark DataFrame, without a Python object per row."""

    def serialize_slices(frame: pl.DataFrame) -> list[tuple[bytes]]:
        return [(serialize_frame(rows),) for rows in frame.iter_slices(_MAX_SERIALIZED_FRAME_ROWS)]

    def deserialize_batches(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for batch in batches:
            for payload in batch.column(0):
                table = deserialize_frame(payload.as_py()).to_arrow()
                # polars exports large_string, and Spark expects string.
                fields = [
                    pa.field(field.name, pa.string()) if pa.types.is_large_string(field.type) else field
                    for field in table.schema
                ]
                yield from table.cast(pa.schema(fields)).to_batches()

    payloads = cluster.spark.createDataFrame(frames.flatMap(serialize_slices), "payload binary")
    return payloads.mapInArrow(wrap_task(deserialize_batches), schema)
