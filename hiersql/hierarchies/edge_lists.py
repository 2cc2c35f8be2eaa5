"""Reading the file of `edges`: a list of child-parent edges, or an adjacency table with a row per segment."""

import re

import polars as pl

from hiersql.db import Session
from hiersql.hierarchies.definition import build_text_list_expression, resolve_columns
from hiersql.hierarchies.edges import list_item_columns
from hiersql.ingest import ReadOptions, Source, read_table
from hiersql.ingest.options import Columns
from hiersql.ingest.roles import normalize_column_name
from hiersql.utils.errors import HiersqlError
from hiersql.utils.interface import format_option
from hiersql.utils.logging import logger

# The values of `cells` in `_hiersql.hierarchy_rows`.
EDGE_FIELDS = ["parent", "child_kind", "level", "child_label", "child_level"]

_OPTIONAL_ROLES = ("child_kind", "level")
# The normalized names of the label's column, in descending priority.
_LABEL_PATTERNS = ("label", "name", "title", "(?!parent).+(label|name|title)", "name.+", "category")


def read_edge_list(db: Session, edges: Source, columns: Columns, options: ReadOptions) -> pl.DataFrame:
    """Return the rows of `edges`, with the columns child, parent, child_kind, level, child_label and all others."""
    role_columns = {role: column for role, column in columns.items() if role != "label"}
    rows = read_table(
        edges, ("child", "parent"), _OPTIONAL_ROLES, role_columns, options, keep_others=True, db=db
    )
    if "label" in columns:
        label_columns = resolve_columns([str(columns["label"])], rows.columns) if columns["label"] else []
    else:
        label_columns = [
            column
            for pattern in _LABEL_PATTERNS
            for column in rows.columns
            if re.fullmatch(pattern, normalize_column_name(column))
        ]
    null_text = pl.lit(None, pl.String)
    return rows.with_columns(
        *(null_text.alias(role) for role in _OPTIONAL_ROLES if role not in rows.columns),
        child_label=pl.col(label_columns[0]) if label_columns else null_text,
    )


def resolve_edges(db: Session, rows: pl.DataFrame, has_category_column: bool) -> pl.DataFrame:
    """Return `rows` with `EDGE_FIELDS`: each child's kind is known, and a root's parent is null."""
    counts = db.fetch_rows(
        "hierarchies/stage_edge_list", source_rows=rows, has_category_column=has_category_column
    )[0]
    if not has_category_column:
        _check_items_are_attached(db, counts["root_count"], counts["edge_count"], rows)
    elif counts["root_count"] and counts["unlisted_parents"]:
        logger.warning(
            f"Parents such as {', '.join(map(repr, counts['unlisted_parents']))} have no row of their own in "
            f"{format_option('edges')}, so they are roots too."
        )
    return db.fetch_frame(
        "hierarchies/resolve_edge_list",
        has_category_column=has_category_column,
        attribute_option=format_option("attribute", "COLUMN"),
    )


def _check_items_are_attached(db: Session, root_count: int, edge_count: int, rows: pl.DataFrame) -> None:
    """Raise if the rows are a table of categories, whose leaves would be mistaken for items."""
    if not root_count:
        return
    if not edge_count:
        child, parent = rows.select("child", "parent").row(0)
        raise HiersqlError(
            f"Every row of {format_option('edges')} is a root, such as {child} -> {parent or 'nothing'}. "
            f"Add rows for the items, or pass their category column as {format_option('attribute')}."
        )
    if db.fetch_value("hierarchies/get_known_leaf_share") > 0.5:
        return
    shares = {
        column: db.fetch_value("hierarchies/get_category_share", value=build_text_list_expression([column]))
        for column in list_item_columns(db)[1:]
    }
    if shares and max(shares.values()) > 0.5:
        column = max(shares, key=shares.__getitem__)
        raise HiersqlError(
            f"The rows of {format_option('edges')} are categories, not items, and the items' column {column!r} has "
            f"their ids. Pass {format_option('attribute', column)} to attach the items by it, "
            "or add a column child_kind that says item or segment."
        )
