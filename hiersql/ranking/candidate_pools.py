"""One user's candidates, split into pools that are sorted lazily. Reranking reads only the start of each."""

from typing import NamedTuple

import numpy as np

from hiersql.kernels.jit import int64, jit_inline, jit_internal, jit_kernel
from hiersql.kernels.top_k import BLOCK_SIZE, MIN_SCORE, select_top_k, unpack_index

# A title's pool is POOLS_PER_TIER * tier + 2 * is_new + is_repeat.
POOLS_PER_TIER = 4


class CandidatePools(NamedTuple):
    values: np.ndarray  # the scores of all pools; each pool starts at a multiple of BLOCK_SIZE
    titles: np.ndarray
    starts: np.ndarray  # by pool
    sizes: np.ndarray
    keys: np.ndarray  # by pool, the sort keys of its best titles
    depths: np.ndarray  # by pool, the number of `keys`


def allocate_pools(tier_count: int, title_count: int) -> CandidatePools:
    pool_count = POOLS_PER_TIER * tier_count
    capacity = title_count + BLOCK_SIZE * pool_count
    return CandidatePools(
        np.empty(capacity, np.float32),
        np.empty(capacity, np.uint32),
        np.zeros(pool_count, np.int64),
        np.zeros(pool_count, np.int64),
        np.empty((pool_count, 2 * title_count + 2 * BLOCK_SIZE), np.int64),
        np.zeros(pool_count, np.int64),
    )


@jit_kernel(is_python_callable=False)
def fill_pools(pools: CandidatePools, values: np.ndarray, pool_indices: np.ndarray) -> None:
    """Put each title whose value is not NaN into its pool."""
    pools.sizes[:] = 0
    pools.depths[:] = 0
    for title in range(len(values)):
        if not np.isnan(values[title]):
            pools.sizes[pool_indices[title]] += 1
    start = 0
    for pool in range(len(pools.sizes)):
        pools.starts[pool] = start
        start += (pools.sizes[pool] + BLOCK_SIZE - 1) // BLOCK_SIZE * BLOCK_SIZE
    offsets = pools.starts.copy()
    for title in range(len(values)):
        if not np.isnan(values[title]):
            offset = offsets[pool_indices[title]]
            pools.values[offset], pools.titles[offset] = values[title], title
            offsets[pool_indices[title]] = offset + 1


@jit_inline
def get_pool_title(pools: CandidatePools, pool: int, position: int) -> int:
    """Return the title at `position` of a pool in descending order of score. It is below the pool's size."""
    if position >= pools.depths[pool]:
        _sort_pool(pools, pool, 8 * position + 64)
    return int64(unpack_index(pools.keys[pool, position]))


@jit_internal
def _sort_pool(pools: CandidatePools, pool: int, depth: int) -> None:
    start, size = pools.starts[pool], pools.sizes[pool]
    pools.depths[pool] = select_top_k(
        pools.values[start : start + size],
        pools.titles[start : start + size],
        min(depth, size),
        MIN_SCORE,
        pools.keys[pool],
    )
