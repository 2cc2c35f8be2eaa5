"""Features and candidates from the hierarchies: a user's affinity for a title's segments, and segment popularity.

`title_segments` is the (title_count, segment_count) membership matrix of one hierarchy level.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy.sparse import csr_array, diags_array, hstack, vstack

from hiersql.data.dataset import Data
from hiersql.kernels import sparse
from hiersql.kernels.jit import jit_kernel
from hiersql.kernels.sparse import CSRView, to_csr_view
from hiersql.models.ensembles.features.base import (
    FeatureExtractor,
    Features,
    compute_decay_weights,
    compute_decayed_counts,
    compute_entry_ages,
    divide_or_zero,
    scale_rows_by_max,
    sum_rows,
)
from hiersql.models.ensembles.padded_lists import find_title_offsets
from hiersql.ranking.scores import SparseProductScores
from hiersql.utils import parallel

_MAX_TITLES_PER_SEGMENT = 50
_LONG_HALF_LIFE = 4
_SHORT_HALF_LIFE = 0.4
_MIN_LEVEL_COVERAGE = 0.05


def select_informative_levels(data: Data) -> dict[str, csr_array]:
    """Return `data.groups` without the levels that cover few titles and ratings, or whose one segment has all titles.

    Each level adds 16 features, and a deep category tree has many such levels.
    """
    levels = {}
    for level, title_segments in data.groups.items():
        is_covered = np.diff(title_segments.indptr) > 0
        coverage = max(is_covered.mean(), data.user_counts[is_covered].sum() / max(data.ratings.nnz, 1))
        if coverage >= _MIN_LEVEL_COVERAGE and not (title_segments.shape[1] == 1 and is_covered.all()):
            levels[level] = title_segments
    return levels


@dataclass(frozen=True)
class HierarchyFeatures(FeatureExtractor):
    """Its candidates are the most popular titles of the user's segments. Features average over a title's segments."""

    name = "hierarchy"

    title_segment_matrices: dict[str, csr_array]  # by level
    title_features: dict[str, dict[str, np.ndarray]]  # by level and feature name, of shape (title_count,)
    segment_title_weights: csr_array  # a row per segment of each level in turn, and a column per title
    period_microseconds: int | None

    @staticmethod
    def fit(data: Data, levels: dict[str, csr_array], period_microseconds: int | None) -> HierarchyFeatures:
        def count_by_title(half_life: float) -> np.ndarray:
            counts = compute_decayed_counts(data, period_microseconds, half_life)
            return np.bincount(data.ratings.indices, counts.data, len(data.title_keys))

        long_counts = count_by_title(_LONG_HALF_LIFE)
        short_counts = count_by_title(_SHORT_HALF_LIFE)
        return HierarchyFeatures(
            title_segment_matrices=levels,
            title_features={
                level: _compute_title_features(title_segments, long_counts, short_counts, data.user_counts)
                for level, title_segments in levels.items()
            },
            segment_title_weights=_compute_segment_title_weights(levels, short_counts),
            period_microseconds=period_microseconds,
        )

    def scores(self, data: Data) -> SparseProductScores:
        affinities = _compute_segment_affinities(data, self.title_segment_matrices, self.period_microseconds)
        return SparseProductScores(affinities, self.segment_title_weights)

    def compute_features(self, data: Data, title_indices: np.ndarray) -> Features:
        long_counts = compute_decayed_counts(data, self.period_microseconds, _LONG_HALF_LIFE)
        short_counts = compute_decayed_counts(data, self.period_microseconds, _SHORT_HALF_LIFE)
        if self.period_microseconds is None:
            recency_weights = data.ratings.data
        else:
            _, last_ages = compute_entry_ages(data, self.period_microseconds)
            recency_weights = compute_decay_weights(last_ages, 1)
        entry_values = np.stack(
            [np.ones(long_counts.nnz), long_counts.data, short_counts.data, recency_weights], axis=1
        ).astype(np.float32)
        # A candidate outside the history has the offset -1, which selects the appended zeros.
        offsets = find_title_offsets(data.ratings, title_indices)
        candidate_values = np.append(entry_values, np.zeros((1, 4), np.float32), axis=0)[offsets]
        features: Features = {}
        for level, title_segments in self.title_segment_matrices.items():
            title_counts, long_sums, short_sums, max_recency = _aggregate_by_segment(
                data.ratings, entry_values, title_segments, title_indices
            )
            title_features = {
                name: column[title_indices] for name, column in self.title_features[level].items()
            }
            affinity = divide_or_zero(long_sums, sum_rows(long_counts)[:, None])
            level_features = title_features | {
                "affinity": affinity,
                "lift": divide_or_zero(affinity, title_features["popularity"]),
                "titles": title_counts,
                "covered": divide_or_zero(title_counts, title_features["size"]),
                "expected": scale_rows_by_max(long_sums * title_features["share"]),
                "loyalty": divide_or_zero(candidate_values[..., 1], long_sums),
                "latest": max_recency,
            }
            if self.period_microseconds is not None:
                level_features["lately"] = short_sums
                level_features["loyalty_lately"] = divide_or_zero(candidate_values[..., 2], short_sums)
            features |= {f"{level}_{name}": values for name, values in level_features.items()}
        return features


@dataclass(frozen=True)
class ColdStartCandidates(FeatureExtractor):
    """Its candidates are the titles of the user's segments that have no interaction before the last period."""

    name = "cold_start"

    title_segment_matrices: dict[str, csr_array]
    segment_title_weights: csr_array
    period_microseconds: int | None

    @staticmethod
    def fit(data: Data, period_microseconds: int | None) -> ColdStartCandidates:
        warm_titles = data.ratings.indices
        if period_microseconds is not None:
            first_ages, _ = compute_entry_ages(data, period_microseconds)
            warm_titles = warm_titles[first_ages >= 1]
        is_cold = np.bincount(warm_titles, minlength=len(data.title_keys)) == 0
        weights = _compute_segment_title_weights(data.groups, is_cold * (data.popularity + 1))
        return ColdStartCandidates(dict(data.groups), weights, period_microseconds)

    def scores(self, data: Data) -> SparseProductScores:
        affinities = _compute_segment_affinities(data, self.title_segment_matrices, self.period_microseconds)
        return SparseProductScores(affinities, self.segment_title_weights)

    def compute_features(self, data: Data, title_indices: np.ndarray) -> Features:
        return {}


def _compute_title_features(
    title_segments: csr_array, long_counts: np.ndarray, short_counts: np.ndarray, user_counts: np.ndarray
) -> dict[str, np.ndarray]:
    """Return the user-independent features of one level. The counts have shape (title_count,)."""
    segment_sizes = title_segments.T @ np.ones(len(user_counts))
    long_sums = title_segments.T @ long_counts
    short_sums = title_segments.T @ short_counts
    segment_features = {
        "size": segment_sizes,
        "popularity": divide_or_zero(long_sums, long_counts.sum()),
        "trend": (short_sums + 1) / (long_sums * divide_or_zero(short_counts.sum(), long_counts.sum()) + 1),
        "repeats": divide_or_zero(long_sums, title_segments.T @ user_counts),
        "unrated_share": divide_or_zero(title_segments.T @ (user_counts == 0).astype(float), segment_sizes),
    }
    features = {
        name: _average_over_segments(title_segments, values) for name, values in segment_features.items()
    }
    inverse_sums = divide_or_zero(np.ones(len(segment_sizes)), short_sums + 0.1 * segment_sizes)
    features["share"] = (short_counts + 0.1) * _average_over_segments(title_segments, inverse_sums)
    return {name: values.astype(np.float32) for name, values in features.items()}


def _average_over_segments(title_segments: csr_array, segment_values: np.ndarray) -> np.ndarray:
    """Return each title's mean of `segment_values`, and NaN for a title without a segment."""
    segment_counts = np.diff(title_segments.indptr)
    return (title_segments @ segment_values) / np.where(segment_counts > 0, segment_counts, np.nan)


def _compute_segment_affinities(
    data: Data, title_segment_matrices: dict[str, csr_array], period_microseconds: int | None
) -> csr_array:
    """Return the square root of each user's decayed event count in each segment of each level."""
    counts = compute_decayed_counts(data, period_microseconds, 1)
    return hstack([(counts @ matrix).sqrt() for matrix in title_segment_matrices.values()], format="csr")


def _compute_segment_title_weights(
    title_segment_matrices: dict[str, csr_array], title_weights: np.ndarray
) -> csr_array:
    """Return each segment's top `_MAX_TITLES_PER_SEGMENT` titles, with their shares of its total weight."""
    diagonal = diags_array(title_weights, dtype=float)
    weights = vstack([matrix.T @ diagonal for matrix in title_segment_matrices.values()], format="csr")
    rows = sparse.expand_indptr(weights.indptr)
    shares = divide_or_zero(weights.data, sum_rows(weights)[rows]).astype(np.float32)
    order = np.lexsort((weights.indices, -shares, rows))
    sorted_shares = csr_array((shares[order], weights.indices[order], weights.indptr), shape=weights.shape)
    ranks = np.arange(weights.nnz) - weights.indptr[rows]
    return sparse.filter_entries(sorted_shares, ranks < _MAX_TITLES_PER_SEGMENT)


def _aggregate_by_segment(
    histories: csr_array, entry_values: np.ndarray, title_segments: csr_array, title_indices: np.ndarray
) -> np.ndarray:
    """Aggregate each user's `entry_values` by segment, and average the result over each candidate's segments.

    `entry_values` has shape (histories.nnz, value_count). Its last column is aggregated by maximum, and the others
    by sum. The result has shape (value_count, user_count, candidate_count).
    """
    result = np.zeros((entry_values.shape[1], *title_indices.shape), np.float32)
    aggregate_range = partial(
        _aggregate_rows_by_segment,
        to_csr_view(histories),
        entry_values,
        to_csr_view(title_segments),
        title_segments.shape[1],
        title_indices,
        result,
    )
    parallel.parallel_for(aggregate_range, len(title_indices))
    return result


@jit_kernel
def _aggregate_rows_by_segment(
    histories: CSRView,
    entry_values: np.ndarray,
    title_segments: CSRView,
    segment_count: int,
    title_indices: np.ndarray,
    out: np.ndarray,
    start: int,
    stop: int,
) -> None:
    last_index = entry_values.shape[1] - 1
    totals = np.zeros((segment_count, last_index + 1))
    for row in range(start, stop):
        for entry in range(histories.indptr[row], histories.indptr[row + 1]):
            title = histories.indices[entry]
            for segment in title_segments.indices[
                title_segments.indptr[title] : title_segments.indptr[title + 1]
            ]:
                for value_index in range(last_index):
                    totals[segment, value_index] += entry_values[entry, value_index]
                totals[segment, last_index] = max(
                    totals[segment, last_index], entry_values[entry, last_index]
                )
        for column, title in enumerate(title_indices[row]):
            if title >= 0:
                segments = title_segments.indices[
                    title_segments.indptr[title] : title_segments.indptr[title + 1]
                ]
                for segment in segments:
                    for value_index in range(last_index + 1):
                        out[value_index, row, column] += totals[segment, value_index] / len(segments)
        for title in histories.indices[histories.indptr[row] : histories.indptr[row + 1]]:
            for segment in title_segments.indices[
                title_segments.indptr[title] : title_segments.indptr[title + 1]
            ]:
                totals[segment] = 0
