"""Inserting staged interactions, without those that are stored already."""

from typing import Any

from hiersql.db import Session, Sql
from hiersql.ingest import fingerprints, keys, order_status, orders
from hiersql.ingest.fingerprints import Digest
from hiersql.ingest.staged_source import StagedSource

_KEYED_ROWS = Sql("keyed_interactions")
_KEYED_ROWS_WITHOUT_RETURNS = Sql("(FROM keyed_interactions WHERE coalesce(quantity >= 0, true))")
_NEW_ROWS = Sql("rows_to_insert")


class InteractionWriter:
    """Writes the sources of one load. `previous_digests` identify the sources without times of earlier loads."""

    def __init__(self, db: Session, previous_digests: set[str]) -> None:
        self._db = db
        self._previous_digests = previous_digests
        self._content_digests: set[str] = set()
        self._has_orders = bool(orders.list_stored_roles(db))

    def insert_staged(self, staged: StagedSource, is_reread: bool) -> tuple[str | None, int]:
        """Insert the staged interactions that are not stored yet, and update `staged.status_counts`.

        Return the content digest of a source without times (else None), and the number of rows without an event kind.
        """
        db = self._db
        self._add_order_roles(staged)
        keys.add_staged_ids(db, "user", staged.are_all_rows_valid)
        keys.add_staged_ids(db, "item", staged.are_all_rows_valid)
        if "label" in staged.column_index_by_role:
            db.execute("loads/update_labels")
        statistics = db.fetch_rows("loads/key_interactions")[0]
        # A database that was read before still has its old rows, so they overlap even without times.
        may_overlap = statistics["min_time"] is not None or is_reread
        is_first_source = not fingerprints.get_fingerprint(db, "interactions").row_count
        order_status.log_cancelled_rows(staged.table.name, staged.cancelled_count)
        if self._has_orders and "status" in orders.list_stored_roles(db):
            order_status.reconcile_statuses(db, staged, statistics["max_time"])
        new_rows = _KEYED_ROWS
        if is_first_source:
            # No row can overlap, so insert without an intermediate copy.
            self._insert_rows(new_rows, is_table_empty=True)
        elif may_overlap:
            new_rows = self._drop_overlap(statistics)
        digest = fingerprints.digest_interactions(db, None if is_first_source else new_rows, self._has_orders)
        content_digest = None
        if not may_overlap:
            content_digest = self._digest_content(staged, digest, self._has_orders)
            if content_digest in self._content_digests:
                digest = Digest(0, 0)
            elif not is_first_source and self._is_loaded_before(staged, content_digest):
                db.execute("erasure/create_restorable_rows")
                new_rows = _NEW_ROWS
                digest = fingerprints.digest_interactions(db, new_rows, self._has_orders)
            elif not is_first_source and "basket" in staged.order_roles:
                new_rows = orders.drop_stored_baskets(db, new_rows)
                digest = fingerprints.digest_interactions(db, new_rows, self._has_orders)
            self._content_digests.add(content_digest)
        counts = staged.status_counts
        if digest.row_count:
            if not is_first_source:
                self._insert_rows(new_rows)
            fingerprints.add_interactions(db, digest)
            if staged.order_roles:
                counts["returns"] = orders.count_returns(
                    db, orders.INTERACTIONS_TABLE if is_first_source else new_rows
                )
        counts["duplicate"] = counts["loaded"] - digest.row_count
        counts["loaded"] = digest.row_count - counts["returns"]
        if counts["anonymous"] and "basket" in staged.order_roles:
            self._insert_guests()
        return content_digest, statistics["no_event_count"]

    def _add_order_roles(self, staged: StagedSource) -> None:
        if staged.order_roles:
            if not self._has_orders:
                orders.add_columns(self._db)
            orders.add_roles(self._db, staged.order_roles)
            self._has_orders = True

    def _drop_overlap(self, statistics: dict[str, Any]) -> Sql:
        if self._has_orders:
            return orders.drop_overlap(self._db, orders.INTERACTIONS_TABLE, _KEYED_ROWS)
        self._db.execute("loads/drop_overlap", **statistics)
        return _NEW_ROWS

    def _insert_rows(self, rows: Sql, is_table_empty: bool = False) -> None:
        if self._has_orders:
            orders.insert_rows(self._db, orders.INTERACTIONS_TABLE, rows, is_table_empty)
        else:
            self._db.execute("loads/insert_interactions", interactions=rows)

    def _insert_guests(self) -> None:
        db = self._db
        keys.add_guest_items(db)
        db.execute("orders/key_guests")
        new_rows = orders.drop_overlap(db, orders.GUESTS_TABLE, Sql("keyed_guests"))
        orders.insert_rows(db, orders.GUESTS_TABLE, new_rows)
        fingerprints.add_interactions(db, fingerprints.digest_guests(db, new_rows))

    def _digest_content(self, staged: StagedSource, digest: Digest, has_orders: bool) -> str:
        """Return `digest` with the erased rows, without which the same file would look new after an erasure."""
        if staged.status_counts["erased"]:
            digest = digest.combine(fingerprints.digest_erased_rows(self._db, has_orders))
        return str(digest)

    def _is_loaded_before(self, staged: StagedSource, content_digest: str) -> bool:
        """Return whether an earlier source without times had the same rows, with or without their order columns."""
        if content_digest in self._previous_digests:
            return True
        if not (staged.order_roles and self._previous_digests):
            return False
        digest = fingerprints.digest_interactions(self._db, _KEYED_ROWS_WITHOUT_RETURNS, has_orders=False)
        return self._digest_content(staged, digest, has_orders=False) in self._previous_digests
