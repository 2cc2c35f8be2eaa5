"""Reads the files that format 1's release wrote, and compares results with the recorded ones."""

import json
import math
import tarfile
from collections import defaultdict
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path

from data.format_1.expected_changes import EXPECTED_CHANGES

ARCHIVE = Path(__file__).with_name("fixture.tar.xz")
CHANGELOG = Path(__file__).parents[3] / "CHANGELOG.md"


@cache
def read_archive():
    with tarfile.open(ARCHIVE) as archive:
        return {member.name: archive.extractfile(member).read() for member in archive}


def extract_file(name, directory):
    """Write `warehouse.duckdb` or `published.duckdb` to `directory`, and return its path."""
    (directory / name).write_bytes(read_archive()[name])
    return directory / name


@cache
def read_expected():
    """Return `request`, `columns` and `rows` by the name of each result."""
    return json.loads(read_archive()["expected.json"])


def get_result_names(pattern):
    names = [name for name in read_expected() if fnmatchcase(name, pattern)]
    assert names, f"No recorded result matches {pattern!r}."
    return names


def find_differences(name, actual, changes=EXPECTED_CHANGES):
    """Return the missing and the new rows, on the recorded columns, that no entry of `changes` covers."""
    expected, changelog = read_expected()[name], " ".join(CHANGELOG.read_text().split())
    changes = [change for change in changes if fnmatchcase(name, change.results)]
    for change in changes:
        assert change.changelog and change.changelog in changelog, f"CHANGELOG.md lacks {change.changelog!r}."
    assert set(expected["columns"]) <= set(actual["columns"]), f"{name} has lost a column."
    columns = [
        column for column in expected["columns"] if not any(column in change.columns for change in changes)
    ]
    unmatched_rows, differences = defaultdict(list), []
    for row in select_columns(expected, columns):
        unmatched_rows[mask_floats(row)].append(row)
    for row in select_columns(actual, columns):
        candidates = unmatched_rows[mask_floats(row)]
        match = next((index for index, candidate in enumerate(candidates) if is_close(candidate, row)), None)
        if match is None:
            differences.append(("new", row))
        else:
            del candidates[match]
    differences += [("missing", row) for rows in unmatched_rows.values() for row in rows]
    filters = [change.covers_row for change in changes]
    named_rows = [(status, dict(zip(columns, row, strict=True))) for status, row in differences]
    return [(status, row) for status, row in named_rows if not any(covers_row(row) for covers_row in filters)]


def select_columns(result, columns):
    indices = [result["columns"].index(column) for column in columns]
    return [[row[index] for index in indices] for row in result["rows"]]


def mask_floats(value):
    if isinstance(value, list):
        return tuple(map(mask_floats, value))
    return float if isinstance(value, float) else repr(value)


def is_close(expected, actual):
    """The tolerance allows for float32 sums in another order. Both values have the same `mask_floats`."""
    if isinstance(expected, list):
        return all(map(is_close, expected, actual, strict=True))
    if isinstance(expected, float):
        return math.isclose(expected, actual, rel_tol=1e-4, abs_tol=1e-6) or repr(expected) == repr(actual)
    return True
