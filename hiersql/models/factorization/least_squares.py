"""Weighted ridge regression of each row of R on fixed vectors Y, for ALS iterations and for fold-in.

All vectors are rotated so that the Gram matrix YᵀY is diagonal, which preserves dot products and norms. The term for
all unrated titles then costs as little as one rated title, and the diagonal preconditions conjugate gradients.
"""

from abc import abstractmethod
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from hiersql.data.dataset import Data, LeaveOneOutBatch
from hiersql.kernels.jit import int64, jit_no_refcount, prefetch
from hiersql.kernels.simd import (
    SIMD_WIDTH,
    VectorCount,
    allocate_aligned,
    load_vector,
    make_vector_count_type,
    pad_to_simd_width,
    store_vector,
    sum_lanes,
)
from hiersql.kernels.sparse import CSRView, to_csr_view
from hiersql.models.factorization.factors import Factors
from hiersql.utils import parallel

FAST_MATH = {"reassoc", "contract", "nsz", "arcp"}
_BLOCK_ROWS = 2048
_MAX_FOLD_IN_STEPS = 200
_RELATIVE_TOLERANCE = 1e-5
_PREFETCH_DISTANCE = 16  # in entries, whose vectors are scattered in memory


class NormalEquations(NamedTuple):
    """For row u: (background_weights[u] · YᵀY + regularization · I + Σ weight · y yᵀ) x = Σ target · y.

    The sums are over the row's entries. `targets` is aligned with `weights.data`.
    """

    weights: CSRView
    targets: np.ndarray
    background_weights: np.ndarray
    regularization: float


@dataclass(frozen=True)
class LeastSquaresScorer(Factors):
    """Factors whose fold-in solves normal equations. The title vectors' Gram matrix is diag(gram_eigenvalues)."""

    gram_eigenvalues: np.ndarray

    @abstractmethod
    def build_equations(self, ratings: csr_array, held_out_count: int) -> NormalEquations:
        """Return the equations of `ratings`, with the background weights of `held_out_count` fewer titles per row."""

    def fold_in(self, data: Data) -> np.ndarray:
        vectors = allocate_aligned(len(data), len(self.gram_eigenvalues))
        equations = self.build_equations(data.ratings, held_out_count=0)
        run_conjugate_gradient(
            equations, self.title_vectors, self.gram_eigenvalues, vectors, _MAX_FOLD_IN_STEPS
        )
        return vectors

    @property
    def materializes_histories(self) -> bool:
        return False

    def fold_in_leave_one_out(self, batch: LeaveOneOutBatch) -> np.ndarray:
        """Invert each user's matrix once, and remove each held-out title by a Sherman-Morrison update."""
        users, user_starts = np.unique(batch.row_indices, return_index=True)
        positions = batch.entries - batch.data.ratings.indptr[batch.row_indices]
        equations = self.build_equations(batch.data.ratings[users], held_out_count=1)
        vectors = np.zeros((len(batch), len(self.gram_eigenvalues)), np.float32)
        with parallel.limit_blas_to_one_thread():
            for row, (start, stop) in enumerate(pairwise([*user_starts.tolist(), len(batch)])):
                row_start, row_stop = equations.weights.indptr[row : row + 2].tolist()
                if row_stop - row_start > 1:
                    vectors[start:stop] = self._solve_leave_one_out(
                        equations, row, slice(row_start, row_stop), positions[start:stop]
                    )
        return vectors

    def _solve_leave_one_out(
        self, equations: NormalEquations, row: int, entries: slice, held_out: np.ndarray
    ) -> np.ndarray:
        """Return a solution of `row` without each of `held_out`, which are positions among the row's `entries`."""
        vectors = self.title_vectors[equations.weights.indices[entries]].astype(np.float64)
        weights = equations.weights.data[entries]
        targets = equations.targets[entries]
        diagonal = equations.background_weights[row] * self.gram_eigenvalues + equations.regularization
        inverse = np.linalg.inv(np.diag(diagonal) + (vectors.T * weights) @ vectors)
        full_solution = inverse @ (targets @ vectors)

        vectors, weights, targets = vectors[held_out], weights[held_out], targets[held_out]
        directions = vectors @ inverse
        residuals = weights * (vectors @ full_solution) - targets
        leverages = weights * np.vecdot(directions, vectors)
        return full_solution + (residuals / (1 - leverages))[:, None] * directions


def diagonalize_gram(fixed_vectors: np.ndarray, *other_vectors: np.ndarray) -> np.ndarray:
    """Rotate all arguments in place, so that the Gram matrix of `fixed_vectors` is diagonal. Return the diagonal."""
    blocks = _split_into_blocks(fixed_vectors)
    factor_count = fixed_vectors.shape[1]

    def compute_block_grams(start: int, stop: int) -> list[np.ndarray]:
        return [block.T @ block for block in blocks[start:stop]]

    with parallel.limit_blas_to_one_thread():
        block_grams = chain.from_iterable(parallel.parallel_for(compute_block_grams, len(blocks), 1))
        eigenvalues, eigenvectors = np.linalg.eigh(sum(block_grams, np.zeros((factor_count, factor_count))))
        rotation = np.ascontiguousarray(eigenvectors[:, ::-1], np.float32)
        blocks += [block for vectors in other_vectors for block in _split_into_blocks(vectors)]

        def rotate_blocks(start: int, stop: int) -> None:
            for block in blocks[start:stop]:
                block[:] = block @ rotation

        parallel.parallel_for(rotate_blocks, len(blocks), 1)
    return np.maximum(eigenvalues[::-1], 0).astype(np.float32)


def _split_into_blocks(vectors: np.ndarray) -> list[np.ndarray]:
    # The block size is fixed, so that no sum depends on the thread count.
    return [vectors[start : start + _BLOCK_ROWS] for start in range(0, len(vectors), _BLOCK_ROWS)]


def run_conjugate_gradient(
    equations: NormalEquations,
    fixed_vectors: np.ndarray,
    gram_eigenvalues: np.ndarray,
    solutions: np.ndarray,
    max_steps: int,
) -> None:
    """Update each row of `solutions` in place by up to `max_steps` preconditioned conjugate-gradient steps."""
    padded_vectors = pad_to_simd_width(fixed_vectors)
    padded_eigenvalues = pad_to_simd_width(gram_eigenvalues[None])
    padded_solutions = pad_to_simd_width(solutions)
    simd_count = make_vector_count_type(padded_vectors.shape[1])

    def solve_rows(start: int, stop: int) -> None:
        _solve_rows(
            equations,
            padded_vectors,
            padded_eigenvalues,
            padded_solutions,
            simd_count,
            max_steps,
            start,
            stop,
        )

    parallel.parallel_for(solve_rows, len(solutions), 256)
    if padded_solutions is not solutions:
        solutions[:] = padded_solutions[:, : solutions.shape[1]]


def make_normal_equations(
    weights: csr_array, targets: np.ndarray, background_weights: np.ndarray, regularization: float
) -> NormalEquations:
    """Convert the arguments to the types that the kernel is compiled for."""
    return NormalEquations(
        to_csr_view(weights),
        np.asarray(targets, np.float32),
        background_weights.astype(np.float32),
        float(regularization),
    )


@jit_no_refcount(fastmath=FAST_MATH)
def _solve_rows(
    equations: NormalEquations,
    fixed_vectors: np.ndarray,
    gram_eigenvalues: np.ndarray,
    solutions: np.ndarray,
    simd_count: VectorCount,
    max_steps: int,
    start: int,
    stop: int,
) -> None:
    """Conjugate gradients for A x = b, with the residual A x - b. `simd_count` is the SIMD vectors per row."""
    indptr, columns, weights = equations.weights
    targets = equations.targets
    for row in range(start, stop):
        entries = range(np.uint64(indptr[row]), np.uint64(indptr[row + 1]))
        diagonal = (
            equations.background_weights[row] * load_vector(gram_eigenvalues, 0, simd_count)
            + equations.regularization
        )
        x = load_vector(solutions, row, simd_count)
        residual = diagonal * x
        for entry in entries:
            prefetch_row = int64(columns[np.uint64(min(int64(entry) + _PREFETCH_DISTANCE, len(columns) - 1))])
            for simd_index in range(len(simd_count)):
                prefetch(fixed_vectors, (prefetch_row * len(simd_count) + simd_index) * SIMD_WIDTH)
            y = load_vector(fixed_vectors, columns[entry], simd_count)
            residual += (weights[entry] * sum_lanes(y * x) - targets[entry]) * y
        direction = residual / diagonal
        squared_norm = sum_lanes(direction * residual)  # of the residual, under the preconditioner
        tolerance = squared_norm * np.float32(_RELATIVE_TOLERANCE**2)
        for remaining_steps in range(max_steps - 1, -1, -1):
            product = diagonal * direction  # becomes A · direction
            if remaining_steps:
                for entry in entries:
                    y = load_vector(fixed_vectors, columns[entry], simd_count)
                    product += weights[entry] * sum_lanes(y * direction) * y
            curvature = sum_lanes(direction * product)
            if not remaining_steps:  # the last step needs only the step size, not the whole product
                for entry in entries:
                    projection = sum_lanes(load_vector(fixed_vectors, columns[entry], simd_count) * direction)
                    curvature += weights[entry] * projection**2
            if not curvature > 1e-30:
                break
            x -= squared_norm / curvature * direction
            if not remaining_steps:
                break
            residual -= squared_norm / curvature * product
            previous_squared_norm = squared_norm
            squared_norm = sum_lanes(residual / diagonal * residual)
            if squared_norm <= tolerance:
                break
            direction = residual / diagonal + squared_norm / previous_squared_norm * direction
        store_vector(solutions, row, x)
