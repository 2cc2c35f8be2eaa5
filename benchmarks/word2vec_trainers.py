"""NDCG@20 and training time of word2vec's two trainers, on one thread.

    python benchmarks/word2vec_trainers.py DATA_DIRECTORY [--model next_item] [--seeds 5] [--only timing]

It needs an environment with hiersql, the extra `retail` and gensim. The data directory is that of warehouses.py.
Every model has its default parameters.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from datetime import datetime
from itertools import product
from pathlib import Path
from typing import Any

import polars as pl
import warehouses

from hiersql import HiersqlError
from hiersql.datasets import apply_target_defaults, load_dataset
from hiersql.datasets.loader import get_target_state
from hiersql.datasets.source import DataSource
from hiersql.models.sequential.sequences import build_baskets
from hiersql.models.sequential.trainers import import_trainer
from hiersql.models.sequential.word2vec import Word2Vec
from hiersql.utils import parallel
from hiersql.warehouse import Warehouse

TRAINERS = ("gensim", "builtin")
CLOCKS = {"wall": time.perf_counter, "cpu": time.process_time}
EVALUATION_OPTIONS: dict[str, dict[str, Any]] = {
    "mt": {},
    "cj": {"cutoff": datetime(2017, 12, 4), "set": {"recommend_seen": True}},
}


def measure_ndcg(warehouse: Warehouse, model: str, options: dict[str, Any], seed_count: int) -> pl.DataFrame:
    """The mean and the standard deviation over seeds, by trainer."""
    rows = []
    for trainer, seed in product(TRAINERS, range(seed_count)):
        run_options = options | {"set": options.get("set", {}) | {"trainer": trainer}}
        metrics = warehouse.evaluate(model, protocol="time", top_n=20, seed=seed, **run_options)
        rows.append((trainer, metrics.filter(subset="all", metric="ndcg")["value"].item()))
    runs = pl.DataFrame(rows, ["trainer", "ndcg"], orient="row")
    ndcg = pl.col("ndcg")
    summary = runs.group_by("trainer", maintain_order=True).agg(ndcg.mean(), std=ndcg.std())
    return summary.with_columns(ratio_to_gensim=ndcg / ndcg.first())


def measure_seconds(warehouse: Warehouse, clock: Callable[[], float], seed_count: int) -> pl.DataFrame:
    """The shortest time from the baskets of all interactions to the title vectors, by trainer."""
    with warehouse.store.read() as db:
        config = apply_target_defaults(Word2Vec(), get_target_state(db, "items"))
    baskets = build_baskets(load_dataset(DataSource(warehouse.store), "items", config).drop_empty_rows())
    # Compile the kernel before timing.
    Word2Vec(trainer="builtin", epochs=1).compute_title_vectors(baskets, 0)
    rows = []
    for seed, trainer in product(range(seed_count), TRAINERS):
        start = clock()
        Word2Vec(trainer=trainer).compute_title_vectors(baskets, seed)
        rows.append((trainer, clock() - start))
    runs, seconds = pl.DataFrame(rows, ["trainer", "seconds"], orient="row"), pl.col("seconds")
    summary = runs.group_by("trainer", maintain_order=True).agg(seconds.min())
    return summary.with_columns(speedup=seconds.first() / seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description="Compare word2vec's trainers.")
    parser.add_argument("data_directory", type=Path, help="holds movietweetings-100k/")
    parser.add_argument("--model", choices=["word2vec", "next_item"], default="word2vec", help="for NDCG")
    parser.add_argument("--seeds", type=int, default=5, help="the number of seeds")
    parser.add_argument("--clock", choices=CLOCKS, default="wall", help="cpu suits a busy machine")
    parser.add_argument("--only", choices=["ndcg", "timing"])
    arguments = parser.parse_args()
    try:
        import_trainer("gensim")
    except HiersqlError:
        parser.error("This environment has no usable gensim. docs/benchmarks.md shows how to create one.")
    parallel.set_thread_limit(1)
    with tempfile.TemporaryDirectory() as directory, pl.Config(float_precision=5):
        for name, options in EVALUATION_OPTIONS.items():
            warehouse = warehouses.build_warehouse(
                name, Path(directory, f"{name}.duckdb"), arguments.data_directory
            )
            print(f"\n{name}", flush=True)
            if arguments.only != "ndcg":
                print(measure_seconds(warehouse, CLOCKS[arguments.clock], arguments.seeds), flush=True)
            if arguments.only != "timing":
                print(measure_ndcg(warehouse, arguments.model, options, arguments.seeds), flush=True)


if __name__ == "__main__":
    main()
