"""A fold of the protocol `last` as arrays, for the scripts that run without hiersql's dependencies."""

import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np

sys.path.append(str(Path(__file__).resolve().parents[2] / "hiersql" / "models" / "sequential"))

from transformer.histories import Histories, Segments, expand_ranges

TOP_N = 10


class Requests(NamedTuple):
    """Histories, and the pairs of a row and a title that is relevant for it."""

    histories: Histories
    relevant_rows: np.ndarray
    relevant_titles: np.ndarray

    def compute_ndcg(self, lists: np.ndarray) -> np.ndarray:
        """Return each row's NDCG. `lists` has `TOP_N` title indices per row."""
        discounts = 1 / np.log2(np.arange(TOP_N) + 2)
        gains = (lists[self.relevant_rows] == self.relevant_titles[:, None]) @ discounts
        ideal_gains = discounts.cumsum()[np.minimum(np.bincount(self.relevant_rows), TOP_N) - 1]
        return np.bincount(self.relevant_rows, gains) / ideal_gains


def load_fold(path: Path) -> tuple[Histories, Segments, Requests]:
    """Return the training histories, the segments and the test requests that export.py wrote."""
    arrays = np.load(path)
    train = Histories(*(arrays[name] for name in Histories._fields))
    rows, relevant_rows = np.unique(arrays["test_rows"], return_inverse=True)
    test = train._replace(first_steps=train.first_steps[rows], stop_steps=train.stop_steps[rows])
    segments = Segments(arrays["segment_indices"], arrays["segment_weights"])
    return train, segments, Requests(test, relevant_rows, arrays["test_titles"])


def split_validation(train: Histories, step_count: int) -> tuple[Histories, Requests]:
    """Hold out up to `step_count` last steps per row. Each one with an unseen title becomes a request."""
    stop_steps = train.stop_steps - np.minimum(step_count, np.maximum(train.lengths // 10, train.lengths > 2))
    steps, rows = expand_ranges(stop_steps, train.stop_steps)
    entries, step_indices = train.get_entries(steps, steps + 1)
    is_unseen = train.mark_first_occurrences()[entries]
    used, relevant_rows = np.unique(step_indices[is_unseen], return_inverse=True)
    histories = train._replace(first_steps=train.first_steps[rows[used]], stop_steps=steps[used])
    requests = Requests(histories, relevant_rows, train.titles[entries[is_unseen]])
    return train._replace(stop_steps=stop_steps), requests
