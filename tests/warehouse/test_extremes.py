"""Skewed data, a low memory limit, and names that contain SQL or spreadsheet formulas."""

import csv
import io
import os
import subprocess
import sys

import polars as pl
import pytest

import hiersql

# One user has all 50,000 titles, every user has the title 0, and the series has 5,000 episodes.
SKEWED_INTERACTIONS = """
SELECT 'heavy' AS user, range AS item FROM range(50000)
UNION ALL SELECT 'u' || range, 0 FROM range(20000)
UNION ALL SELECT 'u' || range // 3, range * 7919 % 50000 FROM range(60000)
"""
SKEWED_ITEMS = """
SELECT range AS item, if(range BETWEEN 1 AND 5000, 'Soap', NULL) AS series, range AS episode FROM range(50000)
"""


@pytest.mark.slow
@pytest.mark.parametrize("model", ["item_knn", "user_knn", "rp3beta", "als"])
def test_commands_on_skewed_data_stay_below_memory_bound(tmp_path, measure_peak_megabytes, model):
    warehouse = hiersql.connect(tmp_path / "w.duckdb")
    warehouse.load(SKEWED_INTERACTIONS, SKEWED_ITEMS)
    (tmp_path / "users.csv").write_text("user\nheavy\nu1\nu2\n")
    for command, *options in (
        ["hierarchy", "shows", "--path", "series", "--mixed", "--order", "episode"],
        ["evaluate", "--model", model, "--target", "shows", "--protocol", "holdout"],
        ["evaluate", "--model", model, "--target", "shows", "--test-users", tmp_path / "users.csv"],
        ["train", "all", "--model", model, "--target", "shows"],
        ["recommend", "all", "--output", tmp_path / "lists.csv"],
        ["sql", "FROM recommend('all', 'heavy') UNION ALL FROM recommend('all', 'u1')"],
    ):
        assert measure_peak_megabytes(command, warehouse.path, *options) < 1500, options
    assert warehouse.sql("SELECT count(DISTINCT user_id) FROM recommendations").item() == 20000


@pytest.fixture
def measure_peak_megabytes():
    def run_command(*arguments):
        with subprocess.Popen(
            [sys.executable, "-m", "hiersql", *arguments], stdout=subprocess.DEVNULL
        ) as child:
            _, status, usage = os.wait4(child.pid, 0)
        print(*arguments, f"{usage.ru_utime + usage.ru_stime:.1f} s, {usage.ru_maxrss >> 10} MB")
        assert status == 0
        return usage.ru_maxrss / 1024

    return run_command


def test_write_beyond_memory_limit_spills_beside_file(tmp_path):
    warehouse = hiersql.connect(tmp_path / "w.duckdb", memory="100MB")
    warehouse.load("SELECT 'user ' || range % 999 AS user, range % 50 AS item FROM range(1500000)")
    assert warehouse.sql("SELECT count(*) FROM interactions").item() == 1_500_000
    spilling_query = (
        "CREATE TEMP TABLE big AS SELECT random() FROM range(15000000); FROM duckdb_temporary_files()"
    )
    assert warehouse.sql(spilling_query, write=True)["path"][0].startswith(str(tmp_path))
    assert list(tmp_path.iterdir()) == [warehouse.path]


def test_names_with_sql_or_formulas_are_treated_as_text(cli, warehouse, tmp_path):
    name, user, item = "x'; DROP VIEW items; --\"", "=cmd|' /C calc'!A0", '+1;"2"'
    label = "@SUM(A1)\x1b[2J[bold]"
    interactions = pl.DataFrame({"user": [user, "b", "b"], "item": ["seen", "seen", item]})
    warehouse.load(
        interactions,
        pl.DataFrame({"item": [item], "title": [label], "=kind": [name]}),
        unlisted_items="offer",
    )
    warehouse.hierarchy("kinds", attribute="=kind", separator="|")
    warehouse.train(name, "popular")
    assert warehouse.sql("SELECT user_id, id FROM ratings('kinds')").rows() == [("b", name)]
    recommendations = warehouse.sql("SELECT id, label FROM recommend($name, $user)", name=name, user=user)
    assert recommendations.rows() == [(item, label)]
    stdout = cli("recommend", warehouse.path, name, "--user", user).out
    assert "@SUM(A1)\\x1b[2J[bold]" in stdout
    assert name in cli("info", warehouse.path).out
    for command, *options in (
        ["recommend", name],
        ["sql", "FROM items"],
        ["info"],
        ["erase", "--user", user],
    ):
        exported = cli(command, warehouse.path, *options, "--format", "csv").out
        assert not [
            field
            for row in csv.reader(io.StringIO(exported))
            for field in row
            if field.startswith(tuple("=+@"))
        ]
    assert warehouse.drop(recommender=name).rows() == [("recommender", name)]
    assert warehouse.sql("FROM users").rows() == [("b",)]
