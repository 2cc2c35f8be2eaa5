"""The blend's features against their formulas."""

from datetime import timedelta
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
from fixtures.matrices import generate_ratings, make_dataset
from fixtures.retail import CUTOFF, START, load_training_data, make_retail_tables, make_retail_warehouse
from scipy.sparse import csr_array

from hiersql.data.dataset import MICROSECONDS_PER_DAY
from hiersql.kernels.sparse_dense import apply_matrices
from hiersql.models.ensembles.blend import Blend
from hiersql.models.ensembles.features.cooccurrence import CooccurrenceFeatures, truncate_rows
from hiersql.models.ensembles.features.graph_filter import GraphFilterFeatures
from hiersql.models.ensembles.features.hierarchy import HierarchyFeatures, select_informative_levels
from hiersql.models.ensembles.features.low_rank import LowRankFeatures
from hiersql.models.ensembles.features.randomized_svd import estimate_svd
from hiersql.models.ensembles.features.siblings import SiblingFeatures
from hiersql.models.ensembles.features.transition_graph import TransitionGraphFeatures
from hiersql.models.ensembles.features.transition_paths import TransitionPathFeatures
from hiersql.models.ensembles.features.transitions import TransitionFeatures, count_title_transitions
from hiersql.models.ensembles.features.user_history import UserHistoryFeatures

BLEND = Blend(recommend_seen=True)


def compute_all_title_features(extractor, data):
    title_indices = np.tile(np.arange(len(data.title_keys), dtype=np.int32), (len(data), 1))
    return extractor.compute_features(data, title_indices)


def load_baskets(warehouse, baskets_by_user):
    rows = [
        (user, item, START + timedelta(days=day))
        for user, baskets in baskets_by_user.items()
        for day, basket in enumerate(baskets)
        for item in basket
    ]
    warehouse.load(pl.DataFrame(rows, ["user_id", "item_id", "time"], orient="row"))
    return load_training_data(warehouse, BLEND)


def test_transition_features_weight_successors_by_inverse_squared_distance(warehouse):
    data = load_baskets(warehouse, {"u1": "abcd", "u2": "ac", "u3": "da"})
    extractor = TransitionFeatures.fit(count_title_transitions(data, 0))
    counts = np.array([[0, 1, 1 / 4 + 1, 1 / 9], [0, 0, 1, 1 / 4], [0, 0, 0, 1], [1, 0, 0, 0]])
    expected = counts / (counts.sum(axis=1, keepdims=True) + 2)
    assert extractor.transition_probabilities.toarray() == pytest.approx(expected, rel=1e-4)
    scores = compute_all_title_features(extractor, data)["follows_recent_plain"]
    assert scores[2] == pytest.approx(expected[0] + 0.5 ** (1 / 4) * expected[3], rel=1e-4)


def test_transition_path_features_match_matrix_powers(warehouse):
    data = load_baskets(warehouse, {"u1": "ab", "u2": "bc", "u3": "cd", "u4": "ab", "u5": "ca"})
    features = compute_all_title_features(TransitionPathFeatures.fit(count_title_transitions(data, 0)), data)
    counts = np.array([[0, 2, 0, 0], [0, 0, 1, 0], [1, 0, 0, 1], [0, 0, 0, 0]])
    last_titles = [1, 2, 3, 1, 0]
    for direction, matrix in (("forward", counts), ("backward", counts.T)):
        steps = matrix / (matrix.sum(axis=1, keepdims=True) + 1)
        assert features[f"path_1_{direction}_last"] == pytest.approx(np.log1p(matrix)[last_titles])
        assert features[f"path_2_{direction}_last"] == pytest.approx((steps @ steps)[last_titles])
    degrees = (counts + counts.T).sum(axis=1) + 3
    normalized = (counts + counts.T) / np.sqrt(np.outer(degrees, degrees))
    first_weight = 0.5 ** (1 / 1.6)
    history = np.array([first_weight, 1, 0, 0]) / (1 + first_weight)
    assert features["path_2_undirected_recent"][0] == pytest.approx(
        history @ normalized @ normalized, abs=1e-6
    )


def test_transition_graph_positions_solve_ridge_regression_on_transitions(warehouse):
    data = load_baskets(warehouse, {"u1": "ab", "u2": "bc", "u3": "cd", "u4": "ab", "u5": "ca"})
    extractor = TransitionGraphFeatures.fit(count_title_transitions(data, 0), [], 0)
    design = np.array([[-1, 1, 0, 0], [0, -1, 1, 0], [0, 0, -1, 1], [-1, 1, 0, 0], [1, 0, -1, 0]])
    expected = np.linalg.solve(design.T @ design + 2 * np.eye(4), design.sum(axis=0))
    features = compute_all_title_features(extractor, data)
    assert features["position"][0] == pytest.approx(expected, abs=1e-4)
    assert features["position_gap_last"][0] == pytest.approx(expected - expected[1], abs=0.03)


@pytest.mark.parametrize("shares_segment", [False, True])
def test_transition_graph_embeddings_relate_titles_through_paths_and_segments(warehouse, shares_segment):
    data = load_baskets(warehouse, {"u1": "ba", "u2": "bc", "u3": "de"})
    segments = [csr_array(np.array([[1, 0, 0, 1, 0]], np.float32).T)] * shares_segment
    extractor = TransitionGraphFeatures.fit(count_title_transitions(data, 0), segments, 0)
    cosines = compute_all_title_features(extractor, data)["embedding_1_last"][0]
    assert cosines[2] > 0.6
    assert (cosines[3] > 0.3) == shares_segment


def test_sibling_features_match_cosines_within_segments():
    ratings = generate_ratings(3, 40, 30, 0.3, binary=True)
    data = make_dataset(ratings)
    title_segments = np.eye(5, 4, dtype=np.float32)[np.arange(30) % 5]
    lengths = ratings.sum(axis=1, keepdims=True)
    weighted = ratings * np.sqrt(lengths.mean() / np.maximum(lengths, 1))
    norms = np.linalg.norm(weighted, axis=0)
    cosines = weighted.T @ weighted / (np.outer(norms, norms) + 3) * (title_segments @ title_segments.T)
    np.fill_diagonal(cosines, 0)
    features = compute_all_title_features(SiblingFeatures.fit(data, csr_array(title_segments), None), data)
    assert features["siblings_long_plain"] == pytest.approx(np.log1p(ratings) @ cosines, abs=1e-5)


def test_select_informative_levels_drops_root_and_rare_levels():
    user_counts = np.array([1000, *[1] * 99])
    titles = np.arange(100)[:, None]
    groups = {
        "root": titles >= 0,
        "halves": titles % 2 == [0, 1],
        "one segment": titles >= 50,
        "rare": titles == [1, 2],
        "rare but popular": titles == [0],
    }
    data = SimpleNamespace(
        groups={level: csr_array(matrix) for level, matrix in groups.items()},
        user_counts=user_counts,
        ratings=SimpleNamespace(nnz=user_counts.sum()),
    )
    assert list(select_informative_levels(data)) == ["halves", "one segment", "rare but popular"]


def test_cooccurrence_features_match_dense_formulas():
    ratings = generate_ratings(1, 40, 30, 0.3, binary=True)
    data = make_dataset(ratings)
    extractor = CooccurrenceFeatures.fit(data, None)
    features = compute_all_title_features(extractor, data)
    similarities = extractor.title_similarities.toarray()
    history_lengths = np.maximum(ratings.sum(axis=1), 1)
    user_counts = np.maximum(ratings.sum(axis=0), 1)
    cosines = (
        (ratings / np.sqrt(user_counts)) @ ratings.T / np.sqrt(np.outer(history_lengths, history_lengths))
    )
    np.fill_diagonal(cosines, 0)
    square_sums = cosines**2 @ ratings
    expected = {
        "near_titles_sum_plain": ratings @ similarities,
        "near_titles_strongest_plain": (ratings[:, :, None] * similarities).max(axis=1),
        "near_titles_back_plain": ratings @ similarities.T / np.maximum(similarities.sum(axis=1), 1e-9),
        "near_users_strongest_plain": (cosines[:, :, None] * ratings).max(axis=1),
        "near_users_squares": square_sums / np.maximum(square_sums.max(axis=1, keepdims=True), 1e-9),
    }
    for name, values in expected.items():
        assert features[name] == pytest.approx(values, abs=1e-5), name


@pytest.mark.parametrize("max_length", [1, 7, 40])
def test_truncate_rows_with_ties_keeps_max_length_largest(max_length):
    values = np.random.default_rng(0).integers(0, 4, (20, 30))
    truncated = truncate_rows(make_dataset(values).ratings, max_length).toarray()
    np.testing.assert_array_equal(np.sort(truncated)[:, -max_length:], np.sort(values)[:, -max_length:])
    assert (np.count_nonzero(truncated, axis=1) <= max_length).all()


def generate_low_rank_ratings(rank):
    """Return 64 users, each with one of `rank` histories, so that a randomized SVD of that rank is exact."""
    return generate_ratings(2, rank, 70, 0.4, binary=True)[np.arange(64) % rank]


def compute_exact_svd(ratings, popularity_exponent):
    weighted = ratings * (ratings.sum(axis=0) + 3.0) ** -popularity_exponent
    return np.linalg.svd(weighted / np.linalg.norm(weighted, axis=1, keepdims=True), full_matrices=False)


def test_low_rank_features_match_ridge_solution():
    ratings = generate_low_rank_ratings(10)
    data = make_dataset(ratings)
    left_vectors, singular_values, _ = compute_exact_svd(ratings, 0.25)
    shrinkage = singular_values**2 / (singular_values**2 + singular_values[4] ** 2)
    expected = (left_vectors * shrinkage) @ left_vectors.T @ ratings
    features = compute_all_title_features(LowRankFeatures.fit(data, None, 0), data)
    assert features["taste_ever_plain"] == pytest.approx(expected, abs=1e-3)


def test_graph_filter_features_match_dense_filter():
    ratings = generate_low_rank_ratings(4)
    data = make_dataset(ratings)
    left_vectors, singular_values, right_vectors = compute_exact_svd(ratings, 0.5)
    response = singular_values**2 / (singular_values**2 + 0.3 * np.median(singular_values[:4] ** 2))
    expected = (left_vectors * singular_values * response) @ right_vectors * np.sqrt(ratings.sum(axis=0) + 3)
    features = compute_all_title_features(GraphFilterFeatures.fit(data, 512, 0), data)
    assert features["filter_plain"] == pytest.approx(expected, abs=5e-3)


def test_estimate_svd_of_noisy_matrix_finds_leading_singular_values():
    ratings = generate_ratings(4, 64, 70, 0.05, binary=True) + 2 * generate_low_rank_ratings(5)
    svd = estimate_svd(csr_array(ratings), 40, 0)
    assert svd.eigenvalues[:5] == pytest.approx(np.linalg.svd(ratings)[1][:5] ** 2, rel=1e-4)
    assert svd.left_vectors.T @ svd.left_vectors == pytest.approx(np.eye(40), abs=1e-2)


@pytest.mark.parametrize("column_count", [1, 32, 70])
def test_apply_matrices_matches_dense_product(column_count):
    first, second = generate_ratings(0, 20, 30, 0.2, False), generate_ratings(1, 10, 20, 0.2, False)
    dense = np.random.default_rng(0).standard_normal((30, column_count))
    product = apply_matrices([csr_array(first), csr_array(second)], dense)
    assert product == pytest.approx(second @ first @ dense, abs=1e-4)


def test_history_and_hierarchy_features_match_interactions(tmp_path):
    interactions, items, users = make_retail_tables(users=300)
    data = load_training_data(
        make_retail_warehouse(tmp_path / "retail.duckdb", interactions, items, users), BLEND, before=CUTOFF
    )
    first_user = data.take_rows(np.array([0]))
    period_microseconds = 7 * MICROSECONDS_PER_DAY
    features = compute_all_title_features(UserHistoryFeatures(period_microseconds), first_user)
    features |= compute_all_title_features(
        HierarchyFeatures.fit(data, data.groups, period_microseconds), first_user
    )
    history = interactions.filter(pl.col("time") < CUTOFF, user_id="u0")
    by_aisle = (
        history.join(items, on="item_id").group_by("aisle").agg(item_count=pl.col("item_id").n_unique())
    )
    by_item = history.group_by("item_id").agg(
        event_count=pl.len(), age_weeks=(CUTOFF - pl.col("time").max()) / timedelta(weeks=1)
    )
    expected = items.join(by_aisle, "aisle", "left").join(by_item, "item_id", "left").sort("item_id")
    assert features["own_count"][0] == pytest.approx(expected["event_count"].to_numpy(), nan_ok=True)
    assert features["own_last"][0] == pytest.approx(expected["age_weeks"].to_numpy(), nan_ok=True)
    assert features["aisles.aisle_titles"][0] == pytest.approx(expected["item_count"].fill_null(0).to_numpy())
