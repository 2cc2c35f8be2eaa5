"""Recomputing the stored candidates and vectors of the users in `outdated_users`."""

from typing import Any

import numpy as np
import polars as pl

from hiersql.data.dataset import Data
from hiersql.datasets import load_dataset
from hiersql.datasets.exclusions import exclude_abandoned
from hiersql.datasets.source import DataSource
from hiersql.db import Session, quote_identifier
from hiersql.models.factorization.factors import Factors
from hiersql.recommender import Recommender
from hiersql.serving.repository import get_recommender_row, load_recommender
from hiersql.serving.scorer_storage import has_imported_classes
from hiersql.serving.transaction_source import TransactionSource
from hiersql.utils.errors import HiersqlError, NotFoundError
from hiersql.utils.interface import format_command
from hiersql.utils.logging import format_count, logger

_MAX_USERS_PER_BATCH = 50_000


def refresh_user_state(db: Session, name: str) -> None:
    """Recompute the state of a recommender's outdated users. If it cannot score them, warn and leave them outdated."""
    row = get_recommender_row(db, name)
    try:
        _refresh_outdated_users(db, row)
    except HiersqlError as error:
        # Another process may have the classes that this one lacks.
        if has_imported_classes(row):
            db.execute("user_state/set_scoring_error", key=row["recommender_key"], error=str(error))
        if user_count := db.fetch_value("user_state/count_unservable_users", key=row["recommender_key"]):
            logger.warning(
                f"{name!r} serves {format_count(user_count, 'user')} from its live model, since it could not "
                f"score their current data. {error}"
            )


def compute_candidates(source: DataSource, target: str, recommender: Recommender, data: Data) -> pl.DataFrame:
    """Return user_key, title_key and score of each user's top titles before rules, sorted by user."""
    # Sorting the users avoids sorting STORED_CANDIDATE_COUNT times as many rows.
    sorted_data = data.take_rows(np.argsort(data.user_keys))
    return recommender.compute_candidates(
        exclude_abandoned(source, target, recommender.trained.model, sorted_data)
    )


def _refresh_outdated_users(db: Session, row: dict[str, Any]) -> None:
    if not has_imported_classes(row):
        raise NotFoundError(
            f"Import the custom classes of the model {row['model']!r}, and run {format_command('recommend')} "
            "for all users in that process."
        )
    key, source = row["recommender_key"], TransactionSource(db)
    if row.get("scoring_error"):
        db.execute("user_state/set_scoring_error", key=key, error=None)
    outdated_keys = db.fetch_frame("user_state/list_outdated_users", key=key)["user_key"].to_numpy()
    recommender = load_recommender(db, row["recommender"], outdated_keys)
    model, scorer = recommender.trained.model, recommender.trained.scorer
    for start in range(0, len(outdated_keys), _MAX_USERS_PER_BATCH):
        user_keys = outdated_keys[start : start + _MAX_USERS_PER_BATCH]
        data = load_dataset(
            source, row["target"], model, user_keys=user_keys, title_keys=recommender.title_keys
        )
        if row["scorer_type"] == "vectors" and isinstance(scorer, Factors):
            # As in training, a user without a rating has no vector.
            scoring_data = recommender.to_scoring_data(data).drop_empty_rows()
            table, rows = "user_vectors", _compute_vectors(scorer, scoring_data)
        else:
            table, rows = "candidates", compute_candidates(source, row["target"], recommender, data)
        db.execute(
            "user_state/replace",
            table=quote_identifier(table),
            key=key,
            selected_users=pl.DataFrame({"user_key": user_keys}),
            new_rows=rows,
        )


def _compute_vectors(scorer: Factors, data: Data) -> pl.DataFrame:
    vectors = scorer.fold_in(data) if len(data) else scorer.title_vectors[:0]
    return pl.DataFrame({"user_key": data.user_keys, "vector": vectors})
