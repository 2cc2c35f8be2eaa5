"""The base class of validated, immutable parameter sets."""

from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from hiersql.utils.errors import InvalidArgumentError, make_unknown_name_error

# A field with this `json_schema_extra` is not split at commas into a grid.
FREE_TEXT: dict[str, Any] = {"free_text": True}


class Parameters(BaseModel):
    """Also parses values from strings, so that the command line, project files and Python share one validation."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", defer_build=True, allow_inf_nan=False, ser_json_inf_nan="strings"
    )

    def __init__(self, **values: Any) -> None:
        try:
            super().__init__(**values)
        except ValidationError as error:
            details = error.errors()[0]
            reason = details["msg"].removeprefix("Value error, ")
            if not details["loc"]:
                raise InvalidArgumentError(reason) from None
            name = str(details["loc"][0])
            if details["type"] == "extra_forbidden":
                raise make_unknown_name_error("parameter", name, type(self).model_fields) from None
            value_text = "" if details["type"] == "missing" else f" {details['input']!r}"
            raise InvalidArgumentError(f"Bad {name}{value_text}: {reason}.") from None

    @model_validator(mode="before")
    @classmethod
    def _parse_none_strings(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        return {
            name: None if isinstance(value, str) and value.lower() == "none" else value
            for name, value in values.items()
        }

    def get_explicit_params(self) -> dict[str, Any]:
        """Return the parameters that the caller set, omitting defaults."""
        return {name: getattr(self, name) for name in self.model_fields_set}

    def with_params(self, **changes: Any) -> Self:
        """Return a validated copy with `changes` applied."""
        return type(self)(**self.get_explicit_params() | changes)
