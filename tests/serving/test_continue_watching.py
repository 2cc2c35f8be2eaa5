"""`continue_watching`, `next_items` in ordered segments, and the thresholds of a started and a finished item."""

from datetime import datetime, timedelta

import polars as pl
import pytest
from fixtures.contents import copy_warehouse
from fixtures.streaming import append_interactions, get_lists_with_parity_check, run_sql

import hiersql

ITEMS = pl.DataFrame(
    [
        *((f"a{number}", "A", number) for number in (1, 2, 3, 4)),
        *((f"b{number}", "B", number) for number in (1, 2)),
        *((f"film{number}", None, None) for number in (1, 2, 3)),
    ],
    ["item_id", "series", "episode"],
    orient="row",
)
ALL_OF_A = [("a1", 1), ("a2", 1), ("a3", 1), ("a4", 1)]
# By user: the views on consecutive days, and the expected item_id, portion and reason of each rank.
CASES = {
    "paused above min_portion": ([("a1", 1), ("a2", 0.55)], [("a2", 0.55, "resume")]),
    "just unfinished": ([("a1", 0.89)], [("a1", 0.89, "resume")]),
    "just finished": ([("a1", 0.9)], [("a2", 0, "next")]),
    "just started": ([("a1", 0.1)], [("a1", 0.1, "resume")]),
    "autoplayed pilot": ([("film3", 1), ("a1", 0.01)], []),
    "autoplayed episode": ([("a1", 1), ("a3", 0.09)], [("a2", 0, "next")]),
    "skipped pilot": (ALL_OF_A[1:], []),
    "rewatching": ([*ALL_OF_A, ("a1", 1)], [("a2", 0, "next")]),
    "paused rewatch": ([*ALL_OF_A, ("a1", 1), ("a2", 0.3)], [("a2", 0.3, "resume")]),
    "returned to earlier episode": ([("a2", 0.4), ("a1", 1)], [("a2", 0.4, "resume")]),
    "resumed film": ([("film1", 0.3), ("film1", 0.95)], []),
    "several titles": (
        [("b1", 1), ("film1", 0.6), ("film2", 1), ("a1", 0.2)],
        [("a1", 0.2, "resume"), ("film1", 0.6, "resume"), ("b2", 0, "next")],
    ),
}


@pytest.fixture(scope="module")
def shows(tmp_path_factory):
    views = [
        (user_id, item_id, float(portion), datetime(2026, 1, 1) + timedelta(day))
        for user_id, (user_views, _) in CASES.items()
        for day, (item_id, portion) in enumerate(user_views)
    ]
    warehouse = hiersql.connect(tmp_path_factory.mktemp("progress") / "shows.duckdb")
    warehouse.load(pl.DataFrame(views, ["user_id", "item_id", "portion", "time"], orient="row"), ITEMS)
    warehouse.hierarchy("shows", path="series", mixed=True, order="episode")
    warehouse.train("home", "item_knn", "shows")
    return warehouse


def get_row(warehouse, user_id, arguments=""):
    query = f"SELECT item_id, portion, reason FROM continue_watching('shows', ?{arguments})"
    return run_sql(warehouse, query, user_id).rows()


def test_continue_watching_and_next_items_follow_latest_view(shows):
    rows = run_sql(
        shows,
        "SELECT user_id, c.* FROM users, continue_watching('shows', user_id) AS c ORDER BY user_id, rank",
    )
    episodes = run_sql(shows, "SELECT user_id, p.* FROM users, next_items('shows', user_id, 'A') AS p")
    for user_id, (_, expected) in CASES.items():
        assert rows.filter(user_id=user_id)["item_id", "portion", "reason"].rows() == expected, user_id
        expected_episode = [(item_id, reason) for item_id, _, reason in expected if item_id[0] == "a"]
        if user_id in ("autoplayed pilot", "resumed film"):
            expected_episode = [("a1", "next")]
        assert episodes.filter(user_id=user_id)["id", "source"].rows() == expected_episode, user_id
    assert rows.filter(user_id="several titles")["rank", "kind", "id"].rows() == [
        (1, "segment", "A"),
        (2, "item", "film1"),
        (3, "segment", "B"),
    ]


def test_recommend_excludes_started_series_but_not_autoplayed_one(shows):
    lists = get_lists_with_parity_check(shows, "home", ["autoplayed pilot", "just started"])
    assert lists.filter(id="A")["user_id"].to_list() == ["autoplayed pilot"]


def test_continue_watching_with_recent_finishes_those_items(shows):
    assert get_row(shows, "several titles", ", n := 2, recent := ['a1', 'film1', 'b1']") == [
        ("b2", 0, "next"),
        ("a2", 0, "next"),
    ]
    query = "SELECT id FROM next_items('shows', NULL, 'A', n := 5, recent := ['a3', 'a2'])"
    assert run_sql(shows, query)["id"].to_list() == ["a3", "a4"]


@pytest.mark.costly
def test_continue_watching_marks_episode_that_arrived_after_last_view(shows, tmp_path):
    warehouse = copy_warehouse(shows, tmp_path)
    append_interactions(warehouse, "skipped pilot", ["film1"], 0.5, "2026-01-20")
    append_interactions(warehouse, "someone else", ["film1"], 0.5, "2026-02-01")
    warehouse.load(
        items=pl.DataFrame({"item_id": ["a5", "a6"], "series": "A", "episode": [5, 6]}), append=True
    )
    assert get_row(warehouse, "skipped pilot") == [("a5", 0, "new_episode"), ("film1", 0.5, "resume")]
    assert get_row(warehouse, "just finished") == [("a2", 0, "next")]
    append_interactions(warehouse, "late viewer", ["a4"], 1.0, "2026-02-02")
    assert get_row(warehouse, "late viewer") == [("a5", 0, "next")]
    assert get_row(warehouse, "skipped pilot", ", n := 1, recent := ['a5']") == [("a6", 0, "next")]


@pytest.mark.costly
def test_continue_watching_skips_dismissed_denied_and_delisted_items(shows, tmp_path):
    warehouse = copy_warehouse(shows, tmp_path)
    event = pl.DataFrame({"user_id": ["several titles"], "item_id": ["b1"], "time": ["2026-02-01"]})
    warehouse.load(
        {"remove": event, "bookmark": event.with_columns(item_id=pl.lit("a3"))},
        append=True,
        event_weights={"remove": 0},
        event_seen={"bookmark": False},
    )
    assert get_row(warehouse, "several titles") == [("a1", 0.2, "resume"), ("film1", 0.6, "resume")]
    warehouse.rules("home", deny="SELECT 'several titles' AS user_id, 'a1' AS item_id")
    warehouse.load(items=ITEMS.filter(pl.col("item_id") != "film1"), replace=True)
    assert get_row(warehouse, "several titles") == [("a2", 0, "next")]
    assert get_row(warehouse, "just started") == [("a1", 0.1, "resume")]


@pytest.mark.costly
def test_continue_watching_without_times_follows_highest_position(tmp_path):
    warehouse = hiersql.connect(tmp_path / "untimed.duckdb")
    views = pl.DataFrame({"user_id": "u", "item_id": ["a3", "a1", "film2"], "portion": [1.0, 0.5, 0.2]})
    warehouse.load(views, ITEMS)
    warehouse.hierarchy("shows", path="series", mixed=True, order="episode")
    assert get_row(warehouse, "u") == [("film2", 0.2, "resume"), ("a4", 0, "next")]
    assert get_row(warehouse, "unknown") == []
