"""User-based nearest neighbours."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from scipy.sparse import csr_array

from hiersql.data.dataset import Data, LeaveOneOutBatch
from hiersql.data.key_index import get_indices
from hiersql.data.long_rows import cap_rows
from hiersql.kernels.csr_builder import coo_to_csr
from hiersql.kernels.sparse import SparseProduct, expand_indptr, to_csr_view
from hiersql.models.base import USER_KEYS, USER_ROWS, Fitted
from hiersql.models.neighborhood.item_knn import CosineModel
from hiersql.models.neighborhood.similarity import (
    CosineNorms,
    Neighbors,
    binarize_weights,
    compute_row_norms,
    compute_top_k_product,
)
from hiersql.models.neighborhood.symmetric_similarity import compute_symmetric_top_k
from hiersql.models.neighborhood.user_knn_leave_one_out import (
    allocate_workspace,
    find_leave_one_out_neighbors,
)
from hiersql.models.sql_export import SqlExport, TableReader, Tables
from hiersql.ranking.scores import BoundedProductScores, Scores, SparseProductScores, to_sparse_scores
from hiersql.utils import parallel


class UserKNN(CosineModel):
    """score(u, i) = Σ w(u, v) · R[v, i] over the k neighbours v of u among the training users.

    Similarity is the cosine between rows of R (Zindulka, 2023).
    """

    name = "user_knn"

    def fit(self, data: Data, seed: int) -> UserKNNScorer:
        return UserKNNScorer(
            cap_rows(data.ratings), data.user_keys, self.k, self.weighting, self.shrink, self.half_life
        )


class UserKNNExport(SqlExport):
    scorer_type = "user_knn"
    table_fields = ("ratings",)
    is_live = True

    def to_tables(self, scorer: UserKNNScorer, title_keys: np.ndarray) -> Tables:
        columns = {
            "user_key": scorer.user_keys[expand_indptr(scorer.ratings.indptr)],
            "title_key": title_keys[scorer.ratings.indices],
            "rating": scorer.ratings.data,
        }
        return {"trained_ratings": columns}

    def from_tables(
        self, read_table: TableReader, title_keys: np.ndarray, user_keys: np.ndarray
    ) -> dict[str, Any]:
        table = read_table("trained_ratings")
        rows = get_indices(user_keys, table["user_key"].to_numpy())
        columns = get_indices(title_keys, table["title_key"].to_numpy())
        entries = (rows, columns, table["rating"].to_numpy())
        return {"ratings": coo_to_csr([entries], (len(user_keys), len(title_keys)))}


@dataclass(frozen=True)
class UserKNNScorer(Fitted):
    """Holds the training ratings, and searches them for neighbours at scoring time."""

    sql_export: ClassVar = UserKNNExport()

    ratings: csr_array = field(metadata=USER_ROWS)
    user_keys: np.ndarray = field(metadata=USER_KEYS)
    k: int
    weighting: bool
    shrink: float
    half_life: float | None

    @cached_property
    def _ratings_by_title(self) -> csr_array:
        return self.ratings.T.tocsr()

    @cached_property
    def _user_norms(self) -> np.ndarray:
        return compute_row_norms(self.ratings)

    def scores(self, data: Data) -> SparseProductScores:
        histories = data.apply_time_decay(self.half_life)
        norms = CosineNorms(compute_row_norms(histories), self._user_norms, self.shrink)
        self_columns = get_indices(self.user_keys, data.user_keys)
        neighbors = compute_top_k_product(histories, self._ratings_by_title, self.k, self_columns, norms)
        return self._create_scores(neighbors, SparseProductScores)

    def compute_title_similarities(self, title_indices: np.ndarray, top_n: int) -> Scores:
        columns = self._ratings_by_title[title_indices]
        neighbors = compute_symmetric_top_k(columns, columns.T.tocsr(), top_n, self.shrink)
        return to_sparse_scores(neighbors.to_csr(len(title_indices)))

    @property
    def materializes_histories(self) -> bool:
        # Holding out the latest title changes every age, so a user's histories share no dot products.
        return self.half_life is not None

    def score_leave_one_out(self, batch: LeaveOneOutBatch) -> Scores:
        if self.materializes_histories:
            return super().score_leave_one_out(batch)
        user_count = len(self.user_keys)
        histories = batch.data.ratings
        neighbors = Neighbors.allocate(len(batch), self.k, user_count)
        product = SparseProduct(to_csr_view(histories), to_csr_view(self._ratings_by_title))
        norms = CosineNorms(compute_row_norms(histories), self._user_norms, self.shrink)
        self_columns = get_indices(self.user_keys, batch.data.user_keys)
        row_indices = batch.row_indices

        def search_rows(start: int, stop: int) -> None:
            workspace = allocate_workspace(user_count, neighbors.indices.shape[1])
            find_leave_one_out_neighbors(
                product, norms, self_columns, row_indices, batch.entries, start, stop, workspace, neighbors
            )

        parallel.parallel_for(search_rows, len(batch), min_chunk_size=256)
        return self._create_scores(neighbors, BoundedProductScores)

    def _create_scores(
        self, neighbors: Neighbors, scores_class: type[SparseProductScores]
    ) -> SparseProductScores:
        weights = neighbors.to_padded_csr(len(self.user_keys))
        return scores_class(weights if self.weighting else binarize_weights(weights), self.ratings, "left")
