"""The warehouses that the benchmarks run on.

    python benchmarks/warehouses.py NAME OUTPUT.duckdb DATA_DIRECTORY

The data directory holds `ml-latest-small/`, `movietweetings-100k/` and `gowalla/` (`train.parquet`,
`test.parquet`) as they are published, and `amazon-beauty/` and `amazon-toys/` (`interactions.parquet`,
`items.parquet`). The generated datasets and the Complete Journey need none.
"""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path

import hiersql
from hiersql.demo import retail, streaming
from hiersql.warehouse import Warehouse

SIZES = {
    "demo": streaming.DEMO_SIZE,
    "tenth": {name: count // 10 for name, count in streaming.REFERENCE_SIZE.items()},
    "reference": streaming.REFERENCE_SIZE,
}


def load_generated(size: str, warehouse: Warehouse, data_directory: Path) -> None:
    load_streaming_data(warehouse, SIZES[size])


def load_streaming_data(warehouse: Warehouse, size: dict[str, int]) -> None:
    warehouse.load(*streaming.generate_tables(**size))
    warehouse.hierarchy("shows", path="series,season", mixed=True, order="season,episode")
    warehouse.hierarchy("genres", attribute="genres")
    warehouse.hierarchy("actors", attribute="actors")


def load_retail(warehouse: Warehouse, data_directory: Path) -> None:
    warehouse.load(*retail.load_complete_journey())
    warehouse.hierarchy("products", path=retail.CATEGORY_COLUMNS)


def load_gowalla(warehouse: Warehouse, data_directory: Path) -> None:
    warehouse.load(data_directory / "gowalla" / "train.parquet")


def load_amazon(category: str, warehouse: Warehouse, data_directory: Path) -> None:
    directory = data_directory / f"amazon-{category}"
    warehouse.load(directory / "interactions.parquet", directory / "items.parquet")
    warehouse.hierarchy("categories", path="category", separator=">")
    warehouse.hierarchy("brands", attribute="brand", verbatim=True)


def load_movietweetings(warehouse: Warehouse, data_directory: Path) -> None:
    directory = data_directory / "movietweetings-100k"
    warehouse.load(directory / "ratings.dat", directory / "movies.dat", columns={"rating": ""})
    warehouse.hierarchy("genres", attribute="genres")


def load_movielens(warehouse: Warehouse, data_directory: Path) -> None:
    directory = data_directory / "ml-latest-small"
    warehouse.load(directory / "ratings.csv", directory / "movies.csv", columns={"rating": ""})
    warehouse.hierarchy("genres", attribute="genres")


LOADERS: dict[str, Callable[[Warehouse, Path], None]] = {
    **{size: partial(load_generated, size) for size in SIZES},
    "cj": load_retail,
    "gowalla": load_gowalla,
    **{category: partial(load_amazon, category) for category in ("beauty", "toys")},
    "mt": load_movietweetings,
    "ml": load_movielens,
}


def build_warehouse(name: str, output: Path, data_directory: Path) -> Warehouse:
    """Build the named warehouse at `output`, which must not hold data yet."""
    warehouse = hiersql.connect(output)
    LOADERS[name](warehouse, data_directory)
    return warehouse


def main() -> None:
    parser = argparse.ArgumentParser(description="Build a benchmark warehouse.")
    parser.add_argument("name", choices=LOADERS)
    parser.add_argument("output", type=Path)
    parser.add_argument("data_directory", type=Path, nargs="?", default=Path("data"))
    print(build_warehouse(**vars(parser.parse_args())).path)


if __name__ == "__main__":
    main()
