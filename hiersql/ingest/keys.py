"""Integer surrogate keys for user and item ids. A key is positive and never changes."""

from typing import Any

from hiersql.db import Session, Sql, quote_identifier


def add_items(db: Session, frame: Any) -> None:
    """Assign a key to each new id in the column `item_id` of `frame`."""
    db.execute("loads/add_items", ids=Sql("new_ids"), new_ids=frame)


def add_users(db: Session, frame: Any) -> None:
    """Assign a key to each new id in the column `user_id` of `frame`."""
    db.execute("loads/add_users", ids=Sql("new_ids"), new_ids=frame)


def get_id_variants_table(role: str) -> Sql:
    """Return the temporary table that maps each distinct raw id of a staged role to its normalized id."""
    return quote_identifier(f"{role}_id_variants")


def unify_staged_spellings(db: Session, role: str) -> None:
    """Map the staged ids of `role` that differ only in their Unicode form to one id, preferably a stored one."""
    id_variants = get_id_variants_table(role)
    if db.fetch_value("loads/has_non_ascii_ids", id_variants=id_variants):
        db.execute(
            "loads/unify_spellings",
            id_variants=id_variants,
            role=quote_identifier(role),
            keys=Sql(f"_hiersql.{role}_keys"),
            id_column=Sql(f"{role}_id"),
        )


def add_staged_ids(db: Session, role: str, are_all_rows_valid: bool = False) -> None:
    """Assign a key to each new id of `role` in the valid staged rows.

    If all rows are valid, the id variants table already has the distinct ids, which saves a scan of `staged`.
    """
    if are_all_rows_valid:
        ids = f"SELECT normalized_id FROM {get_id_variants_table(role)}"
    else:
        ids = f'SELECT "{role}" FROM staged WHERE row_status IS NULL'
    db.execute(f"loads/add_{role}s", ids=Sql(f"({ids}) AS ids ({role}_id)"))


def add_guest_items(db: Session) -> None:
    """Assign a key to each new item id in the staged rows of guests."""
    db.execute("loads/add_items", ids=Sql("(SELECT item AS item_id FROM staged WHERE row_status = 'guest')"))
