"""Products of sparse matrices with a dense matrix of many columns."""

from collections.abc import Sequence

import numpy as np
from scipy.sparse import csr_array

from hiersql.kernels.jit import jit_no_refcount
from hiersql.kernels.simd import (
    VectorCount,
    allocate_aligned,
    load_vector,
    make_vector_count_type,
    store_vector,
)
from hiersql.kernels.sparse import CSRView, to_csr_view
from hiersql.utils import parallel

# A block of this many columns stays in the CPU cache, and a row of it in vector registers.
_BLOCK_WIDTH = 32


def apply_matrices(matrices: Sequence[csr_array], dense: np.ndarray) -> np.ndarray:
    """Return `matrices[-1] @ … @ matrices[0] @ dense` in float32."""
    views = [to_csr_view(matrix) for matrix in matrices]
    result = np.empty((matrices[-1].shape[0], dense.shape[1]), np.float32)
    block_starts = range(0, dense.shape[1], _BLOCK_WIDTH)
    vector_count = make_vector_count_type(_BLOCK_WIDTH)

    def multiply_blocks(start: int, stop: int) -> None:
        for block_start in block_starts[start:stop]:
            columns = slice(block_start, block_start + _BLOCK_WIDTH)
            width = dense[:, columns].shape[1]
            block = allocate_aligned(len(dense), _BLOCK_WIDTH)
            block[:, :width] = dense[:, columns]
            for view in views:
                product = allocate_aligned(len(view.indptr) - 1, _BLOCK_WIDTH)
                _add_product(view, block, product, vector_count)
                block = product
            result[:, columns] = block[:, :width]

    parallel.parallel_for(multiply_blocks, len(block_starts), min_chunk_size=1)
    return result


@jit_no_refcount
def _add_product(matrix: CSRView, block: np.ndarray, out: np.ndarray, vector_count: VectorCount) -> None:
    for row in range(len(out)):
        total = load_vector(out, row, vector_count)
        for entry in range(matrix.indptr[row], matrix.indptr[row + 1]):
            total += load_vector(block, matrix.indices[entry], vector_count) * matrix.data[entry]
        store_vector(out, row, total)
