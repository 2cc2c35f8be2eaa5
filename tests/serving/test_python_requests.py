"""The request context in Python and on the command line: equal to SQL, and `recent` equal to an append."""

import json
from datetime import timedelta

import polars as pl
import pytest
from fixtures.custom_models import CustomDense
from fixtures.published import (
    assert_rows_equal,
    copy_template,
    fetch_expected_rows,
    get_episode_ids,
    get_film_id,
    get_template,
    list_macro_cases,
)
from fixtures.streaming import assert_lists_equal, get_streaming_tables, make_streaming_warehouse, run_sql

import hiersql
from hiersql.models import get_model_class
from hiersql.serving.scorer_storage import load_scorer

NAME_PARAMETERS = {"next_items": "target", "continue_watching": "target", "home_page": "title_recommender"}
parametrize_macros = pytest.mark.parametrize(
    ("macro", "keywords", "call"), [pytest.param(*case, id=case[0]) for case in list_macro_cases()]
)


@pytest.fixture
def served():
    return get_template()[0]


@pytest.mark.costly
@parametrize_macros
def test_twin_matches_sql(served, macro, keywords, call):
    rows = getattr(served, macro)(**keywords, **{NAME_PARAMETERS.get(macro, "name"): "ruled"})
    assert_rows_equal(rows.to_dicts(), fetch_expected_rows(call))


@pytest.mark.costly
@parametrize_macros
def test_command_matches_sql(served, cli, macro, keywords, call):
    keywords = dict(keywords)
    arguments = [keywords.pop("row_recommender")] if macro == "home_page" else []
    arguments += ["ruled", *keywords.pop("item_ids", []), *filter(None, [keywords.pop("id", None)])]
    for name, value in keywords.pop("user_attributes", {}).items():
        arguments += ["--user-attribute", f"{name}={value}"]
    for name, value in keywords.items():
        for entry in value if isinstance(value, list) else [value]:
            arguments += [f"--{name.replace('_', '-')}", *([] if entry is True else [entry])]
    output = cli(macro.replace("_", "-"), served.path, *arguments, "--format", "json").out
    assert_rows_equal(json.loads(output), fetch_expected_rows(call))


@pytest.mark.parametrize("user", ["u1", "nobody"])
@pytest.mark.parametrize(
    ("model", "params"),
    [
        pytest.param(model, params, marks=pytest.mark.costly, id=getattr(model, "name", model))
        for model, params in [
            ("item_knn", {"half_life": 5, "aggregation": "log"}),
            ("user_knn", {"aggregation": "mean"}),
            ("repeat", {}),
            ("als", {"factors": 4}),
            ("word2vec", {"factors": 4, "epochs": 2}),
            ("blend", {"members": "item_knn+svd(factors=4)"}),
            (CustomDense, {}),
        ]
    ],
)
def test_recent_matches_append(tmp_path, model, params, user):
    warehouse, path = copy_template(tmp_path)
    warehouse.train(
        "tested", (get_model_class(model) if isinstance(model, str) else model)(**params), "shows"
    )
    episodes = get_episode_ids()
    recent = [episodes[1], get_film_id(), "no such item", episodes[2], episodes[1]]
    without_recent = warehouse.recommend("tested", user=user).to_dicts()
    in_python = warehouse.recommend("tested", user=user, recent=recent).to_dicts()
    with hiersql.open_recommender(warehouse.publish(path), "tested") as recommender:
        in_memory = recommender.recommend(user, recent=recent)

    latest = run_sql(warehouse, "SELECT max(time) FROM interactions").item()
    times = [latest + timedelta(microseconds=position) for position in range(1, len(recent) + 1)]
    appended = pl.DataFrame({"user_id": user, "item_id": recent, "portion": 1.0, "time": times})
    warehouse.load(appended.filter(pl.col("item_id") != "no such item"), append=True)
    expected = warehouse.recommend("tested", user=user).to_dicts()
    assert expected != without_recent
    assert_rows_equal(in_python, expected)
    assert in_memory == in_python


def test_recent_without_known_id_changes_nothing(served):
    lists = served.recommend("shows", user="nobody", recent=["no such item"])
    assert lists.equals(served.recommend("shows", user="nobody"))


@pytest.mark.costly
def test_recommend_with_user_attributes_for_all_users_is_not_stored(served):
    lists = served.recommend("ruled", top_n=3, user_attributes={"language": "es"})
    items = get_streaming_tables()[1]
    allowed_ids = items.filter(language="es")["item_id"].cast(str).to_list()
    assert set(lists.filter(kind="item")["id"]) <= set(allowed_ids)
    assert lists["user_id"].n_unique() == 80
    assert run_sql(served, "FROM recommendations").is_empty()


@pytest.mark.costly
def test_recommend_applies_rule_that_names_unknown_users(tmp_path):
    warehouse, _ = copy_template(tmp_path)
    first, second = warehouse.recommend("shows", user="new 1", top_n=2).select("kind", "id").rows()
    warehouse.rules("shows", deny=f"SELECT 'new 1' AS user_id, '{first[0]}' AS kind, '{first[1]}' AS id")
    assert warehouse.recommend("shows", user="new 1", top_n=1).select("kind", "id").rows() == [second]
    lists = warehouse.recommend("shows", ["new 2", "new 1", "new 3"], top_n=1)
    assert lists.select("kind", "id").rows() == [first, second, first]


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"recent": ["1"]}, "recent continues the history of one user"),
        ({"users": ["u1", "u2"], "recent": ["1"]}, "recent continues the history of one user"),
        ({"user": "u1", "recent": [["1"]]}, "recent takes one id"),
        ({"user": "u1", "recent": [2.0**60]}, "was rounded as a float"),
        ({"user": "u1", "user_attributes": "language=cs"}, "user_attributes maps each column"),
        ({"user": "u1", "top_n": 2.5}, "top_n 2.5: it must be an integer"),
    ],
)
def test_recommend_invalid_argument_raises(served, keywords, message):
    with pytest.raises(hiersql.InvalidArgumentError, match=message):
        served.recommend("shows", **keywords)


@pytest.mark.costly
def test_recommend_for_one_user_reads_scorer_again_only_after_change(tmp_path, monkeypatch):
    warehouse = make_streaming_warehouse(tmp_path)
    loaded_keys = []

    def record_load(db, key, *arguments):
        loaded_keys.append(key)
        return load_scorer(db, key, *arguments)

    monkeypatch.setattr("hiersql.serving.repository.load_scorer", record_load)
    for load_count, k in enumerate((100, 2), 1):
        warehouse.train("shows", "item_knn", "shows", set={"k": k})
        for user_id in ("u1", "u7"):
            expected = run_sql(warehouse, "FROM recommend('shows', ?)", user_id)
            assert_lists_equal(warehouse.recommend("shows", user=user_id), expected)
        assert len(loaded_keys) == load_count
    warehouse.load(items=pl.DataFrame({"item_id": ["premiere"], "genres": ["drama"]}), append=True)
    assert "premiere" in warehouse.recommend("shows", user="u1", top_n=1000)["id"]
