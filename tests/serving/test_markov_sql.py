"""`markov` in a plain DuckDB client. test_sql_parity.py covers `recommend` with rules, as for every model."""

import math

import numpy as np
import polars as pl
import pytest
from fixtures.contents import copy_warehouse
from fixtures.streaming import (
    append_interactions,
    assert_lists_equal,
    get_lists_with_parity_check,
    get_streaming_tables,
    make_streaming_warehouse,
    run_sql,
)

import hiersql
from hiersql.datasets import load_dataset
from hiersql.datasets.source import DataSource
from hiersql.demo import streaming
from hiersql.ranking.constraints import RankingConstraints
from hiersql.serving.repository import load_recommender

ALL_TITLES = 1000
# Films, oldest first, in an order that is not that of their ids.
FILMS = ["9", "2", "30", "2", "14"]


@pytest.fixture(scope="module")
def warehouse(tmp_path_factory):
    """The recommender `home`, and the user `visitor`, who saw FILMS after its training."""
    warehouse = make_streaming_warehouse(tmp_path_factory.mktemp("markov"))
    warehouse.train("home", "markov", "shows", set={"k": 20})
    append_interactions(warehouse, "visitor", FILMS, time=[f"2025-01-0{day}" for day in range(1, 6)])
    return warehouse


def load_home(warehouse):
    with warehouse.store.read() as db:
        return load_recommender(db, "home")


def get_title_index(warehouse, recommender, item_id):
    title_key = run_sql(
        warehouse, "SELECT item_key FROM _hiersql.item_keys WHERE item_id = ?", item_id
    ).item()
    return recommender.title_keys.tolist().index(title_key)


def test_recommend_for_follows_order_of_list(warehouse):
    query = "FROM recommend_for('home', ?, n := ?)"
    actual = run_sql(warehouse, query, FILMS, ALL_TITLES)
    assert_lists_equal(actual, warehouse.recommend("home", ["visitor"], ALL_TITLES).drop("user_id"))
    assert run_sql(warehouse, query, FILMS[::-1], ALL_TITLES)["id"].to_list() != actual["id"].to_list()

    visitors = load_home(warehouse).for_visitors()
    user_keys = run_sql(warehouse, "SELECT user_key FROM _hiersql.user_keys WHERE user_id = 'visitor'")[
        "user_key"
    ]
    data = load_dataset(
        DataSource(warehouse.store),
        "shows",
        visitors.trained.model,
        user_keys=user_keys.to_numpy(),
        title_keys=visitors.title_keys,
    )
    scores = visitors.recommend(data, RankingConstraints(), 10)["score"]
    assert scores.to_list() == pytest.approx(actual["score"][:10].to_list(), rel=1e-6)


def test_because_names_segments_and_sums_to_logit(warehouse):
    best = run_sql(warehouse, "FROM recommend('home', 'visitor', n := 30) WHERE kind = 'item'").row(
        0, named=True
    )
    rows = run_sql(warehouse, "FROM because('home', 'visitor', ?, kind := 'item')", best["id"])
    recommender = load_home(warehouse)
    prior = recommender.trained.scorer.priors[get_title_index(warehouse, recommender, best["id"])]
    assert rows["contribution"].sum() + prior == pytest.approx(math.log(best["score"]), abs=1e-5)
    genres = run_sql(
        warehouse,
        "SELECT segment_id FROM hierarchy_closure WHERE hierarchy = 'genres' AND list_contains(?, item_id)",
        FILMS,
    )
    segments, films = rows.filter(kind="segment"), rows.filter(kind="item")
    assert segments.height and set(segments["id"]) <= set(genres["segment_id"])
    assert segments["rating"].is_null().all()
    assert films.height and set(films["id"]) <= set(FILMS)


def test_similar_to_matches_title_similarities(warehouse):
    recommender = load_home(warehouse)
    index, title_count = get_title_index(warehouse, recommender, "9"), len(recommender.title_keys)
    similarities = recommender.trained.scorer.compute_title_similarities(np.arange(title_count), 10)
    scores = similarities.to_dense(index, index + 1)[0]
    scores[index] = 0
    # A title without ratings gets its score from `Recommender`, as under every model.
    expected = np.sort(scores[(scores > 0) & ~recommender.is_new])[::-1]
    actual = run_sql(
        warehouse,
        "SELECT score FROM similar_to('home', '9', n := 1000, kind := 'item') "
        "SEMI JOIN ratings('shows') USING (kind, id) ORDER BY rank",
    )
    assert len(expected) > 10 and actual["score"].to_list() == pytest.approx(expected.tolist(), rel=1e-6)


@pytest.mark.costly
def test_recommend_with_recent_items_matches_appended_history(warehouse, tmp_path):
    actual = run_sql(warehouse, "FROM recommend('home', 'visitor', n := 50, recent := ['5', '9'])")
    appended = copy_warehouse(warehouse, tmp_path)
    append_interactions(appended, "visitor", ["5", "9"], time=["2025-01-06", "2025-01-07"])
    assert_lists_equal(actual, appended.recommend("home", ["visitor"], 50))


@pytest.mark.costly
def test_recommend_with_added_title_matches_python(warehouse, tmp_path):
    warehouse = copy_warehouse(warehouse, tmp_path)
    premiere = get_streaming_tables()[1].head(1).with_columns(item_id=pl.lit("premiere"))
    warehouse.load(items=premiere, append=True)
    append_interactions(warehouse, "u1", ["premiere"], time="2025-01-06")
    append_interactions(warehouse, "newcomer", ["premiere"], time="2025-01-06")
    lists = get_lists_with_parity_check(warehouse, "home", ["visitor", "u1", "newcomer"], ALL_TITLES)
    assert lists.filter(id="premiere")["user_id"].to_list() == ["visitor"]


@pytest.mark.costly
@pytest.mark.parametrize(
    "params",
    [{"hierarchy": False}, {"recommend_seen": True, "decay": 0.1}, {"decay": 1, "aggregation": "log"}],
    ids=str,
)
@pytest.mark.parametrize("target", ["items", "genres"])
def test_recommend_long_history_with_baskets_matches_python(warehouse, tmp_path, params, target):
    warehouse = copy_warehouse(warehouse, tmp_path)
    item_ids = get_streaming_tables()[1]["item_id"].cast(pl.String).to_list()[10:260]
    assert len(item_ids) == 250
    append_interactions(
        warehouse, "crawler", item_ids, time=[f"2025-01-0{index % 3 + 1}" for index in range(250)]
    )
    warehouse.train("home", "markov", target, set=params)
    lists = get_lists_with_parity_check(warehouse, "home", ["crawler", "u1", "visitor", "nobody"], 100)
    assert set(lists.filter(user_id="visitor")["source"]) == {"markov"}


@pytest.mark.costly
def test_recommend_without_times_matches_python(tmp_path):
    interactions, items, _ = get_streaming_tables()
    warehouse = hiersql.connect(tmp_path / "untimed.duckdb")
    warehouse.load(interactions.drop("time"), items)
    warehouse.hierarchy("genres", attribute="genres")
    warehouse.train("home", "markov")
    assert set(get_lists_with_parity_check(warehouse, "home", ["u1", "u7"], 50)["source"]) == {"markov"}
    query = "FROM recommend_for('home', ?)"
    assert_lists_equal(run_sql(warehouse, query, FILMS), run_sql(warehouse, query, FILMS[::-1]))


@pytest.mark.costly
def test_live_model_serves_visitors_and_drop_removes_its_rows(warehouse, tmp_path):
    warehouse = copy_warehouse(warehouse, tmp_path)
    warehouse.train("home", "markov", "shows", set={"k": 20})
    warehouse.train("groups", "demographic", "shows", set={"live_model": "markov(k=20)"})
    query = "FROM recommend_for(?, ?, n := 50)"
    assert_lists_equal(run_sql(warehouse, query, "groups", FILMS), run_sql(warehouse, query, "home", FILMS))
    for name in ("home", "groups"):
        warehouse.drop(recommender=name)
    for table in ("markov_edges", "markov_memberships"):
        assert run_sql(warehouse, f"FROM _hiersql.{table}").is_empty()


@pytest.mark.costly
@pytest.mark.parametrize("protocol", ["loo", "time", "replay", "last", "holdout"])
def test_evaluate_exceeds_popular_under_every_protocol(tmp_path, protocol):
    warehouse = hiersql.connect(tmp_path / "generated.duckdb")
    warehouse.load(*streaming.generate_tables(users=600, films=150, series=40, views=25_000))
    warehouse.hierarchy("shows", path="series,season", mixed=True)
    warehouse.hierarchy("genres", attribute="genres")
    metrics = warehouse.evaluate("popular,markov", "shows", protocol=protocol).filter(
        subset="all", metric="recall"
    )
    assert metrics.filter(model="markov")["value"].item() > metrics.filter(model="popular")["value"].item()
