"""One user's call of `open_recommender`, beside that of `Warehouse.recommend` and of RecTools.

    python benchmarks/warehouses.py reference reference.duckdb
    python benchmarks/in_memory.py reference.duckdb [--model item_knn --model blend] [--rectools PYTHON]

It trains the recommenders `memory MODEL` that the warehouse lacks. Each model is measured in a new process on one
thread, in CPU time, and each call is for another user. RecTools gets the same ratings, and item_knn's k.
"""

import argparse
import multiprocessing
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import psutil

import hiersql

MODELS = ("item_knn", "rp3beta", "svd", "als")
RECENT = ["1", "2", "3"]
CALL_SECONDS = 1.0


def measure_median_ms(call: Callable[[str], object], user_ids: list[str]) -> float:
    call(user_ids[-1])
    durations: list[float] = []
    total_seconds = 0.0
    while len(durations) < 5 or total_seconds < CALL_SECONDS:
        start_time = time.process_time()
        call(user_ids[len(durations) % len(user_ids)])
        durations.append(time.process_time() - start_time)
        total_seconds += durations[-1]
    return 1e3 * statistics.median(durations)


def measure_model(path: Path, model: str, user_ids: list[str]) -> None:
    name = f"memory {model}"
    warehouse = hiersql.connect(path, threads=1)
    open_recommender = hiersql.open_recommender
    start_time = time.process_time()
    recommender = open_recommender(path, name)
    open_seconds, memory_bytes = time.process_time() - start_time, psutil.Process().memory_info().rss
    assert recommender.recommend(user_ids[0]) == warehouse.recommend(name, user=user_ids[0]).to_dicts()
    memory_ms = measure_median_ms(recommender.recommend, user_ids)
    warehouse_ms = measure_median_ms(lambda user_id: warehouse.recommend(name, user=user_id), user_ids)
    recent_ms = measure_median_ms(lambda user_id: recommender.recommend(user_id, recent=RECENT), user_ids)
    print(
        f"| {model} | {warehouse_ms:.0f} | {memory_ms:.2f} | {warehouse_ms / memory_ms:.0f}x | {recent_ms:.1f} | "
        f"{open_seconds:.1f} | {memory_bytes / 1e6:.0f} |",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description="Time one user's call in memory.")
    parser.add_argument("warehouse", type=Path)
    parser.add_argument("--model", action="append", help=f"by default {', '.join(MODELS)}")
    parser.add_argument("--rectools", type=Path, help="the Python that has RecTools")
    arguments = parser.parse_args()
    warehouse, models = hiersql.connect(arguments.warehouse), arguments.model or MODELS
    trained_names = warehouse.sql("FROM recommenders")["recommender"].to_list()
    for model in models:
        if f"memory {model}" not in trained_names:
            warehouse.train(f"memory {model}", model, "shows")
    user_ids = warehouse.sql("SELECT user_id FROM users ORDER BY md5(user_id) LIMIT 10000")[
        "user_id"
    ].to_list()
    with tempfile.TemporaryDirectory() as directory:
        path = warehouse.publish(Path(directory) / "live.duckdb")
        print("| model | `Warehouse`, ms | in memory | speedup | with `recent` | opening, s | process, MB |")
        print("| --- " * 7 + "|", flush=True)
        for model in models:
            process = multiprocessing.get_context("spawn").Process(
                target=measure_model, args=(path, model, user_ids)
            )
            process.start()
            process.join()
        if arguments.rectools:
            ratings_path = Path(directory) / "ratings.parquet"
            query = "SELECT user_id, kind || ':' || id AS item_id, rating AS weight FROM ratings('shows')"
            warehouse.sql(query).write_parquet(ratings_path)
            script = Path(__file__).parent / "peers" / "rectools_one_user.py"
            subprocess.run([arguments.rectools, script, ratings_path, str(hiersql.ItemKNN().k)], check=True)


if __name__ == "__main__":
    main()
