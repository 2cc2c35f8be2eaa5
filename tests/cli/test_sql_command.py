import json
from datetime import UTC, date, datetime
from decimal import Decimal

import polars as pl
import pytest


@pytest.mark.costly
def test_sql_command_special_types_are_printed_as_json(full_warehouse, cli):
    query = "SELECT INTERVAL 3 DAY AS gap, sum(2) AS total, 1.5 AS part, union_value(a := 7) AS one, '01'::BIT AS bits"
    stdout = cli("sql", full_warehouse.path, query, "--format", "json").out
    assert json.loads(stdout) == [{"gap": "3 days", "total": 2, "part": 1.5, "one": "7", "bits": "01"}]


TEXT_VALUES = {
    **{
        f"'{value}'::{type_name}": value
        for value in ("infinity", "-infinity")
        for type_name in ("DATE", "TIMESTAMP", "TIMESTAMPTZ", "TIMESTAMP_S", "TIMESTAMP_MS", "TIMESTAMP_NS")
    },
    "DATE '10000-01-01'": "10000-01-01",
    "TIMESTAMP '0001-01-01' - INTERVAL 1 DAY": "0001-12-31 (BC) 00:00:00",
    "TIME '24:00:00'": "24:00:00",
    "TIMETZ '12:00:00+02'": "12:00:00+02",
    f"'{-(2**127)}'::HUGEINT": str(-(2**127)),
    f"'{2**128 - 1}'::UHUGEINT": str(2**128 - 1),
    "[{day: DATE 'infinity'}]": "[{'day': infinity}]",
    "[DATE 'infinity']::DATE[1]": "[infinity]",
    "MAP {DATE 'infinity': 1}": "{infinity=1}",
    "(1, INTERVAL 1 DAY)": "(1, 1 day)",
    "'POINT(1 2)'::GEOMETRY": "POINT (1 2)",
    "get_type(1)": "INTEGER",
}


def test_sql_value_without_python_equivalent_becomes_text(full_warehouse):
    row = full_warehouse.sql(f"SELECT {', '.join(TEXT_VALUES)}").row(0)
    assert dict(zip(TEXT_VALUES, row, strict=True)) == TEXT_VALUES


def test_sql_representable_values_keep_their_types(full_warehouse):
    result = full_warehouse.sql(
        "SELECT DATE '0001-01-01' AS a, TIMESTAMPTZ '9999-12-31 23:59:59' AS a, sum(2), NULL::DATE, "
        "{'BIT': 1}, 'x'::BLOB, [DATE '2020-01-01']"
    )
    last_second = datetime(9999, 12, 31, 23, 59, 59, tzinfo=UTC)
    assert result.row(0) == (date.min, last_second, Decimal(2), None, {"BIT": 1}, b"x", [date(2020, 1, 1)])
    assert result.columns[:2] == ["a", "a_1"]
    assert full_warehouse.sql("SELECT DATE 'infinity' LIMIT 0").dtypes == [pl.Date]


def test_sql_infinite_value_in_late_row_converts_column_in_one_execution(warehouse):
    warehouse.load("SELECT 'a' AS user, 'x' AS item")
    warehouse.sql("CREATE TABLE days (day DATE)", write=True)
    insert = "INSERT INTO days SELECT if(range < 5000, DATE '2020-01-01', 'infinity') FROM range($count) RETURNING *"
    assert warehouse.sql(insert, write=True, count=5001)["day"].to_list() == ["2020-01-01"] * 5000 + [
        "infinity"
    ]
    assert warehouse.sql("FROM days").height == 5001


@pytest.mark.parametrize("output_format", ["table", "csv", "json", "parquet"])
def test_sql_command_extreme_value_of_every_type_is_written(full_warehouse, cli, tmp_path, output_format):
    output = tmp_path / f"rows.{output_format}"
    query = "SELECT *, TIMESTAMPTZ 'infinity' AS never FROM test_all_types()"
    cli(
        "sql",
        full_warehouse.path,
        query,
        "--output",
        output,
        *["--format", "table"] * (output_format == "table"),
    )
    text = str(pl.read_parquet(output).rows()) if output_format == "parquet" else output.read_text()
    assert all(value in text for value in ("infinity", "24:00:00", "5881580-07-10", str(2**127 - 1)))


def test_sql_command_without_write_is_read_only(full_warehouse, cli):
    assert "read-only" in cli("sql", full_warehouse.path, "CREATE TABLE t (x INT)", status=1).err
