"""The model `markov`, against brute-force readings of its formulas and on generated data with a known structure."""

import math
import tracemalloc
from collections import Counter
from dataclasses import replace
from itertools import permutations
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.sparse import csr_array

from hiersql.data.dataset import Data, Events, LeaveOneOutBatch
from hiersql.kernels.top_n import ScoreMultipliers
from hiersql.models.markov import counts, transitions
from hiersql.models.markov.examples import select_examples
from hiersql.models.markov.features import PRIOR_FEATURES, FeatureSet
from hiersql.models.markov.histories import MAX_HISTORY_LENGTH, EventSequences, build_histories
from hiersql.models.markov.model import Markov
from hiersql.models.markov.segments import Segments
from hiersql.models.markov.softmax import fit_softmax_weights
from hiersql.ranking.scores import Scores, make_exclusion_mask
from hiersql.utils.errors import HiersqlError


def make_data(histories, title_count, levels=None, has_times=True):
    """A history is a list of baskets, oldest first. `levels` has, by name, each title's list of segments."""
    rows = [
        (user, time, title)
        for user, baskets in enumerate(histories)
        for time, basket in enumerate(baskets)
        for title in sorted(np.atleast_1d(basket))
    ]
    users, times, titles = np.array(rows, np.int64).reshape(-1, 3).T.copy()
    indptr = np.searchsorted(users, np.arange(len(histories) + 1))
    ratings = csr_array((np.ones(len(users), np.float32), (users, titles)), (len(histories), title_count))
    ratings.data[:] = 1 / (1 + ratings.indices % 3 / 2)
    groups = {}
    for name, segment_lists in (levels or {}).items():
        pairs = [(title, segment) for title, segments in enumerate(segment_lists) for segment in segments]
        members, segments = np.array(pairs).T
        shape = (title_count, segments.max() + 1)
        groups[name] = csr_array((np.ones(len(pairs), np.float32), (members, segments)), shape)
    loader = SimpleNamespace(
        now=int(times.max(initial=0)) if has_times else None,
        events=Events(indptr, titles.astype(np.int32), times, np.ones(len(users), np.float32)),
        groups=groups,
        group_keys={name: -1 - np.arange(matrix.shape[1], dtype=np.int32) for name, matrix in groups.items()},
    )
    user_keys = np.arange(len(histories))
    return Data(ratings, ratings, user_keys, np.arange(title_count), loader, user_keys)


def make_random_histories(user_count, title_count):
    """Return histories with baskets and repeats."""
    random = np.random.default_rng(0)
    return [
        [random.choice(title_count, random.integers(1, 4)) for _ in range(random.integers(1, 9))]
        for _ in range(user_count)
    ]


TITLE_COUNT = 260
LEVELS = {
    "brand": [[title % 7] if title % 5 else [] for title in range(TITLE_COUNT)],
    "tags": [[title % 3, 3 + title % 4] for title in range(TITLE_COUNT)],
}
# One history is longer than MAX_HISTORY_LENGTH, which ends inside a basket. The last ten titles have no rating.
HISTORIES = [*make_random_histories(150, 60), [range(60), *range(60, 250)], [[3, 4], [4], [4]]]


@pytest.fixture(scope="module")
def data():
    return make_data(HISTORIES, TITLE_COUNT, LEVELS)


@pytest.fixture(scope="module")
def scorer(data):
    return Markov(k=12, recommend_seen=True).fit(data, 0)


def count_pairs(data, context=1000, k=1000):
    histories = build_histories(EventSequences.from_dataset(data, data.has_times))
    result = counts.count_transitions(histories, data.user_counts, context, k)
    return result, np.stack([result.to_matrix(channel).toarray() for channel in result.counts.T])


def test_count_transitions_matches_brute_force():
    histories = make_random_histories(40, 15)
    expected = np.zeros((4, 15, 15))
    for baskets in histories:
        last_times = {title: time for time, basket in enumerate(baskets) for title in basket}
        times = np.array(list(last_times.values()))
        for first, second in permutations(last_times, 2):
            first_centre, second_centre = (
                np.flatnonzero(np.sort(times) == last_times[title]).mean() for title in (first, second)
            )
            # A third of the basket's size, in half steps.
            inner_distance = max(2 * (times == last_times[first]).sum() // 3 / 2, 1)
            distance = abs(second_centre - first_centre) or inner_distance
            share = (1 + np.sign(second_centre - first_centre)) / 2
            expected[counts.FORWARD, first, second] += share / distance**0.5
            expected[counts.BACKWARD, second, first] += share / distance**0.5
            expected[counts.ADJACENT, first, second] += share / distance**2
            expected[counts.COOCCURRENCE, first, second] += 1 / (distance * len(times)) ** 0.5
    result, actual = count_pairs(make_data(histories, 15))
    np.testing.assert_allclose(actual, expected, rtol=1e-5)
    np.testing.assert_allclose(result.totals.T, expected.sum(axis=2), rtol=1e-5)


def test_count_transitions_keeps_context_and_k():
    data = make_data([range(6)], 6)
    assert count_pairs(data, context=2)[1][counts.FORWARD, 0].tolist() == pytest.approx(
        [0, 1, 0.5**0.5, 0, 0, 0]
    )
    assert np.flatnonzero(count_pairs(data, k=2)[1][counts.COOCCURRENCE, 3]).tolist() == [2, 4]


def test_shuffle_baskets_permutes_only_within_baskets():
    events = EventSequences.from_dataset(make_data([[[0, 1, 2], [3, 4]]] * 600, 5), True)
    rows = events.shuffle_baskets(np.random.default_rng(0)).titles.reshape(-1, 5)
    assert np.sort(rows[:, 3:]).tolist() == [[3, 4]] * 600
    frequencies = Counter(map(tuple, rows[:, :3].tolist()))
    assert set(frequencies) == set(permutations(range(3))) and min(frequencies.values()) > 70


def test_title_edges_walk_matches_dense_product():
    data = make_data(make_random_histories(30, 20), 20)
    result, dense = count_pairs(data)
    steps = dense[counts.COOCCURRENCE] / (dense[counts.COOCCURRENCE].sum(axis=1, keepdims=True) + 1)
    expected = 20 * (steps @ steps + 0.3 * steps) * (1 - np.eye(20))
    no_segments = csr_array((20, 0), dtype=np.float32)
    edges = transitions.build_title_edges(result, data.user_counts, no_segments, np.empty(0, np.float32), 20)
    actual = {
        name: csr_array((values, edges.titles, edges.indptr), (20, 20)).toarray()
        for name, values in zip(transitions.TITLE_FEATURES, edges.values, strict=True)
    }
    np.testing.assert_allclose(actual["walk"], expected, rtol=1e-5)
    np.testing.assert_allclose(actual["forward"], np.log1p(dense[counts.FORWARD]), rtol=1e-5, atol=1e-6)


def compute_reference_logits(scorer, baskets, ratings):
    last_times = {title: time for time, basket in enumerate(baskets) for title in np.atleast_1d(basket)}
    event_counts = Counter(title for basket in baskets for title in np.atleast_1d(basket))
    titles = sorted(last_times, key=lambda title: (last_times[title], title))[-MAX_HISTORY_LENGTH:]
    ages = np.array(
        [len({time for time in last_times.values() if time > last_times[title]}) for title in titles]
    )
    activations = np.zeros((3, TITLE_COUNT))
    activations[:, titles] = [scorer.decay**ages, ages == 0, scorer.decay ** (ages / 2)]
    activations *= ratings
    activations /= activations.sum(axis=1, keepdims=True)
    shares = activations[0] @ scorer.memberships.toarray()
    activations = np.hstack([activations, [shares, np.log1p(shares / scorer.segment_shares), shares]])
    first, second, walk = (
        values @ csr_array((weights, scorer.edge_titles, scorer.edge_indptr), (len(values), TITLE_COUNT))
        for values, weights in zip(activations, scorer.edge_weights, strict=True)
    )
    logits = scorer.priors + first + second + scorer.walk_weight * np.log1p(walk)
    for title, age in zip(titles, ages, strict=True):
        logits[title] += scorer.repeat_weight + scorer.repeat_count_weight * math.log(event_counts[title])
        logits[title] += scorer.repeat_age_weight * math.log1p(age)
    return logits


def test_scores_match_reference(data, scorer):
    assert scorer.repeat_weight and scorer.repeat_count_weight and scorer.segment_count == 14
    rows = np.arange(140, len(data))
    expected = [compute_reference_logits(scorer, HISTORIES[row], data.ratings[row].toarray()) for row in rows]
    actual = np.log(scorer.scores(data.take_rows(rows)).to_dense(0, len(rows)))
    np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_combined_edges_give_logits_of_training_features(data, scorer):
    histories = build_histories(EventSequences.from_dataset(data, True))
    features = FeatureSet.fit(histories, Segments.from_dataset(data, True), 20, 12)
    weights = np.random.default_rng(0).uniform(0.01, 0.2, len(features.names))
    # With two candidates, a segment's edges are searched and not scanned.
    candidates = np.tile(np.array([[4, 31], [255, -1]], np.int32), (len(data) // 2, 1))
    values = features.gather_features(histories.take_recent(), scorer.decay, candidates).astype(np.float64)
    walk = values[..., features.walk_columns] @ weights[features.walk_columns]
    expected = values @ weights - walk + weights[-1] * np.log1p(walk)
    edges, named_weights = features.combine_edges(weights), dict(zip(features.names, weights, strict=True))
    combined = replace(
        scorer,
        priors=(features.priors @ weights[features.get_columns(PRIOR_FEATURES)]).astype(np.float32),
        edge_indptr=edges.indptr,
        edge_titles=edges.titles,
        edge_weights=edges.values,
        walk_weight=weights[-1],
        **{f"{name}_weight": named_weights[name] for name in ("repeat", "repeat_count", "repeat_age")},
    )
    actual = np.take_along_axis(np.log(combined.scores(data).to_dense(0, len(data))), candidates, axis=1)
    np.testing.assert_allclose(actual[candidates >= 0], expected[candidates >= 0], atol=1e-4)


def test_compute_features_sum_to_logit(data, scorer):
    candidates = np.tile([70, 255, 100, -1], (150, 1))
    histories = data.slice_rows(0, 150)
    features = scorer.compute_features(histories, candidates)
    expected = np.log(scorer.scores(histories).to_dense(0, 150))[:, [70, 255, 100]]
    np.testing.assert_allclose(
        (features["markov_prior"] + features["markov_evidence"])[:, :3], expected, atol=1e-4
    )
    assert all(np.isnan(values[:, 3]).all() for values in features.values())


@pytest.mark.parametrize("walk_weight", [1.5, -1.5, 40.0], ids=["positive", "negative", "clipped"])
@pytest.mark.parametrize("top_n", [1, 10, 250, 600])
def test_select_top_n_matches_unpruned(data, scorer, walk_weight, top_n):
    scores = replace(scorer, walk_weight=walk_weight).scores(data)
    positive = np.exp(np.random.default_rng(0).normal(0, [[0], [2]], (2, TITLE_COUNT)))
    positive[:, ::9] = np.nan
    arguments = make_exclusion_mask(data.seen), ScoreMultipliers(positive, np.ones(TITLE_COUNT)), top_n
    for actual, expected in zip(
        scores.select_top_n(*arguments), Scores.select_top_n(scores, *arguments), strict=True
    ):
        np.testing.assert_array_equal(actual, expected)


def test_score_leave_one_out_matches_materialized(data, scorer):
    batch = LeaveOneOutBatch(data, data.ratings.indptr[140] + 1, data.ratings.nnz)
    expected = scorer.scores(batch.materialized).to_dense(0, len(batch))
    np.testing.assert_allclose(
        scorer.score_leave_one_out(batch).to_dense(0, len(batch)), expected, rtol=1e-12
    )


def test_scores_empty_history_are_zero(scorer):
    scores = scorer.scores(make_data([[], [1], []], TITLE_COUNT)).to_dense(0, 3)
    assert (scores > 0).sum(axis=1).tolist() == [0, TITLE_COUNT, 0]


def test_fit_softmax_weights_recovers_generating_weights():
    random = np.random.default_rng(0)
    features = np.zeros((4000, 10, 5), np.float32)
    features[..., :2] = random.normal(size=(4000, 10, 2))
    features[..., 2:4] = random.exponential(size=(4000, 10, 2)) ** 2
    logits = features[..., :2] @ [1, -0.5] + 1.5 * np.log1p(features[..., 2:4] @ [2, 0.2])
    order = np.argsort(-logits - random.gumbel(size=logits.shape), axis=1)
    features = np.take_along_axis(features, order[..., None], axis=1)
    initial_weights = np.array([0.0, 0, 1, 1, 1])
    weights = fit_softmax_weights(
        features, np.zeros((4000, 10), np.float32), initial_weights, np.array([2, 3])
    )
    # The loss favours confident predictions, so the scale of the logits is somewhat too large.
    assert 1 < weights[0] < 1.4
    assert weights[[1, 4]] / weights[0] == pytest.approx([-0.5, 1.5], rel=0.15)
    assert weights[2:4] == pytest.approx([2, 0.2], rel=0.4)


@pytest.mark.parametrize(("allows_repeats", "expected"), [(False, (2, 2)), (True, (4, 0))])
def test_select_examples_history_ends_before_basket_of_target(allows_repeats, expected):
    # The second user has one basket, and gives no example.
    events = EventSequences.from_dataset(make_data([[[0, 1], [1, 2], [0]], [[3, 4]]], 5), True)
    rows, stops, targets = select_examples(events, allows_repeats, np.random.default_rng(0))
    assert rows.tolist() == [0] and (stops.item(), targets.item()) == expected


def rank_first_titles(model, data, histories, has_times=True):
    queries = make_data(histories, len(data.title_keys), has_times=has_times)
    return model.train(data, 0).rank_titles(queries, 1).title_indices[:, 0].tolist()


@pytest.mark.parametrize("step", [1, -1])
def test_fit_learns_direction_of_sequences(step):
    data = make_data([[(start + step * index) % 40 for index in range(5)] for start in range(400)], 40)
    assert rank_first_titles(Markov(), data, [[10], [30, 10], [10, 30]]) == [10 + step, 10 + step, 30 + step]


def test_fit_without_times_uses_cooccurrence():
    pairs = [[[2 * pair % 40, 2 * pair % 40 + 1, 40 + pair % 7]] for pair in range(300)]
    data = make_data(pairs, 47, has_times=False)
    assert rank_first_titles(Markov(), data, [[10], [31]], has_times=False) == [11, 30]


def test_fit_with_recommend_seen_learns_repeats():
    random = np.random.default_rng(0)
    data = make_data([[*titles, titles[0], titles[0]] for titles in random.integers(50, size=(400, 4))], 50)
    assert rank_first_titles(Markov(recommend_seen=True), data, [[7, 8, 9, 7], [20, 1, 2, 20]]) == [7, 20]


def test_fit_with_hierarchy_recommends_within_segment_where_counts_are_sparse():
    random = np.random.default_rng(0)
    histories = [50 * (user % 20) + random.choice(50, 3, replace=False) for user in range(200)]
    data = make_data(histories, 1000, {"brand": [[title // 50] for title in range(1000)]})
    unrated_titles = np.flatnonzero(data.user_counts == 0)
    shares = {}
    for has_hierarchy in (True, False):
        first_titles = rank_first_titles(Markov(hierarchy=has_hierarchy), data, unrated_titles[:, None])
        shares[has_hierarchy] = np.mean(np.array(first_titles) // 50 == unrated_titles // 50)
    assert shares[True] == 1 and shares[False] < 0.1


@pytest.mark.parametrize("histories", [[[0]], [[0], [1]], [[0, 1]], [[[0, 1]]], [[0, 0, 0]]])
@pytest.mark.parametrize("has_times", [True, False])
def test_fit_tiny_data_gives_finite_scores(histories, has_times):
    data = make_data(histories, 3, {"brand": [[0], [0], [1]]}, has_times)
    scores = Markov().fit(data, 0).scores(data).to_dense(0, len(data))
    assert np.isfinite(scores).all() and (scores > 0).all()


def test_fit_beyond_available_memory_raises(data, monkeypatch):
    monkeypatch.setattr("hiersql.utils.memory.get_available_memory", lambda: 100_000)
    with pytest.raises(HiersqlError, match=r"markov with k=100 would need .* smaller k"):
        Markov().fit(data, 0)


@pytest.mark.costly
@pytest.mark.parametrize("is_one_basket", [True, False])
def test_fit_crawler_and_huge_segment_need_linear_memory(is_one_basket):
    """The pairs of the crawler's titles, or of the segment's, would take 10 GB as float32."""
    title_count = 50_000
    crawler = [range(title_count)] if is_one_basket else range(title_count)
    levels = {"brand": [[title > 0] for title in range(title_count)], "tags": [range(40)] * 1000}
    data = make_data([crawler, *make_random_histories(200, title_count)], title_count, levels)
    model = Markov(k=20)
    model.train(make_data(HISTORIES, TITLE_COUNT), 0)  # compiles the kernels
    tracemalloc.start()
    try:
        lists = model.train(data, 0).rank_titles(data, 10).title_indices
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < 400e6
    assert (lists[0] < 0).all() and (lists[1:] >= 0).all()
