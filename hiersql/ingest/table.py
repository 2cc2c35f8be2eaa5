"""An opened source, as a SQL relation with column names and types."""

import glob
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hiersql.db import Session, Sql, quote_literal
from hiersql.db.session import StatementError
from hiersql.utils.errors import HiersqlError


@dataclass(frozen=True)
class BadRow:
    line: int
    reason: str
    text: str | None


@dataclass
class SourceTable:
    name: str
    relation: Sql
    names: list[str]
    types: list[str]
    frames: dict[str, Any] = field(default_factory=dict)  # the frames that `relation` reads, by SQL name
    encoding: str | None = None
    is_untyped: bool = False  # text or spreadsheet: fields may be padded, and rows may be headers or totals
    delimiter: str | None = None
    has_header: bool = True
    first_line: int = 1
    position_unit: str = "row"
    # The rows above the header, which `relation` lacks.
    skipped_bad_rows: tuple[BadRow, ...] = ()
    skipped_blank_count: int = 0
    # By column index, the texts of the numbers that may have lost digits before they were read.
    rounded_values: dict[int, list[str]] = field(default_factory=dict)

    def find_malformed_rows(self, db: Session) -> tuple[list[BadRow], int]:
        """Return the malformed rows and the number of blank rows among those that `staged` lacks."""
        return list(self.skipped_bad_rows), self.skipped_blank_count

    def iter_lines(self, row_indices: list[int]) -> Iterator[tuple[int, str | None]]:
        """Yield the line number and, if available, the text of the staged rows at the ascending `row_indices`."""
        return ((self.first_line + index, None) for index in row_indices)


@contextmanager
def attribute_errors_to(name: str) -> Iterator[None]:
    """Re-raise a statement's error with the source's `name` instead of the statement's."""
    try:
        yield
    except StatementError as error:
        raise HiersqlError(f"Cannot read {name}: {str(error).rsplit(' (in statement ', 1)[0]}") from error


def describe_relation(db: Session, name: str, relation: Sql, **frames: Any) -> SourceTable:
    with attribute_errors_to(name):
        columns = db.fetch_rows("sources/describe", relation=relation, **frames)
    names = [column["name"] for column in columns]
    types = [column["type"] for column in columns]
    return SourceTable(name, relation, names, types, frames)


def quote_path(path: Path) -> Sql:
    """Return `path` as a SQL literal, escaped so that DuckDB does not expand `[` or `*` as a glob."""
    return quote_literal(glob.escape(str(path.absolute())))
