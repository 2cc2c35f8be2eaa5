"""word2vec and next_item, on sequences whose next title is known."""

import numpy as np
import pytest
from fixtures.event_data import compute_dense_scores, load_event_data

from hiersql import HiersqlError
from hiersql.data.dataset import LeaveOneOutBatch
from hiersql.models.sequential import next_item
from hiersql.models.sequential.next_item import NextItem
from hiersql.models.sequential.sequences import build_baskets, sum_recent_vectors
from hiersql.models.sequential.word2vec import Word2Vec, build_sentences
from hiersql.utils import parallel, timeout

CYCLE_COUNT = 4
CYCLE_LENGTH = 8
MODELS = [
    Word2Vec(factors=16, epochs=100, recent=2),
    NextItem(factors=31),
    NextItem(factors=31, word2vec=False),
]


@pytest.fixture(scope="module")
def cycle_data(tmp_path_factory):
    """Each user has four consecutive titles of one cycle. A title's index is `cycle * CYCLE_LENGTH + position`."""
    rows = [
        (f"u{user:03}", f"{user % CYCLE_COUNT}-{(user // CYCLE_COUNT + day) % CYCLE_LENGTH}", day)
        for user in range(640)
        for day in range(4)
    ]
    return load_event_data(tmp_path_factory.mktemp("cycle_data"), rows)


@pytest.fixture(scope="module")
def trained_models(cycle_data):
    return [model.train(cycle_data, 0) for model in MODELS]


@pytest.fixture(scope="module")
def basket_data(tmp_path_factory):
    """Each string is one day's basket, with a character per title."""
    baskets_by_user = {"u": ["a", "a", "bc", "d", "a"], "v": ["a", "e"]}
    rows = [
        (user, item, day)
        for user, baskets in baskets_by_user.items()
        for day, basket in enumerate(baskets)
        for item in basket
    ]
    return load_event_data(tmp_path_factory.mktemp("basket_data"), rows)


def test_build_sentences_collapses_repeats_and_shuffles_baskets(basket_data):
    corpora = [build_sentences(build_baskets(basket_data), seed) for seed in range(20)]
    assert {tuple(tokens) for tokens, _ in corpora} == {(0, 1, 2, 3, 0, 0, 4), (0, 2, 1, 3, 0, 0, 4)}
    assert {tuple(offsets) for _, offsets in corpora} == {(0, 5, 7)}


def test_word2vec_title_below_min_count_gets_zero_vector(tmp_path):
    rows = [(user, item, day) for user in ("abd", "cad", "dac") for day, item in enumerate(user)]
    baskets = build_baskets(load_event_data(tmp_path, rows))
    vectors = Word2Vec(factors=4, min_count=2).compute_title_vectors(baskets, 0)
    assert vectors.any(axis=1).tolist() == [True, False, True, True]


def test_word2vec_expired_deadline_raises(cycle_data):
    baskets = build_baskets(cycle_data)
    with timeout.set_timeout(-1), pytest.raises(timeout.DeadlineExceededError):
        MODELS[0].compute_title_vectors(baskets, 0)


@pytest.mark.parametrize(("recent_count", "expected_titles"), [(1, "a"), (2, "ad"), (3, "abcd"), (9, "abcd")])
def test_sum_recent_vectors_counts_distinct_titles_and_whole_baskets(
    basket_data, recent_count, expected_titles
):
    sums = sum_recent_vectors(basket_data, np.eye(5, dtype=np.float32), recent_count)
    assert sums[0].tolist() == [title in expected_titles for title in "abcde"]


@pytest.mark.parametrize(
    ("steps", "histories"), [([1, 2, 3, 5], ["a", "abc", "abcd", "a"]), ([2, 5], ["abc", "a"])]
)
def test_compute_prefix_vectors_includes_only_earlier_titles(basket_data, steps, histories):
    vectors = next_item.compute_prefix_vectors(
        basket_data, build_baskets(basket_data), np.array(steps), np.eye(5)
    )
    assert vectors.tolist() == [[title in history for title in "abcde"] for history in histories]


def test_word2vec_scores_match_cosines_with_recent_titles(cycle_data, trained_models):
    vectors = trained_models[0].scorer.title_vectors
    recent = vectors[2] + vectors[3]
    cosines = vectors @ recent / np.linalg.norm(vectors, axis=1) / np.linalg.norm(recent)
    np.testing.assert_allclose(
        compute_dense_scores(trained_models[0].scorer, cycle_data)[0], cosines, atol=1e-6
    )


def test_word2vec_cycle_data_recommends_titles_of_same_cycle(cycle_data, trained_models):
    recommended_cycles = trained_models[0].rank_titles(cycle_data, 4).title_indices // CYCLE_LENGTH
    assert (recommended_cycles == np.arange(len(cycle_data))[:, None] % CYCLE_COUNT).all()


@pytest.mark.parametrize("model_index", [1, 2])
def test_next_item_cycle_data_predicts_next_title(cycle_data, trained_models, model_index):
    users = np.arange(len(cycle_data))
    expected_titles = users % CYCLE_COUNT * CYCLE_LENGTH + (users // CYCLE_COUNT + 4) % CYCLE_LENGTH
    assert (
        trained_models[model_index].rank_titles(cycle_data, 1).title_indices[:, 0] == expected_titles
    ).mean() > 0.9


def test_next_item_word2vec_false_omits_word2vec_input(trained_models):
    assert [len(trained.scorer.weights[0]) for trained in trained_models[1:]] == [3 * 31, 2 * 31]


def test_leave_one_out_fold_in_matches_materialized(cycle_data, trained_models):
    batch = LeaveOneOutBatch(cycle_data, 2, 50)
    for trained in trained_models:
        np.testing.assert_allclose(
            trained.scorer.fold_in_leave_one_out(batch), trained.scorer.fold_in(batch.materialized), atol=1e-5
        )


def test_scores_empty_history_are_zero(cycle_data, trained_models):
    empty_data = cycle_data.filter_entries(np.zeros(cycle_data.ratings.nnz, bool))
    assert not any(compute_dense_scores(trained.scorer, empty_data).any() for trained in trained_models)


def test_fit_is_independent_of_thread_count(cycle_data, trained_models, monkeypatch):
    monkeypatch.setattr(parallel, "_thread_limit", 3)
    for trained in trained_models[:2]:
        np.testing.assert_array_equal(
            trained.model.fit(cycle_data, 0).user_vectors, trained.scorer.user_vectors
        )


@pytest.mark.parametrize("model", MODELS[:2])
def test_fit_without_times_raises(tmp_path, model):
    with pytest.raises(HiersqlError, match="time column"):
        model.fit(load_event_data(tmp_path, [("u", "a"), ("u", "b")]), 0)


def test_next_item_single_basket_histories_raise(tmp_path):
    with pytest.raises(HiersqlError, match="different times"):
        NextItem().fit(load_event_data(tmp_path, [("u", "a", 0), ("u", "b", 0)]), 0)
