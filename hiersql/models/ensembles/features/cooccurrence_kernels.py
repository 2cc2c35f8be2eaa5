"""The kernels of `CooccurrenceFeatures`.

Each fills the rows `start:stop` of `out`, which has shape (aggregate_count, user_count, candidate_count).
The values of `histories` and `users_by_title` are recency weights.
"""

import numpy as np

from hiersql.kernels.jit import int64, jit_inline, jit_internal, jit_kernel, prefetch
from hiersql.kernels.sparse import NO_LIMIT, CSRView, get_row_range

# The names of the first axis of `out`. "walk" is a random-walk probability, and "lately" is weighted by recency.
TITLE_AGGREGATES = (
    "sum",
    "squares",
    "walk",
    "lately",
    "count",
    "strongest",
    "back",
    "smoothed",
    "smoothed_walk",
)
USER_AGGREGATES = ("walk", "cosine", "squares", "fourths", "count", "lately", "both_lately", "strongest")

# The columns of the per-title accumulator. Those before _IN_HISTORY are the first TITLE_AGGREGATES.
_SUM, _SQUARES, _WALK, _RECENT, _COUNT, _MAX, _IN_HISTORY = range(7)
# The TITLE_AGGREGATES that are computed over the candidate's neighbours.
_REVERSE, _SMOOTHED, _SMOOTHED_WALK = range(6, 9)
# The columns of the per-user accumulator.
_USER_COLUMN_COUNT = 4
_USER_WALK, _USER_COSINE, _USER_RECENT, _USER_OVERLAPS = range(_USER_COLUMN_COUNT)
_PREFETCH_DISTANCE = 24  # in users of a title


@jit_kernel
def aggregate_title_similarities(
    histories: CSRView,
    similarities: CSRView,
    similarity_sums: np.ndarray,
    title_indices: np.ndarray,
    start: int,
    stop: int,
    out: np.ndarray,
) -> None:
    """Aggregate the similarities from the history's titles to each candidate, and from the candidate back."""
    # Eight columns make a row 32 bytes.
    accumulator = np.zeros((len(similarity_sums), 8), np.float32)
    for row in range(start, stop):
        for entry in range(histories.indptr[row], histories.indptr[row + 1]):
            title = histories.indices[entry]
            accumulator[title, _IN_HISTORY] = 1
            for offset in range(similarities.indptr[title], similarities.indptr[title + 1]):
                neighbor, similarity = similarities.indices[offset], similarities.data[offset]
                accumulator[neighbor, _SUM] += similarity
                accumulator[neighbor, _SQUARES] += similarity * similarity
                accumulator[neighbor, _WALK] += similarity / similarity_sums[title]
                accumulator[neighbor, _RECENT] += similarity * histories.data[entry]
                accumulator[neighbor, _COUNT] += 1
                accumulator[neighbor, _MAX] = max(accumulator[neighbor, _MAX], similarity)
        for column, candidate in enumerate(title_indices[row]):
            if candidate < 0:
                continue
            for aggregate in range(_IN_HISTORY):
                out[aggregate, row, column] = accumulator[candidate, aggregate]
            reverse_sum = smoothed_sum = smoothed_walk = 0.0
            for offset in range(similarities.indptr[candidate], similarities.indptr[candidate + 1]):
                neighbor, similarity = similarities.indices[offset], similarities.data[offset]
                reverse_sum += similarity * accumulator[neighbor, _IN_HISTORY]
                smoothed_sum += similarity * accumulator[neighbor, _SUM]
                smoothed_walk += similarity * accumulator[neighbor, _WALK]
            if similarity_sums[candidate] > 0:
                out[_REVERSE, row, column] = reverse_sum / similarity_sums[candidate]
                out[_SMOOTHED, row, column] = smoothed_sum / similarity_sums[candidate]
                out[_SMOOTHED_WALK, row, column] = smoothed_walk
        for title in histories.indices[histories.indptr[row] : histories.indptr[row + 1]]:
            accumulator[title, _IN_HISTORY] = 0
            for neighbor in similarities.indices[similarities.indptr[title] : similarities.indptr[title + 1]]:
                for aggregate in range(_IN_HISTORY):
                    accumulator[neighbor, aggregate] = 0


@jit_kernel
def aggregate_user_similarities(
    histories: CSRView,
    users_by_title: CSRView,
    user_counts: np.ndarray,
    inverse_norms: np.ndarray,
    training_rows: np.ndarray,
    title_indices: np.ndarray,
    start: int,
    stop: int,
    out: np.ndarray,
) -> None:
    """Aggregate each user's similarities to the other training users who interacted with each candidate.

    `inverse_norms` is 1 / sqrt(history length) of each training user, in float32. `training_rows` is each user's
    index among the training users, or -1.
    """
    accumulator = np.zeros((len(inverse_norms), _USER_COLUMN_COUNT), np.float32)
    for row in range(start, stop):
        first_entry, last_entry = get_row_range(histories, row, NO_LIMIT)
        for entry in range(first_entry, last_entry):
            title = histories.indices[entry]
            inverse_popularity = np.float32(1 / max(user_counts[title], 1.0))
            title_weight = np.sqrt(inverse_popularity / np.float32(last_entry - first_entry))
            recent_weight = title_weight * histories.data[entry]
            first_offset, last_offset = get_row_range(users_by_title, title, NO_LIMIT)
            for offset in range(first_offset, last_offset):
                user = _read_user(users_by_title, offset, accumulator)
                inverse_norm = inverse_norms[user]
                accumulator[user, _USER_WALK] += inverse_popularity * inverse_norm * inverse_norm
                accumulator[user, _USER_COSINE] += title_weight * inverse_norm
                accumulator[user, _USER_RECENT] += recent_weight * users_by_title.data[offset] * inverse_norm
                accumulator[user, _USER_OVERLAPS] = 1
        if training_rows[row] >= 0:
            _clear_user(accumulator, training_rows[row])
        for column in range(title_indices.shape[1]):
            if title_indices[row, column] >= 0:
                aggregates = _aggregate_title_users(users_by_title, title_indices[row, column], accumulator)
                for aggregate in range(len(aggregates)):
                    out[aggregate, row, column] = aggregates[aggregate]
        for entry in range(first_entry, last_entry):
            first_offset, last_offset = get_row_range(users_by_title, histories.indices[entry], NO_LIMIT)
            for offset in range(first_offset, last_offset):
                _clear_user(accumulator, users_by_title.indices[offset])


@jit_inline
def _read_user(users_by_title: CSRView, offset: np.uint64, accumulator: np.ndarray) -> np.uint32:
    """Return the user at `offset`, and prefetch a later one's row, since `accumulator` exceeds the L2 cache."""
    later_offset = min(offset + np.uint64(_PREFETCH_DISTANCE), np.uint64(len(users_by_title.indices) - 1))
    prefetch(accumulator, int64(users_by_title.indices[later_offset]) * _USER_COLUMN_COUNT)
    return users_by_title.indices[offset]


@jit_inline
def _clear_user(accumulator: np.ndarray, user: int) -> None:
    for column in range(_USER_COLUMN_COUNT):
        accumulator[user, column] = 0


@jit_internal(fastmath={"nnan", "nsz", "contract"})
def _aggregate_title_users(
    users_by_title: CSRView, title: int, accumulator: np.ndarray
) -> tuple[np.float32, ...]:
    """Return the `USER_AGGREGATES` of the users of `title`."""
    walk_sum = cosine_sum = square_sum = fourth_power_sum = np.float32(0)
    overlap_count = recent_sum = both_recent_sum = max_cosine = np.float32(0)
    first_offset, last_offset = get_row_range(users_by_title, title, NO_LIMIT)
    for offset in range(first_offset, last_offset):
        user, recency_weight = _read_user(users_by_title, offset, accumulator), users_by_title.data[offset]
        cosine = accumulator[user, _USER_COSINE]
        square = cosine * cosine
        walk_sum += accumulator[user, _USER_WALK]
        cosine_sum += cosine
        square_sum += square
        fourth_power_sum += square * square
        overlap_count += accumulator[user, _USER_OVERLAPS]
        recent_sum += square * recency_weight
        both_recent_sum += accumulator[user, _USER_RECENT] * recency_weight
        max_cosine = cosine if cosine > max_cosine else max_cosine
    return (
        walk_sum,
        cosine_sum,
        square_sum,
        np.sqrt(fourth_power_sum),
        overlap_count,
        recent_sum,
        both_recent_sum,
        max_cosine,
    )
