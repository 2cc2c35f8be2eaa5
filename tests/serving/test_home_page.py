"""`home_page`, against the calls that define each of its rows."""

import polars as pl
import pytest
from fixtures.streaming import (
    append_interactions,
    assert_lists_equal,
    get_titles,
    make_streaming_warehouse,
    run_sql,
)

LIST_COLUMNS = ["rank", "kind", "id", "label", "score", "source"]
costly = pytest.mark.costly


@pytest.fixture
def warehouse(tmp_path):
    warehouse = make_streaming_warehouse(tmp_path)
    warehouse.train("genres", "item_knn", "genres", set={"recommend_seen": True, "aggregation": "log"})
    return warehouse


def get_names(titles):
    return [f"{kind}:{id}" for kind, id in get_titles(titles)]


@pytest.mark.parametrize(
    ("model", "params"),
    [
        ("item_knn", {}),
        pytest.param("item_knn", {"cap": "genres:2", "balance": "kind", "beta": 0.3}, marks=costly),
        pytest.param(
            "item_knn", {"boost": "SELECT 'comedy' AS segment_id, 3 AS boost", "half_life": 30}, marks=costly
        ),
        *(
            pytest.param(model, {}, marks=costly)
            for model in ("user_knn", "svd", "als", "demographic", "popular", "markov")
        ),
    ],
)
@pytest.mark.parametrize("has_new_title", [False, pytest.param(True, marks=costly)])
def test_home_page_rows_equal_single_calls_without_earlier_titles(warehouse, model, params, has_new_title):
    warehouse.train("titles", model, "shows", set=params)
    if has_new_title:
        new_films = run_sql(
            warehouse, "SELECT * REPLACE ('new' || item_id AS item_id) FROM items WHERE series IS NULL"
        )
        warehouse.load(items=new_films.drop("in_catalog")[:10], append=True)
    seed_ids = ["new1" if has_new_title else "1", "2"]
    append_interactions(warehouse, "u7", seed_ids, time=["2026-01-02", "2026-01-01"])
    page = run_sql(
        warehouse,
        "FROM home_page('genres', 'titles', 'u7', rows := 2, n := 3, because_rows := 2, continue_watching := true)",
    )
    genres = warehouse.recommend("genres", ["u7"], 2)["id"]
    assert page["row", "row_kind", "row_id"].unique(maintain_order=True).rows() == [
        (1, "continue_watching", None),
        (2, "because", seed_ids[0]),
        (3, "because", seed_ids[1]),
        (4, "segment", genres[0]),
        (5, "segment", genres[1]),
    ]
    started = run_sql(warehouse, "FROM continue_watching('titles', 'u7', n := 3)")
    assert page.filter(row=1).rename({"source": "reason"})[started.columns].equals(started)
    seen = run_sql(warehouse, "SELECT kind, id FROM events('shows', min_portion := 0.1) WHERE user_id = 'u7'")
    for row, seed_id in enumerate(seed_ids, 2):
        exclude = get_names(seen) + get_names(page.filter(pl.col("row") < row))
        expected = run_sql(warehouse, "FROM similar_to('titles', ?, n := 3, exclude := ?)", seed_id, exclude)
        assert_lists_equal(page.filter(row=row)[LIST_COLUMNS], expected)
    for row, genre in enumerate(genres, 4):
        exclude = get_names(page.filter(pl.col("row") < row))
        expected = warehouse.recommend("titles", ["u7"], 3, within=genre, exclude=exclude)
        assert_lists_equal(page.filter(row=row)[LIST_COLUMNS], expected[LIST_COLUMNS])
    assert len(set(get_titles(page))) == len(page)


@costly
def test_home_page_with_recommend_seen_omits_titles_of_continue_row(warehouse):
    warehouse.train("titles", "item_knn", "shows", set={"recommend_seen": True})
    call = "home_page('genres', 'titles', 'u7', rows := 20, n := 100, because_rows := 1"
    page = run_sql(warehouse, f"FROM {call}, continue_watching := true)")
    assert page["row_kind"][0] == "continue_watching"
    assert sorted(get_titles(page)) == sorted(get_titles(warehouse.recommend("titles", ["u7"], 1000)))


@costly
def test_home_page_without_history_has_only_segment_rows(warehouse):
    page = run_sql(
        warehouse, "FROM home_page('genres', 'shows', NULL, because_rows := 2, continue_watching := true)"
    )
    assert page["row", "row_kind", "source"].rows() == [
        (row, "segment", "popular") for row in (1, 2, 3) for _ in range(5)
    ]
