"""The write-ahead log that DuckDB keeps beside a database."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from hiersql.db.permissions import copy_permissions


def get_wal_path(database: Path) -> Path:
    return database.with_name(f"{database.name}.wal")


@contextmanager
def create_private_wal(database: Path) -> Iterator[None]:
    """Create the write-ahead log with the permissions of `database`, since DuckDB's would follow the umask."""
    wal_path = get_wal_path(database)
    if database.stat().st_mode & stat.S_IROTH or wal_path.exists():
        yield
        return
    try:
        os.close(os.open(wal_path, os.O_CREAT | os.O_WRONLY, 0o600))
        copy_permissions(database, wal_path)
        yield
    finally:
        # DuckDB removes only a log that it has written to.
        with suppress(FileNotFoundError):
            if not wal_path.stat().st_size:
                wal_path.unlink()
