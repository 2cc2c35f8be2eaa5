"""Arguments and commands in messages, spelled as the caller writes them: as Python, or as on the command line."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from hiersql.utils import timeout

# The options that are not their keyword with dashes.
_OPTION_BY_KEYWORD = {
    "arms": "--arm",
    "columns": "--column",
    "event_weights": "--event-weight",
    "source": "--from",
    "subsets": "--subset",
    "user_attributes": "--user-attribute",
}

# Not a ContextVar, since worker threads format messages too.
_is_command_line = False
_command_start_time = 0.0
# Whether a command runs a project file, whose keys are Python's keywords.
_is_project_command = False


def is_command_line() -> bool:
    return _is_command_line


def get_start_time() -> float:
    """Return the `timeout.get_time` at which the command started, or in Python the current one."""
    return _command_start_time if _is_command_line else timeout.get_time()


@contextmanager
def set_interface(*, is_command_line: bool) -> Iterator[None]:
    global _is_command_line, _is_project_command, _command_start_time
    _command_start_time = timeout.get_time()
    previous = _is_command_line, _is_project_command
    _is_command_line, _is_project_command = is_command_line, _is_command_line and not is_command_line
    try:
        yield
    finally:
        _is_command_line, _is_project_command = previous


def format_option(keyword: str, value: Any = None) -> str:
    """Return an argument of a `Warehouse` method, with its `value` unless that is None.

    | arguments | Python | command line |
    | --- | --- | --- |
    | "top_n" | top_n | --top-n |
    | "append", True | append=True | --append |
    | "protocol", "time" | protocol='time' | --protocol time |
    | "columns", {"item": "NAME"} | columns={'item': 'NAME'} | --column item=NAME |
    """
    if _is_project_command and value is None:
        return f"`{keyword}`"
    if not _is_command_line:
        return keyword if value is None else f"{keyword}={value!r}"
    option = _OPTION_BY_KEYWORD.get(keyword, "--" + keyword.replace("_", "-"))
    if value is None or value is True:
        return option
    if value is False:
        return f"--no-{option[2:]}"
    if isinstance(value, Mapping):
        return " ".join(f"{option} {name}={entry}" for name, entry in value.items())
    return f"{option} {value}"


def format_command(method: str) -> str:
    """Return a `Warehouse` method such as "campaign_send" as `campaign_send()` or `hiersql campaign send`."""
    return f"`hiersql {method.replace('_', ' ')}`" if _is_command_line else f"`{method}()`"
