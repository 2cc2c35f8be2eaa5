"""Unordered events to `Events`. A sort of whole frames by four columns takes several times as long."""

from collections import deque
from functools import partial

import numpy as np

from hiersql.data.dataset import Events
from hiersql.kernels.jit import jit_no_refcount
from hiersql.utils import parallel

# Row indices, title indices, times and portions.
type EventColumns = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]
_DTYPES = (np.int32, np.int32, np.int64, np.float32)


def build_events(parts: deque[EventColumns], row_count: int) -> Events:
    """Return the events by row, time, title and portion. This empties `parts`, to bound peak memory."""
    starts = np.zeros(row_count + 1, np.int64)
    for part in parts:
        starts[1:] += np.bincount(part[0], minlength=row_count)
    np.cumsum(starts, out=starts)
    columns = [np.empty(starts[-1], dtype) for dtype in _DTYPES[1:]]
    cursors = starts[:-1].copy()
    while parts:
        # numba would compile again for each other dtype, and for read-only arrays.
        arrays = (
            np.require(array, dtype, ("C", "W"))
            for array, dtype in zip(parts.popleft(), _DTYPES, strict=True)
        )
        _scatter_events(*arrays, cursors, *columns)
    parallel.parallel_for(partial(_sort_events, starts, *columns), row_count, 1024)
    return Events(starts, *columns)


@jit_no_refcount
def _scatter_events(
    rows: np.ndarray,
    titles: np.ndarray,
    times: np.ndarray,
    portions: np.ndarray,
    cursors: np.ndarray,
    out_titles: np.ndarray,
    out_times: np.ndarray,
    out_portions: np.ndarray,
) -> None:
    for event in range(len(rows)):
        offset = cursors[rows[event]]
        cursors[rows[event]] = offset + 1
        out_titles[offset], out_times[offset], out_portions[offset] = (
            titles[event],
            times[event],
            portions[event],
        )


@jit_no_refcount
def _sort_events(
    starts: np.ndarray, titles: np.ndarray, times: np.ndarray, portions: np.ndarray, start: int, stop: int
) -> None:
    """Shellsort each row in place, which is fast on the nearly sorted rows of a log and never quadratic."""
    for row in range(start, stop):
        first, last = starts[row], starts[row + 1]
        gap = 1
        while 9 * gap < last - first:
            gap = 3 * gap + 1
        while gap:
            for event in range(first + gap, last):
                key = times[event], titles[event], portions[event]
                offset = event
                while offset - gap >= first:
                    other = np.uint64(offset - gap)
                    other_key = times[other], titles[other], portions[other]
                    if other_key <= key:
                        break
                    times[offset], titles[offset], portions[offset] = other_key
                    offset -= gap
                times[offset], titles[offset], portions[offset] = key
            gap //= 3
