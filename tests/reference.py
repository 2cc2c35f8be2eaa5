"""Brute-force reference implementations of the neighborhood models and of ranking, on dense arrays."""

import numpy as np


def select_top_n(values, top_n):
    """Return the indices of the `top_n` largest values that are not NaN. The smaller index wins a tie."""
    rounded = np.asarray(values).astype(np.float32)
    return sorted(np.flatnonzero(~np.isnan(rounded)).tolist(), key=lambda index: (-rounded[index], index))[
        :top_n
    ]


def compute_neighbor_weights(vector, others, k, weighting, shrink, self_index=None):
    with np.errstate(invalid="ignore"):
        similarity = others @ vector / (np.linalg.norm(others, axis=1) * np.linalg.norm(vector) + shrink)
    similarity[~(similarity > 0)] = np.nan
    if self_index is not None:
        similarity[self_index] = np.nan
    weights = np.zeros(len(others))
    for other in select_top_n(similarity, k):
        weights[other] = np.float32(similarity[other]) if weighting else 1
    return weights


def make_scorer(model, training):
    """Return a function that maps a history to its scores."""
    training = training.astype(float)
    if model.name == "popular":
        return lambda history: (training > 0).sum(axis=0).astype(float)
    options = (model.k, model.weighting, model.shrink)
    if model.name == "user_knn":
        return lambda history: compute_neighbor_weights(history, training, *options) @ training
    weights = np.array(
        [
            compute_neighbor_weights(column, training.T, *options, title_index)
            for title_index, column in enumerate(training.T)
        ]
    )
    return lambda history: history @ weights


def rank_titles(scores, history, popularity, top_n, beta=0.0, recommend_seen=False):
    penalty = np.where(popularity > 0, popularity, 1) ** beta
    values = np.where(scores > 0, scores / penalty, scores)
    values[scores == 0] = np.nan
    if not recommend_seen:
        values[history > 0] = np.nan
    return select_top_n(values, top_n)


def rank_leave_one_out(score, histories, popularity, top_n, **ranking_options):
    lists = []
    for history in histories.astype(float):
        for held_out in np.flatnonzero(history):
            remaining = history.copy()
            remaining[held_out] = 0
            lists.append(rank_titles(score(remaining), remaining, popularity, top_n, **ranking_options))
    return lists
