"""What the examples of README.md and docs/ must give. test_docs.py runs these assertions.

To add one, decorate a function with `@after_example(page, fragment)`. `fragment` is a part of the example's code, with
single spaces, that no other example of the page has; or else its whole code. The function is called right after that
example, in its working directory, with the ExampleResult and the Reference. Compute expected values from the
Reference; do not paste today's output.
"""

import json
import re
import sqlite3
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import closing
from datetime import datetime, timedelta
from pathlib import Path
from xml.etree import ElementTree

import duckdb
import numpy as np
import polars as pl
import pytest
from examples.reference_results import Reference
from examples.runner import WAREHOUSE, ExampleResult, read_csv, run_command
from polars.testing import assert_frame_equal
from scipy import stats

ASSERTIONS: dict[str, list[tuple[str, Callable[[ExampleResult, Reference], None]]]] = defaultdict(list)
# Commands that run before a page's examples, where these need more than the demo warehouse.
SETUP_COMMANDS = {
    "study.md": ["hiersql evaluate demo.duckdb --target shows --model item_knn --set k=20 --set beta=0.25"]
}
# A command prints numbers with four decimals.
TOLERANCE = 1e-4
# The parameters of the recommender `home` in serving.md.
HOME = {"k": 50, "beta": 0.25}


def after_example(page: str, fragment: str):
    def register(assertion):
        ASSERTIONS[page].append((fragment, assertion))
        return assertion

    return register


def run_sql(query: str, warehouse: str = WAREHOUSE) -> pl.DataFrame:
    with duckdb.connect(warehouse, read_only=True) as client:
        return client.sql(query).pl()


def assert_rows_match(actual: pl.DataFrame, expected: pl.DataFrame) -> None:
    """Compare the columns that `expected` has, in row order."""
    assert expected.height
    assert_frame_equal(actual.select(expected.columns), expected, check_dtypes=False, abs_tol=TOLERANCE)


def assert_close(actual, expected) -> None:
    assert actual == pytest.approx(expected, abs=TOLERANCE)


def get_titles(lists: pl.DataFrame) -> list[tuple[str, str]]:
    return lists["kind", "id"].rows()


def parse_response_rows(result: ExampleResult) -> pl.DataFrame:
    return pl.DataFrame(json.loads(result.stdout)["rows"], infer_schema_length=None)


def get_test_users(run_id: int, warehouse: str = WAREHOUSE) -> list[str]:
    """The users that a run sampled. Every other input of its metrics comes from the Reference."""
    query = f"SELECT DISTINCT user_id FROM user_metrics WHERE run_id = {run_id}"
    return run_sql(query, warehouse)["user_id"].to_list()


def assert_unseen_list(rows: pl.DataFrame, reference: Reference, top_n: int) -> None:
    """For a model without a reference implementation: u1 gets top_n distinct, unseen titles of `shows`."""
    model = reference.fit("popular")
    assert rows["user_id", "rank"].rows() == [("u1", rank) for rank in range(1, top_n + 1)]
    assert len(set(get_titles(rows)) - model.find_started_titles("u1")) == top_n
    assert rows["label"].to_list() == [model.labels[title] for title in get_titles(rows)]


def assert_lists_of_all_users(lists: pl.DataFrame, reference: Reference, model=None) -> None:
    assert Counter(lists["user_id"]) == dict.fromkeys(reference.users["user_id"], 10)
    if model:
        sample = reference.users["user_id"].sort()[::15].to_list()
        rows = lists.filter(pl.col("user_id").is_in(sample)).sort("user_id", "rank")
        assert_rows_match(rows, model.recommend(sample))


# README.md and tutorial.md


@after_example("README.md", "hiersql load")
@after_example("tutorial.md", "hiersql load")
@after_example("loading.md", "--users users.csv")
def assert_all_rows_loaded(result, reference):
    parts = [part for part in ("interactions", "items", "users") if f"--{part} " in result.example.text]
    expected = {part: (getattr(reference, part).height,) * 2 for part in parts}
    assert {
        part: (count, loaded) for part, count, loaded in result.rows["part", "rows", "loaded"].rows()
    } == expected
    assert all(column in result.stderr for column in reference.interactions.columns)


@after_example("README.md", "hiersql hierarchy")
@after_example("tutorial.md", "--path series,season")
@after_example("hierarchies.md", "--path series,season")
def assert_series_and_season_counts(result, reference):
    episodes = reference.items.drop_nulls("series")
    view_count = reference.interactions.join(episodes, on="item_id").height
    expected = pl.DataFrame(
        {
            "target": ["shows", "shows.series", "shows.season"],
            "segments": [episodes["series"].n_unique()] * 2 + [episodes.n_unique(["series", "season"])],
            "items": episodes.height,
            "interactions": view_count,
            "items_outside": reference.items.height - episodes.height,
            "interactions_outside": reference.interactions.height - view_count,
        }
    )
    assert_rows_match(result.rows, expected)


@after_example("README.md", "hiersql tune")
@after_example("tutorial.md", "hiersql tune")
@after_example("tuning.md", "hiersql tune")
def assert_tune_tests_on_latest_tenth_and_stores_winner(result, reference):
    warehouse = result.example.text.split()[2]
    winner = run_sql("SELECT model, target FROM recommenders WHERE recommender = 'home'", warehouse)
    assert winner["target"].item() == "shows"
    assert winner["model"].item() in result.rows["model"]
    baseline = run_sql(
        "SELECT ndcg FROM leaderboard WHERE model = 'popular' AND protocol = 'replay'", warehouse
    )
    expected = reference.evaluate_time_split("popular", top_n=20, is_replay=True)["ndcg"].mean()
    assert_close(baseline["ndcg"].unique().to_list(), [expected])


@after_example("README.md", "FROM recommend('home'")
@after_example("ensembles.md", "hiersql recommend demo.duckdb best")
def assert_five_unseen_titles(result, reference):
    assert_unseen_list(result.rows, reference, 5)


@after_example("README.md", "hiersql report")
@after_example("tutorial.md", "hiersql report")
@after_example("report.md", "hiersql report")
def assert_report_is_self_contained(result, reference):
    output = re.search(r"--output (\S+)", result.example.text)
    html = Path(output[1] if output else "reports/tv.html").read_text("utf-8")
    assert f"{reference.interactions.height:,}" in html
    assert not re.search(r"<(script|link|img)[^>]* (src|href)=.https?:", html)
    assert not re.search(r">[^<]*\bu\d+\b[^<]*</h", html), "User ids need --user-ids."


@after_example("tutorial.md", "home --user u1")
def assert_ten_unseen_titles(result, reference):
    assert_unseen_list(result.rows, reference, 10)


@after_example("tutorial.md", "hiersql publish")
def assert_published_copy_applies_deny_rule(result, reference):
    english = reference.find_titles(pl.col("language") == "en")
    expected = english - reference.fit("popular").find_started_titles("u1")
    # The list is longer than the catalogue, so the titles do not depend on which model won.
    assert set(get_titles(run_sql("FROM recommend('home', 'u1', n := 500)", "live.duckdb"))) == expected


@after_example("tutorial.md", "curl")
def assert_served_page_follows_rule_and_matches_sql(result, reference):
    page = parse_response_rows(result)
    assert page["row_kind"].unique(maintain_order=True).to_list() == [
        "continue_watching",
        "because",
        "segment",
    ]
    assert page["kind", "id"].is_unique().all()
    assert set(get_titles(page)) <= reference.find_titles(pl.col("language") == "en")
    for genre, kind, id in page.filter(row_kind="segment")["row_id", "kind", "id"].rows():
        assert (kind, id) in reference.find_titles_in_genre(genre)
    query = "FROM home_page('genres', 'home', 'u1', continue_watching := true, because_rows := 1)"
    assert_rows_match(page, run_sql(query, "live.duckdb"))


@after_example("tutorial.md", "campaign send")
def assert_mailing_has_served_lists_outside_holdout(result, reference):
    mailing = read_csv("mailing.csv")
    assert set(Counter(mailing["user_id"]).values()) == {5}
    assert mailing["user_id"].n_unique() / reference.users.height == pytest.approx(0.9, abs=0.05)
    user_id = mailing["user_id"][0]
    served = run_sql(f"SELECT rank, kind, id FROM recommend('home', '{user_id}', n := 5)", "live.duckdb")
    assert_rows_match(mailing.filter(user_id=user_id), served)


# http.md


@after_example("http.md", "curl")
def assert_response_has_list_with_recent_items(result, reference):
    model = reference.fit()
    history = np.maximum(model.get_history("u1"), model.to_history([("item", "7"), ("item", "8")]))
    expected = model.rank_titles(history, 5, set(model.titles) - model.find_started_titles("u1"))
    assert_rows_match(parse_response_rows(result), expected)


# architecture.md, python.md and projects.md


@after_example("architecture.md", "class BoughtTogether")
def assert_custom_model_list(result, reference):
    expected = reference.fit("together", beta=0.5).recommend("u1", 3)
    assert_rows_match(result.rows, expected.with_columns(source=pl.lit("together")))
    assert run_sql("SELECT params ->> 'least' FROM runs ORDER BY 1").rows() == [("2",), ("5",)]


@after_example("python.md", 'pl.read_csv("interactions.csv")')
def assert_python_metrics_and_list(result, reference):
    assert_rows_match(result.rows, reference.fit(k=20, beta=0.25).recommend("u1", 5))
    assert_rows_match(run_sql("FROM recommend('home', 'u1', n := 5)", "tv.duckdb"), result.rows)
    ndcg = result.variables["metrics"].filter(metric="ndcg", subset="all").sort("run_id")
    runs = [reference.evaluate_time_split("popular")]
    runs += [reference.evaluate_time_split("item_knn", k=k) for k in (20, 100)]
    assert_close(sorted(ndcg["value"]), sorted(run["ndcg"].mean() for run in runs))
    assert ndcg["users"].to_list() == [run.height for run in runs]


@after_example("python.md", "hiersql.open_recommender(")
def assert_memory_lists(result, reference):
    rows = pl.DataFrame(result.variables["rows"])
    assert_rows_match(rows, reference.fit(k=20, beta=0.25).recommend("u1", 5))
    expected = run_sql("FROM recommend('home', 'u1', n := 5, recent := ['1', '2'])", "tv.duckdb")
    assert_rows_match(pl.DataFrame(result.variables["after_two_films"]), expected)


@after_example("projects.md", "hiersql run nightly.toml")
def assert_project_outputs(result, reference):
    assert Counter(result.rows["model"]) == {"popular": 1, "item_knn": 2}
    expected_ndcg = reference.evaluate_time_split("item_knn", k=20)["ndcg"].mean()
    assert_close(result.rows.filter(setting="k=20")["ndcg"].item(), expected_ndcg)
    model = reference.fit()
    assert_lists_of_all_users(pl.read_parquet("lists.parquet"), reference, model)
    assert_rows_match(run_sql("FROM recommend('home', 'u1')", "serving.duckdb"), model.recommend("u1"))


# campaigns.md


@after_example("campaigns.md", "campaign send")
def assert_mailing_follows_arms(result, reference):
    mailing = read_csv("mailing.csv")
    assert mailing.columns[:8] == ["campaign", "user_id", "arm", "rank", "kind", "id", "label", "time"]
    holdout_ids = set(run_sql("FROM campaign_assignments WHERE arm = 'holdout'")["user_id"])
    assert len(holdout_ids) / reference.users.height == pytest.approx(0.1, abs=0.05)
    assert Counter(mailing["user_id"]) == dict.fromkeys(set(reference.users["user_id"]) - holdout_ids, 5)
    assert mailing["time"].str.starts_with("2025-05-01").all()
    assert (mailing["arm"] == "shows").mean() == pytest.approx(4 / 5, abs=0.08)
    for arm, model in (("shows", "item_knn"), ("popular", "popular")):
        user_id = mailing.filter(arm=arm)["user_id"][0]
        assert_rows_match(
            mailing.filter(user_id=user_id), reference.fit(model).recommend(user_id, 5).drop("score")
        )


@after_example("campaigns.md", "campaign rates")
@after_example("campaigns.md", "FROM link_rates")
def assert_link_rates(result, reference):
    messages = read_csv("mailing.csv").unique("user_id")
    rates = messages.group_by("arm").agg(link_rate=pl.col("user_id").str.ends_with("0").mean()).sort("arm")
    lift = pl.col("link_rate") / rates.filter(arm="popular")["link_rate"].item() - 1
    assert_rows_match(result.rows.sort("arm"), rates.with_columns(lift=lift))
    assert all(low < rate < high for low, rate, high in result.rows["low", "link_rate", "high"].rows())


# ensembles.md, models.md, study.md and tuning.md


@after_example("ensembles.md", "hiersql recommend demo.duckdb best")
def assert_blend_list_matches_sql(result, reference):
    assert_rows_match(run_sql("FROM recommend('best', 'u1', n := 5)"), result.rows)
    assert run_sql("SELECT model, served FROM recommenders WHERE recommender = 'best'").rows() == [
        ("blend", "stored lists")
    ]


@after_example("ensembles.md", "FROM selector_bounds")
def assert_selector_bounds(result, reference):
    test_rows = result.rows.filter(period="test")
    for member in ("popular", "item_knn"):
        expected = reference.evaluate_time_split(member)["ndcg"].mean()
        assert_close(test_rows.filter(member=member)["ndcg"].item(), expected)
    assert test_rows.filter(role="hindsight")["ndcg"].item() == test_rows["ndcg"].max()


@after_example("models.md", "--model popular,item_knn,ease")
def assert_recall_on_100_test_users(result, reference):
    assert sorted(result.rows["model"]) == ["ease", "item_knn", "popular"]
    run = result.rows.filter(model="popular").row(0, named=True)
    test_users = get_test_users(run["run_id"])
    assert 95 <= len(test_users) <= 100  # Users without a rating are skipped.
    assert_close(run["recall"], reference.compute_leave_one_out_recall(test_users, "popular"))


@after_example("models.md", "--model als --set factors=32")
def assert_als_vector_length(result, reference):
    assert result.rows["model", "served"].rows() == [("als", "stored vectors")]
    assert run_sql("SELECT DISTINCT len(vector) FROM embeddings WHERE recommender = 'films'").rows() == [
        (32,)
    ]


@after_example("study.md", "FROM metrics")
def assert_study_query_rows(result, reference):
    assert result.rows["model", "aggregation", "c", "k", "beta"].unique().rows() == [
        ("item_knn", "sum", "1.0", "20", "0.25")
    ]
    series = reference.find_titles(pl.col("series").is_not_null())
    expected = reference.compute_leave_one_out_recall(
        get_test_users(1), "item_knn", subset=series, k=20, beta=0.25
    )
    assert_close(result.rows.filter(subset="segment", metric="recall")["value"].item(), expected)


@after_example("tuning.md", "FROM trials")
def assert_best_trial_is_stored(result, reference):
    winner = result.rows.filter("won")
    assert winner["best"].item() == result.rows["best"].max()
    assert (
        winner["model"].item() == run_sql("SELECT model FROM recommenders WHERE recommender = 'home'").item()
    )


# evaluation.md


@after_example("evaluation.md", "--top-n 5,10")
def assert_grid_recall(result, reference):
    assert Counter(result.rows["top_n", "model"].rows()) == {
        (top_n, model): count for top_n in (5, 10) for model, count in (("popular", 2), ("item_knn", 4))
    }
    run = result.rows.filter(top_n=5, setting="beta=0.25 k=10").row(0, named=True)
    test_users = get_test_users(run["run_id"])
    assert 0.19 <= len(test_users) / reference.users.height <= 0.2  # Users without a rating are skipped.
    expected = reference.compute_leave_one_out_recall(test_users, "item_knn", top_n=5, k=10, beta=0.25)
    assert_close(run["recall"], expected)


def get_last_windows(reference: Reference, window_count: int, horizon: timedelta) -> list[dict]:
    end = reference.interactions["time"].max() + timedelta(microseconds=1)
    return [{"cutoff": end - (i + 1) * horizon, "end": end - i * horizon} for i in range(window_count)]


@after_example("evaluation.md", "--folds 2 --horizon 2w")
def assert_ndcg_is_mean_of_folds(result, reference):
    windows = get_last_windows(reference, 2, timedelta(weeks=2))
    for model in ("popular", "item_knn"):
        expected = np.mean(
            [reference.evaluate_time_split(model, **window)["ndcg"].mean() for window in windows]
        )
        assert_close(result.rows.filter(model=model)["ndcg"].item(), expected)


@after_example("evaluation.md", "--protocol replay")
def assert_replay_ndcg(result, reference):
    [window] = get_last_windows(reference, 1, timedelta(weeks=8))
    for model in ("popular", "item_knn"):
        expected = reference.evaluate_time_split(model, is_replay=True, **window)["ndcg"].mean()
        assert_close(result.rows.filter(model=model)["ndcg"].item(), expected)


@after_example("evaluation.md", '--subset "english=')
def assert_subset_recall(result, reference):
    columns = "run_id, target, protocol, model, params, fold, top_n, subset, metric, value, low, high, users"
    assert result.rows.columns[:13] == columns.split(", ")
    row = result.rows.filter(subset="english", metric="recall").row(0, named=True)
    english = reference.find_titles(pl.col("language") == "en")
    expected = reference.compute_leave_one_out_recall(
        get_test_users(row["run_id"]), "item_knn", subset=english
    )
    assert_close(row["value"], expected)


@after_example("evaluation.md", "w.compare(first, second)")
def assert_paired_test(result, reference):
    [window] = get_last_windows(reference, 1, timedelta(weeks=4))
    first = reference.evaluate_time_split("item_knn", k=20, **window)["ndcg"]
    # The reference counts each user as their own neighbour, which scores only seen titles: k is 50 + 1.
    second = reference.evaluate_time_split("user_knn", k=51, **window)["ndcg"]
    test = stats.ttest_rel(first, second)
    expected = (first.mean(), second.mean(), *test.confidence_interval(), test.pvalue, len(first))
    row = result.rows.filter(metric="ndcg")["value", "other_value", "low", "high", "p_value", "users"].row(0)
    assert_close(row, expected)


@after_example("evaluation.md", "FROM score_lists(")
def assert_external_list_metrics(result, reference):
    expected = reference.evaluate_time_split("popular", cutoff=datetime(2024, 12, 1), lists="unfiltered")
    for metric in ("ndcg", "recall", "precision"):
        row = result.rows.filter(metric=metric)["value", "users"].row(0)
        assert_close(row, (expected[metric].mean(), expected.height))


# hierarchies.md and loading.md


@after_example("hierarchies.md", "--attribute genres")
def assert_genre_count(result, reference):
    expected = (reference.get_item_titles("genres")["id"].n_unique(), reference.items.height)
    assert result.rows.filter(target="genres")["segments", "items"].row(0) == expected


@after_example("hierarchies.md", 'w.hierarchy("moods"')
def assert_item_with_two_paths_counts_once(result, reference):
    view_count = reference.interactions["item_id"].is_in(["1", "2"]).sum()
    assert result.rows.filter(target="moods")["segments", "items", "interactions"].row(0) == (
        1,
        2,
        view_count,
    )
    closure = run_sql(
        "SELECT segment_id, item_id FROM hierarchy_closure WHERE hierarchy = 'moods' ORDER BY ALL"
    )
    assert closure.rows() == [("crime", "1"), ("crime", "2"), ("heist", "2"), ("noir", "1"), ("noir", "2")]


@after_example("hierarchies.md", "shows.season --set c=0.2")
def assert_only_one_target_changed(result, reference):
    assert run_sql("SELECT target, c FROM targets WHERE c <> 1").rows() == [("shows.season", 0.2)]


@after_example("hierarchies.md", "FROM ratings('shows'")
def assert_log_ratings_since_july(result, reference):
    expected = reference.compute_ratings(aggregation="log", since=datetime(2024, 7, 1)).filter(user_id="u1")
    assert_rows_match(result.rows.sort("kind", "id"), expected)


@after_example("loading.md", "WHERE portion > 0.1")
def assert_query_filters_interactions(result, reference):
    expected = reference.interactions.filter(pl.col("portion") > 0.1)["user_id", "item_id", "portion"]
    assert result.variables["summary"].filter(part="interactions")["loaded"].item() == expected.height
    stored = run_sql("SELECT user_id, item_id, portion FROM interactions ORDER BY ALL", "filtered.duckdb")
    assert_rows_match(stored, expected.sort(pl.all()))


@after_example("loading.md", "FROM event_kinds")
def assert_page_view_appended(result, reference):
    assert result.rows.filter(event="view")["weight", "seen", "interactions"].rows() == [(0.1, "False", 1)]
    assert (
        run_sql("SELECT count(*) FROM interactions", "shop.duckdb").item()
        == reference.interactions.height + 1
    )


# orders.md


@after_example("orders.md", "recommend_for('together'")
def assert_cart_gets_complement(result, reference):
    assert result.rows["id", "source"].rows() == [("sauce", "association")]


@after_example("orders.md", "FROM association_rules")
def assert_rules_count_guest_basket(result, reference):
    # Two of the three baskets have both.
    assert sorted(result.rows["id", "other_id"].rows()) == [("sauce", "spaghetti"), ("spaghetti", "sauce")]
    assert result.rows["support", "confidence", "lift"].row(0) == pytest.approx(
        (2 / 3, 1, 1.5), abs=TOLERANCE
    )


# publishing.md


@after_example("publishing.md", "FROM published_copy")
def assert_published_copy_serves_same_list(result, reference):
    assert result.rows["published_at"].is_not_null().to_list() == [True]
    lists = run_sql("FROM recommend('shows', 'u1')", "live.duckdb")
    assert_rows_match(lists, reference.fit().recommend("u1"))


@after_example("publishing.md", "def open_instance(")
def assert_reader_gets_boosted_list(result, reference):
    expected = reference.fit().recommend("u1", boosts={("item", "1"): 1.2, ("item", "2"): 0.8})
    assert [row[1:4] for row in result.variables["rows"]] == expected["rank", "kind", "id"].rows()
    assert run_sql("FROM margins ORDER BY ALL", "live.duckdb")["margin"].to_list() == [1.2, 0.8]


# report.md


@after_example("report.md", 'w.chart("recall_coverage"')
def assert_chart_contains_grid_recall(result, reference):
    [points] = result.variables["chart"].to_dict()["datasets"].values()
    recalls = {(point["k"], point["beta"]): point["recall"] for point in points}
    assert set(recalls) == {(5, 0), (5, 0.5), (20, 0), (20, 0.5)}
    expected = reference.compute_leave_one_out_recall(get_test_users(1), "item_knn", k=5, beta=0.5)
    assert_close(recalls[5, 0.5], expected)


@after_example("report.md", "--output sizes.svg")
def assert_svg_has_marks(result, reference):
    assert ElementTree.parse("sizes.svg").findall(".//{*}path[@role='graphics-symbol']")


# serving.md


@after_example("serving.md", "home --user u1 --top-n 5")
def assert_home_list(result, reference):
    assert result.rows.columns[:7] == ["user_id", "rank", "kind", "id", "label", "score", "source"]
    assert_rows_match(result.rows, reference.fit(**HOME).recommend("u1", 5))


@after_example("serving.md", "--within drama --exclude 12")
def assert_home_list_within_drama(result, reference):
    allowed = reference.find_titles_in_genre("drama") - {("item", "12")}
    assert_rows_match(result.rows, reference.fit(**HOME).recommend("u1", allowed=allowed))


@after_example("serving.md", "home --output lists.parquet")
def assert_home_lists_written_and_stored(result, reference):
    lists = pl.read_parquet("lists.parquet").sort("user_id", "rank")
    assert_lists_of_all_users(lists, reference, reference.fit(**HOME))
    assert_rows_match(
        run_sql("FROM recommendations WHERE recommender = 'home' ORDER BY user_id, rank"), lists
    )


@after_example("serving.md", 'warehouse.recommend("home", ["u1", "u2"]')
def assert_python_lists_match_sql(result, reference):
    lists = result.variables["lists"]
    assert_rows_match(lists, reference.fit(**HOME).recommend(["u1", "u2"], 5))
    assert_rows_match(run_sql("FROM recommend('home', 'u2', n := 5)"), lists.filter(user_id="u2"))


@after_example("rules.md", "language AS user_language")
def assert_allow_rule_keeps_user_language(result, reference):
    allowed = reference.find_titles(
        pl.col("language") == reference.users.filter(user_id="u1")["language"].item()
    )
    expected = reference.fit(**HOME).recommend("u1", allowed=allowed)
    assert_rows_match(run_sql("FROM recommend('home', 'u1')"), expected)


@after_example("rules.md", "home --remove 1")
def assert_boost_remains_without_removed_rule(result, reference):
    assert result.rows["setting"].to_list() == ["deny", "boost"]
    boosts = dict.fromkeys(reference.find_titles_in_genre("comedy"), 1.5)
    expected = reference.fit(**HOME).recommend("u1", boosts=boosts)
    assert_rows_match(run_sql("FROM recommend('home', 'u1')"), expected)


@after_example("rules.md", "hiersql rules demo.duckdb home --clear")
def assert_rules_cleared(result, reference):
    assert result.rows.is_empty()


@after_example("rules.md", "--pin")
def assert_pinned_title_is_first(result, reference):
    assert run_sql("SELECT id, source FROM recommend('home', 'unknown')").row(0) == ("12", "pin")


@after_example("rules.md", "cap=genres:2+actors:1")
def assert_caps_skip_titles(result, reference):
    segments = defaultdict(set)
    for item in reference.get_item_titles().iter_rows(named=True):
        segments[item["kind"], item["id"]] |= {(2, genre) for genre in item["genres"].split("|")}
        segments[item["kind"], item["id"]] |= {(1, actor) for actor in item["actors"].split("|")}
    expected, counts = [], Counter()
    for title in get_titles(reference.fit(**HOME).recommend("u1", 500)):
        if all(counts[name] < cap for cap, name in segments[title]):
            expected.append(title)
            counts.update(name for _, name in segments[title])
    assert get_titles(run_sql("FROM recommend('home', 'u1')")) == expected[:10]


@after_example("rules.md", "home --clear --set balance=kind")
def assert_every_prefix_has_watched_share(result, reference):
    watched_share = (reference.compute_ratings().filter(user_id="u1")["kind"] == "segment").mean()
    segment_counts = (run_sql("FROM recommend('home', 'u1')")["kind"] == "segment").cum_sum().to_numpy()
    assert segment_counts == pytest.approx(watched_share * np.arange(1, 11), abs=0.5 + TOLERANCE)


@after_example("rules.md", "balance_strength=0,0.5,1")
def assert_balance_reduces_share_mse(result, reference):
    unbalanced, half, full = result.rows.sort("setting").rows(named=True)
    assert unbalanced["share_mse"] > half["share_mse"] > full["share_mse"]
    assert full["share_mse"] <= (0.5 / 10) ** 2  # Within half a title of the share, in lists of 10.
    expected = reference.compute_leave_one_out_recall(get_test_users(unbalanced["run_id"]), "item_knn")
    assert_close(unbalanced["recall"], expected)


@after_example("rules.md", "--metric share_mse")
def assert_tune_chooses_least_share_mse(result, reference):
    trials = run_sql("SELECT value, chosen FROM trials WHERE recommender = 'even'")
    assert trials.filter("chosen")["value"].item() == trials["value"].min()


@after_example("serving.md", "factors lists --output lists.csv")
def assert_exported_vectors_give_exported_scores(result, reference):
    lists = read_csv("lists.csv").sort("user_id", "rank")
    assert_lists_of_all_users(lists, reference)
    assert_rows_match(lists, read_csv("all.csv").sort("user_id", "rank"))
    vectors = {
        (kind, id): row for kind, id, row in pl.read_parquet("vectors.parquet")["kind", "id", "vector"].rows()
    }
    rows = lists.filter(user_id="u1")
    assert_close(
        rows["score"].to_list(), [np.dot(vectors["user", "u1"], vectors[key]) for key in get_titles(rows)]
    )


@after_example("serving.md", "--output genres.gexf")
def assert_graph_links_three_nearest_genres(result, reference):
    model, graph = reference.fit(target="genres"), ElementTree.parse("genres.gexf")
    labels = {node.get("id"): node.get("label") for node in graph.iterfind(".//{*}node")}
    edges = {
        (labels[edge.get("source")], labels[edge.get("target")]) for edge in graph.iterfind(".//{*}edge")
    }
    assert edges == {
        (title[1], neighbor)
        for title in model.titles
        for neighbor in model.rank_titles(model.to_history([title]), 3)["id"]
    }


# sql.md


@after_example("sql.md", "FROM recommend('shows', 'u1')")
def assert_sql_list(result, reference):
    assert_rows_match(result.rows, reference.fit().recommend("u1"))


@after_example("sql.md", "within := 'drama'")
def assert_sql_list_within_drama(result, reference):
    allowed = reference.find_titles_in_genre("drama") - {("item", "12"), ("item", "31")}
    assert_rows_match(result.rows, reference.fit().recommend("u1", 5, allowed))


@after_example("sql.md", "EXECUTE list(")
def assert_prepared_list(result, reference):
    assert_rows_match(result.rows, reference.fit().recommend("u2", 3))


@after_example("sql.md", "FROM users ORDER BY user_id LIMIT 3")
def assert_lists_of_three_users(result, reference):
    assert_rows_match(result.rows, reference.fit().recommend(reference.users["user_id"].sort()[:3], 2))


@after_example("sql.md", "recommend_for('shows', ['1', '2', '3'], n := 5)")
def assert_anonymous_list(result, reference):
    model = reference.fit()
    assert_rows_match(result.rows, model.rank_titles(model.to_history([("item", id) for id in "123"]), 5))


@after_example("sql.md", "similar_to('shows', '1', n := 5)")
@after_example("sql.md", "FROM neighbors")
def assert_nearest_titles(result, reference):
    model = reference.fit()
    rows = result.rows.rename({"neighbor_label": "label", "weight": "score"}, strict=False)
    assert_rows_match(rows, model.rank_titles(model.to_history([("item", "1")]), 5)["label", "score"])


@after_example("sql.md", "target := 'genres'")
def assert_nearest_genres(result, reference):
    model = reference.fit()
    weights = dict(zip(model.titles, model.score(model.to_history([("item", "1")])), strict=True))
    sums = Counter(
        {
            genre: sum(weights[title] for title in reference.find_titles_in_genre(genre))
            for genre in reference.get_item_titles("genres")["id"].unique()
        }
    )
    assert_rows_match(result.rows, pl.DataFrame(sums.most_common(3), ["id", "score"], orient="row"))


@after_example("sql.md", "AS because_you_watched")
def assert_largest_contributions(result, reference):
    model, expected = reference.fit(), []
    contributions = model.score(np.diag(model.get_history("u1")))
    for title in get_titles(model.recommend("u1", 3)):
        column = contributions[:, model.title_indices[title]]
        expected.append((model.labels[title], model.labels[model.titles[column.argmax()]], column.max()))
    columns = ["recommended", "because_you_watched", "contribution"]
    assert_rows_match(result.rows, pl.DataFrame(expected, columns, orient="row"))


@after_example("sql.md", "p.label AS plays")
def assert_play_starts_first_episode(result, reference):
    first_items = reference.get_item_titles().filter(pl.col("series").is_null() | (pl.col("episode") == 1))
    first_items = first_items.sort("season").unique(["kind", "id"], keep="first")
    expected = reference.fit().recommend("u1", 5).join(first_items, on=["kind", "id"]).sort("rank")
    assert_rows_match(result.rows, expected.select("rank", "label", "item_id", plays="title"))


@after_example("sql.md", "next_items('genres', 'u1', 'comedy'")
def assert_next_items_are_in_genre(result, reference):
    comedies = reference.get_item_titles("genres").filter(id="comedy")["item_id"]
    viewers = reference.interactions.filter(pl.col("portion") >= 0.5).group_by(id="item_id")
    user_counts = dict(viewers.agg(pl.col("user_id").n_unique()).rows())
    assert result.rows["rank"].to_list() == [1, 2, 3]
    assert set(result.rows["id"]) <= set(comedies)
    unseen = set(comedies) - set(reference.interactions.filter(user_id="u1")["item_id"])
    expected = sorted(unseen, key=lambda id: (-user_counts.get(id, 0), id))
    popular = result.rows.filter(source="popular")["id"].to_list()
    assert popular and popular == expected[: len(popular)]


@after_example("sql.md", "recent := ['7', '8']")
def assert_recent_items_join_history(result, reference):
    model = reference.fit()
    history = np.maximum(model.get_history("u1"), model.to_history([("item", "7"), ("item", "8")]))
    allowed = reference.find_titles_in_genre("comedy") | reference.find_titles_in_genre("action")
    assert_rows_match(result.rows, model.rank_titles(history, 5, allowed - model.find_started_titles("u1")))


@after_example("sql.md", "FROM continue_watching(")
def assert_started_titles(result, reference):
    items = reference.get_item_titles().sort("season", "episode")
    views = reference.interactions.filter(pl.col("portion") >= 0.1, user_id="u1").sort("time")
    portions, expected = dict(views["item_id", "portion"].rows()), []
    latest_views = views.join(items, on="item_id", maintain_order="left").unique("id", keep="last")
    for id, item_id in latest_views.sort("time", descending=True)["id", "item_id"].rows():
        item_ids = items.filter(id=id)["item_id"].to_list()
        if remaining := item_ids[item_ids.index(item_id) + (portions[item_id] >= 0.9) :]:
            expected.append((id, remaining[0], "resume" if portions.get(remaining[0], 1) < 0.9 else "next"))
    assert result.rows["id", "item_id", "reason"].rows() == expected[:5] != []


@after_example("sql.md", "because_rows := 1")
def assert_page_has_each_row_kind(result, reference):
    assert result.rows["row_kind"].unique(maintain_order=True).to_list() == [
        "continue_watching",
        "because",
        "segment",
    ]
    assert result.rows["kind", "id"].is_unique().all()


@after_example("sql.md", "rows := 3, n := 4")
def assert_home_page_rows(result, reference):
    model, shown, expected = reference.fit(), set(), []
    for genre in reference.fit(target="genres").recommend("u1", 3)["id"]:
        row = model.recommend("u1", 4, reference.find_titles_in_genre(genre) - shown)
        shown.update(get_titles(row))
        expected.append(row.select("rank", "label", row_label=pl.lit(genre)))
    assert_rows_match(result.rows, pl.concat(expected))


@after_example("sql.md", "i.genres, i.released")
def assert_item_columns_joined(result, reference):
    films = reference.items.select("genres", kind=pl.lit("item"), id="item_id")
    expected = reference.fit().recommend("u1").join(films, on=["kind", "id"], how="left").sort("rank")
    assert_rows_match(result.rows, expected["rank", "label", "genres"])


@after_example("sql.md", "AS series_share")
def assert_series_shares(result, reference):
    ratings = reference.compute_ratings(aggregation="log", min_portion=0.8).group_by("user_id")
    expected = ratings.agg(series_share=(pl.col("kind") == "segment").mean(), weight=pl.col("rating").sum())
    assert_rows_match(result.rows, expected.sort("user_id").head(5))


@after_example("sql.md", "served, stale FROM recommenders")
def assert_recommenders_are_current(result, reference):
    assert result.rows.rows() == [(name, "item_knn", "live", False) for name in ("genres", "shows")]


# warehouse.md


@after_example("warehouse.md", "hiersql info")
def assert_info_counts(result, reference):
    counts = {(part, name): count for part, name, count in result.rows["part", "name", "count"].rows()}
    for table in ("interactions", "items", "users"):
        assert counts["data", table] == getattr(reference, table).height
    assert counts["target", "shows"] == reference.items["series"].drop_nulls().n_unique()
    assert result.rows.filter(part="recommender")["name"].to_list() == ["genres", "shows"]


@after_example("databases.md", "hiersql load copy.duckdb")
def assert_sqlite_source_loads_complete_views(result, reference):
    columns = ["user_id", "item_id", "time"]
    expected = reference.interactions.filter(pl.col("portion") >= 0.9).select(columns).sort(columns)
    assert_rows_match(run_sql("FROM interactions", "copy.duckdb").sort(columns), expected)


@after_example("databases.md", "shop.sqlite#lists")
def assert_sqlite_output_has_lists(result, reference):
    with closing(sqlite3.connect("shop.sqlite")) as client:
        rows = pl.read_database("SELECT * FROM lists WHERE user_id = 'u1' ORDER BY rank", client)
    assert_rows_match(rows, reference.fit().recommend("u1"))


@after_example("databases.md", "piped.duckdb")
def assert_standard_input_loads_all_rows(result, reference):
    count = run_sql("SELECT count(*) FROM interactions", "piped.duckdb").item()
    assert count == reference.interactions.height


@after_example("warehouse.md", "--recommender spare")
def assert_only_spare_dropped(result, reference):
    assert run_sql("SELECT recommender FROM recommenders ORDER BY 1").rows() == [("genres",), ("shows",)]


@after_example("warehouse.md", "hiersql compact")
def assert_compact_preserves_lists(result, reference):
    assert_rows_match(run_sql("FROM recommend('shows', 'u1')"), reference.fit().recommend("u1"))


@after_example("warehouse.md", "hiersql erase demo.duckdb --user u7")
def assert_only_u7_erased(result, reference):
    counts = run_sql(
        "SELECT user_id, count(*) FROM users LEFT JOIN interactions USING (user_id) GROUP BY ALL"
    )
    assert dict(counts.rows()) == Counter(reference.interactions.filter(pl.col("user_id") != "u7")["user_id"])
    assert run_sql("SELECT bool_and(stale) FROM recommenders").item()


@after_example("warehouse.md", "--user u7 --lift")
def assert_lifted_user_loads_again(result, reference):
    run_command(f"hiersql load {WAREHOUSE} --append --interactions interactions.csv")
    count = run_sql("SELECT count(*) FROM interactions WHERE user_id = 'u7'").item()
    assert count == reference.interactions.filter(user_id="u7").height


# new-titles.md


@after_example("new-titles.md", "'premiere' AS item_id")
def assert_boosted_premiere_is_first(result, reference):
    assert run_sql("SELECT id FROM recommend('home', 'u1', n := 1)").item() == "premiere"
    similar = run_sql("SELECT kind, id FROM similar_to('home', 'premiere', n := 3)").rows()
    related = reference.find_titles_in_genre("drama") | reference.find_titles_in_genre("crime")
    assert len(similar) == 3
    assert set(similar) <= related
