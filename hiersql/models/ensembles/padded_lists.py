"""Operations on padded lists: arrays of title indices with a row per user, in which -1 is padding."""

import numpy as np
from scipy.sparse import csr_array

from hiersql.kernels import sparse
from hiersql.kernels.jit import jit_kernel


def padded_to_csr(title_indices: np.ndarray, values: np.ndarray, title_count: int) -> csr_array:
    """Return a (row_count, title_count) matrix of `values`. Its indices are neither sorted nor deduplicated."""
    is_valid = title_indices >= 0
    indptr = np.concatenate([[0], np.cumsum(is_valid.sum(axis=1))])
    return csr_array(
        (values[is_valid], title_indices[is_valid], indptr), shape=(len(title_indices), title_count)
    )


def find_title_offsets(matrix: csr_array, title_indices: np.ndarray) -> np.ndarray:
    """Return the offset in `matrix.data` of each row's titles, and -1 for padding or a missing entry."""
    rows = np.repeat(np.arange(len(title_indices), dtype=np.int32), title_indices.shape[1])
    return sparse.find_entry_offsets(matrix, rows, title_indices.ravel()).reshape(title_indices.shape)


def append_distinct_titles(
    titles: np.ndarray, more_titles: np.ndarray, title_count: int, top_n: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return each row of `titles`, continued to `top_n` by those of `more_titles` that it lacks.

    The second result has each element's column in `np.hstack([titles, more_titles])`.
    """
    is_new = find_ranks(np.ascontiguousarray(titles), more_titles, title_count) < 0
    stacked = np.hstack([titles, np.where(is_new, more_titles, -1)])
    # The stable sort moves the padding to the end.
    columns = np.argsort(stacked < 0, axis=1, kind="stable")[:, :top_n]
    return np.take_along_axis(stacked, columns, axis=1), columns


@jit_kernel
def find_ranks(ranked_titles: np.ndarray, title_indices: np.ndarray, title_count: int) -> np.ndarray:
    """Return the zero-based rank of each of `title_indices` in the same row of `ranked_titles`, or -1."""
    ranks = np.empty(title_indices.shape, np.int32)
    # The extra last element is what the padding index -1 addresses.
    rank_by_title = np.full(title_count + 1, -1, np.int32)
    for row in range(len(title_indices)):
        for rank, title in enumerate(ranked_titles[row]):
            rank_by_title[title] = rank if title >= 0 else -1
        for column, title in enumerate(title_indices[row]):
            ranks[row, column] = rank_by_title[title]
        for title in ranked_titles[row]:
            rank_by_title[title] = -1
    return ranks
