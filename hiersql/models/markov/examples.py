"""The examples from which `markov` learns its weights: held-out events."""

import math
from typing import NamedTuple

import numpy as np

from hiersql.kernels import sparse
from hiersql.models.markov.histories import EventSequences
from hiersql.models.sequential.sequences import mark_run_starts

_MAX_USERS = 20_000
# With fewer users than this, each gives several examples, from at most `_MAX_HELD_OUT_SHARE` of their events.
_MIN_EXAMPLES = 5_000
_MAX_HELD_OUT_SHARE = 0.2
# Each further example of a user reads their events again, up to this many in all.
_MAX_HISTORY_EVENTS = 4_000_000


class Examples(NamedTuple):
    """Example e predicts `targets[e]` from the events of the user `rows[e]` before the offset `stops[e]`."""

    rows: np.ndarray
    stops: np.ndarray
    targets: np.ndarray


def select_examples(events: EventSequences, allows_repeats: bool, random: np.random.Generator) -> Examples:
    """Return the last events of the most recently active users. The baskets of `events` must be shuffled.

    The history of an example ends before its basket. If most events are in histories of one basket, as without
    times, those users give examples too: a random title, predicted from the others.
    """
    lengths = np.diff(events.indptr)
    last_times = events.times[events.indptr[1:] - 1]
    has_order = events.times[events.indptr[:-1]] < last_times
    is_usable = has_order if 2 * lengths[has_order].sum() >= lengths.sum() else lengths > 1
    users = random.permutation(np.flatnonzero(is_usable))
    users = np.sort(users[np.argsort(-last_times[users], kind="stable")[:_MAX_USERS]])
    offsets, indptr = sparse.get_entry_offsets(events.indptr, users)
    rows = np.repeat(users, np.diff(indptr))
    titles = events.titles[offsets]
    is_start = mark_run_starts(rows) | mark_run_starts(events.times[offsets]) | ~has_order[rows]
    stops = offsets[is_start][np.cumsum(is_start) - 1]
    is_target = np.ones(len(rows), bool)
    if not allows_repeats:
        is_target[:] = False
        is_target[np.unique(rows * events.title_count + titles, return_index=True)[1]] = True
    is_target &= stops > events.indptr[rows]
    target_indptr = sparse.filter_indptr(indptr, is_target)
    target_counts = np.diff(target_indptr)
    max_quota = min(math.ceil(_MIN_EXAMPLES / max(len(users), 1)), _MAX_HISTORY_EVENTS // max(len(rows), 1))
    quotas = np.maximum(np.minimum(target_counts * _MAX_HELD_OUT_SHARE, max_quota), 1)
    is_last = np.arange(target_indptr[-1]) >= np.repeat(target_indptr[1:] - quotas, target_counts)
    selected = np.flatnonzero(is_target)[is_last]
    return Examples(rows[selected], stops[selected], titles[selected])
