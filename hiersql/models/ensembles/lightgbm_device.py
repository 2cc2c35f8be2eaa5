"""The device on which LightGBM trains. Prediction always runs on the CPU."""

from functools import cache
from types import ModuleType

import numpy as np

from hiersql.utils import device

# With fewer examples, `auto` keeps the CPU, whose result is reproducible and which needs no start-up.
MIN_GPU_EXAMPLES = 1_000_000


def get_device_params(lightgbm: ModuleType, example_count: int) -> dict[str, str]:
    """Return the parameters that select the GPU, if the device option and this build of LightGBM allow it."""
    if (device.get_device() == "auto" and example_count < MIN_GPU_EXAMPLES) or not device.may_use_gpu():
        return {}
    if (device_type := _find_device_type(lightgbm)) is None:
        device.log_placement("LightGBM trains on the CPU, since the installed build cannot use this GPU.")
        return {}
    device.log_placement(f"LightGBM trains on the GPU, with device_type={device_type}.")
    return {"device_type": device_type}


@cache
def _find_device_type(lightgbm: ModuleType) -> str | None:
    """Try the CUDA and the OpenCL implementation. LightGBM has no API that tells which a build has."""
    for device_type in ("cuda", "gpu"):
        dataset = lightgbm.Dataset(np.arange(100.0)[:, None], np.arange(100.0))
        try:
            lightgbm.train({"device_type": device_type, "verbosity": -1, "num_threads": 1}, dataset, 1)
        except lightgbm.basic.LightGBMError:
            continue
        return device_type
    return None
