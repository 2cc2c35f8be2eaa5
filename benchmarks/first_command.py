"""The time of commands with an empty kernel cache, as on a new installation, and with the cache that they leave.

    python benchmarks/first_command.py [--jobs train evaluate demo]

`train` and `evaluate` run on the demo's generated data. The commands import hiersql from the working directory, if
it is there.
"""

import argparse
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import warehouses

# By job, its title and its commands. W is a copy of the warehouse, and D an empty directory.
JOBS = {
    "train": (
        "`train` of `item_knn`, then `recommend`",
        ["train W home --model item_knn --target shows", "recommend W home"],
    ),
    "evaluate": (
        "`evaluate` of `popular`, `item_knn` and `user_knn`",
        ["evaluate W --model popular,item_knn,user_knn --target shows"],
    ),
    "demo": ("`demo`, which tunes for 30 s", ["demo --folder D"]),
}


def get_child_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def time_commands(commands: list[str], warehouse_path: Path, cache_directory: str) -> tuple[float, float]:
    """Return the wall seconds and the CPU seconds of `commands`."""
    with tempfile.TemporaryDirectory() as directory:
        paths = {"W": shutil.copy(warehouse_path, directory), "D": str(Path(directory, "demo"))}
        started, started_cpu = time.perf_counter(), get_child_cpu_seconds()
        for command in commands:
            subprocess.run(
                [sys.executable, "-m", "hiersql", *(paths.get(word, word) for word in command.split())],
                env=os.environ | {"NUMBA_CACHE_DIR": cache_directory},
                check=True,
                capture_output=True,
            )
        return time.perf_counter() - started, get_child_cpu_seconds() - started_cpu


def main() -> None:
    parser = argparse.ArgumentParser(description="Time commands with an empty kernel cache and a filled one.")
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        warehouse_path = warehouses.build_warehouse("demo", Path(directory, "w.duckdb"), Path()).path
        print("| commands | first run, s | its CPU, s | second run, s |")
        print("| --- | --- | --- | --- |")
        for title, commands in map(JOBS.get, arguments.jobs):
            cache_directory = tempfile.mkdtemp(dir=directory)
            first_seconds, cpu_seconds = time_commands(commands, warehouse_path, cache_directory)
            second_seconds, _ = time_commands(commands, warehouse_path, cache_directory)
            print(f"| {title} | {first_seconds:.1f} | {cpu_seconds:.1f} | {second_seconds:.1f} |", flush=True)


if __name__ == "__main__":
    try:
        main()
    except subprocess.CalledProcessError as error:
        sys.exit(f"{error.stderr.decode()}{error}")
