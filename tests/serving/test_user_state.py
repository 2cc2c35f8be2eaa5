"""Which users a write scores again, and what is served while their stored state is out of date."""

import json
import subprocess
import sys
from dataclasses import dataclass

import duckdb
import polars as pl
import pytest
from data.format_1.fixture import extract_file
from fixtures.custom_models import CUSTOM_MODELS, CustomDense, MixedScorer
from fixtures.streaming import (
    append_interactions,
    assert_lists_equal,
    get_lists_with_parity_check,
    get_streaming_tables,
    get_titles,
    make_streaming_warehouse,
    recommend_in_sql,
    run_sql,
)

import hiersql
from hiersql.models.baselines.demographic import DemographicScorer


@pytest.fixture(autouse=True)
def custom_models(monkeypatch):
    monkeypatch.setattr(hiersql.models, "_registered", CUSTOM_MODELS)


@pytest.fixture
def streaming(tmp_path):
    return make_streaming_warehouse(tmp_path)


def run_command(*arguments):
    """Run the command line in a process that has not imported the custom models."""
    process = subprocess.run(
        [sys.executable, "-m", "hiersql", *map(str, arguments)], capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    return process


def write_views(directory, user_ids):
    path = directory / "views.csv"
    pl.DataFrame({"user_id": user_ids, "item_id": "3", "portion": 1.0, "time": "2026-01-01"}).write_csv(path)
    return path


def count_outdated_users(warehouse):
    return run_sql(warehouse, "SELECT outdated_users FROM recommenders WHERE recommender = 'home'").item()


def get_stale_user_ids(warehouse):
    return set(run_sql(warehouse, "SELECT user_id FROM recommendations WHERE stale")["user_id"])


@pytest.mark.costly
def test_load_scores_only_the_users_that_it_changes(streaming, monkeypatch):
    streaming.train("home", "demographic", "shows", set={"min_users": 5})
    scores, scored_keys = DemographicScorer.scores, []
    monkeypatch.setattr(
        DemographicScorer,
        "scores",
        lambda scorer, data: scored_keys.extend(data.user_keys) or scores(scorer, data),
    )

    def pop_scored_ids():
        ids = dict(streaming.sql("SELECT user_key, user_id FROM _hiersql.user_keys").rows())
        scored_ids = sorted(ids[key] for key in scored_keys)
        scored_keys.clear()
        return scored_ids

    interactions, items, users = get_streaming_tables()
    new_rows = interactions.head(2).with_columns(user_id=pl.Series(["u7", "new"]))
    streaming.load(pl.concat([interactions, new_rows]), append=True)
    assert pop_scored_ids() == ["new", "u7"]
    streaming.load(users=users.with_columns(age=pl.col("age") + (pl.col("user_id") == "u9")), replace=True)
    assert pop_scored_ids() == ["u9"]
    streaming.load(
        items=items.filter(pl.col("series").is_not_null()).head(1).with_columns(item_id=pl.lit("finale")),
        append=True,
    )
    assert pop_scored_ids() == []


@pytest.mark.costly
def test_append_of_several_row_groups_finds_its_users(streaming):
    streaming.recommend("shows")
    for count, prefix in ((300_000, 1), (200_000, 2)):
        streaming.recommend("shows")
        streaming.load(
            f"SELECT 'u{prefix}' || range % 3 AS user_id, '3' AS item_id, 1.0 AS portion, "
            f"TIMESTAMP '2026-01-01' + to_seconds(range) AS time FROM range({count})",
            append=True,
        )
        assert get_stale_user_ids(streaming) == {f"u{prefix}{digit}" for digit in range(3)}


@pytest.mark.costly
def test_scorer_failure_rolls_the_append_back(streaming, monkeypatch):
    streaming.train("home", "custom_dense", "shows")
    expected = recommend_in_sql(streaming, "home")
    monkeypatch.setattr(MixedScorer, "scores", lambda scorer, data: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        append_interactions(streaming, "u1", expected["id"][:1])
    assert streaming.sql("FROM interactions WHERE time >= '2026-01-01'").is_empty()
    assert recommend_in_sql(streaming, "home").equals(expected)


@pytest.mark.costly
def test_load_that_removes_a_needed_column_serves_the_live_model(streaming, tmp_path, caplog):
    streaming.train("home", "demographic", "shows", set={"columns": "sex", "min_users": 5})
    users = get_streaming_tables()[2]
    streaming.load(users=users.drop("sex"), replace=True)
    assert "'home' serves 80 users from its live model" in caplog.text
    expected = get_lists_with_parity_check(streaming, "home", ["u1"])
    assert set(expected["source"]) == {"item_knn"}
    assert_lists_equal(streaming.recommend("home").filter(user_id="u1").head(5), expected.head(5))
    with hiersql.open_recommender(streaming.publish(tmp_path / "live.duckdb"), "home") as recommender:
        assert [row["id"] for row in recommender.recommend("u1", top_n=5)] == expected["id"].to_list()[:5]
    streaming.load(users=users, replace=True)
    assert set(get_lists_with_parity_check(streaming, "home", ["u1"])["source"]) == {"demographic"}


@pytest.mark.costly
@pytest.mark.parametrize("model_name", ["custom_dense", "custom_factors"])
def test_append_without_custom_class_serves_the_live_model_until_recommend(streaming, tmp_path, model_name):
    streaming.train("home", model_name, "shows")
    streaming.train("knn", "item_knn", "shows")
    untouched = recommend_in_sql(streaming, "home", ["u7"])
    process = run_command(
        "load", streaming.path, "--interactions", write_views(tmp_path, ["u1", "new"]), "--append"
    )
    assert "2 users from its live model" in " ".join(process.stderr.split())
    assert count_outdated_users(streaming) == 2
    assert streaming.sql("FROM embeddings WHERE kind = 'user' AND id = 'u1'").is_empty()
    assert recommend_in_sql(streaming, "home", ["u7"]).equals(untouched)

    for user_id in ("u1", "u7"):
        printed = run_command(
            "recommend", streaming.path, "home", "--user", user_id, "--format", "json"
        ).stdout
        assert_lists_equal(pl.DataFrame(json.loads(printed)), recommend_in_sql(streaming, "home", [user_id]))
    assert_lists_equal(
        recommend_in_sql(streaming, "home", ["u1"]), recommend_in_sql(streaming, "knn", ["u1"])
    )

    streaming.recommend("home")
    assert count_outdated_users(streaming) == 0
    assert get_lists_with_parity_check(streaming, "home", ["u1", "new"])["source"][0] == model_name


@pytest.mark.costly
def test_delisting_without_custom_class_keeps_the_other_candidates(streaming, tmp_path):
    streaming.train("home", "custom_dense", "shows")
    titles = get_titles(recommend_in_sql(streaming, "home", ["u1"], 11))
    removed = next(title for title in titles if title[0] == "item")
    streaming.hierarchy("genres", attribute="genres")
    get_streaming_tables()[1].filter(pl.col("item_id") != removed[1]).write_parquet(
        tmp_path / "items.parquet"
    )
    run_command("load", streaming.path, "--items", tmp_path / "items.parquet", "--replace")
    assert get_titles(recommend_in_sql(streaming, "home", ["u1"])) == [
        title for title in titles if title != removed
    ]
    assert count_outdated_users(streaming) == 0


@pytest.mark.costly
def test_append_without_stored_state_imports_no_model(streaming, tmp_path):
    for model_name in ("popular", "svd"):
        streaming.train(model_name, model_name, "shows")
    streaming.recommend("shows")
    code = "import sys, hiersql; hiersql.connect(sys.argv[1]).load(sys.argv[2], append=True); print(*sys.modules)"
    arguments = [sys.executable, "-c", code, streaming.path, write_views(tmp_path, ["u1"])]
    modules = set(subprocess.run(arguments, capture_output=True, text=True, check=True).stdout.split())
    assert not modules & {"scipy", "numba", "jinja2", "hiersql.models.base", "hiersql.recommender"}
    assert get_stale_user_ids(streaming) == {"u1"}


@pytest.mark.costly
@pytest.mark.parametrize("name", ["shows", None])
def test_changed_item_column_makes_lists_under_pin_or_warehouse_rule_stale(streaming, name):
    streaming.rules(name, pin="SELECT item_id, 1 AS rank FROM items WHERE language = 'xx'")
    user_ids = set(streaming.recommend("shows")["user_id"])
    streaming.load(items=pl.DataFrame({"item_id": ["1"], "language": "xx"}), append=True)
    assert get_stale_user_ids(streaming) == user_ids


def test_stored_lists_are_marked_stale_and_kept(streaming, tmp_path, caplog):
    expected = streaming.recommend("shows")
    assert get_stale_user_ids(streaming) == set()
    append_interactions(streaming, "u7", ["3"])
    assert get_stale_user_ids(streaming) == {"u7"}
    assert pl.read_parquet(streaming.export("shows", "lists", tmp_path / "lists.parquet")).equals(expected)
    assert "1 exported list changed" in caplog.text


@pytest.mark.costly
def test_append_during_training_is_reflected_in_stored_state(streaming):
    @dataclass(frozen=True)
    class HistoryScorer(hiersql.Fitted):
        def scores(self, data):
            return hiersql.Dense(lambda start, stop: data.ratings[start:stop].toarray())

    class Interrupted(CustomDense):
        def fit(self, data, seed):
            append_interactions(streaming, "new", ["3"])
            return HistoryScorer()

    streaming.train("home", Interrupted(recommend_seen=True), "shows")
    assert recommend_in_sql(streaming, "home", ["new"], 1)["id", "source"].rows() == [("3", "custom_dense")]


@pytest.mark.costly
def test_erase_and_drop_reach_auxiliary_models(streaming):
    streaming.drop(recommender="shows")
    streaming.train("home", "als", "shows", set={"factors": 4, "live_model": "user_knn(k=5)"})
    user_key = streaming.sql("SELECT user_key FROM _hiersql.user_keys WHERE user_id = 'u7'").item()
    query = f"SELECT count(*) FROM _hiersql.trained_ratings WHERE user_key = {user_key}"
    assert streaming.sql(query).item() > 0
    streaming.erase("u7")
    assert streaming.sql(query).item() == 0
    with streaming.store.read() as db:
        scorer = hiersql.serving.repository.load_recommender(db, "home").live_model.trained.scorer
    assert user_key not in scorer.user_keys
    streaming.drop(recommender="home")
    for table in ("auxiliary_models", "model_arrays", "trained_titles", "trained_ratings"):
        assert streaming.sql(f"FROM _hiersql.{table}").is_empty()


@pytest.mark.costly
def test_export_embeddings_of_model_without_vectors_equals_svd(streaming, tmp_path, caplog):
    for model_name in ("popular", "svd"):
        streaming.train(model_name, model_name, "shows", set={"c": 0.3})
    actual, expected = (
        pl.read_parquet(streaming.export(name, "embeddings", tmp_path / f"{name}.parquet"))
        for name in ("popular", "svd")
    )
    assert actual.equals(expected)
    assert caplog.text.count("Exporting those of svd") == 1


@pytest.mark.costly
def test_custom_live_model_is_served_without_its_class(streaming):
    streaming.train("home", "als", "shows", set={"factors": 4, "live_model": "custom_weights(beta=0.5)"})
    query = "FROM recommend_for('home', ['1', '2'])"
    expected = run_sql(streaming, query)
    run_command("rules", streaming.path, "home", "--boost", "SELECT item_id, 1 AS boost FROM items")
    assert run_sql(streaming, query).equals(expected)
    assert expected["source"][0] == "custom_weights"


@pytest.mark.costly
def test_upgrade_without_ratings_stores_an_empty_live_model(tmp_path, caplog):
    path = extract_file("warehouse.duckdb", tmp_path)
    with duckdb.connect(path) as client:
        client.execute("DELETE FROM _hiersql.targets WHERE target = 'shows'")
    warehouse = hiersql.connect(path)
    assert warehouse.sql("SELECT live_model FROM recommenders WHERE recommender = 'als'").item() == "item_knn"
    assert "'als' gets an empty live model" in caplog.text
    assert warehouse.sql("FROM recommend_for('blend', ['001'])")["source"][0] == "item_knn"


@pytest.mark.costly
def test_upgrade_of_appended_format_1_warehouse_refreshes_or_withholds_state(tmp_path):
    path = extract_file("warehouse.duckdb", tmp_path)
    with duckdb.connect(path) as client:
        # What an append of format 1 did.
        client.execute(
            "INSERT INTO _hiersql.interactions SELECT user_key, item_key, 1, '2024-03-01', 'play' "
            "FROM _hiersql.user_keys, _hiersql.item_keys WHERE user_id = 'viewer-000' AND item_id LIKE '10_';"
            "UPDATE _hiersql.fingerprints SET fingerprint = '1' || fingerprint WHERE part = 'interactions'"
        )
    run_command("info", path)
    warehouse = hiersql.connect(path)
    for name in ("als", "next_item", "blend", "selector", "demographic"):
        get_lists_with_parity_check(warehouse, name, ["viewer-000", "viewer-001"])
    outdated = warehouse.sql("SELECT recommender FROM recommenders WHERE outdated_users > 0 ORDER BY 1")
    assert outdated["recommender"].to_list() == ["custom_dense", "custom_factors", "selector_fallback"]
    assert set(recommend_in_sql(warehouse, "custom_dense", ["viewer-000"])["source"]) == {"item_knn"}
    assert warehouse.sql("SELECT bool_and(stale) FROM recommendations").item()
