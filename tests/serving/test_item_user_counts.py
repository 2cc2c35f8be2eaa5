"""A published copy ranks a segment's items by stored counts, which equal those of the interactions."""

import polars as pl
import pytest
from fixtures.streaming import append_interactions, make_streaming_warehouse, run_sql

import hiersql

pytestmark = pytest.mark.costly

CALL = "FROM next_items(?, ?, 'genres:drama', n := 1000, recent := ?)"


def count_stored_rows(warehouse):
    return run_sql(warehouse, "SELECT count(*) FROM _hiersql.item_user_counts").item()


@pytest.fixture
def warehouse(tmp_path):
    warehouse = make_streaming_warehouse(tmp_path)
    warehouse.train("rows", "item_knn", "genres", set={"min_portion": 0.8})
    return warehouse


def test_next_items_in_copy_matches_warehouse(warehouse, tmp_path):
    ids = run_sql(warehouse, CALL, "rows", "u1", [])["id"]
    dislike = {"user_id": ["u1", "u7"], "item_id": ids[:2], "event": "low_rating", "portion": 1.0}
    warehouse.load(
        pl.DataFrame(dislike | {"time": "2026-01-01"}), event_weights={"low_rating": 0}, append=True
    )
    copy = hiersql.connect(warehouse.publish(tmp_path / "live.duckdb"))
    assert count_stored_rows(copy) > count_stored_rows(warehouse) == 0
    for name in ("rows", "genres"):
        for user_id, recent in [("u1", []), ("u1", [*ids, ids[1]]), ("nobody", [ids[0]]), ("u7", [ids[1]])]:
            assert run_sql(copy, CALL, name, user_id, recent).equals(
                run_sql(warehouse, CALL, name, user_id, recent)
            )


def test_load_into_copy_replaces_stored_counts(warehouse, tmp_path):
    copy = hiersql.connect(warehouse.publish(tmp_path / "live.duckdb"))
    item_id, user_count = run_sql(copy, CALL, "rows", "nobody", [])["id", "score"].row(0)
    append_interactions(copy, "new user", [item_id])
    assert run_sql(copy, CALL, "rows", "nobody", [])["id", "score"].row(0) == (item_id, user_count + 1)


def test_publish_without_recommender_of_unordered_segments_stores_no_counts(tmp_path):
    path = make_streaming_warehouse(tmp_path).publish(tmp_path / "live.duckdb")
    assert count_stored_rows(hiersql.connect(path)) == 0
