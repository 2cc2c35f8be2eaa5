"""Arguments that commands and methods share: outputs, user lists and accepted value types."""

import io
import json
import sys

import numpy as np
import polars as pl
import pytest
from fixtures.contents import copy_warehouse

import hiersql
from hiersql import HiersqlError, InvalidArgumentError


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    warehouse = hiersql.connect(tmp_path_factory.mktemp("arguments") / "w.duckdb")
    warehouse.load("SELECT n % 10 AS user_id, n * n % 13 AS item_id FROM range(30) AS t (n)")
    warehouse.train("home", hiersql.Popular)
    return warehouse


@pytest.fixture
def trained_copy(trained, tmp_path):
    return copy_warehouse(trained, tmp_path)


def test_output_invalid_path_fails_before_evaluation(trained, cli, tmp_path):
    for options, message in (
        ([tmp_path / "runs.xlsx"], "Cannot write rows as .xlsx"),
        ([tmp_path], "is a directory"),
        ([trained.path, "--format", "table"], "would be overwritten"),
    ):
        assert (
            message in cli("evaluate", trained.path, "--model", "popular", "--output", *options, status=1).err
        )
    assert trained.sql("FROM runs").is_empty()


def test_output_replacement_keeps_symlink_and_permissions(trained, cli, tmp_path):
    (private := tmp_path / "private.json").touch(0o600)
    (link := tmp_path / "link.json").symlink_to(private)
    cli("sql", trained.path, """SELECT '{"broken' AS params""", "--output", link)
    assert json.loads(private.read_text()) == [{"params": '{"broken'}]
    assert private.stat().st_mode & 0o777 == 0o600


def test_stdout_in_ascii_locale_is_utf8(trained, cli, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", pipe := io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
        cli("sql", trained.path, "SELECT '七人の侍' AS label", "--format", "csv")
    assert pipe.buffer.getvalue().decode() == "label\n七人の侍\n"


def test_users_file_with_ambiguous_id_column_requires_column_option(trained_copy, cli, tmp_path):
    (requests := tmp_path / "requests.csv").write_text("id,customer_id\n1,7\n")
    assert "could be the user" in cli("erase", trained_copy.path, "--users", requests, status=1).err
    user_options = ["--users", requests, "--column", "user=customer_id"]
    stdout = cli("recommend", trained_copy.path, "home", *user_options, "--format", "json").out
    assert {row["user_id"] for row in json.loads(stdout)} == {"7"}
    cli("erase", trained_copy.path, *user_options)
    assert trained_copy.sql("FROM users WHERE user_id IN ('1', '7')").rows() == [("1",)]


def test_load_customer_name_column_is_not_item_label(warehouse):
    warehouse.load(pl.DataFrame({"Email": ["a@example.com"], "Name": ["Ann"], "Lineitem sku": ["007"]}))
    assert warehouse.sql("SELECT item_id, label FROM items").rows() == [("007", None)]


def test_scalar_argument_equals_list_of_one(trained_copy):
    first, second = trained_copy.recommend("home", ["1"], 2)["id"]
    assert trained_copy.recommend("home", user="1", top_n=1, exclude=int(first))["id"].to_list() == [second]
    assert trained_copy.recommend("home", 1, 1)["id"].to_list() == [first]
    with pytest.raises(HiersqlError, match="go in a list"):
        trained_copy.recommend("home", "1")
    trained_copy.rules("home", deny="SELECT '1' AS item_id")
    assert trained_copy.rules("home", remove=1).is_empty()


def test_evaluate_accepts_classes_and_numpy_values(trained_copy):
    five, split = np.int64(5), hiersql.LeaveOneOut
    grid = {"beta": np.array([0, 0.5])}
    trained_copy.evaluate(hiersql.Popular, set=grid, top_n=five, seed=five, protocol=split, test_users=five)
    row = trained_copy.leaderboard(runs=2).row(0, named=True)
    assert (row["top_n"], json.loads(row["params"])["beta"]) == (5, 0.5)
    assert json.loads(row["split"]).items() >= {"test_users": 5, "seed": 5}.items()


def test_recommend_unknown_user_warns(trained, cli):
    assert "such as '01'" in cli("recommend", trained.path, "home", "--user", "1", "--user", "01").err


def test_rules_with_unknown_ids_warn(trained_copy, cli):
    stderr = cli(
        "rules", trained_copy.path, "home", "--deny", "SELECT unnest(['1', '01', '4']) AS item_id"
    ).err
    assert "1 of 3, such as '01'" in stderr
    assert not cli("rules", trained_copy.path, "home", "--allow", "SELECT item_id FROM items").err


def test_publish_with_broken_rule_raises(trained_copy, tmp_path):
    trained_copy.sql("CREATE TABLE stock AS SELECT '1' AS item_id", write=True)
    trained_copy.rules("home", allow="FROM stock")
    trained_copy.sql("DROP TABLE stock", write=True)
    with pytest.raises(HiersqlError, match="Cannot use the allow rule"):
        trained_copy.publish(tmp_path / "live.duckdb")
    assert not (tmp_path / "live.duckdb").exists()


def test_invalid_arguments_raise(trained):
    with pytest.raises(InvalidArgumentError, match="always a file"):
        hiersql.connect(":memory:")
    with pytest.raises(InvalidArgumentError, match="seed must be an integer"):
        trained.train("other", "als", seed=-1)
