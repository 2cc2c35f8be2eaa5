"""Every supported format of a table yields the same rows, and an invalid file raises with its location."""

import gzip
import io
import json
import os
import subprocess
import sys
import zipfile
from datetime import UTC, datetime, timedelta, timezone

import duckdb
import pandas as pd
import polars as pl
import pytest
import xlsxwriter

from hiersql import HiersqlError
from hiersql.ingest import ReadOptions, read_ids, read_table

HEADER = ["user_id", "item_id", "portion", "time", "title"]
EXPECTED_ROWS = [
    ("007", "12", 0.5, datetime(2024, 3, 15, 10, 30), "Amélie, the film"),
    ("NA", "12345678901234567890", 0.75, datetime(2024, 3, 1, 8), "Köln's C# story"),
    ("o'neil", "#1", 1.0, datetime(2024, 4, 2, 23, 15, 10), "Plain"),
    ("7", "12", 0.25, datetime(2024, 12, 25, 0, 0, 5), "Up"),
]


def format_csv(delimiter=",", portion=str, time=str, header=HEADER, end="\n"):
    def quote_field(field):
        return f'"{field}"' if delimiter in field else field

    rows = [
        (user, item, portion(share), time(timestamp), title)
        for user, item, share, timestamp, title in EXPECTED_ROWS
    ]
    return "".join(delimiter.join(map(quote_field, row)) + end for row in [header, *rows] if row)


def read_rows(source, columns=None, **options):
    optional = ("portion", "time", "label")
    return read_table(source, optional=optional, columns=columns, options=ReadOptions(**options)).rows()


@pytest.fixture
def write_file(tmp_path):
    def write_content(content, name="log.csv"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return write_content


def to_epoch_seconds(time):
    return int(time.replace(tzinfo=UTC).timestamp())


def format_csv_with_time_pattern(pattern):
    return format_csv(time=lambda time: time.strftime(pattern))


def to_utc_offset(time, hours):
    return time.replace(tzinfo=UTC).astimezone(timezone(timedelta(hours=hours)))


FORMAT_VARIANTS = {
    "comma": format_csv(),
    "semicolon": format_csv(";"),
    "tab": format_csv("\t"),
    "pipe": format_csv("|"),
    "colons": format_csv("::"),
    "byte-order mark": format_csv().encode("utf-8-sig"),
    "utf-16": format_csv("\t", end="\r\n").encode("utf-16"),
    "cp1252": format_csv(";", end="\r\n").encode("cp1252"),
    "cr": format_csv(end="\r"),
    "mixed line ends": format_csv().replace("\n", "\r\n", 2),
    "no last line end": format_csv().rstrip(),
    "title rows": "Views of March\n\nExported by user, today\n" + format_csv(),
    "padded title rows": "Views of March,,,,\n,,,,\n" + format_csv(),
    "excel's sep line": "sep=;\n" + format_csv(";"),
    "blank rows": format_csv().replace("Plain\n", "Plain\n\n,,,,\n   \n") + "\n\n",
    "padding": format_csv(" ; ", end=" \n"),
    "padding before quotes": format_csv().replace(',"', ', "'),
    "trailing delimiters": format_csv(end=",\n"),
    "header case and spacing": format_csv(header=[" User ID", "ITEM-ID ", "Portion", "Time Stamp", "TITLE"]),
    "repeated header": format_csv().replace("Plain\n", f"Plain\n{','.join(HEADER)}\n"),
    "decimal comma": format_csv(";", portion=lambda portion: str(portion).replace(".", ",")),
    "percent sign": format_csv(portion=lambda portion: f"{portion:.0%}"),
    "0 to 100": format_csv(portion=lambda portion: f"{portion * 100:g}"),
    "rewatch": format_csv(portion=lambda portion: str(1.08 if portion == 1 else portion)),
    "iso": format_csv_with_time_pattern("%Y-%m-%dT%H:%M:%S"),
    "iso z": format_csv_with_time_pattern("%Y-%m-%dT%H:%M:%S.000Z"),
    "offset": format_csv(time=lambda time: to_utc_offset(time, 5.5).isoformat()),
    "negative offset": format_csv(time=lambda time: to_utc_offset(time, -8).strftime("%Y-%m-%d %H:%M:%S %z")),
    "day first": format_csv_with_time_pattern("%d.%m.%Y %H:%M:%S"),
    "month first": format_csv_with_time_pattern("%m/%d/%y %I:%M:%S %p"),
    "month names": format_csv_with_time_pattern("%b %d, %Y %H:%M:%S"),
    "digits": format_csv_with_time_pattern("%Y%m%d%H%M%S"),
    "epoch seconds": format_csv(time=lambda time: str(to_epoch_seconds(time))),
    "epoch floats": format_csv(time=lambda time: f"{to_epoch_seconds(time)}.0"),
    "epoch milliseconds": format_csv(time=lambda time: str(to_epoch_seconds(time) * 1000)),
    "excel serials": format_csv(time=lambda time: f"{to_epoch_seconds(time) / 86400 + 25569:.6f}"),
    "json lines": "".join(
        json.dumps(dict(zip(HEADER, row, strict=True)), default=str) + "\n" for row in EXPECTED_ROWS
    ),
    "json array": json.dumps(
        [dict(zip(HEADER, row, strict=True)) for row in EXPECTED_ROWS], default=str, indent=1
    ),
}


@pytest.mark.parametrize("variant", FORMAT_VARIANTS)
def test_read_table_format_variant_matches_reference(write_file, variant):
    assert read_rows(write_file(FORMAT_VARIANTS[variant])) == EXPECTED_ROWS


def make_zip(*names):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.mkdir("export")
        for name in names:
            archive.writestr(name, format_csv())
    return buffer.getvalue()


def test_read_table_multi_file_or_truncated_zip_raises(write_file):
    with pytest.raises(HiersqlError, match="holds 2 files"):
        read_rows(write_file(make_zip("log.csv", "items.csv"), "both.zip"))
    with pytest.raises(HiersqlError, match=r"Cannot unpack .*cut\.zip"):
        read_rows(write_file(make_zip("log.csv")[:-30], "cut.zip"))


def test_read_table_container_formats_match_reference(write_file, tmp_path):
    frame = pl.DataFrame(EXPECTED_ROWS, HEADER, orient="row")
    frame.write_parquet(tmp_path / "log [1].parquet")
    frame[:2].write_csv(tmp_path / "day_9.csv")
    frame[2:].select(reversed(HEADER)).write_csv(tmp_path / "day_10.csv")
    with duckdb.connect(tmp_path / "other.duckdb") as connection:
        connection.execute("CREATE TABLE log AS FROM frame")
    for source in (
        frame,
        frame.with_columns(pl.col("time").dt.replace_time_zone("UTC").dt.convert_time_zone("Asia/Tokyo")),
        frame.to_pandas().set_index("user_id"),
        frame.to_arrow(),
        write_file(gzip.compress(format_csv().encode()), "log.csv.gz"),
        write_file(make_zip("export/log.csv", "__MACOSX/export/._log.csv"), "log.csv.zip"),
        tmp_path / "log [1].parquet",
        str(tmp_path / "day_*.csv"),
        [tmp_path / "day_9.csv", tmp_path / "day_10.csv"],
        f"SELECT * FROM '{tmp_path}/day_*.csv' WHERE portion > 0 AND year(time) = 2024;",
        f"SELECT * FROM read_duckdb('{tmp_path}/other.duckdb', table_name = 'log')",
        f"ATTACH '{tmp_path}/other.duckdb' AS other (READ_ONLY); FROM other.log",
    ):
        assert read_rows(source) == EXPECTED_ROWS


def test_read_table_workbook_matches_reference(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "log.xlsx", {"default_date_format": "dd/mm/yy"}) as workbook:
        workbook.add_worksheet("Notes").write(0, 0, "Made in March")
        sheet = workbook.add_worksheet("Views")
        sheet.write(1, 0, "Views")
        for index, row in enumerate([HEADER, *EXPECTED_ROWS]):
            sheet.write_row(index + 3, 0, [12 if field == "12" else field for field in row])
    assert read_rows(tmp_path / "log.xlsx") == EXPECTED_ROWS


def test_read_table_without_header_requires_positions(write_file):
    path = write_file(format_csv(header=None))
    assert read_rows(path, {"user": 1, "item": "2", "portion": 3, "time": 4, "label": 5}) == EXPECTED_ROWS
    with pytest.raises(HiersqlError, match=r"columns={'user': 1, 'item': 2}"):
        read_rows(path)


@pytest.mark.parametrize("delimiter", ["::", "\t"])
def test_read_table_movielens_layout_needs_no_options(write_file, delimiter):
    path = write_file(
        "1::0120735::9::1365029107\n2::7::4.5::978300760\n".replace("::", delimiter), "ratings.dat"
    )
    assert read_rows(path) == [
        ("1", "0120735", datetime(2013, 4, 3, 22, 45, 7)),
        ("2", "7", datetime(2000, 12, 31, 22, 12, 40)),
    ]


def test_read_table_detects_late_quotes(write_file):
    body = "user,item\n" + "".join(f"{row},{row % 97}\n" for row in range(150_000))
    rows = read_rows(write_file((body + '007,"a, b"\n3.5,"two\nlines"\nJosé,C#\n').encode()))
    assert len(rows) == 150_003
    assert rows[-3:] == [("007", "a, b"), ("3.5", "two\nlines"), ("José", "C#")]


def test_read_table_query_on_file_loses_no_rows(write_file):
    path = write_file("user,item,stars\n1,C#,5\n2,'a,4\n3,b',5\n4,c,1\n")
    assert read_rows(f"select * from '{path}' where stars > 3") == [("1", "C#"), ("2", "'a"), ("3", "b'")]


def test_read_table_joins_date_and_time_columns(write_file):
    assert read_rows(write_file("user,item,date,time\nu,i,2024-03-15,10:30\n")) == [
        ("u", "i", datetime(2024, 3, 15, 10, 30))
    ]


def test_read_table_float_ids_lose_decimal_suffix(write_file):
    assert read_rows(pd.DataFrame({"user": [1.0, None, 3.0], "item": [12, 13.0, "a"]})) == [
        ("1", "12"),
        ("3", "a"),
    ]
    assert read_rows(write_file("user,item\n1.0,1.0\n2.0,1.5\n")) == [("1", "1.0"), ("2", "1.5")]


def test_read_table_long_json_numbers_keep_digits(write_file):
    path = write_file(
        '{"user": 1, "item": 123456789012345678901}\n{"item": "a", "user": "007"}\n', "log.jsonl"
    )
    assert read_rows(path) == [("1", "123456789012345678901"), ("007", "a")]


INVALID_FILES = [
    ("user,item,time\na,b,01/02/2024\n", "'01/02/2024' can be read day first or month first.*date_order="),
    ("user,item,time\na,b,13/02/2024\na,b,02/13/2024\n", "has the day first.*date_order="),
    ("user,item,time\na,b,3\na,b,4\n", "no clear unit.*time_format"),
    ("user,item,time\n\na,b,2024-01-01\n\na,b,2024-02-30\n", "line 5: unreadable time '2024-02-30'"),
    ('Title\nuser,item,time\n"a\nb",b,2024-01-01\na,b,soon\n', "line 5: unreadable time 'soon'"),
    ('Title\n\nuser,item\n"a\nb",b\n\nc,d\ne,f,g\n', "line 8: too many fields"),
    ("user,item,portion\na,b,1\nc,d\ne,f,1\n", "line 3: too few fields"),
    ('user,item\na,b\nc,"d\ne,f\n', "line 3: a quote"),
    ("user,item,portion\na,b,1\nTotal,,1\n", "line 3: a totals line"),
    ("user,item,portion\na,b,1\nc,d,\n", "line 3: no portion"),
    ("user,item,portion\na,b,1\nc,d,-0.5\n", "line 3: negative portion"),
    ("user,item,portion\na,b,1\nc,d,inf\n", "line 3: unreadable portion"),
    ("user,item,portion\na,b,3\nc,d,5\n", "neither a share nor a percentage.*portion_scale"),
    ("user,item\na,1.23457E+19\nb,1\n", "line 2: the item '1.23457E\\+19' was rounded"),
    ("user,product_id,movie_id\na,b,c\n", "could be the item.*columns={'item':"),
    ("who,what,stars\na,b,1\n", "no column for the user.*columns={'user':"),
    ('{"user": 1, "item": 2}\n{"user": 1, "ite\n', "row 2: "),
    ("", "is empty"),
    (b"PK\x03\x04", "archive"),
    (b"PAR1 cut short", "Cannot read"),
]


@pytest.mark.parametrize(("content", "message"), INVALID_FILES)
def test_read_table_invalid_file_raises_with_location(write_file, content, message):
    with pytest.raises(HiersqlError, match=message) as error_info:
        read_rows(write_file(content))
    assert "log.csv" in str(error_info.value)


def test_read_table_rounded_float_ids_raise():
    with pytest.raises(HiersqlError, match=r"row 2: the item .* was rounded"):
        read_rows(pl.DataFrame({"user": ["a", "b"], "item": [1.0, 2.0**60]}))


def test_read_options_override_inference(write_file):
    path = write_file("user,item,time\na,b,01/02/03\n")
    assert read_rows(path, date_order="day-first")[0][2] == datetime(2003, 2, 1)
    assert read_rows(path, date_order="month-first")[0][2] == datetime(2003, 1, 2)
    assert read_rows(path, time_format="%y/%d/%m")[0][2] == datetime(2001, 3, 2)
    assert read_rows(path, {"time": ""}) == [("a", "b")]
    assert read_rows(write_file("user,item,time\na,b,3\n"), time_format="days")[0][2] == datetime(1970, 1, 4)
    assert read_rows(write_file("user,item,portion\na,b,3\n"), portion_scale=5) == [("a", "b", 0.6)]
    assert read_rows(write_file("user,item\nŁódź,b\n".encode("cp1250")), encoding="cp1250") == [("Łódź", "b")]
    assert read_rows(write_file("a~b\nc~d\n"), delimiter="~", header=False) == [("a", "b"), ("c", "d")]


def test_read_table_later_file_determines_date_order(write_file):
    files = [
        write_file("user,item,time\na,b,01/02/2024\n", "1.csv"),
        write_file("user,item,time\na,b,13/02/2024\n", "2.csv"),
    ]
    assert sorted(row[2] for row in read_rows(files)) == [datetime(2024, 2, 1), datetime(2024, 2, 13)]


def test_read_table_is_independent_of_system_time_zone(write_file):
    code = "import sys, hiersql.ingest; print(*hiersql.ingest.read_table(sys.argv[1])['time'], sep=';')"
    path = write_file("user,item,time\na,b,2024-03-31 02:30\na,b,1711852200\na,b,2024-03-31T04:30+02:00\n")
    output = subprocess.check_output(
        [sys.executable, "-c", code, path], env=os.environ | {"TZ": "Europe/Berlin"}
    )
    assert output.decode().strip().split(";") == ["2024-03-31 02:30:00"] * 3


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("user_id\n007\n7\n", ["007", "7"]),
        ("007\n\n7\n007\n", ["007", "7"]),
        ("alice\n1\n2\n", ["alice", "1", "2"]),
        ("alice\nuser\n", ["alice", "user"]),
        ("User ID\r\nAnn Lee\r\n", ["Ann Lee"]),
        ("u1", ["u1"]),
        ("age,user\n30,u1\n", ["u1"]),
        ("user_id\n", []),
    ],
)
def test_read_ids_without_header_keeps_first_id(write_file, content, expected):
    assert read_ids(write_file(content)) == expected


def test_read_ids_accepts_lists_and_frames():
    assert read_ids(["a", 7, 12.0, "a"]) == ["a", "7", "12"]
    assert read_ids(pl.Series([1, 2])) == read_ids(pl.DataFrame({"anything": [1, 2]})) == ["1", "2"]


def test_read_table_custom_roles_match_by_name(write_file):
    path = write_file("Note;Parent;Child;Child Kind\nx;01;2;item\n")
    edges = read_table(path, ("child", "parent"), ("child_kind", "level"), keep_others=True)
    assert edges.to_dicts() == [{"child": "2", "parent": "01", "child_kind": "item", "Note": "x"}]


def test_read_table_applies_utc_offset_and_meridiem(write_file):
    variants = [
        "02:30 PM",
        "16:30+02",
        "16:30:00.000+02",
        "16:30:00.0+0200",
        "11:00:00-03:30",
        "14:30:00 UTC",
        "14:30Z",
    ]
    path = write_file("user,item,time\n" + "".join(f"a,b,2024-03-31 {variant}\n" for variant in variants))
    assert [row[2] for row in read_rows(path)] == [datetime(2024, 3, 31, 14, 30)] * len(variants)
    with pytest.raises(HiersqlError, match="unreadable time"):
        read_rows(write_file("user,item,time\na,b,2024-03-31 2:30 IST\n"))


@pytest.mark.parametrize(
    ("delimiter", "raw_field", "expected"), [("\t", '"Weird" Al', '"Weird" Al'), (",", r'"a \"b\""', 'a "b"')]
)
def test_read_table_detects_late_quoting_style(write_file, delimiter, raw_field, expected):
    lines = ["user,item", *["a,b"] * 300, f"c,{raw_field}", "d,e"]
    assert read_rows(write_file("\n".join(lines).replace(",", delimiter)))[-2:] == [
        ("c", expected),
        ("d", "e"),
    ]
