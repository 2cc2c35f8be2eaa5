"""Wall time on Spark with one executor and with two, beside MLlib's ALS and the local engine.

    python benchmarks/spark_scale.py DIRECTORY [--rows 3000000] [--factors 32] [--sweeps 10] [--executors 1 2]

The log is generated, and its last tenth is held out. Each column runs in a new process, on a new cluster of this
machine whose executors are each pinned to one core (Linux only). The driver is not pinned.

MLlib gets hiersql's ratings as Parquet with integer ids, prepared outside its time, and the same factors, iterations
and confidences. hiersql's `train` also computes the ratings and stores the recommender. The script fails unless both
reach about the same recall. After an installation, run it once with few rows, so that no time includes compiling.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import polars as pl
import psutil

import hiersql

TOP_N = 10
ALPHA = 1.0
# MLlib multiplies its value by each row's number of ratings. On a validation split of the default training log, either
# is within 6% of the best recall of its kind.
REGULARIZATION = 20.0
MLLIB_REGULARIZATION = 0.01
TEST_USER_COUNT = 5000
MAX_RECALL_RATIO = 1.15
EXECUTOR_MEMORY_MB = 2048
STEP_LABELS = {
    "start": "start Spark",
    "load": "`load`",
    "item_knn": "`train` of `item_knn`",
    "evaluate": "`evaluate` of `item_knn`",
    "als": "`train` of `als`",
    "mllib": "MLlib: `ALS.fit`",
    "lists": "`recommend` of `als`, to Parquet",
}
RECALL_LABELS = {"als": "`als`", "mllib": "MLlib"}
MEMORY_LABELS = {"python": "driver's Python", "java": "driver's Java", "worker": "a Python worker"}


def prepare_data(directory, row_count):
    """Write the training log, MLlib's ratings, and the test users' new items."""
    from hiersql.demo.streaming import generate_tables

    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir(parents=True)
    log = generate_tables(row_count // 100, 10_000, 200, row_count).interactions
    is_training = pl.col("time") < log["time"].quantile(0.9)
    log.filter(is_training).write_parquet(directory / "log.parquet")
    warehouse = hiersql.connect(directory / "prepared.duckdb")
    warehouse.load(directory / "log.parquet")
    ratings = warehouse.sql("SELECT user_id, id, rating FROM ratings('items') ORDER BY ALL").with_columns(
        user=pl.col("user_id").rank("dense").cast(pl.Int32) - 1,
        item=pl.col("id").rank("dense").cast(pl.Int32) - 1,
    )
    ratings.write_parquet(directory / "ratings.parquet")
    pairs = log.filter(~is_training).select("user_id", id=pl.col("item_id").cast(pl.String)).unique()
    pairs = pairs.join(ratings, on="user_id", how="semi").join(ratings, on=["user_id", "id"], how="anti")
    test_users = pairs["user_id"].unique().sort().shuffle(seed=0).head(TEST_USER_COUNT)
    pairs.filter(pl.col("user_id").is_in(test_users.implode())).write_parquet(directory / "test.parquet")


def compute_recall(directory, lists):
    """Return the mean share of a test user's new items that are in `lists`, which has user_id and id."""
    hits = lists.select("user_id", "id", is_hit=True)
    pairs = pl.read_parquet(directory / "test.parquet").join(hits, on=["user_id", "id"], how="left")
    return pairs.group_by("user_id").agg(pl.col("is_hit").is_not_null().mean())["is_hit"].mean()


def rank_unseen_items(directory, model):
    """Return the test users' lists from the factors of MLlib's `model`, without the items that they have rated."""
    user_vectors, item_vectors = (
        np.array(pl.from_arrow(factors.toArrow()).sort("id")["features"].to_list(), np.float32)
        for factors in (model.userFactors, model.itemFactors)
    )
    ratings = pl.read_parquet(directory / "ratings.parquet")
    item_ids = ratings["id"].unique().sort()
    histories = ratings.join(pl.read_parquet(directory / "test.parquet"), on="user_id", how="semi")
    lists = []
    for (user_id, user), history in histories.group_by("user_id", "user"):
        scores = item_vectors @ user_vectors[user]
        scores[history["item"].to_numpy()] = -np.inf
        lists.append(pl.DataFrame({"user_id": user_id, "id": item_ids[np.argsort(-scores)[:TOP_N]]}))
    return pl.concat(lists)


class Measurements:
    """The seconds of each step, the recall of each model, and the peak resident bytes of each kind of process."""

    def __init__(self):
        self.seconds, self.recall, self.memory = {}, {}, {}
        threading.Thread(target=self._sample_memory, daemon=True).start()

    @contextmanager
    def time_step(self, step):
        start_time = time.perf_counter()
        yield
        self.seconds[step] = time.perf_counter() - start_time
        print(f"{step}: {self.seconds[step]:.1f} s", file=sys.stderr)

    def _sample_memory(self):
        driver = psutil.Process()
        # MLlib runs last, and its memory is left out.
        while "lists" not in self.seconds:
            for process in [driver, *driver.children(recursive=True)]:
                with suppress(psutil.Error):
                    kinds = {
                        "python": process == driver,
                        "java": process.ppid() == driver.pid,
                        "worker": "pyspark.daemon" in process.cmdline(),
                    }
                    for kind in filter(kinds.get, kinds):
                        self.memory[kind] = max(self.memory.get(kind, 0), process.memory_info().rss)
            time.sleep(0.5)


def start_cluster(warehouse, executor_count):
    """Return the session once each executor is pinned to a core. Its Python workers inherit that."""
    spark = warehouse.backend.engine.session
    while len(spark.sparkContext.statusTracker().getExecutorInfos()) <= executor_count:
        time.sleep(0.1)
    executors = [
        process
        for process in psutil.Process().children(recursive=True)
        if process.name() == "java" and "CoarseGrainedExecutorBackend" in " ".join(process.cmdline())
    ]
    for executor, core in zip(executors, sorted(os.sched_getaffinity(0))[:executor_count], strict=True):
        for thread in executor.threads():
            with suppress(ProcessLookupError):
                os.sched_setaffinity(thread.id, {core})
    return spark


def run_hiersql(warehouse, arguments, measurements):
    directory = arguments.directory
    with measurements.time_step("load"):
        warehouse.load(directory / "log.parquet")
    with measurements.time_step("item_knn"):
        warehouse.train("neighbors", "item_knn")
    with measurements.time_step("evaluate"):
        warehouse.evaluate("item_knn", test_users=500)
    # The default live model would add a fit of item_knn.
    model = hiersql.ALS(
        factors=arguments.factors,
        sweeps=arguments.sweeps,
        alpha=ALPHA,
        regularization=REGULARIZATION,
        live_model="popular",
    )
    with measurements.time_step("als"):
        warehouse.train("factors", model)
    output_directory = directory / f"lists-{arguments.job}"
    with measurements.time_step("lists"):
        if arguments.job:
            warehouse.recommend("factors", top_n=TOP_N, output_dir=output_directory)
        else:
            lists = warehouse.recommend("factors", top_n=TOP_N)
            lists.write_parquet(output_directory / "lists.parquet", mkdir=True)
    measurements.recall["als"] = compute_recall(directory, pl.read_parquet(output_directory / "*.parquet"))


def run_mllib(spark, arguments, measurements):
    from pyspark.ml.recommendation import ALS

    directory = arguments.directory
    # Without checkpoints, the lineage of ten iterations overflows an executor's stack.
    spark.sparkContext.setCheckpointDir(str(directory / "checkpoints"))
    estimator = ALS(
        rank=arguments.factors,
        maxIter=arguments.sweeps,
        implicitPrefs=True,
        alpha=ALPHA,
        regParam=MLLIB_REGULARIZATION,
        # The default of 10 blocks would give these few cores more tasks and larger shuffles.
        numUserBlocks=arguments.job,
        numItemBlocks=arguments.job,
        checkpointInterval=5,
        seed=0,
    )
    with measurements.time_step("mllib"):
        model = estimator.fit(spark.read.parquet(str(directory / "ratings.parquet")))
    measurements.recall["mllib"] = compute_recall(directory, rank_unseen_items(directory, model))


def run_job(arguments):
    """Print the measurements on `arguments.job` executors, or for 0 on the local engine, as JSON."""
    executor_count, measurements = arguments.job, Measurements()
    master = f"local-cluster[{executor_count},1,{EXECUTOR_MEMORY_MB}]" if executor_count else None
    os.environ["PYSPARK_SUBMIT_ARGS"] = f"--executor-memory {EXECUTOR_MEMORY_MB}m pyspark-shell"
    warehouse = hiersql.connect(arguments.directory / f"{executor_count}.duckdb", master=master)
    if executor_count:
        with measurements.time_step("start"):
            spark = start_cluster(warehouse, executor_count)
    run_hiersql(warehouse, arguments, measurements)
    if executor_count:
        run_mllib(spark, arguments, measurements)
    print(json.dumps(vars(measurements)))


def print_table(results):
    """`results` has each job's measurements by executor count, with the local engine first."""
    counts = list(results)[1:]
    headings = ["local engine", *(f"{count} executor{'s' * (count > 1)}" for count in counts), "speed-up"]
    print(f"| | {' | '.join(headings)} |\n| --- |{' ---: |' * len(headings)}")

    def print_row(label, group, key, format_value):
        values = [result[group].get(key) for result in results.values()]
        cells = ["" if value is None else format_value(value) for value in values]
        has_speedup = group == "seconds" and key != "start" and len(counts) > 1
        cells.append(f"{values[1] / values[-1]:.2f}x" if has_speedup else "")
        print(f"| {label} | {' | '.join(cells)} |")

    for step, label in STEP_LABELS.items():
        print_row(label, "seconds", step, "{:.1f} s".format)
    for model, label in RECALL_LABELS.items():
        print_row(f"recall@{TOP_N}: {label}", "recall", model, "{:.4f}".format)
    for kind, label in MEMORY_LABELS.items():
        print_row(f"peak memory: {label}", "memory", kind, lambda size: f"{size / 1e6:,.0f} MB")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--rows", type=int, default=3_000_000)
    parser.add_argument("--factors", type=int, default=32)
    parser.add_argument("--sweeps", type=int, default=10)
    parser.add_argument("--executors", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--job", type=int, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    arguments.directory = arguments.directory.absolute() / f"spark-scale-{arguments.rows}"
    if arguments.job is not None:
        return run_job(arguments)
    prepare_data(arguments.directory, arguments.rows)
    results = {}
    for executor_count in (0, *arguments.executors):
        command = [sys.executable, *sys.argv, "--job", str(executor_count)]
        output = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
        results[executor_count] = json.loads(output.splitlines()[-1])
    print_table(results)
    recalls = [recall for result in results.values() for recall in result["recall"].values()]
    if max(recalls) > MAX_RECALL_RATIO * min(recalls):
        sys.exit(f"The recalls differ by a factor above {MAX_RECALL_RATIO}, so the times are not comparable.")


if __name__ == "__main__":
    main()
