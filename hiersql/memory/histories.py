"""The histories of all users in memory, and one user's history for a request."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from functools import cached_property
from typing import Any, cast

import numpy as np

from hiersql.data.dataset import Data, DatasetLoader
from hiersql.datasets.loader import WarehouseLoader
from hiersql.datasets.source import DataSource
from hiersql.db import Session
from hiersql.memory.history_reuse import Histories
from hiersql.models.base import Model, RatingParameters
from hiersql.recommender import UNKNOWN_USER_KEY
from hiersql.serving.recent import RecentItems, RecentSource, resolve_recent

_UNKNOWN_USER_ROW = 0


class CopyIndex:
    """The ids of a copy, and the histories that its recommenders share."""

    def __init__(self, source: DataSource) -> None:
        self.source = source
        with source.read() as db:
            users = db.fetch_frame("serving_requests/list_users")
            self._item_keys = dict(db.fetch_frame("serving_requests/list_items").iter_rows())
        self.row_by_user_id = {user_id: row for row, user_id in enumerate(users["user_id"].to_list(), 1)}
        self._user_keys = np.insert(users["user_key"].to_numpy(), _UNKNOWN_USER_ROW, UNKNOWN_USER_KEY)
        self._datasets: dict[tuple[Any, ...], dict[bytes, tuple[Histories, Data]]] = {}

    def load_histories(
        self, target: str, model: Model, title_keys: np.ndarray, previous: CopyIndex | None
    ) -> Data:
        """Return an empty row for unknown users, and then a row for each known one. `previous` is the last copy's."""
        key = (target, repr(model.get_params(RatingParameters)), model.recommend_seen)
        datasets, titles_key = self._datasets.setdefault(key, {}), title_keys.tobytes()
        if titles_key not in datasets:
            previous_datasets = previous._datasets.get(key, {}) if previous else {}
            histories = Histories(self.source, target, model, self._user_keys, title_keys)
            reusable = previous_datasets.get(titles_key) or next(iter(previous_datasets.values()), None)
            datasets[titles_key] = histories, histories.load(reusable)
        return datasets[titles_key][1]

    def compute_digests(self) -> None:
        """Compute now what the next copy is compared with."""
        for datasets in self._datasets.values():
            for histories, _ in datasets.values():
                _ = histories.digests

    def select_users(self, histories: Data, user_ids: Sequence[str | None]) -> Data:
        rows = [self.row_by_user_id.get(user_id, _UNKNOWN_USER_ROW) for user_id in user_ids]
        return histories.take_rows(np.array(rows))

    def append_recent(self, history: Data, recent: Sequence[str]) -> Data | None:
        """Return one user's `history` as it would be after an append of `recent`, or None if no id is known.

        SQL aggregates the ratings. A complete interaction abandons no title, so `excluded` is unchanged.
        """
        shared_loader = cast("WarehouseLoader", history.loader)
        with self.source.read() as db:
            if (items := self._resolve_recent(db, recent)) is None:
                return None
            source = RecentSource(self.source, int(history.user_keys[0]), items, self._reference_time)
            loader = replace(shared_loader, source=source, user_keys=np.array([source.user_key], np.int32))
            extended = loader.build_dataset(*loader.read_ratings(db))
        request_loader = cast("DatasetLoader", _RequestLoader(loader, shared_loader))
        return replace(extended, excluded=history.excluded, loader=request_loader)

    def _resolve_recent(self, db: Session, recent: Sequence[str]) -> RecentItems | None:
        if all(id in self._item_keys for id in recent):
            return RecentItems([self._item_keys[id] for id in recent], list(range(1, len(recent) + 1)))
        return resolve_recent(db, recent)

    @cached_property
    def _reference_time(self) -> datetime | None:
        with self.source.read() as db:
            return db.fetch_value("loads/get_reference_time")


class _RequestLoader:
    """The loader of one user, which takes what does not depend on the user from `shared_loader`."""

    _SHARED_ATTRIBUTES = frozenset({"now", "earliest_time", "groups", "group_keys"})

    def __init__(self, user_loader: DatasetLoader, shared_loader: DatasetLoader) -> None:
        self._user_loader = user_loader
        self._shared_loader = shared_loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._shared_loader if name in self._SHARED_ATTRIBUTES else self._user_loader, name)
