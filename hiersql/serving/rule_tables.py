"""Keeping the tables current that SQL serving precomputes for rules, caps and balance.

They hold only what follows from the catalog and the hierarchies. A rule's own query still runs at every call.
"""

import json
from typing import Any

from hiersql.db import Session


def refresh_rule_tables(db: Session, key: int | None = None) -> None:
    """Recompute the tables if their inputs changed. `key` is a recommender whose parameters changed, or 0 for all."""
    (state,) = db.fetch_rows("rule_tables/get_state")
    digest = None
    if state["is_needed"]:
        digest = db.fetch_value("rule_tables/compute_digest")
        if state["reads_items"]:
            digest += " " + db.fetch_value("rule_tables/compute_items_digest")
    is_changed = digest != state["digest"]
    if is_changed:
        db.execute("rule_tables/clear")
    if digest is None or not (is_changed or key is not None):
        return
    if is_changed:
        db.execute("rule_tables/save_digest", digest=digest)
        if state["reads_items"]:
            db.execute("rule_tables/copy_items")
    rows = db.fetch_rows("rule_tables/list_recommenders")
    for target in sorted({row["target"] for row in rows if row["has_rules"]}):
        db.execute("rule_tables/add_title_items", target=target)
    db.execute("rule_tables/delete_classes", key=key)
    for row in rows:
        if row["has_classes"] and (is_changed or row["recommender_key"] == key):
            _add_classes(db, row)


def _add_classes(db: Session, row: dict[str, Any]) -> None:
    # Imported here, since most loads do not change a hierarchy.
    from hiersql.ranking.parameters import ConstraintParameters

    config = ConstraintParameters.from_model_params(json.loads(row["params"]))
    shares = config.shares
    db.execute(
        "rule_tables/add_classes",
        key=row["recommender_key"],
        target=row["target"],
        capped_groupings=list(config.caps),
        limits=list(config.caps.values()),
        grouping=config.balance_target,
        group_ids=None if shares is None else list(shares),
    )
