"""How the work of a backend compares with that of this process, from which `tune` extrapolates its trials."""

import math
from typing import NamedTuple


class BackendCapacity(NamedTuple):
    """The defaults describe the local backend."""

    rank_scale: float = 1  # the duration of ranking, relative to that in this process
    stores_candidates: bool = True  # whether a refit computes the stored lists of all users
    max_search_interactions: float = math.inf  # that this process can hold


class BackendFit(NamedTuple):
    """One model's fit to all data. The defaults describe the local backend."""

    scale: float = 1  # its duration, relative to that in this process
    overhead_seconds: float = 0
    refusal: str | None = None  # why the backend cannot run it, in which case `overhead_seconds` is infinite


LOCAL_CAPACITY = BackendCapacity()
LOCAL_FIT = BackendFit()
