"""Finding the users whose stored candidates, vector or batch recommendations a write has made out of date.

It runs only SQL, so it imports no heavy library.
"""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

from hiersql.db import Session


@contextmanager
def mark_outdated_users(
    db: Session, loaded_parts: Collection[str], is_replacing: bool
) -> Iterator[list[int]]:
    """After the block, record what it invalidated, in `outdated_users` and `recommendations`.

    `loaded_parts` names the tables that the block loads. The block may extend the yielded list by the keys of
    recommenders whose scores it changes for all users.
    """
    changed_keys: list[int] = []
    if not db.fetch_value("invalidation/track_recommenders"):
        yield changed_keys
        return
    previous = _read_state(db)
    db.execute("invalidation/save_snapshot", loads_users="users" in loaded_parts)
    last_row_id = None if previous["is_external"] else db.fetch_value("invalidation/get_last_row_id")
    yield changed_keys
    current = _read_state(db)
    changed_parts = {part for part, _ in previous["fingerprints"].items() ^ current["fingerprints"].items()}
    is_comparable = (
        not (previous["is_external"] or current["is_external"])
        and not (is_replacing and "interactions" in changed_parts)
        and previous["has_times"] == current["has_times"]
    )
    if is_comparable:
        _find_changed_users(db, changed_parts, last_row_id, "users" in loaded_parts)
    has_changed_hierarchy = any(part.startswith("hierarchy ") for part in changed_parts)
    db.execute(
        "invalidation/apply",
        changed_keys=changed_keys,
        is_all_changed=bool(changed_parts) and not is_comparable,
        has_changed_hierarchy=has_changed_hierarchy,
        has_changed_attributes=bool(changed_parts & {"items", "users"}),
        is_replacing=is_replacing,
        last_user_key=previous["last_user_key"],
    )


def _read_state(db: Session) -> dict[str, Any]:
    state = db.fetch_rows("invalidation/get_state")[0]
    fingerprints = {
        row["part"]: row["fingerprint"] for row in db.fetch_rows("invalidation/list_fingerprints")
    }
    return state | {"fingerprints": fingerprints}


def _find_changed_users(
    db: Session, changed_parts: set[str], last_row_id: int | None, loads_users: bool
) -> None:
    if "interactions" in changed_parts:
        db.execute("invalidation/find_appended_users", last_row_id=last_row_id)
    if "event_kinds" in changed_parts:
        db.execute("invalidation/find_reweighted_users")
    if "users" in changed_parts and loads_users:
        db.execute("invalidation/find_users_with_changed_columns")
    if any(part.startswith("hierarchy ") for part in changed_parts):
        db.execute("invalidation/find_users_with_regrouped_items")
