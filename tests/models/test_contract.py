"""The contract that every model must satisfy."""

import json
import subprocess
import sys
from dataclasses import dataclass

import numpy as np
import polars as pl
import pytest
from fixtures.models import INSTALLED_MODELS
from fixtures.retail import CUTOFF, load_training_data, make_retail_tables, make_retail_warehouse

import hiersql
from hiersql.models import get_model_class
from hiersql.models.configs import expand_grid
from hiersql.ranking.constraints import RankingConstraints
from hiersql.utils import parallel

LARGE_ID = "18446744073709551617"
SMALL_PARAMS = {"factors": 8, "epochs": 2, "members": "popular+item_knn+svd(factors=4)"}
OVERSIZED_PARAMS = SMALL_PARAMS | {"factors": 50, "k": 500}
parametrize_models = pytest.mark.parametrize("name", INSTALLED_MODELS)


def make_config(name, params=SMALL_PARAMS):
    """Return the model `name` with those of `params` that it accepts."""
    model_class = get_model_class(name)
    accepted = {key: value for key, value in params.items() if key in model_class.model_fields}
    return model_class(**{"recommend_seen": name == "repeat"} | accepted)


def make_interactions(histories, first_day=1):
    rows = [
        (user, item, f"2024-01-{day:02}")
        for user, items in histories.items()
        for day, item in enumerate(items, first_day)
    ]
    return pl.DataFrame(rows, ["user", "item", "time"], orient="row")


@pytest.fixture(scope="module")
def edge_case_warehouse(tmp_path_factory):
    """Five rated titles, including item 1 and segment 1, one unrated title, and a recommender of each model."""
    warehouse = hiersql.connect(tmp_path_factory.mktemp("edge_case_warehouse") / "w.duckdb")
    histories = {
        "0": ["1", "007", "7", LARGE_ID],
        "007": ["e1", "1", "7"],
        "7": ["e2", "007", LARGE_ID, "1"],
        LARGE_ID: ["7", "e1", "e2"],
        "NA": ["007"],
    }
    items = {
        "item": ["1", "007", "7", LARGE_ID, "e1", "e2", "unrated"],
        "series": [None] * 4 + ["1", "1", None],
    }
    users = pl.DataFrame({"user": list(histories), "sex": list("fmfmf")})
    warehouse.load(make_interactions(histories), pl.DataFrame(items), users)
    warehouse.hierarchy("shows", path="series", mixed=True)
    for name in INSTALLED_MODELS:
        warehouse.train(name, make_config(name, OVERSIZED_PARAMS | {"recommend_seen": False}), "shows")
    warehouse.load(make_interactions({"NA": ["7"]}, first_day=20), append=True)
    return warehouse


@pytest.mark.costly
@parametrize_models
def test_recommend_edge_case_ids_returns_only_unseen_titles(edge_case_warehouse, name):
    recommendations = edge_case_warehouse.recommend(
        name, ["0", "007", "7", LARGE_ID, "NA", "unknown"], top_n=100
    )
    assert recommendations["score"].is_finite().all()
    rated = recommendations.filter(pl.col("id") != "unrated")
    titles = {user: sorted(rows["kind"] + " " + rows["id"]) for (user,), rows in rated.group_by("user_id")}
    assert titles == {
        "0": ["segment 1"],
        "007": ["item 007", f"item {LARGE_ID}"],
        "7": ["item 7"],
        LARGE_ID: ["item 007", "item 1", f"item {LARGE_ID}"],
        # The interaction with item 7 was loaded after training.
        "NA": ["item 1", f"item {LARGE_ID}", "segment 1"],
        "unknown": ["item 007", "item 1", f"item {LARGE_ID}", "item 7", "segment 1"],
    }
    assert set(rated.filter(user_id="unknown")["source"]) == {"popular"}


@pytest.mark.costly
@pytest.mark.parametrize("options", [{"test_users": ["7"]}, {"cutoff": "2024-01-03"}], ids=["loo", "time"])
def test_evaluate_factors_k_and_top_n_above_title_count_gives_valid_metrics(edge_case_warehouse, options):
    metrics = edge_case_warehouse.evaluate(
        [make_config(name, OVERSIZED_PARAMS) for name in INSTALLED_MODELS], "shows", top_n=50, **options
    )
    assert set(metrics["model"]) == set(INSTALLED_MODELS)
    assert metrics["value"].is_between(0, 1).all()


@pytest.mark.costly
def test_recommend_in_new_process_gives_same_result(edge_case_warehouse):
    program = (
        "import hiersql, json, sys; warehouse = hiersql.connect(sys.argv[1]);"
        "print(json.dumps([warehouse.recommend(name, ['NA', '007']).rows() for name in sys.argv[2:]]))"
    )
    output = subprocess.check_output(
        [sys.executable, "-c", program, edge_case_warehouse.path, *INSTALLED_MODELS]
    )
    expected = [edge_case_warehouse.recommend(name, ["NA", "007"]).rows() for name in INSTALLED_MODELS]
    assert json.loads(output) == json.loads(json.dumps(expected))


@pytest.fixture(scope="module")
def warehouse_pair(tmp_path_factory):
    """Two warehouses with equal data before CUTOFF. The second is shuffled, and differs from CUTOFF on."""
    directory = tmp_path_factory.mktemp("warehouse_pair")
    interactions, items, users = make_retail_tables(users=150)
    before_cutoff = interactions.filter(pl.col("time") < CUTOFF)
    after_cutoff = interactions.head(500).with_columns(
        user_id=pl.col("user_id").reverse() + pl.Series(["", "new"] * 250),
        item_id=pl.col("item_id") + pl.Series(["", "", "", "", "new"] * 100),
        time=CUTOFF,
    )
    tables = [pl.concat([before_cutoff, after_cutoff]), items, users]
    shuffled = [table.sample(fraction=1, shuffle=True, seed=1)[table.columns[::-1]] for table in tables]
    return make_retail_warehouse(directory / "a.duckdb", interactions, items, users), make_retail_warehouse(
        directory / "b.duckdb", *shuffled
    )


@pytest.fixture(scope="module")
def training_datasets(warehouse_pair):
    return [
        load_training_data(warehouse, make_config("popular"), before=CUTOFF).drop_empty_rows()
        for warehouse in warehouse_pair
    ]


@parametrize_models
def test_rank_titles_is_independent_of_future_data_row_order_and_thread_count(
    training_datasets, name, monkeypatch
):
    results = []
    for thread_count, data in zip((1, 2), training_datasets, strict=True):
        monkeypatch.setattr(parallel, "_thread_limit", thread_count)
        trained = make_config(name).train(data, seed=3)
        results.append(trained.rank_titles(data, 10))
    expected, top_10 = results
    assert (expected.title_indices >= 0).mean() > 0.5
    np.testing.assert_array_equal(top_10.title_indices, expected.title_indices)
    np.testing.assert_array_equal(top_10.scores, expected.scores)

    # A smaller top_n gives a prefix.
    top_3 = trained.rank_titles(data, 3)
    np.testing.assert_array_equal(top_3.title_indices, top_10.title_indices[:, :3])
    np.testing.assert_array_equal(top_3.scores, top_10.scores[:, :3])

    # Excluding titles preserves the order of the others.
    row = np.flatnonzero(top_10.title_indices[:, -1] >= 0)[0]
    titles = top_10.title_indices[row]
    user_data = data.take_rows(np.array([row]))
    mask = np.isin(np.arange(len(data.title_keys)), titles[[0, 2]])
    with_allowed = trained.rank_titles(user_data, 10, RankingConstraints(multipliers=1.0 * mask))
    assert with_allowed.title_indices[0].tolist() == [*titles[[0, 2]], *[-1] * 8]
    with_denied = trained.rank_titles(user_data, 3, RankingConstraints(multipliers=1.0 * ~mask))
    assert with_denied.title_indices[0].tolist() == titles[[1, 3, 4]].tolist()


@pytest.mark.costly
def test_evaluate_shuffled_input_gives_same_metrics(warehouse_pair, tmp_path):
    tables = make_retail_tables(users=150)
    shuffled = make_retail_warehouse(
        tmp_path / "w.duckdb", *(table.sample(fraction=1, shuffle=True, seed=2) for table in tables)
    )
    for protocol in ("loo", "time", "holdout"):
        expected = warehouse_pair[0].evaluate("item_knn", protocol=protocol).drop("run_id")
        actual = shuffled.evaluate("item_knn", protocol=protocol).drop("run_id")
        assert actual.equals(expected)


@dataclass(frozen=True)
class ConstantScorer(hiersql.Fitted):
    def scores(self, data):
        return hiersql.Dense(lambda start, stop: np.ones((stop - start, len(data.title_keys))))


@hiersql.register
class ConstantModel(hiersql.Model):
    name = "constant"

    def fit(self, data, seed):
        return ConstantScorer()


@pytest.mark.parametrize("protocol", ["loo", "time"])
def test_evaluate_constant_scores_gives_chance_recall(warehouse_pair, protocol):
    metrics = warehouse_pair[0].evaluate("constant", protocol=protocol, top_n=60)
    assert 0.02 < metrics.filter(subset="all", metric="recall")["value"].item() < 0.25


@pytest.mark.costly
def test_threads_option_limits_all_thread_pools(warehouse_pair):
    program = """
import sys, threadpoolctl
from hiersql.cli import main
try:
    main(["evaluate", sys.argv[1], "--model", "blend", "--set", "members=svd", "--protocol", "time", "--threads", "1"])
except SystemExit as stop:
    assert not stop.code
import hiersql, polars
pools = threadpoolctl.threadpool_info()
assert {pool["user_api"] for pool in pools} == {"blas", "openmp"}
sizes = [pool["num_threads"] for pool in pools] + [polars.thread_pool_size(), hiersql.utils.parallel.get_thread_count()]
print(*sizes, hiersql.connect(sys.argv[1]).sql("SELECT current_setting('threads')").item())
"""
    output = subprocess.check_output([sys.executable, "-c", program, warehouse_pair[0].path], text=True)
    assert set(output.splitlines()[-1].split()) == {"1"}


@parametrize_models
def test_expand_grid_stored_params_round_trip(name):
    model = get_model_class(name)(deny=["SELECT 'a' AS id, 1", "SELECT 'b' AS id"], max_val="inf")
    stored = model.model_dump_json()
    assert [config.model_dump_json() for config in expand_grid(name, json.loads(stored))] == [stored]
