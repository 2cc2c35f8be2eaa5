"""svd, als and funk_svd against dense reference implementations."""

import numpy as np
import pytest
from fixtures.matrices import generate_ratings, make_dataset

from hiersql import HiersqlError
from hiersql.data.dataset import LeaveOneOutBatch
from hiersql.models import get_model_class
from hiersql.models.factorization import svd
from hiersql.models.factorization.als import ALS
from hiersql.models.factorization.funk_svd import FunkSVD
from hiersql.models.factorization.svd import SVD, compute_singular_vectors
from hiersql.utils import parallel

FACTOR_MODELS = ["svd", "als", "funk_svd"]
RATINGS = generate_ratings(0, 60, 40, 0.2, binary=False)
NEW_USER_RATINGS = generate_ratings(1, 20, 40, 0.2, binary=False)


def score_new_users(scorer, ratings):
    return scorer.scores(make_dataset(ratings, first_user=10_000)).to_dense(0, len(ratings))


@pytest.mark.parametrize("shape", [(60, 40), (30, 90), (500, 450), (450, 500)])
def test_svd_scores_match_projection_on_leading_singular_vectors(shape):
    ratings = generate_ratings(2, *shape, 0.2, binary=False)
    histories = generate_ratings(3, 10, shape[1], 0.2, binary=False)
    singular_vectors = np.linalg.svd(ratings.astype(float))[2][:5].T
    scorer = SVD(factors=5).fit(make_dataset(ratings), 0)
    np.testing.assert_allclose(
        score_new_users(scorer, histories), histories @ singular_vectors @ singular_vectors.T, atol=2e-3
    )


@pytest.mark.parametrize("shape", [(500, 450), (450, 500), (50, 45)])
def test_compute_singular_vectors_past_rank_are_zero(shape):
    rows, columns = np.indices(shape)
    ratings = (rows % 3 == columns % 3) * (1 + rows % 3)
    vectors = compute_singular_vectors(make_dataset(ratings).ratings, 8, 0)
    singular_vectors = np.linalg.svd(ratings.astype(float))[2][:3].T
    np.testing.assert_allclose(vectors @ vectors.T, singular_vectors @ singular_vectors.T, atol=1e-6)
    assert not vectors[:, 3:].any()


def test_compute_singular_vectors_in_blocks_is_independent_of_thread_count(monkeypatch):
    monkeypatch.setattr(svd, "_MIN_BLOCK_ENTRIES", 1)
    ratings = generate_ratings(2, 500, 450, 0.2, binary=False)
    results = []
    for thread_count in (1, 3):
        monkeypatch.setattr(parallel, "_thread_limit", thread_count)
        results.append(compute_singular_vectors(make_dataset(ratings).ratings, 5, 0))
    singular_vectors = np.linalg.svd(ratings.astype(float))[2][:5].T
    np.testing.assert_allclose(results[0] @ results[0].T, singular_vectors @ singular_vectors.T, atol=1e-5)
    np.testing.assert_array_equal(*results)


def solve_als_equations(ratings, fixed_vectors, alpha, regularization):
    """Return each row's vector by the normal equations of Hu, Koren and Volinsky."""
    ridge = regularization * np.eye(fixed_vectors.shape[1])
    return np.array(
        [
            np.linalg.solve(
                (fixed_vectors.T * confidence) @ fixed_vectors + ridge,
                (confidence * (row > 0)) @ fixed_vectors,
            )
            for row, confidence in zip(ratings, 1 + alpha * ratings.astype(float), strict=True)
        ]
    )


@pytest.mark.parametrize("factors", [8, 35])
def test_als_fold_in_matches_normal_equations(factors):
    scorer = ALS(factors=factors, alpha=3, regularization=2).fit(make_dataset(RATINGS), 0)
    expected = solve_als_equations(NEW_USER_RATINGS, scorer.title_vectors, 3, 2) @ scorer.title_vectors.T
    np.testing.assert_allclose(score_new_users(scorer, NEW_USER_RATINGS), expected, atol=2e-4)


def test_als_converged_title_vectors_match_normal_equations():
    scorer = ALS(factors=4, alpha=3, regularization=2, sweeps=300).fit(make_dataset(RATINGS), 0)
    np.testing.assert_allclose(
        scorer.title_vectors, solve_als_equations(RATINGS.T, scorer.user_vectors, 3, 2), atol=2e-3
    )


def test_als_default_regularization_is_half_of_confidence_noise_level():
    # 36 ones: four in each of nine rows, and nine in each of four columns.
    assert ALS().fit(make_dataset(np.c_[np.ones((9, 4)), np.zeros(9)]), 0).regularization == 2 + 3


def compute_update_counts(ratings, negatives, title_count):
    """Return each pair's expected updates per epoch: 1 for a rating, else its expected number of negative samples."""
    return np.where(ratings > 0, 1, negatives * (ratings > 0).sum(axis=1, keepdims=True) / title_count)


def solve_weighted_ridge(weights, ratings, fixed_vectors, regularization):
    ridge = regularization * np.eye(fixed_vectors.shape[1])
    return np.array(
        [
            np.linalg.solve((fixed_vectors.T * row_weights) @ fixed_vectors + ridge, row @ fixed_vectors)
            for row_weights, row in zip(weights, ratings, strict=True)
        ]
    )


def test_funk_svd_fold_in_minimizes_expected_loss():
    scorer = FunkSVD(factors=8, negatives=3, regularization=2).fit(make_dataset(RATINGS), 0)
    titles = scorer.title_vectors
    expected = (
        solve_weighted_ridge(
            compute_update_counts(NEW_USER_RATINGS, 3, RATINGS.any(axis=0).sum()), NEW_USER_RATINGS, titles, 2
        )
        @ titles.T
    )
    np.testing.assert_allclose(score_new_users(scorer, NEW_USER_RATINGS), expected, atol=2e-4)


def test_funk_svd_converged_loss_matches_exact_alternating_least_squares():
    weights = compute_update_counts(RATINGS, 3, RATINGS.any(axis=0).sum())

    def compute_loss(users, titles):
        squared_error = (weights * (users @ titles.T - RATINGS) ** 2).sum()
        return squared_error + 2 * ((users**2).sum() + (titles**2).sum())

    titles = np.random.default_rng(0).normal(size=(40, 8))
    for _ in range(50):
        users = solve_weighted_ridge(weights, RATINGS, titles, 2)
        titles = solve_weighted_ridge(weights.T, RATINGS.T, users, 2)
    scorer = FunkSVD(factors=8, negatives=3, regularization=2, epochs=500).fit(make_dataset(RATINGS), 0)
    assert compute_loss(scorer.user_vectors, scorer.title_vectors) == pytest.approx(
        compute_loss(users, titles), rel=0.03
    )


@pytest.mark.parametrize("name", FACTOR_MODELS)
@pytest.mark.parametrize("scale", [1e-3, 1, 1e4])
def test_rank_titles_block_matrix_at_any_scale_returns_missing_title(name, scale):
    data = make_dataset(scale * np.kron(np.eye(2), 1 - np.eye(8)))
    trained = get_model_class(name)(factors=2).train(data, 0)
    assert trained.rank_titles(data, 1).title_indices[:, 0].tolist() == list(range(16))


@pytest.mark.parametrize("name", FACTOR_MODELS)
def test_leave_one_out_fold_in_matches_materialized(name):
    scorer = get_model_class(name)(factors=6).fit(make_dataset(RATINGS), 0)
    data = make_dataset(NEW_USER_RATINGS)
    batch = LeaveOneOutBatch(data, 3, data.ratings.nnz - 2)
    np.testing.assert_allclose(
        scorer.fold_in_leave_one_out(batch), scorer.fold_in(batch.materialized), atol=2e-4
    )


@pytest.mark.parametrize("name", FACTOR_MODELS)
def test_fit_is_independent_of_thread_count(name, monkeypatch):
    data = make_dataset(generate_ratings(4, 5000, 300, 0.03, binary=False))
    scorers = []
    for thread_count in (1, 3):
        monkeypatch.setattr(parallel, "_thread_limit", thread_count)
        scorers.append(get_model_class(name)(factors=8).fit(data, 7))
    np.testing.assert_array_equal(scorers[0].title_vectors, scorers[1].title_vectors)
    np.testing.assert_array_equal(scorers[0].user_vectors, scorers[1].user_vectors)


@pytest.mark.parametrize("name", FACTOR_MODELS)
def test_scores_empty_history_or_unrated_title_are_zero(name):
    ratings = np.array([[1, 1, 0, 0], [1, 0, 1, 0], [0, 1, 1, 0]])
    scorer = get_model_class(name)(factors=50).fit(make_dataset(ratings), 0)
    scores = score_new_users(scorer, [[0, 0, 0, 0], [1, 0, 0, 0], [0, 0, 0, 1]])
    assert np.isfinite(scores).all()
    assert scores[1, 0] > 0
    assert not scores[[0, 2]].any()
    assert not scores[:, 3].any()


@pytest.mark.parametrize("name", FACTOR_MODELS)
def test_fit_insufficient_memory_raises(name, monkeypatch):
    monkeypatch.setattr("hiersql.utils.memory.get_available_memory", lambda: 1000)
    with pytest.raises(HiersqlError, match="fewer factors"):
        get_model_class(name)(factors=16).fit(make_dataset(RATINGS), 0)
