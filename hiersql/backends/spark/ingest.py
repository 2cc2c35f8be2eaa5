"""Loading interactions that stay in external Parquet files. The warehouse stores their ids, counts and fingerprint."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import polars as pl

from hiersql.backends.spark import parquet
from hiersql.backends.spark.cluster import Cluster
from hiersql.backends.spark.parquet import ParquetSource, RowBatch
from hiersql.databases.location import parse_location
from hiersql.db import Session, Sql, open_in_memory_session
from hiersql.ingest import catalog, fingerprints, keys, order_status, orders
from hiersql.ingest.anonymous import NULL_MARKERS
from hiersql.ingest.frames import open_frame
from hiersql.ingest.loader import Loader, check_consistent_portions
from hiersql.ingest.options import Columns, ReadOptions, Source
from hiersql.ingest.role_inference import SAMPLE_ROW_COUNT
from hiersql.ingest.sources import PARQUET_MAGIC, expand_source
from hiersql.ingest.staged_source import InferredFormats, StagedSource, StagingRequest
from hiersql.ingest.staging import with_inferred_roles
from hiersql.utils.errors import HiersqlError, InvalidArgumentError
from hiersql.utils.interface import format_option
from hiersql.utils.logging import logger
from hiersql.utils.urls import has_password

_URL_SCHEME = re.compile(r"[a-z][a-z0-9+.-]+:/", re.IGNORECASE)
_SUMMARY_NAMES = ("users", "items", "events", "span", "guest_items")

# Row counts by source index and row status.
type StatusCounts = dict[int, Counter[str]]


class PartitionSummary(NamedTuple):
    """The aggregates of one partition's rows that the warehouse stores."""

    frames: dict[str, pl.DataFrame]
    digest: fingerprints.Digest
    status_counts: StatusCounts
    no_event_sources: set[int]  # the indices of the sources that have rows without an event kind
    cancelled_count: int


def to_absolute_url(location: str | os.PathLike[str]) -> str:
    """Return a URL unchanged, and a path as a `file:` URL, regardless of Spark's default file system."""
    text = os.fspath(location)
    if has_password(text):
        raise InvalidArgumentError(
            "A URL for Spark is stored and logged, so it cannot have a password. Put that in Spark's configuration."
        )
    return text if _is_url(text) else f"file:{Path(text).expanduser().absolute().as_posix()}"


class SparkLoader(Loader):
    def __init__(
        self, cluster: Cluster, db: Session, parts: list[str], columns: Columns, options: ReadOptions
    ) -> None:
        super().__init__(db, parts, columns, options)
        self.cluster = cluster

    def prepare_table(self, part: str, append: bool, replace: bool) -> None:
        if not (part == "interactions" and append):
            super().prepare_table(part, append, replace)

    def load_attributes(self, part: str, source: Source) -> None:
        """Load items or users into the warehouse. Sources at a URL are fetched through Spark."""
        local_sources = [
            parquet.open_parquet(self.cluster, element)[0].toArrow() if _is_url(element) else element
            for element in _flatten_sources(source)
        ]
        super().load_attributes(part, local_sources)

    def load_interactions(self, sources_by_event: Mapping[str | None, Source], has_new_items: bool) -> None:
        event_locations = [
            (event, location)
            for event, source in sources_by_event.items()
            for location in _flatten_sources(source)
        ]
        locations = [location for _, location in event_locations]
        if not all(map(_is_parquet, locations)):
            if self.db.fetch_value("external/get_location") or any(map(_is_url, locations)):
                raise HiersqlError(
                    "External interactions must all be Parquet files. Convert the other sources."
                )
            logger.info(
                "Only Parquet files can stay external, so these interactions are loaded into the warehouse."
            )
            super().load_interactions(sources_by_event, has_new_items)
            return
        if self.options.skip_bad_rows:
            raise InvalidArgumentError(
                f"{format_option('skip_bad_rows')} is not supported for external interactions. Fix the files instead."
            )
        previous_sources = [
            ParquetSource.from_json(row["source"]) for row in self.db.fetch_rows("external/list_sources")
        ]
        if not previous_sources and fingerprints.get_fingerprint(self.db, "interactions").row_count:
            raise HiersqlError(
                f"The interactions are stored in the warehouse. Append to them without "
                f"{format_option('engine', 'spark')}, or overwrite them with {format_option('replace', True)}."
            )
        if new_sources := self._discover_new_sources(event_locations, previous_sources):
            self._register_sources(previous_sources, new_sources)
            self._finish_interactions(Sql("FROM latest_times"))
            if not has_new_items:
                catalog.check_unlisted_items(self.db, catalog.STORED_ITEM_COUNTS)

    def _discover_new_sources(
        self, event_locations: list[tuple[str | None, Any]], previous_sources: list[ParquetSource]
    ) -> list[ParquetSource]:
        """Return a source for each location that has files which are not loaded yet, with only those files."""
        roles = self.columns.resolve_roles("interactions")
        request = StagingRequest(
            roles, self.options, anonymous=True, item_duration=self.columns.find_item_duration_column(roles)
        )
        new_sources: list[ParquetSource] = []
        for event, location in event_locations:
            source = parquet.discover_files(
                self.cluster, to_absolute_url(location), replace(request, event=event)
            )
            if not source.files:
                raise HiersqlError(f"{source.location} has no rows.")
            loaded_files = {
                entry for loaded in previous_sources + new_sources for entry in loaded.files.items()
            }
            if new_files := dict(entry for entry in source.files.items() if entry not in loaded_files):
                new_sources.append(replace(source, files=new_files, request=self._infer_roles(source)))
            else:
                logger.info(f"Every file at {source.location} is loaded already.")
                self.columns.mark_all_matched()
        return new_sources

    def _infer_roles(self, source: ParquetSource) -> StagingRequest:
        """Infer the roles once on the driver, since executors read only the columns that have one."""
        sample = parquet.open_parquet(self.cluster, source.location)[0].limit(SAMPLE_ROW_COUNT).toArrow()
        table = open_frame(self.db, sample)
        table.name = source.location
        return with_inferred_roles(self.db, table, source.request)

    def _register_sources(
        self, previous_sources: list[ParquetSource], new_sources: list[ParquetSource]
    ) -> None:
        """Record `new_sources`, and recompute the aggregates over all files, since new rows may repeat earlier ones."""
        db = self.db
        cluster = self.cluster
        sources = previous_sources + new_sources
        frames = parquet.open_frames(cluster, sources)
        samples: dict[int, StagedSource] = {}
        for index in range(len(previous_sources), len(sources)):
            formats = replace(sources[index - 1].conventions) if index else InferredFormats()
            samples[index] = parquet.probe_formats(
                cluster, replace(sources[index], conventions=formats), frames[index]
            )
            formats.update(samples[index].formats)
            sources[index] = _pin_ratings(replace(sources[index], conventions=formats), samples[index])
            self.columns.log_column_roles("interactions", samples[index], sources[index].request.roles)
            orders.add_roles(db, samples[index].order_roles)
        has_orders = bool(orders.list_stored_roles(db))
        partition_count = cluster.get_partition_count(sum(frame.count() for frame in frames))
        may_overlap = sum(len(source.files) for source in sources) > 1
        get_erasures = cluster.broadcast(db.fetch_frame("erasure/list_hashes"))
        summaries = parquet.map_row_batches(
            parquet.shuffle_by_user(cluster, sources, frames, partition_count),
            lambda _, batches: _summarize_partition(batches, may_overlap, has_orders, get_erasures()),
        )
        if not previous_sources:
            db.execute("external/register_interactions")
        status_counts, no_event_sources = self._store_summaries(cluster.collect(summaries))
        self._add_negative_kinds(Sql("_hiersql.event_counts"))
        for index, staged in samples.items():
            staged.status_counts = status_counts[index]
            self._record_load("interactions", staged)
            source = _pin_anonymous_users(sources[index].with_inferred_formats(staged))
            db.execute("external/record_source", location=source.location, source=source.to_json())
        check_consistent_portions(
            [
                staged.table.name
                for index, staged in samples.items()
                if index in no_event_sources and not staged.has_portions
            ],
            [
                load["source"]
                for load in db.fetch_rows("loads/list_interaction_loads")
                if load["has_portions"]
            ],
        )

    def _store_summaries(self, summaries: Iterable[PartitionSummary]) -> tuple[StatusCounts, set[int]]:
        """Store the keys, counts, labels and fingerprint. Return the merged `status_counts` and `no_event_sources`."""
        db = self.db
        db.execute("spark_ingest/create_summaries")
        digest = fingerprints.Digest(0, 0)
        status_counts: StatusCounts = defaultdict(Counter)
        no_event_sources: set[int] = set()
        cancelled_count = 0
        for summary in summaries:
            db.execute("spark_ingest/insert_summary", **summary.frames)
            digest = digest.combine(summary.digest)
            no_event_sources |= summary.no_event_sources
            cancelled_count += summary.cancelled_count
            for source_index, counts in summary.status_counts.items():
                status_counts[source_index].update(counts)
        order_status.log_cancelled_rows("The interactions", cancelled_count)
        db.execute("loads/add_users", ids=Sql("user_summaries"))
        db.execute("loads/add_items", ids=Sql("item_summaries"))
        db.execute("loads/add_items", ids=Sql("guest_items"))
        db.execute("spark_ingest/save_summaries")
        db.execute("staging/create_valid_rows_macro")
        db.execute("loads/update_labels")
        fingerprints.set_fingerprint(db, "interactions", digest)
        return status_counts, no_event_sources


def _with_options(source: ParquetSource, **options: Any) -> ParquetSource:
    return replace(
        source, request=replace(source.request, options=replace(source.request.options, **options))
    )


def _pin_ratings(source: ParquetSource, sample: StagedSource) -> ParquetSource:
    """Make the scale and the threshold of `sample` explicit, so that no chunk infers its own."""
    formats = sample.formats
    if "rating" in sample.column_index_by_role and formats.min_rating is None:
        raise HiersqlError(
            f"The first rows of {source.location} have no rating, so the scale is unknown. "
            f"Pass {format_option('rating_scale', 'LOWEST..HIGHEST')}, or {format_option('columns', {'rating': ''})}."
        )
    return _with_options(source, rating_scale=formats.rating_scale, min_rating=formats.min_rating)


def _pin_anonymous_users(source: ParquetSource) -> ParquetSource:
    """Make the placeholder ids explicit, so that a later read with other chunks suspects no further id."""
    ids = source.conventions.anonymous_users
    return _with_options(source, anonymous_users=NULL_MARKERS if ids is None else ids)


def _summarize_partition(
    batches: list[RowBatch], may_overlap: bool, has_orders: bool, erasures: pl.DataFrame
) -> PartitionSummary:
    """Load one partition's rows into an in-memory warehouse, and aggregate them."""
    status_counts: StatusCounts = defaultdict(Counter)
    for batch in batches:
        status_counts[batch.source_index].update(batch.status_counts)
    with open_in_memory_session() as db:
        for name in ("0_format", "data", "erasure", "log"):
            db.execute(f"schema/{name}")
        db.execute("definitions/_hiersql.is_erased")
        parquet.restage_partition(db, batches, may_overlap, has_orders)
        if erasures.height:
            db.execute("erasure/insert_hashes", erasures=erasures)
            db.execute("erasure/mark_staged")
        keys.add_staged_ids(db, "user")
        keys.add_staged_ids(db, "item")
        db.execute("loads/update_labels")
        db.execute("loads/key_interactions")
        db.execute("loads/insert_interactions", interactions=Sql("keyed_interactions"))
        source_counts = db.fetch_rows("spark_ingest/count_by_source")
        for row in source_counts:
            status_counts[row["source_index"]].update(
                duplicate=row["duplicate_count"],
                erased=row["erased_count"],
                loaded=-row["duplicate_count"] - row["erased_count"],
            )
        digest = fingerprints.digest_interactions(
            db, Sql("keyed_interactions") if has_orders else None, has_orders
        )
        if has_orders:
            for row in db.fetch_rows("spark_ingest/count_returns"):
                status_counts[row["source_index"]].update(
                    returns=row["return_count"], loaded=-row["return_count"]
                )
            keys.add_guest_items(db)
            db.execute("orders/key_guests")
            digest = digest.combine(fingerprints.digest_guests(db, "keyed_guests"))
        return PartitionSummary(
            {f"partition_{name}": db.fetch_frame(f"spark_ingest/summarize_{name}") for name in _SUMMARY_NAMES}
            | {"partition_latest_times": db.fetch_frame("loads/list_latest_times")},
            digest,
            dict(status_counts),
            {row["source_index"] for row in source_counts if row["no_event_count"]},
            db.fetch_value("order_status/count_cancelled")
            if any(batch.has_status for batch in batches)
            else 0,
        )


def _flatten_sources(source: Any) -> list[Any]:
    if isinstance(source, list | tuple):
        return [leaf for element in source for leaf in _flatten_sources(element)]
    return [source]


def _is_url(source: Any) -> bool:
    return isinstance(source, str) and bool(_URL_SCHEME.match(source)) and not parse_location(source)


def _is_parquet(source: Any) -> bool:
    if hasattr(source, "sparkSession"):
        raise InvalidArgumentError(
            "A Spark DataFrame does not outlive its session. Write it as Parquet, and load that."
        )
    if _is_url(source):
        return True
    # `expand_source` skips Hadoop's checksum and marker files, which start with `.` or `_`.
    first_source = expand_source(source)[0]
    if not (isinstance(first_source, Path) and first_source.is_file()):
        return False
    with first_source.open("rb") as file:
        return file.read(len(PARQUET_MAGIC)) == PARQUET_MAGIC
