"""Preparing blocks of scores for the greedy reranking of `calibration`."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from hiersql.data.dataset import Data
from hiersql.kernels.jit import jit_kernel
from hiersql.kernels.sparse import NO_LIMIT, CSRView, get_row_range, to_csr_view
from hiersql.kernels.top_n import ExclusionMask, ScoreMultipliers, TopNResult, scale_score, zero_excluded
from hiersql.ranking.calibration import RerankBlock, RerankConstraints, rerank_block
from hiersql.ranking.candidate_pools import allocate_pools
from hiersql.ranking.constraints import RankingConstraints
from hiersql.ranking.scores import Scores, allocate_result, parallel_for_blocks


class TierScores(NamedTuple):
    """A title is in the first tier that gives it a non-zero score."""

    tier: int
    scores: Scores
    multipliers: ScoreMultipliers  # every tier has the same number of betas


class Reranker:
    """The part of reranking that does not depend on the users. `is_new` is by title."""

    def __init__(self, constraints: RankingConstraints, is_new: np.ndarray) -> None:
        caps, calibration = constraints.caps, constraints.calibration
        self._constraints = constraints
        self._title_count = len(is_new)
        empty = csr_array((len(is_new), 0), dtype=np.float32)
        self._arrays = RerankConstraints(
            to_csr_view(caps.members if caps else empty),
            np.array(caps.limits if caps else [], np.int64),
            to_csr_view(calibration.group_weights if calibration else empty),
            float(calibration.strength) if calibration else 0.0,
            constraints.is_balanced_by_repeat,
            float(constraints.new_share),
            is_new & (constraints.new_share > 0),
        )

    def rerank(
        self,
        tiers: Sequence[TierScores],
        exclusions: ExclusionMask,
        data: Data,
        top_n: int,
        prefixes: np.ndarray | None = None,
    ) -> tuple[TopNResult, np.ndarray]:
        """Return the `top_n` titles after each row's `prefixes`, and their tiers, by beta, row and rank.

        `data` has the rows of `exclusions.excluded`.
        """
        out = allocate_result(exclusions, tiers[0].multipliers, top_n)
        out_tiers = np.zeros(out.scores.shape, np.int8)
        row_count = len(exclusions.row_indices)
        prefixes = np.empty((row_count, 0), np.int32) if prefixes is None else prefixes
        histories = to_csr_view(data.ratings)
        repeat_shares = self._compute_repeat_shares(data)

        def rank_range(start: int, stop: int) -> None:
            shape = (stop - start, self._title_count)
            dense_scores = [np.ascontiguousarray(tier.scores.to_dense(start, stop)) for tier in tiers]
            pools = allocate_pools(tiers[-1].tier + 1, self._title_count)
            data_rows, pins = exclusions.row_indices[start:stop], self._constraints.pins
            block = RerankBlock(
                np.empty(shape, np.float32),
                np.zeros(shape, np.int8),
                pins.get_ranks(data.user_keys[data_rows]) if pins else np.empty((shape[0], 0), np.int32),
                np.zeros(shape if self._arrays.is_by_repeat else (shape[0], 0), np.uint8),
                self._get_target_shares(data_rows, repeat_shares),
                np.ascontiguousarray(prefixes[start:stop], np.int32),
            )
            if self._arrays.is_by_repeat or self._has_history_shares:
                _read_histories(histories, exclusions, start, self._arrays, block)
            for beta_index in range(len(out_tiers)):
                block.values.fill(np.nan)
                for tier, scores in zip(tiers, dense_scores, strict=True):
                    positive, negative = tier.multipliers.positive[beta_index], tier.multipliers.negative
                    _add_tier(scores, start, exclusions, positive, negative, int(tier.tier), block)
                lists = TopNResult(*(array[beta_index, start:stop] for array in out))
                rerank_block(block, self._arrays, pools, lists, out_tiers[beta_index, start:stop])

        parallel_for_blocks(rank_range, row_count, self._title_count)
        return out, out_tiers

    @property
    def _has_history_shares(self) -> bool:
        calibration = self._constraints.calibration
        return calibration is not None and calibration.target_shares is None

    def _compute_repeat_shares(self, data: Data) -> np.ndarray | None:
        """Return the share of each user's events whose title they had already, if the balance follows it."""
        if not (self._arrays.is_by_repeat and self._has_history_shares):
            return None
        event_counts = np.diff(data.events.starts)
        return (event_counts - data.history_lengths) / np.maximum(event_counts, 1)

    def _get_target_shares(self, data_rows: np.ndarray, repeat_shares: np.ndarray | None) -> np.ndarray:
        """Return the shares by row and group, or zeros that `_read_histories` replaces."""
        if repeat_shares is not None:
            return np.column_stack([1 - repeat_shares[data_rows], repeat_shares[data_rows]])
        if (calibration := self._constraints.calibration) is None:
            return np.zeros((len(data_rows), 0))
        shares = np.zeros((len(data_rows), calibration.group_weights.shape[1]))
        return shares if calibration.target_shares is None else shares + calibration.target_shares


@jit_kernel
def _read_histories(
    histories: CSRView,
    exclusions: ExclusionMask,
    start: int,
    constraints: RerankConstraints,
    block: RerankBlock,
) -> None:
    """Mark each row's repeats under a balance of repeats, and else write its history's share of each group."""
    weights = constraints.group_weights
    for row in range(len(block.values)):
        shares = block.target_shares[row]
        first, last = get_row_range(histories, exclusions.row_indices[start + row], NO_LIMIT)
        for title in histories.indices[first:last]:
            if title == exclusions.held_out_indices[start + row]:
                continue
            if constraints.is_by_repeat:
                block.is_repeat[row, title] = 1
            else:
                for offset in range(*get_row_range(weights, title, NO_LIMIT)):
                    shares[weights.indices[offset]] += weights.data[offset]
        if not constraints.is_by_repeat:
            shares /= max(shares.sum(), 1.0)


@jit_kernel
def _add_tier(
    scores: np.ndarray,
    start: int,
    exclusions: ExclusionMask,
    positive: np.ndarray,
    negative: np.ndarray,
    tier: int,
    block: RerankBlock,
) -> None:
    """Give each title of `block` that has no value yet its final score in this tier, or NaN."""
    for row in range(len(scores)):
        zero_excluded(scores[row], start + row, exclusions)
        row_scores, values, tiers = scores[row], block.values[row], block.tiers[row]
        for title in range(len(values)):
            is_unscored = np.isnan(values[title])
            value = scale_score(row_scores[title], positive[title], negative[title])
            values[title] = value if is_unscored else values[title]
            tiers[title] = tier if is_unscored else tiers[title]
