"""The roles basket, quantity and price: their names and values, appends, guests and returns."""

import math
from collections import defaultdict
from datetime import datetime, timedelta

import numpy as np
import polars as pl
import pytest
from data.format_1.fixture import extract_file

import hiersql
from hiersql import HiersqlError
from hiersql.ingest import fingerprints

HEADER = "order_id,user,item,date,quantity"
RETURNS = (
    "user,item,time,quantity",
    "a,kettle,2024-01-01,1",
    "a,kettle,2024-01-02,-1",
    "a,mug,2024-01-03,0",
    "a,pan,2024-01-03,2",
    "a,pan,2024-01-04,-1",
)


@pytest.fixture
def write_csv(tmp_path):
    def write_lines(*lines):
        path = tmp_path / f"{len(list(tmp_path.glob('*.csv')))}.csv"
        path.write_text("\n".join(lines) + "\n", encoding="utf-8")
        return path

    return write_lines


def fetch_sorted_rows(warehouse, query):
    return warehouse.sql(f"{query} ORDER BY ALL").rows()


def fetch_purchases(warehouse, before=None):
    return warehouse.sql(
        """SELECT user_id, item_id, time, basket, quantity, revenue
        FROM _hiersql.net_purchases('_hiersql.interactions', NULL, $before)
        JOIN _hiersql.user_keys USING (user_key) JOIN _hiersql.item_keys USING (item_key) ORDER BY ALL""",
        before=before,
    ).rows()


def assert_fingerprint_matches_recomputed(warehouse):
    with warehouse.store.write() as db:
        stored = fingerprints.get_fingerprint(db, "interactions")
        fingerprints.recompute_fingerprints(db, "interactions")
        assert fingerprints.get_fingerprint(db, "interactions") == stored


@pytest.mark.parametrize(
    ("baskets", "expected"),
    [
        (["12.0", "13.0", "nan"], ["12", "13", None]),
        (["12.0", "13", "ORDER-1"], ["12.0", "13", "ORDER-1"]),
        ([" ORDER-1 ", "none", "Cafe\u0301-1"], ["ORDER-1", None, "Caf\u00e9-1"]),
    ],
)
def test_load_normalizes_basket_ids(warehouse, write_csv, baskets, expected):
    lines = [f"u{index},x,{basket}" for index, basket in enumerate(baskets)]
    warehouse.load(write_csv("user,item,order_id", *lines))
    assert warehouse.sql("SELECT basket FROM interactions ORDER BY user_id")["basket"].to_list() == expected


@pytest.mark.costly
def test_load_order_column_variants_store_basket_quantity_and_unit_price(warehouse, write_csv):
    files = [
        ("InvoiceNo,StockCode,Quantity,UnitPrice,CustomerID", "536365,x,6,2.55,a"),
        ("household_id,basket_id,product_id,quantity,sales_value", "b,31,x,4,10"),
        ("user,item,order_id,order_number,qty,price,line_total", 'c,x,7,1,2,£5.00,"$1,200.50"'),
        ("user,item,price,total_price", 'd,x,"9,99 €",50'),
        ("Name,Email,Lineitem quantity,Lineitem price,Lineitem sku,Total", "#1,e,2,3,x,99"),
        ("user_id,item_id,plays", "f,x,13883"),
        ("user,item,order_id,revenue", "g,x,NULL,-4"),
    ]
    warehouse.load([write_csv(*lines) for lines in files])
    assert fetch_sorted_rows(warehouse, "SELECT user_id, basket, quantity, price FROM interactions") == [
        ("a", "536365", 6, 2.55),
        ("b", "31", 4, 2.5),
        ("c", "7", 2, 600.25),
        ("d", None, None, 9.99),
        ("e", "#1", 2, 3),
        ("f", None, 13883, None),
        ("g", None, -1, 4),
    ]
    assert [row[-1] for row in fetch_purchases(warehouse)] == [15.3, 10, 1200.5, 9.99, 6, None]


@pytest.mark.costly
@pytest.mark.parametrize(
    ("name", "columns", "expected_price"),
    [
        ("sales_value", {"price": "sales_value"}, 2.5),
        ("paid", {"revenue": "paid"}, 2.5),
        ("paid", {"price": "paid"}, 10),
    ],
)
def test_load_explicit_money_column_gives_unit_price(warehouse, write_csv, name, columns, expected_price):
    warehouse.load(write_csv(f"user,item,quantity,{name}", "a,x,4,10"), columns=columns)
    assert warehouse.sql("SELECT price FROM interactions").item() == expected_price


@pytest.mark.costly
@pytest.mark.parametrize(
    ("value", "reason"), [("ask", "unreadable price 'ask'"), ("1e15", "above the limit")]
)
def test_load_bad_price_raises_with_remedy(warehouse, write_csv, value, reason):
    with pytest.raises(HiersqlError, match=f"(?s){reason}.*'price': ''"):
        warehouse.load(write_csv("user,item,price", "a,x,1", f"a,y,{value}"))


@pytest.mark.costly
def test_load_order_columns_exist_only_while_log_has_them(warehouse, write_csv):
    plain_columns = ["user_id", "item_id", "portion", "time", "event"]
    warehouse.load(write_csv("user,item,date", "a,milk,2024-01-01", "a,tea,2024-01-01"))
    assert warehouse.sql("FROM interactions").columns == plain_columns
    assert [row[3:] for row in fetch_purchases(warehouse)] == [(None, 1, None)] * 2
    # The export has gained columns: only its second order of milk is new.
    summary = warehouse.load(
        write_csv(HEADER, "1,a,milk,2024-01-01,1", "2,a,milk,2024-01-01,3", "1,a,tea,2024-01-01,1"),
        append=True,
    )
    assert summary.select("loaded", "duplicate").row(0) == (1, 2)
    assert warehouse.sql("FROM interactions").columns == [*plain_columns, "basket", "quantity", "price"]
    assert_fingerprint_matches_recomputed(warehouse)
    warehouse.load(write_csv("user,item", "b,milk"), replace=True)
    assert warehouse.sql("FROM interactions").columns == plain_columns


@pytest.mark.costly
@pytest.mark.parametrize("is_append", [True, False])
@pytest.mark.parametrize("date", ["2024-01-01", ""])
def test_load_two_orders_of_one_day_gives_two_rows(warehouse, write_csv, is_append, date):
    shop, web = write_csv(HEADER, f"1001,a,milk,{date},1"), write_csv(HEADER, f"2002,a,milk,{date},1")
    for source in (shop, web) if is_append else ([shop, web],):
        warehouse.load(source, append=True)
    assert warehouse.load(write_csv(HEADER, f"2002,a,milk,{date},1"), append=True)["duplicate"].item() == 1
    assert fetch_sorted_rows(warehouse, "SELECT basket FROM interactions") == [("1001",), ("2002",)]


def test_load_return_cancels_purchase_from_its_time_on(warehouse, write_csv):
    summary = warehouse.load(write_csv(*RETURNS))
    assert summary.select("rows", "loaded", "returns").row(0) == (5, 3, 2)
    assert fetch_sorted_rows(warehouse, "SELECT id FROM ratings('items')") == [("pan",)]
    assert fetch_sorted_rows(warehouse, "SELECT id FROM ratings('items', before := '2024-01-02')") == [
        ("kettle",)
    ]
    assert fetch_sorted_rows(warehouse, "SELECT id FROM test_set('items', '2023-01-01')") == [("pan",)]
    assert [row[4] for row in fetch_purchases(warehouse, "2024-01-04")] == [2]
    assert [row[4] for row in fetch_purchases(warehouse)] == [1]


@pytest.mark.costly
def test_recommend_after_appended_return_omits_returned_purchase(warehouse, write_csv):
    warehouse.load(write_csv(*RETURNS[:2], *RETURNS[3:]))
    warehouse.train("again", "repeat")
    warehouse.load(write_csv(RETURNS[0], RETURNS[2]), append=True)
    for rows in (warehouse.recommend("again", ["a"]), warehouse.sql("FROM recommend('again', 'a')")):
        assert rows.filter(source="repeat")["id"].to_list() == ["pan"]


@pytest.mark.costly
def test_load_first_orders_after_other_rows_refreshes_stored_state_and_macros(warehouse, write_csv):
    rows = [f"{user},{item},2024-01-01" for user, item in ("ax", "ay", "bx", "by", "bz", "cx")]
    warehouse.load(write_csv("user,item,date", *rows))
    warehouse.train("vectors", hiersql.ALS(deny="SELECT * FROM interactions WHERE item_id = 'z'"))
    warehouse.train("weighted", hiersql.ItemKNN(aggregation="log"))
    sources = [
        write_csv("user,item,date", "d,y,2024-01-02"),
        write_csv(HEADER, "1,a,y,2024-01-03,-1", "2,a,x,2024-01-03,7"),
    ]
    warehouse.load(sources, append=True)
    for name in ("vectors", "weighted"):
        expected, actual = warehouse.recommend(name, ["a"]), warehouse.sql(f"FROM recommend('{name}', 'a')")
        assert actual["id"][0] == expected["id"][0] == "y"
        assert actual["score"].to_list() == pytest.approx(expected["score"].to_list(), rel=1e-5)
    warehouse.load(sources, replace=True)
    assert warehouse.sql("SELECT sum(quantity) FROM interactions").item() == 6


def compute_net_purchases(rows, before):
    """Apply the returns among `rows` one unit at a time. The rows are sorted by time."""
    units = defaultdict(list)
    for user, item, time, basket, quantity, price in rows:
        stack = units[user, item]
        if time < before and quantity > 0:
            stack += [(user, item, time, basket, price)] * quantity
        elif time < before:
            del stack[max(0, len(stack) + quantity) :]
    lines = defaultdict(int)
    for stack in units.values():
        for unit in stack:
            lines[unit] += 1
    return sorted((*line[:-1], count, count * line[-1]) for line, count in lines.items())


@pytest.mark.costly
def test_net_purchases_in_shuffled_appends_match_unit_by_unit_reference(warehouse):
    rng = np.random.default_rng(0)
    start = datetime(2024, 1, 1)
    rows = [
        (
            f"u{rng.integers(3)}",
            f"i{rng.integers(3)}",
            start + timedelta(hours=hour),
            f"b{hour}",
            int(quantity),
            0.5,
        )
        for hour, quantity in enumerate(rng.integers(-3, 4, 200))
    ]
    frame = pl.DataFrame(rows, ["user", "item", "time", "order_id", "quantity", "price"], orient="row")
    shuffled = frame.sample(fraction=1, shuffle=True, seed=0)
    warehouse.load([shuffled[:120], shuffled[80:]])
    assert warehouse.sql("SELECT count(*) FROM interactions").item() == len(rows)
    for hours in (50, 130, 200):
        before = start + timedelta(hours=hours)
        assert fetch_purchases(warehouse, before) == compute_net_purchases(rows, before)
    assert_fingerprint_matches_recomputed(warehouse)


@pytest.mark.costly
def test_load_return_with_order_id_cancels_that_order(warehouse, write_csv):
    warehouse.load(write_csv(HEADER, "1,a,x,2024-01-01,1", "2,a,x,2024-02-01,1", "1,a,x,2024-03-01,-1"))
    assert [row[3] for row in fetch_purchases(warehouse)] == ["2"]


@pytest.mark.costly
def test_load_browsing_events_are_no_purchases_and_keep_their_ratings(warehouse, write_csv):
    warehouse.load(
        write_csv(
            "user,item,date,event,quantity,price",
            "a,x,2024-01-01,view_item,0,5",
            "a,y,2024-01-01,purchase,1,7",
            "a,y,2024-01-02,remove_from_cart,-1,7",
            "a,z,2024-01-01,purchase,1,9",
            "a,z,2024-01-02,add_to_cart,1,9",
            "a,z,2024-01-03,refund,-1,9",
        )
    )
    assert [(row[1], row[-1]) for row in fetch_purchases(warehouse)] == [("y", 7)]
    assert fetch_sorted_rows(warehouse, "SELECT id FROM ratings('items')") == [("x",), ("y",), ("z",)]


@pytest.mark.costly
def test_load_guest_baskets_are_stored_once_and_are_no_interactions(warehouse, write_csv):
    guests = ("7,,x,2024-01-02,1", "7,NULL,y,2024-01-02,1", ",,x,2024-01-02,1")
    with pytest.raises(HiersqlError, match="empty or a placeholder in every row"):
        warehouse.load(write_csv(HEADER, *guests))
    summary = warehouse.load(write_csv(HEADER, "1,a,x,2024-01-01,1", *guests))
    assert summary.select("loaded", "anonymous").row(0) == (1, 3)
    warehouse.load(write_csv(HEADER, *guests, "7,,y,2024-01-03,-1", "8,,x,2024-01-03,-1"), append=True)
    assert fetch_sorted_rows(warehouse, "SELECT user_id FROM interactions") == [("a",)]
    assert fetch_sorted_rows(
        warehouse,
        "SELECT basket, item_id, portion FROM _hiersql.guest_interactions JOIN _hiersql.item_keys USING (item_key) "
        "WHERE quantity > 0",
    ) == [("7", "x", 1), ("7", "y", 0)]
    assert_fingerprint_matches_recomputed(warehouse)


@pytest.mark.costly
def test_erase_compact_and_upgrade_keep_order_columns_and_returns(warehouse, write_csv):
    warehouse.load(write_csv(*RETURNS, "b,pan,2024-01-01,1"))
    warehouse.erase("b")
    warehouse.compact()
    # The next command reinstalls the views and macros, as after an upgrade.
    warehouse.sql("UPDATE _hiersql.format SET definitions = ''", write=True)
    assert [(row[1], row[4]) for row in fetch_purchases(warehouse, "2024-01-02")] == [("kettle", 1)]
    assert warehouse.sql("SELECT sum(quantity) FROM interactions").item() == 1


@pytest.mark.costly
def test_load_orders_into_format_1_warehouse_keeps_its_rows(tmp_path):
    warehouse = hiersql.connect(extract_file("warehouse.duckdb", tmp_path))
    export = warehouse.sql(
        "SELECT *, 'o' || row_number() OVER () AS order_id, 2 AS quantity FROM interactions"
    )
    assert warehouse.load(export, append=True)["duplicate"].item() == export.height


@pytest.mark.costly
@pytest.mark.parametrize("header", ["order_date,order_time", "OrderDate,time", "date,purchase_time"])
def test_load_date_beside_time_of_day_joins_them(warehouse, write_csv, header):
    warehouse.load(write_csv(f"user,item,{header}", "a,x,2024-01-31,14:30:00", "a,y,2024-01-31,"))
    warehouse.load(write_csv(f"user,item,{header}", "a,z,2024-02-01,09:05"), append=True)
    assert warehouse.sql("SELECT time FROM interactions ORDER BY item_id")["time"].to_list() == [
        datetime(2024, 1, 31, 14, 30),
        datetime(2024, 1, 31),
        datetime(2024, 2, 1, 9, 5),
    ]


@pytest.fixture(scope="module")
def weighted_warehouse(tmp_path_factory):
    warehouse = hiersql.connect(tmp_path_factory.mktemp("weighted") / "w.duckdb")
    rows = [
        ("a", "1", 13883, 2.0),
        ("a", "2", 3, 10.0),
        ("a", "2", -2, 10.0),
        ("a", "3", None, None),
        ("b", "1", 80, 0.0),
        ("b", "3", 1, 4.0),
        ("b", "4", 5, 1.0),
    ]
    warehouse.load(
        pl.DataFrame(rows, ["user", "item", "plays", "price"], orient="row"),
        pl.DataFrame({"item": list("1234"), "artist": list("xxxy")}),
    )
    warehouse.hierarchy("artists", path="artist")
    return warehouse


@pytest.mark.parametrize(
    ("target", "aggregation", "expected"),
    [
        ("items", "sum", [1, 1, 1]),
        ("items", "log", [math.log2(13884), 1, 1]),
        ("items", "spend", [math.log2(27767), math.log2(11), 1]),
        ("artists", "log", [math.log2(1 + 13883 + 1 + 1)]),
        ("artists", "spend", [math.log2(1 + 27766 + 10 + 1)]),
    ],
)
def test_ratings_weigh_net_quantity_or_spend(weighted_warehouse, target, aggregation, expected):
    ratings = weighted_warehouse.sql(
        f"FROM ratings('{target}', aggregation := '{aggregation}') WHERE user_id = 'a' ORDER BY id"
    )
    assert ratings["rating"].to_list() == pytest.approx(expected)


@pytest.mark.costly
@pytest.mark.parametrize("aggregation", ["log", "spend"])
def test_recommend_with_weighted_ratings_is_equal_in_sql_and_python(weighted_warehouse, aggregation):
    weighted_warehouse.train("weighted", hiersql.ItemKNN(aggregation=aggregation, recommend_seen=True))
    expected = weighted_warehouse.recommend("weighted", ["a"])
    actual = weighted_warehouse.sql("FROM recommend('weighted', 'a')")
    assert expected["score"].max() > 5
    assert actual["id"].to_list() == expected["id"].to_list()
    assert actual["score"].to_list() == pytest.approx(expected["score"].to_list())
    assert weighted_warehouse.sql("FROM recommend_for('weighted', ['3'])")["source"][0] == "item_knn"


@pytest.mark.costly
def test_spend_without_prices_raises(warehouse, write_csv):
    warehouse.load(write_csv(*RETURNS))
    with pytest.raises(HiersqlError, match="spend needs prices"):
        warehouse.train("weighted", hiersql.ItemKNN(aggregation="spend"))
    with pytest.raises(HiersqlError, match="spend needs interactions with the role price"):
        warehouse.sql("FROM ratings('items', aggregation := 'spend')")
