"""A copy of the warehouse for readers, so that they and the batch job never block each other."""

import os
from pathlib import Path

from hiersql.db import Session, Sql, Store, open_in_memory_session
from hiersql.db.compaction import write_copy
from hiersql.serving.rules import reinstall_rules
from hiersql.serving.validation import read_portable_rules, run_sample_requests, validate_recommenders
from hiersql.utils.errors import InvalidArgumentError, NotFoundError
from hiersql.utils.interface import format_command


def publish_copy(store: Store, copy: str | os.PathLike[str]) -> Path:
    with store.read() as db:
        row_filters = {name: Sql("false") for name in _find_unpublished_tables(db)}
    copy_store = Store(copy)
    if (
        copy_store.path.exists()
        and not copy_store.path.samefile(store.path)
        and not _is_published(copy_store)
    ):
        raise InvalidArgumentError(
            f"{copy_store.path} is a warehouse, not a published copy. Name another file."
        )
    write_copy(store, copy_store.path, row_filters, _finish_copy)
    return copy_store.path


def _find_unpublished_tables(db: Session) -> list[str]:
    recommenders = db.fetch_rows("recommenders/list")
    if not recommenders:
        raise NotFoundError(f"There is no recommender to publish. Create one with {format_command('train')}.")
    queries = {str(rule.rows) for row in recommenders for rule in read_portable_rules(db, row)}
    rule_tables = [
        table["name"]
        for query in queries
        for table in db.fetch_rows("rules/list_scanned_tables", query=query)
    ]
    tables = db.fetch_rows(
        "publishing/list_unpublished_tables", has_rules=bool(queries), rule_tables=rule_tables
    )
    return [table["name"] for table in tables]


def _is_published(copy: Store) -> bool:
    copy.check_format()
    # Store.read would upgrade the copy of an earlier release, which needs a write lock that its readers block.
    with open_in_memory_session() as db:
        db.execute("publishing/attach_copy", path=str(copy.path))
        return db.fetch_value("publishing/is_published")


def _finish_copy(db: Session) -> None:
    """Validate, mark and index the new copy. If this raises, the previous copy is not replaced."""
    db.execute("publishing/isolate_copy")
    db.execute("publishing/mark_published")
    recommenders = db.fetch_rows("recommenders/list")
    validate_recommenders(db, recommenders)
    # A rule's columns may have changed since its view was created. Readers must run the SQL that was validated.
    reinstall_rules(db)
    run_sample_requests(db, recommenders)
    db.execute("item_user_counts/clear")
    for row in db.fetch_rows("item_user_counts/list_min_portions"):
        db.execute("item_user_counts/insert", **row)
