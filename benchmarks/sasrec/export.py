"""Write the fold of the protocol `last` as NAME.npz, for the other scripts of this directory.

python -m benchmarks.sasrec.export DATA_DIRECTORY OUTPUT_DIRECTORY [NAME]...
"""

import argparse
from pathlib import Path

import numpy as np

import hiersql
from benchmarks import warehouses
from hiersql.data.key_index import get_indices
from hiersql.datasets.loader import apply_target_defaults, get_target_state
from hiersql.datasets.source import DataSource
from hiersql.evaluation.request_splitters import LeaveLastOutSplitter
from hiersql.models.baselines.popular import Popular
from hiersql.models.sequential.sasrec_inputs import build_histories, build_segments
from hiersql.warehouse import Warehouse

NAMES = ("beauty", "toys", "ml", "long")
LONG_SIZE = {"users": 600, "films": 1500, "series": 100, "views": 150_000}


def open_warehouse(name: str, data_directory: Path, output_directory: Path) -> Warehouse:
    """Return the warehouse `name` in `output_directory`, and build it if it does not exist."""
    path = output_directory / f"{name}.duckdb"
    if path.exists():
        return hiersql.connect(path)
    if name != "long":
        return warehouses.build_warehouse(name, path, data_directory)
    warehouse = hiersql.connect(path)
    warehouses.load_streaming_data(warehouse, LONG_SIZE)
    return warehouse


def export_fold(warehouse: Warehouse, path: Path) -> None:
    source = DataSource(warehouse.store)
    with source.read() as db:
        config = apply_target_defaults(Popular(), get_target_state(db, "items"))
    (fold,) = LeaveLastOutSplitter(target="items", test_users=None).create_folds(source, config)
    train = fold.train
    segments = build_segments(train.groups.values(), len(train.title_keys))
    np.savez_compressed(
        path,
        **build_histories(train)._asdict(),
        segment_indices=segments.indices,
        segment_weights=segments.weights,
        test_rows=get_indices(train.user_keys, fold.ground_truth["user_key"].to_numpy()),
        test_titles=get_indices(train.title_keys, fold.ground_truth["title_key"].to_numpy()),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description="Export folds as arrays.")
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("names", nargs="*", default=NAMES, help=", ".join(NAMES))
    arguments = parser.parse_args()
    arguments.output_directory.mkdir(parents=True, exist_ok=True)
    for name in arguments.names:
        warehouse = open_warehouse(name, arguments.data_directory, arguments.output_directory)
        export_fold(warehouse, arguments.output_directory / f"{name}.npz")


if __name__ == "__main__":
    main()
