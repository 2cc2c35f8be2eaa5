"""The registry of built-in scorers, by the type tag under which they are stored.

A tag never changes, so a class may be renamed or moved. A change of the name or the meaning of a stored field needs
a new version and a migration.
"""

from importlib import import_module
from typing import Any, NamedTuple

from hiersql.models.base import Fitted
from hiersql.utils.errors import HiersqlError


class TagEntry(NamedTuple):
    version: int
    module: str  # relative to this package, and imported on first use
    class_name: str


TYPE_TAGS = {
    "popularity": TagEntry(1, "baselines.popular", "PopularityScorer"),
    "demographic": TagEntry(1, "baselines.demographic", "DemographicScorer"),
    "repeat": TagEntry(1, "baselines.repeat", "RepeatScorer"),
    "user_knn": TagEntry(1, "neighborhood.user_knn", "UserKNNScorer"),
    "weight_matrix": TagEntry(1, "neighborhood.weights", "WeightMatrix"),
    "markov": TagEntry(1, "markov.scorer", "MarkovScorer"),
    "association": TagEntry(1, "neighborhood.association", "AssociationScorer"),
    "svd": TagEntry(1, "factorization.svd", "SVDScorer"),
    "funk_svd": TagEntry(1, "factorization.funk_svd", "FunkSVDScorer"),
    "als": TagEntry(1, "factorization.als", "ALSScorer"),
    "word2vec": TagEntry(1, "sequential.word2vec", "Word2VecScorer"),
    "next_item": TagEntry(1, "sequential.next_item", "NextItemScorer"),
    "sasrec": TagEntry(1, "sequential.sasrec", "SASRecScorer"),
    "selector": TagEntry(1, "ensembles.selector", "SelectorScorer"),
    "user_feature_encoder": TagEntry(1, "ensembles.features.user_encoder", "UserFeatureEncoder"),
    "blend": TagEntry(1, "ensembles.blend_scorer", "BlendScorer"),
    "single_member": TagEntry(1, "ensembles.blend_scorer", "SingleMemberScorer"),
    "candidate_generator": TagEntry(1, "ensembles.candidates", "CandidateGenerator"),
    "popularity_features": TagEntry(1, "ensembles.features.popularity", "PopularityFeatures"),
    "user_history_features": TagEntry(1, "ensembles.features.user_history", "UserHistoryFeatures"),
    "cooccurrence_features": TagEntry(1, "ensembles.features.cooccurrence", "CooccurrenceFeatures"),
    "low_rank_features": TagEntry(1, "ensembles.features.low_rank", "LowRankFeatures"),
    "transition_features": TagEntry(1, "ensembles.features.transitions", "TransitionFeatures"),
    "transition_graph_features": TagEntry(
        1, "ensembles.features.transition_graph", "TransitionGraphFeatures"
    ),
    "transition_path_features": TagEntry(1, "ensembles.features.transition_paths", "TransitionPathFeatures"),
    "graph_filter_features": TagEntry(1, "ensembles.features.graph_filter", "GraphFilterFeatures"),
    "sibling_features": TagEntry(1, "ensembles.features.siblings", "SiblingFeatures"),
    "hierarchy_features": TagEntry(1, "ensembles.features.hierarchy", "HierarchyFeatures"),
    "cold_start_candidates": TagEntry(1, "ensembles.features.hierarchy", "ColdStartCandidates"),
}


# By scorer_type: the class that serves a custom scorer whose own class is not imported.
_GENERIC_SCORERS = {
    "weights": TYPE_TAGS["weight_matrix"],
    "user_knn": TYPE_TAGS["user_knn"],
    "markov": TYPE_TAGS["markov"],
    "counts": TYPE_TAGS["popularity"],
    "repeat": TYPE_TAGS["repeat"],
    "projection": TYPE_TAGS["svd"],
    "vectors": TagEntry(1, "factorization.factors", "StoredFactors"),
}


def get_generic_scorer_class(scorer_type: str) -> Any:
    """Return None for a `scorer_type` that is served from stored lists."""
    return _import_class(_GENERIC_SCORERS[scorer_type]) if scorer_type in _GENERIC_SCORERS else None


def is_built_in(scorer_class: type) -> bool:
    return scorer_class.__module__.startswith("hiersql.")


def get_type_tag(scorer_class: type[Fitted]) -> str:
    """Return the tag of a built-in class. A subclass does not inherit it."""
    qualified_name = f"{scorer_class.__module__}.{scorer_class.__name__}"
    for tag, entry in TYPE_TAGS.items():
        if qualified_name == f"{__package__}.{entry.module}.{entry.class_name}":
            return tag
    raise HiersqlError(
        f"The built-in scorer {scorer_class.__name__} has no entry in TYPE_TAGS and cannot be stored."
    )


def get_scorer_class(tag: str, version: int) -> type[Fitted]:
    """Return the built-in class that reads `version` of `tag`."""
    if tag not in TYPE_TAGS:
        raise HiersqlError(
            f"Unknown scorer type tag {tag!r}. Upgrade hiersql, or train the recommender again."
        )
    entry = TYPE_TAGS[tag]
    if version != entry.version:
        hint = "Upgrade hiersql, or train" if version > entry.version else "Train"
        raise HiersqlError(
            f"The stored scorer {tag!r} has version {version}, and this hiersql reads version {entry.version}. "
            f"{hint} the recommender again."
        )
    return _import_class(entry)


def _import_class(entry: TagEntry) -> Any:
    return getattr(import_module(f"{__package__}.{entry.module}"), entry.class_name)
