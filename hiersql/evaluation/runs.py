"""Evaluation of model configurations on a split, and storage of the runs."""

import json
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Any

import polars as pl

from hiersql.datasets import apply_target_defaults
from hiersql.datasets.diagnostics import save_diagnostics
from hiersql.datasets.loader import check_unchanged, get_model_inputs, get_target_state
from hiersql.datasets.rules import describe_warehouse_rules
from hiersql.datasets.source import DataSource
from hiersql.datasets.warnings import warn_about_config
from hiersql.evaluation import grid
from hiersql.evaluation.backend_costs import LOCAL_CAPACITY, LOCAL_FIT, BackendCapacity, BackendFit
from hiersql.evaluation.folds import Evaluator, MetricResults, open_evaluator
from hiersql.evaluation.repeats import RepeatCheck
from hiersql.evaluation.request import EvaluationRequest
from hiersql.evaluation.splitter_factory import create_splitter
from hiersql.evaluation.splitters import HoldoutSplitter
from hiersql.evaluation.title_input import read_subsets
from hiersql.ingest.erasures import check_no_erasure_since
from hiersql.models.base import Diagnostics, Model
from hiersql.utils.logging import logger, show_progress
from hiersql.version import VERSION

_WRITE_INTERVAL_SECONDS = 1.0


@dataclass
class PendingRuns:
    """Runs that share a fit, evaluated but not yet stored. `diagnostics` is by fold number."""

    runs: list[dict[str, Any]]
    results: MetricResults
    diagnostics: list[tuple[int, Diagnostics]] = field(default_factory=list)


class Evaluation:
    """A fixed split, cutoffs, subsets and seed, on which any configurations can be evaluated.

    To evaluate for an existing recommender, set `rule_overrides` to the result of `serving.rules.get_rule_overrides`.
    """

    is_distributed = False

    def __init__(self, source: DataSource, request: EvaluationRequest) -> None:
        self.source, self.request = source, request
        self.rule_overrides: dict[str, Any] = {}
        # If set, it keeps the latest folds by `grid.get_dataset_key`, for a later call of `run_configs`.
        self.fold_cache: dict[str, Sequence[Any]] | None = None
        self.top_ns, self.seed = sorted({*map(int, request.top_ns)}), request.seed
        with source.read() as db:
            self.target_state = get_target_state(db, request.target)
            self.splitter = create_splitter(
                source, request.target, request.protocol, self.seed, request.columns, request.read_options
            )
            self.subsets = read_subsets(db, request.target, request.subsets, request.read_options)
            self._warehouse_rules = describe_warehouse_rules(db)
        self.repeats = RepeatCheck(source, self.splitter)
        self._subsets_digest = sha256(self.subsets.sort(pl.all()).write_csv().encode()).hexdigest()

    @property
    def is_mixed_target(self) -> bool:
        """Whether the target mixes items and segments."""
        return self.target_state["mixed"] and self.target_state["hierarchy"] is not None

    def open_evaluator(self) -> AbstractContextManager[Evaluator]:
        return open_evaluator(self.top_ns, self.subsets, self.is_mixed_target)

    def apply_rule_overrides(self, model: Model) -> Model:
        """Return `model` as `train` would store it: with `rule_overrides`, except for the parameters that it sets."""
        return model.with_params(**self.rule_overrides | model.get_explicit_params())

    def run_configs(self, models: Sequence[Model], rerun: bool = False) -> list[int]:
        """Return the run id of each distinct configuration. Unless `rerun`, reuse stored runs on the same data."""
        resolved_configs = (
            apply_target_defaults(model.with_protocol(self.splitter.protocol), self.target_state)
            for model in map(self.apply_rule_overrides, models)
        )
        distinct_configs = {(model.name, model.model_dump_json()): model for model in resolved_configs}
        configs = dict(enumerate(distinct_configs.values()))
        if (
            isinstance(self.splitter, HoldoutSplitter)
            and len({model.recommend_seen for model in configs.values()}) > 1
        ):
            logger.warning(
                "Configurations that differ in recommend_seen have different ground truth, and are ranked "
                "separately. To compare the models, set recommend_seen=true or false for all."
            )
        run_ids = {} if rerun else self._find_stored_runs(configs)
        new_configs = {config_id: model for config_id, model in configs.items() if config_id not in run_ids}
        pending: list[PendingRuns] = []
        write_stopwatch = grid.Stopwatch()
        try:
            for pending_runs in self._iter_runs(new_configs):
                pending.append(pending_runs)
                if write_stopwatch.seconds > _WRITE_INTERVAL_SECONDS:
                    batch, pending = pending, []
                    run_ids |= self.save_runs(batch)
                    write_stopwatch = grid.Stopwatch()
        finally:
            if pending:
                run_ids |= self.save_runs(pending)
        return [run_ids[config_id] for config_id in configs]

    def build_run_row(self, config_id: int, model: Model) -> dict[str, Any]:
        """Return a row of `runs` without its duration."""
        row = {
            "target": self.splitter.target,
            "protocol": self.splitter.protocol,
            "split": json.dumps(self.splitter.describe(model) | self._warehouse_rules, separators=(",", ":")),
            "model": model.name,
            "params": model.model_dump_json(),
            "seed": self.seed,
            "fingerprint": self.target_state["fingerprint"],
            "inputs": get_model_inputs(model, self.target_state),
            "version": VERSION,
        }
        digest_inputs = [row, self.top_ns, self._subsets_digest]
        if isinstance(self.splitter, HoldoutSplitter):
            # Under every model, the hierarchies determine the scores of new titles.
            digest_inputs.append(
                [entry for entry in self.target_state["inputs"] if entry.startswith("hierarchy")]
            )
        return row | {
            "config_id": config_id,
            "repeat_share": self.repeats.check(model),
            "config_digest": sha256(json.dumps(digest_inputs).encode()).hexdigest(),
        }

    def save_runs(self, batch: Sequence[PendingRuns]) -> dict[int, int]:
        """Store `batch` in one transaction, and return the run ids by config_id."""
        runs = pl.DataFrame(
            [run for pending_runs in batch for run in pending_runs.runs],
            schema_overrides={"inputs": pl.List(pl.String), "repeat_share": pl.Float64},
        ).sort("config_id")
        metrics, user_metrics = MetricResults.concat([pending_runs.results for pending_runs in batch])
        with self.source.write() as db:
            check_no_erasure_since(db, self.target_state["erasure_count"])
            check_unchanged(db, self.splitter.target, self.target_state["fingerprint"], [])
            frames = {"new_runs": runs, "new_metrics": metrics, "new_user_metrics": user_metrics}
            inserted_rows = db.fetch_rows("runs/insert", config_ids=runs["config_id"].to_list(), **frames)
            run_ids = {row["config_id"]: row["run_id"] for row in inserted_rows}
            for pending_runs in batch:
                for fold, diagnostics in pending_runs.diagnostics:
                    save_diagnostics(
                        db, diagnostics, run_id=run_ids[pending_runs.runs[0]["config_id"]], fold=fold
                    )
        return run_ids

    def create_folds(self, model: Model, should_warn: bool) -> Sequence[Any]:
        """Return the folds for `fit_and_evaluate`. `SparkEvaluation` overrides both methods."""
        cache, key = {} if self.fold_cache is None else self.fold_cache, grid.get_dataset_key(model)
        if key not in cache:
            cache.clear()
            cache[key] = self.splitter.create_folds(self.source, model)
        folds = cache[key]
        if should_warn:
            warn_about_config(self.source, self.splitter.target, model, folds[0].train)
        return folds

    def fit_and_evaluate(
        self, fold: Any, evaluator: Evaluator, configs: grid.ConfigsById
    ) -> tuple[MetricResults, Diagnostics]:
        trained, results = grid.fit_and_evaluate(
            self.source, self.splitter.target, fold, evaluator, configs, self.seed
        )
        return results, trained.model.compute_diagnostics(
            trained.scorer, fold.test, fold.ground_truth_matrix, max(self.top_ns)
        )

    def get_capacity(self) -> BackendCapacity:
        return LOCAL_CAPACITY

    def estimate_fit(self, model: Model) -> BackendFit:
        return LOCAL_FIT

    def _find_stored_runs(self, configs: grid.ConfigsById) -> dict[int, int]:
        """Return the ids of reusable stored runs by config_id."""
        digests = {
            self.build_run_row(config_id, model)["config_digest"]: config_id
            for config_id, model in configs.items()
            if model.is_reproducible() and not self._warehouse_rules
        }
        with self.source.read() as db:
            run_ids = {
                digests[row["config_digest"]]: row["run_id"]
                for row in db.fetch_rows("runs/find_stored", digests=[*digests])
            }
        if run_ids:
            logger.info(
                f"{len(run_ids):,} of {len(configs):,} configurations have stored runs on this data, which are reused."
            )
        return run_ids

    def _iter_runs(self, configs: grid.ConfigsById) -> Iterator[PendingRuns]:
        if not configs:
            return
        with self.open_evaluator() as evaluator, show_progress("Evaluating", len(configs)) as advance:
            for dataset_index, same_dataset in enumerate(grid.group_by_dataset(configs)):
                load_stopwatch = grid.Stopwatch()
                first_config = next(iter(same_dataset.values()))
                folds = self.create_folds(first_config, should_warn=dataset_index == 0)
                load_seconds_per_config = load_stopwatch.seconds / len(same_dataset)
                for same_fit in grid.group_by_fit(same_dataset):
                    fit_stopwatch = grid.Stopwatch()
                    fold_results, fold_diagnostics = [], []
                    for fold in folds:
                        results, diagnostics = self.fit_and_evaluate(fold, evaluator, same_fit)
                        fold_results.append(results)
                        fold_diagnostics.append((fold.number, diagnostics))
                    duration = {"duration": load_seconds_per_config + fit_stopwatch.seconds / len(same_fit)}
                    runs = [
                        self.build_run_row(config_id, model) | duration
                        for config_id, model in same_fit.items()
                    ]
                    yield PendingRuns(runs, MetricResults.concat(fold_results), fold_diagnostics)
                    advance(len(same_fit))
