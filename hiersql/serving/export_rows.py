"""The rows of the exports `lists` and `embeddings`."""

import polars as pl

from hiersql.datasets import load_dataset
from hiersql.datasets.source import DataSource
from hiersql.db import Store
from hiersql.models.factorization.svd import SVD
from hiersql.models.live import LIVE_MODEL_SEED, inherit_parameters
from hiersql.serving.repository import get_recommender_row, read_title_keys
from hiersql.serving.scorer_storage import load_model_config
from hiersql.utils.errors import NotFoundError
from hiersql.utils.interface import format_command
from hiersql.utils.logging import format_count, logger


def read_stored_lists(store: Store, name: str) -> pl.DataFrame:
    with store.read() as db:
        get_recommender_row(db, name)
        rows = db.fetch_frame("recommenders/export_lists", recommender=name)
        stale_count = db.fetch_value("recommenders/count_stale_lists", recommender=name)
    if rows.is_empty():
        raise NotFoundError(f"{name!r} has no stored lists. Run {format_command('recommend')} first.")
    if stale_count:
        logger.warning(
            f"The data of {format_count(stale_count, 'exported list')} changed since they were stored. "
            f"Run {format_command('recommend')} to recompute them."
        )
    return rows


def read_embeddings(store: Store, name: str) -> pl.DataFrame:
    """Return a recommender's vectors or, if its model has none, those of `svd` on its current ratings."""
    with store.read() as db:
        row = get_recommender_row(db, name)
        rows = db.fetch_frame("recommenders/export_embeddings", recommender=name)
        if not rows.is_empty():
            return rows
        config = inherit_parameters(SVD(), load_model_config(row))
        data = load_dataset(DataSource(store), row["target"], config, title_keys=read_title_keys(db, row))
    logger.warning(
        f"{name!r} has no vectors, since its model is {row['model']}. Exporting those of svd on its ratings."
    )
    scorer = config.fit(data.drop_empty_rows(), LIVE_MODEL_SEED)
    with store.read() as db:
        return db.fetch_frame(
            "recommenders/label_embeddings",
            title_rows=pl.DataFrame({"title_key": data.title_keys, "vector": scorer.title_vectors}),
            user_rows=pl.DataFrame({"user_key": scorer.user_keys, "vector": scorer.user_vectors}),
        )
