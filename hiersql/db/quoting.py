"""Quoting of identifiers and literals, for SQL positions that accept no bound parameter."""

from datetime import datetime


class Sql(str):
    """Trusted SQL text. Only this type is accepted for a `{{placeholder}}` of a statement."""


def quote_identifier(name: str) -> Sql:
    return Sql('"' + name.replace('"', '""') + '"')


def quote_literal(text: str) -> Sql:
    return Sql("'" + text.replace("'", "''") + "'")


def quote_timestamp(time: datetime | None) -> Sql:
    return Sql(f"({'NULL' if time is None else quote_literal(time.isoformat())}::TIMESTAMP)")
