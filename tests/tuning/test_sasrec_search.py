"""The trials of sasrec in `tune`, with a simulated clock and simulated costs."""

from types import SimpleNamespace

import pytest

import hiersql
from hiersql.models.sequential import sasrec_device
from hiersql.tuning.budget import Budget
from hiersql.tuning.costs import TrialCost, Workload
from hiersql.tuning.runner import TrialRunner
from hiersql.tuning.sasrec_search import search_sasrec
from hiersql.tuning.trials import Objective, TrialHistory
from hiersql.tuning.validation import ValidationResult
from hiersql.utils import device, parallel, timeout

WORKLOAD = Workload(test_size_ratio=1.1, refit_size_ratio=1.25, test_user_ratio=1, refit_user_ratio=1.6)
SHARED_PARAMS = {"recommend_seen": True, "cap": "genres:2"}


@pytest.fixture
def simulate_search(monkeypatch):
    """A function that runs a blend's trial and then `search_sasrec`, and returns the history."""
    clock = SimpleNamespace(seconds=0.0)
    monkeypatch.setattr(timeout, "time", SimpleNamespace(monotonic=lambda: clock.seconds))
    monkeypatch.setattr(timeout, "_pause_state", (0.0, float("inf")))
    monkeypatch.setattr(device, "_device", "cpu")
    monkeypatch.setattr(parallel, "_thread_limit", 1)

    def simulate(
        budget_seconds, fit_seconds=60, has_torch=True, trials=None, rating_count=150_000, has_times=True
    ):
        def evaluate(configs):
            members = [member.name for member in getattr(configs[0], "members", ())]
            ndcg, seconds = (0.2, 10) if members else (0.15, fit_seconds)
            if "sasrec" in members:
                ndcg, seconds = 0.22, 10 + 4 * fit_seconds
            for _ in range(seconds):
                clock.seconds += 1
                timeout.check_deadline(timeout.get_deadline())
            return ValidationResult([{"ndcg": ndcg, "coverage": 1}], TrialCost(fit_seconds=seconds))

        monkeypatch.setattr(sasrec_device, "is_torch_installed", lambda: has_torch)
        train = SimpleNamespace(ratings=SimpleNamespace(nnz=rating_count), has_times=has_times)
        validator = SimpleNamespace(evaluate=evaluate, get_fold=lambda config: SimpleNamespace(train=train))
        history = TrialHistory(Budget(budget_seconds, clock.seconds), WORKLOAD)
        objective = Objective(metric="ndcg", budget=budget_seconds, trials=trials)
        runner = TrialRunner(validator, objective, history, lambda seconds: None)
        runner.run_trials([hiersql.Blend(**SHARED_PARAMS)], budget_seconds)
        history.set_minimum_from_trials()
        search_sasrec(runner, hiersql.ItemKNN(k=5, **SHARED_PARAMS))
        return history

    return simulate


def test_search_sasrec_with_spare_time_adds_it_to_blend(simulate_search):
    _, alone, blend = simulate_search(3600).trials
    assert alone.model == hiersql.SASRec(**SHARED_PARAMS)
    assert [member.name for member in blend.model.members] == [
        *(member.name for member in hiersql.Blend().members),
        "sasrec",
    ]


@pytest.mark.parametrize(
    "condition",
    [
        {"budget_seconds": 200},
        {"has_torch": False},
        {"trials": 100},
        {"rating_count": 9000},
        {"has_times": False},
    ],
    ids=str,
)
def test_search_sasrec_without_precondition_adds_no_trial(simulate_search, condition):
    assert len(simulate_search(**{"budget_seconds": 3600} | condition).trials) == 1


@pytest.mark.parametrize("fit_seconds", [10, 60, 200, 5000])
@pytest.mark.parametrize("budget_seconds", [100, 400, 1500])
def test_search_sasrec_keeps_budget_and_result(simulate_search, budget_seconds, fit_seconds):
    history = simulate_search(budget_seconds, fit_seconds)
    winner = history.choose_winner()
    assert winner.metric_value >= 0.2
    assert history.budget.elapsed_seconds + (1.1 + 1.25) * winner.cost.fit_seconds <= budget_seconds
