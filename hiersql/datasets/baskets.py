"""The basket-by-title matrix of order lines."""

from functools import partial

import numpy as np
import polars as pl
from scipy.sparse import csr_array, vstack

from hiersql.data.dataset import Baskets
from hiersql.data.key_index import KeyIndex
from hiersql.utils import parallel


def build_baskets(
    frames: list[pl.DataFrame], user_index: KeyIndex, title_index: KeyIndex, title_count: int
) -> Baskets:
    """Return the baskets of `frames`, which have user_key, basket and title_key. A basket is within one frame."""
    parts = parallel.run_parallel(
        *(partial(_group_lines, frame, user_index, title_index, title_count) for frame in frames)
    )
    user_rows, basket_hashes, matrices = zip(*parts, strict=True)
    rows = np.concatenate(user_rows)
    # The order must not depend on that of the lines, or on their partitioning.
    sort_keys = pl.DataFrame({"row": rows, "hash": np.concatenate(basket_hashes)})
    order = sort_keys.select(pl.arg_sort_by("row", "hash")).to_series().to_numpy()
    return Baskets(rows[order], vstack(matrices, format="csr")[order])


def _group_lines(
    lines: pl.DataFrame, user_index: KeyIndex, title_index: KeyIndex, title_count: int
) -> tuple[np.ndarray, np.ndarray, csr_array]:
    """Return each basket's user row, hash and titles."""
    lines = lines.with_columns(title=title_index(lines["title_key"].to_numpy())).filter(pl.col("title") >= 0)
    baskets = lines.group_by("user_key", "basket").agg("title")
    indptr = np.zeros(baskets.height + 1, np.int32)
    np.cumsum(baskets["title"].list.len().to_numpy(), out=indptr[1:])
    titles = baskets["title"].explode().drop_nulls().to_numpy(writable=True)
    matrix = csr_array((np.ones(len(titles), np.float32), titles, indptr), (baskets.height, title_count))
    matrix.sum_duplicates()
    matrix.data[:] = 1
    user_keys = baskets["user_key"].to_numpy()
    return np.where(user_keys == 0, -1, user_index(user_keys)), baskets["basket"].to_numpy(), matrix
