"""JSON files as source tables: JSON Lines, an array of records, or documents that wrap such an array."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hiersql.db import Session, Sql, quote_literal, render_statement
from hiersql.ingest.roles import Roles
from hiersql.ingest.table import SourceTable, attribute_errors_to, quote_path
from hiersql.utils.errors import HiersqlError

# DuckDB's default and its upper bound for the size of one JSON value.
_MIN_OBJECT_BYTES = 2**24
_MAX_OBJECT_BYTES = 2**31 - 1
_CONTAINER_KEY = re.compile(
    "data|results|records|rows|items|products|movies|users|customers|interactions|events", re.IGNORECASE
)
# The keys from a document to its array of records.
type KeyPath = tuple[str, ...]


def open_json(db: Session, path: Path, name: str, is_array: bool, roles: Roles) -> SourceTable:
    """Read every value as text, since an inferred numeric type would round long ids."""
    objects = _select_objects(path, "format = 'array'") if is_array else _select_records(path, name, roles)
    with attribute_errors_to(name):
        keys = [row["name"] for row in db.fetch_rows("sources/list_json_keys", objects=objects)]
    pointers = ", ".join(quote_literal(_to_pointer((key,))) for key in keys)
    columns = "".join(f"fields[{index + 1}], " for index in range(len(keys)))
    # The last column keeps a malformed line from being counted as blank.
    relation = Sql(
        f"(SELECT {columns} if(json_type(json) = 'OBJECT', NULL, 'broken') "
        f"FROM (SELECT json, json_extract_string(json, [{pointers}]::VARCHAR[]) AS fields FROM {objects}))"
    )
    return SourceTable(name, relation, [*keys, ""], ["VARCHAR"] * (len(keys) + 1))


def _select_objects(path: Path, arguments: str) -> Sql:
    return Sql(f"read_json_objects({quote_path(path)}, {arguments}, compression = 'uncompressed')")


def _select_records(path: Path, name: str, roles: Roles) -> Sql:
    """Return the relation of the records of a file that starts with an object."""
    document, is_multiline, is_only_document = _read_first_document(path, name)
    key_path = _find_records(document, name, roles, is_only_document)
    if not (key_path or is_multiline):
        return _select_objects(path, "format = 'newline_delimited', ignore_errors = true")
    max_bytes = min(max(path.stat().st_size + 1, _MIN_OBJECT_BYTES), _MAX_OBJECT_BYTES)
    documents = _select_objects(path, f"format = 'unstructured', maximum_object_size = {max_bytes}")
    if not key_path:
        return documents
    pointer = quote_literal(_to_pointer(key_path))
    return render_statement("sources/unwrap_json_records", documents=documents, pointer=pointer)


def _read_first_document(path: Path, name: str) -> tuple[Any, bool, bool]:
    """Return the first object or else None, whether it spans several lines, and whether nothing follows it."""
    decoder = json.JSONDecoder(object_hook=_keep_structure, parse_int=str, strict=False)
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        lines = filter(str.strip, file)
        first_line, second_line = next(lines).strip(), next(lines, "")
        try:
            return decoder.raw_decode(first_line)[0], False, not second_line
        except ValueError, RecursionError:
            # A malformed line of JSON Lines is a bad row.
            if second_line.startswith("{") and not first_line.endswith("["):
                return None, False, False
        text = "\n".join([first_line, second_line, file.read()]).rstrip()
    try:
        document, end = decoder.raw_decode(text)
    except (ValueError, RecursionError) as error:
        raise HiersqlError(f"{name} is not valid JSON ({error}). Export it again.") from error
    return document, True, end == len(text)


def _keep_structure(record: dict[str, Any]) -> dict[str, Any]:
    """Return `record` with only its keys, its objects and the first element of each array, which saves memory."""
    return {
        key: value[:1] if isinstance(value, list) else value if isinstance(value, dict) else None
        for key, value in record.items()
    }


def _find_records(document: Any, name: str, roles: Roles, is_only_document: bool) -> KeyPath:
    """Return the keys that lead to the array of records in `document`, or none if it is a record itself."""
    if not isinstance(document, dict):
        return ()
    is_record = _has_required_roles(document, roles)
    if is_record and not is_only_document:
        return ()
    arrays = dict(_iter_record_arrays(document, ()))
    key_paths = [key_path for key_path, record in arrays.items() if _has_required_roles(record, roles)]
    if is_record or not is_only_document:
        # A record's own arrays, such as its genres, have ids too.
        key_paths = [key_path for key_path in key_paths if _CONTAINER_KEY.fullmatch(key_path[-1])]
    else:
        key_paths = key_paths or list(arrays)
    if len(key_paths) > 1 and roles.part:
        key_paths = [key_path for key_path in key_paths if key_path[-1] == roles.part] or key_paths
    if len(key_paths) > 1:
        array_names = [".".join(key_path) for key_path in key_paths]
        raise HiersqlError(
            f"{name} has several arrays of records: {', '.join(array_names)}. Choose one with a query such as "
            f"SELECT unnest({array_names[0]}, max_depth := 2) FROM read_json({quote_literal(name)})."
        )
    return key_paths[0] if key_paths else ()


def _has_required_roles(record: dict[str, Any], roles: Roles) -> bool:
    return bool(roles.required) and set(roles.required) <= roles.recognize_roles(list(record))


def _iter_record_arrays(
    document: dict[str, Any], prefix: KeyPath
) -> Iterator[tuple[KeyPath, dict[str, Any]]]:
    """Yield the keys of each array of objects that is in no other array, and its first object."""
    for key, value in document.items():
        if isinstance(value, dict):
            yield from _iter_record_arrays(value, (*prefix, key))
        elif isinstance(value, list) and value and isinstance(value[0], dict):
            yield (*prefix, key), value[0]


def _to_pointer(key_path: KeyPath) -> str:
    return "".join("/" + key.replace("~", "~0").replace("/", "~1") for key in key_path)
