"""Building the transitive closure and the targets of a hierarchy from its stored definition."""

import json
from dataclasses import asdict

from hiersql.db import Session, Sql
from hiersql.hierarchies import edges
from hiersql.hierarchies.definition import CellFormat, Definition, find_column
from hiersql.utils.errors import HiersqlError, make_unknown_name_error

MAX_SEGMENT_PAIRS = 10_000_000
MAX_ITEM_PAIRS = 50_000_000


def refresh_hierarchies(db: Session) -> None:
    """Rebuild each hierarchy that reads the items table."""
    item_columns = edges.list_item_columns(db)
    for row in db.fetch_rows("hierarchies/list_definitions"):
        name, definition = row["hierarchy"], Definition(**json.loads(row["definition"]))
        for column in definition.item_columns:
            if find_column(column, item_columns) is None:
                raise HiersqlError(
                    f"The hierarchy {name!r} reads the column {column!r}, which the new items lack. "
                    "Keep that column, or drop the hierarchy first."
                )
        if not definition.item_columns:
            continue
        if row["cell_format"] is None:
            levels = edges.stage_format_1_edges(db, name, definition)
        else:
            cell_format = CellFormat(**json.loads(row["cell_format"]))
            levels, _ = edges.stage_edges(db, name, definition, cell_format, [])
        _build_closure(db, name, definition, levels)


def drop_hierarchy(db: Session, name: str) -> None:
    """Delete a hierarchy and its targets. Its segment keys are never reused."""
    names = [row["hierarchy"] for row in db.fetch_rows("hierarchies/list_definitions")]
    if name not in names:
        raise make_unknown_name_error("hierarchy", name, names)
    db.execute("closure/delete", name=name)
    db.execute("hierarchies/delete_targets", name=name)
    db.execute("hierarchies/delete_definition", name=name)


def build_hierarchy(db: Session, name: str, definition: Definition, file_columns: list[str]) -> None:
    """Build a new hierarchy, and store the format of its cells."""
    levels, cell_format = edges.stage_edges(db, name, definition, None, file_columns)
    db.execute("hierarchies/set_cell_format", name=name, cell_format=json.dumps(asdict(cell_format)))
    _build_closure(db, name, definition, levels)


def _build_closure(db: Session, name: str, definition: Definition, levels: list[str]) -> None:
    db.execute("closure/assign_keys", name=name)
    _stage_ancestors(db, name)
    db.execute("closure/delete", name=name)
    db.execute("closure/insert_closure", name=name, is_ordered=Sql("true" if definition.order else "false"))
    db.execute("closure/insert_segments", name=name, top_level=levels[0] if levels else None)
    db.execute("closure/insert_targets", name=name, levels=levels, mixed=definition.mixed)
    db.execute("closure/insert_fingerprint", name=name, mixed=definition.mixed)


def _stage_ancestors(db: Session, name: str) -> None:
    counts = db.fetch_rows("closure/stage_ancestors", max_pairs=MAX_SEGMENT_PAIRS)[0]
    for pair_count, max_pairs, descendant in (
        (counts["segment_pair_count"], MAX_SEGMENT_PAIRS, "a segment"),
        (counts["item_pair_count"], MAX_ITEM_PAIRS, "an item"),
    ):
        if pair_count > max_pairs:
            raise HiersqlError(
                f"The closure of {name!r} exceeds the limit of {max_pairs:,} pairs of {descendant} and an ancestor. "
                "Remove some levels or parents."
            )
