"""The features of `markov` on one set of histories, and the layout of their weights."""

from dataclasses import dataclass

import numpy as np

from hiersql.kernels import sparse
from hiersql.models.markov.counts import count_transitions
from hiersql.models.markov.graph import (
    ACTIVATION_COUNT,
    WALK,
    Edges,
    add_edge_features,
    compute_segment_activations,
    compute_title_activations,
)
from hiersql.models.markov.histories import Histories
from hiersql.models.markov.segments import SEGMENT_FEATURES, Segments, build_segment_edges
from hiersql.models.markov.transitions import TITLE_FEATURES, build_title_edges

# The logarithm of a title's number of users: all; decayed by the age in their histories, fast and slowly; weighted
# by the inverse length of their histories; and among the most recent 3% and 20% of all entries.
PRIOR_FEATURES = ("users", "users_fast", "users_slow", "users_normalized", "users_latest", "users_recent")
# Of a title of the history itself: 1, log(event count) and log(1 + age).
REPEAT_FEATURES = ("repeat", "repeat_count", "repeat_age")
_AGE_DECAYS = (0.6, 0.9)
_RECENT_SHARES = (0.03, 0.2)


@dataclass(frozen=True)
class FeatureSet:
    """The statistics of the training histories. A weight vector has an element for each of `names`."""

    priors: np.ndarray  # (title_count, len(PRIOR_FEATURES))
    title_edges: Edges
    segments: Segments
    segment_shares: np.ndarray
    segment_edges: Edges
    user_counts: np.ndarray

    @staticmethod
    def fit(histories: Histories, segments: Segments, context: int, k: int) -> FeatureSet:
        user_counts = np.bincount(histories.titles, minlength=segments.memberships.shape[0])
        transitions = count_transitions(histories, user_counts, context, k)
        shares = segments.compute_shares(user_counts)
        return FeatureSet(
            _compute_priors(histories, user_counts),
            build_title_edges(transitions, user_counts, segments.memberships, shares, k),
            segments,
            shares,
            build_segment_edges(segments, shares, transitions, user_counts, k),
            user_counts,
        )

    @property
    def names(self) -> list[str]:
        """The name of each weight. The name of a feature with a weight per level group recurs."""
        segment_names = [
            name
            for name, (_, is_per_level) in SEGMENT_FEATURES.items()
            for _ in range(self._level_group_count if is_per_level else min(self._level_group_count, 1))
        ]
        return [*TITLE_FEATURES, *PRIOR_FEATURES, *REPEAT_FEATURES, *segment_names, "log_walk"]

    @property
    def walk_columns(self) -> np.ndarray:
        """The indices in `names` of the features that form the mixture, whose logarithm is the last feature."""
        activations = TITLE_FEATURES | {name: entry[0] for name, entry in SEGMENT_FEATURES.items()}
        return np.flatnonzero([activations.get(name) == WALK for name in self.names])

    @property
    def _level_group_count(self) -> int:
        return int(self.segments.level_groups.max(initial=-1)) + 1

    def get_columns(self, group: tuple[str, ...] | dict[str, int]) -> slice:
        """Return the indices in `names` of `TITLE_FEATURES`, `PRIOR_FEATURES` or `REPEAT_FEATURES`."""
        start = self.names.index(next(iter(group)))
        return slice(start, start + len(group))

    def _get_segment_columns(self) -> np.ndarray:
        """Return, for each segment and each of `SEGMENT_FEATURES`, the index of its weight."""
        groups, names = self.segments.level_groups, self.names
        columns = np.zeros((len(groups), len(SEGMENT_FEATURES)), np.int32)
        for feature, (name, (_, is_per_level)) in enumerate(SEGMENT_FEATURES.items() if len(groups) else ()):
            columns[:, feature] = names.index(name) + is_per_level * groups
        return columns

    def gather_features(self, histories: Histories, decay: float, candidates: np.ndarray) -> np.ndarray:
        """Return an array of shape (*candidates.shape, len(names)), whose last feature is 0."""
        activations = compute_title_activations(histories, decay)
        title_count = len(self.priors)
        out = np.zeros((*candidates.shape, len(self.names)), np.float32)
        title_columns = np.tile(np.arange(len(TITLE_FEATURES), dtype=np.int32), (title_count, 1))
        title_activations = np.array(list(TITLE_FEATURES.values()))
        add_edge_features(
            out, activations, self.title_edges, candidates, title_count, title_activations, title_columns
        )
        add_edge_features(
            out,
            compute_segment_activations(activations, self.segments.memberships, self.segment_shares),
            self.segment_edges,
            candidates,
            title_count,
            np.array([activation for activation, _ in SEGMENT_FEATURES.values()]),
            self._get_segment_columns(),
        )
        out[..., self.get_columns(PRIOR_FEATURES)] = self.priors[candidates]
        # The repeat features are activations, on an edge from each title to itself.
        features = np.arange(len(REPEAT_FEATURES))
        loops = np.arange(title_count + 1)
        add_edge_features(
            out,
            activations._replace(values=compute_repeat_features(histories)),
            Edges(loops, loops[:-1].astype(np.int32), np.ones((len(features), title_count), np.float32)),
            candidates,
            title_count,
            features,
            np.tile(features + self.get_columns(REPEAT_FEATURES).start, (title_count, 1)).astype(np.int32),
        )
        return out

    def combine_edges(self, weights: np.ndarray) -> Edges:
        """Return the edges of the titles and then of the segments, with one weighted sum per activation."""
        titles, segments = self.title_edges, self.segment_edges
        edge_count = len(titles.titles)
        values = np.zeros((ACTIVATION_COUNT, edge_count + len(segments.titles)), np.float32)
        weights = weights.astype(np.float32)
        for feature, activation in enumerate(TITLE_FEATURES.values()):
            values[activation, :edge_count] += weights[feature] * titles.values[feature]
        edge_weights = weights[self._get_segment_columns()][sparse.expand_indptr(segments.indptr)]
        for feature, (activation, _) in enumerate(SEGMENT_FEATURES.values()):
            values[activation, edge_count:] += edge_weights[:, feature] * segments.values[feature]
        indptr = np.concatenate([titles.indptr, segments.indptr[1:] + edge_count])
        return Edges(indptr, np.concatenate([titles.titles, segments.titles]), values)


def compute_repeat_features(histories: Histories) -> np.ndarray:
    """Return `REPEAT_FEATURES`, of shape (feature_count, entry_count)."""
    counts = histories.event_counts
    return np.stack([np.ones(len(counts)), np.log(counts), np.log1p(histories.compute_ages())])


def _compute_priors(histories: Histories, user_counts: np.ndarray) -> np.ndarray:
    def count_users(weights: np.ndarray) -> np.ndarray:
        return np.bincount(histories.titles, weights, len(user_counts))

    ages, lengths = histories.compute_ages(), np.diff(histories.indptr)
    steps = np.arange(ages.max(initial=0) + 1)
    thresholds = (
        np.quantile(histories.times, 1 - np.array(_RECENT_SHARES), method="lower") if len(ages) else (0, 0)
    )
    counts = np.stack(
        [
            user_counts,
            *(count_users((decay**steps)[ages]) for decay in _AGE_DECAYS),
            count_users(np.repeat(lengths.mean() / np.maximum(lengths, 1), lengths)),
            *(count_users(histories.times >= threshold) for threshold in thresholds),
        ],
        axis=1,
    )
    priors = np.log(counts + 0.5)
    return (priors - priors.mean(axis=0)).astype(np.float32)
