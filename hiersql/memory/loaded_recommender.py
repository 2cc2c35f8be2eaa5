"""One recommender in memory. Whatever does not depend on the request is computed when it is loaded."""

import math
import time
from collections.abc import Hashable, Sequence
from functools import cached_property
from itertools import count
from threading import Lock
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from hiersql.data.key_index import get_indices
from hiersql.datasets.constraints import load_constraint_index
from hiersql.kernels.top_n import TopNResult
from hiersql.memory.histories import CopyIndex
from hiersql.models import BUILT_IN_MODELS
from hiersql.ranking.constraints import RankingConstraints
from hiersql.recommender import RankingVariant, Recommender
from hiersql.serving.recommendations import (
    read_segment_titles,
    restrict_to_segments,
    warn_about_outdated_users,
)
from hiersql.serving.repository import get_recommender_row, load_recommender
from hiersql.serving.scorer_storage import uses_stored_state

type Row = dict[str, Any]

# Rules that read the time are evaluated again after this many seconds, but take at most this share of the time.
MIN_RULE_LIFETIME_SECONDS = 1.0
_MAX_RULE_TIME_SHARE = 0.1
# The size of a cache of per-title arrays, as entries times titles.
_MAX_CACHED_ELEMENTS = 500_000
_MAX_CACHE_ENTRIES = 1024
_WARM_UP_TOP_N = 1000
_NO_USERS = np.empty(0, np.int32)


class UserRequest(NamedTuple):
    user: str | None
    top_n: int = 10
    within: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    recent: tuple[str, ...] = ()
    user_attributes: dict[str, str] | None = None

    @property
    def may_run_sql(self) -> bool:
        return bool(self.recent or self.within)


class _BoundedCache[T](dict[Hashable, T]):
    """A dict from which `add` evicts the oldest entry. Reads take no lock."""

    def __init__(self, max_size: int) -> None:
        self._max_size = max_size
        self._lock = Lock()

    def add(self, key: Hashable, value: T) -> T:
        # A forked child may inherit the lock in the held state, so nothing waits for it.
        if self._lock.acquire(blocking=False):
            try:
                if len(self) >= self._max_size:
                    del self[next(iter(self))]
                self[key] = value
            finally:
                self._lock.release()
        return value


class LoadedRecommender:
    """Threads can share it. Its lists are those of `Warehouse.recommend` on the copy."""

    def __init__(self, copy_index: CopyIndex, name: str, previous_index: CopyIndex | None) -> None:
        self._copy_index, self._source = copy_index, copy_index.source
        with self._source.read() as db:
            row = get_recommender_row(db, name)
            warn_about_outdated_users(db, row)
            self._uses_stored_state = uses_stored_state(row)
            # A built-in scorer does not read the stored state of any user.
            user_keys = _NO_USERS if row["model"] in BUILT_IN_MODELS and not self._uses_stored_state else None
            self._recommender = load_recommender(db, name, user_keys, reopen=self._source.read)
            titles = db.fetch_frame("recommenders/list_titles", key=row["recommender_key"], exclude=[])
        self.name, self.target, self.model = name, row["target"], self._recommender.trained.model
        title_keys = self._recommender.title_keys
        self._histories = copy_index.load_histories(self.target, self.model, title_keys, previous_index)
        self._source_names = self._recommender.source_names
        self._index_titles(titles)
        cache_size = min(max(_MAX_CACHED_ELEMENTS // max(len(title_keys), 1), 8), _MAX_CACHE_ENTRIES)
        self._variants = _BoundedCache[tuple[RankingConstraints, RankingVariant]](cache_size)
        self._segment_titles = _BoundedCache[Any](cache_size)
        self._load_rules()
        self._warm_up()

    @property
    def is_usable_after_fork(self) -> bool:
        """Whether requests without SQL need no polars, which hangs in a forked child."""
        return "users" not in self.model.get_optional_inputs() and not self._rules.is_time_dependent

    def recommend(self, request: UserRequest) -> list[Row]:
        recommender = self._recommender
        variant = self.get_variant(request)
        history = self._copy_index.select_users(self._histories, [request.user])
        if (
            request.recent
            and (extended := self._copy_index.append_recent(history, request.recent)) is not None
        ):
            history = extended
            if self._uses_stored_state:
                recommender = self._recommender_without_state
        return self._to_lists([request.user], *recommender.rank_batch(history, variant, request.top_n))[0]

    def recommend_batch(
        self, user_ids: Sequence[str | None], variant: RankingVariant, top_n: int
    ) -> list[list[Row]]:
        """Return the list of each of `user_ids`, whose requests have the same `variant` and no `recent`."""
        histories = self._copy_index.select_users(self._histories, user_ids)
        return self._to_lists(user_ids, *self._recommender.rank_batch(histories, variant, top_n))

    def get_variant(self, request: UserRequest) -> RankingVariant:
        """Return the ranker of the request's rules and filters. Requests with equal ones usually share the object."""
        constraints = self._rules.get_constraints(request.user, request.user_attributes)
        if request.exclude:
            return self._create_variant(constraints, request)
        # The entry refers to `constraints`, so no other object can have its id.
        key = (id(constraints), request.within)
        entry = self._variants.get(key) or self._variants.add(
            key, (constraints, self._create_variant(constraints, request))
        )
        return entry[1]

    def refresh_expired_rules(self) -> None:
        if time.monotonic() >= self._rule_expiry_time:
            self._load_rules()

    def _index_titles(self, titles: pl.DataFrame) -> None:
        """`titles` has those that are in the catalog."""
        title_keys = self._recommender.title_keys
        indices = get_indices(title_keys, titles["title_key"].to_numpy()).tolist()
        self._titles = dict(zip(indices, titles.select("kind", "id", "label").rows(), strict=True))
        self._is_available = np.isin(title_keys, titles["title_key"].to_numpy())

    @cached_property
    def _indices_by_name(self) -> dict[str, list[int]]:
        """The titles that each value of `exclude` names, as in `_hiersql.contains_title`."""
        indices: dict[str, list[int]] = {}
        for index, (kind, id, _) in self._titles.items():
            for name in (id, f"{kind}:{id}"):
                indices.setdefault(name, []).append(index)
        return indices

    @cached_property
    def _recommender_without_state(self) -> Recommender:
        """Stored state does not follow `recent`, so the live model serves such a request, as in SQL."""
        with self._source.read() as db:
            return load_recommender(db, self.name, _NO_USERS, reopen=self._source.read)

    def _load_rules(self) -> None:
        start_time = time.monotonic()
        # This also delays the next attempt after a failure.
        self._rule_expiry_time = start_time + MIN_RULE_LIFETIME_SECONDS
        with self._source.read() as db:
            self._rules = load_constraint_index(db, self.target, self.model, self._recommender.title_keys)
        lifetime = max(MIN_RULE_LIFETIME_SECONDS, (time.monotonic() - start_time) / _MAX_RULE_TIME_SHARE)
        self._rule_expiry_time = start_time + lifetime if self._rules.is_time_dependent else math.inf

    def _to_lists(
        self, user_ids: Sequence[str | None], result: TopNResult, tiers: np.ndarray
    ) -> list[list[Row]]:
        titles, source_names = self._titles, self._source_names
        return [
            [
                {
                    "user_id": user_id,
                    "rank": rank,
                    "kind": (title := titles[title_index])[0],
                    "id": title[1],
                    "label": title[2],
                    "score": score,
                    "source": source_names[tier],
                }
                for rank, title_index, score, tier in zip(count(1), *columns)
                if title_index >= 0
            ]
            for user_id, *columns in zip(
                user_ids, result.title_indices.tolist(), result.scores.tolist(), tiers.tolist(), strict=True
            )
        ]

    def _create_variant(self, constraints: RankingConstraints, request: UserRequest) -> RankingVariant:
        mask = self._is_available.copy()
        for name in request.exclude:
            mask[self._indices_by_name.get(name, [])] = False
        constraints = constraints.restrict_to(mask)
        if request.within:
            if (segment_titles := self._segment_titles.get(request.within)) is None:
                with self._source.read() as db:
                    segment_titles = read_segment_titles(
                        db, self.target, request.within, self._recommender.title_keys
                    )
                self._segment_titles.add(request.within, segment_titles)
            constraints = restrict_to_segments(constraints, segment_titles)
        return self._recommender.create_variant(constraints)

    def _warm_up(self) -> None:
        """Load what scoring loads on first use: kernels, events, hierarchies and the live model."""
        if self._recommender.live_model is not None:
            _ = self._recommender.live_model.trained
        user_ids = [None, *self._copy_index.row_by_user_id]
        longest_row = int(self._histories.history_lengths.argmax())
        for user_id in (user_ids[longest_row], None):
            self.recommend(UserRequest(user_id, _WARM_UP_TOP_N))
