"""The roles basket, quantity and price: their staging, their columns, and the returns that cancel purchases."""

from hiersql.db import Session, Sql, format, render_statement
from hiersql.ingest.staged_source import StagedSource

INTERACTIONS_TABLE = Sql("_hiersql.interactions")
GUESTS_TABLE = Sql("_hiersql.guest_interactions")
MONEY_ROLES = ("price", "revenue")


def compute_amounts(db: Session, staged: StagedSource, has_events: bool) -> None:
    """Give each staged row its unit price, which is not negative, and each return a negative quantity."""
    roles = staged.column_index_by_role
    for role in ("quantity", *MONEY_ROLES):
        if role in roles:
            db.execute("orders/mark_large_amounts", role=Sql(role), role_name=role)
    if "revenue" in roles:
        db.execute("orders/divide_revenue")
    if "price" in staged.order_roles:
        db.execute("orders/normalize_refunds")
    if has_events:
        has_amounts = bool({"quantity", "price"} & set(staged.order_roles))
        db.execute("orders/normalize_refund_events", has_amounts=has_amounts)


def list_stored_roles(db: Session) -> list[str]:
    return [row["role"] for row in db.fetch_rows("orders/list_roles")]


def add_roles(db: Session, roles: list[str]) -> None:
    """Record the order `roles` of a source, which make the log one of orders."""
    if roles:
        db.execute("orders/add_roles", roles=roles)
        db.execute("orders/enable_macros")


def reset_log(db: Session) -> None:
    """Replace the interactions by an empty table without order columns."""
    db.execute("schema/log")
    for macro in ("apply_returns", "rate_interactions"):
        db.execute(f"definitions/_hiersql.{macro}")
    format.reinstall_view(db, "interactions")


def add_columns(db: Session) -> None:
    db.execute("orders/add_columns")
    format.reinstall_view(db, "interactions")


def select_loaded_rows(table: Sql) -> Sql:
    return render_statement("orders/select_loaded_rows", table=table)


def drop_overlap(db: Session, table: Sql, rows: Sql) -> Sql:
    """Return the relation of the keyed `rows` that `table` does not have yet."""
    (profile,) = db.fetch_rows("orders/profile_rows", rows=rows)
    db.execute("orders/drop_overlap", rows=rows, stored_rows=select_loaded_rows(table), **profile)
    return Sql("rows_to_insert")


def drop_stored_baskets(db: Session, rows: Sql) -> Sql:
    """Return the relation of the keyed `rows` without times, less the lines that their stored baskets have."""
    db.execute("orders/drop_stored_baskets", rows=rows, stored_rows=select_loaded_rows(INTERACTIONS_TABLE))
    return Sql("rows_to_insert")


def insert_rows(db: Session, table: Sql, rows: Sql, is_table_empty: bool = False) -> None:
    """Insert the keyed `rows` into `table`, and match the returns that they affect with purchases."""
    db.execute("orders/insert_rows", table=table, rows=rows)
    # Reading `rows` again would repeat its joins on text ids.
    db.execute("orders/match_returns", table=table, rows=table if is_table_empty else rows)


def count_returns(db: Session, rows: Sql) -> int:
    return db.fetch_rows("orders/profile_rows", rows=rows)[0]["return_count"]
