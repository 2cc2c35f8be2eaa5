"""JSON documents that wrap their records in an object."""

import json

import pytest

from hiersql import HiersqlError
from hiersql.ingest import read_table

RECORDS = [
    {"id": 12345678901234567890123, "title": "Mug", "variants": [{"id": 7}]},
    {"id": "007", "title": "Cup", "variants": []},
]
EXPECTED = [("12345678901234567890123", "Mug"), ("007", "Cup")]


def read_items(tmp_path, text):
    (tmp_path / "items.json").write_text(text)
    return read_table(tmp_path / "items.json", ("item",), ("label",)).rows()


@pytest.mark.parametrize(
    "text",
    [
        json.dumps({"id": "export-1", "products": RECORDS}),
        json.dumps({"total": 2, "links": [{"next": None}], "data": {"a/b": RECORDS}}, indent=2),
        "\n".join(json.dumps({"page": page, "products": [record]}) for page, record in enumerate(RECORDS)),
        "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    ],
    ids=["wrapped", "nested_and_indented", "one_page_per_line", "indented_records"],
)
def test_read_table_finds_the_records(tmp_path, text):
    assert read_items(tmp_path, text) == EXPECTED


def test_single_record_with_an_array_is_not_unwrapped(tmp_path):
    assert read_items(tmp_path, json.dumps(RECORDS[0])) == EXPECTED[:1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (json.dumps({"products": RECORDS, "brands": RECORDS}), "several arrays of records: products, brands"),
        ('{"ref": 1, "genres": [{"id": 7}]}\n' * 2, "ref"),
        (json.dumps({"products": RECORDS}, indent=2)[:-30], "is not valid JSON"),
        (json.dumps({"products": RECORDS}) + '\n{"error": "timeout"}', "1 row cannot be read"),
    ],
    ids=["ambiguous", "records_without_known_id", "truncated", "page_without_records"],
)
def test_unreadable_document_raises(tmp_path, text, message):
    with pytest.raises(HiersqlError, match=message):
        read_items(tmp_path, text)
