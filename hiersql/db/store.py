"""A warehouse file that is open and locked only for the duration of a `read` or `write` block."""

import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from pathlib import Path
from threading import get_ident

import duckdb

from hiersql.db import format, locks, markers
from hiersql.db.concurrent_checks import run_check_concurrently
from hiersql.db.empty_warehouse import write_empty_warehouse
from hiersql.db.instances import Connection, commit_by_checkpoint, connect
from hiersql.db.migrated_copies import get_migrated_copy
from hiersql.db.quoting import Sql, quote_identifier, quote_literal
from hiersql.db.replacement import create_atomically
from hiersql.db.session import Session
from hiersql.db.wal import create_private_wal, get_wal_path
from hiersql.utils.atomic_write import check_local_path, create_temporary_directory
from hiersql.utils.errors import HiersqlError, InvalidArgumentError, NotFoundError, WarehouseLockedError
from hiersql.utils.interface import format_command

_READ_OPTIONS = "(TYPE duckdb, READ_ONLY)"
_WRITE_OPTIONS = "(TYPE duckdb)"
_LOCK_ERROR_PATTERN = re.compile("set lock|already attached|already open")

# The session of the innermost read, keyed by path, process and thread, since a connection serves only one thread.
_current_read: ContextVar[tuple[tuple[Path, int, int], Session] | None] = ContextVar("reading", default=None)


class Store:
    """Opens the file for each `read` or `write` block, and closes it afterwards.

    Reads run concurrently, each on a separate DuckDB instance, and a write is exclusive. A nested `read` shares
    the outer connection; no other blocks nest. `after_upgrade` runs in the transaction that upgrades an older file.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        memory: str | None = None,
        after_upgrade: Callable[[Session], None] | None = None,
    ) -> None:
        check_local_path(path)
        self.path = Path(path).expanduser().absolute()
        self.memory = memory
        self._after_upgrade = after_upgrade
        # Runs in a thread beside the write that creates the file. If it raises, no file is created.
        self.creation_check: Callable[[], None] | None = None

    @contextmanager
    def read(self) -> Iterator[Session]:
        key = (self.path, os.getpid(), get_ident())
        if (outer := _current_read.get()) and outer[0] == key:
            yield outer[1]
            return
        with self.open_connection(is_writable=False, is_reusable=True) as connection:
            db = Session(connection)
            token = _current_read.set((key, db))
            try:
                yield db
            finally:
                _current_read.reset(token)

    @contextmanager
    def write(self, create: bool = False) -> Iterator[Session]:
        """Yield a session in one transaction. With `create`, a missing file is created if the block succeeds."""
        path = self.path.resolve()
        if create and not path.exists():
            with locks.acquire_lock(path, is_exclusive=True):
                # Another thread may have created it during the wait.
                if not path.exists():
                    with self._create_file(path) as db:
                        yield db
                    return
        with (
            self.attach(is_writable=True, is_reusable=True) as connection,
            create_private_wal(path),
            self.open_transaction(connection) as db,
        ):
            commit_by_checkpoint(connection)
            if not format.is_current(db, self.path):
                format.upgrade_format(db)
                if self._after_upgrade:
                    self._after_upgrade(db)
            yield db

    @contextmanager
    def open_connection(self, is_writable: bool, is_reusable: bool = False) -> Iterator[Connection]:
        """Yield a connection with the file attached as `warehouse`, upgraded to the current format."""
        store = self
        while True:
            with store.attach(is_writable, is_reusable) as connection:
                db = Session(connection)
                if format.is_current(db, store.path):
                    yield connection
                    return
                # A published copy may have readers, so a temporary copy is upgraded. It exists while `copy` does.
                copy = None if is_writable else get_migrated_copy(db, store.path, self._open_for_writing)
            if copy:
                store = Store(copy.path, self.memory)
            else:
                with self.write():
                    pass

    def check_format(self) -> None:
        """Raise if the file is not a warehouse or has a newer format. The file is opened read-only."""
        with self.attach(is_writable=False) as connection:
            format.is_current(Session(connection), self.path)

    def resolve_existing_path(self) -> Path:
        if not (path := self.path.resolve()).is_file():
            raise NotFoundError(
                f"There is no warehouse at {self.path}. Create it with {format_command('load')}."
            )
        return path

    @contextmanager
    def attach(self, is_writable: bool, is_reusable: bool = False) -> Iterator[Connection]:
        """Yield a connection with the file locked and attached as `warehouse`, without upgrading it."""
        path = self.resolve_existing_path()
        if is_writable and get_wal_path(path).exists():
            # A writer would checkpoint the write-ahead log even into a file that hiersql must reject.
            self.check_format()
        while True:
            markers.REPLACING.wait_until_inactive(path)
            if not is_writable:
                markers.WRITER_WAITING.wait_until_inactive(path)
            # A writer spills beside the file, since the system's temporary directory is often in memory.
            with (
                locks.acquire_lock(path, is_writable) as lock,
                create_temporary_directory(path.parent if is_writable else None) as spill_directory,
                connect(self.memory, str(spill_directory), is_reusable) as connection,
            ):
                # ATTACH would create a file that was deleted during the wait.
                self.resolve_existing_path()
                self._attach_file(connection, path, _WRITE_OPTIONS if is_writable else _READ_OPTIONS)
                # A write to a file that was replaced between opening and locking it, or is about to be, is lost.
                if locks.lock_descriptor(lock) and not markers.REPLACING.is_active(path):
                    yield connection
                    return

    @contextmanager
    def open_transaction(self, connection: Connection) -> Iterator[Session]:
        # Closing the connection rolls back whatever was not committed.
        connection.execute("BEGIN")
        yield Session(connection)
        # After a failed statement COMMIT would roll back silently; the SELECT raises instead.
        self.execute(connection, "SELECT 1", "COMMIT")

    def execute(self, connection: Connection, *statements: str) -> None:
        """Execute statements that write to disk, such as COMMIT and CHECKPOINT."""
        try:
            for statement in statements:
                connection.execute(statement).fetchall()
        except duckdb.InterruptException as error:
            raise KeyboardInterrupt from error
        except duckdb.Error as error:
            raise HiersqlError(f"Could not write {self.path}: {str(error).splitlines()[0]}") from error

    def _open_for_writing(self, path: Path) -> AbstractContextManager[Session]:
        return Store(path, self.memory, self._after_upgrade).write()

    @contextmanager
    def _create_file(self, path: Path) -> Iterator[Session]:
        path.parent.mkdir(parents=True, exist_ok=True)
        with create_temporary_directory(path.parent) as directory:
            write_empty_warehouse(directory / "empty", self._create_empty_file)
            with (
                self._attach_draft(directory / "new_file") as connection,
                run_check_concurrently(connection, self.creation_check),
            ):
                self._copy_contents(connection, directory / "empty")
                with self.open_transaction(connection) as db:
                    yield db
                self.execute(connection, "CHECKPOINT warehouse")
            create_atomically(directory / "new_file", path)

    def _create_empty_file(self, path: Path) -> None:
        with self._attach_draft(path) as connection:
            with self.open_transaction(connection) as db:
                format.create_schema(db)
            self.execute(connection, "CHECKPOINT warehouse")

    @contextmanager
    def _attach_draft(self, path: Path) -> Iterator[Connection]:
        """Create and attach a file that no other process can see."""
        with connect(self.memory, str(path.with_name("spill")), is_reusable=True) as connection:
            self._attach_file(connection, path, format.CREATE_OPTIONS)
            yield connection

    def _copy_contents(self, connection: Connection, source: Path) -> None:
        """A copy of the file would keep its identifier, by which DuckDB rejects another file's write-ahead log."""
        self.execute(connection, f"ATTACH {quote_literal(str(source))} AS empty {_READ_OPTIONS}")
        db = Session(connection)
        db.execute("database/copy_schema", source=Sql("empty"), copy=Sql("warehouse"))
        for table in db.fetch_rows("database/list_initialized_tables"):
            db.execute("database/copy_initial_rows", table=quote_identifier(table["name"]))
        self.execute(connection, "DETACH empty")

    def _attach_file(self, connection: Connection, path: Path, options: str) -> None:
        deadline = time.monotonic() + locks.LOCK_TIMEOUT_SECONDS
        is_waiting = False
        with ExitStack() as stack:
            while True:
                try:
                    # The default alias is the file's name, which may collide with a schema name.
                    connection.execute(f"ATTACH {quote_literal(str(path))} AS warehouse {options}")
                    break
                except duckdb.Error as error:
                    if not _LOCK_ERROR_PATTERN.search(str(error)) or time.monotonic() > deadline:
                        raise self._make_open_error(str(error)) from error
                if options == _WRITE_OPTIONS and not is_waiting:
                    stack.enter_context(markers.WRITER_WAITING.create(path))
                is_waiting = True
                time.sleep(markers.POLL_SECONDS)
        connection.execute("USE warehouse")

    def _make_open_error(self, reason: str) -> HiersqlError:
        if "already attached" in reason:
            return WarehouseLockedError(
                f"{self.path} is open elsewhere in this process. Close that connection first."
            )
        if _LOCK_ERROR_PATTERN.search(reason):
            holder = re.search(r"(?:held|open) in\s+(.*?\(PID \d+\))", reason)
            return WarehouseLockedError(
                f"{self.path} is held by {holder[1] if holder else 'another process'}. Close it there, "
                f"or give readers a copy made by {format_command('publish')}."
            )
        if "not a valid DuckDB" in reason:
            return InvalidArgumentError(f"{self.path} is not a hiersql warehouse. Name another file.")
        return HiersqlError(f"Cannot open {self.path}: {reason.splitlines()[0]}")
