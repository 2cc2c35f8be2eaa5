"""Reading a published copy of an earlier release through a migrated temporary copy.

A migration in place would need write access and a write lock, which the published copy's other readers block.
"""

import shutil
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, suppress
from pathlib import Path
from threading import Lock

from hiersql.db.session import Session
from hiersql.db.wal import get_wal_path
from hiersql.utils.atomic_write import create_temporary_directory
from hiersql.utils.errors import HiersqlError
from hiersql.utils.interface import format_command
from hiersql.utils.logging import logger


class MigratedCopy:
    """A temporary file that is deleted with the last reference to this object."""

    def __init__(self, source_signature: tuple[int, ...]) -> None:
        cleanup = ExitStack()
        self.source_signature = source_signature
        self.path = cleanup.enter_context(create_temporary_directory()) / "migrated.duckdb"
        weakref.finalize(self, cleanup.close)


_copies_by_source: dict[Path, MigratedCopy] = {}
_lock = Lock()


def get_migrated_copy(
    db: Session, source: Path, open_for_writing: Callable[[Path], AbstractContextManager[Session]]
) -> MigratedCopy | None:
    """Return this process's migrated copy of `source`, or None if `source` is not a published copy.

    `db` holds the read lock on `source`, and `open_for_writing` migrates the file that it opens.
    """
    if not db.fetch_value("publishing/is_published"):
        return None
    source = source.resolve()
    with _lock:
        signature = _get_signature(source)
        copy = _copies_by_source.get(source)
        # A cleaner of temporary files may have deleted it.
        if copy is None or copy.source_signature != signature or not copy.path.exists():
            logger.warning(
                f"{source} was published by another version of hiersql, so this process reads a migrated temporary "
                f"copy. Run {format_command('publish')} again to avoid that cost."
            )
            copy = MigratedCopy(signature)
            _copy_database(source, copy.path)
            with open_for_writing(copy.path):
                pass
            _copies_by_source[source] = copy
        return copy


def _get_signature(source: Path) -> tuple[int, ...]:
    status = source.stat()
    wal_path = get_wal_path(source)
    return (
        status.st_ino,
        status.st_mtime_ns,
        status.st_size,
        wal_path.stat().st_size if wal_path.exists() else 0,
    )


def _copy_database(source: Path, destination: Path) -> None:
    try:
        with suppress(FileNotFoundError):
            shutil.copyfile(get_wal_path(source), get_wal_path(destination))
        shutil.copyfile(source, destination)
    except OSError as error:
        raise HiersqlError(
            f"Could not copy {source} to {destination.parent}: {error.strerror}. "
            f"Set TMPDIR to a directory with more space, or run {format_command('publish')} again."
        ) from error
