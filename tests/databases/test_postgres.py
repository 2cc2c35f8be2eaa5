"""PostgreSQL as a source and an output, on a server that these tests start."""

import json
import signal
import subprocess
import sys
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from datetime import date, datetime
from itertools import count
from urllib.parse import quote

import duckdb
import polars as pl
import pytest
from fixtures.postgres import PASSWORD, PostgresDatabase, assert_no_password, fetch_rows, start_server
from fixtures.streaming import make_streaming_warehouse

import hiersql
from hiersql.databases.output import write_output
from hiersql.db import open_in_memory_session
from hiersql.ingest import read_ids, read_table

pytestmark = pytest.mark.postgres

UUID = "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11"
SHOP = """
    CREATE TABLE views AS
    SELECT 'u' || n % 20 AS user_id, 'i' || n * n % 23 AS item_id, timestamp '2024-01-01' + n * interval '1h' AS time
    FROM generate_series(1, 100) AS n;
    CREATE TABLE items AS SELECT 'i' || n AS item_id, 'g' || n % 3 AS genre FROM generate_series(0, 22) AS n;
"""
_database_numbers = count()


@pytest.fixture(scope="module")
def server():
    with start_server() as server:
        yield server


@pytest.fixture
def database(server):
    name = f"shop{next(_database_numbers)}"
    server.execute(f"CREATE DATABASE {name}")
    return PostgresDatabase(server.port, name)


def test_read_ids_of_every_type_are_exact(database):
    database.execute("CREATE TYPE plan AS ENUM ('free', 'ü'); CREATE DOMAIN code AS uuid")
    for expression, expected in {
        "9223372036854775807": "9223372036854775807",
        "1234567890123456789012345678901234567890123::numeric": "1234567890123456789012345678901234567890123",
        "12::numeric(10, 2)": "12",
        f"'{UUID}'::uuid": UUID,
        f"'{UUID}'::code": UUID,
        "'007'": "007",
        "'007'::char(6)": "007",
        "'ü'::plan": "ü",
        "'\\xdead'::bytea": "\\xdead",
    }.items():
        assert read_ids(f"{database.url}#SELECT {expression} AS user_id") == [expected], expression


def test_read_times_and_intervals_are_exact(database):
    for expression, expected in {
        "timestamp '2024-03-01 10:00:00.123456'": datetime(2024, 3, 1, 10, 0, 0, 123456),
        "timestamptz '2024-03-01 10:00:00.123456+02'": datetime(2024, 3, 1, 8, 0, 0, 123456),
        "date '2024-03-01'": datetime(2024, 3, 1),
        "extract(epoch FROM timestamp '2024-03-01 10:00:00.5')": datetime(2024, 3, 1, 10, 0, 0, 500000),
    }.items():
        rows = read_table(f"{database.url}#SELECT 1 AS user_id, 2 AS item_id, {expression} AS time")
        assert rows["time"].to_list() == [expected], expression
    query = "SELECT 1 AS user_id, 2 AS item_id, interval '6 hours' AS watched, interval '1 day' AS duration"
    rows = read_table(
        f"{database.url}#{query}", optional=("watched", "duration"), columns={"watched": "watched"}
    )
    assert rows["watched", "duration"].rows() == [(6 * 3600, 24 * 3600)]


def test_load_item_attributes_of_every_type_are_exact(database, warehouse):
    database.execute(
        """CREATE TYPE plan AS ENUM ('free', 'paid'); CREATE TYPE size AS (width int, unit text);
        CREATE TABLE items (
            item_id bigint, price numeric(8, 2), cost money, plan plan, plans plan[], tags text[], codes bigint[],
            paths text[][], details jsonb, sizes size[], until date, since timestamptz, pause interval, is_new boolean
        );
        INSERT INTO items VALUES (
            1, 9.99, 1200.5, 'paid', '{free}', '{"a,b",007,NULL}', '{9007199254740993}', '{{a,b},{c,d}}',
            '{"id": 12345678901234567890}', ARRAY[(2, 'm')::size], 'infinity', '-infinity',
            '1 mon -2 days 1.000001s', true
        );
        INSERT INTO items (item_id, until) VALUES (2, '9999-12-31')"""
    )
    warehouse.load(items=database.url)
    first, second = warehouse.sql(
        "SELECT * REPLACE (until::TEXT AS until, since::TEXT AS since, pause::TEXT AS pause) "
        "FROM items ORDER BY item_id"
    ).to_dicts()
    expected = {
        "price": 9.99,
        "cost": 1200.5,
        "plan": "paid",
        "plans": ["free"],
        "tags": ["a,b", "007", None],
        "codes": [9007199254740993],
        "paths": '[["a","b"],["c","d"]]',
        "details": '{"id": 12345678901234567890}',
        "sizes": '[{"width":2,"unit":"m"}]',
        "until": "infinity",
        "since": "-infinity",
        "pause": "1 month -2 days 00:00:01.000001",
        "is_new": True,
    }
    assert {name: first[name] for name in expected} == expected
    assert {name: second[name] for name in expected} == dict.fromkeys(expected) | {"until": str(date.max)}
    warehouse.hierarchy("tags", attribute="tags")
    assert warehouse.sql("SELECT label FROM segments ORDER BY ALL")["label"].to_list() == ["007", "a,b"]


def test_read_latin1_database_gives_unicode(server):
    server.execute("CREATE DATABASE latin ENCODING 'LATIN1' TEMPLATE template0")
    assert read_ids(f"{PostgresDatabase(server.port, 'latin').url}#SELECT chr(252) AS user_id") == ["ü"]


@pytest.mark.parametrize(
    ("selector", "message"),
    [
        ("", r"has the tables items, views, sales\.orders\. Append one"),
        ("#orders", r"Did you mean 'sales\.orders'"),
        ("#SELECT nope FROM views", r'the query on .*: column "nope" does not exist\.$'),
        (
            "#SELECT 1 / (500000 - n) AS user_id FROM generate_series(1, 500000) AS n",
            r": division by zero\.$",
        ),
        (
            "#SELECT n AS user_id, CASE n WHEN 500000 THEN pg_terminate_backend(pg_backend_pid()) END "
            "FROM generate_series(1, 600000) AS n",
            "Cannot read the query",
        ),
        ("#SELECT nextval('numbers') AS user_id", "read-only transaction"),
        ("#WITH gone AS (DELETE FROM views RETURNING *) SELECT * FROM gone", "data-modifying"),
    ],
)
def test_read_bad_source_raises_without_password(database, selector, message):
    database.execute(f"{SHOP} CREATE SEQUENCE numbers; CREATE SCHEMA sales; CREATE TABLE sales.orders ()")
    with pytest.raises(hiersql.HiersqlError, match=message) as error_info:
        read_ids(database.url + selector)
    assert_no_password("".join(traceback.format_exception(error_info.value)))
    assert database.fetch_rows("SELECT count(*) FROM views") == [(100,)]


def test_cli_interrupt_cancels_running_query(database, tmp_path):
    query = "SELECT n AS user_id, pg_sleep(n / 50000 * 40) FROM generate_series(1, 50000) AS n"
    command = [
        sys.executable,
        "-m",
        "hiersql",
        "load",
        tmp_path / "w.duckdb",
        "--users",
        f"{database.url}#{query}",
    ]
    sleepers = "SELECT pid FROM pg_stat_activity WHERE wait_event = 'PgSleep'"
    # A shell makes its background jobs ignore SIGINT.
    with subprocess.Popen(
        command, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    ) as process:
        while process.poll() is None and not database.fetch_rows(sleepers):
            time.sleep(0.1)
        process.send_signal(signal.SIGINT)
        assert process.wait(20) == 130
    assert database.fetch_rows(sleepers) == []


def test_append_adds_new_rows(database, warehouse):
    database.execute(SHOP)
    warehouse.load(f"{database.url}#views")
    database.execute("INSERT INTO views VALUES ('u1', 'i1', '2024-02-01')")
    assert warehouse.load(f"{database.url}#Views", append=True)["loaded", "duplicate"].rows() == [(1, 100)]


def test_password_comes_from_url_environment_or_file(database, monkeypatch, tmp_path):
    query, url = "#SELECT 1 AS user_id", f"postgresql://app@{database.server}"
    monkeypatch.delenv("PGPASSWORD", raising=False)
    monkeypatch.setenv("PGPASSFILE", str(tmp_path / "pgpass"))
    with pytest.raises(hiersql.HiersqlError, match="Set PGPASSWORD"):
        read_ids(url + query)
    with pytest.raises(hiersql.HiersqlError, match="password authentication failed") as error_info:
        read_ids(f"{url}?password={PASSWORD}x{query}")
    assert_no_password("".join(traceback.format_exception(error_info.value)))
    assert read_ids(f"postgres://app:{PASSWORD}@{database.server}{query}") == ["1"]
    assert read_ids(f"{url}?password={quote(PASSWORD)}&sslmode=disable{query}") == ["1"]
    with monkeypatch.context() as patch:
        patch.setenv("PGPASSWORD", PASSWORD)
        assert read_ids(url + query) == ["1"]
    (tmp_path / "pgpass").touch(0o600)
    (tmp_path / "pgpass").write_text("*:*:*:app:" + PASSWORD.replace(":", "\\:"))
    assert read_ids(url + query) == ["1"]


def test_every_command_reads_database_and_stores_no_password(database, tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    database.execute(SHOP)
    url, path = database.url, "w.duckdb"
    parameter_url = f"postgresql://app@{database.server}?password={PASSWORD}"
    users = f"{parameter_url}#SELECT DISTINCT user_id FROM views"
    test = f"{url}#SELECT user_id, 'i5' AS item_id FROM views"
    (tmp_path / "job.toml").write_text(
        f"warehouse = '{path}'\n[load]\ninteractions = '{url}#views'\n"
        f"[[recommend]]\nname = 'home'\noutput = '{url}#nightly'\n"
        f"[[export]]\nname = 'home'\nwhat = 'lists'\noutput = '{url}#exported'"
    )
    for arguments in [
        ("load", path, "--interactions", f"{url}#views", "--items", f"{url}#items", "--users", users),
        ("hierarchy", path, "genres", "--attribute", "genre", "--from", f"{url}#items"),
        ("hierarchy", path, "tree", "--edges", f"{url}#SELECT item_id AS child, genre AS parent FROM items"),
        ("train", path, "home", "--model", "popular"),
        ("recommend", path, "home", "--users", users, "--output", f"{url}#lists"),
        ("evaluate", path, "--model", "popular", "--test", test, "--test-users", users),
        ("evaluate", path, "--test", test, "--lists", f"old={url}#lists", "--subset", f"some={url}#items"),
        (
            "campaign",
            "send",
            path,
            "spring",
            "--arm",
            "home",
            "--users",
            users,
            "--output",
            f"{url}#messages",
        ),
        ("campaign", "load", path, "--responses", f"{url}#views"),
        ("run", "job.toml"),
        ("export", path, "home", "lists", "--output", f"{url}#exported"),
        ("report", path),
    ]:
        assert_no_password("".join(cli(*arguments)))
    for table in ("lists", "messages", "nightly", "exported"):
        assert database.fetch_rows(f"SELECT count(DISTINCT user_id) FROM {table}") == [(20,)]
    assert_no_password((tmp_path / path).read_bytes())
    assert_no_password((tmp_path / "reports" / "w.html").read_bytes())
    # Compression can hide text from a search of the bytes.
    with duckdb.connect(path, read_only=True) as client:
        for (table,) in client.sql("SELECT schema_name || '.' || table_name FROM duckdb_tables()").fetchall():
            assert_no_password(str(client.sql(f"SELECT COLUMNS(*)::TEXT FROM {table}").fetchall()))
        assert (f"postgresql://app@{database.server}#views",) in client.sql(
            "SELECT source FROM loads"
        ).fetchall()


def test_recommend_and_export_write_same_rows_as_python(database, tmp_path):
    warehouse = make_streaming_warehouse(tmp_path)
    lists = warehouse.recommend("shows", output=f"{database.url}#lists")
    assert sorted(database.fetch_rows("SELECT * FROM lists")) == sorted(lists.rows())
    warehouse.train("svd", "svd")
    name = warehouse.export("svd", "embeddings", f"{database.url}#vectors")
    assert name == f"postgresql://app@{database.server}#vectors"
    expected = warehouse.sql("SELECT kind, id, vector FROM embeddings").rows()
    assert sorted(database.fetch_rows("SELECT kind, id, vector FROM vectors")) == sorted(expected)


def test_write_keeps_grants_indexes_and_views_and_failure_keeps_rows(database):
    database.execute(
        f"""CREATE TABLE lists (id varchar(3), user_id uuid, note text DEFAULT 'new');
        CREATE INDEX by_id ON lists (id); CREATE VIEW top AS SELECT id, user_id::text, note FROM lists;
        GRANT SELECT ON lists TO PUBLIC; INSERT INTO lists VALUES ('old', '{UUID}', 'old')"""
    )
    for rows, message in [
        ({"user_id": [UUID, UUID], "id": ["007", "long"]}, "value too long"),
        ({"user_id": ["u1"], "id": ["007"]}, "invalid input syntax for type uuid"),
        ({"other": [1]}, "has no column 'other'"),
    ]:
        with pytest.raises(hiersql.HiersqlError, match=f"{message}.*unchanged"):
            write_output(pl.DataFrame(rows), f"{database.url}#lists")
        assert database.fetch_rows("SELECT * FROM top") == [("old", UUID, "old")]
    with pytest.raises(hiersql.InvalidArgumentError, match="is a view"):
        write_output(pl.DataFrame({"id": ["a"]}), f"{database.url}#top")
    write_output(pl.DataFrame({"user_id": [UUID], "id": ["007"]}), f"{database.url}#lists")
    assert database.fetch_rows("SELECT * FROM top") == [("007", UUID, "new")]
    assert database.fetch_rows(
        "SELECT has_table_privilege('public', 'lists', 'SELECT'), to_regclass('by_id') IS NOT NULL"
    ) == [(True, True)]


def test_write_concurrent_readers_see_one_whole_version(database):
    def write_version(version):
        write_output(pl.DataFrame({"version": [version] * 2000}), f"{database.url}#lists")

    query = "SELECT count(*), count(DISTINCT version) FROM lists"
    write_version(0)
    with database.connect() as reader, database.connect() as snapshot_reader, ThreadPoolExecutor(2) as pool:
        with snapshot_reader.cursor() as cursor:
            cursor.executescript("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
        writes = [pool.submit(write_version, version) for version in range(1, 9)]
        results = set()
        while not all(write.done() for write in writes):
            results.update(fetch_rows(reader, query))
        assert [write.result() for write in writes] == [None] * 8
        assert results | set(fetch_rows(reader, query)) == {(2000, 1)}
        assert fetch_rows(snapshot_reader, "SELECT count(*), max(version) FROM lists") == [(2000, 0)]


def test_write_names_stay_text(database):
    database.execute('CREATE SCHEMA "My.Schema"; CREATE TABLE kept ()')
    name = 'x"; DROP TABLE kept; --'
    for selector in (name, '"My.Schema".Lists', '"select ""a@b"""', "hiersql_new_rows"):
        for rows in ({name: ["b"]}, {name: ["c"]}):
            write_output(pl.DataFrame(rows), f"{database.url}#{selector}")
        assert read_table(f"{database.url}#{selector}", (), (), keep_others=True).to_dicts() == [{name: "c"}]
    tables = database.fetch_rows("SELECT schemaname::text, relname::text FROM pg_stat_user_tables")
    names = ("kept", name, 'select "a@b"', "hiersql_new_rows")
    assert set(tables) == {("My.Schema", "Lists"), *(("public", name) for name in names)}
    with pytest.raises(hiersql.InvalidArgumentError, match="63 bytes"):
        write_output(pl.DataFrame({"a": [1]}), f"{database.url}#{'x' * 64}")


def test_write_common_duckdb_types_keeps_values(database):
    with open_in_memory_session() as db:
        rows = db.run_user_query(
            """SELECT 1::TINYINT AS tiny, 18446744073709551615::UBIGINT AS huge, sum(2) AS total, 1.25 AS price,
            DATE '2024-01-02' AS day, TIMESTAMP '2024-01-02 03:04:05.000006' AS time, INTERVAL 90 MINUTES AS pause,
            ['a', NULL] AS tags, {'a': [1]} AS record, NULL AS nothing, 'a'::ENUM('a') AS kind"""
        )
    write_output(rows, f"{database.url}#types")
    assert json.loads(database.fetch_rows("SELECT to_json(types)::text FROM types")[0][0]) == {
        "tiny": 1,
        "huge": "18446744073709551615",
        "total": 2,
        "price": 1.25,
        "day": "2024-01-02",
        "time": "2024-01-02T03:04:05.000006",
        "pause": "01:30:00",
        "tags": ["a", None],
        "record": '{"a": [1]}',
        "nothing": None,
        "kind": "a",
    }
    write_output(rows.clear(), f"{database.url}#types")
    assert database.fetch_rows("SELECT count(*) FROM types") == [(0,)]
