"""Estimates of the time that a winner's test and refit take, from the durations of its trial."""

from dataclasses import dataclass

import polars as pl

from hiersql.datasets.source import DataSource
from hiersql.datasets.user_sample import UserSample
from hiersql.evaluation.backend_costs import LOCAL_CAPACITY, LOCAL_FIT, BackendCapacity, BackendFit
from hiersql.evaluation.folds import Fold
from hiersql.evaluation.request_splitters import LeaveLastOutSplitter
from hiersql.evaluation.runs import Evaluation
from hiersql.evaluation.splitters import TimeSplitter

# The size of all data relative to the training data of a validation fold without a cutoff. It is 1.1 to 1.6.
_SIZE_RATIO_WITHOUT_CUTOFF = 1.4
# The cost of an ensemble's examples on all data, relative to that on the validation fold.
_EXAMPLE_SIZE_RATIO = 1.15
# Part of a fit depends only on the titles, so from a sample to all users its time grows more slowly than the data.
_SAMPLE_COST_EXPONENT = 0.85
# Two transactions, the rendering of the SQL macros, and the command's output.
_FIXED_SECONDS = 0.5
_STORED_WEIGHTS_PER_SECOND = 3_000_000
_STORED_LISTS_PER_SECOND = 60_000
# As shares of the time to load one test fold of the whole log: the refit's ratings, and what stored lists also need.
_REFIT_LOAD_SHARE = 0.45
_LIST_LOAD_SHARE = 0.7


@dataclass(frozen=True)
class TrialCost:
    """The cost of one configuration on the validation fold."""

    load_seconds: float = 0
    fit_seconds: float = 0
    rank_seconds: float = 0
    weight_count: int = 0  # the rows that the refit writes
    ranks_all_users: bool = False  # whether the refit stores each user's candidates
    is_live: bool = False  # whether it can serve visitors itself, for which it is fitted and scored once more
    # The part of an ensemble's `fit_seconds` that grows with its size, and hardly with the data.
    example_seconds: float = 0
    has_bounded_fit: bool = False  # whether it trains on a sample, so that more data adds no time
    reuses_test_folds: bool = False  # whether the baselines' test has left its folds in memory
    # The time to compute one user's stored candidates, if that was measured apart from `rank_seconds`.
    seconds_per_list: float | None = None
    backend_fit: BackendFit = LOCAL_FIT


@dataclass(frozen=True)
class Workload:
    """The sizes of the test and of the refit, as multiples of those of the validation fold."""

    test_size_ratio: float  # of the training interactions, summed over the test folds
    refit_size_ratio: float
    test_user_ratio: float  # of the ranked users, summed over the test folds
    refit_user_ratio: float
    reloads_for_visitors: bool = False  # whether `VisitorScorer` needs a fold of its own
    test_fold_count: int = 1
    user_count: int = 0
    is_sampled: bool = False
    # The measured time to load the test folds, if a trial's load predicts it badly: on a sample, or with a cluster.
    test_load_seconds: float | None = None
    capacity: BackendCapacity = LOCAL_CAPACITY

    def estimate_final_seconds(self, cost: TrialCost) -> float:
        """Return the duration of a winner's scoring for visitors, its test and its refit."""
        bounded_seconds = cost.fit_seconds if cost.has_bounded_fit else cost.example_seconds
        return (
            self._estimate_load_seconds(cost)
            + self._estimate_fit_seconds(cost.fit_seconds - bounded_seconds, cost.backend_fit)
            + (self.test_fold_count + 1) * _EXAMPLE_SIZE_RATIO * bounded_seconds
            + self.test_user_ratio * self.capacity.rank_scale * cost.rank_seconds
            + self._stores_lists(cost) * self._estimate_list_seconds(cost)
            + cost.weight_count / _STORED_WEIGHTS_PER_SECOND
            + cost.is_live * (cost.fit_seconds + cost.rank_seconds)
            + _FIXED_SECONDS
        )

    def _stores_lists(self, cost: TrialCost) -> bool:
        return cost.ranks_all_users and self.capacity.stores_candidates

    def _estimate_fit_seconds(self, trial_seconds: float, fit: BackendFit) -> float:
        """Return the duration of the fits of the test and of the refit."""
        size_ratio = self.test_size_ratio + self.refit_size_ratio
        return size_ratio * fit.scale * trial_seconds + (self.test_fold_count + 1) * fit.overhead_seconds

    def _estimate_load_seconds(self, cost: TrialCost) -> float:
        if self.test_load_seconds is None:
            return (self.test_size_ratio + self.refit_size_ratio) * cost.load_seconds
        refit_share = _REFIT_LOAD_SHARE + self._stores_lists(cost) * _LIST_LOAD_SHARE
        return self.test_load_seconds * ((not cost.reuses_test_folds) + refit_share / self.test_fold_count)

    def _estimate_list_seconds(self, cost: TrialCost) -> float:
        """Return the time to compute and store the candidates of all users."""
        rank_seconds = self.refit_user_ratio * cost.rank_seconds
        if cost.seconds_per_list is not None:
            rank_seconds = self.user_count * cost.seconds_per_list
        return self.capacity.rank_scale * rank_seconds + self.user_count / _STORED_LISTS_PER_SECOND

    def estimate_live_model_seconds(self, cost: TrialCost) -> float:
        """Return the duration of scoring a live model for visitors, and of fitting it beside the winner."""
        return (
            cost.fit_seconds
            + self._estimate_fit_seconds(cost.fit_seconds, cost.backend_fit)
            + cost.rank_seconds
            + cost.weight_count / _STORED_WEIGHTS_PER_SECOND
        )


def measure_workload(
    source: DataSource, evaluation: Evaluation, test_user_count: int, test_seconds: float, fold: Fold
) -> Workload:
    """Compare the validation `fold` of `source` with all data and with the test.

    A baseline's run on the test data had `test_user_count` users, and took `test_seconds`.
    """
    test_splitter = evaluation.splitter
    # Under `last`, no single time separates the training data from the rest.
    cutoff = None if isinstance(test_splitter, LeaveLastOutSplitter) else fold.as_of
    test_cutoff = test_splitter.windows[-1][0] if isinstance(test_splitter, TimeSplitter) else None
    is_sampled = isinstance(source, UserSample)
    with source.read() as db:
        frames = source.read_by_user(
            db,
            "tuning/count_workload",
            source.read_user_keys(db),
            validation_cutoff=cutoff,
            test_cutoff=test_cutoff,
        )
        counts = pl.concat(frames).sum().row(0, named=True)
        user_count, scale = counts["user_count"], 1.0
        if is_sampled:
            user_count = db.fetch_value("tuning/count_users")
            scale = (
                user_count * db.fetch_value("datasets/get_mean_history_length") / counts["interaction_count"]
            )
    refit_size_ratio = test_size_ratio = _SIZE_RATIO_WITHOUT_CUTOFF
    if train_count := counts["validation_train_count"]:
        refit_size_ratio = counts["interaction_count"] / train_count
        test_size_ratio = counts["test_train_count"] / train_count
    return Workload(
        test_size_ratio=scale**_SAMPLE_COST_EXPONENT * test_size_ratio * len(test_splitter.fold_numbers),
        refit_size_ratio=scale**_SAMPLE_COST_EXPONENT * refit_size_ratio,
        test_user_ratio=test_user_count / len(fold.test),
        refit_user_ratio=user_count / len(fold.test),
        reloads_for_visitors=fold.as_of is not None and fold.requests is None,
        test_fold_count=len(test_splitter.fold_numbers),
        user_count=user_count,
        is_sampled=is_sampled,
        test_load_seconds=test_seconds if is_sampled or evaluation.is_distributed else None,
        capacity=evaluation.get_capacity(),
    )
