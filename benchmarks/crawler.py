"""The time that one crawler account adds to each model, on 60,000 generated interactions with 40,000 titles.

    python benchmarks/crawler.py [--models item_knn rp3beta] [--clock cpu]

The crawler has every title, which makes 67% more rows. It is timed as a training user (the fit, and everyone's top
10), and as one of 500 test users under leave-one-out. For `association` its titles are one basket.
"""

import argparse
import logging
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import polars as pl

import hiersql
from hiersql.datasets import apply_target_defaults, load_dataset
from hiersql.datasets.loader import get_target_state
from hiersql.datasets.source import DataSource
from hiersql.models.configs import create_config

USER_COUNT, TITLE_COUNT, ROWS_PER_USER, TEST_USER_COUNT = 3000, 40_000, 20, 500
CRAWLER_ID = 1
# ease is limited to 5,000 titles, since its default of 15,811 takes half a minute with or without the crawler.
MODELS = {
    "item_knn": {},
    "rp3beta": {},
    "user_knn": {},
    "ease": {"max_memory": 0.1},
    "association": {},
    "markov": {},
    "als": {},
}
CLOCKS = {"wall": time.perf_counter, "cpu": time.process_time}
MAX_RUNS, MIN_TOTAL_SECONDS = 5, 1.0


def generate_interactions(has_crawler: bool) -> pl.DataFrame:
    """Return one interaction a minute, in baskets of four. The titles' popularity follows a power law."""
    random = np.random.default_rng(0)
    weights = random.permutation(np.arange(1, TITLE_COUNT + 1) ** -0.8)
    users = np.repeat(np.arange(2, USER_COUNT + 2), ROWS_PER_USER)
    items = random.choice(TITLE_COUNT, len(users), p=weights / weights.sum())
    baskets = 1 + np.arange(len(users)) // 4
    if has_crawler:
        users = np.append(users, np.full(TITLE_COUNT, CRAWLER_ID))
        items = np.append(items, np.arange(TITLE_COUNT))
        baskets = np.append(baskets, np.zeros(TITLE_COUNT, int))
    times = np.datetime64("2025-01-01", "us") + np.arange(len(users)) * np.timedelta64(1, "m")
    return pl.DataFrame({"user_id": users, "item_id": items, "time": times, "order_id": baskets})


def time_function(function: Callable[[], object], clock: Callable[[], float]) -> float:
    """Return the best time, after a first run that loads the kernels and the lazy data."""
    function()
    times: list[float] = []
    while len(times) < MAX_RUNS and sum(times) < MIN_TOTAL_SECONDS:
        started = clock()
        function()
        times.append(clock() - started)
    return min(times)


def time_model(warehouse: hiersql.Warehouse, name: str, clock: Callable[[], float]) -> list[float]:
    """Return the seconds of the fit, of everyone's top 10, and of `evaluate`."""
    with warehouse.store.read() as db:
        model = apply_target_defaults(
            create_config(name, MODELS.get(name, {})), get_target_state(db, "items")
        )
    data = load_dataset(DataSource(warehouse.store), "items", model)
    trained = model.train(data, 0)
    query = "SELECT DISTINCT user_id FROM interactions ORDER BY user_id::INTEGER LIMIT $count"
    test_users = warehouse.sql(query, count=TEST_USER_COUNT)["user_id"].to_list()
    jobs = (
        lambda: model.train(data, 0),
        lambda: trained.rank_titles(data, 10),
        lambda: warehouse.evaluate(model, test_users=test_users, rerun=True),
    )
    return [time_function(job, clock) for job in jobs]


def main() -> None:
    parser = argparse.ArgumentParser(description="Time the models with and without a crawler account.")
    parser.add_argument("--models", nargs="+", default=list(MODELS))
    parser.add_argument("--clock", choices=CLOCKS, default="wall", help="cpu suits a busy machine")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as directory:
        warehouses = [hiersql.connect(Path(directory, f"{name}.duckdb")) for name in ("plain", "crawled")]
        for has_crawler, warehouse in zip((False, True), warehouses, strict=True):
            warehouse.load(generate_interactions(has_crawler), pl.DataFrame({"item_id": range(TITLE_COUNT)}))
        print("| model | fit, s: without / with the crawler | lists | leave-one-out |")
        print("| --- | --- | --- | --- |")
        for name in arguments.models:
            plain, crawled = (
                time_model(warehouse, name, CLOCKS[arguments.clock]) for warehouse in warehouses
            )
            cells = (
                f"{before:.3f} / {after:.3f} ({after / before:.1f}x)" if after > 0.001 else "under 0.001"
                for before, after in zip(plain, crawled, strict=True)
            )
            print(f"| `{name}` |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
