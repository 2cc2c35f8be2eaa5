"""Empty files beside a database that ask other processes not to open it temporarily.

A marker expires, so one left by a killed process is harmless. Correctness never depends on one.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

POLL_SECONDS = 0.05


@dataclass(frozen=True)
class Marker:
    suffix: str
    lifetime_seconds: float

    @contextmanager
    def create(self, database: Path) -> Iterator[None]:
        with suppress(OSError):
            self._get_path(database).touch()
        try:
            yield
        finally:
            with suppress(OSError):
                self._get_path(database).unlink()

    def is_active(self, database: Path) -> bool:
        with suppress(OSError):
            if abs(time.time() - self._get_path(database).stat().st_mtime) < self.lifetime_seconds:
                return True
            self._get_path(database).unlink()
        return False

    def wait_until_inactive(self, database: Path) -> None:
        while self.is_active(database):
            time.sleep(POLL_SECONDS)

    def _get_path(self, database: Path) -> Path:
        return database.with_name(f".{database.name}.{self.suffix}")


# Overlapping reads never release the file lock, so new ones pause while a writer waits for it.
WRITER_WAITING = Marker("waiting", 1.0)
# The file is closed in order to be replaced.
REPLACING = Marker("replacing", 5.0)
