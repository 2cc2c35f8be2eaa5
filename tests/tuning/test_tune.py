import json
import time

import polars as pl
import pytest
from fixtures.retail import (
    CUTOFF,
    PRODUCTS_PER_AISLE,
    load_training_data,
    make_retail_tables,
    make_retail_warehouse,
)

import hiersql
from hiersql import HiersqlError
from hiersql.datasets.source import DataSource
from hiersql.demo.streaming import generate_tables
from hiersql.evaluation.request import EvaluationRequest
from hiersql.evaluation.runs import Evaluation
from hiersql.evaluation.splitter_factory import create_validation_splitter
from hiersql.models import BUILT_IN_MODELS, get_model_class
from hiersql.tuning.optimizer import ModelOptimizer
from hiersql.tuning.search_space import ParameterRange, build_parameter_ranges
from hiersql.utils import parallel, timeout

INTERACTIONS, ITEMS, USERS = make_retail_tables(users=150)
SMALL_SEARCH = {"model": "popular,repeat,item_knn", "trials": 5, "set": {"recommend_seen": True}}


@pytest.fixture(scope="module")
def retail_warehouse(tmp_path_factory):
    return make_retail_warehouse(
        tmp_path_factory.mktemp("tune") / "retail.duckdb", INTERACTIONS, ITEMS, USERS
    )


def read_trials(warehouse, name):
    return warehouse.sql("FROM trials WHERE recommender = $name ORDER BY trial", name=name)


def test_tune_best_trial_is_tested_once_and_trained(retail_warehouse):
    metrics = retail_warehouse.tune("best", cutoff=CUTOFF, **SMALL_SEARCH)
    trials = read_trials(retail_warehouse, "best")
    best_trial = trials.filter("chosen").row(0, named=True)
    best_params = json.loads(best_trial["params"])
    assert set(trials["model"]) == {"popular", "repeat", "item_knn"}
    assert best_trial["value"] == trials["value"].max()
    assert best_trial["run_id"] == metrics["run_id"].unique().item()
    assert json.loads(best_trial["validation"])["windows"][0][1] == CUTOFF.isoformat()
    rerun_metrics = retail_warehouse.evaluate(
        best_trial["model"], set=best_params, cutoff=CUTOFF, top_n=20, rerun=True
    )
    assert rerun_metrics["value"].equals(metrics["value"])
    stored_params = retail_warehouse.sql("SELECT params FROM recommenders WHERE recommender = 'best'").item()
    assert json.loads(stored_params) == best_params
    assert retail_warehouse.leaderboard(runs=[best_trial["run_id"]])["baseline"].item() == "repeat"


@pytest.mark.costly
def test_tune_test_window_does_not_affect_trials(retail_warehouse, tmp_path):
    is_test = pl.col("time") >= CUTOFF
    modified = INTERACTIONS.with_columns(item_id=pl.when(is_test).then(pl.lit("p1")).otherwise("item_id"))
    warehouses = (
        retail_warehouse,
        make_retail_warehouse(tmp_path / "modified.duckdb", modified, ITEMS, USERS),
    )
    metrics = [warehouse.tune("leakage", cutoff=CUTOFF, **SMALL_SEARCH) for warehouse in warehouses]
    trials = [
        read_trials(warehouse, "leakage").select("params", "value", "chosen") for warehouse in warehouses
    ]
    assert trials[0].equals(trials[1])
    assert not metrics[0]["value"].equals(metrics[1]["value"])


@pytest.mark.parametrize("protocol", ["loo", "holdout", "time"])
def test_validation_splitter_uses_only_training_data(retail_warehouse, protocol):
    source = DataSource(retail_warehouse.store)
    request = EvaluationRequest.from_options(protocol, "loo", {}, target="items", top_ns=[10], seed=0)
    splitter = Evaluation(source, request).splitter
    model = hiersql.Popular(aggregation="sum", c=1, max_val=1, min_portion=0.5)
    test_fold = splitter.create_folds(source, model)[0]
    validation_fold = create_validation_splitter(source, splitter, 0).create_folds(source, model)[0]

    def get_training_pairs(fold):
        rows, columns = fold.train.ratings.nonzero()
        return set(zip(fold.train.user_keys[rows], fold.train.title_keys[columns], strict=True))

    ground_truth = set(validation_fold.ground_truth.select("user_key", "title_key").rows())
    assert ground_truth and not ground_truth & get_training_pairs(validation_fold)
    assert ground_truth | get_training_pairs(validation_fold) <= get_training_pairs(test_fold)


@pytest.mark.costly
def test_tune_without_times_uses_holdout_and_tries_blend(warehouse):
    warehouse.load(INTERACTIONS.drop("time"))
    metrics = warehouse.tune("best", model="item_knn,rp3beta,blend", trials=5, set={"candidates": 40})
    assert metrics["protocol"][0] == "holdout"
    blend_params = json.loads(read_trials(warehouse, "best").filter(model="blend")["params"][0])
    assert blend_params["members"][0]["model"] in ("item_knn", "rp3beta")
    assert blend_params["holdout"] == "grouped"
    # The search starts with the smallest size, except for explicit parameters.
    expected_examples = hiersql.Blend.size_schedule[0]["examples"]
    assert (blend_params["examples"], blend_params["candidates"]) == (expected_examples, 40)


@pytest.mark.costly
def test_tune_explicit_holdout_protocol_trains_blend_on_independent_holdouts(warehouse):
    warehouse.load(INTERACTIONS.drop("time"))
    warehouse.tune("best", model="item_knn,blend", trials=2, protocol="holdout")
    assert (
        json.loads(read_trials(warehouse, "best").filter(model="blend")["params"][0])["holdout"] == "random"
    )


@pytest.mark.costly
def test_tune_short_budget_logs_minimum_and_unfinished_models(retail_warehouse, caplog):
    with caplog.at_level("INFO", "hiersql"):
        retail_warehouse.tune("short", model="item_knn,svd,repeat,blend", budget="0.001s")
    trials = read_trials(retail_warehouse, "short")
    assert dict(trials["model", "status"].rows()) == {
        "popular": "completed",
        "item_knn": "completed",
        **dict.fromkeys(["svd", "repeat", "blend"], "not_tried"),
    }
    minimum_index = next(index for index, text in enumerate(caplog.messages) if "takes at least" in text)
    assert not any("best model so far" in text for text in caplog.messages[:minimum_index])
    assert "blend, svd: not tried. The search reached its budget" in caplog.text
    assert "repeat: not tried. It requires recommend_seen=true" in caplog.text


@pytest.mark.costly
@pytest.mark.parametrize("has_inputs", [True, False])
def test_tune_default_models_omit_those_without_user_columns_or_times(warehouse, has_inputs):
    warehouse.load(
        INTERACTIONS if has_inputs else INTERACTIONS.drop("time"), users=USERS if has_inputs else None
    )
    warehouse.tune("best", trials=1, set={"recommend_seen": True})
    trials = read_trials(warehouse, "best")
    assert {"demographic", "repeat"} & set(trials["model"]) == (
        {"demographic", "repeat"} if has_inputs else set()
    )
    assert "failed" not in trials["status"]


@pytest.mark.costly
def test_tune_requested_models_all_fail_raises(warehouse):
    warehouse.load(INTERACTIONS.drop("time"))
    with pytest.raises(HiersqlError, match=r"Every trial failed.*time"):
        warehouse.tune("best", model="item_knn", set={"half_life": 7})


@pytest.mark.parametrize(
    ("options", "expected_protocol"),
    [
        ({}, "replay"),
        pytest.param({"cutoff": CUTOFF}, "time", marks=pytest.mark.costly),
        pytest.param({"horizon": "7d"}, "time", marks=pytest.mark.costly),
        pytest.param({"cutoff": CUTOFF, "protocol": "replay"}, "replay", marks=pytest.mark.costly),
        pytest.param({"protocol": "last"}, "last", marks=pytest.mark.costly),
        pytest.param({"test_users": 30}, "loo", marks=pytest.mark.costly),
    ],
)
@pytest.mark.costly
def test_tune_options_select_protocol(retail_warehouse, options, expected_protocol):
    metrics = retail_warehouse.tune("protocol", model="popular", trials=1, **options)
    validation = read_trials(retail_warehouse, "protocol").sort("tuning_id")["validation"][-1]
    assert metrics["protocol"][0] == json.loads(validation)["protocol"] == expected_protocol


@pytest.mark.costly
def test_tune_rules_of_name_apply_in_validation_and_test(retail_warehouse):
    allow = "SELECT item_id FROM items WHERE aisle = 'a3'"
    retail_warehouse.train("ruled", "popular")
    retail_warehouse.rules("ruled", allow=allow)
    search = {"model": "item_knn", "trials": 1}
    expected_metrics = retail_warehouse.tune("explicit", set={"allow": allow}, **search)
    expected_trials = read_trials(retail_warehouse, "explicit").select("params", "value", "coverage")
    # The second search finds the rule only if the first kept it as a rule of the name.
    for _ in range(2):
        assert retail_warehouse.tune("ruled", **search)["value"].equals(expected_metrics["value"])
        trials = read_trials(retail_warehouse, "ruled").filter(tuning_id=pl.col("tuning_id").max())
        assert trials.select(expected_trials.columns).equals(expected_trials)
    assert expected_trials["coverage"].max() <= PRODUCTS_PER_AISLE / 400


@pytest.mark.costly
def test_tune_repeat_warning_is_logged_once_before_search(retail_warehouse, caplog):
    with caplog.at_level("INFO", "hiersql"):
        retail_warehouse.tune("aisles", target="aisles", model="popular", trials=1)
    warnings = [
        message for message in caplog.messages if "recommend_seen" in message or "aggregation=log" in message
    ]
    assert warnings == caplog.messages[:1]


@pytest.mark.costly
def test_tune_min_coverage_is_satisfied_or_raises(retail_warehouse):
    retail_warehouse.tune("unconstrained", model="popular,item_knn", protocol="time", trials=3)
    trials = read_trials(retail_warehouse, "unconstrained")
    min_coverage = trials.filter(pl.col("trial") <= 10)["coverage"].max()
    assert trials.filter("chosen")["coverage"].item() < min_coverage
    retail_warehouse.tune(
        "constrained", model="popular,item_knn", protocol="time", trials=3, min_coverage=min_coverage
    )
    assert read_trials(retail_warehouse, "constrained").filter("chosen")["coverage"].item() >= min_coverage
    with pytest.raises(HiersqlError, match="No trial reached a coverage of 1"):
        retail_warehouse.tune("infeasible", model="popular", trials=1, min_coverage=1)


@pytest.mark.costly
def test_cli_tune_share_mse_is_minimized(warehouse, cli):
    warehouse.load(*generate_tables(users=200, films=40, series=20, views=6000))
    warehouse.hierarchy("shows", path="series", mixed=True)
    cli("tune", warehouse.path, "balanced", "--target", "shows", "--metric", "share_mse", "--trials", 8)
    trials = read_trials(warehouse, "balanced")
    assert trials.filter("chosen")["value"].item() == trials["value"].min()
    for name in ("c", "beta", "k"):
        assert len({json.loads(params)[name] for params in trials["params"]}) > 1


def test_optimizer_concave_objective_finds_maximum_without_full_grid():
    ranges = {
        "shrink": ParameterRange(list(range(9))),
        "beta": ParameterRange([index / 10 for index in range(9)]),
    }
    optimizer = ModelOptimizer(hiersql.ItemKNN(), ranges, seed=0)
    while points := optimizer.ask():
        optimizer.tell(points, [-((shrink - 6) ** 2) - (beta - 7) ** 2 for shrink, beta in points])
    assert optimizer.get_config(optimizer.best_point) == hiersql.ItemKNN(shrink=6, beta=0.7)
    assert len(optimizer.objective_values) < 81


def test_parallel_for_after_deadline_raises():
    with timeout.set_timeout(0), pytest.raises(timeout.DeadlineExceededError):
        time.sleep(0.02)
        parallel.parallel_for(lambda start, stop: None, 1000)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"budget": "soon"}, "write it like 90s"),
        ({"metric": "ndgc"}, "Bad metric"),
        ({"metric": "share_mse"}, "mixes items and segments"),
        ({"metric": "ndcg", "protocol": "loo"}, "measures recall"),
        ({"set": {"recommend_seen": [True, False]}}, "one value"),
        ({"set": {"k": [5, 0]}}, "Bad k"),
    ],
)
def test_tune_invalid_arguments_raise(retail_warehouse, options, message):
    with pytest.raises(HiersqlError, match=message):
        retail_warehouse.tune("best", **options)


@pytest.fixture(scope="module")
def aisle_data(retail_warehouse):
    return load_training_data(retail_warehouse, hiersql.Popular(), "aisles")


@pytest.mark.parametrize("model_name", BUILT_IN_MODELS)
def test_search_space_values_are_valid(aisle_data, model_name):
    model = get_model_class(model_name)(aggregation="sum", c=1, max_val=1, min_portion=0.5)
    for name, value_range in build_parameter_ranges(model, {}, aisle_data, False).items():
        assert value_range.values[value_range.start_index] == getattr(model, name)
        validated_values = [getattr(model.with_params(**{name: value}), name) for value in value_range.values]
        assert validated_values == value_range.values
