"""`Recommender` on in-memory data, without a warehouse."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from fixtures.matrices import generate_ratings, make_dataset
from polars.testing import assert_frame_equal
from scipy.sparse import csr_array

from hiersql.models.baselines.popular import Popular
from hiersql.models.neighborhood.item_knn import ItemKNN
from hiersql.ranking.calibration import FIXED_POINT_SCALE
from hiersql.ranking.constraints import Calibration, RankingConstraints, SegmentCaps
from hiersql.ranking.ranker import Ranker
from hiersql.ranking.segment_affinity import BASE_RELEVANCE
from hiersql.recommender import UNKNOWN_USER_KEY, RankingVariant, Recommender, Tier

NO_CONSTRAINTS = RankingConstraints()
# Title 1 co-occurs twice with title 2 and once with title 3. Titles 4 and 5 co-occur with none, and 6 has no rating.
TRAINING_RATINGS = [
    [1, 1, 0, 0, 0, 0],
    [1, 1, 0, 0, 0, 0],
    [1, 0, 1, 0, 0, 0],
    *[[0, 0, 0, 1, 0, 0]] * 4,
    *[[0, 0, 0, 0, 1, 0]] * 5,
]
TITLE_COUNT = 40


def train_recommender(model, ratings=TRAINING_RATINGS):
    data = make_dataset(ratings)
    return Recommender.from_dataset(model.train(data, 0), data)


def make_title_matrix(*title_keys):
    """Return one row with a 1 for each of `title_keys`."""
    return csr_array(np.isin(np.arange(1, 7), title_keys)[None, :].astype(np.float32))


def make_history(*title_keys, user_key=100):
    return make_dataset(make_title_matrix(*title_keys).toarray(), user_key)


def get_titles_and_flags(recommendations):
    return recommendations.select("title_key", pl.col("tier") >= Tier.POPULAR).rows()


@pytest.fixture(scope="module")
def ratings():
    return generate_ratings(0, 50, TITLE_COUNT, 0.08, False)


@pytest.fixture(params=["none", "caps", "calibration"])
def constraints(request):
    membership = csr_array(np.arange(TITLE_COUNT)[:, None] % 4 == np.arange(4), dtype=np.float32)
    return {
        "none": NO_CONSTRAINTS,
        "caps": RankingConstraints(caps=SegmentCaps(membership, np.full(4, 3), np.arange(4))),
        "calibration": RankingConstraints(calibration=Calibration(membership * FIXED_POINT_SCALE, None, 0.7)),
    }[request.param]


def test_recommend_short_list_appends_marked_fallback_by_user_count():
    recommendations = train_recommender(ItemKNN()).recommend(make_history(1), NO_CONSTRAINTS, 10)
    assert get_titles_and_flags(recommendations) == [(2, False), (3, False), (5, True), (4, True), (6, True)]
    assert recommendations["rank"].to_list() == [1, 2, 3, 4, 5]
    assert recommendations["user_key"].to_list() == [100] * 5
    expected_scores = [2 / 6**0.5, 1 / 3**0.5, 5, 4, BASE_RELEVANCE]
    assert recommendations["score"].to_list() == pytest.approx(expected_scores)


def test_recommend_without_fallback_returns_only_model_titles():
    recommender = train_recommender(ItemKNN())
    recommendations = recommender.recommend(make_history(1), NO_CONSTRAINTS, 10, use_fallback=False)
    assert get_titles_and_flags(recommendations) == [(2, False), (3, False)]


@pytest.mark.parametrize(("recommend_seen", "expected"), [(False, [3, 4, 6]), (True, [3, 4, 1, 6])])
def test_recommend_omits_excluded_titles_from_model_and_fallback(recommend_seen, expected):
    recommender = train_recommender(ItemKNN(recommend_seen=recommend_seen))
    history = replace(make_history(1), excluded=make_title_matrix(2, 5))
    assert recommender.recommend(history, NO_CONSTRAINTS, 10)["title_key"].to_list() == expected


def test_recommend_omits_seen_titles_without_rating():
    history = replace(make_history(1), seen=make_title_matrix(1, 3, 4))
    recommendations = train_recommender(ItemKNN()).recommend(history, NO_CONSTRAINTS, 10)
    assert recommendations["title_key"].to_list() == [2, 5, 6]


def test_recommend_applies_multipliers_to_model_and_fallback():
    constraints = RankingConstraints(multipliers=np.array([1, 1, 2, 2, 1, 0.0]))
    recommendations = train_recommender(ItemKNN()).recommend(make_history(1), constraints, 10)
    assert get_titles_and_flags(recommendations) == [(3, False), (2, False), (4, True), (5, True)]


def test_recommend_counts_model_titles_towards_caps_of_fallback():
    caps = SegmentCaps(make_title_matrix(2, 5).T.tocsr(), np.array([1]), np.array([1]))
    recommendations = train_recommender(ItemKNN()).recommend(
        make_history(1), RankingConstraints(caps=caps), 10
    )
    assert recommendations["title_key"].to_list() == [2, 3, 4, 6]


@pytest.mark.parametrize(("model", "is_fallback"), [(ItemKNN(), True), (Popular(), False)])
def test_recommend_for_unknown_user_marks_fallback_unless_model_scores_unknown_users(model, is_fallback):
    history = make_history(user_key=UNKNOWN_USER_KEY)
    recommendations = train_recommender(model).recommend(history, NO_CONSTRAINTS, 2)
    assert get_titles_and_flags(recommendations) == [(5, is_fallback), (4, is_fallback)]


def test_recommend_without_users_returns_empty_frame():
    recommendations = train_recommender(ItemKNN()).recommend(
        make_dataset(np.zeros((0, 6))), NO_CONSTRAINTS, 3
    )
    assert recommendations.is_empty()
    assert recommendations.columns == ["user_key", "rank", "title_key", "score", "tier"]


@pytest.mark.parametrize("top_n", [1, 4, 11])
def test_recommend_smaller_top_n_is_prefix_of_larger(ratings, constraints, top_n):
    recommender = train_recommender(ItemKNN(k=3, beta=0.5), ratings)
    full_lists = recommender.recommend(make_dataset(ratings), constraints, 2 * TITLE_COUNT)
    expected = full_lists.filter(pl.col("rank") <= top_n)
    assert set(expected["tier"]) == {Tier.MODEL, Tier.POPULAR}
    assert_frame_equal(
        recommender.recommend(make_dataset(ratings), constraints, top_n), expected, check_exact=True
    )


def test_iter_recommendations_with_several_variants_matches_separate_recommenders(ratings, constraints):
    data = make_dataset(ratings)
    recommender = train_recommender(ItemKNN(k=8), ratings)
    betas = [0, 0.5]
    ranker = Ranker(data.popularity, betas, False, constraints)
    variants = [RankingVariant([0, 1], 2, ranker), RankingVariant([2, 3], 8, ranker)]
    recommendations = pl.concat(recommender.iter_recommendations(data, variants, 10, use_fallback=True))
    for variant in variants:
        for config_id, beta in zip(variant.config_ids, betas, strict=True):
            expected = train_recommender(ItemKNN(k=variant.k, beta=beta), ratings).recommend(
                data, constraints, 10
            )
            actual = recommendations.filter(config_id=config_id).drop("config_id")
            assert_frame_equal(actual, expected, check_exact=True)
