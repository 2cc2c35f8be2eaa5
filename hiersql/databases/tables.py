"""Resolution of the TABLE or SCHEMA.TABLE of a location."""

import re
from typing import NamedTuple

from hiersql.databases.connection import Connection
from hiersql.db import Sql, quote_identifier

_IDENTIFIER = r'"(?:[^"]|"")+"|[^".]+'
_QUALIFIED_NAME = re.compile(rf"(?:({_IDENTIFIER})\.)?({_IDENTIFIER})")


class Table(NamedTuple):
    schema: str
    name: str
    is_in_search_path: bool
    is_view: bool

    @property
    def sql_name(self) -> Sql:
        return quote_qualified_name([self.schema, self.name])

    @property
    def selector(self) -> str:
        """The shortest text that selects this table after a #."""
        parts = [self.name] if self.is_in_search_path else [self.schema, self.name]
        return ".".join(part if re.fullmatch(r"[\w-]+", part) else quote_identifier(part) for part in parts)


def list_tables(connection: Connection) -> list[Table]:
    return [Table(*row) for row in connection.fetch_rows("list_tables")]


def find_table(connection: Connection, tables: list[Table]) -> Table | None:
    """Return the table that the location names exactly, or else under the database's rule for the case of names."""
    selector = connection.location.selector
    exact_parts = parse_qualified_name(selector)
    is_sqlite = connection.location.dialect == "sqlite"
    folded_parts = (
        exact_parts if '"' in selector and not is_sqlite else [part.lower() for part in exact_parts]
    )
    for parts, ignores_case in ((exact_parts, False), (folded_parts, is_sqlite)):
        for table in tables:
            names = [name.lower() if ignores_case else name for name in (table.schema, table.name)]
            if parts == names or (table.is_in_search_path and parts == names[1:]):
                return table
    return None


def parse_qualified_name(selector: str) -> list[str]:
    """Return [name] or [schema, name]. Text that has neither form is a name."""
    if not (match := _QUALIFIED_NAME.fullmatch(selector)):
        return [selector]
    return [part[1:-1].replace('""', '"') if part[0] == '"' else part for part in match.groups() if part]


def quote_qualified_name(parts: list[str]) -> Sql:
    return Sql(".".join(map(quote_identifier, parts)))
