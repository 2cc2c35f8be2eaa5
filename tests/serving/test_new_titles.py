"""Titles without a training rating, on a warehouse that is small enough to compute their scores by hand."""

import polars as pl
import pytest
from fixtures.contents import copy_warehouse
from fixtures.streaming import append_interactions, get_lists_with_parity_check, run_sql

import hiersql
from hiersql.ranking.segment_affinity import BASE_RELEVANCE

HISTORIES = {
    "ann": ["a1", "b1"],
    "bob": ["a1", "a2"],
    "cy": ["a1", "a2", "b2"],
    "di": ["b1", "b2"],
    "ed": ["c1", "c2", "c3"],
}
TRAINED_ITEMS = ["a1", "a2", "b1", "b2", "c1", "c2", "c3"]
# The first letter of an id is its brand, so z1 shares no segment with any history.
NEW_ITEMS = ["a0", "z1"]
USERS = [*HISTORIES, "nobody"]
# item_knn gives ann the title b2 for a1 and b1: they have 2, 3 and 2 users, and each pair shares one.
ANN_BEST_SCORE = 1 / 6**0.5 + 1 / 2
AFFINITY_SCALE = len(TRAINED_ITEMS + NEW_ITEMS) / 200
# Half of ann's history is in the brand a, which has three titles.
ANN_RELEVANCE = BASE_RELEVANCE + AFFINITY_SCALE * 0.5 / 3


def make_items(item_ids):
    return pl.DataFrame({"item_id": item_ids, "brand": [item_id[0] for item_id in item_ids]})


def make_interactions(histories, time="2025-01-01"):
    rows = [(user_id, item_id, time) for user_id, item_ids in histories.items() for item_id in item_ids]
    return pl.DataFrame(rows, ["user_id", "item_id", "time"], orient="row")


def boost_item(warehouse, item_id, boost):
    warehouse.rules("home", boost=f"SELECT '{item_id}' AS item_id, {boost} AS boost")


def get_rows(lists, user_id):
    return lists.filter(user_id=user_id)["id", "source"].rows()


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """The recommender `home` and its batch lists, before the new items are loaded."""
    warehouse = hiersql.connect(tmp_path_factory.mktemp("trained") / "w.duckdb")
    warehouse.load(make_interactions(HISTORIES), make_items(TRAINED_ITEMS))
    warehouse.hierarchy("brands", attribute="brand")
    warehouse.train("home", "item_knn", "items")
    warehouse.recommend("home")
    return warehouse


@pytest.fixture(scope="module")
def loaded(trained, tmp_path_factory):
    warehouse = copy_warehouse(trained, tmp_path_factory.mktemp("loaded"))
    warehouse.load(items=make_items(NEW_ITEMS), append=True)
    return warehouse


def test_recommend_added_title_is_scored_through_its_segment(loaded):
    lists = get_lists_with_parity_check(loaded, "home", USERS)
    assert get_rows(lists, "ann") == [
        *[(item_id, "item_knn") for item_id in ("b2", "a2", "a0")],
        *[(item_id, "popular") for item_id in ("c1", "c2", "c3")],
        ("z1", "new"),
    ]
    expected_scores = [ANN_BEST_SCORE, 2 / 6**0.5, ANN_BEST_SCORE * ANN_RELEVANCE, 1, 1, 1, BASE_RELEVANCE]
    assert lists.filter(user_id="ann")["score"].to_list() == pytest.approx(expected_scores)


def test_recommend_unrelated_new_titles_do_not_displace_others(trained, loaded):
    for user_id in ("ed", "nobody"):
        expected = [*get_rows(trained.recommend("home", [user_id]), user_id), ("a0", "new"), ("z1", "new")]
        assert get_rows(loaded.recommend("home", [user_id]), user_id) == expected


def test_recommend_after_retraining_equals_lists_of_added_titles(loaded, tmp_path):
    warehouse = copy_warehouse(loaded, tmp_path)
    warehouse.train("home", "item_knn", "items")
    assert get_lists_with_parity_check(warehouse, "home", USERS).equals(loaded.recommend("home", USERS))


def test_boost_ranks_new_title_without_shared_segment_first(loaded, tmp_path):
    warehouse = copy_warehouse(loaded, tmp_path)
    boost_item(warehouse, "z1", 1_000_000)
    lists = get_lists_with_parity_check(warehouse, "home", ["ann", "ed", "nobody"], 3)
    assert lists.filter(rank=1)["id"].to_list() == ["z1"] * 3
    assert lists["score"][0] == pytest.approx(ANN_BEST_SCORE * BASE_RELEVANCE * 1_000_000)


@pytest.mark.costly
@pytest.mark.parametrize("has_items_table", [True, False])
def test_boost_ranks_new_title_first_without_hierarchy(warehouse, has_items_table):
    warehouse.load(make_interactions(HISTORIES), make_items(TRAINED_ITEMS) if has_items_table else None)
    warehouse.train("home", "item_knn", "items")
    warehouse.load(
        make_interactions({"di": ["z1"]}), make_items(["z1"]) if has_items_table else None, append=True
    )
    boost_item(warehouse, "z1", 1_000_000)
    lists = get_lists_with_parity_check(warehouse, "home", ["ann", "di", "nobody"])
    assert lists.filter(id="z1")["user_id", "rank"].rows() == [("ann", 1), ("nobody", 1)]


def test_new_title_in_history_raises_trained_titles_of_its_segment(loaded, tmp_path):
    warehouse = copy_warehouse(loaded, tmp_path)
    append_interactions(warehouse, "flo", ["a0"])
    append_interactions(warehouse, "di", ["a0"])
    lists = get_lists_with_parity_check(warehouse, "home", ["flo", "di"], 2)
    assert get_rows(lists, "flo") == get_rows(lists, "di") == [("a1", "item_knn"), ("a2", "item_knn")]
    # a1 has 3 of the 5 ratings of its brand. For di it is also the best title, by the cosines to b1 and b2.
    weight, di_score = AFFINITY_SCALE * 3 / 5, 2 / 6**0.5
    assert lists.filter(rank=1)["score"].to_list() == pytest.approx([weight, di_score * (1 + weight / 3)])
    visitor_list = run_sql(warehouse, "FROM recommend_for('home', ['a0'], n := 2)")
    assert visitor_list.equals(lists.filter(user_id="flo").drop("user_id"))
    reasons = run_sql(warehouse, "FROM because('home', 'di', 'a1')")
    assert reasons["id", "source"].rows() == [("b1", "item_knn"), ("b2", "item_knn"), ("a0", "new")]
    assert reasons["contribution"].sum() == pytest.approx(di_score * (1 + weight / 3))


def test_because_explains_new_title_by_history_in_its_segment(loaded):
    reasons = run_sql(loaded, "FROM because('home', 'ann', 'a0')")
    assert reasons["rank", "id", "rating", "source"].rows() == [(1, "a1", 1, "new")]
    assert reasons["contribution"].item() == pytest.approx(ANN_BEST_SCORE * ANN_RELEVANCE)
    assert run_sql(loaded, "FROM because('home', 'ann', 'z1')").is_empty()


def test_similar_to_relates_new_and_trained_titles_of_a_segment(loaded):
    assert run_sql(loaded, "FROM similar_to('home', 'a0')")["id"].to_list() == ["a1", "a2"]
    assert set(run_sql(loaded, "FROM similar_to('home', 'a2')")["id"]) == {"a0", "a1", "b2"}
    assert run_sql(loaded, "FROM similar_to('home', 'z1')").is_empty()


@pytest.mark.costly
def test_home_page_and_recent_treat_new_title_as_history(loaded, tmp_path):
    warehouse = copy_warehouse(loaded, tmp_path)
    expected = run_sql(warehouse, "FROM recommend('home', 'di', recent := ['a0'])")
    append_interactions(warehouse, "di", ["a0"])
    assert run_sql(warehouse, "FROM recommend('home', 'di')").equals(expected)
    warehouse.train("brands", "popular", "brands")
    page = run_sql(warehouse, "FROM home_page('brands', 'home', 'di', rows := 4, because_rows := 1)")
    assert page.filter(row=1)["row_id", "id"].rows() == [("a0", "a1"), ("a0", "a2")]
    assert page.filter(row_id="z")["id", "source"].rows() == [("z1", "new")]


def test_load_of_new_title_marks_batch_lists_stale(trained, loaded):
    query = "SELECT DISTINCT stale FROM recommendations"
    assert (run_sql(trained, query).item(), run_sql(loaded, query).item()) == (False, True)


def test_macros_without_new_titles_read_none_of_their_tables(trained, loaded):
    query = (
        "SELECT count(*) FROM duckdb_functions() "
        "WHERE schema_name = '_hiersql' AND regexp_matches(macro_definition, 'served_titles|title_segments')"
    )
    assert run_sql(trained, query).item() == 0
    assert run_sql(loaded, query).item() > 0


@pytest.mark.costly
def test_delisted_new_title_restores_previous_lists(trained, loaded, tmp_path):
    warehouse = copy_warehouse(loaded, tmp_path)
    warehouse.load(items=make_items(TRAINED_ITEMS), replace=True)
    assert get_lists_with_parity_check(warehouse, "home", USERS).equals(trained.recommend("home", USERS))


@pytest.mark.costly
def test_dropped_hierarchy_leaves_new_titles_last(loaded, tmp_path):
    warehouse = copy_warehouse(loaded, tmp_path)
    warehouse.drop(hierarchy="brands")
    lists = get_lists_with_parity_check(warehouse, "home", ["ann"])
    assert get_rows(lists, "ann")[-2:] == [("a0", "new"), ("z1", "new")]


@pytest.mark.costly
def test_repeat_scores_added_title_of_the_history(trained, tmp_path):
    warehouse = copy_warehouse(trained, tmp_path)
    warehouse.train("home", "repeat", "items")
    warehouse.load(make_interactions({"ed": ["z1"]}, "2025-03-02"), make_items(["z1"]), append=True)
    lists = get_lists_with_parity_check(warehouse, "home", ["ed"], 2)
    # c1 is one half-life of 60 days older.
    assert lists["id", "score", "source"].rows() == [("z1", 1, "repeat"), ("c1", 0.5, "repeat")]


def test_evaluate_reports_subset_of_titles_without_training_data(loaded):
    test = make_interactions({"ann": ["a0"], "bob": ["b1"], "ed": ["z1"]}).drop("time")
    metrics = loaded.evaluate("item_knn", "items", protocol=hiersql.Given(test=test), top_n=3)
    cold = metrics.filter(subset="cold", metric="mrr")
    # a0 is third for ann, and z1 is last for ed.
    assert cold["value", "users"].rows() == [(pytest.approx(1 / 3 / 2), 2)]


@pytest.mark.costly
def test_sql_matches_python_in_large_catalog_with_large_segment(warehouse):
    """The scale is at its maximum, and the brand a has more trained titles than a new title raises."""
    trained_ids = [f"a{index}" for index in range(150)] + [f"b{index}" for index in range(700)] + ["c1"]
    histories = {f"u{start}": trained_ids[start :: start + 1] for start in range(12)} | {"fan": ["c1"]}
    warehouse.load(make_interactions(histories), make_items(trained_ids))
    warehouse.hierarchy("brands", attribute="brand")
    warehouse.train("home", "item_knn", "items", set={"k": 3})
    warehouse.load(
        make_interactions({"flo": ["a new"]}), make_items(["a new", "b new", "c new"]), append=True
    )
    lists = get_lists_with_parity_check(warehouse, "home", ["flo", "fan", "u11"], 1000)
    assert lists.filter(user_id="flo", source="item_knn").height == 100
    new_rows = lists.filter(pl.col("id").str.ends_with("new") & (pl.col("user_id") != "flo"))
    assert new_rows.filter(source="item_knn")["user_id", "id"].rows() == [("fan", "c new")]


def test_recommend_for_no_users_returns_no_rows(loaded):
    assert loaded.recommend("home", []).is_empty()
