"""The selection of a blend's sources and feature groups."""

import numpy as np
import pytest
from fixtures.retail import load_training_data, make_retail_tables, make_retail_warehouse, split_last_week

from hiersql.models.ensembles.blend import Blend
from hiersql.models.ensembles.pruning import SLOW_GROUPS, select_skipped_groups
from hiersql.models.ensembles.reranker import Examples
from hiersql.serving.repository import load_recommender

BLEND = Blend(
    members="repeat+popular(beta=2)+item_knn(k=30)", recommend_seen=True, period=7, periods=2, candidates=50
)


@pytest.fixture(scope="module")
def retail_warehouse(tmp_path_factory):
    return make_retail_warehouse(
        tmp_path_factory.mktemp("pruning") / "w.duckdb", *make_retail_tables(users=300)
    )


@pytest.mark.costly
def test_select_skipped_groups_keeps_one_copy_of_signal_and_skips_noise():
    rng = np.random.default_rng(0)
    cheap_signal, slow_signal, noise = rng.normal(size=(3, 30_000)).astype(np.float32)
    labels = rng.logistic(size=30_000) < 1.5 * (cheap_signal + slow_signal) - 2
    columns = {
        "sources": cheap_signal,
        "similar_users": slow_signal,
        "transition_paths": noise,
        "markov": slow_signal,
    }
    # Each tree samples a quarter of the columns, so each group has several.
    features = np.repeat(np.column_stack(list(columns.values())), 4, axis=1)
    examples = Examples(features, labels, np.ones(30_000), np.arange(30_000) // 20)
    skipped_groups = select_skipped_groups(examples, np.repeat(list(columns), 4), 0)
    assert skipped_groups == ["similar_users", "transition_paths"]


@pytest.mark.costly
def test_blend_selected_features_keep_ndcg_and_drop_useless_member(retail_warehouse):
    train, validation = split_last_week(retail_warehouse, BLEND)
    full, pruned = (BLEND.with_params(features=value).train(train, 0) for value in ("all", "selected"))
    full_ndcg, pruned_ndcg = (validation.compute_model_ndcg(trained, 10).mean() for trained in (full, pruned))
    assert pruned_ndcg > 0.95 * full_ndcg
    assert "popular" not in [member.model.name for member in pruned.scorer.get_members()]
    full_groups, groups = (
        trained.scorer.candidate_generator.list_column_groups(train.slice_rows(0, 1))
        for trained in (full, pruned)
    )
    assert set(groups) < set(full_groups)


@pytest.mark.costly
def test_blend_fast_on_sample_serves_trained_lists_after_storage_and_erasure(tmp_path):
    warehouse = make_retail_warehouse(tmp_path / "w.duckdb", *make_retail_tables(users=300))
    data = load_training_data(warehouse, BLEND)
    config = BLEND.with_params(features="fast", max_ratings=data.ratings.nnz // 2)
    warehouse.train("home", config)
    with warehouse.store.read() as db:
        stored = load_recommender(db, "home").trained
    assert 0.35 < stored.scorer.get_members()[0].popularity.sum() / data.popularity.sum() < 0.65
    groups = stored.scorer.candidate_generator.list_column_groups(data.slice_rows(0, 1))
    assert not set(groups) & set(SLOW_GROUPS)
    expected = config.train(data, 0).rank_titles(data, 70)
    np.testing.assert_array_equal(stored.rank_titles(data, 70).scores, expected.scores)
    np.testing.assert_array_equal(stored.rank_titles(data.slice_rows(7, 8), 70).scores[0], expected.scores[7])
    assert set(warehouse.recommend("home", user="nobody")["source"]) == {"blend"}
    warehouse.erase(["u7"])
    served = warehouse.sql("SELECT id, source FROM recommend('home', 'u8', n := 70)")
    assert served.equals(warehouse.recommend("home", user="u8", top_n=70).select("id", "source"))
