"""The top k entries of each row of a sparse product, for cosine neighbours and random walks."""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from hiersql.kernels.jit import int64, jit_inline, jit_internal, jit_no_refcount
from hiersql.kernels.sparse import (
    NO_LIMIT,
    CSRView,
    SparseAccumulator,
    SparseProduct,
    accumulate_row,
    allocate_accumulator,
    clear_accumulator,
    get_row_range,
    to_csr_view,
    with_values,
)
from hiersql.kernels.top_k import (
    BLOCK_SIZE,
    allocate_sort_keys,
    pack_sort_key,
    partition_keys,
    pop_lowest_bit,
    sort_top_keys,
    unpack_index,
    unpack_value,
)
from hiersql.utils import parallel
from hiersql.utils.errors import InvalidArgumentError

MIN_POSITIVE = np.finfo(np.float32).smallest_subnormal
MAX_NEIGHBORS = 500_000_000


class CosineNorms(NamedTuple):
    """Entry (r, c) of a product is divided by row_norms[r] · column_norms[c] + shrink."""

    row_norms: np.ndarray
    column_norms: np.ndarray
    shrink: float


class Neighbors(NamedTuple):
    """Two (row_count, k) arrays: each row's neighbours, best first, padded with weights of 0."""

    indices: np.ndarray
    weights: np.ndarray

    @staticmethod
    def allocate(row_count: int, k: int, column_count: int) -> Neighbors:
        k = max(1, min(k, column_count))
        if row_count * k > MAX_NEIGHBORS:
            raise InvalidArgumentError(
                f"{row_count:,} rows of {k:,} neighbours exceed the limit of {MAX_NEIGHBORS:,}. Set a smaller k."
            )
        return Neighbors(np.zeros((row_count, k), np.int32), np.zeros((row_count, k), np.float32))

    def to_padded_csr(self, column_count: int) -> csr_array:
        """Return a CSR view of the arrays, with the padding as explicit zeros."""
        row_count, k = self.indices.shape
        indptr = np.arange(row_count + 1, dtype=np.int32) * k
        return csr_array(
            (self.weights.ravel(), self.indices.ravel(), indptr), shape=(row_count, column_count)
        )

    def to_csr(self, column_count: int) -> csr_array:
        """Return a CSR copy without the padding. Each row stays in rank order."""
        mask = self.weights != 0
        indptr = np.concatenate([[0], np.cumsum(np.count_nonzero(mask, axis=1))], dtype=np.int32)
        return csr_array((self.weights[mask], self.indices[mask], indptr), shape=(len(mask), column_count))


def binarize_weights(neighbors: csr_array) -> csr_array:
    return with_values(neighbors, np.sign(neighbors.data))


def compute_row_norms(matrix: csr_array) -> np.ndarray:
    """Return the L2 norm of each row, in float64."""
    norms = np.empty(matrix.shape[0])
    _sum_row_squares(to_csr_view(matrix), norms)
    return np.sqrt(norms, out=norms)


@jit_no_refcount
def _sum_row_squares(matrix: CSRView, sums: np.ndarray) -> None:
    for row in range(len(sums)):
        start, stop = get_row_range(matrix, row, NO_LIMIT)
        sum_of_squares = 0.0
        for entry in range(start, stop):
            sum_of_squares += np.float64(matrix.data[entry]) * matrix.data[entry]
        sums[row] = sum_of_squares


def compute_top_k_product(
    left: csr_array, right: csr_array, k: int, self_columns: np.ndarray, norms: CosineNorms | None = None
) -> Neighbors:
    """Return the `k` largest positive entries of each row of `left @ right`, after division by `norms`.

    Row r excludes the column `self_columns[r]`, unless that is -1.
    """
    row_count, column_count = left.shape[0], right.shape[1]
    divisors = norms or CosineNorms(np.ones(row_count), np.ones(column_count), 0.0)
    product = SparseProduct(to_csr_view(left), to_csr_view(right))
    neighbors = Neighbors.allocate(row_count, k, column_count)
    self_columns = self_columns.astype(np.int64)

    def search_rows(start: int, stop: int) -> None:
        accumulator = allocate_accumulator(column_count)
        keys = allocate_sort_keys(neighbors.indices.shape[1])
        _find_row_neighbors(product, start, stop, divisors, self_columns, accumulator, keys, neighbors)

    parallel.parallel_for(search_rows, row_count)
    return neighbors


@jit_inline
def write_neighbors(keys: np.ndarray, key_count: int, out: Neighbors, row: int) -> None:
    for rank in range(key_count):
        out.indices[row, rank] = unpack_index(keys[rank])
        out.weights[row, rank] = unpack_value(keys[rank])


@jit_no_refcount
def _find_row_neighbors(
    product: SparseProduct,
    start: int,
    stop: int,
    norms: CosineNorms,
    self_columns: np.ndarray,
    accumulator: SparseAccumulator,
    keys: np.ndarray,
    out: Neighbors,
) -> None:
    for row in range(start, stop):
        columns = accumulate_row(product, row, accumulator)
        if self_columns[row] >= 0:
            accumulator.sums[self_columns[row]] = 0
        key_count = select_top_cosines(
            accumulator.sums, columns, norms.row_norms[row], norms, out.indices.shape[1], MIN_POSITIVE, keys
        )
        write_neighbors(keys, key_count, out, row)
        clear_accumulator(accumulator, columns)


@jit_inline
def compute_cosine(dot_product: float, row_norm: float, column: int, norms: CosineNorms) -> np.float32:
    return np.float32(dot_product / (row_norm * norms.column_norms[column] + norms.shrink))


@jit_inline
def mask_above_threshold(
    dot_products: np.ndarray,
    columns: np.ndarray,
    start: int,
    stop: int,
    row_norm: float,
    norms: CosineNorms,
    threshold: np.float32,
    column_thresholds: np.ndarray | None,
) -> np.uint64:
    """Return a bit mask of the `columns[start:stop]` whose cosine may reach `threshold` or their column's threshold.

    The test multiplies instead of dividing. Its margin of 1e-6 admits a cosine that rounds up to the threshold.
    """

    def test_column(column: np.uint64) -> np.uint64:
        min_cosine = threshold if column_thresholds is None else min(threshold, column_thresholds[column])
        denominator = row_norm * norms.column_norms[column] + norms.shrink
        return np.uint64(dot_products[column] > denominator * (min_cosine * (1 - 1e-6)))

    mask = np.uint64(0)
    # In a dense row `columns` is the identity, so a full block needs no indirection.
    if len(columns) == len(dot_products) and stop - start == BLOCK_SIZE:
        for offset in range(np.uint64(BLOCK_SIZE)):
            mask |= test_column(np.uint64(start) + offset) << offset
    else:
        for offset in range(np.uint64(stop - start)):
            mask |= test_column(columns[np.uint64(start) + offset]) << offset
    return mask


@jit_internal
def select_top_cosines(
    dot_products: np.ndarray,
    columns: np.ndarray,
    row_norm: float,
    norms: CosineNorms,
    k: int,
    threshold: np.float32,
    keys: np.ndarray,
) -> int:
    """Write the sort keys of one row's `k` largest cosines of at least `threshold`, best first. Return their count."""
    key_count = int64(0)
    for start in range(0, len(columns), BLOCK_SIZE):
        stop = min(start + BLOCK_SIZE, len(columns))
        mask = mask_above_threshold(dot_products, columns, start, stop, row_norm, norms, threshold, None)
        while mask:
            index, mask = pop_lowest_bit(start, mask)
            column = columns[index]
            cosine = compute_cosine(dot_products[column], row_norm, column, norms)
            keys[np.uint64(key_count)] = pack_sort_key(cosine, column)
            key_count += cosine >= threshold
        if key_count >= 2 * k:
            partition_keys(keys, key_count, k)
            key_count = k
            threshold = unpack_value(keys[k - 1])
    return sort_top_keys(keys, key_count, k)
