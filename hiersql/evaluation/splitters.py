"""Splitters: a protocol resolved on a warehouse, which creates the folds for any model configuration."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import Any, ClassVar, Self

import numpy as np
import polars as pl
from scipy.sparse import csr_array

from hiersql.data.dataset import Data
from hiersql.data.key_index import get_indices
from hiersql.data.long_rows import cap_rows
from hiersql.datasets import load_dataset
from hiersql.datasets.exclusions import exclude_abandoned
from hiersql.datasets.loader import get_target_state, read_groups
from hiersql.datasets.source import DataSource
from hiersql.evaluation.folds import NO_UNKNOWN_USERS, Fold, HoldoutFold
from hiersql.evaluation.leave_one_out import LeaveOneOutFold
from hiersql.kernels import sparse
from hiersql.models.base import Model
from hiersql.utils.errors import InvalidArgumentError
from hiersql.utils.interface import format_option
from hiersql.utils.logging import logger

TIME_RESOLUTION = timedelta(microseconds=1)

Window = tuple[datetime, datetime | None]


@dataclass(frozen=True, eq=False)
class TestUsers:
    """The test users' keys, and their `description` in a run's `split` column."""

    keys: np.ndarray
    description: dict[str, Any]
    listed_count: int = 0  # the number of explicit ids in `test_users`


@dataclass(frozen=True, eq=False, kw_only=True)
class Splitter(ABC):
    protocol: ClassVar[str]

    target: str
    test_users: TestUsers | None

    def describe(self, model: Model) -> dict[str, Any]:
        """Return the parameters that determine the ground truth. Runs are comparable if these are equal."""
        return (self.test_users.description if self.test_users else {}) | {"min_portion": model.min_portion}

    @property
    def fold_numbers(self) -> range:
        return range(1, 2)

    def create_folds(self, source: DataSource, model: Model) -> list[Fold]:
        prepared = self.prepare_folds(source, model)
        folds = [prepared.create_fold(source, model, number) for number in self.fold_numbers]
        for fold in folds:
            self.check_fold(model, fold.train.ratings.nnz, len(fold.test))
        return folds

    def prepare_folds(self, source: DataSource, model: Model) -> Self:
        """Return the splitter for `create_fold`, with what it needs from all users. `source` is not a partition."""
        return self

    @abstractmethod
    def create_fold(
        self, source: DataSource, model: Model, number: int, title_keys: np.ndarray | None = None
    ) -> Fold:
        """Return fold `number`, which may be empty. `title_keys` fixes the columns, so that partitions align."""

    @abstractmethod
    def check_fold(self, model: Model, train_rating_count: int, test_user_count: int) -> None:
        """Raise if a fold has no training ratings or no test users."""

    def _check_test_user_count(self, test_user_count: int, requirement: str) -> None:
        if not test_user_count:
            raise InvalidArgumentError(
                f"No test user has {requirement} in {self.target}. Choose other test data or a lower min_portion."
            )
        if self.test_users and self.test_users.listed_count > test_user_count:
            skipped_count = self.test_users.listed_count - test_user_count
            logger.warning(
                f"Skipped {skipped_count:,} of the {self.test_users.listed_count:,} listed test users: "
                f"each lacks {requirement}."
            )


@dataclass(frozen=True, eq=False, kw_only=True)
class LeaveOneOutSplitter(Splitter):
    protocol = "loo"

    test_users: TestUsers
    hide: str | None = None
    excluded_user_keys: np.ndarray | None = None  # in neither the training nor the test set

    def describe(self, model: Model) -> dict[str, Any]:
        return super().describe(model) | ({"hide": self.hide} if self.hide else {})

    def check_fold(self, model: Model, train_rating_count: int, test_user_count: int) -> None:
        self._check_test_user_count(test_user_count, "a rating")
        if not train_rating_count:
            raise InvalidArgumentError(f"No user is left to train on. Reduce {format_option('test_users')}.")

    def create_fold(
        self, source: DataSource, model: Model, number: int, title_keys: np.ndarray | None = None
    ) -> Fold:
        data = load_dataset(source, self.target, model, title_keys=title_keys)
        if self.excluded_user_keys is not None:
            data = data.take_rows(np.flatnonzero(~np.isin(data.user_keys, self.excluded_user_keys)))
        is_test_user = np.isin(data.user_keys, self.test_users.keys)
        train = data.take_rows(np.flatnonzero((data.history_lengths > 0) & ~is_test_user))
        has_available_rating = np.diff(data.filter_available(data.ratings).indptr) > 0
        test = data.take_rows(np.flatnonzero(has_available_rating & is_test_user))
        groups = None
        if self.hide:
            with source.read() as db:
                groups = read_groups(db, self.target, self.hide, data.title_keys)[0]
        ground_truth = _to_ground_truth(test, cap_rows(test.ratings))
        hidden_user_keys = self.test_users.keys
        if self.excluded_user_keys is not None:
            hidden_user_keys = np.concatenate([hidden_user_keys, self.excluded_user_keys])
        return LeaveOneOutFold(
            hidden_titles=pl.DataFrame({"user_key": hidden_user_keys}).with_columns(
                title_key=pl.lit(None, pl.Int32)
            ),
            all_users=data,
            train=train,
            test=test,
            ground_truth=ground_truth,
            rated_title_keys=_get_rated_title_keys(data),
            groups=groups,
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class HoldoutSplitter(Splitter):
    """A splitter whose test users get one list each."""

    @property
    def unknown_users(self) -> pl.DataFrame:
        return NO_UNKNOWN_USERS

    def describe(self, model: Model) -> dict[str, Any]:
        # Runs without the key `lists` were scored without the fallback and the exclusions, so they are not comparable.
        return super().describe(model) | {"recommend_seen": model.recommend_seen, "lists": "served"}

    def check_fold(self, model: Model, train_rating_count: int, test_user_count: int) -> None:
        if not train_rating_count:
            raise InvalidArgumentError(
                f"{self.target} has no rating to train on. Use a smaller test set or a lower min_portion."
            )
        self._check_test_user_count(
            test_user_count,
            "a rating in the test set" if model.recommend_seen else "an unseen title in the test set",
        )

    def _build_fold(
        self,
        source: DataSource,
        model: Model,
        train: Data,
        ground_truth: pl.DataFrame,
        number: int = 1,
        **fold_fields: Any,
    ) -> HoldoutFold:
        rated_title_keys = np.union1d(
            _get_rated_title_keys(train), ground_truth["title_key"].unique().to_numpy()
        )
        if not model.recommend_seen:
            ground_truth = ground_truth.filter(~pl.col("repeated"))
        if self.test_users:
            ground_truth = ground_truth.filter(
                np.isin(ground_truth["user_key"].to_numpy(), self.test_users.keys)
            )
        test = train.take_rows(np.flatnonzero(np.isin(train.user_keys, ground_truth["user_key"].to_numpy())))
        test, is_unknown_user = self._load_histories(source, model, number, test)
        return HoldoutFold(
            number=number,
            all_users=test,
            train=train,
            test=test,
            is_unknown_user=is_unknown_user,
            ground_truth=ground_truth,
            rated_title_keys=rated_title_keys,
            has_repeat_subsets=model.recommend_seen,
            unknown_users=self.unknown_users,
            **fold_fields,
        )

    @abstractmethod
    def _load_histories(
        self, source: DataSource, model: Model, number: int, test: Data
    ) -> tuple[Data, np.ndarray]:
        """Return the test users' data at their requests in fold `number`, and a mask of the users unknown by then.

        `test` has their rows of the training data.
        """

    def _complete_histories(
        self, source: DataSource, model: Model, test: Data, as_of: datetime | None, **time_bounds: Any
    ) -> tuple[Data, np.ndarray]:
        """Return `_load_histories` for the histories `test`, which were loaded with `time_bounds`."""
        is_unknown_user = test.history_lengths == 0
        known_users = self._read_by_user(
            source,
            "splitters/list_known_users",
            model,
            test.user_keys[is_unknown_user],
            as_of=as_of,
            **time_bounds,
        )
        is_unknown_user &= ~np.isin(test.user_keys, known_users["user_key"].to_numpy())
        return exclude_abandoned(source, self.target, model, test, **time_bounds), is_unknown_user

    def _read_by_user(
        self, source: DataSource, statement: str, model: Model, user_keys: np.ndarray | None, **params: Any
    ) -> pl.DataFrame:
        """Run a per-user `statement` on the target, for `user_keys` or else for all users."""
        with source.read() as db:
            frames = source.read_by_user(
                db,
                statement,
                source.read_user_keys(db) if user_keys is None else user_keys,
                target=self.target,
                mixed=get_target_state(db, self.target)["mixed"],
                min_portion=model.min_portion,
                **params,
            )
        return pl.concat(frames)


@dataclass(frozen=True, eq=False, kw_only=True)
class TimeSplitter(HoldoutSplitter):
    protocol = "time"

    windows: list[Window]
    # By window, the time of the latest training interaction. It is `Data.now`, as it would be in `train`.
    training_ends: list[datetime]

    def describe(self, model: Model) -> dict[str, Any]:
        windows = [[cutoff.isoformat(), until and until.isoformat()] for cutoff, until in self.windows]
        return {"windows": windows} | super().describe(model)

    @property
    def fold_numbers(self) -> range:
        return range(1, len(self.windows) + 1)

    def create_fold(
        self, source: DataSource, model: Model, number: int, title_keys: np.ndarray | None = None
    ) -> Fold:
        cutoff, until = self.windows[number - 1]
        train = self._load_training_data(source, model, number, title_keys)
        relevant = self._read_by_user(
            source, "splitters/read_relevant_titles", model, train.user_keys, since=cutoff, before=until
        )
        # A title that was only dismissed may have no column in `train`.
        is_repeated = relevant["is_dismissed"].to_numpy() | _is_seen(train, relevant)
        ground_truth = relevant.drop("is_dismissed").with_columns(repeated=is_repeated)
        return self._build_fold(source, model, train, ground_truth, number, as_of=cutoff)

    def _load_training_data(
        self, source: DataSource, model: Model, number: int, title_keys: np.ndarray | None
    ) -> Data:
        cutoff, now = self.windows[number - 1][0], self.training_ends[number - 1]
        return load_dataset(source, self.target, model, before=cutoff, now=now, title_keys=title_keys)

    def _load_histories(
        self, source: DataSource, model: Model, number: int, test: Data
    ) -> tuple[Data, np.ndarray]:
        cutoff, _ = self.windows[number - 1]
        return self._complete_histories(source, model, test, cutoff, before=cutoff)


@dataclass(frozen=True, eq=False, kw_only=True)
class GivenSplitter(HoldoutSplitter):
    protocol = "given"

    test_interactions: pl.DataFrame

    @property
    def unknown_users(self) -> pl.DataFrame:
        return (
            self.test_interactions.select(NO_UNKNOWN_USERS.columns)
            .drop_nulls()
            .unique()
            .sort("unknown_user_id")
        )

    def describe(self, model: Model) -> dict[str, Any]:
        digest = f"{self.test_interactions['digest'].unique().sum():016x}"
        return {"test": digest} | super().describe(model)

    def create_fold(
        self, source: DataSource, model: Model, number: int, title_keys: np.ndarray | None = None
    ) -> Fold:
        user_keys = None
        if self.unknown_users.height and source.has_unknown_users:
            with source.read() as db:
                user_keys = np.concatenate(
                    [source.read_user_keys(db), self.unknown_users["user_key"].to_numpy()]
                )
        train = load_dataset(source, self.target, model, user_keys=user_keys, title_keys=title_keys)
        ground_truth = self._read_by_user(
            source,
            "splitters/read_given_ground_truth",
            model,
            train.user_keys,
            test_interactions=self.test_interactions,
        )
        return self._build_fold(source, model, train, ground_truth)

    def _load_histories(
        self, source: DataSource, model: Model, number: int, test: Data
    ) -> tuple[Data, np.ndarray]:
        return exclude_abandoned(source, self.target, model, test), test.user_keys < 0


@dataclass(frozen=True, eq=False, kw_only=True)
class RandomSplitter(HoldoutSplitter):
    """Holds out each of `shares` from the remainder of the previous one. The last is the test set."""

    protocol = "holdout"

    shares: tuple[float, ...]
    seed: int

    def describe(self, model: Model) -> dict[str, Any]:
        return {"shares": self.shares, "seed": self.seed} | super().describe(model)

    def create_fold(
        self, source: DataSource, model: Model, number: int, title_keys: np.ndarray | None = None
    ) -> Fold:
        train = load_dataset(source, self.target, model, title_keys=title_keys)
        abandoned = exclude_abandoned(source, self.target, model, train).excluded
        hidden_titles = []
        for index, share in enumerate(self.shares):
            train, held_out = self._split_share(train, share, self.seed + index)
            hidden_titles.append(_list_entries(train, held_out))
            if abandoned is not None:
                # All interactions with a held-out title are held out, including the abandoned ones.
                abandoned = sparse.filter_entries(abandoned, ~sparse.contains_entries(held_out, abandoned))
        ground_truth = _to_ground_truth(train, held_out)
        fold = self._build_fold(source, model, replace(train, excluded=abandoned), ground_truth)
        return replace(fold, train=train, has_repeat_subsets=False, hidden_titles=pl.concat(hidden_titles))

    def _split_share(self, data: Data, share: float, seed: int) -> tuple[Data, csr_array]:
        return data.split_randomly(share, seed)

    def _load_histories(
        self, source: DataSource, model: Model, number: int, test: Data
    ) -> tuple[Data, np.ndarray]:
        # Each user keeps a title, and `create_fold` has set the exclusions.
        return test, np.zeros(len(test), bool)


def _is_seen(data: Data, pairs: pl.DataFrame) -> np.ndarray:
    """Return whether `data.seen` has each row of `pairs`. This saves a second read of the training interactions."""
    rows = get_indices(data.user_keys, pairs["user_key"].to_numpy())
    columns = get_indices(data.title_keys, pairs["title_key"].to_numpy())
    return (columns >= 0) & (sparse.find_entry_offsets(data.seen, rows, columns.clip(0)) >= 0)


def _to_ground_truth(data: Data, entries: csr_array) -> pl.DataFrame:
    return _list_entries(data, data.filter_available(entries)).with_columns(repeated=False)


def _list_entries(data: Data, entries: csr_array) -> pl.DataFrame:
    user_keys = data.user_keys[sparse.expand_indptr(entries.indptr)]
    title_keys = data.title_keys[entries.indices]
    return pl.DataFrame({"user_key": user_keys, "title_key": title_keys})


def _get_rated_title_keys(data: Data) -> np.ndarray:
    is_rated = data.popularity > 0
    if data.is_available is not None:
        is_rated &= data.is_available
    return data.title_keys[is_rated]
