"""The parameters and the fit of `markov`."""

import numpy as np
from pydantic import Field

from hiersql.data.dataset import Data
from hiersql.models.base import Model, SearchSpace
from hiersql.models.markov.candidates import build_candidate_features
from hiersql.models.markov.examples import select_examples
from hiersql.models.markov.features import PRIOR_FEATURES, REPEAT_FEATURES, FeatureSet
from hiersql.models.markov.histories import MAX_HISTORY_LENGTH, EventSequences, build_histories
from hiersql.models.markov.scorer import MarkovScorer
from hiersql.models.markov.segments import Segments
from hiersql.models.markov.softmax import fit_softmax_weights
from hiersql.utils.memory import check_available_memory

# Where the fit starts, and what data with few examples keeps. All other weights start at 0.
_INITIAL_WEIGHTS = {
    "log_walk": 1.0,
    "walk": 1.0,
    "walk_similarity": 0.2,
    "walk_forward": 0.5,
    "walk_backward": 0.2,
    "walk_member": 0.05,
    "forward": 0.5,
    "adjacent": 0.3,
    "member": 0.1,
    "users_slow": 0.2,
}
_BYTES_PER_EDGE = 140
_BYTES_PER_RATING = 120
_MAX_TUNED_EDGES = 10_000_000


class Markov(Model):
    """A log-linear model of the next title, over transition counts between titles and from segments to titles.

    The weights of the features are fitted to the users' last events, with counts from the other events. The counts
    are then taken from all events.
    """

    name = "markov"
    family = "markov"

    k: int = Field(100, ge=1, le=10_000, description="The maximum number of neighbours of a title.")
    context: int = Field(
        20,
        ge=1,
        le=1000,
        description="The titles on either side of a title in a history that it is counted with.",
    )
    decay: float = Field(
        0.6, ge=0.1, le=1, description="The multiplier of a title's weight per later basket in the history."
    )
    hierarchy: bool = Field(True, description="Whether the segments of the hierarchies are features.")

    def fit(self, data: Data, seed: int) -> MarkovScorer:
        k = min(self.k, len(data.title_keys))
        check_available_memory(
            _BYTES_PER_EDGE * k * np.count_nonzero(data.user_counts) + _BYTES_PER_RATING * data.ratings.nnz,
            f"markov with k={self.k}",
            "Set a smaller k, or choose item_knn.",
        )
        random = np.random.default_rng(seed)
        events = EventSequences.from_dataset(data, data.has_times).shuffle_baskets(random)
        segments = Segments.from_dataset(data, self.hierarchy)
        # Without times, a history does not show whether titles are repeated.
        weights = self._fit_weights(events, segments, k, self.recommend_seen and data.has_times, random)
        features = FeatureSet.fit(build_histories(events), segments, self.context, k)
        edges = features.combine_edges(weights)
        prior_weights = weights[features.get_columns(PRIOR_FEATURES)]
        repeat_weight, repeat_count_weight, repeat_age_weight = weights[features.get_columns(REPEAT_FEATURES)]
        return MarkovScorer(
            priors=(features.priors * prior_weights).sum(axis=1).astype(np.float32),
            edge_indptr=edges.indptr,
            edge_titles=edges.titles,
            edge_weights=edges.values,
            memberships=segments.memberships,
            segment_keys=segments.keys,
            segment_shares=features.segment_shares,
            segment_count=len(segments.keys),
            is_ordered=data.has_times,
            decay=self.decay,
            walk_weight=float(weights[features.names.index("log_walk")]),
            repeat_weight=float(repeat_weight),
            repeat_count_weight=float(repeat_count_weight),
            repeat_age_weight=float(repeat_age_weight),
        )

    def _fit_weights(
        self,
        events: EventSequences,
        segments: Segments,
        k: int,
        allows_repeats: bool,
        random: np.random.Generator,
    ) -> np.ndarray:
        """Return a weight for each of `FeatureSet.names`."""
        examples = select_examples(events, allows_repeats, random)
        training_stops = events.indptr[1:].copy()
        np.minimum.at(training_stops, examples.rows, examples.stops)
        features = FeatureSet.fit(build_histories(events, stops=training_stops), segments, self.context, k)
        weights = np.array([_INITIAL_WEIGHTS.get(name, 0.0) for name in features.names])
        if not len(examples.rows):
            return weights
        values, offsets = build_candidate_features(
            features, events, examples, self.decay, allows_repeats, random
        )
        return (
            fit_softmax_weights(values, offsets, weights, features.walk_columns) if len(values) else weights
        )

    def get_search_space(self, data: Data) -> SearchSpace:
        space: SearchSpace = {
            "beta": (-0.5, -0.25, -0.1, 0, 0.1, 0.25, 0.5),
            "k": tuple(k for k in (50, 100, 200, 400) if k * len(data.title_keys) <= _MAX_TUNED_EDGES),
            "context": (5, 10, 20, 50, 100),
        }
        return space | ({"decay": (0.3, 0.45, 0.6, 0.75, 0.9, 0.97, 1)} if data.has_times else {})

    def get_optional_inputs(self) -> set[str]:
        return super().get_optional_inputs() | ({"hierarchy"} if self.hierarchy else set())

    def get_elements_per_row(self) -> int:
        # The activations of a history's titles and of their segments.
        return 20 * MAX_HISTORY_LENGTH
