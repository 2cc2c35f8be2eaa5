"""Groups of correlated entries, with which a random hold-out approximates a time split on data without timestamps.

A user tends to interact with similar titles at the same time, and similar users with the same title. An independent
hold-out separates such pairs, so the training half leaks the other. A time split seldom separates them.
"""

from collections.abc import Iterator

import numpy as np
from scipy.sparse import coo_array, csr_array

from hiersql.kernels import sparse
from hiersql.kernels.jit import jit_kernel
from hiersql.models.neighborhood.similarity import CosineNorms, Neighbors, compute_top_k_product

_NEIGHBOR_COUNT = 10
# Co-occurrence in a longer row says little about similarity, and would dominate the cost.
_MAX_ROW_LENGTH = 500
# P(edge) = cosine * strength. A dataset's true strength is unknown, so each user's is uniform up to this.
_MAX_EDGE_STRENGTH = 1.5
# In dense data the edges form a giant component. A larger group is split into single entries.
_MAX_GROUP_SIZE = 100


def sample_holdout_groups(ratings: csr_array, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Yield independent samples of a group id per entry of `ratings`: the components of a random graph."""
    from scipy.sparse.csgraph import connected_components

    entry_count = ratings.nnz
    ones = np.ones(entry_count, np.float32)
    # The values of both matrices are offsets into `ratings.data`.
    entries_by_user = sparse.with_values(ratings, np.arange(entry_count, dtype=np.int32))
    entries_by_title = entries_by_user.T.tocsr()
    possible_edges = []
    for matrix, transposed in ((entries_by_user, entries_by_title), (entries_by_title, entries_by_user)):
        nearest_entries, cosines = _find_nearest_entries(
            sparse.with_values(matrix, ones), sparse.with_values(transposed, ones)
        )
        possible_edges.append((matrix.data, nearest_entries, cosines))
    while True:
        user_strengths = _MAX_EDGE_STRENGTH * rng.random(ratings.shape[0], np.float32)
        entry_strengths = np.repeat(user_strengths, np.diff(ratings.indptr))
        edges = []
        for entries, nearest_entries, cosines in possible_edges:
            has_edge = rng.random(entry_count, np.float32) < entry_strengths[entries] * cosines
            edges.append([entries[has_edge], entries[nearest_entries[has_edge]]])
        sources, targets = np.concatenate(edges, axis=1)
        graph = coo_array((np.ones(len(sources), bool), (sources, targets)), shape=(entry_count, entry_count))
        _, groups = connected_components(graph, directed=False)
        is_oversized = np.bincount(groups)[groups] > _MAX_GROUP_SIZE
        yield np.where(is_oversized, entry_count + entries_by_user.data, groups)


def _find_nearest_entries(matrix: csr_array, transposed: csr_array) -> tuple[np.ndarray, np.ndarray]:
    """Return, per entry, the offset of the entry in its row with the most similar column, and the cosine.

    The cosine is 0 if the row contains none of the column's `_NEIGHBOR_COUNT` nearest neighbours.
    """
    row_lengths = np.diff(matrix.indptr)
    column_norms = np.sqrt(np.diff(transposed.indptr))
    short_rows = sparse.filter_entries(matrix, np.repeat(row_lengths <= _MAX_ROW_LENGTH, row_lengths))
    neighbors = compute_top_k_product(
        transposed,
        short_rows,
        _NEIGHBOR_COUNT,
        np.arange(len(column_norms)),
        CosineNorms(column_norms, column_norms, 0.0),
    )
    return _find_first_neighbors_in_row(sparse.to_csr_view(matrix), neighbors)


@jit_kernel
def _find_first_neighbors_in_row(
    matrix: sparse.CSRView, neighbors: Neighbors
) -> tuple[np.ndarray, np.ndarray]:
    nearest_entries = np.zeros(len(matrix.indices), np.int32)
    cosines = np.zeros(len(matrix.indices), np.float32)
    last_entry_by_column = np.full(len(neighbors.indices), -1, np.int64)
    for row in range(len(matrix.indptr) - 1):
        start, stop = matrix.indptr[row], matrix.indptr[row + 1]
        for entry in range(start, stop):
            last_entry_by_column[matrix.indices[entry]] = entry
        for entry in range(start, stop):
            column = matrix.indices[entry]
            for rank, neighbor in enumerate(neighbors.indices[column]):
                if last_entry_by_column[neighbor] >= start:
                    nearest_entries[entry] = last_entry_by_column[neighbor]
                    cosines[entry] = neighbors.weights[column, rank]
                    break
    return nearest_entries, cosines
