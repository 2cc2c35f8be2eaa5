"""An approximate truncated SVD by subspace iteration (Halko, Martinsson and Tropp, 2011).

For hundreds of factors it is many times faster than the exact solver of the model `svd`.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from hiersql.kernels.sparse_dense import apply_matrices
from hiersql.utils import parallel

_PRODUCT_COUNT = 6
# Below this ratio to the largest singular value, a component is rounding error.
_RANK_TOLERANCE = 1e-6
# Fixed, so that no sum depends on the thread count.
_ROW_BLOCK_COUNT = 4


class TruncatedSVD(NamedTuple):
    """matrix ≈ U S Vᵀ, in about descending order of S. Factors past the rank are 0."""

    left_vectors: np.ndarray  # U
    scaled_right_vectors: np.ndarray  # V S
    eigenvalues: np.ndarray  # S²


def estimate_svd(
    matrix: csr_array, factor_count: int, seed: int, products_per_round: int = 1
) -> TruncatedSVD:
    """Multiply by the Gram matrix, and orthonormalize after every `products_per_round` products.

    With 2 it is faster, but loses the factors whose eigenvalue is below a thousandth of the largest.
    """
    transposed = matrix.T.tocsr()
    basis = np.random.default_rng(seed).standard_normal((matrix.shape[0], factor_count), np.float32)
    for _ in range(_PRODUCT_COUNT // products_per_round):
        basis = _orthonormalize_basis(apply_matrices([transposed, matrix] * products_per_round, basis))
    right_vectors = apply_matrices([transposed], basis)
    eigenvalues = np.einsum("ij,ij->j", right_vectors, right_vectors, dtype=np.float64)
    return TruncatedSVD(basis, right_vectors, eigenvalues.astype(np.float32))


def _orthonormalize_basis(basis: np.ndarray) -> np.ndarray:
    """Return the left singular vectors of the tall `basis`."""
    blocks = np.array_split(basis, _ROW_BLOCK_COUNT)
    with parallel.limit_blas_to_one_thread():
        gram = sum(parallel.run_parallel(*(partial(_compute_gram, block) for block in blocks)))
        eigenvalues, eigenvectors = np.linalg.eigh(gram)
        is_within_rank = eigenvalues > _RANK_TOLERANCE**2 * eigenvalues[-1]
        norms = np.sqrt(np.where(is_within_rank, eigenvalues, np.inf))
        rotation = (eigenvectors / norms)[:, ::-1].astype(np.float32)
        return np.vstack(parallel.run_parallel(*(partial(np.matmul, block, rotation) for block in blocks)))


def _compute_gram(block: np.ndarray) -> np.ndarray:
    block = block.astype(np.float64)
    return block.T @ block
