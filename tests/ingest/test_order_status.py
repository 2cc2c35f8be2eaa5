"""The role status: cancelled orders in one export, across appends, and in the partitions of a Spark load."""

from datetime import datetime

import polars as pl
import pytest

from hiersql.db import Sql, open_in_memory_session
from hiersql.ingest.order_status import merge_partition_statuses

pytestmark = pytest.mark.costly

HEADER = "order_id,user,item,date,quantity,status"


@pytest.fixture
def write_csv(tmp_path):
    def write_lines(*lines):
        path = tmp_path / f"{len(list(tmp_path.glob('*.csv')))}.csv"
        path.write_text("\n".join(lines))
        return path

    return write_lines


def list_purchased_items(warehouse):
    query = "SELECT item_id FROM _hiersql.purchases JOIN _hiersql.item_keys USING (item_key) ORDER BY ALL"
    return warehouse.sql(query)["item_id"].to_list()


@pytest.mark.parametrize(
    ("name", "extra_columns", "columns", "is_status_read"),
    [
        ("order_status", {}, {}, True),
        ("status", {"price": 2}, {}, True),
        ("status", {}, {}, False),
        ("status", {"price": 2}, {"status": ""}, False),
    ],
)
def test_load_cancelled_rows_are_no_purchases(warehouse, name, extra_columns, columns, is_status_read):
    cancelled = ["Cancelled", "canceled", "wc-failed", "voided", "refunded"]
    purchased = ["paid", "partially_refunded", "cancel_requested", ""]
    statuses = cancelled + purchased
    items = [f"item_{status}" for status in statuses]
    warehouse.load(
        pl.DataFrame({"user": "a", "item": items, name: statuses, **extra_columns}), columns=columns
    )
    assert list_purchased_items(warehouse) == sorted(items[len(cancelled) :] if is_status_read else items)


def test_load_shopify_status_applies_to_all_lines(warehouse, write_csv, cli):
    path = write_csv(
        "Name,Email,Financial Status,Lineitem quantity,Lineitem sku",
        *("#1,a,refunded,1,w", "#1,a,,1,x", "#2,a,paid,1,y", "#2,a,,1,z"),
    )
    assert "no purchases: 2." in cli("load", warehouse.path, "--interactions", path).err
    assert list_purchased_items(warehouse) == ["y", "z"]


def test_append_updates_status_of_stored_rows(warehouse, write_csv):
    first_lines = ("1,a,x,2024-01-01,1,paid", "2,a,y,2024-01-02,1,failed", "3,,x,2024-01-02,1,paid")
    warehouse.load(write_csv(HEADER, *first_lines))
    fingerprint_query = "SELECT fingerprint FROM _hiersql.fingerprints WHERE part = 'interactions'"
    first_fingerprint = warehouse.sql(fingerprint_query).item()
    later_lines = ("1,a,x,2024-01-01,1,refunded", "2,a,y,2024-01-02,1,paid", "3,,x,2024-01-02,1,voided")
    summary = warehouse.load(write_csv(HEADER, *later_lines), append=True)
    assert summary.select("loaded", "duplicate").row(0) == (0, 2)
    assert warehouse.sql(fingerprint_query).item() != first_fingerprint
    assert warehouse.sql("SELECT portion FROM _hiersql.guest_interactions").item() == 0
    # Neither an older export nor one without a status restores the refunded row.
    warehouse.load(write_csv(HEADER, first_lines[0]), append=True)
    warehouse.load(write_csv("user,item,date", "a,x,2024-01-01", "a,y,2024-01-02"), append=True)
    assert list_purchased_items(warehouse) == ["y"]
    assert warehouse.sql("SELECT count(*) FROM interactions").item() == 2


def test_append_cancellation_makes_stored_recommendations_stale(warehouse, write_csv):
    lines = ("1,a,x,2024-01-01,1,paid", "2,b,y,2024-01-02,1,paid", "3,c,z,2024-01-03,1,paid")
    warehouse.load(write_csv(HEADER, *lines))
    warehouse.train("top", model="popular")
    warehouse.recommend("top")
    warehouse.load(write_csv(HEADER, "1,a,x,2024-01-01,1,cancelled"), append=True)
    query = "SELECT DISTINCT user_id FROM _hiersql.recommendations JOIN _hiersql.user_keys USING (user_key)"
    assert warehouse.sql(f"{query} WHERE is_stale").item() == "a"


def test_load_return_of_refunded_order_leaves_other_orders(warehouse, write_csv):
    lines = ("1,a,x,2024-01-01,1,paid", "2,a,x,2024-01-02,1,refunded", "2,a,x,2024-01-03,-1,refunded")
    warehouse.load(write_csv(HEADER, *lines))
    assert warehouse.sql("SELECT basket FROM _hiersql.purchases").item() == "1"


# The versions of one order line as "day status quantity", and the quantity that was bought in the end.
STATUS_HISTORIES = {
    "later_refund": (["1 paid 2", "3 refunded 2"], 0),
    "partial_refund": (["1 paid 3", "3 refunded 1"], 2),
    "progress": (["1 pending 2", "2 paid 2", "3 shipped 2"], 2),
    "progress_and_refund": (["1 pending 2", "2 paid 2", "3 returned 2"], 0),
    "retry": (["1 failed 1", "2 paid 1"], 1),
    "paid_again": (["1 paid 1", "2 refunded 1", "3 paid 1"], 1),
    "same_day_progress": (["3 paid 1", "3 shipped 1"], 1),
    "same_day_cancellation": (["3 paid 1", "3 cancelled 1"], 0),
    "same_day_retry": (["3 failed 1", "3 paid 1"], 1),
    "same_day_failure": (["3 pending 1", "3 failed 1"], 0),
}


def list_history_lines(version_indices):
    """Return those versions of each history, as lines of its own basket and item."""
    return [
        f"{name},a,{name},2024-01-0{day},{quantity},{status}"
        for name, (versions, _) in STATUS_HISTORIES.items()
        for day, status, quantity in (
            versions[index].split() for index in version_indices if index < len(versions)
        )
    ]


@pytest.mark.parametrize(
    "exports", [[(0, 1, 2)], [(2, 1, 0)], [(0,), (1,), (2,)], [(0,), (0, 1), (0, 1, 2), (0, 1, 2)]]
)
def test_load_status_history_gives_net_quantity(warehouse, write_csv, exports):
    for version_indices in exports:
        summary = warehouse.load(write_csv(HEADER, *list_history_lines(version_indices)), append=True)
        assert summary["rows"].item() == summary["loaded"].item() + summary["duplicate"].item()
    query = "SELECT basket, sum(quantity) FROM _hiersql.purchases GROUP BY basket"
    expected = {name: quantity for name, (_, quantity) in STATUS_HISTORIES.items() if quantity}
    assert dict(warehouse.sql(query).rows()) == expected


def test_later_refund_cancels_only_its_order_from_its_time_on(warehouse, write_csv):
    lines = ("1,a,x,2024-01-01,1,paid", "2,a,y,2024-01-01,1,paid", "3,a,y,2024-01-02,1,cancelled")
    warehouse.load(write_csv(HEADER, *lines, "1,a,x,2024-01-05,1,refunded"))
    assert warehouse.sql("SELECT id FROM ratings('items')")["id"].to_list() == ["y"]
    earlier_ratings = warehouse.sql("SELECT id FROM ratings('items', before := '2024-01-05') ORDER BY id")
    assert earlier_ratings["id"].to_list() == ["x", "y"]


def test_line_that_is_added_to_an_order_is_another_purchase(warehouse, write_csv):
    lines = ("1,a,x,2024-01-01 20:00,1,paid", "1,a,x,2024-01-01 21:00,1,paid")
    warehouse.load(write_csv(HEADER, lines[0]))
    warehouse.load(write_csv(HEADER, *lines), append=True)
    assert list_purchased_items(warehouse) == ["x", "x"]


@pytest.mark.parametrize(("columns", "expected"), [({}, ["y", "z"]), ({"status": ""}, ["w", "x", "y", "z"])])
def test_load_shopify_cancelled_at_cancels_paid_order(warehouse, write_csv, columns, expected):
    path = write_csv(
        "Name,Email,Financial Status,Created at,Lineitem quantity,Lineitem sku,Cancelled at",
        "#1,a,paid,2024-01-01,1,w,2024-01-02 10:00:00 +0100",
        *("#1,a,,2024-01-01,1,x,", "#2,a,paid,2024-01-01,1,y,", "#2,a,,2024-01-01,1,z,"),
    )
    warehouse.load(path, columns=columns)
    assert list_purchased_items(warehouse) == expected


def test_load_cancellation_flag_without_status(warehouse):
    warehouse.load(
        pl.DataFrame({"user": "a", "item": ["x", "y", "z"], "price": 1, "is_canceled": [True, False, None]})
    )
    assert list_purchased_items(warehouse) == ["y", "z"]


def test_load_refund_event_without_amounts_cancels_purchase(warehouse, write_csv):
    lines = ("1,a,x,2024-01-01,purchase", "1,a,y,2024-01-01,purchase", "1,a,x,2024-01-02,refund")
    warehouse.load(write_csv("order_id,user,item,date,event", *lines))
    assert list_purchased_items(warehouse) == ["y"]


def test_given_test_set_has_no_cancelled_or_returned_titles(warehouse, write_csv):
    warehouse.load(
        write_csv(HEADER, "1,a,v,2024-01-01,1,paid", *(f"2,b,{item},2024-01-01,1,paid" for item in "wxyz"))
    )
    lines = ("3,a,w,2024-02-01,1,cancelled", "4,a,x,2024-02-01,1,paid", "5,a,x,2024-02-02,-1,paid")
    test_path = write_csv(HEADER, *lines, "6,a,y,2024-02-01,1,paid")
    metrics = warehouse.evaluate("popular", test=test_path, top_n=4).filter(subset="all", metric="precision")
    assert metrics["value"].item() == 0.25


def test_spark_partition_merges_versions_of_all_files():
    lines = pl.DataFrame(
        [
            (
                basket,
                "a",
                item,
                datetime(2024, 1, 1),
                status,
                0.0 if status in ("cancelled", "failed") else None,
                file_id,
            )
            for basket, item, statuses in [
                ("1", "cancelled", ("paid", "cancelled")),
                ("2", "shipped", ("shipped", "paid")),
                ("3", "retried", ("failed", "paid")),
                (None, "cancelled_without_basket", ("paid", "cancelled")),
            ]
            for file_id, status in enumerate(statuses)
        ],
        ["basket", "user", "item", "time", "status", "portion", "file_id"],
        orient="row",
    ).with_columns(source_index=0)
    with open_in_memory_session() as db:
        db.execute("spark_ingest/create_staged")
        db.execute("spark_ingest/add_order_columns")
        db.execute("spark_ingest/insert_staged", batch_rows=lines)
        merge_partition_statuses(db)
        db.execute("spark_ingest/mark_overlap", order_columns=Sql(", basket"), has_basket=Sql("true"))
        purchases = db.run_user_query(
            "SELECT item FROM staged WHERE row_status IS NULL AND portion IS NULL ORDER BY 1"
        )
    assert purchases["item"].to_list() == ["retried", "shipped"]
