"""Groups of options that several commands share.

A group is a function whose parameters are options. A command's parameter of the type
`Annotated[T, OptionGroup(function)]` expands to those options, and receives the function's return value.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from inspect import Parameter, Signature, signature
from typing import Any, get_args

import typer


@dataclass(frozen=True)
class OptionGroup:
    factory: Callable[..., Any]


def register_command(app: typer.Typer, name: str | None = None) -> Callable[[Callable[..., None]], Any]:
    """Like `app.command`, for a function that has `OptionGroup` parameters."""
    return lambda function: app.command(name or function.__name__.replace("_", "-"))(
        _expand_option_groups(function)
    )


def _expand_option_groups(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return a wrapper of `function` whose signature has each group's options instead of the group."""
    groups: dict[str, Callable[..., Any]] = {}
    parameters: list[Parameter] = []
    for name, parameter in signature(function).parameters.items():
        match get_args(parameter.annotation):
            case (_, OptionGroup(factory)):
                groups[name] = _expand_option_groups(factory)
                parameters += signature(groups[name]).parameters.values()
            case _:
                parameters.append(parameter.replace(kind=Parameter.KEYWORD_ONLY))

    @wraps(function)
    def wrapper(**values: Any) -> Any:
        group_values = {
            name: factory(**{option: values.pop(option) for option in signature(factory).parameters})
            for name, factory in groups.items()
        }
        return function(**values, **group_values)

    # The warehouse is the first argument, but its options belong at the end of the help.
    parameters.sort(
        key=lambda parameter: parameter.name in ("threads", "memory", "engine", "master", "device")
    )
    wrapper.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapper
