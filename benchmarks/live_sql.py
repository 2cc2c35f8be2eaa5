"""The latency of the SQL macros, in a plain read-only client on a published copy.

    python benchmarks/warehouses.py reference reference.duckdb
    python benchmarks/live_sql.py reference.duckdb [--calls 20] [--threads 1] [--only TEXT]

It trains recommenders named `live …` in the warehouse. Each call is for a different user, and is timed from the
query text to the last row. The calls alternate, so that a change in the machine's load affects all alike. The first
call of each kind reads the tables from disk and is reported separately.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import duckdb

import hiersql

RECOMMENDERS = {
    "live plain": ("shows", {}),
    "live ruled": ("shows", {"allow": "SELECT item_id, language AS user_language FROM items"}),
    "live balanced": ("shows", {"balance": "kind"}),
    "live capped": ("shows", {"cap": "genres:2"}),
    "live decayed": ("shows", {"half_life": 90}),
    "live genres": ("genres", {"recommend_seen": True, "aggregation": "log"}),
}
BASELINE = "recommend"
RECENT = "recent := ['1', '2', '3']"
ATTRIBUTES = "user_attributes := MAP {'language': 'en'}"
EXCLUDE = f"exclude := {[str(item_id) for item_id in range(50)]}"
PAGE = "home_page('live genres', 'live plain', $user"
MIXED_ROWS = "rows := 1, because_rows := 1, continue_watching := true"
CALLS = {
    BASELINE: "recommend('live plain', $user)",
    "recommend, within a genre": "recommend('live plain', $user, within := 'drama')",
    "recommend, within three": "recommend('live plain', $user, within := ['drama', 'comedy', 'action'])",
    "recommend, 50 excluded": f"recommend('live plain', $user, {EXCLUDE})",
    "recommend, recent": f"recommend('live plain', $user, {RECENT})",
    "recommend, recent with time decay": f"recommend('live decayed', $user, {RECENT})",
    "recommend, with a rule": "recommend('live ruled', $user)",
    "recommend, with a rule and attributes": f"recommend('live ruled', NULL, {ATTRIBUTES})",
    "recommend, balanced": "recommend('live balanced', $user)",
    "recommend, capped": "recommend('live capped', $user)",
    "recommend_for": "recommend_for('live plain', ['1', '2', '3'])",
    "recommend_for, with a rule and user_id": "recommend_for('live ruled', ['1', '2', '3'], user_id := $user)",
    "similar_to": "similar_to('live plain', $series)",
    "similar_to, within and exclude": f"similar_to('live plain', $series, within := 'drama', {EXCLUDE})",
    "similar_to, another target": "similar_to('live plain', $series, target := 'genres')",
    "because": "because('live plain', $user, $series)",
    "because, recent": f"because('live plain', $user, $series, {RECENT})",
    "next_items": "next_items('live plain', $user, $series)",
    "next_items, recent": f"next_items('live plain', $user, $series, {RECENT})",
    "next_items, by popularity in a genre": "next_items('live genres', $user, 'drama')",
    "continue_watching": "continue_watching('live plain', $user)",
    "continue_watching, recent": f"continue_watching('live plain', $user, {RECENT})",
    "home_page, 3 by 5": f"{PAGE})",
    "home_page, recent": f"{PAGE}, {RECENT})",
    "home_page, one row of each kind": f"{PAGE}, {MIXED_ROWS})",
}
# Calls whose time is also measured for each of LIST_LENGTHS, with $n.
GROWTH_CALLS = {
    "recommend": "recommend('live plain', $user, n := $n)",
    "recommend, within a genre": "recommend('live plain', $user, n := $n, within := 'drama')",
    "recommend, balanced": "recommend('live balanced', $user, n := $n)",
    "recommend, capped": "recommend('live capped', $user, n := $n)",
    "similar_to": "similar_to('live plain', $series, n := $n)",
    "next_items": "next_items('live plain', $user, $series, n := $n)",
    "continue_watching": "continue_watching('live plain', $user, n := $n)",
    "home_page, 3 rows": f"{PAGE}, n := $n)",
}
LIST_LENGTHS = (10, 40, 160)
GROWTH_CALL_COUNT = 5


def measure_calls(
    client: duckdb.DuckDBPyConnection, calls: list[str], users: list[str], series: str
) -> list[tuple[list[float], list[float]]]:
    """Return the wall times and the CPU times of each call, in milliseconds, by user."""
    timings: list[tuple[list[float], list[float]]] = [([], []) for _ in calls]
    for user in users:
        for call, (wall_ms, cpu_ms) in zip(calls, timings, strict=True):
            query = "FROM " + call.replace("$user", quote_literal(user)).replace(
                "$series", quote_literal(series)
            )
            started = time.perf_counter(), time.process_time()
            client.execute(query).fetchall()
            wall_ms.append(1000 * (time.perf_counter() - started[0]))
            cpu_ms.append(1000 * (time.process_time() - started[1]))
    return timings


def print_latency(client: duckdb.DuckDBPyConnection, users: list[str], series: str, only: str) -> None:
    calls = {name: call for name, call in CALLS.items() if name == BASELINE or only in name}
    timings = dict(zip(calls, measure_calls(client, list(calls.values()), users, series), strict=True))
    baseline_ms = statistics.median(timings[BASELINE][1][1:])
    print_header(["call", "first, ms", "median", "95th percentile", "median CPU", "CPU / plain call"])
    for name, (wall_ms, cpu_ms) in timings.items():
        median_cpu_ms = statistics.median(cpu_ms[1:])
        percentile_ms = statistics.quantiles(wall_ms[1:], n=20, method="inclusive")[-1]
        figures = [wall_ms[0], statistics.median(wall_ms[1:]), percentile_ms, median_cpu_ms]
        print_row(name, [*figures, median_cpu_ms / baseline_ms])


def print_growth(client: duckdb.DuckDBPyConnection, users: list[str], series: str, only: str) -> None:
    print_header(["call", *(f"median CPU at n = {length}" for length in LIST_LENGTHS)])
    for name, call in GROWTH_CALLS.items():
        if only in name:
            calls = [call.replace("$n", str(length)) for length in LIST_LENGTHS]
            print_row(
                name, [statistics.median(cpu_ms) for _, cpu_ms in measure_calls(client, calls, users, series)]
            )


def print_header(columns: list[str]) -> None:
    print(f"\n| {' | '.join(columns)} |\n" + "| --- " * len(columns) + "|")


def print_row(name: str, figures: list[float]) -> None:
    print(f"| {name} | " + " | ".join(f"{figure:.1f}" for figure in figures) + " |", flush=True)


def quote_literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def main() -> None:
    parser = argparse.ArgumentParser(description="Time the SQL macros.")
    parser.add_argument("warehouse", type=Path)
    parser.add_argument("--calls", type=int, default=20)
    parser.add_argument("--threads", type=int, default=1, help="the thread count of the client")
    parser.add_argument("--only", default="", help="time only the calls whose name has this text")
    arguments = parser.parse_args()
    warehouse = hiersql.connect(arguments.warehouse)
    for name, (target, parameters) in RECOMMENDERS.items():
        warehouse.train(name, "item_knn", target, set=parameters)
    user_query = "SELECT user_id FROM users ORDER BY md5(user_id) LIMIT $n"
    users = warehouse.sql(user_query, n=arguments.calls + 1)["user_id"].to_list()
    series = warehouse.sql("SELECT mode(series) FROM items").item()
    with tempfile.TemporaryDirectory() as directory:
        published_path = warehouse.publish(Path(directory) / "live.duckdb")
        with duckdb.connect(published_path, read_only=True, config={"threads": arguments.threads}) as client:
            print_latency(client, users, series, arguments.only)
            print_growth(client, users[:GROWTH_CALL_COUNT], series, arguments.only)


if __name__ == "__main__":
    main()
