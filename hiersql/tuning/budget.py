"""The time limit of a whole `tune` command."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import copy_context

from numba.core import event

from hiersql.utils import timeout
from hiersql.utils.interface import format_option
from hiersql.utils.logging import logger

# The search plans to end at the budget. A winner is rejected only if it would end after this multiple of it.
_MAX_BUDGET_MULTIPLE = 1.1
# The minimum duration is logged again only if its estimate has grown by this factor, and by these seconds.
_MIN_REVISION_FACTOR = 1.2
_MIN_REVISION_SECONDS = 2


class Budget:
    """`seconds` from `start_time`, a value of `timeout.get_time`."""

    def __init__(self, seconds: float, start_time: float) -> None:
        self.seconds = seconds
        self.start_time = start_time
        self._logged_minimum_seconds = -math.inf

    @property
    def elapsed_seconds(self) -> float:
        return timeout.get_time() - self.start_time

    @property
    def remaining_seconds(self) -> float:
        return self.seconds - self.elapsed_seconds

    @property
    def max_remaining_seconds(self) -> float:
        """`remaining_seconds`, plus the tolerated overrun."""
        return _MAX_BUDGET_MULTIPLE * self.seconds - self.elapsed_seconds

    def warn_if_too_short(self, required_seconds: float) -> None:
        """Log the minimum duration of the command if the `required_seconds` of its remaining steps do not fit."""
        minimum_seconds = self.elapsed_seconds + required_seconds
        revision_threshold = max(
            _MIN_REVISION_FACTOR * self._logged_minimum_seconds,
            self._logged_minimum_seconds + _MIN_REVISION_SECONDS,
        )
        if required_seconds > self.max_remaining_seconds and minimum_seconds > revision_threshold:
            self._logged_minimum_seconds = minimum_seconds
            logger.warning(
                f"On this data, tuning takes at least {format_seconds(minimum_seconds)}, and "
                f"{format_option('budget')} is {self.seconds:g} s. Only the baselines and one other model are tried."
            )


def format_seconds(seconds: float) -> str:
    return f"{max(seconds, 0):.{int(seconds < 10)}f} s"


class _CompilationListener(event.Listener):
    """Pauses the clock while numba compiles. Its events nest, and numba's lock serializes them across threads."""

    def __init__(self) -> None:
        self._depth = 0
        self._has_logged = False
        # Trials suppress logging in their own context.
        self._logging_context = copy_context()

    def on_start(self, compile_event: event.Event) -> None:
        self._depth += 1
        timeout.pause_clock()
        if not self._has_logged:
            self._has_logged = True
            self._logging_context.run(
                logger.info,
                f"The time to compile kernels on first use is added to {format_option('budget')}.",
            )

    def on_end(self, compile_event: event.Event) -> None:
        self._depth -= 1
        if self._depth <= 0:
            self._depth = 0
            timeout.resume_clock()


@contextmanager
def exclude_compilation_time() -> Iterator[None]:
    """Keep compilation out of all durations and timeouts, so that a cold cache does not change the search."""
    try:
        with event.install_listener("numba:compile", _CompilationListener()):
            yield
    finally:
        timeout.resume_clock()
