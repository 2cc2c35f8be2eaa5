"""A data source with the interactions of some users in memory, so that repeated reads do not scan the whole log."""

from contextlib import AbstractContextManager
from datetime import datetime
from typing import Any

import numpy as np
import polars as pl

from hiersql.datasets.source import DataSource
from hiersql.db import Session, Sql


class UserSample(DataSource):
    """`source`, restricted to the users of `user_keys`. Their interactions are read once, on first use."""

    def __init__(self, source: DataSource, user_keys: np.ndarray) -> None:
        super().__init__(source.store)
        self._source = source
        self.user_keys = user_keys
        self.is_immutable = source.is_immutable
        self._interactions: pl.DataFrame | None = None  # sorted by user_key
        self._ordered_keys: np.ndarray | None = None

    def read(self) -> AbstractContextManager[Session]:
        return self._source.read()

    def read_user_keys(self, db: Session) -> np.ndarray:
        if self._ordered_keys is None:
            all_keys = self._source.read_user_keys(db)
            self._ordered_keys = all_keys[np.isin(all_keys, self.user_keys)]
        return self._ordered_keys

    def read_by_user(
        self, db: Session, query: str, user_keys: np.ndarray, **params: Any
    ) -> list[pl.DataFrame]:
        self._read_interactions(db)
        return super().read_by_user(db, query, user_keys, **params)

    def read_guests(self, db: Session, query: str, **params: Any) -> list[pl.DataFrame]:
        return self._source.read_guests(db, query, **params)

    def compute_time_quantile(self, db: Session, quantile: float, before: datetime | None = None) -> datetime:
        times = self._read_interactions(db)["time"].drop_nulls()
        times = times if before is None else times.filter(times < before)
        if times.is_empty():
            return self._source.compute_time_quantile(db, quantile, before)
        return np.quantile(times.to_numpy(), quantile, method="inverted_cdf").item()

    def get_interactions_params(self) -> dict[str, Any]:
        return super().get_interactions_params() | {"interactions": Sql("sampled_interactions")}

    def _get_range_params(self, users: pl.DataFrame) -> dict[str, Any]:
        assert self._interactions is not None
        keys = users["user_key"].to_numpy()
        bounds = (keys[0], keys[-1] + 1) if len(keys) else (0, 0)
        start, stop = self._interactions["user_key"].search_sorted(pl.Series(bounds, dtype=pl.Int32), "left")
        return super()._get_range_params(users) | {"sampled_interactions": self._interactions[start:stop]}

    def _read_interactions(self, db: Session) -> pl.DataFrame:
        if self._interactions is None:
            frames = self._source.read_by_user(db, "user_sample/read_interactions", self.user_keys)
            self._interactions = pl.concat(frames).sort("user_key", maintain_order=True)
        return self._interactions
