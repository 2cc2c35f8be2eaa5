import logging
from datetime import timedelta

import numpy as np
import polars as pl
import pytest
from fixtures.retail import (
    CUTOFF,
    START,
    load_training_data,
    make_retail_tables,
    make_retail_warehouse,
    split_last_week,
)

from hiersql.models.ensembles.blend import Blend, BlendScorer, SingleMemberScorer
from hiersql.models.ensembles.candidates import CandidateGenerator
from hiersql.models.ensembles.ensemble import is_significant_improvement
from hiersql.models.ensembles.features.extractors import ExtractorFactory
from hiersql.models.ensembles.reranker_mlp import predict_log_odds, train_mlp
from hiersql.models.ensembles.selector import Selector
from hiersql.models.mlp import compute_mlp_outputs
from hiersql.ranking.constraints import RankingConstraints
from hiersql.serving.repository import load_recommender
from hiersql.utils.timeout import DeadlineExceededError, set_timeout

BLEND = Blend(
    members="repeat+popular(window=7)+item_knn(k=30)", recommend_seen=True, period=7, periods=2, candidates=50
)


@pytest.fixture(scope="module")
def tables():
    return make_retail_tables(users=300)


@pytest.fixture(scope="module")
def retail_warehouse(tmp_path_factory, tables):
    return make_retail_warehouse(tmp_path_factory.mktemp("blend") / "retail.duckdb", *tables)


@pytest.fixture(scope="module")
def split(retail_warehouse):
    return split_last_week(retail_warehouse, BLEND)


@pytest.fixture(scope="module")
def trained(split):
    return BLEND.train(split.train, 0)


def compute_best_member_ndcg(trained, split):
    members = trained.scorer.candidate_generator.members
    return max(split.validation.compute_model_ndcg(member, 10).mean() for member in members)


def test_blend_ndcg_exceeds_all_members(trained, split):
    assert split.validation.compute_model_ndcg(trained, 10).mean() > 1.1 * compute_best_member_ndcg(
        trained, split
    )


@pytest.mark.costly
def test_blend_large_dataset_fits_features_on_sample_and_members_on_all_users(split, monkeypatch):
    monkeypatch.setattr("hiersql.models.ensembles.blend._MAX_SAMPLED_RATINGS", split.train.ratings.nnz // 2)
    trained = BLEND.train(split.train, 0)
    generator = trained.scorer.candidate_generator
    assert 110 < len(generator.feature_extractors[2].user_keys) < 190
    assert (generator.members[2].popularity == split.train.popularity).all()
    assert split.validation.compute_model_ndcg(trained, 10).mean() > 1.05 * compute_best_member_ndcg(
        trained, split
    )


def test_blend_row_subset_matches_full_batch(trained, split):
    rows = np.array([250, 3, 77])
    full_result = trained.rank_titles(split.train, 20)
    subset_result = trained.rank_titles(split.train.take_rows(rows), 20)
    assert (full_result.title_indices[rows] == subset_result.title_indices).all()
    assert (full_result.scores[rows] == subset_result.scores).all()


@pytest.mark.parametrize("allowed_share", [1, 0.1])
def test_blend_top_n_above_candidate_count_is_completed_by_best_member(trained, split, allowed_share):
    is_allowed = np.random.default_rng(0).random(len(split.train.title_keys)) < allowed_share
    dense_scores = trained.scorer.scores(split.train).to_dense(0, len(split.train)) * is_allowed
    result = trained.rank_titles(split.train, 70, RankingConstraints(multipliers=is_allowed.astype(float)))
    assert result.scores == pytest.approx(-np.sort(-dense_scores, axis=1)[:, :70], rel=1e-5, abs=0)
    for row, titles in enumerate(result.title_indices):
        assert len(set(titles[titles >= 0])) == min(70, np.count_nonzero(dense_scores[row]))


def test_blend_without_improvement_falls_back_to_best_member(split, caplog):
    config = BLEND.with_params(members="popular(beta=2)+repeat", candidates=1, periods=1)
    with caplog.at_level(logging.INFO, "hiersql"):
        scorer = config.train(split.train, 0).scorer
    assert isinstance(scorer, SingleMemberScorer) and scorer.members[0].model.name == "repeat"
    assert "falls back to that member" in caplog.text


@pytest.mark.costly
def test_blend_interactions_after_cutoff_do_not_change_lists(tmp_path, tables, trained, split):
    interactions, items, users = tables
    is_after_cutoff = pl.col("time") >= CUTOFF
    modified = interactions.with_columns(
        item_id=pl.when(is_after_cutoff).then(pl.lit("unknown item")).otherwise("item_id")
    )
    data = load_training_data(
        make_retail_warehouse(tmp_path / "modified.duckdb", modified, items, users), BLEND, before=CUTOFF
    )
    expected = trained.rank_titles(split.train, 10).title_indices
    assert (BLEND.train(data, 0).rank_titles(data, 10).title_indices == expected).all()


@pytest.mark.costly
def test_blend_stored_scorer_matches_trained_and_erase_removes_user(tmp_path, tables):
    warehouse = make_retail_warehouse(tmp_path / "stored.duckdb", *tables)
    warehouse.train("blended", BLEND)
    data = load_training_data(warehouse, BLEND)

    def load_stored_model():
        with warehouse.store.read() as db:
            return load_recommender(db, "blended").trained

    def count_stored_users():
        cooccurrence = load_stored_model().scorer.candidate_generator.feature_extractors[2]
        return np.count_nonzero(cooccurrence.recent_users_by_title.sum(axis=0))

    stored_model = load_stored_model()
    assert isinstance(stored_model.scorer, BlendScorer)
    assert (
        stored_model.rank_titles(data, 10).scores == BLEND.train(data, 0).rank_titles(data, 10).scores
    ).all()
    assert count_stored_users() == 300
    warehouse.erase(["u7"])
    assert count_stored_users() == 299


@pytest.mark.costly
def test_blend_cold_item_is_recommended_through_its_segment(tmp_path):
    """Each user follows two of 30 weekly series, whose tenth episodes have no interactions."""
    rng = np.random.default_rng(0)
    series_by_user = {f"u{user}": rng.choice(30, 2, replace=False) for user in range(300)}
    rows = [
        (user, f"{series}-{episode}", START + timedelta(weeks=episode))
        for user, followed_series in series_by_user.items()
        for series in followed_series
        for episode in range(9)
    ]
    interactions = pl.DataFrame(rows, ["user_id", "item_id", "time"], orient="row")
    items = pl.DataFrame(
        [
            {"item_id": f"{series}-{episode}", "aisle": f"s{series}"}
            for series in range(30)
            for episode in range(10)
        ]
    )
    warehouse = make_retail_warehouse(tmp_path / "series.duckdb", interactions, items)

    def compute_precision(hierarchy):
        warehouse.train(
            "next", Blend(members="item_knn", period=6, periods=1, candidates=30, hierarchy=hierarchy)
        )
        recommendations = warehouse.recommend("next", top_n=2).select("user_id", "id").iter_rows()
        return np.mean(
            [title in {f"{series}-9" for series in series_by_user[user]} for user, title in recommendations]
        )

    assert compute_precision(hierarchy=True) > 0.95
    assert compute_precision(hierarchy=False) == 0


def test_blend_random_protocol_sets_random_holdout(retail_warehouse):
    config = BLEND.with_params(periods=1, recommend_seen=False)
    run_id = retail_warehouse.evaluate(config, test_users=10)["run_id"][0]
    assert (
        retail_warehouse.sql(f"SELECT params ->> 'holdout' FROM runs WHERE run_id = {run_id}").item()
        == "random"
    )


@pytest.mark.parametrize("protocol", ["time", "replay", "last", "given"])
def test_with_protocol_sets_holdout_of_nested_ensembles_unless_explicit(protocol):
    assert Blend().with_protocol(protocol).holdout == protocol
    assert "members" not in Blend().with_protocol(protocol).model_fields_set
    config = Selector(members=(Blend(), Blend(holdout="random"))).with_protocol(protocol)
    assert [member.holdout for member in config.members] == [protocol, "random"]


def test_blend_without_hierarchy_disables_it_in_members():
    assert "hierarchy" in Blend(members="markov+popular").get_optional_inputs()
    config = Blend(members="markov+popular", hierarchy=False)
    assert not config.get_optional_inputs() and not config.get_member_configs()[0].hierarchy


@pytest.mark.costly
def test_default_blend_on_sessions_serves_markov_live_and_reads_its_terms(warehouse):
    warehouse.load(generate_sessions(3000))
    config = Blend(holdout="last", **Blend.size_schedule[0])
    data = load_training_data(warehouse, config)
    scorer = config.train(data, 0).scorer
    assert scorer.get_live_member().model.name == "markov"
    members = config.train_members(config._get_applicable_members(data), data, 0)
    generator = config._fit_candidate_generator(members, data, 5, ExtractorFactory(data, 1, True, 1000, 0))
    assert "markov_evidence" in generator.compute_named_features(data, generator.retrieve_candidates(data))


def generate_sessions(user_count):
    """Each user has one session of four items. The next item follows the previous one's number, or is random."""
    rng = np.random.default_rng(0)
    rows = []
    for user in range(user_count):
        start_time, item = START + timedelta(days=rng.uniform(0, 60)), rng.integers(100)
        for step in range(4):
            rows.append((f"u{user}", f"i{item}", start_time + timedelta(minutes=step)))
            item = (item + 1) % 100 if rng.random() < 0.7 else rng.integers(100)
    return pl.DataFrame(rows, ["user_id", "item_id", "time"], orient="row")


@pytest.mark.costly
def test_smallest_blend_with_one_time_visitors_exceeds_item_knn_under_replay(warehouse):
    warehouse.load(generate_sessions(3000))
    blend = Blend(members="item_knn+popular", **Blend.size_schedule[0])
    metrics = warehouse.evaluate(["item_knn", blend, blend.with_params(holdout="time")], protocol="replay")
    item_knn_ndcg, replay_ndcg, time_ndcg = metrics.filter(metric="ndcg", subset="all").sort("run_id")[
        "value"
    ]
    assert replay_ndcg > 1.1 * max(item_knn_ndcg, time_ndcg)


@pytest.mark.costly
@pytest.mark.parametrize(
    "model",
    [
        Blend(members="popular(window=7)+item_knn", period=7, **Blend.size_schedule[0]),
        Selector(members="popular(window=7)+popular", period=7),
    ],
    ids=lambda model: model.name,
)
def test_unknown_user_gets_current_bestsellers_in_python_and_sql(tmp_path, tables, model):
    interactions, items, _ = tables
    warehouse = make_retail_warehouse(tmp_path / "unknown.duckdb", interactions, items)
    warehouse.train("home", model)

    def get_unknown_user_ids():
        rows = warehouse.recommend("home", user="nobody", top_n=100).select("id", "source")
        assert warehouse.sql("SELECT id, source FROM recommend('home', 'nobody', n := 100)").equals(rows)
        assert rows["source"][0] == model.name
        return rows["id"].to_list()

    ids = get_unknown_user_ids()
    bestsellers = (
        interactions.filter(pl.col("time") >= CUTOFF)["item_id"].value_counts().top_k(12, by="count")
    )
    assert len(set(ids[:5]) & set(bestsellers["item_id"])) >= 3
    warehouse.load(items=items.filter(pl.col("item_id") != ids[0]), replace=True)
    assert ids[0] not in get_unknown_user_ids()
    warehouse.load(items=items, replace=True)
    assert get_unknown_user_ids() == ids


def test_blend_past_deadline_stops_between_boosting_iterations(split):
    config = BLEND.with_params(examples=2000, periods=1, lightgbm="num_iterations=100000000")
    with pytest.raises(DeadlineExceededError), set_timeout(0.8):
        config.train(split.train, 0)


def test_significance_margin_accepts_small_loss_only_with_enough_users():
    baseline_ndcg = np.full(10_000, 0.5)
    model_ndcg = baseline_ndcg - 0.01 + np.resize([0.3, -0.3], 10_000)
    assert not is_significant_improvement(model_ndcg, baseline_ndcg)
    assert is_significant_improvement(model_ndcg, baseline_ndcg, 0.05)
    assert not is_significant_improvement(model_ndcg[:100], baseline_ndcg[:100], 0.05)


def test_predict_log_odds_matches_float64_definition_in_any_batch():
    rng = np.random.default_rng(0)
    features = (rng.normal(size=(700, 5)) * 10.0 ** rng.integers(-6, 12, (700, 5))).astype(np.float32)
    features[rng.random(features.shape) < 0.1] = np.nan
    features[:3, 0] = np.inf, -np.inf, 0
    scaler = rng.uniform(1, 4, (3, 5)).astype(np.float32)
    layers = [(rng.normal(size=shape), rng.normal(size=shape[1])) for shape in ((5, 7), (7, 4), (4, 1))]
    transformed = np.where(np.isfinite(features), np.arcsinh(features.astype(float) / scaler[0]), -1)
    expected = compute_mlp_outputs(np.clip((transformed - scaler[1]) / scaler[2], -5, 5), layers)[:, 0]
    actual = predict_log_odds((scaler, layers), features)
    np.testing.assert_allclose(actual, expected, atol=1e-4)
    np.testing.assert_array_equal(predict_log_odds((scaler, layers), features[333:338]), actual[333:338])


def test_blend_parallel_batches_match_one_batch(trained, split, monkeypatch):
    expected = trained.rank_titles(split.train, 70)
    monkeypatch.setattr(
        CandidateGenerator, "get_batch_ranges", lambda self, count: [(0, 1), (1, 90), (90, count)]
    )
    np.testing.assert_array_equal(trained.rank_titles(split.train, 70), expected)


def test_train_mlp_skewed_and_missing_features_recovers_log_odds():
    rng = np.random.default_rng(0)
    signal = rng.normal(size=30_000)
    is_missing = rng.random(30_000) < 0.3
    features = np.stack(
        [1e4 * np.exp(2 * signal), np.where(is_missing, np.nan, 1), 0 * signal], axis=1, dtype="f4"
    )
    true_log_odds = signal - 2 * is_missing
    labels = rng.logistic(size=30_000) < true_log_odds
    # A sample weight of 2 for the positives doubles the odds.
    mlp = train_mlp(features.copy(), labels, 1.0 + labels, 0)
    assert np.abs(predict_log_odds(mlp, features) - true_log_odds - np.log(2)).mean() < 0.2
