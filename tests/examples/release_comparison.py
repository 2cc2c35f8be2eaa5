"""Compares a page's recording with that of release 0.1.0."""

import math
from collections import defaultdict
from typing import Any

from examples.release_changes import IntendedChange

# A command prints four decimals, so rounding alone can move a value by 0.0001.
ABSOLUTE_TOLERANCE = 1.5e-4
RELATIVE_TOLERANCE = 1e-4

type Row = dict[str, Any]


def values_match(expected: Any, actual: Any) -> bool:
    """Floats match within the tolerance, an object if it has the expected keys, and all else exactly."""
    if isinstance(expected, dict) and isinstance(actual, dict):
        return all(key in actual and values_match(value, actual[key]) for key, value in expected.items())
    if isinstance(expected, list) and isinstance(actual, list):
        return len(expected) == len(actual) and all(map(values_match, expected, actual, strict=True))
    if isinstance(expected, float) and isinstance(actual, int | float):
        is_close = math.isclose(expected, actual, rel_tol=RELATIVE_TOLERANCE, abs_tol=ABSOLUTE_TOLERANCE)
        return is_close or (math.isnan(expected) and math.isnan(actual))
    return expected == actual


def get_rows(table: dict, columns: list[str], changes: list[IntendedChange]) -> list[Row]:
    """The table's rows in `columns`, without the rows and values that `changes` allow to differ."""
    rows = []
    for values in table["rows"]:
        row = dict(zip(table["columns"], values, strict=True))
        applicable = [change for change in changes if change.rows(row)]
        if all(change.columns is not None for change in applicable):
            masked = {name for change in applicable for name in change.columns}
            rows.append({name: "<may differ>" if name in masked else row.get(name) for name in columns})
    return rows


def compare_tables(expected: dict, actual: dict, changes: list[IntendedChange]) -> list[str]:
    """The differences, in any row order. `actual` may have more columns."""
    actual_columns = actual["columns"] + actual["other_columns"]
    if missing := [
        name for name in expected["columns"] + expected["other_columns"] if name not in actual_columns
    ]:
        return [f"missing column {name}" for name in missing]

    def get_text_key(row: Row) -> tuple[str, ...]:
        return tuple(value for value in row.values() if isinstance(value, str))

    unmatched = defaultdict(list)
    for row in get_rows(actual, expected["columns"], changes):
        unmatched[get_text_key(row)].append(row)
    differences = []
    for row in get_rows(expected, expected["columns"], changes):
        candidates = unmatched[get_text_key(row)]
        match = next((candidate for candidate in candidates if values_match(row, candidate)), None)
        if match is None:
            differences.append(f"missing row {row}")
        else:
            candidates.remove(match)
    # `info`, which alone has these columns, may gain rows.
    if not {"part", "name", "count"} <= set(expected["columns"]):
        differences += [f"unexpected row {row}" for rows in unmatched.values() for row in rows]
    return differences


def compare_recordings(expected: dict, actual: dict, changes: dict[str, list[IntendedChange]]) -> list[str]:
    """The undeclared differences, and the declared ones that do not occur. `changes` is keyed by example text."""
    differences = []
    for text, outputs in expected.items():
        example_changes = changes.get(text, [])
        messages = [
            f"no table {change.output!r}" for change in example_changes if not outputs.get(change.output)
        ]
        for name, expected_table in outputs.items():
            if name not in actual[text]:
                messages.append(f"{name}: missing")
            elif expected_table is not None:
                tables = expected_table, actual[text][name]
                table_changes = [change for change in example_changes if change.output == name]
                undeclared = compare_tables(*tables, table_changes)
                messages += [f"{name}: {difference}" for difference in undeclared]
                messages += [
                    f"{name}: no row differs for the change {change.changelog!r}"
                    for change in table_changes
                    if len(compare_tables(*tables, [other for other in table_changes if other is not change]))
                    == len(undeclared)
                ]
        differences += [f"{text[:100]} -> {message}" for message in messages]
    return differences
