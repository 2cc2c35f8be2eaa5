import csv
import json
from collections import defaultdict

import numpy as np
import polars as pl
import pytest
import reference
from fixtures.marks import mark_costly
from fixtures.matrices import generate_ratings, to_interactions
from fixtures.paths import STREAMING_SMALL
from hypothesis import given, settings
from hypothesis import strategies as st

import hiersql
from hiersql import HiersqlError
from hiersql.models.configs import create_config

TEST_USERS = STREAMING_SMALL / "test_users.csv"


@pytest.fixture(scope="module")
def small_warehouse(tmp_path_factory):
    warehouse = hiersql.connect(tmp_path_factory.mktemp("small") / "w.duckdb")
    warehouse.load(STREAMING_SMALL / "interactions.csv", STREAMING_SMALL / "items.csv")
    warehouse.hierarchy("shows", path="series,season", mixed=True)
    warehouse.hierarchy("genres", attribute="genres")
    return warehouse


def get_metric_values(metrics, **filters):
    return dict(metrics.filter(**filters).select("metric", "value").rows())


@pytest.mark.parametrize("target", mark_costly(["items", "shows", "genres"], quick_count=1))
def test_loo_metrics_match_expected_file(small_warehouse, target):
    with (STREAMING_SMALL / "expected_metrics.csv").open() as file:
        expected = [row for row in csv.DictReader(file) if row["target"] == target]
    names = ("aggregation", "c", "max_val", "k", "beta", "weighting")
    rows_by_config = defaultdict(list)
    for row in expected:
        rows_by_config[create_config(row["model"], {name: row[name] for name in names})].append(row)
    top_ns = sorted({int(row["top_n"]) for row in expected})
    metrics = small_warehouse.evaluate(list(rows_by_config), target, top_n=top_ns, test_users=TEST_USERS)
    for run_id, rows in zip(
        metrics["run_id"].unique(maintain_order=True), rows_by_config.values(), strict=True
    ):
        for row in rows:
            actual = get_metric_values(metrics, run_id=run_id, top_n=int(row["top_n"]), subset=row["subset"])
            assert actual[row["metric"]] == pytest.approx(float(row["value"]), abs=1e-6), row


def compute_reference_metrics(model, training, test, n, subset=None, hidden_with=None):
    """Return recall and coverage, computed directly from their definitions."""
    score, popularity = reference.make_scorer(model, training), training.sum(axis=0, dtype=float)
    rated = set(np.flatnonzero(popularity + test.sum(axis=0)))
    subset = rated if subset is None else rated & set(subset)
    recalls, covered_titles = [], set()
    for history in test.astype(float):
        if not subset & set(np.flatnonzero(history)):
            continue
        hits = []
        for title in np.flatnonzero(history):
            hidden_titles = sorted(hidden_with[title] - {title}) if hidden_with else []
            remaining_history = history.copy()
            remaining_history[[title, *hidden_titles]] = 0
            scores = score(remaining_history)
            scores[hidden_titles] = 0
            ranked = reference.rank_titles(
                scores, remaining_history, popularity, n, model.beta, model.recommend_seen
            )
            covered_titles |= set(ranked)
            hits += [title in ranked] * (title in subset)
        recalls.append(np.mean(hits))
    return {"recall": np.mean(recalls), "coverage": len(covered_titles & subset) / len(subset)}


@settings(max_examples=6)
@given(st.integers(0, 10_000), st.booleans(), st.booleans())
@pytest.mark.costly
def test_loo_grid_matches_brute_force(tmp_path_factory, seed, binary, hide):
    ratings = np.minimum(generate_ratings(seed, 30, 16, 0.3, binary) / (1 if binary else 3), 1)
    ratings[[0, -1], :2] = 1
    series = [f"s{title // 3}" if title < 10 else None for title in range(16)]
    warehouse = hiersql.connect(tmp_path_factory.mktemp("grid") / "w.duckdb")
    warehouse.load(
        to_interactions(ratings),
        pl.DataFrame({"item": [f"i{title:03}" for title in range(16)], "series": series}),
    )
    warehouse.hierarchy("shows", path="series")
    metrics = warehouse.evaluate(
        "item_knn,user_knn,popular",
        set={"k": [2, 7], "beta": [0, 0.5], "min_portion": 0},
        top_n=[1, 4],
        test_users=[f"u{user:03}" for user in range(8)],
        subsets={"even": [f"i{title:03}" for title in range(0, 16, 2)]},
        hide="shows" if hide else None,
    )
    hidden_with = [
        {other for other in range(16) if other == title or (series[title] and series[other] == series[title])}
        for title in range(16)
    ]
    assert metrics["run_id"].n_unique() == 10
    for run_id, name, params in metrics.select("run_id", "model", "params").unique().rows():
        model = create_config(name, json.loads(params))
        for n in (1, 4):
            for subset, titles in {"all": None, "even": range(0, 16, 2)}.items():
                expected = compute_reference_metrics(
                    model, ratings[8:], ratings[:8], n, titles, hide and hidden_with
                )
                assert get_metric_values(metrics, run_id=run_id, top_n=n, subset=subset) == pytest.approx(
                    expected
                )


def read_test_user_ids(warehouse, metrics):
    query = "SELECT DISTINCT user_id FROM user_metrics WHERE run_id = $run"
    return set(warehouse.sql(query, run=metrics["run_id"][0])["user_id"])


def test_loo_same_seed_selects_same_users_for_all_targets(small_warehouse):
    user_count = small_warehouse.sql("SELECT count(DISTINCT user_id) FROM interactions").item()
    test_users = read_test_user_ids(small_warehouse, small_warehouse.evaluate("popular"))
    with_genres = set(small_warehouse.sql("SELECT user_id FROM ratings('genres')")["user_id"])
    assert round(user_count / 5) - 2 <= len(test_users) <= round(user_count / 5)
    assert (
        read_test_user_ids(small_warehouse, small_warehouse.evaluate("popular", "genres"))
        == test_users & with_genres
    )
    assert read_test_user_ids(small_warehouse, small_warehouse.evaluate("popular", seed=1)) != test_users
    assert (
        read_test_user_ids(small_warehouse, small_warehouse.evaluate("popular", test_users="10%"))
        < test_users
    )


def test_metrics_equal_means_of_user_metrics(small_warehouse):
    metrics = small_warehouse.evaluate("item_knn", "shows", test_users=TEST_USERS)
    query = "SELECT metric, avg(value) FROM user_metrics WHERE run_id = $run AND subset = 'all' GROUP BY ALL"
    averaged = dict(small_warehouse.sql(query, run=metrics["run_id"][0]).rows())
    for metric in ("recall", "segment_share", "share_mse"):
        assert get_metric_values(metrics, subset="all")[metric] == pytest.approx(averaged[metric])


def test_loo_listed_user_without_ratings_logs_skipped_count(small_warehouse, caplog):
    small_warehouse.evaluate("popular", test_users=["u0005", "u0010", "nobody"])
    assert "Skipped 1 of the 3" in caplog.text


def test_subset_ids_resolve_by_kind_and_ambiguous_id_raises(small_warehouse):
    subsets = {"films": "SELECT 'item' AS kind, item_id FROM items WHERE series IS NULL"}
    metrics = small_warehouse.evaluate("item_knn", "shows", subsets=subsets, test_users=TEST_USERS)
    assert get_metric_values(metrics, subset="films") == get_metric_values(metrics, subset="item") != {}
    with pytest.raises(HiersqlError, match="both an item and a segment"):
        small_warehouse.evaluate("popular", "shows", subsets={"some": ["1", "2"]})


def test_evaluate_reuses_stored_runs_unless_rerun(small_warehouse):
    initial = small_warehouse.evaluate("item_knn", set={"k": [3, 4]})
    extended = small_warehouse.evaluate("item_knn", set={"k": [3, 4, 6]})
    assert extended.head(initial.height).equals(initial)
    assert extended["run_id"].max() == initial["run_id"].max() + 1
    repeated = small_warehouse.evaluate("item_knn", set={"k": [3, 4]}, rerun=True)
    assert repeated["run_id"].min() > extended["run_id"].max()
    assert repeated.drop("run_id").equals(initial.drop("run_id"))


def test_cli_evaluate_outputs_all_parameters(small_warehouse, cli):
    result = cli(
        "evaluate", small_warehouse.path, "--model", "user_knn,popular", "--set", "k=5,9", "--format", "json"
    )
    rows = json.loads(result.out)
    assert list(rows[0])[:10] == "run_id target protocol model params fold top_n subset metric value".split()  # noqa: SIM905
    assert {(row["model"], row["params"].get("k")) for row in rows} == {
        ("user_knn", 5),
        ("user_knn", 9),
        ("popular", None),
    }
    assert rows[0]["params"]["aggregation"] == "sum"
    assert "k=9" in cli("leaderboard", small_warehouse.path, "--target", "items").out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--model itemknn", "Did you mean 'item_knn'"),
        ("--model popular --set k=5", "Unknown parameter 'k'"),
        ("--model item_knn --set k=0", "Bad k"),
        ("--model popular --target show", "Did you mean 'shows'"),
        ("--model popular --test-users 1.0", "No user is left"),
        ("--model popular --test-users 0", "a count"),
        ("--model popular --top-n 0", "from 1 to"),
        ("--model popular --protocol loo --cutoff 2024-01-01", "belongs to the protocol time"),
        ("--model popular --protocol time", "needs a time"),
        ("--model popular --protocol given", "--test FILE"),
        ("--model popular --hide show", "Did you mean 'shows'"),
        (f"--model item_knn --set k={'1,' * 200}2 --set c={'1,' * 200}2", "the limit is 10,000"),
    ],
    ids=lambda text: text[:40],
)
def test_cli_evaluate_invalid_arguments_report_cause(small_warehouse, cli, arguments, message):
    assert message in cli("evaluate", small_warehouse.path, *arguments.split(), status=1).err


def test_evaluate_unsuitable_config_logs_warning(small_warehouse, warehouse, caplog):
    small_warehouse.evaluate("popular", "genres", set={"aggregation": "log"})
    assert "max_val" not in caplog.text
    small_warehouse.evaluate("popular", "genres", rerun=True)
    assert "aggregation=log" in caplog.text
    days = pl.DataFrame({"time": [f"2024-01-0{day}" for day in range(1, 5)]})
    warehouse.load(to_interactions(np.ones((5, 3))).join(days, how="cross"))
    warehouse.evaluate("popular")
    assert "75% of the interactions repeat" in caplog.text
