"""A data source that reads the uncommitted state of an open write transaction."""

from collections.abc import Iterator
from contextlib import contextmanager
from threading import RLock

from hiersql.datasets.source import DataSource
from hiersql.db import Session


class TransactionSource(DataSource):
    def __init__(self, db: Session) -> None:
        self._db = db
        # A scorer may load events from several threads, and a connection runs one statement at a time.
        self._lock = RLock()

    @contextmanager
    def read(self) -> Iterator[Session]:
        with self._lock:
            yield self._db

    def _get_mean_history_length(self, db: Session) -> float:
        """Return 0, so that `read_by_user` runs one query. Parallel ones run outside the transaction."""
        return 0
