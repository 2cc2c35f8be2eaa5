"""A Python check that runs beside a transaction, whose statements release the GIL."""

import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from threading import Event

from hiersql.db.instances import Connection

# Each statement takes the GIL several times, and by default would wait 5 ms each time.
_SWITCH_INTERVAL_SECONDS = 1e-4
_INTERRUPT_INTERVAL_SECONDS = 0.01


@contextmanager
def run_check_concurrently(connection: Connection, check: Callable[[], None] | None) -> Iterator[None]:
    """Run `check` in a thread, and wait for it after the block.

    If it raises, the statements of `connection` are interrupted, and its error replaces that of the block.
    """
    if check is None:
        yield
        return
    is_block_finished = Event()
    switch_interval = sys.getswitchinterval()

    def run_check() -> None:
        sys.setswitchinterval(_SWITCH_INTERVAL_SECONDS)
        try:
            check()
        except Exception:
            # An interrupt between two statements has no effect.
            while not is_block_finished.wait(_INTERRUPT_INTERVAL_SECONDS):
                connection.interrupt()
            raise
        finally:
            sys.setswitchinterval(switch_interval)

    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(run_check)
        try:
            yield
        finally:
            is_block_finished.set()
            future.result()
