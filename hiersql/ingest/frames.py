"""Data frames as source tables."""

import json
from collections.abc import Mapping
from contextlib import suppress
from numbers import Rational, Real
from typing import TYPE_CHECKING, Any

from hiersql.db import Session, Sql
from hiersql.ingest.table import SourceTable, describe_relation
from hiersql.utils.errors import InvalidArgumentError

if TYPE_CHECKING:
    import pyarrow as pa

FRAME_RELATION = Sql("source_frame")


def open_frame(db: Session, frame: Any) -> SourceTable:
    import numpy as np
    import pyarrow as pa

    names, columns = _list_columns(frame)
    if not columns:
        raise InvalidArgumentError("The frame has no columns.")
    arrays = {}
    rounded_values = {}
    for index, column in enumerate(columns):
        if isinstance(column, list):
            rounded_values[index] = [to_id_text(value) for value in column if is_rounded(value)]
            column = pa.array(
                [None if value is None else to_id_text(value) or None for value in column], pa.string()
            )
        elif column.type == pa.float16():
            rounded_values[index] = [f"{value:.0f}" for value in np.unique(column) if is_rounded(value)]
        widened_type = _widen_float16(column.type)
        arrays[f"c{index}"] = column if widened_type == column.type else column.cast(widened_type)
    table = describe_relation(db, "the frame", FRAME_RELATION, source_frame=pa.table(arrays))
    table.names = names
    table.rounded_values = rounded_values
    return table


def _list_columns(frame: Any) -> tuple[list[str], list[Any]]:
    """Return the names and the columns of `frame`. A column is an Arrow array, or a list if it has no Arrow type."""
    import polars as pl
    import pyarrow as pa

    if isinstance(frame, pl.LazyFrame):
        frame = frame.collect()
    if hasattr(frame, "iloc"):
        frame = frame.to_frame() if frame.ndim == 1 else frame
        if any(name is not None and name not in frame.columns for name in frame.index.names):
            frame = frame.reset_index()
        return list(map(str, frame.columns)), [_convert_pandas_column(column) for _, column in frame.items()]
    if isinstance(frame, pl.DataFrame | pl.Series):
        text_columns = pl.col(pl.Categorical, pl.Enum, pl.Int128, pl.UInt128).cast(pl.String)
        frame = pl.DataFrame(frame).with_columns(text_columns)
        return frame.columns, [
            _convert_objects(column.to_list()) if column.dtype == pl.Object else column.to_arrow()
            for column in frame
        ]
    if hasattr(frame, "__arrow_c_stream__"):
        frame = pa.table(frame)
        return frame.column_names, frame.columns
    raise InvalidArgumentError(f"Cannot read a {type(frame).__name__}. Pass a path, a SELECT or a frame.")


def _convert_pandas_column(column: Any) -> Any:
    import pyarrow as pa

    if column.dtype != object:
        with suppress(pa.ArrowException, OverflowError):
            return pa.array(column, from_pandas=True)
    return _convert_objects(column.astype(object).where(column.notna(), None).tolist())


def _convert_objects(values: list[Any]) -> Any:
    """Return `values` as an Arrow array if they share a type that it has, since Arrow coerces mixed types."""
    import pyarrow as pa

    if len(set(map(type, values)) - {type(None)}) <= 1:
        with suppress(pa.ArrowException, OverflowError):
            return pa.array(values, from_pandas=True)
    return values


def _widen_float16(arrow_type: pa.DataType) -> pa.DataType:
    """Return `arrow_type` with float32 for each float16 in it, which DuckDB cannot read."""
    import pyarrow as pa

    if "halffloat" not in str(arrow_type):
        return arrow_type
    if pa.types.is_struct(arrow_type):
        return pa.struct([field.with_type(_widen_float16(field.type)) for field in arrow_type])
    return pa.large_list(_widen_float16(arrow_type.value_type)) if arrow_type.num_fields else pa.float32()


def is_rounded(value: Any) -> bool:
    """Return whether `value` is a float too large for its type to tell consecutive integers apart."""
    return _is_float(value) and value.is_integer() and (abs(value) + 1) - abs(value) != 1


def _is_float(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, Rational)


def to_id_text(value: Any) -> str:
    """Return a Python object as text: a collection as JSON, and "" for NaN or an object with only an address."""
    if isinstance(value, str):
        return value
    if _is_float(value):
        return str(value).removesuffix(".0") if value == value else ""
    if isinstance(value, list | tuple | set | Mapping) or getattr(value, "ndim", 0) > 0:
        return to_json_text(value)
    text = value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)
    return "" if text == object.__repr__(value) else text


def to_json_text(value: Any) -> str:
    return json.dumps(value, default=_to_json_value)


def _to_json_value(value: Any) -> Any:
    if isinstance(value, set):
        return sorted(value, key=str)
    return value.tolist() if hasattr(value, "tolist") else str(value)
