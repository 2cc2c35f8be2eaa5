"""`-` as a source."""

import gzip
import io
import tempfile
from datetime import datetime

import polars as pl
import pytest

import hiersql
from hiersql.ingest import read_ids, read_table

CSV = b"user,item\n007,a\n7,b\n"


@pytest.fixture
def set_input(monkeypatch):
    return lambda content: monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(content)))


def to_parquet(csv):
    buffer = io.BytesIO()
    pl.read_csv(csv, infer_schema=False).write_parquet(buffer)
    return buffer.getvalue()


@pytest.mark.parametrize("encode", [bytes, gzip.compress, to_parquet])
def test_read_ids_from_standard_input_leaves_no_file(encode, set_input, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    set_input(encode(CSV))
    assert read_ids("-") == ["007", "7"]
    assert list(tmp_path.iterdir()) == []


def test_ambiguous_dates_in_standard_input_are_resolved_by_later_file(set_input, tmp_path):
    set_input(b"user,item,time\n1,a,01/02/2024\n")
    (tmp_path / "later.csv").write_text("user,item,time\n2,a,31/01/2024\n")
    times = read_table(["-", tmp_path / "later.csv"])["time"]
    assert sorted(times) == [datetime(2024, 1, 31), datetime(2024, 2, 1)]


def test_cli_load_takes_standard_input_once(set_input, warehouse, cli):
    set_input(CSV)
    assert (
        "one source at most"
        in cli("load", warehouse.path, "--users", "-", "--interactions", "-", status=1).err
    )
    set_input(CSV)
    cli("load", warehouse.path, "--interactions", "click=-")
    assert warehouse.sql("SELECT source, loaded FROM loads").rows() == [("standard input", 2)]


def test_empty_standard_input_raises(set_input):
    set_input(b"")
    with pytest.raises(hiersql.InvalidArgumentError, match="empty"):
        read_ids("-")
