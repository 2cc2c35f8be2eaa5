"""NDCG@10 of `sasrec` and the models it is compared with, under the protocol `last`, with paired intervals.

    python -m benchmarks.sasrec.quality DATA_DIRECTORY OUTPUT_DIRECTORY NAME [COMPARISON]...

The warehouse stays in the output directory, so a later call reuses the runs that it shares with an earlier one.
"""

import argparse
import logging
from pathlib import Path

import polars as pl

import hiersql
from benchmarks.sasrec.export import NAMES, open_warehouse
from hiersql.models import get_model_class

BLEND_MEMBERS = "markov+rp3beta(k=200)+popular"
# The configuration with sasrec, and the one that it is compared with.
COMPARISONS = {
    "hierarchy": (("sasrec", {}), ("sasrec", {"hierarchy": False})),
    "markov": (("sasrec", {}), ("markov", {})),
    "blend": (("blend", {"members": f"{BLEND_MEMBERS}+sasrec"}), ("blend", {"members": BLEND_MEMBERS})),
}


def evaluate_config(warehouse: hiersql.Warehouse, name: str, params: dict[str, object], seed: int) -> int:
    """Print the configuration's metrics, and return its run id."""
    rows = warehouse.evaluate(get_model_class(name)(**params), protocol="last", top_n=10, seed=seed)
    metrics = dict(rows.filter(subset="all").select("metric", "value").rows())
    print(f"{name} {params}: HR@10 {metrics['hit_rate']:.4f}, NDCG@10 {metrics['ndcg']:.4f}", flush=True)
    return rows["run_id"][0]


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure the accuracy of sasrec.")
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("name", choices=NAMES)
    parser.add_argument("comparisons", nargs="*", default=list(COMPARISONS), help=", ".join(COMPARISONS))
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("hiersql").setLevel(logging.INFO)
    arguments.output_directory.mkdir(parents=True, exist_ok=True)
    warehouse = open_warehouse(arguments.name, arguments.data_directory, arguments.output_directory)
    for comparison in arguments.comparisons:
        run_ids = [evaluate_config(warehouse, *config, arguments.seed) for config in COMPARISONS[comparison]]
        with pl.Config(tbl_cols=-1, float_precision=4):
            print(warehouse.compare(*run_ids).filter(metric="ndcg"))


if __name__ == "__main__":
    main()
