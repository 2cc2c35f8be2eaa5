"""Training batches without padding: histories are cut into windows, which are packed into rows of one length."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from .histories import Histories, expand_ranges


class Batches(NamedTuple):
    """A token is a step that has a successor. A slot is the index of a token in its flattened batch.

    The arrays `token_*` have the shape (batch_count, rows_per_batch, max_length). The arrays `entry_*` list the
    titles of each window's tokens and of the step after them; `entry_starts` has each batch's first offset.
    """

    token_windows: np.ndarray  # -1 in an unused slot
    token_steps: np.ndarray
    token_first_steps: np.ndarray  # the first step of the token's history
    entry_starts: np.ndarray
    entry_titles: np.ndarray
    entry_slots: np.ndarray  # the window's first slot plus `entry_positions`
    entry_positions: np.ndarray  # the index of the entry's step in its window
    entry_is_input: np.ndarray
    entry_weights: np.ndarray  # as a target


def build_batches(
    histories: Histories,
    target_weights: np.ndarray,
    max_length: int,
    batch_size: int,
    rng: np.random.Generator,
) -> Batches:
    """Return batches of about `batch_size` tokens. Each step but a history's first follows exactly one token."""
    window_rows, first_steps, lengths = _cut_windows(histories, max_length, rng)
    rows, columns = pack_windows(lengths, max_length)
    row_count = int(rows.max()) + 1
    batch_count = -(-row_count // max(1, batch_size // max_length))
    rows_per_batch = -(-row_count // batch_count)
    batch_rows, batch_indices = np.divmod(rng.permutation(row_count)[rows], batch_count)
    order = np.argsort(batch_indices, kind="stable")
    window_rows, first_steps, lengths, batch_indices, first_slots = (
        array[order]
        for array in (window_rows, first_steps, lengths, batch_indices, batch_rows * max_length + columns)
    )

    steps, windows = expand_ranges(first_steps, first_steps + lengths)
    token_indices = steps + (batch_indices * rows_per_batch * max_length + first_slots - first_steps)[windows]

    def scatter_tokens(values: np.ndarray, fill_value: int) -> np.ndarray:
        array = np.full((batch_count, rows_per_batch, max_length), fill_value)
        array.reshape(-1)[token_indices] = values
        return array

    entries, entry_windows = histories.get_entries(first_steps, first_steps + lengths + 1)
    step_sizes = np.diff(histories.step_starts)
    entry_steps = np.repeat(np.arange(len(step_sizes)), step_sizes)[entries]
    positions = entry_steps - first_steps[entry_windows]
    return Batches(
        token_windows=scatter_tokens(windows, -1),
        token_steps=scatter_tokens(steps, 0),
        token_first_steps=scatter_tokens(histories.first_steps[window_rows][windows], 0),
        entry_starts=np.searchsorted(batch_indices[entry_windows], np.arange(batch_count + 1)),
        entry_titles=histories.titles[entries].astype(np.int64),
        entry_slots=first_slots[entry_windows] + positions,
        entry_positions=positions,
        entry_is_input=positions < lengths[entry_windows],
        entry_weights=(target_weights[entries] / np.sqrt(step_sizes[entry_steps])).astype(np.float32),
    )


def _cut_windows(
    histories: Histories, max_length: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each window's row, first step and token count, in random order. Only a row's oldest can be short."""
    window_counts = -(-np.maximum(histories.lengths - 1, 0) // max_length)
    indices_from_end, rows = expand_ranges(np.zeros_like(window_counts), window_counts)
    stop_steps = histories.stop_steps[rows] - 1 - max_length * indices_from_end
    first_steps = np.maximum(stop_steps - max_length, histories.first_steps[rows])
    order = rng.permutation(len(rows))
    return rows[order], first_steps[order], (stop_steps - first_steps)[order]


def pack_windows(lengths: np.ndarray, row_length: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each window's row and first column, by first-fit decreasing on the histogram of `lengths`."""
    rows, columns = np.empty_like(lengths), np.empty_like(lengths)
    order = np.argsort(lengths, kind="stable")
    remaining_counts = np.bincount(lengths, minlength=row_length + 1)
    first_offsets = np.cumsum(remaining_counts) - remaining_counts
    row_count = 0
    while remaining_counts.any():
        pattern: list[int] = []
        for length in np.flatnonzero(remaining_counts)[::-1].tolist():
            pattern += [length] * min((row_length - sum(pattern)) // length, remaining_counts[length])
        repeat_count = min(remaining_counts[length] // pattern.count(length) for length in set(pattern))
        column = 0
        for length in pattern:
            remaining_counts[length] -= repeat_count
            windows = order[first_offsets[length] + remaining_counts[length] :][:repeat_count]
            rows[windows], columns[windows] = row_count + np.arange(repeat_count), column
            column += length
        row_count += repeat_count
    return rows, columns
