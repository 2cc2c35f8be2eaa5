"""Run each library in a separate process."""

import compileall
import os
import resource
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.peers import cases
from benchmarks.peers.jobs import HIERSQL

_ROUNDS = 3
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "POLARS_MAX_THREADS")
_QUERY_SCRIPT = "import duckdb, sys; print(duckdb.execute(sys.argv[1], sys.argv[2:]).fetchone()[0])"
_PROJECT = """
warehouse = "run.duckdb"
{load}
[[train]]
name = "lists"
model = "item_knn"
target = "{target}"
set = {{ k = {k}, min_portion = 0 }}

[[recommend]]
name = "lists"
top_n = {n}
output = "lists.parquet"
"""
_LOAD_SECTIONS = {
    "items": '[load]\ninteractions = "../{0}"\n',
    "shows": '[load]\ninteractions = "../{0}"\nitems = "items.csv"\n\n'
    '[[hierarchy]]\nname = "shows"\npath = ["series"]\nmixed = true\n',
}


class Result(NamedTuple):
    """If `answer` is None, the run timed out after `seconds`."""

    library: str
    seconds: float
    peak_bytes: float = 0
    answer: np.ndarray | None = None


def get_peak_bytes(usage: resource.struct_rusage) -> int:
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


@dataclass(frozen=True)
class Runner:
    data_directory: Path
    work_directory: Path
    threads: int
    clock: str
    peers_python: Path
    rectools_python: Path

    def get_interpreter(self, library: str) -> Path:
        interpreters = {HIERSQL: Path(sys.executable), "RecTools": self.rectools_python}
        return interpreters.get(library, self.peers_python)

    def prepare_case(self, case: str) -> None:
        project_path = self.work_directory / case / "project.toml"
        if not project_path.exists():
            self._run_command(
                sys.executable,
                "-m",
                "benchmarks.peers.prepare",
                case,
                self.work_directory,
                self.data_directory,
            )
        target = cases.CASES[case].target if case in cases.CASES else "items"
        load = _LOAD_SECTIONS[target].format(cases.get_csv_name(case))
        project_path.write_text(_PROJECT.format(load=load, target=target, k=cases.LARGE_K, n=cases.N))

    def measure_end_to_end(self, case: str, libraries: Sequence[str]) -> dict[str, Result]:
        """Return each library's fastest run. Runs alternate, because machine speed drifts over minutes.

        The first run on a machine also compiles kernels and fills the page cache, so it is never the fastest.
        """
        # pip compiled the peers' bytecode. Under PYTHONDONTWRITEBYTECODE, a source tree would be compiled in each run.
        compileall.compile_dir(Path(__file__).parents[2] / HIERSQL, quiet=1)
        runs = [self._run_end_to_end(case, library) for _ in range(_ROUNDS) for library in libraries]
        return {run.library: run for run in sorted(runs, key=lambda run: -run.seconds)}

    def measure_job(self, job: str, case: str, library: str, timeout: float) -> Result:
        arguments = job, case, library, self.work_directory, self.clock, timeout
        try:
            self._run_command(self.get_interpreter(library), "-m", "benchmarks.peers.worker", *arguments)
        except subprocess.CalledProcessError as error:
            if -error.returncode in (signal.SIGALRM, signal.SIGPROF):
                return Result(library, timeout)
            raise
        with np.load(self.work_directory / case / "result.npz") as saved:
            return Result(library, float(saved["seconds"]), float(saved["peak"]), saved["answer"])

    def _run_end_to_end(self, case: str, library: str) -> Result:
        directory = self.work_directory / case
        for name in ("run.duckdb", "lists.parquet"):
            (directory / name).unlink(missing_ok=True)
        if library == HIERSQL:
            cost = self._run_command(
                sys.executable, "-m", "hiersql", "run", directory / "project.toml", "--threads", self.threads
            )
        else:
            python = self.get_interpreter(library)
            csv_path = self.work_directory / cases.get_csv_name(case)
            script = Path(__file__).with_name("pipeline.py")
            cost = self._run_command(
                python, script, library.lower(), csv_path, directory, cases.LARGE_K, cases.N
            )
        # The peers do not fill short lists with popular titles.
        condition = "source <> 'popular'" if library == HIERSQL else "true"
        query = f"SELECT sum(score) FROM read_parquet($1) WHERE {condition}", directory / "lists.parquet"
        # In another process, since a child's peak memory starts from its parent's.
        total = subprocess.check_output([sys.executable, "-c", _QUERY_SCRIPT, *map(str, query)])
        return Result(library, *cost, np.array([float(total)]))

    def _run_command(self, *command: Any) -> tuple[float, int]:
        """Return the seconds and peak bytes of a command. Its output is shown only on failure."""
        environment = os.environ | dict.fromkeys(_THREAD_VARIABLES, str(self.threads))
        log, started = self.work_directory / "output.txt", time.perf_counter()
        with log.open("w") as output:
            process = subprocess.Popen(list(map(str, command)), env=environment, stdout=output, stderr=output)
            _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started if self.clock == "wall" else usage.ru_utime + usage.ru_stime
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, process.args, log.read_text())
        return seconds, get_peak_bytes(usage)
