"""How `trainer` is resolved and stored. These tests give the same result with and without gensim."""

import json
import pickle
import sys
from datetime import datetime, timedelta
from importlib import metadata
from types import SimpleNamespace

import duckdb
import numpy as np
import polars as pl
import pytest

import hiersql.models
from hiersql import Blend, HiersqlError, NextItem, Selector, Word2Vec
from hiersql.models.sequential import cbow, trainers

SMALL_PARAMS = {"factors": 4, "epochs": 1}
parametrize_models = pytest.mark.parametrize("model", ["word2vec", "next_item"])


@pytest.fixture
def set_gensim_version(monkeypatch):
    """Return a setter of the installed version, or None. The gensim trainer becomes a stub that records its calls."""
    calls = []

    def train_vectors(*corpus, **options):
        calls.append(options)
        return cbow.train_vectors(*corpus, **options)

    def set_version(version):
        def get_version(name):
            if name != "gensim" or version is None:
                raise metadata.PackageNotFoundError(name)
            return version

        fake = SimpleNamespace(version=get_version, PackageNotFoundError=metadata.PackageNotFoundError)
        monkeypatch.setattr(trainers, "metadata", fake)
        return calls

    monkeypatch.setattr(
        hiersql.models.sequential, "cbow_gensim", SimpleNamespace(train_vectors=train_vectors), False
    )
    # Any import of gensim raises.
    monkeypatch.setitem(sys.modules, "gensim", None)
    return set_version


@pytest.fixture
def loaded_warehouse(warehouse):
    rng = np.random.default_rng(0)
    start = datetime(2024, 1, 1)
    rows = [
        (f"u{user}", f"i{item}", start + timedelta(days=day))
        for user in range(30)
        for day, item in enumerate(rng.permutation(20)[:6])
    ]
    warehouse.load(pl.DataFrame(rows, ["user_id", "item_id", "time"], orient="row"))
    return warehouse


def read_trainers(warehouse, view, path="$.trainer"):
    return warehouse.sql(f"SELECT params ->> '{path}' FROM {view}").to_series().to_list()


@pytest.mark.parametrize(
    ("version", "expected"),
    [(None, "builtin"), ("0.10.1", "builtin"), ("3.8.3", "builtin"), ("4.4.0", "gensim"), ("10.0", "gensim")],
)
def test_trainer_auto_resolves_by_gensim_version(set_gensim_version, version, expected):
    set_gensim_version(version)
    assert [Word2Vec().trainer, NextItem(trainer="auto").trainer] == [expected] * 2
    assert Word2Vec(trainer="builtin").trainer == "builtin"


def test_trainer_unknown_value_raises():
    with pytest.raises(HiersqlError, match=r"Bad trainer 'fast'.*'auto', 'gensim' or 'builtin'"):
        Word2Vec(trainer="fast")


def test_trainer_unpickled_and_copied_in_other_environment_keeps_value(set_gensim_version):
    set_gensim_version("4.4.0")
    pickled = pickle.dumps(Word2Vec())
    set_gensim_version(None)
    assert pickle.loads(pickled).with_params(beta=0).trainer == "gensim"


def test_trainer_of_ensemble_member_is_serialized_resolved(set_gensim_version):
    set_gensim_version("4.4.0")
    for ensemble in Selector(), Blend(members="popular+word2vec"):
        assert json.loads(ensemble.model_dump_json())["members"][-1]["trainer"] == "gensim"


@pytest.mark.costly
@pytest.mark.parametrize(
    ("model", "params", "path"),
    [
        ("word2vec", SMALL_PARAMS, "$.trainer"),
        ("selector", {"members": "popular+word2vec(factors=4)"}, "$.members[1].trainer"),
    ],
)
def test_evaluate_other_trainer_does_not_reuse_run(loaded_warehouse, set_gensim_version, model, params, path):
    for version in None, "4.4.0", None:
        set_gensim_version(version)
        loaded_warehouse.evaluate(model, set=params, protocol="time")
    assert read_trainers(loaded_warehouse, "runs ORDER BY run_id", path) == ["builtin", "gensim"]


@pytest.mark.costly
def test_tune_auto_stores_resolved_trainer(loaded_warehouse, set_gensim_version):
    set_gensim_version("4.4.0")
    loaded_warehouse.tune("best", model="word2vec", set=SMALL_PARAMS, trials=1)
    assert set(read_trainers(loaded_warehouse, "trials WHERE model = 'word2vec'")) == {"gensim"}


@pytest.mark.costly
@parametrize_models
@pytest.mark.parametrize(("trainer", "call_count"), [("auto", 1), ("builtin", 0)])
def test_train_with_gensim_installed_calls_selected_trainer(
    loaded_warehouse, set_gensim_version, model, trainer, call_count
):
    calls = set_gensim_version("4.4.0")
    loaded_warehouse.train("sequences", model, set=SMALL_PARAMS | {"trainer": trainer})
    assert len(calls) == call_count


@parametrize_models
def test_train_gensim_not_installed_prints_one_line(loaded_warehouse, set_gensim_version, cli, model):
    set_gensim_version("0.10.1")
    output = cli("train", loaded_warehouse.path, "x", "--model", model, "--set", "trainer=gensim", status=1)
    assert "needs gensim 4 or later" in output.err.splitlines()[-1]
    assert "Set trainer=builtin" in output.err.splitlines()[-1]


def test_import_trainer_broken_gensim_raises_with_remedy(set_gensim_version, monkeypatch):
    set_gensim_version("4.4.0")
    monkeypatch.delattr(hiersql.models.sequential, "cbow_gensim")
    monkeypatch.delitem(sys.modules, "hiersql.models.sequential.cbow_gensim", raising=False)
    monkeypatch.setitem(sys.modules, "gensim.models", None)
    with pytest.raises(HiersqlError, match=r"cannot be imported .* Set trainer=builtin"):
        trainers.import_trainer("gensim")


@pytest.mark.costly
@parametrize_models
def test_recommend_gensim_trained_model_serves_without_gensim(loaded_warehouse, set_gensim_version, model):
    set_gensim_version("4.4.0")
    loaded_warehouse.train("sequences", model, set=SMALL_PARAMS)
    expected = loaded_warehouse.recommend("sequences", users=["u0"])
    set_gensim_version(None)
    assert len(expected) == 10
    assert loaded_warehouse.recommend("sequences", users=["u0"]).equals(expected)
    assert read_trainers(loaded_warehouse, "recommenders") == ["gensim"]
    # Format 1 stored no trainer.
    with duckdb.connect(loaded_warehouse.path) as client:
        client.execute(
            """UPDATE _hiersql.recommenders SET params = json_merge_patch(params, '{"trainer":null}')"""
        )
    assert loaded_warehouse.recommend("sequences", users=["u0"]).equals(expected)
