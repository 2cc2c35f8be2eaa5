"""One request of each serving feature through SQL, `Warehouse`, `open_recommender`, HTTP and the command line.

    python benchmarks/warehouses.py reference reference.duckdb
    python benchmarks/interfaces.py reference.duckdb [--calls 9] [--commands 3]

It trains two recommenders in the warehouse and publishes it. Each call is for another user, and each figure is a
median wall time in milliseconds. A command is a whole process.
"""

import argparse
import http.client
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

import duckdb
from http_server import NAME, start_server
from live_sql import print_header, print_row

import hiersql

ROW_NAME = "http rows"
RECENT = ["1", "2", "3"]
# The parameter of each SQL macro that takes the recommender's name, if it is not `recommender`.
NAME_PARAMETERS = {"next_items": "target", "continue_watching": "target", "home_page": "title_recommender"}
POSITIONAL_PARAMETERS = ("id", "item_ids")

type Arguments = dict[str, Any]


def list_features(series: str) -> dict[str, tuple[str, Arguments]]:
    """Return the macro and the arguments of each feature. The value of `user` is filled in for each call."""
    page = {"row_recommender": ROW_NAME, "user": None}
    return {
        "recommend": ("recommend", {"user": None}),
        "recommend, recent": ("recommend", {"user": None, "recent": RECENT}),
        "recommend, within": ("recommend", {"user": None, "within": ["drama"]}),
        "recommend_for": ("recommend_for", {"item_ids": RECENT}),
        "similar_to": ("similar_to", {"id": series}),
        "because": ("because", {"user": None, "id": series}),
        "next_items": ("next_items", {"user": None, "id": series}),
        "next_items, in a genre": ("next_items", {"user": None, "id": "drama"}),
        "continue_watching": ("continue_watching", {"user": None}),
        "home_page": ("home_page", page),
    }


def call_sql(client: duckdb.DuckDBPyConnection, macro: str, arguments: Arguments) -> None:
    values = {NAME_PARAMETERS.get(macro, "recommender"): NAME, **arguments}
    parameters = ", ".join(f'"{name}" := ${name}' for name in values)
    client.execute(f"FROM {macro}({parameters})", values).fetchall()


def call_warehouse(warehouse: hiersql.Warehouse, macro: str, arguments: Arguments) -> None:
    getattr(warehouse, macro)(**{NAME_PARAMETERS.get(macro, "name"): NAME}, **arguments)


def call_memory(recommender: hiersql.MemoryRecommender, macro: str, arguments: Arguments) -> None:
    getattr(recommender, macro)(**arguments)


def call_http(connection: http.client.HTTPConnection, macro: str, arguments: Arguments) -> None:
    connection.request("GET", f"/recommenders/{NAME}/{macro}?{urlencode(arguments, doseq=True)}")
    response = connection.getresponse()
    body = response.read()
    assert response.status == 200, body


def call_command(path: Path, macro: str, arguments: Arguments) -> None:
    words = [NAME]
    for name, value in arguments.items():
        if name == "row_recommender":
            words.insert(0, value)
            continue
        for element in value if isinstance(value, list) else [value]:
            words += [element] if name in POSITIONAL_PARAMETERS else [f"--{name}", element]
    command = [sys.executable, "-m", "hiersql", macro.replace("_", "-"), path, *words, "--format", "json"]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


def measure_interface(
    call: Callable[[str, Arguments], None], features: list[tuple[str, Arguments]], user_ids: list[str]
) -> list[float]:
    """Return the median milliseconds of each feature."""
    medians = []
    for macro, arguments in features:
        durations = []
        for user_id in user_ids:
            start_time = time.perf_counter()
            call(macro, arguments | ({"user": user_id} if "user" in arguments else {}))
            durations.append(time.perf_counter() - start_time)
        medians.append(1e3 * statistics.median(durations))
    return medians


def main() -> None:
    parser = argparse.ArgumentParser(description="Time each serving feature through each interface.")
    parser.add_argument("warehouse", type=Path)
    parser.add_argument("--calls", type=int, default=9)
    parser.add_argument("--commands", type=int, default=3, help="the calls on the command line, or 0")
    arguments = parser.parse_args()
    warehouse = hiersql.connect(arguments.warehouse)
    warehouse.train(NAME, "item_knn", "shows")
    warehouse.train(ROW_NAME, "item_knn", "genres", set={"recommend_seen": True, "aggregation": "log"})
    user_query = "SELECT user_id FROM users ORDER BY md5(user_id) LIMIT $n"
    user_ids = warehouse.sql(user_query, n=arguments.calls)["user_id"].to_list()
    features = list_features(warehouse.sql("SELECT mode(series) FROM items").item())
    measure = partial(measure_interface, features=list(features.values()), user_ids=user_ids)
    columns = {}
    with tempfile.TemporaryDirectory() as directory:
        path = warehouse.publish(Path(directory) / "live.duckdb")
        with duckdb.connect(path, read_only=True, config={"threads": 1}) as client:
            columns["SQL"] = measure(partial(call_sql, client))
        columns["`Warehouse`"] = measure(partial(call_warehouse, hiersql.connect(path)))
        with hiersql.open_recommender(path, NAME) as recommender:
            columns["`open_recommender`"] = measure(partial(call_memory, recommender))
        with start_server(path) as (address, _):
            columns["HTTP"] = measure(partial(call_http, http.client.HTTPConnection(*address)))
        if arguments.commands:
            columns["command"] = measure(partial(call_command, path), user_ids=user_ids[: arguments.commands])
    print_header(["call, ms", *columns])
    for name, *figures in zip(features, *columns.values(), strict=True):
        print_row(name, figures)


if __name__ == "__main__":
    main()
