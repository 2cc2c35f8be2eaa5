"""The search grid of a model: an ordered range of values per parameter."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from hiersql.data.dataset import Data
from hiersql.models import search_conventions
from hiersql.models.base import Model, RatingParameters

_SEGMENT_RATING_SCALES = (0.01, 0.03, 0.1, 0.2, 0.35, 0.6, 1, 2, 4)


class ParameterRange(NamedTuple):
    """Values ordered so that adjacent ones give similar results, and the index at which the search starts."""

    values: list[Any]
    start_index: int = 0


def build_parameter_ranges(
    model: Model, explicit_values: Mapping[str, list[Any]], data: Data, for_balance: bool
) -> dict[str, ParameterRange]:
    """Return the ranges of `model`, which must have its target's defaults applied.

    `explicit_values` replace a parameter's built-in range. `for_balance` limits the search to the parameters that
    change the shares of items and segments. The order of the result determines the order of the search.
    """
    model_space = model.get_search_space(data)
    estimated_defaults = search_conventions.estimate_data_dependent_defaults(data)
    search_space = {"beta": model_space["beta"]} if "beta" in model_space else {}
    search_space |= search_conventions.get_neighbor_search_space(model, data)
    if not for_balance:
        search_space |= search_conventions.get_duration_search_space(model, data)
        search_space |= model_space
        search_space |= search_conventions.get_penalty_search_space(model, estimated_defaults)
    has_segments = bool((data.title_keys < 0).any())
    if model.uses_rating_values and has_segments:
        search_space["c"] = _SEGMENT_RATING_SCALES
    ranges = {
        name: _build_range(getattr(model, name), values, estimated_defaults.get(name, math.inf))
        for name, values in search_space.items()
    }
    if model.uses_rating_values and not for_balance and (has_segments or np.ptp(data.ratings.data) > 0):
        aggregations = ["sum", "log", "mean", "constant"] if has_segments else ["sum", "constant"]
        ranges["aggregation"] = ParameterRange(list(dict.fromkeys([model.aggregation, *aggregations])))
    # The target's defaults set every rating parameter, so those are searched although they are set.
    fixed_names = model.model_fields_set - set(RatingParameters.model_fields)
    ranges = {name: value_range for name, value_range in ranges.items() if name not in fixed_names}
    return ranges | {name: ParameterRange(values) for name, values in explicit_values.items()}


def _build_range(
    default: float | None, values: tuple[float | None, ...], none_sort_key: float
) -> ParameterRange:
    """Return the sorted union of `values` and `default`, starting at `default`."""
    sorted_values = sorted({default, *values}, key=lambda value: none_sort_key if value is None else value)
    return ParameterRange(sorted_values, sorted_values.index(default))
