"""The base class of the blend's feature extractors, and their shared array functions.

An age is the time before `data.now` in periods, and so is a half-life unless stated otherwise. `period_microseconds`
is None for data without timestamps. An entry is a stored element of `data.ratings`.
"""

from abc import abstractmethod
from typing import ClassVar

import numpy as np
from scipy.sparse import csr_array

from hiersql.data.dataset import Data
from hiersql.kernels import sparse
from hiersql.kernels.jit import jit_kernel
from hiersql.kernels.top_n import compute_dot_product
from hiersql.models.base import Fitted
from hiersql.ranking.scores import Scores, to_sparse_scores

# By name, an array that broadcasts to (user_count, candidate_count). A stored reranker depends on their order.
type Features = dict[str, np.ndarray]


class FeatureExtractor(Fitted):
    """A candidate source, through `scores`, that also computes features for the candidates of all sources.

    Where possible a feature is a share, a ratio, a decayed count or an age, so that its distribution is the same
    on a split as on the full data.
    """

    # Of its feature group. Stored blends refer to it.
    name: ClassVar[str]

    def scores(self, data: Data) -> Scores:
        """By default it retrieves no candidates."""
        return to_sparse_scores(csr_array(data.ratings.shape, dtype=np.float32))

    @abstractmethod
    def compute_features(self, data: Data, title_indices: np.ndarray) -> Features:
        """Return the features of `title_indices`, of shape (user_count, candidate_count) and padded with -1."""


def compute_event_ages(data: Data, period_microseconds: int) -> np.ndarray:
    return (data.now - data.events.times) / period_microseconds


def compute_entry_ages(data: Data, period_microseconds: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the ages of each entry's first event and of its last event."""
    first_times, last_times = data.entry_times
    return (data.now - first_times) / period_microseconds, (data.now - last_times) / period_microseconds


def compute_decay_weights(ages: np.ndarray, half_life: float) -> np.ndarray:
    """Return 2 ** (-ages / half_life), with a floor of 2 ** -40 so that an old event does not underflow to 0."""
    exponents = ages / -half_life
    return np.exp2(np.maximum(exponents, -40, out=exponents), out=exponents)


def compute_decayed_counts(data: Data, period_microseconds: int | None, half_life: float) -> csr_array:
    """Return each entry's time-decayed event count, or the ratings if there are no timestamps."""
    if period_microseconds is None:
        return data.ratings
    event_weights = compute_decay_weights(compute_event_ages(data, period_microseconds), half_life)
    counts = np.bincount(data.event_entries, event_weights, data.ratings.nnz)
    return sparse.with_values(data.ratings, counts.astype(np.float32))


def compute_group_max_min(
    group_indices: np.ndarray, values: np.ndarray, group_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return each group's maximum and minimum of `values`, and NaN for an empty group."""
    maxima, minima = np.full(group_count, np.nan), np.full(group_count, np.nan)
    np.fmax.at(maxima, group_indices, values)
    np.fmin.at(minima, group_indices, values)
    return maxima, minima


def sum_rows(matrix: csr_array) -> np.ndarray:
    return np.bincount(sparse.expand_indptr(matrix.indptr), matrix.data, matrix.shape[0])


def divide_or_zero(numerator: np.ndarray, denominator: np.ndarray | float) -> np.ndarray:
    """Return the quotient, and 0 where `denominator` is not positive."""
    return numerator / np.where(np.greater(denominator, 0), denominator, np.inf).astype(np.float32)


def scale_rows_by_max(values: np.ndarray) -> np.ndarray:
    """Divide each row by its largest magnitude, so that one tree threshold suits light and heavy users."""
    return divide_or_zero(values, np.fmax.reduce(np.abs(values), axis=1, keepdims=True, initial=0))


def gather_columns(columns: dict[str, np.ndarray], indices: np.ndarray) -> Features:
    """Return each column's values at `indices`, and NaN for the index -1."""
    return {name: np.append(column, np.nan).astype(np.float32)[indices] for name, column in columns.items()}


def normalize_rows(vectors: np.ndarray) -> np.ndarray:
    """Scale each non-zero row to unit L2 norm."""
    return divide_or_zero(vectors, np.linalg.norm(vectors, axis=1, keepdims=True))


@jit_kernel
def compute_candidate_scores(
    user_vectors: np.ndarray, title_vectors: np.ndarray, title_indices: np.ndarray
) -> np.ndarray:
    """Return the dot product of each user's vector with that of each of their candidates, and 0 for padding."""
    scores = np.zeros(title_indices.shape, np.float32)
    for row in range(len(title_indices)):
        for column, title in enumerate(title_indices[row]):
            if title >= 0:
                scores[row, column] = compute_dot_product(user_vectors[row], title_vectors[title])
    return scores
