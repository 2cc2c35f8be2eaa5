"""Budget allocation: one fit per model, more for the promising ones, then growing ensembles of the best.

If `Objective.trials` is set, fits are counted instead of seconds, so that the search is the same on every machine
on which it fits the budget.
"""

import math
from collections.abc import Sequence

from hiersql.models import BASELINE_MODELS
from hiersql.models.base import Model
from hiersql.tuning.ensemble_search import EnsembleSearch
from hiersql.tuning.optimizer import ModelOptimizer, Point
from hiersql.tuning.runner import TrialRunner

# An ensemble needs about four times the duration of its trial, with its test and refit.
_BUDGET_SHARE_BEFORE_ENSEMBLE = 1 / 8
# First fits may take longer, so that an ensemble that does not finish cannot take their time.
_MAX_BUDGET_SHARE_FOR_FIRST_FITS = 0.5
_MAX_BUDGET_SHARE_PER_FIT = 0.25


class SearchScheduler:
    """Searches the models of `optimizers`, and `ensemble`, which has a `size_schedule`.

    `extra_baselines` are the baselines that were not requested. Each gets one trial, which is not counted as a fit.
    """

    def __init__(
        self,
        runner: TrialRunner,
        optimizers: Sequence[ModelOptimizer],
        ensemble: Model | None,
        extra_baselines: Sequence[Model],
    ) -> None:
        self.runner = runner
        self.history, self.budget = runner.history, runner.history.budget
        self.optimizers = optimizers
        self.extra_baselines = extra_baselines
        member_names = {optimizer.model.name for optimizer in optimizers}
        self.ensemble_search = ensemble and EnsembleSearch(runner, ensemble, member_names)
        self._counts_fits = runner.objective.trials is not None
        self._active_optimizers = list(optimizers)
        self._fit_seconds: dict[ModelOptimizer, float] = {}  # of each optimizer's latest fit and evaluation

    def run(self) -> None:
        self._run_required_trials()
        if self.ensemble_search:
            self._search_models(_BUDGET_SHARE_BEFORE_ENSEMBLE)
            self._search_models(_MAX_BUDGET_SHARE_FOR_FIRST_FITS, only_untried=True)
            self.ensemble_search.run()
        best_trial = self.history.best_trial
        is_ensemble_best = (
            best_trial is not None
            and bool(best_trial.model.size_schedule)
            and (best_trial.coverage or 0) >= self.runner.objective.min_coverage
        )
        self._search_models(1, only_untried=is_ensemble_best)
        for optimizer in self.optimizers:
            if optimizer not in self._fit_seconds:
                self.runner.record_untried(optimizer.model)

    def _run_required_trials(self) -> None:
        """Fit the baselines and one other model without a timeout. They determine the command's minimum duration."""
        for config in self.extra_baselines:
            self.runner.run_trials([config], math.inf)
        self.runner.fit_count = 0
        has_other_model = False
        for optimizer in sorted(self.optimizers, key=lambda optimizer: not _is_baseline(optimizer)):
            if not has_other_model:
                self._run_fit(optimizer, optimizer.ask(), math.inf)
                has_other_model = bool(optimizer.objective_values) and not _is_baseline(optimizer)
        if self.ensemble_search and not has_other_model:
            self.ensemble_search.run_smallest(math.inf)
        self.history.set_minimum_from_trials()
        self.budget.warn_if_too_short(self.budget.remaining_seconds - self.history.spare_seconds)

    def _search_models(self, budget_share: float, only_untried: bool = False) -> None:
        """Run fits until `budget_share` of the budget is spent, or no optimizer's next fit has time."""
        while self._has_remaining_share(budget_share):
            optimizers = [
                optimizer
                for optimizer in self._active_optimizers
                if not (only_untried and optimizer in self._fit_seconds)
            ]
            if not optimizers:
                return
            optimizer = min(optimizers, key=self._compute_weighted_cost)
            points = optimizer.ask()
            timeout_seconds = self.history.spare_seconds
            if not points or self._estimate_seconds(optimizer, points) >= timeout_seconds:
                self._active_optimizers.remove(optimizer)
                continue
            if len(optimizers) > 1 and not self._counts_fits:
                timeout_seconds = min(timeout_seconds, _MAX_BUDGET_SHARE_PER_FIT * self.budget.seconds)
            self._run_fit(optimizer, points, timeout_seconds)

    def _has_remaining_share(self, budget_share: float) -> bool:
        if self.history.spare_seconds <= 0:
            return False
        if self._counts_fits:
            return self.runner.has_remaining_fits(budget_share)
        return self.budget.elapsed_seconds < budget_share * self.budget.seconds

    def _estimate_seconds(self, optimizer: ModelOptimizer, points: Sequence[Point]) -> float:
        """Return the expected duration of a fit. An untried model is assumed to be as fast as the fastest."""
        fit_seconds = self._fit_seconds.get(optimizer, min(self._fit_seconds.values(), default=0))
        return fit_seconds + self.runner.validator.estimate_load_seconds(optimizer.get_config(points[0]))

    def _run_fit(self, optimizer: ModelOptimizer, points: Sequence[Point], timeout_seconds: float) -> None:
        configs = [optimizer.get_config(point) for point in points]
        load_seconds = self.runner.validator.estimate_load_seconds(configs[0])
        start_seconds = self.budget.elapsed_seconds
        if trials := self.runner.run_trials(configs, timeout_seconds):
            optimizer.tell(points, [trial.objective_value for trial in trials])
            if not self.history.is_affordable(trials[0]):
                # Its further configurations would cost about as much, and could not win either.
                self._active_optimizers.remove(optimizer)
        seconds = self.budget.elapsed_seconds - start_seconds
        self._fit_seconds[optimizer] = max(0, seconds - load_seconds)
        optimizer.cost += 1 if self._counts_fits else seconds

    def _compute_weighted_cost(self, optimizer: ModelOptimizer) -> float:
        """Return the optimizer's cost, up to 20 times higher the further its best value is from the overall best."""
        if not optimizer.objective_values or not (best_trial := self.history.best_trial):
            return 0
        model_value = abs(optimizer.objective_values[optimizer.best_point])
        best_value = abs(best_trial.objective_value)
        value_ratio = min(model_value, best_value) / max(model_value, best_value, 1e-12)
        return optimizer.cost / max(value_ratio**8, 0.05)


def _is_baseline(optimizer: ModelOptimizer) -> bool:
    return optimizer.model.name in BASELINE_MODELS
