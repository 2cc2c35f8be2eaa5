"""Adjacency tables of categories, and variants under their product. All inputs are made up."""

import pandas as pd
import polars as pl
import pytest
from fixtures.hierarchies import get_compact_segments

from hiersql import HiersqlError

costly = pytest.mark.costly

# The ids of the items collide with those of the categories.
ITEMS = pl.DataFrame({"item_id": [1, 2, 3, 4], "category_id": [3, 4, 1, None]})
EXPECTED_SEGMENTS = {"1": "123", "2": "1", "3": "1", "4": "2"}
TREE = pl.DataFrame({"id": [1, 2, 3, 4, 5], "parent_id": [None, 1, 2, 1, None]})
NAMED_TREE = TREE.with_columns(name=pl.Series(["Home", "Kitchen", "Other", "Decor", "Other"]))


def get_segments(warehouse, columns):
    return warehouse.sql(f"SELECT {columns} FROM segments ORDER BY segment_id").rows()


@pytest.mark.parametrize(
    "header, root",
    [
        ("categoryid,parentid", ""),
        pytest.param("id,parent_id", "0", marks=costly),
        pytest.param("category_id,parent_category_id", "-1", marks=costly),
        pytest.param("term_id,parent", "NULL", marks=costly),
        pytest.param("id_category,id_parent", r"\N", marks=costly),
        pytest.param("CategoryID,CategoryParentID", "1", marks=costly),
    ],
)
def test_cli_adjacency_table_attaches_items_by_category_column(warehouse, tmp_path, cli, header, root):
    (tmp_path / "tree.csv").write_text(f"{header}\n1,{root}\n2,1\n3,2\n4,1\n")
    warehouse.load(items=ITEMS)
    cli("hierarchy", warehouse.path, "h", "--edges", tmp_path / "tree.csv", "--attribute", "category_id")
    assert get_compact_segments(warehouse) == EXPECTED_SEGMENTS
    assert get_segments(warehouse, "level, top") == [("1", True), ("2", False), ("3", False), ("2", False)]


@costly
@pytest.mark.parametrize("source_format", ["parquet", "json", "pandas", "pandas.csv"])
def test_adjacency_table_gives_same_segments_in_each_format(warehouse, tmp_path, source_format):
    edges = tmp_path / f"tree.{source_format}"
    if source_format == "pandas":
        edges = pd.DataFrame(NAMED_TREE.to_dict(as_series=False))
    elif source_format == "pandas.csv":
        NAMED_TREE.to_pandas().to_csv(edges, index=False)
    else:
        getattr(NAMED_TREE, f"write_{source_format}")(edges)
    warehouse.load(items=ITEMS.to_pandas())
    warehouse.hierarchy("h", edges=edges, attribute="category_id")
    assert get_compact_segments(warehouse) == EXPECTED_SEGMENTS
    assert get_segments(warehouse, "label") == [("Home",), ("Kitchen",), ("Other",), ("Decor",)]


@costly
def test_adjacency_table_resolves_parents_by_label(warehouse):
    tree = NAMED_TREE.with_columns(parent_id=pl.Series([None, "Home", "Kitchen", "Home", None]))
    warehouse.load(items=ITEMS)
    warehouse.hierarchy("h", edges=tree, attribute="category_id")
    assert get_compact_segments(warehouse) == EXPECTED_SEGMENTS


def test_adjacency_table_follows_loads_and_reports_unknown_categories(warehouse, caplog):
    warehouse.load(items=ITEMS)
    warehouse.hierarchy("h", edges=NAMED_TREE, attribute="category_id")
    categories = ["5", "[2, 4]", "[{'id': 4, 'name': 'x'}]", "Kitchen", "Other|99"]
    warehouse.load(items=pl.DataFrame({"item_id": list("15678"), "category_id": categories}), append=True)
    assert get_compact_segments(warehouse) == {"1": "23567", "2": "57", "4": "256", "5": "1"}
    assert (
        "of 1 item has values that name no single segment in the edges of 'h', such as '99', 'Other'"
        in caplog.text
    )


@costly
def test_adjacency_table_takes_categories_from_second_file(warehouse):
    warehouse.load(items=ITEMS.select("item_id"))
    links = pl.DataFrame({"product": [1, 1, 2], "cat": [3, 4, 4]})
    warehouse.hierarchy("h", edges=TREE, attribute="cat", source=links, columns={"item": "product"})
    assert get_compact_segments(warehouse) == {"1": "12", "2": "1", "3": "1", "4": "12"}


@costly
def test_adjacency_table_levels_labels_and_order_describe_own_row(warehouse):
    tree = TREE.with_columns(
        level=pl.Series(["dept", "aisle", "shelf", "aisle", "dept"]),
        caption=pl.Series(list("abcde")),
        position=pl.Series([1, 2, 1, 1, 2]),
    )
    warehouse.load(items=ITEMS)
    warehouse.hierarchy(
        "h", edges=tree, attribute="category_id", order="position", columns={"label": "caption"}
    )
    assert get_segments(warehouse, "level, label") == [
        ("dept", "a"),
        ("aisle", "b"),
        ("shelf", "c"),
        ("aisle", "d"),
    ]
    assert get_compact_segments(warehouse)["1"] == "213"


@costly
@pytest.mark.parametrize(
    "edges, arguments, expected",
    [
        ([("0", None), ("3", "0")], {"attribute": "category_id"}, {"0": "123", "3": "123"}),
        ([("1", "a"), ("a", None), ("2", None)], {}, {"a": "1"}),
        ([("1", "a"), ("a", "0")], {}, {"a": "1"}),
        ([("1", "a"), ("a", "a")], {}, {"a": "1"}),
        ([("1", "0"), ("2", "0")], {}, {"0": "12"}),
        ([("1", "a"), ("2", "b"), ("a", "0"), ("b", "7")], {}, {"a": "1", "b": "2", "0": "1", "7": "2"}),
    ],
)
def test_root_marker_is_distinguished_from_segment_0(warehouse, edges, arguments, expected):
    warehouse.load(items=ITEMS.head(3).with_columns(category_id=3))
    warehouse.hierarchy("h", edges=pl.DataFrame(edges, ["child", "parent"], orient="row"), **arguments)
    assert get_compact_segments(warehouse) == expected


@costly
@pytest.mark.parametrize(
    "item_ids, arguments, message",
    [
        (list("abcd"), {}, "attribute='category_id' to attach"),
        ([1, 2, 3, 4], {}, "category column as attribute='COLUMN'"),
        (list("abcd"), {"attribute": "brand"}, "name no single segment .* such as 'Acme'"),
    ],
)
def test_adjacency_table_without_matching_column_raises(warehouse, item_ids, arguments, message):
    warehouse.load(items=ITEMS.with_columns(item_id=pl.Series(item_ids), brand=pl.lit("Acme")))
    with pytest.raises(HiersqlError, match=message):
        warehouse.hierarchy("h", edges=TREE, **arguments)
    assert warehouse.sql("FROM hierarchies").is_empty()


@pytest.mark.parametrize(
    "parents",
    [
        [0, 1, 1, 0],
        pytest.param([None, 1.0, 1.0, None], marks=costly),
        pytest.param(["1", "1", "1", "NULL"], marks=costly),
        pytest.param([None, "id:1", "id:1", None], marks=costly),
        pytest.param([None, "tee", "tee", None], marks=costly),
    ],
)
def test_parent_column_puts_product_and_variants_in_one_title(warehouse, parents):
    items = pl.DataFrame(
        {
            "ID": [1, 2, 3, 4],
            "SKU": ["tee", "tee-s", "tee-m", "mug"],
            "Name": ["Tee", "Tee - S", "Tee - M", "Mug"],
            "Parent": parents,
        }
    )
    warehouse.load(items=items, interactions=pl.DataFrame({"user_id": "u", "item_id": [1, 2, 4]}))
    warehouse.hierarchy("h", path="Parent", mixed=True)
    assert get_segments(warehouse, "label, size") == [("Tee", 3)]
    assert sorted(warehouse.sql("SELECT kind FROM ratings('h')")["kind"]) == ["item", "segment"]


@costly
def test_format_1_edge_list_is_reordered_by_later_load(warehouse):
    warehouse.load(items=ITEMS)
    warehouse.hierarchy("h", edges=pl.DataFrame({"child": [1, 2], "parent": "a"}), order="category_id")
    with warehouse.store.write() as db:
        db.run_user_query("UPDATE _hiersql.hierarchies SET cell_format = NULL")
    warehouse.load(items=ITEMS.head(1).with_columns(category_id=9), append=True)
    assert get_compact_segments(warehouse) == {"a": "21"}


@costly
def test_handle_groups_variants(warehouse):
    warehouse.load(items=pl.DataFrame({"Handle": ["lamp", "lamp", "rug"], "Variant SKU": list("abc")}))
    warehouse.hierarchy("h", path="Handle")
    assert get_compact_segments(warehouse) == {"lamp": "ab", "rug": "c"}


@costly
def test_adjacency_table_float_parents_with_null_root_match_integer_ids(warehouse, tmp_path):
    (tmp_path / "tree.csv").write_text("id,parent_id\n1,NULL\n2,1.0\n3,2.0\n4,1.0\n")
    warehouse.load(items=ITEMS)
    warehouse.hierarchy("h", edges=tmp_path / "tree.csv", attribute="category_id")
    assert get_compact_segments(warehouse) == EXPECTED_SEGMENTS
