"""The models that are stored beside a recommender's own: its live model, and one for `similar_to` if both lack it."""

from functools import partial
from typing import Any

import numpy as np
import polars as pl
from scipy.sparse import csr_array

from hiersql.data.dataset import Data
from hiersql.datasets import load_dataset
from hiersql.db import Session
from hiersql.models.base import Model, RatingParameters, TrainedModel, get_sql_export
from hiersql.models.live import LiveModel, ModelFitter, fit_live_model, get_default_config, select_live_model
from hiersql.models.neighborhood.weights import WeightMatrix
from hiersql.serving.repository import LIVE_ROLE, SIMILARITY_ROLE, load_recommender, save_auxiliary_models
from hiersql.serving.scorer_storage import load_model_config, read_titles
from hiersql.serving.sql_macros import supports_macro
from hiersql.serving.stored_scorers import load_stored_state
from hiersql.serving.transaction_source import TransactionSource
from hiersql.utils.errors import HiersqlError
from hiersql.utils.interface import format_command
from hiersql.utils.logging import logger


def fit_auxiliary_models(
    trained: TrainedModel, live_model: LiveModel | None, fit_model: ModelFitter
) -> dict[str, TrainedModel]:
    """Return the auxiliary models of `trained` by role."""
    models = {} if live_model is None else {LIVE_ROLE: live_model.trained}
    scorer_types = [get_sql_export(model.scorer).scorer_type for model in (trained, *models.values())]
    if not any(supports_macro(scorer_type, "similar_to") for scorer_type in scorer_types):
        models[SIMILARITY_ROLE] = fit_model(get_default_config(trained.model))
    return models


def add_missing_auxiliary_models(db: Session) -> None:
    """Fit the auxiliary models of the recommenders from format 1, on the current interactions."""
    datasets: dict[str, Data] = {}
    for row in db.fetch_rows("recommenders/list_without_auxiliary_models"):
        titles = read_titles(db, row["recommender_key"])
        trained = _load_without_user_state(db, row, titles)
        fit_model = partial(_fit_on_current_data, db, datasets, row, titles["title_key"].to_numpy())
        models = fit_auxiliary_models(trained, select_live_model(trained, fit_model), fit_model)
        save_auxiliary_models(db, row["recommender_key"], models)


def _load_without_user_state(db: Session, row: dict[str, Any], titles: pl.DataFrame) -> TrainedModel:
    no_users = np.empty(0, np.int32)
    try:
        return load_recommender(db, row["recommender"], no_users).trained
    except HiersqlError:
        # A custom class whose fields have changed must not block the upgrade.
        return load_stored_state(db, row, load_model_config(row), titles, no_users)[0]


def _fit_on_current_data(
    db: Session, datasets: dict[str, Data], row: dict[str, Any], title_keys: np.ndarray, config: Model
) -> TrainedModel:
    """`datasets` caches the latest dataset, which consecutive recommenders often share."""
    title_count = len(title_keys)
    if not row["has_local_ratings"]:
        logger.warning(
            f"{row['recommender']!r} gets an empty live model, since the warehouse has no ratings of its target "
            f"{row['target']!r}. Run {format_command('train')} to fit one."
        )
        weights = csr_array((title_count, title_count), dtype=np.float32)
        return TrainedModel(config, WeightMatrix(weights), np.zeros(title_count))
    cache_key = repr((row["target"], config.get_params(RatingParameters), title_keys.tobytes()))
    if cache_key not in datasets:
        datasets.clear()
        datasets[cache_key] = load_dataset(
            TransactionSource(db), row["target"], config, title_keys=title_keys
        )
    return fit_live_model(datasets[cache_key], config)
