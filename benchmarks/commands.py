"""The wall time of whole processes on a small log, where fixed costs decide. Prints a Markdown table.

    python benchmarks/commands.py INTERACTIONS.csv [--rounds 5]

The job loads the file into a new warehouse, trains item_knn and writes everyone's top 10 to Parquet. Each figure is
the fastest of the rounds, which follow one that fills the caches.
"""

import argparse
import compileall
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import chdir
from pathlib import Path

import hiersql
from hiersql.db import quote_literal

PROJECT = """
warehouse = "w.duckdb"
load = { interactions = "interactions.csv" }
train = { name = "lists", model = "item_knn" }
recommend = { name = "lists", output = "lists.parquet" }
"""
PROGRAM = """
import hiersql
warehouse = hiersql.connect("w.duckdb")
warehouse.load("interactions.csv")
warehouse.train("lists", "item_knn")
warehouse.recommend("lists", output="lists.parquet")
"""
CLI = ("-m", "hiersql")
# The interpreter's arguments for each process of a row. Each job starts without a warehouse.
JOBS = {
    "the job, by `hiersql run`": [(*CLI, "run", "project.toml")],
    "the job, in Python": [("-c", PROGRAM)],
    "the job, in three commands": [
        (*CLI, "load", "w.duckdb", "--interactions", "interactions.csv"),
        (*CLI, "train", "w.duckdb", "lists", "--model", "item_knn"),
        (*CLI, "recommend", "w.duckdb", "lists", "--output", "lists.parquet"),
    ],
}


def list_commands(user_id: str) -> dict[str, tuple[str, ...]]:
    return {
        "`info`": ("info", "w.duckdb"),
        "`sql`, one user's list": ("sql", "w.duckdb", f"FROM recommend('lists', {quote_literal(user_id)})"),
        "`recommend`, one user": ("recommend", "w.duckdb", "lists", "--user", user_id),
    }


def measure_seconds(processes: list[tuple[str, ...]]) -> float:
    start_time = time.perf_counter()
    for arguments in processes:
        subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
    return time.perf_counter() - start_time


def measure_round() -> dict[str, float]:
    seconds = {}
    for name, processes in JOBS.items():
        Path("w.duckdb").unlink(missing_ok=True)
        seconds[name] = measure_seconds(processes)
    user_id = hiersql.connect("w.duckdb").sql("SELECT min(user_id) FROM users").item()
    for name, arguments in list_commands(user_id).items():
        seconds[name] = measure_seconds([(*CLI, *arguments)])
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description="Time whole commands on a small log.")
    parser.add_argument("interactions", type=Path, help="a CSV file")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    # pip compiles an installed wheel. A source tree has no bytecode under PYTHONDONTWRITEBYTECODE.
    compileall.compile_dir(Path(hiersql.__file__).parent, quiet=1)
    with tempfile.TemporaryDirectory() as directory:
        shutil.copy(arguments.interactions, Path(directory, "interactions.csv"))
        Path(directory, "project.toml").write_text(PROJECT)
        with chdir(directory):
            _, *rounds = [measure_round() for _ in range(arguments.rounds + 1)]
    print("| whole process | seconds |\n| --- | --- |")
    for name in rounds[0]:
        print(f"| {name} | {min(seconds[name] for seconds in rounds):.2f} |")


if __name__ == "__main__":
    main()
