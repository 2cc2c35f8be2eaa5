"""Explicit ratings. A row whose rating is below the threshold becomes an event of weight 0 that counts as seen."""

import json
import math
import re
from typing import Any

from hiersql.db import Session
from hiersql.ingest.options import RatingScale, ReadOptions
from hiersql.utils.errors import HiersqlError
from hiersql.utils.interface import format_option

# The event kind of a dislike. `_hiersql.qualify` names it too.
DISLIKE_EVENT = "low_rating"

# (lowest maximum of a column, top of its scale). A maximum of 3 or 7 fits several scales.
_SCALE_TOPS = ((0, 1), (3.5, 5), (8, 10), (80, 100))
# A smaller share of the ratings is taken for outliers, which do not determine a scale.
_MAX_OUTLIER_SHARE = 0.1
# From this many ratings on, a source with none in the upper half of the stored scale contradicts it.
_MIN_CONTRADICTING_COUNT = 50
_RATING_NAME = re.compile(r"(?<!ope)rating|star(?!t)|overall|score|thumb")

# The number of rows by rating, which is rounded up to a half step.
type Histogram = dict[float, int]


def mark_dislikes(
    db: Session,
    column_description: str,
    options: ReadOptions,
    previous_scale: RatingScale | None,
    previous_min_rating: float | None,
) -> tuple[RatingScale | None, float | None]:
    """Turn the staged rows with a low rating into dislikes. Return the scale and the threshold.

    The scale is None if only `min_rating` is known, and both are None while there is no rating to infer them from.
    """
    scale = options.get_rating_scale()
    if scale is None:
        rows = db.fetch_rows("values/count_ratings")
        histogram = {row["step"]: row["row_count"] for row in rows}
        if previous_min_rating is not None:
            scale = previous_scale
            _check_previous_scale(column_description, histogram, scale)
        elif histogram:
            has_fractions = any(row["has_fractions"] for row in rows)
            scale = _resolve_scale(column_description, histogram, has_fractions, options.min_rating)
    min_rating = options.min_rating
    if min_rating is None:
        min_rating = sum(scale) / 2 if scale and scale != previous_scale else previous_min_rating
    if min_rating is not None:
        lowest, highest = scale or (-math.inf, math.inf)
        db.execute(
            "values/mark_dislikes",
            lowest=lowest,
            highest=highest,
            min_rating=min_rating,
            event=DISLIKE_EVENT,
            reason=f" is outside the scale {lowest:g} to {highest:g} (see {format_option('rating_scale')})",
        )
    return scale, min_rating


def describe_ratings(scale: RatingScale | None, min_rating: float) -> str:
    if scale is None:
        return f"ratings below {min_rating:g} are dislikes"
    unrated_note = " (0 is no rating)" if scale[0] > 0 else ""
    return f"ratings run from {scale[0]:g} to {scale[1]:g}{unrated_note}, and those below {min_rating:g} are dislikes"


def _get_share_above(histogram: Histogram, bound: float) -> float:
    return sum(count for rating, count in histogram.items() if rating > bound) / sum(histogram.values())


def _resolve_scale(
    column_description: str, histogram: Histogram, has_fractions: bool, min_rating: float | None
) -> RatingScale | None:
    """Return the inferred scale, or None if it is ambiguous but `min_rating` is set. Raise if a question remains."""
    lowest, highest = min(histogram), max(histogram)
    scale = _infer_scale(histogram, has_fractions)
    # Under a threshold of at most 1, no real rating is a dislike, so the caller means the zeros.
    if _may_have_unrated_marker(histogram) and (min_rating is None or min_rating > 1):
        top = scale[1] if scale else highest
        raise HiersqlError(
            f"{column_description} is {lowest:g} in {histogram[lowest]:,} of its rows, which may mean no rating. "
            f"Pass {format_option('rating_scale', f'1..{top:g}')} to count them as views, "
            f"or {format_option('rating_scale', f'{lowest:g}..{top:g}')} to count them as dislikes. "
            f"{format_option('min_rating')} sets another threshold than the midpoint."
        )
    if min_rating is not None:
        return scale if scale and min_rating <= scale[1] else None
    if scale is None:
        raise HiersqlError(
            f"{column_description} runs from about {lowest:g} to {highest:g}, which leaves its scale ambiguous. "
            f"Pass {format_option('min_rating')}, the lowest rating that is no dislike, "
            f"or {format_option('rating_scale', 'LOWEST..HIGHEST')}. "
            f"To count every row as a view, pass {format_option('columns', {'rating': ''})}."
        )
    return scale


def _infer_scale(histogram: Histogram, has_fractions: bool) -> RatingScale | None:
    lowest, highest = min(histogram), max(histogram)
    if lowest < 0:
        bound = float(math.ceil(max(highest, -lowest)))
        return (-bound, bound) if abs(highest + lowest) <= 0.2 * bound else None
    top = next((top for min_highest, top in _SCALE_TOPS if min_highest <= highest <= top), None)
    if top is None or _get_share_above(histogram, top / 2) < _MAX_OUTLIER_SHARE:
        return None
    if top in (1, 100):
        return 0.0, float(top)
    # Users give whole or half stars. 4.3 is rather the item's average.
    if has_fractions:
        return None
    has_half_steps = any(rating % 1 for rating in histogram)
    return min(lowest, 0.5 if has_half_steps else 1.0), float(top)


def _may_have_unrated_marker(histogram: Histogram) -> bool:
    """Return whether the lowest value is -1 or 0, and is outside the usual scale or too frequent for a rating."""
    lowest, highest = min(histogram), max(histogram)
    if lowest not in (-1, 0) or highest <= 1:
        return False
    low_count = sum(count for rating, count in histogram.items() if 0 < rating <= highest / 5)
    return lowest < 0 or highest <= 5 or histogram[lowest] > max(1, low_count)


def _check_previous_scale(column_description: str, histogram: Histogram, scale: RatingScale | None) -> None:
    if not (histogram and scale):
        return
    is_too_low = sum(histogram.values()) >= _MIN_CONTRADICTING_COUNT and 0 < max(histogram) <= scale[1] / 2
    if is_too_low or _get_share_above(histogram, scale[1]) > _MAX_OUTLIER_SHARE:
        raise HiersqlError(
            f"{column_description} has the maximum {max(histogram):g}, but earlier ratings ran from {scale[0]:g} to "
            f"{scale[1]:g}. Pass its scale as {format_option('rating_scale', 'LOWEST..HIGHEST')}."
        )


def has_rating_name(header_signature: str) -> bool:
    return bool(_RATING_NAME.search(header_signature))


def has_ignored_ratings(load: dict[str, Any]) -> bool:
    """Return whether a row of `_hiersql.loads` had a column of ratings, and counted each as a view."""
    return json.loads(load["columns"]).get("rating") == "" and has_rating_name(load["header"])


def check_consistent_ratings(
    load: dict[str, Any],
    previous_loads: list[dict[str, Any]],
    is_column_explicit: bool,
    is_scale_explicit: bool,
) -> None:
    """Raise if a rating would mean something else in `load` than in one of `previous_loads`."""
    for previous in previous_loads:
        has_same_header = previous["header"] == load["header"]
        if load["min_rating"] is None:
            is_conflict = has_same_header and previous["min_rating"] is not None and has_ignored_ratings(load)
        elif previous["min_rating"] is None:
            is_conflict = has_ignored_ratings(previous) and (has_same_header or not is_column_explicit)
        else:
            # Another file may have a scale with another top, if the caller states it.
            is_other_scale = (
                is_scale_explicit
                and _get_scale_top(previous) != _get_scale_top(load)
                and not (load.get("signature") and previous["source"] == load["source"])
            )
            is_conflict = not is_other_scale and _describe_load(previous) != _describe_load(load)
        if is_conflict:
            raise HiersqlError(
                f"In {load['source']}, {_describe_load(load)}. In an earlier load of {previous['source']}, "
                f"{_describe_load(previous)}. Pass {_format_rating_options(previous)} to read them alike, "
                f"or load all interactions again with {format_option('replace', True)}."
            )


def _get_scale_top(load: dict[str, Any]) -> float | None:
    return load["rating_scale"] and load["rating_scale"][1]


def _describe_load(load: dict[str, Any]) -> str:
    if load["min_rating"] is None:
        return "every rating counts as a view"
    return describe_ratings(load["rating_scale"], load["min_rating"])


def _format_rating_options(load: dict[str, Any]) -> str:
    if load["min_rating"] is None:
        return format_option("columns", {"rating": ""})
    threshold_option = format_option("min_rating", load["min_rating"])
    if load["rating_scale"] is None:
        return threshold_option
    return (
        f"{format_option('rating_scale', '{:g}..{:g}'.format(*load['rating_scale']))} and {threshold_option}"
    )
