"""The reader of all input: stages each file of a source in turn, and returns small tables as frames."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext, suppress
from numbers import Number
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hiersql.db import Session, Sql, open_in_memory_session, quote_identifier, quote_literal
from hiersql.ingest.frames import is_rounded, to_id_text
from hiersql.ingest.guarded_text import unguard_relation
from hiersql.ingest.options import Columns, ReadOptions, Source
from hiersql.ingest.roles import Roles
from hiersql.ingest.row_status import count_rows_by_status
from hiersql.ingest.sources import Query, expand_source, open_source
from hiersql.ingest.staged_source import ExtraColumn, InferredFormats, StagedSource, StagingRequest
from hiersql.ingest.staging import stage_source
from hiersql.ingest.table import describe_relation
from hiersql.ingest.text import find_first_offsets
from hiersql.ingest.times import AmbiguousDatesError
from hiersql.utils.errors import HiersqlError, InvalidArgumentError
from hiersql.utils.logging import logger

if TYPE_CHECKING:
    import polars as pl

_FILE_NAME_LITERAL = re.compile(r"'([^']+\.(?:csv|tsv|txt|dat|data|xlsx)(?:\.gz|\.zip)?)'", re.IGNORECASE)
_TRAILING_FROM_OR_JOIN = re.compile(r"\b(from|join)\s*$", re.IGNORECASE)
_BAD_ROWS_HINT = "Fix them, and try again."


def iter_staged(
    db: Session, sources: list[Any], request: StagingRequest, formats: InferredFormats
) -> Iterator[tuple[Any, StagedSource]]:
    """Stage each of the expanded `sources` in turn, and update `formats` with what was inferred from it.

    A source with ambiguous dates is retried once after the others, which may determine the date order.
    """
    queue = list(sources)
    for index, source in enumerate(queue):
        if isinstance(source, Query):
            _create_file_tables(db, source.text, request.options)
        with open_source(db, source, request.roles, request.options) as table:
            try:
                staged = stage_source(db, table, request, formats)
            except AmbiguousDatesError:
                is_retry = index >= len(sources)
                if len(sources) == 1 or is_retry:
                    raise
                queue.append(source)
                continue
            _mark_rounded_ids(db, staged)
            formats.update(staged.formats)
            yield source, staged


def _mark_rounded_ids(db: Session, staged: StagedSource) -> None:
    for role in staged.roles.required:
        ids = staged.table.rounded_values.get(staged.column_index_by_role[role])
        if ids and role not in ("time", "portion"):
            db.execute("sources/mark_rounded_ids", role=quote_identifier(role), role_name=role, ids=ids)


def infer_lossless_type(db: Session, extra: ExtraColumn) -> str:
    if extra.type != "VARCHAR":
        return extra.type
    return db.fetch_value("sources/infer_text_type", column=extra.staged_column)


def build_cast_expression(expression: str, sql_type: str) -> str:
    """Return SQL that casts a staged text `expression` to `sql_type`. Missing-value markers become NULL."""
    if sql_type == "VARCHAR":
        return expression
    cast = f"try_parse_time({expression})" if sql_type == "TIMESTAMP" else f"{expression}::{sql_type}"
    return f"CASE WHEN NOT is_missing({expression}) THEN {cast} END"


def unguard_query_files(db: Session, query: str) -> None:
    """Remove the formula guard from each `FROM 'file.csv'` of a query that keeps DuckDB's own reader and types."""
    for name in _find_file_names(query):
        if not name.lower().removesuffix(".gz").endswith((".csv", ".tsv")):
            continue
        # DuckDB reads a URL, and reports a missing or damaged file, when the query runs.
        with suppress(HiersqlError, OSError):
            # An uncompressed file without an apostrophe has no guarded field.
            paths = filter(Path.is_file, expand_source(Path(name)))
            if any(path.suffix.lower() == ".gz" or find_first_offsets(path, b"'") for path in paths):
                table = describe_relation(db, name, Sql(f"read_csv({quote_literal(name)})"))
                types = dict(zip(table.names, table.types, strict=True))
                relation = unguard_relation(
                    table.relation, (column for column in types if types[column] == "VARCHAR")
                )
                db.execute("sources/create_file_view", name=quote_identifier(name), relation=relation)


def _find_file_names(query: str) -> list[str]:
    matches = _FILE_NAME_LITERAL.finditer(query)
    return sorted({match[1] for match in matches if _TRAILING_FROM_OR_JOIN.search(query[: match.start()])})


def _create_file_tables(db: Session, query: str, options: ReadOptions) -> None:
    """Shadow each `FROM 'file.csv'` of `query` with a temporary table, since DuckDB's sniffer can lose rows."""
    request = StagingRequest(Roles(), options, keep_others=True)
    for file_name in _find_file_names(query):
        table_name = quote_identifier(file_name)
        union_prefix = Sql("")
        for _, staged in iter_staged(db, expand_source(file_name), request, InferredFormats()):
            count_rows_by_status(db, staged, skip_bad_rows=False, hint=_BAD_ROWS_HINT)
            columns = ", ".join(_alias_extra_columns(staged))
            db.execute(
                "sources/create_file_table", name=table_name, columns=Sql(columns), union_prefix=union_prefix
            )
            union_prefix = Sql(f"FROM {table_name} UNION ALL BY NAME")
        # Stage the union again, so that the column types are inferred over all files of a glob.
        with open_source(db, Query(f"FROM {table_name}"), request.roles, options) as table:
            columns = ", ".join(
                f"{build_cast_expression(extra.staged_column, infer_lossless_type(db, extra))} "
                f"AS {quote_identifier(extra.name)}"
                for extra in stage_source(db, table, request, InferredFormats()).extra_columns
            )
        db.execute("sources/create_file_table", name=table_name, columns=Sql(columns), union_prefix=Sql(""))


def _alias_extra_columns(staged: StagedSource) -> list[str]:
    return [f"{extra.staged_column} AS {quote_identifier(extra.name)}" for extra in staged.extra_columns]


def read_table(
    source: Source,
    required: Sequence[str] = ("user", "item"),
    optional: Sequence[str] = ("time",),
    columns: Columns | None = None,
    options: ReadOptions | None = None,
    keep_others: bool = False,
    db: Session | None = None,
    formats: InferredFormats | None = None,
) -> pl.DataFrame:
    """Return the valid rows of `source`, with a column for each role that it has, named after the role.

    `time` is a UTC datetime, `portion` a float from 0 to 1, and every other role is text. With `keep_others` the
    remaining columns follow under their source names. With `db`, a query can read that session's tables.
    """
    import polars as pl

    options = options or ReadOptions()
    roles = Roles(tuple(required), tuple(optional), columns or {})
    request = StagingRequest(roles, options, keep_others, anonymous=len(required) > 1)
    frames = []
    with nullcontext(db) if db else open_in_memory_session() as session:
        for _, staged in iter_staged(session, expand_source(source), request, formats or InferredFormats()):
            count_rows_by_status(session, staged, options.skip_bad_rows, _BAD_ROWS_HINT)
            for status in ("anonymous", "returns", "rejected"):
                if row_count := staged.status_counts[status]:
                    logger.warning(f"{staged.table.name}: skipped {row_count:,} rows as {status}.")
            expressions = [
                "if(portion > 1, 1, portion) AS portion" if role == "portion" else quote_identifier(role)
                for role in staged.filled_roles
            ]
            expressions += _alias_extra_columns(staged)
            frames.append(session.fetch_frame("sources/read_valid_rows", columns=Sql(", ".join(expressions))))
    return pl.concat(frames, how="diagonal_relaxed")


def read_ids(
    source: Source | Iterable[Any],
    role: str = "user",
    columns: Columns | None = None,
    options: ReadOptions | None = None,
    db: Session | None = None,
) -> list[str]:
    """Return the distinct ids of a file, query, frame or Python list, in order of first occurrence."""
    if not isinstance(source, str | Path) and not hasattr(source, "columns") and isinstance(source, Iterable):
        values = list(source)
        is_path_list = bool(values) and all(isinstance(value, Path) for value in values)
        if not is_path_list:
            if rounded_id := next(filter(is_rounded, values), None):
                raise InvalidArgumentError(
                    f"The {role} {rounded_id} was rounded as a float. Pass ids as text."
                )
            # `value == value` is false for NaN.
            return list(
                dict.fromkeys(to_id_text(value) for value in values if value is not None and value == value)
            )
    if isinstance(source, Number):
        return read_ids([source], role)
    table_source: Any = source
    # Called only so that a missing file raises with this hint.
    expand_source(table_source, "Pass a file, a glob or a SELECT. In Python, ids themselves go in a list.")
    ids = read_table(table_source, (role,), (), columns, options, db=db)[role]
    return ids.unique(maintain_order=True).to_list()
