"""The search for an ensemble: its members are the best models so far, and its size grows as the budget allows."""

from collections.abc import Container
from dataclasses import replace
from typing import Any

from hiersql.models.base import Model, RatingParameters
from hiersql.tuning.budget import format_seconds
from hiersql.tuning.costs import TrialCost
from hiersql.tuning.runner import TrialRunner
from hiersql.tuning.trials import Trial, TrialStatus
from hiersql.tuning.validation import has_bounded_fit

# An ensemble fits each member several times, so one fit may take only this share of the remaining time.
_MAX_REMAINING_SHARE_PER_MEMBER = 0.02
_MAX_REMAINING_SHARE_OF_FIRST_MEMBER = 0.04
# On a large log, the stored lists take the rest of the time.
_BOUNDED_FIT_TIME_SHARE = 0.5
_MAX_MEMBERS = 3
# The expected ratios of the durations of consecutive entries of `size_schedule`.
_EXAMPLE_COST_RATIO = 2.9
_MEMBER_COST_RATIO = 1.5
_RANK_COST_RATIO = 1.3
# The smallest size fits each member on two periods and on all data. The rest of its fit is attributed to its examples.
_MIN_MEMBER_FITS = 3
_MIN_EXAMPLE_SHARE = 0.4
# The test and the refit each take at least as long as the trial, so a longer trial cannot win.
_MAX_REMAINING_SHARE_PER_TRIAL = 1 / 3
_MIN_BUDGET_SHARE_PER_BOUNDED_TRIAL = 0.1
# A larger size is tried if the last one was at most this far below the best value, relatively.
_MAX_DEFICIT_FOR_GROWTH = 0.05


class EnsembleSearch:
    """`member_names` are the models that may become members."""

    def __init__(self, runner: TrialRunner, ensemble: Model, member_names: Container[str]) -> None:
        self.runner = runner
        self.history, self.budget = runner.history, runner.history.budget
        self.ensemble = ensemble
        self.member_names = member_names
        self._counts_fits = runner.objective.trials is not None
        self._larger_configs: list[Model] = []
        self._last_trial: Trial | None = None  # of the largest size that has finished in time
        self._member_seconds = 0.0  # of their fits in the smallest size
        self._has_started = False

    def run(self) -> None:
        """Try the smallest size, then the largest that fits by its estimate, while the ensemble is competitive."""
        if not self._has_started:
            if not self.runner.has_remaining_fits() or self._get_timeout_seconds() <= 0:
                self.runner.record_untried(self.ensemble)
                return
            self.run_smallest(self._get_timeout_seconds())
        while self._larger_configs and self.runner.has_remaining_fits():
            if self._last_trial is None or not self._is_competitive(self._last_trial):
                return
            costs = [
                _scale_cost(self._last_trial.cost, step + 1) for step in range(len(self._larger_configs))
            ]
            # Estimates depend on the machine, so a search that counts fits takes each size in turn.
            affordable_count = sum(map(self._is_affordable, costs[:1] if self._counts_fits else costs))
            if not affordable_count:
                self._record_over_budget(self._larger_configs[0], costs[0], "about")
                return
            trial = self._run_trial(self._larger_configs[affordable_count - 1], self._get_timeout_seconds())
            if trial is not None and self.history.is_affordable(trial):
                self._last_trial, self._larger_configs = trial, self._larger_configs[affordable_count:]
            else:
                # The estimate was too low, but a skipped size may still fit.
                self._larger_configs = self._larger_configs[: affordable_count - 1]

    def run_smallest(self, timeout_seconds: float) -> None:
        self._has_started = True
        member_trials = [] if "members" in self.ensemble.model_fields_set else self._select_members()
        self._run_smallest_of(member_trials, timeout_seconds)
        trial = self._last_trial
        if (
            trial is None
            or not trial.cost.has_bounded_fit
            or len(member_trials) < 2
            or self._ends_in_time(trial)
        ):
            return
        # The lists of all users take most of the time, and a member's ranking is a large part of each.
        slowest = max(member_trials, key=lambda member: member.cost.seconds_per_list or 0)
        self._run_smallest_of(
            [member for member in member_trials if member is not slowest], self._get_timeout_seconds()
        )
        cheaper = self._last_trial
        if cheaper is not None and cheaper is not trial and self.history.is_affordable(cheaper):
            self.history.mark_over_budget(trial)

    def _ends_in_time(self, trial: Trial) -> bool:
        return self.history.estimate_final_seconds(trial.cost) <= self.budget.remaining_seconds

    def _run_smallest_of(self, member_trials: list[Trial], timeout_seconds: float) -> None:
        ensemble = self.ensemble
        if member_trials:
            ensemble = ensemble.with_params(
                members=[_to_member_params(trial.model) for trial in member_trials],
                **member_trials[0].model.get_params(RatingParameters),
            )
        configs = [
            ensemble.with_params(**size | ensemble.get_explicit_params()) for size in ensemble.size_schedule
        ]
        smallest, *self._larger_configs = {config.model_dump_json(): config for config in configs}.values()
        min_cost = _estimate_min_cost(member_trials, smallest)
        self._member_seconds = _MIN_MEMBER_FITS * sum(trial.cost.fit_seconds for trial in member_trials)
        if member_trials and not self._is_affordable(min_cost):
            self._record_over_budget(smallest, min_cost, "at least")
        else:
            self._last_trial = self._run_trial(smallest, timeout_seconds)

    def _run_trial(self, config: Model, timeout_seconds: float) -> Trial | None:
        trial = next(iter(self.runner.run_trials([config], timeout_seconds)), None)
        if trial is not None:
            fit_seconds = trial.cost.fit_seconds
            example_seconds = max(fit_seconds - self._member_seconds, _MIN_EXAMPLE_SHARE * fit_seconds)
            trial.cost = replace(trial.cost, example_seconds=example_seconds)
        return trial

    def _get_timeout_seconds(self) -> float:
        spare_seconds = self.history.spare_seconds
        if has_bounded_fit(self.ensemble):
            # The leader's refit on all data may reserve all time, and yet take longer than this ensemble's.
            spare_seconds = max(spare_seconds, _MIN_BUDGET_SHARE_PER_BOUNDED_TRIAL * self.budget.seconds)
        return min(spare_seconds, _MAX_REMAINING_SHARE_PER_TRIAL * self.budget.max_remaining_seconds)

    def _is_competitive(self, trial: Trial) -> bool:
        best_value = self.history.ranked_trials[0].objective_value
        is_near_best = trial.objective_value >= best_value - _MAX_DEFICIT_FOR_GROWTH * abs(best_value)
        return is_near_best and self.history.is_affordable(trial)

    def _estimate_total_seconds(self, cost: TrialCost) -> float:
        """Return the duration of a trial of `cost`, its test and its refit."""
        return cost.fit_seconds + cost.rank_seconds + self.history.estimate_final_seconds(cost)

    def _is_affordable(self, cost: TrialCost) -> bool:
        return self._estimate_total_seconds(cost) <= self.budget.remaining_seconds

    def _record_over_budget(self, config: Model, cost: TrialCost, qualifier: str) -> None:
        note = (
            f"Its trial, test and refit take {qualifier} {format_seconds(self._estimate_total_seconds(cost))}, "
            f"and {format_seconds(self.budget.remaining_seconds)} were left."
        )
        self.history.add_unfinished(config, TrialStatus.OVER_BUDGET, note)

    def _select_members(self) -> list[Trial]:
        """Return the best trial of each of the best model families. Slow ones count only if none is fast enough."""
        # An ensemble with a bounded fit never fits its members on all data.
        trials = [
            trial
            for trial in self.history.ranked_trials
            if trial.model.name in self.member_names
            and (has_bounded_fit(self.ensemble) or self.history.is_affordable(trial))
        ]
        available_seconds = self.budget.remaining_seconds
        if has_bounded_fit(self.ensemble):
            available_seconds *= _BOUNDED_FIT_TIME_SHARE
        best_by_family: dict[str, Trial] = {}
        for trial in trials:
            max_share = (
                _MAX_REMAINING_SHARE_PER_MEMBER if best_by_family else _MAX_REMAINING_SHARE_OF_FIRST_MEMBER
            )
            seconds = trial.cost.fit_seconds + trial.cost.rank_seconds
            if self._counts_fits or seconds < max_share * available_seconds:
                best_by_family.setdefault(trial.model.family or trial.model.name, trial)
        return list(best_by_family.values())[:_MAX_MEMBERS] or trials[:1]


def _estimate_min_cost(member_trials: list[Trial], ensemble: Model) -> TrialCost:
    """Return a lower bound: the ensemble loads the events and a period, fits each member twice, and ranks with all."""
    costs = [trial.cost for trial in member_trials]
    load_seconds = max((cost.load_seconds for cost in costs), default=0)
    return TrialCost(
        load_seconds=load_seconds,
        fit_seconds=load_seconds + 2 * sum(cost.fit_seconds for cost in costs),
        rank_seconds=sum(cost.rank_seconds for cost in costs),
        ranks_all_users=True,
        reuses_test_folds=any(cost.reuses_test_folds for cost in costs[:1]),
        has_bounded_fit=has_bounded_fit(ensemble),
        # A sample's ranking is mostly fixed costs, which give no lower bound for all users.
        seconds_per_list=0 if has_bounded_fit(ensemble) else None,
    )


def _scale_cost(cost: TrialCost, step_count: int) -> TrialCost:
    """Return the expected cost of the size that is `step_count` entries later in `size_schedule`."""
    example_seconds = cost.example_seconds * _EXAMPLE_COST_RATIO**step_count
    member_seconds = (cost.fit_seconds - cost.example_seconds) * _MEMBER_COST_RATIO**step_count
    return replace(
        cost,
        fit_seconds=member_seconds + example_seconds,
        example_seconds=example_seconds,
        rank_seconds=cost.rank_seconds * _RANK_COST_RATIO**step_count,
        seconds_per_list=cost.seconds_per_list and cost.seconds_per_list * _RANK_COST_RATIO**step_count,
    )


def _to_member_params(config: Model) -> dict[str, Any]:
    """Return `config` without the parameters that a member inherits from its ensemble."""
    return {"model": config.name} | config.model_dump(exclude=set(Model.model_fields) - {"beta"})
