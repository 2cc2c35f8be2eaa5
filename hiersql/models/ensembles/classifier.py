"""The selector's classifier, which predicts the best member from a user's features.

`features` has shape (user_count, feature_count), and `member_ndcgs` has shape (user_count, member_count).
"""

import re
from typing import Any

import numpy as np

from hiersql.models.ensembles import boosting

_FOLD_COUNT = 4
_MAX_BOOSTING_ROUNDS = 200
_EARLY_STOPPING_ROUNDS = 15
_MIN_INFORMATIVE_USERS = 20
_DEFAULT_PARAMS = {"objective": "multiclass", "learning_rate": 0.1, "feature_fraction": 0.6, "max_bin": 63}
# Pairs of num_leaves and the minimum share of the examples in a leaf.
_TREE_SIZE_GRID = ((3, 0.03), (8, 0.01), (24, 0.003))


def cross_validate(
    features: np.ndarray, member_ndcgs: np.ndarray, explicit_params: dict[str, Any], seed: int
) -> dict[str, Any] | None:
    """Return the parameters with the lowest cross-validated loss, or None if the members differ on too few users."""
    informative_rows = np.flatnonzero(_compute_gains(member_ndcgs).any(axis=1))
    if len(informative_rows) < _MIN_INFORMATIVE_USERS:
        return None
    features, member_ndcgs = features[informative_rows], member_ndcgs[informative_rows]
    # All examples of a user are in one fold.
    example_users = np.nonzero(_compute_gains(member_ndcgs))[0]
    example_folds = (
        np.random.default_rng(seed).permutation(len(informative_rows))[example_users] % _FOLD_COUNT
    )
    folds = [
        (np.flatnonzero(example_folds != fold), np.flatnonzero(example_folds == fold))
        for fold in range(_FOLD_COUNT)
    ]
    trials = []
    for leaf_count, min_leaf_share in _TREE_SIZE_GRID:
        grid_params = _DEFAULT_PARAMS | {
            "num_class": member_ndcgs.shape[1],
            "num_iterations": _MAX_BOOSTING_ROUNDS,
            "num_leaves": leaf_count,
            "min_data_in_leaf": round(min_leaf_share * len(example_users)) + 3,
            "lambda_l2": 5,
        }
        params = boosting.build_lightgbm_params(grid_params | explicit_params, seed, len(example_users))
        with boosting.translate_lightgbm_errors() as lightgbm:
            callbacks = [boosting.check_deadline]
            if "num_iterations" not in explicit_params:
                callbacks.append(lightgbm.early_stopping(_EARLY_STOPPING_ROUNDS, verbose=False))
            history = lightgbm.cv(
                params, _build_dataset(features, member_ndcgs), folds=folds, callbacks=callbacks
            )
        losses = history["valid multi_logloss-mean"]
        trials.append((round(losses[-1], 9), params | {"num_iterations": len(losses)}))
    _, best_params = min(trials, key=lambda trial: trial[0])
    return best_params


def fit_classifier(features: np.ndarray, member_ndcgs: np.ndarray, params: dict[str, Any]) -> str:
    """Return the model text of the trained booster."""
    with boosting.translate_lightgbm_errors() as lightgbm:
        booster = lightgbm.train(
            params, _build_dataset(features, member_ndcgs), callbacks=[boosting.check_deadline]
        )
        return _remove_feature_ranges(boosting.serialize_booster(booster))


def _compute_gains(member_ndcgs: np.ndarray) -> np.ndarray:
    """Return each member's NDCG minus that of the user's worst member."""
    return member_ndcgs - member_ndcgs.min(axis=1, keepdims=True)


def _remove_feature_ranges(model_text: str) -> str:
    """Remove each feature's minimum and maximum: they are single users' attributes, and prediction ignores them."""
    return re.sub(r"(?m)(?<=^feature_infos=).*", lambda line: re.sub(r"\S+", "none", line[0]), model_text)


def _build_dataset(features: np.ndarray, member_ndcgs: np.ndarray) -> Any:
    """Return an example per user and member with a positive gain, weighted by that gain.

    The most probable member is then the one with the highest expected NDCG. With only the best member as the
    label, it would be the one that is best most often, however low its NDCG is otherwise.
    """
    gains = _compute_gains(member_ndcgs)
    rows, member_indices = np.nonzero(gains)
    weights = gains[rows, member_indices]
    return boosting.import_lightgbm().Dataset(features[rows], member_indices, weight=weights / weights.mean())
