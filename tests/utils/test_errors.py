"""The subclasses of `HiersqlError`, as the public interface raises them."""

import duckdb
import pytest
from fixtures.contents import copy_warehouse

import hiersql
from hiersql import HiersqlError, InvalidArgumentError, NotFoundError, WarehouseLockedError

INVALID_CALLS = {
    "parameter": lambda warehouse: warehouse.train("other", "item_knn", set={"k": 0}),
    "seed": lambda warehouse: warehouse.train("other", "popular", seed=-1),
    "conflict": lambda warehouse: warehouse.recommend("knn", ["viewer-01"], user="viewer-02"),
    "no model": lambda warehouse: warehouse.evaluate(),
    "empty query": lambda warehouse: warehouse.sql(""),
    "threads": lambda warehouse: hiersql.connect(warehouse.path, threads=0),
    "memory": lambda warehouse: hiersql.connect(warehouse.path, memory="much").info(),
    "copy": lambda warehouse: warehouse.publish(warehouse.path),
}
UNKNOWN_NAME_CALLS = {
    "recommender": lambda warehouse: warehouse.recommend("absent", user="viewer-01"),
    "model": lambda warehouse: warehouse.train("other", "absent"),
    "target": lambda warehouse: warehouse.target("absent"),
    "campaign": lambda warehouse: warehouse.campaign_rates("absent"),
    "run": lambda warehouse: warehouse.drop(run=99),
    "compared run": lambda warehouse: warehouse.compare(1, 99),
    "user": lambda warehouse: warehouse.erase("absent"),
}


@pytest.fixture(scope="module")
def full_copy(full_warehouse, tmp_path_factory):
    return copy_warehouse(full_warehouse, tmp_path_factory.mktemp("errors"))


@pytest.mark.parametrize("error_class", [InvalidArgumentError, NotFoundError, WarehouseLockedError])
def test_error_class_is_hiersql_error(error_class):
    assert issubclass(error_class, HiersqlError)


@pytest.mark.parametrize("call", INVALID_CALLS.values(), ids=INVALID_CALLS)
def test_method_invalid_argument_raises_invalid_argument_error(full_copy, call):
    with pytest.raises(InvalidArgumentError):
        call(full_copy)


@pytest.mark.parametrize("call", UNKNOWN_NAME_CALLS.values(), ids=UNKNOWN_NAME_CALLS)
def test_method_unknown_name_raises_not_found_error(full_copy, call):
    with pytest.raises(NotFoundError):
        call(full_copy)


@pytest.mark.parametrize(
    ("query", "noun"),
    [
        ("FROM recommend('absent', 'viewer-01')", "recommender"),
        ("FROM ratings('absent')", "target"),
        ("FROM similar_to('knn', 'absent')", "title"),
        ("FROM recommend('knn', 'viewer-01', within := 'absent')", "segment"),
    ],
)
def test_macro_unknown_name_raises_not_found_error(full_copy, query, noun):
    with pytest.raises(NotFoundError, match=f"^Unknown {noun} 'absent'"):
        full_copy.sql(query)


@pytest.mark.parametrize(
    "query", ["FROM recommend('knn', 'viewer-01', n := 0)", "SELECT error('Unknown id')"]
)
def test_sql_other_failure_is_not_not_found_error(full_copy, query):
    with pytest.raises(HiersqlError) as error_info:
        full_copy.sql(query)
    assert not isinstance(error_info.value, NotFoundError)


def test_missing_file_raises_not_found_error(warehouse, tmp_path):
    for call in (warehouse.info, warehouse.compact, lambda: hiersql.run(tmp_path / "absent.toml")):
        with pytest.raises(NotFoundError, match="There is no"):
            call()
    assert not list(tmp_path.iterdir())


def test_locked_file_raises_warehouse_locked_error(full_copy, monkeypatch):
    monkeypatch.setattr("hiersql.db.locks.LOCK_TIMEOUT_SECONDS", 0)
    with duckdb.connect(full_copy.path), pytest.raises(WarehouseLockedError):
        full_copy.drop(run=1)


@pytest.mark.parametrize(
    ("section", "error_class"),
    [
        ("[train]\nname = 'other'\nmodel = 'absent'", NotFoundError),
        ("[train]\nname = 'other'", InvalidArgumentError),
        ("[recommend]\nname = 'absent'", NotFoundError),
        ("[train]\nname = 'other'\nmodel = 'popular'\nseed = -1", InvalidArgumentError),
    ],
)
def test_run_failing_step_preserves_error_class(full_copy, tmp_path, section, error_class):
    (tmp_path / "job.toml").write_text(f"warehouse = '{full_copy.path}'\n{section}")
    with pytest.raises(error_class, match=r"job\.toml"):
        hiersql.run(tmp_path / "job.toml")
