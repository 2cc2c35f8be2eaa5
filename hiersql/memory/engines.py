"""Where the requests of `open_recommender` run: in this process or, for a forked one, also in a helper process."""

import time
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from threading import Lock
from typing import Any

from hiersql.db.copy_reader import InheritedReaderError, get_file_version
from hiersql.memory.follower import RETRY_SECONDS, CopyFollower
from hiersql.memory.helper_process import HelperProcess
from hiersql.memory.loaded_recommender import Row, UserRequest
from hiersql.memory.polling import Poller
from hiersql.memory.snapshot import Snapshot
from hiersql.serving.macro_calls import MacroCall
from hiersql.utils.logging import logger


class LocalEngine:
    def __init__(self, path: Path, name: str) -> None:
        self._name = name
        self._follower = CopyFollower(path, [name])

    def recommend(self, request: UserRequest) -> list[Row]:
        return self._follower.snapshot.recommenders[self._name].recommend(request)

    def call_macro(self, call: MacroCall) -> list[Row]:
        return self._follower.snapshot.call_macro(call)

    def get_publication_time(self) -> datetime:
        return self._follower.snapshot.published_at

    def get_snapshot(self) -> Snapshot | None:
        return self._follower.snapshot

    def refresh(self) -> None:
        self._follower.refresh()

    def close(self) -> None:
        self._follower.close()


class ForkedEngine:
    """A forked process lacks the threads of polars and DuckDB, so it can neither load a copy nor run SQL.

    It serves from the parent's `snapshot`, whose memory it shares, until a request or a new copy needs more.
    From then on a helper process with a `LocalEngine` serves every request.
    """

    def __init__(self, path: Path, name: str, snapshot: Snapshot | None) -> None:
        self._path = path
        self._name = name
        self._snapshot = snapshot if snapshot and snapshot.recommenders[name].is_usable_after_fork else None
        self._helper = HelperProcess(LocalEngine, path, name)
        self._lock = Lock()
        self._poller: Poller | None = None
        self._retry_time = 0.0

    def recommend(self, request: UserRequest) -> list[Row]:
        if snapshot := self._follow_snapshot():
            with suppress(InheritedReaderError):
                return snapshot.recommenders[self._name].recommend(request)
        return self._call_helper("recommend", request)

    def call_macro(self, call: MacroCall) -> list[Row]:
        return self._call_helper("call_macro", call)

    def get_publication_time(self) -> datetime:
        snapshot = self._follow_snapshot()
        return snapshot.published_at if snapshot else self._call_helper("get_publication_time")

    def get_snapshot(self) -> Snapshot | None:
        return self._snapshot

    def refresh(self) -> None:
        snapshot = self._snapshot
        if not snapshot or snapshot.file_version != get_file_version(self._path):
            self._call_helper("refresh")

    def close(self) -> None:
        if self._poller:
            self._poller.stop()
        self._helper.close()

    def _follow_snapshot(self) -> Snapshot | None:
        """Return the inherited snapshot. Polling starts here, so that a child that makes no request has no thread."""
        if self._snapshot and not self._poller:
            with self._lock:
                if not self._poller:
                    self._poll_copy()
                    self._poller = Poller(self._poll_copy)
        return self._snapshot

    def _poll_copy(self) -> None:
        if self._snapshot and time.monotonic() >= self._retry_time:
            try:
                self.refresh()
            except Exception as error:
                self._retry_time = time.monotonic() + RETRY_SECONDS
                logger.warning(f"Still serving the previous copy, since {self._path} failed to load: {error}")

    def _call_helper(self, method: str, *arguments: object) -> Any:
        result = self._helper.call(method, *arguments)
        self._snapshot = None
        return result
