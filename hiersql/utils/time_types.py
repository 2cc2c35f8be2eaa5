"""Pydantic types for timestamp and duration parameters."""

import re
from datetime import UTC, date, datetime, timedelta
from functools import partial
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

_SECONDS_BY_UNIT_PATTERN = {
    "s|secs?|seconds?": 1,
    "m|mins?|minutes?": 60,
    "h|hours?": 3600,
    "d|days?": 86_400,
    "w|weeks?": 604_800,
}


def _parse_duration(value: Any, default_unit: str) -> timedelta:
    """Parse a duration such as 90s, 5m or 4w. A number without a unit is in `default_unit`."""
    if isinstance(value, timedelta):
        return value
    if match := re.fullmatch(r"(\d{1,6}\.?\d*) ?([a-z]*)", str(value).strip().lower()):
        if match[2] == "m" and default_unit == "d":
            raise ValueError("the unit m could mean months or minutes; write it like 30d or 30min")
        for unit_pattern, seconds in _SECONDS_BY_UNIT_PATTERN.items():
            if re.fullmatch(unit_pattern, match[2] or default_unit):
                return timedelta(seconds=float(match[1]) * seconds)
    raise ValueError("write it like 90s, 30min, 12h, 7d or 4w")


def _parse_timestamp(value: Any) -> datetime:
    """Parse an ISO date or time into a naive UTC datetime."""
    try:
        time = datetime.fromisoformat(value.isoformat() if isinstance(value, date) else str(value).strip())
    except ValueError:
        raise ValueError("write it like 2024-12-31 or 2024-12-31T18:00+01:00") from None
    return time.astimezone(UTC).replace(tzinfo=None) if time.tzinfo else time


_DURATION_BOUNDS = Field(gt=timedelta(0), le=timedelta(days=7000))

Timestamp = Annotated[datetime, BeforeValidator(_parse_timestamp)]
Seconds = Annotated[timedelta, _DURATION_BOUNDS, BeforeValidator(partial(_parse_duration, default_unit="s"))]
Days = Annotated[timedelta, _DURATION_BOUNDS, BeforeValidator(partial(_parse_duration, default_unit="d"))]
