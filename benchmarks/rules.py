"""The SQL latency of rules, pins, caps and balance, and the quality of `balance=repeat`.

    python benchmarks/warehouses.py reference reference.duckdb
    python benchmarks/rules.py latency reference.duckdb [--calls 20]
    python benchmarks/rules.py repeats new.duckdb [--cutoff 2017-12-04] [--households 2469]

`latency` trains the recommender `ruled` in the warehouse, and changes its rules for each row. It times a plain
read-only client with one thread, and alternates with plain calls, so that a busy machine affects both alike.
`repeats` loads the Complete Journey before the cutoff into a new warehouse, and scores lists on the next 28 days.
"""

import argparse
import statistics
import time
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

import duckdb
import polars as pl

import hiersql
from hiersql.demo import retail

LANGUAGE_RULE = "SELECT item_id, language AS user_language FROM items"
RULES: dict[str, dict[str, Any]] = {
    "allow by language": {"allow": LANGUAGE_RULE},
    "deny by `as_of`": {"deny": "SELECT item_id FROM items WHERE released > as_of - INTERVAL 3 YEAR"},
    "allow from an own table": {"allow": "FROM benchmark_stock"},
    "deny by `user_id`": {"deny": "SELECT user_id, item_id FROM interactions WHERE portion < 0.1"},
    "boost a genre": {"boost": "SELECT 'comedy' AS segment_id, 1.5 AS boost"},
    "pin": {"pin": "SELECT '12' AS item_id, 1 AS rank"},
}
SETTINGS: dict[str, dict[str, Any]] = {
    "`new_share=0.2`": {"new_share": 0.2},
    "`balance=kind`": {"balance": "kind"},
    "`balance=genres`": {"balance": "genres"},
    "`cap=genres:2`": {"cap": "genres:2"},
    "`cap=genres:50`": {"cap": "genres:50"},
    "`cap=genres:2+actors:1`": {"cap": "genres:2+actors:1"},
    "`cap=actors:1`, `balance=kind`": {"cap": "actors:1", "balance": "kind"},
}
LENGTHS = (10, 40, 160)
REPEAT_MODELS: dict[str, dict[str, Any]] = {"blend": {"examples": 40_000}, "item_knn": {}, "popular": {}}


def time_call(client: duckdb.DuckDBPyConnection, name: str, user_id: str, length: int) -> float:
    """Return the CPU time in milliseconds, from the query text to the last row."""
    start_time = time.process_time()
    client.execute(f"FROM recommend('{name}', '{user_id}', n := {length})").fetchall()
    return 1000 * (time.process_time() - start_time)


def measure_latency(warehouse: hiersql.Warehouse, call_count: int, pattern: str) -> None:
    for name in ("plain", "ruled"):
        warehouse.train(name, "item_knn", "shows")
    warehouse.sql(
        "CREATE OR REPLACE TABLE benchmark_stock AS SELECT item_id FROM items WHERE item_id::INTEGER % 10 > 0",
        write=True,
    )
    user_ids = warehouse.sql("SELECT user_id FROM users ORDER BY md5(user_id) LIMIT $n", n=call_count)[
        "user_id"
    ]
    print(
        "| constraint | plain, ms | with it, ms | ratio | n = 40, ms | n = 160, ms |\n" + "| --- " * 6 + "|"
    )
    for label, params in (RULES | SETTINGS).items():
        if pattern not in label:
            continue
        warehouse.rules("ruled", set=params, clear=True)
        calls = [
            ("plain", LENGTHS[0]),
            *(("ruled", length) for length in LENGTHS[: 3 if label in SETTINGS else 1]),
        ]
        with duckdb.connect(warehouse.path, read_only=True, config={"threads": 1}) as client:
            times = [
                [time_call(client, name, user_id, length) for name, length in calls] for user_id in user_ids
            ]
        plain_ms, first_ms, *longer_ms = map(statistics.median, zip(*times[1:], strict=True))
        cells = [f"{plain_ms:.1f}", f"{first_ms:.1f}", f"{first_ms / plain_ms:.2f}"]
        cells += [f"{value:.1f}" for value in longer_ms] or ["", ""]
        print(f"| {label} | {' | '.join(cells)} |", flush=True)


def measure_repeats(warehouse: hiersql.Warehouse, cutoff: datetime, household_count: int) -> None:
    """Print the share of repeats in the top 10, and the share of the repeats and of the others that was bought."""
    interactions, items, _ = retail.load_complete_journey()
    households = (
        interactions["user_id"].unique().sort().sample(fraction=1, shuffle=True, seed=0)[:household_count]
    )
    interactions = interactions.filter(pl.col("user_id").is_in(households.implode()))
    history = interactions.filter(pl.col("time") < cutoff)
    purchases = interactions.filter(pl.col("time").is_between(cutoff, cutoff + timedelta(28), closed="left"))
    warehouse.load(history, items)
    warehouse.hierarchy("products", path=retail.CATEGORY_COLUMNS)
    test_users = sorted(set(purchases["user_id"]) & set(history["user_id"]))
    pair = pl.struct("user_id", item_id="id")
    is_repeat, is_bought = (
        pair.is_in(rows.select(pl.struct("user_id", "item_id")).to_series().implode())
        for rows in (history, purchases)
    )
    print("| model | `balance_share` | repeats | precision | of repeats | of others | others by the model |")
    print("| --- " * 7 + "|")
    for model, params in REPEAT_MODELS.items():
        warehouse.train(model, model, set={"recommend_seen": True, **params})
        for share in (None, 0.7, 0.5, 0.3) if model == "blend" else (0.5,):
            if share is not None:
                warehouse.rules(model, set={"balance": "repeat", "balance_share": share})
            lists = warehouse.recommend(model, test_users)
            lists = lists.with_columns(is_repeat=is_repeat, is_bought=is_bought)
            repeats, others = lists.filter("is_repeat"), lists.filter(is_repeat=False)
            figures = [
                lists["is_repeat"].mean(),
                *(rows["is_bought"].mean() for rows in (lists, repeats, others)),
                (others["source"] == model).mean(),
            ]
            print(f"| {model} | {share} | {' | '.join(f'{figure:.3f}' for figure in figures)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure rules and reranking.")
    parser.add_argument("measurement", choices=["latency", "repeats"])
    parser.add_argument("warehouse", type=Path)
    parser.add_argument("--calls", type=int, default=20)
    parser.add_argument("--only", default="", help="time only the rows whose label contains this text")
    parser.add_argument("--cutoff", type=datetime.fromisoformat, default="2017-12-04")
    parser.add_argument("--households", type=int, default=2469)
    arguments = parser.parse_args()
    warehouse = hiersql.connect(arguments.warehouse)
    if arguments.measurement == "latency":
        measure_latency(warehouse, arguments.calls, arguments.only)
    else:
        measure_repeats(warehouse, arguments.cutoff, arguments.households)


if __name__ == "__main__":
    main()
