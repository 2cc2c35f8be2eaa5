"""Parsing of staged times. The date order and the unit of numbers are inferred once per column."""

from datetime import UTC, datetime, timedelta
from typing import Any

from hiersql.db import Session
from hiersql.ingest.options import MICROSECONDS_PER_UNIT, ReadOptions
from hiersql.ingest.roles import find_date_column
from hiersql.ingest.table import SourceTable
from hiersql.utils.errors import HiersqlError
from hiersql.utils.interface import format_option

# (lower bound, upper bound, unit) for the median of a column's numbers. "digits" is YYYYMMDD[HH[MM[SS]]].
# Counts start at about 1980, since smaller numbers are more often dates such as YYMMDDHHMMSS.
_UNIT_RANGES = (
    (30_000, 80_000, "excel"),
    (1900_01_01, 2100_00_00, "digits"),
    (1990_01_01_00, 2100_00_00_00, "digits"),
    (3.2e8, 4.2e9, "seconds"),
    (1990_01_01_0000, 2100_00_00_0000, "digits"),
    (3.2e11, 4.2e12, "milliseconds"),
    (1900_01_01_000000, 2100_00_00_000000, "digits"),
    (3.2e14, 4.2e15, "microseconds"),
    (3.2e17, 4.2e18, "nanoseconds"),
)
# How far after the clock a time may lie, which covers time zones and clocks that are slightly wrong.
_MAX_CLOCK_SKEW = timedelta(days=7)
# The same for times that may be scheduled, such as those of a campaign's sends.
_MAX_SCHEDULE_LEAD = timedelta(days=366)


class AmbiguousDatesError(HiersqlError):
    """The date order cannot be inferred from this source, but another source of the load may determine it."""


def build_time_expression(table: SourceTable, time_index: int) -> str:
    """Return SQL for the time column. A time of day is joined to its date, which stands alone where it is empty."""
    date_index = find_date_column(table.names, time_index)
    column = f"c{time_index}"
    if date_index is None or table.types[time_index] not in ("VARCHAR", "TIME"):
        return column
    time_of_day = f"regexp_replace({column}::VARCHAR, '^1899-12-3. ', '')"
    date = f"replace(c{date_index}::VARCHAR, ' 00:00:00', '')"
    is_time_of_day = f"regexp_matches({column}::VARCHAR, '^(1899-12-3. )?\\s*\\d\\d?:')"
    return (
        f"CASE WHEN {is_time_of_day} THEN concat({date}, ' ', trim({time_of_day})) "
        f"ELSE coalesce(nullif({column}::VARCHAR, ''), {date}) END"
    )


def parse_times(
    db: Session, column_description: str, options: ReadOptions, previous_order: str | None
) -> str | None:
    """Parse the staged times that the fast path left as text. Return the date order, if the column needs one."""
    pattern = options.time_format if "%" in (options.time_format or "") else None
    profile = db.fetch_rows("values/split_times", has_pattern=pattern is not None)[0]
    if not profile["value_count"]:
        return None
    date_order = (
        None if pattern else infer_date_order(column_description, profile, options.date_order, previous_order)
    )
    unit = options.time_format or _infer_unit(column_description, profile)
    db.execute(
        "values/parse_times",
        date_order=date_order,
        pattern=pattern,
        unit=unit,
        microseconds=MICROSECONDS_PER_UNIT.get(unit or ""),
    )
    return date_order


def mark_implausible_times(
    db: Session, column_description: str, options: ReadOptions, may_be_scheduled: bool
) -> None:
    """Reject the staged rows with a future time or a placeholder date. Raise if epochs may be dates."""
    if not options.time_format and (example := db.fetch_value("values/find_date_like_epoch")):
        raise HiersqlError(
            f"{column_description}: {example} and the other times can be seconds since 1970 or dates. "
            f"Pass {format_option('time_format', 'seconds')} or {format_option('time_format', '%y%m%d%H%M')}."
        )
    db.execute(
        "values/mark_implausible_times",
        max_time=datetime.now(UTC).replace(tzinfo=None)
        + (_MAX_SCHEDULE_LEAD if may_be_scheduled else _MAX_CLOCK_SKEW),
        has_unit=options.time_format in MICROSECONDS_PER_UNIT,
    )


def infer_date_order(
    column_description: str, profile: dict[str, Any], explicit_order: str | None, previous_order: str | None
) -> str | None:
    day_first_example = profile["day_first_example"]
    month_first_example = profile["month_first_example"]
    ambiguous_example = profile["ambiguous_example"]
    if explicit_order or not (day_first_example or month_first_example or ambiguous_example):
        return explicit_order
    hint = f"Pass {format_option('date_order', 'day-first')} or {format_option('date_order', 'month-first')}."
    if day_first_example and month_first_example:
        raise HiersqlError(
            f"{column_description}: the time {day_first_example!r} has the day first, "
            f"and {month_first_example!r} the month. {hint}"
        )
    if day_first_example or month_first_example:
        return "day-first" if day_first_example else "month-first"
    if previous_order:
        return previous_order
    raise AmbiguousDatesError(
        f"{column_description}: the time {ambiguous_example!r} can be read day first or month first. {hint}"
    )


def infer_number_unit(number: float) -> str | None:
    return next((unit for lower, upper, unit in _UNIT_RANGES if lower <= number < upper), None)


def _infer_unit(column_description: str, profile: dict[str, Any]) -> str | None:
    if profile["number_example"] is None:
        return None
    unit = infer_number_unit(profile["median_number"])
    if unit and (unit in MICROSECONDS_PER_UNIT or not profile["parsed_count"]):
        return unit
    # A stray number among valid times is a bad row, and does not invalidate the column.
    if profile["parsed_count"] or profile["number_count"] < profile["value_count"]:
        return None
    raise HiersqlError(
        f"{column_description}: the time {profile['number_example']!r} is a number of no clear unit. "
        f"Set {format_option('time_format')} to seconds, milliseconds, days, excel or a pattern such as %y%m%d, "
        f"or pass {format_option('columns', {'time': ''})} to load without times."
    )
