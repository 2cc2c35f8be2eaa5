"""Folds, which pair training data with ground truth, and the SQL evaluator that scores them."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property
from typing import NamedTuple

import numpy as np
import polars as pl
from scipy.sparse import csr_array

from hiersql.data.dataset import Data
from hiersql.data.key_index import get_indices
from hiersql.db import Session, open_in_memory_session
from hiersql.kernels import sparse
from hiersql.recommender import UNKNOWN_USER_KEY, RankingVariant, Recommender

NO_UNKNOWN_USERS = pl.DataFrame(schema={"user_key": pl.Int32, "unknown_user_id": pl.String})
# The number of list entries that are ranked and scored in one batch.
MAX_BATCH_ELEMENTS = 20_000_000


class MetricResults(NamedTuple):
    """Rows for the tables `metrics` and `user_metrics`, keyed by `config_id`."""

    metrics: pl.DataFrame
    user_metrics: pl.DataFrame

    @staticmethod
    def concat(results: Sequence[MetricResults]) -> MetricResults:
        return MetricResults(*(pl.concat(frames) for frames in zip(*results, strict=True)))


@dataclass(eq=False)
class Evaluator:
    """Computes metrics in an in-memory session, so that the warehouse stays unlocked."""

    db: Session
    top_ns: list[int]
    subsets: pl.DataFrame  # subset, title_key
    is_mixed_target: bool
    _fold: Fold | None = field(default=None, init=False)

    def load_fold(self, fold: Fold) -> Session:
        """Load the ground truth of `fold` into the session's temporary tables, and return the session."""
        if fold is not self._fold:
            self.db.execute(
                "evaluator/load_fold",
                test_users=fold.users,
                ground_truth=fold.ground_truth,
                rated_titles=pl.DataFrame({"title_key": fold.rated_title_keys}),
                cold_titles=pl.DataFrame({"title_key": fold.cold_title_keys}),
                subsets=self.subsets,
                is_mixed_target=self.is_mixed_target,
                has_repeat_subsets=fold.has_repeat_subsets,
            )
            self._fold = fold
        return self.db

    def score(
        self, fold: Fold, statement: str, config_ids: Sequence[int], **frames: pl.DataFrame
    ) -> MetricResults:
        """Run the scoring `statement` on `frames`, and return the metrics of `config_ids`."""
        self.load_fold(fold).execute(
            statement, cutoffs=self._build_cutoffs(config_ids), is_mixed_target=self.is_mixed_target, **frames
        )
        return self.summarize(fold.number, config_ids)

    def summarize(self, fold_number: int, config_ids: Sequence[int]) -> MetricResults:
        """Return the metrics from the temporary tables that a scoring statement filled."""
        frames = (
            self.db.fetch_frame("evaluator/summarize", cutoffs=self._build_cutoffs(config_ids)),
            self.db.fetch_frame("evaluator/read_user_metrics"),
        )
        return MetricResults(*(frame.with_columns(fold=fold_number) for frame in frames))

    def _build_cutoffs(self, config_ids: Sequence[int]) -> pl.DataFrame:
        return pl.DataFrame(
            [(config_id, top_n) for config_id in config_ids for top_n in self.top_ns],
            ["config_id", "top_n"],
            orient="row",
        )


@contextmanager
def open_evaluator(top_ns: list[int], subsets: pl.DataFrame, is_mixed_target: bool) -> Iterator[Evaluator]:
    with open_in_memory_session() as db:
        db.execute("evaluator/create_schema")
        for macro in ("to_fixed_point", "confidence_half_width", "score_users", "compute_means"):
            db.execute(f"definitions/_hiersql.{macro}")
        yield Evaluator(db, top_ns, subsets, is_mixed_target)


@dataclass(frozen=True, eq=False, kw_only=True)
class Fold(ABC):
    number: int = 1
    all_users: Data  # the users for whom ranking constraints are loaded
    train: Data
    test: Data  # the histories of the test users
    ground_truth: pl.DataFrame  # user_key, title_key, repeated
    rated_title_keys: np.ndarray  # the denominator of coverage: titles with any rating
    as_of: datetime | None = None
    requests: pl.DataFrame | None = None  # user_key and request_time, if each history has its own end
    hidden_titles: pl.DataFrame | None = None  # as in `TrainingBounds`
    has_repeat_subsets: bool = False
    unknown_users: pl.DataFrame = field(default_factory=NO_UNKNOWN_USERS.clone)
    trained_title_keys: np.ndarray | None = (
        None  # the titles with a training rating, if `train` has only some users
    )

    @property
    def cold_title_keys(self) -> np.ndarray:
        """The titles that have a rating only in the test data."""
        trained_keys = self.trained_title_keys
        if trained_keys is None:
            trained_keys = self.train.title_keys[self.train.user_counts > 0]
        return np.setdiff1d(self.rated_title_keys, trained_keys)

    @property
    def history_lengths(self) -> np.ndarray:
        """The number of each test user's titles that the model receives."""
        return self.test.history_lengths

    @property
    def ground_truth_matrix(self) -> csr_array | None:
        """The ground truth in the shape of `test.ratings`. None unless each user has a single list."""
        return None

    @property
    def users(self) -> pl.DataFrame:
        """Rows of user_key, history, watched_share (the share of segments in it) and unknown_user_id."""
        ratings = self.test.ratings
        is_segment = self.test.title_keys[ratings.indices] < 0
        segment_counts = np.diff(sparse.filter_indptr(ratings.indptr, is_segment))
        watched_shares = pl.Series(segment_counts) / pl.Series(self.test.history_lengths)
        users = pl.DataFrame(
            {
                "user_key": self.test.user_keys,
                "history": self.history_lengths,
                "watched_share": watched_shares.fill_nan(None),
            }
        )
        return users.join(self.unknown_users, on="user_key", how="left")

    @abstractmethod
    def evaluate(
        self, evaluator: Evaluator, recommender: Recommender, variants: Sequence[RankingVariant]
    ) -> MetricResults: ...


@dataclass(frozen=True, eq=False, kw_only=True)
class HoldoutFold(Fold):
    """A fold in which each test user gets the list that would be served, which is compared with their held-out titles.

    `all_users` has the rows of `test`.
    """

    is_unknown_user: (
        np.ndarray
    )  # by row of `test`: whether the warehouse would not know the user at the request

    @cached_property
    def ground_truth_matrix(self) -> csr_array:
        rows = get_indices(self.test.user_keys, self.ground_truth["user_key"].to_numpy())
        columns = get_indices(self.test.title_keys, self.ground_truth["title_key"].to_numpy())
        is_known = columns >= 0
        ones = np.ones(is_known.sum(), np.float32)
        return csr_array((ones, (rows[is_known], columns[is_known])), shape=self.test.ratings.shape)

    def evaluate(
        self, evaluator: Evaluator, recommender: Recommender, variants: Sequence[RankingVariant]
    ) -> MetricResults:
        max_top_n = max(evaluator.top_ns)
        unknown_user_keys = self.test.user_keys[self.is_unknown_user]
        recommender = replace(recommender.with_segments(self.train), unknown_user_keys=unknown_user_keys)
        # Unknown users share one list, unless a rule may name some of them.
        is_shared = not any(variant.ranker.constraints.differs_by_user for variant in variants)
        users = _merge_unknown_users(self.all_users, self.is_unknown_user) if is_shared else self.all_users
        results = []
        for variant_batch in iter_variant_batches(variants, len(self.test) * max_top_n):
            batches = recommender.iter_recommendations(users, variant_batch, max_top_n, use_fallback=True)
            lists = pl.concat(batch.select("user_key", "title_key", "rank", "config_id") for batch in batches)
            config_ids = [config_id for variant in variant_batch for config_id in variant.config_ids]
            results.append(self.score_lists(evaluator, config_ids, self._expand_unknown_users(lists)))
        return MetricResults.concat(results)

    def _expand_unknown_users(self, lists: pl.DataFrame) -> pl.DataFrame:
        """Return `lists` with the rows of `UNKNOWN_USER_KEY` repeated for each unknown test user."""
        is_shared = pl.col("user_key") == UNKNOWN_USER_KEY
        users = pl.DataFrame({"user_key": self.test.user_keys[self.is_unknown_user]})
        copies = users.join(lists.filter(is_shared).drop("user_key"), how="cross")
        return pl.concat([lists.filter(~is_shared), copies])

    def score_lists(
        self, evaluator: Evaluator, config_ids: Sequence[int], lists: pl.DataFrame
    ) -> MetricResults:
        """Return the metrics of `lists`, which has the columns config_id, user_key, title_key and rank."""
        return evaluator.score(self, "evaluator/score_lists", config_ids, lists=lists)


def _merge_unknown_users(test: Data, is_unknown_user: np.ndarray) -> Data:
    """Return `test` as serving would load it, where all unknown users share one row with `UNKNOWN_USER_KEY`."""
    if not is_unknown_user.any():
        return test
    rows = np.append(np.flatnonzero(~is_unknown_user), is_unknown_user.argmax())
    user_keys = test.user_keys[rows]
    user_keys[-1] = UNKNOWN_USER_KEY
    return replace(test.take_rows(rows), user_keys=user_keys)


def iter_variant_batches(
    variants: Sequence[RankingVariant], rows_per_config: int
) -> Iterator[Sequence[RankingVariant]]:
    """Yield slices of `variants` that fit `MAX_BATCH_ELEMENTS`."""
    costs = np.array([len(variant.config_ids) * rows_per_config for variant in variants])
    return (variants[start:stop] for start, stop in sparse.iter_batch_ranges(costs, MAX_BATCH_ELEMENTS))
