import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from io import BytesIO

import numpy as np
import polars as pl
import pytest
from fixtures.contents import copy_warehouse, query_user_objects, read_table_rows
from fixtures.full_warehouse import generate_interactions

import hiersql
from hiersql import HiersqlError


@pytest.fixture
def full_copy(full_warehouse, tmp_path):
    return copy_warehouse(full_warehouse, tmp_path)


def index_by_name(info):
    return {(row["part"], row["name"]): row for row in info}


def test_info_lists_contents_and_marks_stale_objects(cli, full_copy):
    info = index_by_name(json.loads(cli("info", full_copy.path, "--format", "json").out))
    counts = {name: row["count"] for (part, name), row in info.items() if part in ("data", "hierarchy")}
    assert counts == {
        "interactions": 600,
        "items": 30,
        "users": 40,
        "rejected_rows": 2,
        "moods": 3,
        "shows": 4,
    }
    assert "from 2024-01-01 to 2024-02-29" in info["data", "interactions"]["details"]
    assert "lists stored for 40 users" in info["recommender", "knn"]["details"]
    assert {("target", "shows"), ("campaign", "spring"), ("event", "view")} <= info.keys()
    assert not full_copy.info()["stale"].any()
    full_copy.hierarchy("shows", path="series")
    assert full_copy.info().filter("stale")["name"].to_list() == ["item_knn", "knn"]
    full_copy.load(generate_interactions(1, 70, 1, seed=2), append=True)
    assert full_copy.info()["stale"].all()


def test_info_after_appends_warns_until_compacted(cli, warehouse):
    day_query = (
        "SELECT range % 500 AS user, range % 7 AS item, DATE '2024-01-01' + {} AS time FROM range(123000)"
    )
    warehouse.load([day_query.format(number) for number in range(5)])
    assert "hiersql compact" in cli("info", warehouse.path).err
    cli("compact", warehouse.path)
    assert not cli("info", warehouse.path).err


def test_drop_run_keeps_other_runs_and_does_not_reuse_id(cli, full_copy):
    before = read_table_rows(full_copy.path)
    cli("drop", full_copy.path, "--run", 3, "--run", 1)
    after = read_table_rows(full_copy.path)
    for table in before:
        dropped_ids = (
            (1, 3) if table.split(".")[1].startswith(("runs", "metrics", "user_metrics", "selector_")) else ()
        )
        assert after[table] == [row for row in before[table] if row[0] not in dropped_ids], table
    assert full_copy.evaluate("popular")["run_id"][0] == 4
    full_copy.load(generate_interactions(1, 70, 1, seed=2), append=True)
    assert full_copy.drop(stale_runs=True).rows() == [("run", "2"), ("run", "4")]


def test_drop_with_invalid_argument_changes_nothing(cli, full_copy):
    before = read_table_rows(full_copy.path)
    assert "no run 9" in cli("drop", full_copy.path, "--recommender", "knn", "--run", 9, status=1).err
    assert "Did you mean 'people'" in cli("drop", full_copy.path, "--recommender", "peeple", status=1).err
    assert "used by 'knn'" in cli("drop", full_copy.path, "--hierarchy", "shows", status=1).err
    assert "nothing to drop" in cli("drop", full_copy.path, status=1).err
    assert read_table_rows(full_copy.path) == before


def test_drop_all_objects_leaves_only_data(full_copy):
    full_copy.drop(
        run=[1, 2, 3],
        recommender=["knn", "people", "factors", "chosen"],
        hierarchy=["shows", "moods"],
        campaign="spring",
    )
    nonempty_tables = {
        table.removeprefix("_hiersql.") for table, rows in read_table_rows(full_copy.path).items() if rows
    }
    assert {table for table in nonempty_tables if "." not in table} == {
        *(
            "format",
            "installed",
            "fingerprints",
            "last_run",
            "counters",
            "catalog_settings",
            "holdout",
            "item_arrivals",
            "targets",
            "segment_keys",
            "loads",
            "rejected_rows",
        ),
        *("interactions", "event_kinds", "item_keys", "item_attributes", "user_keys", "user_attributes"),
    }


def test_drop_hierarchy_marks_its_runs_stale(full_copy):
    full_copy.drop(hierarchy="shows", recommender="knn")
    assert full_copy.sql("SELECT run_id FROM runs WHERE stale").rows() == [(1,)]


def test_compact_sorts_and_shrinks_and_keeps_contents(full_copy, tmp_path):
    full_copy.sql(
        "CREATE TABLE ballast AS SELECT random() FROM range(500000); CREATE TABLE last AS SELECT 1",
        write=True,
    )
    full_copy.sql("DROP TABLE ballast", write=True)
    full_copy.path.chmod(0o640)
    (tmp_path / "link").symlink_to(full_copy.path)
    before = read_table_rows(full_copy.path), query_user_objects(full_copy.path)
    sizes = hiersql.connect(tmp_path / "link").compact().row(0)
    assert sizes[0] > sizes[1] == full_copy.path.stat().st_size
    assert (read_table_rows(full_copy.path), query_user_objects(full_copy.path)) == before
    assert query_user_objects(full_copy.path)[1] == ["my column", "my macro", "my view"]
    assert full_copy.sql("SELECT user_key FROM _hiersql.interactions")["user_key"].is_sorted()
    version_query = (
        "SELECT tags['storage_version'] FROM duckdb_databases() WHERE database_name = current_database()"
    )
    assert full_copy.sql(version_query).item() == "v1.4.0+"
    assert full_copy.sql("SELECT nextval('numbers')", write=True).item() == 3
    assert full_copy.path.stat().st_mode & 0o777 == 0o640
    assert sorted(path.name for path in tmp_path.iterdir()) == ["link", "w.duckdb"]


WRITER_CODE = """
import sys, hiersql
for number in range(25):
    with hiersql.connect(sys.argv[1]).store.open_connection(is_writable=True) as connection:
        connection.execute("INSERT INTO written VALUES (?)", [number])
"""


@pytest.mark.costly
def test_compact_with_concurrent_writers_loses_no_write(warehouse, monkeypatch):
    monkeypatch.setattr("hiersql.db.locks.LOCK_TIMEOUT_SECONDS", 600)
    warehouse.load(generate_interactions(10, 0, 1, seed=0))
    warehouse.sql("CREATE TABLE written (number INTEGER)", write=True)
    code = f"from hiersql.db import locks; locks.LOCK_TIMEOUT_SECONDS = 600{WRITER_CODE}"
    with (
        subprocess.Popen([sys.executable, "-c", code, warehouse.path]) as writer,
        ThreadPoolExecutor() as pool,
    ):
        thread_results = pool.map(
            lambda number: warehouse.sql(f"INSERT INTO written VALUES ({number})", write=True), range(25, 28)
        )
        while writer.poll() is None:
            warehouse.compact()
            time.sleep(0.06)
        list(thread_results)
    assert sorted(warehouse.sql("FROM written")["number"]) == list(range(28))


def read_model_arrays(warehouse):
    return [np.load(BytesIO(npy)) for npy in warehouse.sql("SELECT npy FROM _hiersql.model_arrays")["npy"]]


def test_erase_removes_user_from_tables_and_models(cli, full_copy):
    name = "viewer-07"
    key = full_copy.sql("SELECT user_key FROM _hiersql.user_keys WHERE user_id = $name", name=name).item()
    other_users_query = "FROM {} WHERE user_id <> 'viewer-07' ORDER BY ALL"
    views = ("interactions", "users", "recommendations", "campaign_sends")
    before = (
        [full_copy.sql(other_users_query.format(view)).rows() for view in views],
        query_user_objects(full_copy.path),
    )

    def find_arrays_with_all_keys():
        return [array for array in read_model_arrays(full_copy) if array.tolist() == list(range(1, 41))]

    assert find_arrays_with_all_keys()
    assert "'stranger'" in str(read_table_rows(full_copy.path))
    captured = cli(
        "erase", full_copy.path, "--user", name, "--user", "stranger", "--user", "nobody", "--format", "csv"
    )
    assert "1 of the ids ('nobody')" in captured.err
    erased_tables = {line.split(",")[0] for line in captured.out.splitlines()}
    assert {
        "user_metrics",
        "trained_ratings",
        "user_vectors",
        "campaign_responses",
        "selector_labels",
    } <= erased_tables
    text_values = {
        value
        for rows in read_table_rows(full_copy.path).values()
        for row in rows
        for value in row
        if isinstance(value, str)
    }
    assert not text_values & {name, "stranger"}
    key_tables_query = (
        "SELECT table_name FROM duckdb_columns() WHERE schema_name = '_hiersql' AND column_name = 'user_key'"
    )
    for table in full_copy.sql(key_tables_query)["table_name"]:
        assert full_copy.sql(f"FROM _hiersql.{table} WHERE user_key = {key}").is_empty()
    assert not find_arrays_with_all_keys()
    assert (
        [full_copy.sql(f"FROM {view} ORDER BY ALL").rows() for view in views],
        query_user_objects(full_copy.path),
    ) == before
    assert "viewer-071" in full_copy.sql("SELECT text FROM rejected_rows").item()
    assert full_copy.info()["stale"].all()
    for recommender in ("people", "factors", "chosen"):
        assert set(full_copy.recommend(recommender, [name])["source"]) <= {"popular", "selector"}
        assert full_copy.recommend(recommender, ["viewer-08"], top_n=2).height == 2


def test_erase_removes_id_and_attributes_from_file_bytes(warehouse, tmp_path, caplog):
    name, secret = 'O\'Neil; "x"', "Qz7#kW@9vX"
    warehouse.load(
        pl.DataFrame({"user": [name, "b"], "item": "x"}),
        users=pl.DataFrame({"user": [name], "mail": [secret]}),
    )
    assert secret.encode() in warehouse.path.read_bytes()
    assert name.encode() in warehouse.path.read_bytes()
    warehouse.erase(users=pl.DataFrame({"user": [name]}))
    assert [path.name for path in tmp_path.iterdir()] == ["w.duckdb"]
    assert secret.encode() not in warehouse.path.read_bytes()
    assert name.encode() not in warehouse.path.read_bytes()
    with pytest.raises(HiersqlError, match="holds no user"):
        warehouse.erase("never loaded")
    warehouse.sql("CREATE TABLE vips AS SELECT 'b' AS user_id", write=True)
    warehouse.erase("b")
    assert "own table 'vips'" in caplog.text
    assert warehouse.sql("FROM vips").rows() == [("b",)]
