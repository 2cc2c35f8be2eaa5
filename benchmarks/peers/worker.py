"""Time one library in this process: `python -m benchmarks.peers.worker JOB CASE LIBRARY DIRECTORY CLOCK TIMEOUT`.

A peer's process runs in an environment without hiersql, so only the module `hiersql_jobs` may import hiersql.
"""

import resource
import signal
import sys
import time
from importlib import import_module
from pathlib import Path

import numpy as np

from benchmarks.peers.cases import CASES, Inputs
from benchmarks.peers.jobs import HIERSQL, JOBS
from benchmarks.peers.runner import get_peak_bytes

CLOCKS = {"wall": (time.perf_counter, signal.ITIMER_REAL), "cpu": (time.process_time, signal.ITIMER_PROF)}
MAX_RUNS, MIN_TOTAL_SECONDS = 5, 1.5


def measure_job(job: str, inputs: Inputs, library: str, clock: str, timeout: float) -> None:
    """Save the best time, the peak memory and the answer. On timeout, the timer's signal ends the process."""
    module_name, peer = ("hiersql_jobs", ()) if library == HIERSQL else ("peer_jobs", (library,))
    prepare_job = getattr(import_module(f"benchmarks.peers.{module_name}"), f"prepare_{job}")
    prepare_job(inputs.get_warmup_inputs(), *peer)()
    run_job, (now, timer) = prepare_job(inputs, *peer), CLOCKS[clock]
    times: list[float] = []
    while len(times) < MAX_RUNS and sum(times) < MIN_TOTAL_SECONDS:
        result = None
        signal.setitimer(timer, timeout)
        started = now()
        result = run_job()
        times.append(now() - started)
        signal.setitimer(timer, 0)
    peak = get_peak_bytes(resource.getrusage(resource.RUSAGE_SELF))
    np.savez(
        inputs.directory / "result.npz",
        seconds=min(times),
        peak=peak,
        answer=JOBS[job].extract_answer(result, inputs),
    )


if __name__ == "__main__":
    job, case, library, work_directory, clock, timeout = sys.argv[1:]
    measure_job(job, Inputs(Path(work_directory, case), CASES[case]), library, clock, float(timeout))
