"""Tables and queries of PostgreSQL and SQLite as source tables."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa

from hiersql.databases.download import Encoding, download_rows
from hiersql.databases.location import DatabaseLocation
from hiersql.db import Session, Sql
from hiersql.db.session import render_statement
from hiersql.ingest.table import SourceTable, describe_relation


@dataclass(frozen=True)
class _ArrowFile:
    """An Arrow stream file that DuckDB can scan repeatedly, one batch at a time."""

    path: Path

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any:
        return pa.ipc.open_stream(pa.OSFile(str(self.path))).__arrow_c_stream__(requested_schema)


def open_database(db: Session, location: DatabaseLocation, temporary_directory: Path) -> SourceTable:
    """Download the rows first, so that the query runs once, and its transaction ends before they are parsed."""
    rows = _ArrowFile(temporary_directory / "rows.arrows")
    download = download_rows(location, rows.path)
    expressions = ", ".join(
        f"{_build_decode_expression(db, rows, Sql(f'c{index}'), encoding)} AS c{index}"
        for index, encoding in enumerate(download.encodings)
    )
    relation = Sql(f"(SELECT {expressions} FROM database_rows)")
    table = describe_relation(db, str(download.location), relation, database_rows=rows)
    table.names = download.names
    return table


def _build_decode_expression(db: Session, rows: _ArrowFile, column: Sql, encoding: Encoding) -> Sql:
    if encoding.is_time:
        return render_statement("database_rows/decode_time", column=column)
    if encoding.element_type and not db.fetch_value(
        "database_rows/has_nested_arrays", column=column, database_rows=rows
    ):
        return render_statement(
            "database_rows/decode_array", column=column, element_type=Sql(encoding.element_type)
        )
    return column
