"""The syntax `DATABASE#TABLE` or `DATABASE#QUERY`, where DATABASE is a PostgreSQL URL or a SQLite file."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal
from urllib.parse import quote, unquote_to_bytes

from hiersql.utils.errors import InvalidArgumentError
from hiersql.utils.urls import get_url_scheme

_SQLITE_MAGIC = b"SQLite format 3\0"
_SQLITE_SUFFIXES = (".db", ".db3", ".sqlite", ".sqlite3")
_SQLITE_URL_PREFIX = "sqlite:///"
# SQLAlchemy appends the name of its driver.
_POSTGRES_SCHEME = re.compile(r"postgres(ql)?(\+\w+)?")
_QUERY_START = r"""(?:\s|\(|--[^\n]*\n|/\*.*?\*/)*+(?:select|with|values)[\s(*'"]"""
_HOST = r"(?:\[[\w:.%]+\]|[\w.%-]*)(?::\d+)?"
# The user and password extend to the first @ after which the rest is valid, so they need no percent-encoding.
# libpq would end them at the first @ or /, and then report the remainder of the password as a host or port.
_POSTGRES_URL = re.compile(
    rf"""\s*[\w+]+://
    (?:(?P<user>[^:/?\#]*?)(?::(?P<password>.*?))?@)??
    (?P<server>{_HOST}(?:,{_HOST})*(?:/[^?\#@]*)?)
    (?:\?(?P<parameters>(?=\w+=)[^\#@]*?(?:(?:password|user)=[^\#]*)?))?
    (?:\#(?P<selector>(?={_QUERY_START}).*|[^@]*|(?:"[^"]*"|[^"@])*))?""",
    re.VERBOSE | re.DOTALL | re.IGNORECASE,
)


@dataclass(frozen=True)
class DatabaseLocation:
    dialect: Literal["postgres", "sqlite"]
    database: str  # a path, or a URL without password and parameters; safe to print and to store
    selector: str = ""  # a table, a query, or empty for the only table
    connection_url: str = field(default="", repr=False)  # PostgreSQL only; includes the password

    @property
    def query(self) -> str | None:
        if not re.match(_QUERY_START, self.selector, re.IGNORECASE | re.DOTALL):
            return None
        return self.selector.rstrip("; \t\r\n")

    def __str__(self) -> str:
        """The name for messages and the table `loads`. It omits a query's text, which may contain user ids."""
        if self.query:
            return f"the query on {self.database}"
        return f"{self.database}#{self.selector}" if self.selector else self.database


def parse_location(text: str) -> DatabaseLocation | None:
    """Return the location that `text` names, or None if it is neither a PostgreSQL URL nor a SQLite file."""
    if text.startswith(_SQLITE_URL_PREFIX):
        path, _, selector = text.removeprefix(_SQLITE_URL_PREFIX).partition("#")
        return DatabaseLocation("sqlite", path, selector.strip())
    if scheme := get_url_scheme(text):
        return _parse_postgres_url(text) if _POSTGRES_SCHEME.fullmatch(scheme) else None
    if os.path.exists(os.path.expanduser(text)):  # noqa: PTH110, PTH111 (Path raises on a long query)
        return DatabaseLocation("sqlite", text) if is_sqlite_file(Path(text)) else None
    for separator in re.finditer("#", text):
        path = text[: separator.start()]
        if path.lower().endswith(_SQLITE_SUFFIXES) or is_sqlite_file(Path(path)):
            return DatabaseLocation("sqlite", path, text[separator.end() :].strip())
    return None


def is_sqlite_file(path: Path) -> bool:
    path = path.expanduser()
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(_SQLITE_MAGIC)) == _SQLITE_MAGIC


def remove_password(source: str) -> str:
    """Return `source` without the password and parameters of a PostgreSQL URL. Any other source is unchanged."""
    location = parse_location(source) if get_url_scheme(source) else None
    return f"{location.database}#{location.selector}" if location else source


def _is_ambiguous(match: re.Match[str]) -> bool:
    """Return whether the password may be a server followed by a table or parameter with an @.

    Reading it as a password would send it to the host named after that @.
    """
    server_end = "/.*[#?]" if "/" in match["server"] else "[/#?]"
    return bool(re.search(rf"(^\d+|@.*){server_end}", match["password"] or "", re.DOTALL))


def _parse_postgres_url(text: str) -> DatabaseLocation:
    match = _POSTGRES_URL.fullmatch(text)
    # libpq's error for %00 quotes the whole value.
    if not match or _is_ambiguous(match) or "%00" in f"{match['password']}{match['parameters']}":
        raise InvalidArgumentError(
            "The PostgreSQL URL is malformed. Write postgresql://USER@HOST:PORT/DATABASE#TABLE, and percent-encode "
            "special characters or put the password in PGPASSWORD."
        )
    parameters = [("fallback_application_name", "hiersql")]
    parameters += [(name, match[name]) for name in ("user", "password") if match[name]]
    parameters += re.findall(r"(\w+)=(.*?)(?:&(?=\w+=)|\Z)", match["parameters"] or "", re.DOTALL)
    # Arrow strings are UTF-8, whatever the database's encoding.
    parameters.append(("client_encoding", "UTF8"))
    encoded_parameters = "&".join(
        f"{name}={quote(unquote_to_bytes(os.fsencode(value)), safe='')}" for name, value in parameters
    )
    user_info = f"{match['user']}@" if match["user"] else ""
    return DatabaseLocation(
        "postgres",
        f"postgresql://{user_info}{match['server']}",
        (match["selector"] or "").strip(),
        f"postgresql://{match['server']}?{encoded_parameters}",
    )
