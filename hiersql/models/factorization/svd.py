"""Truncated singular value decomposition."""

from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from math import isqrt

import numpy as np
from pydantic import Field
from scipy.sparse import csr_array
from scipy.sparse.linalg import LinearOperator, eigsh

from hiersql.data.dataset import Data, LeaveOneOutBatch
from hiersql.kernels.jit import jit_no_refcount
from hiersql.kernels.sparse import CSRView, to_csr_view
from hiersql.models.base import Model, SearchSpace
from hiersql.models.factorization.factors import (
    MAX_FACTORS,
    SEARCHED_FACTORS,
    Factors,
    check_factor_memory,
    project_ratings,
)
from hiersql.utils import parallel

_DEFAULT_FACTORS = 64
# A Gram matrix with up to this many rows goes to the dense eigensolver.
_MAX_DENSE_SIZE = 400
_MIN_BLOCK_ENTRIES = 200_000
_MAX_BLOCK_COUNT = 16
# A smaller component of a unit vector, or ratio to the largest singular value, is rounding error and becomes 0.
_ZERO_TOLERANCE = 1e-7


class SVD(Model):
    """score(u, ·) = R[u] · V · Vᵀ, where V holds the leading right singular vectors of R.

    This is PureSVD (Cremonesi, Koren and Turrin, 2010).
    """

    name = "svd"
    family = "factorization"

    factors: int | None = Field(
        None,
        ge=1,
        le=MAX_FACTORS,
        description="The rank of the truncated SVD. "
        "By default 64, or the square root of the user or title count if that is less.",
    )

    def get_search_space(self, data: Data) -> SearchSpace:
        return super().get_search_space(data) | {"factors": SEARCHED_FACTORS}

    def fit(self, data: Data, seed: int) -> SVDScorer:
        return SVDScorer(self.compute_title_vectors(data, seed)).with_users(data)

    def compute_title_vectors(self, data: Data, seed: int) -> np.ndarray:
        """Return V, of shape (title_count, factor_count)."""
        max_rank = min(len(data), int(np.count_nonzero(data.popularity)))
        default_factors = min(_DEFAULT_FACTORS, max(2, isqrt(max_rank)))
        # At full rank the model reproduces R, and the score of every unseen title is rounding error.
        factor_count = min(self.factors or default_factors, max(1, max_rank - 1))
        check_factor_memory(data, factor_count, copies=8)
        with parallel.limit_blas_to_one_thread():
            return compute_singular_vectors(data.ratings, factor_count, seed)


@dataclass(frozen=True)
class SVDScorer(Factors):
    """The user vector is R[u] · title_vectors."""

    fold_in = project_ratings

    def fold_in_leave_one_out(self, batch: LeaveOneOutBatch) -> np.ndarray:
        users, rows = np.unique(batch.row_indices, return_inverse=True)
        full_vectors = batch.data.ratings[users].astype(np.float64) @ self.title_vectors
        held_out_ratings = batch.data.ratings.data[batch.entries, None].astype(np.float64)
        held_out_vectors = held_out_ratings * self.title_vectors[batch.held_out_titles]
        return (full_vectors[rows] - held_out_vectors).astype(np.float32)


def compute_singular_vectors(ratings: csr_array, factor_count: int, seed: int) -> np.ndarray:
    """Return the leading right singular vectors as columns, largest first. Columns past the rank are 0."""
    vectors = np.zeros((ratings.shape[1], factor_count), np.float32)
    if not ratings.nnz:
        return vectors
    rated_titles = np.flatnonzero(np.bincount(ratings.indices))
    matrix = ratings if len(rated_titles) == ratings.shape[1] else ratings[:, rated_titles]
    if matrix.shape[0] < matrix.shape[1]:
        # Decompose the smaller Gram matrix, and derive the right singular vectors from the left ones.
        left_vectors, _ = _decompose_gram(matrix.T.tocsr(), factor_count, seed)
        right_vectors = matrix.T @ left_vectors
        singular_values = np.linalg.norm(right_vectors, axis=0)
        right_vectors /= np.maximum(singular_values, np.finfo(float).tiny)
    else:
        right_vectors, singular_values = _decompose_gram(matrix, factor_count, seed)
    is_within_rank = singular_values > _ZERO_TOLERANCE * singular_values[0]
    vectors[rated_titles] = right_vectors * is_within_rank * (np.abs(right_vectors) > _ZERO_TOLERANCE)
    return vectors


def _decompose_gram(matrix: csr_array, factor_count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the leading eigenvectors of matrixᵀ · matrix, and the square roots of their eigenvalues."""
    size = matrix.shape[1]
    if size > max(_MAX_DENSE_SIZE, 3 * factor_count):
        gram = LinearOperator((size, size), partial(_multiply_by_gram, to_csr_view(matrix)), dtype=float)
        eigenvalues, eigenvectors = eigsh(gram, factor_count, tol=1e-8, rng=seed)
    else:
        matrix = matrix.astype(np.float64)
        eigenvalues, eigenvectors = np.linalg.eigh((matrix.T @ matrix).toarray())
    order = np.argsort(-eigenvalues, kind="stable")[:factor_count]
    is_nonzero = eigenvalues[order] > _ZERO_TOLERANCE**2 * eigenvalues.max()
    return eigenvectors[:, order] * is_nonzero, np.sqrt(eigenvalues[order] * is_nonzero)


def _multiply_by_gram(matrix: CSRView, vector: np.ndarray) -> np.ndarray:
    """Return matrixᵀ · matrix · vector."""
    # The blocks depend only on the matrix, so that the sum does not depend on the thread count.
    entry_count = len(matrix.data)
    block_count = int(np.clip(entry_count // max(_MIN_BLOCK_ENTRIES, 8 * len(vector)), 1, _MAX_BLOCK_COUNT))
    boundaries = np.searchsorted(
        matrix.indptr, np.linspace(0, entry_count, block_count + 1).astype(np.uint32)
    )
    block_sums = np.zeros((block_count, len(vector)))
    vector = np.ascontiguousarray(vector).ravel()
    tasks = [
        partial(_accumulate_gram_product, matrix, vector, start, stop, out)
        for (start, stop), out in zip(pairwise(boundaries), block_sums, strict=True)
    ]
    parallel.run_parallel(*tasks)
    return block_sums.sum(axis=0)


@jit_no_refcount(fastmath={"reassoc", "contract"})
def _accumulate_gram_product(
    matrix: CSRView, vector: np.ndarray, start: int, stop: int, out: np.ndarray
) -> None:
    """Add (row · vector) · row to `out` for the rows `start` to `stop`: both products in one pass."""
    for row in range(start, stop):
        dot_product = 0.0
        for entry in range(matrix.indptr[row], matrix.indptr[row + 1]):
            dot_product += matrix.data[entry] * vector[matrix.indices[entry]]
        for entry in range(matrix.indptr[row], matrix.indptr[row + 1]):
            out[matrix.indices[entry]] += dot_product * matrix.data[entry]
