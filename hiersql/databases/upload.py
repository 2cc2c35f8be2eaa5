"""Replacement of a table's rows in one transaction."""

import polars as pl

from hiersql.databases.connection import Connection, open_transaction
from hiersql.databases.location import DatabaseLocation
from hiersql.databases.tables import (
    Table,
    find_table,
    list_tables,
    parse_qualified_name,
    quote_qualified_name,
)
from hiersql.db import Sql, quote_identifier
from hiersql.utils.errors import InvalidArgumentError
from hiersql.utils.python_values import stringify_unsupported
from hiersql.utils.table_output import to_json_column

# The temporary table that the statements read.
_STAGING_TABLE = "hiersql_new_rows"
# PostgreSQL silently truncates longer names.
_MAX_POSTGRES_NAME_BYTES = 63
_SCALAR_TYPES = (pl.Boolean, pl.Int16, pl.Int32, pl.Int64, pl.Float32, pl.Float64, pl.String)


def replace_table(location: DatabaseLocation, rows: pl.DataFrame) -> None:
    """Replace the rows of the table at `location`. It is created if it is missing."""
    if not rows.width:
        raise InvalidArgumentError(f"Cannot write {location}: the result has no columns.")
    staged_rows = pl.DataFrame(
        [_convert_column(column, location).alias(f"c{index}") for index, column in enumerate(rows)]
    )
    with open_transaction(location, write=True) as connection:
        table = find_output_table(connection)
        connection.create_temporary_table(_STAGING_TABLE, staged_rows.to_arrow())
        if table is None:
            _create_table(connection, rows.columns)
        else:
            _refill_table(connection, table, rows.columns)
        connection.execute("drop_table", table=Sql(f"{_get_temporary_schema(location)}.{_STAGING_TABLE}"))


def find_output_table(connection: Connection) -> Table | None:
    """Return the table to replace, or None if it does not exist. Raise if its name is unusable."""
    location = connection.location
    table = find_table(connection, list_tables(connection))
    if table and table.is_view:
        raise InvalidArgumentError(f"{location} is a view or a foreign table. Name a table to replace.")
    name = parse_qualified_name(location.selector)[-1]
    if location.dialect == "postgres" and len(name.encode()) > _MAX_POSTGRES_NAME_BYTES:
        raise InvalidArgumentError(
            f"The table name {name!r} exceeds PostgreSQL's {_MAX_POSTGRES_NAME_BYTES} bytes. Choose a shorter one."
        )
    return table


def _refill_table(connection: Connection, table: Table, names: list[str]) -> None:
    """Replace the rows of `table`. Raise if it lacks one of the columns `names`, since it may be unrelated."""
    if connection.location.dialect == "postgres":
        connection.execute("lock_table", table=table.sql_name)
    columns = connection.fetch_rows("list_columns", table.schema, table.name)
    column_by_name = {column[0].lower(): column for column in columns} | {
        column[0]: column for column in columns
    }
    matches = [column_by_name.get(name) or column_by_name.get(name.lower()) for name in names]
    if missing_names := [name for name, column in zip(names, matches, strict=True) if not column]:
        raise InvalidArgumentError(
            f"{connection.location} has no column {missing_names[0]!r}, and is unchanged. "
            f"Name another table, drop this one, or add the columns {', '.join(missing_names)}."
        )
    matched_columns = [column for column in matches if column]
    connection.execute("delete_rows", table=table.sql_name)
    connection.execute(
        "insert_rows",
        table=table.sql_name,
        columns=Sql(", ".join(quote_identifier(name) for name, _ in matched_columns)),
        expressions=Sql(", ".join(f"c{index}{cast}" for index, (_, cast) in enumerate(matched_columns))),
    )


def _create_table(connection: Connection, names: list[str]) -> None:
    connection.execute(
        "create_table",
        table=quote_qualified_name(parse_qualified_name(connection.location.selector)),
        expressions=Sql(
            ", ".join(f"c{index} AS {quote_identifier(name)}" for index, name in enumerate(names))
        ),
    )


def _get_temporary_schema(location: DatabaseLocation) -> str:
    return "pg_temp" if location.dialect == "postgres" else "temp"


def _convert_column(column: pl.Series, location: DatabaseLocation) -> pl.Series:
    """Return `column` in a type that the database has: its own where possible, else JSON or text."""
    if column.dtype in (*_SCALAR_TYPES, pl.Binary):
        return column
    column = stringify_unsupported(column)
    is_postgres = location.dialect == "postgres"
    match column.dtype:
        case pl.List(inner=inner) | pl.Array(inner=inner) if is_postgres and inner in _SCALAR_TYPES:
            return column.cast(pl.List(inner))
        case pl.Date() | pl.Decimal() if is_postgres:
            return column
        case pl.Datetime() | pl.Duration() if is_postgres:
            return column.dt.cast_time_unit("us")
        case pl.Duration():
            return column.dt.to_string()
    if column.dtype.is_nested():
        return to_json_column(column)
    if column.dtype.is_integer() or column.dtype == pl.Decimal(38, 0):
        integers = column.cast(pl.Int64, strict=False)
        if integers.null_count() == column.null_count():
            return integers
    return column.cast(pl.String)
