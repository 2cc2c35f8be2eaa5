"""Staging the edges of a hierarchy from the items table or from the stored rows of its file."""

from graphlib import CycleError, TopologicalSorter

from hiersql.db import Session, Sql, quote_literal
from hiersql.hierarchies.cells import CellReader, shorten_cell
from hiersql.hierarchies.definition import (
    TEXT_MACRO,
    CellFormat,
    Definition,
    build_text_list_expression,
    find_column,
    resolve_columns,
)
from hiersql.ingest.roles import normalize_column_name
from hiersql.utils.errors import HiersqlError
from hiersql.utils.interface import format_option
from hiersql.utils.logging import format_count, logger

MAX_DEPTH = 1_000
_MAX_CYCLE_NODES_SHOWN = 12
# The normalized names of a column that holds the id of a variant's product.
_PARENT_COLUMNS = {
    f"{prefix}parent{noun}{suffix}"
    for prefix in ("", "post", "item", "product")
    for noun in ("", "item", "product")
    for suffix in ("", "id", "sku", "asin")
}


def list_item_columns(db: Session) -> list[str]:
    return [row["column_name"] for row in db.fetch_rows("hierarchy_edges/list_item_columns")]


def stage_edges(
    db: Session, name: str, definition: Definition, stored_format: CellFormat | None, file_columns: list[str]
) -> tuple[list[str], CellFormat]:
    """Create `staged_edges`. Return the level names, top first, and the format in which the cells were read.

    `stored_format` is None while the hierarchy is being defined, and `file_columns` are then those of its source.
    """
    cell_format = CellFormat()
    if definition.cell_columns:
        db.execute("hierarchy_cells/create_macros")
        columns = _stage_item_rows(db, name, definition, file_columns)
        cell_format = CellReader(db, name, definition, columns, stored_format).read_cells()
    levels = _stage_form_edges(db, name, definition, cell_format)
    if definition.form == "path" and levels == definition.levels[:1] and not definition.verbatim:
        _link_parent_items(db, levels[0])
    if definition.category_column:
        _check_unknown_categories(db, name, definition.category_column, is_new=stored_format is None)
    return levels, cell_format


def stage_format_1_edges(db: Session, name: str, definition: Definition) -> list[str]:
    """Like `stage_edges`, for a definition without a cell format. Trained recommenders refer to its segments."""
    db.execute("hierarchy_cells/create_macros")
    if definition.cell_columns:
        _stage_item_rows(db, name, definition, [], text_macro="to_format_1_text")
    if definition.form == "attribute":
        separator = quote_literal(definition.separator) if definition.separator else Sql("NULL")
        db.execute("hierarchy_cells/stage_format_1_attribute_rows", separator=separator)
    elif definition.separator:
        db.execute("hierarchy_cells/stage_format_1_path_rows", separator=definition.separator)
    levels = _stage_form_edges(db, name, definition, CellFormat(level_separator=definition.separator))
    for row in db.fetch_rows("hierarchy_cells/find_new_structured_segment", name=name):
        raise HiersqlError(
            f"The item {row['item_id']!r} would add the segment {shorten_cell(row['label'])} to {name!r}, which was "
            "defined before nested lists and records were read. Define it again, then repeat the load. "
            "Nothing was loaded."
        )
    return levels


def _stage_item_rows(
    db: Session, name: str, definition: Definition, file_columns: list[str], text_macro: str = TEXT_MACRO
) -> list[str]:
    """Create `staged_hierarchy_rows` with the items' cells, and return the names of the cells' columns."""
    if definition.has_cells_in_file:
        _stage_file_rows(db, name, definition, is_edge_list=False)
        return [find_column(column, file_columns) or column for column in definition.cell_columns]
    columns = _resolve_item_columns(db, definition.cell_columns)
    db.execute(
        "hierarchy_edges/stage_item_rows",
        fields=build_text_list_expression(columns, text_macro),
        level_keys=list(map(normalize_column_name, columns)),
        **_build_order_params(db, definition),
    )
    return columns


def _stage_file_rows(db: Session, name: str, definition: Definition, is_edge_list: bool) -> None:
    db.execute(
        "hierarchy_edges/stage_file_rows",
        name=name,
        table=Sql("staged_edge_rows" if is_edge_list else "staged_hierarchy_rows"),
        is_edge_list=is_edge_list,
        has_edge_rows=definition.form == "edges",
        **_build_order_params(db, definition),
    )


def _build_order_params(db: Session, definition: Definition) -> dict[str, Sql | list[str]]:
    columns = [] if definition.order_from_file else _resolve_item_columns(db, definition.order)
    return {
        "order_values": build_text_list_expression(columns),
        "order_keys": list(map(normalize_column_name, columns)),
    }


def _resolve_item_columns(db: Session, names: list[str]) -> list[str]:
    item_columns = list_item_columns(db) if names else []
    hint = ""
    if len(item_columns) == 1:
        hint = (
            f"Load an items table with {format_option('items')}, or pass a file as {format_option('source')}."
        )
    return resolve_columns(names, item_columns, hint)


def _stage_form_edges(db: Session, name: str, definition: Definition, cell_format: CellFormat) -> list[str]:
    """Return the level names, top first. An edge list has none until its closure is built."""
    levels = definition.levels
    if definition.form == "path":
        if cell_format.level_separator or cell_format.has_lists:
            depth = db.fetch_value("hierarchy_cells/get_depth")
            _check_depth(name, depth, f"Check {format_option('separator')}.")
            levels = [str(level) for level in range(1, depth + 1)]
        db.execute("hierarchy_edges/stage_path_edges", levels=levels)
    elif definition.form == "attribute":
        db.execute("hierarchy_edges/stage_attribute_edges", level=levels[0])
    else:
        _stage_file_rows(db, name, definition, is_edge_list=True)
        db.execute("hierarchy_edges/stage_explicit_edges")
        if definition.category_column:
            db.execute("hierarchy_edges/attach_items")
        _validate_edges(db, name)
    return levels


def _link_parent_items(db: Session, column: str) -> None:
    """If `column` refers to the products of variants, put each product's own item under its segment."""
    if normalize_column_name(column.partition(":")[0]) in _PARENT_COLUMNS:
        sku_column = find_column("sku", list_item_columns(db))
        skus = build_text_list_expression([sku_column] if sku_column else [])
        db.execute("hierarchy_edges/link_parent_items", skus=skus)


def _check_unknown_categories(db: Session, name: str, column: str, is_new: bool) -> None:
    unknown = db.fetch_rows("hierarchy_edges/count_unknown_categories")[0]
    if not unknown["item_count"]:
        return
    message = (
        f"The column {column!r} of {format_count(unknown['item_count'], 'item')} has values that name no single "
        f"segment in the edges of {name!r}, such as {', '.join(map(shorten_cell, unknown['examples']))}."
    )
    if is_new and unknown["share"] > 0.5:
        raise HiersqlError(
            f"{message} Pass the column of the segments' ids as {format_option('attribute')}, "
            f"or that of the edges as {format_option('columns', {'child': 'NAME'})}."
        )
    logger.warning(f"{message} They were skipped. Add them to the edges, and define the hierarchy again.")


def _validate_edges(db: Session, name: str) -> None:
    """Raise if the staged edges have a cycle or more than `MAX_DEPTH` levels."""
    graph: TopologicalSorter[str] = TopologicalSorter()
    for child, parent in db.fetch_frame("hierarchy_edges/list_segment_edges").iter_rows():
        graph.add(parent, child)
    try:
        graph.prepare()
    except CycleError as error:
        cycle = error.args[1]
        if len(cycle) > _MAX_CYCLE_NODES_SHOWN:
            cycle = [*cycle[: _MAX_CYCLE_NODES_SHOWN - 2], "…", cycle[-1]]
        raise HiersqlError(
            f"The edges of {name!r} form a cycle: {' -> '.join(cycle)}. Remove one of these edges."
        ) from None
    depth = 0
    while graph.is_active():
        graph.done(*graph.get_ready())
        depth += 1
    _check_depth(
        name, depth, "Check that its edges lead from child to parent, not from one item to the next."
    )


def _check_depth(name: str, depth: int, hint: str) -> None:
    if depth > MAX_DEPTH:
        raise HiersqlError(
            f"The hierarchy {name!r} is {depth:,} levels deep, and the limit is {MAX_DEPTH:,}. {hint}"
        )
