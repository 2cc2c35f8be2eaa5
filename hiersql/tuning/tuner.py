"""The steps of `tune`: search on validation data, test the best config once, and refit it on all data."""

import json
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

from hiersql.backends.base import Backend
from hiersql.datasets import apply_target_defaults
from hiersql.datasets.user_sample import UserSample
from hiersql.datasets.warnings import suppress_config_warnings
from hiersql.db import Store
from hiersql.evaluation.leaderboard import format_params
from hiersql.evaluation.revenue import check_measures_revenue
from hiersql.evaluation.runs import Evaluation
from hiersql.evaluation.splitter_factory import create_validation_splitter, supports_time_split
from hiersql.models.baselines.popular import Popular
from hiersql.models.configs import Models
from hiersql.models.ensembles.blend import MAX_USERS_WITH_ALL_FEATURES, Blend
from hiersql.serving.rules import get_rule_overrides
from hiersql.serving.training import validate_recommender_name
from hiersql.tuning.budget import Budget, exclude_compilation_time
from hiersql.tuning.candidates import Candidates, build_candidates
from hiersql.tuning.costs import Workload, measure_workload
from hiersql.tuning.live_selection import LiveModelSelector
from hiersql.tuning.optimizer import ModelOptimizer
from hiersql.tuning.repository import save_tuning
from hiersql.tuning.runner import TrialRunner
from hiersql.tuning.sampling import sample_search_users
from hiersql.tuning.sasrec_search import search_sasrec
from hiersql.tuning.scheduler import SearchScheduler
from hiersql.tuning.search_space import build_parameter_ranges
from hiersql.tuning.trials import Objective, Trial, TrialHistory, TrialStatus
from hiersql.tuning.validation import Validator
from hiersql.tuning.visitors import VisitorScorer
from hiersql.utils.errors import HiersqlError, InvalidArgumentError
from hiersql.utils.interface import format_option
from hiersql.utils.logging import logger, show_progress, suppress_logging

# Other rating parameters may give a few more ratings, which a trial should not sample again.
_SAMPLE_HEADROOM = 1.05


class _SearchResult(NamedTuple):
    trials: list[Trial]
    winner: Trial
    validation_split: dict[str, Any]


class _BaselineTest(NamedTuple):
    """A baseline's run on the test data. The search reads only its number of users and its duration."""

    user_count: int
    seconds: float


def choose_default_protocol(backend: Backend, metric: str | None, has_test_users: bool) -> str:
    if metric == "share_mse" or has_test_users:
        return "loo"
    with backend.open_source() as source, source.read() as db:
        return "replay" if supports_time_split(source, db) else "holdout"


def tune_recommender(
    backend: Backend,
    evaluation: Evaluation,
    name: str,
    objective: Objective,
    models: Models | None,
    values: Mapping[str, Any],
    start_time: float,
    is_default_protocol: bool,
) -> int:
    """Store the best config as the recommender `name`, and return the id of its run on the test data.

    The budget starts at `start_time`, a value of `timeout.get_time`.
    """
    validate_recommender_name(name)
    _validate_objective(objective, evaluation)
    candidates = build_candidates(
        evaluation, models, values, objective.metric == "share_mse", is_default_protocol
    )
    with evaluation.source.read() as db, suppress_logging():
        evaluation.rule_overrides = get_rule_overrides(db, name, Popular())
    evaluation.repeats.check(candidates.starts[0].config)
    budget = Budget(objective.budget.total_seconds(), start_time)
    with exclude_compilation_time(), suppress_config_warnings():
        sample = sample_search_users(evaluation, budget.seconds)
        # Loading the whole log is then the main cost of a test. A distributed fold holds no ratings to reuse.
        evaluation.fold_cache = {} if sample and not evaluation.is_distributed else None
        is_timed = sample is not None or evaluation.is_distributed
        baseline_test = _test_baselines(backend.store, evaluation, candidates, budget, is_timed)
        trials, winner, validation_split = _run_search(
            evaluation, sample, candidates, objective, budget, baseline_test
        )
        del sample
        _log_winner(trials, winner, objective, evaluation.target_state)
        run_id = evaluation.run_configs([winner.model])[0]
        evaluation.fold_cache = None
        tuning_row = {"recommender": name, "validation": json.dumps(validation_split), "run_id": run_id}
        before_commit = partial(
            save_tuning,
            evaluation=evaluation,
            objective=objective,
            trials=trials,
            winner=winner,
            tuning_row=tuning_row,
        )
        backend.train(name, winner.model, evaluation.splitter.target, evaluation.seed, before_commit)
    return run_id


def _validate_objective(objective: Objective, evaluation: Evaluation) -> None:
    if evaluation.splitter.protocol == "loo" and objective.metric not in ("recall", "share_mse"):
        raise InvalidArgumentError(
            f"Leave-one-out measures recall, not {objective.metric}. "
            f"Change {format_option('metric')} or {format_option('protocol')}."
        )
    if objective.metric == "revenue":
        check_measures_revenue(evaluation)
    if objective.metric == "share_mse" and not evaluation.is_mixed_target:
        raise InvalidArgumentError(
            f"{format_option('metric', 'share_mse')} requires a target that mixes items and segments. "
            f"Pass one as {format_option('target')}."
        )


def _test_baselines(
    store: Store, evaluation: Evaluation, candidates: Candidates, budget: Budget, is_timed: bool
) -> _BaselineTest:
    """If `is_timed`, no stored run is reused, so that the duration is that of loading the test folds."""
    start_seconds = budget.elapsed_seconds
    with suppress_logging():
        run_id = evaluation.run_configs(candidates.baselines, rerun=is_timed)[0]
    # Validation and the refit each load about one fold, and the winner's test loads all folds again.
    seconds = budget.elapsed_seconds - start_seconds
    budget.warn_if_too_short(seconds * (1 + 1 / len(evaluation.splitter.fold_numbers)))
    # The source may read a snapshot, which lacks the new run.
    with store.read() as db:
        return _BaselineTest(db.fetch_value("tuning/count_test_users", run_id=run_id), seconds)


def _run_search(
    evaluation: Evaluation,
    sample: UserSample | None,
    candidates: Candidates,
    objective: Objective,
    budget: Budget,
    baseline_test: _BaselineTest,
) -> _SearchResult:
    """Run the search. Its folds are released on return, before the test and the refit load theirs."""
    source, seed = sample or evaluation.source, evaluation.seed
    if sample is None:
        source.cache_interactions()
    for_balance = objective.metric == "share_mse"
    with evaluation.open_evaluator() as evaluator, show_progress("Searching", budget.seconds) as advance:
        splitter = create_validation_splitter(
            source, evaluation.splitter, seed, sample.user_keys if sample else None
        )
        validator = Validator(evaluation, splitter, evaluator, sample)
        fold = validator.get_fold(candidates.starts[0].config)
        history = TrialHistory(budget, measure_workload(source, evaluation, *baseline_test, fold))
        optimizers = [
            ModelOptimizer(config, build_parameter_ranges(config, values, fold.train, for_balance), seed)
            for config, values in candidates.starts
            if not config.size_schedule
        ]
        ensemble = next((config for config, _ in candidates.starts if config.size_schedule), None)
        if isinstance(ensemble, Blend):
            ensemble = _bound_blend(ensemble, history.workload, fold.train.ratings.nnz)
        # Otherwise this reference would outlive the fold's eviction from the cache.
        del fold
        requested_names = {config.name for config, _ in candidates.starts}
        # The baselines and the default live model bound accuracy, which share_mse does not measure.
        extra_baselines = [
            config
            for config in candidates.baselines
            if config.name not in requested_names and not for_balance
        ]
        runner = TrialRunner(validator, objective, history, advance)
        SearchScheduler(runner, optimizers, ensemble, extra_baselines).run()
        if candidates.may_add_sasrec:
            search_sasrec(runner, candidates.starts[0].config)
        winner = _choose_winner(history, objective, requested_names)
        if not for_balance and winner.model.live_model is None:
            scorer = VisitorScorer(validator, objective.metric)
            winner = LiveModelSelector(scorer, history, objective, candidates.starts[0].config).select(winner)
    for config in candidates.inapplicable_configs:
        history.add_unfinished(config, TrialStatus.NOT_TRIED, "It requires recommend_seen=true.")
    sampling = {"sampled_users": len(sample.user_keys)} if sample else {}
    return _SearchResult(
        history.trials, winner, {"protocol": splitter.protocol} | splitter.describe(winner.model) | sampling
    )


def _bound_blend(blend: Blend, workload: Workload, rating_count: int) -> Blend:
    """Return the blend that does in its test and refit what it does in a trial on `rating_count` ratings."""
    params: dict[str, Any] = {}
    if workload.user_count > MAX_USERS_WITH_ALL_FEATURES:
        params["features"] = "selected"
    if workload.is_sampled:
        params |= {
            "features": "fast",
            "max_ratings": max(1000, int(round(rating_count * _SAMPLE_HEADROOM, -3))),
        }
    return blend.with_params(**params | blend.get_explicit_params())


def _choose_winner(history: TrialHistory, objective: Objective, requested_names: set[str]) -> Trial:
    requested_trials = [trial for trial in history.trials if trial.model.name in requested_names]
    winner = history.choose_winner()
    if winner is None or all(trial.status is TrialStatus.FAILED for trial in requested_trials):
        raise HiersqlError(f"Every trial failed. {requested_trials[0].note}")
    if (winner.coverage or 0) < objective.min_coverage:
        raise HiersqlError(
            f"No trial reached a coverage of {objective.min_coverage:g} within the budget; the maximum was "
            f"{winner.coverage:.3f}. Lower {format_option('min_coverage')}, or raise {format_option('budget')}."
        )
    return winner


def _log_winner(
    trials: list[Trial], winner: Trial, objective: Objective, target_state: dict[str, Any]
) -> None:
    default_params = apply_target_defaults(type(winner.model)(), target_state).model_dump(mode="json")
    params = winner.model.model_dump(mode="json")
    if winner.model.live_model is not None:
        params["live_model"] = winner.model.live_model.name
    changed_params = {name: value for name, value in params.items() if value != default_params.get(name)}
    completed_count = sum(trial.status is TrialStatus.COMPLETED for trial in trials)
    if "members" in changed_params:
        changed_params["members"] = "+".join(member["model"] for member in params["members"])
    description = f"{winner.model.name} {format_params(changed_params)}".rstrip()
    logger.info(
        f"Of {completed_count:,} completed trials, the best on validation data "
        f"({objective.metric} {winner.metric_value:.4f}) is {description}. "
        "Testing it, then refitting it on all data."
    )
