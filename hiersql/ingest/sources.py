"""Opening paths, globs, queries, databases and frames as source tables."""

import glob
import os
import re
import shutil
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hiersql.databases.location import DatabaseLocation, is_sqlite_file, parse_location
from hiersql.db import Session, Sql
from hiersql.ingest.delimited import open_delimited
from hiersql.ingest.frames import open_frame
from hiersql.ingest.json_files import open_json
from hiersql.ingest.options import ReadOptions, Source
from hiersql.ingest.partitions import open_parquet_file
from hiersql.ingest.python_literals import convert_literals_to_json
from hiersql.ingest.roles import Roles
from hiersql.ingest.standard_input import StandardInput
from hiersql.ingest.table import SourceTable, describe_relation
from hiersql.ingest.text import convert_to_utf8
from hiersql.ingest.workbooks import open_sheet
from hiersql.utils.atomic_write import create_temporary_directory
from hiersql.utils.errors import HiersqlError, InvalidArgumentError, NotFoundError
from hiersql.utils.urls import get_url_scheme

PARQUET_MAGIC = b"PAR1"

_QUERY_START = re.compile(r"(\s|--.*\n|\()*(select|with|from|attach|values)[\s(*'\"]", re.IGNORECASE)
_ATTACH_STATEMENT = re.compile(r"\s*attach\s('[^']*'|[^;'])*;", re.IGNORECASE)
_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_ZIP_MAGIC = b"PK\x03\x04"
_OLE_MAGIC = b"\xd0\xcf\x11\xe0"


@dataclass(frozen=True)
class Query:
    text: str


def expand_source(source: Source, hint: str = "Pass a file, a glob or a SELECT.") -> list[Any]:
    """Expand lists, directories and globs into a flat list of paths, queries, database locations and frames."""
    if isinstance(source, list | tuple):
        if not source:
            raise InvalidArgumentError("The list of sources is empty. Pass at least one file.")
        return [expanded for element in source for expanded in expand_source(element)]
    if not isinstance(source, str | os.PathLike):
        return [source]
    if source == "-":
        return [StandardInput()]
    text = os.fspath(source)
    if _QUERY_START.match(text) and not os.path.exists(text):  # noqa: PTH110 (Path raises on a long query)
        return [Query(text)]
    if not (location := parse_location(text)):
        # A SQLite file is no plain path, since its content can change while its size and times stay the same.
        return [
            DatabaseLocation("sqlite", str(path)) if is_sqlite_file(path) else path
            for path in _find_files(text, hint)
        ]
    if location.dialect == "sqlite":
        paths = _find_files(location.database, "Check the path of the SQLite file.")
        return [replace(location, database=str(path)) for path in paths]
    return [location]


def _find_files(text: str, hint: str) -> list[Path]:
    path = Path(text).expanduser()
    if path.is_dir():
        matches = [match for match in path.rglob("*") if not match.name.startswith((".", "_", "~$"))]
    elif path.exists():
        return [path]
    else:
        matches = [Path(match) for match in glob.glob(str(path), recursive=True)]  # noqa: PTH207
    if files := [match for match in matches if match.is_file()]:
        return sorted(files, key=_get_natural_sort_key)
    if scheme := get_url_scheme(text):
        raise NotFoundError(
            f"Cannot read a URL with the scheme {scheme!r}. Pass a local file, FILE.sqlite#TABLE "
            "or postgresql://USER@HOST/DATABASE#TABLE."
        )
    # A mistyped URL has a password too.
    raise NotFoundError(f"There is no file at {re.sub(r'(?<=\w\w):.*@', ':***@', text)}. {hint}")


def _get_natural_sort_key(path: Path) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(path))


@contextmanager
def open_source(db: Session, source: Any, roles: Roles, options: ReadOptions) -> Iterator[SourceTable]:
    """Open one element of `expand_source`. Its temporary files are deleted on exit."""
    if isinstance(source, Query):
        yield _open_query(db, source.text)
    elif isinstance(source, DatabaseLocation):
        from hiersql.ingest.database import open_database

        with create_temporary_directory() as temporary_directory:
            yield open_database(db, source, temporary_directory)
    elif isinstance(source, Path | StandardInput):
        path, name = (source, str(source)) if isinstance(source, Path) else (source.path, source.name)
        with create_temporary_directory() as temporary_directory:
            yield _open_file(db, path, name, temporary_directory, roles, options)
    else:
        yield open_frame(db, source)


def _open_query(db: Session, text: str) -> SourceTable:
    while attach := _ATTACH_STATEMENT.match(text):
        db.run_user_query(attach[0])
        text = text[attach.end() :]
    return describe_relation(db, "the query", Sql("(" + re.sub(r"[;\s]+$", "", text) + "\n)"))


def _open_file(
    db: Session, path: Path, name: str, temporary_directory: Path, roles: Roles, options: ReadOptions
) -> SourceTable:
    if not path.is_file():
        # A pipe can be read only once.
        copy_path = temporary_directory / "piped"
        with path.open("rb") as pipe, copy_path.open("wb") as output:
            shutil.copyfileobj(pipe, output)
        path = copy_path
    elif path.suffix.lower() == ".zip":
        path = _extract_single_file(path, temporary_directory / "unzipped")
    with path.open("rb") as file:
        magic = file.read(12)
    if magic.startswith(PARQUET_MAGIC):
        return open_parquet_file(db, path, name, roles)
    if magic[8:] == b"DUCK":
        raise HiersqlError(
            f"{name} is a DuckDB file. Pass a query on it: SELECT * FROM read_duckdb('{name}', table_name = 'TABLE')."
        )
    if is_sqlite_file(path):
        raise HiersqlError(
            f"{name} is a SQLite database, which must be a regular file. Save it, and pass FILE#TABLE."
        )
    if magic.startswith((_ZIP_MAGIC, _OLE_MAGIC)):
        if path.suffix.lower() not in _WORKBOOK_SUFFIXES:
            raise HiersqlError(
                f"{name} is an archive or a misnamed workbook. Unpack it, or give it the suffix .xlsx."
            )
        return open_sheet(path, roles, options)
    text_file = convert_to_utf8(path, name, options.encoding, temporary_directory / "text")
    text_path = text_file.path
    with text_path.open(encoding="utf-8-sig", errors="replace") as text:
        json_start = re.match(r"""\s*(\[\s*)?\{\s*("|u?')""", text.read(1000))
    if json_start:
        is_literal = json_start[2] != '"'
        if is_literal:
            text_path = convert_literals_to_json(text_path, name, temporary_directory / "json")
        is_array = bool(json_start[1]) and not is_literal
        return replace(open_json(db, text_path, name, is_array, roles), encoding=text_file.source_encoding)
    return open_delimited(text_file, name, roles, options)


def _extract_single_file(path: Path, output_path: Path) -> Path:
    """Extract the archive's only file. Hidden files, which macOS adds, do not count."""
    try:
        with zipfile.ZipFile(path) as archive:
            names = [name for name in archive.namelist() if not re.search(r"(^|/)(\.[^/]*)?$", name)]
            if len(names) != 1:
                raise HiersqlError(f"{path} holds {len(names):,} files. Unpack it, and pass the one to read.")
            with archive.open(names[0]) as member, output_path.open("wb") as output:
                shutil.copyfileobj(member, output)
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise HiersqlError(
            f"Cannot unpack {path} ({error}). Download it again, or unpack it yourself."
        ) from error
    return output_path
