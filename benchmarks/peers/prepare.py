"""Write one case's inputs: `python -m benchmarks.peers.prepare CASE WORK_DIRECTORY DATA_DIRECTORY`."""

import sys
from pathlib import Path

import numpy as np
from scipy.sparse import save_npz

from benchmarks import warehouses
from benchmarks.peers.cases import CASES, FACTORS, GENERATED_LOGS, LARGE_K, SMALL_K, get_csv_name
from benchmarks.peers.generated_logs import write_log
from benchmarks.peers.hiersql_jobs import build_data
from hiersql import Warehouse, connect
from hiersql.datasets import apply_target_defaults, load_dataset
from hiersql.datasets.loader import get_target_state
from hiersql.datasets.source import DataSource
from hiersql.models.factorization.als import ALS
from hiersql.models.neighborhood.item_knn import ItemKNN


def prepare_case(name: str, work_directory: Path, data_directory: Path) -> None:
    directory, csv_path = work_directory / name, work_directory / get_csv_name(name)
    directory.mkdir(exist_ok=True)
    if name in GENERATED_LOGS:
        write_log(csv_path, GENERATED_LOGS[name])
        return
    case = CASES[name]
    warehouse = connect(work_directory / f"{case.warehouse}.duckdb")
    if not warehouse.path.exists():
        warehouses.build_warehouse(case.warehouse, warehouse.path, data_directory)
        interactions = warehouse.sql("SELECT user_id, item_id, portion, time FROM interactions")
        interactions.select(column for column in interactions if column.count()).write_csv(
            csv_path, datetime_format="%F %T"
        )
    write_arrays(warehouse, name, directory)
    if case.target == "shows":
        warehouse.sql("SELECT item_id, series FROM items").write_csv(directory / "items.csv")


def write_arrays(warehouse: Warehouse, name: str, directory: Path) -> None:
    case = CASES[name]
    with warehouse.store.read() as db:
        settings = apply_target_defaults(ItemKNN(), get_target_state(db, case.target))
    dataset = load_dataset(DataSource(warehouse.store), case.target, settings).drop_empty_rows()
    # Empty columns would only slow the peers.
    ratings = dataset.ratings[np.random.default_rng(0).permutation(len(dataset))][:, dataset.popularity > 0]
    # Libraries break ties differently, and ratings of exactly 1 make many.
    ratings.data *= np.random.default_rng(1).uniform(0.99, 1, ratings.nnz).astype(np.float32)
    all_users = build_data(ratings.sorted_indices())
    train, validation = all_users.split_randomly(0.2, 0)
    matrices = {
        "ratings": all_users.ratings,
        "train": train.ratings,
        "validation": validation,
        "weights_small_k": ItemKNN(k=SMALL_K)
        .fit(all_users.slice_rows(case.item_knn_users, len(all_users)), 0)
        .weights,
        "weights_large_k": ItemKNN(k=LARGE_K).fit(all_users, 0).weights,
    }
    for matrix_name, matrix in matrices.items():
        save_npz(directory / f"{matrix_name}.npz", matrix, compressed=False)
    fitted = ALS(factors=FACTORS, sweeps=3).fit(all_users, 0)
    np.save(directory / "users.npy", fitted.user_vectors)
    np.save(directory / "titles.npy", fitted.title_vectors)


if __name__ == "__main__":
    prepare_case(sys.argv[1], *map(Path, sys.argv[2:]))
