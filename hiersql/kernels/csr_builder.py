"""Parallel COO to CSR conversion. scipy sorts the rows on one thread, and is several times slower."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from scipy.sparse import csr_array

from hiersql.kernels.jit import int64, jit_no_refcount
from hiersql.kernels.sparse import NO_LIMIT, CSRView, get_row_range, to_unsigned
from hiersql.kernels.top_k import allocate_sort_keys, sort_top_keys
from hiersql.utils import parallel

# Row indices, column indices and values.
Entries = tuple[np.ndarray, np.ndarray, np.ndarray]


def coo_to_csr(parts: Sequence[Entries], shape: tuple[int, int]) -> csr_array:
    """Return a float32 matrix with sorted indices. All entries of a row must be in one part, without duplicates."""
    indptr = np.zeros(shape[0] + 1, np.int32)
    typed_parts = [
        (to_unsigned(rows), to_unsigned(columns), np.ascontiguousarray(values, np.float32))
        for rows, columns, values in parts
    ]
    parallel.run_parallel(*(partial(_count_row_entries, rows, indptr) for rows, _, _ in typed_parts))
    max_row_length = int(indptr.max())
    np.cumsum(indptr, out=indptr)
    indices = np.empty(indptr[-1], np.int32)
    data = np.empty(indptr[-1], np.float32)
    out = CSRView(to_unsigned(indptr), to_unsigned(indices), data)
    value_bits = data.view(np.uint32)
    parallel.run_parallel(*(partial(_scatter_entries, *part, out) for part in typed_parts))
    parallel.parallel_for(
        lambda start, stop: _sort_rows(out, value_bits, start, stop, allocate_sort_keys(max_row_length)),
        shape[0],
        1024,
    )
    return csr_array((data, indices, indptr), shape=shape)


@jit_no_refcount
def _count_row_entries(rows: np.ndarray, counts: np.ndarray) -> None:
    for row in rows:
        counts[row] += 1


@jit_no_refcount
def _scatter_entries(rows: np.ndarray, columns: np.ndarray, values: np.ndarray, out: CSRView) -> None:
    """Fill each row from its end, which turns `out.indptr` from row ends into row starts."""
    indptr = out.indptr
    for offset in range(len(rows)):
        indptr[rows[offset]] -= 1
        out.indices[indptr[rows[offset]]] = columns[offset]
        out.data[indptr[rows[offset]]] = values[offset]


@jit_no_refcount
def _sort_rows(matrix: CSRView, value_bits: np.ndarray, start: int, stop: int, keys: np.ndarray) -> None:
    """Sort rows by column. A key is the complement of (column, value bits), since keys sort in descending order."""
    for row in range(start, stop):
        row_start, row_stop = get_row_range(matrix, row, NO_LIMIT)
        count = int64(row_stop - row_start)
        for offset in range(row_start, row_stop):
            keys[offset - row_start] = ~(int64(matrix.indices[offset]) << 32 | int64(value_bits[offset]))
        sort_top_keys(keys, count, count)
        for offset in range(row_start, row_stop):
            packed = ~keys[offset - row_start]
            matrix.indices[offset] = packed >> 32
            value_bits[offset] = packed & 0xFFFFFFFF
