"""The SQL of docs/sql.md in other DuckDB clients, read-only, on a renamed copy."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import polars as pl
import pytest
from fixtures.paths import REPOSITORY_ROOT
from fixtures.streaming import append_interactions, make_streaming_warehouse, run_sql

PAGE = (REPOSITORY_ROOT / "docs" / "sql.md").read_text("utf-8")
RECIPES = "".join(re.findall(r"^```sql\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL))
OLD_VERSIONS = re.search(r"CI tests (.*?) and the latest release", PAGE)[1].split(", ")
OLD_CLIENTS_DIRECTORY = os.environ.get("HIERSQL_OLD_CLIENTS")
PYTHON_CLIENT = """
import json, sys, duckdb
connection = duckdb.connect(sys.argv[1], read_only=True)
# A query that takes over two seconds would print a progress bar into the JSON.
connection.execute("SET enable_progress_bar = false")
statements = connection.extract_statements(sys.stdin.read())
results = [(statement.query, connection.execute(statement).fetchall()) for statement in statements]
print(json.dumps([duckdb.__version__, [rows for query, rows in results if "PREPARE" not in query]], default=str))
"""
CONSTRAINTS = {
    "allow": "SELECT item_id, user_language FROM items, (SELECT DISTINCT language FROM users) AS known(user_language) "
    "WHERE items.language IN (user_language, 'en')",
    "deny": "SELECT user_id, kind, id FROM campaign_sends WHERE time < as_of UNION SELECT 'u1', 'item', '4'",
    "set": {"cap": "genres:3", "balance": "kind", "balance_strength": 0.7},
}
OTHER_SCORER_QUERIES = "".join(
    f"""FROM recommend('{name}', 'u1'); FROM recommend_for('{name}', ['1', '2']);
    SELECT r.* FROM (VALUES ('u1'), ('u2')) AS u(id), recommend('{name}', u.id, n := 2) AS r ORDER BY 1, 2;"""
    for name in ("user_knn", "svd", "repeat", "demographic", "als")
) + "".join(
    f"FROM similar_to('{name}', '1'); FROM because('{name}', 'u1', '1');"
    for name in ("user_knn", "svd", "demographic")
)


def run_python_client(python, path, script):
    """Return the client's DuckDB version, and the rows of each query."""
    command = [python, "-c", PYTHON_CLIENT, path]
    process = subprocess.run(command, input=script, capture_output=True, text=True, encoding="utf-8")
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


def assert_results_equal(results, expected_results):
    assert len(results) == len(expected_results)
    for rows, expected_rows in zip(results, expected_results, strict=True):
        assert [list(map(normalize_value, row)) for row in rows] == [
            list(map(to_expected_value, row)) for row in expected_rows
        ]


def to_expected_value(value):
    return pytest.approx(value, rel=1e-5) if isinstance(value, float) else normalize_value(value)


def normalize_value(value):
    """The command-line client prints a boolean as text."""
    return json.dumps(value) if isinstance(value, bool) else value


@pytest.fixture(params=OLD_VERSIONS)
def run_old_client(request):
    if not OLD_CLIENTS_DIRECTORY:
        pytest.skip(
            "Set HIERSQL_OLD_CLIENTS to a directory with an environment for each version, as .ci/run does."
        )

    def run_script(path, script):
        python = Path(OLD_CLIENTS_DIRECTORY, request.param, "bin", "python")
        version, results = run_python_client(python, path, script)
        assert version == request.param
        return results

    return run_script


@pytest.fixture(scope="module", params=["plain", "with constraints"])
def cookbook(request, tmp_path_factory):
    """A published copy, a script, and the rows of each of its queries in the current Python client."""
    warehouse = make_streaming_warehouse(tmp_path_factory.mktemp("cookbook"))
    warehouse.train("genres", "item_knn", "genres", set={"recommend_seen": True, "aggregation": "log"})
    warehouse.train("shows", "item_knn", "shows", set={"half_life": 90})
    if request.param == "plain":
        for model in ("user_knn", "svd", "repeat", "demographic", "als"):
            warehouse.train(model, model, "shows")
    else:
        warehouse.train("items", "item_knn")
        warehouse.rules("shows", **CONSTRAINTS)
    script = RECIPES + OTHER_SCORER_QUERIES * (request.param == "plain")
    path = warehouse.publish(warehouse.path.with_name("live.duckdb"))
    path = path.rename(path.with_name("renamed copy.db"))
    _, expected_results = run_python_client(sys.executable, path, script)
    assert all(expected_results)
    return path, script, expected_results


@pytest.mark.costly
def test_cookbook_in_command_line_client_matches_python(cookbook):
    path, script, expected_results = cookbook
    command = [Path(sys.executable).with_name("duckdb"), "-readonly", "-bail", "-json", path]
    process = subprocess.run(command, input=script, capture_output=True, text=True, encoding="utf-8")
    assert process.returncode == 0, process.stderr
    results = json.loads("[" + process.stdout.replace("]\n[", "],[") + "]")
    assert_results_equal([[row.values() for row in rows] for rows in results], expected_results)


@pytest.mark.costly
def test_cookbook_in_old_client_matches_current_client(run_old_client, cookbook):
    path, script, expected_results = cookbook
    assert_results_equal(run_old_client(path, script), expected_results)


@pytest.mark.costly
def test_lateral_calls_with_new_titles_in_old_client_match_single_calls(run_old_client, tmp_path):
    warehouse = make_streaming_warehouse(tmp_path)
    warehouse.train("lists", "demographic", "shows")
    warehouse.load(
        items=pl.DataFrame({"item_id": ["p", "q"], "genres": ["drama|crime", "drama"]}), append=True
    )
    append_interactions(warehouse, "u1", ["p"])
    users, titles = ["u1", "u7", "nobody"], ["p", "q", "1"]
    calls = {
        "recommend('shows', {}, n := 99)": users,
        "recommend('lists', {}, n := 99)": users,
        "because('shows', {}, 'q')": users,
        "because('shows', {}, '15')": users,
        "similar_to('shows', {})": titles,
        "recommend_for('shows', [{}])": titles,
    }
    lateral_script = single_script = ""
    for call, values in calls.items():
        lateral_script += f"FROM unnest({values}) AS args(value), {call.format('args.value')} ORDER BY ALL;"
        queries = (f"SELECT {value!r}, * FROM {call.format(repr(value))}" for value in values)
        single_script += f"{' UNION ALL '.join(queries)} ORDER BY ALL;"
    _, expected_results = run_python_client(sys.executable, warehouse.path, single_script)
    assert all(expected_results)
    assert_results_equal(run_old_client(warehouse.path, lateral_script), expected_results)


@pytest.mark.costly
def test_views_and_evaluation_macros_in_old_client_match_current_client(run_old_client, full_warehouse):
    listing = "SELECT view_name FROM duckdb_views() WHERE schema_name = 'main' AND comment IS NOT NULL"
    sources = [f'"{name}"' for name in full_warehouse.sql(listing)["view_name"]]
    assert len(sources) > 25
    cutoff = full_warehouse.sql("SELECT median(time) FROM interactions").item()
    sources += [
        "compare((SELECT min(run_id) FROM runs), (SELECT min(run_id) FROM runs))",
        "ratings('items', c := 2)",
        "events('items')",
        f"(WITH lists AS (SELECT *, 1 AS rank FROM test_set('items', '{cutoff}')) FROM score_lists('lists', 'lists'))",
    ]
    script = "".join(f"SELECT count(COLUMNS(*)) FROM {source};" for source in sources)
    _, expected_results = run_python_client(sys.executable, full_warehouse.path, script)
    assert run_old_client(full_warehouse.path, script) == expected_results


def test_sql_page_lists_every_public_view_and_macro(tmp_path):
    public = run_sql(
        make_streaming_warehouse(tmp_path),
        """SELECT view_name, comment FROM duckdb_views() WHERE schema_name = 'main' AND NOT internal
        UNION SELECT function_name, comment FROM duckdb_functions() WHERE schema_name = 'main' AND NOT internal""",
    )
    assert len(public) > 30
    assert [
        name for name, comment in public.rows() if not (comment and re.search(f"`{name}[`(]", PAGE))
    ] == []
