"""Counting staged rows by status, and reporting the rejected ones."""

import re
from collections import Counter

from hiersql.db import Session
from hiersql.ingest.staged_source import StagedSource
from hiersql.ingest.table import BadRow
from hiersql.utils.errors import HiersqlError
from hiersql.utils.interface import format_option

_MAX_EXAMPLES = 3


def count_rows_by_status(db: Session, staged: StagedSource, skip_bad_rows: bool, hint: str) -> None:
    """Set `staged.status_counts` and `staged.bad_rows`.

    Raise if a row is rejected, unless `skip_bad_rows` is set and some non-blank row is not.
    """
    table = staged.table
    malformed_rows, blank_count = table.find_malformed_rows(db)
    counts = Counter({row["status"]: row["row_count"] for row in db.fetch_rows("staging/count_by_status")})
    staged.status_counts = counts
    if counts["rejected"]:
        rows = db.fetch_rows(
            "staging/list_bad_rows", max_rows=counts["rejected"] if skip_bad_rows else _MAX_EXAMPLES
        )
        lines = table.iter_lines([row["row_index"] for row in rows])
        for row in rows:
            line_number, text = next(lines, (row["row_index"] + 1, None))
            staged.bad_rows.append(BadRow(line_number, row["reason"], text or row["text"]))
    staged.bad_rows = sorted(staged.bad_rows + malformed_rows, key=lambda row: row.line)
    counts.update(rejected=len(malformed_rows), blank=blank_count)
    rejected_count = counts["rejected"]
    has_readable_rows = rejected_count < counts.total() - counts["blank"]
    if rejected_count and not (skip_bad_rows and has_readable_rows):
        examples = "; ".join(
            f"{table.position_unit} {row.line}: {row.reason[:120]}" for row in staged.bad_rows[:_MAX_EXAMPLES]
        )
        if skip_bad_rows:
            hint = "No row is readable, so check the roles of the columns."
        if re.search(r": (unreadable|the) time ", examples):
            hint += f" If the times have another format, specify it with {format_option('time_format')}."
        if ": unreadable rating " in examples:
            hint += f" If that column is no user's rating, pass {format_option('columns', {'rating': ''})}."
        if match := re.search(r": (?:unreadable|the) (basket|quantity|price|revenue) ", examples):
            hint += f" To load without that column, pass {format_option('columns', {match[1]: ''})}."
        noun = "row" if rejected_count == 1 else "rows"
        raise HiersqlError(f"{table.name}: {rejected_count:,} {noun} cannot be read ({examples}).\n{hint}")
