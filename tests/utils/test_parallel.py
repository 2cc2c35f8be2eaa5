"""Parallel jobs when the thread pool accepts no job or cannot start a thread."""

import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from hiersql.utils import parallel

SCRIPT = """
import threading
from hiersql.utils import parallel

def print_ranges():
    threading.main_thread().join()
    print(parallel.parallel_for(lambda start, stop: (start, stop), 4, min_chunk_size=2))

parallel.set_thread_limit(2)
threading.Thread(target=print_ranges).start()
"""


def test_parallel_for_runs_after_the_main_thread_has_ended():
    process = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, check=True)
    assert (process.stdout, process.stderr) == ("[(0, 2), (2, 4)]\n", "")


def test_run_parallel_waits_for_job_queued_before_thread_start_failed(monkeypatch):
    first_started, second_started = threading.Event(), threading.Event()

    def run_first_job():
        first_started.set()
        return second_started.wait(10)

    def run_second_job():
        second_started.set()
        time.sleep(0.1)
        return "second"

    def fail_to_start(thread):
        raise RuntimeError("can't start new thread")

    with ThreadPoolExecutor(2) as pool:
        # The pool's only thread is busy during the submission, and then takes the second job from the queue.
        pool.submit(first_started.wait, 10)
        monkeypatch.setattr(threading.Thread, "start", fail_to_start)
        monkeypatch.setattr(parallel, "_get_executor", lambda threads, pid: pool)
        monkeypatch.setattr(parallel, "get_thread_count", lambda: 2)
        assert parallel.run_parallel(run_first_job, run_second_job) == [True, "second"]
