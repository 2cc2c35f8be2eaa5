"""User-independent title features: popularity, trend and repeat rate."""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array

from hiersql.data.dataset import Data
from hiersql.models.ensembles.features.base import (
    FeatureExtractor,
    Features,
    compute_decay_weights,
    compute_decayed_counts,
    compute_entry_ages,
    compute_event_ages,
    compute_group_max_min,
    divide_or_zero,
)
from hiersql.ranking.scores import GroupScores


@dataclass(frozen=True)
class PopularityFeatures(FeatureExtractor):
    """Its candidates are the titles with the most recent first-time users."""

    name = "popularity"

    title_features: dict[str, np.ndarray]
    candidate_scores: np.ndarray

    @staticmethod
    def fit(data: Data, period_microseconds: int | None) -> PopularityFeatures:
        features = {
            "users": _divide_by_mean(data.user_counts),
            "mean_rating": divide_or_zero(data.popularity, data.user_counts),
        }
        if period_microseconds is not None:
            features |= _compute_temporal_features(data, period_microseconds)
        features = {name: column.astype(np.float32) for name, column in features.items()}
        return PopularityFeatures(features, candidate_scores=features.get("newcomers_0.4", features["users"]))

    def scores(self, data: Data) -> GroupScores:
        return GroupScores(csr_array(self.candidate_scores[None, :]), np.zeros(len(data), np.int32))

    def compute_features(self, data: Data, title_indices: np.ndarray) -> Features:
        return {f"title_{name}": column[title_indices] for name, column in self.title_features.items()}


def _divide_by_mean(counts: np.ndarray) -> np.ndarray:
    return divide_or_zero(counts * len(counts), counts.sum())


def _compute_trend(recent_counts: np.ndarray, baseline_counts: np.ndarray) -> np.ndarray:
    """Return each title's recent share over its baseline share, shrunk towards 1 for small counts."""
    expected_counts = baseline_counts * divide_or_zero(recent_counts.sum(), baseline_counts.sum())
    return (recent_counts + 1) / (expected_counts + 1)


def _compute_temporal_features(data: Data, period_microseconds: int) -> dict[str, np.ndarray]:
    title_count = len(data.title_keys)
    event_ages = compute_event_ages(data, period_microseconds)
    first_ages, last_ages = compute_entry_ages(data, period_microseconds)
    entry_event_counts = np.bincount(data.event_entries, minlength=data.ratings.nnz)

    def sum_by_title(entry_values: np.ndarray) -> np.ndarray:
        return np.bincount(data.ratings.indices, entry_values, title_count)

    # Decayed counts of events and of first-time users, by half-life.
    events = {
        half_life: sum_by_title(compute_decayed_counts(data, period_microseconds, half_life).data)
        for half_life in (0.1, 0.4, 1, 4)
    }
    new_users = {
        half_life: sum_by_title(compute_decay_weights(first_ages, half_life)) for half_life in (0.1, 0.4, 2)
    }
    max_ages, min_ages = compute_group_max_min(data.events.titles, event_ages, title_count)
    # Retention compares a title's users before the last period with those of them who returned in it.
    earlier_event_weights = compute_decay_weights(event_ages, 2) * (event_ages >= 1)
    earlier_entry_weights = np.bincount(data.event_entries, earlier_event_weights, data.ratings.nnz)
    earlier_users = sum_by_title(np.minimum(earlier_entry_weights, 1))
    returning_users = sum_by_title((first_ages >= 1) & (last_ages < 1))
    repeat_counts = sum_by_title(entry_event_counts - 1)
    return {
        **{f"events_{half_life}": _divide_by_mean(events[half_life]) for half_life in (0.1, 0.4, 4)},
        **{f"newcomers_{half_life}": _divide_by_mean(counts) for half_life, counts in new_users.items()},
        "trend_short": _compute_trend(events[0.1], events[1]),
        "trend": _compute_trend(events[0.4], events[4]),
        "trend_long": _compute_trend(events[1], events[4]),
        "newcomer_trend": _compute_trend(new_users[0.4], new_users[2]),
        "newcomer_share": (new_users[0.4] + 0.5) / (events[0.4] + 1),
        "age": np.minimum(max_ages, 4),
        "silence": min_ages,
        "missed_events": min_ages * events[4],
        "repeat_rate": sum_by_title(entry_event_counts > 1) / (data.user_counts + 2),
        "repeats": repeat_counts / (data.user_counts + 2),
        "retention": _compute_trend(returning_users, earlier_users),
        "interval": divide_or_zero(sum_by_title(first_ages - last_ages), repeat_counts),
    }
