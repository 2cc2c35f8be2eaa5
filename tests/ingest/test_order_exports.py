"""The exports of shops and trackers: event kinds, formatted amounts, and baskets without times."""

import polars as pl
import pytest

from hiersql.db import Sql, open_in_memory_session

pytestmark = pytest.mark.costly


def make_events(kinds, **columns):
    """Return one row of the user a for each of `kinds`, with the item named after the kind."""
    rows = pl.DataFrame({"user": "a", "item": [str(kind) for kind in kinds], "event": kinds})
    return rows.with_columns(**{name: pl.lit(value) for name, value in columns.items()})


def list_purchased_items(warehouse):
    query = "SELECT item_id FROM _hiersql.purchases JOIN _hiersql.item_keys USING (item_key)"
    return set(warehouse.sql(query)["item_id"])


@pytest.mark.parametrize(
    ("kinds", "columns", "expected_kinds"),
    [
        (["view", "like"], {}, {"view", "like"}),
        (["view", "download"], {}, {"view", "download"}),
        (["view", "play", "like"], {}, {"play"}),
        (["view", "addtocart", "transaction"], {}, {"transaction"}),
        (["view", None], {}, {"None"}),
        (["view", "pos", "click_and_collect"], {"price": 2}, {"pos", "click_and_collect"}),
        (["select_item", "add_payment_info", "Checkout Started", "purchase"], {"price": 2}, {"purchase"}),
    ],
)
def test_purchases_exclude_browsing_only_beside_purchases(warehouse, kinds, columns, expected_kinds):
    warehouse.load(make_events(kinds, **columns))
    assert list_purchased_items(warehouse) == expected_kinds


def test_purchases_include_views_beside_star_ratings(warehouse):
    warehouse.load(make_events(["view"]))
    warehouse.load(pl.DataFrame({"user": "a", "item": ["good", "bad"], "rating": [5, 1]}), append=True)
    assert list_purchased_items(warehouse) == {"view", "good"}


def test_purchases_include_purchase_kind_that_is_not_seen(warehouse):
    warehouse.load(make_events(["scroll", "purchase"]), event_seen={"scroll": False, "purchase": False})
    assert list_purchased_items(warehouse) == {"purchase"}


@pytest.mark.parametrize(
    ("event", "columns", "expected_items"),
    [("Order Refunded", {"price": 5}, {"y"}), ("return", {"order_id": "1"}, {"x", "y"})],
)
def test_load_return_kind_cancels_purchase_only_with_amounts(warehouse, event, columns, expected_items):
    rows = make_events(["purchase", "purchase", event], **columns)
    warehouse.load(rows.with_columns(item=pl.Series(["x", "y", "x"])))
    assert list_purchased_items(warehouse) == expected_items


@pytest.mark.parametrize(
    "expected_totals",
    [
        {"$2.499": 2.499, "$3.49": 3.49},
        {"$0.125": 0.125},
        {"1.299": 1299, "12,50": 12.5, "7": 7},
        {"1.299": 1.299, "1,200": 1200},
        {"1.299 €": 1299, "9,99 €": 9.99, "1.299,50-": -1299.5},
        {"($1,200)": -1200, "($1,200.50)": -1200.5, "1,300-": -1300},
        {"CHF 1'200.50": 1200.5},
    ],
)
def test_load_formatted_amounts_keep_sign_and_magnitude(warehouse, expected_totals):
    texts = list(expected_totals)
    warehouse.load(pl.DataFrame({"user": "a", "item": texts, "quantity": 1, "price": texts}))
    assert dict(warehouse.sql("SELECT item_id, quantity * price FROM interactions").rows()) == expected_totals


def test_append_without_times_skips_stored_baskets(warehouse):
    def make_lines(*order_ids):
        return pl.DataFrame({"order_id": order_ids, "user_id": "a", "product_id": "x"})

    warehouse.load(make_lines("1", "2", None))
    summary = warehouse.load(make_lines("2", "2", "3", None), append=True)
    assert summary.select("loaded", "duplicate").row(0) == (3, 1)
    baskets = warehouse.sql("SELECT basket FROM interactions ORDER BY ALL")["basket"]
    assert baskets.to_list() == ["1", "2", "2", "3", None, None]


def test_load_invoice_description_is_label(warehouse):
    warehouse.load(pl.DataFrame({"StockCode": ["71053"], "Description": "LANTERN", "CustomerID": "a"}))
    assert warehouse.sql("SELECT label FROM items").item() == "LANTERN"


def test_spark_partition_marks_overlapping_baskets_without_times():
    lines = pl.DataFrame(
        {"user": "a", "item": "x", "basket": ["1", "1", None, None], "file_id": [0, 1, 0, 1]}
    )
    with open_in_memory_session() as db:
        db.execute("spark_ingest/create_staged")
        db.execute("spark_ingest/add_order_columns")
        db.execute("spark_ingest/insert_staged", batch_rows=lines.with_columns(source_index=0))
        db.execute(
            "spark_ingest/mark_overlap", order_columns=Sql(", basket"), has_basket=Sql("basket IS NOT NULL")
        )
        assert db.fetch_rows("spark_ingest/count_by_source")[0]["duplicate_count"] == 1
