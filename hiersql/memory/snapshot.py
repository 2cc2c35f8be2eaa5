"""One version of a published copy: its open file, and its recommenders in memory."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from datetime import UTC, datetime
from pathlib import Path

from hiersql.datasets.source import DataSource
from hiersql.db import Session
from hiersql.db.copy_reader import CopyReader, FileVersion, check_published_copy, get_file_version
from hiersql.memory.histories import CopyIndex
from hiersql.memory.loaded_recommender import LoadedRecommender, Row
from hiersql.serving.derived_state import refresh_after_upgrade
from hiersql.serving.macro_calls import MacroCall
from hiersql.utils.errors import make_unknown_name_error


class _CopySource(DataSource):
    is_immutable = True

    def __init__(self, reader: CopyReader) -> None:
        self.reader = reader

    def read(self) -> AbstractContextManager[Session]:
        return self.reader.read()


class Snapshot:
    """Loads the recommenders `names`, or all if it is None. A request that holds it is unaffected by `publish`.

    Histories that have not changed are copied from `previous`. `expects_reload` moves a part of that comparison
    from the first reload to this load.
    """

    def __init__(
        self,
        path: Path,
        names: Sequence[str] | None,
        previous: Snapshot | None = None,
        expects_reload: bool = False,
    ) -> None:
        self.file_version, loading_reader, self._reader = _open_readers(path)
        self._reader.limit_to_calling_threads()
        source = _CopySource(loading_reader)
        with source.read() as db:
            published_at: datetime = db.fetch_value("serving_requests/get_publication_time")
            if names is None:
                names = [row["recommender"] for row in db.fetch_rows("recommenders/list")]
        self.published_at = published_at.replace(tzinfo=UTC)
        self._index: CopyIndex = CopyIndex(source)
        previous_index = previous._index if previous else None
        self.recommenders = {name: LoadedRecommender(self._index, name, previous_index) for name in names}
        if expects_reload:
            self._index.compute_digests()
        source.reader = self._reader
        loading_reader.close()

    def get_recommender(self, name: str) -> LoadedRecommender:
        if name not in self.recommenders:
            raise make_unknown_name_error("recommender", name, self.recommenders)
        return self.recommenders[name]

    def call_macro(self, call: MacroCall) -> list[Row]:
        with self._reader.read() as db:
            return db.fetch_rows("serving_requests/call_macro", **call.values)


def _open_readers(path: Path) -> tuple[FileVersion | None, CopyReader, CopyReader]:
    """Open one version twice. DuckDB releases the memory that loading takes only when its instance is closed."""
    while True:
        version = get_file_version(path)
        check_published_copy(path)
        readers = CopyReader(path, refresh_after_upgrade), CopyReader(path, refresh_after_upgrade)
        if get_file_version(path) == version:
            return version, *readers
