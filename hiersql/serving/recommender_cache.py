"""The recommender of the last request for selected users, where loading it again would take half of the next one."""

from collections.abc import Callable
from typing import Any

from hiersql.db import Session
from hiersql.recommender import Recommender
from hiersql.serving.scorer_storage import has_imported_classes, uses_stored_state

# `load_recommender` reads these scorers' vectors, like any stored state, for only the requested users.
_PARTIAL_SCORER_TYPES = ("vectors", "projection")


class RecommenderCache:
    """Holds at most one recommender. Threads can share it."""

    def __init__(self) -> None:
        self._entry: tuple[object, Recommender] | None = None

    def get_or_load(self, db: Session, row: dict[str, Any], load: Callable[[], Recommender]) -> Recommender:
        """`row` is the recommender's, which changes with every training, erasure and change of parameters."""
        if (
            row["scorer_type"] in _PARTIAL_SCORER_TYPES
            or uses_stored_state(row)
            or not has_imported_classes(row)
        ):
            return load()
        version = row, db.fetch_value("serving_requests/get_new_title_version", key=row["recommender_key"])
        entry = self._entry
        if entry is None or entry[0] != version:
            # The previous recommender is released before the next one is loaded.
            self._entry = entry = None
            self._entry = entry = version, load()
        return entry[1]
