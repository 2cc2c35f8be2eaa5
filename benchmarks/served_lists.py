"""NDCG@20 of the lists that SQL serves after an append, for `tune`'s winner, `item_knn` and `popular`.

    python benchmarks/served_lists.py DATA_DIRECTORY [--data movietweetings journey visitors] [--budget 5m]

Each recommender is trained on the first nine tenths of the log. Each user's first two later events are then appended,
and `recommend()` in a plain DuckDB client is scored on that user's remaining events. Rows that share a time, such as a
basket, are one event. The data directory holds `movietweetings-100k/`.
"""

import argparse
import logging
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import duckdb
import polars as pl

import hiersql
from hiersql.demo import retail, streaming

TRAINING_SHARE = 0.9
APPENDED_EVENT_COUNT = 2
TOP_N = 20
BASELINES = ("item_knn", "popular")
VISITOR_SHARE = 0.75
MAX_VISIT_LENGTH = 6
TRIALS_SQL = (
    "SELECT model, status, count(*) AS trials, max(value) AS best FROM trials GROUP BY ALL ORDER BY best DESC"
)
SCORE_SQL = f"""
WITH lists AS MATERIALIZED (
    SELECT list.*
    FROM (SELECT DISTINCT user_id FROM relevant) AS test_users,
        recommend($name, test_users.user_id, n := {TOP_N}) AS list
)
SELECT value, low, high, users FROM score_lists('lists', 'relevant', n := {TOP_N}) WHERE metric = 'ndcg'
"""


class Dataset(NamedTuple):
    interactions: pl.DataFrame  # has the columns user_id and time
    items: Any
    users: pl.DataFrame | None = None
    target: str = "items"
    hierarchy: dict[str, Any] | None = None


def read_movietweetings(data_directory: Path) -> Dataset:
    directory = data_directory / "movietweetings-100k"
    rows = [line.split("::") for line in (directory / "ratings.dat").read_text("utf-8").splitlines()]
    interactions = pl.DataFrame(rows, ["user_id", "item_id", "rating", "time"], orient="row").with_columns(
        pl.col("rating").cast(pl.Int32), time=pl.from_epoch(pl.col("time").cast(pl.Int64))
    )
    return Dataset(
        interactions, directory / "movies.dat", hierarchy={"name": "genres", "attribute": "genres"}
    )


def read_journey(data_directory: Path) -> Dataset:
    hierarchy = {"name": "products", "path": retail.CATEGORY_COLUMNS}
    return Dataset(*retail.load_complete_journey(), "products.category", hierarchy)


def generate_visitors(data_directory: Path) -> Dataset:
    """Generated streaming data in which most users visit once, for a few titles, and have no row in `users`."""
    interactions, items, users = streaming.generate_tables(
        users=30_000, films=1_200, series=400, views=1_500_000
    )
    visitors = users.sample(fraction=VISITOR_SHARE, seed=0).select("user_id")
    first_views = (
        interactions.join(visitors, on="user_id")
        .join(
            items.select("item_id", title=pl.coalesce("series", pl.col("item_id").cast(pl.String))),
            on="item_id",
        )
        .sort("user_id", "time", "item_id")
        .unique(["user_id", "title"], keep="first", maintain_order=True)
    )
    # A visit starts at a random one of the user's titles, so that visits are spread over the year.
    view_index = pl.int_range(pl.len())
    visit_index = (view_index - view_index.sample(1, seed=0).first()).over("user_id")
    visits = (
        first_views.with_columns(visit_index=visit_index)
        .filter(pl.col("visit_index").is_between(0, MAX_VISIT_LENGTH - 1))
        .with_columns(
            time=pl.col("time").min().over("user_id") + pl.duration(minutes=30 * pl.col("visit_index"))
        )
        .select(interactions.columns)
    )
    return Dataset(
        pl.concat([interactions.join(visitors, on="user_id", how="anti"), visits]),
        items,
        users.join(visitors, on="user_id", how="anti"),
        "shows",
        {"name": "shows", "path": "series,season", "mixed": True},
    )


DATASETS: dict[str, Callable[[Path], Dataset]] = {
    "movietweetings": read_movietweetings,
    "journey": read_journey,
    "visitors": generate_visitors,
}


def split_log(interactions: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame, pl.DataFrame]:
    """Return the training rows, the rows to append and the test rows."""
    cutoff = interactions["time"].sort()[int(TRAINING_SHARE * interactions.height)]
    later = interactions.filter(pl.col("time") >= cutoff)
    is_appended = pl.col("time").rank("dense").over("user_id") <= APPENDED_EVENT_COUNT
    return interactions.filter(pl.col("time") < cutoff), later.filter(is_appended), later.filter(~is_appended)


def build_warehouse(path: Path, dataset: Dataset, interactions: pl.DataFrame) -> hiersql.Warehouse:
    warehouse = hiersql.connect(path)
    warehouse.load(interactions, dataset.items, dataset.users)
    warehouse.hierarchy(**dataset.hierarchy)
    return warehouse


def measure_dataset(name: str, dataset: Dataset, directory: Path, tune_options: dict[str, Any]) -> None:
    training_rows, appended_rows, test_rows = split_log(dataset.interactions)
    warehouse = build_warehouse(directory / f"{name}.duckdb", dataset, training_rows)
    started = time.perf_counter()
    warehouse.tune("tuned", dataset.target, **tune_options)
    tune_seconds = time.perf_counter() - started
    print(warehouse.sql(TRIALS_SQL), file=sys.stderr)
    for model in BASELINES:
        warehouse.train(model, model, dataset.target)
    started = time.perf_counter()
    warehouse.load(appended_rows, append=True)
    append_seconds = time.perf_counter() - started

    test_warehouse = build_warehouse(directory / f"{name}-test.duckdb", dataset, test_rows)
    ratings_sql = "SELECT user_id, kind, id FROM ratings($target_name)"
    relevant = test_warehouse.sql(ratings_sql, target_name=dataset.target).join(
        warehouse.sql(ratings_sql, target_name=dataset.target), on=["user_id", "kind", "id"], how="anti"
    )
    winner = warehouse.sql("SELECT model FROM recommenders WHERE recommender = 'tuned'").item()
    with duckdb.connect(warehouse.path, read_only=True) as client:
        client.register("relevant", relevant)
        results = [
            client.execute(SCORE_SQL, {"name": recommender}).fetchall()[0]
            for recommender in ("tuned", *BASELINES)
        ]
    (tuned_ndcg, *_, user_count), (item_knn_ndcg, *_), _ = results
    cells = [
        name,
        f"{user_count:,}",
        winner,
        *(f"{ndcg:.4f} ({low:.4f} to {high:.4f})" for ndcg, low, high, _ in results),
        f"{tuned_ndcg / item_knn_ndcg - 1:+.0%}",
        f"{tune_seconds:.0f} s",
        f"{append_seconds:.1f} s",
    ]
    print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description="Score the lists that SQL serves after an append.")
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("--data", nargs="+", choices=DATASETS, default=list(DATASETS))
    parser.add_argument("--budget", help="for tune; by default its own")
    arguments = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("hiersql").setLevel(logging.INFO)
    tune_options = {"budget": arguments.budget} if arguments.budget else {}
    print("| data | users | winner | its NDCG | item_knn | popular | over item_knn | tune | append |")
    print("| --- " * 9 + "|")
    with tempfile.TemporaryDirectory() as directory:
        for name in arguments.data:
            measure_dataset(name, DATASETS[name](arguments.data_directory), Path(directory), tune_options)


if __name__ == "__main__":
    main()
