"""The figures of `markov`: accuracy under the protocol `last`, and its costs beside those of `item_knn`.

    python benchmarks/markov.py accuracy DATA_DIRECTORY
    python benchmarks/markov.py costs DATA_DIRECTORY
    python benchmarks/markov.py scale WAREHOUSE [--target shows]

The data directory holds `amazon-beauty/` and `amazon-toys/`, each with interactions.parquet and items.parquet.
`scale` trains in a warehouse of warehouses.py, in a new process, and reports its CPU time and peak memory.
Run `accuracy` first, so that the kernels are compiled.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import duckdb
import polars as pl

import hiersql
from hiersql.warehouse import Warehouse

DATASETS = ("amazon-beauty", "amazon-toys")
MODELS = ("item_knn", "markov")
SEEDS = (0, 1, 2)
SQL_USER_COUNT = 100
CALLS = {
    "recommend": "recommend('{model}', '{id}')",
    "recommend_for": "recommend_for('{model}', ['1', '2', '{id}'])",
    "similar_to": "similar_to('{model}', '{id}')",
    "because": "because('{model}', '{id}', '1')",
}


def load_amazon(directory: Path, output_directory: Path) -> Warehouse:
    warehouse = hiersql.connect(output_directory / f"{directory.name}.duckdb")
    warehouse.load(directory / "interactions.parquet", directory / "items.parquet")
    warehouse.hierarchy("brands", attribute="brand", verbatim=True)
    warehouse.hierarchy("categories", path="category", separator=">")
    return warehouse


def print_accuracy(warehouse: Warehouse) -> None:
    run_ids = {}
    configs = [
        *((f"markov, seed {seed}", hiersql.Markov(), seed) for seed in SEEDS),
        ("markov, hierarchy=false", hiersql.Markov(hierarchy=False), 0),
        ("item_knn", hiersql.ItemKNN(), 0),
    ]
    for name, model, seed in configs:
        rows = warehouse.evaluate(model, protocol="last", seed=seed).filter(subset="all")
        run_ids[name] = rows["run_id"][0]
        recall, ndcg = (rows.filter(metric=metric)["value"].item() for metric in ("recall", "ndcg"))
        print(f"{name}: HR@10 {recall:.4f}, NDCG@10 {ndcg:.4f}", flush=True)
    for name in ("markov, hierarchy=false", "item_knn"):
        print(f"markov, seed 0, against {name}:")
        print(warehouse.compare(run_ids["markov, seed 0"], run_ids[name]).filter(metric="ndcg"))
    print_sql_agreement(warehouse)


def print_sql_agreement(warehouse: Warehouse) -> None:
    warehouse.train("markov", "markov")
    users = warehouse.sql("SELECT user_id FROM users ORDER BY md5(user_id) LIMIT $n", n=SQL_USER_COUNT)[
        "user_id"
    ]
    expected = warehouse.recommend("markov", users.to_list())
    with duckdb.connect(warehouse.path, read_only=True) as client:
        equal_count = sum(
            client.sql("FROM recommend('markov', ?)", params=[user_id]).pl()["id"].to_list()
            == expected.filter(user_id=user_id)["id"].to_list()
            for user_id in users
        )
    print(f"SQL gives Python's list for {equal_count} of {len(users)} users.", flush=True)


def measure_seconds(function: Callable[[], object]) -> tuple[float, float]:
    """Return the wall time and the CPU time."""
    wall_start, cpu_start = time.perf_counter(), time.process_time()
    function()
    return time.perf_counter() - wall_start, time.process_time() - cpu_start


def print_cost_row(name: str, timings: dict[str, list[tuple[float, float]]]) -> None:
    cells = []
    for clock in range(2):
        baseline, own = (statistics.median(timing[clock] for timing in timings[model]) for model in MODELS)
        cells += [f"{1000 * baseline:.1f}", f"{1000 * own:.1f}", f"{own / baseline:.2f}"]
    print(f"| {name} | {' | '.join(cells)} |", flush=True)


def print_costs(warehouse: Warehouse) -> None:
    print(
        "| median | item_knn, ms | markov | ratio | item_knn, CPU ms | markov | ratio |\n"
        + "| --- " * 7
        + "|"
    )
    print_cost_row(
        "train",
        {
            model: [measure_seconds(partial(warehouse.train, model, model)) for _ in range(3)]
            for model in MODELS
        },
    )
    published_path = warehouse.publish(Path(warehouse.path).with_name("published.duckdb"))
    with duckdb.connect(published_path, read_only=True, config={"threads": 1}) as client:

        def run_call(call: str) -> None:
            client.execute(f"FROM {call}").fetchall()

        for name, call in CALLS.items():
            timings: dict[str, list[tuple[float, float]]] = {model: [] for model in MODELS}
            # Users and items have the ids 1, 2, ….
            for index in range(1, 31):
                for model in MODELS:
                    timings[model].append(
                        measure_seconds(partial(run_call, call.format(model=model, id=37 * index)))
                    )
            print_cost_row(name, timings)


def print_scale(path: Path, target: str) -> None:
    for model in MODELS:
        arguments = ["train", str(path), f"scale {model}", "--model", model, "--target", target]
        process = subprocess.Popen([sys.executable, "-m", "hiersql", *arguments], stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            raise SystemExit(f"Training {model} failed.")
        print(
            f"{model}: {usage.ru_utime + usage.ru_stime:.1f} CPU seconds, {usage.ru_maxrss / 1e6:.2f} GB",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure markov.")
    parser.add_argument("measurement", choices=("accuracy", "costs", "scale"))
    parser.add_argument("path", type=Path, help="the data directory, or for scale a warehouse")
    parser.add_argument("--target", default="shows", help="the target of scale")
    arguments = parser.parse_args()
    if arguments.measurement == "scale":
        print_scale(arguments.path, arguments.target)
        return
    is_accuracy = arguments.measurement == "accuracy"
    with tempfile.TemporaryDirectory() as directory, pl.Config(tbl_cols=-1, float_precision=4):
        for name in DATASETS if is_accuracy else DATASETS[:1]:
            print(f"\n{name}", flush=True)
            warehouse = load_amazon(arguments.path / name, Path(directory))
            (print_accuracy if is_accuracy else print_costs)(warehouse)


if __name__ == "__main__":
    main()
