"""The segment names in a cell that holds lists, records or maps."""

import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from hiersql.hierarchies.literals import parse_literal

# A name, or a list of them at any depth.
type Names = str | list[Names]

# The keys that hold a record's name, in descending priority.
_NAME_KEYS = ("name", "displayname", "label", "title")
_ID_KEY = re.compile(r"(?i:(.*[\W_])?id)|.*[a-z]I[dD]")
_ID_VALUE = re.compile(r"[\W\d]")
_NESTED_LITERAL = re.compile(r"""\s*(\{\s*['"]|\[\s*['"{\[]).*[\]}]\s*""", re.DOTALL)


class UnknownFieldError(ValueError):
    """It is not known which field of a record holds its name."""

    def __init__(self, keys: list[str]) -> None:
        super().__init__(keys)
        self.keys = keys


@dataclass(frozen=True)
class NameReader:
    field: str | None = None  # the field to read; or "keys" or "values", for a map that has no such field
    prefers_id: bool = False
    is_path: bool = False

    def read_paths(self, text: str) -> tuple[list[list[str]], bool]:
        """Return the innermost lists of names in `text`, and whether it is one flat list.

        Raise ValueError if `text` is malformed or its structure is ambiguous.
        """
        names = self._read_names(parse_literal(text))
        if isinstance(names, str):
            return [[names]], True
        return self._flatten_paths(names), all(isinstance(name, str) for name in names)

    def _flatten_paths(self, names: list[Names]) -> list[list[str]]:
        path = [name for name in names if isinstance(name, str)]
        paths = [inner for name in names if isinstance(name, list) for inner in self._flatten_paths(name)]
        if path and paths and self.is_path:
            raise ValueError("a list mixes names and lists")
        return [path, *paths] if path else paths

    def _read_names(self, value: Any, is_element: bool = False) -> Names:
        if isinstance(value, str):
            if _NESTED_LITERAL.fullmatch(value):
                return self._read_names(parse_literal(value), is_element)
            # Escapes may spell a character as a surrogate pair. A lone surrogate raises a ValueError.
            return value if value.isascii() else value.encode("utf-16", "surrogatepass").decode("utf-16")
        if isinstance(value, dict):
            return self._read_names(self._select_field(value, is_element))
        if not isinstance(value, list):
            return [] if value is None or value != value else str(value).lower().removesuffix(".0")
        if entries := _to_map(value):
            return self._read_names(entries)
        return [names for element in value if (names := self._read_names(element, is_element=True)) != []]

    def _select_field(self, record: dict[str, Any], is_element: bool) -> Any:
        if not record:
            return None
        if self.field is None:
            return self._infer_field(record, is_element)
        if (key := _find_key(tuple(record), (_fold_key(self.field),))) is not None:
            return record[key]
        if self.field == "keys":
            return _list_present_keys(record)
        if self.field == "values":
            return list(record.values())
        raise UnknownFieldError(list(record))

    def _infer_field(self, record: dict[str, Any], is_element: bool) -> Any:
        """Return the value of the field that names `record`, or the names of a map. An element of a list is no map."""
        keys = tuple(record)
        if self.prefers_id and (key := _find_key(keys, ("id",))) is not None:
            return record[key]
        other_keys = _list_non_id_keys(keys)
        key = _find_name_key(keys)
        if key is not None and (len(other_keys) < len(keys) or not isinstance(record[key], int | float)):
            # In a path, a nested field may hold the other levels.
            if self.is_path and any(isinstance(record[other], list | dict) for other in keys if other != key):
                raise UnknownFieldError(list(keys))
            return record[key]
        text_keys = [key for key in other_keys if isinstance(record[key], str | list | dict)]
        if not (is_element or text_keys) and other_keys == keys:
            return _list_present_keys(record)
        if text_keys and not is_element and all(map(_ID_VALUE.match, keys)):
            return list(record.values())
        if len(text_keys) == 1:
            return record[text_keys[0]]
        if len(other_keys) == 1 and record[other_keys[0]] is None:
            return None
        raise UnknownFieldError(list(keys))


def _to_map(elements: list[Any]) -> dict[str, Any] | None:
    """Return the map that `elements` spell as key-value records, or as pairs of a name and a number."""
    entries = {}
    for element in elements:
        match element:
            case {"key": key, "value": value} if len(element) == 2:
                entries[str(key)] = value
            case [str(name), int() | float()] | [int() | float(), str(name)]:
                entries[name] = True
            case _:
                return None
    return entries


def _list_present_keys(record: dict[str, Any]) -> list[str]:
    """A struct has the keys of all rows, with null, false or 0 for those that do not apply."""
    return [key for key, value in record.items() if value]


def _fold_key(key: str) -> str:
    return re.sub(r"[\W_]+", "", key.casefold())


@lru_cache(1024)
def _find_key(keys: tuple[str, ...], folded_names: tuple[str, ...]) -> str | None:
    key_by_folded = {_fold_key(key): key for key in keys}
    return next((key_by_folded[name] for name in folded_names if name in key_by_folded), None)


@lru_cache(1024)
def _find_name_key(keys: tuple[str, ...]) -> str | None:
    """Return a key such as `name`, or else the only one such as `genre_name`."""
    qualified_keys = [key for key in keys if _fold_key(key).endswith(_NAME_KEYS)]
    return _find_key(keys, _NAME_KEYS) or (qualified_keys[0] if len(qualified_keys) == 1 else None)


@lru_cache(1024)
def _list_non_id_keys(keys: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(key for key in keys if not _ID_KEY.fullmatch(key))
