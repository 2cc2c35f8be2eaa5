"""A readers-writer lock per database file for the threads of this process, and its lock against other processes.

DuckDB takes a POSIX record lock, which belongs to the process: it does not exclude threads, and closing any
descriptor of the file releases it. A second lock, which belongs to one descriptor, is therefore held beside it.
"""

import os
import struct
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from threading import Condition

from hiersql.utils.errors import HiersqlError

if sys.platform != "win32":
    import fcntl

# Device and inode, which are the same under every name of a file.
type FileId = tuple[int, int]

# How long to wait for another process. The threads of this process wait for each other without a timeout.
LOCK_TIMEOUT_SECONDS = 5.0
# How long a waiting writer first blocks new readers. See `_wait_as_writer`.
INITIAL_DRAIN_SECONDS = 0.25


@dataclass(eq=False)
class FileLock:
    path: Path
    is_exclusive: bool
    file_id: FileId | None = None
    is_granted: bool = False
    admits_readers: bool = False

    def conflicts_with(self, other: FileLock) -> bool:
        is_same_file = self.path == other.path or (self.file_id is not None and self.file_id == other.file_id)
        return is_same_file and other is not self and (self.is_exclusive or other.is_exclusive)


_condition = Condition()
# Granted and waiting locks, in order of arrival.
_queue: list[FileLock] = []
_descriptors: dict[FileId, int] = {}
_enclosing_locks: ContextVar[tuple[FileLock, ...]] = ContextVar("enclosing_locks", default=())
# In a forked child: the files that the parent was writing, which DuckDB still treats as attached.
_inherited_write_paths: set[Path] = set()


@contextmanager
def acquire_lock(path: Path, is_exclusive: bool) -> Iterator[FileLock]:
    """Wait, without a timeout, for the threads that use the resolved `path`. The file need not exist."""
    lock = FileLock(path, is_exclusive, _get_file_id(path))
    enclosing = _enclosing_locks.get()
    if path in _inherited_write_paths:
        raise HiersqlError(
            f"This process was forked during a write to {path}, and cannot open it. "
            "Start workers with multiprocessing's 'forkserver' or 'spawn' method."
        )
    try:
        with _condition:
            enclosing = tuple(other for other in enclosing if other in _queue)
            if any(map(lock.conflicts_with, enclosing)):
                raise HiersqlError(f"{path} is already open in this call, and only reads can be nested.")
            _queue.append(lock)
            if is_exclusive:
                _wait_as_writer(lock)
            elif all(other.path != path for other in enclosing):
                _condition.wait_for(lambda: _can_grant(lock))
            lock.is_granted = True
        _enclosing_locks.set((*enclosing, lock))
        yield lock
    finally:
        _release_lock(lock)
        _enclosing_locks.set(enclosing)


def lock_descriptor(lock: FileLock) -> bool:
    """Back the record lock that DuckDB has just taken with one that no other `close` releases.

    Return False if the path now names another file, or if another process has locked it in between.
    """
    with _condition:
        if lock.file_id is None or _get_file_id(lock.path) != lock.file_id:
            return False
        # Windows locks per handle already.
        if sys.platform == "win32" or lock.file_id in _descriptors:
            return True
        descriptor = os.open(lock.path, os.O_RDWR if lock.is_exclusive else os.O_RDONLY)
        status = os.fstat(descriptor)
        if (status.st_dev, status.st_ino) == lock.file_id and _try_lock(descriptor, lock.is_exclusive):
            _descriptors[lock.file_id] = descriptor
            return True
        os.close(descriptor)
        return False


def _get_file_id(path: Path) -> FileId | None:
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    return status.st_dev, status.st_ino


def _can_grant(lock: FileLock) -> bool:
    # The file may have been replaced during the wait.
    lock.file_id = _get_file_id(lock.path)
    index = _queue.index(lock)
    return not any(
        other.is_granted or (other_index < index and (lock.is_exclusive or not other.admits_readers))
        for other_index, other in enumerate(_queue)
        if lock.conflicts_with(other)
    )


def _wait_as_writer(lock: FileLock) -> None:
    """Block new readers until the current ones have finished.

    A reader that outlasts the timeout may be waiting for a read in another thread, so new readers are admitted
    until it finishes. The timeout doubles each time, so that a stream of readers cannot starve the writer.
    """
    timeout = INITIAL_DRAIN_SECONDS
    while not _condition.wait_for(lambda: _can_grant(lock), timeout):
        slow_locks = {other for other in _queue if other.is_granted and lock.conflicts_with(other)}
        lock.admits_readers = True
        _condition.notify_all()
        while not slow_locks.isdisjoint(_queue):
            _condition.wait()
        lock.admits_readers = False
        timeout *= 2


def _release_lock(lock: FileLock) -> None:
    with _condition:
        if lock not in _queue:
            return
        _queue.remove(lock)
        _condition.notify_all()
        is_in_use = any(other.is_granted and other.file_id == lock.file_id for other in _queue)
        if lock.file_id in _descriptors and not is_in_use:
            descriptor = _descriptors.pop(lock.file_id)
            # Closing alone would leave it locked while a child that is being started has the descriptor.
            with suppress(OSError):
                _set_lock(descriptor, fcntl.F_UNLCK)
            os.close(descriptor)


def _try_lock(descriptor: int, is_exclusive: bool) -> bool:
    try:
        if is_exclusive:
            # The two locks would conflict, so release the first byte of DuckDB's lock.
            fcntl.lockf(descriptor, fcntl.LOCK_UN, 1)
        _set_lock(descriptor, fcntl.F_WRLCK if is_exclusive else fcntl.F_RDLCK)
    except BlockingIOError:
        return False
    except OSError:
        # The file system has no locks. DuckDB reads such files too.
        pass
    return True


def _set_lock(descriptor: int, lock_type: int) -> None:
    if sys.platform == "linux":
        # struct flock: type, whence, start, length, pid.
        fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, struct.pack("hhqqi4x", lock_type, os.SEEK_SET, 0, 1, 0))
    elif lock_type != fcntl.F_WRLCK:
        # On macOS and BSD `flock` excludes record locks. It has no byte ranges, so it can back only a reader's.
        fcntl.flock(
            descriptor, fcntl.LOCK_UN if lock_type == fcntl.F_UNLCK else fcntl.LOCK_SH | fcntl.LOCK_NB
        )


def _reset_after_fork() -> None:
    global _condition
    _condition = Condition()
    _inherited_write_paths.update(lock.path for lock in _queue if lock.is_granted and lock.is_exclusive)
    _queue.clear()
    while _descriptors:
        os.close(_descriptors.popitem()[1])


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_after_fork)
