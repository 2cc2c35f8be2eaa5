"""The arguments `recent`, `within`, `exclude`, `user_id` and `user_attributes` of the serving macros."""

from datetime import timedelta

import duckdb
import polars as pl
import pytest
from fixtures.contents import copy_warehouse
from fixtures.streaming import (
    append_interactions,
    assert_lists_equal,
    get_titles,
    make_streaming_warehouse,
    run_sql,
)

import hiersql

costly = pytest.mark.costly


@pytest.fixture(scope="module")
def streaming(tmp_path_factory):
    return make_streaming_warehouse(tmp_path_factory.mktemp("context"))


def get_recent_ids(warehouse):
    """Return two films, one of them twice, and two episodes of one series."""
    query = (
        "SELECT item_id FROM items WHERE series = (SELECT mode(series) FROM items) ORDER BY season, episode"
    )
    first_episode, second_episode = run_sql(warehouse, query)["item_id"][:2]
    return ["5", first_episode, "9", second_episode, "5"]


def append_recent(warehouse, user_id, item_ids):
    latest_time = run_sql(warehouse, "SELECT max(time) FROM interactions").item()
    times = [latest_time + timedelta(microseconds=index + 1) for index in range(len(item_ids))]
    append_interactions(warehouse, user_id, item_ids, time=times)


def find_titles_in_genres(warehouse, genres):
    items = run_sql(warehouse, "SELECT coalesce(series, item_id), genres FROM items")
    return {title for title, text in items.rows() if set(genres) & set(text.split("|"))}


@costly
@pytest.mark.parametrize(
    ("model", "params"),
    [
        ("item_knn", {"half_life": 20, "c": 0.3}),
        ("item_knn", {"balance": "kind", "cap": "genres:3"}),
        ("user_knn", {"half_life": 20}),
        ("svd", {"factors": 4}),
        ("repeat", {}),
        ("markov", {}),
    ],
)
def test_recommend_with_recent_equals_list_after_append(streaming, tmp_path, model, params):
    warehouse = copy_warehouse(streaming, tmp_path)
    warehouse.train("live", model, "shows", set=params)
    recent = get_recent_ids(warehouse)
    for user_id in ("u7", "new user"):
        actual = run_sql(warehouse, "FROM recommend('live', ?, n := 15, recent := ?)", user_id, recent)
        assert not actual.equals(run_sql(warehouse, "FROM recommend('live', ?, n := 15)", user_id))
        appended = copy_warehouse(warehouse, tmp_path / user_id)
        append_recent(appended, user_id, recent)
        assert_lists_equal(actual, appended.recommend("live", [user_id], 15))
    anonymous = run_sql(warehouse, "FROM recommend_for('live', ?, n := 15)", recent)
    assert_lists_equal(anonymous, actual.drop("user_id"))


@costly
@pytest.mark.parametrize("model", ["als", "demographic"])
def test_recommend_with_recent_replaces_stored_state_by_live_model(streaming, tmp_path, model):
    warehouse = copy_warehouse(streaming, tmp_path)
    warehouse.train("stored", model, "shows")
    warehouse.train("live", "item_knn", "shows")
    recent = get_recent_ids(warehouse)
    actual = run_sql(warehouse, "FROM recommend('stored', 'u7', recent := ?)", recent)
    for ignored in ("[]", "NULL", "['unknown id', NULL]"):
        unchanged = run_sql(warehouse, f"FROM recommend('stored', 'u7', recent := {ignored})")
        assert_lists_equal(unchanged, warehouse.recommend("stored", ["u7"]))
    append_recent(warehouse, "u7", recent)
    assert_lists_equal(actual, warehouse.recommend("live", ["u7"]))


@costly
@pytest.mark.parametrize("has_item_recommender", [False, True])
def test_other_macros_with_recent_equal_results_after_append(streaming, tmp_path, has_item_recommender):
    warehouse = copy_warehouse(streaming, tmp_path)
    warehouse.train("genres", "item_knn", "genres", set={"recommend_seen": True, "aggregation": "log"})
    if has_item_recommender:
        warehouse.train("items", "item_knn", set={"half_life": 20})
    recent = get_recent_ids(warehouse)
    genre = run_sql(warehouse, "SELECT genres FROM items WHERE item_id = '5'").item().split("|")[0]
    neighbor = run_sql(warehouse, "SELECT kind || ':' || id FROM similar_to('shows', '9', n := 1)").item()
    calls = [
        f"because('shows', 'u7', '{neighbor}'",
        f"next_items('genres', 'u7', '{genre}', n := 1000",
        "continue_watching('shows', 'u7'",
        "home_page('genres', 'shows', 'u7', because_rows := 2, continue_watching := true",
    ]
    before = [run_sql(warehouse, f"FROM {call})") for call in calls]
    actual = [run_sql(warehouse, f"FROM {call}, recent := ?)", recent) for call in calls]
    append_recent(warehouse, "u7", recent)
    for call, rows_before, rows in zip(calls, before, actual, strict=True):
        assert rows.rows() == run_sql(warehouse, f"FROM {call})").rows() != rows_before.rows(), call


@costly
def test_within_several_segments_and_exclude_filter_before_top_n(streaming):
    titles = find_titles_in_genres(streaming, ["drama", "comedy"])
    for call in (
        "recommend('shows', 'u1'",
        "recommend_for('shows', ['1', '2']",
        "similar_to('shows', 'action'",
    ):
        expected = run_sql(streaming, f"FROM {call}, n := 1000)").filter(pl.col("id").is_in(titles))
        query = f"FROM {call}, n := 2, within := ['drama', 'genres:comedy', 'drama'], exclude := [?])"
        actual = run_sql(streaming, query, expected["id"][0])
        assert len(actual) == 2
        assert_lists_equal(actual.drop("rank"), expected[1:3].drop("rank"))


@costly
def test_similar_to_with_target_filters_titles_of_that_target(streaming):
    call = "similar_to('shows', '1', target := 'items', n := 1000"
    dramas = run_sql(streaming, "SELECT item_id FROM items WHERE genres LIKE '%drama%'")["item_id"].to_list()
    expected = run_sql(streaming, f"FROM {call})").filter(pl.col("id").is_in(dramas))
    actual = run_sql(streaming, f"FROM {call}, within := 'drama', exclude := [?])", expected["id"][0])
    assert get_titles(actual) == get_titles(expected)[1:] != []


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    paths = {
        "boot": ("Men", "Shoes"),
        "pump": ("Women", "Shoes"),
        "tie": ("Men", "Ties"),
        "album": ("Music", "AC/DC"),
        "guitar": ("Music\\", "Strings"),
        "sale": ("Sale", None),
        "scarf": ("Women", "Sale"),
        **{f"other{index:02}": (f"Shelf {index:02}", "Other") for index in range(12)},
    }
    items = pl.DataFrame(
        [(item_id, *path, "rock/pop") for item_id, path in paths.items()],
        ["item_id", "department", "category", "tag"],
        orient="row",
    )
    warehouse = hiersql.connect(tmp_path_factory.mktemp("shop") / "shop.duckdb")
    warehouse.load(items.select("item_id", user_id=pl.lit("u")), items)
    warehouse.hierarchy("shop:tree", path="department,category")
    warehouse.hierarchy("tags", attribute="tag", separator="|")
    warehouse.train("hits", "popular")
    return warehouse


@costly
@pytest.mark.parametrize(
    ("within", "expected"),
    [
        ("Ties", ["tie"]),
        ("shop:tree:Ties", ["tie"]),
        ("segment:Men/Shoes", ["boot"]),
        ("AC\\/DC", ["album"]),
        ("Strings", ["guitar"]),
        ("Sale", ["sale"]),
        (["Ties", "Men", "Women/Sale"], ["boot", "scarf", "tie"]),
    ],
)
def test_within_accepts_unique_last_part_of_path(shop, within, expected):
    assert run_sql(shop, "FROM recommend('hits', 'new', within := ?)", within)["id"].to_list() == expected
    assert shop.recommend("hits", ["new"], within=within)["id"].to_list() == expected


@costly
@pytest.mark.parametrize(
    ("within", "message"),
    [
        (
            "Shoes",
            "Several segments match 'Shoes': 'shop:tree:Men/Shoes', 'shop:tree:Women/Shoes'. Write one",
        ),
        ("Other", "'shop:tree:Shelf 09/Other' and 2 more. Write one"),
        (["Ties", "ies"], "Unknown segment 'ies'"),
        ("DC", "Unknown segment 'DC'"),
        ("pop", "Unknown segment 'pop'"),
        ("tags:Ties", "Unknown segment 'tags:Ties'"),
        ("", "Unknown segment ''"),
    ],
)
def test_within_with_ambiguous_or_unknown_name_raises(shop, within, message):
    with pytest.raises(duckdb.Error, match=message):
        run_sql(shop, "FROM recommend('hits', 'new', within := ?)", within)


@costly
def test_item_ids_accept_item_prefix_unless_an_item_has_that_id(tmp_path):
    warehouse = hiersql.connect(tmp_path / "prefixes.duckdb")
    warehouse.load(pl.DataFrame({"user_id": "u", "item_id": ["1", "2", "item:2", "3"]}))
    warehouse.train("home", "popular")
    assert set(warehouse.recommend_for("home", ["item:1", "item:2"])["id"]) == {"2", "3"}


def test_within_empty_list_is_no_filter(shop):
    assert len(run_sql(shop, "FROM recommend('hits', 'new', n := 100, within := [])")) == 19


@pytest.fixture(scope="module")
def age_limits(tmp_path_factory):
    """A warehouse in which even item ids are for adults only, and the adult u2 is denied item 7."""
    warehouse = make_streaming_warehouse(tmp_path_factory.mktemp("ages"))
    warehouse.load(users=pl.DataFrame({"user_id": ["u1", "u2"], "max_age": [7, 18]}), replace=True)
    warehouse.train("genres", "item_knn", "genres", set={"recommend_seen": True})
    warehouse.rules(
        "shows",
        allow="SELECT item_id, user_max_age FROM items, (VALUES (7), (18)) AS ages(user_max_age) "
        "WHERE user_max_age = 18 OR item_id::INTEGER % 2 = 1",
        deny="SELECT 'u2' AS user_id, '7' AS item_id",
    )
    return warehouse


@costly
@pytest.mark.parametrize(
    "call",
    [
        "recommend('shows', $1, n := 1000",
        "recommend_for('shows', ['1', '2'], n := 1000, user_id := $1",
        "similar_to('shows', 'drama', n := 1000, user_id := $1",
        "next_items('shows', NULL, 'drama', n := 1000, user_id := $1",
        "home_page('genres', 'shows', NULL, n := 100, user_id := $1",
        "home_page('genres', 'shows', $1, rows := 0, because_rows := 5, recent := ['1', '2', '3', '4', '5']",
    ],
)
def test_macro_applies_rules_of_user_id_and_user_attributes(age_limits, call):
    def get_remainders(user_id, attributes="NULL"):
        rows = run_sql(age_limits, f"FROM {call}, user_attributes := {attributes})", user_id)
        item_ids = rows.filter(kind="item")["id"]
        assert user_id != "u2" or "7" not in item_ids
        return {int(item_id) % 2 for item_id in item_ids}

    assert get_remainders("u2") == get_remainders("new", "MAP {'max_age': 18}") == {0, 1}
    assert get_remainders("u1") == get_remainders("u2", "MAP {'max_age': '7'}") == get_remainders(None) == {1}


def test_macro_with_different_user_and_user_id_raises(streaming):
    with pytest.raises(duckdb.Error, match="user and user_id name different users"):
        run_sql(streaming, "FROM next_items('shows', 'u1', 'drama', user_id := 'u2')")


@costly
def test_request_arguments_may_be_columns_named_like_parameters(streaming):
    columns = ("user_id", "id", "recent", "within", "exclude", "user_attributes")
    requests = [
        ("'u1'", "'1'", "['3', '4']", "['drama']", "['5']", "MAP {'language': 'en'}"),
        ("'u2'", "'2'", "[]", "NULL", "NULL", "NULL"),
    ]
    table = f"(VALUES ({'), ('.join(map(', '.join, requests))})) AS requests({', '.join(columns)})"
    for call in (
        "recommend('shows', {0}, recent := {2}, within := {3}, exclude := {4}, user_attributes := {5})",
        "recommend_for('shows', {2}, within := {3}, exclude := {4}, user_id := {0})",
        "similar_to('shows', {1}, within := {3}, exclude := {4}, user_id := {0})",
        "next_items('shows', {0}, {1}, recent := {2}, user_attributes := {5})",
        "continue_watching('shows', {0}, recent := {2})",
    ):
        query = f"SELECT r.* FROM {table}, {call.format(*columns)} AS r ORDER BY requests.id, r.rank"
        actual = run_sql(streaming, query)
        expected = [run_sql(streaming, f"FROM {call.format(*request)}") for request in requests]
        assert actual.rows() == pl.concat(expected).rows()


@costly
@pytest.mark.parametrize(
    "call",
    [
        "recommend('shows', 'u7', recent := {})",
        "recommend('shows', 'nobody', n := 1000, exclude := {})",
        "recommend_for('shows', {})",
        "next_items('shows', 'nobody', 'genres:drama', n := 1000, recent := {})",
    ],
)
def test_one_id_equals_list_of_that_id(streaming, call):
    item_id = run_sql(
        streaming, "SELECT min(item_id) FROM items WHERE genres = 'drama' AND series IS NULL"
    ).item()
    expected = run_sql(streaming, "FROM " + call.format(f"['{item_id}']"))
    assert not expected.equals(run_sql(streaming, "FROM " + call.format("[]")))
    for argument in (f"'{item_id}'", item_id, f"'[{item_id}]'"):
        assert run_sql(streaming, "FROM " + call.format(argument)).equals(expected), argument
