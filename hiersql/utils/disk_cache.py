"""Values that take long to compute and depend only on the installed code, in the user's cache directory.

A missing, damaged or unwritable entry costs only the time to compute it again.
"""

import os
import time
import zlib
from collections.abc import Iterable
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

from hiersql.utils.atomic_write import create_temporary_directory

# Several installations may share the directory, so entries expire by age.
_MAX_AGE_SECONDS = 30 * 24 * 3600


def compute_key(name: str, inputs: Iterable[str]) -> str:
    """Return the key of the value `name`. `inputs` is everything that the value depends on."""
    return f"{name}-{sha256('\0'.join(inputs).encode()).hexdigest()[:32]}"


def read_entry(key: str) -> bytes | None:
    """Return the value of `key`, or None if it is missing or fails zlib's checksum."""
    with suppress(OSError, RuntimeError, zlib.error):
        return zlib.decompress((_get_directory() / key).read_bytes())
    return None


def write_entry(key: str, value: bytes) -> None:
    """Store `value` atomically, and delete the expired entries."""
    with suppress(OSError, RuntimeError):
        directory = _get_directory()
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        with create_temporary_directory(directory) as temporary_directory:
            (temporary_directory / key).write_bytes(zlib.compress(value, level=1))
            (temporary_directory / key).replace(directory / key)
        for path in directory.iterdir():
            if time.time() - path.stat().st_mtime > _MAX_AGE_SECONDS:
                path.unlink()


def _get_directory() -> Path:
    """Raise RuntimeError if the user has no home directory, or PermissionError if another user owns the cache."""
    root = Path(os.environ.get("XDG_CACHE_HOME", ""))
    directory = (root if root.is_absolute() else Path.home() / ".cache") / "hiersql"
    # Entries hold code, and HOME may be a shared directory such as /tmp.
    if hasattr(os, "getuid") and directory.exists() and directory.stat().st_uid != os.getuid():
        raise PermissionError(directory)
    return directory
