from collections import deque

import numpy as np
import pytest

from hiersql.data.event_builder import build_events


@pytest.mark.parametrize("event_count", [0, 1, 3000])
def test_build_events_matches_sorted_tuples(event_count):
    random = np.random.default_rng(0)
    rows = 2 * random.geometric(0.4, event_count) % 30
    titles, times = random.integers(0, 4, event_count), random.integers(-20, 20, event_count) * 2**40
    columns = rows, titles, times, random.integers(0, 4, event_count) / 4
    parts = deque(tuple(column[index::3] for column in columns) for index in range(3))
    events = build_events(parts, 30)
    actual_rows = np.repeat(np.arange(30), np.diff(events.starts))
    actual = list(zip(actual_rows, events.times, events.titles, events.portions, strict=True))
    assert actual == sorted(zip(rows, times, titles, columns[3], strict=True))
