"""Build model configurations, singly or as a grid, from model names and parameter values."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import product
from typing import Any, get_args, get_origin

import numpy as np
from pydantic.fields import FieldInfo

from hiersql.models import get_model_class
from hiersql.models.base import Model
from hiersql.utils.errors import InvalidArgumentError, make_unknown_name_error
from hiersql.utils.interface import format_command
from hiersql.utils.parameters import FREE_TEXT

MAX_GRID_SIZE = 10_000
_COMMA_OUTSIDE_PARENTHESES = re.compile(r",(?![^()]*\))")

Models = str | Model | Iterable[str | Model]


def create_config(model: str | Model | type[Model], params: Mapping[str, Any]) -> Model:
    """Return `model`, which is a name, a class or a configuration, with `params` applied."""
    if isinstance(model, Model):
        return model.with_params(**params)
    model_class = get_model_class(model) if isinstance(model, str) else model
    return model_class(**params)


def expand_grid(models: Models, params: Mapping[str, Any]) -> list[Model]:
    """Return a configuration for each model and each combination of the `params` that it accepts.

    A list or a comma-separated string gives several values. A parameter that no model accepts is an error.
    """
    model_list = parse_model_list(models)
    grids = get_parameter_values(model_list, params)
    config_count = sum(math.prod(map(len, grid.values())) for grid in grids)
    if config_count > MAX_GRID_SIZE:
        raise InvalidArgumentError(
            f"The grid has {config_count:,} configurations, and the limit is {MAX_GRID_SIZE:,}. "
            f"Pass fewer values, or search them with {format_command('tune')}."
        )
    configs = [
        create_config(model, dict(zip(grid, combination, strict=True)))
        for model, grid in zip(model_list, grids, strict=True)
        for combination in product(*grid.values())
    ]
    return [
        config.with_default_members([other for other in configs if other.name != config.name])
        for config in configs
    ]


def get_parameter_values(
    models: Sequence[str | Model], params: Mapping[str, Any]
) -> list[dict[str, list[Any]]]:
    """Return, for each model, the list of values of each of the `params` that it accepts."""
    model_classes = [get_model_class(model) if isinstance(model, str) else type(model) for model in models]
    fields_by_model = [model_class.model_fields for model_class in model_classes]
    all_fields = {name: field for fields in fields_by_model for name, field in fields.items()}
    for name in params.keys() - all_fields.keys():
        raise make_unknown_name_error("parameter", name, all_fields)
    grid = {name: _parse_grid_values(name, value, all_fields[name]) for name, value in params.items()}
    return [{name: values for name, values in grid.items() if name in fields} for fields in fields_by_model]


def parse_model_list(models: Models) -> list[str | Model]:
    """Return a list of names and configurations. A string is split at commas, and a class is instantiated."""
    if isinstance(models, str):
        return [name.strip() for name in models.split(",")]
    if isinstance(models, Model | type):
        models = [models]
    model_list: list[str | Model] = [model() if isinstance(model, type) else model for model in models]
    if not model_list:
        raise InvalidArgumentError("Name at least one model, such as item_knn.")
    return model_list


def _parse_grid_values(name: str, value: Any, field: FieldInfo) -> list[Any]:
    if isinstance(value, str) and field.json_schema_extra != FREE_TEXT:
        return [part.strip() for part in _COMMA_OUTSIDE_PARENTHESES.split(value)]
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if not isinstance(value, list | range):
        return [value]
    # One value of a parameter such as `deny` is itself a list, so only a list of lists is a grid.
    is_list_parameter = tuple in map(get_origin, (field.annotation, *get_args(field.annotation)))
    is_nested = bool(value) and all(isinstance(element, list | tuple) for element in value)
    if is_list_parameter and not is_nested:
        return [value]
    if not value:
        raise InvalidArgumentError(f"The list of values for {name} is empty. Pass at least one.")
    return list(value)
