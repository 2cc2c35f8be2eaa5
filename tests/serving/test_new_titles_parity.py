"""SQL and Python serve new titles equally, for every built-in model and each type of custom scorer."""

from dataclasses import dataclass

import numpy as np
import polars as pl
import pytest
from fixtures.contents import copy_warehouse
from fixtures.custom_models import CUSTOM_MODELS
from fixtures.models import INSTALLED_MODELS
from fixtures.streaming import (
    assert_lists_equal,
    get_lists_with_parity_check,
    get_streaming_tables,
    make_streaming_warehouse,
    run_sql,
)

import hiersql
from hiersql.models import get_model_class

USERS = ["u1", "u7", "u23", "newcomer", "nobody"]
PARAMS = {"beta": 0.25, "half_life": 45, "k": 6, "factors": 4}
# These copy the attributes of an item. "0" sorts before every trained title, and the others among them.
COPIED_IDS = {"0": "1", "15a": "2", "3a": "3", "5a": "3", "premiere": "649"}


@dataclass(frozen=True)
class NegativeScorer(hiersql.Fitted):
    """Its scores are log-probabilities."""

    counts: np.ndarray

    def scores(self, data):
        return hiersql.Dense(lambda start, stop: np.tile(np.log(self.counts / 1000), (stop - start, 1)))


class NegativeScores(hiersql.Model):
    name = "negative_scores"

    def fit(self, data, seed):
        return NegativeScorer(data.user_counts + 0.5)


MODELS = (
    {name: get_model_class(name) for name in INSTALLED_MODELS} | CUSTOM_MODELS | {"negative": NegativeScores}
)
CASES = [pytest.param(name, marks=() if name == "negative" else pytest.mark.costly) for name in MODELS]


@pytest.fixture(scope="module")
def catalogued(tmp_path_factory):
    """A warehouse with the film `unseen`, which has no interaction."""
    warehouse = make_streaming_warehouse(tmp_path_factory.mktemp("catalogued"))
    warehouse.drop(recommender="shows")
    warehouse.hierarchy("actors", attribute="actors")
    warehouse.load(
        items=get_streaming_tables()[1].head(1).with_columns(item_id=pl.lit("unseen")), append=True
    )
    return warehouse


@pytest.fixture(scope="module", params=CASES)
def loaded(request, catalogued, tmp_path_factory):
    """The recommender `home`, with films and a series that were added after training, some of them in histories."""
    warehouse = copy_warehouse(catalogued, tmp_path_factory.mktemp(request.param))
    model_class = MODELS[request.param]
    params = {name: value for name, value in PARAMS.items() if name in model_class.model_fields}
    warehouse.train("home", model_class(**params), "shows")
    copies = pl.DataFrame({"new_id": list(COPIED_IDS), "item_id": list(COPIED_IDS.values())})
    items = copies.join(get_streaming_tables()[1], on="item_id").with_columns(
        item_id="new_id", series=pl.col("series") + " II"
    )
    unrelated = pl.DataFrame({"item_id": ["unrelated"]})
    interactions = pl.DataFrame(
        {
            "user_id": ["u1", "u1", "u7", "newcomer"],
            "item_id": ["3a", "unseen", "premiere", "3a"],
            "portion": 1.0,
            "time": "2026-01-01",
        }
    )
    warehouse.load(interactions, pl.concat([items.drop("new_id"), unrelated], how="diagonal"), append=True)
    return warehouse


def test_full_lists_match_and_have_every_new_title(loaded):
    lists = get_lists_with_parity_check(loaded, "home", USERS, 1000)
    expected = {"0", "15a", "3a", "5a", "unseen", "unrelated", "Return to the Silver Circus II"}
    assert expected <= set(lists.filter(user_id="u23")["id"])
    assert not lists["user_id", "kind", "id"].is_duplicated().any()
    assert loaded.recommend("home", USERS, 5).equals(lists.filter(pl.col("rank") <= 5))


@pytest.mark.parametrize(
    ("user_column", "constraints"),
    [
        pytest.param("", {}, id="shared"),
        pytest.param(", 'u7' AS user_id", {}, id="per user", marks=pytest.mark.costly),
        pytest.param(
            "",
            {"cap": "genres:2", "balance": "kind", "balance_strength": 0.3},
            id="reranked",
            marks=pytest.mark.costly,
        ),
    ],
)
def test_boost_ranks_unrelated_title_first(loaded, tmp_path, user_column, constraints):
    warehouse = copy_warehouse(loaded, tmp_path)
    warehouse.rules(
        "home", boost=f"SELECT 'unrelated' AS item_id, 1000000 AS boost{user_column}", set=constraints
    )
    users = ["u7", "newcomer", "nobody"]
    lists = get_lists_with_parity_check(warehouse, "home", users, 8)
    assert lists.filter(id="unrelated", rank=1)["user_id"].to_list() == (["u7"] if user_column else users)


@pytest.mark.costly
def test_filtered_lists_match(loaded):
    lists = get_lists_with_parity_check(loaded, "home", USERS[:3], 100, within="horror", exclude=["0"])
    assert {"0", "15a", "unrelated"} & set(lists["id"]) == {"15a"}


@pytest.mark.costly
def test_similar_to_and_because_relate_copies_of_one_film(loaded):
    assert {"3", "5a"} <= set(run_sql(loaded, "FROM similar_to('home', '3a', n := 5)")["id"])
    assert run_sql(loaded, "FROM because('home', 'newcomer', '5a')")["id"].to_list() == ["3a"]


@pytest.mark.costly
def test_in_memory_lists_match_sql(loaded, tmp_path):
    with hiersql.open_recommender(loaded.publish(tmp_path / "copy.duckdb"), "home") as recommender:
        lists = {
            f"recommend('home', '{user_id}', n := 200)": recommender.recommend(user_id, top_n=200)
            for user_id in USERS
        }
        lists["recommend_for('home', ['3a', '1'], n := 200)"] = recommender.recommend_for(
            ["3a", "1"], top_n=200
        )
    for call, rows in lists.items():
        expected = run_sql(loaded, f"SELECT kind, id, score, source FROM {call}")
        assert_lists_equal(pl.DataFrame(rows).select(expected.columns), expected)
