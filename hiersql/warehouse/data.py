"""The methods of `Warehouse` that load data and define hierarchies."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace as replace_fields
from typing import TYPE_CHECKING, Any, cast

from hiersql.serving.derived_state import refresh_derived_state
from hiersql.utils.forks import guard_methods_against_fork
from hiersql.warehouse.base import BaseWarehouse

if TYPE_CHECKING:
    import polars as pl

    from hiersql.ingest.options import Columns, ReadOptions, Source


@guard_methods_against_fork
class DataMethods(BaseWarehouse):
    def load(
        self,
        interactions: Source | Mapping[Any, Source] | None = None,
        items: Source | None = None,
        users: Source | None = None,
        *,
        columns: Columns | None = None,
        append: bool = False,
        replace: bool = False,
        event: str | None = None,
        event_weights: Mapping[str, float] | None = None,
        event_seen: Mapping[str, bool] | None = None,
        unlisted_items: str | None = None,
        options: ReadOptions | None = None,
        **read_options: Any,
    ) -> pl.DataFrame:
        """Load interactions, items and users in one transaction, and return their row counts by status.

        The file is created if it does not exist.

        Args:
            interactions: A source, or a mapping from event kind to source.
            items: A source of items and their attributes.
            users: A source of users and their attributes.
            columns: The column of each role, as in `{"user": "viewer", "items.item": 1}`.
            append: Add the rows that are not stored yet.
            replace: Replace each stored table for which a source is passed.
            event: The event kind of rows that have none.
            event_weights: The weight of each event kind in the ratings.
            event_seen: Whether each event kind marks a title as seen.
            unlisted_items: "exclude" (the default) or "offer": whether to recommend ids that were never in the
                items table. The choice is stored.
            options: How to read the sources.
            **read_options: Fields of `ReadOptions`, such as `encoding` or `skip_bad_rows`. They override `options`.
        """
        from hiersql.backends.load_job import LoadRequest
        from hiersql.ingest.options import ReadOptions

        is_by_event = interactions is None or isinstance(interactions, Mapping)
        request = LoadRequest(
            interactions_by_event=cast("Any", interactions if is_by_event else {event: interactions}),
            items=items,
            users=users,
            columns=columns or {},
            options=replace_fields(options or ReadOptions(), **read_options),
            append=append,
            replace=replace,
            event_weights=event_weights or {},
            event_seen=event_seen or {},
            unlisted_items=unlisted_items,
        )
        return self.backend.load(request)

    def hierarchy(
        self,
        name: str,
        *,
        path: str | Sequence[str] | None = None,
        attribute: str | None = None,
        edges: Source | None = None,
        source: Source | None = None,
        mixed: bool = False,
        order: str | Sequence[str] | None = None,
        separator: str | None = None,
        list_separator: str | None = None,
        field: str | None = None,
        verbatim: bool = False,
        columns: Columns | None = None,
        **read_options: Any,
    ) -> pl.DataFrame:
        """Define or redefine the hierarchy `name`, and return one row per target.

        Pass one of `path`, `attribute` and `edges`, or `edges` with the items' category column as `attribute`.

        Args:
            path: One column per level, top level first.
            attribute: A column of segment labels. An item may have several.
            edges: A source with the columns child and parent, and optionally child_kind, level and label.
            source: Read the columns from this source instead of the items table.
            mixed: Recommend an item that is in no segment as a title of its own.
            order: The columns that order the items within a segment.
            separator: The separator of an attribute's values, or of the levels of a path in one column.
            list_separator: The separator of several paths in one cell.
            field: The field that names a segment in a cell's records. For a map, "keys" or "values".
            verbatim: Read cells as plain names, split only at the separators passed.
        """
        from hiersql.hierarchies import creation
        from hiersql.ingest import ReadOptions

        definition = creation.create_definition(
            name,
            path=path,
            attribute=attribute,
            has_edges=edges is not None,
            has_source=source is not None,
            order=order,
            mixed=mixed,
            separator=separator,
            list_separator=list_separator,
            field=field,
            verbatim=verbatim,
        )
        with self.store.read() as db:
            rows = creation.read_files(db, edges, source, columns, ReadOptions(**read_options))
        with self.store.write() as db, refresh_derived_state(db):
            return creation.define_hierarchy(db, name, definition, rows)

    def target(self, name: str, set: Mapping[str, Any] | None = None) -> pl.DataFrame:
        """Return the default parameters of the target `name`, after storing those in `set`.

        The parameters are `aggregation`, `c`, `max_val` and `min_portion`.
        """
        from hiersql.hierarchies import targets

        with self.store.write() if set else self.store.read() as db:
            if set:
                targets.set_defaults(db, name, set)
            return targets.describe_target(db, name)
