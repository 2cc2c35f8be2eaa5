"""The macros of an attached copy, in a session that is set up like the dbt profile of docs/sql.md."""

import re

import duckdb
import pytest
from fixtures.paths import REPOSITORY_ROOT
from fixtures.streaming import make_streaming_warehouse, run_sql

PAGE = (REPOSITORY_ROOT / "docs" / "sql.md").read_text("utf-8")
CALLS = [
    "recommend('shows', 'u1')",
    "recommend('shows', 'u1', within := 'drama', recent := ['1'], user_attributes := MAP {'language': 'en'})",
    "recommend_for('shows', ['1', '2'])",
    "similar_to('shows', '1', target := 'genres')",
    "because('genres', 'u1', 'drama', recent := ['1'])",
    "next_items('shows', 'u1', 'drama')",
    "continue_watching('shows', 'u7')",
    "home_page('genres', 'shows', 'u7', because_rows := 1, continue_watching := true)",
    "ratings('genres') ORDER BY ALL",
]


@pytest.mark.costly
def test_view_on_attached_macro_equals_direct_call(tmp_path):
    warehouse = make_streaming_warehouse(tmp_path)
    warehouse.train("genres", "item_knn", "genres", set={"recommend_seen": True})
    warehouse.rules(
        "shows",
        allow="SELECT item_id, user_language FROM items, (SELECT DISTINCT language FROM users) AS known(user_language) "
        "WHERE items.language IN (user_language, 'en')",
        deny="SELECT user_id, item_id FROM interactions WHERE portion < 0.1",
    )
    expected = [run_sql(warehouse, f"FROM {call}").rows() for call in CALLS]
    assert all(expected)
    copy_path = warehouse.publish(tmp_path / "live.duckdb")
    search_path = re.search(r"^ +search_path: (.*)", PAGE, re.MULTILINE)[1]
    with duckdb.connect(tmp_path / "analytics.duckdb", config={"threads": 1}) as client:
        client.execute(f"ATTACH '{copy_path}' AS rec (READ_ONLY); SET search_path = '{search_path}'")
        # The caller's tables must not shadow those of the macros and rules.
        for name in ("items", "interactions", "users", "segments", "request", "candidates"):
            client.execute(f"CREATE TABLE analytics.{name} (unrelated INTEGER)")
        client.execute("CREATE SCHEMA analytics.marts")
        for call, rows in zip(CALLS, expected, strict=True):
            client.execute(f"CREATE OR REPLACE VIEW analytics.marts.page AS FROM rec.{call}")
            assert client.execute("FROM analytics.marts.page").fetchall() == rows, call
