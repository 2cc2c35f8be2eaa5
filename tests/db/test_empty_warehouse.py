"""New warehouses start from a cached file, and writes reuse DuckDB instances."""

import os
import re

import duckdb
import pytest
from fixtures.contents import read_table_rows

import hiersql
from hiersql.db import Session, empty_warehouse, format, instances, open_in_memory_session, queries

ONE_ROW = "SELECT 'a' AS user, 'x' AS item"


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "hiersql"


@pytest.fixture
def create_in_new_process(tmp_path, cache_directory, monkeypatch):
    """A function that creates the empty warehouse `name` without the process's cache. It returns if that was a miss."""
    calls, create_schema = [], format.create_schema
    monkeypatch.setattr(format, "create_schema", lambda db: calls.append(create_schema(db)))

    def create_warehouse(name):
        calls.clear()
        monkeypatch.setattr(empty_warehouse, "_content_by_key", {})
        with hiersql.connect(tmp_path / name).store.write(create=True):
            pass
        return bool(calls)

    return create_warehouse


def test_create_second_warehouse_copies_cached_file(create_in_new_process, tmp_path):
    assert [create_in_new_process(name) for name in ("first", "second")] == [True, False]
    warehouse = hiersql.connect(tmp_path / "second")
    warehouse.load(ONE_ROW)
    assert warehouse.sql("SELECT id FROM ratings('items')").item() == "x"
    query = "SELECT tags['storage_version'] FROM duckdb_databases() WHERE database_name = 'warehouse'"
    assert warehouse.sql(query).item() == "v1.4.0+"


@pytest.mark.costly
def test_create_with_damaged_cache_entry_gives_same_rows(create_in_new_process, cache_directory, tmp_path):
    create_in_new_process("first")
    (entry,) = cache_directory.iterdir()
    entry.write_bytes(entry.read_bytes()[:-100])
    assert [create_in_new_process(name) for name in ("second", "third")] == [True, False]
    # A random value or a time in a new file would be shared by all copies.
    assert read_table_rows(tmp_path / "first") == read_table_rows(tmp_path / "second")


@pytest.mark.costly
def test_create_after_schema_change_ignores_cache_entry(create_in_new_process, tmp_path, monkeypatch):
    create_in_new_process("first")
    get_statement, added = queries.get_statement, {"schema/log": "; CREATE TABLE _hiersql.added AS SELECT 1"}
    monkeypatch.setattr(queries, "get_statement", lambda name: get_statement(name) + added.get(name, ""))
    assert create_in_new_process("second")
    assert read_table_rows(tmp_path / "second")["_hiersql.added"] == [(1,)]


@pytest.mark.costly
def test_create_with_unwritable_cache_succeeds(create_in_new_process, cache_directory):
    cache_directory.parent.write_text("not a directory")
    assert [create_in_new_process(name) for name in ("first", "second")] == [True, True]


@pytest.mark.costly
def test_create_deletes_expired_cache_entries(create_in_new_process, cache_directory):
    cache_directory.mkdir(parents=True)
    for name in ("expired", "recent"):
        (cache_directory / name).touch()
    os.utime(cache_directory / "expired", (0, 0))
    create_in_new_process("first")
    assert sorted(path.name.split("-")[0] for path in cache_directory.iterdir()) == ["recent", "warehouse"]


@pytest.mark.costly
def test_create_gives_rows_and_objects_of_create_schema(warehouse, tmp_path):
    with warehouse.store.write(create=True):
        pass
    with duckdb.connect(tmp_path / "direct", config={"storage_compatibility_version": "v1.4.0"}) as client:
        format.create_schema(Session(client))
    assert read_table_rows(warehouse.path) == read_table_rows(tmp_path / "direct")
    query = """
        SELECT schema_name, sql, comment FROM duckdb_tables()
        UNION ALL SELECT schema_name, sql, comment FROM duckdb_views() WHERE NOT internal
        UNION ALL SELECT function_name, macro_definition, comment FROM duckdb_functions() WHERE NOT internal
        ORDER BY ALL
    """
    with duckdb.connect(warehouse.path) as copied, duckdb.connect(tmp_path / "direct") as direct:
        # DuckDB prints the columns of an EXCLUDE in any order.
        copied_objects, direct_objects = (
            re.sub(r"EXCLUDE \([^)]*", "", str(client.execute(query).fetchall()))
            for client in (copied, direct)
        )
    assert copied_objects == direct_objects


def test_open_with_wal_of_another_new_warehouse_raises(tmp_path):
    for name in ("first", "second"):
        with hiersql.connect(tmp_path / name).store.write(create=True):
            pass
    with duckdb.connect(tmp_path / "first") as client:
        client.execute("PRAGMA disable_checkpoint_on_shutdown; CREATE TABLE own AS SELECT 1")
    (tmp_path / "second").replace(tmp_path / "first")
    with pytest.raises(hiersql.HiersqlError, match="WAL does not match"):
        hiersql.connect(tmp_path / "first").info()


def test_write_reuses_instance_and_restores_its_memory_limit(warehouse, monkeypatch):
    monkeypatch.setattr(instances, "_MAX_REUSABLE_SECONDS", 600)
    query = "SELECT current_setting('memory_limit')"
    with duckdb.connect() as client:
        (expected,) = client.execute(query).fetchone()
    warehouse.load(ONE_ROW)
    monkeypatch.delattr(instances, "_start_instance")
    warehouse.load("SELECT 'b' AS user, 'x' AS item", append=True)
    assert warehouse.sql(query).item() == expected
    assert [path.name for path in warehouse.path.parent.iterdir()] == ["w.duckdb"]


def test_in_memory_session_reuses_instance_without_its_objects(monkeypatch):
    monkeypatch.setattr(instances, "_MAX_REUSABLE_SECONDS", 600)
    with open_in_memory_session() as db:
        db.execute("schema/0_format")
    monkeypatch.delattr(instances, "_start_instance")
    with open_in_memory_session() as db:
        assert db.run_user_query("FROM duckdb_tables()").is_empty()
