"""CSR arrays for kernels, and the sparse matrix product from which most scores are computed."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from hiersql.kernels.jit import int64, jit_inline, jit_internal, jit_kernel, jit_no_refcount, prefetch
from hiersql.kernels.simd import allocate_aligned

NO_LIMIT = 2**31 - 1
_PREFETCH_DISTANCE = 8  # in entries of the left matrix
_TRACKING_COST = 12  # tracking one nonzero column takes about as long as scanning this many columns


class CSRView(NamedTuple):
    """The arrays of a CSR matrix. Unsigned indices avoid numba's check for negative indices."""

    indptr: np.ndarray
    indices: np.ndarray
    data: np.ndarray


def to_csr_view(matrix: csr_array) -> CSRView:
    return CSRView(
        to_unsigned(matrix.indptr), to_unsigned(matrix.indices), np.ascontiguousarray(matrix.data, np.float32)
    )


def to_unsigned(indices: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(indices, np.int32).view(np.uint32)


def with_values(matrix: csr_array, values: np.ndarray) -> csr_array:
    """Return a matrix with the sparsity pattern of `matrix` and the data `values`."""
    return csr_array((values, matrix.indices, matrix.indptr), shape=matrix.shape)


def expand_indptr(indptr: np.ndarray) -> np.ndarray:
    """Return the row index of each stored entry."""
    return np.repeat(np.arange(len(indptr) - 1, dtype=np.int32), np.diff(indptr))


def get_entry_offsets(indptr: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the concatenated entry offsets of `rows`, and the indptr of that selection."""
    lengths = indptr[rows + 1] - indptr[rows]
    new_indptr = np.concatenate([[0], np.cumsum(lengths)])
    return np.arange(new_indptr[-1]) + np.repeat(indptr[rows] - new_indptr[:-1], lengths), new_indptr


def filter_indptr(indptr: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return the indptr of the entries for which `mask` is True."""
    return np.concatenate([[0], np.cumsum(mask)])[indptr]


def filter_entries(matrix: csr_array, mask: np.ndarray) -> csr_array:
    """Return the entries for which `mask` is True, in their original order."""
    indptr = filter_indptr(matrix.indptr, mask).astype(np.int32)
    return csr_array((matrix.data[mask], matrix.indices[mask], indptr), shape=matrix.shape)


def find_entry_offsets(matrix: csr_array, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Return the offset of each (row, column) in `matrix.data`, or -1. The indices of `matrix` must be sorted."""
    offsets = np.empty(len(rows), np.int64)
    _search_entries(*map(to_unsigned, (matrix.indptr, matrix.indices, rows, columns)), offsets)
    return offsets


def contains_entries(matrix: csr_array, other: csr_array) -> np.ndarray:
    """Return, for each entry of `other`, whether `matrix` has an entry in the same row and column."""
    return find_entry_offsets(matrix, expand_indptr(other.indptr), other.indices) >= 0


def compute_column_totals(matrix: csr_array) -> tuple[np.ndarray, np.ndarray]:
    """Return the sum and the entry count of each column. numpy would first copy all entries to wider dtypes."""
    sums = np.zeros(matrix.shape[1])
    counts = np.zeros(matrix.shape[1], np.int64)
    _accumulate_column_totals(to_csr_view(matrix), sums, counts)
    return sums, counts


def iter_batch_ranges(costs: np.ndarray, budget: float) -> Iterator[tuple[int, int]]:
    """Yield consecutive (start, stop) whose `costs` sum to at most `budget`, or that have one element."""
    cumulative_costs = np.cumsum(costs, dtype=np.float64)
    start = 0
    while start < len(cumulative_costs):
        stop = max(
            start + 1,
            int(np.searchsorted(cumulative_costs, cumulative_costs[start] - costs[start] + budget, "right")),
        )
        yield start, stop
        start = stop


@jit_no_refcount
def _accumulate_column_totals(matrix: CSRView, sums: np.ndarray, counts: np.ndarray) -> None:
    for offset in range(len(matrix.indices)):
        sums[matrix.indices[offset]] += matrix.data[offset]
        counts[matrix.indices[offset]] += 1


@jit_no_refcount
def _search_entries(
    indptr: np.ndarray, indices: np.ndarray, rows: np.ndarray, columns: np.ndarray, offsets: np.ndarray
) -> None:
    for query in range(len(rows)):
        low = int64(indptr[rows[query]])
        row_stop = int64(indptr[rows[query] + 1])
        high = row_stop
        while low < high:
            middle = (low + high) // 2
            if indices[middle] < columns[query]:
                low = middle + 1
            else:
                high = middle
        offsets[query] = low if low < row_stop and indices[low] == columns[query] else -1


class SparseProduct(NamedTuple):
    """The unevaluated `left @ right`, with rows truncated to their first `left_limit` and `right_limit` entries.

    If `right_limits` is not empty, it replaces `right_limit` with one limit per entry of `left`.
    """

    left: CSRView
    right: CSRView
    left_limit: int = NO_LIMIT
    right_limit: int = NO_LIMIT
    right_limits: np.ndarray = np.empty(0, np.uint32)


class SparseAccumulator(NamedTuple):
    """One thread's buffers for one row of a product."""

    sums: np.ndarray
    marks: np.ndarray  # 1 for each column in `touched`
    touched: np.ndarray  # the columns that were added to
    all_columns: np.ndarray


def allocate_accumulator(column_count: int) -> SparseAccumulator:
    return SparseAccumulator(
        allocate_aligned(column_count, 2).view(np.float64).ravel(),
        np.zeros(column_count, np.uint8),
        np.empty(column_count + 1, np.uint32),
        np.arange(column_count, dtype=np.uint32),
    )


@jit_inline
def get_row_range(matrix: CSRView, row: int, limit: int) -> tuple[np.uint64, np.uint64]:
    """Return the start and stop offsets of the first `limit` entries of `row`."""
    start = int64(matrix.indptr[row])
    return np.uint64(start), np.uint64(min(int64(matrix.indptr[row + 1]), start + limit))


@jit_inline
def _get_right_range(product: SparseProduct, entry: np.uint64) -> tuple[np.uint64, np.uint64]:
    """Return the range of the entries of `product.right` that `entry` of `product.left` multiplies."""
    limit = int64(product.right_limits[entry]) if len(product.right_limits) else product.right_limit
    return get_row_range(product.right, product.left.indices[entry], limit)


@jit_kernel(inline="always")
def accumulate_row(product: SparseProduct, row: int, accumulator: SparseAccumulator) -> np.ndarray:
    """Compute one row of `product` in `accumulator.sums`, and return the columns that may be nonzero.

    A product of two float32 is exact in float64, so subtracting a column's only contribution leaves exactly 0.
    """
    count = _accumulate_products(product, row, accumulator)
    return accumulator.all_columns if count < 0 else accumulator.touched[:count]


@jit_internal(fastmath={"contract"})
def _accumulate_products(product: SparseProduct, row: int, accumulator: SparseAccumulator) -> int:
    """Return the number of columns in `accumulator.touched`, or -1 if they were not tracked."""
    left, right = product.left, product.right
    sums, marks, touched = accumulator.sums, accumulator.marks, accumulator.touched
    columns, values = right.indices, right.data
    row_start, row_stop = get_row_range(left, row, product.left_limit)
    product_count = 0
    for entry in range(row_start, row_stop):
        start, stop = _get_right_range(product, entry)
        product_count += int64(stop - start)
        if _TRACKING_COST * product_count >= len(sums):
            break
    # A scan of all columns is vectorized, and faster than tracking unless few columns are nonzero.
    is_dense = _TRACKING_COST * product_count >= len(sums)
    count = 0
    last_entry = len(left.indices) - 1
    for entry in range(row_start, row_stop):
        # Rows of `right` are accessed randomly, and the cache misses cost more than the additions.
        prefetch(
            right.indptr, left.indices[np.uint64(min(int64(entry) + 3 * _PREFETCH_DISTANCE, last_entry))]
        )
        start, stop = _get_right_range(product, np.uint64(min(int64(entry) + _PREFETCH_DISTANCE, last_entry)))
        for prefetch_offset in range(int64(start), min(int64(stop) + 15, int64(start) + 256), 16):
            prefetch(columns, prefetch_offset)
            prefetch(values, prefetch_offset)
        weight = np.float64(left.data[entry])
        if weight == 0:
            continue
        start, stop = _get_right_range(product, entry)
        if is_dense:
            for offset in range(start, stop):
                sums[columns[offset]] += weight * values[offset]
        else:
            for offset in range(start, stop):
                column = columns[offset]
                sums[column] += weight * values[offset]
                touched[np.uint64(count)] = column
                count += 1 - int64(marks[column])
                marks[column] = 1
    return -1 if is_dense else count


@jit_internal
def clear_accumulator(accumulator: SparseAccumulator, columns: np.ndarray) -> None:
    sums, marks = accumulator.sums, accumulator.marks
    if len(columns) == len(sums):
        for column in range(len(sums)):
            sums[column] = 0
    else:
        for column in columns:
            sums[column] = 0
            marks[column] = 0
