"""Execution of named SQL statements on PostgreSQL or SQLite, in one transaction."""

import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path
from typing import Any

import pyarrow as pa

from hiersql.databases.location import DatabaseLocation
from hiersql.db import Sql
from hiersql.db.session import render_statement
from hiersql.utils.errors import HiersqlError

_DRIVER_MODULES = {"postgres": "adbc_driver_postgresql.dbapi", "sqlite": "adbc_driver_sqlite.dbapi"}
_PRODUCT_NAMES = {"postgres": "PostgreSQL", "sqlite": "SQLite"}
_BATCH_OPTIONS = {
    "postgres": {"adbc.postgresql.batch_size_hint_bytes": str(4 << 20)},
    "sqlite": {"adbc.sqlite.query.batch_rows": "16384"},
}
_ERROR_PREFIX = re.compile(r"^(.*?ERROR: +|([A-Z_]+: )?(\[\w+\] )?(Failed to [\w ]+: )?)", re.DOTALL)


class Connection:
    """Executes the statements of `sql/queries/DIALECT.sql`. A keyword replaces the placeholder of its name."""

    def __init__(self, location: DatabaseLocation, driver_connection: Any) -> None:
        self.location = location
        self._connection = driver_connection

    def begin_transaction(self, write: bool) -> None:
        with self._connection.cursor() as cursor:
            # `executescript` commits first, so no later statement may use it.
            cursor.executescript(self.render_statement("begin_write" if write else "begin_read"))

    def execute(self, name: str, /, **fragments: Sql) -> None:
        self._run_statement(self.render_statement(name, **fragments), lambda cursor: None)

    def fetch_rows(self, name: str, /, *parameters: str, **fragments: Sql) -> list[tuple[Any, ...]]:
        statement = self.render_statement(name, **fragments)
        return self._run_statement(statement, lambda cursor: cursor.fetchall(), parameters)

    def stream_rows[T](
        self, name: str, consume: Callable[[pa.RecordBatchReader], T], /, **fragments: Sql
    ) -> T:
        statement = self.render_statement(name, **fragments)
        return self._run_statement(statement, lambda cursor: consume(cursor.fetch_record_batch()))

    def create_temporary_table(self, name: str, rows: pa.Table) -> None:
        with self._connection.cursor() as cursor:
            cursor.adbc_ingest(name, rows, temporary=True)

    def render_statement(self, name: str, /, **fragments: Sql) -> str:
        # PostgreSQL's driver wraps a query in COPY (...).
        return render_statement(f"{self.location.dialect}/{name}", **fragments).rstrip(";\n")

    def _run_statement[T](
        self, statement: str, fetch: Callable[[Any], T], parameters: tuple[str, ...] = ()
    ) -> T:
        """Wait for a worker thread, so that Ctrl-C cancels the statement while the driver blocks."""
        options = _BATCH_OPTIONS[self.location.dialect]
        with self._connection.cursor(adbc_stmt_kwargs=options) as cursor, ThreadPoolExecutor(1) as pool:
            future = pool.submit(lambda: fetch(cursor.execute(statement, parameters or None)))
            try:
                # With polars' signal handler, SIGINT does not interrupt a wait that has no timeout.
                while not future.done():
                    wait([future], timeout=0.1)
                return future.result()
            except KeyboardInterrupt:
                with suppress(import_driver(self.location).Error):
                    cursor.adbc_cancel()
                raise


@contextmanager
def open_transaction(location: DatabaseLocation, *, write: bool = False) -> Iterator[Connection]:
    """Yield a connection in a transaction, which commits if the block succeeds. It is read-only without `write`."""
    driver = import_driver(location)
    with _open_connection(driver, location, write) as driver_connection:
        try:
            connection = Connection(location, driver_connection)
            connection.begin_transaction(write)
            yield connection
            driver_connection.commit()
        except (driver.Error, pa.ArrowException, OSError) as error:  # a stream raises the last two
            reason = _format_reason(error)
            message = (
                f"Cannot write {location}: {reason}. The table is unchanged."
                if write
                else f"Cannot read {location}: {reason}."
            )
            raise HiersqlError(message) from error


def import_driver(location: DatabaseLocation) -> Any:
    try:
        return import_module(_DRIVER_MODULES[location.dialect])
    except ImportError:
        raise HiersqlError(
            f"{_PRODUCT_NAMES[location.dialect]} needs its driver: pip install 'hiersql[{location.dialect}]'"
        ) from None


def _open_connection(driver: Any, location: DatabaseLocation, write: bool) -> Any:
    url = location.connection_url
    if location.dialect == "sqlite":
        path = Path(location.database).expanduser().absolute()
        if write:
            path.parent.mkdir(parents=True, exist_ok=True)
        url = f"{path.as_uri()}?mode={'rwc' if write else 'ro'}"
    try:
        return driver.connect(url)
    except driver.Error as error:
        reason = _format_reason(error)
    if "URI query parameter" in reason:
        # libpq names the parameter, which may be the part of a password after an &.
        reason = "the URL has a parameter that libpq does not know. In a password, write & as %26"
    elif "no password supplied" in reason:
        reason += ". Set PGPASSWORD, or add the password to ~/.pgpass or the URL"
    # Outside the handler, so that the driver's message is not attached. The selector is omitted too, since it may be
    # the part of a password parameter after a #.
    raise HiersqlError(f"Cannot connect to {location.database}: {reason}.")


def _format_reason(error: Exception) -> str:
    """Return the database's message and detail, without the generated statement that the driver appends."""
    first_line, *other_lines = _ERROR_PREFIX.sub("", str(error), count=1).split("\n")
    details = [line.removeprefix("DETAIL:").strip() for line in other_lines if line.startswith("DETAIL:")]
    return "; ".join([first_line, *details]).rstrip(". ")
