"""The roles status and cancellation. A row of a cancelled, failed or refunded order is stored with the portion 0."""

from datetime import datetime

from hiersql.db import Session, Sql, render_statement
from hiersql.ingest import fingerprints, orders
from hiersql.ingest.roles import normalize_column_name
from hiersql.ingest.staged_source import StagedSource
from hiersql.utils.errors import HiersqlError
from hiersql.utils.interface import format_option
from hiersql.utils.logging import logger

_NO_STORED_LINES = Sql("FROM staged WHERE false")


def cancel_staged_rows(db: Session, staged: StagedSource) -> None:
    roles = staged.column_index_by_role
    if "cancellation" in roles:
        db.execute("order_status/apply_cancellations")
    if _has_status_on_first_line(staged):
        db.execute("order_status/fill_from_first_line")
    staged.cancelled_count = db.fetch_value(
        "order_status/cancel_staged",
        # A library's loan is `returned` too, and a subscription `expired`.
        has_amounts=not roles.keys().isdisjoint(("quantity", *orders.MONEY_ROLES)),
        is_payment_status=_get_status_name(staged) in ("financialstatus", "paymentstatus"),
    )


def check_complete_orders(db: Session, staged: StagedSource) -> None:
    """Raise if the staged chunk of a file has an order without its first line, which has the status."""
    if _has_status_on_first_line(staged) and (basket := db.fetch_value("order_status/find_missing")):
        raise HiersqlError(
            f"{staged.table.name}: the order {basket!r} has no {staged.get_column_name('status')!r} in the rows that "
            f"one Spark task reads. Write the status on every line, load without {format_option('engine', 'spark')}, "
            f"or count every order with {format_option('columns', {'status': ''})}."
        )


def _has_status_on_first_line(staged: StagedSource) -> bool:
    """Return whether the source is Shopify's export. In others, a status may be that of its line alone."""
    return "basket" in staged.order_roles and _get_status_name(staged) == "financialstatus"


def _get_status_name(staged: StagedSource) -> str | None:
    has_status = "status" in staged.column_index_by_role
    return normalize_column_name(staged.get_column_name("status")) if has_status else None


def log_cancelled_rows(source_name: str, row_count: int) -> None:
    if row_count:
        logger.info(
            f"{source_name}: rows of cancelled, voided, failed or refunded orders, which are no purchases: "
            f"{row_count:,}. Pass {format_option('columns', {'status': ''})} to count them."
        )


def merge_partition_statuses(db: Session) -> None:
    """Merge the versions of each order line in the table `staged` of a Spark partition, which has all its files."""
    db.execute("order_status/create_macros")
    db.execute("order_status/cancel_in_all_files")
    db.execute("order_status/merge_versions", stored_lines=_NO_STORED_LINES)


def reconcile_statuses(db: Session, staged: StagedSource, max_time: datetime | None) -> None:
    """Give each staged row and the stored row that it repeats the same portion, so that it is a duplicate.

    A cancelled row is restored only by a source with a status whose `max_time` is not before the log's.
    """
    has_status = "status" in staged.order_roles
    if has_status and "basket" in staged.order_roles:
        db.execute("order_status/create_macros")
        db.execute(
            "order_status/merge_versions", stored_lines=render_statement("order_status/select_stored_lines")
        )
    if not fingerprints.get_fingerprint(db, "interactions").row_count:
        return
    may_restore = has_status and db.fetch_value("order_status/is_latest_export", max_time=max_time)
    for table in (orders.INTERACTIONS_TABLE, orders.GUESTS_TABLE):
        if db.fetch_value("order_status/reconcile", table=table, may_restore=may_restore):
            db.execute("orders/match_returns", table=table, rows=Sql("status_changes"))
            fingerprints.recompute_fingerprints(db, "interactions")
