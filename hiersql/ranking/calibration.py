"""Greedy reranking under pins, caps, the share of new titles and calibration (`balance`).

sql/templates/parts/calibration.sql.j2 is the same in SQL. Each rank goes to the first of:

1. a pinned title whose rank has come;
2. a new title, if the list so far has fewer than its share;
3. any title that is not pinned;
4. a pinned title whose rank is beyond the end of the list.

Steps 2 and 3 take the title, of the best tier and in no segment that has reached its cap, with the largest objective

    (1 - strength) · score / |best remaining score| + strength · share deficit

A group's share deficit is its target share minus its current share of a list of that length, and a title's is the
largest among its groups. This is Steck's greedy calibration (2018) with the share deficit in place of the
divergence, so that at strength 1 the best title of the group with the largest deficit is selected. A balance of
repeats also considers the later tiers, whose titles count as having the score 0.
"""

from typing import NamedTuple

import numpy as np

from hiersql.kernels.jit import int64, jit_inline, jit_internal, jit_kernel
from hiersql.kernels.sparse import NO_LIMIT, CSRView, get_row_range
from hiersql.kernels.top_n import TopNResult
from hiersql.ranking.candidate_pools import POOLS_PER_TIER, CandidatePools, fill_pools, get_pool_title
from hiersql.ranking.group_rules import NO_PIN

# Divisible by 1 to 16, so that the group weights of titles sum exactly.
FIXED_POINT_SCALE = 720_720
# The tier of a pinned title in a result. It equals `Tier.PINNED`.
PINNED_TIER = 4


class RerankConstraints(NamedTuple):
    """`RankingConstraints` as arrays for the kernels."""

    members: CSRView
    limits: np.ndarray
    group_weights: CSRView  # by title, or by whether it is a repeat if `is_by_repeat`
    strength: float
    is_by_repeat: bool
    new_share: float
    is_new: np.ndarray  # by title; all False without `new_share`


class RerankBlock(NamedTuple):
    """The inputs for a block of lists, by row."""

    values: np.ndarray  # by title, its final score, or NaN if it is no candidate
    tiers: np.ndarray  # by title
    pin_ranks: np.ndarray  # by title; it has no columns without pins
    is_repeat: np.ndarray  # by title; it has no columns unless `is_by_repeat`
    target_shares: np.ndarray  # by group; all 0 to rank by score
    prefixes: np.ndarray  # the titles that are already in the list, padded with -1


class RerankState(NamedTuple):
    """The state of one partial list."""

    values: np.ndarray  # NaN also for a title that is in the list or capped
    pool_indices: np.ndarray
    cursors: np.ndarray  # by pool, a position before which no title remains
    segment_counts: np.ndarray  # by capped segment, the number of titles in the list
    group_totals: np.ndarray  # by group, the sum of the group weights of the list's titles
    target_shares: np.ndarray
    target_groups: np.ndarray  # the groups with a nonzero target share


@jit_kernel
def rerank_block(
    block: RerankBlock,
    constraints: RerankConstraints,
    pools: CandidatePools,
    out: TopNResult,
    out_tiers: np.ndarray,
) -> None:
    """Write each row's list to the arrays of shape (row_count, top_n). It overwrites `block.values`."""
    title_count = block.values.shape[1]
    pool_indices = np.empty(title_count, np.uint8)
    for row in range(len(block.values)):
        tiers, target_shares = block.tiers[row], block.target_shares[row]
        for title in range(title_count):
            pool_indices[title] = POOLS_PER_TIER * tiers[title] + 2 * constraints.is_new[title]
        for title in range(block.is_repeat.shape[1]):
            pool_indices[title] += block.is_repeat[row, title]
        state = RerankState(
            block.values[row],
            pool_indices,
            np.zeros(len(pools.sizes), np.int64),
            np.zeros(len(constraints.limits)),
            np.zeros(len(target_shares)),
            target_shares,
            np.flatnonzero(target_shares),
        )
        length = new_count = pin_count = 0
        for title in block.prefixes[row]:
            if title >= 0:
                _add_row(constraints.members, title, state.segment_counts)
                _add_row(
                    constraints.group_weights, _get_group_row(title, constraints, state), state.group_totals
                )
                length += 1
        pins = _sort_pins(state.values, tiers, block.pin_ranks[row])
        pin_scores = state.values[pins]
        for title in pins:
            # A pin is never capped, so it takes its part of the caps from the start.
            _add_row(constraints.members, title, state.segment_counts)
            state.values[title] = np.nan
        fill_pools(pools, state.values, pool_indices)
        out.title_indices[row], out.scores[row] = -1, 0
        for index in range(out_tiers.shape[1]):
            length += 1
            title = int64(-1)
            if pin_count == len(pins) or block.pin_ranks[row, pins[pin_count]] > length:
                if new_count < np.floor(constraints.new_share * length + 1e-9):
                    title = _select_title(pools, length, np.bool_(True), constraints, state)
                if title < 0:
                    title = _select_title(pools, length, np.bool_(False), constraints, state)
            if title >= 0:
                out.scores[row, index], out_tiers[row, index] = state.values[title], tiers[title]
                state.values[title] = np.nan
                _add_row(constraints.members, title, state.segment_counts)
            elif pin_count < len(pins):
                title = pins[pin_count]
                out.scores[row, index], out_tiers[row, index] = pin_scores[pin_count], PINNED_TIER
                pin_count += 1
            else:
                break
            out.title_indices[row, index] = title
            new_count += constraints.is_new[title]
            _add_row(constraints.group_weights, _get_group_row(title, constraints, state), state.group_totals)


@jit_kernel(is_python_callable=False)
def _sort_pins(values: np.ndarray, tiers: np.ndarray, pin_ranks: np.ndarray) -> np.ndarray:
    """Return the pinned candidates by rank, tier, descending score and index."""
    pins = [
        (int64(pin_ranks[title]), int64(tiers[title]), -values[title], title)
        for title in range(len(pin_ranks))
        if pin_ranks[title] < NO_PIN and not np.isnan(values[title])
    ]
    pins.sort()
    return np.array([pin[3] for pin in pins], np.int64)


@jit_internal
def _select_title(
    pools: CandidatePools, length: int, needs_new: bool, constraints: RerankConstraints, state: RerankState
) -> int:
    """Return the title for the rank `length`, or -1."""
    top_title = int64(-1)
    for pool in range(len(pools.sizes)):
        if top_title >= 0 and pool // POOLS_PER_TIER > _get_tier(top_title, state):
            break
        if (pool & 2 or not needs_new) and _advance_cursor(pools, pool, constraints, state):
            title = get_pool_title(pools, pool, state.cursors[pool])
            if top_title < 0 or _precedes(title, top_title, state):
                top_title = title
    if top_title < 0 or constraints.strength == 0 or len(state.target_groups) == 0:
        return top_title

    top_tier, top_score = _get_tier(top_title, state), abs(np.float64(state.values[top_title]))
    max_deficit = 0.0
    for group in state.target_groups:
        max_deficit = max(max_deficit, _compute_share_deficit(group, length, state))
    best_title, best_objective = int64(-1), -np.inf
    for pool in range(top_tier * POOLS_PER_TIER, len(pools.sizes)):
        is_top_tier = pool // POOLS_PER_TIER == top_tier
        if not ((is_top_tier or constraints.is_by_repeat) and (pool & 2 or not needs_new)):
            continue
        _advance_cursor(pools, pool, constraints, state)
        for position in range(state.cursors[pool], pools.sizes[pool]):
            title = get_pool_title(pools, pool, position)
            if not _is_remaining(title, constraints, state):
                continue
            relevance = state.values[title] / top_score if is_top_tier else 0.0
            relevance = max(relevance, 0.0) if constraints.is_by_repeat else relevance
            deficit = _compute_title_deficit(title, length, constraints, state)
            objective = _compute_objective(relevance, deficit, constraints.strength)
            if (
                best_title < 0
                or objective > best_objective
                or (objective == best_objective and _precedes(title, best_title, state))
            ):
                best_title, best_objective = title, objective
            # No later title of the pool has a higher relevance, and under a balance of repeats all are in one group.
            bound = _compute_objective(relevance, max_deficit, constraints.strength)
            if constraints.is_by_repeat or bound < best_objective:
                break
            if bound == best_objective and not _precedes(title, best_title, state):
                break
    return best_title


@jit_internal
def _advance_cursor(
    pools: CandidatePools, pool: int, constraints: RerankConstraints, state: RerankState
) -> bool:
    """Move the pool's cursor to its best remaining title, and return whether there is one."""
    while state.cursors[pool] < pools.sizes[pool]:
        if _is_remaining(get_pool_title(pools, pool, state.cursors[pool]), constraints, state):
            return True
        state.cursors[pool] += 1
    return False


@jit_inline
def _is_remaining(title: int, constraints: RerankConstraints, state: RerankState) -> bool:
    if np.isnan(state.values[title]):
        return False
    start, stop = get_row_range(constraints.members, title, NO_LIMIT)
    for offset in range(start, stop):
        segment = constraints.members.indices[offset]
        if state.segment_counts[segment] >= constraints.limits[segment]:
            state.values[title] = np.nan
    return not np.isnan(state.values[title])


@jit_inline
def _get_tier(title: int, state: RerankState) -> int:
    return int64(state.pool_indices[title]) // POOLS_PER_TIER


@jit_inline
def _get_group_row(title: int, constraints: RerankConstraints, state: RerankState) -> int:
    return int64(state.pool_indices[title] & 1) if constraints.is_by_repeat else int64(title)


@jit_inline
def _precedes(title: int, other: int, state: RerankState) -> bool:
    if _get_tier(title, state) != _get_tier(other, state):
        return _get_tier(title, state) < _get_tier(other, state)
    return state.values[title] > state.values[other] or (
        state.values[title] == state.values[other] and title < other
    )


@jit_inline
def _compute_title_deficit(
    title: int, length: int, constraints: RerankConstraints, state: RerankState
) -> float:
    deficit = -np.inf
    start, stop = get_row_range(
        constraints.group_weights, _get_group_row(title, constraints, state), NO_LIMIT
    )
    for offset in range(start, stop):
        deficit = max(
            deficit, _compute_share_deficit(constraints.group_weights.indices[offset], length, state)
        )
    return deficit


@jit_inline
def _compute_share_deficit(group: int, length: int, state: RerankState) -> float:
    return state.target_shares[group] - state.group_totals[group] / (FIXED_POINT_SCALE * length)


@jit_inline
def _compute_objective(relevance: float, share_deficit: float, strength: float) -> float:
    """Return the objective, rounded so that the score breaks ties between groups with equal deficits."""
    return np.floor(((1 - strength) * relevance + strength * share_deficit) * 1e9 + 0.5)


@jit_inline
def _add_row(matrix: CSRView, row: int, sums: np.ndarray) -> None:
    start, stop = get_row_range(matrix, row, NO_LIMIT)
    for offset in range(start, stop):
        sums[matrix.indices[offset]] += matrix.data[offset]
