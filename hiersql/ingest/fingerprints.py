"""Digests of the data, from which a run or a recommender is detected to be stale.

A fingerprint is a row count and the sum of the rows' hashes, so it is independent of row order and additive.
"""

from typing import NamedTuple

from hiersql.db import Session, Sql, render_statement
from hiersql.ingest import orders

_TABLE_BY_PART = {
    "items": Sql("_hiersql.item_attributes"),
    "users": Sql("_hiersql.user_attributes"),
    "event_kinds": Sql("(FROM _hiersql.event_kinds WHERE weight <> 1 OR NOT seen)"),
}


class Digest(NamedTuple):
    row_count: int
    hash_sum: int

    def __str__(self) -> str:
        return f"{self.row_count}:{self.hash_sum}"

    def combine(self, other: Digest) -> Digest:
        return Digest(self.row_count + other.row_count, self.hash_sum + other.hash_sum)


def digest_interactions(db: Session, relation: Sql | None, has_orders: bool) -> Digest:
    """Digest the keyed interactions in `relation`, or all stored ones. `has_orders` includes their order columns."""
    if relation is None:
        table = orders.INTERACTIONS_TABLE
        rows = f"({orders.select_loaded_rows(table)})" if has_orders else table
        # Hashing every id is faster than finding the ids that occur.
        return _digest_relation(db, rows, "_hiersql.user_keys", "_hiersql.item_keys", has_orders)
    users, items = (
        f"_hiersql.{role}_keys WHERE {role}_key IN (SELECT DISTINCT {role}_key FROM {relation})"
        for role in ("user", "item")
    )
    return _digest_relation(db, relation, users, items, has_orders)


def digest_guests(db: Session, relation: str) -> Digest:
    """Digest the keyed rows of guests. They change the fingerprint of the interactions, but not its row count."""
    guest = "(SELECT 0 AS user_key, '' AS user_id)"
    return Digest(0, _digest_relation(db, relation, guest, "_hiersql.item_keys", has_orders=True).hash_sum)


def digest_erased_rows(db: Session, has_orders: bool) -> Digest:
    """Digest the staged interactions of erased users as `digest_interactions` would if they had been stored."""
    db.execute("erasure/create_erased_rows")
    users, items = (f"(SELECT DISTINCT {role}_key, {role}_id FROM erased_rows)" for role in ("user", "item"))
    return _digest_relation(db, "erased_rows", users, items, has_orders)


def _digest_relation(db: Session, interactions: str, users: str, items: str, has_orders: bool) -> Digest:
    if has_orders:
        interactions = f"({render_statement('orders/select_digest_rows', rows=Sql(interactions))})"
    (row,) = db.fetch_rows(
        "fingerprints/digest_interactions", interactions=Sql(interactions), users=Sql(users), items=Sql(items)
    )
    return Digest(int(row["row_count"]), int(row["hash_sum"]))


def digest_table(db: Session, table: Sql) -> Digest:
    (row,) = db.fetch_rows("fingerprints/digest_table", table=table)
    return Digest(int(row["row_count"]), int(row["hash_sum"]))


def get_fingerprint(db: Session, part: str) -> Digest:
    text = db.fetch_value("fingerprints/get", part=part) or "0:0"
    return Digest(*map(int, text.split(":")))


def set_fingerprint(db: Session, part: str, digest: Digest) -> None:
    db.execute("fingerprints/set", part=part, fingerprint=str(digest) if any(digest) else None)


def add_interactions(db: Session, digest: Digest) -> None:
    set_fingerprint(db, "interactions", get_fingerprint(db, "interactions").combine(digest))


def recompute_fingerprints(db: Session, *parts: str) -> None:
    """Recompute the fingerprints of `parts` (default: all) from the tables. Required after deleting rows."""
    for part in parts or ("interactions", *_TABLE_BY_PART):
        digest = (
            digest_table(db, _TABLE_BY_PART[part]) if part in _TABLE_BY_PART else _digest_all_interactions(db)
        )
        set_fingerprint(db, part, digest)


def _digest_all_interactions(db: Session) -> Digest:
    if db.fetch_value("external/get_location"):
        # External rows cannot be hashed here. The new row count alone makes the fingerprint differ from earlier ones.
        return Digest(
            db.fetch_value("external/count_interactions"), get_fingerprint(db, "interactions").hash_sum
        )
    has_orders = bool(orders.list_stored_roles(db))
    guest_digest = digest_guests(db, f"({orders.select_loaded_rows(orders.GUESTS_TABLE)})")
    return digest_interactions(db, None, has_orders).combine(guest_digest)
