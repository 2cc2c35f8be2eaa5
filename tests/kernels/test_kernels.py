import numpy as np
import pytest
import reference
from fixtures.matrices import generate_ratings, make_dataset
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.sparse import csr_array

from hiersql.data.dataset import LeaveOneOutBatch
from hiersql.data.key_index import get_indices
from hiersql.kernels import top_k
from hiersql.kernels.csr_builder import coo_to_csr
from hiersql.kernels.jit import jit_no_refcount
from hiersql.kernels.sparse import compute_column_totals
from hiersql.kernels.top_n import ScoreMultipliers
from hiersql.models import get_model_class
from hiersql.models.neighborhood import user_knn_leave_one_out
from hiersql.models.neighborhood.similarity import CosineNorms, compute_row_norms, compute_top_k_product
from hiersql.models.neighborhood.symmetric_similarity import compute_symmetric_top_k
from hiersql.models.neighborhood.weights import WeightMatrix
from hiersql.ranking.ranker import Ranker
from hiersql.ranking.scores import Dense, DotProductScores, make_exclusion_mask, to_sparse_scores
from hiersql.utils import parallel

seeds = st.integers(0, 2**31)


@jit_no_refcount
def select_top_indices(values, indices, k, keys):
    """Call the internal kernel `select_top_k`, and replace each key with its index."""
    key_count = top_k.select_top_k(values, indices, k, top_k.MIN_SCORE, keys)
    for rank in range(key_count):
        keys[rank] = top_k.unpack_index(keys[rank])
    return key_count


def strip_padding(titles):
    return [[title for title in row if title >= 0] for row in titles.tolist()]


@settings(max_examples=200)
@given(seeds, st.integers(0, 3000), st.integers(1, 700), st.sampled_from([2, 50, 10**6]), st.booleans())
def test_select_top_k_matches_full_sort(seed, count, top_n, value_range, is_sorted):
    random = np.random.default_rng(seed)
    values = (random.integers(-value_range, value_range, count) + 0.5).astype(np.float32)
    values = np.sort(values) if is_sorted else values
    values[random.random(count) < 0.2] = np.nan
    keys = top_k.allocate_sort_keys(top_n)
    key_count = select_top_indices(values, np.arange(count, dtype=np.uint32), top_n, keys)
    assert keys[:key_count].tolist() == reference.select_top_n(values, top_n)


@given(seeds, st.sampled_from([64, 1000, 1024]), st.sampled_from([0, 0.01, 1]), st.sampled_from([1, 10]))
def test_wide_sparse_scores_with_boosts_match_full_sort(seed, title_count, boosted_share, top_n):
    random = np.random.default_rng(seed)
    shape = (5, title_count)
    scores = (random.integers(1, 500, shape) * (random.random(shape) < 0.3)).astype(np.float32)
    multipliers = np.where(
        random.random(title_count) < boosted_share, random.choice([0.25, 64, np.nan], title_count), 1
    )
    result = to_sparse_scores(csr_array(scores)).select_top_n(
        make_exclusion_mask(csr_array(shape)), ScoreMultipliers(multipliers[None], 1 / multipliers), top_n
    )
    values = np.where(scores > 0, scores * multipliers, np.nan)
    assert strip_padding(result.title_indices[0]) == [reference.select_top_n(row, top_n) for row in values]


@given(seeds, st.integers(0, 2500), st.sampled_from([1, 40, 300]), st.sampled_from([0, 0.05, 1]))
def test_coo_to_csr_with_shuffled_entries_matches_dense(seed, row_count, column_count, density):
    random = np.random.default_rng(seed)
    dense = (
        random.normal(size=(row_count, column_count)) * (random.random((row_count, column_count)) < density)
    ).astype("f4")
    rows, columns = random.permutation(np.argwhere(dense)).T
    parts = [(rows[mask], columns[mask], dense[rows, columns][mask]) for mask in rows % 3 == np.c_[:3]]
    matrix = coo_to_csr(parts, dense.shape)
    assert matrix.has_sorted_indices and (matrix.toarray() == dense).all()
    sums, counts = compute_column_totals(matrix)
    assert sums == pytest.approx(dense.sum(axis=0, dtype=float))
    assert (counts == (dense != 0).sum(axis=0)).all()


@given(st.lists(st.integers(-20, 20), unique=True), st.lists(st.integers(-40, 40)))
def test_get_indices_returns_index_or_minus_one(known_keys, keys):
    indices = get_indices(np.array(known_keys, np.int32), np.array(keys, np.int32))
    assert indices.tolist() == [known_keys.index(key) if key in known_keys else -1 for key in keys]


@settings(max_examples=150)
@given(
    name=st.sampled_from(["item_knn", "user_knn", "popular"]),
    seed=seeds,
    title_count=st.sampled_from([3, 25, 300]),
    is_binary=st.booleans(),
    k=st.sampled_from([1, 3, 10, 500]),
    weighting=st.booleans(),
    shrink=st.sampled_from([0, 2]),
    recommend_seen=st.booleans(),
    top_n=st.sampled_from([1, 4, 40]),
    extra_candidates=st.sampled_from([0, 5, 1000]),
)
def test_leave_one_out_matches_brute_force(
    name, seed, title_count, is_binary, k, weighting, shrink, recommend_seen, top_n, extra_candidates
):
    ratings = generate_ratings(seed, 70, title_count, min(0.5, 6 / title_count), is_binary)
    training, test = make_dataset(ratings[:60]), make_dataset(ratings[60:], first_user=61)
    params = {} if name == "popular" else {"k": k, "weighting": weighting, "shrink": shrink}
    model = get_model_class(name)(**params)
    betas = [0, 0.5, -0.25]
    # As in a grid search: fit a larger k and truncate it, and rank in two batches that split a user.
    fitted = (model.with_params(k=k + 2) if params else model).fit(training, 0)
    ranker = Ranker(training.popularity, betas, recommend_seen)
    middle = test.ratings.nnz // 2
    parts = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(user_knn_leave_one_out, "get_shortlist_length", lambda k: k + extra_candidates)
        for batch in LeaveOneOutBatch(test, 0, middle), LeaveOneOutBatch(test, middle, test.ratings.nnz):
            scores = fitted.score_leave_one_out(batch)
            parts.append(
                ranker.rank(scores.truncate_neighbors(k) if params else scores, batch, top_n).title_indices
            )
    score = reference.make_scorer(model, ratings[:60])
    popularity = ratings[:60].sum(axis=0, dtype=float)
    for beta, lists in zip(betas, np.concatenate(parts, axis=1), strict=True):
        expected = reference.rank_leave_one_out(
            score, ratings[60:], popularity, top_n, beta=beta, recommend_seen=recommend_seen
        )
        assert strip_padding(lists) == expected


@given(seeds, st.booleans())
def test_leave_one_out_with_signed_weights_and_diagonal_matches_brute_force(seed, recommend_seen):
    ratings = generate_ratings(seed, 10, 30, 0.3, False)
    weights = generate_ratings(seed + 1, 30, 30, 0.3, False) - generate_ratings(seed + 2, 30, 30, 0.3, False)
    data = make_dataset(ratings)
    batch = LeaveOneOutBatch(data, 0, data.ratings.nnz)
    scores = WeightMatrix(csr_array(weights)).score_leave_one_out(batch)
    expected = reference.rank_leave_one_out(
        lambda history: history @ weights,
        ratings,
        data.popularity,
        5,
        beta=0.5,
        recommend_seen=recommend_seen,
    )
    for representation in scores, Dense(scores.to_dense):
        assert (
            strip_padding(
                Ranker(data.popularity, [0.5], recommend_seen).rank(representation, batch, 5).title_indices[0]
            )
            == expected
        )


@given(st.sampled_from(["item_knn", "user_knn", "popular"]), seeds, st.booleans())
def test_rank_titles_for_new_users_matches_brute_force(name, seed, is_binary):
    ratings = generate_ratings(seed, 80, 120, 0.06, is_binary)
    model = get_model_class(name)(beta=0.25, **({} if name == "popular" else {"k": 7}))
    trained = model.train(make_dataset(ratings[:60]), 0)
    score = reference.make_scorer(model, ratings[:60])
    expected = [
        reference.rank_titles(score(row), row, trained.popularity, 6, 0.25)
        for row in ratings[60:].astype(float)
    ]
    assert (
        strip_padding(trained.rank_titles(make_dataset(ratings[60:], first_user=61), 6).title_indices)
        == expected
    )


@given(
    seeds, st.booleans(), st.sampled_from([1, 5, 400]), st.sampled_from([0.004, 0.2]), st.sampled_from([0, 2])
)
def test_symmetric_top_k_matches_full_product(seed, is_binary, k, density, shrink):
    ratings = csr_array(generate_ratings(seed, 300, 300, density, is_binary))
    by_title = ratings.T.tocsr()
    norms = compute_row_norms(by_title)
    expected = compute_top_k_product(
        by_title, ratings, k, np.arange(300), CosineNorms(norms, norms, float(shrink))
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(parallel, "get_thread_count", lambda: 1 + seed % 4)
        np.testing.assert_array_equal(compute_symmetric_top_k(by_title, ratings, k, float(shrink)), expected)


@settings(max_examples=40)
@given(seeds, st.booleans(), st.sampled_from([2, 40]), st.sampled_from([1, 10]), st.booleans())
def test_leave_one_out_with_long_histories_matches_materialized(seed, is_binary, k, top_n, recommend_seen):
    ratings = generate_ratings(seed, 604, 900, 0.08, is_binary)
    training, test = make_dataset(ratings[:600]), make_dataset(ratings[600:], first_user=601)
    batch = LeaveOneOutBatch(test, 3, test.ratings.nnz)
    ranker = Ranker(training.popularity, [0, 1], recommend_seen)
    for name in "user_knn", "item_knn":
        fitted = get_model_class(name)(k=k, shrink=seed % 3).fit(training, 0)
        expected = ranker.rank(fitted.scores(batch.materialized), batch, top_n)
        np.testing.assert_array_equal(ranker.rank(fitted.score_leave_one_out(batch), batch, top_n), expected)


def test_run_parallel_supports_nesting_and_propagates_errors(monkeypatch):
    monkeypatch.setattr(parallel, "get_thread_count", lambda: 3)
    sums = parallel.run_parallel(
        *[lambda: sum(parallel.parallel_for(lambda start, stop: sum(range(start, stop)), 1000))] * 7
    )
    assert sums == [499_500] * 7
    with pytest.raises(IndexError):
        parallel.run_parallel(*[list] * 5, [].pop)


def test_user_knn_excludes_user_from_own_neighbors():
    data = make_dataset([[1, 1, 0], [1, 0, 1]])
    trained = get_model_class("user_knn")(k=1).train(data, 0)
    assert strip_padding(trained.rank_titles(data, 3).title_indices) == [[2], [1]]


@given(seeds)
def test_dot_product_ranking_matches_float64(seed):
    random = np.random.default_rng(seed)
    users, titles = (random.normal(size=(rows, 8)).astype(np.float32) for rows in (20, 200))
    ratings = generate_ratings(seed, 20, 200, 0.1, True)
    data = make_dataset(ratings)
    lists = Ranker(data.popularity, [0.5], False).rank(DotProductScores(users, titles), data, 150)
    exact_scores = users.astype(float) @ titles.T.astype(float)
    expected = [
        reference.rank_titles(*pair, data.popularity, 150, 0.5)
        for pair in zip(exact_scores, ratings, strict=True)
    ]
    assert strip_padding(lists.title_indices[0]) == expected


@given(seeds, st.sampled_from([1, 10, 300]), st.booleans())
def test_dot_product_norm_pruning_matches_dense_ranking(seed, top_n, has_duplicates):
    random = np.random.default_rng(seed)
    users = random.normal(size=(30, 4)).astype(np.float32)
    titles = (random.normal(size=(2000, 4)) * random.pareto(1, (2000, 1))).astype(np.float32)
    titles = titles[random.integers(20, size=2000)] if has_duplicates else titles
    users[0] = titles[5] = 0
    data = make_dataset(generate_ratings(seed, 30, 2000, 0.1, True))
    batch = LeaveOneOutBatch(data, 0, 30)
    scores = DotProductScores(users, titles)
    ranker = Ranker(data.popularity, [0, 1, -1], False)
    for histories in data, batch:
        expected = ranker.rank(Dense(scores.to_dense), histories, top_n)
        np.testing.assert_array_equal(
            ranker.rank(scores, histories, top_n).title_indices, expected.title_indices
        )
