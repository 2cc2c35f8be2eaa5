"""Checks that keep erased users out of all later writes."""

from collections.abc import Iterable

import polars as pl

from hiersql.db import Session
from hiersql.utils.errors import HiersqlError
from hiersql.utils.logging import logger


def has_erasures(db: Session) -> bool:
    return db.fetch_value("erasure/get_counts") > 0


def find_erased(db: Session, user_ids: Iterable[str]) -> list[str]:
    if not has_erasures(db):
        return []
    return [row["user_id"] for row in db.fetch_rows("erasure/find_erased", user_ids=list(user_ids))]


def drop_erased_rows(db: Session, rows: pl.DataFrame, column: str, source_name: str) -> pl.DataFrame:
    """Return the `rows` whose `column` is not an erased id, and log the number of dropped rows."""
    remaining = rows.filter(~pl.col(column).is_in(find_erased(db, rows[column].unique())))
    if erased_count := rows.height - remaining.height:
        logger.warning(f"Skipped {erased_count:,} of the rows of {source_name}: their users are erased.")
    return remaining


def check_no_erasure_since(db: Session, erasure_count: int) -> None:
    """Raise unless `erasure_count`, read before a computation, is still current when its result is stored."""
    if db.fetch_rows("erasure/get_counts")[0]["erasure_count"] != erasure_count:
        raise HiersqlError(
            "A user was erased while this was running, so its result was not stored. Run it again."
        )
