"""The steps of a load, which are the same on every backend."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import polars as pl

from hiersql import hierarchies
from hiersql.db import Session, Store
from hiersql.ingest import catalog, fingerprints
from hiersql.ingest.loader import Loader
from hiersql.ingest.options import Columns, ReadOptions, Source
from hiersql.serving.derived_state import refresh_derived_state
from hiersql.utils.errors import InvalidArgumentError
from hiersql.utils.interface import format_option
from hiersql.utils.logging import show_progress


@dataclass(frozen=True, kw_only=True)
class LoadRequest:
    interactions_by_event: Mapping[str | None, Source] | None
    items: Source | None
    users: Source | None
    columns: Columns
    options: ReadOptions
    append: bool
    replace: bool
    event_weights: Mapping[str, float]
    event_seen: Mapping[str, bool]
    unlisted_items: str | None

    def __post_init__(self) -> None:
        if self.append and self.replace:
            raise InvalidArgumentError(
                f"{format_option('append', True)} and {format_option('replace', True)} are mutually exclusive. "
                "Pass only one."
            )
        if not (self.parts or self.event_weights or self.event_seen or self.unlisted_items):
            raise InvalidArgumentError(
                f"There is nothing to load. Pass {format_option('interactions')}, {format_option('items')} "
                f"or {format_option('users')}."
            )

    @property
    def parts(self) -> list[str]:
        """The names of the tables that have a source."""
        sources = {"items": self.items, "users": self.users, "interactions": self.interactions_by_event}
        return [part for part, source in sources.items() if source is not None]


def run_load(
    store: Store,
    request: LoadRequest,
    create_loader: Callable[[Session, list[str], Columns, ReadOptions], Loader],
) -> pl.DataFrame:
    """Load the sources of `request` in one transaction, and return each source's row counts by status."""
    with (
        show_progress("Loading", None),
        store.write(create=bool(request.parts)) as db,
        refresh_derived_state(db, request.parts, request.replace),
    ):
        if store.memory is None:
            db.execute("loads/limit_memory")
        loader = create_loader(db, request.parts, request.columns, request.options)
        if request.unlisted_items is not None:
            catalog.set_unlisted_item_mode(db, request.unlisted_items)
        previous_items_fingerprint = fingerprints.get_fingerprint(db, "items")
        for part in request.parts:
            loader.prepare_table(part, request.append, request.replace)
        for part, source in (("items", request.items), ("users", request.users)):
            if source is not None:
                loader.load_attributes(part, source)
        has_changed_items = fingerprints.get_fingerprint(db, "items") != previous_items_fingerprint
        if request.interactions_by_event is not None:
            loader.load_interactions(request.interactions_by_event, has_changed_items)
        if request.event_weights or request.event_seen:
            loader.set_event_kinds(request.event_weights, request.event_seen)
        if has_changed_items:
            hierarchies.refresh_hierarchies(db)
            catalog.check_unlisted_items(db, catalog.STORED_ITEM_COUNTS)
        summary = loader.get_summary()
        catalog.refresh_catalog(db)
        if request.replace:
            catalog.remove_former_users(db)
        return summary
