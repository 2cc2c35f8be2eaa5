"""rp3beta and ease against dense reference implementations."""

import logging

import numpy as np
import pytest
import reference
from fixtures.matrices import generate_ratings, make_dataset
from hypothesis import given
from hypothesis import strategies as st

from hiersql import HiersqlError, InvalidArgumentError
from hiersql.models.neighborhood import ease
from hiersql.models.neighborhood.ease import EASE
from hiersql.models.neighborhood.rp3beta import RP3beta
from hiersql.utils import parallel

seeds = st.integers(0, 2**31)


def prune_weights(weights, k):
    """Keep the `k` off-diagonal weights of largest absolute value in every row."""
    result = np.zeros_like(weights)
    for row, magnitudes in enumerate(np.abs(weights)):
        magnitudes[row] = 0
        top_columns = reference.select_top_n(np.where(magnitudes > 0, magnitudes, np.nan), k)
        result[row, top_columns] = weights[row, top_columns]
    return result


def compute_ease_weights(ratings, l2):
    inverse = np.linalg.inv(ratings.T.astype(float) @ ratings + l2 * np.eye(ratings.shape[1]))
    return -inverse / np.diag(inverse)


@given(seeds, st.sampled_from([0.5, 1, 1.5]), st.sampled_from([3, 100]))
def test_rp3beta_weights_match_two_step_random_walk(seed, alpha, k):
    ratings = generate_ratings(seed, 30, 20, 0.3, binary=False).astype(float)
    title_to_user = (ratings / np.maximum(ratings.sum(axis=0), 1e-9)).T ** alpha
    user_to_title = (ratings / np.maximum(ratings.sum(axis=1, keepdims=True), 1e-9)) ** alpha
    scorer = RP3beta(alpha=alpha, k=k).fit(make_dataset(ratings), 0)
    np.testing.assert_allclose(
        scorer.weights.toarray(), prune_weights(title_to_user @ user_to_title, k), rtol=1e-5
    )


@pytest.mark.parametrize("tile_size", [7, 512])
@pytest.mark.parametrize("k", [4, 100])
def test_ease_weights_match_closed_form(tile_size, k, monkeypatch):
    monkeypatch.setattr(ease, "_TILE_SIZE", tile_size)
    ratings = generate_ratings(0, 80, 40, 0.2, binary=False)
    scorer = EASE(l2=5, k=k).fit(make_dataset(ratings), 0)
    np.testing.assert_allclose(
        scorer.weights.toarray(), prune_weights(compute_ease_weights(ratings, 5), k), atol=1e-5
    )


def test_ease_disconnected_titles_have_zero_weight():
    ratings = np.kron(np.eye(2), generate_ratings(1, 30, 10, 0.4, binary=True))
    weights = EASE().fit(make_dataset(ratings), 0).weights.toarray()
    assert weights[:10, :10].any()
    assert not weights[:10, 10:].any()


def test_ease_is_independent_of_thread_count(monkeypatch):
    data = make_dataset(generate_ratings(2, 500, 1200, 0.05, binary=True))
    results = []
    for thread_count in (1, 3):
        monkeypatch.setattr(parallel, "_thread_limit", thread_count)
        results.append(EASE().fit(data, 0).weights.toarray())
    np.testing.assert_array_equal(*results)


def test_ease_small_max_memory_uses_most_popular_titles_and_logs(caplog):
    ratings = generate_ratings(3, 80, 40, 0.2, binary=False)
    with caplog.at_level(logging.INFO, "hiersql"):
        scorer = EASE(l2=5, max_memory=4.1 * 10**2 / 1e9).fit(make_dataset(ratings), 0)
    is_popular = ratings.sum(axis=0) >= np.sort(ratings.sum(axis=0))[-10]
    expected = prune_weights(compute_ease_weights(ratings * is_popular, 5), 100)
    np.testing.assert_allclose(scorer.weights.toarray(), expected, atol=1e-5)
    assert "the 10 most popular" in caplog.text


def test_ease_insufficient_memory_raises(monkeypatch):
    monkeypatch.setattr("hiersql.utils.memory.get_available_memory", lambda: 1000)
    with pytest.raises(HiersqlError, match="smaller max_memory"):
        EASE().fit(make_dataset(np.ones((3, 40))), 0)


def test_ease_singular_gram_matrix_raises():
    with pytest.raises(InvalidArgumentError, match="too small"):
        EASE(l2=0.001).fit(make_dataset(np.full((4, 3), 1024)), 0)
