"""The base classes of neighbourhood models, and the scorer with a sparse item-item weight matrix."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from pydantic import Field
from scipy.sparse import csr_array

from hiersql.data.dataset import Data, LeaveOneOutBatch
from hiersql.data.key_index import get_indices
from hiersql.data.long_rows import cap_rows
from hiersql.models.base import Fitted, Model
from hiersql.models.neighborhood.similarity import Neighbors
from hiersql.models.sql_export import SqlExport, TableReader, Tables
from hiersql.ranking.scores import LeaveOneOutProductScores, Scores, SparseProductScores, to_sparse_scores


class NeighborModel(Model):
    """A model that keeps the k best neighbours of each title or user, best first."""

    supports_k_truncation = True

    k: int = Field(100, ge=1, le=1_000_000, description="The maximum number of neighbours.")
    half_life: float | None = Field(
        None, gt=0, description="The half-life of a rating, in days before the user's latest interaction."
    )

    def get_elements_per_row(self) -> int:
        return self.k


class WeightsExport(SqlExport):
    scorer_type = "weights"
    table_fields = ("weights",)
    is_live = True

    def to_tables(self, scorer: WeightMatrix, title_keys: np.ndarray) -> Tables:
        matrix = scorer.weights
        lengths = np.diff(matrix.indptr)
        columns = {
            "source_key": np.repeat(title_keys, lengths),
            "rank": np.arange(1, matrix.nnz + 1, dtype=np.int32) - np.repeat(matrix.indptr[:-1], lengths),
            "title_key": title_keys[matrix.indices],
            "weight": matrix.data,
        }
        return {"weights": columns}

    def from_tables(
        self, read_table: TableReader, title_keys: np.ndarray, user_keys: np.ndarray
    ) -> dict[str, Any]:
        table = read_table("weights")
        title_count = len(title_keys)
        rows = get_indices(title_keys, table["source_key"].to_numpy())
        indptr = np.concatenate([[0], np.cumsum(np.bincount(rows, minlength=title_count))], dtype=np.int32)
        offsets = indptr[rows] + table["rank"].to_numpy() - 1
        weights = np.empty(len(rows), np.float32)
        indices = np.empty(len(rows), np.int32)
        weights[offsets] = table["weight"].to_numpy()
        indices[offsets] = get_indices(title_keys, table["title_key"].to_numpy())
        return {"weights": csr_array((weights, indices, indptr), shape=(title_count, title_count))}


@dataclass(frozen=True)
class WeightMatrix(Fitted):
    """score(u, i) = Σ R[u, j] · weights[j, i].

    `weights` has the shape (title_count, title_count). With `half_life`, R is time-decayed first.

    The storage order within a row is the neighbours' rank, which `Scores.truncate_neighbors` relies on. Many scipy
    operations sort rows in place, so apply them to a copy.
    """

    sql_export: ClassVar = WeightsExport()

    weights: csr_array
    half_life: float | None = None

    def scores(self, data: Data) -> SparseProductScores:
        return SparseProductScores(data.apply_time_decay(self.half_life), self.weights)

    @property
    def materializes_histories(self) -> bool:
        return False

    def score_leave_one_out(self, batch: LeaveOneOutBatch) -> LeaveOneOutProductScores:
        return LeaveOneOutProductScores(self.scores(batch.data), batch)

    def compute_title_similarities(self, title_indices: np.ndarray, top_n: int) -> Scores:
        return to_sparse_scores(self.weights[title_indices][:, title_indices])


class CooccurrenceModel(NeighborModel):
    """An item-item model whose weights are sums over the users that two titles share.

    The steps of `fit` are separate methods, so that a backend can apply them to blocks of columns of R.
    """

    family = "cooccurrence"

    def fit(self, data: Data, seed: int) -> WeightMatrix:
        title_count = len(data.title_keys)
        ratings = cap_rows(data.ratings)
        ratings_by_title = ratings.T.tocsr()
        transitions = self.get_transition_matrix(ratings)
        neighbors = self.find_neighbors(
            ratings_by_title, ratings_by_title, transitions, np.arange(title_count)
        )
        return self.create_scorer(neighbors.to_csr(title_count))

    def get_transition_matrix(self, ratings: csr_array) -> csr_array:
        """Return the user-to-title weights. `ratings` holds complete rows of R."""
        return ratings

    @abstractmethod
    def find_neighbors(
        self, sources: csr_array, candidates: csr_array, transitions: csr_array, self_columns: np.ndarray
    ) -> Neighbors:
        """Return the top `k` of `candidates` for each title of `sources`.

        Both hold complete rows of Rᵀ. `transitions` holds the candidates' columns of the transition matrix.
        `self_columns` has each source title's index among the candidates, or -1.
        """

    def create_scorer(self, weights: csr_array) -> WeightMatrix:
        return WeightMatrix(weights, self.half_life)
