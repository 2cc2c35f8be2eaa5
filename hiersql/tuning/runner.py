"""Running trials under a timeout, and recording their outcomes."""

from collections.abc import Callable, Sequence

from hiersql.models.base import Model
from hiersql.tuning.budget import format_seconds
from hiersql.tuning.trials import Objective, Trial, TrialHistory, TrialStatus
from hiersql.tuning.validation import Validator
from hiersql.utils import timeout
from hiersql.utils.errors import HiersqlError
from hiersql.utils.logging import logger, suppress_logging


class TrialRunner:
    def __init__(
        self,
        validator: Validator,
        objective: Objective,
        history: TrialHistory,
        advance_progress: Callable[[float], None],
    ) -> None:
        self.validator = validator
        self.objective = objective
        self.history = history
        self.fit_count = 0
        self._advance_progress = advance_progress
        self._reported_seconds = 0.0

    def has_remaining_fits(self, share: float = 1) -> bool:
        """Return whether fewer fits have run than `share` of `objective.trials`, if that is set."""
        return self.objective.trials is None or self.fit_count < share * self.objective.trials

    def record_untried(self, config: Model) -> None:
        limit = "budget" if self.has_remaining_fits() else "limit of trials"
        self.history.add_unfinished(config, TrialStatus.NOT_TRIED, f"The search reached its {limit} first.")

    def run_trials(self, configs: Sequence[Model], timeout_seconds: float) -> list[Trial]:
        """Evaluate `configs`, which share one fit, and return their trials, or an empty list if it did not finish."""
        history, previous_best = self.history, self.history.best_trial
        start_time = timeout.get_time()
        self.fit_count += 1
        try:
            with suppress_logging(), timeout.set_timeout(timeout_seconds):
                result = self.validator.evaluate(configs)
        except HiersqlError as error:
            history.add_unfinished(configs[0], TrialStatus.FAILED, str(error))
            return []
        except timeout.DeadlineExceededError:
            note = (
                f"Stopped after {format_seconds(timeout.get_time() - start_time)}, to stay within the budget."
            )
            history.add_unfinished(configs[0], TrialStatus.TIMED_OUT, note)
            return []
        elapsed_seconds = history.budget.elapsed_seconds
        self._advance_progress(elapsed_seconds - self._reported_seconds)
        self._reported_seconds = elapsed_seconds
        metric = self.objective.metric
        trials = [
            Trial(
                model=config,
                status=TrialStatus.COMPLETED,
                elapsed_seconds=elapsed_seconds,
                metric_value=metrics[metric],
                coverage=metrics["coverage"],
                objective_value=self.objective.compute_value(
                    metrics[metric], metrics["coverage"], result.combines_models
                ),
                cost=result.cost,
                live_member=result.live_member,
            )
            for config, metrics in zip(configs, result.metrics, strict=True)
        ]
        history.trials += trials
        best_trial = history.best_trial
        if best_trial in trials and (previous_best is None or previous_best.model.name != configs[0].name):
            logger.info(
                f"{elapsed_seconds:.0f} s: {configs[0].name} is the best model so far, "
                f"with {metric} {best_trial.metric_value:.4f}."
            )
        return trials
