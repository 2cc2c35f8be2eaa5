"""The LightGBM adapter: import, deterministic training parameters, and boosters stored as text."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from types import ModuleType
from typing import Any

import numpy as np

from hiersql.models.ensembles.lightgbm_device import get_device_params
from hiersql.utils import parallel, timeout
from hiersql.utils.errors import HiersqlError, InvalidArgumentError

_ROWS_PER_THREAD = 40_000
_FIXED_PARAMS = {
    "deterministic": True,
    # One thread sums each feature's histogram, so no sum depends on the thread count.
    "force_col_wise": True,
    "feature_pre_filter": False,
    "verbosity": -1,
}


def import_lightgbm() -> ModuleType:
    # On a busy machine, OpenMP threads that spin-wait make LightGBM many times slower.
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    try:
        import lightgbm
    except OSError as error:
        raise HiersqlError(
            f"LightGBM cannot be loaded ({error}). Install OpenMP: libgomp on Linux, libomp on macOS."
        ) from error
    return lightgbm


def build_lightgbm_params(params: dict[str, Any], seed: int, example_count: int) -> dict[str, Any]:
    """Return `params` with the settings that make training reproducible on any number of threads."""
    typed_params = {
        name: int(value) if isinstance(value, str) and value.isdecimal() else value
        for name, value in params.items()
    }
    run_params = {"seed": seed % 2**31, "num_threads": _get_thread_count(example_count)}
    if "device_type" not in params:
        typed_params |= get_device_params(import_lightgbm(), example_count)
    return typed_params | _FIXED_PARAMS | run_params


def _get_thread_count(row_count: int) -> int:
    return min(parallel.get_thread_count(), 1 + row_count // _ROWS_PER_THREAD)


@contextmanager
def translate_lightgbm_errors() -> Iterator[ModuleType]:
    """Yield the `lightgbm` module, and raise its errors as `InvalidArgumentError`."""
    lightgbm = import_lightgbm()
    try:
        yield lightgbm
    except lightgbm.basic.LightGBMError as error:
        raise InvalidArgumentError(
            f"LightGBM failed: {str(error).strip()} Check the model parameter `lightgbm`."
        ) from error


def check_deadline(environment: Any) -> None:
    """A LightGBM callback that raises `DeadlineExceededError` after an iteration that ends past the deadline."""
    timeout.check_deadline(timeout.get_deadline())


def train_booster(
    params: dict[str, Any], features: np.ndarray, labels: np.ndarray, weights: np.ndarray
) -> str:
    """Return the model text."""
    with translate_lightgbm_errors() as lightgbm:
        dataset = lightgbm.Dataset(features, labels, weight=weights)
        return serialize_booster(lightgbm.train(params, dataset, callbacks=[check_deadline]))


def serialize_booster(booster: Any) -> str:
    """Return the model text without its `parameters` section, which contains the thread count."""
    return booster.model_to_string().partition("\nparameters:")[0]


@lru_cache(maxsize=4)
def load_booster(model_text: str) -> Any:
    return import_lightgbm().Booster(model_str=model_text)


def predict_booster(model_text: str, features: np.ndarray, raw_score: bool = False) -> np.ndarray:
    thread_count = _get_thread_count(len(features))
    return load_booster(model_text).predict(features, raw_score=raw_score, num_threads=thread_count)
