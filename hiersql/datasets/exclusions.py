"""Titles that a user's list excludes although they are not in the user's ratings."""

from dataclasses import replace
from datetime import datetime

import numpy as np
import polars as pl
from scipy.sparse import csr_array

from hiersql.data.dataset import Data
from hiersql.data.key_index import get_indices
from hiersql.datasets.source import DataSource
from hiersql.models.base import Model


def exclude_abandoned(
    source: DataSource,
    target: str,
    model: Model,
    data: Data,
    *,
    before: datetime | None = None,
    requests: pl.DataFrame | None = None,
) -> Data:
    """Return `data` with `excluded` set to the titles that a user started, and abandoned below `model.min_portion`.

    `before` and `requests` bound the interactions, as in `load_dataset`.
    """
    if model.recommend_seen or model.min_portion == 0:
        return data
    with source.read() as db:
        params = {
            "target": target,
            "min_portion": model.min_portion,
            "before": before,
            "requests": requests,
        }
        abandoned = pl.concat(source.read_by_user(db, "datasets/read_abandoned", data.user_keys, **params))
    rows = get_indices(data.user_keys, abandoned["user_key"].to_numpy())
    columns = get_indices(data.title_keys, abandoned["title_key"].to_numpy())
    rows, columns = rows[columns >= 0], columns[columns >= 0]
    return replace(
        data, excluded=csr_array((np.ones(len(rows), np.float32), (rows, columns)), data.ratings.shape)
    )
