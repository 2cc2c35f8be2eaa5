"""The parameter `live_model`, and the live model's part in the lists of a `Recommender`."""

import json
import pickle
from dataclasses import dataclass, replace
from types import SimpleNamespace

import numpy as np
import pytest
from fixtures.event_data import load_event_data
from fixtures.matrices import generate_ratings, make_dataset

import hiersql
from hiersql.models.base import TrainedModel
from hiersql.models.baselines.popular import Popular
from hiersql.models.factorization.svd import SVD
from hiersql.models.neighborhood.item_knn import ItemKNN
from hiersql.models.neighborhood.rp3beta import RP3beta
from hiersql.models.neighborhood.user_knn import UserKNN
from hiersql.ranking.constraints import RankingConstraints
from hiersql.recommender import STORED_CANDIDATE_COUNT, Recommender, Tier
from hiersql.utils.errors import InvalidArgumentError

TITLE_COUNT = 160


@dataclass(frozen=True)
class AscendingScorer(hiersql.Fitted):
    """Scores each title by its key."""

    member: TrainedModel | None = None

    def scores(self, data):
        return hiersql.Dense(lambda start, stop: np.tile(data.title_keys, (stop - start, 1)))

    def get_live_member(self):
        return self.member


class Ascending(hiersql.Model):
    name = "ascending"

    def fit(self, data, seed):
        return AscendingScorer()


@pytest.fixture(scope="module")
def data():
    dataset = make_dataset(generate_ratings(0, 60, TITLE_COUNT, 0.03, binary=False)).drop_empty_rows()
    return replace(dataset, loader=SimpleNamespace(now=None))


def train_recommender(model, data):
    return Recommender.from_dataset(model.train(data, 0), data)


def test_live_model_is_in_params_only_when_set():
    assert "live_model" not in json.loads(Popular().model_dump_json())
    model = Popular(live_model="rp3beta(k=200 beta=0.25)")
    restored = Popular(**json.loads(model.model_dump_json())).live_model
    assert (restored.name, restored.k, restored.beta) == ("rp3beta", 200, 0.25)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("als", "SQL cannot compute als. Choose from: item_knn"),
        ("item_knn+ease", "expected one model"),
        ("item_knn(min_portion=0.5)", "which it inherits"),
        ("item_knn(k=0)", "Bad k"),
    ],
)
def test_invalid_live_model_raises(value, message):
    with pytest.raises(InvalidArgumentError, match=message):
        Popular(live_model=value)


def test_custom_live_model_without_sql_raises(data):
    with pytest.raises(InvalidArgumentError, match="SQL cannot compute its scorer AscendingScorer"):
        train_recommender(Popular(live_model=Ascending()), data).for_visitors()


@pytest.mark.parametrize(
    ("model", "expected_name"),
    [
        (Popular(), "popular"),
        (SVD(factors=4), "svd"),
        (Ascending(), "item_knn"),
        (ItemKNN(live_model="rp3beta"), "rp3beta"),
    ],
)
def test_for_visitors_selects_live_model(data, model, expected_name):
    visitor_model = train_recommender(model.with_params(cap="genres:2"), data).for_visitors().trained.model
    assert (visitor_model.name, visitor_model.cap) == (expected_name, "genres:2")


def test_for_visitors_selects_live_member(data):
    trained = TrainedModel(Ascending(), AscendingScorer(RP3beta().train(data, 0)), data.popularity)
    assert (
        Recommender.from_dataset(trained, data).for_visitors().trained.scorer is trained.scorer.member.scorer
    )


@pytest.mark.parametrize("denied_count", [0, 95])
def test_list_has_candidates_then_live_model_then_popular(data, denied_count):
    history = data.take_rows(np.array([np.argmax(data.history_lengths)]))
    constraints = RankingConstraints().restrict_to(data.title_keys <= TITLE_COUNT - denied_count)
    rows = train_recommender(Ascending(), data).recommend(history, constraints, TITLE_COUNT)

    unseen_keys = np.delete(data.title_keys, history.ratings.indices)[::-1]
    candidates = [key for key in unseen_keys[:STORED_CANDIDATE_COUNT] if key <= TITLE_COUNT - denied_count]
    live_rows = train_recommender(ItemKNN(), data).recommend(history, constraints, TITLE_COUNT)
    tail = [(key, max(tier, Tier.LIVE_MODEL)) for key, tier in live_rows["title_key", "tier"].rows()]
    assert rows["title_key", "tier"].rows() == [(key, Tier.MODEL) for key in candidates] + [
        entry for entry in tail if entry[0] not in candidates
    ]
    assert set(rows["tier"]) == set(Tier) - {Tier.PINNED}


def test_live_model_is_fitted_on_first_use_once_per_dataset(data, monkeypatch):
    data = replace(data)
    fit, fitted_models = ItemKNN.fit, []
    monkeypatch.setattr(ItemKNN, "fit", lambda model, *args: fitted_models.append(model) or fit(model, *args))
    train_recommender(Ascending(), data).recommend(data, RankingConstraints(), 10)
    assert not fitted_models
    for beta in (0, 0.5):
        train_recommender(Ascending(beta=beta), data).recommend(data, RankingConstraints(), TITLE_COUNT)
    assert len(fitted_models) == 1


def test_pickled_recommender_keeps_live_model(data):
    recommender = train_recommender(Ascending(), data)
    copy = pickle.loads(pickle.dumps(recommender))
    assert (copy.live_model.trained.scorer.weights != recommender.live_model.trained.scorer.weights).nnz == 0


def test_for_visitors_ignores_user_keys_and_ages(tmp_path):
    rows = [("u1", "a", 0), ("u1", "b", 90), ("u2", "a", 1), ("u2", "c", 2), ("u3", "b", 3), ("u3", "d", 4)]
    data = load_event_data(tmp_path, rows)
    visitors = train_recommender(UserKNN(half_life=1, recommend_seen=True), data).for_visitors()
    scores = visitors.recommend(data.slice_rows(0, 1), RankingConstraints(), 4)["score"]
    # u1's own training row is a neighbor with cosine 1, and u2 and u3 have cosine 0.5.
    assert scores.to_list() == pytest.approx([1.5, 1.5, 0.5, 0.5])


def test_members_do_not_inherit_live_model():
    blend = hiersql.models.get_model_class("blend")(live_model="ease")
    assert {member.live_model for member in blend.get_member_configs()} == {None}
