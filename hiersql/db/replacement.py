"""Atomic creation and replacement of a database file, without losing another process's write."""

import os
import time
from collections.abc import Callable
from pathlib import Path

from hiersql.db import locks, markers
from hiersql.db.wal import get_wal_path
from hiersql.utils.errors import HiersqlError, WarehouseLockedError


def create_atomically(temporary_path: Path, path: Path) -> None:
    """Move the closed file `temporary_path` to `path`. Raise if `path` exists."""
    # The write-ahead log of a deleted file at this path would be replayed into the new one.
    if get_wal_path(path).exists() and not path.exists():
        get_wal_path(path).unlink(missing_ok=True)
    # Linking fails if `path` exists. Renaming does so only on Windows.
    if os.name == "posix" and _try_link(temporary_path, path):
        return
    if path.exists():
        raise HiersqlError(f"Another process created {path} meanwhile. Run the command again.")
    temporary_path.rename(path)


def replace_atomically(temporary_path: Path, path: Path, close_files: Callable[[], None]) -> None:
    """Replace `path`, which the caller has locked against writers, with `temporary_path`.

    `close_files` closes both. Windows cannot replace an open file, so there they are closed first. A marker then
    blocks other hiersql processes, and a write by any other client cancels the replacement.
    """
    # The write-ahead log of the old file would be replayed into the new one.
    get_wal_path(path).unlink(missing_ok=True)
    try:
        temporary_path.replace(path)
    except PermissionError:
        _replace_after_closing(temporary_path, path, close_files)
    else:
        close_files()


def _replace_after_closing(temporary_path: Path, path: Path, close_files: Callable[[], None]) -> None:
    with markers.REPLACING.create(path):
        version = _get_version(path)
        close_files()
        with locks.acquire_lock(path, is_exclusive=True):
            if not _replace_if_unchanged(temporary_path, path, version):
                raise HiersqlError(
                    f"Another process wrote to {path} meanwhile, so it was not replaced. Run the command again."
                )


def _replace_if_unchanged(temporary_path: Path, path: Path, version: tuple[int, ...]) -> bool:
    backup = temporary_path.with_name("backup")
    deadline = time.monotonic() + locks.LOCK_TIMEOUT_SECONDS
    has_backup = _try_link(path, backup)
    while True:
        if _get_version(path) != version:
            return False
        try:
            # A write-ahead log means that a writer has crashed or still has the file open.
            if not get_wal_path(path).exists():
                temporary_path.replace(path)
                break
        except PermissionError:
            pass
        if time.monotonic() > deadline:
            raise WarehouseLockedError(
                f"Cannot replace {path}: another connection has it open, or permission is denied. "
                "Nothing was changed. Close its readers and run the command again."
            )
        time.sleep(markers.POLL_SECONDS)
    # Another process can complete a write between the version check and the rename.
    if has_backup and _get_version(backup) != version:
        backup.replace(path)
        return False
    return True


def _get_version(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


def _try_link(source: Path, link: Path) -> bool:
    """Create a hard link. Return False if `link` exists or the file system has no hard links."""
    try:
        link.hardlink_to(source)
    except OSError:
        return False
    return True
