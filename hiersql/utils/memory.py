"""Memory checks that fail early, before the operating system would kill the process."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from hiersql.utils.errors import HiersqlError

GIGABYTE = 1e9
_MEMBERSHIP_FILE = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")
# For cgroup v2 and v1: the limit file, the usage file and the key prefix in `memory.stat`.
_CGROUP_FILES = (
    ("memory.max", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)


def get_available_memory() -> int:
    """Return the bytes that this process can still allocate, within the limits of its host and cgroups."""
    return max(0, min([psutil.virtual_memory().available, *_iter_cgroup_free_bytes()]))


def check_available_memory(required_bytes: float, description: str, hint: str) -> None:
    """Raise if `required_bytes` exceeds the available memory. `description` and `hint` go into the message."""
    if required_bytes > (available_bytes := get_available_memory()):
        raise HiersqlError(
            f"{description} would need {required_bytes / GIGABYTE:,.1f} GB, "
            f"and {available_bytes / GIGABYTE:,.1f} GB are free. {hint}"
        )


def _iter_cgroup_free_bytes() -> Iterator[int]:
    for directory in _iter_cgroup_directories():
        for limit_file, usage_file, prefix in _CGROUP_FILES:
            # A cgroup without a limit lacks the file, or has "max" in it.
            with suppress(OSError, ValueError):
                limit, usage = (int((directory / name).read_text()) for name in (limit_file, usage_file))
                statistics = dict(map(str.split, (directory / "memory.stat").read_text().splitlines()))
                # The usage includes the page cache, which the kernel reclaims before it kills.
                cache = sum(int(statistics.get(prefix + key, 0)) for key in ("active_file", "inactive_file"))
                yield limit - usage + cache


def _iter_cgroup_directories() -> Iterator[Path]:
    """Yield this process's memory cgroup and its ancestors. A container often mounts its cgroup as the root."""
    with suppress(OSError):
        for line in _MEMBERSHIP_FILE.read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if controllers == "" or "memory" in controllers.split(","):
                cgroup = Path(name.lstrip("/"))
                yield from (_CGROUP_ROOT / controllers / ancestor for ancestor in (cgroup, *cgroup.parents))
