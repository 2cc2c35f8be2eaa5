"""The validation data of early stopping: the last steps of a sample of the histories."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from torch import Tensor

from .histories import Histories, expand_ranges
from .network import Operations, Weights, encode_histories

MAX_VALIDATION_STEPS = 4096
_MAX_HELD_OUT_SHARE = 0.1
_MAX_SCORES_PER_CALL = 1 << 24


class ValidationSet(NamedTuple):
    """The history before each held-out step, and one title of that step."""

    histories: Histories
    titles: np.ndarray
    allows_repeats: bool

    def compute_ndcg(self, operations: Operations, weights: Weights, title_vectors: Tensor) -> float:
        """Return the mean NDCG of the complete rankings, which varies less between epochs than that of the top 10."""
        histories = self.histories
        user_vectors = operations.from_numpy(encode_histories(operations, weights, title_vectors, histories))
        rows_per_call = max(1, _MAX_SCORES_PER_CALL // len(title_vectors))
        gain = 0.0
        for start in range(0, len(user_vectors), rows_per_call):
            rows = slice(start, start + rows_per_call)
            scores = user_vectors[rows] @ title_vectors.T
            target_scores = scores.gather(1, operations.from_numpy(self.titles[rows, None]))
            if not self.allows_repeats:
                entries, entry_rows = histories.get_entries(
                    histories.first_steps[rows], histories.stop_steps[rows]
                )
                scores[
                    operations.from_numpy(entry_rows), operations.from_numpy(histories.titles[entries])
                ] = -2
            gain += (scores.gt_(target_scores).sum(1) + 2).log2().reciprocal().sum().item()
        return gain / len(user_vectors)


def split_validation(
    histories: Histories, is_target: np.ndarray, allows_repeats: bool, rng: np.random.Generator
) -> tuple[Histories, ValidationSet]:
    """Return the histories without the held-out steps, and the validation set, which may be empty.

    With few rows, each gives several steps. A row keeps at least two.
    """
    rows = rng.permutation(np.flatnonzero(histories.lengths > 2))[:MAX_VALIDATION_STEPS]
    max_counts = np.maximum(1, (histories.lengths[rows] * _MAX_HELD_OUT_SHARE).astype(np.int64))
    stop_steps = histories.stop_steps.copy()
    stop_steps[rows] -= np.minimum(MAX_VALIDATION_STEPS // max(len(rows), 1), max_counts)
    steps, step_rows = expand_ranges(stop_steps, histories.stop_steps)
    entries, step_indices = histories.get_entries(steps, steps + 1)
    shuffled = rng.permutation(np.flatnonzero(is_target[entries]))
    used, offsets = np.unique(step_indices[shuffled], return_index=True)
    prefixes = histories._replace(first_steps=histories.first_steps[step_rows[used]], stop_steps=steps[used])
    titles = histories.titles[entries[shuffled[offsets]]].astype(np.int64)
    return histories._replace(stop_steps=stop_steps), ValidationSet(prefixes, titles, allows_repeats)
