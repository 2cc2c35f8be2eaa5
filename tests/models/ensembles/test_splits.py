"""The ensembles' validation splits and NDCG, and their parity with the evaluator's SQL."""

from dataclasses import asdict, replace
from datetime import timedelta
from itertools import islice
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
from fixtures import protocol_splits
from fixtures.event_data import load_event_data
from fixtures.matrices import make_dataset
from fixtures.retail import load_training_data, make_retail_tables, make_retail_warehouse
from polars.testing import assert_frame_equal

import hiersql
from hiersql import HiersqlError
from hiersql.data.dataset import MICROSECONDS_PER_DAY
from hiersql.data.key_index import get_indices
from hiersql.datasets.loader import to_datetime
from hiersql.datasets.source import DataSource
from hiersql.evaluation.protocols import LeaveLastOut, Replay
from hiersql.evaluation.splitter_factory import create_splitter, create_validation_splitter
from hiersql.ingest import ReadOptions
from hiersql.models.ensembles.blend import Blend
from hiersql.models.ensembles.grouped_holdout import sample_holdout_groups
from hiersql.models.ensembles.splits import draw_request_times
from hiersql.ranking.constraints import RankingConstraints
from hiersql.recommender import Recommender

PERIOD = timedelta(days=7)
RATING_PARAMS = {"aggregation": "log", "c": 1, "max_val": 1, "min_portion": 0.5}
ID_COLUMNS = ["user_id", "kind", "id"]


@pytest.fixture(scope="module")
def tables():
    """Return retail data in which every fifth interaction has a portion below `min_portion`."""
    interactions, items, users = make_retail_tables(users=90)
    portion = pl.when(pl.int_range(pl.len()) % 5 == 0).then(0.2).otherwise(1.0)
    return interactions.with_columns(portion=portion), items, users


@pytest.fixture(scope="module", params=["full_catalog", "delisted_items"])
def retail_warehouse(request, tmp_path_factory, tables):
    warehouse = make_retail_warehouse(tmp_path_factory.mktemp("splits") / "retail.duckdb", *tables)
    if request.param == "delisted_items":
        _, items, _ = tables
        # Every third item, and all items of the aisle a1.
        warehouse.load(
            items=items.filter(pl.int_range(pl.len()) % 3 > 0, pl.col("aisle") != "a1"), replace=True
        )
        assert not load_training_data(warehouse, Blend()).is_available.all()
    return warehouse


def to_id_frame(warehouse, data, rows, title_indices, **columns):
    """Return `columns` beside the user_id, kind and id of each pair of `rows` and `title_indices`."""
    keys = pl.DataFrame(
        {"user_key": data.user_keys[rows], "title_key": data.title_keys[title_indices], **columns}
    )
    users = warehouse.sql("SELECT user_key, user_id FROM _hiersql.user_keys")
    titles = warehouse.sql("SELECT title_key, kind, id FROM _hiersql.titles")
    return keys.join(users, on="user_key").join(titles, on="title_key").select(*ID_COLUMNS, *columns)


def to_rating_frame(warehouse, data, matrix):
    entries = matrix.tocoo()
    return to_id_frame(warehouse, data, entries.row, entries.col, rating=entries.data)


@pytest.mark.costly
@pytest.mark.parametrize("recommend_seen", [False, True])
@pytest.mark.parametrize("target", ["items", "aisles"])
def test_time_splits_match_sql_ratings_and_test_set(retail_warehouse, tables, target, recommend_seen):
    blend = Blend(holdout="time", period=PERIOD.days, recommend_seen=recommend_seen, min_portion=0.5)
    data = load_training_data(retail_warehouse, blend, target)
    splits = list(islice(blend.iter_validation_splits(data, 0), 2))
    assert len(splits) == 2
    cutoff, until = tables[0]["time"].max() - PERIOD, None
    for split in splits:
        expected_ratings = retail_warehouse.sql(
            "FROM ratings($name, min_portion := 0.5, before := $start_time)", name=target, start_time=cutoff
        )
        expected_ground_truth = retail_warehouse.sql(
            "FROM test_set($name, $start_time, until := $end_time, recommend_seen := $seen, min_portion := 0.5)",
            name=target,
            start_time=cutoff,
            end_time=until,
            seen=recommend_seen,
        )
        ratings = to_rating_frame(retail_warehouse, data, split.train.ratings)
        ground_truth = to_rating_frame(retail_warehouse, data, split.validation.ground_truth)
        assert_frame_equal(ratings.sort(ID_COLUMNS), expected_ratings.sort(ID_COLUMNS), check_dtypes=False)
        assert sorted(ground_truth[ID_COLUMNS].rows()) == sorted(expected_ground_truth[ID_COLUMNS].rows())
        cutoff, until = cutoff - PERIOD, cutoff


@pytest.mark.costly
@pytest.mark.parametrize(
    "model",
    [hiersql.Popular(), hiersql.Repeat(), hiersql.ItemKNN(k=5), hiersql.SVD(factors=8)],
    ids=lambda model: model.name,
)
def test_ndcg_served_lists_match_sql_score_lists(retail_warehouse, tmp_path, model):
    blend = Blend(period=PERIOD.days, recommend_seen=model.recommend_seen)
    train, users = next(blend.iter_validation_splits(load_training_data(retail_warehouse, blend), 0))
    users = users.take_rows(users.get_rows_with_labels())
    trained = model.train(train, 0)
    title_indices = trained.rank_titles(users.histories, 40).title_indices
    constraints = RankingConstraints().restrict_to(train.is_available)
    served = Recommender.from_dataset(trained, train).recommend(users.histories, constraints, 40)
    rows = get_indices(users.histories.user_keys, served["user_key"].to_numpy())
    columns = get_indices(train.title_keys, served["title_key"].to_numpy())
    lists = to_id_frame(retail_warehouse, users.histories, rows, columns, rank=served["rank"])
    lists.write_parquet(tmp_path / "lists.parquet")
    to_rating_frame(retail_warehouse, users.histories, users.ground_truth).write_parquet(
        tmp_path / "relevant.parquet"
    )
    query = """
        WITH model_lists AS (FROM read_parquet($lists_path)), relevant_titles AS (FROM read_parquet($relevant_path))
        SELECT value FROM score_lists('model_lists', 'relevant_titles', n := $list_length) WHERE metric = 'ndcg'
    """
    paths = {
        "lists_path": str(tmp_path / "lists.parquet"),
        "relevant_path": str(tmp_path / "relevant.parquet"),
    }
    # Users have up to six relevant titles, so 2 truncates the ideal DCG. At 40, the fallback fills lists of `repeat`.
    for top_n in (2, 40):
        expected = retail_warehouse.sql(query, list_length=top_n, **paths).item()
        assert users.compute_ndcg(title_indices, top_n).mean() == pytest.approx(expected, abs=1e-8)
    assert expected > 0


@pytest.fixture(scope="module")
def request_warehouse(tmp_path_factory):
    return protocol_splits.load_warehouse(
        tmp_path_factory.mktemp("requests") / "w.duckdb", protocol_splits.get_interactions()
    )


def assert_data_equal(actual, expected, now):
    """Compare all that a model reads, for the users of `expected` at the reference time `now`."""
    expected = expected.with_reference_time(now)
    actual = actual.take_rows(get_indices(actual.user_keys, expected.user_keys))
    assert actual.now == expected.now
    assert (actual.ratings != expected.ratings).nnz == (actual.seen != expected.seen).nnz == 0
    np.testing.assert_equal(asdict(actual.events), asdict(expected.events))


def assert_split_matches_fold(split, fold):
    assert split.train.ratings.nnz == fold.train.ratings.nnz
    # A splitter's `now` also counts the interactions that give no rating, which a model does not receive.
    now = fold.train.events.times.max()
    assert_data_equal(split.train, fold.train.drop_empty_rows(), now)
    users = split.validation.take_rows(split.validation.get_rows_with_labels())
    np.testing.assert_array_equal(users.histories.user_keys, fold.test.user_keys)
    assert_data_equal(users.histories, fold.test, now)
    assert (users.ground_truth.sign() != fold.ground_truth_matrix).nnz == 0


@pytest.mark.costly
@pytest.mark.parametrize("recommend_seen", [False, pytest.param(True, marks=pytest.mark.costly)])
def test_replay_splits_match_replay_splitter_at_same_request_times(
    request_warehouse, monkeypatch, recommend_seen
):
    blend = Blend(period=60, recommend_seen=recommend_seen, **RATING_PARAMS)
    source, data = DataSource(request_warehouse.store), load_training_data(request_warehouse, blend, "shows")
    cutoffs = [to_datetime(data.now) - timedelta(days=days) for days in (60, 120)]
    windows = [(cutoffs[0], None), (cutoffs[1], cutoffs[0])]
    folds = [
        create_splitter(
            source, "shows", Replay(cutoff=cutoff, horizon=until and until - cutoff), 0, {}, ReadOptions()
        ).create_folds(source, blend)[0]
        for cutoff, until in windows
    ]
    requests = (fold.requests.sort("user_key") for fold in folds)

    def get_splitter_request_times(data, cutoff, rng):
        rows, _ = draw_request_times(data, cutoff, rng)
        expected = next(requests)
        assert sorted(data.user_keys[rows]) == expected["user_key"].to_list()
        request_rows = get_indices(expected["user_key"].to_numpy(), data.user_keys[rows])
        return rows, expected["request_time"].dt.epoch("us").to_numpy()[request_rows]

    monkeypatch.setattr("hiersql.models.ensembles.splits.draw_request_times", get_splitter_request_times)
    for split, fold in zip(islice(blend.iter_validation_splits(data, 0), 2), folds, strict=True):
        assert_split_matches_fold(split, fold)
    assert (folds[1].test.history_lengths == 0).any()


def test_draw_request_times_is_uniform_over_distinct_times_from_cutoff(tmp_path):
    days_by_item = {"a": 0, "b": 5, "c": 5, "d": 5, "e": 6}
    rows = [
        ("early", "a", 4),
        *((f"u{user}", *event) for user in range(400) for event in days_by_item.items()),
    ]
    data = load_event_data(tmp_path, rows)
    cutoff = data.now - MICROSECONDS_PER_DAY
    rows, request_times = draw_request_times(data, cutoff, np.random.default_rng(0))
    assert rows.tolist() == list(range(1, 401))
    assert set(request_times) == {cutoff, data.now}
    assert np.mean(request_times == cutoff) == pytest.approx(0.5, abs=0.08)


@pytest.mark.parametrize("recommend_seen", [False, pytest.param(True, marks=pytest.mark.costly)])
def test_last_splits_match_last_splitter_and_its_validation_splitter(request_warehouse, recommend_seen):
    blend = Blend(holdout="last", recommend_seen=recommend_seen, **RATING_PARAMS)
    source, data = DataSource(request_warehouse.store), load_training_data(request_warehouse, blend, "shows")
    test_splitter = create_splitter(source, "shows", LeaveLastOut(), 0, {}, ReadOptions())
    splitters = [test_splitter, create_validation_splitter(source, test_splitter, 0)]
    for split, splitter in zip(islice(blend.iter_validation_splits(data, 0), 2), splitters, strict=True):
        assert_split_matches_fold(split, splitter.create_folds(source, blend)[0])


@pytest.mark.parametrize("holdout", ["time", "replay", "last"])
def test_temporal_holdout_without_times_raises(holdout):
    data = replace(make_dataset(np.eye(3)), loader=SimpleNamespace(now=None))
    with pytest.raises(HiersqlError, match="needs a time for every interaction"):
        Blend(holdout=holdout).train(data, 0)


def test_random_splits_without_times_hold_out_correlated_titles_together():
    """Each user has 10 of 200 pairs of titles."""
    has_pair = np.random.default_rng(0).random((300, 200)).argsort(axis=1) < 10
    data = replace(make_dataset(np.repeat(has_pair, 2, axis=1)), loader=SimpleNamespace(now=None, groups={}))

    def compute_separated_share(blend):
        train, validation = next(blend.iter_validation_splits(data, 0))
        ground_truth = validation.ground_truth
        assert ((train.ratings + ground_truth) != data.ratings).nnz == 0
        assert (ground_truth.sum(axis=1) == 2).all()
        held_out = ground_truth.toarray()
        return np.mean((held_out[:, ::2] != held_out[:, 1::2]).any(axis=1))

    # In an independent hold-out, the two titles are a pair with probability 1 / 19.
    assert compute_separated_share(Blend().with_protocol("holdout")) == pytest.approx(18 / 19, abs=0.04)
    assert compute_separated_share(Blend()) == compute_separated_share(Blend().with_protocol("given")) < 0.5
    assert compute_separated_share(Blend(holdout="grouped")) == compute_separated_share(Blend())


def sample_groups(ratings):
    return next(sample_holdout_groups(make_dataset(ratings).ratings, np.random.default_rng(0)))


def test_holdout_groups_identical_titles_or_users_are_mostly_joined():
    identical_users = np.kron(np.eye(100), np.ones((2, 1)))
    for ratings in (identical_users, identical_users.T):
        groups = sample_groups(ratings).reshape(100, 2)
        assert len(set(groups[:, 0])) == 100
        assert 0.6 < np.mean(groups[:, 0] == groups[:, 1]) < 1


def test_holdout_groups_dense_ratings_respect_max_size():
    assert np.bincount(sample_groups(np.ones((60, 60)))).max() <= 100
