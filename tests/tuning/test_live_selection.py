"""The live model that `tune` gives its winner."""

import json
from datetime import datetime, timedelta

import numpy as np
import polars as pl
import pytest

import hiersql
from hiersql.datasets.source import DataSource
from hiersql.evaluation.request import EvaluationRequest
from hiersql.evaluation.runs import Evaluation
from hiersql.tuning.visitors import VisitorScorer, create_visitor_fold

START = datetime(2024, 1, 1)
COURSE_COUNT, LESSON_COUNT = 25, 4


def make_visits(user_count=900):
    """Each user takes the lessons of one course within an hour, and never returns. Low courses are popular."""
    rng = np.random.default_rng(0)
    weights = 1 / np.arange(1, COURSE_COUNT + 1)
    courses = rng.choice(COURSE_COUNT, user_count, p=weights / weights.sum())
    rows = [
        (f"u{user}", f"c{course}-{lesson}", START + timedelta(hours=user, minutes=lesson))
        for user, course in enumerate(courses)
        for lesson in range(LESSON_COUNT)
    ]
    return pl.DataFrame(rows, ["user_id", "item_id", "time"], orient="row")


@pytest.fixture(scope="module")
def course_warehouse(tmp_path_factory):
    warehouse = hiersql.connect(tmp_path_factory.mktemp("live") / "courses.duckdb")
    visits = make_visits()
    warehouse.load(visits, visits.select("item_id").unique())
    return warehouse


def read_recommender(warehouse, name):
    model, params = warehouse.sql(
        "SELECT model, params FROM recommenders WHERE recommender = $name", name=name
    ).row(0)
    return model, json.loads(params)


@pytest.mark.costly
@pytest.mark.parametrize(
    "options",
    [
        {"model": "popular"},
        # With histories that end at the cutoff, every test user is unknown, and no model beats popular.
        pytest.param({"model": "item_knn", "horizon": "4d"}, marks=pytest.mark.costly),
    ],
)
def test_tune_popular_winner_serves_visitors_with_personalized_model(course_warehouse, options):
    course_warehouse.tune("home", trials=1, top_n=3, **options)
    model, params = read_recommender(course_warehouse, "home")
    assert (model, params["live_model"]["model"]) == ("popular", "item_knn")
    titles = course_warehouse.sql(
        "SELECT id, source FROM recommend_for('home', ['c7-0'], n := 3) ORDER BY id"
    )
    assert titles.rows() == [(f"c7-{lesson}", "item_knn") for lesson in (1, 2, 3)]


@pytest.mark.costly
@pytest.mark.parametrize(
    ("params", "expected_live_model"), [({}, None), ({"live_model": "rp3beta"}, "rp3beta")]
)
def test_tune_best_or_explicit_live_model_is_kept(course_warehouse, params, expected_live_model):
    course_warehouse.tune("kept", model="item_knn", trials=1, top_n=3, set=params | {"beta": 0, "k": 50})
    model, stored_params = read_recommender(course_warehouse, "kept")
    assert (model, stored_params.get("live_model", {}).get("model")) == ("item_knn", expected_live_model)


@pytest.mark.costly
def test_tune_winner_whose_ratings_hurt_visitors_is_replaced(course_warehouse, monkeypatch):
    def score(self, config):
        return np.arange(100) % 2 * (0.1 if config.max_val == 2 else 1)

    monkeypatch.setattr(VisitorScorer, "score", score)
    # The first configuration has the default rating parameters, and k=1 makes it the worse one for known users.
    models = [hiersql.ItemKNN(k=1, beta=0), hiersql.RP3beta(max_val=2)]
    course_warehouse.tune("replaced", model=models, trials=2, top_n=3)
    trials = course_warehouse.sql("FROM trials WHERE recommender = 'replaced' ORDER BY value DESC, trial")
    assert (trials["model"][0], trials["chosen"][0]) == ("rp3beta", False)
    assert "visitors" in trials["note"][0]
    assert read_recommender(course_warehouse, "replaced")[1]["max_val"] != 2


@pytest.mark.parametrize("protocol", ["replay", "last", "holdout", "loo"])
def test_visitor_fold_has_few_titles_and_no_identity(course_warehouse, protocol):
    source = DataSource(course_warehouse.store)
    request = EvaluationRequest.from_options(protocol, "loo", {}, target="items", top_ns=[3], seed=0)
    model = hiersql.Popular(aggregation="sum", c=1, max_val=1, min_portion=0.5)
    fold = create_visitor_fold(Evaluation(source, request).splitter.create_folds(source, model)[0], seed=0)
    assert set(fold.test.history_lengths) == {1, 2, 3}
    assert (fold.test.user_keys < 0).all()
    assert fold.ground_truth_matrix.sum(axis=1).min() >= 1
    assert not fold.ground_truth_matrix.multiply(fold.test.ratings).nnz
    if protocol in ("replay", "last"):
        # Titles are ordered by id, so the latest lessons directly precede the relevant ones.
        requested, relevant = fold.test.ratings.toarray() > 0, fold.ground_truth_matrix.toarray() > 0
        assert (requested.argmax(axis=1) + fold.test.history_lengths == relevant.argmax(axis=1)).all()
