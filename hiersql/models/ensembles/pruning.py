"""The choice of the sources and feature groups that a blend keeps. The time to rank a user grows with their number.

The choice depends only on the data, never on measured durations, so a fit stays reproducible.
"""

from dataclasses import replace

import numpy as np
from scipy.special import expit

from hiersql.models.ensembles import boosting
from hiersql.models.ensembles.candidates import MARKOV_GROUP, CandidateGenerator
from hiersql.models.ensembles.ensemble import is_significant_improvement
from hiersql.models.ensembles.features.cooccurrence import SIMILAR_USERS_GROUP
from hiersql.models.ensembles.features.hierarchy import ColdStartCandidates
from hiersql.models.ensembles.features.popularity import PopularityFeatures
from hiersql.models.ensembles.reranker import Examples
from hiersql.models.ensembles.scorer import find_live_member_index
from hiersql.models.ensembles.tree_ensemble import predict_raw_scores
from hiersql.models.ensembles.validation_set import ValidationSet

# Feature groups, in descending order of their time per user. The others are too cheap to be worth a test.
SLOW_GROUPS = (SIMILAR_USERS_GROUP, "transition_paths", "graph_filter", "transition_graph", MARKOV_GROUP)
_OPTIONAL_GROUPS = (*SLOW_GROUPS, "history", "siblings")
# The dropped groups together may account for this share of the loss reduction of all features.
_MAX_LOST_GAIN_SHARE = 0.02
_MAX_PILOT_EXAMPLES = 60_000
_FOLD_COUNT = 2
_PILOT_PARAMS = {
    "objective": "binary",
    "num_iterations": 80,
    "learning_rate": 0.12,
    "num_leaves": 8,
    "min_data_in_leaf": 100,
    "feature_fraction": 0.25,
    "lambda_l2": 10,
    "max_bin": 31,
    "bin_construct_sample_cnt": 5000,
}


def select_sources(generator: CandidateGenerator, users: ValidationSet, ndcg_at: int) -> CandidateGenerator:
    """Return `generator` with only the sources that add recall to its candidates, by greedy forward selection.

    It always keeps the best member, the live member, and popularity, which alone serves an empty history.
    """
    rankings = generator.rank_sources(users.histories, generator.source_depth)
    member_ndcgs = np.array(
        [
            users.compute_ndcg(rankings[index].title_indices, ndcg_at).mean()
            for index in range(len(generator.members))
        ]
    )
    relevant_counts = np.maximum(np.diff(users.ground_truth.indptr), 1)

    def compute_recalls(source_indices: list[int]) -> np.ndarray:
        subset = {index: rankings[index] for index in sorted(source_indices)}
        retrieval = generator.fuse_rankings(subset, len(users.user_counts))
        return users.find_hits(retrieval.title_indices).sum(axis=1) / relevant_counts

    required = (int(member_ndcgs.argmax()), find_live_member_index(generator.members, member_ndcgs))
    selected = list({index for index in required if index is not None})
    selected += [
        index
        for index, extractor in enumerate(generator.feature_extractors, len(generator.members))
        if isinstance(extractor, PopularityFeatures)
    ]
    remaining = [
        index
        for index, ranking in rankings.items()
        if index not in selected and users.find_hits(ranking.title_indices).any()
    ]
    recalls, full_recalls = compute_recalls(selected), compute_recalls(list(rankings))
    while remaining:
        recalls_by_source = {index: compute_recalls([*selected, index]) for index in remaining}
        best_index = max(remaining, key=lambda index: recalls_by_source[index].mean())
        best_recalls = recalls_by_source[best_index]
        if not (is_significant_improvement(best_recalls, recalls) or full_recalls.mean() > recalls.mean()):
            break
        selected.append(best_index)
        remaining.remove(best_index)
        recalls = best_recalls
    is_selected = np.isin(np.arange(len(generator.source_weights)), selected)
    generator = replace(generator, source_weights=generator.source_weights * is_selected)
    # It has no features, so only its candidates can keep it.
    return generator.skip_groups([ColdStartCandidates.name]).drop_unused_sources()


def select_skipped_groups(examples: Examples, column_groups: np.ndarray, seed: int) -> list[str]:
    """Return the feature groups that the reranker does not need, by backward elimination with small trees.

    `column_groups` has the group of each column of `examples.features`.
    """
    examples = Examples(*(array[:_MAX_PILOT_EXAMPLES] for array in examples))
    if examples.list_numbers[-1] < _FOLD_COUNT:
        return []

    def compute_loss_without(groups: list[str]) -> float:
        features = examples.features[:, ~np.isin(column_groups, groups)]
        return _compute_softmax_loss(
            examples, _predict_out_of_fold(examples._replace(features=features), seed)
        )

    full_loss = compute_loss_without([])
    gain = _compute_softmax_loss(examples, np.zeros(len(examples.labels))) - full_loss
    skipped_groups: list[str] = []
    for group in _OPTIONAL_GROUPS:
        if (
            group in column_groups
            and compute_loss_without([*skipped_groups, group]) <= full_loss + _MAX_LOST_GAIN_SHARE * gain
        ):
            skipped_groups.append(group)
    return skipped_groups


def _predict_out_of_fold(examples: Examples, seed: int) -> np.ndarray:
    features, labels, weights, list_numbers = examples
    log_odds = np.empty(len(labels))
    for fold in range(_FOLD_COUNT):
        is_train = list_numbers % _FOLD_COUNT != fold
        params = boosting.build_lightgbm_params(_PILOT_PARAMS, seed, len(labels))
        model_text = boosting.train_booster(params, features[is_train], labels[is_train], weights[is_train])
        log_odds[~is_train] = predict_raw_scores(model_text, features[~is_train].T)
    return log_odds


def _compute_softmax_loss(examples: Examples, log_odds: np.ndarray) -> float:
    """Return the cross-entropy of the positives within their lists, which ignores how active a user is."""
    _, labels, weights, list_numbers = examples
    # With several positives in a list, the loss is lowest for their probabilities, and not for their odds.
    probabilities = expit(log_odds)
    list_totals = np.bincount(list_numbers, weights * probabilities)
    losses = np.log(list_totals[list_numbers[labels]] / probabilities[labels])
    return float(np.average(losses, weights=weights[labels]))
