"""The output of rows, which is a file or a table of a database."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING

from hiersql.databases.location import DatabaseLocation, parse_location
from hiersql.utils import table_output
from hiersql.utils.errors import InvalidArgumentError
from hiersql.utils.interface import format_option
from hiersql.utils.urls import get_url_scheme

if TYPE_CHECKING:
    import polars as pl


def parse_output(output: str | os.PathLike[str]) -> DatabaseLocation | None:
    """Return the table that `output` names, or None if it names a file."""
    text = os.fspath(output)
    location = parse_location(text)
    if location is None and (scheme := get_url_scheme(text)):
        raise InvalidArgumentError(
            f"{format_option('output')} takes a local file or a table of PostgreSQL or SQLite, "
            f"not a URL with the scheme {scheme!r}. To write recommendations there, "
            f"use {format_option('output_dir')} and {format_option('engine', 'spark')}."
        )
    if location and (location.query or not location.selector):
        raise InvalidArgumentError(f"Name the table to write after a #, as in {location.database}#lists")
    return location


def check_output(output: str | os.PathLike[str]) -> None:
    """Raise if `output` is unusable, so that a command fails before it does its work."""
    location = parse_output(output)
    if location is None:
        table_output.infer_format(output)
        return
    from hiersql.databases.connection import import_driver, open_transaction
    from hiersql.databases.upload import find_output_table

    import_driver(location)
    if location.dialect == "postgres" or Path(location.database).expanduser().exists():
        with open_transaction(location) as connection:
            find_output_table(connection)


def write_output(rows: pl.DataFrame, output: str | os.PathLike[str] | table_output.OutputFile) -> None:
    """Replace the file or table `output` with `rows`, atomically."""
    if location := parse_output(output):
        from hiersql.databases.upload import replace_table

        replace_table(location, rows)
    else:
        table_output.write_table(rows, output)
