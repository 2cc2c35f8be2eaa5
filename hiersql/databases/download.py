"""Streaming of a table or query into an Arrow file, in forms that the drivers transfer exactly."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from hiersql.databases.connection import Connection, open_transaction
from hiersql.databases.location import DatabaseLocation
from hiersql.databases.tables import Table, find_table, list_tables
from hiersql.db import Sql
from hiersql.utils.errors import HiersqlError, InvalidArgumentError, NotFoundError, make_unknown_name_error

_MAX_LISTED_TABLES = 50
# The PostgreSQL types that the driver transfers exactly, with their DuckDB types as array elements.
_NATIVE_TYPES = {
    "bool": "BOOLEAN",
    **dict.fromkeys(("int2", "int4", "int8"), "BIGINT"),
    **dict.fromkeys(("float4", "float8"), "DOUBLE"),
    **dict.fromkeys(("text", "varchar", "interval"), "VARCHAR"),
}
_TIME_TYPES = ("date", "timestamp", "timestamptz")


class Encoding(NamedTuple):
    """How a column is transferred."""

    statement: str | None = None  # the expression that the database applies
    element_type: str | None = None  # the DuckDB type of the elements, for an array that arrives as JSON

    @property
    def is_time(self) -> bool:
        return self.statement == "encode_time"


class Download(NamedTuple):
    location: DatabaseLocation  # with the table's name, if that was omitted
    names: list[str]
    encodings: list[Encoding]


def download_rows(location: DatabaseLocation, output_path: Path) -> Download:
    """Write the rows at `location` to `output_path` as an Arrow stream with the columns c0, c1, ..."""
    with open_transaction(location) as connection:
        if location.query:
            relation = Sql(f"({location.query}\n)")
        else:
            table = _select_table(connection)
            relation, location = table.sql_name, replace(location, selector=table.selector)
        names = connection.stream_rows(
            "describe", lambda reader: reader.read_all().column_names, relation=relation
        )
        if not names:
            raise InvalidArgumentError(f"Cannot read {location}: it has no columns.")
        columns = [Sql(f"c{index}") for index in range(len(names))]
        encodings = _choose_encodings(connection, relation, columns)
        expressions = [
            f"{connection.render_statement(encoding.statement, column=column)} AS {column}"
            if encoding.statement
            else column
            for column, encoding in zip(columns, encodings, strict=True)
        ]
        connection.stream_rows(
            "read_rows",
            lambda reader: _write_batches(reader, output_path, location),
            relation=relation,
            columns=Sql(", ".join(columns)),
            expressions=Sql(", ".join(expressions)),
            empty_texts=Sql(", ".join(f"'' AS {column}" for column in columns)),
        )
    return Download(location, names, encodings)


def _select_table(connection: Connection) -> Table:
    location = connection.location
    tables = list_tables(connection)
    selectors = [table.selector for table in tables]
    if not tables:
        raise NotFoundError(f"{location.database} has no tables. Check the database's name.")
    if location.selector:
        if table := find_table(connection, tables):
            return table
        raise make_unknown_name_error(f"table of {location.database}:", location.selector, selectors)
    if len(tables) > 1:
        ellipsis = ", …" if len(tables) > _MAX_LISTED_TABLES else ""
        raise InvalidArgumentError(
            f"{location.database} has the tables {', '.join(selectors[:_MAX_LISTED_TABLES])}{ellipsis}. "
            f"Append one, or a query, after a #, as in {location.database}#{selectors[0]}"
        )
    return tables[0]


def _choose_encodings(connection: Connection, relation: Sql, columns: list[Sql]) -> list[Encoding]:
    if connection.location.dialect == "sqlite":
        return [Encoding("encode_text")] * len(columns)
    types = connection.fetch_rows(
        "list_result_types",
        relation=relation,
        columns=Sql(", ".join(columns)),
        # COALESCE reduces a domain to its base type.
        types=Sql(", ".join(f"pg_typeof(coalesce({column}, NULL))" for column in columns)),
    )
    return [_choose_postgres_encoding(*row) for row in types]


def _choose_postgres_encoding(type_name: str, is_array: bool, is_record: bool) -> Encoding:
    """For an array, `type_name` and `is_record` describe the elements."""
    if is_record or type_name in ("json", "jsonb"):
        return Encoding("encode_json" if is_record or is_array else "encode_text")
    if is_array:
        return Encoding("encode_array", _NATIVE_TYPES.get(type_name, "VARCHAR"))
    if type_name in _NATIVE_TYPES:
        return Encoding()
    if type_name in _TIME_TYPES:
        return Encoding("encode_time")
    return Encoding("encode_money" if type_name == "money" else "encode_text")


def _write_batches(reader: pa.RecordBatchReader, output_path: Path, location: DatabaseLocation) -> None:
    # The first row of sqlite/read_rows is not data.
    skipped_row_count = int(location.dialect == "sqlite")
    with pa.ipc.new_stream(str(output_path), reader.schema) as writer:
        for batch in reader:
            try:
                batch.validate(full=True)
            except pa.ArrowInvalid as error:
                raise HiersqlError(
                    f"Cannot read {location}: it has text that is not UTF-8. Fix it, or omit it with a query."
                ) from error
            writer.write_batch(batch.slice(skipped_row_count))
            skipped_row_count = 0
