"""Erased users are not stored again by later loads or by concurrent commands."""

import logging
from datetime import datetime

import polars as pl
import pytest
from fixtures.streaming import run_sql

import hiersql
from hiersql import HiersqlError
from hiersql.models.baselines.popular import Popular
from hiersql.recommender import Recommender

ERASED_USER_ID = "zoe@example.org"
USER_IDS = ["ann", "bob", ERASED_USER_ID]
PROJECT = """
[load]
interactions = "log.csv"
users = "users.csv"
[[train]]
name = "home"
model = "svd"
set = { factors = 1 }
[[recommend]]
name = "home"
[publish]
copy = "live.duckdb"
"""


def write_sources(directory, has_times=True):
    interactions = pl.DataFrame({"user": USER_IDS * 2, "item": list("aabcbc"), "time": "2024-01-01"})
    (interactions if has_times else interactions.drop("time")).write_csv(directory / "log.csv")
    pl.DataFrame({"user": USER_IDS, "phone": ["555-1", "555-2", "555-SECRET"]}).write_csv(
        directory / "users.csv"
    )


@pytest.fixture
def loaded(tmp_path, warehouse):
    write_sources(tmp_path)
    warehouse.load(tmp_path / "log.csv", users=tmp_path / "users.csv")
    return warehouse


def assert_no_trace(path):
    content = path.read_bytes()
    assert b"ann" in content and ERASED_USER_ID.encode() not in content and b"SECRET" not in content


@pytest.mark.costly
def test_project_rerun_after_erase_does_not_restore_user(tmp_path, cli):
    write_sources(tmp_path)
    (tmp_path / "nightly.toml").write_text(PROJECT)
    cli("run", tmp_path / "nightly.toml")
    assert ERASED_USER_ID.encode() in (tmp_path / "live.duckdb").read_bytes()
    cli("erase", tmp_path / "nightly.duckdb", "--user", ERASED_USER_ID)
    cli("run", tmp_path / "nightly.toml")
    for name in ("nightly.duckdb", "live.duckdb"):
        assert_no_trace(tmp_path / name)
    warehouse = hiersql.connect(tmp_path / "nightly.duckdb")
    assert run_sql(warehouse, "SELECT erased FROM loads WHERE part = 'users' ORDER BY load_id").rows() == [
        (0,),
        (1,),
    ]
    assert set(run_sql(warehouse, "FROM recommendations")["user_id"]) == {"ann", "bob"}
    salt = run_sql(warehouse, "SELECT salt FROM _hiersql.erasures").item()
    assert salt.encode() not in (tmp_path / "live.duckdb").read_bytes()


@pytest.mark.costly
@pytest.mark.parametrize("has_times", [True, False])
@pytest.mark.parametrize("source_type", ["chmod", "query", "replace"])
def test_load_counts_erased_rows_until_the_erasure_is_lifted(
    tmp_path, warehouse, cli, has_times, source_type
):
    write_sources(tmp_path, has_times)
    path = tmp_path / "log.csv"
    source = f"SELECT * FROM '{path}'" if source_type == "query" else path
    mode = {"replace" if source_type == "replace" else "append": True}
    warehouse.load(source)
    original = run_sql(warehouse, "FROM interactions ORDER BY ALL")
    warehouse.erase(ERASED_USER_ID)
    path.chmod(0o600)
    summary = warehouse.load(source, **mode).row(0, named=True)
    assert (summary["rows"], summary["loaded"] + summary["duplicate"], summary["erased"]) == (6, 4, 2)
    assert run_sql(warehouse, "FROM interactions ORDER BY ALL").equals(
        original.filter(pl.col("user_id") != ERASED_USER_ID)
    )
    assert_no_trace(warehouse.path)
    cli("erase", warehouse.path, "--user", ERASED_USER_ID, "--lift")
    assert warehouse.load(source, **mode)["erased"].item() == 0
    assert run_sql(warehouse, "FROM interactions ORDER BY ALL").equals(original)
    with pytest.raises(HiersqlError, match="No erasure to lift"):
        warehouse.erase(ERASED_USER_ID, lift=True)


def test_load_rejected_rows_of_erased_user_store_no_text(loaded, tmp_path):
    loaded.erase(ERASED_USER_ID)
    rows = [
        f" {ERASED_USER_ID} ,a,soon",
        f"{ERASED_USER_ID},a,2024-02-01,extra",
        "bob,a,later",
        *[f"ann,{item_id},2024-02-01" for item_id in range(9)],
    ]
    (tmp_path / "bad.csv").write_text("\n".join(["user,item,time", *rows]))
    summary = loaded.load(tmp_path / "bad.csv", append=True, skip_bad_rows=True)
    assert summary["loaded", "rejected", "erased"].row(0) == (9, 2, 1)
    assert run_sql(loaded, "SELECT text FROM rejected_rows ORDER BY line")["text"].to_list() == [
        None,
        "bob,a,later",
    ]
    assert_no_trace(loaded.path)


def test_campaigns_and_test_sets_do_not_store_an_erased_id(loaded):
    loaded.train("home", "popular")
    loaded.erase(ERASED_USER_ID)
    assert set(loaded.campaign_send("spring", "home", users=USER_IDS)["user_id"]) == {"ann", "bob"}
    sends = pl.DataFrame({"user": USER_IDS, "item": "b", "arm": "x", "time": datetime(2024, 2, 1)})
    assert loaded.campaign_load(sends, campaign="summer")["rows", "added", "left_out"].row(0) == (3, 2, 1)
    loaded.evaluate("popular", test=sends["user", "item"])
    assert set(run_sql(loaded, "FROM user_metrics")["user_id"]) == {"ann"}
    assert_no_trace(loaded.path)


def test_erasure_hash_is_salted_per_warehouse_and_erase_is_repeatable(loaded, tmp_path):
    other = hiersql.connect(tmp_path / "other.duckdb")
    other.load(tmp_path / "log.csv")
    for warehouse in (loaded, loaded, other):
        warehouse.erase(ERASED_USER_ID)
    hashes = [
        run_sql(warehouse, "SELECT user_hash FROM _hiersql.erasures").item() for warehouse in (loaded, other)
    ]
    assert hashes[0] != hashes[1]


def test_user_key_after_erase_is_not_reused(loaded):
    query = "SELECT user_key FROM _hiersql.user_keys"
    earlier_keys = set(run_sql(loaded, query)["user_key"])
    loaded.erase(ERASED_USER_ID)
    loaded.load(pl.DataFrame({"user": ["newcomer"], "item": ["a"]}), append=True)
    assert run_sql(loaded, f"{query} WHERE user_id = 'newcomer'").item() not in earlier_keys


@pytest.mark.costly
@pytest.mark.parametrize(
    "command",
    [
        lambda warehouse: warehouse.train("home", "popular"),
        lambda warehouse: warehouse.evaluate("popular", test_users=[ERASED_USER_ID]),
        lambda warehouse: warehouse.tune("home", model="popular", trials=1, test_users=["ann"]),
    ],
)
def test_command_that_began_before_an_erasure_stores_nothing(loaded, monkeypatch, command):
    fit = Popular.fit

    def fit_during_erase(self, data, seed):
        monkeypatch.undo()
        loaded.erase(ERASED_USER_ID)
        return fit(self, data, seed)

    monkeypatch.setattr(Popular, "fit", fit_during_erase)
    with pytest.raises(HiersqlError, match="Run it again"):
        command(loaded)
    assert run_sql(loaded, "SELECT model FROM recommenders UNION ALL SELECT model FROM runs").is_empty()


def test_recommendations_computed_before_erase_are_not_stored_or_sent(loaded, monkeypatch):
    loaded.train("home", "popular")
    recommend, pending_ids = Recommender.recommend, [ERASED_USER_ID, "bob"]

    def recommend_during_erase(*arguments):
        loaded.erase(pending_ids.pop(0))
        return recommend(*arguments)

    monkeypatch.setattr(Recommender, "recommend", recommend_during_erase)
    with pytest.raises(HiersqlError, match="erased while this was running"):
        loaded.recommend("home")
    assert set(loaded.campaign_send("spring", "home")["user_id"]) == {"ann"}
    assert set(run_sql(loaded, "FROM _hiersql.user_keys")["user_id"]) == {"ann"}


@pytest.mark.costly
def test_erase_names_each_rule_that_contains_the_id(loaded, caplog):
    rule = f"SELECT '{ERASED_USER_ID}' AS user_id, 'a' AS item_id"
    loaded.train("home", "popular", set={"allow": "SELECT item_id FROM items", "deny": rule})
    loaded.train("other", "popular", set={"deny": rule.replace(ERASED_USER_ID, f"x{ERASED_USER_ID}")})
    loaded.evaluate("popular", set={"deny": rule})
    with caplog.at_level(logging.WARNING):
        loaded.erase(ERASED_USER_ID)
    assert "rule 2 of the recommender 'home'" in caplog.text and "rule 1 of run 1" in caplog.text
    assert "'other'" not in caplog.text
    loaded.rules("home", remove=2)
    loaded.drop(run=1, recommender="other")
    loaded.compact()
    assert_no_trace(loaded.path)
