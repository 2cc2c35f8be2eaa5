"""sasrec, on sequences whose next title is known."""

import json
import subprocess
import sys
from datetime import datetime, timedelta

import numpy as np
import polars as pl
import pytest
from fixtures.models import requires_torch
from fixtures.retail import load_training_data
from scipy.sparse import csr_array

import hiersql
from hiersql import HiersqlError, SASRec
from hiersql.data.dataset import LeaveOneOutBatch
from hiersql.models.sequential import sasrec_device
from hiersql.models.sequential.sasrec_inputs import MAX_SEGMENTS_PER_LEVEL, build_segments
from hiersql.ranking.constraints import RankingConstraints
from hiersql.ranking.ranker import Ranker
from hiersql.ranking.scores import DotProductScores
from hiersql.utils import parallel, timeout

CYCLE_COUNT = 4
CYCLE_LENGTH = 8
TINY = SASRec(factors=16, max_length=4, dropout=0.1, learning_rate=0.02, epochs=8)


def make_interactions(rows):
    rows = [(user, item, datetime(2024, 1, 1) + timedelta(days=day)) for user, item, day in rows]
    return pl.DataFrame(rows, ["user", "item", "time"], orient="row")


@pytest.fixture(scope="module")
def cycle_warehouse(tmp_path_factory):
    """Each user has four consecutive titles of one cycle. Each cycle also has a title without interactions."""
    warehouse = hiersql.connect(tmp_path_factory.mktemp("cycles") / "w.duckdb")
    interactions = make_interactions(
        (f"u{user:03}", f"{user % CYCLE_COUNT}-{(user // CYCLE_COUNT + day) % CYCLE_LENGTH}", day)
        for user in range(320)
        for day in range(4)
    )
    items = [
        (f"{cycle}-{name}", f"c{cycle}")
        for cycle in range(CYCLE_COUNT)
        for name in [*range(CYCLE_LENGTH), "new"]
    ]
    warehouse.load(interactions, pl.DataFrame(items, ["item", "cycle"], orient="row"))
    warehouse.hierarchy("cycles", path="cycle")
    return warehouse


@pytest.fixture(scope="module")
def cycle_data(cycle_warehouse):
    """A title's index is `cycle * (CYCLE_LENGTH + 1) + position`, and the new title's position is CYCLE_LENGTH."""
    return load_training_data(cycle_warehouse, TINY)


@pytest.fixture(scope="module")
def trained(cycle_data):
    return TINY.train(cycle_data, 0)


@requires_torch
def test_rank_titles_returns_next_title_of_cycle(trained, cycle_data):
    users = np.arange(len(cycle_data))
    expected = users % CYCLE_COUNT * (CYCLE_LENGTH + 1) + (users // CYCLE_COUNT + 4) % CYCLE_LENGTH
    assert (trained.rank_titles(cycle_data, 1).title_indices[:, 0] == expected).mean() > 0.9


@requires_torch
def test_scores_new_title_is_highest_in_own_segment(trained, cycle_data):
    scores = trained.scorer.scores(cycle_data).to_dense(0, len(cycle_data))[
        :, CYCLE_LENGTH :: CYCLE_LENGTH + 1
    ]
    assert (scores.argmax(axis=1) == np.arange(len(cycle_data)) % CYCLE_COUNT).mean() > 0.9


@requires_torch
def test_fit_without_hierarchy_gives_new_titles_no_vector(cycle_data):
    vectors = TINY.with_params(hierarchy=False, epochs=1).fit(cycle_data, 0).title_vectors
    np.testing.assert_allclose(np.linalg.norm(vectors, axis=1), cycle_data.user_counts > 0, atol=1e-6)


@requires_torch
def test_fit_depends_on_seed_and_not_on_torch_random_state(cycle_data):
    import torch

    config, vectors = TINY.with_params(epochs=1), []
    for torch_seed, seed in enumerate([5, 5, 6]):
        state = torch.manual_seed(torch_seed).get_state()
        vectors.append(config.fit(cycle_data, seed).title_vectors)
        assert torch.equal(torch.get_rng_state(), state)
    np.testing.assert_array_equal(vectors[0], vectors[1])
    assert np.abs(vectors[0] - vectors[2]).max() > 0.1


@requires_torch
@pytest.mark.costly
def test_fit_on_two_threads_matches_one_thread_within_tolerance(cycle_data, monkeypatch):
    scores = []
    for thread_count in (1, 2):
        monkeypatch.setattr(parallel, "_thread_limit", thread_count)
        scorer = SASRec(batch_size=512, epochs=5).fit(cycle_data, 0)
        scores.append(scorer.scores(cycle_data).to_dense(0, len(cycle_data)))
    np.testing.assert_allclose(*scores, atol=1e-3)


@requires_torch
def test_fit_obeys_thread_limit_and_deadline(cycle_data, monkeypatch):
    import torch

    thread_counts = []

    def record_and_expire(deadline):
        thread_counts.append(torch.get_num_threads())
        raise timeout.DeadlineExceededError

    assert cycle_data.events and cycle_data.groups
    previous_thread_count = torch.get_num_threads()
    monkeypatch.setattr(parallel, "_thread_limit", 3)
    monkeypatch.setattr(timeout, "check_deadline", record_and_expire)
    with pytest.raises(timeout.DeadlineExceededError):
        TINY.with_params(batch_size=2048).fit(cycle_data, 0)
    assert thread_counts == [3]
    assert torch.get_num_threads() == previous_thread_count


@requires_torch
@pytest.mark.costly
def test_train_network_stops_before_epoch_limit(cycle_data):
    from hiersql.models.sequential.sasrec_inputs import build_histories
    from hiersql.models.sequential.transformer.config import TrainingConfig
    from hiersql.models.sequential.transformer.training import train_network

    segments = build_segments([], len(cycle_data.title_keys))
    config = TrainingConfig(factors=16, max_length=4, learning_rate=0.02, epochs=1000)
    ndcgs = train_network(build_histories(cycle_data), segments, config, 0, "cpu").validation_ndcgs
    assert len(ndcgs) < 200
    assert max(ndcgs) > 0.95


@requires_torch
def test_fit_out_of_device_memory_names_batch_size(cycle_data, monkeypatch):
    import torch

    def raise_out_of_memory(*arguments):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(torch.autograd, "grad", raise_out_of_memory)
    with pytest.raises(HiersqlError, match=r"out of memory.*Lower batch_size \(now 300\)"):
        TINY.with_params(batch_size=300).fit(cycle_data, 0)


@requires_torch
@pytest.mark.parametrize("is_leave_one_out", [False, True])
def test_device_scores_select_same_titles_as_cpu(cycle_data, is_leave_one_out):
    rng = np.random.default_rng(0)
    histories = LeaveOneOutBatch(cycle_data, 5, 300) if is_leave_one_out else cycle_data
    title_count = len(cycle_data.title_keys)
    # Small integers give ties, zeros and negative scores.
    vectors = [rng.integers(-2, 3, (count, 3)).astype(np.float32) for count in (len(histories), title_count)]
    constraints = RankingConstraints(multipliers=rng.choice([0, 1, 1, 2.5], title_count))
    ranker = Ranker(cycle_data.popularity, [0, 0.5], False, constraints)
    for top_n in (3, title_count):
        expected = ranker.rank(DotProductScores(*vectors), histories, top_n)
        actual = ranker.rank(sasrec_device.DeviceScores(*vectors, "cpu"), histories, top_n)
        np.testing.assert_array_equal(actual.title_indices, expected.title_indices)
        np.testing.assert_array_equal(actual.scores, expected.scores)


@requires_torch
@pytest.mark.costly
def test_load_and_recommend_without_torch_match_sql(cycle_warehouse, tmp_path):
    warehouse = hiersql.connect(cycle_warehouse.path.copy(tmp_path / "w.duckdb"))
    warehouse.train("next", TINY)
    make_interactions([("late", "2-0", 9), ("late", "2-1", 10), ("late", "2-2", 11)]).write_parquet(
        tmp_path / "new.parquet"
    )
    program = """
import sys
sys.modules["torch"] = None
import hiersql, json
warehouse = hiersql.connect(sys.argv[1])
warehouse.load(sys.argv[2], append=True)
print(json.dumps(warehouse.recommend("next", ["late"], 3)["id"].to_list()))
"""
    output = subprocess.check_output(
        [sys.executable, "-c", program, warehouse.path, tmp_path / "new.parquet"]
    )
    rows = warehouse.sql("FROM recommend('next', 'late', n := 3)")
    assert rows.select("id", "source").row(0) == ("2-3", "sasrec")
    assert rows["id"].to_list() == json.loads(output)


@requires_torch
@pytest.mark.costly
@pytest.mark.parametrize(
    "ensemble", [hiersql.Blend(periods=1), hiersql.Selector()], ids=["blend", "selector"]
)
def test_evaluate_as_ensemble_member_exceeds_popular(cycle_warehouse, ensemble):
    config = ensemble.with_params(members=[hiersql.Popular(), TINY.with_params(epochs=30)])
    metrics = cycle_warehouse.evaluate([hiersql.Popular(), config], protocol="last", top_n=3)
    ndcgs = dict(metrics.filter(metric="ndcg", subset="all").select("model", "value").rows())
    assert ndcgs[ensemble.name] > ndcgs["popular"] + 0.2


def test_fit_without_torch_names_install_command(cycle_data, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(HiersqlError, match=r"^sasrec needs PyTorch.*pip install 'hiersql\[torch\]'$"):
        TINY.fit(cycle_data, 0)


def test_fit_without_transitions_raises(cycle_data):
    single_titles = cycle_data.filter_entries(np.arange(cycle_data.ratings.nnz) % 4 == 0)
    with pytest.raises(HiersqlError, match="no user has different titles at different times"):
        TINY.fit(single_titles, 0)


def test_heads_that_do_not_divide_factors_raise():
    with pytest.raises(hiersql.InvalidArgumentError, match="heads=4 must divide factors=6"):
        SASRec(factors=6, heads=4)


def test_build_segments_keeps_largest_segments_of_each_level():
    wide = np.zeros((3, MAX_SEGMENTS_PER_LEVEL + 2))
    wide[0], wide[1, 2:] = 1, 1
    narrow = np.array([[0, 0], [0, 1], [1, 0]])
    segments = build_segments([csr_array(wide), csr_array(narrow)], 3)
    actual = np.zeros((3, wide.shape[1] + 2))
    np.add.at(actual, (np.arange(3)[:, None], segments.indices), segments.weights)
    np.testing.assert_allclose(actual, np.hstack([wide[[1, 1, 2]] / MAX_SEGMENTS_PER_LEVEL**0.5, narrow]))
