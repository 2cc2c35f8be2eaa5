"""The Spark backend on a cluster of two executors, compared with the local backend."""

import json
import logging
import os
import shutil
from contextlib import suppress
from dataclasses import dataclass
from unittest.mock import Mock

import numpy as np
import polars as pl
import polars.selectors as cs
import psutil
import pytest
from fixtures import orders
from fixtures.models import requires_torch
from polars.testing import assert_frame_equal

import hiersql
from hiersql import HiersqlError
from hiersql.backends.spark.private_api import HadoopFileSystem
from hiersql.demo import streaming
from hiersql.models.baselines.popular import Popular, PopularityScorer
from hiersql.serving.repository import save_recommender
from hiersql.utils.memory import get_available_memory

pytestmark = pytest.mark.spark

MASTER = "local-cluster[2,1,1024]"
SPARK_OPTIONS = ("--engine", "spark", "--master", MASTER)


@pytest.fixture(scope="module")
def spark():
    """The shared session. Its partition size gives three partitions and several blocks of titles."""
    with pytest.MonkeyPatch.context() as patch:
        # On such small jobs, the JVM's optimizing compiler takes more CPU time than it saves.
        patch.setenv("JAVA_TOOL_OPTIONS", "-XX:TieredStopAtLevel=1")
        session = hiersql.connect("unused", master=MASTER).backend.engine.session
    session.conf.set("spark.hiersql.shardRows", 5000)
    yield session
    session.stop()


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    """A directory with interactions in two overlapping Parquet files, and their items and users."""
    directory = tmp_path_factory.mktemp("spark")
    interactions, items, users = streaming.generate_tables(400, 60, 20, 12_000, 0)
    (directory / "log").mkdir()
    interactions[:7000].write_parquet(directory / "log" / "1.parquet")
    interactions[6900:].write_parquet(directory / "log" / "2.parquet")
    items.write_parquet(directory / "items.parquet")
    users.write_parquet(directory / "users.parquet")
    return directory


def build_warehouse(data_directory, name, engine=None):
    warehouse = hiersql.connect(data_directory / name, engine=engine)
    warehouse.load(data_directory / "log", data_directory / "items.parquet", data_directory / "users.parquet")
    warehouse.hierarchy("shows", path=["series", "season"], mixed=True)
    warehouse.hierarchy("genres", attribute="genres")
    return warehouse


@pytest.fixture(scope="module")
def local(data_directory):
    return build_warehouse(data_directory, "local.duckdb")


@pytest.fixture(scope="module")
def external(data_directory, spark):
    return build_warehouse(data_directory, "external.duckdb", spark)


def copy_warehouse(warehouse, tmp_path, engine):
    return hiersql.connect(shutil.copy(warehouse.path, tmp_path), engine=engine)


def assert_same_runs(local, other, *arguments, **options):
    results = []
    for warehouse in (local, other):
        metrics = warehouse.evaluate(*arguments, **options, rerun=True)
        first_run_id = metrics["run_id"].min()
        user_metrics = warehouse.sql(f"FROM user_metrics WHERE run_id >= {first_run_id}")
        results.append(
            [
                rows.with_columns(pl.col("run_id") - first_run_id).sort(pl.all())
                for rows in (metrics, user_metrics)
            ]
        )
    for expected, actual in zip(*results, strict=True):
        assert expected.height
        assert_frame_equal(actual, expected, rel_tol=0, abs_tol=1e-11)


def test_load_external_interactions_metadata_matches_local(local, external, data_directory):
    for query in (
        "FROM _hiersql.fingerprints ORDER BY ALL",
        "FROM items ORDER BY item_id",
        "FROM users ORDER BY user_id",
        "SELECT sum(rows), sum(loaded), sum(duplicate) FROM loads WHERE part = 'interactions'",
    ):
        assert_frame_equal(external.sql(query), local.sql(query))
    is_data = pl.col("part") == "data"
    assert_frame_equal(external.info().filter(is_data), local.info().filter(is_data))
    row_count = local.sql("SELECT count(*) FROM interactions").item()
    assert external.sql("FROM outside_data").rows() == [
        ("interactions", None, f"file:{data_directory}/log", row_count)
    ]


def test_orders_with_returns_and_guests_match_local(spark, tmp_path):
    purchases = orders.make_orders(1200)
    returns = purchases[::9].with_columns(
        date=pl.col("date") + pl.duration(days=5), quantity=-1 - pl.int_range(pl.len()) % 2
    )
    lines = (
        pl.concat([purchases, returns])
        .with_columns(sales_value=pl.col("price") * pl.col("quantity"))
        .drop("price")
    )
    (tmp_path / "log").mkdir()
    lines[:4000].write_parquet(tmp_path / "log" / "1.parquet")
    lines[3800:].write_parquet(tmp_path / "log" / "2.parquet")
    local, external = (
        hiersql.connect(tmp_path / "a.duckdb"),
        hiersql.connect(tmp_path / "b.duckdb", engine=spark),
    )
    for warehouse in (local, external):
        warehouse.load(tmp_path / "log")
        warehouse.train("together", "association")
    for query in (
        "FROM _hiersql.fingerprints ORDER BY ALL",
        "SELECT sum(COLUMNS(['rows', 'loaded', 'duplicate', 'anonymous', 'returns'])) FROM loads",
        "FROM association_rules ORDER BY ALL",
        "FROM recommend_for('together', ['tortillas'])",
    ):
        assert_frame_equal(external.sql(query), local.sql(query))
    assert_same_runs(local, external, "association", protocol="basket", cutoff=orders.CUTOFF)
    weighted = {"aggregation": "spend", "recommend_seen": True}
    assert_same_runs(local, external, "item_knn", cutoff=orders.CUTOFF, set=weighted, top_n=3)


def test_evaluate_leave_one_out_grid_matches_local(local, external):
    grid = {"k": [5, 30], "beta": [0, 0.3]}
    assert_same_runs(local, external, "popular,item_knn,rp3beta,ease", "shows", set=grid, top_n=[3, 10])


def test_evaluate_time_folds_match_local(local, external):
    assert_same_runs(local, external, "repeat", "genres", protocol="time", folds=2, horizon="20d")
    assert_same_runs(local, external, "item_knn", protocol="time", set={"half_life": 30, "weighting": False})


def test_evaluate_replay_matches_local(local, external):
    params = {"k": [2, 20], "deny": "SELECT user_id, '1' AS item_id FROM users WHERE age < 40"}
    assert_same_runs(
        local, external, "item_knn", "shows", set=params, protocol="replay", folds=2, horizon="60d"
    )
    assert_same_runs(local, external, "repeat,word2vec", "shows", protocol="replay", test_users=0.5, seed=3)


def test_evaluate_holdout_matches_local(local, external):
    assert_same_runs(local, external, "item_knn,svd", "shows", protocol="holdout", test_users=0.5, seed=4)


def test_association_with_segments_and_stored_guests_matches_local(spark, tmp_path):
    lines = orders.make_orders(1200)
    items = lines.select(item_id=pl.col("item").unique().sort()).with_columns(
        aisle=pl.int_range(pl.len()) % 7
    )
    local = hiersql.connect(tmp_path / "w.duckdb")
    local.load(lines, items)
    local.hierarchy("aisles", path=["aisle"])
    rules = []
    for warehouse in (local, hiersql.connect(local.path, engine=spark)):
        warehouse.train("together", "association", set={"k": 3, "min_baskets": 2})
        rules.append(warehouse.sql("FROM association_rules ORDER BY ALL"))
    assert rules[0].height > items.height
    assert_frame_equal(rules[1], rules[0], check_exact=True)


def test_models_with_crawler_match_local(spark, tmp_path):
    interactions = streaming.generate_tables(200, 60, 20, 3000, 0)[0].select("user_id", "item_id")
    crawler = pl.DataFrame({"user_id": "crawler", "item_id": range(20_000)})
    local = hiersql.connect(tmp_path / "w.duckdb")
    local.load(pl.concat([interactions.cast(pl.String), crawler.cast(pl.String)]))
    for model in "item_knn", "rp3beta", "ease":
        weights = []
        for warehouse in (local, hiersql.connect(local.path, engine=spark)):
            warehouse.train("home", model)
            weights.append(warehouse.sql("SELECT count(DISTINCT id), sum(abs(weight)) FROM neighbors").row(0))
        # The crawler adds its sample of 5,000² / 20,000 titles.
        assert 1250 <= weights[0][0] <= 1250 + interactions["item_id"].n_unique()
        assert weights[1] == pytest.approx(weights[0], rel=1e-5)


def test_commands_of_one_session_shuffle_the_log_once(external, spark, tmp_path, monkeypatch):
    from hiersql.backends.spark import parquet

    shuffle_by_user = Mock(wraps=parquet.shuffle_by_user)
    monkeypatch.setattr(parquet, "shuffle_by_user", shuffle_by_user)
    warehouse = copy_warehouse(external, tmp_path, spark)
    warehouse.train("hits", "popular")
    warehouse.erase("u1")
    assert "u1" not in warehouse.recommend("hits")["user_id"]
    assert shuffle_by_user.call_count == 1


def test_evaluate_last_matches_local(local, external):
    assert_same_runs(local, external, [hiersql.Popular(window=30), hiersql.ItemKNN(k=2)], protocol="last")


def test_evaluate_given_split_with_unknown_users_matches_local(local, external, data_directory):
    pairs = local.sql("SELECT user_id, item_id FROM users, items WHERE hash(user_id, item_id) % 200 = 0")
    test = pl.concat(
        [pairs, pl.DataFrame({"user_id": ["new", "new"], "item_id": [pairs[0, 1], "unheard of"]})]
    )
    assert_same_runs(local, external, "popular", "shows", test=test)
    assert_same_runs(
        local,
        external,
        lists={"theirs": pairs.with_columns(rank=1).unique("user_id", maintain_order=True)},
        test=test,
    )


@requires_torch
def test_evaluate_sasrec_matches_local(local, external):
    assert_same_runs(local, external, hiersql.SASRec(factors=8, epochs=2), "shows", protocol="replay")


def test_evaluate_model_without_distributed_fit_warns_and_matches_local(local, external, caplog):
    with caplog.at_level(logging.WARNING, "hiersql"):
        assert_same_runs(local, external, "user_knn,demographic,next_item", "shows", protocol="time")
    assert "user_knn needs one machine, so it is fitted on the driver" in caplog.text


def test_markov_runs_and_lists_match_local(local, external, tmp_path, spark):
    local, external = copy_warehouse(local, tmp_path, None), copy_warehouse(external, tmp_path, spark)
    assert_same_runs(local, external, "markov", "shows", protocol="last")
    for warehouse in (local, external):
        warehouse.train("next", "markov", "shows")
    assert_frame_equal(external.recommend("next", ["u1", "u7"]), local.recommend("next", ["u1", "u7"]))


def test_train_beyond_driver_memory_raises(external, monkeypatch):
    monkeypatch.setattr("hiersql.utils.memory.get_available_memory", lambda: 10_000)
    with pytest.raises(HiersqlError, match=r"Fitting user_knn to .* on the driver would need"):
        # An explicit recommend_seen skips the check for repeats, which would reach the limit first.
        external.train("too big", "user_knn", set={"recommend_seen": False})


def test_recommend_with_rules_and_balance_matches_local(local, external):
    config = {
        "k": 8,
        "cap": "genres:3",
        "balance": "kind",
        "deny": "SELECT min(item_id) AS item_id FROM items",
    }
    for warehouse in (local, external):
        warehouse.train("shows", "rp3beta", "shows", set=config)
    assert_frame_equal(external.recommend("shows"), local.recommend("shows"), check_exact=True)
    for query in (
        "FROM recommendations WHERE recommender = 'shows'",
        "FROM neighbors WHERE recommender = 'shows'",
    ):
        assert_frame_equal(external.sql(query), local.sql(query), check_row_order=False, check_exact=True)
    selection = {"users": ["u7", "nobody", "u2"], "exclude": ["1"]}
    assert_frame_equal(external.recommend("shows", **selection), local.recommend("shows", **selection))


def test_recommend_title_added_after_training_matches_local(local, external, tmp_path, spark):
    lists = []
    for name, original, engine in (("local", local, None), ("external", external, spark)):
        (tmp_path / name).mkdir()
        warehouse = copy_warehouse(original, tmp_path / name, engine)
        warehouse.train("premiere", "item_knn", "shows", set={"boost": "SELECT '0' AS item_id, 2 AS boost"})
        warehouse.load(items=pl.DataFrame({"item_id": ["0"], "genres": ["drama"]}), append=True)
        lists.append(warehouse.recommend("premiere", top_n=100).filter(kind="item", id="0"))
    assert set(lists[0]["source"]) == {"item_knn", "new"}
    assert_frame_equal(lists[1], lists[0])


def test_recommend_with_warehouse_rules_pins_and_repeats_matches_local(local, external, tmp_path, spark):
    lists = []
    for name, original, engine in (("local", local, None), ("external", external, spark)):
        (tmp_path / name).mkdir()
        warehouse = copy_warehouse(original, tmp_path / name, engine)
        warehouse.rules(
            deny="SELECT 'drama' AS segment_id, 'en' AS user_language",
            pin="SELECT unnest(['u7', 'today']) AS user_id, 'comedy' AS segment_id, 9 AS rank",
        )
        config = {"recommend_seen": True, "balance": "repeat", "new_share": 0.2}
        warehouse.train("again", "rp3beta", "shows", set=config)
        lists.append(warehouse.recommend("again", ["u7", "nobody", "today", "u2"]))
    assert set(lists[0].filter(source="pin")["user_id"]) == {"u7", "today"}
    assert_frame_equal(lists[1], lists[0])


def test_recommend_output_dir_replaces_only_previous_lists(local, external, data_directory, cli):
    for warehouse in (local, external):
        warehouse.train("hits", "popular")
    output_directory = data_directory / "lists"
    for top_n in (2, 3):
        cli(
            "recommend",
            external.path,
            "hits",
            "--top-n",
            top_n,
            "--output-dir",
            output_directory,
            *SPARK_OPTIONS,
        )
    expected = local.recommend("hits", top_n=3)
    assert_frame_equal(pl.read_parquet(output_directory / "*.parquet").sort("user_id", "rank"), expected)
    assert (
        "outside",
        "lists of hits",
        expected.height,
        None,
        f"at file:{output_directory}",
    ) in external.info().rows()
    with pytest.raises(HiersqlError, match="holds other files"):
        external.recommend("hits", output_dir=data_directory / "log")
    assert not list(data_directory.glob("*hiersql*"))
    external.drop(recommender="hits")
    assert external.sql("SELECT part FROM outside_data").rows() == [("interactions",)]


def test_external_warehouse_without_spark_raises_only_for_history_queries(local, external, tmp_path):
    for warehouse in (local, external):
        warehouse.train("genres", "item_knn", "genres")
    without_spark = copy_warehouse(external, tmp_path, None)
    for operation in (
        lambda: without_spark.sql("FROM recommend('genres', 'u1')"),
        lambda: without_spark.sql("SELECT count(*) FROM interactions"),
        lambda: without_spark.sql("FROM ratings('shows')"),
        lambda: without_spark.evaluate("popular", rerun=True),
        lambda: without_spark.train("other", "popular"),
        lambda: without_spark.recommend("genres", ["u1"]),
    ):
        with pytest.raises(HiersqlError, match=r"not in the warehouse but at file:.*/log\. Only"):
            operation()
    item = local.sql("SELECT min(item_id) FROM interactions").item()
    anonymous_query = f"FROM recommend_for('genres', ['{item}'])"
    assert_frame_equal(without_spark.sql(anonymous_query), local.sql(anonymous_query))
    genre = local.sql("SELECT min(id) FROM ratings('genres')").item()
    similarity_query = f"FROM similar_to('genres', '{genre}')"
    published = hiersql.connect(without_spark.publish(tmp_path / "published.duckdb"))
    assert_frame_equal(published.sql(similarity_query), local.sql(similarity_query))
    without_spark.compact()
    assert "They stay outside the warehouse" in without_spark.report(tmp_path / "report.html").read_text()
    assert without_spark.sql("SELECT stale FROM recommenders WHERE recommender = 'genres'").item() is False
    without_spark.erase("u1")
    assert without_spark.sql("SELECT stale FROM recommenders WHERE recommender = 'genres'").item() is True
    new_rows = pl.DataFrame({"user": ["u2"], "item": [item]})
    with pytest.raises(HiersqlError, match="stay outside the warehouse"):
        without_spark.load(new_rows, append=True)
    without_spark.load(new_rows, replace=True)
    assert without_spark.sql("SELECT user_id, item_id FROM interactions").rows() == [("u2", item)]


def test_live_model_matches_local(local, external, tmp_path, spark):
    local, external = copy_warehouse(local, tmp_path, None), copy_warehouse(external, tmp_path, spark)
    for warehouse in (local, external):
        warehouse.train("groups", "demographic", "items", set={"live_model": "rp3beta(k=50)"})
    request = {"users": ["u7", "nobody", "u2"], "top_n": 200}
    expected = local.recommend("groups", **request)
    assert set(expected["source"]) == {"demographic", "rp3beta", "popular"}
    assert_frame_equal(external.recommend("groups", **request), expected)
    query = "FROM recommend_for('groups', ['1', '2'])"
    assert_frame_equal(external.sql(query), local.sql(query))
    assert external.sql("SELECT outdated_users FROM recommenders WHERE recommender = 'groups'").item() == 400


def test_als_internal_interactions_match_local_recall_and_store_vectors(local, spark, tmp_path):
    internal = copy_warehouse(local, tmp_path, spark)
    config = {"factors": 8, "sweeps": 5}

    def evaluate_recall(warehouse):
        runs = warehouse.evaluate("als", "shows", set=config, test_users=0.5, rerun=True)
        return runs.filter(metric="recall", subset="all").row(0, named=True)

    expected = evaluate_recall(local)
    # Two seeds of the local fit differ by about as much.
    assert evaluate_recall(internal)["value"] == pytest.approx(
        expected["value"], abs=(expected["high"] - expected["low"]) / 4
    )
    internal.train("als", "als", "shows", set=config | {"sweeps": 1})
    without_spark = hiersql.connect(internal.path)
    assert (
        without_spark.sql("SELECT served FROM recommenders WHERE recommender = 'als'").item()
        == "stored vectors"
    )
    assert without_spark.sql("SELECT id FROM recommend('als', 'u3')").equals(
        without_spark.recommend("als", ["u3"])[["id"]]
    )


@pytest.mark.parametrize(
    ("max_lineage_sweeps", "tolerance"), [(3, 1e-3), (2, 0.2)], ids=["continuous", "restarted"]
)
def test_als_title_vectors_match_local(local, external, monkeypatch, max_lineage_sweeps, tolerance):
    monkeypatch.setattr("hiersql.backends.spark.als._MAX_LINEAGE_SWEEPS", max_lineage_sweeps)
    gram_matrices = []

    def capture_title_vectors(db, name, target, recommender, **options):
        # Dot products do not depend on the basis of the vectors.
        vectors = recommender.trained.scorer.title_vectors
        gram_matrices.append(vectors @ vectors.T)
        save_recommender(db, name, target, recommender, **options)

    monkeypatch.setattr("hiersql.serving.training.save_recommender", capture_title_vectors)
    for warehouse in (local, external):
        warehouse.train("factors", "als", "shows", set={"factors": 8, "sweeps": 3, "steps": 2})
        warehouse.drop(recommender="factors")
    expected, actual = gram_matrices
    assert np.linalg.norm(actual - expected) < tolerance * np.linalg.norm(expected)


def test_erased_user_gets_no_list_and_is_counted_by_later_load(
    local, external, spark, data_directory, tmp_path
):
    local_copy = copy_warehouse(local, tmp_path, None)
    external_copy = copy_warehouse(external, tmp_path, spark)
    row_counts = []
    for warehouse in (local_copy, external_copy):
        warehouse.erase("u1")
        warehouse.train("hits", "popular")
    lists = external_copy.recommend("hits")
    assert "u1" not in lists["user_id"]
    assert_frame_equal(lists, local_copy.recommend("hits"), check_exact=True)
    for warehouse in (local_copy, external_copy):
        summary = warehouse.load(data_directory / "log", replace=True)
        row_counts.append(summary.select("rows", "loaded", "duplicate", "erased").sum().row(0, named=True))
        assert warehouse.sql("FROM _hiersql.user_keys WHERE user_id = 'u1'").is_empty()
    assert row_counts[1] == row_counts[0]
    assert row_counts[1]["erased"] > 0
    query = "FROM _hiersql.fingerprints ORDER BY ALL"
    assert_frame_equal(external_copy.sql(query), local_copy.sql(query))


def test_train_during_erase_stores_nothing(external, spark, tmp_path, monkeypatch):
    # This import needs pyspark, which collection does not.
    from hiersql.backends.spark import estimators

    warehouse = copy_warehouse(external, tmp_path, spark)
    fit_on_cluster = estimators.fit_on_cluster

    def fit_during_erase(*arguments):
        warehouse.erase("u1")
        return fit_on_cluster(*arguments)

    monkeypatch.setattr(estimators, "fit_on_cluster", fit_during_erase)
    with pytest.raises(HiersqlError, match="erased while"):
        warehouse.train("interrupted", "popular")
    assert warehouse.sql("FROM recommenders WHERE recommender = 'interrupted'").is_empty()


def test_delisted_item_former_user_and_zero_weight_event_match_local(
    local, external, spark, data_directory, tmp_path
):
    local_copy = copy_warehouse(local, tmp_path, None)
    external_copy = copy_warehouse(external, tmp_path, spark)
    local_copy.train("home", "item_knn", "shows")
    films = local_copy.recommend("home").filter(kind="item")
    delisted_id = films["id"].mode().min()
    dislikes = (
        films.filter(pl.col("id") != delisted_id).unique("user_id", keep="first").select("user_id", "id")
    )
    latest_time = local.sql("SELECT max(time) FROM interactions").item()
    dislikes.select("user_id", item_id="id", time=latest_time).write_parquet(tmp_path / "dislikes.parquet")
    items = pl.read_parquet(data_directory / "items.parquet").filter(
        pl.col("item_id").cast(pl.String) != delisted_id
    )
    users = pl.read_parquet(data_directory / "users.parquet").filter(pl.col("user_id") != "u2")
    for warehouse in (local_copy, external_copy):
        warehouse.load({"dislike": tmp_path / "dislikes.parquet"}, append=True, event_weights={"dislike": 0})
        warehouse.load(items=items, users=users, replace=True)
        warehouse.train("home", "item_knn", "shows")
    lists = external_copy.recommend("home")
    assert_frame_equal(lists, local_copy.recommend("home"), check_exact=True)
    assert "u2" in films["user_id"] and "u2" not in lists["user_id"]
    assert lists.filter(kind="item", id=delisted_id).is_empty()
    assert lists.filter(kind="item").join(dislikes, on=["user_id", "id"]).is_empty()
    assert_same_runs(local_copy, external_copy, "popular", "shows")
    assert_same_runs(local_copy, external_copy, "popular", "shows", protocol="time")


def assert_same_tuning(local, other, name):
    for query in (
        "SELECT * EXCLUDE (seconds, run_id) FROM trials ORDER BY trial",
        "SELECT metric, subset, value FROM metrics WHERE run_id IN (SELECT run_id FROM trials) ORDER BY ALL",
        f"SELECT model, params FROM recommenders WHERE recommender = '{name}'",
        f"FROM recommend_for('{name}', ['1', '2'])",
    ):
        expected = local.sql(query).select(cs.exclude(cs.temporal()))
        assert expected.height
        assert_frame_equal(other.sql(query).select(expected.columns), expected, rel_tol=0, abs_tol=1e-9)
    users = ["u1", "u7", "nobody"]
    assert_frame_equal(other.recommend(name, users), local.recommend(name, users))


@pytest.fixture
def small_driver(monkeypatch):
    """The driver has memory for two thirds of the 12,000 interactions."""
    from hiersql.backends.spark import driver

    def check_available_memory(required_bytes, description, hint):
        if required_bytes > 8000 * driver.BYTES_PER_ROW:
            raise HiersqlError(f"{description} would need too much memory. {hint}")

    monkeypatch.setattr(driver, "check_available_memory", check_available_memory)
    monkeypatch.setattr("hiersql.backends.spark.costs._SEARCH_BYTES_PER_ROW", get_available_memory() / 4000)


def test_cli_tune_matches_local(local, external, spark, tmp_path, cli):
    local, external = copy_warehouse(local, tmp_path, None), copy_warehouse(external, tmp_path, spark)
    search = ("tuned", "--target", "shows", "--model", "item_knn,rp3beta", "--trials", 4, "--budget", "1h")
    cli("tune", local.path, *search)
    cli("tune", external.path, *search, *SPARK_OPTIONS)
    assert_same_tuning(local, external, "tuned")


def test_tune_blend_on_sample_matches_local_without_whole_log_on_driver(
    local, external, spark, tmp_path, monkeypatch, small_driver
):
    local, external = copy_warehouse(local, tmp_path, None), copy_warehouse(external, tmp_path, spark)
    monkeypatch.setattr("hiersql.tuning.sampling.compute_sampled_user_count", lambda *arguments: 100)
    params = {"members": "rp3beta+popular", "examples": 2000, "periods": 1, "live_model": "popular"}
    for warehouse in (local, external):
        warehouse.tune("tuned", model="blend", set=params, protocol="time", trials=1, budget="1h")
    assert external.sql("SELECT model FROM trials WHERE chosen").item() == "blend"
    assert_same_tuning(local, external, "tuned")


def test_project_tune_passes_over_model_beyond_driver_memory(external, spark, tmp_path, small_driver):
    path = copy_warehouse(external, tmp_path, spark).path
    (tmp_path / "job.toml").write_text(
        f'warehouse = "{path.name}"\nmaster = "{MASTER}"\n'
        '[[tune]]\nname = "tuned"\nmodel = "markov"\ntrials = 1\nbudget = "1h"\nprotocol = "last"\n'
    )
    trials = hiersql.run(tmp_path / "job.toml").sql("FROM trials ORDER BY trial")
    assert trials.select("model", "status", "chosen").unique(maintain_order=True).rows() == [
        ("popular", "completed", True),
        ("markov", "over_budget", False),
    ]
    assert trials["note"][1].startswith("Fitting markov to")
    assert json.loads(trials["validation"][0])["sampled_users"] < 200


def test_hadoop_file_system_creates_renames_and_deletes(spark, tmp_path):
    old_url, new_url = f"file:{tmp_path}/old name", f"file:{tmp_path}/new name"
    file_system = HadoopFileSystem(spark.sparkContext, old_url)
    assert not file_system.exists(old_url)
    file_system.create_empty_file(f"{old_url}/marker")
    assert file_system.rename(old_url, new_url)
    assert file_system.count_entries(new_url) == 1
    assert (tmp_path / "new name" / "marker").read_bytes() == b""
    file_system.delete_recursively(new_url)
    assert not list(tmp_path.iterdir())


def test_load_new_files_need_append_and_changed_files_raise(spark, tmp_path):
    def write_events(name, users, percent):
        rows = {"user": users, "item": [7] * len(users), "portion": percent, "title": f"Seven of {name}"}
        path = tmp_path / "log" / f"event={name}" / "part.parquet"
        path.parent.mkdir(parents=True, exist_ok=True)
        pl.DataFrame(rows).with_columns(time=pl.datetime(2024, 1, len(users), time_unit="ns")).write_parquet(
            path
        )

    write_events("view", ["007", "7", None], [90, 40, 100])
    warehouse = hiersql.connect(tmp_path / "w.duckdb", engine=spark)
    assert warehouse.load(f"file://{tmp_path}/log").select("loaded", "anonymous").rows() == [(2, 1)]
    assert warehouse.sql("FROM items").rows() == [("7", "Seven of view", True)]
    write_events("buy", ["8"], [60])
    user_count_query = "SELECT DISTINCT user_count FROM _hiersql.trained_titles"
    warehouse.train("hits", "popular")
    assert warehouse.sql(user_count_query).item() == 1
    assert warehouse.load(tmp_path / "log", append=True)["loaded"].to_list() == [1]
    assert warehouse.sql("SELECT stale FROM recommenders").item()
    assert warehouse.sql("SELECT event, interactions FROM event_kinds ORDER BY 1").rows() == [
        ("buy", 1),
        ("view", 2),
    ]
    write_events("buy", ["8", "9"], [60, -5])
    before = warehouse.path.read_bytes()
    with pytest.raises(HiersqlError, match=r"event=buy/part\.parquet has changed"):
        warehouse.train("hits", "popular")
    with pytest.raises(
        HiersqlError, match=r"^\S+part\.parquet: 1 row cannot be read \(row 2: negative portion"
    ):
        warehouse.load(tmp_path / "log", replace=True)
    assert warehouse.path.read_bytes() == before


def make_custom_model(on_score):
    """Return a model that scores like `popular`, and calls `on_score` in the process that scores."""

    @dataclass(frozen=True)
    class CallbackScorer(PopularityScorer):
        def score_leave_one_out(self, batch):
            on_score()
            return super().score_leave_one_out(batch)

    class CustomPopular(Popular):
        name = "custom"

        def fit(self, data, seed):
            return CallbackScorer(super().fit(data, seed).user_counts)

    return CustomPopular()


def test_evaluate_failed_job_leaves_warehouse_unchanged(external):
    before = external.path.read_bytes()
    with pytest.raises(HiersqlError, match=r"^An executor failed: ZeroDivisionError: division by zero\.$"):
        external.evaluate(make_custom_model(lambda: 1 / 0), "shows")
    assert external.path.read_bytes() == before


def test_evaluate_after_executor_loss_matches_local(local, external, tmp_path):
    """The executor holds shuffled and persisted partitions, which Spark must recompute from the files."""
    marker_path = tmp_path / "killed"

    def kill_parent_executor():
        with suppress(FileExistsError), marker_path.open("x") as marker_file:
            executor = next(parent for parent in psutil.Process().parents() if parent.name() == "java")
            marker_file.write(" ".join(executor.cmdline()))
            marker_file.flush()
            executor.kill()
            os._exit(1)

    columns = ["subset", "metric", "value"]
    actual = external.evaluate(make_custom_model(kill_parent_executor), "shows")[columns]
    assert "CoarseGrainedExecutorBackend" in marker_path.read_text()
    assert_frame_equal(actual, local.evaluate("popular", "shows")[columns], check_exact=True)


@pytest.mark.parametrize("user_column", ["user", "customer_id"])
def test_load_parquet_columns_win_over_directories(spark, tmp_path, user_column):
    for event, user in (("page%2Fview a+b", "a"), ("order", "b")):
        directory = tmp_path / "log" / "user=alice" / f"event={event}"
        directory.mkdir(parents=True)
        pl.DataFrame({user_column: [user], "item": [1]}).write_parquet(directory / "0.parquet")
    warehouse = hiersql.connect(tmp_path / "w.duckdb", engine=spark)
    warehouse.load(tmp_path / "log")
    assert warehouse.sql("SELECT user_id FROM users ORDER BY ALL").rows() == [("a",), ("b",)]
    assert warehouse.sql("SELECT event FROM event_kinds ORDER BY ALL").rows() == [
        ("order",),
        ("page/view a+b",),
    ]


def test_load_external_ratings_and_inferred_columns_match_local(spark, tmp_path):
    row = pl.int_range(600)
    log = pl.select(
        user=pl.when(row % 50 == 0).then(pl.lit("NULL")).otherwise((row % 37).cast(pl.String)),
        item=row % 23,
        overall=1 + row * 7 % 10,
        unixReviewTime=1_700_000_000 + 3600 * row + 50_000_000 * (row == 599),
    )
    log.write_parquet(tmp_path / "first.parquet")
    # On a scale of its own, this file would have no dislike.
    log.filter(pl.col("overall").is_in([3, 4, 5])).head(20).with_columns(item=99).write_parquet(
        tmp_path / "day.parquet"
    )
    local = hiersql.connect(tmp_path / "local.duckdb")
    external = hiersql.connect(tmp_path / "external.duckdb", engine=spark)
    for warehouse in (local, external):
        warehouse.load(tmp_path / "first.parquet")
        warehouse.load(tmp_path / "day.parquet", append=True)
    for query in ("FROM _hiersql.fingerprints ORDER BY ALL", "FROM event_kinds", "FROM _hiersql.time_limit"):
        assert local.sql(query).height
        assert_frame_equal(external.sql(query), local.sql(query))
    assert_same_runs(local, external, "popular", protocol="time")
