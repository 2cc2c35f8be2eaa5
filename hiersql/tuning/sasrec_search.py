"""The trials of `sasrec` in a search of the default models. They use only the time that the search leaves unused."""

from dataclasses import replace

from hiersql.models.base import Model
from hiersql.models.ensembles.ensemble import Ensemble
from hiersql.models.ensembles.members import serialize_member
from hiersql.models.sequential import sasrec_device
from hiersql.models.sequential.sasrec import SASRec
from hiersql.tuning.costs import TrialCost
from hiersql.tuning.runner import TrialRunner
from hiersql.utils import device, parallel

# With fewer training ratings, a transformer does not pay for its start-up.
MIN_RATINGS = 50_000
# A rough estimate of a fit. A trial that takes much longer is stopped.
_START_UP_SECONDS = 5
_CPU_SECONDS_PER_RATING = 6e-4
_GPU_SECONDS_PER_RATING = 1e-5
_MAX_SPEEDUP_FROM_THREADS = 4
# A blend fits each member for each of its periods, and on all data.
_FITS_PER_ENSEMBLE = 4


def search_sasrec(runner: TrialRunner, start_config: Model) -> None:
    """Try `sasrec`, and then the best ensemble with it. `start_config` has the parameters that all trials share."""
    best_trial = runner.history.best_trial
    # A search that counts fits is the same on every machine.
    if best_trial is None or runner.objective.trials is not None or not sasrec_device.is_torch_installed():
        return
    # Checked first, since the fold may have to be loaded again.
    if runner.history.spare_seconds < _START_UP_SECONDS + best_trial.cost.load_seconds:
        return
    train = runner.validator.get_fold(start_config).train
    if train.ratings.nnz < MIN_RATINGS or not train.has_times:
        return
    params = {
        name: value
        for name, value in start_config.get_explicit_params().items()
        if name in Model.model_fields
    }
    config = SASRec(**params, hierarchy=getattr(best_trial.model, "hierarchy", True))
    estimate = replace(best_trial.cost, fit_seconds=_estimate_fit_seconds(train.ratings.nnz), is_live=False)
    fit_seconds = _run_if_affordable(runner, config, estimate)
    if fit_seconds is not None and isinstance(ensemble := best_trial.model, Ensemble):
        members = [*ensemble.members, serialize_member(config)]
        fit_seconds = best_trial.cost.fit_seconds + _FITS_PER_ENSEMBLE * fit_seconds
        _run_if_affordable(
            runner, ensemble.with_params(members=members), replace(best_trial.cost, fit_seconds=fit_seconds)
        )


def _estimate_fit_seconds(rating_count: int) -> float:
    if device.may_use_gpu():
        return _START_UP_SECONDS + _GPU_SECONDS_PER_RATING * rating_count
    speedup = min(parallel.get_thread_count() ** 0.5, _MAX_SPEEDUP_FROM_THREADS)
    return _START_UP_SECONDS + _CPU_SECONDS_PER_RATING * rating_count / speedup


def _run_if_affordable(runner: TrialRunner, config: Model, estimate: TrialCost) -> float | None:
    """Run a trial if it, its test and its refit fit the remaining time. Return its fit's seconds if it completes."""
    history = runner.history
    trial_seconds = estimate.fit_seconds + estimate.rank_seconds
    total_seconds = trial_seconds + history.estimate_final_seconds(estimate)
    if total_seconds > history.spare_seconds:
        return None
    # A longer trial could not win, and the rest of the spare time stays for the choice of the live model.
    trials = runner.run_trials([config], history.spare_seconds * trial_seconds / total_seconds)
    return trials[0].cost.fit_seconds if trials else None
