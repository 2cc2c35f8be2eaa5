"""Cached execution of the report's queries, which records the SQL of each figure."""

import re
from typing import Any

import polars as pl

from hiersql.db import Session, queries, quote_literal

# Reports get forwarded, so the displayed SQL keeps placeholders for the user and their titles.
_REDACTED_PARAMS = ("user", "kind", "title")


class ReportQueries:
    """Runs each query once per set of parameters."""

    def __init__(self, db: Session) -> None:
        self._db = db
        self._results: dict[tuple, pl.DataFrame] = {}
        self._statements: dict[str, None] = {}

    def fetch_frame(self, name: str, /, **params: Any) -> pl.DataFrame:
        key = (name, *params.items())
        if key not in self._results:
            self._results[key] = self._db.fetch_frame(name, **params)
        self._statements[_inline_params(queries.get_statement(name), params)] = None
        return self._results[key]

    def pop_sql(self) -> str:
        """Return the statements requested since the last call, as text that a DuckDB client can run."""
        statements, self._statements = self._statements, {}
        return "\n".join(statements)


def _inline_params(text: str, params: dict[str, Any]) -> str:
    def format_param(match: re.Match[str]) -> str:
        if match[1] in _REDACTED_PARAMS:
            return match[0]
        value = params[match[1]]
        return quote_literal(value) if isinstance(value, str) else str(value).lower()

    return re.sub(r"\$([a-z_]+)", format_param, text)
