"""External Parquet interactions: listing their files, staging their rows on executors, and partitioning by user."""

import json
import pickle
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import pairwise
from typing import Any, NamedTuple
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
from pydantic import TypeAdapter
from pyspark.errors import AnalysisException
from pyspark.sql import functions as F
from pyspark.sql.types import StructField, StructType

from hiersql.backends.spark.cluster import (
    Cluster,
    deserialize_frame,
    reduce_groups,
    release_resource,
    serialize_frame,
    wrap_task,
)
from hiersql.backends.spark.session import get_root_cause
from hiersql.db import Session, Sql, open_in_memory_session
from hiersql.ingest.frames import open_frame
from hiersql.ingest.order_status import check_complete_orders, merge_partition_statuses
from hiersql.ingest.partitions import NULL_PARTITION_VALUE, select_partition_names
from hiersql.ingest.roles import Roles, normalize_column_name
from hiersql.ingest.row_status import count_rows_by_status
from hiersql.ingest.staged_source import InferredFormats, StagedSource, StagingRequest
from hiersql.ingest.staging import resolve_column_indices, stage_source
from hiersql.ingest.table import SourceTable
from hiersql.utils.errors import HiersqlError
from hiersql.utils.interface import format_command, format_option
from hiersql.utils.logging import logger

_BAD_ROWS_HINT = "Fix them, or filter them out when the files are written."
_NANOS_AS_LONG_KEY = "spark.sql.legacy.parquet.nanosAsLong"
# The metadata key of a schema's field whose values are in directory names, in a source that is read recursively.
_PARTITION_FLAG = "hive_partition"
# The output of `mapInArrow`: a partition index and a pickled object.
_PAYLOAD_SCHEMA = pa.schema({"partition_index": pa.int32(), "payload": pa.binary()})
_PAYLOAD_DDL = "partition_index int, payload binary"


class File(NamedTuple):
    path: str
    size: int  # bytes
    modified: int  # microseconds since the epoch


@dataclass(frozen=True)
class ParquetSource:
    """The files of one load and how they are read. Stored as JSON in `_hiersql.outside_logs.source`."""

    location: str
    nested: bool  # read recursively, without Spark's discovery of Hive partitions
    schema: str  # the Spark schema as JSON
    files: dict[int, File]  # by the hash of their path
    request: StagingRequest
    conventions: InferredFormats

    def to_json(self) -> str:
        return TypeAdapter(ParquetSource).dump_json(self).decode()

    @staticmethod
    def from_json(text: str) -> ParquetSource:
        return TypeAdapter(ParquetSource).validate_json(text)

    def with_inferred_formats(self, staged: StagedSource) -> ParquetSource:
        """Return a copy with `staged.formats` as explicit options, so later reads do not depend on batch boundaries."""
        options = self.request.options
        options = replace(
            options,
            portion_scale=options.portion_scale or staged.formats.portion_scale or 1.0,
            date_order=options.date_order or staged.formats.date_order,
        )
        return replace(self, request=replace(self.request, options=options))


class RowBatch(NamedTuple):
    """The rows of one staged chunk that belong to one partition."""

    source_index: int
    rows: bytes
    status_counts: dict[str, int]  # of the entire chunk in its first batch, and empty in the others
    has_status: bool = False  # whether the source has the role status


def discover_files(cluster: Cluster, location: str, request: StagingRequest) -> ParquetSource:
    """Return a source with all files that are now at `location`."""
    frame, is_nested = open_parquet(cluster, location, request.roles)
    return ParquetSource(
        location, is_nested, frame.schema.json(), _list_files(frame), request, InferredFormats()
    )


def open_parquet(cluster: Cluster, location: str, roles: Roles | None = None) -> tuple[Any, bool]:
    """Return the files as a Spark DataFrame, and whether finding all of them needs a recursive lookup."""
    try:
        recursive_frame = _create_reader(cluster).parquet(
            location, mergeSchema=True, recursiveFileLookup=True
        )
    except AnalysisException as error:
        raise HiersqlError(f"Spark cannot read {location} as Parquet: {get_root_cause(error)}") from error
    try:
        partitioned_frame = _create_reader(cluster).parquet(location, mergeSchema=True)
    except AnalysisException:
        return recursive_frame, True
    file_paths = recursive_frame.inputFiles()
    if len(partitioned_frame.inputFiles()) != len(file_paths):
        return recursive_frame, True
    directory_names = re.findall("/([^/=]+)=[^/]*(?=/)", unquote(file_paths[0])) if file_paths else []
    fields = {
        field.name: field for field in partitioned_frame.schema if field.name not in recursive_frame.columns
    }
    kept_names = select_partition_names(
        [*directory_names, *fields], recursive_frame.columns, roles or Roles()
    )
    if {*directory_names, *fields} <= set(kept_names):
        return partitioned_frame, False
    # Spark's own partitioning would let a directory overwrite a column of the files.
    kept_fields = [
        StructField(name, field.dataType, metadata={_PARTITION_FLAG: True})
        for name, field in fields.items()
        if name in kept_names
    ]
    return _add_partition_columns(recursive_frame, kept_fields), True


def _add_partition_columns(frame: Any, fields: Iterable[StructField]) -> Any:
    """Return `frame` with those of `fields` that are flagged as partitions, parsed from the path of each row's file."""

    def decode(text: Any) -> Any:
        return F.url_decode(F.replace(text, F.lit("+"), F.lit("%2B")))

    for field in fields:
        if _PARTITION_FLAG in field.metadata:
            pattern = f".*/{re.escape(field.name)}=([^/]*)/"
            # The path is a URL, and Hive escapes the value once more.
            text = decode(F.regexp_extract(decode(F.col("_metadata.file_path")), pattern, 1))
            value = F.nullif(text, F.lit(NULL_PARTITION_VALUE)).cast(field.dataType)
            frame = frame.withColumn(field.name, value.alias(field.name, metadata=field.metadata))
    return frame


def open_frames(cluster: Cluster, sources: Sequence[ParquetSource]) -> list[Any]:
    """Return a DataFrame per source. Raise if a file changed since its load, which invalidates the fingerprint."""
    frames = []
    known_file_ids = {file_id for source in sources for file_id in source.files}
    for source in sources:
        schema = StructType.fromJson(json.loads(source.schema))
        reader = _create_reader(cluster).schema(schema)
        try:
            frame = reader.parquet(source.location, recursiveFileLookup=source.nested)
            current_files = _list_files(frame)
        except AnalysisException:
            current_files = {}
        for file_id, file in source.files.items():
            if current_files.get(file_id) != file:
                raise HiersqlError(
                    f"{file.path} has changed or was deleted since it was loaded. Load the interactions again, "
                    f"with {format_option('replace', True)} and {format_option('engine', 'spark')}."
                )
        if new_file_ids := current_files.keys() - known_file_ids:
            logger.warning(
                f"{source.location} has {len(new_file_ids):,} new files. "
                f"They are ignored until you run {format_command('load')} with {format_option('append', True)}."
            )
            known_file_ids |= new_file_ids
        if len(current_files) > len(source.files):
            frame = frame.where(
                F.col("_metadata.file_path").isin([file.path for file in source.files.values()])
            )
        frames.append(_select_role_columns(_add_partition_columns(frame, schema), source))
    return frames


def probe_formats(cluster: Cluster, source: ParquetSource, frame: Any) -> StagedSource:
    """Stage the first chunk of `frame` on an executor, to infer the portion scale and the date order."""
    max_rows = cluster.max_partition_rows

    def stage_first_chunk(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for _, staged, _ in _iter_staged_chunks(source, batches, max_rows):
            staged.table.frames = {}
            staged.table.name = source.location
            yield pa.record_batch([[0], [pickle.dumps(staged)]], _PAYLOAD_SCHEMA)
            return

    return pickle.loads(frame.mapInArrow(wrap_task(stage_first_chunk), _PAYLOAD_DDL).first().payload)


def shuffle_by_user(
    cluster: Cluster, sources: Sequence[ParquetSource], frames: Sequence[Any], partition_count: int
) -> Any:
    """Return an RDD for `map_row_batches`, partitioned by the hash of the user. It may outlive `cluster`'s scope."""
    max_rows = cluster.max_partition_rows

    def create_split_task(source_index: int, source: ParquetSource) -> Callable[..., Any]:
        def split_rows(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
            for db, staged, file_id in _iter_staged_chunks(source, batches, max_rows):
                rows = db.fetch_frame(
                    "spark_ingest/read_staged_rows",
                    partition_count=partition_count,
                    source_index=source_index,
                    file_id=file_id,
                    order_columns=Sql(
                        _select_order_columns(bool(staged.order_roles))
                        + (", status" if "status" in staged.order_roles else "")
                    ),
                )
                groups = rows.partition_by("partition_index", as_dict=True, include_key=False)
                # A chunk without valid rows still has status counts to send.
                groups = groups or {(0,): rows.drop("partition_index")}
                payloads = [
                    pickle.dumps(
                        RowBatch(
                            source_index,
                            serialize_frame(group),
                            {} if index else staged.status_counts,
                            "status" in staged.order_roles,
                        )
                    )
                    for index, group in enumerate(groups.values())
                ]
                yield pa.record_batch([[key[0] for key in groups], payloads], _PAYLOAD_SCHEMA)

        return wrap_task(split_rows)

    payload_frames = [
        frame.mapInArrow(create_split_task(source_index, source), _PAYLOAD_DDL)
        for source_index, (source, frame) in enumerate(zip(sources, frames, strict=True))
    ]
    pairs = reduce(lambda first, second: first.union(second), payload_frames).rdd.map(tuple)
    return pairs.partitionBy(partition_count, int)


def map_row_batches(shuffled_rows: Any, function: Callable[[int, list[RowBatch]], Any]) -> Any:
    """Return an RDD with `function(partition_index, batches)` for each partition of `shuffle_by_user`."""
    return reduce_groups(
        shuffled_rows, lambda index, payloads: function(index, list(map(pickle.loads, payloads)))
    )


def restage_partition(db: Session, batches: list[RowBatch], may_overlap: bool, has_orders: bool) -> None:
    """Create the table `staged` from one partition's `batches`. With `may_overlap`, mark duplicates across files."""
    db.execute("spark_ingest/create_staged")
    if has_orders:
        db.execute("spark_ingest/add_order_columns")
    db.execute("staging/create_valid_rows_macro")
    for batch in batches:
        db.execute("spark_ingest/insert_staged", batch_rows=deserialize_frame(batch.rows))
    if any(batch.has_status for batch in batches):
        merge_partition_statuses(db)
    if may_overlap:
        db.execute(
            "spark_ingest/mark_overlap",
            order_columns=_select_order_columns(has_orders),
            has_basket=Sql("basket IS NOT NULL" if has_orders else "false"),
        )


def _select_order_columns(has_orders: bool) -> Sql:
    return Sql(", basket, quantity, price" if has_orders else "")


def _create_reader(cluster: Cluster) -> Any:
    """Spark has no type for the nanosecond timestamps that pandas writes, so they are read as integer epochs."""
    config = cluster.spark.conf
    cluster.cleanup.callback(
        release_resource, partial(config.set, _NANOS_AS_LONG_KEY, config.get(_NANOS_AS_LONG_KEY))
    )
    config.set(_NANOS_AS_LONG_KEY, "true")
    return cluster.spark.read


def _list_files(frame: Any) -> dict[int, File]:
    path = F.col("_metadata.file_path")
    modified = F.unix_micros("_metadata.file_modification_time")
    rows = frame.select(F.xxhash64(path), path, "_metadata.file_size", modified).distinct().collect()
    return {file_id: File(*fields) for file_id, *fields in rows}


def _get_column_names(source: ParquetSource) -> list[str]:
    return [field["name"] for field in json.loads(source.schema)["fields"]]


def _select_role_columns(frame: Any, source: ParquetSource) -> Any:
    """Return `frame` with NULL in the columns without a role, and two more columns: the file id and the row index."""
    names = _get_column_names(source)
    indices = resolve_column_indices(SourceTable(source.location, Sql(""), names, []), source.request)
    if "watched" in indices and "duration" not in indices:
        raise HiersqlError(
            f"{source.location}: on Spark, the time watched needs its duration in the same files, not in the items. "
            "Add that column, or one with the portion."
        )
    columns = [
        F.col("`" + name.replace("`", "``") + "`")
        # A time of day is joined to a date column.
        if index in indices.values() or "date" in normalize_column_name(name)
        else F.lit(None).cast("boolean")
        for index, name in enumerate(names)
    ]
    columns += [F.xxhash64("_metadata.file_path"), F.col("_metadata.row_index")]
    return frame.select(*(column.alias(f"c{index}") for index, column in enumerate(columns)))


def _iter_staged_chunks(
    source: ParquetSource, batches: Iterable[pa.RecordBatch], max_rows: int
) -> Iterator[tuple[Session, StagedSource, int]]:
    """Stage each chunk in turn. Yield the session that has its table `staged`, the staging result and the file id."""
    names = _get_column_names(source)
    with open_in_memory_session() as db:
        for file_id, rows in _iter_file_chunks(batches, max_rows):
            table = open_frame(db, rows.select(range(len(names))).rename_columns(names))
            table.name = source.files[file_id].path
            row_indices = rows[-1]
            table.first_line = row_indices[0].as_py() + 1
            staged = stage_source(db, table, source.request, source.conventions)
            count_rows_by_status(db, staged, skip_bad_rows=False, hint=_BAD_ROWS_HINT)
            check_complete_orders(db, staged)
            yield db, staged, file_id


def _iter_file_chunks(batches: Iterable[pa.RecordBatch], max_rows: int) -> Iterator[tuple[int, pa.Table]]:
    """Yield (file id, rows) for consecutive rows of one file. A chunk exceeds `max_rows` by less than one batch."""
    pending: list[pa.RecordBatch] = []
    file_id = 0
    for batch in batches:
        file_ids = batch.column(batch.num_columns - 2).to_numpy()
        file_starts = np.flatnonzero(file_ids[1:] != file_ids[:-1]) + 1
        for start, stop in pairwise(np.unique([0, *file_starts, len(file_ids)])):
            if pending and (file_ids[start] != file_id or sum(map(len, pending)) >= max_rows):
                yield file_id, pa.Table.from_batches(pending)
                pending = []
            file_id = int(file_ids[start])
            pending.append(batch[start:stop])
    if pending:
        yield file_id, pa.Table.from_batches(pending)
