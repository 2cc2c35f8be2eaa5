"""A background thread that calls a method at a fixed interval."""

import atexit
import weakref
from collections.abc import Callable
from threading import Event, Thread, current_thread

POLL_SECONDS = 0.1


class Poller:
    """Calls the bound `method` until `stop` is called, the method's object is deleted, or the process exits."""

    def __init__(self, method: Callable[[], None]) -> None:
        self._method = weakref.WeakMethod(method)
        self._is_stopped = Event()
        self._thread = Thread(target=self._run, name="hiersql-poller", daemon=True)
        # DuckDB aborts the process if the interpreter exits during a statement.
        atexit.register(self.stop)
        self._thread.start()

    def stop(self) -> None:
        """Wait for the running call to finish. In a forked child there is none."""
        if self._thread.is_alive():
            self._is_stopped.set()
            if self._thread is not current_thread():
                self._thread.join()

    def _run(self) -> None:
        while not self._is_stopped.wait(POLL_SECONDS) and (method := self._method()):
            method()
            del method
        atexit.unregister(self.stop)
