"""The protocols `replay` and `last`: their folds, their validation splits and their options."""

import json
from datetime import timedelta

import polars as pl
import pytest
from fixtures.protocol_splits import (
    CUTOFF,
    IS_RATED,
    get_interactions,
    get_relevant_titles,
    load_warehouse,
    split_interactions,
)

import hiersql
from hiersql import HiersqlError
from hiersql.datasets import source as source_module
from hiersql.datasets.loader import to_datetime
from hiersql.datasets.source import DataSource
from hiersql.evaluation.protocols import LeaveLastOut, Replay, Time, create_protocol
from hiersql.evaluation.splitter_factory import create_splitter, create_validation_splitter
from hiersql.evaluation.splitters import HoldoutSplitter
from hiersql.ingest import ReadOptions

MODEL = hiersql.Popular(aggregation="sum", c=1, max_val=1, min_portion=0.5)


def create_fold(warehouse, protocol, target="items", is_validation=False, seed=0):
    source = DataSource(warehouse.store)
    splitter = create_splitter(source, target, protocol, seed, {}, ReadOptions())
    if is_validation:
        splitter = create_validation_splitter(source, splitter, seed)
    return splitter.create_folds(source, MODEL)[0]


def get_ids(warehouse, pairs):
    """Return the sorted user_id, kind and id of `pairs`."""
    query = """
        SELECT user_id, kind, id FROM pairs
        JOIN _hiersql.user_keys USING (user_key) JOIN _hiersql.titles USING (title_key) ORDER BY ALL"""
    return warehouse.sql(query, pairs=pairs).rows()


def get_entry_ids(warehouse, data, matrix):
    rows, columns = matrix.nonzero()
    return get_ids(
        warehouse, pl.DataFrame({"user_key": data.user_keys[rows], "title_key": data.title_keys[columns]})
    )


def describe_fold(warehouse, fold):
    """Return all that a model and the metrics read from `fold`, by id."""
    return {
        "ground_truth": get_ids(warehouse, fold.ground_truth),
        "excluded": get_entry_ids(warehouse, fold.test, fold.test.excluded),
        "is_unknown_user": fold.is_unknown_user.tolist(),
    } | {
        name: (get_entry_ids(warehouse, data, data.seen), data.events.times.tolist(), data.now)
        for name, data in (("train", fold.train), ("test", fold.test))
    }


@pytest.fixture(scope="module")
def tiny_warehouse(tmp_path_factory):
    """Each row has a user, an item, a day of January and a portion."""
    rows = [
        *("ann a 1 1", "ann b 2 1", "ann c 3 1", "ann d 3 1", "ann e 4 0.1"),
        *("bob d 1 0.1", "bob a 2 1", "bob b 9 1"),
        "cat a 5 1",
    ]
    interactions = pl.DataFrame(
        [row.split() for row in rows], ["user", "item", "time", "portion"], orient="row"
    )
    warehouse = hiersql.connect(tmp_path_factory.mktemp("tiny") / "w.duckdb")
    warehouse.load(interactions.with_columns(time="2024-01-0" + pl.col("time")))
    return warehouse


@pytest.fixture(scope="module")
def complete_warehouse(tmp_path_factory):
    return load_warehouse(tmp_path_factory.mktemp("complete") / "w.duckdb", get_interactions())


def test_last_holds_out_all_titles_of_last_qualified_time(tiny_warehouse):
    fold = create_fold(tiny_warehouse, LeaveLastOut())
    assert [f"{user} {item}" for user, _, item in get_ids(tiny_warehouse, fold.ground_truth)] == [
        *("ann c", "ann d", "bob b", "cat a")
    ]
    assert [to_datetime(time).day for time in (*fold.train.events.times, fold.train.now)] == [1, 2, 2, 2]
    assert fold.is_unknown_user.tolist() == [False, False, True]


def test_last_validation_holds_out_second_last_time(tiny_warehouse):
    fold = create_fold(tiny_warehouse, LeaveLastOut(), is_validation=True)
    assert get_ids(tiny_warehouse, fold.ground_truth) == [("ann", "item", "b"), ("bob", "item", "a")]
    assert get_entry_ids(tiny_warehouse, fold.train, fold.train.ratings) == [("ann", "item", "a")]


@pytest.mark.costly
@pytest.mark.parametrize(("seed", "horizon"), [(0, None), (7, timedelta(20))])
def test_replay_fold_matches_reference(complete_warehouse, seed, horizon):
    fold = create_fold(complete_warehouse, Replay(cutoff=CUTOFF, horizon=horizon), "shows", seed=seed)
    split = split_interactions("replay", seed, CUTOFF + (horizon or timedelta(999)))
    relevant = get_relevant_titles(split)
    assert get_ids(complete_warehouse, fold.ground_truth) == sorted(relevant.rows())
    histories = pl.concat([split.train, split.appended]).join(relevant, on="user_id", how="semi")
    for data, interactions in ((fold.train, split.train), (fold.test, histories)):
        # A history that ends after the training data is shifted back to end with it.
        shift = (pl.col("time").max().over("user_id") - split.train["time"].max()).clip(timedelta(0))
        times = interactions.filter(IS_RATED).select(pl.col("time") - shift).to_series()
        assert sorted(data.events.times) == sorted(times.dt.epoch("us"))
        assert to_datetime(data.now) == split.train["time"].max()
    assert 0 < fold.is_unknown_user.sum() < (fold.test.history_lengths == 0).sum()


@pytest.mark.costly
@pytest.mark.parametrize("protocol", [Replay(cutoff=CUTOFF), LeaveLastOut()], ids=["replay", "last"])
def test_fold_is_independent_of_row_order_keys_and_batches(
    complete_warehouse, tmp_path, monkeypatch, protocol
):
    expected = describe_fold(complete_warehouse, create_fold(complete_warehouse, protocol, "shows"))
    shuffled = get_interactions().sample(fraction=1, shuffle=True, seed=1)
    warehouse = load_warehouse(tmp_path / "w.duckdb", shuffled[:40])
    warehouse.load(shuffled[40:], append=True)
    monkeypatch.setattr(source_module, "_MAX_ROWS_PER_QUERY", 700)
    assert describe_fold(warehouse, create_fold(warehouse, protocol, "shows")) == expected


@pytest.mark.costly
@pytest.mark.parametrize(
    "protocol", [Replay(cutoff=CUTOFF, horizon=30), LeaveLastOut()], ids=["replay", "last"]
)
def test_validation_fold_is_independent_of_test_data(complete_warehouse, tmp_path, protocol):
    split = split_interactions(protocol.name)
    changed_rows = pl.concat([split.appended, split.test]).with_columns(item_id=pl.col("item_id").reverse())
    warehouse = load_warehouse(tmp_path / "w.duckdb", pl.concat([split.train, changed_rows]))
    for is_validation in (True, False):
        first, second = (
            describe_fold(each, create_fold(each, protocol, "shows", is_validation))
            for each in (complete_warehouse, warehouse)
        )
        assert first["ground_truth"] and first["train"] == second["train"]
        assert (first == second) is is_validation


@pytest.mark.costly
def test_replay_grid_shares_one_fit_per_fold(complete_warehouse, monkeypatch):
    fitted_ks, fit = [], hiersql.ItemKNN.fit
    monkeypatch.setattr(
        hiersql.ItemKNN, "fit", lambda self, *args: fitted_ks.append(self.k) or fit(self, *args)
    )
    options = {"protocol": "replay", "folds": 2, "horizon": "30d", "rerun": True}
    grid = complete_warehouse.evaluate("item_knn", "shows", set={"k": [2, 20], "beta": [0, 0.5]}, **options)
    assert fitted_ks == [20, 20]
    single = complete_warehouse.evaluate("item_knn", "shows", set={"k": 2, "beta": 0.5}, **options)
    assert grid.filter(params=single["params"][0]).drop("run_id").equals(single.drop("run_id"))


@pytest.mark.costly
def test_cli_and_project_accept_replay_and_last(tiny_warehouse, cli, tmp_path):
    options = ("--model", "popular", "--protocol", "replay", "--cutoff", "2024-01-03", "--format", "json")
    rows = json.loads(cli("evaluate", tiny_warehouse.path, *options).out)
    assert {(row["protocol"], row["users"]) for row in rows if row["subset"] == "all"} == {("replay", 3)}
    project = tmp_path / "project.toml"
    project.write_text(
        f"warehouse = '{tiny_warehouse.path}'\n[evaluate]\nmodel = 'popular'\nprotocol = 'last'"
    )
    # Only a and b have training ratings, so ann has no hit.
    assert hiersql.run(project).leaderboard().filter(protocol="last")["recall"].item() == pytest.approx(2 / 3)


def test_window_options_imply_time_unless_replay_is_named():
    assert create_protocol(None, {"cutoff": CUTOFF}, "replay") == Time(cutoff=CUTOFF)
    assert create_protocol(None, {"horizon": "7d"}, "replay") == Time(horizon="7d")
    assert create_protocol(None, {"test_users": 5}, "replay") == Replay(test_users=5)
    assert create_protocol("replay", {"folds": 2, "horizon": 7}) == hiersql.Replay(folds=2, horizon="7d")
    with pytest.raises(HiersqlError, match="belongs to the protocol time, replay or basket, not to last"):
        create_protocol(hiersql.LeaveLastOut, {"cutoff": CUTOFF})


@pytest.mark.costly
@pytest.mark.parametrize("protocol", ["replay", "last"])
def test_protocol_without_times_or_training_data_raises(warehouse, protocol):
    interactions = pl.DataFrame({"user": ["ann", "bob"], "item": "a"})
    warehouse.load(interactions)
    with pytest.raises(HiersqlError, match=f"The protocol {protocol} needs a time for every interaction"):
        warehouse.evaluate("popular", protocol=protocol)
    warehouse.load(interactions.with_columns(time=CUTOFF), replace=True)
    with pytest.raises(HiersqlError, match=r"no rating to train on|leaves nothing to train"):
        warehouse.evaluate("popular", protocol=protocol)


@pytest.mark.costly
def test_run_of_earlier_definition_has_own_board_and_is_not_reused(tmp_path, monkeypatch, cli):
    warehouse = load_warehouse(tmp_path / "w.duckdb", get_interactions())
    describe = HoldoutSplitter.describe
    with monkeypatch.context() as patch:
        patch.setattr(
            HoldoutSplitter,
            "describe",
            lambda *args: {key: value for key, value in describe(*args).items() if key != "lists"},
        )
        old_run = warehouse.evaluate("popular", cutoff=CUTOFF)["run_id"][0]
    new_run, reused_run = (warehouse.evaluate("popular", cutoff=CUTOFF)["run_id"][0] for _ in range(2))
    assert old_run != new_run == reused_run
    assert warehouse.leaderboard()["board"].n_unique() == 2
    assert " ".join(cli("leaderboard", warehouse.path).out.split()).count("scored without fallback") == 1
    with pytest.raises(HiersqlError, match="cannot be paired"):
        warehouse.compare(old_run, new_run)
