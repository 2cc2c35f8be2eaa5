"""The owner and mode of files that hold a warehouse's data."""

import os
import shutil
import stat
from contextlib import suppress
from pathlib import Path

from hiersql.utils.logging import logger

_GROUP_AND_OTHERS = stat.S_IRWXG | stat.S_IRWXO


def copy_permissions(source: Path, target: Path) -> None:
    """Give `target` the mode and ACL of `source`, and its owner and group as far as this process may."""
    if not hasattr(os, "chown"):
        return
    status = source.stat()
    for user_id, group_id in ((-1, status.st_gid), (status.st_uid, -1)):
        with suppress(OSError):
            os.chown(target, user_id, group_id)
    shutil.copystat(source, target)
    target.touch()
    if target.stat().st_gid != status.st_gid:
        target.chmod(_get_mode_for_other_group(stat.S_IMODE(status.st_mode)))


def set_copy_permissions(warehouse: Path, temporary_path: Path, target: Path) -> None:
    """Set the permissions of `temporary_path`, which is about to become the copy `target`.

    A new copy gets those of `warehouse`. An existing copy keeps its own, minus any access that `warehouse` does
    not grant. Access granted by assigning the copy to another group is deliberate, and is preserved.
    """
    if not target.exists():
        copy_permissions(warehouse, temporary_path)
        return
    copy_permissions(target, temporary_path)
    warehouse_status = warehouse.stat()
    status = temporary_path.stat()
    checked_bits = _GROUP_AND_OTHERS if status.st_gid == warehouse_status.st_gid else stat.S_IRWXO
    mode = stat.S_IMODE(status.st_mode)
    if excess_bits := mode & checked_bits & ~warehouse_status.st_mode:
        temporary_path.chmod(mode & ~excess_bits)
        logger.warning(
            f"Changed the mode of {target} from {mode:04o} to {mode & ~excess_bits:04o}, since the warehouse has "
            f"{stat.S_IMODE(warehouse_status.st_mode):04o}. To give readers access, assign the copy to their "
            "group with `chgrp` and `chmod g+r`."
        )


def _get_mode_for_other_group(mode: int) -> int:
    """Return `mode` with the group's permissions limited to those of other users."""
    return mode & (~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3)
