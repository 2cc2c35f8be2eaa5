"""The logger `hiersql`, which the command line prints to stderr, and progress bars."""

import logging
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from hiersql.utils import timeout

logger = logging.getLogger("hiersql")

_is_suppressed: ContextVar[bool] = ContextVar("is_suppressed", default=False)
logger.addFilter(lambda record: not _is_suppressed.get())

_progress_stack: list[Any] = []
if hasattr(os, "register_at_fork"):
    # The rendering thread, which a forked child lacks, may hold the bars' lock.
    os.register_at_fork(after_in_child=_progress_stack.clear)


def format_count(count: int, noun: str) -> str:
    """Return `count` with `noun`, pluralized: "1 user", "2,000 users"."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


@contextmanager
def show_progress(description: str, total: float | None) -> Iterator[Callable[[float], None]]:
    """Show a progress bar if stderr is a terminal. Yield a function that advances it and checks the deadline."""
    deadline = timeout.get_deadline()
    if not sys.stderr.isatty():
        yield lambda amount: timeout.check_deadline(deadline)
        return
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    is_outermost = not _progress_stack
    progress = Progress(console=Console(stderr=True), transient=True) if is_outermost else _progress_stack[-1]
    _progress_stack.append(progress)
    task = progress.add_task(escape(description), total=total)
    progress.start()

    def advance(amount: float) -> None:
        timeout.check_deadline(deadline)
        progress.advance(task, amount)

    try:
        yield advance
    finally:
        progress.remove_task(task)
        del _progress_stack[-1:]
        if is_outermost:
            progress.stop()


@contextmanager
def suppress_logging() -> Iterator[None]:
    """Drop the log records of the current context. Other threads keep logging."""
    token = _is_suppressed.set(True)
    try:
        yield
    finally:
        _is_suppressed.reset(token)
