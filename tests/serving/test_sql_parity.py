"""Logic that exists in both SQL and Python gives equal recommendations, for every built-in model.

The warehouse has abandoned titles and events of weight 0. Every model has a popularity penalty, and time decay if
it supports that. Lists of all titles reach negative scores and the fallback.
"""

import json

import polars as pl
import pytest
from fixtures.contents import copy_warehouse
from fixtures.models import INSTALLED_MODELS
from fixtures.streaming import (
    append_interactions,
    get_lists_with_parity_check,
    get_titles,
    make_streaming_warehouse,
    run_sql,
)

from hiersql.models import get_model_class

ALL_TITLES = 1000
# One model per scorer type. The cases of the other models are costly.
REPRESENTATIVE_MODELS = ("item_knn", "user_knn", "svd", "repeat", "popular", "demographic")
MODELS = [
    pytest.param(name, marks=() if name in REPRESENTATIVE_MODELS else pytest.mark.costly)
    for name in INSTALLED_MODELS
]
# Each model gets those of these parameters that it has.
PARAMS = {"beta": 0.25, "half_life": 45, "k": 6, "shrink": 2, "factors": 4}
BOOSTS = [
    "SELECT item_id, 4 AS boost FROM items WHERE series IS NULL",
    "SELECT 'u7' AS user_id, 'drama' AS segment_id, 0.3 AS boost",
    "SELECT item_id, language AS user_language, 1.7 AS boost FROM items",
]


def train_model(warehouse, model_name, **params):
    model_fields = get_model_class(model_name).model_fields
    params |= {name: value for name, value in PARAMS.items() if name in model_fields}
    warehouse.train("parity", model_name, "shows", set=params)


@pytest.fixture(scope="module")
def edge_cases(tmp_path_factory):
    """A warehouse, and the films that u1 abandoned and dismissed in it."""
    warehouse = make_streaming_warehouse(tmp_path_factory.mktemp("edge_cases"))
    abandoned_id, dismissed_id = warehouse.recommend("shows", ["u1"], 30).filter(kind="item")["id"][:2]
    append_interactions(warehouse, "u1", [abandoned_id], portion=0.1)
    dislike = pl.DataFrame({"user_id": ["u1"], "item_id": [dismissed_id], "time": ["2026-01-01"]})
    warehouse.load({"dislike": dislike}, append=True, event_weights={"dislike": 0})
    return warehouse, {("item", abandoned_id), ("item", dismissed_id)}


@pytest.fixture(scope="module", params=MODELS)
def trained_warehouse(request, edge_cases, tmp_path_factory):
    warehouse = copy_warehouse(edge_cases[0], tmp_path_factory.mktemp(request.param))
    train_model(warehouse, request.param)
    return warehouse


def test_sql_scores_exclusions_and_fallback_match_python(trained_warehouse, edge_cases):
    lists = get_lists_with_parity_check(trained_warehouse, "parity", n=ALL_TITLES)
    _, seen_titles = edge_cases
    params = json.loads(
        run_sql(trained_warehouse, "SELECT params FROM recommenders WHERE recommender = 'parity'").item()
    )
    expected = seen_titles if params["recommend_seen"] else set()
    assert seen_titles & set(get_titles(lists.filter(user_id="u1"))) == expected
    assert seen_titles <= set(get_titles(lists.filter(user_id="nobody")))


@pytest.mark.parametrize(
    ("rules", "top_n"),
    [
        pytest.param({"boost": BOOSTS}, ALL_TITLES, id="boosts", marks=pytest.mark.costly),
        pytest.param({"set": {"cap": "genres:2"}}, 12, id="cap", marks=pytest.mark.costly),
        pytest.param(
            {"set": {"balance": "genres", "balance_share": "drama:0.5+comedy:0.25", "balance_strength": 0.8}},
            12,
            id="fixed shares",
            marks=pytest.mark.costly,
        ),
        pytest.param(
            {"boost": BOOSTS, "set": {"balance": "kind", "balance_strength": 0.6, "cap": "genres:3"}},
            12,
            id="boosts, cap and history shares",
        ),
    ],
)
def test_sql_constraints_match_python(trained_warehouse, tmp_path, rules, top_n):
    warehouse = copy_warehouse(trained_warehouse, tmp_path)
    unconstrained = warehouse.recommend("parity", ["u1", "u7", "nobody"], top_n)
    warehouse.rules("parity", **rules)
    assert not get_lists_with_parity_check(warehouse, "parity", ["u1", "u7", "nobody"], top_n).equals(
        unconstrained
    )


@pytest.mark.costly
@pytest.mark.parametrize("model_name", INSTALLED_MODELS)
def test_sql_with_recommend_seen_matches_python(edge_cases, tmp_path, model_name):
    warehouse = copy_warehouse(edge_cases[0], tmp_path)
    train_model(warehouse, model_name, recommend_seen=True)
    lists = get_lists_with_parity_check(warehouse, "parity", n=ALL_TITLES)
    assert edge_cases[1] <= set(get_titles(lists.filter(user_id="u1")))
