"""The result of a user's query as a polars frame. A column that polars or Python cannot represent becomes text."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import duckdb

from hiersql.db.quoting import quote_identifier

if TYPE_CHECKING:
    import polars as pl
    import pyarrow as pa

_NESTED_TYPES = {"list", "array", "struct", "tuple", "map"}
# These have no polars type, or one that loses information.
_TEXT_TYPES = {
    "interval",
    "union",
    "bit",
    "bignum",
    "variant",
    "geometry",
    "type",
    "uhugeint",
    "time with time zone",
}
# These have values outside the range of their polars or Python type, such as 'infinity'.
_RANGE_CHECKED_PREFIXES = ("date", "time", "hugeint")
_TICKS_PER_DAY = {"s": 86_400, "ms": 86_400 * 10**3, "us": 86_400 * 10**6, "ns": 86_400 * 10**9}
# Python's years 1 to 9999, in days since 1970.
_MIN_DAY, _END_DAY = -719_162, 2_932_897
_INFINITY = 2**63 - 1
_END_DECIMAL = 10**38


def to_frame(connection: duckdb.DuckDBPyConnection, relation: duckdb.DuckDBPyRelation) -> pl.DataFrame:
    """Execute `relation`, exactly once."""
    import polars as pl

    needs_text = [any(map(_needs_text, _iter_types(column_type))) for column_type in relation.types]
    if any(needs_text):
        relation = relation.select(
            ", ".join(
                f"#{index + 1}{'::VARCHAR' * needs_text[index]} AS {quote_identifier(name)}"
                for index, name in enumerate(relation.columns)
            )
        )
    checked_indices = [
        index
        for index, column_type in enumerate(relation.types)
        if any(inner.id.startswith(_RANGE_CHECKED_PREFIXES) for inner in _iter_types(column_type))
    ]
    if not checked_indices:
        return relation.pl()
    if len({name.lower() for name in relation.columns}) < len(relation.columns):
        # A subquery makes duplicate column names unique.
        relation = relation.select("*")
    table = relation.to_arrow_table()
    for index in checked_indices:
        if not all(map(_is_in_range, table.column(index).chunks)):
            table = table.set_column(
                index, table.field(index).name, _to_text(connection, table.column(index))
            )
    return pl.DataFrame(table)


def _iter_types(column_type: Any) -> Iterator[Any]:
    """Yield `column_type` and every type nested in it."""
    yield column_type
    if column_type.id in _NESTED_TYPES:
        # An array's second child is its size.
        for _, child in column_type.children[: 1 if column_type.id == "array" else None]:
            yield from _iter_types(child)


def _needs_text(column_type: Any) -> bool:
    # Parquet has no struct without fields.
    is_empty_struct = column_type.id in ("struct", "tuple") and not column_type.children
    return is_empty_struct or column_type.id in _TEXT_TYPES


def _is_in_range(array: pa.Array) -> bool:
    import polars as pl
    import pyarrow as pa

    array_type = array.type
    if array_type.num_fields:
        return all(map(_is_in_range, array.flatten() if pa.types.is_struct(array_type) else [array.values]))
    if pa.types.is_date32(array_type):
        array, start, end = array.view(pa.int32()), _MIN_DAY, _END_DAY
    elif pa.types.is_time64(array_type):
        array, start, end = array.view(pa.int64()), 0, _TICKS_PER_DAY[array_type.unit]
    elif pa.types.is_timestamp(array_type):
        ticks = _TICKS_PER_DAY[array_type.unit]
        array, start, end = (
            array.view(pa.int64()),
            max(_MIN_DAY * ticks, 1 - _INFINITY),
            min(_END_DAY * ticks, _INFINITY),
        )
    elif pa.types.is_decimal128(array_type):
        start, end = 1 - _END_DECIMAL, _END_DECIMAL
    else:
        return True
    values = pl.Series(array).to_physical()
    bounds: list[Any] = [values.min(), values.max()]
    return all(bound is None or start <= bound < end for bound in bounds)


def _to_text(connection: duckdb.DuckDBPyConnection, column: pa.ChunkedArray) -> pa.ChunkedArray:
    import pyarrow as pa

    if pa.types.is_decimal128(column.type):
        # DuckDB would read a HUGEINT back as a DECIMAL, which has one digit less.
        return column.cast(pa.string())
    return (
        connection.from_arrow(pa.table({"value": column})).select("value::VARCHAR").to_arrow_table().column(0)
    )
