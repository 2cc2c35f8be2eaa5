"""Columns of any polars type as Python values that text formats can represent."""

from __future__ import annotations

import json
import math
from datetime import date
from decimal import Decimal
from itertools import islice
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import polars as pl

# DuckDB's text form of a BLOB, which a cast to BLOB reads back.
_BYTE_ESCAPES = {
    byte: f"\\x{byte:02X}" for byte in range(256) if not 32 <= byte < 127 or chr(byte) in "\\'\""
}
_EPOCH = date(1970, 1, 1)
_UNITS_PER_DAY = {"D": 1, "ms": 86_400 * 10**3, "us": 86_400 * 10**6, "ns": 86_400 * 10**9}


def to_python_rows(frame: pl.DataFrame) -> list[tuple[Any, ...]]:
    return list(zip(*map(to_python_values, frame), strict=True))


def to_python_values(column: pl.Series) -> list[Any]:
    """Like `to_list`, with `stringify_unsupported` applied at every depth."""
    import polars as pl

    column = stringify_unsupported(column)
    if isinstance(column.dtype, pl.Map):
        return [
            None if entries is None else {_to_json_key(entry["key"]): entry["value"] for entry in entries}
            for entries in to_python_values(column.map.entries())
        ]
    if isinstance(column.dtype, pl.Struct):
        fields = {name: to_python_values(column.struct.field(name)) for name in column.struct.fields}
        return [
            None if is_null else {name: values[index] for name, values in fields.items()}
            for index, is_null in enumerate(column.is_null())
        ]
    if isinstance(column.dtype, pl.List | pl.Array):
        lists = column.arr.to_list() if isinstance(column.dtype, pl.Array) else column
        elements = iter(to_python_values(lists.explode(empty_as_null=False, keep_nulls=False)))
        return [None if length is None else list(islice(elements, length)) for length in lists.list.len()]
    return column.to_list()


def stringify_unsupported(column: pl.Series) -> pl.Series:
    """Convert a column of bytes, or one with a date outside the years 1 to 9999, to text."""
    import polars as pl

    if isinstance(column.dtype, pl.BaseExtension):
        column = column.ext.storage()
    if column.dtype == pl.Binary:
        texts = [None if blob is None else blob.decode("latin-1").translate(_BYTE_ESCAPES) for blob in column]
        return pl.Series(column.name, texts, pl.String)
    if isinstance(column.dtype, pl.Date | pl.Datetime):
        return _stringify_out_of_range(column)
    return column


def to_json_text(value: Any) -> str:
    return json.dumps(_normalize_numbers(value), default=str, ensure_ascii=False)


def _stringify_out_of_range(column: pl.Series) -> pl.Series:
    import polars as pl

    unit: Any = getattr(column.dtype, "time_unit", "D")
    offsets = column.to_physical()
    days = offsets // _UNITS_PER_DAY[unit]
    if days.is_between((date.min - _EPOCH).days, (date.max - _EPOCH).days).all():
        return column
    import numpy as np

    # DuckDB stores infinity as the largest offset.
    infinity = 2**31 - 1 if unit == "D" else 2**63 - 1
    special_texts = {None: None, infinity: "infinity", -infinity: "-infinity"}
    suffix = "Z" if getattr(column.dtype, "time_zone", None) else ""
    texts = [
        special_texts[offset] if offset in special_texts else f"{np.datetime64(offset, unit)}{suffix}"
        for offset in offsets
    ]
    return pl.Series(column.name, texts, pl.String)


def _to_json_key(key: Any) -> Any:
    if isinstance(key, str | int | float):
        return key
    return to_json_text(key) if isinstance(key, list | dict) else str(key)


def _normalize_numbers(value: Any) -> Any:
    """Convert numbers for JSON, which has no infinity, NaN or decimal type."""
    if isinstance(value, dict):
        return {key: _normalize_numbers(element) for key, element in value.items()}
    if isinstance(value, list):
        return [_normalize_numbers(element) for element in value]
    if isinstance(value, Decimal):
        return int(value) if value == int(value) else float(value)
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else str(value)
    return value
