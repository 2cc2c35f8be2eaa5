"""The process-wide thread limit, and the thread pool that runs the kernels."""

import os
import sys
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, suppress
from contextvars import copy_context
from functools import cache, partial
from itertools import pairwise
from typing import Any

from hiersql.utils import timeout
from hiersql.utils.errors import InvalidArgumentError
from hiersql.utils.interface import format_option

_POOL_VARIABLES = (
    "POLARS_MAX_THREADS",
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
)
_CHUNKS_PER_THREAD = 8
_thread_limit: int | None = None
_cpu_quota: int | None = None


def set_thread_limit(threads: int) -> None:
    """Limit every thread pool of this process to `threads`. Polars is affected only before its first use."""
    global _thread_limit
    if threads < 1:
        raise InvalidArgumentError(f"{format_option('threads')} must be at least 1, not {threads}.")
    _thread_limit = threads
    os.environ.update(dict.fromkeys(_POOL_VARIABLES, str(threads)))
    if "numpy" in sys.modules:
        from threadpoolctl import threadpool_limits

        threadpool_limits(threads)


def apply_cpu_quota(cpu_count: int) -> None:
    """Limit every thread pool to a container's `cpu_count`. Smaller pools are unchanged."""
    global _cpu_quota
    if cpu_count < _get_cpu_count():
        for name in _POOL_VARIABLES:
            value = os.environ.get(name, "")
            if not (value.isdecimal() and 0 < int(value) <= cpu_count):
                os.environ[name] = str(cpu_count)
        for pool in _get_pool_controller(len(sys.modules)).lib_controllers:
            pool.set_num_threads(min(pool.num_threads, cpu_count))
    _cpu_quota = cpu_count


def is_thread_count_known() -> bool:
    """Return whether `set_thread_limit` or `apply_cpu_quota` has been called."""
    return bool(_thread_limit or _cpu_quota)


def get_thread_count() -> int:
    """Return the number of threads that a pool may use."""
    return _thread_limit or min(_get_cpu_count(), _cpu_quota or sys.maxsize)


def _get_cpu_count() -> int:
    return os.process_cpu_count() or 1


def parallel_for[T](function: Callable[[int, int], T], size: int, min_chunk_size: int = 16) -> list[T]:
    """Call `function(start, stop)` in parallel on chunks of `range(size)`, and return the results in order.

    `function` must release the GIL, and results must not depend on the
    thread count or chunk boundaries.
    """
    if size < 2 * min_chunk_size:
        timeout.check_deadline(timeout.get_deadline())
        return [function(0, size)]
    chunk_count = min(get_thread_count() * _CHUNKS_PER_THREAD, size // min_chunk_size)
    boundaries = (size * index // chunk_count for index in range(chunk_count + 1))
    return run_parallel(*(partial(function, start, stop) for start, stop in pairwise(boundaries)))


def run_parallel[T](*jobs: Callable[[], T]) -> list[T]:
    """Run `jobs`, which must release the GIL, in parallel, and return their results in order.

    The calling thread runs jobs too and never waits for a worker to start, so calls can be nested.
    Jobs run in the caller's context, so a warehouse read in a job counts as nested in the caller's.
    """
    pending_jobs = deque(enumerate(jobs))
    results: dict[int, T] = {}
    deadline = timeout.get_deadline()

    def run_pending_jobs() -> None:
        try:
            for index, job in _drain_queue(pending_jobs):
                timeout.check_deadline(deadline)
                results[index] = job()
        finally:
            pending_jobs.clear()

    pool = _get_executor(get_thread_count(), os.getpid())
    # Not the futures of `submit`: if it cannot start a thread, it raises although the job is queued.
    futures = [Future[None]() for _ in range(min(get_thread_count(), len(jobs)) - 1)]
    try:
        # At the process's thread limit, or once the main thread has ended, the calling thread runs the rest.
        with suppress(RuntimeError):
            for future in futures:
                pool.submit(copy_context().run, _resolve_future, future, run_pending_jobs)
    except KeyboardInterrupt:
        # The pool may have started a thread without registering it, which would block the interpreter's exit.
        pending_jobs.clear()
        _get_executor.cache_clear()
        pool.shutdown(wait=False)
        raise
    try:
        run_pending_jobs()
    finally:
        started_futures = wait([future for future in futures if not future.cancel()]).done
    for future in started_futures:
        future.result()
    return [results[index] for index in range(len(jobs))]


def _resolve_future(future: Future[None], function: Callable[[], None]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            function()
            future.set_result(None)
        except BaseException as error:
            future.set_exception(error)


def _drain_queue[T](queue: deque[T]) -> Iterator[T]:
    with suppress(IndexError):
        while True:
            yield queue.popleft()


@cache
def _get_executor(threads: int, pid: int) -> ThreadPoolExecutor:
    # Cached, since starting threads costs as much as a small job. `pid` gives a forked child a new pool.
    return ThreadPoolExecutor(max(1, threads - 1))


def limit_blas_to_one_thread() -> AbstractContextManager[Any]:
    """Limit BLAS to the calling thread: inside `parallel_for`, and where results must not depend on threads."""
    return _get_pool_controller(len(sys.modules)).limit(limits=1, user_api="blas")


@cache
def _get_pool_controller(module_count: int) -> Any:
    # Finding the pools takes milliseconds, and only an import can add one, so `module_count` is the cache key.
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()
