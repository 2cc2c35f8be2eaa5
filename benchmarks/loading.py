"""Loading against bare DuckDB, and the cost of appending a day.

    python benchmarks/loading.py DIRECTORY [--rows 10000000] [--memory 4GB] [--no-bare] [--repeats 7]

The log is generated: text ids, portions and ISO times, sorted by time like a typical export.
An appended file overlaps the previous file by half a day. Each job runs in a separate process.
The two full loads alternate, and the median of each is reported.
Times exclude interpreter start-up and include imports.
"""

import argparse
import json
import resource
import statistics
import subprocess
import sys
import time
from pathlib import Path

DAYS = 365

Cost = dict[str, float]

GENERATE_SQL = """
COPY (
    SELECT
        'u' || hash(row) % ($rows // 100) AS user_id,
        'i' || floor(60000 * pow(hash(row, 1) / 2.0 ** 64, 3))::INTEGER AS item_id,
        (1 + hash(row, 2) % 100) / 100 AS portion,
        TIMESTAMP '2024-01-01' + to_seconds(row * 86400 * $days // $rows) AS time
    FROM range($start, $stop) AS numbers (row)
) TO $path
"""

BASELINE_SQL = """
CREATE TEMP TABLE log AS FROM read_csv($path);
CREATE TABLE users AS
SELECT row_number() OVER (ORDER BY user_id)::INTEGER AS user_key, user_id FROM (SELECT DISTINCT user_id FROM log);
CREATE TABLE items AS
SELECT row_number() OVER (ORDER BY item_id)::INTEGER AS item_key, item_id FROM (SELECT DISTINCT item_id FROM log);
CREATE TABLE interactions AS
SELECT user_key, item_key, portion, time FROM log JOIN users USING (user_id) JOIN items USING (item_id)
ORDER BY user_key
"""


def generate_csv(path: Path, row_count: int, start: int, stop: int) -> Path:
    import duckdb

    if not path.exists():
        duckdb.execute(
            GENERATE_SQL, {"path": str(path), "rows": row_count, "days": DAYS, "start": start, "stop": stop}
        )
    return path


def load_with_duckdb(database: str, source: str, memory: str) -> None:
    import duckdb

    config = {"storage_compatibility_version": "v1.4.0"} | ({"memory_limit": memory} if memory else {})
    with duckdb.connect(database, config=config) as connection:
        for statement in BASELINE_SQL.split(";"):
            connection.execute(statement, {"path": source} if "$path" in statement else {})


def load_with_hiersql(database: str, source: str, memory: str) -> None:
    import hiersql

    hiersql.connect(database, memory=memory or None).load(source, append=True)


def measure_job(job: str, database: Path, source: Path, memory: str) -> Cost:
    command = [sys.executable, __file__, "--job", job, database, source, memory]
    return json.loads(subprocess.check_output(command))


def print_median_cost(title: str, *costs: Cost) -> Cost:
    cost = {key: statistics.median(run[key] for run in costs) for key in costs[0]}
    print(f"{title:<34}{cost['seconds']:>9.2f}{cost['cpu']:>9.2f}{cost['megabytes']:>9.0f}", flush=True)
    return cost


def run_job(job: str, *arguments: str) -> None:
    started, cpu = time.perf_counter(), time.process_time()
    {"bare": load_with_duckdb, "load": load_with_hiersql}[job](*arguments)
    cost = {"seconds": time.perf_counter() - started, "cpu": time.process_time() - cpu}
    print(json.dumps(cost | {"megabytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--memory", default="")
    parser.add_argument("--no-bare", action="store_true")
    parser.add_argument("--repeats", type=int, default=7)
    arguments = parser.parse_args()
    directory, row_count, rows_per_day = arguments.directory, arguments.rows, arguments.rows // DAYS
    directory.mkdir(parents=True, exist_ok=True)
    year_csv = generate_csv(directory / f"log-{row_count}.csv", row_count, 0, row_count)
    last_day_csv = generate_csv(
        directory / f"last-day-{row_count}.csv", row_count, row_count - rows_per_day, row_count
    )
    next_day_csv = generate_csv(
        directory / f"next-day-{row_count}.csv",
        row_count,
        row_count - rows_per_day // 2,
        row_count + rows_per_day,
    )
    later_day_csv = generate_csv(
        directory / f"later-day-{row_count}.csv",
        row_count,
        row_count + rows_per_day // 2,
        row_count + 2 * rows_per_day,
    )
    year_database, day_database, baseline_database = (
        directory / f"{name}.duckdb" for name in ("year", "day", "bare")
    )
    load_costs, baseline_costs = [], []
    for _ in range(arguments.repeats):
        for database in (year_database, day_database, baseline_database):
            database.unlink(missing_ok=True)
        load_costs.append(measure_job("load", year_database, year_csv, arguments.memory))
        if not arguments.no_bare:
            baseline_costs.append(measure_job("bare", baseline_database, year_csv, arguments.memory))

    print(f"{f'{row_count:,} rows':<34}{'seconds':>9}{'CPU':>9}{'peak MB':>9}")
    hiersql_cost = print_median_cost("load", *load_costs)
    if baseline_costs:
        baseline_cost = print_median_cost("bare DuckDB", *baseline_costs)
        print(
            f"{'ratio':<34}"
            + "".join(f"{hiersql_cost[key] / baseline_cost[key]:>9.2f}" for key in hiersql_cost)
        )
    print_median_cost("load one day", measure_job("load", day_database, last_day_csv, arguments.memory))
    print_median_cost(
        "append a day to one day", measure_job("load", day_database, next_day_csv, arguments.memory)
    )
    print_median_cost(
        "append a day to a year", measure_job("load", year_database, next_day_csv, arguments.memory)
    )
    print_median_cost(
        "append the day after", measure_job("load", year_database, later_day_csv, arguments.memory)
    )


if __name__ == "__main__":
    if sys.argv[1:2] == ["--job"]:
        run_job(*sys.argv[2:])
    else:
        main()
