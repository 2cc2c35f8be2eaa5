"""The SQL macros, in a plain read-only client, against Python and against the stored tables."""

import duckdb
import polars as pl
import pytest
from fixtures.marks import mark_costly
from fixtures.streaming import (
    USERS,
    append_interactions,
    assert_lists_equal,
    get_lists_with_parity_check,
    get_titles,
    make_streaming_warehouse,
    recommend_in_sql,
    run_sql,
)

import hiersql


@pytest.fixture
def warehouse(tmp_path):
    return make_streaming_warehouse(tmp_path)


@pytest.fixture(scope="module")
def trained_warehouse(tmp_path_factory):
    warehouse = make_streaming_warehouse(tmp_path_factory.mktemp("live"))
    warehouse.train("genres", "item_knn", "genres", set={"recommend_seen": True, "aggregation": "log"})
    warehouse.train("items", "item_knn", set={"k": 20})
    warehouse.train("users", "user_knn", "shows", set={"k": 7, "beta": 0.5, "weighting": False})
    warehouse.train("svd", "svd", "shows", set={"factors": 4})
    warehouse.train("popular", "popular", "shows")
    return warehouse


def list_episodes(warehouse, series):
    query = "SELECT item_id FROM items WHERE series = ? ORDER BY season, episode"
    return run_sql(warehouse, query, series)["item_id"].to_list()


def get_longest_series(warehouse):
    return run_sql(warehouse, "SELECT mode(series) FROM items").item()


@pytest.mark.parametrize(
    ("model", "target", "params", "served"),
    mark_costly(
        [
            ("item_knn", "shows", {"k": 3, "beta": 0.5, "half_life": 30, "c": 0.2}, "live"),
            (
                "item_knn",
                "genres",
                {"recommend_seen": True, "aggregation": "mean", "weighting": False},
                "live",
            ),
            ("ease", "shows", {"beta": -0.25, "min_portion": 0.8}, "live"),
            ("rp3beta", "items", {"min_portion": 0}, "live"),
            ("user_knn", "shows", {"k": 5, "shrink": 2, "beta": 0.25}, "live"),
            ("repeat", "shows", {}, "live"),
            ("popular", "shows", {"window": 30}, "live"),
            ("als", "shows", {"factors": 4, "beta": 0.25}, "stored vectors"),
            ("demographic", "shows", {"beta": 0.25}, "stored lists"),
        ],
        quick_count=3,
    ),
)
def test_recommend_after_new_interaction_matches_python(warehouse, model, target, params, served):
    assert warehouse.train("r", model, target, set=params)["served"].item() == served
    before = get_lists_with_parity_check(warehouse, "r", n=12).filter(user_id="u1")
    kind, first = get_titles(before)[0]
    item = run_sql(warehouse, "SELECT min(item_id) FROM hierarchy_closure WHERE segment_id = ?", first).item()
    append_interactions(warehouse, "u1", [first if kind == "item" else item])
    after = (
        get_lists_with_parity_check(warehouse, "r", ["u1"], 12)
        if served == "live"
        else recommend_in_sql(warehouse, "r", ["u1"], 12)
    )
    if model == "repeat" or params.get("recommend_seen"):
        assert after["score"].to_list() != before["score"].to_list()
    else:
        assert len(after) == 12 and (kind, first) not in get_titles(after)


def test_recommend_excludes_abandoned_titles(warehouse):
    before = get_titles(get_lists_with_parity_check(warehouse, "shows", ["u1"], 30))
    film, series = (
        next(id for kind, id in before if kind == title_kind) for title_kind in ("item", "segment")
    )
    append_interactions(warehouse, "u1", [film, list_episodes(warehouse, series)[0]], portion=0.1)
    expected = [title for title in before if title not in (("item", film), ("segment", series))]
    assert get_titles(get_lists_with_parity_check(warehouse, "shows", ["u1"], 28)) == expected


def test_recommend_applies_within_and_exclude_before_top_n(trained_warehouse):
    all_titles = get_lists_with_parity_check(trained_warehouse, "shows", ["u1"], 1000)
    dramas = run_sql(
        trained_warehouse, "SELECT coalesce(series, item_id) FROM items WHERE genres LIKE '%drama%'"
    ).to_series()
    expected = all_titles.filter(pl.col("id").is_in(dramas.to_list()))
    (_, first), (kind, second) = get_titles(expected)[:2]
    actual = get_lists_with_parity_check(
        trained_warehouse, "shows", ["u1"], 3, within="drama", exclude=[first, f"{kind}:{second}"]
    )
    assert get_titles(actual) == get_titles(expected)[2:5]


def test_recommend_in_lateral_join_returns_list_per_user(trained_warehouse):
    joined = run_sql(
        trained_warehouse, "SELECT r.* FROM users, recommend('shows', user_id, n := 3) AS r ORDER BY 1, 2"
    )
    assert_lists_equal(
        joined, trained_warehouse.recommend("shows", joined["user_id"].unique().sort().to_list(), 3)
    )
    assert len(joined) == 3 * 80


@pytest.mark.parametrize("name", ["shows", "users"])
def test_recommend_for_matches_new_user_with_same_history(trained_warehouse, tmp_path, name):
    warehouse = make_streaming_warehouse(tmp_path)
    warehouse.path.write_bytes(trained_warehouse.path.read_bytes())
    seen = ["3", "5", *list_episodes(warehouse, get_longest_series(warehouse))[:2]]
    append_interactions(warehouse, "new", seen)
    anonymous = run_sql(warehouse, "FROM recommend_for(?, ?)", name, [*seen, "no such item"])
    assert_lists_equal(anonymous, warehouse.recommend(name, ["new"]).drop("user_id"))


def test_recommend_for_empty_history_returns_popular_titles(trained_warehouse):
    for name in ("shows", "svd"):
        actual = run_sql(trained_warehouse, "FROM recommend_for(?, [])", name)
        assert_lists_equal(actual, trained_warehouse.recommend(name, ["nobody"]).drop("user_id"))


@pytest.mark.parametrize("name", ["shows", "users"])
def test_because_contributions_sum_to_score(trained_warehouse, name):
    best = trained_warehouse.recommend(name, ["u7"], 1).row(0, named=True)
    contributions = run_sql(
        trained_warehouse, "FROM because(?, 'u7', ?, kind := ?)", name, best["id"], best["kind"]
    )
    assert contributions["contribution"].sum() == pytest.approx(best["score"], rel=1e-5)
    assert contributions["contribution"].is_sorted(descending=True)
    assert set(get_titles(contributions)) <= set(
        get_titles(run_sql(trained_warehouse, "FROM ratings('shows') WHERE user_id = 'u7'"))
    )


def test_similar_to_matches_stored_neighbors_or_cosine(trained_warehouse):
    series = get_longest_series(trained_warehouse)
    neighbors_query = (
        "SELECT neighbor_id FROM neighbors WHERE recommender = 'shows' AND id = ? ORDER BY rank LIMIT 5"
    )
    cosine_query = """
        SELECT b.id FROM embeddings AS a, embeddings AS b WHERE a.id = ? AND b.id <> a.id AND b.kind <> 'user'
        AND list_max(b.vector) <> 0 ORDER BY list_cosine_similarity(a.vector, b.vector) DESC LIMIT 5"""
    for name, query in (("shows", neighbors_query), ("users", neighbors_query), ("svd", cosine_query)):
        similar = run_sql(trained_warehouse, "SELECT id FROM similar_to(?, ?, n := 5)", name, series)
        assert similar.rows() == run_sql(trained_warehouse, query, series).rows()


def test_similar_to_maps_item_to_segments(trained_warehouse):
    series = get_longest_series(trained_warehouse)
    episode = list_episodes(trained_warehouse, series)[0]
    assert run_sql(trained_warehouse, "FROM similar_to('shows', ?)", episode).equals(
        run_sql(trained_warehouse, "FROM similar_to('shows', ?)", series)
    )
    reference_query = """
        SELECT c.segment_id, sum(n.score)::FLOAT AS score
        FROM similar_to('items', ?, n := 100) AS n
        JOIN hierarchy_closure AS c ON c.item_id = n.id AND c.hierarchy = 'genres'
        GROUP BY 1 ORDER BY 2 DESC, 1 LIMIT 3"""
    aggregated = run_sql(
        trained_warehouse, "SELECT id, score FROM similar_to('items', ?, n := 3, target := 'genres')", episode
    )
    assert len(aggregated) == 3
    assert_lists_equal(aggregated, run_sql(trained_warehouse, reference_query, episode))


def test_next_items_in_unordered_segment_returns_top_items(trained_warehouse, warehouse):
    scored = run_sql(trained_warehouse, "FROM next_items('genres', 'u1', 'drama', n := 4)")
    assert_lists_equal(
        scored, trained_warehouse.recommend("items", ["u1"], 4, within="drama").drop("user_id")
    )
    popular = run_sql(
        warehouse,
        """SELECT item_id FROM deduplicated_interactions JOIN items USING (item_id)
        WHERE genres LIKE '%drama%' GROUP BY 1 ORDER BY count(*) DESC, 1""",
    )["item_id"]
    for day in (1, 2):
        append_interactions(warehouse, "new", [popular[-1]], time=f"2026-01-0{day}")
    append_interactions(warehouse, "new", [popular[0]])
    unscored = run_sql(warehouse, "SELECT id, source FROM next_items('genres', 'new', 'drama', n := 2)")
    assert unscored.rows() == [(popular[-1], "repeat"), (popular[1], "popular")]


@pytest.mark.costly
def test_next_items_counts_dislikes_neither_as_repeats_nor_as_popularity(tmp_path):
    ratings = [(f"u{index}", "disliked", 1, "2026-01-01") for index in range(5)]
    ratings += [(f"u{index}", "liked", 5, "2026-01-01") for index in range(3)]
    ratings += [("u0", "rare", 4, "2026-01-01")]
    ratings += [("reviewer", "cancelled", 5, "2026-01-01"), ("reviewer", "cancelled", 1, "2026-01-02")]
    warehouse = hiersql.connect(tmp_path / "ratings.duckdb")
    warehouse.load(
        pl.DataFrame(ratings, ["user", "item", "rating", "time"], orient="row"),
        pl.DataFrame({"item": ["cancelled", "disliked", "liked", "rare"], "genre": "drama"}),
    )
    warehouse.hierarchy("genres", attribute="genre")
    next_items = run_sql(warehouse, "SELECT id, score, source FROM next_items('genres', 'reviewer', 'drama')")
    assert next_items.rows() == [
        ("liked", 3, "popular"),
        ("rare", 1, "popular"),
        ("disliked", 0, "popular"),
        ("cancelled", 0, "popular"),
    ]


def test_next_items_resolves_every_recommended_title(trained_warehouse):
    next_items = run_sql(
        trained_warehouse,
        """SELECT r.kind, r.id, p.id AS item, i.series
        FROM recommend('shows', 'u1') AS r, next_items('shows', 'u1', r.id, kind := r.kind) AS p
        JOIN items AS i ON i.item_id = p.id""",
    )
    assert len(next_items) == 10 and set(next_items["kind"]) == {"item", "segment"}
    assert next_items["id"].to_list() == next_items["series"].fill_null(next_items["item"]).to_list()


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ("recommend('shws', 'u1')", "Unknown recommender 'shws'. Choose from: genres, items"),
        ("recommend(NULL, 'u1')", "Unknown recommender"),
        ("recommend_for('shws', ['1'])", "Unknown recommender"),
        ("recommend('shows', 'u1', n := 0)", "n must be at least 1"),
        ("recommend('shows', 'u1', within := 'dramma')", "Unknown segment 'dramma'"),
        ("similar_to('shows', 'no such')", "Unknown title 'no such'"),
        ("similar_to('shows', '1', target := 'genre')", "Unknown target 'genre'"),
        ("because('shows', 'u1', 'no such')", "Unknown title"),
        ("because('shows', 'nobody', 'no such')", "Unknown title"),
        ("next_items('shws', 'u1', '1')", "Unknown target 'shws'"),
        ("next_items('shows', 'u1', 'no such')", "Unknown title"),
        ("next_items('genres', 'u1', 'drama', scored_by := 'shows')", "does not recommend items"),
        ("home_page('genres', 'shows', 'u1', rows := 21)", "from 1 to 20 rows"),
        ("home_page('genres', 'shows', 'u1', rows := 0)", "from 1 to 20 rows"),
        ("home_page('genres', 'shows', 'u1', because_rows := -1)", "from 1 to 20 rows"),
        ("home_page('gnres', 'shows', 'u1')", "Unknown recommender 'gnres'"),
        ("continue_watching('shws', 'u1')", "Unknown target 'shws'"),
        ("continue_watching('shws', 'nobody')", "Unknown target 'shws'"),
    ],
)
def test_macro_with_invalid_argument_raises(trained_warehouse, query, message):
    with pytest.raises(duckdb.Error, match=message):
        run_sql(trained_warehouse, f"FROM {query}")


def test_macros_distinguish_item_and_segment_with_same_id(tmp_path):
    warehouse = hiersql.connect(tmp_path / "shared_ids.duckdb")
    items = pl.DataFrame({"item_id": ["1", "2", "e1", "e2"], "series": [None, None, "1", "2"]})
    interactions = pl.DataFrame({"user_id": list("aabbc"), "item_id": ["1", "2", "e1", "e2", "1"]})
    warehouse.load(interactions, items)
    warehouse.hierarchy("shows", path="series", mixed=True)
    name = 'it\'s {{a}} "name" {0}'
    warehouse.train(name, "item_knn", "shows")
    assert get_titles(run_sql(warehouse, "FROM similar_to(?, 'item:1')", name)) == [("item", "2")]
    assert get_titles(run_sql(warehouse, "FROM similar_to(?, 1, kind := 'segment')", name)) == [
        ("segment", "2")
    ]
    with pytest.raises(duckdb.Error, match="Write 'item:1' or 'shows:1'"):
        run_sql(warehouse, "FROM similar_to(?, '1')", name)
    assert get_titles(get_lists_with_parity_check(warehouse, name, ["c"], exclude=["item:2"])) == [
        ("segment", "1"),
        ("segment", "2"),
    ]
    assert run_sql(warehouse, "SELECT id FROM home_page($1, $1, 'c', rows := 2)", name).rows() == [
        ("1",),
        ("2",),
    ]


def test_recommend_excludes_deleted_segment(warehouse):
    deleted_id = next(
        id for kind, id in get_titles(warehouse.recommend("shows", ["u1"])) if kind == "segment"
    )
    warehouse.load(
        items=run_sql(warehouse, "FROM items WHERE series IS DISTINCT FROM ?", deleted_id), replace=True
    )
    lists = get_lists_with_parity_check(warehouse, "shows")
    assert deleted_id not in lists["id"] and len(lists) == 10 * len(USERS)


@pytest.mark.costly
def test_recommend_after_hierarchy_redefinition_uses_new_hierarchy(warehouse):
    warehouse.train("seasons", "item_knn", "shows.season")
    before = get_lists_with_parity_check(warehouse, "shows")
    warehouse.hierarchy("shows", path="series", mixed=False)
    assert not get_lists_with_parity_check(warehouse, "shows").equals(before)
    with pytest.raises(duckdb.Error, match=r"Unknown target 'shows\.season'"):
        run_sql(warehouse, "FROM recommend('seasons', 'u1')")
    warehouse.hierarchy("shows", path="series,season", mixed=True)
    assert_lists_equal(get_lists_with_parity_check(warehouse, "shows"), before)
    get_lists_with_parity_check(warehouse, "seasons")
