"""EASE: a closed-form ridge regression of each title on all the others."""

from math import isqrt

import numpy as np
from pydantic import Field
from scipy.sparse import csr_array

from hiersql.data.dataset import Data
from hiersql.data.long_rows import cap_rows
from hiersql.kernels.jit import jit_kernel
from hiersql.kernels.top_k import allocate_sort_keys, select_top_k, unpack_index
from hiersql.models.neighborhood.similarity import MIN_POSITIVE, Neighbors
from hiersql.models.neighborhood.weights import NeighborModel, WeightMatrix
from hiersql.models.regularization import estimate_noise_level
from hiersql.ranking.scores import SparseProductScores
from hiersql.utils import parallel
from hiersql.utils.errors import InvalidArgumentError
from hiersql.utils.logging import logger, show_progress
from hiersql.utils.memory import GIGABYTE, check_available_memory

_TILE_SIZE = 512
_DENSE_BATCH_ROWS = 64
# Products of smaller numbers are subnormal, which some processors multiply a hundred times more slowly.
_MIN_MAGNITUDE = 1e-18


class EASE(NeighborModel):
    """P = (RᵀR + l2 · I)⁻¹ and W[j, i] = -P[j, i] / P[i, i] (Steck, 2019).

    The diagonal is 0, each row keeps the k weights of largest absolute value, and score(u, ·) = R[u] · W.
    """

    name = "ease"

    l2: float | None = Field(
        None,
        ge=1e-3,
        le=1e9,
        description="The L2 regularisation strength. By default the square of R's noise level.",
    )
    max_memory: float = Field(
        1.0,
        gt=0,
        le=1e4,
        description="The size limit of the Gram matrix in gigabytes. Only the most popular titles that fit are used.",
    )

    def fit(self, data: Data, seed: int) -> WeightMatrix:
        title_indices = self.select_titles(data.capped_popularity)
        gram = compute_gram_matrix(cap_rows(data.ratings)[:, title_indices])
        return self.fit_from_gram(gram, title_indices, (len(data), len(data.title_keys)))

    def select_titles(self, popularity: np.ndarray) -> np.ndarray:
        """Return the sorted indices of the rated titles, limited to the most popular that fit in `max_memory`."""
        rated_count = int(np.count_nonzero(popularity))
        selected_count = min(rated_count, isqrt(int(self.max_memory * GIGABYTE / 4)))
        check_available_memory(
            4 * selected_count**2, f"ease on {selected_count:,} titles", "Set a smaller max_memory."
        )
        if selected_count < rated_count:
            required_gigabytes = np.ceil(40 * rated_count**2 / GIGABYTE) / 10
            logger.info(
                f"ease uses the {selected_count:,} most popular of {rated_count:,} titles, "
                f"which fit in {self.max_memory:g} GB. All of them need max_memory={required_gigabytes:g}."
            )
        return np.sort(np.argsort(-popularity, kind="stable")[:selected_count])

    def fit_from_gram(
        self, gram: np.ndarray, title_indices: np.ndarray, ratings_shape: tuple[int, int]
    ) -> WeightMatrix:
        """Fit from `gram`, the float32 RᵀR of the columns `title_indices` of R. This overwrites `gram`."""
        user_count, title_count = ratings_shape
        sum_of_squares = np.trace(gram, dtype=np.float64)
        l2 = self.l2 or estimate_noise_level(sum_of_squares, user_count, len(title_indices)) ** 2
        gram[np.diag_indices_from(gram)] += l2
        try:
            invert_in_place(gram)
        except np.linalg.LinAlgError:
            raise InvalidArgumentError(
                f"l2={l2:g} is too small for ratings of this size: the Gram matrix is singular. Set a larger l2."
            ) from None
        neighbors = Neighbors.allocate(title_count, self.k, len(title_indices))
        diagonal = gram.diagonal().copy()

        def select_rows(start: int, stop: int) -> None:
            keys = allocate_sort_keys(neighbors.indices.shape[1])
            _select_top_weights(gram, diagonal, title_indices, start, stop, keys, neighbors)

        parallel.parallel_for(select_rows, len(title_indices))
        return WeightMatrix(neighbors.to_csr(title_count), self.half_life)


def compute_gram_matrix(ratings: csr_array) -> np.ndarray:
    return compute_dense_product(ratings.T.tocsr(), ratings)


def compute_dense_product(left: csr_array, right: csr_array) -> np.ndarray:
    """Return `left @ right` as a dense float32 array."""
    product = SparseProductScores(left, right)
    result = np.empty((left.shape[0], right.shape[1]), np.float32)

    def multiply_rows(start: int, stop: int) -> None:
        for batch_start in range(start, stop, _DENSE_BATCH_ROWS):
            batch_stop = min(batch_start + _DENSE_BATCH_ROWS, stop)
            result[batch_start:batch_stop] = product.to_dense(batch_start, batch_stop)

    parallel.parallel_for(multiply_rows, len(result))
    return result


def invert_in_place(matrix: np.ndarray) -> None:
    """Invert a positive definite `matrix` in place, by the block sweep operator with Cholesky-factored pivots.

    LAPACK takes as many operations, but its rounding depends on the thread count. The tiles here are fixed.
    """
    size = len(matrix)
    tiles = [slice(start, min(start + _TILE_SIZE, size)) for start in range(0, size, _TILE_SIZE)]
    with parallel.limit_blas_to_one_thread(), show_progress("Fitting ease", len(tiles)) as advance:
        for pivot in tiles:
            _sweep_pivot(matrix, pivot, tiles[::-1])
            advance(1)
    for tile in tiles:
        matrix[tile, : tile.stop] *= -1
        matrix[: tile.start, tile] = matrix[tile, : tile.start].T


def _sweep_pivot(matrix: np.ndarray, pivot: slice, tiles: list[slice]) -> None:
    """Eliminate the tile `pivot` in the lower triangle, which holds the negated inverse after the last pivot."""
    cholesky_factor = np.linalg.cholesky(matrix[pivot, pivot].astype(np.float64))
    inverse_factor = np.linalg.inv(cholesky_factor).astype(np.float32)
    panel = np.concatenate([matrix[pivot, : pivot.start].T, matrix[pivot.start :, pivot]]) @ inverse_factor.T
    panel[np.abs(panel) < _MIN_MAGNITUDE] = 0

    def update_tiles(start: int, stop: int) -> None:
        for tile in tiles[start:stop]:
            if tile == pivot:
                matrix[tile, : tile.start] = inverse_factor.T @ panel[: tile.start].T
                matrix[tile, tile] = -inverse_factor.T @ inverse_factor
                continue
            matrix[tile, : tile.stop] -= panel[tile] @ panel[: tile.stop].T
            if tile.start > pivot.start:
                matrix[tile, pivot] = panel[tile] @ inverse_factor

    parallel.parallel_for(update_tiles, len(tiles), min_chunk_size=1)


@jit_kernel
def _select_top_weights(
    inverse: np.ndarray,
    diagonal: np.ndarray,
    title_indices: np.ndarray,
    start: int,
    stop: int,
    keys: np.ndarray,
    out: Neighbors,
) -> None:
    """Write the off-diagonal weights of largest absolute value for the rows `start` to `stop` of `inverse`."""
    magnitudes = np.empty(len(title_indices), np.float32)
    all_columns = np.arange(len(title_indices), dtype=np.uint32)
    for row in range(start, stop):
        for column in range(len(title_indices)):
            magnitudes[column] = abs(inverse[row, column] / diagonal[column])
        magnitudes[row] = 0
        for rank in range(select_top_k(magnitudes, all_columns, out.indices.shape[1], MIN_POSITIVE, keys)):
            neighbor = unpack_index(keys[rank])
            out.indices[title_indices[row], rank] = title_indices[neighbor]
            out.weights[title_indices[row], rank] = -inverse[row, neighbor] / diagonal[neighbor]
