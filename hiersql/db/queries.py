"""The SQL statements under `sql/`, by name.

| name | statement |
| --- | --- |
| `FILE/NAME` | The section `-- name: NAME` of `queries/FILE.sql`. |
| `definitions/NAME` | The view or macro NAME of `api/` or `internal/`, which is installed in every warehouse. |
| `schema/FILE`, `migrations/N/FILE` | That whole file. |
"""

import re
from functools import cache
from graphlib import TopologicalSorter
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

ROOT = Path(str(files("hiersql.sql")))

_WHOLE_FILE_DIRECTORIES = ("schema", "migrations")
_QUERY_HEADER = re.compile(r"^-- name: (\w+)\n", re.MULTILINE)
_DEFINITION_BOUNDARY = re.compile(r"\n\n(?=(?:--.*\n)*CREATE OR REPLACE )")
_DEFINITION_HEADER = re.compile(r"^CREATE OR REPLACE (VIEW|MACRO) ([\w.]+)", re.MULTILINE)
_COMMENT = re.compile(r"--.*|^COMMENT ON [^;]*;", re.MULTILINE)


class Definition(NamedTuple):
    is_macro: bool
    text: str


def get_statement(name: str) -> str:
    prefix, _, suffix = name.partition("/")
    if prefix in _WHOLE_FILE_DIRECTORIES:
        return _read_file(f"{name}.sql")
    if prefix == "definitions":
        return get_definitions()[suffix].text
    return _read_queries(prefix)[suffix]


def list_files(directory: str) -> list[str]:
    """Return the sorted names of the `.sql` files under `directory`, relative to `ROOT` and without extension."""
    return sorted(
        path.relative_to(ROOT).with_suffix("").as_posix() for path in (ROOT / directory).rglob("*.sql")
    )


@cache
def read_installed_sources() -> str:
    """Return all the text from which the views and macros of a warehouse are made."""
    paths = (
        path
        for directory in ("api", "internal", "templates")
        for path in sorted((ROOT / directory).rglob("*.sql*"))
    )
    return "".join(_read_file(path.relative_to(ROOT).as_posix()) for path in paths)


@cache
def get_definitions() -> dict[str, Definition]:
    """Return the installed views and macros by SQL name, each after those that it references."""
    definitions = {
        header[2]: Definition(header[1] == "MACRO", section)
        for file in list_files("api") + list_files("internal")
        for section in _DEFINITION_BOUNDARY.split(_read_file(f"{file}.sql"))
        if (header := _DEFINITION_HEADER.search(section))
    }
    dependencies = {}
    for name, definition in definitions.items():
        body = _COMMENT.sub("", definition.text)
        references = re.findall(r"(?:FROM|JOIN)\s+([\w.]+)", body) + re.findall(r"_hiersql\.\w+", body)
        dependencies[name] = sorted(set(references) & definitions.keys() - {name})
    return {name: definitions[name] for name in TopologicalSorter(dependencies).static_order()}


@cache
def _read_file(relative_path: str) -> str:
    return (ROOT / relative_path).read_text(encoding="utf-8")


@cache
def _read_queries(file: str) -> dict[str, str]:
    _, *parts = _QUERY_HEADER.split(_read_file(f"queries/{file}.sql"))
    return {name: text.rstrip() + "\n" for name, text in zip(parts[::2], parts[1::2], strict=True)}
