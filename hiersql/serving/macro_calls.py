"""A call of a public serving macro, from the arguments of its Python twin."""

from typing import Any, NamedTuple

from hiersql.db import Sql, quote_identifier
from hiersql.serving.request_arguments import to_id, to_ids, to_user_attributes, validate_top_n

_ID_PARAMETERS = ("user", "user_id", "id")
_ID_LIST_PARAMETERS = ("item_ids", "recent", "within", "exclude")
# These have no default in SQL.
_REQUIRED_PARAMETERS = ("user", "id", "item_ids")


class MacroCall(NamedTuple):
    """`values` are the keywords of the statement `serving_requests/call_macro`."""

    values: dict[str, Any]

    @staticmethod
    def from_arguments(macro: str, /, **arguments: Any) -> MacroCall:
        """Every argument is bound. An empty optional one is omitted, since even a NULL may lengthen the plan."""
        values: dict[str, Any] = {}
        expressions = []
        for parameter, raw_value in arguments.items():
            value = _convert_argument(parameter, raw_value)
            if value in (None, []) and parameter not in _REQUIRED_PARAMETERS:
                continue
            if parameter == "user_attributes":
                values |= {"attribute_names": list(value), "attribute_values": list(value.values())}
                expression = "map($attribute_names, $attribute_values)"
            else:
                values[parameter] = value
                expression = f"${parameter}"
            expressions.append(
                f"{quote_identifier('n' if parameter == 'top_n' else parameter)} := {expression}"
            )
        return MacroCall(
            values | {"macro": quote_identifier(macro), "arguments": Sql(", ".join(expressions))}
        )


def _convert_argument(parameter: str, value: Any) -> Any:
    if parameter in _ID_PARAMETERS:
        return to_id(value, parameter)
    if parameter in _ID_LIST_PARAMETERS:
        return list(to_ids(value, parameter))
    if parameter == "user_attributes":
        return to_user_attributes(value)
    return validate_top_n(value) if parameter == "top_n" and value is not None else value
