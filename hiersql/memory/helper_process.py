"""An object in a new interpreter, whose methods a forked process calls over a private Unix socket.

multiprocessing's processes do not fit: they import the main module again, and a pool's worker cannot start one.
"""

import os
import pickle
import pkgutil
import signal
import subprocess
import sys
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Client, Connection, Listener
from threading import Lock, Thread
from typing import Any

from hiersql.models import get_custom_models, register
from hiersql.utils import parallel
from hiersql.utils.atomic_write import create_temporary_directory
from hiersql.utils.errors import HiersqlError

_BOOTSTRAP = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import run_helper; run_helper()"


class HelperProcess:
    """Holds `factory(*arguments)`. It starts on the first call, and ends with this object or this process.

    Each concurrent call has a connection and a thread of its own. A method must be safe to repeat.
    """

    def __init__(self, factory: Callable[..., object], *arguments: object) -> None:
        self._factory, self._arguments = factory, arguments
        self._lock = Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._address = ""
        self._idle_connections: deque[Connection] = deque()
        self._stop_process: Callable[[], object] = lambda: None

    def call(self, method: str, *arguments: object) -> Any:
        try:
            is_error, value = self._send_call(method, arguments)
        except EOFError, OSError:
            # The helper was killed, perhaps for its memory.
            self._idle_connections.clear()
            with self._lock, suppress(subprocess.TimeoutExpired):
                if self._process:
                    self._process.wait(1)
            is_error, value = self._send_call(method, arguments)
        if is_error:
            raise value
        return value

    def close(self) -> None:
        self._idle_connections.clear()
        self._stop_process()

    def _send_call(self, method: str, arguments: tuple[object, ...]) -> tuple[bool, Any]:
        try:
            connection = self._idle_connections.pop()
        except IndexError:
            connection = Client(self._get_address(), "AF_UNIX")
        connection.send((method, arguments))
        reply = connection.recv()
        # After an interruption the reply would reach the next call, so the connection is reused only here.
        self._idle_connections.append(connection)
        return reply

    def _get_address(self) -> str:
        with self._lock:
            if self._process is None or self._process.poll() is not None:
                self._start_process()
            return self._address

    def _start_process(self) -> None:
        self._stop_process()
        command = [sys.executable, "-c", _BOOTSTRAP, *sys.path]
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._stop_process = weakref.finalize(self, _stop_process, process, os.getpid())
        assert process.stdin and process.stdout
        # A class of the main module cannot be imported, so its model is served as SQL serves it.
        model_names = [
            (model.__module__, model.__qualname__)
            for model in get_custom_models()
            if model.__module__ != "__main__" and "<locals>" not in model.__qualname__
        ]
        settings = (self._factory, self._arguments, model_names, parallel.get_thread_count())
        process.stdin.write(pickle.dumps(settings))
        process.stdin.flush()
        try:
            is_error, value = pickle.load(process.stdout)
        except EOFError:
            raise HiersqlError(
                f"The helper process ended with the status {process.wait()} while loading."
            ) from None
        if is_error:
            raise value
        self._process, self._address = process, value


def _stop_process(process: subprocess.Popen[bytes], parent_pid: int) -> None:
    if os.getpid() == parent_pid:
        process.terminate()
        process.communicate()


def run_helper() -> None:
    """Read the settings from stdin, write the socket's address to stdout, and serve until stdin is closed."""
    # A terminal sends Ctrl-C to the whole process group, and the parent may still have requests to finish.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit())
    # What a model prints must not reach the reply.
    output = os.fdopen(os.dup(sys.stdout.fileno()), "wb", buffering=0)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    factory, arguments, model_names, thread_count = pickle.load(sys.stdin.buffer)
    parallel.set_thread_limit(thread_count)

    def create_instance() -> object:
        for module, name in model_names:
            register(pkgutil.resolve_name(f"{module}:{name}"))
        return factory(*arguments)

    is_error, instance = _capture_result(create_instance)
    if is_error:
        output.write(pickle.dumps((True, instance)))
        return
    # Only this user can enter the directory.
    with (
        create_temporary_directory() as directory,
        Listener(str(directory / "socket"), "AF_UNIX", 128) as listener,
    ):
        Thread(target=_accept_connections, args=(listener, instance), daemon=True).start()
        output.write(pickle.dumps((False, listener.address)))
        sys.stdin.buffer.read()


def _accept_connections(listener: Listener, instance: object) -> None:
    with suppress(OSError):
        while True:
            Thread(target=_serve_connection, args=(listener.accept(), instance), daemon=True).start()


def _serve_connection(connection: Connection, instance: object) -> None:
    with connection, suppress(EOFError, OSError):
        while True:
            method, arguments = connection.recv()
            connection.send(_capture_result(getattr(instance, method), *arguments))


def _capture_result(function: Callable[..., Any], *arguments: object) -> tuple[bool, Any]:
    """Return whether `function` raised, and its exception or its result."""
    try:
        return False, function(*arguments)
    except Exception as error:
        return True, error
