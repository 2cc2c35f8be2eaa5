"""Conversion of staged portions to the range 0 to 1. The scale is inferred once per column."""

import math
from typing import Any

from hiersql.db import Session
from hiersql.ingest.options import ReadOptions
from hiersql.ingest.roles import parse_unit_seconds
from hiersql.utils.errors import HiersqlError
from hiersql.utils.interface import format_option

# On an inferred scale, a larger portion is more likely an error than a rewatch.
_MAX_INFERRED_PORTION = 10.0
# The largest share of portions above 2 that rewatches explain, by how many of the two columns have a known unit.
_MAX_REWATCH_SHARES = (0.2, 0.1, 0.5)
# A duration below this may be minutes as well as seconds.
_MAX_MINUTES = 300


def scale_portions(
    db: Session, column_description: str, options: ReadOptions, previous_scale: float | None
) -> float | None:
    """Divide the staged portions by their scale, and return it. Return None if no value is a unitless number."""
    profile = db.fetch_rows("values/profile_portions")[0]
    scale = None
    if profile["value_count"]:
        scale = options.portion_scale or _infer_scale(column_description, profile, previous_scale)
    if scale not in (None, 1):
        db.execute("values/scale_portions", scale=scale)
    _mark_invalid_portions(db, math.inf if options.portion_scale else _MAX_INFERRED_PORTION)
    return scale


def _infer_scale(column_description: str, profile: dict[str, Any], previous_scale: float | None) -> float:
    value_count = profile["value_count"]
    max_portion = profile["max_portion"]
    is_mostly_above_one = 2 * profile["above_one_count"] > value_count
    if max_portion <= 2 or (not is_mostly_above_one and 10 * profile["above_two_count"] <= value_count):
        scale = 1.0
    elif is_mostly_above_one and max_portion >= 80 and 4 * profile["above_hundred_count"] <= value_count:
        scale = 100.0
    else:
        scale = None
    hint = f"Pass {format_option('portion_scale')}, the value of a complete view (1 or 100)"
    if previous_scale is None:
        if scale is None:
            raise HiersqlError(
                f"{column_description} has the maximum {max_portion:g}, so it is neither a share nor a percentage. "
                f"{hint}, or {format_option('columns', {'duration': 'NAME'})} if it is the time watched."
            )
        return scale
    matches_previous_scale = (
        previous_scale > 1
        and max_portion <= 2 * previous_scale
        and (scale != 1 or profile["are_all_integers"])
    )
    if scale == previous_scale or matches_previous_scale:
        return previous_scale
    raise HiersqlError(
        f"{column_description} has the maximum {max_portion:g}, "
        f"but earlier portions ranged from 0 to {previous_scale:g}. {hint}."
    )


def divide_watched(
    db: Session, source_name: str, watched_column: str, duration_column: str, options: ReadOptions
) -> None:
    """Compute portion = watched / duration. Column names state the units; a name without one has the other's."""
    stated_watched_unit = parse_unit_seconds(watched_column)
    stated_duration_unit = parse_unit_seconds(duration_column)
    watched_unit = stated_watched_unit or stated_duration_unit or 1.0
    duration_unit = (stated_duration_unit or watched_unit) * (options.portion_scale or 1)
    formats = db.fetch_rows("values/divide_watched", watched_unit=watched_unit, duration_unit=duration_unit)[
        0
    ]
    is_watched_unit_known = bool(stated_watched_unit or formats["is_watched_formatted"])
    is_duration_unit_known = bool(stated_duration_unit or formats["is_duration_formatted"])
    # Beside 0:45:00, a unitless number is only assumed to be seconds, so the plausibility check is stricter.
    is_unit_assumed = formats["has_mixed_formats"] and not (stated_watched_unit or stated_duration_unit)
    may_be_minutes = is_unit_assumed and not is_duration_unit_known and formats["max_duration"] < _MAX_MINUTES
    profile = db.fetch_rows("values/profile_portions")[0]
    max_rewatch_share = _MAX_REWATCH_SHARES[is_watched_unit_known + is_duration_unit_known]
    is_too_large = profile["above_two_count"] > max_rewatch_share * profile["value_count"] or (
        is_unit_assumed and 2 * profile["above_one_count"] > profile["value_count"]
    )
    is_too_small = (is_unit_assumed or profile["value_count"] > 20) and profile["max_portion"] < 0.05
    if (is_too_large or is_too_small or may_be_minutes) and not options.portion_scale:
        raise HiersqlError(
            f"{source_name}: {watched_column!r} and {duration_column!r} may be in different units. "
            f"Pass {format_option('portion_scale')}, their ratio for a complete view: "
            "60 for seconds or H:MM:SS watched of a duration in minutes, and 1 for the same unit."
        )
    _mark_invalid_portions(db, math.inf)


def _mark_invalid_portions(db: Session, max_portion: float) -> None:
    db.execute(
        "values/mark_invalid_portions", max_portion=max_portion, scale_option=format_option("portion_scale")
    )
