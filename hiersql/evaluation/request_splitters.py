"""Splitters in which each user's history ends at their own request time.

A frame of requests has user_key, request_time, and `until`, the exclusive end of the user's test data or null.
"""

from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any, Self

import numpy as np
import polars as pl

from hiersql.data.dataset import Data
from hiersql.datasets import load_dataset
from hiersql.datasets.source import DataSource
from hiersql.evaluation.folds import Fold
from hiersql.evaluation.splitters import TIME_RESOLUTION, HoldoutSplitter, TimeSplitter
from hiersql.models.base import Model


@dataclass(frozen=True, eq=False, kw_only=True)
class ReplaySplitter(TimeSplitter):
    """Trains before the cutoff. A test user's history continues into the window, up to a time drawn by `seed`."""

    protocol = "replay"

    seed: int
    requests: list[pl.DataFrame] = field(default_factory=list)  # by window, from `prepare_folds`

    def describe(self, model: Model) -> dict[str, Any]:
        return super().describe(model) | {"seed": self.seed}

    def prepare_folds(self, source: DataSource, model: Model) -> Self:
        requests = [
            self._read_by_user(
                source,
                "splitters/draw_requests",
                model,
                None,
                since=cutoff,
                before=until,
                seed=str(self.seed),
            )
            for cutoff, until in self.windows
        ]
        return replace(self, requests=requests)

    def create_fold(
        self, source: DataSource, model: Model, number: int, title_keys: np.ndarray | None = None
    ) -> Fold:
        requests, (cutoff, _) = self.requests[number - 1], self.windows[number - 1]
        train = self._load_training_data(source, model, number, title_keys)
        user_keys = train.user_keys[np.isin(train.user_keys, requests["user_key"].to_numpy())]
        ground_truth = self._read_by_user(
            source, "splitters/read_request_ground_truth", model, user_keys, requests=requests
        )
        return self._build_fold(source, model, train, ground_truth, number, as_of=cutoff, requests=requests)

    def _load_histories(
        self, source: DataSource, model: Model, number: int, test: Data
    ) -> tuple[Data, np.ndarray]:
        requests, (cutoff, _) = self.requests[number - 1], self.windows[number - 1]
        histories = load_dataset(
            source,
            self.target,
            model,
            requests=requests,
            # Any later time would come from another user's events, or from this user's future.
            now=self.training_ends[number - 1],
            user_keys=test.user_keys,
            title_keys=test.title_keys,
        )
        return self._complete_histories(source, model, histories, cutoff, requests=requests)


@dataclass(frozen=True, eq=False, kw_only=True)
class LeaveLastOutSplitter(HoldoutSplitter):
    """Tests on each user's event time at `position` from the end, and trains on their earlier interactions."""

    protocol = "last"

    position: int = 1
    # From `prepare_folds`.
    requests: pl.DataFrame | None = None
    training_end: datetime | None = None

    @property
    def _as_of(self) -> datetime | None:
        return self.training_end and self.training_end + TIME_RESOLUTION

    def describe(self, model: Model) -> dict[str, Any]:
        return {"position": self.position} | super().describe(model)

    def prepare_folds(self, source: DataSource, model: Model) -> Self:
        requests = self._read_by_user(
            source, "splitters/find_last_requests", model, None, position=self.position
        )
        latest_times = self._read_by_user(source, "splitters/get_latest_time", model, None, requests=requests)
        return replace(self, requests=requests, training_end=latest_times.max().item())

    def create_fold(
        self, source: DataSource, model: Model, number: int, title_keys: np.ndarray | None = None
    ) -> Fold:
        train = load_dataset(
            source, self.target, model, requests=self.requests, now=self.training_end, title_keys=title_keys
        )
        ground_truth = self._read_by_user(
            source, "splitters/read_request_ground_truth", model, train.user_keys, requests=self.requests
        )
        return self._build_fold(source, model, train, ground_truth, as_of=self._as_of, requests=self.requests)

    def _load_histories(
        self, source: DataSource, model: Model, number: int, test: Data
    ) -> tuple[Data, np.ndarray]:
        return self._complete_histories(source, model, test, self._as_of, requests=self.requests)
