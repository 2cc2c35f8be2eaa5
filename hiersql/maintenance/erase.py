"""Erasure of users from every table and every stored model."""

import secrets
from collections import Counter

from hiersql.db import Session, Sql, quote_identifier
from hiersql.ingest import fingerprints
from hiersql.ingest.erasures import find_erased
from hiersql.maintenance.drop import find_tables_with_column
from hiersql.ranking.parameters import RULE_ACTIONS
from hiersql.serving.derived_state import refresh_derived_state
from hiersql.serving.repository import remove_users
from hiersql.utils.errors import NotFoundError
from hiersql.utils.interface import format_command, format_option
from hiersql.utils.logging import logger

_MAX_LISTED_IDS = 5


def erase_users(db: Session, user_ids: list[str]) -> Counter[str]:
    """Delete the data of `user_ids`, and return the number of deleted rows by table."""
    with refresh_derived_state(db) as changed_keys:
        return _delete_user_data(db, user_ids, changed_keys)


def _delete_user_data(db: Session, user_ids: list[str], changed_keys: list[int]) -> Counter[str]:
    """Extend `changed_keys` by the recommenders whose scores for other users change."""
    user_key_by_id = {
        row["user_id"]: row["user_key"] for row in db.fetch_rows("erasure/find_users", user_ids=user_ids)
    }
    user_keys = [key for key in user_key_by_id.values() if key is not None]
    deleted_counts: Counter[str] = Counter()
    # A table refers to a user by key, or by id in one of two columns.
    for column, values in (("user_key", user_keys), ("user_id", user_ids), ("unknown_user_id", user_ids)):
        for name, table in find_tables_with_column(db, column):
            # The columns of the attribute tables come from source files, and may have any name.
            if name != "item_attributes" and (name != "user_attributes" or column == "user_id"):
                deleted_counts[name] += db.fetch_value(
                    "maintenance/delete_rows", table=table, column=Sql(column), values=values
                )
    deleted_counts["rejected_rows"] = db.fetch_value("erasure/delete_rejected_rows", user_ids=user_ids)
    already_erased_ids = set(find_erased(db, user_ids))
    unknown_ids = [
        user_id for user_id in user_ids if user_id not in user_key_by_id and user_id not in already_erased_ids
    ]
    has_rules = _warn_about_rules(db, user_ids)
    if not (deleted_counts.total() or already_erased_ids or has_rules):
        raise NotFoundError(
            f"The warehouse holds no user {_format_ids(unknown_ids)}. Ids are strings, as in the view `users`."
        )
    if unknown_ids:
        logger.warning(f"Found no user for {len(unknown_ids):,} of the ids ({_format_ids(unknown_ids)}).")
    db.execute("erasure/record", user_ids=user_ids, new_salt=secrets.token_hex(16))
    changed_keys += remove_users(db, user_keys)
    fingerprints.recompute_fingerprints(db, "interactions", "users")
    _warn_about_user_tables(db, user_ids)
    for location in db.fetch_rows("external/list_locations"):
        logger.warning(
            f"The files at {location['location']} are not changed, and may still contain the erased ids."
        )
    return +deleted_counts


def lift_erasures(db: Session, user_ids: list[str]) -> int:
    """Allow later loads to store `user_ids` again, and return how many of them were erased."""
    if not (lifted_count := db.fetch_value("erasure/lift", user_ids=user_ids)):
        raise NotFoundError(
            f"No erasure to lift for {_format_ids(user_ids)}. Pass the ids exactly as they were erased."
        )
    return lifted_count


def _format_ids(user_ids: list[str]) -> str:
    return ", ".join(map(repr, user_ids[:_MAX_LISTED_IDS])) + (", …" if user_ids[_MAX_LISTED_IDS:] else "")


def _warn_about_rules(db: Session, user_ids: list[str]) -> bool:
    """Warn about each stored rule whose text contains one of `user_ids`, and return whether there is any."""
    rules = db.fetch_rows("erasure/find_rules", user_ids=user_ids, actions=list(RULE_ACTIONS))
    for rule in rules:
        owner, number = rule["owner"], rule["number"]
        if rule["owner_type"] != "run":
            location = "the warehouse" if owner is None else f"the recommender {owner!r}"
            remedy = f"{format_command('rules')} with {format_option('remove', number)}"
        else:
            location = f"run {owner}"
            remedy = f"{format_command('drop')} with {format_option('run', int(owner))}"
        logger.warning(
            f"The text of rule {number} of {location} contains an erased id. "
            f"Run {remedy}, then {format_command('compact')}."
        )
    return bool(rules)


def _warn_about_user_tables(db: Session, user_ids: list[str]) -> None:
    for table in db.fetch_rows("database/list_tables", database=None):
        if table["schema"] != "_hiersql" and "user_id" in table["columns"]:
            relation = Sql(f"{quote_identifier(table['schema'])}.{quote_identifier(table['name'])}")
            if db.fetch_value("erasure/count_user_rows", table=relation, user_ids=user_ids):
                logger.warning(
                    f"Your own table {table['name']!r} still contains erased ids. "
                    f"Delete those rows, then run {format_command('compact')}."
                )
