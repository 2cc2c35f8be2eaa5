"""Validation of the ensembles' parameter `lightgbm`. At verbosity=-1, LightGBM silently ignores a misspelt name."""

import re
import warnings
from contextvars import ContextVar
from typing import Annotated, Any

import numpy as np
from pydantic import BeforeValidator

from hiersql.models.ensembles import boosting
from hiersql.models.ensembles.lightgbm_aliases import CANONICAL_NAMES, RESERVED_NAMES
from hiersql.utils.errors import make_unknown_name_error

_captured_messages: ContextVar[list[str] | None] = ContextVar("captured_messages", default=None)


class _CapturingLogger:
    """A logger for `lightgbm.register_logger` that appends to `_captured_messages` while that is set.

    LightGBM has no public way to restore the previous logger, so otherwise this one acts like its default.
    """

    def info(self, message: str) -> None:
        if (messages := _captured_messages.get()) is None:
            print(message)
        else:
            messages.append(message)

    def warning(self, message: str) -> None:
        warnings.warn(message, stacklevel=3)


def is_lightgbm_parameter(name: str) -> bool:
    """Return whether the installed LightGBM parses `name` without logging "Unknown parameter"."""
    # LightGBM joins its parameters into one string, in which a space or "=" would start another.
    if not re.fullmatch(r"[a-z0-9_]+", name):
        return False
    messages: list[str] = []
    with boosting.translate_lightgbm_errors() as lightgbm:
        lightgbm.register_logger(_CapturingLogger())
        token = _captured_messages.set(messages)
        try:
            # An empty value leaves the parameter at its default, and verbosity=0 enables warnings.
            lightgbm.Dataset(np.eye(2), params={name: "", "verbosity": 0, "num_threads": 1}).construct()
        finally:
            _captured_messages.reset(token)
    return not any("Unknown parameter" in message for message in messages)


def _get_canonical_name(name: Any) -> str:
    if name in CANONICAL_NAMES:
        return CANONICAL_NAMES[name]
    # A later LightGBM may have parameters that the static table lacks.
    if isinstance(name, str) and is_lightgbm_parameter(name):
        return name
    raise make_unknown_name_error("LightGBM setting", str(name), CANONICAL_NAMES)


def _parse_lightgbm_parameters(raw_value: Any) -> Any:
    """Return the parameters by canonical name, so that an alias overrides the ensemble's default."""
    if isinstance(raw_value, str):
        assignments = [assignment.strip().partition("=") for assignment in raw_value.split("+")]
        if not all(separator for _, separator, _ in assignments):
            raise ValueError("expected name=value pairs, such as num_leaves=15+learning_rate=0.05")
        raw_value = {name: value for name, _, value in assignments}
    if not raw_value or not isinstance(raw_value, dict):
        return raw_value or {}
    params = {}
    for name, value in raw_value.items():
        canonical_name = _get_canonical_name(name)
        if canonical_name in RESERVED_NAMES:
            raise ValueError(f"{name} is reserved and cannot be changed")
        if canonical_name == "num_iterations" and not (str(value).isdecimal() and int(value) > 0):
            raise ValueError(f"{name} must be a whole number above 0")
        if len(str(value).split()) != 1:
            raise ValueError(f"{name} must be one value, without spaces")
        params[canonical_name] = value
    return params


LightGBMParameters = Annotated[
    dict[str, bool | int | float | str], BeforeValidator(_parse_lightgbm_parameters)
]
