"""Writes fixture.tar.xz from generated data: a warehouse of format 1, its published copy, and expected.json.

Run it from `tests/`, with commit f6b9029 installed on Python 3.13:

    python -m data.format_1.write_fixture

The archive is a record of that release. Declare an intended change of a result in `expected_changes.py`.
"""

import json
import tarfile
import tempfile
from datetime import datetime, timedelta
from pathlib import Path

import duckdb
import numpy as np
import polars as pl
from data.format_1.custom_models import CUSTOM_MODELS
from data.format_1.results import run_python, run_sql

import hiersql

DIRECTORY = Path(__file__).parent
START, WEEK_COUNT, USER_COUNT, ITEM_COUNT, GENRE_SIZE = datetime(2024, 1, 1), 8, 210, 160, 20
USER_IDS = [f"viewer-{index:03}" for index in range(USER_COUNT)]
ITEM_IDS = [f"{index:03}" for index in range(ITEM_COUNT)]
# The user whom the tests erase. Random text is not compressed, so a search of the file's bytes finds it.
USER_IDS[7] = "Qz7#kW@9vX"
REQUEST_USER_IDS = [*USER_IDS[:3], "unknown-user"]

ENSEMBLE = {"recommend_seen": True, "period": 7, "ndcg_at": 10}
MEMBERS = "repeat+popular(window=7)+item_knn(k=10)"
# By recommender: the model, the target and the parameters.
RECOMMENDERS = {
    "popular": ("popular", "shows", {"window": 21}),
    "demographic": ("demographic", "shows", {"min_users": 10, "bands": 3}),
    "repeat": ("repeat", "items", {"half_life": 14}),
    "user_knn": ("user_knn", "shows", {"k": 10, "shrink": 2, "half_life": 30}),
    "item_knn": ("item_knn", "shows", {"k": 10, "beta": 0.25}),
    "rp3beta": ("rp3beta", "items", {"k": 10, "half_life": 30}),
    "ease": ("ease", "shows", {"k": 10}),
    "svd": ("svd", "shows", {"factors": 4}),
    "funk_svd": ("funk_svd", "shows", {"factors": 4}),
    "als": ("als", "shows", {"factors": 4, "alpha": 5}),
    "word2vec": ("word2vec", "shows", {"factors": 4, "recent": 5}),
    "next_item": ("next_item", "shows", {"factors": 4, "hidden": 8}),
    "selector": ("selector", "items", ENSEMBLE | {"members": f"{MEMBERS}+user_knn(k=5)", "user_factors": 4}),
    "selector_fallback": ("selector", "shows", {"members": "custom_dense+als(factors=4)", "period": 1000}),
    "blend": (
        "blend",
        "items",
        ENSEMBLE | {"members": f"{MEMBERS}+svd(factors=4)", "candidates": 40, "lightgbm": "n_estimators=40"},
    ),
    "blend_fallback": ("blend", "shows", {"members": "user_knn(k=5)+popular", "period": 1000}),
    "custom_weights": ("custom_weights", "shows", {}),
    "custom_factors": ("custom_factors", "shows", {}),
    "custom_dense": ("custom_dense", "shows", {}),
    "rules": ("item_knn", "shows", {"k": 20}),
    "cap": ("svd", "shows", {"factors": 4, "cap": "genres:2"}),
    "balance": ("item_knn", "shows", {"k": 20}),
    "genres": ("item_knn", "genres", {"recommend_seen": True}),
}


def generate_interactions():
    """A third of the users repeat their own items, a third follow the week's hits, a third keep to one genre."""
    random, rows = np.random.default_rng(0), []
    hits = random.permutation(ITEM_COUNT)
    for user_index, user_id in enumerate(USER_IDS):
        favorites = random.choice(ITEM_COUNT, 5, replace=False)
        genre = random.integers(ITEM_COUNT // GENRE_SIZE) * GENRE_SIZE + np.arange(GENRE_SIZE)
        for week in range(WEEK_COUNT):
            choices = (favorites, hits[4 * week : 4 * week + 6], genre)[user_index % 3]
            for item_index in random.choice(choices, 2, replace=False):
                time = START + timedelta(weeks=week, minutes=int(random.integers(9600)))
                event = "view" if random.random() < 0.1 else "play"
                rows.append((user_id, ITEM_IDS[item_index], random.integers(45, 101) / 100, str(time), event))
    return pl.DataFrame(rows, ["user", "item", "portion", "time", "event"], orient="row").sort("time", "user")


def load_data(warehouse):
    items = pl.DataFrame(
        {
            "item": item_id,
            "title": f"Title {item_id}",
            "genre": f"G{index // GENRE_SIZE}",
            "series": f"S{index // 10}" if index % 10 > 6 else None,
            "episode": index % 10,
        }
        for index, item_id in enumerate(ITEM_IDS)
    )
    users = pl.DataFrame(
        {"user": user_id, "age": 20 + index % 47, "plan": "ABC"[index % 3]}
        for index, user_id in enumerate(USER_IDS)
    )
    interactions = generate_interactions()
    assert set(interactions["item"]) == set(ITEM_IDS)
    invalid_rows = interactions.head(2).with_columns(user=pl.Series(USER_IDS[7:9]), time=pl.lit("soon"))
    first_load = pl.concat([interactions.head(-200), invalid_rows])
    warehouse.load(first_load, items, users, skip_bad_rows=True, event_weights={"view": 0.5})
    warehouse.load(interactions.tail(200), append=True)
    warehouse.hierarchy("shows", path="series", mixed=True, order="episode")
    warehouse.hierarchy("genres", attribute="genre")


def add_runs(warehouse):
    warehouse.evaluate(["popular", "item_knn"], "shows", test_users=USER_IDS[:12])
    warehouse.evaluate(
        "popular", test=pl.DataFrame({"user": [USER_IDS[7], "stranger"], "item": ITEM_IDS[:2]})
    )
    warehouse.evaluate("selector", set=ENSEMBLE | {"members": MEMBERS, "user_factors": 4}, protocol="time")
    warehouse.tune("tuned", "shows", model="item_knn", set={"k": [5, 10]}, trials=3)


def add_recommenders(warehouse):
    for name, (model, target, parameters) in RECOMMENDERS.items():
        warehouse.train(name, model, target, set=parameters)
    warehouse.sql("CREATE TABLE sold_out AS SELECT item_id FROM items WHERE episode < 3", write=True)
    warehouse.rules(
        "rules",
        allow="SELECT item_id, plan AS user_plan FROM items, (SELECT DISTINCT plan FROM users) "
        "WHERE plan <> 'C' OR genre <= 'G5'",
        deny=["FROM sold_out", "SELECT 'viewer-001' AS user_id, 'G2' AS segment_id"],
        boost="SELECT 'G1' AS segment_id, 1.5 AS boost",
    )
    warehouse.rules("balance", set={"balance": "kind", "balance_share": 0.5})
    for name in ("item_knn", "als"):
        warehouse.recommend(name, top_n=3)


def add_campaign(warehouse):
    send_time = START + timedelta(weeks=WEEK_COUNT)
    sends = warehouse.campaign_send(
        "spring", ["item_knn", "popular"], users=USER_IDS[:40], top_n=2, time=send_time
    )
    clicks = sends.filter(rank=1).head(15).select("user_id", item="id", time=send_time + timedelta(days=1))
    warehouse.campaign_load(responses=clicks, campaign="spring")


def iter_sql_requests(warehouse):
    for name, served, model in warehouse.sql(
        "SELECT recommender, served, model FROM recommenders ORDER BY 1"
    ).rows():
        yield (
            f"{name}/recommend",
            " UNION ALL ".join(f"FROM recommend('{name}', '{user_id}')" for user_id in REQUEST_USER_IDS),
        )
        yield f"{name}/recommend_for", f"FROM recommend_for('{name}', ['001', '018', '042'])"
        if name != "genres":
            yield (
                f"{name}/within",
                f"FROM recommend('{name}', 'viewer-002', within := 'G1', exclude := ['023'])",
            )
        if served != "stored lists":
            top = warehouse.sql(f"FROM recommend('{name}', 'viewer-002', n := 1)").row(0, named=True)
            yield (
                f"{name}/because",
                f"FROM because('{name}', 'viewer-002', '{top['id']}', kind := '{top['kind']}')",
            )
        if served != "stored lists" and model not in ("popular", "repeat"):
            yield f"{name}/similar_to", f"FROM similar_to('{name}', '021')"
    yield "item_knn/similar_genres", "FROM similar_to('item_knn', '021', target := 'genres')"
    yield "item_knn/next_items", "FROM next_items('item_knn', 'viewer-002', 'S3', n := 3)"
    yield "item_knn/home_page", "FROM home_page('genres', 'item_knn', 'viewer-002')"


def iter_python_requests():
    for name in [*RECOMMENDERS, "tuned"]:
        yield f"{name}/recommend", {"name": name, "users": [*REQUEST_USER_IDS, *USER_IDS[10:22]]}
        if name != "genres":
            yield f"{name}/within", {"name": name, "user": "viewer-002", "within": "G1", "exclude": ["023"]}


def collect_results(warehouse, view_names):
    """Return each request with its result, by a name such as `sql/als/because`."""
    results = {
        f"python/{name}": {"request": arguments} | run_python(warehouse, arguments)
        for name, arguments in iter_python_requests()
    }
    queries = {f"sql/{name}": query for name, query in iter_sql_requests(warehouse)}
    queries |= {f"view/{name}": f"FROM {name}" for name in view_names}
    with duckdb.connect(warehouse.path, read_only=True) as client:
        return results | {
            name: {"request": query} | run_sql(client, query) for name, query in queries.items()
        }


def write_fixture(directory):
    for model in CUSTOM_MODELS:
        hiersql.register(model)
    warehouse = hiersql.connect(directory / "warehouse.duckdb")
    load_data(warehouse)
    if warehouse.info().filter(pl.any_horizontal(pl.col(pl.String).str.ends_with("format 1"))).is_empty():
        raise SystemExit("The installed hiersql does not write format 1. Install commit f6b9029.")
    views = warehouse.sql("SELECT view_name FROM duckdb_views() WHERE schema_name = 'main' AND NOT internal")
    add_runs(warehouse)
    add_recommenders(warehouse)
    add_campaign(warehouse)
    warehouse.sql((DIRECTORY / "user_objects.sql").read_text(), write=True)
    warehouse.compact()
    warehouse.publish(directory / "published.duckdb")
    (directory / "expected.json").write_text(
        json.dumps(collect_results(warehouse, sorted(views["view_name"])))
    )
    with tarfile.open(DIRECTORY / "fixture.tar.xz", "w:xz", preset=9) as archive:
        for name in ("warehouse.duckdb", "published.duckdb", "expected.json"):
            member = tarfile.TarInfo(name)
            member.size = (directory / name).stat().st_size
            with (directory / name).open("rb") as file:
                archive.addfile(member, file)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        write_fixture(Path(temporary_directory))
