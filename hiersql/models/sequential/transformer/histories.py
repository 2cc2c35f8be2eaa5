"""The network's input: sequences of steps. A step is an unordered set of titles with one timestamp."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np


class Histories(NamedTuple):
    """Row r has the steps in range(first_steps[r], stop_steps[r]). Rows may overlap.

    Step s has the entries in range(step_starts[s], step_starts[s + 1]), and an entry is an offset into `titles`.
    """

    first_steps: np.ndarray
    stop_steps: np.ndarray
    step_starts: np.ndarray
    titles: np.ndarray

    @property
    def lengths(self) -> np.ndarray:
        return self.stop_steps - self.first_steps

    def get_entries(self, first_steps: np.ndarray, stop_steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the entries of these ranges of steps, and the index of each entry's range."""
        return expand_ranges(self.step_starts[first_steps], self.step_starts[stop_steps])

    def mark_first_occurrences(self) -> np.ndarray:
        """Return a mask of the entries whose title is not in an earlier step of their row. Rows must not overlap."""
        entries, rows = self.get_entries(self.first_steps, self.stop_steps)
        keys = rows * (int(self.titles.max(initial=0)) + 1) + self.titles[entries]
        is_first = np.zeros(len(self.titles), bool)
        is_first[entries[np.unique(keys, return_index=True)[1]]] = True
        return is_first

    def compute_recency_weights(self) -> np.ndarray:
        """Return c / n for each entry of a row's n-th last step, with a mean of 1 over steps. Rows must not overlap."""
        steps, rows = expand_ranges(self.first_steps, self.stop_steps)
        weights = np.zeros(len(self.step_starts) - 1)
        weights[steps] = 1 / (self.stop_steps[rows] - steps)
        return np.repeat(weights / weights[steps].mean(), np.diff(self.step_starts))


class Segments(NamedTuple):
    """Each title's segments and their weights, in two arrays of shape (title_count, width). Padding has weight 0."""

    indices: np.ndarray
    weights: np.ndarray


def expand_ranges(starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the concatenation of all range(start, stop), and the index of each value's range."""
    lengths = stops - starts
    range_indices = np.repeat(np.arange(len(starts)), lengths)
    return np.arange(len(range_indices)) + (stops - np.cumsum(lengths))[range_indices], range_indices
