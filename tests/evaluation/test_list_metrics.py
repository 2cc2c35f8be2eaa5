import json
from datetime import datetime, timedelta
from math import log2

import numpy as np
import polars as pl
import pytest
from scipy import stats

import hiersql
from hiersql import HiersqlError
from hiersql.demo.streaming import generate_tables

CUTOFF = "2024-02-01"


def make_interactions(rows):
    return pl.DataFrame([row.split() for row in rows], ["user", "item", "time"], orient="row")


def make_lists(**items_by_user):
    rows = [(user, item, rank) for user, items in items_by_user.items() for rank, item in enumerate(items, 1)]
    return pl.DataFrame(rows, ["user_id", "item_id", "rank"], orient="row")


def get_metric_values(metrics, subset="all", **filters):
    return dict(metrics.filter(subset=subset, **filters).select("metric", "value").rows())


@pytest.fixture(scope="module")
def tiny_warehouse(tmp_path_factory):
    """Train -> test titles: ann a -> a, b, c, d; bob b -> e; cat (cold start) none -> a."""
    warehouse = hiersql.connect(tmp_path_factory.mktemp("tiny") / "w.duckdb")
    before = ["ann a 2024-01-01", "bob b 2024-01-02", "dan b 2024-01-03", "dan f 2024-01-31"]
    after = [f"ann {item} {CUTOFF}" for item in "abcd"] + ["bob e 2024-02-05", "cat a 2024-02-20"]
    warehouse.load(make_interactions(before + after))
    return warehouse


@pytest.fixture(scope="module")
def streaming_warehouse(tmp_path_factory):
    warehouse = hiersql.connect(tmp_path_factory.mktemp("service") / "w.duckdb")
    warehouse.load(*generate_tables(users=300, films=60, series=20, views=12_000))
    warehouse.hierarchy("shows", path="series,season", mixed=True)
    return warehouse


def test_list_metrics_match_manual_calculation(tiny_warehouse):
    metrics = tiny_warehouse.evaluate(
        lists={"mine": make_lists(ann="fbac", bob="e")}, cutoff=CUTOFF, top_n=[2, 4]
    )
    ideal = 1 + 1 / log2(3) + 1 / log2(4)
    assert get_metric_values(metrics, top_n=4) == pytest.approx(
        {
            "precision": (2 / 4 + 1 / 4 + 0) / 3,
            "recall": (2 / 3 + 1 + 0) / 3,
            "map": ((1 / 2 + 2 / 4) / 3 + 1 + 0) / 3,
            "map_over_n": ((1 / 2 + 2 / 4) / 4 + 1 / 4 + 0) / 3,
            "ndcg": ((1 / log2(3) + 1 / log2(5)) / ideal + 1 + 0) / 3,
            "mrr": (1 / 2 + 1 + 0) / 3,
            "hit_rate": 2 / 3,
            "coverage": 5 / 6,
        }
    )
    assert get_metric_values(metrics, top_n=2)["map"] == pytest.approx((1 / 2 / 2 + 1 + 0) / 3)
    assert get_metric_values(metrics, "history 0", top_n=4)["recall"] == 0
    assert get_metric_values(metrics, "history 1-4", top_n=4)["hit_rate"] == 1


def test_ndcg_of_perfect_list_is_one(tiny_warehouse):
    metrics = tiny_warehouse.evaluate(
        lists={"best": make_lists(ann="bcd", bob="e", cat="a")}, cutoff=CUTOFF, top_n=[2, 10]
    )
    assert get_metric_values(metrics, top_n=2)["ndcg"] == get_metric_values(metrics, top_n=10)["ndcg"] == 1
    assert get_metric_values(metrics, "history 0", top_n=10)["precision"] == pytest.approx(0.1)


def test_recommend_seen_adds_repeat_and_new_subsets(tiny_warehouse):
    metrics = tiny_warehouse.evaluate(
        lists={"mine": make_lists(ann="ab")}, cutoff=CUTOFF, set={"recommend_seen": True}
    )
    assert get_metric_values(metrics, "repeat")["recall"] == 1
    assert get_metric_values(metrics, "new")["recall"] == pytest.approx(1 / 3 / 3)
    assert get_metric_values(metrics)["recall"] == pytest.approx(2 / 4 / 3)


def test_external_list_counts_duplicate_once_and_keeps_unknown_title_rank(tiny_warehouse):
    metrics = tiny_warehouse.evaluate(lists={"mine": make_lists(bob=["nothing", "e", "e"])}, cutoff=CUTOFF)
    assert (get_metric_values(metrics)["mrr"], get_metric_values(metrics)["recall"]) == pytest.approx(
        (1 / 2 / 3, 1 / 3)
    )


def test_time_split_trains_only_before_cutoff(tiny_warehouse):
    # The popularity order is b, a, f. The first hit is at rank 1 for ann and 2 for cat; bob has none.
    assert get_metric_values(tiny_warehouse.evaluate("popular", cutoff=CUTOFF))["mrr"] == pytest.approx(
        (1 + 0 + 1 / 2) / 3
    )
    one_week = tiny_warehouse.evaluate("popular", cutoff="2024-02-01T01:00+01:00", horizon="1w")
    assert get_metric_values(one_week)["mrr"] == pytest.approx(1 / 2)


def test_score_lists_macro_matches_evaluate(tiny_warehouse):
    query = """
        WITH mine AS (SELECT user_id, 'item' AS kind, item_id AS id, rank FROM external_lists),
        relevant AS (FROM test_set('items', '2024-02-01'))
        FROM score_lists('mine', 'relevant', n := 4)"""
    external_lists = make_lists(ann="fbac", bob="e")
    stored = get_metric_values(
        tiny_warehouse.evaluate(lists={"mine": external_lists}, cutoff=CUTOFF, top_n=4)
    )
    del stored["coverage"]
    assert (
        dict(tiny_warehouse.sql(query, external_lists=external_lists).select("metric", "value").rows())
        == stored
    )


def test_given_split_counts_unknown_users_and_items(tiny_warehouse):
    # a has two users, b has three, and every other item has one.
    test = pl.DataFrame({"user": ["bob", "bob", "bob", "new"], "item": ["a", "b", "unheard", "b"]})
    metrics = tiny_warehouse.evaluate("popular", test=test, top_n=1)
    query = "SELECT user_id, history, value FROM user_metrics WHERE run_id = $run AND metric = 'recall'"
    assert sorted(tiny_warehouse.sql(f"{query} AND subset = 'all'", run=metrics["run_id"][0]).rows()) == [
        ("bob", 2, 0.5),
        ("new", 0, 1.0),
    ]
    with pytest.raises(HiersqlError, match="No user of the test set"):
        tiny_warehouse.evaluate("popular", test=test.with_columns(user=pl.lit("other")))


def test_time_split_folds_are_latest_windows(streaming_warehouse):
    metrics = streaming_warehouse.evaluate("item_knn", "shows", folds=3, horizon="14d")
    split = streaming_warehouse.sql(
        "SELECT split FROM runs WHERE run_id = $run", run=metrics["run_id"][0]
    ).item()
    windows = [[datetime.fromisoformat(time) for time in window] for window in json.loads(split)["windows"]]
    end = streaming_warehouse.sql("SELECT max(time) FROM interactions").item() + timedelta(microseconds=1)
    assert windows == [[end - timedelta(14 * ago), end - timedelta(14 * ago - 14)] for ago in (3, 2, 1)]
    single_fold = streaming_warehouse.evaluate("item_knn", "shows", cutoff=windows[1][0], horizon=14)
    assert (
        get_metric_values(single_fold)
        == get_metric_values(metrics, fold=2)
        != get_metric_values(metrics, fold=3)
    )


@pytest.mark.parametrize("protocol", ["loo", "time", "holdout"])
def test_confidence_intervals_and_compare_match_scipy(streaming_warehouse, protocol):
    metrics = streaming_warehouse.evaluate("item_knn", "shows", set={"beta": [0, 0.3]}, protocol=protocol)
    runs = metrics["run_id"].unique(maintain_order=True).to_list()
    query = "FROM user_metrics WHERE run_id = $run AND subset = 'all' AND metric = 'recall' ORDER BY user_id"
    first, second = (streaming_warehouse.sql(query, run=run)["value"].to_numpy() for run in runs)
    mean = metrics.filter(run_id=runs[0], subset="all", metric="recall").row(0, named=True)
    assert (mean["low"], mean["high"]) == pytest.approx(stats.ttest_1samp(first, 0).confidence_interval())
    paired = streaming_warehouse.compare(*runs).filter(metric="recall").row(0, named=True)
    expected = stats.ttest_rel(first, second)
    assert (paired["low"], paired["high"]) == pytest.approx(expected.confidence_interval(), abs=1e-6)
    assert paired["p_value"] == pytest.approx(expected.pvalue, rel=0.02, abs=1e-6)
    assert paired["difference"] == pytest.approx(np.mean(first - second))


def test_leaderboard_and_compare_require_same_split(streaming_warehouse):
    metrics = streaming_warehouse.evaluate("popular,item_knn", "shows", set={"k": [1, 50]}, seed=5)
    other = streaming_warehouse.evaluate("item_knn", "shows", seed=6)["run_id"][0]
    popular, small_k, large_k = metrics["run_id"].unique(maintain_order=True)
    board = {row["run_id"]: row for row in streaming_warehouse.leaderboard("shows").to_dicts()}
    assert board[popular]["board"] == board[large_k]["board"] != board[other]["board"]
    assert [board[run]["beats_baseline"] for run in (popular, small_k, large_k, other)] == [
        None,
        False,
        True,
        None,
    ]
    assert board[large_k]["lift"] == pytest.approx(board[large_k]["recall"] / board[popular]["recall"] - 1)
    with pytest.raises(HiersqlError, match="cannot be paired"):
        streaming_warehouse.compare(large_k, other)
    with pytest.raises(HiersqlError, match="Unknown run"):
        streaming_warehouse.compare(large_k, 999)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cutoff": "2030-01-01"}, "run from 2024-01-01"),
        ({"cutoff": "01/02/2024"}, "write it like 2024-12-31"),
        ({"horizon": "1m"}, "months or minutes"),
        ({"folds": 2}, "horizon='7d'"),
        ({"folds": 9, "horizon": "4w"}, "leaves nothing"),
        ({"cutof": CUTOFF}, "Did you mean 'cutoff'"),
    ],
)
def test_time_split_invalid_options_raise(tiny_warehouse, options, message):
    with pytest.raises(HiersqlError, match=message):
        tiny_warehouse.evaluate("popular", **options)


@pytest.mark.parametrize("step", [timedelta(seconds=7), timedelta(minutes=20), timedelta(days=70)])
def test_time_quantile_matches_quantile_disc(warehouse, step):
    times = [datetime(1969, 12, 31, 23) + step * (number * number % 97) for number in range(250)]
    warehouse.load(pl.DataFrame({"user_id": "u", "item_id": "x", "time": times}), time_format="seconds")
    query = (
        "SELECT quantile_disc(time, $share::DOUBLE) FROM interactions WHERE $before IS NULL OR time < $before"
    )
    with warehouse.store.read() as db:
        for share in (0, 0.3, 0.75, 0.9, 0.98, 1):
            for before in (None, times[0], times[5]):
                actual = db.fetch_value("datasets/compute_time_quantile", quantile=share, before=before)
                assert actual == db.run_user_query(query, share=share, before=before).item()


def test_time_split_excludes_rated_and_dismissed_titles_from_ground_truth(warehouse):
    # Without an items table, a title that was only dismissed before the cutoff is not in the training data.
    rows = ["ann a 2024-01-01 view", "ann z 2024-01-02 dismiss", "bob b 2024-01-03 view"]
    rows += [f"ann {item} 2024-02-02 view" for item in "abyz"]
    interactions = pl.DataFrame(
        [row.split() for row in rows], ["user", "item", "time", "event"], orient="row"
    )
    warehouse.load(interactions, event_weights={"dismiss": 0})
    # The relevant titles are b and y, and the list has only b.
    assert get_metric_values(warehouse.evaluate("popular", cutoff=CUTOFF))["recall"] == pytest.approx(1 / 2)
