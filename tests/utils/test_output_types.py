"""Every column type in every output format."""

import json

import polars as pl
import pytest

from hiersql.cli.output import Destination
from hiersql.db import open_in_memory_session
from hiersql.utils import table_output


def run_query(query, **values):
    with open_in_memory_session() as db:
        return db.run_user_query(query, **values)


@pytest.mark.parametrize("format", ["table", "csv", "json", "parquet"])
def test_destination_every_duckdb_type_writes_all_rows_and_columns(format, tmp_path):
    rows, path = run_query("FROM test_all_types()"), tmp_path / "rows"
    Destination(format, path).write_rows(rows)
    if format == "table":
        header, _, *lines = path.read_text("utf-8").removesuffix("\n").split("\n")
        names, row_count = header.split(), len(lines)
    elif format == "json":
        objects = json.loads(path.read_text("utf-8"))
        names, row_count = list(objects[0]), len(objects)
    else:
        written = pl.read_csv(path, infer_schema=False) if format == "csv" else pl.read_parquet(path)
        names, row_count = written.columns, written.height
    assert (names, row_count) == (rows.columns, 3)


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        (r"'a\xFF'::BLOB", r"a\xFF"),
        (r"[[NULL, '\x00'::BLOB], [], NULL, ['b'::BLOB]]", [[None, r"\x00"], [], None, ["b"]]),
        (r"[['\xFF'::BLOB], NULL, ['b'::BLOB]]::BLOB[1][]", [[r"\xFF"], None, ["b"]]),
        (r"[{'data': '\xFF'::BLOB}, NULL, {'data': NULL}]", [{"data": r"\xFF"}, None, {"data": None}]),
        (r"MAP {'\xFF'::BLOB: ['b'::BLOB]}", {r"\xFF": ["b"]}),
        ("MAP {DATE '2020-01-31': 1.5}", {"2020-01-31": 1.5}),
        ("MAP {[1, 2]: 3}", {"[1, 2]": 3}),
    ],
)
def test_text_formats_nested_value_matches_expected(expression, expected):
    rows = run_query(f"SELECT {expression} AS value")
    assert json.loads(table_output.to_json(rows)) == [{"value": expected}]
    field = pl.read_csv(table_output.to_csv(rows).encode()).item()
    assert (field if isinstance(expected, str) else json.loads(field)) == expected


def test_to_json_dates_outside_python_range_are_text():
    days = pl.Series([0, 3_663_382, 2**31 - 1, 1 - 2**31, None], dtype=pl.Int32).cast(pl.Date)
    texts = [row["day"] for row in json.loads(table_output.to_json(days.to_frame("day")))]
    assert texts == ["1970-01-01", "12000-01-01", "infinity", "-infinity", None]


def test_blob_output_every_byte_casts_back(tmp_path):
    rows = pl.DataFrame({"blob": [bytes(range(256))]})
    text = json.loads(table_output.to_json(rows))[0]["blob"]
    assert run_query("SELECT $text::VARCHAR::BLOB AS blob", text=text).equals(rows)
    table_output.write_table(rows, tmp_path / "rows.parquet")
    assert pl.read_parquet(tmp_path / "rows.parquet").equals(rows)
