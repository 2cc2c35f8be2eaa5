"""The accuracy and the cost of serving titles that have no training data.

    python benchmarks/new_titles.py DATA_DIRECTORY [--part ranking displacement latency] [--seeds 0 1 2]

ranking       On Amazon Beauty, a random tenth of the items is loaded after training. The served lists, restricted to
              them by a rule, are scored on each user's reviews of them, against TF-IDF cosine on brand and category.
displacement  The default lists under the protocol `time`, without and with the hierarchy that promotes new titles.
latency       One SQL call and the batch lists on Beauty, with generated titles that nobody has seen.

The data directory holds `amazon-beauty/` (`interactions.parquet`, `items.parquet`) and `movietweetings-100k/`.
The method and its constants were chosen on the draw with seed 100, and on time windows before those used here.
"""

import argparse
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import duckdb
import numpy as np
import polars as pl
from scipy import stats
from scipy.sparse import csr_array
from sklearn.feature_extraction.text import TfidfVectorizer

import hiersql
from hiersql.demo import retail

PARTS = ("ranking", "displacement", "latency")
TOP_N = 10
NEW_SHARE = 0.1
CATEGORY_COLUMNS = [f"category_{depth}" for depth in range(1, 7)]
SQL_USER_COUNT = 20
NEW_TITLE_COUNTS = (100, 10_000, 100_000)


def read_beauty(data_directory: Path) -> tuple[pl.DataFrame, pl.DataFrame]:
    interactions, items = (
        pl.read_parquet(data_directory / "amazon-beauty" / f"{name}.parquet").cast({"item_id": pl.String})
        for name in ("interactions", "items")
    )
    path = pl.col("category").str.split(" > ")
    levels = {name: path.list.get(depth, null_on_oob=True) for depth, name in enumerate(CATEGORY_COLUMNS)}
    return interactions.cast({"user_id": pl.String}), items.drop("title").with_columns(**levels)


def build_beauty(path: Path, interactions: pl.DataFrame, items: pl.DataFrame) -> hiersql.Warehouse:
    warehouse = hiersql.connect(path)
    warehouse.load(interactions, items)
    warehouse.hierarchy("brands", path="brand")
    warehouse.hierarchy("categories", path=CATEGORY_COLUMNS)
    warehouse.train("home", "item_knn", "items")
    return warehouse


def rank_by_tfidf(items: pl.DataFrame, histories: pl.DataFrame, uses_ancestors: bool) -> pl.DataFrame:
    """Return user_id, rank and id of the new items with the highest cosine to the sum of each history's vectors."""
    documents = []
    for brand, category in items["brand", "category"].rows():
        path = category.split(" > ")
        depths = range(1 if uses_ancestors else len(path), len(path) + 1)
        documents.append(
            [" > ".join(path[:depth]) for depth in depths] + [f"brand {brand}"] * (brand is not None)
        )
    vectors = TfidfVectorizer(analyzer=list).fit_transform(documents)
    user_ids, rows = np.unique(histories["user_id"].to_numpy(), return_inverse=True)
    columns = histories["item_id"].replace_strict(items["item_id"], range(items.height)).to_numpy()
    profiles = csr_array((np.ones(len(rows)), (rows, columns)), (len(user_ids), items.height)) @ vectors
    scores = profiles @ vectors[items["is_new"].to_numpy()].T.toarray()
    top_indices = np.argsort(-scores, axis=1, kind="stable")[:, :TOP_N]
    return pl.DataFrame(
        {
            "user_id": np.repeat(user_ids, TOP_N).tolist(),
            "rank": np.tile(np.arange(1, TOP_N + 1), len(user_ids)),
            "id": items.filter("is_new")["item_id"].gather(top_indices.ravel()),
        }
    )


def compute_ndcg(lists: pl.DataFrame, relevant: pl.DataFrame) -> np.ndarray:
    """Return the NDCG of each user of `relevant`, by user id."""
    gain = 1 / (pl.col("rank") + 1).log(2)
    hits = relevant.join(lists, how="left", left_on=["user_id", "item_id"], right_on=["user_id", "id"])
    users = (
        hits.group_by("user_id").agg(dcg=gain.sum(), count=pl.len().clip(upper_bound=TOP_N)).sort("user_id")
    )
    ideal_dcgs = np.cumsum(1 / np.log2(np.arange(2, TOP_N + 2)))
    return users["dcg"].to_numpy() / ideal_dcgs[users["count"].to_numpy() - 1]


def format_gain(values: np.ndarray, baseline: np.ndarray) -> str:
    """Return the mean paired difference and its 95% interval, relative to the mean of `baseline`."""
    low, high = np.array(stats.ttest_rel(values, baseline).confidence_interval()) / baseline.mean()
    return f"{values.mean() / baseline.mean() - 1:+.1%} ({low:+.1%} to {high:+.1%})"


def print_row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_header(*names: str) -> None:
    print()
    print_row(*names)
    print_row(*["---"] * len(names))


def measure_ranking(data_directory: Path, directory: Path, seeds: list[int]) -> None:
    interactions, all_items = read_beauty(data_directory)
    print_header("seed", "users", "served", "TF-IDF, whole path", "TF-IDF, leaf", "over the better TF-IDF")
    for seed in seeds:
        items = all_items.with_columns(
            is_new=np.random.default_rng(seed).random(all_items.height) < NEW_SHARE
        )
        histories = interactions.join(items.filter("is_new"), on="item_id", how="anti")
        relevant = interactions.join(items.filter("is_new"), on="item_id", how="semi")
        relevant = relevant.join(histories, on="user_id", how="semi")
        warehouse = build_beauty(
            directory / f"ranking-{seed}.duckdb", histories, items.filter(~pl.col("is_new"))
        )
        warehouse.load(items=items.filter("is_new"), append=True)
        warehouse.rules("home", allow="SELECT item_id FROM items WHERE is_new::BOOLEAN")
        user_ids = relevant["user_id"].unique().sort().to_list()
        lists = warehouse.recommend("home", user_ids, TOP_N)
        with duckdb.connect(warehouse.path, read_only=True) as client:
            for user_id in user_ids[:SQL_USER_COUNT]:
                sql_ids = client.sql(f"FROM recommend('home', ?, n := {TOP_N})", params=[user_id]).pl()["id"]
                assert sql_ids.equals(lists.filter(user_id=user_id)["id"]), (
                    f"SQL differs for the user {user_id}."
                )
        test_histories = histories.join(relevant, on="user_id", how="semi")
        served = compute_ndcg(lists, relevant)
        baselines = [
            compute_ndcg(rank_by_tfidf(items, test_histories, flag), relevant) for flag in (True, False)
        ]
        means = (f"{values.mean():.4f}" for values in (served, *baselines))
        print_row(seed, f"{len(user_ids):,}", *means, format_gain(served, max(baselines, key=np.mean)))


def measure_displacement(data_directory: Path, directory: Path) -> None:
    movies = data_directory / "movietweetings-100k"
    datasets = {
        "MovieTweetings": (
            (movies / "ratings.dat", movies / "movies.dat"),
            {"attribute": "genres"},
            ["item_knn"],
        ),
        "Complete Journey": (
            retail.load_complete_journey(),
            {"path": retail.CATEGORY_COLUMNS},
            ["item_knn", "repeat"],
        ),
    }
    print_header("data", "model", "NDCG@20 without the hierarchy", "with it", "difference")
    for name, (tables, hierarchy, models) in datasets.items():
        warehouse = hiersql.connect(directory / f"{name}.duckdb")
        warehouse.load(*tables)
        before = [evaluate_in_time(warehouse, model) for model in models]
        warehouse.hierarchy("groups", **hierarchy)
        for model, baseline in zip(models, before, strict=True):
            values = evaluate_in_time(warehouse, model)
            change = "no list's NDCG changes" if (values == baseline).all() else format_gain(values, baseline)
            print_row(name, model, f"{baseline.mean():.4f}", f"{values.mean():.4f}", change)


def evaluate_in_time(warehouse: hiersql.Warehouse, model: str) -> np.ndarray:
    run_id = warehouse.evaluate(model, "items", protocol="time", top_n=20)["run_id"][0]
    query = "SELECT value FROM user_metrics WHERE run_id = $run AND metric = 'ndcg' AND subset = 'all' ORDER BY user_id"
    return warehouse.sql(query, run=run_id)["value"].to_numpy()


def measure_latency(data_directory: Path, directory: Path) -> None:
    interactions, items = read_beauty(data_directory)
    warehouse = build_beauty(directory / "latency.duckdb", interactions, items)
    warehouse.recommend("home")
    print_header("new titles", "recommend in SQL, median ms", "lists of all users in Python, s")
    for count in (0, *NEW_TITLE_COUNTS):
        copies = items.sample(count, with_replacement=True, seed=0)
        new_items = copies.with_columns(item_id=pl.format("new {}", pl.int_range(pl.len())))
        warehouse.load(items=pl.concat([items, new_items]), replace=True)
        durations = []
        with duckdb.connect(warehouse.path, read_only=True, config={"threads": 1}) as client:
            for user_id in range(1, SQL_USER_COUNT + 1):
                start_time = time.perf_counter()
                client.execute("FROM recommend('home', ?)", [str(user_id)]).fetchall()
                durations.append(time.perf_counter() - start_time)
        start_time = time.perf_counter()
        warehouse.recommend("home")
        batch_seconds = time.perf_counter() - start_time
        print_row(f"{count:,}", f"{1000 * statistics.median(durations):.0f}", f"{batch_seconds:.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure the serving of titles that have no training data.")
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("--part", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2], help="of the draws of new items")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        parts = {
            "ranking": partial(measure_ranking, seeds=arguments.seeds),
            "displacement": measure_displacement,
            "latency": measure_latency,
        }
        for part in arguments.part:
            parts[part](arguments.data_directory, Path(directory))


if __name__ == "__main__":
    main()
