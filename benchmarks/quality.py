"""The accuracy of `tune` and the blend on public datasets.

    python benchmarks/quality.py DATA_DIRECTORY [CASE]... [--step tune|hierarchy]... [--seed N]...

The data directory is that of warehouses.py. Each difference has the 95% interval of a paired test over the users.
"""

import argparse
import json
import logging
import tempfile
import time
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any, NamedTuple

import polars as pl
import warehouses

from hiersql.warehouse import Warehouse

CUTOFF = datetime(2017, 12, 4)
FRESH_ITEM_AGE = timedelta(weeks=4)
METRICS = ("recall", "ndcg")


class Case(NamedTuple):
    dataset: str
    top_n: int
    protocol: str
    parameters: dict[str, Any] = {}  # noqa: RUF012


CASES = {
    "gowalla": Case("gowalla", 20, "given"),
    "beauty": Case("beauty", 10, "last"),
    "toys": Case("toys", 10, "last"),
    "retail-new": Case("cj", 20, "time"),
    "retail": Case("cj", 20, "time", {"recommend_seen": True}),
}


class Benchmark:
    """One case with one seed. Each step prints its comparisons."""

    def __init__(self, case: Case, warehouse: Warehouse, arguments: argparse.Namespace, seed: int) -> None:
        self.case, self.warehouse, self.arguments, self.seed = case, warehouse, arguments, seed
        self.options: dict[str, Any] = {"protocol": case.protocol, "top_n": case.top_n, "seed": seed}
        if case.protocol == "given":
            self.options["test"] = arguments.data_directory / case.dataset / "test.parquet"
        if case.protocol == "time":
            self.options["cutoff"] = CUTOFF

    def measure_tune(self) -> None:
        """Compare the winner with the best single model on validation data, and with default `rp3beta`."""
        # A given test set is withheld from `tune`, and only scores the lists that it serves.
        is_given = self.case.protocol == "given"
        options = {"top_n": self.case.top_n, "seed": self.seed} if is_given else self.options
        start_time = time.perf_counter()
        rows = self.warehouse.tune(
            "best",
            budget=self.arguments.budget,
            metric=self.arguments.metric,
            set=self.case.parameters,
            **options,
        )
        print(f"tune took {time.perf_counter() - start_time:.0f} s.")
        if is_given:
            lists = self.warehouse.recommend("best", top_n=self.case.top_n).select("user_id", "id", "rank")
            rows = self.warehouse.evaluate(lists={"tune": lists}, **self.options)
        trials = self.warehouse.sql(
            "FROM trials WHERE tuning_id = (SELECT max(tuning_id) FROM trials) ORDER BY value DESC NULLS LAST"
        )
        print(
            trials.filter((pl.col("model") == "blend") | pl.col("model").is_first_distinct()).select(
                "model",
                pl.col("params").str.json_path_match("$.examples").alias("examples"),
                *("value", "seconds", "status", "chosen", "note"),
            )
        )
        best_single = trials.filter(pl.col("model") != "blend", status="completed").row(0, named=True)
        # `evaluate` reads a list as a grid. The only lists are the rules, which are empty.
        params = {
            name: value
            for name, value in json.loads(best_single["params"]).items()
            if not isinstance(value, list | dict | None)
        }
        other_runs = {
            f"tuned {best_single['model']}": self._evaluate(best_single["model"], params),
            "rp3beta": self._evaluate("rp3beta"),
        }
        self._print_comparisons("tune", rows["run_id"][0], other_runs)

    def measure_hierarchy(self) -> None:
        """Compare the default blend with itself without the hierarchies."""
        subsets = {"fresh": self._find_fresh_items()} if self.case.protocol == "time" else {}
        run_id, other_run_id = (
            self._evaluate("blend", {"hierarchy": hierarchy}, subsets) for hierarchy in (True, False)
        )
        for subset in ("all", *subsets):
            self._print_comparisons("blend", run_id, {"hierarchy=false": other_run_id}, subset)

    def _evaluate(
        self, model: str, params: dict[str, Any] | None = None, subsets: dict[str, list[str]] | None = None
    ) -> int:
        params = (params or {}) | self.case.parameters
        return self.warehouse.evaluate(model, set=params, subsets=subsets, **self.options)["run_id"][0]

    def _find_fresh_items(self) -> list[str]:
        items = self.warehouse.sql("SELECT item_id, min(time) AS first FROM interactions GROUP BY item_id")
        is_fresh = pl.col("first").is_between(CUTOFF - FRESH_ITEM_AGE, CUTOFF, closed="left")
        return items.filter(is_fresh)["item_id"].to_list()

    def _print_comparisons(
        self, name: str, run_id: int, other_runs: dict[str, int], subset: str = "all"
    ) -> None:
        for other_name, other_run_id in other_runs.items():
            comparison = self.warehouse.compare(run_id, other_run_id, subset)
            for row in comparison.filter(pl.col("metric").is_in(METRICS)).iter_rows(named=True):
                print(
                    f"{row['metric']}@{row['top_n']} on {subset} items: {name} {row['value']:.4f}, "
                    f"{other_name} {row['other_value']:.4f}, difference {row['difference']:+.4f} "
                    f"({row['low']:+.4f} to {row['high']:+.4f})",
                    flush=True,
                )


STEPS = {
    "tune": Benchmark.measure_tune,
    "hierarchy": Benchmark.measure_hierarchy,
}


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure the accuracy of tune and the blend.")
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("cases", nargs="*", choices=CASES, help="default: all")
    parser.add_argument("--step", action="append", choices=STEPS, help="default: tune")
    parser.add_argument("--seed", action="append", type=int, help="default: 0")
    parser.add_argument("--budget", default="5m", help="of tune")
    parser.add_argument("--metric", default="ndcg", choices=METRICS, help="of tune")
    arguments = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("hiersql").setLevel(logging.INFO)
    pl.Config(tbl_rows=-1, tbl_cols=-1, tbl_width_chars=160, fmt_str_lengths=90, float_precision=4)
    for name in arguments.cases or CASES:
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, f"{name}.duckdb")
            warehouse = warehouses.build_warehouse(CASES[name].dataset, path, arguments.data_directory)
            for seed in arguments.seed or [0]:
                for step in arguments.step or ["tune"]:
                    print(f"\n{name}, {step}, seed {seed}", flush=True)
                    STEPS[step](Benchmark(CASES[name], warehouse, arguments, seed))


if __name__ == "__main__":
    main()
