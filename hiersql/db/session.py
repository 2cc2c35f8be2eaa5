"""Execution of named SQL statements on an open connection."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import duckdb

from hiersql.db import instances, parsing, queries, results
from hiersql.db.quoting import Sql
from hiersql.utils import parallel
from hiersql.utils.atomic_write import create_temporary_directory
from hiersql.utils.errors import HiersqlError, InvalidArgumentError, NotFoundError
from hiersql.utils.urls import has_password

if TYPE_CHECKING:
    import polars as pl
    import pyarrow as pa

_PLACEHOLDER = re.compile(r"\{\{(\w+)\}\}")
_POLARS_TYPES = {
    "BOOLEAN": "Boolean",
    "INTEGER": "Int32",
    "BIGINT": "Int64",
    "FLOAT": "Float32",
    "DOUBLE": "Float64",
    "VARCHAR": "String",
}


class StatementError(HiersqlError):
    """A SQL statement failed. `reason` is DuckDB's full message."""

    def __init__(self, message: str, reason: str = "") -> None:
        super().__init__(message)
        self.reason = reason


class UnknownNameError(StatementError, NotFoundError):
    """A stored macro was called with an unknown recommender, target, title, segment or run."""


class Session:
    """Executes the statements of `sql/` by name; see `hiersql.db.queries`.

    A keyword argument is bound to the parameter `$name`. A frame is registered as the table `name` for the
    duration of the call, and an `Sql` value replaces the placeholder `{{name}}`. If a name covers several
    statements, the result is that of the last.
    """

    def __init__(self, connection: duckdb.DuckDBPyConnection) -> None:
        self._connection = connection

    def execute(self, name: str, /, **values: Any) -> None:
        self.fetch_rows(name, **values)

    def fetch_rows(self, name: str, /, **values: Any) -> list[dict[str, Any]]:
        with self._prepare_statements(name, queries.get_statement(name), values) as (statement, parameters):
            result = self._connection.execute(statement, parameters)
            columns = [column[0] for column in result.description or []]
            return [dict(zip(columns, row, strict=True)) for row in result.fetchall()]

    def fetch_value(self, name: str, /, **values: Any) -> Any:
        """Return the first column of the first row, or None if there is no row."""
        rows = self.fetch_rows(name, **values)
        return next(iter(rows[0].values())) if rows else None

    def fetch_arrow(self, name: str, /, **values: Any) -> pa.Table:
        with self._prepare_statements(name, queries.get_statement(name), values) as (statement, parameters):
            return self._connection.sql(statement, params=parameters).to_arrow_table()

    def fetch_frame(self, name: str, /, **values: Any) -> pl.DataFrame:
        with self._prepare_statements(name, queries.get_statement(name), values) as (statement, parameters):
            return self._connection.sql(statement, params=parameters).pl()

    def fetch_small_frame(self, name: str, /, **values: Any) -> pl.DataFrame:
        """`fetch_frame` for a few rows. It binds the statement once, not twice, and plain types need no pyarrow."""
        import polars as pl

        with self._prepare_statements(name, queries.get_statement(name), values) as (statement, parameters):
            result = self._connection.execute(statement, parameters)
            types = {column[0]: str(column[1]) for column in result.description}
            if not _POLARS_TYPES.keys() >= set(types.values()):
                result.abort()
                return self._connection.sql(statement, params=parameters).pl()
            schema = {column: getattr(pl, _POLARS_TYPES[sql_type]) for column, sql_type in types.items()}
            return pl.DataFrame(result.fetchall(), schema, orient="row")

    def fetch_frames(self, name: str, /, value_sets: Sequence[dict[str, Any]]) -> list[pl.DataFrame]:
        """Return one frame per element of `value_sets`. The session must only read the warehouse.

        One thread per query is a third faster than all threads on each query, which must merge their aggregates.
        """
        if len(value_sets) == 1:
            return [self.fetch_frame(name, **value_sets[0])]

        def fetch_in_thread(values: dict[str, Any]) -> pl.DataFrame:
            with instances.open_cursor(self._connection) as cursor:
                cursor.execute("USE warehouse")
                return Session(cursor).fetch_frame(name, **values)

        with instances.limit_to_one_thread(self._connection):
            return parallel.run_parallel(*(partial(fetch_in_thread, values) for values in value_sets))

    def run_user_query(self, text: str, /, **values: Any) -> pl.DataFrame:
        """Execute user-supplied SQL, and return the result of its last statement."""
        import polars as pl

        with self._prepare_statements(None, text, values) as (statement, parameters):
            relation = self._connection.sql(statement.query, params=parameters or None)
            return pl.DataFrame() if relation is None else results.to_frame(self._connection, relation)

    @contextmanager
    def _prepare_statements(
        self, name: str | None, text: str, values: dict[str, Any]
    ) -> Iterator[tuple[Any, dict]]:
        """Execute all statements but the last, and yield the last with its parameters. User SQL has no `name`."""
        frames = {key: value for key, value in values.items() if hasattr(value, "__arrow_c_stream__")}
        if name is not None:
            text = render_statement(name, **values)
        try:
            for key, frame in frames.items():
                self._connection.register(key, frame)
            statements = parsing.parse_statements(self._connection, text, is_named=name is not None)
            if not statements:
                raise InvalidArgumentError("The query is empty.")
            if any(
                parsing.may_change_instance(statement, is_named=name is not None) for statement in statements
            ):
                instances.invalidate_connection(self._connection)
            parameter_sets = [
                {key: values[key] for key in statement.named_parameters if key in values}
                for statement in statements
            ]
            for statement, parameters in zip(statements[:-1], parameter_sets, strict=False):
                self._connection.execute(statement, parameters).fetchall()
            yield statements[-1], parameter_sets[-1]
            for key in frames:
                self._connection.unregister(key)
        except duckdb.InterruptException as error:
            raise KeyboardInterrupt from error
        except duckdb.Error as error:
            # DuckDB raises this for Ctrl-C while it reads a frame.
            if re.search("the object registered as .* failed: KeyboardInterrupt", str(error)):
                raise KeyboardInterrupt from error
            # DuckDB's message quotes the statement.
            raise _translate_error(name, error) from (None if has_password(text) else error)


def render_statement(name: str, /, **values: Any) -> Sql:
    """Return the statement `name` with its placeholders replaced. The result can be nested in another."""
    return Sql(
        _PLACEHOLDER.sub(lambda match: _validate_fragment(values[match[1]]), queries.get_statement(name))
    )


def _validate_fragment(value: object) -> str:
    if not isinstance(value, Sql):
        raise TypeError(f"a placeholder value must be Sql, not {value!r}")
    return value


def _translate_error(name: str | None, error: duckdb.Error) -> StatementError:
    reason = " ".join(str(error).split("\n\n")[0].splitlines()[:2])
    # The stored macros prefix their user-facing messages with "hiersql: ".
    if match := re.search(r"hiersql: (.*)", reason):
        error_class = UnknownNameError if match[1].startswith("Unknown ") else StatementError
        return error_class(match[1], str(error))
    return StatementError(reason if name is None else f"{reason} (in statement {name})", str(error))


@contextmanager
def open_in_memory_session() -> Iterator[Session]:
    """Yield a session on an empty in-memory database."""
    with (
        create_temporary_directory() as directory,
        instances.connect(spill_directory=str(directory), is_reusable=True) as connection,
    ):
        # Unlike the default database, this one is detached before the instance is reused.
        connection.execute("ATTACH ':memory:' AS warehouse; USE warehouse")
        yield Session(connection)
