"""Scoring from a recommender's stored per-user state, as SQL does, where its custom classes are not imported."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl
from scipy.sparse import csr_array

from hiersql.data.dataset import Data
from hiersql.data.key_index import get_indices
from hiersql.db import Session, Sql, quote_identifier
from hiersql.models.base import Fitted, Model, TrainedModel
from hiersql.ranking.scores import Scores, to_sparse_scores
from hiersql.serving.scorer_storage import read_rows


@dataclass(frozen=True)
class StoredCandidates(Fitted):
    # As in SQL, an unknown user gets the candidates of the key 0, if there are any.
    scores_unknown_users = True

    user_keys: np.ndarray
    # A row per key, and a last, empty one for all other users. The scores include the popularity penalty.
    candidate_scores: csr_array

    def scores(self, data: Data) -> Scores:
        return to_sparse_scores(self.candidate_scores[get_indices(self.user_keys, data.user_keys)])


def read_user_state(db: Session, key: int, table: str, user_keys: np.ndarray | None) -> pl.DataFrame:
    """Return the rows of `candidates` or `user_vectors` that SQL serves, for `user_keys` or for all users."""
    users: dict[str, Any] = {"users": Sql("_hiersql.user_keys")}
    if user_keys is not None:
        users = {"users": Sql("selected_users"), "selected_users": pl.DataFrame({"user_key": user_keys})}
    return db.fetch_frame("user_state/read", table=quote_identifier(table), key=key, **users)


def load_stored_state(
    db: Session, row: dict[str, Any], model: Model, titles: pl.DataFrame, user_keys: np.ndarray | None
) -> tuple[TrainedModel, np.ndarray]:
    """Return a model that gives the stored scores of `user_keys`, and the keys of those whose state is current."""
    key, title_keys = row["recommender_key"], titles["title_key"].to_numpy()
    popularity = titles["popularity"].to_numpy()
    if row["scorer_type"] == "vectors":
        from hiersql.models.factorization.factors import StoredFactors

        tables = {
            "title_vectors": read_rows(db, key, "title_vectors"),
            "user_vectors": read_user_state(db, key, "user_vectors", user_keys),
        }
        stored_keys = tables["user_vectors"]["user_key"].to_numpy()
        vectors = StoredFactors.sql_export.from_tables(tables.__getitem__, title_keys, stored_keys)
        return TrainedModel(model, StoredFactors(user_keys=stored_keys, **vectors), popularity), stored_keys
    candidates = read_user_state(db, key, "candidates", user_keys)
    stored_keys, rows = np.unique(candidates["user_key"].to_numpy(), return_inverse=True)
    columns = get_indices(title_keys, candidates["title_key"].to_numpy())
    scores = csr_array(
        (candidates["score"].to_numpy(), (rows, columns)), (len(stored_keys) + 1, len(title_keys))
    )
    return TrainedModel(
        model.with_params(beta=0), StoredCandidates(stored_keys, scores), popularity
    ), stored_keys
