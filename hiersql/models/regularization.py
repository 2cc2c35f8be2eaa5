"""The scale of the default regularisation, which adapts to the size and the values of R."""

import numpy as np
from scipy.sparse import csr_array


def estimate_noise_level(sum_of_squares: float, user_count: int, title_count: int) -> float:
    """Estimate the largest singular value of a random (user_count, title_count) matrix with `sum_of_squares`.

    Regularisation of this size removes the components of R that are indistinguishable from noise.
    """
    row_norm = (sum_of_squares / max(user_count, 1)) ** 0.5
    column_norm = (sum_of_squares / max(title_count, 1)) ** 0.5
    return float(row_norm + column_norm) or 1.0


def estimate_matrix_noise_level(matrix: csr_array) -> float:
    """Return the noise level of `matrix` without its empty rows and columns."""
    row_count = int(np.count_nonzero(np.diff(matrix.indptr)))
    column_count = int(np.count_nonzero(np.bincount(matrix.indices)))
    return estimate_noise_level(np.square(matrix.data).sum(dtype=np.float64), row_count, column_count)
