"""Stored trees against LightGBM's own `predict`, under the settings that a user can pass."""

import numpy as np
import pytest
from scipy.special import logit

from hiersql.models.ensembles import boosting
from hiersql.models.ensembles.blend import Blend
from hiersql.models.ensembles.tree_ensemble import predict_raw_scores

RANDOM_FOREST = "boosting=rf+bagging_freq=1+bagging_fraction=0.5"
SETTINGS = [
    "boosting=gbdt",
    RANDOM_FOREST,
    "boosting_type=random_forest+feature_fraction=0.5",
    f"{RANDOM_FOREST}+sigmoid=0.5",
    f"{RANDOM_FOREST}+zero_as_missing=true",
    f"{RANDOM_FOREST}+min_data_in_leaf=5000",
    "boosting=dart",
    "boosting=dart+xgboost_dart_mode=true",
    "data_sample_strategy=goss",
    "sigmoid=2.5",
    "linear_tree=true",
    "linear_tree=true+sigmoid=0.3",
    "zero_as_missing=true",
    "use_missing=false",
    "boost_from_average=false",
    "is_unbalance=true",
    "extra_trees=true+path_smooth=5+max_delta_step=0.5",
    "monotone_constraints=1,-1,0,0",
    "use_quantized_grad=true",
    "num_iteration_predict=3+start_iteration_predict=2+pred_early_stop=true+pred_early_stop_margin=0.1",
    "predict_leaf_index=true+predict_contrib=true+predict_raw_score=true",
]


def train_booster(settings, objective, **dataset_options):
    """Return the booster, and prediction features with values that did not occur in training."""
    rng = np.random.default_rng(0)
    features = rng.normal(size=(1500, 4)).round(1).astype(np.float32)
    features[:, 3] = rng.integers(6, size=len(features))
    labels = features[:, 0] - features[:, 1] + features[:, 3] % 2 > rng.normal(1, 1, len(features))
    features[rng.random(len(features)) < 0.2, 0] = np.nan
    parameters = objective | {"num_iterations": 12} | Blend(lightgbm=settings).lightgbm
    with boosting.translate_lightgbm_errors() as lightgbm:
        dataset = lightgbm.Dataset(features, labels, **dataset_options)
        booster = lightgbm.train(boosting.build_lightgbm_params(parameters, 0, len(features)), dataset)
    is_replaced = rng.random(features.shape) < 0.1
    features[is_replaced] = rng.choice([np.nan, 0], is_replaced.sum())
    return booster, features


def assert_log_odds_match(booster, features):
    actual = predict_raw_scores(boosting.serialize_booster(booster), features.T)
    np.testing.assert_allclose(actual, logit(booster.predict(features)), atol=1e-9)


@pytest.mark.parametrize("settings", SETTINGS)
def test_raw_scores_user_settings_match_predicted_log_odds(settings):
    assert_log_odds_match(*train_booster(settings, {"objective": "binary"}))


def test_raw_scores_categorical_splits_match_predicted_log_odds():
    booster, features = train_booster("boosting=gbdt", {"objective": "binary"}, categorical_feature=[3])
    assert "cat_threshold" in boosting.serialize_booster(booster)
    assert_log_odds_match(booster, features)


@pytest.mark.parametrize(
    "settings", [RANDOM_FOREST, "boosting=dart", "linear_tree=true", "zero_as_missing=true"]
)
def test_predict_stored_multiclass_trees_match_booster(settings):
    booster, features = train_booster(settings, {"objective": "multiclass", "num_class": 3})
    np.testing.assert_allclose(
        boosting.predict_booster(boosting.serialize_booster(booster), features), booster.predict(features)
    )


@pytest.mark.parametrize(
    "params",
    [
        {},
        {"num_leaves": 90, "min_data_in_leaf": 2},
        {"num_leaves": 128, "min_data_in_leaf": 1, "max_bin": 1000, "num_iterations": 40},
        {"num_leaves": 200, "min_data_in_leaf": 2},
        {"min_gain_to_split": 1e9},
        {"use_missing": False},
        {"zero_as_missing": True},
        {"linear_tree": True},
        {"boosting": "dart"},
    ],
)
def test_raw_scores_edge_case_values_match_lightgbm(params):
    rng = np.random.default_rng(0)
    # A threshold between two adjacent floats must be rounded in the right direction.
    adjacent_floats = np.float32(1) + np.arange(8, dtype=np.float32) * np.finfo(np.float32).eps
    columns = np.stack([*rng.normal(size=(3, 5000)).round(1), rng.choice(adjacent_floats, 5000)]).astype("f4")
    columns[0, rng.random(5000) < 0.2] = np.nan
    # More distinct thresholds than one binned column holds.
    columns[1] += rng.normal(0, 0.05, 5000)
    signal = np.nan_to_num(columns[:3], nan=2).sum(axis=0) + (columns[3] - 1) * 4e6
    labels = signal > rng.normal(2, 1, 5000)
    lightgbm = boosting.import_lightgbm()
    params = boosting.build_lightgbm_params({"objective": "binary", "num_iterations": 12} | params, 0, 5000)
    booster = lightgbm.train(params, lightgbm.Dataset(columns.T, labels))
    is_replaced = rng.random(columns.shape) < 0.1
    columns[is_replaced] = rng.choice([np.nan, np.inf, -np.inf, 0], is_replaced.sum())
    expected = booster.predict(columns.T, raw_score=True)
    actual = predict_raw_scores(boosting.serialize_booster(booster), columns)
    np.testing.assert_allclose(actual, expected, atol=1e-12)
