"""Loading logs of sends from other systems, and logs of responses."""

from datetime import timedelta
from typing import Any

import polars as pl

from hiersql.campaigns import repository
from hiersql.campaigns.holdout import HOLDOUT_ARM
from hiersql.db import Session, Store
from hiersql.ingest import ReadOptions, Source, read_table
from hiersql.ingest.anonymous import NULL_MARKERS
from hiersql.ingest.erasures import drop_erased_rows
from hiersql.ingest.keys import add_users
from hiersql.ingest.options import Columns
from hiersql.ingest.staged_source import InferredFormats
from hiersql.serving.derived_state import refresh_derived_state
from hiersql.utils.errors import HiersqlError, InvalidArgumentError
from hiersql.utils.interface import format_command, format_option
from hiersql.utils.logging import logger

_REQUIRED_ROLES = {"sends": ("user", "arm", "time"), "responses": ("user", "time")}
# The roles that may hold the title's id if there is no item column.
_ALTERNATIVE_ID_ROLES = ("id", "title")
# A row of the sends that names a user of the holdout.
_IS_HELD_OUT = pl.col("id").is_in(NULL_MARKERS).fill_null(True) & (
    pl.col("arm").str.to_lowercase() == HOLDOUT_ARM
)


def load_campaign_logs(
    store: Store,
    sends: Source | None,
    responses: Source | None,
    campaign: str | None,
    control: str | None,
    window: timedelta | None,
    columns: Columns,
    options: ReadOptions,
) -> pl.DataFrame:
    """Insert the new rows of `sends` and `responses`, and return each table's row counts by status."""
    if sends is None and responses is None:
        raise InvalidArgumentError(f"Pass {format_option('sends')}, {format_option('responses')} or both.")
    if sends is None and (control, window) != (None, None):
        raise InvalidArgumentError(
            f"{format_option('control')} and {format_option('window')} require {format_option('sends')}. "
            f"To change them later, use {format_command('campaign_set')}."
        )
    # `columns` is shared by both logs, but only sends have the role arm.
    response_columns = {role: name for role, name in columns.items() if role != "arm"}
    with store.read() as db:
        send_rows = None if sends is None else _read_log(db, "sends", sends, campaign, columns, options)
        response_rows = (
            None
            if responses is None
            else _read_log(db, "responses", responses, campaign, response_columns, options)
        )
    summaries = []
    with store.write() as db, refresh_derived_state(db):
        if send_rows is not None:
            summaries.append(_add_sends(db, send_rows, control, window))
        if response_rows is not None:
            if campaign is not None:
                repository.check_campaign_exists(db, campaign)
            summaries.append(_add_responses(db, response_rows))
    return pl.DataFrame(summaries)


def _read_log(
    db: Session, table: str, source: Source, campaign: str | None, columns: Columns, options: ReadOptions
) -> pl.DataFrame:
    """Return the columns campaign, user_id, kind, id and time, and arm if `table` is "sends"."""
    roles = _REQUIRED_ROLES[table]
    optional_roles = ("item", "campaign", "kind", *_ALTERNATIVE_ID_ROLES)
    # A placeholder user means what it means in the interactions.
    stored_formats = InferredFormats.from_loads(db.fetch_rows("loads/list_interaction_loads"))
    formats = InferredFormats(anonymous_users=stored_formats.anonymous_users)
    rows = read_table(source, roles, optional_roles, columns, options, db=db, formats=formats)
    id_columns = (
        ["item"]
        if "item" in rows.columns
        else [name for name in _ALTERNATIVE_ID_ROLES if name in rows.columns]
    )
    if len(id_columns) != 1:
        raise HiersqlError(
            f"Cannot infer which column of the {table} holds the title's id. "
            f"Pass {format_option('columns', {'item': 'NAME'})}."
        )
    optional_columns = {
        name: pl.col(name).replace(list(NULL_MARKERS), None)
        if name in rows.columns
        else pl.lit(None, pl.String)
        for name in ("campaign", "kind")
    }
    rows = rows.select(
        *roles[1:],
        user_id="user",
        id=id_columns[0],
        campaign=pl.coalesce(optional_columns["campaign"], pl.lit(campaign, pl.String)),
        kind=optional_columns["kind"].str.to_lowercase(),
    )
    if invalid_kinds := set(rows["kind"]) - {"item", "segment", None}:
        raise HiersqlError(
            f"The kind of a title must be item or segment, not {min(invalid_kinds)!r}. "
            f"To ignore that column, pass {format_option('columns', {'kind': ''})}."
        )
    if "arm" in roles and rows["campaign"].has_nulls():
        raise HiersqlError(
            f"Some sends name no campaign. Pass {format_option('campaign')}, "
            f"or {format_option('columns', {'campaign': 'NAME'})}."
        )
    return _drop_incomplete_rows(table, rows, options.skip_bad_rows)


def _drop_incomplete_rows(table: str, rows: pl.DataFrame, skip_bad_rows: bool) -> pl.DataFrame:
    has_title = pl.col("id").is_not_null() | (_IS_HELD_OUT if table == "sends" else False)
    complete_rows = rows.filter(has_title).drop_nulls("time")
    if incomplete_count := rows.height - complete_rows.height:
        problem = f"{incomplete_count:,} of the {table} have no title or no time"
        if not skip_bad_rows:
            raise HiersqlError(
                f"{problem}. Fix them, or skip them with {format_option('skip_bad_rows', True)}."
            )
        logger.warning(f"{problem}, and are skipped.")
    return complete_rows


def _add_sends(
    db: Session, rows: pl.DataFrame, control: str | None, window: timedelta | None
) -> dict[str, Any]:
    row_count = rows.height
    rows = drop_erased_rows(db, rows, "user_id", "the sends")
    names = rows["campaign"].unique().to_list()
    db.execute("campaigns/create", names=names, arms=None)
    add_users(db, rows.select("user_id"))
    added_count = db.fetch_value("campaigns/insert_sends", new_sends=rows.remove(_IS_HELD_OUT))
    added_count += db.fetch_value(
        "campaigns/insert_assignments",
        assignments=rows.filter(_IS_HELD_OUT).with_columns(arm=pl.lit(None, pl.String)),
    )
    for conflict in db.fetch_rows("campaigns/find_conflicting_assignments", names=names):
        raise HiersqlError(
            f"In {conflict['campaign']!r}, the message to {conflict['user_id']!r} at {conflict['time']} "
            f"is in two arms, {conflict['first_arm']!r} and {conflict['last_arm']!r}. Fix the sends."
        )
    repository.configure_campaigns(db, names, control, window)
    return _summarize_counts("sends", row_count, added_count, row_count - rows.height)


def _add_responses(db: Session, rows: pl.DataFrame) -> dict[str, Any]:
    added_count = db.fetch_value("campaigns/insert_responses", new_responses=rows)
    counts = db.fetch_rows("campaigns/count_responses", new_responses=rows)[0]
    if counts["unknown_user_count"]:
        logger.warning(
            f"{counts['unknown_user_count']:,} responses of unknown users are skipped. Load their sends first."
        )
    if counts["unmatched_count"]:
        logger.info(
            f"{counts['unmatched_count']:,} responses match no link within its window, and do not count."
        )
    return _summarize_counts("responses", rows.height, added_count, counts["unknown_user_count"])


def _summarize_counts(table: str, row_count: int, added_count: int, skipped_count: int) -> dict[str, Any]:
    return {
        "table": table,
        "rows": row_count,
        "added": added_count,
        "repeated": row_count - added_count - skipped_count,
        "left_out": skipped_count,
    }
