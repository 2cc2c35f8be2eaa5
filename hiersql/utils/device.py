"""The process-wide choice between the CPU and a CUDA GPU, and the log of where each part ran."""

import ctypes
import logging
import os
from functools import cache
from typing import Literal, get_args

from hiersql.utils.errors import InvalidArgumentError
from hiersql.utils.interface import format_option
from hiersql.utils.logging import logger

type Device = Literal["auto", "cpu", "cuda"]

_device: Device = "auto"
_logged_placements: set[str] = set()


def set_device(device: Device) -> None:
    global _device
    if device not in get_args(Device.__value__):
        raise InvalidArgumentError(f"{format_option('device')} must be auto, cpu or cuda, not {device!r}.")
    if device == "cuda" and not has_gpu():
        raise InvalidArgumentError(
            f"{format_option('device', 'cuda')} needs an NVIDIA GPU and its driver, and this process finds none. "
            f"Check nvidia-smi and CUDA_VISIBLE_DEVICES, or use {format_option('device', 'auto')}."
        )
    _device = device
    _logged_placements.clear()
    if device == "cuda":
        logger.info("Only sasrec and LightGBM can use the GPU. Everything else runs on the CPU.")


def get_device() -> Device:
    return _device


def may_use_gpu() -> bool:
    return _device != "cpu" and has_gpu()


@cache
def has_gpu() -> bool:
    """Ask the CUDA driver, since importing torch takes seconds and LightGBM does not need it."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    except OSError:
        return False
    count = ctypes.c_int()
    return driver.cuInit(0) == 0 and driver.cuDeviceGetCount(ctypes.byref(count)) == 0 and count.value > 0


def log_placement(message: str) -> None:
    """Log where a part runs, once until the next `set_device`."""
    logger.info(message, extra={"is_placement": True})


def _filter_repeated_placement(record: logging.LogRecord) -> bool:
    # As a later filter, it never receives the records that `suppress_logging` drops.
    if not hasattr(record, "is_placement"):
        return True
    is_new = record.msg not in _logged_placements
    _logged_placements.add(record.msg)
    return is_new


logger.addFilter(_filter_repeated_placement)
