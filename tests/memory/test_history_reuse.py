"""The histories that are merged with those of the previous copy equal the ones that are loaded from nothing."""

import numpy as np
import polars as pl
import pytest
from fixtures.streaming import append_interactions, make_streaming_warehouse, run_sql

from hiersql.memory.history_reuse import Histories
from hiersql.memory.snapshot import Snapshot

pytestmark = pytest.mark.costly


def append_views(warehouse):
    append_interactions(warehouse, "u1", ["5", "added item"])
    append_interactions(warehouse, "added user", ["9"], portion=0.2)


def append_episode(warehouse):
    query = "SELECT * EXCLUDE (in_catalog) FROM items WHERE series = (SELECT mode(series) FROM items) LIMIT 1"
    warehouse.load(items=run_sql(warehouse, query).with_columns(item_id=pl.lit("added episode")), append=True)


def append_dislike(warehouse):
    row = run_sql(warehouse, "SELECT user_id, item_id FROM interactions WHERE portion = 1 LIMIT 1")
    dislike = row.with_columns(event=pl.lit("low_rating"), portion=1.0, time=pl.lit("2026-01-01"))
    warehouse.load(dislike, event_weights={"low_rating": 0}, append=True)


def train_after_erasure(warehouse):
    warehouse.erase("u7")
    warehouse.train("home", "item_knn", "shows", set=PARAMS)


PARAMS = {"aggregation": "mean", "half_life": 30}


def test_reloaded_histories_match_new_snapshot_and_read_only_changed_users(tmp_path, monkeypatch):
    warehouse = make_streaming_warehouse(tmp_path)
    warehouse.train("home", "item_knn", "shows", set=PARAMS)
    path = tmp_path / "live.duckdb"
    snapshot = Snapshot(warehouse.publish(path), ["home"])
    read_users, user_counts = Histories._read_users, []

    def count_users(histories, user_keys):
        user_counts.append(len(user_keys))
        return read_users(histories, user_keys)

    monkeypatch.setattr(Histories, "_read_users", count_users)
    changes = [(lambda warehouse: None, 0), (append_views, 2), (append_episode, None), (append_dislike, None)]
    # Training makes the added item a title, which changes the history of u1.
    for change, expected_count in [*changes, (train_after_erasure, 1)]:
        change(warehouse)
        snapshot = Snapshot(warehouse.publish(path), ["home"], snapshot)
        assert user_counts[-1] == expected_count or (expected_count is None and user_counts[-1] > 0)
        actual, expected = (
            entry.recommenders["home"]._histories for entry in (snapshot, Snapshot(path, ["home"]))
        )
        for name in ("ratings", "seen", "excluded"):
            assert np.array_equal(getattr(actual, name).toarray(), getattr(expected, name).toarray()), name
        for name, values in vars(expected.events).items():
            assert np.array_equal(getattr(actual.events, name), values), name
        assert np.array_equal(actual.user_keys, expected.user_keys)
