"""Training, storage and lists in Python and on the command line."""

import json
import shutil
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl
import pytest
from fixtures.marks import mark_costly
from fixtures.paths import STREAMING_SMALL

import hiersql
from hiersql.datasets import apply_target_defaults, load_dataset
from hiersql.datasets.loader import WarehouseLoader, get_target_state
from hiersql.datasets.source import DataSource
from hiersql.models import get_model_class
from hiersql.serving import repository
from hiersql.utils.errors import HiersqlError


@pytest.fixture(scope="module")
def template_warehouse(tmp_path_factory):
    warehouse = hiersql.connect(tmp_path_factory.mktemp("serving") / "serving.duckdb")
    warehouse.load(STREAMING_SMALL / "interactions.csv", STREAMING_SMALL / "items.csv")
    warehouse.hierarchy("shows", path=["series", "season"], mixed=True)
    warehouse.hierarchy("genres", attribute="genres")
    warehouse.train("shows", "item_knn", "shows", set={"k": 5})
    return warehouse


@pytest.fixture
def warehouse(template_warehouse, tmp_path):
    return hiersql.connect(shutil.copy(template_warehouse.path, tmp_path))


@pytest.mark.parametrize("name", ["popular", "item_knn", "user_knn"])
def test_load_recommender_ranks_like_fitted_model(warehouse, name):
    warehouse.train("r", name, "shows", set={"beta": 0.25})
    with warehouse.store.read() as db:
        stored = repository.load_recommender(db, "r")
        model = apply_target_defaults(get_model_class(name)(beta=0.25), get_target_state(db, "shows"))
    data = load_dataset(DataSource(warehouse.store), "shows", model)
    for actual, expected in zip(
        stored.trained.rank_titles(data, 10), model.train(data, 0).rank_titles(data, 10), strict=True
    ):
        np.testing.assert_array_equal(actual, expected)


def test_recommend_for_all_users_stores_lists(warehouse):
    lists = warehouse.recommend("shows", top_n=3)
    stored = warehouse.sql(
        "SELECT * EXCLUDE (recommender, stale) FROM recommendations ORDER BY user_id, rank"
    )
    assert lists.columns == ["user_id", "rank", "kind", "id", "label", "score", "source"]
    assert lists.rows() == stored.rows()
    assert lists.height == 3 * warehouse.sql("SELECT count(*) FROM users").item()
    assert (
        warehouse.recommend("shows", ["u0014"], 3).rows() == lists.filter(pl.col("user_id") == "u0014").rows()
    )


def test_recommend_for_unknown_user_returns_popular_fallback(warehouse):
    popular = warehouse.sql(
        "SELECT id, count(*) AS n FROM ratings('shows') GROUP BY kind, id ORDER BY n DESC, kind, id"
    )
    lists = warehouse.recommend("shows", ["nobody", "nobody else"], 4)
    assert lists["id"].to_list() == popular["id"].head(4).to_list() * 2
    assert set(lists["source"]) == {"popular"}


def test_recommend_with_mistyped_name_suggests_closest(warehouse):
    with pytest.raises(HiersqlError, match="Did you mean 'shows'"):
        warehouse.recommend("shws")


def test_cli_train_and_recommend(warehouse, cli):
    assert (
        "live"
        in cli("train", warehouse.path, "g", "--model", "user_knn", "--target", "genres", "--set", "k=5").out
    )
    rows = json.loads(
        cli("recommend", warehouse.path, "g", "--user", "u0014", "--top-n", 1, "--format", "json").out
    )
    assert [(row["user_id"], row["rank"], row["kind"]) for row in rows] == [("u0014", 1, "segment")]


@dataclass(frozen=True)
class PayloadScorer(hiersql.Fitted):
    payload: Any

    def scores(self, data):
        return hiersql.Dense(lambda start, stop: np.tile(self.payload["order"], (stop - start, 1)))


@hiersql.register
class ReverseOrderModel(hiersql.Model):
    name = "reverse_order"
    storable: bool = True

    def fit(self, data, seed):
        order = np.arange(1.0, len(data.title_keys) + 1)
        others = {"matrix": data.ratings, 7: (None, "a", [1.5]), "words": np.array(["x", None], object)}
        return PayloadScorer({"order": order} | (others if self.storable else {"code": print}))


@hiersql.register
class CooccurrenceModel(hiersql.Model):
    name = "cooccurrence"

    def fit(self, data, seed):
        return hiersql.WeightMatrix((data.ratings.T @ data.ratings).tocsr())


def test_train_custom_model_stores_every_field(warehouse):
    assert warehouse.train("custom", "reverse_order", "shows")["served"].item() == "stored lists"
    with warehouse.store.read() as db:
        payload = repository.load_recommender(db, "custom").trained.scorer.payload
    assert (payload[7], payload["words"].tolist()) == ((None, "a", [1.5]), ["x", None])
    assert payload["matrix"].sum() == pytest.approx(
        warehouse.sql("SELECT sum(rating) FROM ratings('shows')").item()
    )
    assert warehouse.sql("FROM recommend('custom', 'u0014')").equals(warehouse.recommend("custom", ["u0014"]))
    with pytest.raises(HiersqlError, match="builtin_function_or_method, which cannot be stored"):
        warehouse.train("custom", ReverseOrderModel(storable=False), "shows")
    assert (
        warehouse.sql("SELECT params ->> 'storable' FROM recommenders WHERE recommender = 'custom'").item()
        == "true"
    )


def test_recommend_unregistered_model_uses_generic_scorer(warehouse, monkeypatch):
    assert warehouse.train("custom", "cooccurrence", "shows", set={"beta": 0.5})["served"].item() == "live"
    before = warehouse.recommend("custom", ["u0014"])
    monkeypatch.setattr(hiersql.models, "_registered", {})
    warehouse.rules("custom", deny="SELECT 'no such' AS id")
    assert warehouse.recommend("custom", ["u0014"]).equals(before)


def test_drop_recommender_removes_all_objects_and_rows(warehouse):
    objects = "SELECT view_name FROM duckdb_views() UNION ALL SELECT function_name FROM duckdb_functions() ORDER BY 1"
    before = warehouse.sql(objects)
    warehouse.train("other", "user_knn", set={"deny": "SELECT 1 AS id"})
    with warehouse.store.write() as db:
        repository.drop_recommender(db, "other")
    assert warehouse.sql(objects).equals(before) and warehouse.sql("FROM _hiersql.trained_ratings").is_empty()
    with pytest.raises(HiersqlError, match="Unknown recommender 'other'"):
        warehouse.sql("FROM recommend('other', 'u0014')")


@pytest.mark.parametrize(
    "intervening_change",
    mark_costly(["nothing", "an interaction", "other rating parameters", "a retraining"], quick_count=2),
)
def test_recommend_with_dataset_cache_matches_new_connection(warehouse, intervening_change):
    warehouse.train("r", "item_knn", "shows")
    if intervening_change == "an interaction":
        film = warehouse.recommend("r", ["u0014"], 50).filter(kind="item")["id"][0]
        warehouse.load(pl.DataFrame({"userid": ["u0014"], "itemid": [film], "portion": [1.0]}), append=True)
    elif intervening_change == "other rating parameters":
        warehouse.train("other", "item_knn", "shows", set={"c": 0.1})
    elif intervening_change == "a retraining":
        hiersql.connect(warehouse.path).train("r", "item_knn", "shows", set={"k": 2})
    assert warehouse.recommend("r").equals(hiersql.connect(warehouse.path).recommend("r"))


def test_recommend_after_train_reads_neither_weights_nor_ratings(warehouse, monkeypatch):
    warehouse.train("r", "item_knn", "shows")
    monkeypatch.setattr(repository, "load_scorer", None)
    monkeypatch.setattr(WarehouseLoader, "read_ratings", None)
    assert warehouse.recommend("r").height
