"""The catalog: which items can be recommended, and which users are still served."""

from hiersql.db import Session, Sql, quote_identifier, quote_literal
from hiersql.ingest.roles import normalize_column_name
from hiersql.utils.errors import HiersqlError, make_unknown_name_error
from hiersql.utils.interface import format_command, format_option
from hiersql.utils.logging import format_count, logger

UNLISTED_ITEM_MODES = ("exclude", "offer")
STORED_ITEM_COUNTS = Sql("_hiersql.item_counts")

_MAX_UNLISTED_SHARE = 0.5


def set_unlisted_item_mode(db: Session, mode: str) -> None:
    if mode not in UNLISTED_ITEM_MODES:
        raise make_unknown_name_error(
            f"value of {format_option('unlisted_items')}", mode, UNLISTED_ITEM_MODES
        )
    db.execute("catalog/set_unlisted_items", unlisted_items=mode)


def update_delisted(db: Session, part: str, is_replaced: bool) -> None:
    """After a load of `part` ("items" or "users"), record the ids that left its table or returned to it."""
    db.execute(f"catalog/relist_{part}")
    if not is_replaced:
        return
    if part == "items":
        if item_count := db.fetch_value("catalog/delist_items", attributes=_build_attribute_map(db)):
            logger.info(
                f"{format_count(item_count, 'item')} left the catalogue, and will count only as history."
            )
    elif user_count := db.fetch_value("catalog/delist_users"):
        logger.info(
            f"{format_count(user_count, 'user')} left the users table, "
            "and will get no batch recommendations or campaign messages."
        )


def _build_attribute_map(db: Session) -> Sql:
    """Return the entries of a MAP from normalized column name to text value, for a row of `previous_items`."""
    names = [
        column["name"] for column in db.fetch_rows("sources/describe", relation=Sql("previous_items"))[1:]
    ]
    entries = {normalize_column_name(name): f"_hiersql.to_text({quote_identifier(name)})" for name in names}
    return Sql("{" + ", ".join(f"{quote_literal(key)}: {value}" for key, value in entries.items()) + "}")


def check_unlisted_items(db: Session, item_counts: Sql) -> None:
    """Log the ids in `item_counts` that the items table never had.

    Raise if `unlisted_items` was never set and such ids exceed `_MAX_UNLISTED_SHARE` of all interactions.
    """
    state = db.fetch_rows("catalog/get_state")[0]
    if not state["has_unlisted"]:
        return
    unlisted = db.fetch_rows("catalog/count_unlisted", item_counts=item_counts)[0]
    if not unlisted["row_count"]:
        return
    examples = ", ".join(map(repr, unlisted["examples"]))
    offer_option = format_option("unlisted_items", "offer")
    if state["unlisted_items"] is None and unlisted["share"] > _MAX_UNLISTED_SHARE:
        share = db.fetch_rows("catalog/count_unlisted", item_counts=STORED_ITEM_COUNTS)[0]["share"]
        if share > _MAX_UNLISTED_SHARE:
            raise HiersqlError(
                f"{share:.0%} of the interactions have item ids that are not in the items table, such as {examples}. "
                f"Check that both use the same ids. If they do, pass {offer_option} to recommend those items too, "
                f"or {format_option('unlisted_items', 'exclude')} to keep them as history only."
            )
    consequence = (
        f"They count as history, and are recommended only with {offer_option}."
        if state["excludes_unlisted"]
        else "They can be recommended, as items without attributes."
    )
    log_message = logger.warning if state["unlisted_items"] is None else logger.info
    log_message(
        f"Ids that match no item: {unlisted['item_count']:,}, in {unlisted['row_count']:,} of the interactions, "
        f"such as {examples}. {consequence}"
    )


def refresh_catalog(db: Session) -> None:
    """Record the added items, recompute the unavailable titles, and delete those from the stored recommendations."""
    if first_item_key := db.fetch_value("item_arrivals/get_first_unrecorded_key"):
        db.execute("item_arrivals/insert", first_item_key=first_item_key)
    db.execute("catalog/refresh")
    if list_count := db.fetch_value("catalog/prune_titles"):
        logger.warning(
            f"{format_count(list_count, 'stored list')} lost titles that left the catalogue. "
            f"Run {format_command('recommend')} to recompute them."
        )


def remove_former_users(db: Session) -> None:
    """Delete the stored recommendations of the users that a replacing load removed."""
    db.execute("catalog/prune_users")
    for row in db.fetch_rows("catalog/list_external_lists"):
        logger.warning(
            f"The recommendations at {row['location']} still have the items and users of the previous load. "
            f"Write those of {row['recommender']!r} again."
        )
