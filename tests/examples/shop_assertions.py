"""What the examples of docs/shop.md and of audiences in docs/campaigns.md must give. See assertions.py."""

from collections import Counter
from datetime import datetime, timedelta
from pathlib import Path

import polars as pl
from examples.assertions import after_example, assert_close, assert_rows_match, parse_response_rows, run_sql
from examples.runner import read_csv
from fixtures.shop import make_shop_tables

ORDERS, ITEMS = make_shop_tables()
LINES = ORDERS.join(ITEMS, on="item_id")


def write_shop_files(directory):
    ORDERS.write_parquet(directory / "interactions.parquet")
    ITEMS.write_parquet(directory / "items.parquet")


@after_example("campaigns.md", "--output audience.csv")
def assert_audience_matches_sql(result, reference):
    assert_rows_match(read_csv("audience.csv").head(5), run_sql("FROM audience('shows', 'drama', n := 5)"))


@after_example("shop.md", "FROM association_rules")
def assert_rules_count_baskets(result, reference):
    baskets = (
        LINES.group_by("basket_id").agg(path=pl.format("{}/{}", "department", "category"))["path"].to_list()
    )
    assert result.rows.height
    for first, second, count in result.rows["id", "other_id", "basket_count"].rows():
        assert count == sum(first in basket and second in basket for basket in baskets)


@after_example("shop.md", "cart/recommend_for")
def assert_served_cart_list_matches_sql(result, reference):
    rows = parse_response_rows(result)
    assert rows.height == 3 and "GROCERY/PASTA SAUCE" not in rows["id"]
    query = "FROM recommend_for('cart', ['GROCERY/PASTA SAUCE'], n := 3)"
    assert_rows_match(rows, run_sql(query, "shop.duckdb"))


@after_example("shop.md", "personal/recommend")
def assert_served_list_has_share_of_repeats(result, reference):
    ids, bought_ids = parse_response_rows(result)["id"], set(ORDERS.filter(user_id="1")["item_id"])
    assert ids.n_unique() == 10
    assert len(bought_ids.intersection(ids)) == min(7, len(bought_ids))


@after_example("shop.md", "campaign send shop.duckdb sauce")
def assert_offer_reaches_non_buyers(result, reference):
    mailing = read_csv("sauce.csv")
    sauce_lines = LINES.filter(category="PASTA SAUCE")
    assert mailing.height and set(mailing["id"]) <= set(sauce_lines["item_id"])
    assert set(mailing["user_id"]).isdisjoint(sauce_lines["user_id"])


@after_example("shop.md", "campaign effects")
def assert_placebo_revenue(result, reference):
    mailed_ids = set(read_csv("placebo.csv")["user_id"])
    start = datetime(2017, 12, 4)
    lines = LINES.filter(
        pl.col("user_id").is_in(mailed_ids), pl.col("time").is_between(start, start + timedelta(7))
    )
    revenue = result.rows.filter(metric="revenue").row(0, named=True)
    assert_close(revenue["per_user"], (lines["price"] * lines["quantity"]).sum() / len(mailed_ids))
    assert revenue["low"] < 0 < revenue["high"]


@after_example("shop.md", "hiersql run weekly.toml")
def assert_weekly_mailing_keeps_holdout(result, reference):
    list_lengths = Counter(read_csv("mailing.csv")["user_id"])
    assert list_lengths == dict.fromkeys(read_csv("placebo.csv")["user_id"], 10)
    assert set(read_csv("effects.csv")["campaign"]) == {"placebo"}
    assert 'id="campaign_effect"' in Path("shop.html").read_text()
