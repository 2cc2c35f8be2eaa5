"""Histories in time order. A user's interactions with the same timestamp form a basket, which is unordered."""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from hiersql.data.dataset import Data, LeaveOneOutBatch
from hiersql.kernels.jit import jit_kernel
from hiersql.kernels.sparse import expand_indptr
from hiersql.utils import parallel


class Baskets(NamedTuple):
    """All baskets, sorted by user and time."""

    titles: csr_array  # binary, of shape (basket_count, title_count)
    users: np.ndarray  # each basket's row in the dataset


def build_baskets(data: Data) -> Baskets:
    """Group the events into baskets. Consecutive baskets that hold only the same single title count once."""
    event_titles = data.events.titles
    event_users, is_basket_start = find_basket_starts(data)
    is_distinct = is_basket_start | mark_run_starts(event_titles)
    titles = event_titles[is_distinct]
    users = event_users[is_basket_start]
    indptr = np.append(np.flatnonzero(is_basket_start[is_distinct]), len(titles))
    matrix = csr_array(
        (np.ones(len(titles), np.float32), titles, indptr), shape=(len(users), len(data.title_keys))
    )
    sole_titles = np.where(np.diff(indptr) == 1, titles[indptr[:-1]], -1)
    rows = np.flatnonzero(mark_run_starts(users) | mark_run_starts(sole_titles) | (sole_titles < 0))
    return Baskets(matrix[rows], users[rows])


def find_basket_starts(data: Data) -> tuple[np.ndarray, np.ndarray]:
    """Return each event's row in `data`, and a mask of the events that start a basket."""
    rows = expand_indptr(data.events.starts)
    return rows, mark_run_starts(rows) | mark_run_starts(data.events.times)


def mark_run_starts(values: np.ndarray) -> np.ndarray:
    """Return a mask of the first value and of each value that differs from its predecessor."""
    is_start = np.ones(len(values), bool)
    is_start[1:] = values[1:] != values[:-1]
    return is_start


def sum_recent_vectors(
    histories: Data | LeaveOneOutBatch, title_vectors: np.ndarray, recent_count: int
) -> np.ndarray:
    """Return, for each history, the sum of its last `recent_count` distinct titles' non-zero vectors.

    A basket is never split, so the sum may include more titles.
    """
    if isinstance(histories, LeaveOneOutBatch):
        events = histories.data.events
        rows = histories.row_indices
        held_out_titles = histories.held_out_titles.astype(np.int64)
    else:
        events = histories.events
        rows = np.arange(len(histories))
        held_out_titles = np.full(len(histories), -1)
    indptr = events.starts.astype(np.int64)
    has_vector = title_vectors.any(axis=1)
    sums = np.zeros((len(rows), title_vectors.shape[1]), np.float32)

    def sum_histories(start: int, stop: int) -> None:
        _accumulate_recent_vectors(
            indptr,
            events.titles,
            events.times,
            rows[start:stop],
            held_out_titles[start:stop],
            title_vectors,
            has_vector,
            recent_count,
            sums[start:stop],
        )

    parallel.parallel_for(sum_histories, len(rows), 1024)
    return sums


@jit_kernel
def _accumulate_recent_vectors(
    indptr: np.ndarray,
    titles: np.ndarray,
    times: np.ndarray,
    rows: np.ndarray,
    held_out_titles: np.ndarray,
    title_vectors: np.ndarray,
    has_vector: np.ndarray,
    recent_count: int,
    sums: np.ndarray,
) -> None:
    last_history_by_title = np.full(len(title_vectors), -1, np.int64)
    for history, row in enumerate(rows):
        added_count = 0
        for event in range(indptr[row + 1] - 1, indptr[row] - 1, -1):
            if added_count >= recent_count and times[event] != times[event + 1]:
                break
            title = titles[event]
            if (
                has_vector[title]
                and title != held_out_titles[history]
                and last_history_by_title[title] != history
            ):
                last_history_by_title[title] = history
                added_count += 1
                for factor in range(title_vectors.shape[1]):
                    sums[history, factor] += title_vectors[title, factor]
