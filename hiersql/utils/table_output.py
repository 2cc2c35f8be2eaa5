"""Serialization of frames as CSV, JSON or Parquet."""

from __future__ import annotations

import json
import logging
import os
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hiersql.utils.atomic_write import write_atomically
from hiersql.utils.errors import InvalidArgumentError
from hiersql.utils.formula_guard import guard_column, guard_text
from hiersql.utils.interface import format_option
from hiersql.utils.python_values import stringify_unsupported, to_json_text, to_python_rows, to_python_values

if TYPE_CHECKING:
    import polars as pl

logger = logging.getLogger(__name__)

# Columns of JSON text, which JSON output embeds as objects.
_JSON_COLUMNS = ("params", "split")


@dataclass(frozen=True)
class OutputFile:
    """A path with the options for writing it. By default the extension decides the format."""

    path: str | os.PathLike[str] = field(repr=False)  # may be a URL with a password
    format: str | None = None
    exact_text: bool = False

    def __fspath__(self) -> str:
        return os.fspath(self.path)


def to_csv(rows: pl.DataFrame, exact_text: bool = False) -> str:
    """Return `rows` as CSV, with the formula guard on text and header unless `exact_text` is set."""
    import polars as pl

    columns = [_to_csv_column(column) for column in rows]
    if not exact_text:
        columns = _guard_columns(columns)
    return pl.DataFrame(columns).write_csv()


def to_json(rows: pl.DataFrame) -> str:
    """Return `rows` as a JSON array of objects."""
    names = rows.columns
    objects = [dict(zip(names, row, strict=True)) for row in to_python_rows(rows)]
    for name in set(_JSON_COLUMNS) & set(names):
        for row in objects:
            if isinstance(row[name], str) and row[name].startswith('{"'):
                with suppress(json.JSONDecodeError):
                    row[name] = json.loads(row[name])
    return to_json_text(objects) + "\n"


def infer_format(path: str | os.PathLike[str]) -> str:
    """Return the format named by the extension of `path`. Without one, as in /dev/stdout, it is CSV."""
    extension = Path(path).suffix.lower().lstrip(".") or "csv"
    if extension not in ("csv", "json", "parquet"):
        raise InvalidArgumentError(
            f"Cannot write rows as .{extension}. Use the extension .csv, .json or .parquet, or name a table, "
            "as in lists.sqlite#lists."
        )
    return extension


def write_table(rows: pl.DataFrame, output: str | os.PathLike[str] | OutputFile) -> None:
    """Write `rows` to `output` atomically."""
    file = output if isinstance(output, OutputFile) else OutputFile(output)
    format = file.format or infer_format(file)
    with write_atomically(file) as temporary_path:
        if format == "parquet":
            # Parquet has no struct without fields.
            texts = [to_json_column(column) for column in rows if _has_empty_struct(column.dtype)]
            rows.with_columns(texts).write_parquet(temporary_path)
        else:
            text = to_json(rows) if format == "json" else to_csv(rows, file.exact_text)
            temporary_path.write_text(text, "utf-8", newline="")


def _to_csv_column(column: pl.Series) -> pl.Series:
    import polars as pl

    column = stringify_unsupported(column)
    if column.dtype.is_nested():
        return to_json_column(column)
    if column.dtype == pl.Duration:
        return column.dt.to_string()
    return column.cast(pl.String) if column.dtype in (pl.Categorical, pl.Enum) else column


def to_json_column(column: pl.Series) -> pl.Series:
    import polars as pl

    texts = [None if value is None else to_json_text(value) for value in to_python_values(column)]
    return pl.Series(column.name, texts, pl.String)


def _guard_columns(columns: list[pl.Series]) -> list[pl.Series]:
    """Apply the formula guard. Any column may hold ids, so the warning names every changed column."""
    import polars as pl

    guarded_columns, changed_names = [], []
    for column in columns:
        guarded = guard_column(column) if column.dtype == pl.String else column
        guarded_name = guard_text(column.name)
        if guarded_name != column.name or (guarded is not column and not guarded.equals(column)):
            changed_names.append(repr(column.name))
        guarded_columns.append(guarded.alias(guarded_name))
    if changed_names:
        logger.warning(
            f"The CSV has an apostrophe before text that a spreadsheet would run as a formula, in "
            f"{', '.join(changed_names)}. hiersql removes it when loading the file. For another program, write "
            f"Parquet or JSON, or pass {format_option('exact_text', True)}."
        )
    return guarded_columns


def _has_empty_struct(dtype: Any) -> bool:
    import polars as pl

    match dtype:
        case pl.Struct(fields=fields):
            return not fields or any(_has_empty_struct(member.dtype) for member in fields)
        case pl.List(inner=inner) | pl.Array(inner=inner):
            return _has_empty_struct(inner)
        case pl.Map(key=key, value=value):
            return _has_empty_struct(key) or _has_empty_struct(value)
    return False
