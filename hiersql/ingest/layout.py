"""Inference of the first data row and the column names of a text file or sheet."""

import re
from collections import Counter
from dataclasses import dataclass, replace

from hiersql.ingest.roles import Roles
from hiersql.ingest.table import BadRow
from hiersql.utils.errors import HiersqlError
from hiersql.utils.interface import format_option
from hiersql.utils.logging import format_count, logger

type Rows = list[list[str]]

SAMPLE_ROW_COUNT = 200
_MAX_PREAMBLE_ROWS = 50
_NUMERIC_FIELD = re.compile(r"[-+]?\d[\d\s.,:/TZ%+-]*")
_NUMBER_OR_CODE = re.compile(rf"{_NUMERIC_FIELD.pattern}|[^\s\d]*\d\S*")
_DIGITS = re.compile(r"\d+")
_MIN_LAYOUT_MATCH_SHARE = 0.9
# The headerless files of MovieLens and MovieTweetings, by required roles: {pattern of a tab-joined row: column names}.
_KNOWN_LAYOUTS = {
    ("user", "item"): {
        r"\d+\t\d+\t(10|\d(\.[05])?)\t\d{9,10}": "user item rating time",
    },
    ("item",): {
        r"\d+\t[^\t]*\(\d{4}\)\s*\t[^\t\d]*": "item title genres",
        r"\d+\t[^\t]*\t[^\t]*\t\t[^\t]*(\t[01]){19}": "item title release_date video_release_date url unknown "
        "Action Adventure Animation Children Comedy Crime Documentary Drama Fantasy Film-Noir Horror Musical "
        "Mystery Romance Sci-Fi Thriller War Western",
    },
    ("user",): {
        r"\d+\t[MF]\t\d+\t\d+\t[^\t]+": "user gender age occupation zip",
        r"\d+\t\d+\t[MF]\t[a-z]+\t[^\t]+": "user age gender occupation zip",
    },
}


@dataclass(frozen=True)
class Layout:
    skip_rows: int  # the number of rows before the data, including the header
    names: list[str]
    has_header: bool
    # The rows above the header: those that resemble data are bad rows, and the others count as blank.
    bad_rows: tuple[BadRow, ...] = ()
    blank_count: int = 0


def get_modal_width(rows: Rows) -> tuple[int, float]:
    """Return the most common field count among the non-blank `rows`, and the share of them that have it."""
    widths = Counter(len(row) for row in rows if any(row))
    if not widths:
        return 0, 0.0
    modal_width = max(widths, key=lambda width: (widths[width], width))
    return modal_width, widths[modal_width] / widths.total()


def find_header_row(rows: Rows, roles: Roles) -> int | None:
    """Return the index of the row that names the required roles, below any preamble such as a report's heading."""
    value_count = _get_modal_value_count(rows)
    required_roles = replace(roles, optional=())
    for index, row in enumerate(rows[:_MAX_PREAMBLE_ROWS]):
        if (
            roles.required
            and 2 * _count_values(row) > value_count
            and set(roles.required) <= required_roles.recognize_roles(row)
            and _has_role_names(rows, index, roles)
        ):
            return index
        # A data row ends the preamble.
        if _count_values(row) >= value_count and row and _NUMERIC_FIELD.fullmatch(row[0]):
            break
    return None


def infer_layout(source_name: str, rows: Rows, roles: Roles, has_header: bool | None) -> Layout:
    """Infer a table's layout from its first `rows`, whose fields are already trimmed."""
    width = get_modal_width(rows)[0]
    if not width:
        raise HiersqlError(f"{source_name} is empty. Pass a file with a header or with rows.")
    start = None if has_header is False else find_header_row(rows, roles)
    # In a one-column list of ids, only the first non-blank row can be the header.
    if start is None or (len(rows[start]) == 1 and any(map(any, rows[:start]))):
        start = _find_first_complete_row(rows)
        if not (_is_header(source_name, rows, start, roles) if has_header is None else has_header):
            # A short first row may be damaged data, so it is not skipped.
            return Layout(0, _get_default_names(source_name, rows[start:], width, roles), has_header=False)
    bad_rows = [
        BadRow(index + 1, "a row of data above the header", ",".join(row))
        for index, row in enumerate(rows[:start])
        if _count_values(row) >= _count_values(rows[start]) and "value" in _classify_fields(rows, index)
    ]
    if title_count := sum(map(any, rows[:start])) - len(bad_rows):
        logger.info(f"{source_name}: skipped {format_count(title_count, 'row')} above the header.")
    return Layout(start + 1, rows[start], True, tuple(bad_rows), sum(map(bool, rows[:start])) - len(bad_rows))


def _classify_fields(rows: Rows, index: int) -> list[str]:
    """Compare each field of `rows[index]` with the column below it: it is a "value", a "name", or "" if unclear."""
    # Repeated headers and rows of dashes are no evidence.
    later_rows = [
        row for row in rows[index + 1 :] if row != rows[index] and re.search(r"[^\W_]", "".join(row))
    ]
    kinds = []
    for column_index, text in enumerate(rows[index]):
        values = {row[column_index] for row in later_rows if column_index < len(row)} - {""}
        patterns = {_DIGITS.sub("0", value) for value in values}
        if _NUMERIC_FIELD.fullmatch(text) or _DIGITS.sub("0", text) in patterns:
            kinds.append("value")
        elif text and values and all(map(_NUMBER_OR_CODE.fullmatch, values)):
            # `isbn13` is a name above numbers, while `a3f9` is a value above other hashes.
            is_word = re.fullmatch(r"[^\W\d]{2,}\d+", text) and all(map(_NUMERIC_FIELD.fullmatch, values))
            kinds.append("value" if _DIGITS.search(text) and not is_word else "name")
        else:
            kinds.append("")
    return kinds


def _has_role_names(rows: Rows, index: int, roles: Roles) -> bool:
    """Return whether the words of `rows[index]` that match roles are column names, and not values such as `Movie`."""
    row = rows[index]
    kinds = _classify_fields(rows, index)
    id_kinds = {
        kind
        for text, kind in zip(row, kinds, strict=True)
        if roles.recognize_roles([text]) & {*roles.required}
    }
    if id_kinds == {"value"} and len(row) > 1:
        return False
    if "name" in id_kinds and len(rows) > index + 2:
        return True
    if kinds.count("value") > kinds.count("name") and len(row) > 1:
        return False
    # Below a row that could be the header itself, one matching word may be a coincidence.
    return (
        all(_count_values(above) < max(2, _count_values(row) - 1) for above in rows[:index])
        or len(roles.recognize_roles(row)) > 1
        or any(roles.given.get(role) in row for role in roles.required if roles.given.get(role))
    )


def _count_values(row: list[str]) -> int:
    return sum(map(bool, row))


def _get_modal_value_count(rows: Rows) -> int:
    return get_modal_width([[field for field in row if field] for row in rows])[0]


def _find_first_complete_row(rows: Rows) -> int:
    """Return the index of the first row after the preamble: it has about the usual number of values."""
    modal_value_count = _get_modal_value_count(rows)
    min_value_count = min(max(2, modal_value_count - 1), modal_value_count)
    return next((index for index, row in enumerate(rows) if _count_values(row) >= min_value_count), 0)


def _is_header(source_name: str, rows: Rows, index: int, roles: Roles) -> bool:
    row = rows[index]
    kinds = [
        kind or ("name" if roles.recognize_roles([text]) else "")
        for text, kind in zip(row, _classify_fields(rows, index), strict=True)
    ]
    name_count, value_count = kinds.count("name"), kinds.count("value")
    is_id_list = len(row) == 1 and bool(roles.required)
    # In a list of ids, `alice` above numbers is one more id, while `appid` may be the header.
    if (value_count and not name_count) or (
        is_id_list and not (name_count and row[0].lower().endswith("id"))
    ):
        return False
    has_explicit_name = any(roles.given.get(role) and not roles.get_position(role) for role in roles.required)
    is_header = name_count > value_count or (not value_count and (has_explicit_name or not roles.required))
    if is_header and not is_id_list:
        return True
    columns_option = format_option("columns", dict.fromkeys(roles.required, "NAME"))
    raise HiersqlError(
        f"{source_name}: cannot tell whether {', '.join(row[:20])!r} is a header or data. "
        f"Pass {format_option('header', False)} or {format_option('header', True)}"
        + (f", and name the ids of a header with {columns_option}." if roles.required else ".")
    )


def _get_default_names(source_name: str, rows: Rows, width: int, roles: Roles) -> list[str]:
    lines = ["\t".join(row) for row in rows if any(row)]
    for pattern, layout_names in _KNOWN_LAYOUTS.get(roles.required, {}).items():
        match_count = sum(bool(re.fullmatch(pattern, line)) for line in lines)
        if match_count >= _MIN_LAYOUT_MATCH_SHARE * len(lines) and len(layout_names.split()) == width:
            return layout_names.split()
    names = [f"column{index + 1}" for index in range(width)]
    if all(map(roles.get_position, roles.required)):
        return names
    if len(roles.required) in (1, width):
        return [*roles.required, *names[len(roles.required) :]]
    example = format_option("columns", {role: position for position, role in enumerate(roles.required, 1)})
    raise HiersqlError(
        f"{source_name} has no header that names its columns; it starts with {', '.join(rows[0][:6])!r}. "
        f"Pass each role's position, as in {example}."
    )
