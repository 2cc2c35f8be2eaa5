"""`evaluate` scores the lists that `recommend` gives on a second warehouse, which has only the earlier rows."""

import json
import shutil
from dataclasses import dataclass
from functools import cache

import numpy as np
import polars as pl
import pytest
from fixtures.models import INSTALLED_MODELS
from fixtures.protocol_splits import (
    CUTOFF,
    Split,
    add_titles,
    get_interactions,
    get_relevant_titles,
    load_warehouse,
    split_interactions,
)

import hiersql
from hiersql.datasets.source import DataSource
from hiersql.evaluation.request import EvaluationRequest
from hiersql.evaluation.runs import Evaluation
from hiersql.models import get_model_class
from hiersql.serving.rules import get_rule_overrides

TOP_N = 20
SMALL_PARAMS = {"k": 3, "factors": 8, "epochs": 2, "members": "popular+item_knn+svd(factors=4)"}
RULES = {
    "deny": "SELECT item_id FROM items WHERE language = 'de'",
    # This also applies to a user who is unknown at the request.
    "boost": "SELECT 'new' || range AS user_id, item_id, 9 AS boost FROM range(30), items WHERE language = 'fr'",
}
TIME_DEPENDENT_MODELS = [
    hiersql.Popular(window=30),
    hiersql.ItemKNN(half_life=10),
    hiersql.UserKNN(half_life=10),
]


@dataclass(frozen=True)
class TitleIndexScorer(hiersql.Fitted):
    """It has scores for an empty history, which serving uses for a known user but not for an unknown one."""

    def scores(self, data):
        scores = 2 + np.sin(np.add.outer(data.history_lengths, np.arange(len(data.title_keys))))
        return hiersql.Dense(lambda start, stop: scores[start:stop])


@hiersql.register
class TitleIndexModel(hiersql.Model):
    name = "title_index"

    def fit(self, data, seed):
        return TitleIndexScorer()


def make_config(name):
    model_class = get_model_class(name)
    params = {key: value for key, value in SMALL_PARAMS.items() if key in model_class.model_fields}
    return model_class(**params, **RULES)


def get_options(protocol):
    return {"protocol": protocol} | ({} if protocol == "last" else {"cutoff": CUTOFF})


def open_evaluation(warehouse, **options):
    request = EvaluationRequest.from_options(None, "loo", options, target="shows", top_ns=[TOP_N], seed=0)
    return Evaluation(DataSource(warehouse.store), request)


@pytest.fixture(scope="module")
def complete_warehouse(tmp_path_factory):
    return load_warehouse(tmp_path_factory.mktemp("complete") / "w.duckdb", get_interactions())


@pytest.fixture(scope="module")
def get_training_path(tmp_path_factory):
    """A function that returns the path of a warehouse with the training rows of a protocol."""

    @cache
    def build_warehouse(protocol):
        path = tmp_path_factory.mktemp(protocol) / "w.duckdb"
        return load_warehouse(path, split_interactions(protocol).train).path

    return lambda protocol: build_warehouse("last" if protocol == "last" else "time")


@pytest.fixture
def train_recommender(get_training_path, tmp_path):
    """A function that returns a warehouse with the training rows of a protocol, and the recommender `served`."""

    def train_copy(protocol, config):
        warehouse = hiersql.connect(shutil.copy(get_training_path(protocol), tmp_path))
        warehouse.train("served", config.with_protocol(protocol), "shows")
        return warehouse

    return train_copy


def recommend_after_append(warehouse, appended, user_ids):
    if appended.height:
        warehouse.load(appended, append=True)
    return warehouse.recommend("served", user_ids, TOP_N)


def assert_metrics_match(metrics, warehouse, lists, relevant):
    query = f"FROM score_lists('served_lists', 'relevant_titles', n := {TOP_N})"
    expected = warehouse.sql(query, served_lists=lists, relevant_titles=relevant)
    actual = metrics.filter(pl.col("metric").is_in(expected["metric"].implode()), subset="all")
    assert actual["metric", "value", "users"].rows() == expected["metric", "value", "users"].rows()
    assert expected["value"].min() > 0


def assert_evaluate_matches_recommend(metrics, warehouse, split, recommend_seen=False):
    relevant = get_relevant_titles(split, recommend_seen)
    lists = recommend_after_append(warehouse, split.appended, relevant["user_id"].unique().to_list())
    assert_metrics_match(metrics, warehouse, lists, relevant)


@pytest.mark.parametrize(
    ("name", "protocol"),
    [
        pytest.param(
            name, protocol, marks=[] if (name, protocol) == ("item_knn", "replay") else [pytest.mark.costly]
        )
        for name in (*INSTALLED_MODELS, "title_index")
        for protocol in ("time", "replay", "last")
    ],
)
def test_evaluate_matches_recommend(complete_warehouse, train_recommender, name, protocol):
    config = make_config(name)
    metrics = complete_warehouse.evaluate(config, "shows", top_n=TOP_N, **get_options(protocol))
    warehouse = train_recommender(protocol, config)
    assert_evaluate_matches_recommend(metrics, warehouse, split_interactions(protocol), config.recommend_seen)


@pytest.mark.costly
@pytest.mark.parametrize("protocol", ["time", "replay", "last"])
@pytest.mark.parametrize(
    "config",
    [
        *TIME_DEPENDENT_MODELS,
        hiersql.Repeat(half_life=5),
        hiersql.ItemKNN(k=3, beta=0.3, cap="shows.series:1", balance="kind"),
    ],
    ids=lambda config: config.name,
)
def test_evaluate_with_parameters_matches_recommend(complete_warehouse, train_recommender, config, protocol):
    metrics = complete_warehouse.evaluate(config, "shows", top_n=TOP_N, **get_options(protocol))
    warehouse = train_recommender(protocol, config)
    assert_evaluate_matches_recommend(metrics, warehouse, split_interactions(protocol), config.recommend_seen)


@pytest.mark.costly
@pytest.mark.parametrize(
    "config",
    [*TIME_DEPENDENT_MODELS, hiersql.Repeat(half_life=0.5), make_config("blend")],
    ids=lambda config: config.name,
)
def test_replay_matches_one_append_per_user(complete_warehouse, train_recommender, config, tmp_path):
    split = split_interactions("replay")
    relevant = get_relevant_titles(split, config.recommend_seen)
    user_ids = relevant["user_id"].unique().sort().gather_every(10).to_list()
    metrics = complete_warehouse.evaluate(
        config, "shows", top_n=TOP_N, test_users=user_ids, **get_options("replay")
    )
    warehouse = train_recommender("replay", config)
    lists = [
        recommend_after_append(
            hiersql.connect(shutil.copy(warehouse.path, tmp_path / f"{user_id}.duckdb")),
            split.appended.filter(user_id=user_id),
            [user_id],
        )
        for user_id in user_ids
    ]
    assert_metrics_match(
        metrics, warehouse, pl.concat(lists), relevant.filter(pl.col("user_id").is_in(user_ids))
    )


@pytest.mark.costly
@pytest.mark.parametrize("name", ["item_knn", "title_index"])
def test_evaluate_given_matches_recommend(train_recommender, name):
    split, config = split_interactions("given"), make_config(name)
    warehouse = train_recommender("given", config)
    metrics = warehouse.evaluate(config, "shows", top_n=TOP_N, test=split.test)
    assert_evaluate_matches_recommend(metrics, warehouse, split)


@pytest.mark.costly
def test_evaluate_holdout_matches_recommend(complete_warehouse, tmp_path):
    config = make_config("item_knn").with_params(aggregation="sum", c=1, max_val=1, min_portion=0.5)
    evaluation = open_evaluation(complete_warehouse, share=0.3)
    held_out = complete_warehouse.sql(
        "SELECT user_id, kind, id FROM pairs "
        "JOIN _hiersql.user_keys USING (user_key) JOIN _hiersql.titles USING (title_key)",
        pairs=evaluation.create_folds(config, should_warn=False)[0].ground_truth,
    )
    interactions = add_titles(get_interactions())
    train, test = (
        interactions.join(held_out, on=held_out.columns, how=how).drop("kind", "id")
        for how in ("anti", "semi")
    )
    warehouse = load_warehouse(tmp_path / "w.duckdb", train)
    warehouse.train("served", config, "shows")
    metrics = complete_warehouse.evaluate(config, "shows", top_n=TOP_N, share=0.3)
    assert_evaluate_matches_recommend(metrics, warehouse, Split(train, train.clear(), test))


@pytest.mark.costly
def test_rule_overrides_apply_as_in_train(complete_warehouse, train_recommender):
    config = hiersql.ItemKNN(k=3, deny="SELECT item_id FROM items WHERE language = 'es'")
    warehouse = train_recommender("time", hiersql.Popular())
    warehouse.rules("served", **RULES)
    evaluation = open_evaluation(complete_warehouse, cutoff=CUTOFF)
    with warehouse.store.read() as db:
        evaluation.rule_overrides = get_rule_overrides(db, "served", hiersql.Popular())
    (run_id,) = evaluation.run_configs([config])
    params = json.loads(complete_warehouse.sql(f"SELECT params FROM runs WHERE run_id = {run_id}").item())
    assert (params["deny"], params["boost"]) == ([*config.deny], [RULES["boost"]])
    warehouse.train("served", config, "shows")
    metrics = complete_warehouse.sql(f"FROM metrics WHERE run_id = {run_id} ORDER BY metric")
    assert_evaluate_matches_recommend(metrics, warehouse, split_interactions("time"))


@pytest.mark.costly
@pytest.mark.parametrize("protocol", ["time", "replay", "last"])
def test_per_user_rule_reads_history_up_to_request(complete_warehouse, train_recommender, protocol):
    config = hiersql.Popular(recommend_seen=True, deny="SELECT user_id, item_id FROM interactions")
    metrics = complete_warehouse.evaluate(config, "shows", top_n=TOP_N, **get_options(protocol))
    warehouse = train_recommender(protocol, config)
    assert_evaluate_matches_recommend(metrics, warehouse, split_interactions(protocol), recommend_seen=True)


@pytest.mark.costly
@pytest.mark.parametrize("protocol", ["replay", "last"])
def test_shared_rule_reads_only_training_rows(complete_warehouse, protocol):
    counts = split_interactions(protocol).train["item_id"].value_counts()
    item_ids = ", ".join(counts.filter(pl.col("count") > 9)["item_id"])
    rules = [
        ["SELECT item_id FROM interactions GROUP BY item_id HAVING count(*) > 9"],
        [f"SELECT unnest([{item_ids}]) AS item_id"],
    ]
    metrics = complete_warehouse.evaluate("popular", "shows", set={"deny": rules}, **get_options(protocol))
    actual, expected = (run["value"].to_list() for run in metrics.partition_by("run_id"))
    assert actual == expected
