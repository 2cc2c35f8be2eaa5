"""Invalidation of numba's disk cache.

A compiled kernel contains copies of the kernels that it calls, but `cache=True` checks only the kernel's own file,
and only after unpickling types that an upgrade may have removed. numba names a cache file after the function's
`__qualname__`, so appending a hash of all relevant sources gives each version of the code its own files. numba still
chooses the directory (NUMBA_CACHE_DIR, `__pycache__`, then the user's cache), and none of its settings changes.
"""

import hashlib
import inspect
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from numba import extending


def _compute_hash(parts: Iterable[bytes]) -> str:
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:16]


# Kernels also depend on this package's intrinsics, constants and compiler options.
_PACKAGE_HASH = _compute_hash(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
# The source hash of each module in which this process has defined a kernel.
_hash_by_module: dict[str, str] = {}


def append_source_hash(function: Callable[..., Any]) -> None:
    """Append a hash to `function.__qualname__`: of this package, its file and the kernel modules that it imports."""
    if function.__module__ not in _hash_by_module:
        _hash_by_module[function.__module__] = _compute_module_hash(function)
    function.__qualname__ += f"_{_hash_by_module[function.__module__]}"


def _compute_module_hash(function: Callable[..., Any]) -> str:
    """The hash of an imported module covers that module's imports, so a change propagates to indirect callers."""
    imported_modules = {_get_module_name(value) for value in function.__globals__.values()}
    imported_hashes = sorted(_hash_by_module[module] for module in imported_modules & _hash_by_module.keys())
    try:
        source = Path(inspect.getfile(function)).read_bytes()
    except OSError:
        source = function.__code__.co_code  # the function is in an archive or was defined interactively
    return _compute_hash([source, "".join([_PACKAGE_HASH, *imported_hashes]).encode()])


def has_source_hash(function: Callable[..., Any]) -> bool:
    """Return whether `append_source_hash` was applied to `function`."""
    return function.__qualname__.rpartition("_")[2] == _hash_by_module.get(function.__module__)


def delete_outdated_files(function: Callable[..., Any], cache_directory: Path) -> None:
    """Delete the cache files of other versions of the module of `function`.

    numba uses one cache directory per source directory, so other installations keep their files.
    """
    for path in cache_directory.glob(f"{Path(inspect.getfile(function)).stem}.*.nb[ic]"):
        if _hash_by_module[function.__module__] not in path.name:
            with suppress(OSError):
                path.unlink()


def _get_module_name(value: Any) -> str:
    """Return the module that defines a kernel or a class, the name of a module, and "" for other values."""
    if isinstance(value, ModuleType):
        return value.__name__
    return value.__module__ if isinstance(value, type) or extending.is_jitted(value) else ""
