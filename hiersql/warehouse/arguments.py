"""Conversion and validation of the arguments that several methods of `Warehouse` share."""

from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import Any

from hiersql.utils.errors import InvalidArgumentError
from hiersql.utils.interface import format_option

type Queries = str | Sequence[str]


def to_distinct_list(value: Any) -> list[Any]:
    """Return the distinct elements of an iterable in order, or a scalar or string as a list of one."""
    if isinstance(value, str) or not isinstance(value, Iterable):
        return [value]
    return list(dict.fromkeys(value))


def format_options(*keywords: str) -> str:
    *leading_options, last_option = map(format_option, keywords)
    return f"{', '.join(leading_options)} or {last_option}"


def validate_seed(seed: Any) -> int:
    if not isinstance(seed, Integral) or not 0 <= int(seed) < 2**31:
        raise InvalidArgumentError(
            f"{format_option('seed')} must be an integer from 0 to {2**31 - 1}, not {seed!r}."
        )
    return int(seed)
