"""Scores adjusted by per-user rules."""

from dataclasses import dataclass

import numpy as np

from hiersql.kernels.jit import jit_kernel
from hiersql.kernels.sparse import NO_LIMIT, CSRView, get_row_range, to_csr_view
from hiersql.ranking.constraints import UserMultipliers
from hiersql.ranking.scores import Scores


@dataclass(frozen=True)
class RuleAdjustedScores(Scores):
    """Row r is adjusted by the multipliers of the user `user_indices[r]`."""

    scores: Scores
    multipliers: UserMultipliers
    user_indices: np.ndarray

    def to_dense(self, start: int, stop: int) -> np.ndarray:
        block = self.scores.to_dense(start, stop)
        _apply_multipliers(
            block,
            self.user_indices[start:stop],
            self.multipliers.group_multipliers,
            self.multipliers.group_indices,
            to_csr_view(self.multipliers.overrides),
        )
        return block


@jit_kernel
def _apply_multipliers(
    block: np.ndarray,
    user_indices: np.ndarray,
    group_multipliers: np.ndarray,
    group_indices: np.ndarray,
    overrides: CSRView,
) -> None:
    """Multiply positive scores and divide negative ones in place, so that a boost always raises a score."""
    for row, user in enumerate(user_indices):
        multipliers = group_multipliers[group_indices[user]].copy()
        scores = block[row]
        start, stop = get_row_range(overrides, user, NO_LIMIT)
        for offset in range(start, stop):
            multipliers[overrides.indices[offset]] = overrides.data[offset]
        for title in range(len(scores)):
            score, multiplier = scores[title], multipliers[title]
            scores[title] = score * multiplier if score > 0 or multiplier == 0 else score / multiplier
