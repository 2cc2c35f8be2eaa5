"""After every command of a seeded sequence, SQL and Python give the same lists, for every model."""

import random
from datetime import datetime, timedelta
from functools import cache

import duckdb
import numpy as np
import polars as pl
import pytest
from fixtures.contents import copy_warehouse
from fixtures.custom_models import CUSTOM_MODELS
from fixtures.models import INSTALLED_MODELS
from fixtures.streaming import assert_lists_equal, get_lists_with_parity_check, run_sql

import hiersql
from hiersql.datasets import load_dataset
from hiersql.datasets.source import DataSource
from hiersql.demo import streaming
from hiersql.models import get_model_class
from hiersql.ranking.constraints import RankingConstraints
from hiersql.serving.repository import load_recommender

ALL_TITLES = 1000
# Each model gets those of these parameters that it has.
PARAMS = {"beta": 0.25, "half_life": 45, "k": 20, "factors": 4, "min_users": 5, "aggregation": "mean"}
MODEL_PARAMS = {
    "blend": {"members": "rp3beta(k=20 beta=0.25)+als(factors=4)+demographic(min_users=5)", "candidates": 40},
    "selector": {"members": "user_knn(k=10)+als(factors=4)+popular"},
    "repeat": {"recommend_seen": True},
}
# These cover each kind of stored state, and get every command. Each other model gets an append and three more.
FULLY_TESTED_MODELS = ("als", "blend", "custom_dense")
RULES = [
    {"boost": "SELECT item_id, language AS user_language, 1.7 AS boost FROM items"},
    {"deny": "SELECT 'drama' AS segment_id"},
    {"set": {"cap": "genres:3"}},
    {"set": {"balance": "kind", "balance_strength": 0.6}},
]


@cache
def get_tables():
    """There are more titles than stored candidates."""
    return streaming.generate_tables(users=50, films=130, series=20, views=2_500)


@pytest.fixture(autouse=True)
def custom_models(monkeypatch):
    monkeypatch.setattr(hiersql.models, "_registered", CUSTOM_MODELS)


@pytest.fixture(scope="module")
def loaded_warehouse(tmp_path_factory):
    warehouse = hiersql.connect(tmp_path_factory.mktemp("sequences") / "w.duckdb")
    interactions, items, users = get_tables()
    warehouse.load(interactions, items, users)
    warehouse.hierarchy("shows", path="series,season", mixed=True, order="season,episode")
    warehouse.hierarchy("genres", attribute="genres")
    # These films are unavailable at training, until `relist_items`.
    film_ids = warehouse.sql("SELECT item_id FROM items WHERE series IS NULL ORDER BY item_id")["item_id"]
    replace_items(warehouse, lambda rows: rows.filter(~pl.col("item_id").is_in(film_ids[:10].to_list())))
    return warehouse


def train_copy(warehouse, directory, model_name, **params):
    copy = copy_warehouse(warehouse, directory)
    fields = get_model_class(model_name).model_fields
    params |= {name: value for name, value in PARAMS.items() if name in fields}
    copy.train("home", model_name, "shows", set=params | MODEL_PARAMS.get(model_name, {}))
    return copy


def sample_ids(warehouse, rng, table, count):
    column = f"{table[:-1]}_id"
    return rng.sample(warehouse.sql(f"SELECT {column} FROM {table} ORDER BY 1")[column].to_list(), count)


def append_views(warehouse, rng, event=None):
    """Append complete and abandoned views, long after all others, of two known users and a new one."""
    user_ids = [*sample_ids(warehouse, rng, "users", 2), f"new{rng.randrange(10**6)}"]
    start = warehouse.sql("SELECT max(time) FROM interactions").item()
    rows = [
        (user_id, item_id, rng.choice([0.2, 0.8, 1.0]), start + timedelta(days=rng.randrange(1, 90)))
        for user_id in user_ids
        for item_id in sample_ids(warehouse, rng, "items", 6)
    ]
    warehouse.load(
        pl.DataFrame(rows, ["user_id", "item_id", "portion", "time"], orient="row"), append=True, event=event
    )
    return user_ids


def append_trailers(warehouse, rng):
    return append_views(warehouse, rng, event="trailer")


def reweight_trailers(warehouse, rng):
    user_ids = append_trailers(warehouse, rng)
    warehouse.load(event_weights={"trailer": rng.choice([0, 0.3])})
    return user_ids


def change_user_columns(warehouse, rng):
    user_ids = [*sample_ids(warehouse, rng, "users", 4), "registered"]
    ages = [rng.randrange(15, 80) for _ in user_ids]
    warehouse.load(users=pl.DataFrame({"user_id": user_ids, "age": ages, "language": "cs"}), append=True)
    return user_ids


def replace_users(warehouse, rng):
    warehouse.load(users=get_tables()[2].sample(fraction=0.8, seed=rng.randrange(100)), replace=True)
    return ["registered"]


def replace_items(warehouse, edit_rows):
    warehouse.load(items=edit_rows(get_tables()[1].cast({"item_id": pl.String})), replace=True)


def relist_items(warehouse, rng):
    replace_items(warehouse, lambda rows: rows)


def delist_items(warehouse, rng):
    listed_ids = warehouse.sql("SELECT item_id FROM items WHERE in_catalog")["item_id"].to_list()
    removed_ids = warehouse.recommend("home", ["u1", "u2"], 5).filter(kind="item")["id"].to_list()
    replace_items(
        warehouse, lambda rows: rows.filter(pl.col("item_id").is_in(list({*listed_ids} - {*removed_ids})))
    )


def add_episode(warehouse, rng):
    series = warehouse.sql(
        "SELECT min(series) FROM (SELECT series FROM interactions JOIN items USING (item_id))"
    ).item()
    episode = (
        get_tables()[1].filter(series=series).head(1).with_columns(item_id=pl.lit("finale"), episode=999)
    )
    warehouse.load(items=episode, append=True)


def regroup_episodes(warehouse, rng):
    """Turn the first episodes into films."""
    warehouse.load(
        items=get_tables()[1].filter(episode=1).with_columns(series=None, season=None), append=True
    )


def redefine_hierarchy(warehouse, rng):
    warehouse.hierarchy("shows", path="series,season", mixed=False)


def add_and_drop_hierarchy(warehouse, rng):
    warehouse.hierarchy("actors", attribute="actors")
    assert_all_users_match(warehouse)
    warehouse.drop(hierarchy="actors")


def set_target_defaults(warehouse, rng):
    warehouse.target("shows", {"min_portion": 0.9, "c": 0.3})


def replace_interactions(warehouse, rng):
    warehouse.load(get_tables()[0].sample(fraction=0.7, seed=rng.randrange(100)), replace=True)


def erase_user(warehouse, rng):
    warehouse.erase(sample_ids(warehouse, rng, "users", 1))


def send_campaign(warehouse, rng):
    warehouse.campaign_send("spring", "home", users=["u1", "lead"], time=datetime(2031, 1, 1))
    return ["lead"]


def change_rules(warehouse, rng):
    warehouse.rules("home", clear=True)
    for rule in rng.sample(RULES, 2):
        warehouse.rules("home", **rule)
        assert_requests_match(warehouse, rng, sample_ids(warehouse, rng, "users", 2))
    assert_requests_match(warehouse, rng, append_views(warehouse, rng)[1:])
    warehouse.rules("home", clear=True)


def compact_file(warehouse, rng):
    warehouse.compact()


COMMANDS = [
    append_views,
    reweight_trailers,
    change_user_columns,
    replace_users,
    relist_items,
    delist_items,
    add_episode,
    regroup_episodes,
    add_and_drop_hierarchy,
    set_target_defaults,
    replace_interactions,
    erase_user,
    send_campaign,
    change_rules,
    compact_file,
]


def assert_all_users_match(warehouse):
    """Python's stored lists are not read, since `users` is given."""
    query = "SELECT lists.* FROM users, recommend('home', users.user_id, n := 110) AS lists ORDER BY 1, 2"
    actual = run_sql(warehouse, query)
    user_ids = warehouse.sql("SELECT user_id FROM users ORDER BY 1")["user_id"].to_list()
    assert_lists_equal(actual, warehouse.recommend("home", user_ids, 110))
    assert warehouse.sql("SELECT outdated_users FROM recommenders").item() == 0


def assert_requests_match(warehouse, rng, user_ids):
    lists = get_lists_with_parity_check(warehouse, "home", user_ids, rng.choice([10, 40]))
    filters = {"within": rng.choice(["comedy", "action"]), "exclude": lists["id"][:3].to_list()}
    get_lists_with_parity_check(warehouse, "home", user_ids[-1:], ALL_TITLES, **filters)


def run_commands(warehouse, rng, commands):
    for command in commands:
        user_ids = command(warehouse, rng) or sample_ids(warehouse, rng, "users", 1)
        assert_all_users_match(warehouse)
        assert_requests_match(warehouse, rng, user_ids[-2:])


@pytest.mark.costly
@pytest.mark.parametrize("model_name", [*INSTALLED_MODELS, *CUSTOM_MODELS])
def test_sql_matches_python_after_each_command(loaded_warehouse, tmp_path, model_name):
    rng = random.Random(model_name)
    warehouse = train_copy(loaded_warehouse, tmp_path, model_name)
    if model_name in FULLY_TESTED_MODELS:
        run_commands(warehouse, rng, [*rng.sample(COMMANDS, len(COMMANDS)), redefine_hierarchy])
    else:
        run_commands(warehouse, rng, [append_views, *rng.sample(COMMANDS[1:], 3)])


def test_sql_matches_python_after_append(loaded_warehouse, tmp_path):
    run_commands(train_copy(loaded_warehouse, tmp_path, "custom_dense"), random.Random(0), [append_views])


@pytest.mark.costly
@pytest.mark.parametrize(
    ("model_name", "live_model"),
    [
        ("custom_dense", "popular(window=200)"),
        ("custom_dense", "user_knn(k=5 half_life=30)"),
        ("custom_factors", "repeat"),
        ("custom_factors", "svd(factors=4 beta=0.5)"),
    ],
)
def test_tail_from_each_live_scorer_matches_python(loaded_warehouse, tmp_path, model_name, live_model):
    warehouse = train_copy(loaded_warehouse, tmp_path, model_name, live_model=live_model, recommend_seen=True)
    user_ids = append_views(warehouse, random.Random(0))
    lists = get_lists_with_parity_check(warehouse, "home", [*user_ids, "u1", "nobody"], ALL_TITLES)
    assert {model_name, live_model.partition("(")[0]} <= set(lists["source"])


@pytest.mark.costly
@pytest.mark.parametrize(
    ("model_name", "params", "visitor_source", "similarity_source", "explanation_source"),
    [
        *(
            (name, {}, name, name, name)
            for name in ("item_knn", "rp3beta", "ease", "user_knn", "svd", "custom_weights")
        ),
        *(
            (name, {}, "item_knn", name, name)
            for name in ("als", "funk_svd", "word2vec", "next_item", "custom_factors")
        ),
        *((name, {}, "item_knn", "item_knn", "item_knn") for name in ("demographic", "custom_dense")),
        ("popular", {}, "popular", "item_knn", None),
        ("repeat", {}, "repeat", "item_knn", "repeat"),
        ("blend", {}, "rp3beta", "rp3beta", "rp3beta"),
        ("selector", {}, "user_knn", "user_knn", "user_knn"),
        ("popular", {"live_model": "rp3beta(k=9 beta=0.5)"}, "rp3beta", "rp3beta", None),
        ("item_knn", {"live_model": "custom_weights"}, "custom_weights", "item_knn", "item_knn"),
        ("demographic", {"live_model": "popular(window=200)"}, "popular", "item_knn", None),
    ],
)
def test_every_macro_is_served_and_names_its_model(
    loaded_warehouse, tmp_path, model_name, params, visitor_source, similarity_source, explanation_source
):
    warehouse = train_copy(loaded_warehouse, tmp_path, model_name, **params)
    warehouse.train("genres", "popular", "genres", set={"recommend_seen": True})
    warehouse.train("items", model_name, set=MODEL_PARAMS.get(model_name, {}) | params)
    film_ids = warehouse.sql(
        "SELECT item_id FROM interactions JOIN items USING (item_id) WHERE series IS NULL AND in_catalog "
        "GROUP BY ALL ORDER BY count(*) DESC, item_id LIMIT 3"
    )["item_id"].to_list()
    times = [datetime(2026, month, 1) for month in (1, 5, 9)]
    warehouse.load(
        pl.DataFrame({"user_id": "visitor", "item_id": film_ids, "portion": 1.0, "time": times}), append=True
    )

    actual = run_sql(warehouse, "FROM recommend_for('home', ?, n := 1000)", film_ids)
    expected = recommend_for_visitor(warehouse, "visitor")
    assert actual["id"].to_list() == expected["id"].to_list()
    assert actual["score"].to_list() == pytest.approx(expected["score"].to_list(), rel=1e-4)
    assert (
        actual["source"][0]
        == run_sql(warehouse, "SELECT live_model FROM recommenders WHERE recommender = 'home'").item()
        == visitor_source
    )

    for query in ("similar_to('home', ?)", "similar_to('home', ?, target := 'genres')"):
        sources = {
            source
            for film_id in film_ids
            for source in run_sql(warehouse, f"FROM {query}", film_id)["source"]
        }
        assert sources == {similarity_source}
    query = "SELECT DISTINCT b.source FROM recommend_for('home', ?) AS r, "
    query += "because('home', 'visitor', r.id, kind := r.kind) AS b WHERE b.source <> 'new'"
    assert run_sql(warehouse, query, film_ids)["source"].to_list() == (
        [explanation_source] if explanation_source else []
    )
    assert len(run_sql(warehouse, "FROM home_page('genres', 'home', 'visitor', rows := 2, n := 3)")) == 6
    assert (
        run_sql(
            warehouse, "SELECT id, source FROM next_items('genres', 'visitor', 'comedy', n := 200)"
        ).rows()
        == warehouse.recommend("items", ["visitor"], 200, within="comedy")["id", "source"].rows()
    )
    assert b"<edge " in warehouse.export("home", "graph", tmp_path / "graph.gexf").read_bytes()


def recommend_for_visitor(warehouse, user_id):
    """Return the list of `Recommender.for_visitors` for the history of `user_id`, with ids."""
    user_keys = warehouse.sql("SELECT user_key FROM _hiersql.user_keys WHERE user_id = $id", id=user_id)[
        "user_key"
    ]
    with warehouse.store.read() as db:
        visitors = load_recommender(db, "home").for_visitors()
    data = load_dataset(
        DataSource(warehouse.store),
        "shows",
        visitors.trained.model,
        user_keys=np.array(user_keys),
        title_keys=visitors.title_keys,
    )
    rows = visitors.recommend(data, RankingConstraints().restrict_to(data.is_available), ALL_TITLES)
    with duckdb.connect(warehouse.path, read_only=True) as client:
        return rows.join(client.sql("FROM _hiersql.titles").pl(), on="title_key", maintain_order="left")
