"""The exceptions that hiersql raises to its users."""

from collections.abc import Iterable
from difflib import get_close_matches

from hiersql.utils.urls import redact_passwords

_MAX_LISTED_NAMES = 20


class HiersqlError(Exception):
    """An error that the user can fix. Its message names the cause and the remedy, and never a password."""

    def __init__(self, message: str = "") -> None:
        super().__init__(redact_passwords(message))


class InvalidArgumentError(HiersqlError):
    """An argument has an invalid value, or conflicts with another."""


class NotFoundError(HiersqlError):
    """A file, recommender, target, run or other named object does not exist."""


class WarehouseLockedError(HiersqlError):
    """Another connection or process holds the warehouse's file lock."""


def make_unknown_name_error(
    noun: str, name: str, valid_names: Iterable[str], hint: str = ""
) -> NotFoundError:
    """Return the error for the unknown `name` of a `noun`, suggesting the closest of `valid_names`."""
    choices = sorted(valid_names)
    choice_by_casefold = {choice.casefold(): choice for choice in choices}
    if matches := get_close_matches(name.casefold(), choice_by_casefold, n=1):
        suggestion = f"Did you mean {choice_by_casefold[matches[0]]!r}?"
    elif choices:
        ellipsis = ", …" if len(choices) > _MAX_LISTED_NAMES else ""
        suggestion = f"Choose from: {', '.join(choices[:_MAX_LISTED_NAMES])}{ellipsis}."
    else:
        suggestion = f"No {noun.removesuffix(':')} exists."
    return NotFoundError(f"Unknown {noun} {name!r}. {suggestion} {hint}".strip())
