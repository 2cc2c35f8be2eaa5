"""The methods of `Warehouse` that evaluate and tune models."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from hiersql.utils.errors import InvalidArgumentError
from hiersql.utils.forks import guard_methods_against_fork
from hiersql.utils.interface import format_option, get_start_time
from hiersql.warehouse.arguments import to_distinct_list, validate_seed
from hiersql.warehouse.base import BaseWarehouse

if TYPE_CHECKING:
    import polars as pl

    from hiersql.evaluation.protocols import Protocol
    from hiersql.ingest.options import Columns, Source
    from hiersql.models.configs import Models


@guard_methods_against_fork
class EvaluationMethods(BaseWarehouse):
    def evaluate(
        self,
        model: Models | None = None,
        target: str = "items",
        *,
        set: Mapping[str, Any] | None = None,
        top_n: int | Sequence[int] = 10,
        seed: int = 0,
        protocol: str | Protocol | None = None,
        subsets: Mapping[str, Source] | None = None,
        lists: Mapping[str, Source] | None = None,
        rerun: bool = False,
        columns: Columns | None = None,
        **options: Any,
    ) -> pl.DataFrame:
        """Evaluate models, store the runs, and return their rows of the view `metrics`.

        Args:
            model: One or more model names, classes or instances.
            target: What to recommend: "items", "HIERARCHY" or "HIERARCHY.LEVEL".
            set: Parameter values. A list of values defines a grid.
            top_n: The list lengths to evaluate.
            seed: The random seed.
            protocol: The train/test split: "loo" (leave-one-out), "time", "replay", "last", "given", "holdout",
                "basket" or a protocol object.
            subsets: By name, sources of titles for which metrics are also reported separately.
            lists: By name, sources of another system's recommendations to evaluate.
            rerun: Also evaluate configurations that already have a stored run.
            **options: Fields of the protocol (`test_users`, `hide`, `cutoff`, `folds`, `horizon`, `test`, `share`)
                and of `ReadOptions`.
        """
        from hiersql.evaluation import external
        from hiersql.evaluation.request import EvaluationRequest
        from hiersql.models.configs import expand_grid

        if model is None and not lists:
            raise InvalidArgumentError(
                f"There is nothing to evaluate. Name a model, as in {format_option('model', 'item_knn')}."
            )
        configs = [] if model is None else expand_grid(model, set or {})
        request = EvaluationRequest.from_options(
            protocol,
            "loo",
            options,
            target=target,
            top_ns=to_distinct_list(top_n),
            seed=validate_seed(seed),
            subsets=subsets or {},
            columns=columns or {},
        )
        with self.backend.open_evaluation(request) as evaluation:
            external_run_ids = [
                external.score_external_lists(evaluation, name, source, set or {})
                for name, source in (lists or {}).items()
            ]
            run_ids = evaluation.run_configs(configs, rerun) + external_run_ids
        with self.store.read() as db:
            return db.fetch_frame("runs/read_metrics", run_ids=run_ids)

    def tune(
        self,
        name: str,
        target: str = "items",
        *,
        metric: str | None = None,
        top_n: int = 20,
        budget: str | float | timedelta = "5m",
        trials: int | None = None,
        min_coverage: float = 0,
        model: Models | None = None,
        set: Mapping[str, Any] | None = None,
        seed: int = 0,
        protocol: str | Protocol | None = None,
        columns: Columns | None = None,
        **options: Any,
    ) -> pl.DataFrame:
        """Search for the best model on validation data, test it once, and train it on all data as `name`.

        Return the test run's rows of the view `metrics`. The view `trials` has every trial and its status.
        `target`, `top_n`, `seed`, `protocol` and `**options` are as in `evaluate`, but the default protocol is
        "replay", or "holdout" on a log without times.

        Args:
            metric: The metric to maximize. Default: "ndcg", or "recall" under leave-one-out.
            budget: The time limit of the whole call, such as "90s" or "1h". A number is in seconds.
            trials: The maximum number of fits.
            min_coverage: The minimum catalogue coverage, from 0 to 1.
            model: Restrict the search to these models and the baselines.
            set: For each parameter, a fixed value or a list of the values to search.
        """
        # The budget includes the imports.
        start_time = get_start_time()
        from hiersql.evaluation.request import EvaluationRequest
        from hiersql.tuning.trials import Objective
        from hiersql.tuning.tuner import choose_default_protocol, tune_recommender

        default_protocol = choose_default_protocol(
            self.backend, metric, options.get("test_users") is not None
        )
        request = EvaluationRequest.from_options(
            protocol,
            default_protocol,
            options,
            target=target,
            top_ns=[top_n],
            seed=validate_seed(seed),
            columns=columns or {},
        )
        with self.backend.open_evaluation(request) as evaluation:
            metric = metric or ("recall" if evaluation.splitter.protocol == "loo" else "ndcg")
            objective = Objective(metric=metric, min_coverage=min_coverage, budget=budget, trials=trials)
            run_id = tune_recommender(
                self.backend, evaluation, name, objective, model, set or {}, start_time, protocol is None
            )
        with self.store.read() as db:
            return db.fetch_frame("runs/read_metrics", run_ids=[run_id])

    def leaderboard(self, target: str | None = None, runs: int | Sequence[int] | None = None) -> pl.DataFrame:
        """Return the view `leaderboard`, optionally only for one `target` or for the run ids in `runs`."""
        with self.store.read() as db:
            if target is not None:
                db.execute("runs/check_target", target=target)
            return db.fetch_frame(
                "runs/read_leaderboard",
                target=target,
                run_ids=None if runs is None else to_distinct_list(runs),
            )

    def compare(self, run: int, other_run: int, subset: str = "all") -> pl.DataFrame:
        """Return a paired test of two runs over their users: each metric's difference, interval and p-value.

        `run` and `other_run` are run ids with the same data, target and split. `subset` names a subset of titles.
        """
        with self.store.read() as db:
            return db.fetch_frame("runs/compare", run=run, other_run=other_run, subset=subset)
