import sqlite3
import sys
from contextlib import closing
from datetime import datetime
from threading import Event

import polars as pl
import pytest
from fixtures.shop import make_shop_tables

import hiersql
from hiersql.db import Store
from hiersql.demo import streaming

PROJECT = """
[load]
interactions = "SELECT * FROM 'interactions.csv'"
items = "items.csv"

[[hierarchy]]
name = "shows"
path = ["series", "season"]
mixed = true

[[evaluate]]
model = ["popular", "item_knn"]
target = "shows"
set = { k = [5, 20] }

[[train]]
name = "home"
model = "item_knn"
target = "shows"

[[rules]]
name = "home"
deny = "SELECT '1' AS item_id"

[[recommend]]
name = "home"
top_n = 3
output = "out/lists.csv"
"""


def count_rows(warehouse):
    tables = ("interactions", "runs", "recommenders", "recommendations")
    return [warehouse.sql(f"SELECT count(*) FROM {table}").item() for table in tables]


@pytest.mark.costly
def test_run_resolves_paths_from_project_directory_and_is_idempotent(tmp_path, cli):
    streaming.write_csv_files(tmp_path, users=50, films=30, series=10, views=1500)
    (tmp_path / "nightly.toml").write_text(PROJECT, "utf-8-sig")
    assert "k=20" in cli("run", tmp_path / "nightly.toml").out
    expected_counts = count_rows(hiersql.connect(tmp_path / "nightly.duckdb"))
    assert expected_counts == [1500, 3, 1, pl.read_csv(tmp_path / "out" / "lists.csv").height]
    (tmp_path / "nightly.toml").write_text(PROJECT.replace("'1'", "'2'"))
    warehouse = hiersql.run(tmp_path / "nightly.toml")
    assert count_rows(warehouse) == expected_counts
    assert warehouse.rules("home")["value"].to_list() == ["SELECT '2' AS item_id"]


@pytest.mark.parametrize(
    ("replacement", "message"),
    [
        (("[[train]]", "[[trian]]"), "Did you mean 'train'"),
        (("lists.csv", "lists.xlsx"), "Cannot write rows as .xlsx"),
        (("top_n", "topn"), "Did you mean 'top_n'"),
        (('model = "item_knn"', 'model = "itemknn"'), "[train]: Unknown model"),
        (("k = [5, 20]", "k = [5, -1]"), "Bad k"),
        (('name = "shows"', ""), "'name' is missing"),
        (('"items.csv"', "items.csv"), "not valid TOML"),
        (("{ k = [5, 20] }", '"k=5"'), "set must be a table"),
    ],
)
def test_run_invalid_project_fails_before_first_step(tmp_path, cli, replacement, message):
    (tmp_path / "job.toml").write_text(PROJECT.replace(*replacement))
    assert message in cli("run", tmp_path / "job.toml", status=1).err
    assert not (tmp_path / "job.duckdb").exists()


MAILING_PROJECT = """
[load]
interactions = "orders.csv"

[[sql]]
query = "SELECT arm, count(*) AS users FROM campaign_assignments GROUP BY arm"
output = "arms-{date}.csv"

[[sql]]
query = "CREATE OR REPLACE TABLE sold_out AS SELECT 'p1' AS item_id"
write = true
after = "load"

[[train]]
name = "mail"
model = "popular"
set = { deny = "FROM sold_out" }

[[audience]]
recommender = "mail"
id = "p2"
top_n = 50
output = "audience.csv"

[[campaign_send]]
name = "weekly-{week}"
arms = "mail"
users = "audience.csv"
holdout = 0.2
output = "crm.sqlite#mailing"
"""


@pytest.mark.costly
def test_run_weekly_mailing_is_idempotent(tmp_path, monkeypatch):
    pytest.importorskip("adbc_driver_sqlite")

    class FrozenDatetime(datetime):
        @classmethod
        def now(cls, tz=None):
            return datetime(2021, 1, 3, tzinfo=tz)

    monkeypatch.setattr("hiersql.project.config.datetime", FrozenDatetime)
    make_shop_tables()[0].write_csv(tmp_path / "orders.csv")
    (tmp_path / "weekly.toml").write_text(MAILING_PROJECT)
    mailings = []
    for _ in range(2):
        hiersql.run(tmp_path / "weekly.toml")
        with closing(sqlite3.connect(tmp_path / "crm.sqlite")) as connection:
            mailings.append(connection.execute("SELECT campaign, user_id, id FROM mailing").fetchall())
    assert mailings[0] == mailings[1]
    campaigns, user_ids, item_ids = map(set, zip(*mailings[0], strict=True))
    assert campaigns == {"weekly-2020-W53"} and "p1" not in item_ids
    arms = dict(pl.read_csv(tmp_path / "arms-2021-01-03.csv").rows())
    assert arms == {"mail": len(user_ids), "holdout": 50 - len(user_ids)}


FILE_PROJECT = """
[load]
interactions = "views.csv"

[[train]]
name = "home"
model = "popular"
"""


@pytest.fixture
def write_file_project(tmp_path, monkeypatch):
    """A function that writes a project whose load runs beside the check of its models, and returns its path."""
    monkeypatch.setattr("hiersql.utils.parallel._thread_limit", 2)
    (tmp_path / "views.csv").write_text("user,item\na,x\nb,x\nb,y\n")

    def write_project(text):
        (tmp_path / "job.toml").write_text(text)
        return tmp_path / "job.toml"

    return write_project


def test_run_unknown_model_interrupts_first_load_and_leaves_no_file(
    write_file_project, tmp_path, monkeypatch
):
    def run_endless_statement(loader, *arguments):
        loader.db.run_user_query(f"SELECT sum(range) FROM range({10**18})")

    monkeypatch.setattr("hiersql.ingest.loader.Loader.load_interactions", run_endless_statement)
    path = write_file_project(FILE_PROJECT.replace("popular", "poplar"))
    with pytest.raises(hiersql.NotFoundError, match=r"^[^,]*job.toml, \[train\]: Unknown model 'poplar'"):
        hiersql.run(path)
    assert sorted(entry.name for entry in tmp_path.iterdir()) == ["job.toml", "views.csv"]


def test_run_check_that_fails_after_first_load_leaves_no_file(write_file_project, tmp_path, monkeypatch):
    is_checkpointed, execute = Event(), Store.execute

    def execute_and_signal(store, connection, *statements):
        execute(store, connection, *statements)
        if statements == ("CHECKPOINT warehouse",) and store.creation_check:
            is_checkpointed.set()

    def fail_after_checkpoint(*arguments):
        assert is_checkpointed.wait(60)
        raise hiersql.InvalidArgumentError("late")

    monkeypatch.setattr(Store, "execute", execute_and_signal)
    monkeypatch.setattr("hiersql.models.configs.create_config", fail_after_checkpoint)
    with pytest.raises(hiersql.InvalidArgumentError, match="late"):
        hiersql.run(write_file_project(FILE_PROJECT))
    assert not (tmp_path / "job.duckdb").exists()


def test_run_with_concurrent_check_trains_and_restores_switch_interval(write_file_project):
    switch_interval = sys.getswitchinterval()
    warehouse = hiersql.run(write_file_project(FILE_PROJECT))
    assert warehouse.sql("SELECT id FROM recommend('home', 'a')").item() == "y"
    assert sys.getswitchinterval() == switch_interval
