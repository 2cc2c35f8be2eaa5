"""Visitor requests on validation data, which score a live model as `recommend_for` would serve it."""

from dataclasses import replace

import numpy as np
import polars as pl

from hiersql.evaluation import grid
from hiersql.evaluation.folds import Fold, HoldoutFold
from hiersql.evaluation.leave_one_out import LeaveOneOutFold
from hiersql.evaluation.request_splitters import ReplaySplitter
from hiersql.evaluation.splitters import TimeSplitter
from hiersql.kernels import sparse
from hiersql.models.base import Model
from hiersql.models.live import LIVE_MODEL_SEED
from hiersql.recommender import Recommender
from hiersql.tuning.validation import Validator

_MAX_REQUEST_TITLES = 3
_MAX_VISITORS = 5000


class VisitorScorer:
    """Scores live models on requests that are derived from the validation users."""

    def __init__(self, validator: Validator, metric: str) -> None:
        self._validator = validator
        self._metric = metric
        splitter = validator.splitter
        if type(splitter) is TimeSplitter:
            # A visitor's items are recent, and `time` has no history for a user who arrives after the cutoff.
            replay_splitter = ReplaySplitter(**vars(splitter), seed=validator.evaluation.seed)
            self._validator = Validator(
                validator.evaluation, replay_splitter, validator.evaluator, validator.sample
            )

    def score(self, config: Model) -> np.ndarray:
        """Return the metric of each visitor. Configurations with the same ground truth get the same visitors."""
        evaluation = self._validator.evaluation
        fold = create_visitor_fold(self._validator.get_fold(config), evaluation.seed)
        if not len(fold.test):
            return np.empty(0)
        config = evaluation.apply_rule_overrides(config)
        recommender = Recommender.from_dataset(config.train(fold.train, LIVE_MODEL_SEED), fold.train)
        results = grid.evaluate_configs(
            self._validator.source,
            evaluation.splitter.target,
            fold,
            self._validator.evaluator,
            {0: config},
            recommender.for_visitors(),
        )
        return results.user_metrics.filter(subset="all").sort("user_key")[self._metric].to_numpy()


def create_visitor_fold(fold: Fold, seed: int) -> HoldoutFold:
    """Return `fold` with each test user replaced by an unknown one, who has only their latest one to three titles.

    The titles are random where the fold does not split by time.
    """
    random = np.random.default_rng(seed)
    # Under leave-one-out the history is also the ground truth, so one title must remain.
    max_lengths = fold.test.history_lengths - isinstance(fold, LeaveOneOutFold)
    user_rows = np.sort(random.permutation(np.flatnonzero(max_lengths > 0))[:_MAX_VISITORS])
    histories = fold.test.take_rows(user_rows)
    lengths = np.minimum(random.integers(1, _MAX_REQUEST_TITLES + 1, len(user_rows)), max_lengths[user_rows])

    rows = sparse.expand_indptr(histories.ratings.indptr)
    times = np.zeros(len(rows)) if fold.as_of is None else histories.entry_times[1]
    order = np.lexsort((random.random(len(rows)), -times, rows))
    is_requested = np.zeros(len(rows), bool)
    is_requested[order] = np.arange(len(rows)) - histories.ratings.indptr[rows] < lengths[rows]
    ratings = sparse.filter_entries(histories.ratings, is_requested)

    ground_truth = fold.ground_truth.filter(np.isin(fold.ground_truth["user_key"], histories.user_keys))
    if isinstance(fold, LeaveOneOutFold):
        requested = {
            "user_key": histories.user_keys[rows[is_requested]],
            "title_key": histories.title_keys[ratings.indices],
        }
        ground_truth = ground_truth.join(pl.DataFrame(requested), on=list(requested), how="anti")
    # No rule for a user or for an attribute applies to a negative key.
    visitor_keys = -np.arange(1, len(histories) + 1, dtype=np.int32)
    visitors = replace(histories, ratings=ratings, seen=ratings, excluded=None, user_keys=visitor_keys)
    return HoldoutFold(
        all_users=visitors,
        train=fold.train,
        test=visitors,
        is_unknown_user=np.zeros(len(visitors), bool),
        ground_truth=ground_truth.with_columns(
            pl.col("user_key").replace_strict(histories.user_keys, visitor_keys)
        ),
        rated_title_keys=fold.rated_title_keys,
        as_of=fold.as_of,
        requests=fold.requests,
        hidden_titles=fold.hidden_titles,
    )
