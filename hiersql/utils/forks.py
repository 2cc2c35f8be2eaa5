"""Fork safety. A forked child inherits its parent's locks and thread pools, but not their threads."""

import inspect
import os
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from pathlib import Path
from threading import get_ident

from hiersql.utils.errors import HiersqlError

_TASK_DIRECTORY = Path("/proc/self/task")
_POLARS_WORKER = re.compile(rb"polars-\d+|async-executor|tokio-")
_OMP_PAUSE_SOFT = 1

# The thread of each running guarded call.
_calling_threads: list[int] = []
# Why a child forked now would hang, and why this process would. None if it would not.
_hazard_at_fork: str | None = None
_inherited_hazard: str | None = None


def guard_methods_against_fork[T: type](cls: T) -> T:
    """Apply `guard_against_fork` to each public method of `cls`."""
    for name, method in list(vars(cls).items()):
        if inspect.isfunction(method) and not name.startswith("_"):
            setattr(cls, name, guard_against_fork(method))
    return cls


def guard_against_fork[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Make `function` raise immediately in a forked child in which it could hang."""

    @wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        if _inherited_hazard:
            raise HiersqlError(
                f"This process was forked {_inherited_hazard}, so {function.__name__}() would hang. Start workers "
                "with multiprocessing's 'forkserver' or 'spawn' method, or fork before the first call."
            )
        _calling_threads.append(get_ident())
        try:
            return function(*args, **kwargs)
        finally:
            _calling_threads.remove(get_ident())

    return wrapper


def has_inherited_hazard() -> bool:
    """Return whether this process is a forked child in which guarded functions raise."""
    return _inherited_hazard is not None


def _has_polars_workers() -> bool:
    """Inspect thread names: polars starts its pools on first use, and querying it would start them."""
    if "polars" not in sys.modules:
        return False
    if not _TASK_DIRECTORY.is_dir():
        return True
    for task in _TASK_DIRECTORY.iterdir():
        with suppress(OSError):
            if _POLARS_WORKER.match((task / "comm").read_bytes()):
                return True
    return False


def _stop_openmp_workers() -> None:
    """Make OpenMP restart its workers on next use. A forked child would otherwise wait for the old ones."""
    from threadpoolctl import ThreadpoolController

    for library in ThreadpoolController().select(user_api="openmp").lib_controllers:
        if pause := getattr(library.dynlib, "omp_pause_resource_all", None):
            pause(_OMP_PAUSE_SOFT)


def _prepare_fork() -> None:
    global _hazard_at_fork
    _hazard_at_fork = "after polars had started its threads" if _has_polars_workers() else None
    if not _hazard_at_fork and "lightgbm" in sys.modules:
        _stop_openmp_workers()


def _record_hazard() -> None:
    global _inherited_hazard
    # Such a thread may hold a lock of the import system, numba or DuckDB, which nothing can release here.
    if set(_calling_threads) - {get_ident()}:
        _inherited_hazard = "while another thread was in a hiersql call"
    _inherited_hazard = _inherited_hazard or _hazard_at_fork


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_prepare_fork, after_in_child=_record_hazard)
