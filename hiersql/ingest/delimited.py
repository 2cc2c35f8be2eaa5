"""Delimited text. The dialect is inferred here and passed to DuckDB, whose sniffer can silently lose rows."""

import csv
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice, pairwise
from pathlib import Path

from hiersql.db import Session, Sql, quote_literal
from hiersql.ingest import layout
from hiersql.ingest.guarded_text import unguard_relation
from hiersql.ingest.options import ReadOptions
from hiersql.ingest.roles import Roles
from hiersql.ingest.table import BadRow, SourceTable, quote_path
from hiersql.ingest.text import TextFile
from hiersql.utils.errors import HiersqlError
from hiersql.utils.formula_guard import unguard_text
from hiersql.utils.interface import format_option

_DELIMITERS = ("::", "\t", ";", ",", "|")
# Replaces a multi-character delimiter, which `csv` does not support, and is the delimiter of a one-column file.
_UNIT_SEPARATOR = "\x1f"
_SAMPLE_CHARACTERS = 1 << 20
_MAX_ROW_BYTES = 16_000_000
_TOO_LONG = f"longer than the limit of {_MAX_ROW_BYTES // 10**6} MB"
_LINE = re.compile(".*\n|.+")
_UNDECODED_BYTE = re.compile("[\udc80-\udcff]")
# XML, HTML, or JSON that is not made of objects.
_MARKUP_START = re.compile(
    r"""\s*(<[?!]|<\w+>\s*<|<html|\[\s*(\[|["'].*[,\]]|-?\d+\s*,|\]\s*$)|\{\s*\w+\s*:)"""
)
_REASON_BY_ERROR_TYPE = {
    "MISSING COLUMNS": "too few fields",
    "LINE SIZE OVER MAXIMUM": _TOO_LONG,
    "TOO MANY COLUMNS": "too many fields",
    "UNQUOTED VALUE": "a quote that is not closed at the end of its field",
}


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    quote: str = '"'
    escape: str = '"'

    def iter_records(self, lines: Iterable[str], strict: bool = False) -> Iterator[tuple[int, list[str]]]:
        """Yield the first line number and the fields of each record."""
        csv.field_size_limit(max(csv.field_size_limit(), 2**31 - 1))
        delimiter = self.delimiter if len(self.delimiter) == 1 else _UNIT_SEPARATOR
        reader = csv.reader(
            (line.replace(self.delimiter, delimiter) for line in lines),
            delimiter=delimiter,
            quoting=csv.QUOTE_MINIMAL if self.quote else csv.QUOTE_NONE,
            escapechar="\\" if self.escape == "\\" else None,
            skipinitialspace=delimiter != " ",
            strict=strict,
        )
        line_number = 1
        for fields in reader:
            yield line_number, fields
            line_number = reader.line_num + 1

    def read_sample(self, text: str, strict: bool = False, is_guarded: bool = False) -> layout.Rows:
        lines = (match[0] for match in _LINE.finditer(text))
        records = islice(self.iter_records(lines, strict), layout.SAMPLE_ROW_COUNT)
        return [
            [(unguard_text(field) if is_guarded else field).strip() for field in fields]
            for _, fields in records
        ]


@dataclass(kw_only=True)
class DelimitedTable(SourceTable):
    path: Path
    dialect: Dialect
    skip_rows: int
    min_field_count: int

    def find_malformed_rows(self, db: Session) -> tuple[list[BadRow], int]:
        rejects = db.fetch_rows("sources/find_malformed_rows")
        nonblank_rejects = [
            row for row in rejects if row["text"].strip(self.dialect.delimiter + ' \t\n\x1a"-=_*+|')
        ]
        line_numbers = self._iter_line_numbers(row["byte_offset"] for row in nonblank_rejects)
        bad_rows = []
        for row, line_number in zip(nonblank_rejects, line_numbers, strict=True):
            if row["has_open_quote"] and "\n" in row["text"]:
                # Skipping this record would also drop the valid rows that the open quote spans.
                raise HiersqlError(
                    f"{self.name}, line {line_number}: a quote is not closed. Close or remove it."
                )
            bad_rows.append(BadRow(line_number, _describe_error_type(row["error_type"]), row["text"]))
        return [*self.skipped_bad_rows, *bad_rows], self.skipped_blank_count + len(rejects) - len(bad_rows)

    def _iter_line_numbers(self, byte_offsets: Iterable[int]) -> Iterator[int]:
        """Yield the number of the first non-empty line at or after each of the ascending `byte_offsets`.

        DuckDB's own line numbers count records, which may span several lines.
        """
        with self.path.open("rb") as file:
            lines = enumerate(file, 1)
            line_number = bytes_read = 0
            for byte_offset in byte_offsets:
                for line_number, line in lines:  # noqa: B007
                    bytes_read += len(line)
                    if bytes_read > byte_offset and line != b"\n":
                        break
                yield line_number

    def iter_lines(self, row_indices: list[int]) -> Iterator[tuple[int, str | None]]:
        requested_indices = set(row_indices)
        column_count = len(self.names)
        with self.path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
            staged_records = (
                (line_number, fields)
                for line_number, fields in islice(self.dialect.iter_records(file), self.skip_rows, None)
                if (len(fields) >= self.min_field_count or column_count == 1)
                and not any(fields[column_count:])
                and not any(map(_UNDECODED_BYTE.search, fields))
            )
            stop = max(row_indices, default=-1) + 1
            for row_index, (line_number, fields) in enumerate(islice(staged_records, stop)):
                if row_index in requested_indices:
                    yield line_number, self.dialect.delimiter.join(fields)


def open_delimited(text_file: TextFile, name: str, roles: Roles, options: ReadOptions) -> DelimitedTable:
    path = text_file.path
    _check_line_lengths(path, name)
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        head = file.read(_SAMPLE_CHARACTERS) + file.readline()
    # A file without an apostrophe has no guarded field, so it needs no work per field.
    is_guarded = not options.keep_apostrophes and b"'" in text_file.quote_offsets
    delimiter = options.delimiter or _infer_delimiter(head, roles, is_guarded)
    dialect = _infer_dialect(delimiter, _read_quoted_sample(text_file))
    rows = dialect.read_sample(head, is_guarded=is_guarded)
    if _MARKUP_START.match(head) and not options.delimiter and layout.find_header_row(rows, roles) is None:
        raise HiersqlError(
            f"{name} is not a table: it starts with {head.strip()[:40]!r}. Export it as CSV or as JSON objects."
        )
    table_layout = layout.infer_layout(name, rows, roles, options.header)
    # A last line without a line end may have been cut off.
    is_padded = _has_short_rows(rows if head.endswith("\n") else rows[:-1], table_layout, roles)
    columns = [f"c{index}" for index in range(len(table_layout.names))]
    column_types = ", ".join(f"{column}: 'VARCHAR'" for column in columns)
    relation = Sql(
        f"read_csv({quote_path(path)}, auto_detect = false, header = false, skip = {table_layout.skip_rows}, "
        f"delim = {quote_literal(dialect.delimiter)}, quote = {quote_literal(dialect.quote)}, "
        f"escape = {quote_literal(dialect.escape)}, "
        f"max_line_size = {_MAX_ROW_BYTES}, buffer_size = {_MAX_ROW_BYTES}, "
        # DuckDB's parallel reader cannot pad rows that have quoted line ends.
        f"null_padding = {is_padded}, parallel = {not is_padded}, "
        f"columns = {{{column_types}}}, compression = 'none', hive_partitioning = false, store_rejects = true)"
    )
    if is_guarded:
        relation = unguard_relation(relation, columns)
    return DelimitedTable(
        name,
        relation,
        table_layout.names,
        ["VARCHAR"] * len(columns),
        encoding=text_file.source_encoding,
        is_untyped=True,
        has_header=table_layout.has_header,
        delimiter=dialect.delimiter,
        position_unit="line",
        path=path,
        dialect=dialect,
        skip_rows=table_layout.skip_rows,
        min_field_count=1 if is_padded else len(columns),
        skipped_bad_rows=table_layout.bad_rows,
        skipped_blank_count=table_layout.blank_count,
    )


def _has_short_rows(rows: layout.Rows, table_layout: layout.Layout, roles: Roles) -> bool:
    """Return whether the file's writer omits empty last fields, as opposed to a few rows being damaged."""
    names = table_layout.names
    short_rows = [row for row in rows[table_layout.skip_rows :] if any(row) and 1 < len(row) < len(names)]
    # An unquoted line end in a sentence splits one row into two short ones.
    split_count = sum(
        len(first) + len(second) == len(names) + 1 and " " in second[0]
        for first, second in pairwise(short_rows)
    )
    if not table_layout.has_header or len(short_rows) <= 2 * split_count:
        return False
    # A row that lacks the column of a role is damaged.
    present_roles = roles.recognize_roles(names[: min(map(len, short_rows))])
    omissible_roles = {"label", "basket", "price", "revenue", "status", "cancellation"}
    return roles.recognize_roles(names) <= omissible_roles | present_roles


def _check_line_lengths(path: Path, name: str) -> None:
    """Raise if a line spans one of DuckDB's buffers. DuckDB would drop it without a reject."""
    with path.open("rb") as file:
        for offset in range(0, path.stat().st_size, _MAX_ROW_BYTES):
            file.seek(offset)
            if len(file.readline(_MAX_ROW_BYTES)) == _MAX_ROW_BYTES:
                raise HiersqlError(
                    f"{name} has a line {_TOO_LONG}. Shorten it, or export the file as Parquet."
                )


def _describe_error_type(error_type: str) -> str:
    if error_type == "INVALID ENCODING":
        return f"bytes that are not UTF-8 (see {format_option('encoding')})"
    return _REASON_BY_ERROR_TYPE.get(error_type, error_type.lower())


def _read_quoted_sample(text_file: TextFile) -> str:
    """Return a sample that starts at the first line with a double quote, or "" if the file has none."""
    if (offset := text_file.quote_offsets.get(b'"')) is None:
        return ""
    with text_file.path.open("rb") as file:
        prefix_start = file.seek(max(0, offset - _MAX_ROW_BYTES))
        line_prefix = file.read(offset - prefix_start).rpartition(b"\n")[2]
        text = (line_prefix + file.read(_SAMPLE_CHARACTERS) + file.readline()).decode("utf-8-sig", "replace")
        # The sample may end inside a quoted field.
        return text + '"' if file.peek(1) and text.count('"') % 2 else text


def _infer_dialect(delimiter: str, quoted_sample: str) -> Dialect:
    unquoted_dialect = Dialect(delimiter, quote="", escape="")
    # A writer that quotes fields leaves no single quote between two words, as in `12" mix`.
    if delimiter == "::" or (delimiter in "\t|" and re.search(r'\w(" *| +")\w', quoted_sample)):
        return unquoted_dialect
    for dialect in (Dialect(delimiter), Dialect(delimiter, escape="\\")):
        try:
            dialect.read_sample(quoted_sample, strict=True)
        except csv.Error:
            continue
        return dialect
    # Tab- and pipe-separated exports are often unquoted, so a quote there is part of the value.
    return unquoted_dialect if delimiter in "\t|" else Dialect(delimiter)


def _infer_delimiter(head: str, roles: Roles, is_guarded: bool) -> str:
    """Return the delimiter under which a header names the roles, or else the one with the most uniform row width."""
    scores = {}
    for delimiter in (*_DELIMITERS, " ", _UNIT_SEPARATOR):
        rows = Dialect(delimiter, "" if delimiter == "::" else '"').read_sample(head, is_guarded=is_guarded)
        width, share = layout.get_modal_width(rows)
        header_index = layout.find_header_row(rows, roles)
        if delimiter == _UNIT_SEPARATOR:
            scores[delimiter] = (header_index is not None and not any(map(any, rows[:header_index])), 0.05)
        elif delimiter != " " or len(roles.required) > 1:
            has_header = header_index is not None and len(rows[header_index]) > 1
            uniformity = max(round(share, 1), 0.1) if width > 1 else 0.0
            scores[delimiter] = (has_header, min(uniformity, 0.55) if delimiter == " " else uniformity)
    return max(scores, key=lambda delimiter: scores[delimiter])
