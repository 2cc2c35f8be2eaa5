"""Time each command, Python method and SQL query at 0.1, 1 and 10 times the reference size.

    python benchmarks/scale.py DIRECTORY [--scales 0.1 1 10] [--only PATTERN...] [--skip PATTERN...] [--list]

A pattern is a row's name or a glob, such as 'train*'. The commands that a selected row depends on run too, unlisted.
The user and view counts scale; the catalogue size is constant. Generated files are kept for the next run.
The selected rows first run once on a small warehouse, which compiles their kernels.
"""

import argparse
import multiprocessing
import os
import shlex
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple


class Command(NamedTuple):
    """`dependencies` are the names of earlier commands."""

    arguments: str
    dependencies: tuple[str, ...] = ("hierarchy",)


class Call(NamedTuple):
    """A function of a `Warehouse`, or a query for a DuckDB client."""

    request: Callable[[Any], object] | str
    dependencies: tuple[str, ...] = ("train",)


WARMUP_SCALE = 0.06  # enough for 5,000 test users
SCALE_TITLES = {0.1: "a tenth", 1: "reference", 10: "ten times"}
SHOWS = "--target shows --test-users 5000"
ONE_DAY_SQL = (
    "SELECT * REPLACE (time + INTERVAL 1 YEAR AS time) FROM interactions WHERE time::DATE = '2024-06-01'"
)
CLICKS_SQL = (
    "SELECT user_id, kind, id, time + INTERVAL 1 HOUR AS time FROM campaign_sends WHERE user_id LIKE '%0'"
)
# One user's views of one day are an order.
ORDERS_SQL = (
    "SELECT user_id, item_id, time, user_id || time::DATE AS order_id FROM read_csv('interactions.csv')"
)
EVALUATION, MAILING = ("evaluate item_knn, two k",), ("campaign send",)
COMMANDS = {
    "load": Command("load w.duckdb --interactions interactions.csv --items items.csv --users users.csv", ()),
    "hierarchy": Command(
        "hierarchy w.duckdb shows --path series,season --mixed --order season,episode", ("load",)
    ),
    "hierarchy of lists": Command("hierarchy w.duckdb genres --attribute genres"),
    "target": Command("target w.duckdb genres --set aggregation=log", ("hierarchy of lists",)),
    "evaluate item_knn, two k": Command(f"evaluate w.duckdb {SHOWS} --model item_knn --set k=10,100"),
    "evaluate user_knn grid": Command(
        f"evaluate w.duckdb {SHOWS} --model user_knn --set k=10,20,50,100,300,1000 --set beta=0,0.25,0.5,0.75,1"
    ),
    "evaluate in time": Command("evaluate w.duckdb --target shows --model item_knn --protocol time"),
    "leaderboard": Command("leaderboard w.duckdb", EVALUATION),
    "compare": Command("compare w.duckdb 1 2", EVALUATION),
    "train": Command("train w.duckdb home --target shows --model item_knn"),
    "train genres": Command(
        "train w.duckdb genres --target genres --model item_knn --set recommend_seen=true", ("target",)
    ),
    "train markov": Command("train w.duckdb next --target shows --model markov"),
    "recommend, everyone": Command("recommend w.duckdb home --output lists.parquet", ("train",)),
    "recommend, everyone, markov": Command(
        "recommend w.duckdb next --output next.parquet", ("train markov",)
    ),
    "recommend, one user": Command("recommend w.duckdb home --user u1", ("train",)),
    "export lists": Command("export w.duckdb home lists --output lists.csv", ("recommend, everyone",)),
    "audience": Command("audience w.duckdb home drama --output audience.csv", ("train", "target")),
    "audience --backtest": Command("audience w.duckdb home drama --backtest", ("train", "target")),
    "campaign send": Command(
        "campaign send w.duckdb may --arm home --top-n 3 --holdout 0.1 --time 2024-05-01 --output mailing.parquet",
        ("train",),
    ),
    "campaign load": Command(f"""campaign load w.duckdb --responses "{CLICKS_SQL}" """, MAILING),
    "campaign set": Command("campaign set w.duckdb may --window 48h", MAILING),
    "campaign rates": Command("campaign rates w.duckdb may", ("campaign load",)),
    "campaign effects": Command("campaign effects w.duckdb may", MAILING),
    "rules": Command(
        """rules w.duckdb next --deny "SELECT item_id FROM items WHERE language = 'de'" """, ("train markov",)
    ),
    "sql, a day to CSV": Command(f"""sql w.duckdb "{ONE_DAY_SQL}" --output day.csv"""),
    "info": Command("info w.duckdb"),
    "report": Command("report w.duckdb --output report.html", (*EVALUATION, "train")),
    "chart": Command("chart w.duckdb ladder --output ladder.svg", EVALUATION),
    "publish": Command("publish w.duckdb live.duckdb", ("train",)),
    "load --append, a day": Command("load w.duckdb --append --interactions day.csv", ("sql, a day to CSV",)),
    "compact": Command("compact w.duckdb"),
    "erase": Command("erase w.duckdb --user u2"),
    "drop": Command("drop w.duckdb --recommender next", ("train markov",)),
    "load orders": Command(f"""load orders.duckdb --interactions "{ORDERS_SQL}" """, ()),
    "train association": Command(
        "train orders.duckdb together --target items --model association", ("load orders",)
    ),
    "run, CSV to lists": Command("run job.toml", ()),
}
PROJECT_TOML = """
load = { interactions = "interactions.csv", items = "items.csv" }
hierarchy = { name = "shows", path = "series", mixed = true }
train = { name = "home", model = "item_knn", target = "shows" }
recommend = { name = "home", output = "job.parquet" }
"""
SERIES = "(SELECT mode(series) FROM items)"
# Latency in a warm process. A method that takes seconds costs the same as its command, minus start-up.
CALLS = {
    "w.recommend, one user": Call(lambda warehouse: warehouse.recommend("home", ["u1"])),
    "w.recommend, 1,000 users": Call(
        lambda warehouse: warehouse.recommend("home", [f"u{number}" for number in range(1000)])
    ),
    "w.leaderboard": Call(lambda warehouse: warehouse.leaderboard(), EVALUATION),
    "w.info": Call(lambda warehouse: warehouse.info()),
    "w.sql": Call(lambda warehouse: warehouse.sql("FROM recommend('home', 'u1')")),
    "recommend()": Call("FROM recommend('home', 'u1')"),
    "recommend_for()": Call("FROM recommend_for('home', ['1', '2', '3'])"),
    "similar_to()": Call("FROM similar_to('home', '1')"),
    "because()": Call("FROM because('home', 'u1', '1')"),
    "next_items()": Call(f"FROM next_items('shows', 'u1', {SERIES})"),
    "continue_watching()": Call("FROM continue_watching('shows', 'u1')"),
    "home_page()": Call("FROM home_page('genres', 'home', 'u1')", ("train", "train genres")),
    "audience()": Call("FROM audience('home', 'drama')", ("train", "target")),
    "campaign_effects": Call("FROM campaign_effects", MAILING),
    "compare()": Call("FROM compare(1, 2)", EVALUATION),
    "ratings(), one user": Call("FROM ratings('shows') WHERE user_id = 'u1'"),
    "segment_ratings, one user": Call("FROM segment_ratings WHERE user_id = 'u1'"),
    "ratings(), summed": Call("SELECT sum(rating) FROM ratings('shows')"),
    "events(), counted": Call("SELECT kind, count(*) FROM events('shows') GROUP BY kind"),
    "test_set(), counted": Call("SELECT count(*) FROM test_set('shows', '2024-12-01')"),
    "score_lists()": Call(
        "WITH expected AS (FROM test_set('shows', '2024-12-01')), "
        "lists AS (FROM recommendations WHERE recommender = 'home') FROM score_lists('lists', 'expected')",
        ("recommend, everyone",),
    ),
}
ROWS: dict[str, Command | Call] = {**COMMANDS, **CALLS}


def generate_files(directory: Path, scale: float) -> None:
    from hiersql.demo import streaming

    scaled = {name: int(streaming.REFERENCE_SIZE[name] * scale) for name in ("users", "views")}
    streaming.write_csv_files(directory, **streaming.REFERENCE_SIZE | scaled)


def measure_command(command: str, directory: Path) -> str:
    started = time.perf_counter()
    arguments = [sys.executable, "-m", "hiersql", *shlex.split(command)]
    process = subprocess.Popen(arguments, cwd=directory, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"hiersql {command} failed.")
    return f"{time.perf_counter() - started:.1f} s, {usage.ru_maxrss / 1e6:.1f} GB"


def measure_call(function: Callable[..., object], *arguments: object) -> str:
    """Return the shortest time of up to five calls that start within five seconds."""
    times: list[float] = []
    while len(times) < 5 and sum(times) < 5:
        started = time.perf_counter()
        function(*arguments)
        times.append(time.perf_counter() - started)
    return f"{1000 * min(times):.0f} ms" if min(times) < 1 else f"{min(times):.1f} s"


def measure_calls(directory: Path, names: list[str]) -> dict[str, str]:
    import duckdb

    import hiersql

    requests = {name: CALLS[name].request for name in names}
    warehouse = hiersql.connect(directory / "w.duckdb")
    costs = {name: measure_call(method, warehouse) for name, method in requests.items() if callable(method)}
    with duckdb.connect(warehouse.path, read_only=True, config={"memory_limit": "6GB"}) as client:
        for name in (name for name in names if name not in costs):
            costs[name] = measure_call(lambda query: client.execute(query).fetchall(), requests[name])
    return costs


def run_in_subprocess(function: Callable[..., Any], *arguments: object) -> Any:
    """Keep this process small: the peak memory of a child process starts at that of its parent."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def add_dependencies(names: list[str]) -> set[str]:
    required_names = set(names)
    for name in reversed(ROWS):
        if name in required_names:
            required_names.update(ROWS[name].dependencies)
    return required_names


def measure_scale(work_directory: Path, scale: float, names: list[str]) -> Iterator[tuple[str, str]]:
    """Yield the name and the cost of each row of `names` and of its dependencies."""
    directory = work_directory / f"scale-{scale:g}"
    if not (directory / "users.csv").exists():
        run_in_subprocess(generate_files, directory, scale)
    for path in directory.glob("*.duckdb"):
        path.unlink()
    (directory / "job.toml").write_text(PROJECT_TOML)
    required_names = add_dependencies(names)
    for name, command in COMMANDS.items():
        if name in required_names:
            yield name, measure_command(command.arguments, directory)
    if call_names := [name for name in names if name in CALLS]:
        yield from run_in_subprocess(measure_calls, directory, call_names).items()


def print_table(title: str, scales: list[float], costs_by_name: dict[str, list[str]]) -> None:
    header = [title, *(SCALE_TITLES.get(scale, f"{scale:g} times") for scale in scales)]
    rows = [[name, *costs] for name, costs in costs_by_name.items()]
    if rows:
        print(*(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows)), "", sep="\n")


def parse_arguments() -> tuple[argparse.Namespace, list[str]]:
    """Return the arguments, and the names of the rows that they select."""
    parser = argparse.ArgumentParser(description="Time the commands, methods and queries at several sizes.")
    parser.add_argument("directory", type=Path)
    parser.add_argument("--scales", type=float, nargs="+", default=list(SCALE_TITLES))
    parser.add_argument("--only", nargs="+", default=["*"], metavar="PATTERN", help="the rows to time")
    parser.add_argument("--skip", nargs="+", default=[], metavar="PATTERN", help="the rows to leave out")
    parser.add_argument("--list", action="store_true", help="only print the names of the selected rows")
    arguments = parser.parse_args()

    def match_names(patterns: list[str]) -> set[str]:
        for pattern in patterns:
            if not any(fnmatchcase(name, pattern) for name in ROWS):
                parser.error(f"No row matches {pattern!r}. --list prints their names.")
        return {name for name in ROWS for pattern in patterns if fnmatchcase(name, pattern)}

    selected_names = match_names(arguments.only) - match_names(arguments.skip)
    return arguments, [name for name in ROWS if name in selected_names]


def main() -> None:
    arguments, names = parse_arguments()
    if arguments.list:
        print(*names, sep="\n")
        return
    costs_by_name = defaultdict(list)
    for index, scale in enumerate([WARMUP_SCALE, *arguments.scales]):
        for name, cost in measure_scale(arguments.directory, scale, names):
            print(f"{scale:g}: {name}: {cost}", file=sys.stderr, flush=True)
            if index:
                costs_by_name[name].append(cost)
    for title, rows in (("command", COMMANDS), ("call", CALLS)):
        print_table(title, arguments.scales, {name: costs_by_name[name] for name in names if name in rows})


if __name__ == "__main__":
    main()
