import logging
import math
from dataclasses import dataclass

import numpy as np
import polars as pl
import pytest
from fixtures.retail import load_training_data, make_retail_tables, make_retail_warehouse, split_last_week
from scipy.sparse import csr_array

from hiersql.datasets.diagnostics import save_diagnostics
from hiersql.models import register
from hiersql.models.base import Fitted, Model
from hiersql.models.configs import expand_grid
from hiersql.models.ensembles.members import get_member_names
from hiersql.models.ensembles.selector import Selector
from hiersql.ranking.scores import GroupScores
from hiersql.utils.errors import HiersqlError

MEMBERS = "repeat+popular(window=7)+item_knn(k=30)"
SELECTOR = Selector(members=MEMBERS, recommend_seen=True, period=7, ndcg_at=10)


@pytest.fixture(scope="module")
def retail_warehouse(tmp_path_factory):
    return make_retail_warehouse(tmp_path_factory.mktemp("selector") / "retail.duckdb", *make_retail_tables())


@pytest.fixture(scope="module")
def split(retail_warehouse):
    return split_last_week(retail_warehouse, SELECTOR)


@pytest.fixture(scope="module")
def trained(split):
    return SELECTOR.train(split.train, 0)


def compute_reference_ndcg(trained, split):
    ndcgs = []
    popular_titles = np.argsort(-split.train.user_counts, kind="stable")[:10]
    for row, model_titles in enumerate(trained.rank_titles(split.train, 10).title_indices):
        titles = list(dict.fromkeys([*model_titles[model_titles >= 0], *popular_titles]))[:10]
        relevant_titles = set(split.validation.ground_truth[[row]].indices)
        dcg = sum(1 / math.log2(rank + 2) for rank, title in enumerate(titles) if title in relevant_titles)
        ideal_dcg = sum(1 / math.log2(rank + 2) for rank in range(min(10, len(relevant_titles))))
        ndcgs.append(dcg / ideal_dcg)
    return np.array(ndcgs)


def test_selector_heterogeneous_users_ndcg_exceeds_all_members(trained, split):
    member_ndcgs = [compute_reference_ndcg(member, split).mean() for member in trained.scorer.members]
    assert compute_reference_ndcg(trained, split).mean() > 1.08 * max(member_ndcgs)


def test_selector_lists_match_most_probable_member(trained, split):
    member_indices = trained.scorer.predict_probabilities(split.train).argmax(axis=1)
    member_lists = np.array(
        [member.rank_titles(split.train, 5).title_indices for member in trained.scorer.members]
    )
    expected = member_lists[member_indices, np.arange(len(member_indices))]
    assert len(set(member_indices)) > 1
    assert (trained.rank_titles(split.train, 5).title_indices == expected).all()


def test_selector_dense_scores_match_top_n(trained, split):
    result = trained.rank_titles(split.train, 1)
    dense_scores = trained.scorer.scores(split.train).to_dense(5, 40)
    assert dense_scores.max(axis=1) == pytest.approx(result.scores[5:40, 0])


def test_selector_without_improvement_logs_fallback(split, caplog):
    with caplog.at_level(logging.INFO, "hiersql"):
        trained = SELECTOR.with_params(members="popular(beta=2)+repeat").train(split.train, 0)
    assert "member repeat has" in caplog.text and "no significant improvement" in caplog.text
    assert not trained.scorer.is_classifier_enabled
    expected = trained.scorer.members[1].rank_titles(split.train, 5).title_indices
    assert (trained.rank_titles(split.train, 5).title_indices == expected).all()


def test_selector_saved_diagnostics_appear_in_views(retail_warehouse, trained, split):
    diagnostics = trained.model.compute_diagnostics(
        trained.scorer, split.train, split.validation.ground_truth, 10
    )
    with retail_warehouse.store.write() as db:
        save_diagnostics(db, diagnostics, run_id=77, fold=1)
    run_sql = retail_warehouse.sql
    bounds = run_sql("SELECT * FROM selector_bounds WHERE run_id = 77 AND period = 'test'")
    member_ndcgs = np.array([compute_reference_ndcg(member, split) for member in trained.scorer.members])
    selector_ndcg = compute_reference_ndcg(trained, split).mean()
    expected = [*member_ndcgs.mean(axis=1), selector_ndcg, member_ndcgs.max(axis=0).mean()]
    ndcg_by_name = dict(bounds.select(pl.coalesce("member", "role"), "ndcg").iter_rows())
    names = ["repeat", "popular", "item_knn", "selector", "hindsight"]
    assert [ndcg_by_name[name] for name in names] == pytest.approx(expected)
    bestseller_users_query = "SELECT mode(member) FROM {} WHERE run_id = 77 AND user_id[2:]::INT % 3 = 1"
    assert run_sql(bestseller_users_query.format("selector_labels")).item() == "popular"
    assert run_sql(bestseller_users_query.format("selector_choices")).item() == "popular"
    sums = run_sql("SELECT sum(probability) FROM selector_probabilities WHERE run_id = 77 GROUP BY user_id")
    assert sums.to_series().to_list() == pytest.approx([1] * 450)
    total_importance = run_sql("SELECT sum(importance) FROM selector_importances WHERE run_id = 77").item()
    assert total_importance == pytest.approx(1)


@dataclass(frozen=True)
class TitleIndexScorer(Fitted):
    def scores(self, data):
        scores = np.arange(1, len(data.title_keys) + 1, dtype=np.float32)
        return GroupScores(csr_array(scores[None]), np.zeros(len(data), np.int32))


@register
class TitleIndexModel(Model):
    name = "title_index"

    def fit(self, data, seed):
        return TitleIndexScorer()


@pytest.mark.costly
def test_selector_custom_member_is_stored_and_replaced(retail_warehouse):
    model = SELECTOR.with_params(members=f"title_index+{MEMBERS}")
    retail_warehouse.train("hybrid", model)
    data = load_training_data(retail_warehouse, model)
    expected = model.train(data, 0).rank_titles(data, 3).scores
    assert retail_warehouse.recommend("hybrid", top_n=3)["score"].sort().to_list() == sorted(expected.ravel())
    count_query = "SELECT count(*) FROM selector_choices WHERE recommender = 'hybrid'"
    assert retail_warehouse.sql(count_query).item() == 450
    retail_warehouse.train("hybrid", "popular")
    assert retail_warehouse.sql(count_query).item() == 0


def test_selector_default_members_are_other_models_of_grid():
    implicit_config = expand_grid("popular,item_knn,selector", {"k": "5,10"})[-1]
    assert get_member_names(implicit_config.members) == ["popular", "item_knn(k=5)", "item_knn(k=10)"]
    explicit_config = expand_grid("popular,selector", {"members": "svd+als"})[-1]
    assert get_member_names(explicit_config.members) == ["svd", "als"]


def test_selector_json_round_trip_preserves_params():
    model = Selector(members="popular+rp3beta(k=5 beta=0.5)", lightgbm="n_estimators=7+eta=0.3")
    assert Selector.model_validate_json(model.model_dump_json()).model_dump() == model.model_dump()


def test_selector_lightgbm_params_reach_classifier(split):
    config = SELECTOR.with_params(lightgbm="n_estimators=7+num_leaves=2")
    model_text = config.train(split.train, 0).scorer.classifier_text
    assert model_text.count("num_leaves=2\n") == model_text.count("\nTree=") == 7 * 3


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"members": "popular+alz"}, "Did you mean 'als'"),
        ({"members": "als(factors=32"}, "write members like"),
        ({"members": "als(factor=32)"}, "Did you mean 'factors'"),
        ({"members": "als(c=2)"}, "inherit c from their ensemble"),
        ({"members": ""}, "at least one model"),
        ({"lightgbm": "num_leafs=3"}, "Unknown LightGBM setting"),
        ({"lightgbm": "n_estimators=0"}, "whole number above 0"),
        ({"lightgbm": "objective=regression"}, "cannot be changed"),
    ],
)
def test_selector_invalid_params_raise(params, message):
    with pytest.raises(HiersqlError, match=message):
        Selector(**params)
