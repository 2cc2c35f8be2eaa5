"""A pool of DuckDB instances. Starting one takes longer than a small query, so they are reused."""

import atexit
import os
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from threading import Lock
from typing import Any

import duckdb

from hiersql.db.quoting import quote_literal
from hiersql.utils import parallel
from hiersql.utils.errors import InvalidArgumentError
from hiersql.utils.interface import format_option

Connection = duckdb.DuckDBPyConnection
# The thread count and the memory limit.
Limits = tuple[int, str | None]

# An instance that was in use for longer is closed, to free its memory.
_MAX_REUSABLE_SECONDS = 1.0
# Enough for a few threads that read concurrently.
_MAX_IDLE_INSTANCES = 4
_RESET_STATEMENTS = (
    "RESET temp_directory; RESET checkpoint_threshold; RESET auto_checkpoint_skip_wal_threshold"
)

_idle_instances: deque[tuple[Limits, Connection]] = deque(maxlen=_MAX_IDLE_INSTANCES)
_idle_lock = Lock()
# By configuration.
_prestarted_instances: dict[str, Future[Connection]] = {}
_reusable_connections: set[Connection] = set()


@contextmanager
def connect(
    memory: str | None = None, spill_directory: str | None = None, is_reusable: bool = False
) -> Iterator[Connection]:
    """Yield a connection to an instance with no attached database.

    With `is_reusable` the instance returns to the pool, so the block must attach only `warehouse`, and call
    `invalidate_connection` if it changes a setting other than `memory_limit`.
    """
    start_time = time.monotonic()
    should_reuse = False
    instance = _pop_idle_instance((parallel.get_thread_count(), memory)) or _start_instance(memory)
    # Starting the first instance may lower the thread count.
    limits = (parallel.get_thread_count(), memory)
    try:
        with open_cursor(instance) as connection:
            if spill_directory:
                connection.execute(f"SET temp_directory = {quote_literal(spill_directory)}")
            if is_reusable:
                _reusable_connections.add(connection)
            try:
                yield connection
                is_short = time.monotonic() < start_time + _MAX_REUSABLE_SECONDS
                should_reuse = is_short and connection in _reusable_connections
            finally:
                invalidate_connection(connection)
    finally:
        if should_reuse and _try_reset_instance(instance, memory):
            with _idle_lock:
                _idle_instances.append((limits, instance))
        else:
            instance.close()


def invalidate_connection(connection: Connection) -> None:
    """Prevent reuse of the instance of `connection`, whose state a statement may have changed."""
    _reusable_connections.discard(connection)


@contextmanager
def open_cursor(connection: Connection) -> Iterator[Connection]:
    """Yield a new connection to the same instance, in UTC and without a progress bar."""
    with connection.cursor() as cursor:
        try:
            cursor.execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false")
            yield cursor
        except RuntimeError as error:
            # DuckDB raises this for Ctrl-C during a statement.
            if str(error) == "Query interrupted":
                raise KeyboardInterrupt from error
            raise


@contextmanager
def limit_to_one_thread(connection: Connection) -> Iterator[None]:
    """Run each statement of the instance on its calling thread for the duration of the block."""
    connection.execute("SET threads = 1")
    try:
        yield
    finally:
        _restore_thread_count(connection)


def commit_by_checkpoint(connection: Connection) -> None:
    """Make COMMIT write the file directly, which is atomic. Closing the file would checkpoint its log anyway."""
    connection.execute("SET checkpoint_threshold = '0B'; SET auto_checkpoint_skip_wal_threshold = 0")


def prestart_instance(memory: str | None) -> None:
    """Start the first instance in a thread, so that the caller can import libraries meanwhile."""
    if not (_idle_instances or _prestarted_instances):
        config = _get_config(memory)
        executor = ThreadPoolExecutor(1)
        _prestarted_instances[repr(config)] = executor.submit(duckdb.connect, config=config)
        executor.shutdown(wait=False)


def _pop_idle_instance(limits: Limits) -> Connection | None:
    with _idle_lock, suppress(IndexError):
        instance_limits, instance = _idle_instances.pop()
        if instance_limits == limits:
            return instance
    return None


def _get_config(memory: str | None) -> dict[str, Any]:
    config: dict[str, Any] = {"python_enable_replacements": False}
    if parallel.is_thread_count_known():
        config["threads"] = parallel.get_thread_count()
    return config | ({"memory_limit": memory} if memory else {})


def _start_instance(memory: str | None) -> Connection:
    config = _get_config(memory)
    prestarted = _prestarted_instances.pop(repr(config), None)
    try:
        instance = prestarted.result() if prestarted else duckdb.connect(config=config)
    except duckdb.Error as error:
        raise InvalidArgumentError(
            f"{format_option('memory')} must be a size such as 4GB, not {memory!r}."
        ) from error
    if "threads" not in config:
        # DuckDB's default follows a container's CPU quota, which Python's CPU count does not.
        parallel.apply_cpu_quota(instance.execute("SELECT current_setting('threads')").fetchall()[0][0])
        _restore_thread_count(instance)
    return instance


def _restore_thread_count(connection: Connection) -> None:
    connection.execute(f"SET threads = {parallel.get_thread_count()}")


def _try_reset_instance(instance: Connection, memory: str | None) -> bool:
    """Detach the warehouse. Return False if the instance has spilled, since its `temp_directory` is then fixed."""
    reset_memory = f"SET memory_limit = {quote_literal(memory)}" if memory else "RESET memory_limit"
    try:
        instance.execute(f"DETACH warehouse; {reset_memory}; {_RESET_STATEMENTS}")
    except duckdb.Error:
        return False
    return True


def _prepare_fork() -> None:
    """Empty the pool: a forked child would inherit idle instances without their threads."""
    _idle_lock.acquire()
    _close_idle_instances()


def _close_idle_instances() -> None:
    _idle_instances.clear()
    wait(_prestarted_instances.values())
    _prestarted_instances.clear()


atexit.register(_close_idle_instances)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_prepare_fork, after_in_parent=_idle_lock.release, after_in_child=_idle_lock.release
    )
