"""Frames, workbooks and Parquet files: an id is exact or makes a bad row, and nested columns stay intact."""

import json
from datetime import datetime, timedelta
from decimal import Decimal
from uuid import UUID

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xlsxwriter
from fixtures.items_files import list_rejected_rows, select_items

from hiersql import HiersqlError
from hiersql.ingest import read_ids, read_table

costly = pytest.mark.costly
UUID_TEXT = "12345678-1234-5678-1234-567812345678"


class ProductCode:
    def __str__(self):
        return "P-1"


def make_object_frame(library, ids):
    if library == "pandas":
        return pd.DataFrame({"user": "a", "item": pd.Series(ids, dtype=object)})
    return pl.DataFrame({"user": ["a"] * len(ids), "item": pl.Series(ids, dtype=pl.Object)})


@pytest.mark.parametrize("library", ["polars", pytest.param("pandas", marks=costly)])
@pytest.mark.parametrize(
    ("ids", "expected"),
    [
        ([UUID(UUID_TEXT)], [UUID_TEXT]),
        pytest.param([ProductCode()], ["P-1"], marks=costly),
        pytest.param([2**70, 2**70 + 1], ["1180591620717411303424", "1180591620717411303425"], marks=costly),
        pytest.param([Decimal(2**60 + 1)], ["1152921504606846977"], marks=costly),
        (
            [2**53 + 1, 12.0, np.float32(13), "007", b"x", UUID(UUID_TEXT)],
            ["9007199254740993", "12", "13", "007", "x", UUID_TEXT],
        ),
    ],
)
def test_read_table_object_ids_are_exact(library, ids, expected):
    assert read_table(make_object_frame(library, ids))["item"].to_list() == expected


@costly
@pytest.mark.parametrize("library", ["polars", "pandas"])
@pytest.mark.parametrize("bad_id", [2.0**53, -(2.0**60), np.float32(2**24), object(), float("nan")])
def test_read_table_inexact_object_id_is_bad_row(library, bad_id):
    with pytest.raises(HiersqlError, match=r"1 row cannot be read \(row 2: (no item|.* was rounded)"):
        read_table(make_object_frame(library, ["a", bad_id]))


def test_read_ids_rounded_float_raises():
    with pytest.raises(HiersqlError, match="was rounded"):
        read_ids([1, 2.0**53])


@costly
def test_load_float16_columns(warehouse):
    halves = pa.array(np.array([0.5, 4096], np.float16))
    vectors = pa.FixedSizeListArray.from_arrays(halves, 1)
    warehouse.load(
        pd.DataFrame({"user": "a", "item": [1, 2], "noise": np.float16(1)}),
        pa.table({"item": [1, 2], "size": halves, "vector": vectors}),
    )
    assert select_items(warehouse, "size, vector") == [(0.5, [0.5]), (4096, [4096])]
    with pytest.raises(HiersqlError, match=r"1 row .*row 2: the item '4096' was rounded"):
        read_table(pl.DataFrame({"user": "a", "item": pl.Series([7, 4097], dtype=pl.Float16)}))


def write_workbook(path, rows, number_format="General"):
    with xlsxwriter.Workbook(path, {"default_date_format": number_format}) as workbook:
        sheet = workbook.add_worksheet()
        for index, row in enumerate(rows):
            sheet.write_row(index, 0, row)
    return path


def test_load_workbook_long_numeric_ids_are_bad_rows(warehouse, tmp_path):
    ids = [1234567890123456789, 1234567890123456788, 1234567890123450, "1234567890123456789", 123456789012345]
    rows = [["Views"], ["user", "item", "time"], *(["a", item, 1_700_000_000_000_000] for item in ids)]
    summary = warehouse.load(write_workbook(tmp_path / "log.xlsx", rows), skip_bad_rows=True)
    assert select_items(warehouse, "item_id") == [("123456789012345",), ("1234567890123456789",)]
    assert [line for line, reason in list_rejected_rows(warehouse) if "rounded" in reason] == [3, 4, 5]
    assert summary.select("rows", "blank").row(0) == (6, 1)


@costly
@pytest.mark.parametrize("number_format", ["h:mm:ss", "[h]:mm:ss", "mm:ss"])
def test_load_workbook_time_cells_are_durations(warehouse, tmp_path, number_format):
    rows = [
        ["user", "item", "watched", "duration"],
        ["a", 1, timedelta(minutes=30), timedelta(hours=2)],
        ["a", 2, timedelta(hours=15), timedelta(hours=30)],
    ]
    warehouse.load(write_workbook(tmp_path / "log.xlsx", rows, number_format))
    assert warehouse.sql("SELECT portion FROM interactions ORDER BY item_id").rows() == [(0.25,), (0.5,)]


@costly
def test_read_table_workbook_joins_date_and_time_cells(tmp_path):
    rows = [["user", "item", "date", "time"], ["a", 1, datetime(2024, 3, 15), timedelta(hours=10.5)]]
    path = write_workbook(tmp_path / "log.xlsx", rows, "yyyy-mm-dd hh:mm")
    assert read_table(path)["time"].item() == datetime(2024, 3, 15, 10, 30)


NESTED_ROWS = [
    {
        "item": "1",
        "path": ["Home", "Mugs, Cups"],
        "paths": [["Home", "Mugs"], ["Ann's Gifts"]],
        "genres": [{"id": 1, "name": "Drama"}, {"id": 2, "name": "Comédie"}],
        "brand": {"name": "Acme", "tags": ["a"]},
    },
    {"item": "2", "path": [], "paths": None, "genres": [], "brand": None},
]
NESTED_COLUMNS = ["path", "paths", "genres", "brand"]


@pytest.mark.parametrize(
    "source_kind", ["parquet", *(pytest.param(kind, marks=costly) for kind in ("polars", "pandas", "json"))]
)
def test_load_nested_columns_keep_structure(warehouse, tmp_path, source_kind):
    rows = [*NESTED_ROWS, NESTED_ROWS[0]]
    sources = {"parquet": tmp_path / "items.parquet", "json": tmp_path / "items.json"}
    pq.write_table(pa.Table.from_pylist(rows), sources["parquet"])
    sources["json"].write_text(json.dumps(rows))
    sources |= {"polars": pl.DataFrame(rows), "pandas": pd.read_parquet(sources["parquet"])}
    expected = [[row[column] for column in NESTED_COLUMNS] for row in NESTED_ROWS]

    def select_values():
        stored = select_items(warehouse, ", ".join(f"{column}::JSON::VARCHAR" for column in NESTED_COLUMNS))
        return [[value and json.loads(value) for value in row] for row in stored]

    assert warehouse.load(items=sources[source_kind])["duplicate"].item() == 1
    assert select_values() == expected
    # Text in the same columns turns the stored values into JSON text.
    warehouse.load(items=pl.DataFrame({"item": ["3"], **dict.fromkeys(NESTED_COLUMNS, '"x"')}), append=True)
    assert select_values() == [*expected, ["x"] * 4]


@costly
def test_load_mixed_nested_objects_become_json(warehouse):
    values = [{"name": "Drama"}, ["a", ["b"]], np.array(["c", "d"]), {"f", "e"}, None]
    warehouse.load(items=pd.DataFrame({"item": range(5), "tags": values}))
    stored = [value and json.loads(value) for (value,) in select_items(warehouse, "tags")]
    assert stored == [{"name": "Drama"}, ["a", ["b"]], ["c", "d"], ["e", "f"], None]


@costly
def test_load_bad_row_with_nested_columns_is_recorded(warehouse):
    warehouse.load(items=pl.DataFrame([*NESTED_ROWS, NESTED_ROWS[0] | {"item": None}]), skip_bad_rows=True)
    assert list_rejected_rows(warehouse) == [(3, "no item")]


@pytest.mark.parametrize("user_column", ["user", pytest.param("customer_id", marks=costly)])
def test_read_table_parquet_columns_win_over_directories(tmp_path, user_column):
    directory = tmp_path / "user=alice" / "ITEM=9" / "event=page%20view"
    directory.mkdir(parents=True)
    pl.DataFrame({user_column: ["a", "b"], "item": [1, 2]}).write_parquet(directory / "0.parquet")
    assert read_table(tmp_path, optional=("event",)).rows() == [
        ("a", "1", "page view"),
        ("b", "2", "page view"),
    ]
