"""Top-k cosine similarity between the rows of one matrix, from the lower triangle of the product.

Each row is multiplied with the rows before it, and each cosine is a candidate for both of its rows. A row's top k
does not depend on the order in which its candidates arrive, and so not on the thread count.
"""

from functools import partial
from threading import Lock

import numpy as np
from scipy.sparse import csr_array

from hiersql.kernels.jit import int64, jit_no_refcount
from hiersql.kernels.sparse import (
    NO_LIMIT,
    SparseAccumulator,
    SparseProduct,
    accumulate_row,
    allocate_accumulator,
    clear_accumulator,
    get_row_range,
    iter_batch_ranges,
    to_csr_view,
)
from hiersql.kernels.top_k import (
    BLOCK_SIZE,
    TopKBuffer,
    allocate_sort_keys,
    allocate_top_k_buffer,
    pack_sort_key,
    partition_keys,
    pop_lowest_bit,
    sort_top_keys,
    unpack_value,
)
from hiersql.models.neighborhood.similarity import (
    MIN_POSITIVE,
    CosineNorms,
    Neighbors,
    compute_cosine,
    compute_row_norms,
    mask_above_threshold,
    write_neighbors,
)
from hiersql.utils import parallel

# A thread takes the lock to merge its candidates once it has this many.
_CANDIDATE_BATCH_SIZE = 16_384
_TASKS_PER_THREAD = 16


def compute_symmetric_top_k(matrix: csr_array, transposed: csr_array, k: int, shrink: float) -> Neighbors:
    """Return the `k` other rows of `matrix` with the largest positive cosine to each row."""
    row_count = matrix.shape[0]
    transposed = transposed if transposed.has_sorted_indices else transposed.sorted_indices()
    neighbors = Neighbors.allocate(row_count, k, row_count)
    k = neighbors.indices.shape[1]
    product = SparseProduct(
        to_csr_view(matrix), to_csr_view(transposed), right_limits=np.empty(matrix.nnz, np.uint32)
    )
    costs = np.empty(row_count, np.int64)
    _limit_to_lower_triangle(product, np.zeros(matrix.shape[1], np.uint32), costs)
    row_norms = compute_row_norms(matrix)
    norms = CosineNorms(row_norms, row_norms, shrink)
    top_k = allocate_top_k_buffer(row_count, 2 * k, MIN_POSITIVE)
    lock = Lock()

    def search_rows(start: int, stop: int) -> None:
        accumulator = allocate_accumulator(row_count)
        keys = allocate_sort_keys(k)
        candidates = np.empty((_CANDIDATE_BATCH_SIZE + row_count + k, 2), np.int64)
        while start < stop:
            start, candidate_count = _collect_candidates(
                product, start, stop, norms, k, top_k.thresholds, accumulator, keys, candidates
            )
            with lock:
                _merge_candidates(candidates[:candidate_count], k, top_k)

    task_cost = costs.sum() / (_TASKS_PER_THREAD * parallel.get_thread_count())
    parallel.run_parallel(
        *(partial(search_rows, start, stop) for start, stop in iter_batch_ranges(costs, task_cost))
    )
    parallel.parallel_for(partial(_write_sorted_neighbors, top_k, neighbors), row_count, 1024)
    return neighbors


@jit_no_refcount
def _limit_to_lower_triangle(product: SparseProduct, column_counts: np.ndarray, costs: np.ndarray) -> None:
    """Limit row r of `product` to the columns below r, and write an estimate of its cost to `costs[r]`.

    `column_counts` must start as zeros. It counts the entries of the earlier rows in each column of `product.left`.
    """
    left = product.left
    for row in range(len(costs)):
        start, stop = get_row_range(left, row, NO_LIMIT)
        cost = 100
        for entry in range(start, stop):
            product.right_limits[entry] = column_counts[left.indices[entry]]
            column_counts[left.indices[entry]] += 1
            cost += 10 + product.right_limits[entry]
        costs[row] = cost


@jit_no_refcount
def _collect_candidates(
    product: SparseProduct,
    row: int,
    stop: int,
    norms: CosineNorms,
    k: int,
    thresholds: np.ndarray,
    accumulator: SparseAccumulator,
    keys: np.ndarray,
    candidates: np.ndarray,
) -> tuple[int, int]:
    """Write (row, sort key) pairs to `candidates` until a batch is full. Return the next row and the pair count.

    Other threads write `thresholds` concurrently. That is safe: k candidates reach any value that was ever written.
    """
    candidate_count = int64(0)
    while row < stop and candidate_count < _CANDIDATE_BATCH_SIZE:
        row_accumulator = SparseAccumulator(
            accumulator.sums[:row], accumulator.marks, accumulator.touched, accumulator.all_columns[:row]
        )
        dot_products = row_accumulator.sums
        columns = accumulate_row(product, row, row_accumulator)
        row_norm = norms.row_norms[row]
        threshold = thresholds[row]
        key_count = int64(0)
        # Rows with nearby indices are the likeliest neighbours, so a backward scan raises the threshold sooner.
        for block_stop in range(len(columns), 0, -BLOCK_SIZE):
            block_start = max(block_stop - BLOCK_SIZE, 0)
            mask = mask_above_threshold(
                dot_products, columns, block_start, block_stop, row_norm, norms, threshold, thresholds
            )
            while mask:
                index, mask = pop_lowest_bit(block_start, mask)
                column = columns[index]
                cosine = compute_cosine(dot_products[column], row_norm, column, norms)
                keys[np.uint64(key_count)] = pack_sort_key(cosine, column)
                key_count += cosine >= threshold
                candidates[np.uint64(candidate_count), 0] = column
                candidates[np.uint64(candidate_count), 1] = pack_sort_key(cosine, row)
                candidate_count += cosine >= thresholds[column]
            if key_count >= 2 * k:
                partition_keys(keys, key_count, k)
                key_count = k
                threshold = unpack_value(keys[k - 1])
        if key_count >= k:
            partition_keys(keys, key_count, k)
            key_count = k
            thresholds[row] = unpack_value(keys[k - 1])
        for key_index in range(key_count):
            candidates[candidate_count + key_index, 0] = row
            candidates[candidate_count + key_index, 1] = keys[key_index]
        clear_accumulator(row_accumulator, columns)
        candidate_count += key_count
        row += 1
    return row, candidate_count


@jit_no_refcount
def _merge_candidates(candidates: np.ndarray, k: int, top_k: TopKBuffer) -> None:
    for index in range(len(candidates)):
        row = np.uint64(candidates[index, 0])
        top_k.keys[row, top_k.counts[row]] = candidates[index, 1]
        top_k.counts[row] += 1
        if top_k.counts[row] == 2 * k:
            partition_keys(top_k.keys[row], 2 * k, k)
            top_k.counts[row] = k
            top_k.thresholds[row] = unpack_value(top_k.keys[row, k - 1])


@jit_no_refcount
def _write_sorted_neighbors(top_k: TopKBuffer, out: Neighbors, start: int, stop: int) -> None:
    for row in range(start, stop):
        keys = top_k.keys[row]
        write_neighbors(keys, sort_top_keys(keys, top_k.counts[row], out.indices.shape[1]), out, row)
