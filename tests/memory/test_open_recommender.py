"""`open_recommender` gives the lists of the warehouse, and follows its copy."""

import gc
import logging
import weakref
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from itertools import pairwise
from threading import Event

import polars as pl
import pytest
from data.format_1.fixture import extract_file
from fixtures.custom_models import CUSTOM_MODELS
from fixtures.models import INSTALLED_MODELS
from fixtures.published import (
    assert_rows_equal,
    copy_template,
    fetch_expected_rows,
    get_film_id,
    get_template,
    list_macro_cases,
    wait_until,
)
from fixtures.streaming import USERS, append_interactions, run_sql

import hiersql
from hiersql.models import BUILT_IN_MODELS, get_model_class
from hiersql.serving.scorer_storage import find_scorer_class

SMALL_PARAMS = {"factors": 4, "epochs": 1, "members": "popular+item_knn+svd(factors=4)", "beta": 0.25}


@pytest.fixture(scope="module")
def recommender():
    with hiersql.open_recommender(get_template()[1], "ruled") as recommender:
        yield recommender


def get_titles(rows):
    return [f"{row['kind']}:{row['id']}" for row in rows]


def assert_matches_warehouse(recommender, warehouse, **keywords):
    expected = warehouse.recommend(recommender.name, USERS, **keywords).to_dicts()
    assert [row for user in USERS for row in recommender.recommend(user, **keywords)] == expected


def test_recommend_matches_warehouse(recommender):
    assert_matches_warehouse(recommender, get_template()[0], top_n=200)


@pytest.mark.parametrize(
    ("macro", "keywords", "call"),
    [
        pytest.param(*case, id=case[0], marks=() if case[0] == "recommend" else pytest.mark.costly)
        for case in list_macro_cases()
    ],
)
def test_method_matches_sql(recommender, macro, keywords, call):
    assert_rows_equal(getattr(recommender, macro)(**keywords), fetch_expected_rows(call))


@pytest.mark.costly
@pytest.mark.parametrize("name", [*INSTALLED_MODELS, *CUSTOM_MODELS])
def test_recommend_with_every_model_matches_warehouse(tmp_path, name):
    if name == "sasrec":
        pytest.importorskip("torch")
    warehouse, path = copy_template(tmp_path)
    model_class = CUSTOM_MODELS.get(name) or get_model_class(name)
    params = {key: value for key, value in SMALL_PARAMS.items() if key in model_class.model_fields}
    warehouse.train("tested", model_class(**params), "shows")
    append_interactions(warehouse, "u1", [get_film_id(3)])
    with hiersql.open_recommender(warehouse.publish(path), "tested") as recommender:
        assert_matches_warehouse(recommender, warehouse)
        exclude = get_titles(recommender.recommend("u1", 2))
        assert_matches_warehouse(recommender, warehouse, top_n=50, within="drama", exclude=exclude)


@pytest.mark.costly
def test_recommend_with_every_constraint_and_added_title_matches_warehouse(tmp_path):
    warehouse, path = copy_template(tmp_path)
    items = run_sql(warehouse, "SELECT * EXCLUDE (in_catalog) FROM items WHERE series IS NULL LIMIT 1")
    warehouse.load(items=items.with_columns(item_id=pl.lit("added")), append=True)
    warehouse.rules(
        "ruled",
        deny="SELECT 'u7' AS user_id, item_id FROM items WHERE hash(item_id) % 2 = 0",
        boost="SELECT 'added' AS item_id, 500 AS boost",
        set={"cap": "genres:3", "balance": "kind"},
    )
    with hiersql.open_recommender(warehouse.publish(path), "ruled") as recommender:
        assert_matches_warehouse(recommender, warehouse)
        assert_matches_warehouse(recommender, warehouse, within=["drama", "comedy"], top_n=8)
        attributes = {"language": items["language"].item()}
        assert_matches_warehouse(recommender, warehouse, user_attributes=attributes)
        assert "item:added" in get_titles(recommender.recommend("u1", 200, user_attributes=attributes))


@pytest.mark.costly
def test_threads_across_publishes_get_old_or_new_list_and_release_old_copy(tmp_path):
    warehouse, path = copy_template(tmp_path)
    recommender = hiersql.open_recommender(path, "shows")
    old_snapshot = weakref.ref(recommender._engine.get_snapshot())
    old_time, titles = recommender.published_at, get_titles(recommender.recommend("u1", 3))
    is_done = Event()

    def request_until_done(**keywords):
        first_titles = []
        while not is_done.wait(0.005):
            first_titles += get_titles(recommender.recommend("u1", 1, **keywords))
            assert recommender.similar_to(titles[2], 1) if keywords else True
        return list(dict.fromkeys(first_titles))

    gc.disable()
    with ThreadPoolExecutor() as executor:
        futures = [
            executor.submit(request_until_done, **keywords) for keywords in ({}, {}, {"recent": ["?"]})
        ]
        try:
            for title, next_title in pairwise(titles):
                kind, id = title.split(":")
                warehouse.rules("shows", deny=f"SELECT '{kind}' AS kind, '{id}' AS id")
                warehouse.publish(path)
                wait_until(lambda: get_titles(recommender.recommend("u1", 1)) == [next_title])  # noqa: B023
            wait_until(lambda: old_snapshot() is None)
        finally:
            is_done.set()
            gc.enable()
    for future in futures:
        assert future.result() in (titles[:2], titles)
    assert recommender.published_at > old_time
    recommender.close()
    with pytest.raises(hiersql.HiersqlError, match="is closed"):
        recommender.recommend("u1")


@pytest.mark.costly
@pytest.mark.parametrize("fault", ["missing", "not a database", "without the recommender"])
def test_unusable_copy_keeps_previous_one_until_next_publish(tmp_path, caplog, fault):
    warehouse, path = copy_template(tmp_path)
    with hiersql.open_recommender(path, "shows") as recommender, caplog.at_level(logging.WARNING, "hiersql"):
        rows, similar_rows = recommender.recommend("u1"), recommender.similar_to(f"item:{get_film_id()}")
        if fault == "without the recommender":
            warehouse.drop(recommender="shows")
            warehouse.publish(path)
            warehouse.train("shows", "item_knn", "shows")
        else:
            path.unlink()
            if fault == "not a database":
                path.write_text("text")
        wait_until(lambda: "Still serving" in caplog.text)
        with pytest.raises(hiersql.HiersqlError):
            recommender.refresh()
        assert recommender.recommend("u1") == rows
        assert recommender.similar_to(f"item:{get_film_id()}") == similar_rows

        path.unlink(missing_ok=True)
        warehouse.erase("u1")
        warehouse.publish(path)
        recommender.refresh()
        assert {row["source"] for row in recommender.recommend("u1")} == {"popular"}


@pytest.mark.costly
def test_rule_with_as_of_expires_without_publish(tmp_path):
    warehouse, path = copy_template(tmp_path)
    first, second = warehouse.recommend("shows", user="u1", top_n=2).to_dicts()
    # The licence ends five seconds after the publication, however long that takes.
    warehouse.rules(
        "shows",
        deny=f"SELECT '{first['kind']}' AS kind, '{first['id']}' AS id FROM published_copy "
        "WHERE as_of > published_at + INTERVAL 5 SECOND",
    )
    with hiersql.open_recommender(warehouse.publish(path), "shows") as recommender:
        end_time = recommender.published_at + timedelta(seconds=5)
        assert recommender.recommend("u1", 1) == [first] or datetime.now(UTC) > end_time
        wait_until(lambda: recommender.recommend("u1", 1) == [second | {"rank": 1}])


def test_ids_of_any_type_and_no_user_are_accepted(recommender):
    attributes = {"language": "en"}
    film_id = get_film_id()
    rows = recommender.recommend(None, exclude=int(film_id), user_attributes=attributes)
    expected = recommender.recommend("nobody", exclude=[film_id], user_attributes=attributes)
    assert rows and rows == [row | {"user_id": None} for row in expected]


def test_invalid_request_raises(recommender):
    with pytest.raises(hiersql.NotFoundError, match="Unknown segment 'dramma'"):
        recommender.recommend("u1", within="dramma")
    with pytest.raises(hiersql.InvalidArgumentError, match="top_n"):
        recommender.recommend("u1", 0)
    with pytest.raises(hiersql.InvalidArgumentError, match="user takes one id"):
        recommender.recommend(["u1", "u2"])


def test_open_invalid_copy_or_name_raises(tmp_path):
    warehouse, path = get_template()
    with pytest.raises(hiersql.InvalidArgumentError, match=r"not a published copy.*publish\(\)"):
        hiersql.open_recommender(warehouse.path, "shows")
    with pytest.raises(hiersql.NotFoundError):
        hiersql.open_recommender(tmp_path / "missing.duckdb", "shows")
    with pytest.raises(hiersql.NotFoundError, match="Did you mean 'shows'"):
        hiersql.open_recommender(path, "show")


@pytest.mark.costly
def test_audience_matches_sql(recommender):
    assert_rows_equal(
        recommender.audience("drama", 3), fetch_expected_rows("audience('ruled', 'drama', n := 3)")
    )


@pytest.mark.costly
def test_format_1_copy_with_custom_model_without_classes_is_served_unmodified(tmp_path, monkeypatch):
    monkeypatch.setattr(hiersql.models, "_registered", {})
    # Other test modules import the custom scorers, which have no tag.
    monkeypatch.setattr(
        "hiersql.serving.scorer_storage.find_scorer_class",
        lambda node: find_scorer_class(node) if "tag" in node else None,
    )
    path = extract_file("published.duckdb", tmp_path)
    original_bytes, copy = path.read_bytes(), hiersql.connect(path)
    custom_names = [
        name
        for name, model in copy.sql(
            "SELECT recommender, model FROM recommenders WHERE served <> 'live'"
        ).rows()
        if model not in BUILT_IN_MODELS
    ]
    user_id, item_id = copy.sql("SELECT min(user_id), min(item_id) FROM interactions").row(0)
    with hiersql.open_recommender(path, custom_names[0]) as recommender:
        for recent in ([], [item_id]):
            query = "FROM recommend($name, $user_id, recent := $recent)"
            expected = copy.sql(query, name=recommender.name, user_id=user_id, recent=recent).to_dicts()
            assert_rows_equal(recommender.recommend(user_id, recent=recent), expected)
            assert_rows_equal(
                copy.recommend(recommender.name, user=user_id, recent=recent).to_dicts(), expected
            )
    assert path.read_bytes() == original_bytes
