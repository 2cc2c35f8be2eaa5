"""The JSON in `_hiersql.outside_logs.source`. These tests import pyspark, but start no cluster."""

import pytest

from hiersql.ingest import ReadOptions
from hiersql.ingest.roles import Roles
from hiersql.ingest.staged_source import InferredFormats, StagingRequest

pytestmark = pytest.mark.spark

# Written by release 0.1.0. No value is its field's default, since a renamed field would silently get that.
RELEASE_JSON = r"""{
    "location": "file:/data/plays",
    "nested": true,
    "schema": "{\"fields\":[],\"type\":\"struct\"}",
    "files": {"-42": ["file:/data/plays/a.parquet", 1234, 1700000000000000]},
    "request": {
        "roles": {
            "required": ["user", "item"],
            "optional": ["portion", "time"],
            "given": {"user": "who", "item": 2, "label": null},
            "lenient": true,
            "earlier": {"what,who": {"user": "who"}},
            "part": "interactions"
        },
        "options": {
            "encoding": "cp1252",
            "delimiter": ";",
            "header": true,
            "sheet": "Views",
            "date_order": "day-first",
            "time_format": "seconds",
            "portion_scale": 100.0,
            "skip_bad_rows": true
        },
        "keep_others": true,
        "event": "play",
        "anonymous": true,
        "item_duration": "runtime"
    },
    "conventions": {"portion_scale": 10.0, "date_order": "month-first"}
}"""


def test_parquet_source_from_release_json_keeps_all_values():
    # Imported here, so that collection does not need pyspark.
    from hiersql.backends.spark.parquet import File, ParquetSource

    roles = Roles(
        required=("user", "item"),
        optional=("portion", "time"),
        given={"user": "who", "item": 2, "label": None},
        lenient=True,
        earlier={"what,who": {"user": "who"}},
        part="interactions",
    )
    options = ReadOptions(
        encoding="cp1252",
        delimiter=";",
        header=True,
        sheet="Views",
        date_order="day-first",
        time_format="seconds",
        portion_scale=100.0,
        skip_bad_rows=True,
    )
    expected = ParquetSource(
        location="file:/data/plays",
        nested=True,
        schema='{"fields":[],"type":"struct"}',
        files={-42: File(path="file:/data/plays/a.parquet", size=1234, modified=1700000000000000)},
        request=StagingRequest(
            roles=roles,
            options=options,
            keep_others=True,
            event="play",
            anonymous=True,
            item_duration="runtime",
        ),
        conventions=InferredFormats(portion_scale=10.0, date_order="month-first"),
    )
    assert ParquetSource.from_json(RELEASE_JSON) == expected
    assert ParquetSource.from_json(expected.to_json()) == expected
