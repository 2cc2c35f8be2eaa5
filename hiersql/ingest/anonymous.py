"""Placeholder user ids in a log, whose rows would otherwise merge into one very active user."""

from hiersql.db import Session
from hiersql.utils.errors import HiersqlError
from hiersql.utils.interface import format_option

# What programs write for a missing value. `NA` is also a real id.
NULL_MARKERS = (
    *("NULL", "null", "(null)", "None", "NaN", "nan", "N/A", "n/a", "#N/A", "<NA>", "undefined", "(not set)"),
    "00000000-0000-0000-0000-000000000000",
)
# In lowercase. These may be real ids, so they raise.
_SUSPECT_IDS = ("null", "none", "nil", "guest", "anonymous", "anon", "unknown", "[deleted]", "-1", "-", "?")
# These are usually real ids, so they raise only if they have far more rows than the average user.
_SUSPECT_NUMBERS = ("0", "99999", "999999", "9999999", "99999999", "999999999")
_MIN_NUMBER_ROWS = 20
_MIN_NUMBER_SHARE = 0.01
_MIN_NUMBER_RATIO = 10


def clear_placeholder_users(db: Session, source_name: str, anonymous_users: tuple[str, ...] | None) -> None:
    """Set the staged user to NULL where it is a null marker or one of `anonymous_users`.

    With an empty `anonymous_users` every id is real. With None, raise if another id may be a placeholder.
    """
    if anonymous_users == ():
        return
    ids = [*NULL_MARKERS, *(anonymous_users or ())]
    suspect_ids = [*_SUSPECT_IDS, *_SUSPECT_NUMBERS] if anonymous_users is None else []
    rows = db.fetch_rows("staging/count_placeholder_users", ids=ids, lowercase_ids=suspect_ids)
    if suspects := [row for row in rows if row["user_id"] not in ids and _is_suspect(**row)]:
        counts = " and ".join(f"{row['user_id']!r} ({row['row_count']:,} rows)" for row in suspects)
        option = format_option("anonymous_users", ",".join(row["user_id"] for row in suspects))
        raise HiersqlError(
            f"{source_name}: the user {counts} may be a placeholder for many people. Pass {option} to leave those "
            f"rows out, or an empty {format_option('anonymous_users')} if every id is a real user."
        )
    if any(row["user_id"] in ids for row in rows):
        db.execute("staging/clear_users", ids=ids)


def _is_suspect(user_id: str, row_count: int, total_row_count: int, user_count: int) -> bool:
    if user_id not in _SUSPECT_NUMBERS:
        return row_count > 1
    return row_count >= max(_MIN_NUMBER_ROWS, _MIN_NUMBER_SHARE * total_row_count) and row_count * (
        user_count - 1
    ) > _MIN_NUMBER_RATIO * (total_row_count - row_count)
