"""A search on a sample of the users."""

import json

import numpy as np
import pytest
from fixtures.retail import CUTOFF, make_retail_tables, make_retail_warehouse

import hiersql
from hiersql.datasets import load_dataset
from hiersql.datasets.source import DataSource
from hiersql.datasets.user_sample import UserSample
from hiersql.evaluation.request import EvaluationRequest
from hiersql.evaluation.runs import Evaluation
from hiersql.tuning import sampling
from hiersql.tuning.costs import TrialCost, Workload


@pytest.fixture(scope="module")
def retail_warehouse(tmp_path_factory):
    return make_retail_warehouse(
        tmp_path_factory.mktemp("sampling") / "w.duckdb", *make_retail_tables(users=400)
    )


@pytest.fixture
def sample_of_150(monkeypatch):
    monkeypatch.setattr(sampling, "compute_sampled_user_count", lambda *arguments: 150)


def test_sampled_user_count_grows_with_budget_and_spares_small_logs():
    counts = [sampling.compute_sampled_user_count(1_000_000, 100, seconds) for seconds in (1, 300, 900, 3600)]
    assert 10_000 <= counts[0] < counts[1] < counts[2] <= 500_000 and counts[3] is None
    assert sampling.compute_sampled_user_count(100_000, 100, 300) is None
    assert sampling.compute_sampled_user_count(30_000, 30, 1) is None
    assert sampling.compute_sampled_user_count(2500, 10_000, 1) is None


def test_workload_bounded_fit_does_not_grow_with_log():
    def estimate_seconds(size_ratio, has_bounded_fit):
        workload = Workload(size_ratio, size_ratio, 1, 1, test_load_seconds=10)
        return workload.estimate_final_seconds(TrialCost(1, 5, 1, has_bounded_fit=has_bounded_fit))

    assert estimate_seconds(50, True) == estimate_seconds(5, True)
    assert estimate_seconds(50, False) - estimate_seconds(5, False) == 2 * 45 * 5


@pytest.mark.costly
def test_user_sample_matches_source_and_reads_log_once(retail_warehouse, monkeypatch):
    monkeypatch.setattr("hiersql.datasets.source._MAX_ROWS_PER_QUERY", 2000)
    source, queries = DataSource(retail_warehouse.store), []
    model = hiersql.Popular(aggregation="sum", c=1, max_val=1, min_portion=0.5)
    all_keys = load_dataset(source, "aisles", model).user_keys
    expected = load_dataset(source, "aisles", model, before=CUTOFF, user_keys=all_keys[::3])
    expected_times = expected.events.times
    read_by_user = source.read_by_user
    source.read_by_user = lambda db, query, keys: queries.append(query) or read_by_user(db, query, keys)
    actual = load_dataset(UserSample(source, all_keys[::3][::-1]), "aisles", model, before=CUTOFF)
    np.testing.assert_array_equal(actual.user_keys, expected.user_keys)
    np.testing.assert_array_equal(actual.ratings.toarray(), expected.ratings.toarray())
    np.testing.assert_array_equal(actual.events.times, expected_times)
    assert len(queries) == 1


@pytest.mark.costly
@pytest.mark.parametrize("protocol", ["loo", "holdout"])
def test_sample_under_random_protocol_excludes_test_users(retail_warehouse, sample_of_150, protocol):
    request = EvaluationRequest.from_options(protocol, "loo", {}, target="items", top_ns=[10], seed=0)
    evaluation = Evaluation(DataSource(retail_warehouse.store), request)
    sample = sampling.sample_search_users(evaluation, 300)
    assert len(sample.user_keys) == 150
    assert not set(sample.user_keys) & set(evaluation.splitter.test_users.keys)


@pytest.mark.costly
@pytest.mark.parametrize(
    ("protocol", "models"),
    [("replay", "item_knn,blend"), *((name, "item_knn") for name in ("time", "last", "holdout", "basket"))],
)
def test_tune_on_sample_reports_run_that_evaluate_repeats(retail_warehouse, sample_of_150, protocol, models):
    search = {"model": models, "trials": 2, "set": {"recommend_seen": True}}
    metrics = retail_warehouse.tune(protocol, protocol=protocol, **search)
    trials = retail_warehouse.sql("FROM trials WHERE recommender = $name", name=protocol)
    winner = trials.filter("chosen").row(0, named=True)
    assert json.loads(winner["validation"])["sampled_users"] == 150
    if "blend" in models:
        assert (winner["model"], json.loads(winner["params"])["features"]) == ("blend", "fast")
    model = hiersql.models.get_model_class(winner["model"])(**json.loads(winner["params"]))
    repeated = retail_warehouse.evaluate(model, protocol=protocol, test_users=150, top_n=20, rerun=True)
    assert repeated["value"].equals(metrics["value"])
    stored_params = retail_warehouse.sql(
        "SELECT params FROM recommenders WHERE recommender = $name", name=protocol
    )
    assert json.loads(stored_params.item()) == json.loads(winner["params"])
