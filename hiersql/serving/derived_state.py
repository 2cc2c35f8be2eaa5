"""Keeping a recommender's stored per-user state and generated macros current when their inputs change.

Heavy libraries are imported only if a user has to be scored or a macro has to be rendered.
"""

from collections.abc import Collection, Container, Iterator
from contextlib import contextmanager
from typing import Any

from hiersql.db import Session
from hiersql.serving.invalidation import mark_outdated_users
from hiersql.serving.new_titles import refresh_new_titles
from hiersql.serving.rule_tables import refresh_rule_tables


@contextmanager
def refresh_derived_state(
    db: Session, loaded_parts: Collection[str] = (), is_replacing: bool = False
) -> Iterator[list[int]]:
    """After the block, refresh what it invalidated. The arguments and the list are those of `mark_outdated_users`."""
    with refresh_serving_macros(db):
        with mark_outdated_users(db, loaded_parts, is_replacing) as changed_keys:
            yield changed_keys
        db.execute("item_user_counts/clear")
        refresh_new_titles(db)
        refresh_rule_tables(db)
        refresh_outdated_users(db)


@contextmanager
def refresh_serving_macros(db: Session) -> Iterator[None]:
    """After the block, render the macros of each recommender whose dependencies it changed."""
    dependencies = db.fetch_rows("recommenders/list_macro_dependencies", recommender=None)
    yield
    _render_macros(db, unchanged=dependencies)


def refresh_outdated_users(db: Session, name: str | None = None) -> None:
    """Score the outdated users of the recommender `name`, or of all. Run it inside `refresh_serving_macros`."""
    for row in db.fetch_rows("user_state/list_refreshable_recommenders", recommender=name):
        from hiersql.serving.state_refresh import refresh_user_state

        refresh_user_state(db, row["recommender"])


def refresh_after_upgrade(db: Session) -> None:
    from hiersql.ingest import catalog
    from hiersql.serving.rule_macros import upgrade_rules

    with mark_outdated_users(db, (), is_replacing=False):
        catalog.refresh_catalog(db)
    refresh_new_titles(db)
    upgrade_rules(db)
    if db.fetch_rows("recommenders/list_without_auxiliary_models"):
        from hiersql.serving.auxiliary_models import add_missing_auxiliary_models

        add_missing_auxiliary_models(db)
    refresh_outdated_users(db)
    _render_macros(db)


def _render_macros(db: Session, unchanged: Container[dict[str, Any]] = ()) -> None:
    for dependencies in db.fetch_rows("recommenders/list_macro_dependencies", recommender=None):
        if dependencies not in unchanged:
            from hiersql.serving.repository import reinstall_macros

            reinstall_macros(db, dependencies["recommender"])
