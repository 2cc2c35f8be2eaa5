"""A recommender in forked workers. Each parent is a new interpreter, which has used polars and DuckDB."""

import os
import subprocess
import sys

import pytest
from fixtures.paths import REPOSITORY_ROOT
from fixtures.published import copy_template

pytestmark = [pytest.mark.costly, pytest.mark.skipif(sys.platform != "linux", reason="needs fork")]

PRELUDE = """
import multiprocessing, os, shutil, signal, sys, time
import psutil
import hiersql

warehouse, path = hiersql.connect(sys.argv[1]), sys.argv[2]

def run_in_child(function):
    if not (child := os.fork()):
        signal.alarm(120)
        function()
        sys.exit()  # Unlike os._exit, this destroys the inherited objects.
    assert os.waitpid(child, 0)[1] == 0

def list_helpers():
    return psutil.Process().children()
"""


@pytest.fixture
def run_parent(tmp_path):
    warehouse, path = copy_template(tmp_path)

    def run(code):
        command = [
            sys.executable,
            "-W",
            "ignore::DeprecationWarning",
            "-c",
            PRELUDE + code,
            warehouse.path,
            path,
        ]
        environment = os.environ | {"PYTHONPATH": str(REPOSITORY_ROOT / "tests")}
        result = subprocess.run(command, capture_output=True, text=True, env=environment, cwd=tmp_path)
        assert (result.returncode, result.stderr) == (0, "")

    return run


def test_child_shares_parent_copy_and_then_follows_publish(run_parent):
    run_parent("""
recommender = hiersql.open_recommender(path, "ruled")
old_rows = recommender.recommend("u1")
requests = [
    lambda: recommender.recommend("u7", recent=["1"], within="drama"),
    lambda: recommender.continue_watching("u7"),
]
expected = [request() for request in requests]
warehouse.erase("u1")
warehouse.publish("next.duckdb")

def follow_publish():
    assert recommender.recommend("u1") == old_rows and not list_helpers()
    os.replace("next.duckdb", path)
    while recommender.recommend("u1") == old_rows:
        time.sleep(0.02)
    assert [request() for request in requests] == expected
    try:
        recommender.recommend("u1", within="dramma")
    except hiersql.NotFoundError:
        return
    raise AssertionError

run_in_child(follow_publish)
assert [request() for request in requests] == expected and not list_helpers()
""")


def test_pool_worker_with_polars_scorer_survives_killed_helper(run_parent):
    run_parent("""
from fixtures.custom_models import CustomDense

warehouse.train("custom", hiersql.register(CustomDense)(), "shows")
recommender = hiersql.open_recommender(warehouse.publish(path), "custom")
expected = recommender.recommend("u1", recent=["1"])

def recommend_twice():
    rows = recommender.recommend("u1", recent=["1"])
    list_helpers()[0].kill()
    return rows, recommender.recommend("u1", recent=["1"]), list_helpers()[0].pid

with multiprocessing.get_context("fork").Pool(1) as pool:
    first, second, helper_pid = pool.apply_async(recommend_twice).get(120)
assert first == second == expected and expected[0]["source"] == "custom_dense"
try:
    while psutil.Process(helper_pid).status() != psutil.STATUS_ZOMBIE:
        time.sleep(0.02)
except psutil.NoSuchProcess:
    pass
""")


def test_child_opens_recommender_after_parent_used_polars(run_parent):
    run_parent("""
expected = warehouse.recommend("shows", user="u1").to_dicts()

def open_and_recommend():
    with hiersql.open_recommender(path, "shows") as recommender:
        assert recommender.recommend("u1") == expected
    assert not list_helpers()

run_in_child(open_and_recommend)
""")


def test_child_scores_every_inheritable_model_without_helper(run_parent):
    run_parent("""
from hiersql.models import BUILT_IN_MODELS, get_model_class

names = [name for name in BUILT_IN_MODELS if name not in ("demographic", "selector", "sasrec", "association")]
params = {"factors": 4, "epochs": 1, "members": "popular+item_knn+svd(factors=4)"}
for name in names:
    fields = get_model_class(name).model_fields
    warehouse.train(name, name, "shows", set={key: params[key] for key in params if key in fields})
warehouse.publish(path)
recommenders = [hiersql.open_recommender(path, name) for name in names]
expected = [warehouse.recommend(name, user="u7", exclude="1").to_dicts() for name in names]

def recommend_with_each():
    assert [recommender.recommend("u7", exclude="1") for recommender in recommenders] == expected
    assert not list_helpers()

run_in_child(recommend_with_each)
""")
