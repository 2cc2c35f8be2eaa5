"""Command output: rows go to stdout, a file or a database, and messages to stderr."""

import logging
import re
import sys
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from hiersql.cli.option_groups import OptionGroup
from hiersql.utils import atomic_write, table_output
from hiersql.utils.errors import InvalidArgumentError
from hiersql.utils.logging import logger
from hiersql.utils.python_values import to_python_rows
from hiersql.utils.urls import redact_passwords

if TYPE_CHECKING:
    import polars as pl

_MAX_TABLE_ROWS = 1000
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def escape_control_characters(text: str) -> str:
    """Escape the control characters of `text`, so that data cannot inject terminal sequences."""
    return _CONTROL_CHARACTER.sub(lambda match: repr(match[0])[1:-1], text)


def print_message(message: str) -> None:
    print(escape_control_characters(redact_passwords(message)), file=sys.stderr)


class _StderrHandler(logging.Handler):
    """Prints log records to stderr, and each distinct warning only once per command."""

    def __init__(self) -> None:
        super().__init__()
        self._printed_warnings: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        text = record.getMessage()
        if record.levelno < logging.WARNING:
            print_message(text)
        elif text not in self._printed_warnings:
            self._printed_warnings.add(text)
            print_message(f"Note: {text}")


def configure_logging() -> None:
    logger.handlers = [_StderrHandler()]
    logger.setLevel(logging.INFO)


@dataclass(frozen=True)
class Destination:
    format: str = "table"
    file: str | Path | None = field(default=None, repr=False)  # or a table, whose URL may have a password
    exact_text: bool = False

    @property
    def is_table(self) -> bool:
        return self.format == "table"

    def write_rows(self, rows: pl.DataFrame) -> None:
        if self.file and self.is_table:
            with atomic_write.write_atomically(self.file) as temporary_path:
                temporary_path.write_text(
                    format_table(rows.columns, to_python_rows(rows)) + "\n", encoding="utf-8"
                )
        elif self.file:
            from hiersql.databases.output import write_output

            write_output(rows, table_output.OutputFile(self.file, self.format, self.exact_text))
        elif not self.is_table:
            sys.stdout.write(
                table_output.to_csv(rows, self.exact_text)
                if self.format == "csv"
                else table_output.to_json(rows)
            )
        elif rows.width:
            print(format_table(rows.columns, to_python_rows(rows.head(_MAX_TABLE_ROWS))))
            if rows.height > _MAX_TABLE_ROWS:
                print_message(
                    f"Showing {_MAX_TABLE_ROWS:,} of {rows.height:,} rows. Pass --format csv or --output for all."
                )


ExactText = Annotated[
    bool,
    typer.Option(
        "--exact-text", help="Write CSV without the apostrophe that guards text starting with =, +, - or @."
    ),
]


def _create_destination(
    format: Annotated[
        Literal["table", "csv", "json"] | None,
        typer.Option(help="The output format. Default: by the extension of --output, else table."),
    ] = None,
    output: Annotated[
        str | None,
        typer.Option(
            metavar="F", help="Write the rows to this .csv, .json or .parquet file, or to DATABASE#TABLE."
        ),
    ] = None,
    exact_text: ExactText = False,
) -> Destination:
    """Validate the output options, so that an unusable `output` fails before the command does its work."""
    if output is None:
        return Destination(format or "table", exact_text=exact_text)
    from hiersql.databases.output import check_output, parse_output

    if parse_output(output):
        if format:
            raise InvalidArgumentError("--format applies to files and stdout, not to a database. Omit it.")
        check_output(output)
        return Destination("database", output)
    atomic_write.check_replaceable(output)
    return Destination(format or table_output.infer_format(output), output, exact_text)


Output = Annotated[Destination, OptionGroup(_create_destination)]


def format_table(columns: list[str], rows: list[tuple[Any, ...]]) -> str:
    """Return a text table with right-aligned numbers. Nothing is truncated or wrapped, so rows can be copied."""
    from rich.cells import cell_len

    text_rows = [[_format_value(value) for value in row] for row in [tuple(columns), *rows]]
    widths = [max(map(cell_len, column)) for column in zip(*text_rows, strict=True)]
    is_numeric = [
        any(type(row[index]) in (int, float, Decimal) for row in rows) for index in range(len(columns))
    ]
    text_rows.insert(1, ["-" * width for width in widths])

    def pad_text(text: str, width: int, is_right_aligned: bool) -> str:
        padding = " " * (width - cell_len(text))
        return padding + text if is_right_aligned else text + padding

    return "\n".join(
        "  ".join(map(pad_text, row, widths, is_numeric, strict=False)).rstrip() for row in text_rows
    )


def _format_value(value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, float):
        return f"{value:.4f}" if value == 0 or abs(value) >= 0.001 else f"{value:.3g}"
    return escape_control_characters(str(value)).replace("\n", "\\n").replace("\t", "\\t")
