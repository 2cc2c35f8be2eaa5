"""The objective of a search, its trials, and the choice of the best one that fits the budget."""

import math
from dataclasses import dataclass, field
from enum import StrEnum, auto
from typing import Literal

from pydantic import Field

from hiersql.models.base import Model
from hiersql.tuning.budget import Budget, format_seconds
from hiersql.tuning.costs import TrialCost, Workload
from hiersql.utils.parameters import Parameters
from hiersql.utils.time_types import Seconds

# A single model's value is the best of many trials on the same users, so it is optimistic. A blend has few trials.
_SELECTION_BIAS = 0.02


class Objective(Parameters):
    """What the search optimises, and its limits. `trials` is the maximum number of fits."""

    metric: Literal[
        "ndcg", "recall", "precision", "map", "map_over_n", "mrr", "hit_rate", "share_mse", "revenue"
    ]
    min_coverage: float = Field(0, ge=0, le=1)
    budget: Seconds
    trials: int | None = Field(None, ge=1)

    def compute_value(self, metric_value: float, coverage: float, combines_models: bool = False) -> float:
        """Return the value to maximise. Below `min_coverage` it is less than -1, and increases with `coverage`."""
        if coverage < self.min_coverage:
            return coverage - 2
        if self.metric == "share_mse":
            return -metric_value
        return metric_value * (1 + _SELECTION_BIAS) if combines_models else metric_value


class TrialStatus(StrEnum):
    COMPLETED = auto()
    FAILED = auto()
    TIMED_OUT = auto()
    OVER_BUDGET = auto()  # by a measurement or an estimate, its test and refit do not fit the budget
    NOT_TRIED = auto()


@dataclass(eq=False)
class Trial:
    model: Model
    status: TrialStatus
    elapsed_seconds: float  # from the start of the command to the end of the trial
    note: str | None = None  # why it has no value, or why it did not win despite its value
    metric_value: float | None = None
    coverage: float | None = None
    objective_value: float = -math.inf
    cost: TrialCost = field(default_factory=TrialCost)
    live_member: Model | None = None


class TrialHistory:
    def __init__(self, budget: Budget, workload: Workload) -> None:
        self.budget = budget
        self.workload = workload
        self.trials: list[Trial] = []
        # A test and refit of this duration are allowed even if they exceed the budget.
        self.min_final_seconds = math.inf
        # Reserved for the default live model, with which every winner is compared.
        self.live_model_seconds = 0.0

    @property
    def ranked_trials(self) -> list[Trial]:
        """The completed trials, best first. A tie goes to the earliest, which has the simplest config."""
        completed_trials = (trial for trial in self.trials if trial.status is TrialStatus.COMPLETED)
        return sorted(completed_trials, key=lambda trial: -trial.objective_value)

    @property
    def best_trial(self) -> Trial | None:
        """The best trial whose test and refit fit the remaining time."""
        return next(filter(self.is_affordable, self.ranked_trials), None)

    @property
    def spare_seconds(self) -> float:
        """The remaining time that is not reserved for the test and the refit of `best_trial`."""
        best_trial = self.best_trial
        return self.budget.remaining_seconds - (
            self.estimate_final_seconds(best_trial.cost) if best_trial else 0
        )

    def estimate_final_seconds(self, cost: TrialCost) -> float:
        return self.workload.estimate_final_seconds(cost) + self.live_model_seconds

    def set_minimum_from_trials(self) -> None:
        """Make the trials so far affordable, and estimate the cost of the default live model from the slowest."""
        costs = [trial.cost for trial in self.ranked_trials if not trial.cost.backend_fit.refusal]
        self.live_model_seconds = max(
            (
                self.workload.reloads_for_visitors * cost.load_seconds
                + self.workload.estimate_live_model_seconds(cost)
                for cost in costs
                if not cost.ranks_all_users
            ),
            default=0,
        )
        self.min_final_seconds = max(map(self.estimate_final_seconds, costs), default=0)

    def is_affordable(self, trial: Trial) -> bool:
        return not trial.cost.backend_fit.refusal and self.estimate_final_seconds(trial.cost) <= max(
            self.budget.max_remaining_seconds, self.min_final_seconds
        )

    def add_unfinished(self, config: Model, status: TrialStatus, note: str) -> None:
        self.trials.append(Trial(config, status, self.budget.elapsed_seconds, note))

    def choose_winner(self) -> Trial | None:
        """Return `best_trial`, and mark the trials that scored higher as over budget."""
        winner = self.best_trial
        for trial in self.ranked_trials:
            if trial is winner:
                break
            self.mark_over_budget(trial, "It scored above the winner, but its")
        return winner

    def mark_over_budget(self, trial: Trial, subject: str = "Its") -> None:
        trial.status = TrialStatus.OVER_BUDGET
        seconds = format_seconds(self.estimate_final_seconds(trial.cost))
        trial.note = (
            trial.cost.backend_fit.refusal
            or f"{subject} test and refit take about {seconds}, more than was left."
        )
