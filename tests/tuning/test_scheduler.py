"""The time plan of a search, with a simulated clock and simulated costs."""

import re
from dataclasses import replace
from types import SimpleNamespace

import numba
import pytest

import hiersql
from hiersql.tuning.budget import Budget, exclude_compilation_time
from hiersql.tuning.costs import TrialCost, Workload
from hiersql.tuning.optimizer import ModelOptimizer
from hiersql.tuning.runner import TrialRunner
from hiersql.tuning.scheduler import SearchScheduler
from hiersql.tuning.search_space import ParameterRange
from hiersql.tuning.trials import Objective, TrialHistory
from hiersql.tuning.validation import ValidationResult, has_bounded_fit
from hiersql.utils import interface, timeout
from hiersql.utils.errors import HiersqlError

STARTUP_SECONDS = 2.5
WORKLOAD = Workload(test_size_ratio=1.1, refit_size_ratio=1.25, test_user_ratio=1, refit_user_ratio=1.6)
BLEND_SIZES = ({"examples": 1000}, {"examples": 3000}, {"examples": 9000}, {"examples": 27_000})
# By model name, the validation NDCG and the cost. The blend's fit grows in proportion to its examples.
MODELS = {
    "popular": (0.06, TrialCost(0.3, 0.01, 0.1, is_live=True)),
    "item_knn": (0.12, TrialCost(0.3, 0.05, 0.25, is_live=True)),
    "als": (0.10, TrialCost(0.3, 0.2, 0.15)),
    "ease": (0.13, TrialCost(0.3, 0.1, 0.25, is_live=True)),
    "blend": (0.20, TrialCost(0.3, 3, 1.3, ranks_all_users=True)),
}


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(seconds=0.0)
    monkeypatch.setattr(timeout, "time", SimpleNamespace(monotonic=lambda: clock.seconds))
    monkeypatch.setattr(timeout, "_pause_state", (0.0, float("inf")))
    return clock


class SimulatedValidator:
    def __init__(self, clock, models, slowdown, compile_seconds):
        self.clock, self.models, self.slowdown = clock, models, slowdown
        self.compile_seconds = dict.fromkeys(models, compile_seconds)

    def estimate_load_seconds(self, config):
        return 0

    def evaluate(self, configs):
        value, cost = self.models[configs[0].name]
        if value is None:
            raise HiersqlError("The fit diverged.")
        timeout.pause_clock()
        self.clock.seconds += self.compile_seconds.pop(configs[0].name, 0)
        timeout.resume_clock()
        size = getattr(configs[0], "examples", 1000) / 1000
        cost = replace(
            cost,
            load_seconds=cost.load_seconds * self.slowdown,
            fit_seconds=cost.fit_seconds * self.slowdown * size,
            rank_seconds=cost.rank_seconds * self.slowdown,
        )
        if has_bounded_fit(configs[0]):
            member_seconds = sum(
                self.models[member.name][1].seconds_per_list for member in configs[0].members
            )
            cost = replace(cost, has_bounded_fit=True, seconds_per_list=member_seconds)
        for _ in range(50):
            self.clock.seconds += (cost.fit_seconds + cost.rank_seconds) / 50
            timeout.check_deadline(timeout.get_deadline())
        return ValidationResult(
            [{"ndcg": value + size / 1e4, "coverage": 1}] * len(configs),
            cost,
            combines_models=configs[0].name == "blend",
        )


@pytest.fixture
def simulate_search(clock, monkeypatch):
    """A function that runs a search, and returns its trials, its winner and the duration of the whole command."""
    monkeypatch.setattr(hiersql.Blend, "size_schedule", BLEND_SIZES)
    monkeypatch.setattr(ModelOptimizer, "_iter_tpe_samples", lambda self: iter(()))

    def simulate(budget_seconds, trials=None, slowdown=1, compile_seconds=0, workload=WORKLOAD, **overrides):
        budget = Budget(budget_seconds, timeout.get_time())
        clock.seconds += STARTUP_SECONDS
        history = TrialHistory(budget, workload)
        validator = SimulatedValidator(clock, MODELS | overrides, slowdown, compile_seconds)
        objective = Objective(metric="ndcg", budget=budget_seconds, trials=trials)
        ranges = {"c": ParameterRange([1, 2, 3, 4], 1), "max_val": ParameterRange([1, 2, 3], 1)}
        optimizers = [
            ModelOptimizer(model(), ranges, 0) for model in (hiersql.ItemKNN, hiersql.ALS, hiersql.EASE)
        ]
        runner = TrialRunner(validator, objective, history, lambda seconds: None)
        blend = hiersql.Blend(max_ratings=1000) if workload.is_sampled else hiersql.Blend()
        SearchScheduler(runner, optimizers, blend, [hiersql.Popular()]).run()
        winner = history.choose_winner()
        cost = winner.cost
        test_seconds = 1.1 * (cost.load_seconds + cost.fit_seconds) + cost.rank_seconds
        refit_seconds = 1.25 * (cost.load_seconds + cost.fit_seconds)
        candidate_seconds = 1.6 * cost.rank_seconds if winner.model.name == "blend" else 0
        return SimpleNamespace(
            trials=history.trials,
            winner=winner.model,
            seconds=budget.elapsed_seconds + test_seconds + refit_seconds + candidate_seconds,
        )

    return simulate


def get_statuses(search, model_name):
    return [trial.status for trial in search.trials if trial.model.name == model_name]


@pytest.mark.parametrize("slowdown", [0.3, 1, 4, 20])
@pytest.mark.parametrize("budget_seconds", [1, 8, 30, 100, 300])
def test_search_ends_within_budget_or_logs_minimum(simulate_search, caplog, budget_seconds, slowdown):
    search = simulate_search(budget_seconds, slowdown=slowdown)
    if minimum := re.search(r"takes at least ([\d.]+) s", caplog.text):
        assert budget_seconds < float(minimum[1]) and search.seconds <= float(minimum[1])
        assert search.winner.name == "item_knn"
    else:
        assert search.seconds <= 1.1 * budget_seconds
    assert {trial.model.name for trial in search.trials} == set(MODELS)


@pytest.mark.parametrize(("blend_value", "expected_winner"), [(0.128, "blend"), (0.127, "ease")])
def test_search_single_model_wins_only_with_lead_over_2_percent(
    simulate_search, blend_value, expected_winner
):
    assert simulate_search(30, blend=(blend_value, MODELS["blend"][1])).winner.name == expected_winner


def test_search_demo_costs_finish_blend_in_30_seconds(simulate_search):
    search = simulate_search(30)
    assert search.winner.name == "blend"
    assert [member.name for member in search.winner.members] == ["ease", "item_knn", "als"]
    assert get_statuses(search, "blend") == ["completed", "over_budget"]


@pytest.mark.parametrize(
    ("budget_seconds", "blend_value", "expected_examples"),
    [(80, 0.2, [1000, 3000]), (200, 0.2, [1000, 9000]), (900, 0.2, [1000, 27_000]), (600, 0.1, [1000])],
)
def test_search_skips_to_largest_affordable_blend(
    simulate_search, budget_seconds, blend_value, expected_examples
):
    search = simulate_search(budget_seconds, blend=(blend_value, MODELS["blend"][1]))
    blends = [trial for trial in search.trials if trial.model.name == "blend" and trial.status == "completed"]
    assert [trial.model.examples for trial in blends] == expected_examples


def test_search_after_timeout_of_larger_blend_tries_skipped_size(simulate_search, monkeypatch):
    monkeypatch.setattr("hiersql.tuning.ensemble_search._EXAMPLE_COST_RATIO", 2)
    search = simulate_search(200)
    blends = [(trial.model.examples, trial.status) for trial in search.trials if trial.model.name == "blend"]
    assert blends[:3] == [(1000, "completed"), (27_000, "timed_out"), (9000, "completed")]
    assert search.winner.examples == 9000 and search.seconds <= 220


def test_search_best_trial_with_slow_refit_does_not_win(simulate_search):
    search = simulate_search(30, ease=(0.5, TrialCost(weight_count=200_000_000)))
    assert get_statuses(search, "ease") == ["over_budget"]
    assert search.winner.name == "blend"
    assert "ease" not in [member.name for member in search.winner.members]


def test_search_records_timeouts_and_failures(simulate_search):
    search = simulate_search(30, als=(None, TrialCost()), blend=(0.2, TrialCost(fit_seconds=60)))
    assert (get_statuses(search, "als"), get_statuses(search, "blend")) == (["failed"], ["timed_out"])
    assert search.winner.name == "ease"
    assert search.seconds <= 30


def test_search_slow_data_fits_each_model_before_blend(simulate_search):
    search = simulate_search(30, slowdown=8, blend=(0.2, TrialCost(fit_seconds=60)))
    assert [trial.model.name for trial in search.trials][:5] == [
        "popular",
        "item_knn",
        "als",
        "ease",
        "blend",
    ]


def test_search_blend_omits_slow_best_model(simulate_search):
    search = simulate_search(300, ease=(0.5, TrialCost(fit_seconds=15)))
    assert search.winner.name == "ease"
    blend = next(trial for trial in search.trials if trial.model.name == "blend")
    assert blend.status == "completed"
    assert "ease" not in [member.name for member in blend.model.members]


@pytest.mark.parametrize(
    ("ease_seconds_per_list", "expected_members"),
    [(1e-4, ["ease", "item_knn", "als"]), (2.3e-4, ["item_knn", "als"]), (1e-3, ["item_knn", "als"])],
)
def test_search_on_sample_drops_slowest_member_if_stored_lists_exceed_budget(
    simulate_search, ease_seconds_per_list, expected_members
):
    """A million lists leave about 240 microseconds for each."""
    workload = Workload(40, 45, 1, 70, user_count=1_000_000, is_sampled=True, test_load_seconds=5)
    seconds_per_list = {"item_knn": 1e-5, "als": 2e-5, "ease": ease_seconds_per_list}
    models = {
        name: (MODELS[name][0], replace(MODELS[name][1], seconds_per_list=seconds))
        for name, seconds in seconds_per_list.items()
    }
    winner = simulate_search(300, workload=workload, **models).winner
    assert [member.name for member in winner.members] == expected_members


def test_search_blend_of_slow_members_is_skipped_by_estimate(simulate_search):
    search = simulate_search(30, item_knn=(0.5, TrialCost(0.3, 3, 0.25, is_live=True)))
    assert get_statuses(search, "blend") == ["over_budget"]


@pytest.mark.parametrize(
    ("options", "variation"),
    [
        ({"budget_seconds": 30}, {"compile_seconds": 20}),
        ({"budget_seconds": 3000, "trials": 12}, {"slowdown": 5}),
    ],
)
def test_search_trials_do_not_depend_on_compilation_or_counted_speed(simulate_search, options, variation):
    expected, actual = (
        [(trial.model, trial.status) for trial in simulate_search(**options, **arguments).trials]
        for arguments in ({}, variation)
    )
    assert actual == expected
    assert ("blend", "completed") in [(model.name, status) for model, status in actual]


@pytest.mark.costly
def test_exclude_compilation_time_pauses_only_during_compilation(clock, caplog):
    def advance_clock():
        pass

    @numba.extending.overload(advance_clock)
    def compile_advance_clock():
        clock.seconds += 100
        return lambda: None

    with caplog.at_level("INFO", "hiersql"), exclude_compilation_time():
        numba.njit(lambda: advance_clock())()
        clock.seconds += 1
        assert (clock.seconds > 100, timeout.get_time()) == (True, 1)
    assert "time to compile kernels" in caplog.text


@pytest.mark.parametrize(("is_command_line", "expected_start_time"), [(True, 0), (False, 5)])
def test_get_start_time_includes_command_line_startup(clock, is_command_line, expected_start_time):
    with interface.set_interface(is_command_line=is_command_line):
        clock.seconds += 5
        assert interface.get_start_time() == expected_start_time
