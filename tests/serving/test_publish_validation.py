"""`publish` refuses a copy that would fail to serve, and keeps the previous one."""

import shutil
import subprocess
import sys
from pathlib import Path

import duckdb
import pytest
from fixtures.marks import mark_costly
from fixtures.streaming import assert_lists_equal, make_streaming_warehouse, recommend_in_sql, run_sql

import hiersql
from hiersql.serving import validation
from hiersql.utils.errors import HiersqlError

FEED = """
CREATE TABLE feed AS
SELECT user_id, language, item_id, 1.5::DOUBLE AS margin, '2' AS margin_text, item_id AS code
FROM (VALUES ('u1', 'en'), ('u7', 'de')) AS readers(user_id, language), (VALUES ('1'), ('12')) AS items(item_id)
"""
LAST_ROW = "WHERE user_id = 'u7' AND item_id = '12'"
FOR_ALL_USERS = "SELECT item_id, margin AS boost FROM feed"
PER_USER = "SELECT user_id, item_id, margin AS boost FROM feed"
PER_GROUP = "SELECT language AS user_language, item_id, margin AS boost FROM feed"


@pytest.fixture(scope="module")
def template_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("published")
    warehouse = make_streaming_warehouse(directory)
    warehouse.sql(FEED, write=True)
    warehouse.publish(directory / "live.duckdb")
    return directory


@pytest.fixture
def warehouse(template_directory, tmp_path, monkeypatch):
    """A warehouse with the table `feed`. The working directory has its published copy, live.duckdb."""
    monkeypatch.chdir(shutil.copytree(template_directory, tmp_path / "service"))
    return hiersql.connect("service.duckdb")


def assert_publish_fails(warehouse, message):
    copy_path = warehouse.path.with_name("live.duckdb")
    previous_bytes, previous_files = copy_path.read_bytes(), set(copy_path.parent.iterdir())
    with pytest.raises(HiersqlError, match=f"(?s)Nothing was published.*{message}"):
        warehouse.publish(copy_path)
    assert copy_path.read_bytes() == previous_bytes
    assert set(copy_path.parent.iterdir()) == previous_files


@pytest.mark.costly
@pytest.mark.parametrize(
    ("rule", "assignment", "message"),
    [
        (FOR_ALL_USERS, "margin = -0.2", r"For id '12', it gives the boost -0.2.*invalid rows: 1\)"),
        (PER_USER, "margin = -0.2", "id '12' and user_id 'u7', it gives the boost -0.2"),
        (PER_GROUP, "margin = 'nan'", "id '12' and user_language 'de', it gives the boost nan"),
        (PER_USER, "margin = 1e6 + 1", "id '12' and user_id 'u7', it gives the boost 1000001"),
        (
            "SELECT user_id, item_id, margin_text AS boost FROM feed",
            "margin_text = 'n/a'",
            "id '12' and user value 'u7', a rule gives the boost 'n/a'",
        ),
        ("SELECT user_id, code::INTEGER AS item_id, 2 AS boost FROM feed", "code = 'x9'", "'x9' to INT32"),
    ],
)
def test_publish_one_invalid_rule_row_is_refused(warehouse, rule, assignment, message):
    warehouse.rules("shows", boost=rule)
    warehouse.sql(f"UPDATE feed SET {assignment} {LAST_ROW}", write=True)
    assert_publish_fails(warehouse, f"'shows'.*boost rule `{rule[:40]}.*{message}")


@pytest.mark.costly
def test_publish_null_and_boundary_boosts_are_served(warehouse):
    warehouse.rules("shows", boost=PER_USER)
    boosts = "CASE WHEN user_id = 'u7' THEN NULL WHEN item_id = '1' THEN 0 ELSE 1e6 END"
    warehouse.sql(f"UPDATE feed SET margin = {boosts}", write=True)
    copy = hiersql.connect(warehouse.publish("live.duckdb"))
    assert_lists_equal(
        recommend_in_sql(copy, "shows", ["u1", "u7"]), warehouse.recommend("shows", ["u1", "u7"])
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [("DROP TABLE feed", "feed does not exist"), ("ALTER TABLE feed DROP margin", '"margin" not found')],
)
def test_publish_missing_rule_table_or_column_is_refused(warehouse, change, message):
    warehouse.rules("shows", boost=PER_USER)
    warehouse.sql(change, write=True)
    assert_publish_fails(warehouse, f"'shows'.*boost rule.*{message}")


@pytest.mark.costly
@pytest.mark.parametrize(
    ("definition", "rule"),
    [
        ("SELECT 1", "FROM 'stock.csv'"),
        ("SELECT 1", "FROM read_csv('{directory}/stock.csv')"),
        ("CREATE VIEW stock AS FROM '{directory}/stock.csv'", "FROM stock"),
        ("CREATE MACRO in_stock(id) AS id IN (FROM 'stock.csv')", "SELECT '1' AS id WHERE in_stock(1)"),
        ("SELECT 1", "SELECT item_id FROM warehouse.feed"),
    ],
)
def test_publish_rule_with_external_dependency_is_refused(warehouse, definition, rule):
    directory = warehouse.path.parent
    (directory / "stock.csv").write_text("item_id\n1\n")
    warehouse.sql(definition.format(directory=directory), write=True)
    warehouse.rules("shows", deny=rule.format(directory=directory))
    assert_publish_fails(warehouse, "deny rule.*CREATE OR REPLACE TABLE")
    assert warehouse.sql("FROM 'stock.csv'").item() == 1  # Later commands have file access.


def test_publish_rule_with_environment_variable_is_refused(warehouse):
    warehouse.sql("CREATE VIEW blocked AS SELECT '1' AS id", write=True)
    warehouse.rules("shows", deny="FROM blocked")
    # Only DuckDB's command-line client has getenv.
    client = Path(sys.executable).with_name("duckdb")
    statement = "CREATE OR REPLACE VIEW blocked AS SELECT getenv('BLOCKED_ID') AS id"
    subprocess.run([client, warehouse.path, statement], check=True)
    assert_publish_fails(warehouse, "deny rule `FROM blocked`.*getenv")


def test_publish_rule_with_loaded_extension_is_refused(warehouse, monkeypatch):
    # json substitutes for an optional extension, since installing one needs a download.
    monkeypatch.setattr(validation, "BUILT_IN_EXTENSIONS", ["core_functions", "icu", "parquet"])
    warehouse.sql("CREATE MACRO is_valid(text) AS json_valid(text)", write=True)
    warehouse.rules("shows", deny="SELECT item_id FROM feed WHERE is_valid(code)")
    assert_publish_fails(warehouse, "deny rule.*needs the extension 'json'")


def test_publish_table_that_a_rule_reads_keeps_its_rows(warehouse):
    warehouse.evaluate("popular", "shows", test_users=["u1"])
    warehouse.sql("CREATE VIEW test_users AS SELECT DISTINCT user_id FROM user_metrics", write=True)
    warehouse.rules("shows", allow="SELECT user_id, item_id FROM test_users, items")
    copy = hiersql.connect(warehouse.publish("live.duckdb"))
    assert recommend_in_sql(copy, "shows", ["u1", "u7"])["user_id"].to_list() == ["u1"] * 10
    assert run_sql(copy, "FROM loads").is_empty()


def test_publish_rule_with_changed_columns_serves_like_python(warehouse):
    top_id = warehouse.recommend("shows", ["u1"], 1)["id"].item()
    warehouse.sql(f"CREATE TABLE blocked AS SELECT '{top_id}' AS id", write=True)
    warehouse.rules("shows", deny="FROM blocked")
    warehouse.sql("ALTER TABLE blocked ADD user_id VARCHAR DEFAULT 'u7'", write=True)
    copy = hiersql.connect(warehouse.publish("live.duckdb"))
    assert recommend_in_sql(copy, "shows", ["u1"], 1)["id"].item() == top_id


@pytest.mark.parametrize("parameter", mark_costly(["target", "cap", "balance"], quick_count=1))
def test_publish_missing_hierarchy_level_is_refused(warehouse, parameter):
    if parameter == "target":
        warehouse.train("seasons", "popular", "shows.season")
    else:
        value = "shows.season:1" if parameter == "cap" else "shows.season"
        # Only u7 has candidates, so no other user's request reaches the cap or the balance.
        warehouse.rules(
            "shows", allow=f"SELECT user_id, item_id FROM feed {LAST_ROW}", set={parameter: value}
        )
    warehouse.hierarchy("shows", path="series", mixed=True)
    assert_publish_fails(warehouse, "Unknown target 'shows.season'")


def test_publish_recommender_that_fails_in_sql_is_refused(warehouse):
    # Each rule is valid, but their product overflows a FLOAT.
    warehouse.sql("UPDATE feed SET margin = 1", write=True)
    warehouse.rules("shows", boost=[f"{FOR_ALL_USERS} LIMIT {limit}" for limit in range(10, 17)])
    warehouse.sql("UPDATE feed SET margin = 1e6", write=True)
    assert_publish_fails(warehouse, "'shows' fails.*out of range")


def test_publish_over_open_copy_of_earlier_release_succeeds(warehouse):
    with duckdb.connect("live.duckdb") as connection:
        connection.execute("UPDATE _hiersql.format SET definitions = 'earlier'")
    with duckdb.connect("live.duckdb", read_only=True) as connection:
        (previous_time,) = connection.execute("FROM published_copy").fetchone()
        warehouse.publish("live.duckdb")
    assert run_sql(hiersql.connect("live.duckdb"), "FROM published_copy").item() > previous_time
