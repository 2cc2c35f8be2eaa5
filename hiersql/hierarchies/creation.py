"""Defining a hierarchy: validating the arguments, storing its file's rows, and logging its coverage."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import polars as pl

from hiersql.db import Session, quote_identifier
from hiersql.hierarchies import edge_lists
from hiersql.hierarchies.closure import build_hierarchy
from hiersql.hierarchies.definition import (
    Definition,
    build_text_list_expression,
    find_column,
    resolve_columns,
)
from hiersql.ingest import ReadOptions, Source, catalog, read_table
from hiersql.ingest.keys import add_items
from hiersql.ingest.options import Columns
from hiersql.utils.errors import HiersqlError, InvalidArgumentError
from hiersql.utils.interface import format_option
from hiersql.utils.logging import format_count, logger

# A comma-separated string or a sequence.
type ColumnNames = str | Sequence[str] | None


@dataclass(frozen=True)
class FileRows:
    """The rows of `edges` and of `source`, where they were passed."""

    edges: pl.DataFrame | None
    items: pl.DataFrame | None


def create_definition(
    name: str,
    *,
    path: ColumnNames,
    attribute: str | None,
    has_edges: bool,
    has_source: bool,
    order: ColumnNames,
    mixed: bool,
    separator: str | None,
    list_separator: str | None,
    field: str | None,
    verbatim: bool,
) -> Definition:
    """Validate the arguments of `Warehouse.hierarchy`."""
    path_option, attribute_option, edges_option = map(format_option, ("path", "attribute", "edges"))
    if not name.strip() or "." in name or name == "items":
        raise InvalidArgumentError(
            f"A hierarchy cannot be named {name!r}. Choose a name without a dot, not 'items'."
        )
    if bool(path) == bool(attribute or has_edges):
        raise InvalidArgumentError(
            f"Pass exactly one of {path_option}, {attribute_option} and {edges_option}, "
            f"or {edges_option} with the items' category column as {attribute_option}."
        )
    path_columns = _parse_column_names("path", path)
    is_one_path_column = len(path_columns) == 1
    for keyword, is_passed in (("source", has_source), ("field", field is not None), ("verbatim", verbatim)):
        if is_passed and not (path or attribute):
            raise InvalidArgumentError(
                f"{format_option(keyword)} requires {path_option} or {attribute_option}."
            )
    if separator is not None and not (separator and (attribute or is_one_path_column)):
        raise InvalidArgumentError(
            f"{format_option('separator')} takes non-empty text, "
            f"and requires {attribute_option} or {path_option} with one column."
        )
    if list_separator is not None and not (list_separator not in ("", separator) and is_one_path_column):
        raise InvalidArgumentError(
            f"{format_option('list_separator')} takes non-empty text other than {format_option('separator')}, and "
            f"requires {path_option} with one column. For {attribute_option}, pass {format_option('separator')}."
        )
    if field is not None and (verbatim or not field):
        raise InvalidArgumentError(
            f"{format_option('field')} takes a name, and conflicts with {format_option('verbatim')}."
        )
    return Definition(
        form="edges" if has_edges else "path" if path else "attribute",
        levels=[attribute] if attribute and not has_edges else path_columns,
        order=_parse_column_names("order", order),
        mixed=mixed,
        separator=separator,
        from_file=has_edges or has_source,
        order_from_file=False,
        list_separator=list_separator,
        field=field,
        verbatim=verbatim,
        category_column=(attribute or None) if has_edges else None,
        category_from_file=has_edges and has_source,
    )


def read_files(
    db: Session, edges: Source | None, source: Source | None, columns: Columns | None, options: ReadOptions
) -> FileRows:
    columns = columns or {}
    if columns and edges is None and source is None:
        raise InvalidArgumentError(
            f"{format_option('columns')} applies to {format_option('source')} or {format_option('edges')}. "
            "Pass one of them, or omit it."
        )
    return FileRows(
        None if edges is None else edge_lists.read_edge_list(db, edges, columns, options),
        None
        if source is None
        else read_table(source, ("item",), (), columns, options, keep_others=True, db=db),
    )


def define_hierarchy(db: Session, name: str, definition: Definition, rows: FileRows) -> pl.DataFrame:
    """Store and build the hierarchy, replacing any of that name. Return one row per target."""
    ordered_rows = rows.items if rows.edges is None else rows.edges
    if ordered_rows is not None and any(
        find_column(column, ordered_rows.columns) for column in definition.order
    ):
        definition = replace(definition, order_from_file=True)
    db.execute("hierarchies/delete_definition", name=name)
    db.execute(
        "hierarchies/insert_definition",
        name=name,
        definition=definition.to_json(),
        mixed=definition.mixed,
        ordered=bool(definition.order),
    )
    _store_rows(db, name, definition, rows)
    build_hierarchy(db, name, definition, [] if rows.items is None else rows.items.columns)
    catalog.refresh_catalog(db)
    summary = db.fetch_frame("hierarchies/summarize", name=name, levels=definition.levels)
    if not summary["segments"].sum():
        raise HiersqlError(f"No item falls under any segment of {name!r}. Check its columns or its file.")
    _log_coverage(db, name, definition, summary)
    return summary


def _parse_column_names(keyword: str, value: ColumnNames) -> list[str]:
    names = [name.strip() for name in (value.split(",") if isinstance(value, str) else value or [])]
    if "" in names or len({name.casefold() for name in names}) < len(names):
        raise InvalidArgumentError(f"{format_option(keyword)} takes column names, each once, not {value!r}.")
    return names


def _store_rows(db: Session, name: str, definition: Definition, rows: FileRows) -> None:
    order_columns = definition.order if definition.order_from_file else []
    if rows.edges is not None:
        edges = edge_lists.resolve_edges(db, rows.edges, bool(definition.category_column))
        add_items(db, edges.filter(child_kind="item").select(item_id="child"))
        _insert_rows(db, name, edges, "child", edge_lists.EDGE_FIELDS, order_columns)
        order_columns = []
    if rows.items is not None:
        add_items(db, rows.items.select(item_id="item"))
        _insert_rows(db, name, rows.items, "item", definition.cell_columns, order_columns)


def _insert_rows(
    db: Session, name: str, rows: pl.DataFrame, child_column: str, fields: list[str], order_columns: list[str]
) -> None:
    db.execute(
        "hierarchies/insert_rows",
        name=name,
        source_rows=rows,
        child=quote_identifier(child_column),
        fields=build_text_list_expression(resolve_columns(fields, rows.columns)),
        order_values=build_text_list_expression(resolve_columns(order_columns, rows.columns)),
    )


def _log_coverage(db: Session, name: str, definition: Definition, summary: pl.DataFrame) -> None:
    top_target = summary.row(0, named=True)
    segments = format_count(top_target["segments"], "top segment")
    message = f"{name}: {segments} over {format_count(top_target['items'], 'item')}."
    if top_target["items_outside"]:
        items = format_count(top_target["items_outside"], "item")
        interactions = format_count(top_target["interactions_outside"], "interaction")
        suffix = "; each such item is a title itself" if definition.mixed else ""
        message += f" {items} and {interactions} fall outside{suffix}."
    logger.info(message)
    if top_target["interactions_outside"] and not top_target["interactions"]:
        logger.warning(f"No interaction has an item of {name!r}. Check that both use the same item ids.")
    elif (
        top_target["interactions_outside"]
        and not definition.mixed
        and db.fetch_value("hierarchies/has_available_items_outside", name=name)
    ):
        logger.warning(
            f"The target {name!r} excludes the items outside its segments. "
            f"With {format_option('mixed', True)}, each is a title itself."
        )
