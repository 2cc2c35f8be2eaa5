"""Loading interactions, items and users into a warehouse, with a count of the rows of each status."""

import json
import math
from collections.abc import Mapping
from dataclasses import asdict
from hashlib import sha256
from pathlib import Path
from typing import Any

import polars as pl

from hiersql.databases.location import DatabaseLocation
from hiersql.db import Session, Sql, quote_literal, render_statement
from hiersql.ingest import attributes, catalog, erasures, fingerprints, keys, orders, ratings, sources
from hiersql.ingest.column_choices import ColumnChoices
from hiersql.ingest.interaction_writer import InteractionWriter
from hiersql.ingest.options import Columns, ReadOptions, Source
from hiersql.ingest.reader import iter_staged
from hiersql.ingest.roles import Roles, get_header_signature
from hiersql.ingest.row_status import count_rows_by_status
from hiersql.ingest.staged_source import InferredFormats, StagedSource, StagingRequest
from hiersql.utils.errors import HiersqlError, InvalidArgumentError
from hiersql.utils.interface import format_option
from hiersql.utils.logging import format_count, logger

_ROW_STATUSES = ("loaded", "duplicate", "anonymous", "returns", "blank", "rejected", "erased")
_SUMMARY_SCHEMA = pl.Schema(
    dict.fromkeys(("part", "source", "encoding"), pl.String)
    | dict.fromkeys(("rows", *_ROW_STATUSES), pl.Int64)
)
_BAD_ROW_SCHEMA = pl.Schema({"line": pl.Int64, "reason": pl.String, "text": pl.String})
_STAGED_ITEM_COUNTS = Sql("(SELECT item_key, count(*) FROM keyed_interactions GROUP BY item_key)")


class Loader:
    """The state of one `load` call, inside its transaction. A part is "interactions", "items" or "users"."""

    def __init__(self, db: Session, parts: list[str], columns: Columns, options: ReadOptions) -> None:
        self.db = db
        self.columns = ColumnChoices(db, parts, columns)
        self.options = options
        self._summary_rows: list[dict[str, Any]] = []
        self._replaced_parts: list[str] = []
        self._has_erasures = erasures.has_erasures(db)
        # An error message for each source without a user, and whether it has baskets.
        self._anonymous_sources: list[tuple[str, bool]] = []

    def prepare_table(self, part: str, append: bool, replace: bool) -> None:
        """Empty the table of `part` if it is replaced. Raise if it has rows and neither flag is set."""
        append_option = format_option("append", True)
        replace_option = format_option("replace", True)
        if part == "interactions" and (location := self.db.fetch_value("external/get_location")):
            if not replace:
                raise HiersqlError(
                    f"The interactions stay outside the warehouse, at {location}. Add Parquet files to them with "
                    f"{append_option} and {format_option('engine', 'spark')}, or overwrite them with {replace_option}."
                )
            self.db.execute("external/unregister_interactions")
            self.db.execute("schema/log")
        if append or not fingerprints.get_fingerprint(self.db, part).row_count:
            return
        if not replace:
            raise HiersqlError(
                f"The warehouse already has {part}. Add to them with {append_option}, "
                f"or overwrite them with {replace_option}."
            )
        self._replaced_parts.append(part)
        self.db.execute(f"loads/clear_{part}")
        if part == "interactions":
            orders.reset_log(self.db)
        self.db.execute("loads/clear_loads", part=part)

    def load_attributes(self, part: str, source: Source) -> None:
        request = StagingRequest(self.columns.resolve_roles(part), self.options, keep_others=True)
        (role,) = request.roles.required
        for _, staged in iter_staged(self.db, sources.expand_source(source), request, InferredFormats()):
            self._mark_erased(staged)
            keys.unify_staged_spellings(self.db, role)
            attributes.mark_surplus_rows(self.db, staged, role)
            self._validate_rows(part, staged, request.roles)
            attributes.merge_attributes(self.db, staged, role)
            self._record_load(part, staged)
        catalog.update_delisted(self.db, part, is_replaced=part in self._replaced_parts)

    def load_interactions(self, sources_by_event: Mapping[str | None, Source], has_new_items: bool) -> None:
        previous_loads = self.db.fetch_rows("loads/list_interaction_loads")
        formats = InferredFormats.from_loads(previous_loads)
        previous_fingerprint = fingerprints.get_fingerprint(self.db, "interactions")
        writer = InteractionWriter(self.db, {load["content"] for load in previous_loads} - {None})
        loads_by_signature = {load["signature"]: load for load in previous_loads if load["signature"]}
        sources_with_portions = [load["source"] for load in previous_loads if load["has_portions"]]
        sources_without_portions = []
        roles = self.columns.resolve_roles("interactions")
        item_duration = self.columns.find_item_duration_column(roles)
        for event, event_source in sources_by_event.items():
            request = StagingRequest(
                roles, self.options, event=event, anonymous=True, item_duration=item_duration
            )
            new_sources = []
            # Computed before reading, so that rows written during the load are not skipped by the next one.
            signatures = {}
            for source in sources.expand_source(event_source):
                signatures[id(source)] = _compute_file_signature(source, request)
                if load := loads_by_signature.get(signatures[id(source)], {}):
                    duplicate_count = load["loaded"] + load["returns"] + load["duplicate"]
                    self._summary_rows.append(
                        load | {"loaded": 0, "returns": 0, "duplicate": duplicate_count}
                    )
                    self.columns.mark_all_matched()
                else:
                    new_sources.append(source)
            for source, staged in iter_staged(self.db, new_sources, request, formats):
                self._mark_erased(staged)
                for role in roles.required:
                    keys.unify_staged_spellings(self.db, role)
                self._validate_rows("interactions", staged, request.roles)
                is_reread = isinstance(source, DatabaseLocation) and any(
                    load["source"] == staged.table.name for load in previous_loads
                )
                if "event" in staged.column_index_by_role:
                    self._add_negative_kinds(
                        Sql(f"(SELECT normalized_id FROM {keys.get_id_variants_table('event')})")
                    )
                elif event is not None:
                    self._add_negative_kinds(Sql(f"(SELECT {quote_literal(event)})"))
                content_digest, no_event_count = writer.insert_staged(staged, is_reread)
                if staged.status_counts["loaded"]:
                    if staged.has_portions:
                        sources_with_portions.append(staged.table.name)
                    elif no_event_count:
                        sources_without_portions.append(staged.table.name)
                    if not has_new_items:
                        catalog.check_unlisted_items(self.db, _STAGED_ITEM_COUNTS)
                self._record_load(
                    "interactions", staged, content=content_digest, signature=signatures[id(source)]
                )
        check_consistent_portions(sources_without_portions, sources_with_portions)
        has_new_rows = fingerprints.get_fingerprint(self.db, "interactions") != previous_fingerprint
        self._finish_interactions(render_statement("loads/list_latest_times") if has_new_rows else None)

    def set_event_kinds(self, weights: Mapping[str, float], seen: Mapping[str, bool]) -> None:
        for event in weights.keys() | seen.keys():
            weight = weights.get(event)
            if weight is not None and not 0 <= weight < math.inf:
                raise InvalidArgumentError(
                    f"{format_option('event_weights', {event: weight})}: a weight must be finite and at least 0."
                )
            if not self.db.fetch_value(
                "loads/set_event_kind", event=event, weight=weight, seen=seen.get(event)
            ):
                logger.warning(
                    f"No interaction has the event kind {event!r} yet. The view `event_kinds` lists the kinds."
                )
        fingerprints.recompute_fingerprints(self.db, "event_kinds")

    def get_summary(self) -> pl.DataFrame:
        """Return one row per source. Raise if a replaced table is empty or a key of `columns` matched no source."""
        for part in self._replaced_parts:
            if not fingerprints.get_fingerprint(self.db, part).row_count:
                raise HiersqlError(f"The new {part} have no rows, so the stored ones stay. Check the export.")
        self.columns.check_all_matched()
        return pl.DataFrame(
            [{name: row[name] for name in _SUMMARY_SCHEMA} for row in self._summary_rows], _SUMMARY_SCHEMA
        )

    def _finish_interactions(self, latest_times: Sql | None) -> None:
        """Check the load as a whole. If it added rows, `latest_times` is a query of the log's latest times."""
        db = self.db
        summaries = [row for row in self._summary_rows if row["part"] == "interactions"]
        row_count = fingerprints.get_fingerprint(db, "interactions").row_count
        for message, has_baskets in self._anonymous_sources:
            if has_baskets and row_count:
                continue
            if not any(row["loaded"] or row["duplicate"] or row["erased"] for row in summaries):
                raise HiersqlError(message)
            logger.warning(message)
        has_ratings = any(
            load["min_rating"] is not None for load in db.fetch_rows("loads/list_interaction_loads")
        )
        if not has_ratings and (self.options.min_rating is not None or self.options.rating_scale):
            raise HiersqlError(
                f"{format_option('min_rating')} and {format_option('rating_scale')} need a column with the role "
                f"rating. Name it with {format_option('columns', {'rating': 'NAME'})}. If the stored interactions "
                f"count every rating as a view, load them again with {format_option('replace', True)}."
            )
        if latest_times is None:
            return
        if has_ratings:
            db.execute("loads/add_dislike_kind", event=ratings.DISLIKE_EVENT)
            fingerprints.recompute_fingerprints(db, "event_kinds")
        for row in db.fetch_rows("loads/update_time_limit", latest_times=latest_times, row_count=row_count):
            logger.warning(
                f"The log ends at {row['max_time']}, apart from {format_count(row['later_count'], 'interaction')} "
                "long after it. Until more follow, ages are measured from that time."
            )

    def _add_negative_kinds(self, events: Sql) -> None:
        """Keep the kinds in the relation `events` that are no sign of interest from counting as views."""
        if kinds := sorted(
            row["event"] for row in self.db.fetch_rows("loads/add_negative_kinds", events=events)
        ):
            fingerprints.recompute_fingerprints(self.db, "event_kinds")
            logger.info(
                f"These event kinds get the weight 0, so they give no rating: {', '.join(kinds)}. "
                f"{format_option('event_weights', {kinds[0]: 1})} sets another."
            )

    def _mark_erased(self, staged: StagedSource) -> None:
        if self._has_erasures and "user" in staged.column_index_by_role:
            self.db.execute("erasure/mark_staged")

    def _validate_rows(self, part: str, staged: StagedSource, roles: Roles) -> None:
        hint = f"Fix them, or pass {format_option('skip_bad_rows', True)} to record them in the view `rejected_rows`."
        count_rows_by_status(self.db, staged, self.options.skip_bad_rows, hint)
        self.columns.log_column_roles(part, staged, roles)

    def _record_load(self, part: str, staged: StagedSource, **digests: str | None) -> None:
        table = staged.table
        summary_row = {
            "part": part,
            "source": table.name,
            "encoding": table.encoding,
            "rows": staged.status_counts.total(),
            **{status: staged.status_counts[status] for status in _ROW_STATUSES},
        }
        self._summary_rows.append(summary_row)
        details = {
            "has_portions": staged.has_portions and staged.status_counts["loaded"] > 0,
            **asdict(staged.formats),
            "header": get_header_signature(table.names),
            "columns": json.dumps(staged.roles.get_explicit_columns(table.names)),
        }
        load = summary_row | details | digests
        if part == "interactions":
            self._check_interaction_load(staged, load)
        self.db.execute("loads/record_load", load=load)
        if staged.bad_rows:
            self.db.execute("loads/record_bad_rows", bad_rows=pl.DataFrame(staged.bad_rows, _BAD_ROW_SCHEMA))
            if self._has_erasures:
                self.db.execute("erasure/redact_rejected_rows", delimiter=table.delimiter)
            logger.warning(
                f"{table.name}: rows skipped and recorded in the view `rejected_rows`: {len(staged.bad_rows):,}."
            )

    def _check_interaction_load(self, staged: StagedSource, load: dict[str, Any]) -> None:
        names = staged.table.names
        ratings.check_consistent_ratings(
            load,
            [
                previous
                for previous in self.db.fetch_rows("loads/list_interaction_loads")
                if previous["loaded"]
            ],
            is_column_explicit=self.columns.resolve_roles("interactions").find_explicit_column(
                "rating", names
            )
            is not None,
            is_scale_explicit=self.options.rating_scale is not None,
        )
        if 0 < load["anonymous"] == load["rows"] - load["blank"] - load["rejected"]:
            message = (
                f"{staged.table.name}: the user column {staged.get_column_name('user')!r} is empty or a placeholder "
                f"in every row. Check the export, or name another with {format_option('columns', {'user': 'NAME'})}."
            )
            self._anonymous_sources.append((message, "basket" in staged.order_roles))


def check_consistent_portions(sources_without_portions: list[str], sources_with_portions: list[str]) -> None:
    """Raise if both lists have a source. The first holds those with rows that lack a portion and an event kind."""
    if sources_without_portions and sources_with_portions:
        raise HiersqlError(
            f"{sources_without_portions[0]} has no portions and {sources_with_portions[0]} has, so its rows would "
            f"count as complete views. Specify their event kind with {format_option('event', 'KIND')}, "
            f"or their portion with {format_option('columns', {'portion': 'NAME'})}."
        )


def _compute_file_signature(source: Any, request: StagingRequest) -> str | None:
    """Return a digest that changes when the file or `request` does, or None if `source` is not a regular file."""
    if not isinstance(source, Path) or not source.is_file():
        return None
    stat = source.stat()
    state = (str(source.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, request)
    return sha256(repr(state).encode()).hexdigest()
