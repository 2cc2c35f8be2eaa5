"""SQLite as a source and an output. Python's sqlite3 module writes the inputs and reads the results."""

import json
import sqlite3
import subprocess
import sys
from contextlib import closing

import polars as pl
import pytest
from fixtures.streaming import make_streaming_warehouse

import hiersql
from hiersql.databases.output import write_output
from hiersql.db import open_in_memory_session
from hiersql.ingest import read_ids, read_table

VIEWS = """
    CREATE TABLE views (user_id, item_id, time);
    INSERT INTO views VALUES ('007', 'a', '2024-01-01 10:00:00'), ('7', 'b', '2024-01-02 10:00:00');
"""


def execute_script(path, script):
    with closing(sqlite3.connect(path)) as client:
        client.executescript(script)


def fetch_rows(path, query):
    with closing(sqlite3.connect(path)) as client:
        return client.execute(query).fetchall()


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "my shop?.db"
    execute_script(path, VIEWS)
    return path


def test_read_mixed_column_with_late_values_is_exact(path):
    late_values = [2**63 - 1, "007", 7.0, 0.1 + 0.2, b"\xde\xad", "ü"]
    with closing(sqlite3.connect(path)) as client, client:
        client.execute("CREATE TABLE mixed (user_id, note)")
        client.executemany("INSERT INTO mixed VALUES (?, NULL)", ((index,) for index in range(20_000)))
        client.executemany("INSERT INTO mixed VALUES (?, 'late')", ((value,) for value in late_values))
    rows = read_table(f"{path}#mixed", ("user",), (), keep_others=True)
    expected = ["9223372036854775807", "007", "7", "0.30000000000000004", "dead", "ü"]
    assert rows["user"].to_list() == [*map(str, range(20_000)), *expected]
    assert rows["note"].to_list() == [None] * 20_000 + ["late"] * 6


def test_read_query_table_glob_and_only_table_select_their_rows(path):
    assert read_ids(str(path)) == read_ids(f"sqlite:///{path}#VIEWS") == ["007", "7"]
    assert read_ids(f"{path.parent}/*.db#main.views") == ["007", "7"]
    assert read_ids(f"{path}#SELECT user_id FROM views WHERE item_id <> '#' ORDER BY time DESC;") == [
        "7",
        "007",
    ]
    assert read_ids(f"{path}#SELECT user_id FROM views WHERE 0 -- none") == []


@pytest.mark.parametrize(
    ("selector", "message"),
    [
        ("", r'has the tables "a\.b", views\. Append one'),
        ("#veiws", "Did you mean 'views'"),
        ("#SELECT nope FROM views", r"the query on .*: no such column: nope\.$"),
        ("#WITH t AS (SELECT 1) DELETE FROM views", "syntax error"),
        (
            "#WITH numbers (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < 20000) "
            "SELECT json(iif(n < 20000, n, '{')) AS user_id FROM numbers",
            "malformed JSON",
        ),
        ("#SELECT CAST(x'ff' AS TEXT) AS user_id", "not UTF-8"),
        ("#SELECT 9007199254740993.0 AS user_id", "rounded"),
        ("x.db#views", "There is no file"),
    ],
)
def test_read_bad_source_raises_and_leaves_file_unchanged(path, selector, message):
    execute_script(path, 'CREATE TABLE "a.b" (x)')
    content = path.read_bytes()
    with pytest.raises(hiersql.HiersqlError, match=message):
        read_ids(f"{path}{selector}")
    assert [file.read_bytes() for file in path.parent.iterdir()] == [content]


def test_append_reads_rows_that_are_only_in_write_ahead_log(path, warehouse):
    # Two copies of SQLite in one process do not see each other's locks, so the writer is another process.
    script = """if True:
        import sqlite3, sys
        client = sqlite3.connect(sys.argv[1], autocommit=True)
        for statement in sys.stdin:
            print(client.execute(statement).fetchall(), flush=True)"""
    command = [sys.executable, "-c", script, path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as writer:

        def execute_statement(statement):
            print(statement, file=writer.stdin, flush=True)
            writer.stdout.readline()

        execute_statement("PRAGMA journal_mode = WAL")
        warehouse.load(path)
        modification_time = path.stat().st_mtime_ns
        execute_statement("INSERT INTO views VALUES ('8', 'c', '2024-01-03 10:00:00')")
        assert path.stat().st_mtime_ns == modification_time
        summary = warehouse.load(path, append=True)
    assert summary["source", "loaded", "duplicate"].rows() == [(f"{path}#views", 1, 2)]


def test_append_table_without_times_adds_only_new_rows(path, warehouse):
    execute_script(path, "CREATE TABLE likes AS SELECT user_id, item_id FROM views")
    warehouse.load(f"{path}#likes")
    for old_row_count in (2, 3):
        execute_script(path, "INSERT INTO likes VALUES ('7', 'b')")
        summary = warehouse.load(f"{path}#likes", append=True)
        assert summary["loaded", "duplicate"].rows() == [(1, old_row_count)]


def test_write_keeps_index_and_view_and_failure_keeps_rows(path):
    execute_script(
        path,
        """CREATE TABLE Lists (id TEXT CHECK (id <> 'bad'), Rank INT, note DEFAULT 'new');
        CREATE INDEX by_id ON lists (id); CREATE VIEW top AS SELECT * FROM lists WHERE rank = 1;
        INSERT INTO lists VALUES ('old', 1, 'old')""",
    )
    with pytest.raises(hiersql.HiersqlError, match=r"CHECK constraint failed.*unchanged"):
        write_output(pl.DataFrame({"rank": [1, 2], "id": ["007", "bad"]}), f"{path}#lists")
    assert fetch_rows(path, "SELECT * FROM top") == [("old", 1, "old")]
    write_output(pl.DataFrame({"rank": [1, 2], "id": ["007", "b"]}), f"{path}#lists")
    assert fetch_rows(path, "SELECT * FROM top") == [("007", 1, "new")]
    assert fetch_rows(path, "SELECT name FROM pragma_index_list('lists')") == [("by_id",)]


def test_write_names_stay_text_and_table_with_other_columns_is_unchanged(path):
    name = 'x"; DROP TABLE views; --'
    write_output(pl.DataFrame({name: ["=1"]}), f"{path}#{name}")
    with pytest.raises(hiersql.InvalidArgumentError, match="has no column 'a', and is unchanged"):
        write_output(pl.DataFrame({"a": [1]}), f"{path}#{name}")
    assert fetch_rows(path, "SELECT name FROM sqlite_schema ORDER BY name") == [("views",), (name,)]
    assert read_table(f"{path}#{name}", (), (), keep_others=True).to_dicts() == [{name: "=1"}]


def test_write_every_duckdb_type_keeps_rows_and_columns(path):
    with open_in_memory_session() as db:
        rows = db.run_user_query("FROM test_all_types()")
    write_output(rows, f"{path}#types")
    assert [row[1] for row in fetch_rows(path, "PRAGMA table_info(types)")] == rows.columns
    assert fetch_rows(path, "SELECT bigint, ubigint FROM types") == [
        (-(2**63), "0"),
        (2**63 - 1, str(2**64 - 1)),
        (None, None),
    ]


@pytest.mark.parametrize("selector", ["", "#SELECT 1"])
def test_cli_output_without_table_fails_before_work(path, selector, cli):
    assert "Name the table" in cli("sql", "absent", "SELECT 1", "--output", f"{path}{selector}", status=1).err


@pytest.mark.costly
def test_cli_and_project_write_lists_and_embeddings(tmp_path, cli):
    warehouse, path = make_streaming_warehouse(tmp_path), tmp_path / "out" / "lists.sqlite"
    warehouse.train("svd", "svd")
    cli("recommend", warehouse.path, "shows", "--output", f"{path}#lists")
    cli("export", warehouse.path, "svd", "embeddings", "--output", f"{path}#vectors")
    (tmp_path / "job.toml").write_text(
        f"""warehouse = '{warehouse.path}'
        [[recommend]]
        name = 'shows'
        users = 'out/lists.sqlite#SELECT user_id FROM lists'
        output = 'out/lists.sqlite#project'"""
    )
    cli("run", tmp_path / "job.toml")
    expected = warehouse.recommend("shows").rows()
    assert fetch_rows(path, "SELECT * FROM lists") == fetch_rows(path, "SELECT * FROM project") == expected
    vectors = warehouse.sql("SELECT vector FROM embeddings ORDER BY kind, id")["vector"].to_list()
    assert [json.loads(text) for (text,) in fetch_rows(path, "SELECT vector FROM vectors")] == vectors


@pytest.mark.costly
def test_load_csv_imports_no_driver(tmp_path):
    (tmp_path / "views.csv").write_text("user,item\n1,2\n")
    script = "import hiersql.cli, sys; hiersql.connect('w.duckdb').load('views.csv'); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert "hiersql.ingest.sources" in modules
    assert "adbc" not in modules
