"""Access to warehouse files: connections, locks, format versions and named SQL statements."""

from hiersql.db.instances import prestart_instance
from hiersql.db.quoting import Sql, quote_identifier, quote_literal, quote_timestamp
from hiersql.db.session import Session, open_in_memory_session, render_statement
from hiersql.db.store import Store

__all__ = [
    "Session",
    "Sql",
    "Store",
    "open_in_memory_session",
    "prestart_instance",
    "quote_identifier",
    "quote_literal",
    "quote_timestamp",
    "render_statement",
]
