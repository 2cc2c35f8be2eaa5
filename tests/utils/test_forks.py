"""A forked child succeeds or raises immediately. Each parent is a new interpreter, whose pools have not started."""

import inspect
import subprocess
import sys

import pytest
from fixtures.contents import copy_warehouse

import hiersql

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs fork")

PRELUDE = """
import multiprocessing, os, signal, sys, threading
import hiersql

warehouse = hiersql.connect(sys.argv[1])

def run_child(function):
    signal.alarm(60)
    try:
        print(function(), flush=True)
    except hiersql.HiersqlError as error:
        print(error, flush=True)

def fork(function):
    if not (child := os.fork()):
        run_child(function)
        sys.exit()
    assert os.waitpid(child, 0)[1] == 0

def start_process(function):
    process = multiprocessing.get_context("fork").Process(target=run_child, args=(function,))
    process.start()
    process.join()
    assert process.exitcode == 0

def start_blocked_thread(function):
    is_blocked = threading.Event()
    threading.Thread(target=function, args=(lambda: (is_blocked.set(), threading.Event().wait()),), daemon=True).start()
    is_blocked.wait()

def count_interactions():
    with warehouse.store.read() as db:
        return db.fetch_value("external/count_interactions")
"""


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    warehouse = hiersql.connect(tmp_path_factory.mktemp("template") / "w.duckdb")
    warehouse.load("FROM (VALUES ('a', 'x'), ('b', 'x'), ('b', 'y')) AS rows(\"user\", item)")
    warehouse.train("home", "popular")
    return warehouse


@pytest.fixture
def run_parent(template, tmp_path):
    def run(code):
        command = [sys.executable, "-c", PRELUDE + code, copy_warehouse(template, tmp_path).path]
        result = subprocess.run(command, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stdout.splitlines()

    return run


@pytest.mark.costly
def test_fork_before_first_call_succeeds_and_after_it_raises(run_parent):
    methods = [
        name for name, _ in inspect.getmembers(hiersql.Warehouse, inspect.isfunction) if name[0] != "_"
    ]
    lines = run_parent(f"""
import polars, hiersql.serving
recommend = lambda: warehouse.recommend("home", user="a")["id"].item()
fork(recommend)
print(recommend(), flush=True)
start_process(recommend)
fork(lambda: [run_child(getattr(warehouse, name)) for name in {methods}] and recommend())
print(recommend())
""")
    assert [*lines[:2], lines[-1]] == ["y"] * 3
    for name, line in zip(["recommend", *methods, "recommend"], lines[2:-1], strict=True):
        assert f"{name}() would hang" in line and "'spawn'" in line


def test_fork_while_other_threads_hold_locks_does_not_hang(run_parent):
    lines = run_parent("""
from hiersql.db import locks

def read(block):
    with warehouse.store.read():
        block()

def hold_condition(block):
    with locks._condition:
        block()

start_blocked_thread(read)
start_blocked_thread(lambda block: warehouse.drop(run=iter(block, None)))
fork(warehouse.info)
start_blocked_thread(hold_condition)
fork(count_interactions)
os._exit(0)
""")
    assert "while another thread was in a hiersql call" in lines[0]
    assert lines[1] == "3"


def test_fork_during_write_raises_and_leaves_parent_intact(run_parent):
    lines = run_parent("""
def write(block):
    with warehouse.store.write():
        block()

start_blocked_thread(write)
fork(count_interactions)
print(len(list(warehouse.path.parent.glob(".hiersql-draft-*"))), flush=True)
os._exit(0)
""")
    assert "forked during a write" in lines[0]
    assert lines[1] == "1"


def test_fork_during_read_does_not_keep_file_locked(run_parent):
    lines = run_parent("""
read_end, write_end = os.pipe()
with warehouse.store.read():
    if not (child := os.fork()):
        signal.alarm(60)
        os.read(read_end, 1)
        run_child(count_interactions)
        os._exit(0)
with warehouse.store.open_connection(is_writable=True) as connection:
    connection.execute("DELETE FROM _hiersql.interactions")
os.write(write_end, b".")
assert os.waitpid(child, 0)[1] == 0
""")
    assert lines == ["0"]


@pytest.mark.costly
def test_fork_after_lightgbm_trains_in_child(run_parent):
    lines = run_parent("""
import lightgbm, numpy as np
features = np.random.default_rng(0).random((5000, 5))
settings = {"num_threads": 2, "verbosity": -1}
train = lambda: lightgbm.train(settings, lightgbm.Dataset(features, features[:, 0]), 2).num_trees()
train()
fork(train)
print(train())
""")
    assert lines == ["2", "2"]
