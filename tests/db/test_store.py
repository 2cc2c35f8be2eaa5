"""Opening a warehouse file: invalid files, locks and upgrades."""

import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing, contextmanager
from threading import Timer

import duckdb
import polars as pl
import pytest
from fixtures.contents import copy_warehouse, query_user_objects, read_table_rows

import hiersql
from hiersql import HiersqlError, WarehouseLockedError
from hiersql.db import format, queries

ONE_ROW = "SELECT 'a' AS user, 'x' AS item"


def execute_in_client(path, query):
    with duckdb.connect(path) as client:
        client.execute(query)


def create_file_with_wal(path, _):
    execute_in_client(path, "PRAGMA disable_checkpoint_on_shutdown; CREATE TABLE t AS SELECT 1")
    assert path.with_suffix(".duckdb.wal").exists()


def create_sqlite_file(path, _):
    with closing(sqlite3.connect(path)) as client:
        client.execute("CREATE TABLE t (a)")


def create_newer_warehouse(path, warehouse):
    execute_in_client(shutil.copy(warehouse.path, path), "UPDATE _hiersql.format SET format_version = 99")


INVALID_FILES = {
    "text": (lambda path, _: path.write_text("user,item\na,b\n"), "not a hiersql warehouse"),
    "empty": (lambda path, _: path.touch(), "not a hiersql warehouse"),
    "sqlite": (create_sqlite_file, "not a hiersql warehouse"),
    "duckdb": (
        lambda path, _: execute_in_client(path, "CREATE TABLE interactions AS SELECT 1"),
        "not a hiersql warehouse",
    ),
    "duckdb with wal": (create_file_with_wal, "not a hiersql warehouse"),
    "truncated": (lambda path, full: path.write_bytes(full.path.read_bytes()[:20_000]), "Cannot open"),
    "newer": (create_newer_warehouse, "format 99.*Upgrade hiersql"),
}


@pytest.mark.parametrize("kind", INVALID_FILES)
def test_store_invalid_file_raises_and_leaves_it_unchanged(warehouse, full_warehouse, tmp_path, kind):
    create_file, message = INVALID_FILES[kind]
    create_file(warehouse.path, full_warehouse)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for method in (
        warehouse.info,
        warehouse.compact,
        lambda: warehouse.erase("a"),
        lambda: warehouse.load(ONE_ROW),
    ):
        with pytest.raises(HiersqlError, match=message):
            method()
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_load_ignores_wal_of_deleted_file(warehouse):
    create_file_with_wal(warehouse.path, None)
    warehouse.path.unlink()
    warehouse.load(ONE_ROW)
    assert "main.t" not in read_table_rows(warehouse.path)


@pytest.mark.parametrize("missing_byte_count", [1, 30, 5000])
def test_wal_truncated_commit_is_ignored_and_later_commits_apply(warehouse, missing_byte_count):
    disable_checkpoint = "PRAGMA disable_checkpoint_on_shutdown;"
    wal = warehouse.path.with_suffix(".duckdb.wal")
    warehouse.load(ONE_ROW)
    execute_in_client(warehouse.path, disable_checkpoint + "CREATE TABLE torn AS FROM range(5000)")
    wal.write_bytes(wal.read_bytes()[:-missing_byte_count])
    execute_in_client(warehouse.path, disable_checkpoint + "CREATE TABLE whole AS SELECT 1")
    warehouse.load("SELECT 'b' AS user, 'x' AS item", append=True)
    assert not wal.exists()
    tables = read_table_rows(warehouse.path)
    assert "main.torn" not in tables
    assert tables["main.whole"] == [(1,)]
    assert len(tables["_hiersql.interactions"]) == 2


@contextmanager
def start_reader_process(path):
    code = (
        "import duckdb, sys; client = duckdb.connect(sys.argv[1], read_only=True); "
        "print(flush=True); sys.stdin.read()"
    )
    with subprocess.Popen(
        [sys.executable, "-c", code, path], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as reader:
        reader.stdout.readline()
        yield reader


def test_write_to_locked_file_waits_then_names_the_process(warehouse, monkeypatch):
    warehouse.load(ONE_ROW)
    with start_reader_process(warehouse.path) as reader:
        assert warehouse.sql("FROM interactions").height == 1
        monkeypatch.setattr("hiersql.db.locks.LOCK_TIMEOUT_SECONDS", 0.1)
        with pytest.raises(WarehouseLockedError, match=rf"held by .*\(PID {reader.pid}\).*publish\(\)"):
            warehouse.compact()
        monkeypatch.setattr("hiersql.db.locks.LOCK_TIMEOUT_SECONDS", 600)
        Timer(0.2, reader.stdin.close).start()
        warehouse.sql("CREATE TABLE later AS SELECT 1", write=True)
    assert read_table_rows(warehouse.path)["main.later"] == [(1,)]


def test_compact_with_open_connection_in_this_process_raises(warehouse, monkeypatch):
    monkeypatch.setattr("hiersql.db.locks.LOCK_TIMEOUT_SECONDS", 0)
    warehouse.load(ONE_ROW)
    with (
        duckdb.connect(warehouse.path),
        pytest.raises(WarehouseLockedError, match="elsewhere in this process"),
    ):
        warehouse.compact()


def test_read_releases_file_and_next_read_sees_changes(warehouse):
    warehouse.load(ONE_ROW)
    assert warehouse.sql("FROM interactions").height == 1
    code = "import duckdb, sys; duckdb.connect(sys.argv[1]).execute('CREATE TABLE own AS SELECT 7')"
    subprocess.run([sys.executable, "-c", code, warehouse.path], check=True)
    assert warehouse.sql("FROM own").item() == 7


@pytest.mark.parametrize(
    "statement",
    [
        "SET GLOBAL default_order = 'DESC'",
        "CREATE TABLE memory.left_over AS SELECT 1",
        "CREATE TEMP TABLE left_over AS SELECT 1",
        "ATTACH ':memory:' AS other; CREATE TABLE other.left_over AS SELECT 1",
    ],
)
def test_sql_state_does_not_leak_into_next_query(warehouse, statement):
    warehouse.load(ONE_ROW)
    warehouse.sql(statement)
    assert warehouse.sql("FROM range(2) ORDER BY 1")["range"].to_list() == [0, 1]
    assert warehouse.sql("FROM duckdb_tables() WHERE table_name = 'left_over'").is_empty()


def test_sql_uses_memory_limit_of_its_warehouse(warehouse):
    warehouse.load(ONE_ROW)
    query = "SELECT current_setting('memory_limit')"
    limits = [hiersql.connect(warehouse.path, memory=limit).sql(query).item() for limit in ("1GiB", "2GiB")]
    assert limits == ["1.0 GiB", "2.0 GiB"]


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
def test_child_forked_after_read_can_read_and_exit(warehouse):
    warehouse.load(ONE_ROW)
    code = (
        "import hiersql, os, sys; warehouse = hiersql.connect(sys.argv[1]); warehouse.info(); child = os.fork()\n"
        "with warehouse.store.read() as db: print(db.fetch_value('external/count_interactions'), end='')\n"
        "sys.exit(child and os.waitstatus_to_exitcode(os.wait()[1]))"
    )
    process = subprocess.run(
        [sys.executable, "-c", code, warehouse.path], capture_output=True, check=True, timeout=60
    )
    assert process.stdout == b"11"


@pytest.fixture
def full_copy(full_warehouse, tmp_path):
    return copy_warehouse(full_warehouse, tmp_path)


@pytest.fixture
def next_release(tmp_path, monkeypatch):
    """A function that simulates the next release: it adds the SQL `files` and increments the format version."""
    caches = (
        queries._read_file,
        queries.read_installed_sources,
        queries.get_definitions,
        format.get_definitions_digest,
    )

    def simulate_release(files):
        root = shutil.copytree(queries.ROOT, tmp_path / "sql")
        for name, text in files.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(text, "utf-8")
        monkeypatch.setattr(queries, "ROOT", root)
        monkeypatch.setattr(format, "FORMAT_VERSION", format.FORMAT_VERSION + 1)
        for cache in caches:
            cache.cache_clear()

    yield simulate_release
    for cache in caches:
        cache.cache_clear()


MIGRATION = f"migrations/{format.FORMAT_VERSION + 1}/remarks.sql"
NEW_COLUMN = "ALTER TABLE _hiersql.runs ADD COLUMN remark VARCHAR DEFAULT 'none';"


def test_upgrade_runs_migration_once_and_keeps_contents(full_copy, next_release):
    before, user_objects = read_table_rows(full_copy.path), query_user_objects(full_copy.path)
    next_release(
        {MIGRATION: NEW_COLUMN, "api/remarks.sql": "CREATE OR REPLACE VIEW remarks AS FROM _hiersql.runs"}
    )
    with pytest.raises(HiersqlError, match="read-only"):
        full_copy.sql("DELETE FROM _hiersql.runs")
    assert set(full_copy.sql("FROM remarks")["remark"]) == {"none"}
    after = read_table_rows(full_copy.path)
    assert after["_hiersql.format"][0][0] == format.FORMAT_VERSION
    assert {name for name in before if before[name] != after[name]} == {
        f"_hiersql.{name}" for name in ("format", "installed", "runs")
    }
    assert [row[:-1] for row in after["_hiersql.runs"]] == before["_hiersql.runs"]
    assert query_user_objects(full_copy.path) == user_objects


@pytest.mark.costly
def test_upgrade_renders_serving_macros_again(full_copy, next_release):
    # A rule whose table is gone must not block the upgrade.
    execute_in_client(full_copy.path, "CREATE TABLE stock AS SELECT '001' AS item_id")
    full_copy.rules("people", deny="FROM stock")
    execute_in_client(full_copy.path, "DROP TABLE stock")
    query = "SELECT id FROM recommend('knn', 'viewer-01')"
    expected = full_copy.sql(query)["id"].to_list()
    macros_query = "SELECT DISTINCT function_name FROM duckdb_functions() WHERE schema_name = '_hiersql'"
    macro_names = {f"_hiersql.{name}" for name in full_copy.sql(macros_query)["function_name"]}
    generated_names = macro_names - queries.get_definitions().keys()
    assert generated_names
    # Simulate the macros that an earlier release rendered.
    for name in generated_names:
        execute_in_client(full_copy.path, f"CREATE OR REPLACE MACRO {name}() AS TABLE SELECT 'outdated'")
    with pytest.raises(HiersqlError):
        full_copy.sql(query)
    next_release({MIGRATION: NEW_COLUMN})
    assert full_copy.sql(query)["id"].to_list() == expected != []
    assert {f"_hiersql.{name}" for name in full_copy.sql(macros_query)["function_name"]} == macro_names
    assert full_copy.sql("FROM duckdb_functions() WHERE macro_definition LIKE '%''outdated''%'").is_empty()


def test_definitions_digest_after_template_change_differs(next_release):
    original_digest = format.get_definitions_digest()
    template_path = min((queries.ROOT / "templates").rglob("*.sql*"))
    next_release({template_path.relative_to(queries.ROOT): template_path.read_text("utf-8") + "-- changed\n"})
    assert format.get_definitions_digest() != original_digest


@pytest.mark.costly
@pytest.mark.parametrize(
    ("added", "message"),
    [
        ({MIGRATION: NEW_COLUMN + "SELECT error('half way')"}, "half way"),
        ({"api/new.sql": "CREATE OR REPLACE VIEW busy_days AS SELECT 1"}, "own view 'busy_days'"),
        ({"api/new.sql": "CREATE OR REPLACE VIEW wishes AS SELECT 1"}, "own table 'Wishes'"),
        ({"api/new.sql": "CREATE OR REPLACE MACRO doubled(x) AS 0"}, "own macro 'doubled'"),
    ],
)
def test_upgrade_failure_or_name_conflict_changes_nothing(full_copy, next_release, added, message):
    execute_in_client(full_copy.path, "CREATE TABLE Wishes AS SELECT 1")
    before = read_table_rows(full_copy.path), query_user_objects(full_copy.path)
    next_release({MIGRATION: NEW_COLUMN} | added)
    with pytest.raises(HiersqlError, match=message):
        full_copy.info()
    assert (read_table_rows(full_copy.path), query_user_objects(full_copy.path)) == before


def test_load_does_not_overwrite_view_replaced_by_user(full_warehouse, tmp_path):
    warehouse = copy_warehouse(full_warehouse, tmp_path)
    execute_in_client(warehouse.path, "CREATE OR REPLACE VIEW users AS SELECT 'mine' AS user_id")
    users = pl.DataFrame({"user": ["viewer-01"], "town": ["Brno"]})
    with pytest.raises(HiersqlError, match="own view 'users'"):
        warehouse.load(users=users, append=True)
    execute_in_client(warehouse.path, "ALTER VIEW users RENAME TO my_users")
    warehouse.load(users=users, append=True)
    assert warehouse.sql("SELECT count(town), (FROM my_users) FROM users").row(0) == (1, "mine")


@pytest.mark.costly
def test_warehouse_with_special_file_name_works(tmp_path):
    for name in ("main.duckdb", "_hiersql.db", 'it\'s; [a] "b" *', "new_file"):
        warehouse = hiersql.connect(tmp_path / name)
        warehouse.load(ONE_ROW)
        warehouse.compact()
        assert warehouse.sql("SELECT id FROM ratings('items')").item() == "x"
