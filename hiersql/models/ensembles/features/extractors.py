"""The choice of the blend's feature extractors for a dataset."""

from collections.abc import Callable
from functools import partial

from hiersql.data.dataset import Data
from hiersql.models.ensembles.features.base import FeatureExtractor
from hiersql.models.ensembles.features.cooccurrence import CooccurrenceFeatures
from hiersql.models.ensembles.features.graph_filter import GraphFilterFeatures
from hiersql.models.ensembles.features.hierarchy import (
    ColdStartCandidates,
    HierarchyFeatures,
    select_informative_levels,
)
from hiersql.models.ensembles.features.low_rank import LowRankFeatures
from hiersql.models.ensembles.features.popularity import PopularityFeatures
from hiersql.models.ensembles.features.siblings import SiblingFeatures
from hiersql.models.ensembles.features.transition_graph import TransitionGraphFeatures
from hiersql.models.ensembles.features.transition_paths import TransitionPathFeatures
from hiersql.models.ensembles.features.transitions import TransitionFeatures, count_title_transitions
from hiersql.models.ensembles.features.user_history import UserHistoryFeatures
from hiersql.utils import parallel

# The graph filter's cost grows with the blend's size, so that a small blend stays fast.
_FILTER_OPERATIONS_PER_EXAMPLE = 2000


class ExtractorFactory:
    """Fits the same extractors on `data` and on each of its splits, since the reranker needs the same features."""

    def __init__(
        self, data: Data, period_microseconds: int | None, uses_hierarchy: bool, example_count: int, seed: int
    ) -> None:
        self._period_microseconds = period_microseconds
        self._has_segments = uses_hierarchy and bool(data.groups)
        self._levels = select_informative_levels(data) if uses_hierarchy else {}
        self._max_filter_factors = _FILTER_OPERATIONS_PER_EXAMPLE * example_count // max(data.ratings.nnz, 1)
        self._seed = seed

    def fit_extractors(self, data: Data, is_needed: Callable[[str], bool]) -> list[FeatureExtractor]:
        """Fit the extractors that apply to the data, and whose name `is_needed`."""
        period_microseconds, levels, seed = self._period_microseconds, self._levels, self._seed
        factories: dict[type[FeatureExtractor], Callable[[], FeatureExtractor]] = {
            PopularityFeatures: partial(PopularityFeatures.fit, data, period_microseconds),
            UserHistoryFeatures: partial(UserHistoryFeatures, period_microseconds),
            CooccurrenceFeatures: partial(CooccurrenceFeatures.fit, data, period_microseconds),
            LowRankFeatures: partial(LowRankFeatures.fit, data, period_microseconds, seed),
        }
        if period_microseconds is None:
            factories[GraphFilterFeatures] = partial(
                GraphFilterFeatures.fit, data, self._max_filter_factors, seed
            )
        else:
            # Fill the cache first, or each thread would compute it.
            _ = data.entry_times
            transitions = count_title_transitions(data, seed)
            factories |= {
                TransitionFeatures: partial(TransitionFeatures.fit, transitions),
                TransitionPathFeatures: partial(TransitionPathFeatures.fit, transitions),
                TransitionGraphFeatures: partial(
                    TransitionGraphFeatures.fit, transitions, list(levels.values()), seed
                ),
            }
        if levels:
            finest_level = max(levels.values(), key=lambda title_segments: title_segments.shape[1])
            factories |= {
                HierarchyFeatures: partial(HierarchyFeatures.fit, data, levels, period_microseconds),
                SiblingFeatures: partial(SiblingFeatures.fit, data, finest_level, period_microseconds),
            }
        if self._has_segments:
            factories[ColdStartCandidates] = partial(ColdStartCandidates.fit, data, period_microseconds)
        jobs = [factory for extractor_class, factory in factories.items() if is_needed(extractor_class.name)]
        # The limit is process-wide, so one that an extractor lifted on return would end for the others too.
        with parallel.limit_blas_to_one_thread():
            return parallel.run_parallel(*jobs)
