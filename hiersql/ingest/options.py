"""The types of a source, and the options for reading one."""

import codecs
import math
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol

from hiersql.utils.errors import InvalidArgumentError, make_unknown_name_error
from hiersql.utils.interface import format_option


class Frame(Protocol):
    """A polars, pandas or Arrow frame."""

    @property
    def columns(self) -> Any: ...


type Source = str | os.PathLike[str] | Frame | Sequence[str | os.PathLike[str] | Frame]
# Each role's column, by name or 1-based position. None or an empty name disables the role.
type Columns = Mapping[str, str | int | None]
# The lowest and the highest rating.
type RatingScale = tuple[float, float]

DATE_ORDERS = ("day-first", "month-first", "year-first")
MICROSECONDS_PER_UNIT = {
    "days": 86_400e6,
    "seconds": 1e6,
    "milliseconds": 1e3,
    "microseconds": 1.0,
    "nanoseconds": 1e-3,
}
_DELIMITER_NAMES = {"tab": "\t", "\\t": "\t", "space": " "}


@dataclass(frozen=True)
class ReadOptions:
    """Overrides of what is inferred from a file; None means infer. The field names are stored as JSON."""

    encoding: str | None = None
    delimiter: str | None = None
    header: bool | None = None
    sheet: str | None = None
    date_order: str | None = None
    time_format: str | None = None
    portion_scale: float | None = None
    skip_bad_rows: bool = False
    keep_apostrophes: bool = False  # delimited text has no formula guard to remove
    min_rating: float | None = None
    rating_scale: str | RatingScale | None = None  # "1..5" or (1, 5)
    anonymous_users: str | Sequence[str] | None = None  # "guest,0" or ["guest", "0"]

    def __post_init__(self) -> None:
        if self.encoding is not None:
            try:
                codecs.lookup(self.encoding)
            except LookupError:
                raise make_unknown_name_error(
                    "encoding", self.encoding, ("utf-8", "utf-16", "cp1250", "cp1252")
                ) from None
        if self.delimiter is not None:
            object.__setattr__(self, "delimiter", _DELIMITER_NAMES.get(self.delimiter, self.delimiter))
            if not 1 <= len(self.delimiter.encode()) <= 4 or set(self.delimiter) & set('"\r\n'):
                raise InvalidArgumentError(
                    f"{format_option('delimiter')} takes one to four characters or `tab`, not {self.delimiter!r}."
                )
        if self.date_order not in (None, *DATE_ORDERS):
            raise make_unknown_name_error("date order", str(self.date_order), DATE_ORDERS)
        if self.time_format not in (None, "excel", *MICROSECONDS_PER_UNIT) and "%" not in str(
            self.time_format
        ):
            hint = "A pattern such as %d.%m.%Y works too."
            raise make_unknown_name_error(
                "time format", str(self.time_format), ("excel", *MICROSECONDS_PER_UNIT), hint
            )
        if self.portion_scale is not None and not 0 < self.portion_scale < math.inf:
            raise InvalidArgumentError(
                f"{format_option('portion_scale')} is the value of a complete view, such as 1 or 100, "
                f"not {self.portion_scale!r}."
            )
        highest_rating = (self.get_rating_scale() or (0, math.inf))[1]
        is_number = isinstance(self.min_rating, int | float) and math.isfinite(self.min_rating)
        if self.min_rating is not None and not (is_number and self.min_rating <= highest_rating):
            raise InvalidArgumentError(
                f"{format_option('min_rating')} takes a number on the scale of the ratings, not {self.min_rating!r}."
            )
        object.__setattr__(self, "anonymous_users", self.get_anonymous_users())

    def get_rating_scale(self) -> RatingScale | None:
        if self.rating_scale is None:
            return None
        bounds = self.rating_scale.split("..") if isinstance(self.rating_scale, str) else self.rating_scale
        with suppress(TypeError, ValueError):
            lowest, highest = map(float, bounds)
            if -math.inf < lowest < highest < math.inf:
                return lowest, highest
        raise InvalidArgumentError(
            f"{format_option('rating_scale')} takes the lowest and the highest rating, as in 1..5, "
            f"not {self.rating_scale!r}."
        )

    def get_anonymous_users(self) -> tuple[str, ...] | None:
        ids = self.anonymous_users
        if ids is None:
            return None
        return tuple(filter(None, map(str, ids if isinstance(ids, list | tuple) else str(ids).split(","))))
