"""Atomic file writes and temporary directories. Creating a directory deletes those left by killed processes."""

import os
import platform
import re
import shutil
import tempfile
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from hiersql.utils.errors import InvalidArgumentError
from hiersql.utils.urls import get_url_scheme

_PREFIX = ".hiersql-draft-"
_NAME_PATTERN = re.compile(re.escape(_PREFIX) + r"(\d+)-(\d+)-\w+")
_HOST_ID = zlib.crc32(platform.node().encode())
# A process on another host cannot be queried, so its directory expires by age.
_MAX_AGE_SECONDS = 24 * 3600


@contextmanager
def create_temporary_directory(parent: Path | None = None) -> Iterator[Path]:
    """Yield a private directory in `parent` (default: the system's temporary directory), then delete it."""
    parent = parent or Path(tempfile.gettempdir())
    for sibling in parent.glob(f"{_PREFIX}*"):
        with suppress(OSError):
            if _is_abandoned(sibling):
                shutil.rmtree(sibling)
    owner_pid = os.getpid()
    directory = tempfile.TemporaryDirectory(
        prefix=f"{_PREFIX}{_HOST_ID}-{owner_pid}-", dir=parent, delete=False
    )
    try:
        yield Path(directory.name)
    finally:
        # A forked child that exits must not remove what its parent still uses.
        if os.getpid() == owner_pid:
            directory.cleanup()


@contextmanager
def write_atomically(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path that replaces `path`, and inherits its mode, if the block succeeds."""
    check_replaceable(path)
    path = Path(path).expanduser()
    if path.exists() and not path.is_file():
        yield path
        return
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    with create_temporary_directory(path.parent) as directory:
        temporary_path = directory / path.name
        yield temporary_path
        if path.exists():
            shutil.copymode(path, temporary_path)
        temporary_path.replace(path)


def check_local_path(path: str | os.PathLike[str]) -> None:
    """Raise if `path` is a URL, which would become directories that are named after its password."""
    if scheme := get_url_scheme(os.fspath(path)):
        raise InvalidArgumentError(
            f"A local file is required here, not a URL with the scheme {scheme!r}. Pass a path."
        )


def check_replaceable(path: str | os.PathLike[str]) -> None:
    """Raise if `path` is a URL, a directory or a DuckDB file."""
    check_local_path(path)
    path = Path(path).expanduser()
    if path.is_dir():
        raise InvalidArgumentError(f"{path} is a directory. Name a file in it.")
    if path.is_file():
        with path.open("rb") as file:
            if file.read(12)[8:] == b"DUCK":
                raise InvalidArgumentError(
                    f"{path} is a DuckDB file, and would be overwritten. Name another output."
                )


def _is_abandoned(directory: Path) -> bool:
    if not (match := _NAME_PATTERN.fullmatch(directory.name)):
        return False
    host_id, pid = map(int, match.groups())
    if host_id != _HOST_ID:
        return time.time() - directory.stat().st_mtime > _MAX_AGE_SECONDS
    if pid == os.getpid():
        return False
    import psutil

    return not psutil.pid_exists(pid)
