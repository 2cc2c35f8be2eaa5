"""Search spaces of the parameters whose name has one meaning in every model, custom models included.

`half_life` and `window` are durations in days. None for `factors`, `l2` or `regularization` is a default that
depends on the data. A model declares its other parameters in `Model.get_search_space`.
"""

import math

from hiersql.data.dataset import MICROSECONDS_PER_DAY, Data
from hiersql.models.base import Model, SearchSpace
from hiersql.models.regularization import estimate_matrix_noise_level

_NEIGHBOR_COUNTS = (5, 10, 20, 50, 100, 200, 500, 1000, 2000)
_MAX_NEIGHBOR_WEIGHTS = 25_000_000
_DURATION_PARAMETERS = ("half_life", "window")
_DURATION_DAYS = (1, 3, 7, 14, 30, 60, 120, 240, 500, 1000, 2000)
_PENALTY_PARAMETERS = ("l2", "regularization")
_PENALTY_MULTIPLIERS = (0.03, 0.1, 0.2, 0.45, 2.2, 5, 10)


def estimate_data_dependent_defaults(data: Data) -> dict[str, float]:
    """Return, by parameter name, the approximate value that None resolves to on `data`."""
    noise_level = estimate_matrix_noise_level(data.ratings)
    return {
        "factors": min(63, math.sqrt(min(data.ratings.shape))),
        "l2": noise_level**2,
        "regularization": noise_level / 2,
    }


def get_neighbor_search_space(model: Model, data: Data) -> SearchSpace:
    """Return the values of `k` for which the title-by-title weights stay within `_MAX_NEIGHBOR_WEIGHTS`."""
    if not model.supports_k_truncation:
        return {}
    return {"k": tuple(k for k in _NEIGHBOR_COUNTS if k * len(data.title_keys) <= _MAX_NEIGHBOR_WEIGHTS)}


def get_duration_search_space(model: Model, data: Data) -> SearchSpace:
    """Return durations between 1/400 of the time span of `data` and all of it."""
    if not data.has_times:
        return {}
    span_days = (data.now - data.loader.earliest_time) / MICROSECONDS_PER_DAY
    durations = tuple(days for days in _DURATION_DAYS if span_days / 400 < days < span_days)
    return {name: durations for name in _DURATION_PARAMETERS if name in type(model).model_fields}


def get_penalty_search_space(model: Model, estimated_defaults: dict[str, float]) -> SearchSpace:
    """Return multiples of the estimated default, to two significant digits, for each penalty that is None."""
    return {
        name: tuple(float(f"{estimated_defaults[name] * scale:.2g}") for scale in _PENALTY_MULTIPLIERS)
        for name in _PENALTY_PARAMETERS
        if getattr(model, name, 0) is None
    }
