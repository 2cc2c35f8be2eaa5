"""Conversion of the arguments of a serving request, for every interface. Ids become text, as they are stored."""

from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any

from hiersql.utils.errors import InvalidArgumentError
from hiersql.utils.interface import format_option

_MAX_TOP_N = 2**63 - 1


def to_id(value: Any, parameter: str) -> str | None:
    """Return one id as text, or None for None."""
    if value is None or isinstance(value, str):
        return value
    from hiersql.ingest.frames import is_rounded, to_id_text

    if _is_collection(value):
        raise InvalidArgumentError(f"{format_option(parameter)} takes one id, not a {type(value).__name__}.")
    if is_rounded(value):
        raise InvalidArgumentError(
            f"The id {value} in {format_option(parameter)} was rounded as a float. Pass ids as text."
        )
    return to_id_text(value)


def to_ids(values: Any, parameter: str) -> tuple[str, ...]:
    """Return one id or an iterable of ids as text, in order and with repeats. None is skipped."""
    if values is None or (type(values) is tuple and not values):
        return ()
    ids = (to_id(value, parameter) for value in (values if _is_collection(values) else [values]))
    return tuple(id for id in ids if id is not None)


def to_user_attributes(values: Any) -> dict[str, str] | None:
    """Return `user_attributes` with text values, or None if there are none. A value of None is skipped."""
    if values is None:
        return None
    if not isinstance(values, Mapping) or any(map(_is_collection, values.values())):
        raise InvalidArgumentError(
            f"{format_option('user_attributes')} maps each column of the users table to one value, "
            f"as in {format_option('user_attributes', {'max_age': 7})}."
        )
    attributes = {
        str(name): str(value).lower() if isinstance(value, bool) else str(value)
        for name, value in values.items()
        if value is not None
    }
    return attributes or None


def validate_top_n(top_n: Any) -> int:
    if not (type(top_n) is int or isinstance(top_n, Integral)):
        raise InvalidArgumentError(f"Bad {format_option('top_n')} {top_n!r}: it must be an integer.")
    if top_n < 1:
        raise InvalidArgumentError(f"Bad {format_option('top_n')} {top_n}: it must be at least 1.")
    return min(int(top_n), _MAX_TOP_N)


def _is_collection(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes)
