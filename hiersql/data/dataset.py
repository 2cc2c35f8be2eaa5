"""The input of a model: the rating matrix and, loaded lazily, the events, baskets, user columns and hierarchies."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Protocol

import numpy as np
from scipy.sparse import csr_array

from hiersql.data.key_index import get_indices
from hiersql.data.long_rows import cap_rows, mask_sampled_entries
from hiersql.kernels import sparse
from hiersql.utils.csr_rows import create_csr, take_rows
from hiersql.utils.errors import HiersqlError
from hiersql.utils.interface import format_option

if TYPE_CHECKING:
    import polars as pl

MICROSECONDS_PER_DAY = 86_400_000_000  # times are microseconds since 1970, in UTC
_MAX_TIME = np.iinfo(np.int64).max


@dataclass(frozen=True)
class Events:
    """Qualified interactions, including repeats, sorted by row, time and title."""

    starts: np.ndarray  # the CSR indptr: each row's first event
    titles: np.ndarray
    times: np.ndarray
    portions: np.ndarray


@dataclass(frozen=True)
class Baskets:
    """The titles that were bought together, sorted by user."""

    user_rows: np.ndarray  # each basket's user, or -1 for a guest
    titles: csr_array  # binary, of shape (basket_count, title_count), with sorted indices


class DatasetLoader(Protocol):
    """The lazy source of a `Data`. Its results cover all loaded users, in their original order."""

    @property
    def now(self) -> int | None:
        """The cutoff, or else the latest time. None unless every interaction has a time."""

    @property
    def earliest_time(self) -> int:
        """The time of the first interaction. The interactions must have times."""

    @property
    def events(self) -> Events: ...

    @property
    def baskets(self) -> Baskets: ...

    @property
    def user_columns(self) -> pl.DataFrame: ...

    @property
    def groups(self) -> dict[str, csr_array]: ...

    @property
    def group_keys(self) -> dict[str, np.ndarray]: ...

    def load_window(self, since: int | None, before: int | None) -> Data:
        """Return the same users and titles, with ratings from the interactions in [since, before)."""

    def load_histories(self, rows: np.ndarray, end_times: np.ndarray) -> Data:
        """Return the users of the distinct `rows`, each with the interactions strictly before its end time.

        An end time must not exceed the bound that the loader already has for that user.
        """

    def select_users(self, rows: np.ndarray) -> DatasetLoader:
        """Return a loader that reads only the users of `rows`."""


@dataclass(frozen=True, eq=False)
class Data:
    """The histories of a set of users over the titles of one target.

    Titles are ordered by kind and id, and users by id, so that the smaller index wins a tie. A segment has a
    negative title key. A row or a column may be empty.
    """

    ratings: csr_array  # (user_count, title_count) in float32, with sorted indices
    seen: csr_array  # the titles that are excluded unless `recommend_seen` is set
    user_keys: np.ndarray
    title_keys: np.ndarray
    loader: DatasetLoader
    loader_rows: np.ndarray  # each row's index among the users of `loader`
    excluded: csr_array | None = None  # the titles that are never recommended
    is_available: np.ndarray | None = None  # by title, whether it is in the catalog; None if all are
    reference_time: int | None = None  # overrides `loader.now`

    def __len__(self) -> int:
        return self.ratings.shape[0]

    @property
    def history_lengths(self) -> np.ndarray:
        return np.diff(self.ratings.indptr)

    @property
    def popularity(self) -> np.ndarray:
        """The sum of each title's ratings."""
        return self._column_totals[0]

    @property
    def capped_popularity(self) -> np.ndarray:
        """`popularity`, with only the sample of each long row."""
        capped = cap_rows(self.ratings)
        return self.popularity if capped is self.ratings else sparse.compute_column_totals(capped)[0]

    @property
    def user_counts(self) -> np.ndarray:
        """The number of users with a rating of each title."""
        return self._column_totals[1]

    @cached_property
    def _column_totals(self) -> tuple[np.ndarray, np.ndarray]:
        return sparse.compute_column_totals(self.ratings)

    @cached_property
    def held_out_entries(self) -> np.ndarray:
        """The offsets of the ratings that leave-one-out holds out in turn: all, except in a long row."""
        return np.flatnonzero(mask_sampled_entries(self.ratings))

    @property
    def has_times(self) -> bool:
        return self.loader.now is not None

    @property
    def now(self) -> int:
        """The reference time from which ages are measured."""
        if self.loader.now is None:
            raise HiersqlError(
                "This operation needs a time for every interaction, and some have none. "
                f"Load them with a time column ({format_option('columns', {'time': 'NAME'})})."
            )
        return self.loader.now if self.reference_time is None else self.reference_time

    def with_reference_time(self, time: int) -> Data:
        """Return the dataset with `now` set to `time`, so that no user's ages depend on other users' events."""
        current_time = self.loader.now if self.reference_time is None else self.reference_time
        return self if time == current_time else replace(self, reference_time=time)

    @property
    def events(self) -> Events:
        """The events from which `ratings` was aggregated. Raises `HiersqlError` if times are missing.

        A history that ends after `now` is shifted back to end at `now`, so its ages run from its own last event.
        """
        return self._events_and_entries[0]

    @property
    def event_entries(self) -> np.ndarray:
        """For each event, the offset of its entry in `ratings`."""
        return self._events_and_entries[1]

    @cached_property
    def _events_and_entries(self) -> tuple[Events, np.ndarray]:
        now = self.now  # raises if times are missing
        all_events = self.loader.events
        offsets, indptr = _select_event_offsets(all_events.starts, self.loader_rows)
        entries = sparse.find_entry_offsets(
            self.ratings, sparse.expand_indptr(indptr), all_events.titles[offsets]
        )
        columns = [
            all_events.titles[offsets],
            all_events.times[offsets],
            all_events.portions[offsets],
            entries,
        ]
        has_rating = entries >= 0
        if not has_rating.all():
            indptr = sparse.filter_indptr(indptr, has_rating)
            columns = [column[has_rating] for column in columns]
        titles, times, portions, entries = columns
        return Events(indptr, titles, _shift_histories(indptr, times, now), portions), entries

    @cached_property
    def entry_times(self) -> tuple[np.ndarray, np.ndarray]:
        """For each rating, the times of its first and of its last event."""
        first_times = np.full(self.ratings.nnz, _MAX_TIME)
        last_times = np.full(self.ratings.nnz, -_MAX_TIME)
        np.minimum.at(first_times, self.event_entries, self.events.times)
        np.maximum.at(last_times, self.event_entries, self.events.times)
        return first_times, last_times

    @cached_property
    def baskets(self) -> csr_array:
        """A binary (basket_count, title_count) matrix: the baskets of guests, and those behind `ratings`.

        Without a basket id, a basket is one user's purchases at one time. A row may be empty.
        """
        user_rows, titles = self.loader.baskets.user_rows, self.loader.baskets.titles
        rows = get_indices(self.loader_rows, user_rows)
        is_included = (rows >= 0) | (user_rows < 0)
        if not is_included.all():
            rows, titles = rows[is_included], titles[np.flatnonzero(is_included)]
        # Guests come first.
        guest_count = np.count_nonzero(rows < 0)
        start = titles.indptr[guest_count]
        entry_rows = np.repeat(rows[guest_count:], np.diff(titles.indptr[guest_count:]))
        has_rating = sparse.find_entry_offsets(self.ratings, entry_rows, titles.indices[start:]) >= 0
        if has_rating.all():
            return titles
        return sparse.filter_entries(titles, np.concatenate([np.ones(start, bool), has_rating]))

    @cached_property
    def user_columns(self) -> pl.DataFrame:
        """One row of the users table per row, without the id. It has no columns if no users table was loaded."""
        columns = self.loader.user_columns
        return columns[self.loader_rows] if columns.width else columns

    @property
    def groups(self) -> dict[str, csr_array]:
        """By hierarchy level, a (title_count, segment_count) matrix of the segments that contain a title's items."""
        return self.loader.groups

    @property
    def group_keys(self) -> dict[str, np.ndarray]:
        """By hierarchy level, the segment key of each column of `groups`."""
        return self.loader.group_keys

    def apply_time_decay(self, half_life: float | None) -> csr_array:
        """Return the ratings, halved per `half_life` days between a title's last event and the user's last event."""
        if half_life is None:
            return self.ratings
        rows = sparse.expand_indptr(self.ratings.indptr)
        user_last_times = self.events.times[self.events.starts[rows + 1] - 1]
        ages = user_last_times - self.entry_times[1]
        decayed = self.ratings.data * 0.5 ** (ages / (half_life * MICROSECONDS_PER_DAY))
        ratings = self.ratings
        return create_csr(decayed.astype(np.float32), ratings.indices, ratings.indptr, ratings.shape)

    def take_rows(self, rows: np.ndarray) -> Data:
        """Return the dataset of `rows`, which may repeat."""
        ratings = take_rows(self.ratings, rows)
        return replace(
            self,
            ratings=ratings,
            seen=ratings if self.seen is self.ratings else take_rows(self.seen, rows),
            excluded=None if self.excluded is None else take_rows(self.excluded, rows),
            user_keys=self.user_keys[rows],
            loader_rows=self.loader_rows[rows],
        )

    def slice_rows(self, start: int, stop: int) -> Data:
        return self if stop - start == len(self) else self.take_rows(np.arange(start, stop))

    def filter_available(self, matrix: csr_array) -> csr_array:
        """Return `matrix`, whose columns are the titles, without the entries of unavailable ones."""
        if self.is_available is None:
            return matrix
        return sparse.filter_entries(matrix, self.is_available[matrix.indices])

    def drop_empty_rows(self) -> Data:
        """Return the users who have at least one rating."""
        rows = np.flatnonzero(self.history_lengths)
        return self if len(rows) == len(self) else self.take_rows(rows)

    def sample_users(self, rating_count: int, random: np.random.Generator) -> Data:
        """Return a random sample of users with about `rating_count` ratings, or all users if they have no more."""
        if self.ratings.nnz <= rating_count:
            return self
        sample = self.take_rows(sample_rows(len(self), rating_count / self.ratings.nnz, random))
        return replace(
            sample, loader=self.loader.select_users(sample.loader_rows), loader_rows=np.arange(len(sample))
        )

    def filter_entries(self, mask: np.ndarray) -> Data:
        """Return the dataset without the ratings for which `mask` is False. Their titles become unseen."""
        ratings = sparse.filter_entries(self.ratings, mask)
        if self.seen is self.ratings:
            return replace(self, ratings=ratings, seen=ratings)
        removed = sparse.filter_entries(self.ratings, ~mask)
        return replace(
            self,
            ratings=ratings,
            seen=sparse.filter_entries(self.seen, ~sparse.contains_entries(removed, self.seen)),
        )

    def load_before(self, time: int) -> Data:
        """Return the data strictly before `time`, with the same rows and columns."""
        return self._intersect_histories(self.loader.load_window(None, time).take_rows(self.loader_rows))

    def truncate_histories(self, end_times: np.ndarray) -> Data:
        """Return each row's data strictly before its element of `end_times`, which is the time of one of its events."""
        return self._intersect_histories(self.loader.load_histories(self.loader_rows, end_times))

    def _intersect_histories(self, reloaded: Data) -> Data:
        """Return `reloaded`, which has the same rows, without the ratings that `filter_entries` removed here."""
        return reloaded.filter_entries(sparse.contains_entries(self.ratings, reloaded.ratings))

    def split_at_time(self, time: int) -> tuple[Data, csr_array]:
        """Return the data strictly before `time`, and the ratings from `time` on, with the same rows and columns."""
        return self.load_before(time), self.load_ratings_since(time)

    def load_ratings_since(self, time: int) -> csr_array:
        """Return the ratings of the interactions from `time` on, with the same rows and columns."""
        later = self.loader.load_window(time, None).ratings[self.loader_rows]
        return sparse.filter_entries(later, sparse.contains_entries(self.ratings, later))

    def split_randomly(
        self, share: float, seed: int, groups: np.ndarray | None = None
    ) -> tuple[Data, csr_array]:
        """Hold out a random `share` of each user's ratings, and return the remaining data and the held-out ratings.

        Each user keeps at least one. Entries with the same value in `groups` stay together where `share` allows.
        """
        random = np.random.default_rng(seed)
        draws = random.random(self.ratings.nnz)
        if groups is not None:
            draws = (1 - 1e-6) * random.random(groups.max(initial=0) + 1)[groups] + 1e-6 * draws
        return self.split_by_draws(share, draws, random.random(len(self)))

    def split_by_draws(
        self, share: float, draws: np.ndarray, row_draws: np.ndarray
    ) -> tuple[Data, csr_array]:
        """Like `split_randomly`, with uniform `draws` that order the entries and `row_draws` that round the counts."""
        rows = sparse.expand_indptr(self.ratings.indptr)
        lengths = self.history_lengths
        positions = np.empty(len(rows), np.int64)
        positions[np.argsort(rows + draws)] = np.arange(len(rows))
        held_out_counts = np.minimum(np.floor(lengths * share + row_draws), lengths - 1)
        is_held_out = positions - self.ratings.indptr[rows] < held_out_counts[rows]
        return self.filter_entries(~is_held_out), sparse.filter_entries(self.ratings, is_held_out)


def sample_rows(row_count: int, share: float, random: np.random.Generator) -> np.ndarray:
    return np.flatnonzero(random.random(row_count) < share)


def _select_event_offsets(starts: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray | slice, np.ndarray]:
    """Return the offsets of the events of `rows`, and their indptr. A slice avoids a copy of the loader's arrays."""
    if len(rows) == 1:
        start, stop = starts[rows[0] : rows[0] + 2].tolist()
        return slice(start, stop), np.array((0, stop - start))
    indptr = np.concatenate([[0], np.cumsum(starts[rows + 1] - starts[rows])])
    has_all_events = indptr[-1] == starts[-1] and bool((np.diff(rows) > 0).all())
    return (slice(None), indptr) if has_all_events else sparse.get_entry_offsets(starts, rows)


def _shift_histories(indptr: np.ndarray, times: np.ndarray, max_time: int) -> np.ndarray:
    """Return `times` with each row that ends after `max_time` shifted back to end there."""
    if times.max(initial=max_time) <= max_time:
        return times
    event_counts = np.diff(indptr)
    has_events = event_counts > 0
    shifts = np.maximum(times[indptr[1:][has_events] - 1] - max_time, 0)
    return times - np.repeat(shifts, event_counts[has_events])


@dataclass(frozen=True, eq=False)
class LeaveOneOutBatch:
    """Implicit leave-one-out histories: one for each of `data.held_out_entries[start:stop]`."""

    data: Data
    start: int
    stop: int

    def __len__(self) -> int:
        return self.stop - self.start

    @property
    def entries(self) -> np.ndarray:
        """The offset in `data.ratings` of each history's held-out rating."""
        return self.data.held_out_entries[self.start : self.stop]

    @cached_property
    def row_indices(self) -> np.ndarray:
        """Each history's row in `data`."""
        return sparse.expand_indptr(np.searchsorted(self.entries, self.data.ratings.indptr))

    @cached_property
    def held_out_titles(self) -> np.ndarray:
        """Each history's held-out title index."""
        return self.data.ratings.indices[self.entries]

    @cached_property
    def materialized(self) -> Data:
        repeated = self.data.take_rows(self.row_indices)
        return repeated.filter_entries(
            repeated.ratings.indices != np.repeat(self.held_out_titles, repeated.history_lengths)
        )
