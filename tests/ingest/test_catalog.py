"""Only items of the catalog are recommended, and only current users are served."""

import logging
from datetime import datetime

import polars as pl
import pytest
from fixtures.streaming import (
    USERS,
    get_lists_with_parity_check,
    get_streaming_tables,
    get_titles,
    make_streaming_warehouse,
    run_sql,
)

import hiersql
from hiersql import HiersqlError
from hiersql.datasets.loader import apply_target_defaults, get_target_state, load_dataset
from hiersql.datasets.source import DataSource
from hiersql.models.ensembles.features.extractors import ExtractorFactory
from hiersql.recommender import Recommender

MODEL_CONFIGS = {
    "popular": {},
    "user_knn": {},
    "svd": {"factors": 4},
    "demographic": {"min_users": 5},
    "blend": {"members": "item_knn+popular", "periods": 1},
}


def delist_top_titles(warehouse):
    """Remove the top film and the top series of u1's list from the catalog, and return the two titles."""
    top_titles = get_titles(warehouse.recommend("shows", user="u1", top_n=50))
    film, series = (next(title for title in top_titles if title[0] == kind) for kind in ("item", "segment"))
    items = get_streaming_tables()[1]
    is_removed = (pl.col("item_id").cast(pl.String) == film[1]) | pl.col("series").eq_missing(series[1])
    warehouse.load(items=items.filter(~is_removed), replace=True)
    return {film, series}


def make_warehouse(directory, events, items, **options):
    warehouse = hiersql.connect(directory / "shop.duckdb")
    interactions = pl.DataFrame(events, ["user", "item", "day"], orient="row")
    warehouse.load(
        interactions.select("user", "item", time=pl.datetime(2024, 1, "day")),
        items if items is None or isinstance(items, pl.DataFrame) else pl.DataFrame({"item": list(items)}),
        **options,
    )
    return warehouse


def get_ids(frame):
    return frame["id"].to_list()


@pytest.mark.costly
@pytest.mark.parametrize("model", MODEL_CONFIGS)
def test_delisting_removes_titles_from_lists_without_training_and_keeps_order(tmp_path, model):
    warehouse = make_streaming_warehouse(tmp_path)
    warehouse.train("home", model, "shows", set=MODEL_CONFIGS[model])
    before = warehouse.recommend("home", USERS, top_n=12)
    delisted = delist_top_titles(warehouse)
    after = get_lists_with_parity_check(warehouse, "home")
    assert delisted & set(get_titles(before))
    for user in USERS:
        expected = [title for title in get_titles(before.filter(user_id=user)) if title not in delisted]
        assert get_titles(after.filter(user_id=user)) == expected[:10]


@pytest.mark.costly
def test_delisting_removes_titles_from_every_macro_view_and_mailing(tmp_path):
    warehouse = make_streaming_warehouse(tmp_path)
    warehouse.train("genres", "item_knn", "genres", set={"recommend_seen": True})
    warehouse.train("items", "item_knn")
    stored = warehouse.recommend("shows", top_n=100)
    warehouse.campaign_send("before", "shows", time=datetime(2030, 1, 1))
    delisted = delist_top_titles(warehouse)
    series = next(title_id for kind, title_id in delisted if kind == "segment")
    episodes = get_streaming_tables()[1].filter(series=series)["item_id"].cast(pl.String)
    delisted |= {("item", episode) for episode in episodes}
    unavailable_titles = run_sql(
        warehouse,
        """SELECT 'item', item_id FROM items WHERE NOT in_catalog
        UNION SELECT 'segment', segment_id FROM segments WHERE top AND NOT in_catalog""",
    )
    assert set(unavailable_titles.rows()) <= delisted and ("segment", series) in unavailable_titles.rows()
    for query in (
        "FROM recommend_for('shows', ['1'], n := 500)",
        "FROM recommend('items', 'u1', n := 5000)",
        "FROM home_page('genres', 'shows', 'u1', rows := 5, n := 50)",
        "SELECT neighbor_kind AS kind, neighbor_id AS id FROM neighbors",
        "FROM recommendations",
        "SELECT s.* FROM (SELECT DISTINCT kind, id FROM neighbors WHERE recommender = 'shows') AS seeds, "
        "similar_to('shows', seeds.id, kind := seeds.kind) AS s",
        "FROM similar_to('genres', 'drama', n := 5000, target := 'items')",
    ):
        result = run_sql(warehouse, query)
        assert result.height and not delisted & set(get_titles(result)), query
    assert run_sql(warehouse, "FROM next_items('shows', 'u1', ?, kind := 'segment')", series).is_empty()
    for name in ("before", "after"):
        mailing = warehouse.campaign_send(name, "shows", time=datetime(2030, 1, 1))
        assert mailing.height and not delisted & set(get_titles(mailing))
    expected = [title for title in get_titles(stored.filter(user_id="u1")) if title not in delisted]
    remaining = run_sql(warehouse, "FROM recommendations WHERE user_id = 'u1' ORDER BY rank")
    assert get_titles(remaining) == expected
    assert remaining["rank"].to_list() == list(range(1, len(expected) + 1))


@pytest.mark.costly
def test_delisted_items_remain_history_after_redefinition_and_training(tmp_path):
    warehouse = make_streaming_warehouse(tmp_path)
    queries = (
        "FROM ratings('shows', aggregation := 'mean')",
        "FROM ratings('genres')",
        "FROM hierarchy_closure",
    )
    expected = [run_sql(warehouse, f"{query} ORDER BY ALL").rows() for query in queries]
    labels = run_sql(
        warehouse, "SELECT item_id, label FROM items SEMI JOIN interactions USING (item_id) ORDER BY ALL"
    )
    before = warehouse.recommend("shows", USERS)
    delisted = delist_top_titles(warehouse)
    warehouse.load(
        items=run_sql(warehouse, "SELECT * EXCLUDE (in_catalog) FROM items WHERE in_catalog"), replace=True
    )
    warehouse.hierarchy("shows", path="series,season", mixed=True, order="season,episode")
    warehouse.train("shows", "item_knn", "shows", set={"k": 8})
    assert [run_sql(warehouse, f"{query} ORDER BY ALL").rows() for query in queries] == expected
    assert set(labels.rows()) <= set(run_sql(warehouse, "SELECT item_id, label FROM items").rows())
    assert not delisted & set(get_titles(get_lists_with_parity_check(warehouse, "shows", n=500)))
    warehouse.load(items=get_streaming_tables()[1], append=True)
    assert get_titles(get_lists_with_parity_check(warehouse, "shows")) == get_titles(before)


@pytest.mark.costly
def test_segment_is_not_recommended_through_delisted_item(tmp_path):
    items = pl.DataFrame(
        {"item": ["a1", "a2", "b1"], "series": ["A", "A", "B"], "stock": [0, 5, 5], "genre": ["x", "y", "y"]}
    )
    warehouse = make_warehouse(tmp_path, [("u", "a1", 1), ("u", "b1", 1)], items)
    warehouse.hierarchy("series", path="series")
    warehouse.hierarchy("genres", attribute="genre")
    warehouse.train("home", "popular", "series")
    assert get_ids(get_lists_with_parity_check(warehouse, "home", ["new"], within="y")) == ["A", "B"]
    warehouse.load(items=items.filter(pl.col("item") != "a2"), replace=True)
    assert get_ids(get_lists_with_parity_check(warehouse, "home", ["new"])) == ["A", "B"]
    assert get_ids(get_lists_with_parity_check(warehouse, "home", ["new"], within="y")) == ["B"]
    warehouse.rules("home", deny="SELECT item_id FROM items WHERE stock = 0")
    assert get_ids(get_lists_with_parity_check(warehouse, "home", ["new"])) == ["B"]


# By popularity, x > a > b. The test user t has c before day 5, and x and a after it.
EVENTS = [(user, "x", 1) for user in "pqr"] + [("p", "a", 1), ("q", "a", 1), ("p", "b", 1)]
EVENTS += [("t", "c", 1), ("t", "x", 9), ("t", "a", 9)]


@pytest.mark.parametrize(
    ("protocol", "expected_recall", "expected_coverage"),
    [
        ({"protocol": "time", "cutoff": "2024-01-05"}, 1, 1 / 3),
        ({"test": pl.DataFrame({"user": "r", "item": ["a", "never"]})}, 1, 1 / 3),
        # With a held out, the list is [a]; with c held out, it is [b]; x is no test case.
        ({"test_users": ["t"]}, 1 / 2, 2 / 3),
    ],
)
def test_evaluate_excludes_unlisted_items_from_lists_and_ground_truth(
    tmp_path, protocol, expected_recall, expected_coverage
):
    warehouse = make_warehouse(tmp_path, EVENTS, "abc")
    metrics = dict(
        warehouse.evaluate("popular", top_n=1, **protocol).filter(subset="all")["metric", "value"].rows()
    )
    assert (metrics["recall"], metrics["coverage"]) == pytest.approx((expected_recall, expected_coverage))
    assert get_ids(run_sql(warehouse, "FROM test_set('items', '2024-01-05')")) == ["a"]


def test_holdout_has_no_relevant_unlisted_items(tmp_path):
    events = [(f"u{index}", item, 1) for index in range(40) for item in "ax"]
    metrics = make_warehouse(tmp_path, events, "a").evaluate(
        "popular", protocol="holdout", share=0.5, top_n=1
    )
    assert metrics.filter(subset="all", metric="recall")["value"].item() == 1


def test_unlisted_items_offer_recommends_unlisted_but_not_delisted_items(tmp_path, cli):
    warehouse = make_warehouse(tmp_path, EVENTS, "abc")
    warehouse.train("home", "popular")
    assert get_ids(get_lists_with_parity_check(warehouse, "home", ["new"])) == ["a", "b", "c"]
    cli("load", warehouse.path, "--unlisted-items", "offer")
    warehouse.load(items=pl.DataFrame({"item": ["b", "c"]}), replace=True)
    assert get_ids(get_lists_with_parity_check(warehouse, "home", ["new"])) == ["x", "b", "c"]
    assert dict(run_sql(warehouse, "SELECT item_id, in_catalog FROM items").rows()) == {
        "a": False, "b": True, "c": True, "x": True
    }  # fmt: skip


def test_load_with_mostly_unlisted_items_raises(tmp_path):
    with pytest.raises(HiersqlError, match=r"78% of the interactions.*'x'.*unlisted_items='offer'"):
        make_warehouse(tmp_path, EVENTS, "bc")
    assert not (tmp_path / "shop.duckdb").exists()
    warehouse = make_warehouse(tmp_path, EVENTS, None)
    with pytest.raises(HiersqlError, match="unlisted_items="):
        warehouse.load(items=pl.DataFrame({"item": ["b", "c"]}))
    warehouse.load(items=pl.DataFrame({"item": ["b", "c"]}), unlisted_items="exclude")
    assert warehouse.load(pl.DataFrame({"user": ["z"], "item": ["x"]}), append=True)["loaded"].item() == 1


def test_append_raises_only_if_most_of_all_interactions_are_unlisted(tmp_path, caplog):
    warehouse = make_warehouse(tmp_path, EVENTS, "abcx")
    with caplog.at_level(logging.WARNING):
        warehouse.load(pl.DataFrame({"user": ["z"], "item": ["new"]}), append=True)
    assert "'new'" in caplog.text and "unlisted_items='offer'" in caplog.text
    with pytest.raises(HiersqlError, match="unlisted_items="):
        warehouse.load(pl.DataFrame({"user": list("abcdefghij"), "item": "new"}), append=True)


@pytest.mark.costly
def test_delisted_users_get_no_batch_lists_or_messages(tmp_path):
    users = pl.DataFrame({"user": ["p", "q", "subscriber"], "age": [20, 30, 40]})
    warehouse = make_warehouse(tmp_path, EVENTS, None, users=users)
    warehouse.train("home", "svd", set={"factors": 2, "recommend_seen": True})
    warehouse.recommend("home")
    warehouse.load(users=users.filter(user="p"), replace=True)
    warehouse.load(run_sql(warehouse, "FROM interactions WHERE user_id <> 'r'"), replace=True)
    assert set(run_sql(warehouse, "FROM recommendations")["user_id"]) == {"p", "t"}
    assert set(warehouse.recommend("home")["user_id"]) == {"p", "t"}
    assert set(warehouse.campaign_send("spring", "home")["user_id"]) == {"p", "t"}
    assert set(get_lists_with_parity_check(warehouse, "home", ["r"])["source"]) == {"popular"}
    warehouse.load(users=users.filter(user="q"), append=True)
    assert set(warehouse.recommend("home")["user_id"]) == {"p", "q", "t"}


def test_recommend_after_concurrent_delisting_stores_nothing(tmp_path, monkeypatch):
    warehouse = make_streaming_warehouse(tmp_path)
    original_recommend = Recommender.recommend

    def recommend_during_load(*arguments):
        warehouse.load(items=get_streaming_tables()[1].head(-5), replace=True)
        return original_recommend(*arguments)

    monkeypatch.setattr(Recommender, "recommend", recommend_during_load)
    with pytest.raises(HiersqlError, match="Run it again"):
        warehouse.recommend("shows")
    assert run_sql(warehouse, "FROM recommendations").is_empty()


@pytest.mark.parametrize("target", ["items", "series"])
@pytest.mark.costly
def test_zero_weight_seen_event_excludes_title_from_lists_and_evaluation(tmp_path, target):
    items = pl.DataFrame({"item": list("abcx"), "series": list("abcx")})
    warehouse = make_warehouse(tmp_path, EVENTS, items)
    warehouse.hierarchy("series", path="series")
    warehouse.train("home", "popular", target)
    dislike = pl.DataFrame({"user": ["r"], "item": ["a"], "time": [datetime(2024, 1, 2)]})
    warehouse.load({"dislike": dislike}, append=True, event_weights={"dislike": 0})
    assert get_ids(get_lists_with_parity_check(warehouse, "home", ["r"])) == ["b", "c"]
    assert get_ids(run_sql(warehouse, "FROM ratings(?) WHERE user_id = 'r'", target)) == ["x"]
    test = pl.DataFrame({"user": "r", "item": ["a", "b"]})
    metrics = warehouse.evaluate("popular", target, top_n=1, test=test)
    assert metrics.filter(subset="all", metric="recall")["value"].item() == 1
    warehouse.load(event_seen={"dislike": False})
    assert get_ids(get_lists_with_parity_check(warehouse, "home", ["r"])) == ["a", "b", "c"]


@pytest.mark.costly
def test_staleness_depends_only_on_model_inputs(tmp_path):
    warehouse = make_streaming_warehouse(tmp_path)
    _, items, users = get_streaming_tables()
    warehouse.train("groups", "demographic", "shows")
    warehouse.evaluate(["popular", "demographic"], "shows")

    def get_stale_models():
        stale = run_sql(
            warehouse,
            "SELECT model FROM recommenders WHERE stale UNION ALL SELECT model FROM runs WHERE stale",
        )
        return sorted(stale["model"])

    warehouse.load(items=items.with_columns(stock=7), replace=True)
    assert get_stale_models() == []
    assert set(warehouse.evaluate("popular", "shows")["run_id"]) == {1}
    warehouse.load(users=users.with_columns(age=pl.col("age") + 1), append=True)
    assert get_stale_models() == ["demographic", "demographic"]
    warehouse.load(items=pl.DataFrame({"item_id": ["new film"]}), append=True)
    assert get_stale_models() == ["demographic", "demographic", "item_knn", "popular"]


def test_blend_generates_candidates_among_available_titles_only(tmp_path):
    warehouse = make_streaming_warehouse(tmp_path)
    warehouse.load(items=get_streaming_tables()[1].gather_every(3), replace=True)
    with warehouse.store.read() as db:
        model = apply_target_defaults(
            hiersql.Blend(members="item_knn+popular"), get_target_state(db, "items")
        )
    data = load_dataset(DataSource(warehouse.store), "items", model).drop_empty_rows()
    members = model.train_members(model.get_member_configs(), data, 0)
    title_indices = (
        model._fit_candidate_generator(members, data, 20, ExtractorFactory(data, None, True, 1000, 0))
        .generate_candidates(data)
        .title_indices
    )
    catalog_keys = run_sql(warehouse, "SELECT item_key FROM _hiersql.item_keys WHERE listed")["item_key"]
    assert (title_indices >= 0).all() and set(data.title_keys[title_indices].ravel()) <= set(catalog_keys)


def test_item_column_named_run_id_survives_publish_and_drop(tmp_path):
    warehouse = make_warehouse(tmp_path, EVENTS, pl.DataFrame({"item": list("abcx"), "run_id": 1}))
    warehouse.train("home", "popular")
    warehouse.evaluate("popular")
    warehouse.drop(run=1)
    copy = hiersql.connect(warehouse.publish(tmp_path / "live.duckdb"))
    assert run_sql(copy, "SELECT count(run_id) FROM items").item() == 4
