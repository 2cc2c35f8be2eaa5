"""The cap on long histories and baskets, which these tests lower to 8 titles."""

import numpy as np
import polars as pl
import pytest
import reference
from fixtures.matrices import generate_ratings, make_dataset, to_interactions
from scipy.sparse import csr_array

from hiersql.data import long_rows
from hiersql.data.dataset import LeaveOneOutBatch
from hiersql.models.configs import create_config

TITLE_COUNT = 16
# 8² / 16 titles: the centres of four equal intervals.
SAMPLED_TITLES = [2, 6, 10, 14]


@pytest.fixture
def ratings(monkeypatch):
    """Ratings in which the first and the last user have every title, and no other has more than 8."""
    monkeypatch.setattr(long_rows, "MAX_ROW_LENGTH", 8)
    matrix = np.minimum(generate_ratings(0, 30, TITLE_COUNT, 0.4, binary=False) / 3, 1)
    matrix *= np.cumsum(matrix > 0, axis=1) <= 8
    matrix[[0, -1]] = np.random.default_rng(1).uniform(0.1, 1, (2, TITLE_COUNT))
    return matrix[matrix.any(axis=1)]


def sample_crawlers(ratings):
    sampled = ratings.copy()
    sampled[[0, -1]] *= np.isin(np.arange(TITLE_COUNT), SAMPLED_TITLES)
    return sampled


def test_cap_rows_keeps_rows_up_to_the_cap_and_shrinks_longer_ones():
    lengths = np.array([0, 5000, 5001, 10_000, 40_000])
    matrix = csr_array(np.arange(40_000) < lengths[:, None])
    capped = long_rows.cap_rows(matrix)
    assert np.diff(capped.indptr).tolist() == [0, 5000, 4999, 2500, 625]
    assert capped[[4]].indices.tolist() == list(range(32, 40_000, 64))
    short_rows = matrix[:2]
    assert long_rows.cap_rows(short_rows) is short_rows


@pytest.mark.parametrize("name", ["item_knn", "rp3beta", "ease", "user_knn"])
def test_fit_with_crawler_equals_fit_on_its_sample(ratings, name):
    model, histories = create_config(name, {}), make_dataset(ratings, first_user=100)
    actual, expected = (
        model.fit(make_dataset(matrix), 0).scores(histories).to_dense(0, len(ratings))
        for matrix in (ratings, sample_crawlers(ratings))
    )
    assert expected.any()
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.costly
def test_association_counts_only_the_sample_of_a_long_basket(ratings, warehouse):
    warehouse.load(to_interactions(ratings > 0).with_columns(basket=pl.col("user")))
    warehouse.train("cart", "association", set={"min_baskets": 1})
    is_bought = (sample_crawlers(ratings) > 0).astype(int)
    rules = warehouse.sql("SELECT id, other_id, basket_count FROM association_rules").rows()
    assert rules
    for item_id, other_id, basket_count in rules:
        assert basket_count == is_bought[:, int(item_id[1:])] @ is_bought[:, int(other_id[1:])]


@pytest.mark.parametrize("name", ["item_knn", "user_knn", "svd", "als"])
def test_leave_one_out_holds_out_the_sample_from_the_whole_history(ratings, name):
    scorer = create_config(name, {}).fit(make_dataset(ratings[1:-1], first_user=1000), 0)
    users, titles = (indices[1:] for indices in np.nonzero(sample_crawlers(ratings)))
    histories = ratings[users]
    histories[np.arange(len(users)), titles] = 0
    batch = LeaveOneOutBatch(make_dataset(ratings), 1, len(users) + 1)
    np.testing.assert_allclose(
        scorer.score_leave_one_out(batch).to_dense(0, len(users)),
        scorer.scores(make_dataset(histories)).to_dense(0, len(users)),
        atol=2e-3 if name == "als" else 1e-5,
    )


@pytest.mark.costly
@pytest.mark.parametrize("name", ["item_knn", "user_knn"])
def test_evaluate_and_sql_with_crawlers_match_brute_force(ratings, warehouse, caplog, name):
    ratings[0, [1, 3, 5, 7, 9, 11]] = 0  # 10 titles remain, of which 8² / 10 are held out
    held_out_titles = [0, 4, 6, 10, 13, 15]
    model = create_config(name, {"k": 5, "min_portion": 0})
    warehouse.load(to_interactions(ratings))
    metrics = warehouse.evaluate(model, top_n=3, test_users=["u000"])
    assert "more than 8 titles" in caplog.text
    score = reference.make_scorer(model, sample_crawlers(ratings)[1:])
    lists = reference.rank_leave_one_out(score, ratings[:1], ratings[1:].sum(axis=0), 3)
    lists_by_title = dict(zip(np.flatnonzero(ratings[0]), lists, strict=True))
    expected_recall = np.mean([title in lists_by_title[title] for title in held_out_titles])
    assert 0 < expected_recall < 1
    assert metrics.filter(subset="all", metric="recall")["value"].item() == pytest.approx(expected_recall)
    warehouse.train("home", model)
    for user_id in "u000", "u003":
        served = warehouse.sql("SELECT id FROM recommend('home', $user, n := 4)", user=user_id)["id"]
        assert served.to_list() == warehouse.recommend("home", user=user_id, top_n=4)["id"].to_list()
