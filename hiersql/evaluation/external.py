"""Evaluation of recommendation lists from another system, stored as an ordinary run."""

from collections.abc import Mapping
from typing import Any

import polars as pl

from hiersql.data.dataset import Data
from hiersql.datasets import apply_target_defaults
from hiersql.evaluation.folds import HoldoutFold, MetricResults
from hiersql.evaluation.grid import Stopwatch
from hiersql.evaluation.runs import Evaluation, PendingRuns
from hiersql.evaluation.splitters import HoldoutSplitter
from hiersql.evaluation.title_input import read_lists
from hiersql.ingest import Source
from hiersql.models.base import Fitted, Model
from hiersql.utils.errors import InvalidArgumentError
from hiersql.utils.interface import format_option


class External(Model):
    """A placeholder configuration. Only the parameters that determine the ground truth apply."""

    name = "external"

    lists: str

    def fit(self, data: Data, seed: int) -> Fitted:
        raise InvalidArgumentError("External lists cannot be trained.")


def score_external_lists(
    evaluation: Evaluation,
    name: str,
    source: Source,
    params: Mapping[str, Any],
) -> int:
    """Score the lists in `source` as they are, without exclusions or fallback. Return the run id."""
    splitter, request = evaluation.splitter, evaluation.request
    stopwatch = Stopwatch()
    if not isinstance(splitter, HoldoutSplitter):
        raise InvalidArgumentError(
            f"External lists require {format_option('protocol', 'time')} or {format_option('protocol', 'given')}."
        )
    relevance_params = {key: params[key] for key in ("min_portion", "recommend_seen") if key in params}
    model = apply_target_defaults(External(lists=name, **relevance_params), evaluation.target_state)
    with evaluation.source.read() as db:
        lists = read_lists(
            db, splitter.target, source, splitter.unknown_users, request.columns, request.read_options
        )
    folds = [
        fold for fold in splitter.create_folds(evaluation.source, model) if isinstance(fold, HoldoutFold)
    ]
    if set(lists["fold"]) != {fold.number for fold in folds}:
        raise InvalidArgumentError(
            f"The lists {name!r} must contain known users for each fold from 1 to {len(folds)}. Check their user "
            "ids and, with several folds, their column `fold`."
        )
    with evaluation.open_evaluator() as evaluator:
        results = [
            fold.score_lists(
                evaluator, [0], lists.filter(pl.col("fold") == fold.number).with_columns(config_id=0)
            )
            for fold in folds
        ]
    run = evaluation.build_run_row(0, model) | {"duration": stopwatch.seconds}
    return evaluation.save_runs([PendingRuns([run], MetricResults.concat(results))])[0]
