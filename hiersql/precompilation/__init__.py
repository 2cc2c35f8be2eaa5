"""On a command's first cache miss, a child process compiles the kernels that the command will need later.

numba compiles under one lock per process, so a thread cannot do this. The command finds the child's kernels in numba's
disk cache. It never waits for the child, and kills it when it ends.
"""

import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

from hiersql import kernels

# Keys of `jobs.JOBS`. A command compiles the kernels of its first steps itself, so these start with its later ones.
JOBS_BY_COMMAND = {
    "train": ("lists",),
    "run": ("lists",),
    "evaluate": ("leave_one_out",),
    "tune": ("tuned_models",),
    "demo": ("leave_one_out", "calibration", "tuned_models"),
}
# The child has one thread and the lowest priority, since `tune` plans by the times of its trials.
_BOOTSTRAP = f"""
import gc, os, sys
directory, job_names, *sys.path[:] = sys.argv[1:]
gc.set_threshold(1_000_000)
if hasattr(os, "nice"):
    os.nice(19)
from hiersql.utils.parallel import set_thread_limit
set_thread_limit(1)
from {__name__}.jobs import run_jobs
run_jobs(job_names.split(","), directory)
"""


@contextmanager
def precompile_on_cache_miss(command: str) -> Iterator[None]:
    """Start the child for `command` if the block compiles a kernel, and kill it after the block."""
    with ExitStack() as stack:
        callback = partial(_start_child, JOBS_BY_COMMAND.get(command, ()), stack)
        kernels.first_compilation_callbacks.append(callback)
        stack.callback(kernels.first_compilation_callbacks.remove, callback)
        yield


def _start_child(job_names: Sequence[str], stack: ExitStack) -> None:
    import subprocess

    from hiersql.utils import parallel
    from hiersql.utils.atomic_write import create_temporary_directory

    if not job_names or parallel.get_thread_count() < 2:
        return
    # Without the child the command only takes longer.
    with suppress(OSError):
        directory = stack.enter_context(create_temporary_directory())
        child = subprocess.Popen(
            [sys.executable, "-c", _BOOTSTRAP, str(directory), ",".join(job_names), *sys.path],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            creationflags=getattr(subprocess, "IDLE_PRIORITY_CLASS", 0),
        )
        stack.callback(child.wait)
        stack.callback(child.kill)
