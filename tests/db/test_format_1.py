"""A warehouse and a published copy that the release of format 1 wrote, opened by this version."""

import json
import shutil
import subprocess
import sys
from contextlib import contextmanager

import duckdb
import numpy as np
import polars as pl
import pytest
from data.format_1 import fixture
from data.format_1.custom_models import CUSTOM_MODELS
from data.format_1.expected_changes import ExpectedChange
from data.format_1.fixture import extract_file, find_differences, get_result_names, read_expected
from data.format_1.results import run_python, run_sql
from fixtures.contents import copy_warehouse, query_user_objects, read_table_rows
from fixtures.marks import mark_costly
from scipy.sparse import issparse

import hiersql
from hiersql import HiersqlError
from hiersql.db import migrations
from hiersql.db.format import FORMAT_VERSION
from hiersql.db.migrations.scorer_tags import FORMAT_1_CLASSES
from hiersql.models import BUILT_IN_MODELS
from hiersql.serving.repository import load_recommender
from hiersql.serving.serialization import iter_scorer_nodes

ERASED_USER_ID = "Qz7#kW@9vX"
RECOMMENDER_NAMES = [name.split("/")[1] for name in get_result_names("python/*/recommend")]


@pytest.fixture
def custom_models(monkeypatch):
    monkeypatch.setattr(hiersql.models, "_registered", {model.name: model for model in CUSTOM_MODELS})


@pytest.fixture(scope="module")
def migrated(tmp_path_factory):
    """Migrated with no custom model registered, as by the command line. Change only copies of it."""
    warehouse = hiersql.connect(extract_file("warehouse.duckdb", tmp_path_factory.mktemp("format_1")))
    warehouse.info()
    assert read_format_version(warehouse.path) == FORMAT_VERSION
    return warehouse


@pytest.fixture
def published_path(tmp_path):
    return extract_file("published.duckdb", tmp_path)


def run_command(*arguments):
    """Run the command line in a process that has not imported the custom models."""
    process = subprocess.run([sys.executable, "-m", "hiersql", *arguments], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process.stdout


@contextmanager
def hold_read_lock(path):
    code = "import duckdb, sys; client = duckdb.connect(sys.argv[1], read_only=True); print(1, flush=True); input()"
    with subprocess.Popen(
        [sys.executable, "-c", code, path], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as reader:
        assert reader.stdout.readline()
        yield
        reader.communicate(b"\n")


def read_format_version(path):
    with duckdb.connect(path, read_only=True) as client:
        return client.execute("SELECT format_version FROM _hiersql.format").fetchall()[0][0]


def read_trees(warehouse):
    rows = warehouse.sql("SELECT recommender, fields FROM _hiersql.recommenders").rows()
    return {name: json.loads(tree) for name, tree in rows}


def assert_sql_results_match(path, pattern):
    with duckdb.connect(path, read_only=True) as client:
        for name in get_result_names(pattern):
            assert find_differences(name, run_sql(client, read_expected()[name]["request"])) == [], name


def assert_python_results_match(warehouse, pattern):
    for name in get_result_names(pattern):
        assert find_differences(name, run_python(warehouse, read_expected()[name]["request"])) == [], name


def test_fixture_covers_every_scorer_of_format_1(migrated):
    trees = read_trees(migrated)
    tags = {node["tag"] for tree in trees.values() for node in iter_scorer_nodes(tree) if "tag" in node}
    assert tags == {tag for tag, _ in FORMAT_1_CLASSES.values()}
    assert len(set(migrated.sql("FROM recommenders")["model"]) & set(BUILT_IN_MODELS)) == 14
    assert (trees["blend"]["tag"], trees["blend_fallback"]["tag"]) == ("blend", "single_member")
    assert trees["selector"]["fields"]["is_classifier_enabled"]
    assert trees["selector_fallback"]["fields"]["feature_encoder"] is None
    assert [trees[name]["class"] for name in ("custom_factors", "custom_dense")] == ["Projection", "Counts"]


@pytest.mark.costly
@pytest.mark.parametrize("recommender", RECOMMENDER_NAMES)
def test_recommend_after_migration_matches_format_1(migrated, custom_models, recommender):
    assert_python_results_match(migrated, f"python/{recommender}/*")


@pytest.mark.parametrize("recommender", mark_costly(RECOMMENDER_NAMES, quick_count=6))
def test_serving_macros_after_migration_match_format_1(migrated, recommender):
    assert_sql_results_match(migrated.path, f"sql/{recommender}/*")


@pytest.mark.parametrize("name", get_result_names("view/*"))
def test_view_after_migration_matches_format_1(migrated, name):
    assert_sql_results_match(migrated.path, name)


def test_migration_keeps_user_objects(migrated, tmp_path):
    assert query_user_objects(migrated.path) == query_user_objects(extract_file("warehouse.duckdb", tmp_path))


def test_migration_removes_feature_ranges_from_selector(migrated, tmp_path):
    """The range of the column `age` holds the values of the youngest and of the oldest user."""
    query = "SELECT fields LIKE '%[20:66]%' FROM _hiersql.recommenders WHERE recommender = 'selector'"
    with duckdb.connect(extract_file("warehouse.duckdb", tmp_path), read_only=True) as client:
        assert client.execute(query).fetchall() == [(True,)]
    assert not migrated.sql(query).item()


def test_migration_failure_leaves_file_unchanged(tmp_path, monkeypatch):
    path = extract_file("warehouse.duckdb", tmp_path)
    original_bytes = path.read_bytes()
    # This step runs after all others have written.
    steps = [*migrations.PYTHON_STEPS[2], lambda db: db.run_user_query("SELECT error('disk failure')")]
    monkeypatch.setitem(migrations.PYTHON_STEPS, 2, steps)
    with pytest.raises(HiersqlError, match="disk failure"):
        hiersql.connect(path).info()
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_bytes() == original_bytes


@pytest.mark.costly
def test_load_train_and_evaluate_after_migration_succeed(migrated, tmp_path):
    warehouse = copy_warehouse(migrated, tmp_path)
    last_run_id = warehouse.sql("SELECT max(run_id) FROM runs").item()
    loaded_rows = warehouse.sql("FROM interactions ORDER BY time DESC LIMIT 20")
    assert warehouse.load(loaded_rows, append=True)["duplicate"].item() == 20
    warehouse.train("item_knn", "item_knn", "shows", set={"k": 10, "beta": 0.25})
    assert_python_results_match(warehouse, "python/item_knn/*")
    warehouse.load(loaded_rows.head(3).with_columns(user_id=pl.lit("new-user")), append=True)
    assert warehouse.sql("FROM recommenders")["stale"].all()
    assert warehouse.recommend("item_knn", user="new-user", top_n=1)["source"].item() == "item_knn"
    metrics = warehouse.evaluate("item_knn", "shows", protocol="time").filter(subset="all", metric="recall")
    assert metrics["run_id"].item() == last_run_id + 1
    assert metrics["value"].item() > 0.2


def load_scorer(warehouse, name):
    with warehouse.store.read() as db:
        return load_recommender(db, name).trained.scorer


def get_per_user_values(warehouse):
    """Return the user keys and the per-user matrices of each stored scorer that has any."""
    selector, blend = load_scorer(warehouse, "selector"), load_scorer(warehouse, "blend").candidate_generator
    fallback_members = [member.scorer for member in load_scorer(warehouse, "selector_fallback").members]
    scorers = [
        (load_scorer(warehouse, name), ["user_vectors"])
        for name in ("svd", "funk_svd", "als", "word2vec", "next_item", "custom_factors")
    ]
    scorers += [
        (load_scorer(warehouse, "user_knn"), ["ratings"]),
        (load_scorer(warehouse, "custom_dense"), ["ratings", "user_weights"]),
        (load_scorer(warehouse, "blend_fallback").members[0].scorer, ["ratings"]),
        (selector, ["user_ndcgs"]),
        (selector.members[3].scorer, ["ratings"]),
        (fallback_members[0], ["ratings", "user_weights"]),
        (fallback_members[1], ["user_vectors"]),
        (blend.members[3].scorer, ["user_vectors"]),
        (blend.feature_extractors[2], ["recency_weights", "history_lengths"]),
    ]
    values = [(scorer.user_keys, getattr(scorer, name)) for scorer, names in scorers for name in names]
    return [(keys, rows.toarray() if issparse(rows) else rows) for keys, rows in values]


@pytest.mark.costly
def test_erase_on_format_1_removes_user_from_bytes_and_scorers(migrated, custom_models, tmp_path):
    path = extract_file("warehouse.duckdb", tmp_path)
    user_key = migrated.sql(
        "SELECT user_key FROM _hiersql.user_keys WHERE user_id = $id", id=ERASED_USER_ID
    ).item()
    assert ERASED_USER_ID.encode() in path.read_bytes()
    run_command("erase", path, "--user", ERASED_USER_ID)
    assert list(tmp_path.iterdir()) == [path]
    assert ERASED_USER_ID.encode() not in path.read_bytes()
    assert ERASED_USER_ID not in str(read_table_rows(path))
    erased = hiersql.connect(path)
    for (old_keys, old_rows), (keys, rows) in zip(
        get_per_user_values(migrated), get_per_user_values(erased), strict=True
    ):
        is_erased = old_keys == user_key
        assert old_rows[is_erased].any()
        assert user_key not in keys and not rows[is_erased].any()
        np.testing.assert_array_equal(rows[~is_erased], old_rows[~is_erased])
    for table in ("trained_ratings", "user_vectors", "candidates", "recommendations"):
        query = f"SELECT count(*) FROM _hiersql.{table} WHERE user_key = {user_key}"
        assert migrated.sql(query).item() > erased.sql(query).item() == 0
    assert_python_results_match(erased, "python/als/*")


def test_command_line_without_custom_class_uses_generic_scorer(migrated):
    """The custom class has the name of format 1's svd scorer, which would compute other scores."""
    stdout = run_command(
        "recommend", migrated.path, "custom_factors", "--user", "viewer-002", "--format", "json"
    )
    expected = read_expected()["python/custom_factors/recommend"]
    expected_rows = pl.DataFrame(expected["rows"], expected["columns"], orient="row").filter(
        user_id="viewer-002"
    )
    rows = pl.DataFrame(json.loads(stdout))
    assert rows["id"].to_list() == expected_rows["id"].to_list()
    assert rows["score"].to_list() == pytest.approx(expected_rows["score"].to_list(), rel=1e-4)


@pytest.mark.parametrize("pattern", ["sql/item_knn/*", pytest.param("sql/*", marks=pytest.mark.costly)])
def test_published_copy_in_plain_client_matches_format_1(published_path, pattern):
    assert_sql_results_match(published_path, pattern)


@pytest.mark.costly
def test_published_copy_with_other_reader_serves_unmodified(published_path, cli, caplog):
    original_bytes = published_path.read_bytes()
    published_path.chmod(0o444)
    with hold_read_lock(published_path):
        for recommender in ("als", "rules", "demographic"):
            assert_python_results_match(hiersql.connect(published_path), f"python/{recommender}/*")
        assert caplog.text.count("reads a migrated temporary copy") == 1
        arguments = ("--user", "viewer-000", "--format", "json")
        printed_rows = json.loads(cli("recommend", published_path, "als", *arguments).out)
    expected_rows = read_expected()["python/als/recommend"]["rows"][:10]
    assert [row["id"] for row in printed_rows] == [row[3] for row in expected_rows]
    assert list(published_path.parent.iterdir()) == [published_path]
    assert published_path.read_bytes() == original_bytes


@pytest.mark.costly
def test_publish_replaces_format_1_copy_under_its_reader(migrated, published_path, tmp_path):
    warehouse, reader = copy_warehouse(migrated, tmp_path), hiersql.connect(published_path)
    warehouse.drop(recommender=[name for name in RECOMMENDER_NAMES if name != "als"])
    assert reader.sql("FROM recommenders").height == len(RECOMMENDER_NAMES)
    with hold_read_lock(published_path):
        warehouse.publish(published_path)
    assert read_format_version(published_path) == FORMAT_VERSION
    assert reader.sql("FROM recommenders").height == 1
    assert_sql_results_match(published_path, "sql/als/*")


@pytest.mark.costly
def test_published_copy_replaced_by_format_1_copy_is_read_again(published_path):
    reader, query = hiersql.connect(published_path), "SELECT count(*) FROM sold_out"
    assert reader.sql(query).item() > 0
    replacement_path = shutil.copy(published_path, published_path.with_name("replacement.duckdb"))
    with duckdb.connect(replacement_path) as client:
        client.execute("DELETE FROM sold_out")
    replacement_path.replace(published_path)
    assert reader.sql(query).item() == 0


def test_find_differences_accepts_only_declared_rows(tmp_path, monkeypatch):
    name = "sql/als/recommend_for"
    expected = read_expected()[name]
    rows = [[*row, "added column"] for row in expected["rows"]]
    actual = {"columns": [*expected["columns"], "reason"], "rows": rows}
    assert find_differences(name, actual, []) == []
    for row in rows[:2]:
        row[expected["columns"].index("score")] *= 1.01
    monkeypatch.setattr(fixture, "CHANGELOG", tmp_path / "CHANGELOG.md")
    fixture.CHANGELOG.write_text("- The first\n  score changes.")
    change = ExpectedChange("The first score changes", "sql/als/*", lambda row: row["rank"] == 1)
    differences = find_differences(name, actual, [change])
    assert [(status, row["rank"]) for status, row in differences] == [("new", 2), ("missing", 2)]
    assert len(find_differences(name, actual, [change._replace(results="sql/svd/*")])) == 4
    score_change = ExpectedChange(change.changelog, name, columns=("score",))
    assert find_differences(name, actual, [score_change]) == []
    assert len(find_differences(name, actual | {"rows": rows[1:]}, [score_change])) == 1
    with pytest.raises(AssertionError, match=r"CHANGELOG\.md lacks"):
        find_differences(name, actual, [change._replace(changelog="Undocumented")])
