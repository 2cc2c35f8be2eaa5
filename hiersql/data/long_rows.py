"""The cap on one history or basket, wherever the cost grows with the square of its length.

A row of n > `MAX_ROW_LENGTH` titles is represented by `MAX_ROW_LENGTH`² / n of them, at even intervals. The sample
shrinks as the row grows, since a longer row says less about each pair. It depends only on that row, so not on threads,
partitions or a seed.
"""

import numpy as np
from scipy.sparse import csr_array

from hiersql.kernels.sparse import filter_entries

MAX_ROW_LENGTH = 5000


def cap_rows(matrix: csr_array) -> csr_array:
    """Return `matrix`, whose indices must be sorted, with each long row reduced to its sample."""
    if not count_long_rows(matrix):
        return matrix
    return filter_entries(matrix, mask_sampled_entries(matrix))


def count_long_rows(matrix: csr_array) -> int:
    return int(np.count_nonzero(np.diff(matrix.indptr) > MAX_ROW_LENGTH))


def mask_sampled_entries(matrix: csr_array) -> np.ndarray:
    """Return a mask of the entries of `cap_rows(matrix)` among those of `matrix`."""
    mask = np.ones(matrix.nnz, bool)
    for row in np.flatnonzero(np.diff(matrix.indptr) > MAX_ROW_LENGTH):
        row_mask = mask[matrix.indptr[row] : matrix.indptr[row + 1]]
        length = len(row_mask)
        sample_size = max(MAX_ROW_LENGTH**2 // length, 1)
        row_mask[:] = False
        row_mask[(np.arange(sample_size) * length + length // 2) // sample_size] = True
    return mask
