from datetime import timedelta

import numpy as np
import polars as pl
import pytest
from fixtures.contents import copy_warehouse
from fixtures.shop import make_shop_tables
from scipy.stats import binomtest

import hiersql
from hiersql import HiersqlError

ORDERS, ITEMS = make_shop_tables()
USERS = pl.DataFrame({"user_id": [str(user) for user in range(1, 201)], "region": ["north", "south"] * 100})
SOUP = "GROCERY/SOUP"


def build_shop(path, orders):
    warehouse = hiersql.connect(path)
    warehouse.load(orders, ITEMS, USERS)
    warehouse.hierarchy("products", path="department,category")
    warehouse.train("new", "popular", "items")
    return warehouse


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    return build_shop(tmp_path_factory.mktemp("shop") / "shop.duckdb", ORDERS)


def compute_expected_scores(title_items, parent_filters):
    """Return the scores of docs/campaigns.md by user id, from dense arrays, and the ids of the buyers."""
    user_ids, item_ids = sorted(set(ORDERS["user_id"])), ITEMS["item_id"].to_list()
    counts, novelty, weights = np.zeros((3, len(user_ids), len(item_ids)))
    for (user_id, item_id), rows in ORDERS.group_by("user_id", "item_id"):
        ages = [(ORDERS["time"].max() - time) / timedelta(days=1) for time in rows["time"]]
        index = user_ids.index(user_id), item_ids.index(item_id)
        counts[index], novelty[index], weights[index] = (
            len(ages),
            0.5 ** (max(ages) / 30),
            0.5 ** (min(ages) / 90),
        )
    has_item = counts > 0
    is_selected = np.isin(item_ids, title_items)
    is_buyer = has_item[:, is_selected].any(1)
    lifts = (has_item[is_buyer].sum(0) + 2) / (
        has_item.sum(0) * has_item[is_buyer].sum() / has_item.sum() + 2
    )
    log_lifts = np.log((weights @ lifts + 5) / (weights.sum(1) + 5))
    parent_weights = weights @ ITEMS.select(**parent_filters).to_numpy()
    shares = parent_weights.sum(0) / weights.sum()
    segment_terms = np.log((parent_weights + 1) / (np.outer(weights.sum(1), shares) + 1))
    scores = (
        0.8 * np.log(novelty.sum(1) + 0.1)
        + segment_terms @ np.log(shares) / np.log(shares).sum() * 0.38 * len(shares)
        + 0.7 * np.arcsinh((log_lifts - log_lifts[~is_buyer].mean()) / log_lifts[~is_buyer].std())
        + 1.5 * np.log1p(4 * (weights * counts)[:, is_selected].sum(1))
    )
    return dict(zip(user_ids, scores, strict=True)), set(np.array(user_ids)[is_buyer])


def assert_scores_match(audience, expected_scores):
    assert dict(audience["user_id", "score"].rows()) == pytest.approx(expected_scores, abs=2e-3)
    assert audience["score"].is_sorted(descending=True)
    assert audience["rank"].to_list() == list(range(1, len(expected_scores) + 1))


def test_audience_of_item_matches_dense_formula_without_buyers(shop):
    parents = {"department": pl.col("department") == "GROCERY", "category": pl.col("category") == "SOUP"}
    scores, buyers = compute_expected_scores(["p16"], parents)
    audience = shop.audience("new", "p16")
    assert_scores_match(
        audience, {user_id: score for user_id, score in scores.items() if user_id not in buyers}
    )
    assert shop.sql("FROM audience('new', 'p16', n := 7)").equals(audience.head(7))


@pytest.mark.costly
def test_audience_of_segment_includes_buyers_with_recommend_seen(shop, tmp_path):
    warehouse = copy_warehouse(shop, tmp_path)
    warehouse.train("all", "popular", "products", set={"recommend_seen": True})
    soups = ITEMS.filter(category="SOUP")["item_id"].to_list()
    scores, _ = compute_expected_scores(soups, {"department": pl.col("department") == "GROCERY"})
    assert_scores_match(warehouse.audience("all", SOUP), scores)


@pytest.mark.costly
def test_audience_follows_rules_and_catalog(shop, tmp_path):
    warehouse = copy_warehouse(shop, tmp_path)
    all_ids = set(warehouse.audience("new", "p16")["user_id"])
    northern_ids = all_ids & set(USERS.filter(region="north")["user_id"])
    warehouse.rules("new", deny=f"SELECT 'south' AS user_region, '{SOUP}' AS segment_id")
    assert set(warehouse.audience("new", "p16")["user_id"]) == northern_ids
    warehouse.rules("new", deny=f"SELECT '{min(northern_ids)}' AS user_id, 'p16' AS item_id")
    assert set(warehouse.audience("new", "p16")["user_id"]) == northern_ids - {min(northern_ids)}
    warehouse.rules(deny="SELECT 'p16' AS item_id")
    assert warehouse.audience("new", "p16").is_empty()
    assert warehouse.audience("new", SOUP).height
    warehouse.load(items=ITEMS.remove(item_id="p0"), replace=True)
    assert warehouse.audience("new", "p0").is_empty()


@pytest.mark.costly
def test_backtest_ignores_rules_that_would_see_the_later_purchases(shop, tmp_path):
    warehouse = copy_warehouse(shop, tmp_path)
    expected = warehouse.audience_backtest("new", "p16", top_n=10, window="50d")
    assert expected["buyers"].min() > 0
    warehouse.rules("new", deny="SELECT user_id, item_id FROM interactions")
    warehouse.rules("new", allow="SELECT user_id, 'p16' AS item_id FROM interactions WHERE item_id = 'p16'")
    assert warehouse.audience_backtest("new", "p16", top_n=10, window="50d").equals(expected)
    assert warehouse.audience("new", "p16").is_empty()


@pytest.mark.costly
def test_backtest_matches_audience_of_truncated_log(shop, tmp_path):
    cutoff = ORDERS["time"].max() - timedelta(days=50)
    past = ORDERS.filter(pl.col("time") < cutoff)
    audience = build_shop(tmp_path / "past.duckdb", past).audience("new", "p16")["user_id"]
    counts = past.filter(pl.col("user_id").is_in(audience.implode())).group_by("user_id").len()
    frequent = counts.sort("len", "user_id", descending=[True, False])["user_id"]
    buyers = set(ORDERS.filter(pl.col("time") >= cutoff, item_id="p16")["user_id"])
    selections = {"audience": audience[:40], "frequent_buyers": frequent[:40], "all_users": audience}
    backtest = shop.audience_backtest("new", "p16", 40, window="50d")
    assert backtest["method"].to_list() == list(selections)
    for row, user_ids in zip(backtest.to_dicts(), selections.values(), strict=True):
        result = binomtest(len(buyers & set(user_ids)), len(user_ids))
        assert (row["buyers"], row["users"]) == (result.k, result.n)
        assert (row["low"], row["high"]) == pytest.approx(result.proportion_ci(method="wilson"), abs=1e-6)
    assert backtest["lift"][0] == pytest.approx(backtest["buyers"][0] / backtest["buyers"][1] - 1)


@pytest.mark.costly
def test_audience_invalid_arguments_raise(shop):
    for call, message in (
        (lambda: shop.audience("old", "p16"), "Unknown recommender"),
        (lambda: shop.audience("new", "p99"), "Unknown title"),
        (lambda: shop.audience("new", "p16", 0), "at least 1"),
        (lambda: shop.audience_backtest("new", "p16", window="200d"), "below the log's"),
    ):
        with pytest.raises(HiersqlError, match=message):
            call()


@pytest.mark.costly
def test_cli_audience_can_be_campaign_users(shop, tmp_path, cli):
    warehouse = copy_warehouse(shop, tmp_path)
    cli("audience", warehouse.path, "new", "p16", "--top-n", "20", "--output", tmp_path / "audience.csv")
    expected_ids = set(warehouse.audience("new", "p16", 20)["user_id"])
    for name, users in (
        ("file", tmp_path / "audience.csv"),
        ("query", "FROM audience('new', 'p16', n := 20)"),
    ):
        assert set(warehouse.campaign_send(name, "new", users=users)["user_id"]) == expected_ids


@pytest.mark.costly
def test_audience_has_the_users_whose_lists_have_the_item(shop, tmp_path):
    warehouse = copy_warehouse(shop, tmp_path)
    users = USERS.with_columns(region=pl.when(~pl.col("user_id").str.ends_with("7")).then("region"))
    warehouse.load(users=users, replace=True)
    warehouse.rules(
        "new",
        allow="SELECT 'north' AS user_region, 'p1' AS item_id UNION ALL FROM (VALUES ('north'), ('south')), "
        "(VALUES ('p2'), ('p3'), ('p4'))",
        deny="SELECT 'south' AS user_region, 'p3' AS item_id",
        boost="SELECT user_id, 'p4' AS item_id, user_id::INT % 3 AS boost FROM users",
    )
    warehouse.rules(allow="SELECT user_id, 'GROCERY' AS segment_id FROM users WHERE user_id NOT LIKE '1%'")
    lists = warehouse.recommend("new")
    for item_id in ("p1", "p2", "p3", "p4"):
        expected_ids = set(lists.filter(id=item_id)["user_id"])
        assert 0 < len(expected_ids) < 100
        assert set(warehouse.audience("new", item_id)["user_id"]) == expected_ids
