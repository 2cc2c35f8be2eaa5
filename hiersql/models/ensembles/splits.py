"""Train/validation splits of an ensemble's training data.

Models cannot import DuckDB, so these are the array counterparts of the splitters of `hiersql.evaluation`.
tests/models/ensembles/test_splits.py checks that they agree.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from hiersql.data.dataset import Data
from hiersql.kernels import sparse
from hiersql.models.ensembles.grouped_holdout import sample_holdout_groups
from hiersql.models.ensembles.validation_set import ValidationSet
from hiersql.models.sequential.sequences import find_basket_starts


class ValidationSplit(NamedTuple):
    train: Data
    validation: ValidationSet


def estimate_period_microseconds(data: Data, holdout_share: float) -> int | None:
    """Return the duration that covers the last `holdout_share` of the events, or None if it would cover all."""
    times = data.events.times
    cutoff = int(np.quantile(times, 1 - holdout_share, method="higher"))
    if cutoff == times.min():
        return None
    # With coarse timestamps, such as weeks, the period is at least their resolution.
    previous_time = int(times[times < cutoff].max())
    return max(1, data.now - cutoff, cutoff - previous_time - 1)


def iter_time_splits(
    data: Data, period_microseconds: int, *, recommend_seen: bool
) -> Iterator[ValidationSplit]:
    """Yield a split per period, from the latest backwards, until the training data or the ground truth is empty."""
    while data.ratings.nnz:
        cutoff = data.now - period_microseconds
        train = data.load_before(cutoff)
        held_out = _select_ratings_since(data, np.full(len(data), cutoff))
        if (split := _create_split(train, train, held_out, recommend_seen)) is None:
            return
        yield split
        data = train


def iter_replay_splits(
    data: Data, period_microseconds: int, seed: int, *, recommend_seen: bool
) -> Iterator[ValidationSplit]:
    """Yield the periods of `iter_time_splits`, with each history extended to a request time within the period."""
    rng = np.random.default_rng(seed)
    while data.ratings.nnz:
        cutoff = data.now - period_microseconds
        earlier = data.load_before(cutoff)
        rows, request_times = draw_request_times(data, cutoff, rng)
        if not (len(rows) and earlier.ratings.nnz):
            return
        train, users = _end_at_last_event(earlier), data.take_rows(rows)
        histories = users.truncate_histories(request_times).with_reference_time(train.now)
        held_out = _select_ratings_since(users, request_times)
        if (split := _create_split(train, histories, held_out, recommend_seen)) is None:
            return
        yield split
        data = earlier


def draw_request_times(data: Data, cutoff: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows with an event from `cutoff` on, and for each, one of those distinct times, drawn uniformly."""
    event_rows, is_basket_start = find_basket_starts(data)
    events = np.flatnonzero(is_basket_start & (data.events.times >= cutoff))
    rows, starts, counts = np.unique(event_rows[events], return_index=True, return_counts=True)
    return rows, data.events.times[events[starts + rng.integers(counts)]]


def iter_last_splits(data: Data, *, recommend_seen: bool) -> Iterator[ValidationSplit]:
    """Yield a split that holds out each user's last basket, then one for the basket before it, and so on."""
    while data.ratings.nnz:
        data = data.drop_empty_rows()
        last_times = data.events.times[data.events.starts[1:] - 1]
        train = data.truncate_histories(last_times)
        if not train.ratings.nnz:
            return
        train = _end_at_last_event(train)
        if (
            split := _create_split(train, train, _select_ratings_since(data, last_times), recommend_seen)
        ) is None:
            return
        yield split
        data = train


def iter_random_splits(
    data: Data, holdout_share: float, seed: int, *, is_grouped: bool, recommend_seen: bool
) -> Iterator[ValidationSplit]:
    """Yield independent random splits until one is empty. `is_grouped` holds out correlated entries together."""
    if not data.ratings.nnz:
        return
    rng = np.random.default_rng(seed)
    group_samples = sample_holdout_groups(data.ratings, rng)
    while True:
        groups = next(group_samples) if is_grouped else None
        train, held_out = data.split_randomly(holdout_share, int(rng.integers(2**32)), groups)
        if (split := _create_split(train, train, held_out, recommend_seen)) is None:
            return
        yield split


def _end_at_last_event(train: Data) -> Data:
    """Return `train` with the `now` that a warehouse of only these events would have."""
    return train.with_reference_time(int(train.events.times.max()))


def _select_ratings_since(data: Data, start_times: np.ndarray) -> csr_array:
    """Return the ratings that have an event at or after their row's element of `start_times`."""
    _, last_times = data.entry_times
    return sparse.filter_entries(data.ratings, last_times >= np.repeat(start_times, data.history_lengths))


def _create_split(
    train: Data, histories: Data, held_out: csr_array, recommend_seen: bool
) -> ValidationSplit | None:
    """Return None if `train` or the ground truth is empty. `held_out` has the rows of `histories`."""
    ground_truth = histories.filter_available(held_out)
    if not recommend_seen:
        ground_truth = sparse.filter_entries(
            ground_truth, ~sparse.contains_entries(histories.seen, ground_truth)
        )
    if not (train.ratings.nnz and ground_truth.nnz):
        return None
    return ValidationSplit(train, ValidationSet(histories, ground_truth, train.user_counts, recommend_seen))
