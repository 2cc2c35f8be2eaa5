"""The time and the size of a report on 100,000 generated users, 10 million views and 2,000 evaluated settings.

    python benchmarks/report.py W.duckdb

The first call builds the warehouse, which later calls reuse.
"""

import resource
import subprocess
import sys
import time
from pathlib import Path

import warehouses

import hiersql
from hiersql.demo import streaming

GRID = {
    "k": [3, 5, 7, 10, 15, 20, 30, 40, 50, 100],
    "beta": [step / 20 for step in range(20)],
    "c": [0.01, 0.02, 0.05, 0.1, 0.15, 0.2, 0.3, 0.5, 0.7, 1],
}


def build_warehouse(path: Path) -> None:
    warehouse = hiersql.connect(path)
    warehouses.load_streaming_data(warehouse, streaming.REFERENCE_SIZE | {"users": 100_000})
    warehouse.evaluate("popular", "shows", test_users=300)
    warehouse.evaluate("item_knn", "shows", set=GRID, test_users=300)
    warehouse.train("shows", "item_knn", "shows")


def main(path: Path) -> None:
    if not path.exists():
        build_warehouse(path)
    report_path, started = path.with_suffix(".html"), time.perf_counter()
    subprocess.run([sys.executable, "-m", "hiersql", "report", path, "--output", report_path], check=True)
    seconds, usage = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_CHILDREN)
    print(
        f"{seconds:.1f} s, {usage.ru_utime + usage.ru_stime:.1f} s of CPU, {report_path.stat().st_size / 1e6:.1f} MB"
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
