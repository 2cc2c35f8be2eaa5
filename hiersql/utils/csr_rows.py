"""CSR matrices of a few rows, which serve requests. scipy's checks would take longer than scoring those rows."""

from copy import copy
from functools import lru_cache
from itertools import accumulate

import numpy as np
from scipy.sparse import csr_array

MAX_SMALL_ROW_COUNT = 64


def create_csr(
    data: np.ndarray, indices: np.ndarray, indptr: np.ndarray, shape: tuple[int, int]
) -> csr_array:
    """Return the matrix of these CSR arrays, which must be valid."""
    if shape[0] > MAX_SMALL_ROW_COUNT:
        return csr_array((data, indices, indptr), shape=shape)
    matrix = copy(_get_empty_matrix(shape))
    matrix.data, matrix.indices, matrix.indptr = data, indices, indptr.astype(indices.dtype, copy=False)
    return matrix


def take_rows(matrix: csr_array, rows: np.ndarray) -> csr_array:
    """Return `matrix[rows]`."""
    if not 0 < len(rows) <= MAX_SMALL_ROW_COUNT or min(rows.tolist()) < 0:
        return matrix[rows]
    ranges = list(map(slice, matrix.indptr[rows].tolist(), matrix.indptr[1:][rows].tolist(), strict=True))
    return create_csr(
        np.concatenate([matrix.data[entries] for entries in ranges]),
        np.concatenate([matrix.indices[entries] for entries in ranges]),
        np.array(list(accumulate((entries.stop - entries.start for entries in ranges), initial=0))),
        (len(rows), matrix.shape[1]),
    )


@lru_cache(maxsize=1024)
def _get_empty_matrix(shape: tuple[int, int]) -> csr_array:
    return csr_array(shape)
