"""Deletion of runs, recommenders, hierarchies and campaigns. Heavy modules are imported only when needed."""

from collections.abc import Iterator, Sequence

from hiersql.db import Session, Sql, quote_identifier
from hiersql.serving.derived_state import refresh_derived_state
from hiersql.utils.errors import HiersqlError, NotFoundError
from hiersql.utils.interface import format_option


def find_tables_with_column(db: Session, column: str) -> Iterator[tuple[str, Sql]]:
    """Yield the name and qualified identifier of each `_hiersql` table that has `column`."""
    for table in db.fetch_rows("database/list_tables", database=None):
        if table["schema"] == "_hiersql" and column in table["columns"]:
            yield table["name"], Sql(f"_hiersql.{quote_identifier(table['name'])}")


def drop_runs(db: Session, run_ids: Sequence[int], include_stale: bool) -> list[int]:
    """Delete `run_ids`, and with `include_stale` all stale runs. Return the deleted ids.

    Deleting the final run of a tuning also deletes its trials.
    """
    is_stale_by_id = {run["run_id"]: run["stale"] for run in db.fetch_rows("maintenance/list_runs")}
    for run_id in run_ids:
        if run_id not in is_stale_by_id:
            raise NotFoundError(f"There is no run {run_id}. The view `runs` lists them.")
    stale_ids = [run_id for run_id, is_stale in is_stale_by_id.items() if include_stale and is_stale]
    deleted_ids = sorted({*run_ids, *stale_ids})
    db.execute("maintenance/delete_trials", run_ids=deleted_ids)
    for name, table in find_tables_with_column(db, "run_id"):
        if name not in ("last_run", "item_attributes", "user_attributes"):
            db.execute("maintenance/delete_rows", table=table, column=Sql("run_id"), values=deleted_ids)
    return deleted_ids


def drop_recommender(db: Session, name: str) -> None:
    from hiersql.serving.repository import drop_recommender

    drop_recommender(db, name)


def drop_hierarchy(db: Session, name: str) -> None:
    from hiersql.hierarchies.closure import drop_hierarchy

    if dependents := db.fetch_rows("maintenance/find_hierarchy_dependents", hierarchy=name):
        recommender_names = ", ".join(repr(row["recommender"]) for row in dependents)
        raise HiersqlError(
            f"The hierarchy {name!r} is used by {recommender_names}. "
            f"Drop each of them too, with {format_option('recommender', 'NAME')}."
        )
    with refresh_derived_state(db):
        drop_hierarchy(db, name)


def drop_campaign(db: Session, name: str) -> None:
    from hiersql.campaigns.repository import drop_campaign

    drop_campaign(db, name)
