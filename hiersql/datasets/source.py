"""Access to a warehouse's interactions, local or external."""

from contextlib import AbstractContextManager
from datetime import datetime
from itertools import pairwise
from typing import Any

import numpy as np
import polars as pl

from hiersql.db import Session, Sql, Store, render_statement

_MAX_ROWS_PER_QUERY = 500_000


class DataSource:
    """A warehouse that holds its own interactions. The Spark backend has a subclass for partitions and the driver.

    A per-user query reads the relation `{{interactions}}` for the keys in the table `chosen_users`, so its result
    for all users is the concatenation of its results for any partitioning of them. `{{chosen_interactions}}` is
    a query for those users' interactions, within the time bounds of `read_by_user`.
    """

    # Whether unknown users, who belong to no partition, are processed here.
    has_unknown_users = True
    # Whether every read gives the same data, so that a lazy one needs no check.
    is_immutable = False

    def __init__(self, store: Store) -> None:
        self.store = store

    def read(self) -> AbstractContextManager[Session]:
        return self.store.read()

    def write(self) -> AbstractContextManager[Session]:
        return self.store.write()

    def read_user_keys(self, db: Session) -> np.ndarray:
        """Return the keys of all known users, ordered by id."""
        return self._filter_users(db.fetch_frame("datasets/list_users"))["user_key"].to_numpy()

    def read_current_users(self, db: Session) -> pl.DataFrame:
        """Return user_id and user_key of the users who get batch lists, ordered by id."""
        return self._filter_users(db.fetch_frame("datasets/list_current_users"))

    def read_by_user(
        self, db: Session, query: str, user_keys: np.ndarray, **params: Any
    ) -> list[pl.DataFrame]:
        """Run a per-user `query` for `user_keys`. All rows of one user are in the same frame.

        The optional `params` `since` and `before` bound the times of all users. `requests`, a frame with user_key
        and request_time, adds an upper bound per user, and its columns are joined to `chosen_users`.
        """
        users = pl.DataFrame({"user_key": np.sort(user_keys)})
        selection = "datasets/select_interactions"
        if (requests := params.pop("requests", None)) is not None:
            users = users.join(requests, on="user_key", how="left", maintain_order="left")
            selection = "datasets/select_interactions_before_requests"
        elif len(user_keys) > 1 and (np.diff(users["user_key"].to_numpy()) == 1).all():
            selection = "datasets/select_interactions_of_key_range"
        params = {"since": None, "before": None} | params | self.get_interactions_params()
        params["chosen_interactions"] = self._render_selection(selection, params)
        if len(user_keys) == 1:
            return [db.fetch_small_frame(query, **params, chosen_users=users)]
        # Interactions are sorted by user, so a range of keys reads few row groups and its hash tables fit the cache.
        row_count = len(user_keys) * self._get_mean_history_length(db)
        bounds = np.linspace(0, len(user_keys), 2 + int(row_count / _MAX_ROWS_PER_QUERY), dtype=int).tolist()
        return db.fetch_frames(
            query, [params | self._get_range_params(users[start:stop]) for start, stop in pairwise(bounds)]
        )

    def read_guests(self, db: Session, query: str, **params: Any) -> list[pl.DataFrame]:
        """Run a `query` on the relation `{{guests}}`. All rows of one basket are in the same frame."""
        # Without users, `read_by_user` runs the query once on each partition.
        return self.read_by_user(db, query, np.empty(0, np.int32), **params)

    def compute_time_quantile(self, db: Session, quantile: float, before: datetime | None = None) -> datetime:
        """Return the discrete `quantile` of the interaction times earlier than `before`."""
        return db.fetch_value("datasets/compute_time_quantile", quantile=quantile, before=before)

    def cache_interactions(self) -> None:
        """Prepare for many reads of all users. A source whose interactions are remote fetches them once."""

    def get_interactions_params(self) -> dict[str, Any]:
        """Return the query parameters that bind `{{interactions}}` and `{{guests}}`."""
        return {"interactions": Sql("_hiersql.interactions"), "guests": Sql("_hiersql.guest_interactions")}

    def _get_range_params(self, users: pl.DataFrame) -> dict[str, Any]:
        """Return the parameters of one query of `read_by_user`. `users` is sorted by key."""
        keys = users["user_key"]
        return {"chosen_users": users, "first_user_key": keys.first(), "last_user_key": keys.last()}

    def _render_selection(self, statement: str, params: dict[str, Any]) -> Sql:
        return render_statement(statement, **params)

    def _filter_users(self, users: pl.DataFrame) -> pl.DataFrame:
        return users

    def _get_mean_history_length(self, db: Session) -> float:
        return db.fetch_value("datasets/get_mean_history_length")
