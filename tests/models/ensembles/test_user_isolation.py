"""A user's scores depend only on the scorer and that user's history. Also the ensembles' live member."""

from dataclasses import replace
from datetime import timedelta

import numpy as np
import polars as pl
import pytest
from fixtures.contents import copy_warehouse
from fixtures.event_data import compute_dense_scores, load_event_data
from fixtures.retail import START, load_training_data, make_retail_tables, make_retail_warehouse

from hiersql.data.dataset import MICROSECONDS_PER_DAY
from hiersql.data.key_index import get_indices
from hiersql.models.ensembles.blend import Blend, BlendScorer, SingleMemberScorer
from hiersql.models.ensembles.selector import Selector
from hiersql.models.sequential.next_item import NextItem
from hiersql.models.sequential.word2vec import Word2Vec

PARAMS = {
    "recommend_seen": True,
    "period": 7,
    "members": "repeat+popular(window=7)+item_knn(k=30)+als(factors=8)",
}
SINGLE_MEMBER_BLEND = Blend(**PARAMS).with_params(members="repeat+item_knn(k=1)", candidates=1, periods=1)


@pytest.fixture(scope="module")
def retail_warehouse(tmp_path_factory):
    return make_retail_warehouse(
        tmp_path_factory.mktemp("isolation") / "w.duckdb", *make_retail_tables(users=300)
    )


@pytest.fixture(scope="module")
def data(retail_warehouse):
    return load_training_data(retail_warehouse, Blend())


@pytest.fixture(scope="module")
def appended_data(retail_warehouse, tmp_path_factory):
    """Return the data after later events of u0 and of a new user, whose row comes first."""
    warehouse = copy_warehouse(retail_warehouse, tmp_path_factory.mktemp("appended"))
    rows = [(user, item, START + timedelta(weeks=20)) for user in ("a", "u0") for item in ("p1", "p2")]
    warehouse.load(pl.DataFrame(rows, ["user_id", "item_id", "time"], orient="row"), append=True)
    return load_training_data(warehouse, Blend())


@pytest.mark.parametrize(
    ("model", "is_expected_scorer"),
    [
        pytest.param(
            Blend(**PARAMS, periods=1, candidates=40),
            lambda scorer: isinstance(scorer, BlendScorer),
            marks=pytest.mark.costly,
            id="blend",
        ),
        pytest.param(
            SINGLE_MEMBER_BLEND,
            lambda scorer: isinstance(scorer, SingleMemberScorer),
            marks=pytest.mark.costly,
            id="single_member",
        ),
        pytest.param(Selector(**PARAMS), lambda scorer: scorer.is_classifier_enabled, id="selector"),
        pytest.param(Word2Vec(factors=8), bool, marks=pytest.mark.costly, id="word2vec"),
        pytest.param(NextItem(factors=8, epochs=1), bool, marks=pytest.mark.costly, id="next_item"),
    ],
)
def test_lists_after_other_users_append_are_bit_identical(data, appended_data, model, is_expected_scorer):
    trained = model.train(data, 0)
    assert is_expected_scorer(trained.scorer)
    expected = trained.rank_titles(data, 60)
    rows = get_indices(appended_data.user_keys, data.user_keys)
    actual = trained.rank_titles(appended_data, 60)
    assert (actual.scores[rows[0]] != expected.scores[0]).any()
    np.testing.assert_array_equal(actual.title_indices[rows[1:]], expected.title_indices[1:])
    np.testing.assert_array_equal(actual.scores[rows[1:]], expected.scores[1:])
    for row in (0, 1, 2, 150):
        single_result = trained.rank_titles(appended_data.take_rows(np.array([row])), 60)
        np.testing.assert_array_equal(single_result.scores[0], actual.scores[row])


def test_reference_time_before_last_event_measures_ages_from_that_event(tmp_path):
    data = load_event_data(tmp_path, [("u1", "a", 0), ("u1", "b", 2), ("u2", "a", 1), ("u2", "b", 9)])
    data = data.with_reference_time(data.now - 4 * MICROSECONDS_PER_DAY)
    assert ((data.now - data.events.times) / MICROSECONDS_PER_DAY).tolist() == [5, 3, 8, 0]
    second_user = data.take_rows(np.array([1]))
    assert ((second_user.now - second_user.entry_times[1]) / MICROSECONDS_PER_DAY).tolist() == [8, 0]


def test_repeat_member_measures_ages_from_training_end_or_own_last_event(tmp_path):
    data = load_event_data(tmp_path, [("u1", "a", 0), ("u1", "b", 2), ("u2", "a", 1), ("u2", "b", 9)])
    scorer = Blend(members="repeat(half_life=1)", recommend_seen=True, period=100).train(data, 0).scorer
    assert scorer.training_end == data.now
    scorer = replace(scorer, training_end=data.now - 4 * MICROSECONDS_PER_DAY)
    assert compute_dense_scores(scorer, data) == pytest.approx(0.5 ** np.array([[5, 3], [8, 0]]))


@pytest.mark.costly
def test_live_member_is_best_member_that_sql_scores_from_any_history(data):
    selector = Selector(**PARAMS).with_params(members="item_knn(k=1 beta=4)+repeat+rp3beta(k=30)+popular")
    assert selector.train(data, 0).scorer.get_live_member().model.name == "rp3beta"
    assert selector.with_params(members="repeat+popular+svd").train(data, 0).scorer.get_live_member() is None
    scorer = SINGLE_MEMBER_BLEND.train(data, 0).scorer
    assert [scorer.members[0].model.name, scorer.get_live_member().model.name] == ["repeat", "item_knn"]


def test_live_member_of_nested_ensemble_is_resolved(tmp_path):
    data = load_event_data(tmp_path, [("u1", "a", 0), ("u1", "b", 2), ("u2", "a", 1), ("u2", "b", 9)])
    inner = Selector(members="popular+user_knn", period=100)
    scorer = Blend(members=("popular", inner), period=100).train(data, 0).scorer
    assert scorer.get_live_member().model.name == "user_knn"
