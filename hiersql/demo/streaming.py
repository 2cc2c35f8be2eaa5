"""A synthetic streaming dataset of any size. The same seed generates the same data."""

import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl

from hiersql.demo.streaming_catalog import generate_catalog
from hiersql.demo.streaming_views import generate_users, simulate_views
from hiersql.utils import atomic_write, table_output
from hiersql.utils.errors import InvalidArgumentError

DEMO_SIZE = {"users": 4_000, "films": 600, "series": 200, "views": 300_000}
REFERENCE_SIZE = {"users": 94_000, "films": 5_800, "series": 2_100, "views": 10_000_000}
_VIEWS_PER_CHUNK = 1_000_000


class Tables(NamedTuple):
    """The arguments of `Warehouse.load`."""

    interactions: pl.DataFrame
    items: pl.DataFrame
    users: pl.DataFrame


def generate_tables(
    users: int = DEMO_SIZE["users"],
    films: int = DEMO_SIZE["films"],
    series: int = DEMO_SIZE["series"],
    views: int = DEMO_SIZE["views"],
    seed: int = 0,
) -> Tables:
    """Return one year of views, with the items and the users. The parameters are counts."""
    chunks, items, user_table = _generate_chunked_tables(users, films, series, views, seed)
    return Tables(pl.concat(chunks, rechunk=False), items, user_table)


def write_csv_files(output_directory: str | os.PathLike[str], seed: int = 0, **size: int) -> dict[str, Path]:
    """Write the tables of `generate_tables` as CSV, one chunk of users at a time. Return the paths by table name."""
    chunks, items, user_table = _generate_chunked_tables(**DEMO_SIZE | size, seed=seed)
    paths = {name: Path(output_directory) / f"{name}.csv" for name in Tables._fields}
    with (
        atomic_write.write_atomically(paths["interactions"]) as temporary_path,
        temporary_path.open("wb") as file,
    ):
        for chunk_index, chunk in enumerate(chunks):
            chunk.write_csv(file, include_header=chunk_index == 0, datetime_format="%Y-%m-%d %H:%M:%S")
    table_output.write_table(items, paths["items"])
    table_output.write_table(user_table, paths["users"])
    return paths


def _generate_chunked_tables(
    users: int, films: int, series: int, views: int, seed: int
) -> tuple[Iterator[pl.DataFrame], pl.DataFrame, pl.DataFrame]:
    """Return a lazy iterator over chunks of interactions, the items and the users."""
    if min(users, films, series) < 1 or views < users:
        raise InvalidArgumentError(
            "The demo needs users, films and series of at least 1, and at least as many views as users. "
            f"Got {users=}, {films=}, {series=}, {views=}."
        )
    rng = np.random.default_rng(seed)
    catalog = generate_catalog(films, series, rng)
    simulated_users = generate_users(users, catalog, rng)
    chunk_count = min(users, math.ceil(views / _VIEWS_PER_CHUNK))

    def iter_chunks() -> Iterator[pl.DataFrame]:
        for user_indices in np.array_split(np.arange(users), chunk_count):
            view_count = views * (user_indices[-1] + 1) // users - views * user_indices[0] // users
            yield simulate_views(catalog, simulated_users, user_indices, view_count, rng)

    return iter_chunks(), catalog.items, simulated_users.users
