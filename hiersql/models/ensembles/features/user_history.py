"""Features of a user's history: their activity, and the recency and frequency of each of their titles.

A basket is all events of a user with one timestamp. Feature names call it a visit.
"""

from dataclasses import dataclass

import numpy as np

from hiersql.data.dataset import Data
from hiersql.kernels import sparse
from hiersql.models.ensembles.features.base import (
    FeatureExtractor,
    Features,
    compute_decay_weights,
    compute_decayed_counts,
    compute_entry_ages,
    compute_event_ages,
    compute_group_max_min,
    divide_or_zero,
    gather_columns,
    sum_rows,
)
from hiersql.models.ensembles.padded_lists import find_title_offsets
from hiersql.models.sequential.sequences import find_basket_starts
from hiersql.ranking.scores import SparseProductScores, to_sparse_scores


@dataclass(frozen=True)
class UserHistoryFeatures(FeatureExtractor):
    """Its candidates are the titles of the user's history."""

    name = "history"

    period_microseconds: int | None

    def scores(self, data: Data) -> SparseProductScores:
        return to_sparse_scores(compute_decayed_counts(data, self.period_microseconds, 2))

    def compute_features(self, data: Data, title_indices: np.ndarray) -> Features:
        entry_features = {"own_rating": data.ratings.data}
        if self.period_microseconds is not None:
            entry_features |= _compute_repeat_features(data, self.period_microseconds)
        user_features = compute_activity_features(data, self.period_microseconds)
        features = {name: column[:, None] for name, column in user_features.items()}
        return features | gather_columns(entry_features, find_title_offsets(data.ratings, title_indices))


def compute_activity_features(data: Data, period_microseconds: int | None) -> dict[str, np.ndarray]:
    """Return features of shape (user_count,)."""
    title_counts = data.history_lengths
    features = {
        "user_titles": title_counts,
        "user_mean_rating": divide_or_zero(sum_rows(data.ratings), title_counts),
    }
    if period_microseconds is None:
        return features
    event_rows, is_basket_start = find_basket_starts(data)
    basket_rows = event_rows[is_basket_start]
    basket_ages = compute_event_ages(data, period_microseconds)[is_basket_start]
    event_counts = np.diff(data.events.starts)
    _, last_basket_ages = compute_group_max_min(basket_rows, basket_ages, len(data))
    return features | {
        "user_visits_0.5": np.bincount(basket_rows, compute_decay_weights(basket_ages, 0.5), len(data)),
        "user_visits_4": np.bincount(basket_rows, compute_decay_weights(basket_ages, 4), len(data)),
        "user_visit_size": divide_or_zero(event_counts, np.bincount(basket_rows, minlength=len(data))),
        "user_repeat_share": divide_or_zero(event_counts - title_counts, event_counts),
        "user_silence": last_basket_ages,
    }


def _compute_repeat_features(data: Data, period_microseconds: int) -> dict[str, np.ndarray]:
    """Return features of shape (data.ratings.nnz,)."""
    entry_count = data.ratings.nnz
    entry_rows = sparse.expand_indptr(data.ratings.indptr)
    event_entries = data.event_entries
    event_ages = compute_event_ages(data, period_microseconds)
    event_rows, is_basket_start = find_basket_starts(data)
    basket_numbers = np.cumsum(is_basket_start)
    # Per event, the number of the user's later baskets.
    basket_lags = (basket_numbers[data.events.starts[event_rows + 1] - 1] - basket_numbers).astype(np.float64)
    is_first_in_basket = is_basket_start | (np.diff(event_entries, prepend=-1) != 0)

    def count_baskets(event_weights: np.ndarray) -> np.ndarray:
        """Return the weighted count of the user's baskets that contain the entry's title."""
        return np.bincount(event_entries, event_weights * is_first_in_basket, entry_count)

    def compute_basket_share(event_weights: np.ndarray) -> np.ndarray:
        user_totals = np.bincount(event_rows, event_weights * is_basket_start, len(data))
        return count_baskets(event_weights) / (user_totals[entry_rows] + 0.5)

    basket_counts = count_baskets(np.ones(len(event_rows)))
    first_ages, last_ages = compute_entry_ages(data, period_microseconds)
    first_lags, last_lags = compute_group_max_min(event_entries, basket_lags, entry_count)
    is_before_last = event_ages > last_ages[event_entries]
    _, second_last_ages = compute_group_max_min(
        event_entries[is_before_last], event_ages[is_before_last], entry_count
    )
    mean_intervals = np.where(
        basket_counts > 1, divide_or_zero(first_ages - last_ages, basket_counts - 1), np.nan
    )
    # Bit b is set if the entry has an event in the b-th most recent half period.
    half_period_bits = np.zeros(entry_count, np.uint32)
    event_bits = np.uint32(1) << np.minimum(event_ages * 2, 31).astype(np.uint32)
    np.bitwise_or.at(half_period_bits, event_entries, event_bits)
    # Count one event per quarter period: a burst predicts a repeat less than as many events spread over time.
    event_quarter_keys = event_entries * np.int64(256) + np.minimum(event_ages * 4, 255).astype(int)
    quarter_keys, quarter_first_events = np.unique(event_quarter_keys, return_index=True)
    quarter_weights = compute_decay_weights(event_ages[quarter_first_events], 4)

    features = {
        "own_quarters": np.bincount(quarter_keys // 256, quarter_weights, entry_count),
        "own_count": basket_counts,
    }
    for half_life in (0.3, 1, 4):
        features[f"own_count_{half_life}"] = count_baskets(compute_decay_weights(event_ages, half_life))
    for half_life in (1, 4):
        features[f"own_share_{half_life}"] = compute_basket_share(
            compute_decay_weights(event_ages, half_life)
        )
    for half_life_baskets in (4, 20):
        event_weights = compute_decay_weights(basket_lags, half_life_baskets)
        features[f"own_share_{half_life_baskets}_visits"] = compute_basket_share(event_weights)
    features |= {
        "own_share_since_first": basket_counts / (first_lags + 3),
        "own_first": first_ages,
        "own_last": last_ages,
        "own_last_but_one": second_last_ages,
        "own_visits_since": last_lags,
        "own_interval": mean_intervals,
        "own_overdue": divide_or_zero(last_ages, mean_intervals),
        "own_missed_visits": last_lags * basket_counts / (first_lags - last_lags + 3),
    }
    for bit_count in (6, 14):
        features[f"own_halves_of_{bit_count}"] = np.bitwise_count(half_period_bits & (2**bit_count - 1))
    return features
