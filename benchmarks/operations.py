"""The time of audiences, campaigns, order loads, the report, erasure, publishing and database tables.

    python benchmarks/operations.py W.duckdb DIRECTORY

W is a warehouse of `benchmarks/warehouses.py`. It is copied into DIRECTORY, and not changed.
"""

import logging
import shutil
import sys
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

import hiersql

# An order for each user and day. Of the orders, 2% are cancelled, and 2% are refunded in a later row.
ORDER_LINES = """
WITH lines AS (
    SELECT
        user_id || '-' || time::DATE AS order_id, user_id, item_id, time::DATE::TIMESTAMP AS time,
        1 + hash(time) % 3 AS quantity, 1 + hash(item_id) % 50 AS price,
        if(hash(order_id) % 50 = 0, 'cancelled', 'paid') AS order_status
    FROM interactions
)
FROM lines
UNION ALL
SELECT * REPLACE (time + INTERVAL 1 HOUR AS time, 'refunded' AS order_status) FROM lines WHERE hash(order_id) % 50 = 1
"""


def print_duration(name: str, operation: Callable[[], Any]) -> None:
    start_time, start_cpu_time = time.perf_counter(), time.process_time()
    operation()
    seconds, cpu_seconds = time.perf_counter() - start_time, time.process_time() - start_cpu_time
    print(f"| {name} | {seconds:.2f} | {cpu_seconds:.2f} |", flush=True)


def measure_operations(source: Path, directory: Path) -> None:
    logging.disable(logging.WARNING)
    directory.mkdir(parents=True)
    warehouse = hiersql.connect(shutil.copy(source, directory / "w.duckdb"))
    warehouse.train("mail", "item_knn", "shows")
    user_id, item_id, end_time = warehouse.sql(
        "SELECT min(user_id), min(item_id), max(time) FROM interactions"
    ).row(0)
    last_day = f"time >= '{end_time.date()}'"
    for name, condition in (("orders", f"NOT {last_day}"), ("day", last_day)):
        warehouse.sql(f"COPY (FROM ({ORDER_LINES}) WHERE {condition}) TO '{directory / name}.parquet'")
    orders = hiersql.connect(directory / "orders.duckdb")
    clicks = "SELECT user_id, kind, id, time + INTERVAL 1 HOUR AS time FROM campaign_sends"
    clicks += " WHERE hash(user_id, id) % 20 = 0"
    table = f"{directory / 'shop.sqlite'}#lists"
    operations: dict[str, Callable[[], Any]] = {
        "`recommend`, everyone": lambda: warehouse.recommend("mail"),
        "`audience`": lambda: warehouse.audience("mail", item_id, kind="item"),
        "`audience --backtest`": lambda: warehouse.audience_backtest("mail", item_id, kind="item"),
        "`campaign send`, everyone": lambda: warehouse.campaign_send(
            "weekly", "mail", holdout=0.1, time=end_time - timedelta(days=14)
        ),
        "`campaign load`, clicks": lambda: warehouse.campaign_load(responses=clicks),
        "`campaign rates`": warehouse.campaign_rates,
        "`campaign effects`": warehouse.campaign_effects,
        "`report`": lambda: warehouse.report(directory / "report.html"),
        "`export lists` to SQLite": lambda: warehouse.export("mail", "lists", table),
        "`publish`": lambda: warehouse.publish(directory / "live.duckdb"),
        "`erase`": lambda: warehouse.erase(user_id),
        "`load`, orders with statuses": lambda: orders.load(directory / "orders.parquet"),
        "`load --append`, a day of orders": lambda: orders.load(directory / "day.parquet", append=True),
    }
    print("| operation | seconds | CPU seconds |\n| --- | ---: | ---: |")
    for name, operation in operations.items():
        print_duration(name, operation)


if __name__ == "__main__":
    measure_operations(Path(sys.argv[1]), Path(sys.argv[2]))
