"""Errors as JSON responses. A client's error names its parameter, and no other error's text reaches a client."""

import re
from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError
from starlette.responses import JSONResponse

from hiersql.utils.errors import HiersqlError

_MAX_QUOTED_LENGTH = 100
# The macros raise in SQL, so only its text identifies an error: its start, its status, and the possible parameters.
_CALL_ERRORS = (
    (r"Unknown segment ", 404, ("id", "within")),
    (r"Unknown (title|item) ", 404, ("id",)),
    (r"Unknown target ", 404, ("target",)),
    (r"Unknown recommender ", 404, ("scored_by", "row_recommender")),
    (r"Unknown attribute ", 422, ("user_attributes",)),
    (r"Several segments ", 422, ("within",)),
    (r"Several titles ", 422, ("id",)),
    (r"'.*' does not recommend items", 422, ("scored_by",)),
    (r"A page has ", 422, ("rows",)),
)


class RequestError(Exception):
    def __init__(
        self,
        status: int,
        message: str,
        parameter: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.response = JSONResponse({"error": message, "parameter": parameter}, status, headers)


def translate_validation_error(error: ValidationError, valid_names: list[str]) -> RequestError:
    # A mistyped name also makes the right one missing, but only the former has a useful message.
    details = min(error.errors(), key=lambda details: details["type"] != "extra_forbidden")
    name = str(details["loc"][0])[:_MAX_QUOTED_LENGTH]
    if details["type"] == "extra_forbidden":
        return RequestError(422, f"Unknown parameter {name!r}. Choose from: {', '.join(valid_names)}.", name)
    if details["type"] == "missing":
        return RequestError(422, f"The parameter {name} is required.", name)
    if details["type"] == "too_long":
        return RequestError(422, f"Bad {name}: pass at most {details['ctx']['max_length']} values.", name)
    return RequestError(422, f"Bad {name}: {details['msg'].removeprefix('Value error, ')}.", name)


def translate_call_error(error: HiersqlError, arguments: Mapping[str, Any]) -> RequestError | None:
    """Return the response to an error that `arguments` caused, or None if it is the server's."""
    message = str(error)
    for pattern, status, parameters in _CALL_ERRORS:
        if re.match(pattern, message) and (names := [name for name in parameters if name in arguments]):
            name = next((name for name in names if _quotes_value(message, arguments[name])), names[-1])
            return RequestError(status, f"Bad {name}: {message}", name)
    return None


def _quotes_value(message: str, value: Any) -> bool:
    return any(f"'{text}'" in message for text in (value if isinstance(value, tuple) else [value]))
