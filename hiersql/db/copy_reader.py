"""A published copy that stays open, for any number of threads."""

import ctypes
import os
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from hiersql.db import format, instances
from hiersql.db.migrated_copies import get_migrated_copy
from hiersql.db.session import Session
from hiersql.db.store import Store
from hiersql.utils.errors import InvalidArgumentError
from hiersql.utils.interface import format_command

# Device, inode, size and modification time.
type FileVersion = tuple[int, int, int, int]


class InheritedReaderError(Exception):
    """A forked child cannot use its parent's DuckDB instance, whose threads it lacks."""


def get_file_version(path: Path) -> FileVersion | None:
    """Return a value that changes when the file is replaced, or None if there is no file."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


def check_published_copy(path: Path) -> None:
    """Raise unless `path` is a published copy. A reader that kept a warehouse open would block its writer."""
    with Store(path).attach(is_writable=False) as connection:
        format.is_current(Session(connection), path)
        if not Session(connection).fetch_value("publishing/is_published"):
            raise InvalidArgumentError(
                f"{path} is a warehouse, not a published copy. Create one with {format_command('publish')}."
            )


class CopyReader:
    """Reads the file that was at `path` when it was opened, even after `publish` has replaced it.

    The copy is attached to an instance of its own, since `duckdb.connect(path)` would reuse the previous copy's.
    The instance is closed with the last reference to this object.
    """

    def __init__(self, path: Path, after_upgrade: Callable[[Session], None]) -> None:
        cleanup = ExitStack()

        self._connection = cleanup.enter_context(instances.connect())

        self._idle_cursors: deque[instances.Connection] = deque()
        self._cleanup = cleanup
        self._pid = os.getpid()
        self._finalizer = weakref.finalize(self, cleanup.close)
        _readers.add(self)
        db = Session(self._connection)
        db.execute("serving_requests/attach_copy", path=str(path))
        self._migrated_copy = None
        if not format.is_current(db, path):
            self._migrated_copy = get_migrated_copy(
                db, path, lambda copy: Store(copy, None, after_upgrade).write()
            )
        if self._migrated_copy:
            db.execute("serving_requests/detach_copy")
            db.execute("serving_requests/attach_copy", path=str(self._migrated_copy.path))

    @contextmanager
    def read(self) -> Iterator[Session]:
        if self._pid != os.getpid():
            raise InheritedReaderError
        try:
            cursor = self._idle_cursors.pop()
        except IndexError:
            cursor = self._cleanup.enter_context(instances.open_cursor(self._connection))
            cursor.execute("USE warehouse")
        try:
            yield Session(cursor)
        finally:
            self._idle_cursors.append(cursor)

    def limit_to_calling_threads(self) -> None:
        """Run each statement on the thread that calls it, which is fastest for small concurrent ones."""
        with self.read() as db:
            db.execute("serving_requests/use_one_thread")

    def close(self) -> None:
        self._finalizer()


_readers: weakref.WeakSet[CopyReader] = weakref.WeakSet()


def _leak_inherited_readers() -> None:
    """Keep a forked child from destroying an inherited instance, even at exit: it would wait for missing threads."""
    for reader in _readers:
        reader._finalizer.detach()
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(reader))
    _readers.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leak_inherited_readers)
