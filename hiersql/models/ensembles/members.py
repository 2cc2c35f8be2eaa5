"""The ensembles' parameter `members`: parsing, serialisation and display names."""

import re
from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import BeforeValidator, PlainSerializer

from hiersql.models import get_model_class
from hiersql.models.base import Model

# The parameters that a member inherits from its ensemble.
INHERITED_PARAMETERS = frozenset(Model.model_fields) - {"beta"}
_SYNTAX_HINT = "write members like popular+als(factors=32)+rp3beta(k=500 beta=0.25)"
_MEMBER_PATTERN = re.compile(r"\s*(?P<model>[^\s()]+)\s*(?:\((?P<params>.*)\))?\s*", re.DOTALL)


def serialize_member(member: Model) -> dict[str, Any]:
    return {"model": member.name} | member.model_dump(mode="json", exclude=set(INHERITED_PARAMETERS))


def get_member_names(members: Sequence[Model]) -> list[str]:
    """Return each member's model name, with the parameters that differ among the members of that model."""
    configs = [serialize_member(member) for member in members]
    names = []
    for config in configs:
        model_name = config["model"]
        same_model_configs = [other for other in configs if other["model"] == model_name]
        differing_params = [
            f"{name}={value}"
            for name, value in config.items()
            if any(other[name] != value for other in same_model_configs)
        ]
        names.append(f"{model_name}({' '.join(differing_params)})" if differing_params else model_name)
    return names


def parse_members(raw_value: Any) -> tuple[Model, ...]:
    """Return the distinct members of text such as "popular+als(factors=32)", of one member, or of a list."""
    if isinstance(raw_value, str):
        raw_value = _split_outside_parentheses(raw_value, "+")
    if not isinstance(raw_value, list | tuple):
        raw_value = [raw_value]
    distinct_members = {repr(serialize_member(member)): member for member in map(_parse_member, raw_value)}
    if not distinct_members:
        raise ValueError(f"name at least one model, and {_SYNTAX_HINT}")
    return tuple(distinct_members.values())


def _parse_member(raw_value: Any) -> Model:
    if isinstance(raw_value, Model):
        return raw_value
    if isinstance(raw_value, str) and (match := _MEMBER_PATTERN.fullmatch(raw_value)):
        assignments = [
            token.partition("=") for token in _split_outside_parentheses(match["params"] or "", " ")
        ]
        if all(separator for _, separator, _ in assignments):
            raw_value = {"model": match["model"]} | {name: value for name, _, value in assignments}
    if not isinstance(raw_value, dict) or "model" not in raw_value:
        raise ValueError(_SYNTAX_HINT)
    if inherited_names := sorted(INHERITED_PARAMETERS & set(raw_value)):
        raise ValueError(f"members inherit {inherited_names[0]} from their ensemble, so set it there")
    params = {name: value for name, value in raw_value.items() if name != "model"}
    return get_model_class(raw_value["model"])(**params)


def _split_outside_parentheses(text: str, separator: str) -> list[str]:
    """Return the non-empty stripped tokens between the separators at parenthesis depth 0."""
    tokens = []
    depth = start = 0
    for index, character in enumerate(text):
        depth += (character == "(") - (character == ")")
        if character == separator and depth == 0:
            tokens.append(text[start:index].strip())
            start = index + 1
    tokens.append(text[start:].strip())
    return [token for token in tokens if token]


Members = Annotated[
    tuple[Model, ...],
    BeforeValidator(parse_members),
    PlainSerializer(lambda members: [serialize_member(member) for member in members]),
]
