"""Storage of a search and its trials."""

from collections.abc import Mapping, Sequence
from typing import Any

import polars as pl

from hiersql.db import Session
from hiersql.evaluation.runs import Evaluation
from hiersql.tuning.trials import Objective, Trial, TrialStatus
from hiersql.utils.interface import format_option
from hiersql.utils.logging import logger

_TRIAL_SCHEMA = {
    "model": pl.String,
    "params": pl.String,
    "value": pl.Float64,
    "coverage": pl.Float64,
    "seconds": pl.Float64,
    "chosen": pl.Boolean,
    "note": pl.String,
    "status": pl.String,
}


def save_tuning(
    db: Session,
    evaluation: Evaluation,
    objective: Objective,
    trials: Sequence[Trial],
    winner: Trial,
    tuning_row: Mapping[str, Any],
) -> None:
    """Store the search, and log the models that it did not finish."""
    trial_rows = [
        (
            trial.model.name,
            evaluation.apply_rule_overrides(trial.model).model_dump_json(),
            trial.metric_value,
            trial.coverage,
            trial.elapsed_seconds,
            trial is winner,
            trial.note,
            trial.status.value,
        )
        for trial in trials
    ]
    unfinished_models = db.fetch_rows(
        "tuning/insert",
        new_trials=pl.DataFrame(trial_rows, _TRIAL_SCHEMA, orient="row").with_row_index("trial", 1),
        metric=objective.metric,
        min_coverage=objective.min_coverage,
        target=evaluation.splitter.target,
        top_n=evaluation.top_ns[0],
        **tuning_row,
    )
    for row in unfinished_models:
        logger.warning(f"{row['models']}: {row['outcome']}. {row['note']}")
    limit = format_option("budget" if objective.trials is None else "trials")
    if any(row["status"] != TrialStatus.FAILED for row in unfinished_models):
        logger.info(
            f"A model that was not compared may be better than {winner.model.name}. "
            f"Raise {limit}, or name fewer models with {format_option('model')}."
        )
