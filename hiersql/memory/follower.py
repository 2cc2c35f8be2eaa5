"""Following a published copy: each new version is loaded in the background, and then replaces the previous one."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path
from threading import Lock

from hiersql.db.copy_reader import FileVersion, get_file_version
from hiersql.memory.polling import Poller
from hiersql.memory.snapshot import Snapshot
from hiersql.utils.forks import guard_against_fork
from hiersql.utils.logging import logger

# A version that failed to load is tried again, since the cause may be temporary, such as a lack of memory.
RETRY_SECONDS = 10.0


class CopyFollower:
    """`snapshot` is the latest version that loaded. `on_reload` receives each new one, or None after a failure."""

    def __init__(
        self,
        path: Path,
        names: Sequence[str] | None,
        on_reload: Callable[[Snapshot | None], None] = lambda snapshot: None,
        expects_reload: bool = False,
    ) -> None:
        self._path = path
        self._names = names
        self._on_reload = on_reload
        self._lock = Lock()
        self._failed_version: FileVersion | None = None
        self._retry_time = 0.0
        self.snapshot = Snapshot(path, names, expects_reload=expects_reload)
        self.has_failed = False
        self._poller = Poller(self._poll_copy)

    def refresh(self) -> None:
        """Load the file if it has changed. Requests get the previous version meanwhile, and if this raises."""
        with self._lock:
            if get_file_version(self._path) != self.snapshot.file_version:
                self._reload_copy()
            self.has_failed = False

    def close(self) -> None:
        self._poller.stop()

    # The guard also marks a child that is forked during the call, and may inherit held locks.
    @guard_against_fork
    def _reload_copy(self) -> None:
        self.snapshot = Snapshot(self._path, self._names, self.snapshot)
        self._on_reload(self.snapshot)

    def _poll_copy(self) -> None:
        version = get_file_version(self._path)
        if version != self._failed_version or time.monotonic() >= self._retry_time:
            try:
                self.refresh()
            except Exception as error:
                logger.warning(
                    f"Still serving the copy of {self.snapshot.published_at:%Y-%m-%d %H:%M:%S} UTC, "
                    f"since {self._path} failed to load: {error}"
                )
                self.has_failed = True
                self._failed_version, self._retry_time = version, time.monotonic() + RETRY_SECONDS
                self._on_reload(None)
        for name, recommender in self.snapshot.recommenders.items():
            try:
                recommender.refresh_expired_rules()
            except Exception as error:
                logger.warning(f"{name!r} keeps the previous result of its rules, which now fail: {error}")
