"""Histories as `markov` reads them: distinct titles, ordered by their last event, most recent first."""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from hiersql.data.dataset import Data
from hiersql.kernels import sparse
from hiersql.kernels.jit import jit_kernel
from hiersql.models.sequential.sequences import mark_run_starts
from hiersql.utils import parallel

# Only this many of a user's most recent titles affect the scores.
MAX_HISTORY_LENGTH = 200


class EventSequences(NamedTuple):
    """Each user's events, oldest first. Events of one user with the same time form a basket."""

    indptr: np.ndarray
    titles: np.ndarray
    times: np.ndarray
    ratings: np.ndarray  # the user's rating of the event's title
    title_count: int

    @staticmethod
    def from_dataset(data: Data, is_ordered: bool) -> EventSequences:
        """Without `is_ordered`, each rating is one event, and a user's events form one basket."""
        ratings = data.ratings
        if is_ordered:
            events = data.events
            arrays = events.starts, events.titles, events.times, ratings.data[data.event_entries]
        else:
            arrays = ratings.indptr, ratings.indices, np.zeros(ratings.nnz, np.int64), ratings.data
        indptr, titles, times, event_ratings = arrays
        return EventSequences(
            indptr.astype(np.int64), titles.astype(np.int32), times, event_ratings, ratings.shape[1]
        )

    def shuffle_baskets(self, random: np.random.Generator) -> EventSequences:
        """Return the events in a random order within each basket, so that a title's id implies no order."""
        order = _shuffle_baskets(self.indptr, self.times, random.random(len(self.times), np.float32))
        return self._replace(titles=self.titles[order], ratings=self.ratings[order])


class Histories(NamedTuple):
    """A row per history, with an entry per distinct title."""

    indptr: np.ndarray
    titles: np.ndarray
    times: np.ndarray  # of the title's last event
    ratings: np.ndarray
    event_counts: np.ndarray

    def to_matrix(self, values: np.ndarray, title_count: int) -> csr_array:
        return csr_array((values, self.titles, self.indptr), shape=(len(self.indptr) - 1, title_count))

    def _select_entries(self, selection: np.ndarray, indptr: np.ndarray) -> Histories:
        return Histories(indptr, *(column[selection] for column in self[1:]))

    def take_recent(
        self, rows: np.ndarray | None = None, max_lengths: np.ndarray | int = MAX_HISTORY_LENGTH
    ) -> Histories:
        """Return the first `max_lengths` entries of each of `rows`."""
        rows = np.arange(len(self.indptr) - 1) if rows is None else rows
        starts = self.indptr[rows]
        lengths = np.minimum(self.indptr[rows + 1] - starts, max_lengths)
        indptr = np.concatenate([[0], np.cumsum(lengths)])
        return self._select_entries(np.arange(indptr[-1]) + np.repeat(starts - indptr[:-1], lengths), indptr)

    def remove_titles(self, titles: np.ndarray) -> Histories:
        """Return each history without its element of `titles`."""
        mask = self.titles != np.repeat(titles, np.diff(self.indptr))
        return self._select_entries(mask, sparse.filter_indptr(self.indptr, mask))

    def find_basket_starts(self) -> np.ndarray:
        """Return a mask of the entries that start a basket."""
        return mark_run_starts(sparse.expand_indptr(self.indptr)) | mark_run_starts(self.times)

    def compute_ages(self) -> np.ndarray:
        """Return, for each entry, the number of more recent baskets in its history."""
        baskets = np.cumsum(self.find_basket_starts(), dtype=np.int32)
        return baskets - baskets[np.repeat(self.indptr[:-1], np.diff(self.indptr))]


def build_histories(
    events: EventSequences, rows: np.ndarray | None = None, stops: np.ndarray | None = None
) -> Histories:
    """Return a history for each of `rows`, from its events before the offset in `stops`. The defaults are all."""
    starts = events.indptr[:-1] if rows is None else events.indptr[rows]
    stops = events.indptr[1:] if stops is None else stops

    def collapse_range(start: int, stop: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return _collapse_repeats(events.titles, starts[start:stop], stops[start:stop], events.title_count)

    lengths, offsets, counts = map(
        np.concatenate, zip(*parallel.parallel_for(collapse_range, len(starts), 4096), strict=True)
    )
    indptr = np.concatenate([[0], np.cumsum(lengths)])
    return Histories(indptr, events.titles[offsets], events.times[offsets], events.ratings[offsets], counts)


@jit_kernel
def _collapse_repeats(
    titles: np.ndarray, starts: np.ndarray, stops: np.ndarray, title_count: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each range's number of distinct titles, and for each title its last event and its event count."""
    lengths = np.zeros(len(starts), np.int64)
    capacity = np.minimum(stops - starts, title_count).sum()
    last_events = np.empty(capacity, np.int64)
    counts = np.zeros(capacity, np.int32)
    entry_by_title = np.full(title_count, -1, np.int64)
    entry_count = 0
    for row in range(len(starts)):
        first_entry = entry_count
        for event in range(stops[row] - 1, starts[row] - 1, -1):
            if entry_by_title[titles[event]] < first_entry:
                entry_by_title[titles[event]] = entry_count
                last_events[entry_count] = event
                entry_count += 1
            counts[entry_by_title[titles[event]]] += 1
        lengths[row] = entry_count - first_entry
    return lengths, last_events[:entry_count], counts[:entry_count]


@jit_kernel
def _shuffle_baskets(indptr: np.ndarray, times: np.ndarray, draws: np.ndarray) -> np.ndarray:
    """Return a permutation by Fisher-Yates shuffles. `draws` are uniform in [0, 1)."""
    order = np.empty(len(times), np.int64)
    for row in range(len(indptr) - 1):
        basket_start = indptr[row]
        for event in range(indptr[row], indptr[row + 1]):
            if times[event] != times[basket_start]:
                basket_start = event
            other = basket_start + int(np.float64(draws[event]) * (event - basket_start + 1))
            order[event] = order[other]
            order[other] = event
    return order
