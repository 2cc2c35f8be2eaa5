"""Cooperative timeouts, on a clock that can be paused. Parallel jobs and progress bars check the deadline."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_deadline: ContextVar[float] = ContextVar("deadline", default=math.inf)
# The seconds of all finished pauses, and the start of the current one or infinity. One value, so reads are atomic.
_pause_state = (0.0, math.inf)


class DeadlineExceededError(Exception):
    """The deadline of `set_timeout` has passed."""


def get_time() -> float:
    """Return the seconds of a monotonic clock that does not advance while it is paused."""
    paused_seconds, pause_start = _pause_state
    return min(time.monotonic(), pause_start) - paused_seconds


def pause_clock() -> None:
    global _pause_state
    paused_seconds, pause_start = _pause_state
    _pause_state = (paused_seconds, min(time.monotonic(), pause_start))


def resume_clock() -> None:
    global _pause_state
    paused_seconds, pause_start = _pause_state
    _pause_state = (paused_seconds + max(0, time.monotonic() - pause_start), math.inf)


@contextmanager
def set_timeout(seconds: float) -> Iterator[None]:
    token = _deadline.set(get_time() + seconds)
    try:
        yield
    finally:
        _deadline.reset(token)


def get_deadline() -> float:
    """Return the deadline of the current context as a value of `get_time`, or infinity."""
    return _deadline.get()


def check_deadline(deadline: float) -> None:
    if get_time() > deadline:
        raise DeadlineExceededError
