"""Parsing of SQL text. It holds the GIL and is a quarter of a small statement's time, so its results are cached."""

import re
from typing import Any

import duckdb

# In `sql/`, these change only the warehouse and the connection's temporary objects.
_DATA_STATEMENT_TYPES = [
    getattr(duckdb.StatementType, name)
    for name in (
        "SELECT",
        "INSERT",
        "UPDATE",
        "DELETE",
        "MERGE_INTO",
        "CREATE",
        "ALTER",
        "DROP",
        "COPY_DATABASE",
    )
]
_EXPANDED_KEYWORD = re.compile(r"\b(PIVOT|PRAGMA)", re.IGNORECASE)
_MAX_CACHED_CHARACTERS = 1_000_000

_statements_by_text: dict[str, list[Any]] = {}
_cached_character_count = 0


def parse_statements(connection: duckdb.DuckDBPyConnection, text: str, is_named: bool) -> list[Any]:
    """Return the statements of `text`, which any connection can execute. `is_named` is false for a user's query."""
    if is_named and (cached := _statements_by_text.get(text)):
        return cached
    statements = connection.extract_statements(text)
    # The parser expands a PIVOT to statements that create types, and a PRAGMA according to the connection's state.
    if is_named and not _EXPANDED_KEYWORD.search(text):
        _add_to_cache(text, statements)
    return statements


def may_change_instance(statement: Any, is_named: bool) -> bool:
    """Return whether `statement` may leave state that the next user of the DuckDB instance would see."""
    if not is_named:
        return statement.type != duckdb.StatementType.SELECT
    return statement.type not in _DATA_STATEMENT_TYPES and "SET memory_limit" not in statement.query


def _add_to_cache(text: str, statements: list[Any]) -> None:
    global _cached_character_count
    _cached_character_count += len(text)
    if _cached_character_count > _MAX_CACHED_CHARACTERS:
        _statements_by_text.clear()
        _cached_character_count = 0
    else:
        _statements_by_text[text] = statements
