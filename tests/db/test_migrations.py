"""Migrations between format versions."""

import duckdb
from data.format_1.fixture import extract_file

import hiersql
from hiersql.db import migrations, queries
from hiersql.db.session import open_in_memory_session

# The columns of the two attribute tables come from the user's files.
SCHEMA_FILTER = "schema_name = '_hiersql' AND table_name NOT IN ('item_attributes', 'user_attributes')"
SCHEMA_QUERIES = {
    "columns": """
        SELECT schema_name, table_name, column_index, column_name, data_type, is_nullable, column_default
        FROM duckdb_columns() SEMI JOIN duckdb_tables() USING (table_oid)""",
    "constraints": "SELECT schema_name, table_name, constraint_text FROM duckdb_constraints()",
    "indexes": "SELECT schema_name, table_name, index_name, expressions FROM duckdb_indexes()",
    "sequences": "SELECT schema_name, sequence_name AS table_name FROM duckdb_sequences()",
}


def read_schema(path):
    with duckdb.connect(path, read_only=True) as client:
        return {
            part: client.execute(f"FROM ({query}) WHERE {SCHEMA_FILTER} ORDER BY ALL").fetchall()
            for part, query in SCHEMA_QUERIES.items()
        }


def test_migration_from_format_1_matches_schema_of_new_file(warehouse, tmp_path):
    warehouse.load("SELECT 'a' AS user, 'x' AS item")
    migrated = hiersql.connect(extract_file("warehouse.duckdb", tmp_path))
    migrated.sql("SELECT 1", write=True)
    expected = read_schema(warehouse.path)
    assert expected["columns"]
    assert read_schema(migrated.path) == expected, "A change in sql/schema/ needs a file in sql/migrations/."


def test_apply_migration_runs_files_in_name_order_then_python_steps(tmp_path, monkeypatch):
    directory = tmp_path / "migrations" / "99"
    directory.mkdir(parents=True)
    (directory / "b.sql").write_text("INSERT INTO steps VALUES ('b')")
    (directory / "a.sql").write_text("CREATE TABLE steps AS SELECT 'a' AS step")
    monkeypatch.setattr(queries, "ROOT", tmp_path)
    monkeypatch.setitem(
        migrations.PYTHON_STEPS, 99, [lambda db: db.run_user_query("INSERT INTO steps VALUES ('python')")]
    )
    with open_in_memory_session() as db:
        migrations.apply_migration(db, 99)
        assert db.run_user_query("FROM steps")["step"].to_list() == ["a", "b", "python"]
