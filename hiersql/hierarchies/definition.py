"""The stored definition of a hierarchy, from which it is rebuilt when the items change."""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from typing import Literal

from hiersql.db import Sql, quote_identifier
from hiersql.utils.errors import make_unknown_name_error

TEXT_MACRO = "_hiersql.to_text"

# RecBole writes a column's type after its name.
_TYPE_SUFFIX = re.compile(r":(token|float)(_seq)?$")


@dataclass(frozen=True)
class Definition:
    """The arguments of a hierarchy. The field names are stored as JSON."""

    form: Literal["path", "attribute", "edges"]
    levels: list[str]  # a path's columns, top first; or the one column of an attribute or of whole paths
    order: list[str]  # the columns that order the items within a segment
    mixed: bool
    separator: str | None
    from_file: bool  # the rows are in `_hiersql.hierarchy_rows`, not in the items table
    order_from_file: bool
    list_separator: str | None = None
    field: str | None = None
    verbatim: bool = False
    category_column: str | None = None  # attaches the items to the segments of an edge list
    category_from_file: bool = False

    @property
    def cell_columns(self) -> list[str]:
        """The columns whose cells name the segments of an item."""
        return [self.category_column] if self.category_column else self.levels

    @property
    def has_cells_in_file(self) -> bool:
        return self.category_from_file if self.category_column else self.from_file

    @property
    def item_columns(self) -> list[str]:
        """The columns of the items table that the hierarchy reads."""
        return ([] if self.has_cells_in_file else self.cell_columns) + (
            [] if self.order_from_file else self.order
        )

    def to_json(self) -> str:
        """Return the fields that differ from their defaults."""
        values = ((field, getattr(self, field.name)) for field in fields(self))
        return json.dumps({field.name: value for field, value in values if value != field.default})


@dataclass(frozen=True)
class CellFormat:
    """How the cells are read, as passed or inferred. It is stored as JSON, so that no later load changes it."""

    level_separator: str | None = None
    list_separator: str | None = None  # None is `|`, except for a path without `level_separator`
    has_lists: bool = False  # `[x]` is a list, not a name; and a path's levels are numbered


def find_column(name: str, columns: Iterable[str]) -> str | None:
    """Return the column that equals `name`, or else one that differs only in case, whitespace or type suffix."""
    columns = list(columns)
    for fold in (str, _fold_name, lambda column: _TYPE_SUFFIX.sub("", _fold_name(column))):
        if column := {fold(column): column for column in columns}.get(fold(name)):
            return column
    return None


def resolve_columns(names: Sequence[str], columns: Sequence[str], hint: str = "") -> list[str]:
    """Return the element of `columns` for each of `names`. Raise if one has none."""
    resolved = []
    for name in names:
        if (column := find_column(name, columns)) is None:
            raise make_unknown_name_error("column", name, columns, hint)
        resolved.append(column)
    return resolved


def is_sequence_column(column: str) -> bool:
    """Whether the header declares that the cells are sequences of space-separated tokens."""
    return bool((match := _TYPE_SUFFIX.search(_fold_name(column))) and match[2])


def build_text_list_expression(columns: Sequence[str], text_macro: str = TEXT_MACRO) -> Sql:
    """Return SQL for a VARCHAR[] of the values of `columns`."""
    expressions = (f"{text_macro}({quote_identifier(column)})" for column in columns)
    return Sql("[" + ", ".join(expressions) + "]::VARCHAR[]")


def _fold_name(name: str) -> str:
    return "_".join(name.casefold().split())
