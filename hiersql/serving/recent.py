"""The request argument `recent`: one user's interactions as they would be after appending some items."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from datetime import datetime
from typing import Any, NamedTuple

from hiersql.datasets.source import DataSource
from hiersql.db import Session, Sql, render_statement
from hiersql.recommender import UNKNOWN_USER_KEY

# An append would give an unknown user a key. Like that key, this one has no stored state and no attributes.
NEW_USER_KEY = -1


class RecentItems(NamedTuple):
    item_keys: list[int]
    positions: list[int]  # from 1, in `recent`. A segment's items share its position.


def resolve_recent(db: Session, recent: Sequence[str]) -> RecentItems | None:
    """Return None if no id of `recent` is known."""
    rows = db.fetch_rows("serving_requests/resolve_recent", recent=list(recent))
    return RecentItems([row["item_key"] for row in rows], [row["position"] for row in rows]) if rows else None


class RecentSource(DataSource):
    """`source` for one user, with a complete interaction for each of `items`. Per-user queries run on it unchanged."""

    def __init__(
        self, source: DataSource, user_key: int, items: RecentItems, reference_time: datetime | None
    ) -> None:
        self._source = source
        self.is_immutable = source.is_immutable
        self.user_key = NEW_USER_KEY if user_key == UNKNOWN_USER_KEY else user_key
        self._recent_params = {
            "recent_user_key": self.user_key,
            "recent_item_keys": items.item_keys,
            "recent_positions": items.positions,
            "recent_start_time": reference_time,
        }

    def read(self) -> AbstractContextManager[Session]:
        return self._source.read()

    def get_interactions_params(self) -> dict[str, Any]:
        return self._source.get_interactions_params() | self._recent_params

    def _render_selection(self, statement: str, params: dict[str, Any]) -> Sql:
        if statement == "datasets/select_interactions" and params["since"] is params["before"] is None:
            statement = "serving_requests/select_extended_interactions"
        selection = render_statement(statement, **params | {"interactions": Sql("extended_interactions")})
        return render_statement("serving_requests/append_recent", selection=selection, **params)

    def _get_mean_history_length(self, db: Session) -> float:
        return 0
