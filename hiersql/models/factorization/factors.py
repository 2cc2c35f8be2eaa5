"""The base scorer of embedding models, whose score is the dot product of a user vector and a title vector."""

from abc import abstractmethod
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np

from hiersql.data.dataset import Data, LeaveOneOutBatch
from hiersql.data.key_index import get_indices
from hiersql.kernels.simd import allocate_aligned
from hiersql.models.base import USER_KEYS, USER_ROWS, Fitted
from hiersql.models.sql_export import SqlExport, TableReader, Tables
from hiersql.ranking.scores import DotProductScores
from hiersql.utils.memory import check_available_memory

MAX_FACTORS = 1024
SEARCHED_FACTORS = (4, 8, 16, 32, 64, 128, 256)


class VectorsExport(SqlExport):
    scorer_type = "vectors"
    table_fields = ("title_vectors", "user_vectors")

    def specialize(self, scorer: Factors) -> SqlExport:
        return _PROJECTION if type(scorer).fold_in is project_ratings else self

    def to_tables(self, scorer: Factors, title_keys: np.ndarray) -> Tables:
        user_order = np.argsort(scorer.user_keys)
        return {
            "title_vectors": {"title_key": title_keys, "vector": scorer.title_vectors},
            "user_vectors": {
                "user_key": scorer.user_keys[user_order],
                "vector": scorer.user_vectors[user_order],
            },
        }

    def from_tables(
        self, read_table: TableReader, title_keys: np.ndarray, user_keys: np.ndarray
    ) -> dict[str, Any]:
        tables = {side: read_table(f"{side}_vectors") for side in ("title", "user")}
        factor_count = len(tables["title"]["vector"][0])
        values = {}
        for (side, table), keys in zip(tables.items(), (title_keys, user_keys), strict=True):
            vectors = np.zeros((len(keys), factor_count), np.float32)
            rows = get_indices(keys, table[f"{side}_key"].to_numpy())
            # The table also has the users who came after training.
            vectors[rows[rows >= 0]] = table["vector"].list.to_array(factor_count).to_numpy()[rows >= 0]
            values[f"{side}_vectors"] = vectors
        return values


class ProjectionExport(VectorsExport):
    """Factors whose `fold_in` is `project_ratings`, which SQL computes."""

    scorer_type = "projection"
    is_live = True


_PROJECTION = ProjectionExport()


def project_ratings(scorer: Factors, data: Data) -> np.ndarray:
    """Return R[u] · title_vectors for each row, summed in float64 as SQL sums it."""
    return (data.ratings @ scorer._float64_title_vectors).astype(np.float32)


@dataclass(frozen=True)
class Factors(Fitted):
    """score(u, i) = fold_in(u) · title_vectors[i], in float32. A title whose vector is 0 is not a candidate.

    `title_vectors` has the shape (title_count, factor_count). A subclass implements `fold_in`, and its model's `fit`
    ends with `with_users`. `scores` always folds in the histories that it receives; `user_vectors` holds the fold-in
    of the training users, so that SQL can serve them. A load replaces the stored vectors of the users that it changes.
    """

    sql_export: ClassVar = VectorsExport()

    title_vectors: np.ndarray
    user_keys: np.ndarray = field(
        kw_only=True, default_factory=lambda: np.empty(0, np.int32), metadata=USER_KEYS
    )
    user_vectors: np.ndarray = field(
        kw_only=True, default_factory=lambda: np.empty((0, 0), np.float32), metadata=USER_ROWS
    )

    @cached_property
    def _float64_title_vectors(self) -> np.ndarray:
        return self.title_vectors.astype(np.float64)

    @abstractmethod
    def fold_in(self, data: Data) -> np.ndarray:
        """Return float32 user vectors of shape (len(data), factor_count).

        Each vector must depend only on its row of `data`, and be 0 for an empty history.
        """

    def fold_in_leave_one_out(self, batch: LeaveOneOutBatch) -> np.ndarray:
        """Return `fold_in(batch.materialized)`. Override it to avoid materialising the histories."""
        return self.fold_in(batch.materialized)

    def with_users(self, data: Data) -> Self:
        """Return a copy with the keys and the folded-in vectors of the users of `data`."""
        return replace(self, user_keys=data.user_keys, user_vectors=self.fold_in(data))

    def scores(self, data: Data) -> DotProductScores:
        return DotProductScores(self.fold_in(data), self.title_vectors)

    def score_leave_one_out(self, batch: LeaveOneOutBatch) -> DotProductScores:
        return DotProductScores(self.fold_in_leave_one_out(batch), self.title_vectors)

    def compute_title_similarities(self, title_indices: np.ndarray, top_n: int) -> DotProductScores:
        unit_vectors = normalize_rows(self.title_vectors[title_indices])
        return DotProductScores(unit_vectors, unit_vectors)


@dataclass(frozen=True)
class StoredFactors(Factors):
    """The vectors of a custom model whose class is not imported, scored as SQL scores them: by stored user vectors."""

    def fold_in(self, data: Data) -> np.ndarray:
        vectors = np.zeros((len(data), self.title_vectors.shape[1]), np.float32)
        rows = get_indices(self.user_keys, data.user_keys)
        vectors[rows >= 0] = self.user_vectors[rows[rows >= 0]]
        return vectors


def check_factor_memory(data: Data, factor_count: int, copies: int) -> None:
    """Raise unless `copies` float32 copies of all user and title vectors fit in the available memory."""
    vector_count = sum(data.ratings.shape)
    check_available_memory(
        4 * copies * vector_count * factor_count,
        f"{vector_count:,} vectors of {factor_count} factors",
        "Set fewer factors.",
    )


def initialize_vectors(mask: np.ndarray, factor_count: int, rng: np.random.Generator) -> np.ndarray:
    """Return a vector for each element of `mask`: drawn from N(0, 0.1²) where it is true, else 0."""
    vectors = allocate_aligned(len(mask), factor_count)
    # In batches, since allocating a large temporary array costs more than drawing the numbers.
    for rows in np.array_split(np.flatnonzero(mask), 1 + vectors.size // 30_000):
        vectors[rows] = 0.1 * rng.standard_normal((len(rows), factor_count), np.float32)
    return vectors


def normalize_rows(vectors: np.ndarray) -> np.ndarray:
    """Return `vectors` in float32, with each non-zero row scaled to L2 norm 1."""
    norms = np.linalg.norm(vectors, axis=1, keepdims=True)
    return (vectors / np.where(norms > 0, norms, 1)).astype(np.float32)
