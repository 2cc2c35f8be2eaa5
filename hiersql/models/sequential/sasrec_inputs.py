"""Conversion of a dataset to the arrays that the package `transformer` reads."""

from collections.abc import Iterable

import numpy as np
from scipy.sparse import csr_array

from hiersql.data.dataset import Data
from hiersql.kernels.sparse import expand_indptr, filter_entries
from hiersql.models.sequential.sequences import build_baskets
from hiersql.models.sequential.transformer.histories import Histories, Segments

MAX_SEGMENTS_PER_LEVEL = 8


def build_histories(data: Data, has_vector: np.ndarray | None = None) -> Histories:
    """Return a row per row of `data`, with a step per basket. `has_vector` is a mask of the titles to include."""
    if has_vector is not None and not (is_included := has_vector[data.ratings.indices]).all():
        data = data.filter_entries(is_included)
    baskets = build_baskets(data)
    row_starts = np.searchsorted(baskets.users, np.arange(len(data) + 1))
    step_starts = baskets.titles.indptr.astype(np.int64)
    return Histories(row_starts[:-1], row_starts[1:], step_starts, baskets.titles.indices)


def build_segments(levels: Iterable[csr_array], title_count: int) -> Segments:
    """Return each title's segments at all `levels`. A title's weights at one level have an L2 norm of 1."""
    indices, weights = [np.zeros((title_count, 0), np.int64)], [np.zeros((title_count, 0), np.float32)]
    segment_count = 0
    for level in map(_limit_segments, levels):
        counts = np.diff(level.indptr)
        is_used = np.arange(counts.max(initial=0)) < counts[:, None]
        indices.append(np.zeros(is_used.shape, np.int64))
        indices[-1][is_used] = segment_count + level.indices
        weights.append((is_used / np.sqrt(np.maximum(counts, 1))[:, None]).astype(np.float32))
        segment_count += level.shape[1]
    all_weights = np.hstack(weights)
    # Move the padding to the end of each row, and drop the columns that hold only padding.
    order = np.argsort(all_weights == 0, axis=1, kind="stable")
    order = order[:, : np.count_nonzero(all_weights, axis=1).max(initial=0)]
    return Segments(*(np.take_along_axis(array, order, 1) for array in (np.hstack(indices), all_weights)))


def _limit_segments(level: csr_array) -> csr_array:
    """Return `level` with each title's `MAX_SEGMENTS_PER_LEVEL` largest segments, which have the most data."""
    rows = expand_indptr(level.indptr)
    sizes = np.bincount(level.indices, minlength=level.shape[1])
    ranks = np.empty(level.nnz, np.int64)
    ranks[np.lexsort((level.indices, -sizes[level.indices], rows))] = (
        np.arange(level.nnz) - level.indptr[rows]
    )
    return filter_entries(level, ranks < MAX_SEGMENTS_PER_LEVEL)
